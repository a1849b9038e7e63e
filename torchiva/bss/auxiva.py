"""Independent vector analysis by the auxiliary-function method."""

from __future__ import annotations

from torch import Tensor

from torchiva.bss.auxiliary import EIGENVECTOR_LOADING, AuxiliaryRule
from torchiva.bss.block import Block
from torchiva.bss.source_models import SourceModel
from torchiva.bss.updates import UPDATES


class AuxIVA(AuxiliaryRule):
    """AuxIVA (Ono, 2011; thesis 3.2.1).

    With fewer sources than microphones this is OverIVA (Scheibler and Ono, 2019), and with `NMF` it is ILRMA.

    Args:
        n_iter: Passes over the clip.
        n_sources: How many sources to return. One for each microphone by default.
        source_model: "laplace", "gauss", `NMF()`, or any module or function from power to weight.
        pilot_weight: The pilot's share of `r^2` (beta in thesis 5.3). The pilot's own level does not matter.
        reference: The microphone, from 0, whose scale the outputs take.
        update: "ip", "ip2" (not online), or "iss" (one source for each microphone only).

    >>> import torch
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
        update: str = "ip",
    ) -> None:
        super().__init__(n_iter, source_model, pilot_weight, reference)
        if n_sources is not None and n_sources < 1:
            raise ValueError(f"n_sources must be at least 1, but got {n_sources}")
        if update not in UPDATES:
            raise ValueError(f"expected update to be one of {list(UPDATES)}, but got {update!r}")
        if update == "ip2" and n_sources == 1:
            raise ValueError("ip2 updates two sources at a time: for one, use FIVE")
        self.n_sources, self.update = n_sources, update
        self.loading = EIGENVECTOR_LOADING if update == "ip2" else 1

    def source_count(self, mics: int) -> int:
        if self.update == "iss" and (self.n_sources or mics) < mics:
            raise ValueError(f"iss needs one source for each of the {mics} microphones: for fewer, use ip or ip2")
        return self.n_sources or mics

    def advance(self, filters: Tensor, block: Block) -> Tensor:
        return UPDATES[self.update](filters, self.covariances(filters, block), block)
