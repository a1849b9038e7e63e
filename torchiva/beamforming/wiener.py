"""The weighted multichannel Wiener filter: the least-squares fit of the microphones to an estimate of the target.

In each bin it minimizes `sum_t c |s - w^H x|^2`, for an estimate `s` and weights `c`, by solving `V w = a` with
`V = sum_t c x x^H` and `a = sum_t c x s*`. AuxIVE's step (Janský et al., 15 and 16) has the same form, with its own
last output in the place of `s`.
"""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn.functional import pad

from torchiva.primitives.composites import least_squares

LOADING = 1e-6  # of the trace of `V`
NEIGHBOURS = 9  # bins over which the estimate's local power is taken
FLOOR = 0.1  # of the estimate's mean power in each bin
TINY = 1e-12


def fit_clip(x: Tensor, estimate: Tensor, confidence: Tensor, valid: Tensor) -> tuple[Tensor, Tensor]:
    """One filter for each bin of a whole clip.

    The weights are `confidence / r`, where `r` is the estimate's local magnitude, as in the Laplace source model.

    Args:
        x: Complex (batch, mic, freq, frame), of about unit mean power.
        estimate: Complex (batch, freq, frame).
        confidence: Positive (batch, freq, frame).
        valid: (batch, 1, frame), 1 inside each item's length.

    Returns:
        The filters (batch, freq, 1, mic), and their output (batch, freq, frame) at the scale of the estimate.
    """
    power = (estimate * estimate.conj()).real.mT  # frequency last, as it lies in memory
    local = pad(power, (NEIGHBOURS // 2, NEIGHBOURS // 2)).unfold(-1, power.shape[-1], 1).sum(-2).mT
    frames = valid.sum(-1, keepdim=True)
    relative = local / (local.sum(-1, keepdim=True) / frames + TINY)
    filters, output = least_squares(x, estimate, (relative + FLOOR).rsqrt() / frames * confidence, LOADING, TINY)
    scale = matching_scale(output, estimate, TINY)
    return filters * scale[..., None], output * scale


def matching_scale(output: Tensor, wanted: Tensor, floor: float) -> Tensor:
    """The complex factor (..., 1) that brings `output` (..., frame) closest to `wanted`."""
    energy = torch.view_as_real(output).square().sum(-2).sum(-1)
    return ((wanted * output.conj()).sum(-1) / (energy + floor))[..., None]
