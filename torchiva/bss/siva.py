"""Supervised IVA."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from torchiva.bss.iva import IVA

DEFAULT_BETA = 0.6


class SIVA(IVA):
    """IVA whose source model holds a pilot for each source (Nesta and Koldovský, 2017; thesis 3.2.3).

    Output `i` follows pilot `i`. Pilots are in the spectrogram's units, as `torchiva.pilots` makes them.

    Args:
        beta: `r^2 = (1 - beta) sum |y|^2 + beta |P|^2` (5.3). This form is the default, with 0.6.
        gamma: `r^2 = sum |y|^2 + gamma^2 |P|^2` (3.41).
        settings: Those of `IVA`.
    """

    def __init__(self, *, beta: float | None = None, gamma: float | None = None, **settings: Any) -> None:
        super().__init__(**settings)
        if beta is not None and gamma is not None:
            raise ValueError("give beta or gamma, not both: they are two ways to weight the same pilot")
        beta = DEFAULT_BETA if beta is None else beta
        if not 0 <= beta <= 1:
            raise ValueError(f"expected beta from 0 to 1, but got {beta}")
        self.pilot_mix = (1 - beta, beta) if gamma is None else (1.0, gamma**2)

    def check_guides(self, pilot: Tensor | None, steering: Tensor | None) -> None:
        super().check_guides(None, steering)
        if pilot is None:
            raise ValueError("SIVA needs a pilot: see torchiva.pilots, or use IVA")
