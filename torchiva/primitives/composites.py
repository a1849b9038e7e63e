"""Short runs of torch operations that a CPU does in one pass where no gradient is wanted.

In those with `lags`, `z[t]` stacks `x[t - lag]` for each lag in turn, with zeros before the first frame. Their fused
forms never make those copies.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar, cast

import torch
from torch import Tensor
from torch.nn.functional import pad

from torchiva.primitives import plain
from torchiva.primitives.dispatch import covariance, fused, solve, suits_numba
from torchiva.primitives.matrices import load_diagonal
from torchiva.primitives.planes import apply_filters, correlation, from_planes
from torchiva.primitives.planes import to_planes as plain_planes

Function = TypeVar("Function", bound=Callable)

MOST_IN_BATCHED_SOLVE = 16  # unknowns; for more, CUDA goes through MAGMA, which waits for the host


def fusable(function: Function) -> Function:
    """Let the function of the same name in `cpu` stand in for this one."""

    @wraps(function)
    def call(*args: Any) -> Tensor:
        if suits_numba(*[value for value in args if isinstance(value, Tensor)]):
            return getattr(fused("cpu"), function.__name__)(*args)
        return function(*args)

    return cast(Function, call)


to_planes = fusable(plain_planes)
residual_convolution = fusable(plain.residual_convolution)


@fusable
def load_items(matrices: Tensor, relative: Tensor, absolute: float) -> Tensor:
    """`load_diagonal` of (..., batch, freq, mic, mic), with a `relative` loading (batch,) for each item."""
    return load_diagonal(matrices, relative[:, None, None], absolute)


@fusable
def normalize(vectors: Tensor, duals: Tensor, by_root: bool) -> Tensor:
    """Divide rows (..., 1, n) by `|Re(row column)|` for the columns `duals`, or by its root. Or columns, with rows."""
    size = (vectors * duals.mT).real.sum((-2, -1), keepdim=True).abs()
    return vectors * (size.rsqrt() if by_root else size.reciprocal())


@fusable
def delayed_covariance(planes: Tensor, weights: Tensor, lags: tuple[int, ...]) -> Tensor:
    """`sum_t weight z z^H` for `weights` (batch, freq, 1, frame): complex (batch, freq, lag * mic, lag * mic)."""
    real, imag = _delayed(planes, lags).chunk(2, 2)
    # The sum of a Hermitian matrix's real and imaginary parts holds all of it, and takes half the arithmetic.
    both = ((imag + real) * weights) @ real.mT + ((imag - real) * weights) @ imag.mT
    return torch.complex(both + both.mT, both - both.mT) / 2


@fusable
def filter_delayed(filters: Tensor, planes: Tensor, lags: tuple[int, ...]) -> Tensor:
    """`w^H z` for each row of `filters` (batch, freq, source, lag * mic), as planes."""
    return apply_filters(filters, _delayed(planes, lags))


@fusable
def least_squares(
    x: Tensor, wanted: Tensor, weights: Tensor, relative: float, absolute: float
) -> tuple[Tensor, Tensor]:
    """The filters that minimize `sum_t weight |s - w^H x|^2` in each bin, under `load_diagonal`, and their output.

    `x` (batch, mic, freq, frame) and `wanted` (batch, freq, frame) are complex. The filters are (batch, freq, 1, mic).
    """
    planes = to_planes(x)
    loaded = load_diagonal(covariance(planes, weights[:, None])[0], relative, absolute)
    filters = solve(loaded, correlation(planes, to_planes((wanted * weights)[:, None]))).mH
    return filters, from_planes(apply_filters(filters, planes))[:, 0]


def solve_definite(matrices: Tensor, columns: Tensor) -> Tensor:
    """`solve` for positive definite systems of any size. A GPU eliminates their unknowns a block at a time."""
    size = MOST_IN_BATCHED_SOLVE
    if matrices.is_cpu or (others := matrices.shape[-1] - size) <= 0:
        return solve(matrices, columns)
    top, bottom = torch.cat([matrices, columns], -1).split([size, others], -2)
    solved = solve(top[..., :size], top[..., size:])
    complement = bottom[..., size:] - bottom[..., :size] @ solved
    lower = solve_definite(complement[..., :others], complement[..., others:])
    return torch.cat([solved[..., others:] - solved[..., :others] @ lower, lower], -2)


def _delayed(planes: Tensor, lags: tuple[int, ...]) -> Tensor:
    if lags == (0,):
        return planes
    padded = pad(planes, (max(lags), 0)).unflatten(2, (2, -1))
    return torch.cat([padded.narrow(-1, max(lags) - lag, planes.shape[-1]) for lag in lags], 3).flatten(2, 3)
