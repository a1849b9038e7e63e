"""Directions, steering vectors and the diffuse field.

Azimuth is in degrees, anticlockwise from +x. Elevation is in degrees above the x-y plane.
"""

from __future__ import annotations

import math

import torch
from torch import Tensor

SPEED_OF_SOUND = 343.0  # metres a second


def unit_vector(azimuth: Tensor, elevation: Tensor) -> Tensor:
    """The direction towards a source: angles (...) in degrees to (..., 3)."""
    azimuth, elevation = torch.broadcast_tensors(azimuth.deg2rad(), elevation.deg2rad())
    return torch.stack([azimuth.cos() * elevation.cos(), azimuth.sin() * elevation.cos(), elevation.sin()], -1)


def angles_of(direction: Tensor) -> tuple[Tensor, Tensor]:
    """The azimuth (...), from 0 to 360, and the elevation (...) of vectors (..., 3)."""
    x, y, z = direction.unbind(-1)
    level = (x.square() + y.square() + 1e-12).sqrt()
    return y.atan2(x.where(level > 2e-6, 1)).rad2deg() % 360, z.atan2(level).rad2deg()


def angle_between(first: Tensor, second: Tensor | float) -> Tensor:
    """The shorter way round between two azimuths, from 0 to 180 degrees."""
    return ((first - second + 180) % 360 - 180).abs()


def steering_vectors(positions: Tensor, directions: Tensor, frequencies: Tensor) -> Tensor:
    """Plane-wave responses relative to the first microphone (thesis 3.32).

    Args:
        positions: (..., mic, 3) in metres.
        directions: (..., direction, 3) unit vectors towards the sources.
        frequencies: (freq,) in hertz.

    Returns:
        (..., freq, direction, mic), complex, of magnitude 1.
    """
    lead = (directions[..., None, :] * (positions - positions[..., :1, :])[..., None, :, :]).sum(-1) / SPEED_OF_SOUND
    phase = 2 * math.pi * frequencies[:, None, None] * lead[..., None, :, :]
    return torch.complex(phase.cos(), phase.sin())


def diffuse_coherence(positions: Tensor, frequencies: Tensor) -> Tensor:
    """Coherence of a spherically isotropic field: (..., mic, 3) and (freq,) to real (..., freq, mic, mic)."""
    return torch.sinc(2 * frequencies[:, None, None] * distances(positions)[..., None, :, :] / SPEED_OF_SOUND)


def distances(positions: Tensor) -> Tensor:
    """Between every two microphones: (..., mic, 3) to (..., mic, mic)."""
    return (positions[..., :, None, :] - positions[..., None, :, :]).norm(dim=-1)
