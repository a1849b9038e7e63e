"""Geometrically constrained IVA."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from torchiva.bss.block import Block
from torchiva.bss.iva import IVA
from torchiva.primitives import norm

BLOCKING_GAIN = 5.0  # what is left of a compact array's signal is faint, and the beam learns nothing from faint outputs


class CIVA(IVA):
    """IVA whose first filter is drawn towards a steering vector (Khan, Taseska and Habets, 2015; thesis 3.2.2).

    Call it with `steering` (..., freq, mic), as `MicArray.steering` gives. The target is output 0.

    Args:
        penalty: The weight, lambda, of `sum_k (cos zeta - 1)^2` (3.34), where zeta is the angle between the two.
        settings: Those of `IVA`.
    """

    def __init__(self, *, penalty: float = 0.001, **settings: Any) -> None:
        super().__init__(**settings)
        if not penalty >= 0:
            raise ValueError(f"penalty cannot be negative, but got {penalty}")
        self.penalty = penalty

    def check_guides(self, pilot: Tensor | None, steering: Tensor | None) -> None:
        if steering is None or pilot is not None:
            raise ValueError("CIVA needs steering vectors, as steering=..., and takes no pilot")

    def initial_filters(self, usable: Tensor, steering: Tensor | None) -> Tensor:
        """The first filter starts as a delay-and-sum beam, and the others as microphones with that beam taken out."""
        assert steering is not None
        rows = super().initial_filters(usable, steering).to(steering.dtype).expand(-1, steering.shape[1], -1, -1)
        heard = (steering * usable[:, None])[..., None]
        beam = heard.mH / (heard.mH @ heard).real.clamp_min(1e-20)
        return torch.cat([beam, BLOCKING_GAIN * (rows - rows @ heard @ beam)[:, :, 1:]], 2)

    def constrain(self, step: Tensor, filters: Tensor, block: Block) -> Tensor:
        assert block.steering is not None
        step[:, :, 0].sub_(penalty_gradient(filters[:, :, 0], block.steering), alpha=self.penalty)
        return step


def penalty_gradient(row: Tensor, steering: Tensor) -> Tensor:
    """The gradient of 3.34 for the conjugate of `row` (..., mic), which is `g^H` (3.38, constant corrected)."""
    shrink = norm(row, 1).reciprocal()
    unit, aim = row * shrink, steering.conj() * norm(steering, 1).reciprocal()
    cosine = torch.linalg.vecdot(torch.view_as_real(unit).flatten(-2), torch.view_as_real(aim).flatten(-2))[..., None]
    return (aim - unit * cosine) * ((cosine - 1) * shrink)
