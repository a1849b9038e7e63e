"""Small operations on stacks of complex matrices (..., mic, mic)."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

from torchiva.core.constants import kept
from torchiva.core.replacement import replaceable
from torchiva.primitives.dispatch import fused, solve, suits_numba

MOST_IN_EIGH = 16_384


def identity(like: Tensor, column: int | None = None) -> Tensor:
    """The (n, n) identity that matches `like` (..., n, m), or one `column` (n, 1) of it. Do not write to it."""
    return _identity(like, like.shape[-2], column)


@kept
def _identity(like: Tensor, size: int, column: int | None) -> Tensor:
    eye = torch.eye(size, dtype=like.dtype, device=like.device)
    return eye if column is None else eye[:, column, None].clone()


def inverse(matrices: Tensor) -> Tensor:
    return solve(matrices, identity(matrices))


def norm(tensor: Tensor, axes: int) -> Tensor:
    """The Euclidean norm over the last `axes` axes, which are kept with size 1. It is never quite zero."""
    reals = torch.view_as_real(tensor).flatten(-2)
    return torch.linalg.vector_norm(reals, dim=tuple(range(-axes, 0)), keepdim=True).clamp_min(1e-10)


def load_diagonal(matrices: Tensor, relative: float | Tensor, absolute: float) -> Tensor:
    """Add `relative` times the trace, plus `absolute`, to the diagonal."""
    loading = matrices.diagonal(dim1=-2, dim2=-1).real.sum(-1, keepdim=True) * relative + absolute
    return matrices.addcmul(loading[..., None], identity(matrices))


@replaceable
def whitening(covariances: Tensor) -> Tensor:
    """The lower-triangular `W` for which `W C W^H = I`."""
    if not (covariances.is_complex() and suits_numba(covariances)):
        return inverse(torch.linalg.cholesky_ex(covariances).L)
    stack = np.ascontiguousarray(covariances.numpy(force=True)).reshape(-1, *covariances.shape[-2:])
    fused("hermitian_kernels").whitening(stack, white := np.zeros_like(stack))
    return torch.from_numpy(white.reshape(covariances.shape))


def eigenvectors(matrices: Tensor) -> Tensor:
    """Of Hermitian matrices, as columns in rising order of their eigenvalues. CUDA takes only so many at a time."""
    parts = matrices.flatten(0, -3).split(MOST_IN_EIGH)
    return torch.cat([torch.linalg.eigh(part).eigenvectors for part in parts]).view(matrices.shape)
