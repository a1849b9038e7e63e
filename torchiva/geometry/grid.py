"""The directions that an array can tell apart.

An array hears only the part of a direction that lies in the space of its microphones: one coordinate for a line, two
for a plane, and all three for a solid. That part is called the *slowness* here, as it sets the delays.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from torchiva.core.constants import kept

FLAT = 0.08  # of an array's greatest extent; in a thinner dimension it hears nothing
# Between neighbouring points, for lines, planes and solids. 0.12 is 7 degrees.
SPACINGS = {1: 0.04, 2: 0.12, 3: 0.15}
NEIGHBOURS = 19
RISE = 2.5  # degrees between the elevations that are tried
LEVEL = 0.98  # the upward part of a horizontal plane's normal, at least
REACH = 1.12  # past 1, since sound that bends around a rigid body takes longer than a plane wave


@dataclass(frozen=True, eq=False)
class DirectionGrid:
    """Evenly spread slownesses.

    Attributes:
        points: (direction, 3), in the array's own x, y and z.
        projection: (3, 3), from a unit vector to its slowness.
        normal: (3,), the side taken where the array cannot tell: above a plane, or anticlockwise from a line.
        rank: 1 for a line, 2 for a plane, and 3 for a solid.
        upward: For a horizontal plane, 1 if `normal` points up and -1 if down. For other arrays, 0.
    """

    points: Tensor
    projection: Tensor
    normal: Tensor
    rank: int
    upward: int

    @classmethod
    def of(cls, positions: Tensor, front: Sequence[float] | None = None, coarseness: float = 1) -> DirectionGrid:
        """For microphones at `positions` (mic, 3), which may face a `front` (3,). The tensors are on the CPU."""
        positions = positions.detach().cpu().double()
        _, extents, axes = torch.linalg.svd(positions - positions.mean(0))
        rank = int((extents > FLAT * extents[0]).sum())
        span = axes[:rank]
        projection, lattice = span.T @ span, _lattice(rank, coarseness * SPACINGS[rank])
        sides = torch.eye(3, dtype=span.dtype)[[2, 1, 0] if rank == 2 else [1, 0]]
        if rank == 1:
            x, y, _ = span[0].tolist()
            turn = math.radians(round(math.degrees(math.atan2(y, x)), 6) % 180)
            sides[0] = sides.new_tensor([-math.sin(turn), math.cos(turn), 0])
        sides = sides if front is None else torch.cat([sides.new_tensor([front]), sides])
        unheard = sides - sides @ projection
        normal = torch.nn.functional.normalize(unheard[(unheard.norm(dim=1) > 0.1).int().argmax()], dim=0, eps=0.1)
        return cls(
            (lattice @ span).float(),
            projection.float(),
            normal.float(),
            rank,
            round(float(normal[2])) * (rank == 2 and abs(float(normal[2])) > LEVEL),
        )

    def points_like(self, like: Tensor) -> Tensor:
        """`points`, with the device and precision of `like`."""
        return _moved(like, self, "points")

    def neighbours_like(self, like: Tensor) -> Tensor:
        """(direction, NEIGHBOURS): the indices of each point's nearest, itself first, on the device of `like`."""
        return _neighbours(like, self)

    def elevations_like(self, like: Tensor) -> Tensor:
        """(elevation,) in degrees: those that the array can tell apart, with the device and precision of `like`."""
        lowest, highest = (0, 0) if self.rank == 1 else sorted((0, 90 * self.upward)) if self.upward else (-90, 90)
        return torch.arange(lowest, highest + RISE / 2, RISE, dtype=like.dtype, device=like.device)

    def slowness(self, direction: Tensor) -> Tensor:
        """The part (..., 3) of unit vectors (..., 3) that the array hears."""
        return (direction[..., None] * _moved(direction, self, "projection")).sum(-2)

    def unit_vector(self, slowness: Tensor) -> Tensor:
        """The direction (..., 3) that has this `slowness` (..., 3), on the side of `normal`."""
        missing = (1 - slowness.square().sum(-1, keepdim=True)).clamp_min(1e-8).sqrt() * (self.rank < 3)
        return torch.nn.functional.normalize(slowness + missing * _moved(slowness, self, "normal"), dim=-1)


@kept
def _moved(like: Tensor, grid: DirectionGrid, name: str) -> Tensor:
    return getattr(grid, name).to(like)


@kept
def _neighbours(like: Tensor, grid: DirectionGrid) -> Tensor:
    gaps = (grid.points[:, None] - grid.points).norm(dim=-1)
    return gaps.topk(NEIGHBOURS, largest=False).indices.to(like.device)


def _lattice(rank: int, spacing: float) -> Tensor:
    """Points (direction, rank): along a line, in triangles over a disc, or spiralling on a sphere."""
    if rank == 3:
        count = round(8 * math.pi / math.sqrt(3) / spacing**2)
        index = torch.arange(count, dtype=torch.float64)
        height, turn = (2 * index + 1) / count - 1, index * math.pi * (3 - math.sqrt(5))
        ring = (1 - height**2).sqrt()
        return torch.stack([ring * turn.cos(), ring * turn.sin(), height], 1)
    reach = round(2 * REACH / spacing)
    steps = spacing * torch.arange(-reach, reach + 1, dtype=torch.float64)
    if rank == 1:
        return steps[steps.abs() <= REACH + 1e-6, None]
    points = torch.cartesian_prod(steps, steps) @ steps.new_tensor([[1, 0], [0.5, math.sqrt(3) / 2]])
    return points[points.norm(dim=1) <= REACH]
