"""Informed IVA: the thesis' whole system (chapter 4)."""

from __future__ import annotations

from os import PathLike

import torch
from torch import Tensor, nn

from torchiva import pilots
from torchiva.bss.online import Online
from torchiva.bss.siva import SIVA
from torchiva.channels.repair import Repaired, repair
from torchiva.core.checks import Lengths, inside
from torchiva.core.precision import full_precision
from torchiva.core.stft import mask_stft
from torchiva.geometry.array import MicArray
from torchiva.geometry.inputs import flatten_angle, flatten_waveform
from torchiva.geometry.module import ArrayModule
from torchiva.localization.detections import Localizing
from torchiva.localization.dominance import dominance
from torchiva.networks.phase_map import PhaseMapCNN, phase_map_stft
from torchiva.weights import localizer_network, shipped_weights

BETA = 0.9  # the thesis has 0.6, but a fine-tuned CNN's pilot deserves more trust


class InformedIVA(ArrayModule):
    """A CNN's posterior in a region of interest is the pilot of one causal pass of online SIVA.

    It is here to reproduce the thesis. On a small array or in a lively room it gains a few dB at best, even with a
    true pilot. `Extractor` separates far better.

    Args:
        weights: A file from `torchiva-train localizer`, `informed` or `directions`, or a network. By default, the
            fine-tuned phase-map CNN on the thesis' array, `MicArray.linear(4, 0.08)` at 16 kHz, and the network of
            `Localizer` on any other. That one looks up to 96 ms ahead.
        rule: `SIVA(beta=0.9)` by default.
        hard: Whether the activation is hard (4.7) or soft (4.6).
        threshold: The probability from which the target counts as active.
        all_microphones: Whether the pilot's magnitude comes from all microphones (4.9) or the first (4.8).
    """

    def __init__(
        self,
        array: MicArray,
        sample_rate: int = 16000,
        weights: str | PathLike[str] | Localizing | None = None,
        rule: SIVA | None = None,
        hard: bool = True,
        threshold: float = 0.5,
        all_microphones: bool = True,
    ) -> None:
        super().__init__(array, sample_rate)
        if weights is None and PhaseMapCNN.is_same_array(_THESIS_ARRAY, array) and sample_rate == 16000:
            weights = shipped_weights("informed")
        self.network = localizer_network(weights)
        if isinstance(self.network, PhaseMapCNN):
            self.network.require(array, sample_rate)
        self.stft, self.separator = phase_map_stft(self.sample_rate), Online(rule or SIVA(beta=BETA))
        self.hard, self.threshold, self.all_microphones = hard, threshold, all_microphones

    def forward(self, waveform: Tensor, azimuth: float | Tensor, lengths: Lengths = None) -> Tensor:
        """Extract from `waveform` (..., channel, time), giving (..., time). The arguments are those of `Extractor`."""
        return self.analyze(waveform, azimuth, lengths)[0]

    def analyze(self, waveform: Tensor, azimuth: float | Tensor, lengths: Lengths = None) -> tuple[Tensor, Tensor]:
        """The speech, and the probability (..., frame) on `stft` that the talker leads in the region of interest."""
        (flat, ends), batch = flatten_waveform(waveform, self.array, self.sample_rate, lengths), waveform.shape[:-2]
        samples, azimuth = flat.shape[-1], self.array.in_front(flatten_angle(azimuth, batch, flat, "azimuth"))
        repaired = repair(
            flat if samples else nn.functional.pad(flat, (0, 1)), self.array.centred(flat), self.sample_rate, ends
        )
        with full_precision(flat):
            x = self.stft(repaired.waveform * repaired.peak[..., None])
        probability = self._probability(x, repaired, azimuth)
        activity = (pilots.hard_activation if self.hard else pilots.soft_activation)(probability, self.threshold)
        with full_precision(flat):
            separated, _ = self.separator(x, pilots.from_activity(activity, x, len(self.array), self.all_microphones))
            speech = (self.stft.inverse(separated[:, 0], max(1, samples)) + repaired.spare * repaired.peak)[:, :samples]
        speech = speech if ends is None else speech * inside(ends, samples)
        return speech.reshape(*batch, samples).to(waveform.dtype), probability.reshape(*batch, x.shape[-1])

    def _probability(self, x: Tensor, repaired: Repaired, azimuth: Tensor) -> Tensor:
        if isinstance(self.network, PhaseMapCNN):
            return pilots.region_activity(self.network(x), self.network.azimuths.to(azimuth), azimuth)
        leading = dominance(self.network, repaired, self.array, self.sample_rate, azimuth)
        # From the centres of the network's frames to those of these, which are about half as long
        centres = torch.arange(x.shape[-1], device=x.device) * self.stft.hop / mask_stft(self.sample_rate).hop
        return leading.index_select(1, centres.round().long().clamp_max(leading.shape[1] - 1))


_THESIS_ARRAY = MicArray.linear(4, 0.08)
