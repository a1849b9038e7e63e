"""The passes in which the mask network and the Wiener fit take turns over a clip."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from torchiva.channels.repair import repair
from torchiva.core.checks import inside
from torchiva.core.precision import full_precision
from torchiva.core.stft import STFT, mask_stft
from torchiva.extraction.fitting import LongFrames, sounding
from torchiva.geometry.steering import unit_vector
from torchiva.networks.features import Aim, Features
from torchiva.networks.mask import OVERSAMPLING, MaskNetwork
from torchiva.networks.responses import Regression
from torchiva.networks.timeline import Timeline
from torchiva.primitives import to_planes


class Pass(NamedTuple):
    """One pass's result.

    Attributes:
        speech: (batch, time), the filters' output.
        estimate: (batch, freq, frame) on the mask's STFT, the masked estimate, over `Analysis.scale`.
        filters: (batch, freq, 1, mic).
        speaking: (batch, frame), the logit that the target speaks.
        presence: (batch,), the logit that they ever do.
    """

    speech: Tensor
    estimate: Tensor
    filters: Tensor
    speaking: Tensor
    presence: Tensor


class Analysis:
    """A recording, analysed once, from which talkers can be extracted.

    Args:
        waveform: (batch, mic, time), finite, and zero beyond each length.
        positions: (batch, mic, 3) in metres.
        lengths: (batch,) in samples.

    Attributes:
        repaired: What the channel stage made of it.
        mixture: (batch, freq, frame), the reference microphone at unit power.
        scale: (batch, 1), which brings that back to the recording's level.
    """

    def __init__(self, waveform: Tensor, positions: Tensor, sample_rate: int, lengths: Tensor | None = None) -> None:
        batch, _, self.samples = waveform.shape
        self.short = mask_stft(sample_rate)
        self.positions, self.bin_hertz, is_ragged = positions, sample_rate / self.short.n_fft, lengths is not None
        self.repaired = repaired = repair(waveform, positions, sample_rate, lengths)
        if lengths is None:
            lengths = torch.full((batch,), self.samples, device=waveform.device)
        self.lengths, self.sample_rate = lengths, sample_rate
        self.inside = (inside(lengths, self.samples) & sounding(waveform, sample_rate)).to(waveform.dtype)
        valid = inside(self.short.frame_count(lengths), self.short.frame_count(self.samples)).to(waveform.dtype)
        with full_precision(waveform):
            channels = repaired.channels
            level = (channels.power * self.short.window_energy).sqrt()
            gain, reference_level = channels.usable / level, channels.of_reference(level)[:, None]
            self.scale, self.balance = reference_level * repaired.peak, gain * reference_level * repaired.health.sign
            self.gain = gain[..., None]
            spectrogram, timeline = self.spectrogram(), Timeline(valid[:, None, None] if is_ragged else None)
            self.mixture = channels.of_reference(spectrogram)
            self.features = Features(to_planes(spectrogram), channels.usable, timeline)

    def spectrogram(self) -> Tensor:
        """(batch, mic, freq, frame), with each usable channel at unit power. It is not kept, to save memory."""
        return self.repaired.spectrogram * self.gain[..., None]

    def passes(
        self,
        network: MaskNetwork,
        azimuth: Tensor,
        elevation: Tensor,
        truncate: bool = False,
        positions: Tensor | None = None,
    ) -> Iterator[Pass]:
        """Each pass's result for angles (batch,). `truncate` stops gradients at the features, to train faster.

        `positions` take the place of the array's own in steering.
        """
        positions, channels = self.positions if positions is None else positions, self.repaired.channels
        with full_precision(self.scale):
            inputs = self.features.towards(Aim.of(positions, channels.usable, azimuth, elevation, self.bin_hertz))
            frames = self._long_frames(OVERSAMPLING)
            if network.equalizer:
                steering = positions, unit_vector(azimuth, elevation), self.bin_hertz / OVERSAMPLING
                regression = Regression(frames.spectrogram, frames.valid, channels, *steering)
        embedding, timeline = network.embed(*inputs), self.features.timeline
        del inputs
        output, feedback, memory, equalized = self.mixture / 2, None, None, None
        is_whole = torch.is_grad_enabled() and not truncate
        for remaining in reversed(range(network.passes)):
            prediction = network(embedding, timeline, feedback, memory)
            with full_precision(self.scale):
                if not remaining and network.oversampling != OVERSAMPLING:
                    del frames  # so that the longer ones can take their memory
                    frames = self._long_frames(network.oversampling)
                estimate, goal = prediction.estimates(output, self.mixture)
                filters, fitted = frames.fit(self.synthesize(self.short, goal), prediction.confidence)
            if network.equalizer:
                with full_precision(self.scale), torch.set_grad_enabled(is_whole):
                    responses = regression.on(fitted)
                gains, equalized = network.equalizer(responses, fitted.shape[1], equalized)
                filters, fitted = filters * gains[..., None], fitted * gains
            with full_precision(self.scale):
                speech, memory = self.synthesize(frames.stft, fitted), prediction.memory
                if remaining:
                    output = self.short(speech)
                    with torch.set_grad_enabled(is_whole):
                        feedback = self.features.feedback(output, estimate, self.mixture)
            filters, speaking = filters * self.balance[:, None, None], prediction.speaking
            yield Pass(speech * self.scale, estimate, filters, speaking, timeline.peak(speaking))

    def synthesize(self, stft: STFT, spectrogram: Tensor) -> Tensor:
        return stft.inverse(spectrogram, self.samples) * self.inside

    def _long_frames(self, oversampling: int) -> LongFrames:
        return LongFrames(self.repaired.waveform * self.gain, self.lengths, self.sample_rate, oversampling)
