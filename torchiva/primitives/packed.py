"""Hermitian matrices in half the memory, with frequency last, where element-wise work is quickest.

The real part of such a matrix is symmetric and its imaginary part antisymmetric, so their sum holds both. That sum is
the *packed* matrix. Scaling rows and columns alike, and adding matrices, work on it unchanged.
"""

from __future__ import annotations

import torch
from torch import Tensor

from torchiva.core.replacement import replaceable
from torchiva.primitives.dispatch import fused, solve, suits_numba


@replaceable
def solve_packed(matrices: Tensor, columns: Tensor) -> Tensor:
    """Solve positive definite systems (batch, n, n, freq).

    `columns` and the result are (batch, n, 2, freq), as real and imaginary parts.
    """
    if suits_numba(matrices, columns):
        result = columns.new_empty(columns.shape)
        arrays = (part.detach().contiguous().numpy() for part in (matrices, columns, result))
        fused("hermitian_kernels").solve_packed(*arrays)
        return result
    packed, (real, imag) = matrices.permute(0, 3, 1, 2), columns.permute(0, 3, 1, 2).chunk(2, -1)
    solution = solve(torch.complex(packed + packed.mT, packed - packed.mT), 2 * torch.complex(real, imag))
    return torch.view_as_real(solution[..., 0]).permute(0, 2, 3, 1)
