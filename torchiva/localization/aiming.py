"""Aiming at one talker, from the localizer's detections: finding their elevation, and following them."""

from __future__ import annotations

import torch
from torch import Tensor

from torchiva.geometry.grid import DirectionGrid
from torchiva.geometry.steering import unit_vector
from torchiva.localization.detections import Detections
from torchiva.localization.following import KNOWN, Follower

AZIMUTH_ERROR = 0.17  # radians by which a stated azimuth is usually wrong, at most
SCATTER = 0.04  # of a detection's slowness
SUMMIT = 15.0  # degrees on each side of the best elevation, over which it is averaged
ENOUGH = 0.6  # evidence, in sure blocks, that outweighs the horizontal plane
BRIDGE = 1.0  # the weight of the line through a pause; with less, a walker would seem to halt at both its ends


def elevation_votes(detections: Detections, azimuth: Tensor, grid: DirectionGrid) -> Tensor:
    """The evidence (batch, elevation) for a talker at `azimuth` (batch,) at each elevation that the array can tell."""
    meridian = unit_vector(azimuth[:, None], grid.elevations_like(azimuth))
    offsets = detections.slowness.flatten(1, 2)[:, :, None] - grid.slowness(meridian)[:, None]
    sideways = grid.slowness(unit_vector(azimuth + 90, torch.zeros_like(azimuth)))[:, None, None]
    across = (offsets * sideways).sum(-1)
    along_squared = (offsets.square().sum(-1) - across.square()).relu()
    tolerance = AZIMUTH_ERROR * meridian[..., :2].norm(dim=-1)[:, None] + SCATTER
    closeness = (-(across / tolerance).square() / 2 - along_squared / (2 * SCATTER**2)).exp()
    return (closeness * detections.strength.flatten(1)[..., None].square()).sum(1)


def best_elevation(votes: Tensor, grid: DirectionGrid) -> Tensor:
    """(batch,) in degrees: the centre of the highest peak of `votes`, or 0 where they show nobody."""
    angles, (height, index) = grid.elevations_like(votes), votes.max(1, keepdim=True)
    near = (angles - angles[index]).abs() < SUMMIT
    weights = (votes - 0.7 * height).relu() * near
    return ((weights * angles).sum(1) / (weights.sum(1) + 1e-12)).where(height[:, 0] > ENOUGH, 0)


def follow(detections: Detections, azimuth: Tensor, elevation: Tensor | None, grid: DirectionGrid) -> Tensor:
    """The path (batch, block, 3), as unit vectors, of the talker who starts at these angles (batch,).

    Between the blocks in which they are heard, it runs straight.
    """
    state, history = Follower.start(azimuth, 0 * azimuth if elevation is None else elevation, grid), []
    for block in zip(*(part.detach().split(1, 1) for part in detections), strict=True):
        state = state.advanced(Detections(*block), azimuth, elevation is None, grid)
        is_heard = (state.target * (state.tracks.quiet == 0)).sum(1)
        history.append((state.slowness, is_heard, state.tracks.evidence[:, 0] >= KNOWN, state.target[:, 0]))
    places, heard, is_known, at_start = (torch.stack(part, 1) for part in zip(*history, strict=True))
    # Whoever was taken for the talker before somebody spoke from the start was not them.
    is_mistaken = (is_known.cumsum(1) == 0) & is_known.any(1, keepdim=True) & (at_start == 0)
    return grid.unit_vector(torch.stack([*map(bridged, places, heard * ~is_mistaken)]))


def bridged(places: Tensor, weights: Tensor, blocks: float = 3.0) -> Tensor:
    """Smooth `places` (block, 3) over about this many `blocks`, with straight lines where `weights` (block,) are 0."""
    known = weights.nonzero()[:, 0]
    if not len(known):
        return places[:1].expand_as(places)
    times = torch.arange(len(places), device=places.device)
    after = torch.searchsorted(known, times).clamp_max(len(known) - 1)
    before, after = known[(after - 1).clamp_min(0)], known[after]
    share = ((times - before) / (after - before).clamp_min(1)).clamp(0, 1)[:, None].to(places.dtype)
    filled, trust = places[before].lerp(places[after], share), weights.to(places.dtype)[:, None] + BRIDGE
    reach = torch.arange(-round(2 * blocks), round(2 * blocks) + 1, dtype=places.dtype, device=places.device)
    kernel = (-(reach / blocks).square() / 2).exp()[None, None]
    sums = torch.nn.functional.conv1d(torch.cat([filled * trust, trust], 1).T[:, None], kernel, padding="same")[:, 0].T
    return sums[:, :3] / sums[:, 3:]
