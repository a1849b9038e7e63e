"""What the auxiliary-function rules share."""

from __future__ import annotations

from torch import Tensor

from torchiva.bss.block import Block
from torchiva.bss.rule import Rule
from torchiva.bss.source_models import SourceModel, frame_weights

EIGENVECTOR_LOADING = 1000  # so that rounding errors in a covariance's empty directions do not pass for a source


class AuxiliaryRule(Rule):
    """A rule with no step size, which solves for each filter from a weighted covariance."""

    equivariant = True

    def __init__(self, n_iter: int, source_model: str | SourceModel, pilot_weight: float, reference: int) -> None:
        super().__init__(n_iter, source_model, reference)
        if not 0 <= pilot_weight < 1:
            raise ValueError(f"expected pilot_weight from 0 up to, but not including, 1, but got {pilot_weight}")
        self.pilot_weight = pilot_weight

    def covariances(self, filters: Tensor, block: Block) -> Tensor:
        """`V = E[C'(r) / r x x^H]` (thesis 3.31; Janský et al., 15): (source, batch, freq, mic, mic)."""
        mix = 1 - self.pilot_weight, self.pilot_weight
        weights = frame_weights(self.source_model, filters, block, mix, match=True)
        return block.loaded(block.average("weighted", block.weighted_covariance(weights)))
