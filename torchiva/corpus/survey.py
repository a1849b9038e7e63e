"""The talkers in a recording of any length."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

from torch import Tensor

from torchiva.channels.report import ChannelHealth
from torchiva.corpus.job import Clip
from torchiva.geometry.steering import angle_between
from torchiva.localization.localizer import CONFIRMED, Localizer
from torchiva.localization.peaks import PEAK_GAP


@dataclass
class Talker:
    """Found at `azimuth`, in degrees, in stretches of the recording that together last `seconds`."""

    azimuth: float
    presence: float
    seconds: float


def survey(
    localizer: Localizer, clip: Clip, pieces: Iterable[Tensor], count: int | None
) -> tuple[list[Talker], list[str]]:
    """The talkers in the `pieces` of `clip`, those heard longest first, and what is wrong with its channels."""
    talkers: list[Talker] = []
    health, overlap = ChannelHealth(clip.channels), 0
    for piece in pieces:
        health.add(piece.cpu())
        found, seconds = localizer.analyze(piece, count), (piece.shape[1] - overlap) / clip.sample_rate
        overlap = clip.overlap
        for azimuth, presence in zip(found.azimuth, found.presence.tolist(), strict=True):
            known = next((talker for talker in talkers if angle_between(azimuth, talker.azimuth) <= PEAK_GAP), None)
            if known is None:
                talkers.append(known := Talker(float(azimuth), presence, 0))
            elif presence > known.presence:
                known.azimuth, known.presence = float(azimuth), presence
            known.seconds += seconds * (presence >= CONFIRMED)
    health.require_direction()
    return sorted(talkers, key=lambda talker: -talker.seconds)[:count], health.faults()
