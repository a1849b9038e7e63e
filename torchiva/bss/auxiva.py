"""Independent vector analysis by the auxiliary-function method."""

from __future__ import annotations

import torch
from torch import Tensor

from torchiva.bss.auxiliary import AuxiliaryRule
from torchiva.bss.block import Block
from torchiva.bss.scaling import mixing_vectors
from torchiva.bss.source_models import SourceModel
from torchiva.primitives import matmul, solve


class AuxIVA(AuxiliaryRule):
    """AuxIVA with iterative projection (Ono, 2011; thesis 3.2.1).

    For each source in turn, `w = V^-1 a`, scaled so that `w^H V w = 1`, where `a` is that source's column of the
    mixing matrix. With fewer sources than microphones this is OverIVA (Scheibler and Ono, 2019).

    Args:
        n_iter: Passes over the clip.
        n_sources: How many sources to return. One for each microphone by default.
        source_model: "laplace", "gauss", or a callable from power to weight.
        pilot_weight: The pilot's share of `r^2` (beta in thesis 5.3). The pilot's own level does not matter.
        reference: The microphone, from 0, whose scale the outputs take.

    >>> AuxIVA(n_iter=5, n_sources=2)(torch.randn(3, 4, 65, 50, dtype=torch.complex64)).shape
    torch.Size([3, 2, 65, 50])
    """

    def __init__(
        self,
        n_iter: int = 20,
        n_sources: int | None = None,
        source_model: str | SourceModel = "laplace",
        pilot_weight: float = 0.9,
        reference: int = 0,
    ) -> None:
        super().__init__(n_iter, source_model, pilot_weight, reference)
        if n_sources is not None and n_sources < 1:
            raise ValueError(f"n_sources must be at least 1, but got {n_sources}")
        self.n_sources = n_sources

    def source_count(self, mics: int) -> int:
        return self.n_sources or mics

    def advance(self, filters: Tensor, block: Block) -> Tensor:
        covariances, mixing = self.covariances(filters, block).unbind(), {}
        # The filters updated first take the weakest directions, so with a pilot, source 0 goes last.
        for source in range(len(covariances))[:: 1 if block.pilot is None else -1]:
            mixing[source] = mixing_vectors(filters, block.mixture, source)
            filters = filters.clone()
            filters[..., source, :] = solve(covariances[source], mixing[source])[..., 0].conj()
        # No filter's scale changes the others' updates, so all are scaled at once, by w^H V w = w^H a.
        columns = torch.stack([mixing[source] for source in sorted(mixing)], -3)
        return filters * matmul(filters[..., None, :], columns)[..., 0].real.abs().rsqrt()
