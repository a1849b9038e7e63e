"""A recording's talkers: their tracks as directions and activity over time."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from torchiva.core.stft import HOP_SECONDS
from torchiva.geometry.grid import DirectionGrid
from torchiva.geometry.steering import angles_of
from torchiva.localization.aiming import bridged
from torchiva.localization.detections import Detections
from torchiva.localization.peaks import MAX_SOURCES
from torchiva.localization.tracks import TALKER, Track, find_tracks
from torchiva.networks.steered import BLOCK

BLOCK_SECONDS = BLOCK * HOP_SECONDS
SPEAKING = 0.3  # the strength from which a block counts as talk time


class Talker(NamedTuple):
    """One person.

    Attributes:
        direction: (3,), a unit vector, their mean.
        path: (block, 3), unit vectors. It is `direction` throughout unless they walk.
        activity: (block,), about the probability that they speak.
        presence: The probability that this is a person.
    """

    direction: Tensor
    path: Tensor
    activity: Tensor
    presence: float
    walks: bool = False

    @property
    def angles(self) -> tuple[Tensor, Tensor]:
        return angles_of(self.direction)

    @property
    def seconds(self) -> float:
        return int((self.activity > SPEAKING).sum()) * BLOCK_SECONDS


def find_talkers(detections: Detections, grid: DirectionGrid, count: int | None, least: float) -> list[Talker]:
    """The sources with the `least` presence among one recording's `detections` (1, block, ...), or `count` of them."""
    slowness, strength = (part[0] for part in detections)
    tracks = find_tracks(*(part.numpy(force=True) for part in (slowness, strength)))
    wanted = sum(track.presence >= least for track in tracks) if count is None else count
    talkers = [
        _talker(track, slowness, strength, grid)
        for track in tracks[: min(wanted, MAX_SOURCES if least >= TALKER else 4 * MAX_SOURCES)]
    ]
    while len(talkers) < (count or 0):  # nothing else was heard, so take the direction furthest from the others
        directions = grid.unit_vector(grid.points_like(slowness))
        taken = torch.stack([-directions[0], *(talker.direction for talker in talkers)]).detach()
        direction = directions[(directions @ taken.T).amax(1).argmin()]
        talkers.append(Talker(direction, direction.expand(len(strength), 3), 0 * strength[:, 0].detach(), 0.0))
    return talkers


def _talker(track: Track, slowness: Tensor, strength: Tensor, grid: DirectionGrid) -> Talker:
    blocks, peaks = (torch.as_tensor(track.joined(name), device=strength.device) for name in ("blocks", "peaks"))
    places, strengths = slowness[blocks, peaks], strength[blocks, peaks]
    weights, zeros = strengths**3, torch.zeros_like(strength[:, 0])
    direction = grid.unit_vector((weights[:, None] * places).sum(0) / weights.sum())
    path = direction.expand(len(zeros), 3)
    if track.walks:
        totals = zeros.index_add(0, blocks, weights)
        means = torch.zeros_like(path).index_add(0, blocks, weights[:, None] * places) / (totals[:, None] + 1e-12)
        path = grid.unit_vector(bridged(means, totals * (totals > SPEAKING**3)))
        direction = torch.nn.functional.normalize((totals[:, None] * path).sum(0), dim=0)
    activity = zeros.scatter_reduce(0, blocks, strengths.detach(), "amax")
    return Talker(direction, path, activity, track.presence, track.walks)
