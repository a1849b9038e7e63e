"""Finding and counting the talkers, on any array."""

from __future__ import annotations

from os import PathLike
from typing import NamedTuple

import torch
from torch import Tensor, nn

from torchiva.core.checks import Lengths, full_precision
from torchiva.extraction.passes import Refinement
from torchiva.geometry.array import MicArray
from torchiva.geometry.inputs import flatten_waveform
from torchiva.localization.peaks import MAX_SOURCES, check_source_count, peaks
from torchiva.localization.srp import SRPPHAT
from torchiva.networks.mask import MaskNetwork
from torchiva.weights import load_network

RESOLUTION = 2.0  # degrees
SPARE_CANDIDATES = 2
CONFIRMED = 0.9  # the presence from which a candidate counts. Most candidates are false, so this is strict.
SAME_TALKER = 0.6  # the correlation of two candidates' speech, from which the weaker is an echo of the other


class Talkers(NamedTuple):
    """`azimuth` (..., talker) in degrees, the clearest first, and the probability `presence` that each is one."""

    azimuth: Tensor
    presence: Tensor


class Localizer(nn.Module):
    """SRP-PHAT proposes directions, and the pilot network keeps those from which a different talker speaks.

    A line cannot tell front from back, so it reports the half circle anticlockwise from its axis.

    Args:
        weights: Those of `Extractor`.

    Attributes:
        azimuths: (direction,), the posterior's directions in degrees.
        stft: The posterior's frames.
    """

    def __init__(
        self, array: MicArray, sample_rate: int = 16000, weights: str | PathLike[str] | MaskNetwork | None = None
    ) -> None:
        super().__init__()
        self.srp = SRPPHAT(array, sample_rate, resolution=RESOLUTION)
        self.network = weights if isinstance(weights, MaskNetwork) else load_network(weights)
        self.azimuths, self.stft = self.srp.azimuths, self.srp.stft

    def forward(self, waveform: Tensor, lengths: Lengths = None) -> Tensor:
        """The posterior (..., direction, frame) of `waveform` (..., channel, time). Each frame sums to 1."""
        return self.srp(waveform, lengths)

    def locate(self, waveform: Tensor, n_sources: int | None = None, lengths: Lengths = None) -> Tensor:
        """The azimuths (..., talker) in degrees, the clearest first.

        Without `n_sources` the talkers are counted, up to 6. Items of a batch that have fewer are filled with NaN.
        """
        return self.analyze(waveform, n_sources, lengths).azimuth

    @torch.no_grad()
    def analyze(self, waveform: Tensor, n_sources: int | None = None, lengths: Lengths = None) -> Talkers:
        """As `locate`, with each talker's presence."""
        count = MAX_SOURCES if n_sources is None else check_source_count(n_sources) + SPARE_CANDIDATES
        flat, ends = flatten_waveform(waveform, self.srp.array, lengths)
        flat = flat if flat.shape[-1] else nn.functional.pad(flat, (0, 1))
        candidates = peaks(self.srp.votes(flat, ends), self.azimuths, count)
        presence = self._verify(flat, ends, candidates)
        confirmed = presence >= CONFIRMED
        order = (~confirmed).int().argsort(stable=True)[:, : n_sources or int(confirmed.sum(1).max())]
        azimuth = candidates % 360 if n_sources else (candidates % 360).where(confirmed, torch.nan)
        return Talkers(
            *(part.gather(1, order).reshape(waveform.shape[:-2] + order.shape[1:]) for part in (azimuth, presence))
        )

    def _verify(self, flat: Tensor, ends: Tensor | None, candidates: Tensor) -> Tensor:
        """The presence (batch, candidate) of a talker whom no earlier candidate explains."""
        recording = Refinement(flat, self.srp.array.centred(flat), self.srp.sample_rate, ends)
        found: list[tuple[Tensor, Tensor]] = []
        for azimuth in candidates.T:
            *_, last = recording.passes(self.network, azimuth, torch.zeros_like(azimuth))
            with full_precision(flat):
                speech = nn.functional.normalize(last.pilot / recording.scale, dim=1)
                presence = last.presence.sigmoid() * recording.audible
                for earlier, its_presence in found:
                    presence = presence * ((its_presence < CONFIRMED) | ((speech * earlier).sum(1) < SAME_TALKER))
            found.append((speech, presence))
        return torch.stack([presence for _, presence in found], 1)
