"""First-order ambisonics as a small array, so that its directions, which are in gains, become delays."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn.functional import conv1d

from torchiva.core.constants import constant
from torchiva.core.precision import full_precision
from torchiva.geometry.steering import SPEED_OF_SOUND

_STEP = 0.0127  # metres along each axis, of a tetrahedron with edges of 18 mm
POSITIONS = ((0.0, 0.0, 0.0), (_STEP, _STEP, 0.0), (_STEP, 0.0, _STEP), (0.0, _STEP, _STEP))
REACH = 15  # taps on each side of the differentiator


def virtual_microphones(ambix: Tensor, sample_rate: int) -> Tensor:
    """From channels (batch, 4, time) in the order W, Y, Z, X and with SN3D gains, to microphones at POSITIONS.

    To first order, the pressure at `r` is `W + (r . (X, Y, Z))' / c`, with the derivative taken in time. The first
    microphone is W itself.
    """
    if not ambix.shape[-1]:
        return ambix
    lags = torch.arange(-REACH, REACH + 1, dtype=ambix.dtype, device=ambix.device)
    slope = (-(lags * torch.pi).cos() / lags).where(lags != 0, 0) * (lags * torch.pi / (2 * REACH + 2)).cos().square()
    weights = constant(ambix, POSITIONS).roll(-1, 1)[..., None] * slope * (sample_rate / SPEED_OF_SOUND)
    with full_precision(ambix):
        return ambix[:, :1] + conv1d(ambix[:, 1:], weights, padding=REACH)
