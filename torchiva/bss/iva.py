"""Independent vector analysis by natural gradient."""

from __future__ import annotations

from torch import Tensor

from torchiva.bss.block import Block
from torchiva.bss.rule import Rule
from torchiva.bss.source_models import SourceModel, frame_weights
from torchiva.primitives import identity, matmul, norm

STEP_SIZES = {"gradient": 1.5, "level": 1.0, "none": 0.1}
MAX_CHANGE = 0.15  # the largest norm of a normalized step in one bin, relative to the filters


class IVA(Rule):
    """Natural-gradient IVA (Kim et al., 2007; thesis 3.7 and 3.22 to 3.26), with one source for each microphone.

    Each step adds `step_size (D - R) W` to the filters `W`, where `R = E[phi(y) y^H]`. A normalized step is
    shortened in any bin where it would change the filters by more than 15 %, which keeps them invertible. On a
    whole clip it also shrinks to zero over the iterations, since steps of one size would never settle.

    Args:
        n_iter: Steps on the whole clip.
        step_size: By default, one that suits `normalization`.
        normalization: "gradient" divides the step by its norm over all bins (4.10). "level" divides each bin's by
            the input's running magnitude there (3.25). "none" is the plain step (3.9), on an input of unit power.
        nonholonomic: If true, `D` is the diagonal of `R` (3.24), so silent sources are not amplified. Else `D = I`.
        source_model: "laplace", "gauss", `NMF()`, or any module or function from power to weight.
        reference: The microphone, from 0, whose scale the outputs take.
    """

    pilot_mix = (1.0, 0.0)

    def __init__(
        self,
        n_iter: int = 200,
        step_size: float | None = None,
        normalization: str = "gradient",
        nonholonomic: bool = True,
        source_model: str | SourceModel = "laplace",
        reference: int = 0,
    ) -> None:
        super().__init__(n_iter, source_model, reference)
        if normalization not in STEP_SIZES:
            raise ValueError(f"expected normalization to be one of {list(STEP_SIZES)}, but got {normalization!r}")
        if step_size is not None and not step_size > 0:
            raise ValueError(f"step_size must be positive, but got {step_size}")
        self.step_size = step_size or STEP_SIZES[normalization]
        self.normalization, self.nonholonomic = normalization, nonholonomic

    def check_guides(self, pilot: Tensor | None, steering: Tensor | None) -> None:
        super().check_guides(pilot, steering)
        if pilot is not None:
            raise ValueError("IVA takes no pilot: use SIVA")

    def constrain(self, step: Tensor, filters: Tensor, block: Block) -> Tensor:
        """Add any further term to the natural gradient `step` (batch, freq, source, mic)."""
        return step

    def advance(self, filters: Tensor, block: Block) -> Tensor:
        weights = frame_weights(self.source_model, filters, block, self.pilot_mix, match=False)
        rows = matmul(filters.movedim(2, 0)[..., None, :], block.weighted_covariance(weights))
        scored = matmul(rows[..., 0, :].movedim(0, 2), filters.mH)
        eye = identity(scored)
        relative = scored * (eye - 1) if self.nonholonomic else eye - scored
        step = self.constrain(matmul(relative, filters), filters, block)
        if self.normalization == "none":
            return filters.add(step, alpha=self.step_size)
        if self.normalization == "gradient":
            divisor = norm(step, 3)
        else:
            divisor = block.mixture().diagonal(dim1=-2, dim2=-1).real.mean(-1).sqrt()[..., None, None]
        divisor = divisor.maximum(norm(relative, 2) * (self.step_size / MAX_CHANGE))
        return filters.add(step * divisor.reciprocal(), alpha=self.step_size * block.remaining**2)
