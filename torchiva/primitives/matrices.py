"""Small operations on stacks of complex matrices (..., mic, mic)."""

from __future__ import annotations

import torch
from torch import Tensor

from torchiva.primitives.dispatch import solve


def identity(like: Tensor) -> Tensor:
    """The (mic, mic) identity that matches `like` (..., mic)."""
    return torch.eye(like.shape[-1], dtype=like.dtype, device=like.device)


def inverse(matrices: Tensor) -> Tensor:
    return solve(matrices, identity(matrices))


def load_diagonal(matrices: Tensor, relative: float | Tensor, absolute: float) -> Tensor:
    """Add `relative` times the trace, plus `absolute`, to the diagonal."""
    loaded = matrices.clone()
    diagonal = loaded.diagonal(dim1=-2, dim2=-1).real
    diagonal += diagonal.sum(-1, keepdim=True) * relative + absolute
    return loaded


def whitening(covariances: Tensor) -> Tensor:
    """The lower-triangular `W` for which `W C W^H = I`."""
    return inverse(torch.linalg.cholesky_ex(covariances).L)
