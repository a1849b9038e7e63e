"""The direction that the caller gives a stream.

The step takes it as a tensor (batch, 3): the azimuth, the elevation, and 1 if that is to be searched for or else 0.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from torchiva.geometry.array import MicArray
from torchiva.geometry.inputs import flatten_angle

Angle = float | Tensor


class Direction(NamedTuple):
    """`azimuth` and `elevation` (...) in degrees, on the CPU, and whether the elevation is being searched for."""

    azimuth: Tensor
    elevation: Tensor
    searching: bool

    @classmethod
    def unknown(cls, array: MicArray) -> Direction:
        return cls(torch.zeros(()), torch.zeros(()), array.grid.rank > 1)

    @property
    def angles(self) -> Tensor:
        """(..., 2)."""
        return torch.stack(torch.broadcast_tensors(self.azimuth.float(), self.elevation.float()), -1)

    def turned(self, array: MicArray, azimuth: Angle, elevation: Angle | None, batch: torch.Size | None) -> Direction:
        """With no `elevation`, the last one holds. The angles must fit the `batch` shape, if that is known."""
        rise = self.elevation if elevation is None else torch.as_tensor(elevation).cpu()
        pair = torch.broadcast_tensors(torch.as_tensor(azimuth).cpu().double(), rise)
        Direction(pair[0], rise, False).flat(pair[0], pair[0].shape if batch is None else batch)
        return Direction(array.in_front(pair[0]), rise, self.searching and elevation is None)

    def flat(self, like: Tensor, batch: torch.Size) -> Tensor:
        """As the step takes it, with the precision and device of `like`. Angles that make no sense are refused."""
        azimuth = flatten_angle(self.azimuth, batch, like, "azimuth")
        elevation = flatten_angle(self.elevation, batch, like, "elevation")
        return torch.stack([azimuth, elevation, torch.full_like(azimuth, self.searching)], 1)
