"""The passes in which the pilot network and the separator take turns. Extraction and training both run these."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import avg_pool1d, pad

from torchiva.beamforming.wiener import guided_step
from torchiva.channels.judge import reference_channel, usable_channels
from torchiva.core.checks import full_precision, inside
from torchiva.core.stft import STFT
from torchiva.networks.bands import mask_stft, spread_over_bins
from torchiva.networks.features import Aim, Features
from torchiva.networks.mask import MaskNetwork, blend
from torchiva.networks.timeline import Timeline
from torchiva.primitives import to_planes

OVERSAMPLING = 8  # the filters are this much longer than the pilot's frames, to take in more of the room's response


def filter_stft(sample_rate: int) -> STFT:
    """The transform in which the filters act: frames of about 512 ms."""
    short = mask_stft(sample_rate)
    return STFT(OVERSAMPLING * short.n_fft, OVERSAMPLING * short.hop)


class Pass(NamedTuple):
    """`speech` and `pilot` (batch, time), `filters` (batch, freq, 1, mic), and `presence` (batch,) as a logit."""

    speech: Tensor
    pilot: Tensor
    filters: Tensor
    presence: Tensor


class Refinement:
    """A recording, analysed once, from which talkers can be extracted.

    Args:
        waveform: (batch, mic, time), finite, and zero beyond each length.
        positions: (batch, mic, 3) in metres.
        lengths: (batch,) in samples.

    Attributes:
        usable: (batch, mic), false for dead and copied channels, which are left out.
        reference: (batch,), the channel that the output is aligned with.
        audible: (batch,), false where the recording is silent.
    """

    def __init__(self, waveform: Tensor, positions: Tensor, sample_rate: int, lengths: Tensor | None = None) -> None:
        batch, _, self.samples = waveform.shape
        self.short, self.long = mask_stft(sample_rate), filter_stft(sample_rate)
        self.positions, self.bin_hertz, ragged = positions, sample_rate / self.short.n_fft, lengths is not None
        if lengths is None:
            lengths = torch.full((batch,), self.samples, device=waveform.device)
        self.inside = inside(lengths, self.samples).to(waveform.dtype)
        valid, self.valid_long = (
            inside(stft.frame_count(lengths), stft.frame_count(self.samples))[:, None].to(waveform.dtype)
            for stft in (self.short, self.long)
        )
        with full_precision(waveform):
            peak = waveform.detach().abs().amax((1, 2), keepdim=True)
            peak = peak.where(peak > 0, 1)
            scaled, counts = waveform / peak, lengths.clamp_min(1)[:, None, None]
            centred = scaled - scaled.sum(-1, keepdim=True) / counts * self.inside[:, None]
            gram = centred @ centred.mT / counts
            self.usable, self.reference = usable_channels(gram), reference_channel(gram)

            # Each channel is brought to unit power in the pilot's transform, whose window has 3/8 n_fft of energy.
            variance = gram.diagonal(dim1=1, dim2=2)
            level = (variance.where(variance > 1e-14, 1) * 3 / 8 * self.short.n_fft).sqrt()
            self.audible, gain = variance.amax(1) > 1e-14, self.usable / level
            reference_level = level.gather(1, self.reference[:, None])
            self.scale, self.balance = reference_level * peak[:, 0], gain * reference_level
            self.spectrogram = self.short(centred * gain[..., None])
            self.mixture = self.spectrogram[torch.arange(batch, device=waveform.device), self.reference]
            self.planes = to_planes(self.long(scaled * gain[..., None]))
            timeline = Timeline(valid[:, None] if ragged else None)
            self.features = Features(to_planes(self.spectrogram), self.usable, timeline)

    def passes(
        self, network: MaskNetwork, azimuth: Tensor, elevation: Tensor, truncate: bool = False
    ) -> Iterator[Pass]:
        """Each pass's result for angles (batch,). `truncate` stops gradients at the features, to train faster."""
        with full_precision(self.planes):
            inputs = self.features.towards(Aim.of(self.positions, self.usable, azimuth, elevation, self.bin_hertz))
        embedding = network.embed(*inputs)
        output, feedback, memory = self.mixture / 2, None, None
        for remaining in reversed(range(network.passes)):
            gains, confidence, presence, memory, _ = network(embedding, self.features.timeline, feedback, memory)
            with full_precision(self.planes):
                pilot = blend(gains, output, self.mixture)
                guide = self._waveform(self.short, pilot)
                filters, fitted = guided_step(self.planes, self.long(guide), self._weights(confidence), self.valid_long)
                speech = self._waveform(self.long, fitted)
                if remaining:
                    output = self.short(speech)
                    with torch.set_grad_enabled(torch.is_grad_enabled() and not truncate):
                        feedback = self.features.feedback(output, pilot, self.mixture)
            yield Pass(speech * self.scale, guide * self.scale, filters * self.balance[:, None, None], presence)

    def _waveform(self, stft: STFT, spectrogram: Tensor) -> Tensor:
        return stft.inverse(spectrogram, self.samples) * self.inside

    def _weights(self, confidence: Tensor) -> Tensor:
        """Log weights on the pilot's grid, to weights on the filters'."""
        bins, frames = self.planes.shape[1], self.planes.shape[-1]
        padded = pad(confidence, (OVERSAMPLING // 2, OVERSAMPLING * frames - confidence.shape[-1]))
        return spread_over_bins(
            avg_pool1d(padded, OVERSAMPLING + 1, OVERSAMPLING)[..., :frames].exp(), bins, OVERSAMPLING
        )
