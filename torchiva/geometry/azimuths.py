"""Evenly spaced azimuths, over which posteriors are given."""

from __future__ import annotations

import torch
from torch import Tensor

from torchiva.geometry.array import MicArray


def azimuth_grid(array: MicArray, resolution: float) -> Tensor:
    """(direction,) in degrees: the full circle or, for a line, the half anticlockwise from its axis."""
    if not 0.1 <= resolution <= 90:
        raise ValueError(f"expected a resolution of 0.1 to 90 degrees, but got {resolution}")
    azimuths = torch.arange(0, 360, resolution, dtype=torch.float32, device="cpu")
    return azimuths[azimuths <= 180] + array.axis_azimuth if array.is_line else azimuths
