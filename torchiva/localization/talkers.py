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
MOST_SOURCES, FAINTEST = 4 * MAX_SOURCES, 0.17  # that are considered, and the strength that they need
HEIGHT = 0.45  # what a vertical distance counts for: people sit side by side, and it is echoes that lie above and below
SPEAKING = 0.3  # the strength from which a block counts as talk time


class Talker(NamedTuple):
    """One person, or a source that may be one.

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


def find_sources(detections: Detections, grid: DirectionGrid) -> list[Talker]:
    """All that may be people among one recording's `detections` (1, block, ...). Their presence is their strength."""
    slowness, strength = (part[0] for part in detections)
    places = slowness.numpy(force=True) * [1, 1, HEIGHT if grid.rank > 1 else 1]
    tracks = find_tracks(places, strength.numpy(force=True))
    return [_talker(track, slowness, strength, grid) for track in tracks[:MOST_SOURCES] if track.strength > FAINTEST]


def choose_talkers(
    sources: list[Talker], detections: Detections, grid: DirectionGrid, count: int | None, least: float
) -> list[Talker]:
    """The `sources` with the `least` presence, or `count` of them: people first, and those who say most first."""
    ranked = sorted(sources, key=lambda source: (-min(source.presence, TALKER), -float(source.activity.sum())))
    if count is None:
        return [source for source in ranked if source.presence >= least][: MAX_SOURCES if least >= TALKER else None]
    talkers, silent = ranked[:count], torch.zeros_like(detections.strength[0, :, 0])
    while len(talkers) < count:  # nothing else was heard, so take the direction furthest from the others
        directions = grid.unit_vector(grid.points_like(silent))
        taken = torch.stack([-directions[0], *(talker.direction for talker in talkers)]).detach()
        direction = directions[(directions @ taken.T).amax(1).argmin()]
        talkers.append(Talker(direction, direction.expand(len(silent), 3), silent, 0.0))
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
    return Talker(direction, path, activity, track.strength, track.walks)
