"""The weighted multichannel Wiener filter: the least-squares fit of the microphones to an estimate of the target.

In each bin it minimizes `sum_t c |s - w^H x|^2`, for an estimate `s` and weights `c`, by solving `V w = a` with
`V = sum_t c x x^H` and `a = sum_t c x s*`. AuxIVE's step (Janský et al., 15 and 16) has the same form, with its own
last output in the place of `s`.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from torchiva.primitives import apply_filters, correlation, covariance, from_planes, solve, to_planes

LOADING = 1e-6  # of the trace of `V`
NEIGHBOURS = 9  # bins over which the estimate's local power is taken
FLOOR = 0.1  # of the estimate's mean power in each bin
TINY = 1e-12


class NormalEquations(NamedTuple):
    """`covariance` V (batch, freq, n, n) and `correlation` a (batch, freq, n, 1), for n unknowns in each bin."""

    covariance: Tensor
    correlation: Tensor

    @classmethod
    def of(cls, planes: Tensor, estimate: Tensor, weights: Tensor) -> NormalEquations:
        """From `planes` (batch, freq, 2 * n, frame), and a complex `estimate` and `weights` (batch, freq, frame)."""
        weighted = to_planes((estimate * weights)[:, None])
        return cls(covariance(planes, weights[:, None])[0], correlation(planes, weighted))

    def power(self) -> Tensor:
        """The diagonal (batch, freq, n) of V."""
        return self.covariance.diagonal(dim1=-2, dim2=-1).real

    def filters(self, loading: Tensor, prior: Tensor | float = 0.0) -> Tensor:
        """The rows `w^H` (batch, freq, 1, n), under a penalty of `loading |w - prior|^2`. Both are (batch, freq, n)."""
        loaded = self.covariance.clone()
        loaded.diagonal(dim1=-2, dim2=-1).add_(loading)
        return solve(loaded, self.correlation + (loading * prior)[..., None]).mH


def fit_clip(planes: Tensor, estimate: Tensor, confidence: Tensor, valid: Tensor) -> tuple[Tensor, Tensor]:
    """One filter for each bin of a whole clip.

    The weights are `confidence / r`, where `r` is the estimate's local magnitude, as in the Laplace source model.

    Args:
        planes: (batch, freq, 2 * mic, frame), of about unit mean power.
        estimate: Complex (batch, freq, frame).
        confidence: Positive (batch, freq, frame).
        valid: (batch, 1, frame), 1 inside each item's length.

    Returns:
        The filters (batch, freq, 1, mic), and their output (batch, freq, frame) at the scale of the estimate.
    """
    power = estimate.real.square() + estimate.imag.square()
    local = pad(power, (0, 0, NEIGHBOURS // 2, NEIGHBOURS // 2)).unfold(1, NEIGHBOURS, 1).sum(-1)
    frames = valid.sum(-1, keepdim=True)
    relative = local / (local.sum(-1, keepdim=True) / frames + TINY)
    equations = NormalEquations.of(planes, estimate, confidence * (relative + FLOOR).rsqrt() / frames)
    filters = equations.filters(LOADING * equations.power().sum(-1, keepdim=True) + TINY)
    output = from_planes(apply_filters(filters, planes))[:, 0]
    scale = matching_scale(output, estimate, TINY)
    return filters * scale[..., None], output * scale


def matching_scale(output: Tensor, wanted: Tensor, floor: float) -> Tensor:
    """The complex factor (..., 1) that brings `output` (..., frame) closest to `wanted`."""
    energy = torch.view_as_real(output).square().sum((-1, -2))
    return ((wanted * output.conj()).sum(-1) / (energy + floor))[..., None]
