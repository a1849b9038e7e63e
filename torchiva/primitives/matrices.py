"""Small operations on stacks of complex matrices (..., mic, mic)."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from torchiva.core.constants import is_transforming, kept
from torchiva.core.precision import full_precision
from torchiva.core.replacement import replaceable
from torchiva.primitives import plain
from torchiva.primitives.dispatch import forms_for, matmul, solve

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
    if is_transforming() or not covariances.is_complex():
        return plain.whitening(covariances)
    if torch.is_grad_enabled() and covariances.requires_grad:
        return _Whitening.apply(covariances)
    return forms_for(covariances).whitening(covariances)


class _Whitening(torch.autograd.Function):
    """`dW = -F(W dC W^H) W`, where `F` keeps the lower triangle and half of the diagonal (Murray, 2016)."""

    @staticmethod
    def forward(ctx: Any, covariances: Tensor) -> Tensor:
        ctx.save_for_backward(white := forms_for(covariances).whitening(covariances))
        return white

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        (white,) = ctx.saved_tensors
        with full_precision(gradient):
            lower = matmul(gradient, white.mH).tril() * (identity(white) / 4 - 0.5)
            return matmul(matmul(white.mH, lower + lower.mH), white)


def eigenvectors(matrices: Tensor) -> Tensor:
    """Of Hermitian matrices, as columns in rising order of their eigenvalues. CUDA takes only so many at a time."""
    parts = matrices.flatten(0, -3).split(MOST_IN_EIGH)
    return torch.cat([torch.linalg.eigh(part).eigenvectors for part in parts]).view(matrices.shape)
