"""Fast independent vector extraction."""

from __future__ import annotations

from torch import Tensor

from torchiva.bss.auxiliary import EIGENVECTOR_LOADING
from torchiva.bss.auxive import AuxIVE
from torchiva.bss.block import Block
from torchiva.primitives import matmul, norm, solve

SQUARINGS = 5


class FIVE(AuxIVE):
    """FIVE (Scheibler and Ono, 2020), which converges in fewer steps than `AuxIVE` and takes the same arguments.

    Each step takes the principal eigenvector of `V^-1 C`. It is found by applying that matrix 32 times to the last
    filter, where `AuxIVE` applies it once. Unlike an eigensolver, that has finite gradients and needs no host.
    """

    loading = EIGENVECTOR_LOADING

    def advance(self, filters: Tensor, block: Block) -> Tensor:
        ratio = solve(self.covariances(filters, block)[0], block.mixture())
        for _ in range(SQUARINGS):
            ratio = ratio * norm(ratio, 2).reciprocal()
            ratio = matmul(ratio, ratio)
        column = matmul(ratio, filters.mH)
        column = column * norm(column, 2).reciprocal() + 1e-6 * filters.mH * norm(filters, 2).reciprocal()
        return column.mH * matmul(column.mH, matmul(block.mixture(), column)).real.abs().rsqrt()
