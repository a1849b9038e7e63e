"""Aiming at one talker, from the localizer's detections: finding their elevation, and following them."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from torchiva.geometry.grid import DirectionGrid
from torchiva.geometry.steering import unit_vector
from torchiva.localization.detections import Detections
from torchiva.networks.localizer import WIDTH, bump

STEP = 2.5  # degrees between the elevations that are tried
AZIMUTH_ERROR = 0.17  # radians by which a stated azimuth is usually wrong, at most
SCATTER = 0.04  # of a detection's slowness
ENOUGH = 0.6  # evidence, in sure blocks, that outweighs the horizontal plane
# Following. Distances are slownesses, and times are blocks.
GATE, LOOSEST_GATE = 0.2, 0.33  # how far from the expected place a still talker may turn up: at once, and ever
SPREADS = 6, 25  # blocks of their usual speed that widen each of those
FIRST_SPEED, SPEED_MEMORY = 0.02, 0.97  # the usual speed before any is seen, and what a block keeps of it
WALK = 0.4  # further than anybody leans
HEARD = 0.1  # the weight from which a detection is the talker's
POSITION_GAIN, VELOCITY_GAIN, FASTEST, COASTING = 0.5, 0.06, 0.06, 0.93
RIVAL_GAIN, RIVAL_MEMORY = 0.3, 0.997  # what a block adds to a place that another speaks from, and keeps: 30 s


def elevation_votes(detections: Detections, azimuth: Tensor, grid: DirectionGrid) -> Tensor:
    """The evidence (batch, elevation) for a talker at `azimuth` (batch,) at each elevation that the array can tell."""
    meridian = unit_vector(azimuth[:, None], _elevations(grid, azimuth))
    offsets = detections.slowness.flatten(1, 2)[:, :, None] - grid.slowness(meridian)[:, None]
    sideways = grid.slowness(unit_vector(azimuth + 90, torch.zeros_like(azimuth)))[:, None, None]
    across = (offsets * sideways).sum(-1)
    along_squared = (offsets.square().sum(-1) - across.square()).relu()
    tolerance = AZIMUTH_ERROR * meridian[..., :2].norm(dim=-1)[:, None] + SCATTER
    closeness = (-(across / tolerance).square() / 2 - along_squared / (2 * SCATTER**2)).exp()
    return (closeness * detections.strength.flatten(1)[..., None].square()).sum(1)


def best_elevation(votes: Tensor, grid: DirectionGrid) -> Tensor:
    """(batch,) in degrees: the centre of the highest peak of `votes`, or 0 where they show nobody."""
    elevations, (height, index) = _elevations(grid, votes), votes.max(1, keepdim=True)
    near = (elevations - elevations[index]).abs() < 6 * STEP
    weights = (votes - 0.7 * height).relu() * near
    return ((weights * elevations).sum(1) / (weights.sum(1) + 1e-12)).where(height[:, 0] > ENOUGH, 0)


def _elevations(grid: DirectionGrid, like: Tensor) -> Tensor:
    lowest, highest = (0, 0) if grid.rank == 1 else sorted((0, 90 * grid.upward)) if grid.upward else (-90, 90)
    return torch.arange(lowest, highest + STEP / 2, STEP, dtype=like.dtype, device=like.device)


class Follower(NamedTuple):
    """Where one talker is, by an alpha-beta filter that leaves other people's places alone.

    Attributes:
        slowness: (batch, 3).
        velocity: (batch, 3), for each block.
        speed: (batch,), their usual one.
        quiet: (batch,), blocks since the talker was last heard, or -1 before the first time.
        votes: (batch, elevation), gathered until then.
        rivals: (batch, direction), from 0 to 1: where others have spoken lately.
    """

    slowness: Tensor
    velocity: Tensor
    speed: Tensor
    quiet: Tensor
    votes: Tensor
    rivals: Tensor

    @classmethod
    def start(cls, azimuth: Tensor, elevation: Tensor, grid: DirectionGrid) -> Follower:
        slowness, zeros = grid.slowness(unit_vector(azimuth, elevation)), torch.zeros_like(azimuth)[:, None]
        votes, rivals = zeros * _elevations(grid, zeros), zeros * grid.points_like(zeros)[:, 0]
        return cls(slowness, 0 * slowness, zeros[:, 0] + FIRST_SPEED, zeros[:, 0] - 1, votes, rivals)

    def advanced(self, block: Detections, azimuth: Tensor, searching: bool, grid: DirectionGrid) -> Follower:
        """Take in one `block` (batch, 1, PEAKS, ...). `searching` says that the start's elevation is unknown."""
        waiting, quiet, slowness, votes = self.quiet[:, None] < 0, self.quiet.relu()[:, None], self.slowness, self.votes
        if searching:
            votes = votes + elevation_votes(block, azimuth, grid)
            slowness = grid.slowness(unit_vector(azimuth, best_elevation(votes, grid))).where(waiting, slowness)
        expected, found, strength = slowness + self.velocity, block.slowness[:, 0], block.strength[:, 0]
        offsets, shapes = found - expected[:, None], bump(grid.points_like(found), found)
        speed, distances = self.speed[:, None], offsets.norm(dim=-1)
        gate = (GATE + (SPREADS[0] + quiet) * speed).minimum(LOOSEST_GATE + SPREADS[1] * speed)

        # The best detection is strong, near, and not where somebody else has been, unless the talker is just there.
        taken = (shapes * self.rivals[:, None]).sum(-1) / (shapes.square().sum(-1) + 1e-6)
        free = (1 - 2 * taken).relu().maximum(((distances < WIDTH) & (quiet < SPREADS[0])).to(taken.dtype))
        weights = strength.square() * free * (1 - (distances / gate) ** 4).relu() / (1 + distances / GATE)
        weight, best = weights.max(1, keepdim=True)
        trust, heard = weight.sqrt() * (weight > HEARD / 2), weight > HEARD
        error = offsets.take_along_dim(best[..., None], 1)[:, 0]

        pull = (POSITION_GAIN + (quiet + 5 * waiting) / 10).clamp_max(1)
        velocity = self.velocity * (COASTING + (1 - COASTING) * trust) + VELOCITY_GAIN * trust * error * ~waiting / (
            1 + quiet / 4
        )
        pace = velocity.norm(dim=1, keepdim=True)
        speed = speed.lerp(pace.clamp_max(FASTEST), (1 - SPEED_MEMORY) * trust)
        is_other = (distances > gate + WIDTH) | (heard & (weights < weight) & (distances > GATE))
        others = (shapes * (strength.square() * is_other)[..., None]).amax(1)
        return Follower(
            slowness=expected + pull * trust * error,
            velocity=velocity * (FASTEST / pace.clamp_min(FASTEST)),
            speed=speed[:, 0],
            quiet=(self.quiet + ~waiting[:, 0]).where(~heard[:, 0], 0),
            votes=votes,
            rivals=(self.rivals * RIVAL_MEMORY).lerp(torch.ones_like(others), RIVAL_GAIN * others),
        )


def follow(detections: Detections, azimuth: Tensor, elevation: Tensor | None, grid: DirectionGrid) -> Tensor:
    """The path (batch, block, 3), as unit vectors, of the talker who starts at these angles (batch,).

    Between the blocks in which they are heard, it runs straight. They may have set off before their first word, so a
    second follower expects a quick walker. It counts only if nobody speaks at the start, and what it finds does walk.
    """
    batch, searching, azimuth = len(azimuth), elevation is None, azimuth.repeat(2)
    state = Follower.start(azimuth, torch.zeros_like(azimuth) if elevation is None else elevation.repeat(2), grid)
    state.speed[batch:] = FASTEST
    history = []
    for block in zip(*(torch.cat([part.detach()] * 2).split(1, 1) for part in detections), strict=True):
        history.append(state := state.advanced(Detections(*block), azimuth, searching, grid))
    places, heard = torch.stack([s.slowness for s in history], 1), torch.stack([s.quiet == 0 for s in history], 1)
    calm, quick = torch.stack([*map(bridged, places, heard)]).split(batch)
    has_set_off = ~heard[:batch].any(1) & ((quick - quick[:, :1]).norm(dim=-1).amax(1) > WALK)
    return grid.unit_vector(quick.where(has_set_off[:, None, None], calm))


def bridged(places: Tensor, weights: Tensor, blocks: float = 3.0) -> Tensor:
    """Smooth `places` (block, 3) over about this many `blocks`, with straight lines where `weights` (block,) are 0."""
    known = weights.nonzero()[:, 0]
    if not len(known):
        return places[:1].expand_as(places)
    times = torch.arange(len(places), device=places.device)
    after = torch.searchsorted(known, times).clamp_max(len(known) - 1)
    before, after = known[(after - 1).clamp_min(0)], known[after]
    share = ((times - before) / (after - before).clamp_min(1)).clamp(0, 1)[:, None].to(places.dtype)
    filled, trust = places[before].lerp(places[after], share), weights.to(places.dtype)[:, None] + 0.05
    reach = torch.arange(-round(2 * blocks), round(2 * blocks) + 1, dtype=places.dtype, device=places.device)
    kernel = (-(reach / blocks).square() / 2).exp()[None, None]
    sums = torch.nn.functional.conv1d(torch.cat([filled * trust, trust], 1).T[:, None], kernel, padding="same")[:, 0].T
    return sums[:, :3] / sums[:, 3:]
