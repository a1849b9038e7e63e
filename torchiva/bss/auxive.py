"""Independent vector extraction by the auxiliary-function method."""

from __future__ import annotations

from torch import Tensor

from torchiva.bss.auxiliary import AuxiliaryRule
from torchiva.bss.block import Block
from torchiva.bss.source_models import SourceModel
from torchiva.primitives import matmul, solve
from torchiva.primitives.composites import normalize


class AuxIVE(AuxiliaryRule):
    """AuxIVE (Janský, Čmejla and Kounovský), which extracts one source.

    Each step takes `a` from the orthogonal constraint (7), solves `V w = a` (16), and scales so that `w^H a = 1`.
    The paper leaves the scale of `a` free. Here it is the one that gives every bin of the output unit power, so that
    all bins count alike in `r`, and nothing drifts in a long stream.

    Args:
        n_iter: Passes over the clip.
        source_model: "laplace", "gauss", `NMF()`, or any module or function from power to weight.
        pilot_weight: The pilot's share of `r^2` (beta in thesis 5.3). The pilot's own level does not matter.
        reference: The microphone, from 0, whose scale the output takes.

    >>> import torch
    >>> AuxIVE(n_iter=5)(torch.randn(4, 65, 50, dtype=torch.complex64), pilot=torch.rand(1, 1, 50)).shape
    torch.Size([1, 65, 50])
    """

    def __init__(
        self,
        n_iter: int = 20,
        source_model: str | SourceModel = "laplace",
        pilot_weight: float = 0.9,
        reference: int = 0,
    ) -> None:
        super().__init__(n_iter, source_model, pilot_weight, reference)

    def source_count(self, mics: int) -> int:
        return 1

    def advance(self, filters: Tensor, block: Block) -> Tensor:
        mixing = normalize(matmul(block.mixture(), filters.mH), filters, True)
        return normalize(solve(self.covariances(filters, block)[0], mixing).mH, mixing, False)
