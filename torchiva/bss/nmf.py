"""The low-rank source model of ILRMA."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from torchiva.bss.block import Block

FLOOR = 1e-6  # of each bin's mean power


@dataclass(frozen=True)
class NMF:
    """Each source's variance is a sum of `bases` spectra with their own courses in time (Kitamura et al., 2016).

    `AuxIVA(source_model=NMF())` is ILRMA. The factors take one Itakura-Saito step in each iteration, from a fixed
    start. It needs the whole clip, so it does not run online.
    """

    bases: int = 2

    def __post_init__(self) -> None:
        if self.bases < 1:
            raise ValueError(f"NMF needs at least 1 basis, but got {self.bases}")

    def weights(self, power: Tensor, block: Block) -> Tensor:
        """The reciprocal of the variance fitted to `power` (batch, source, freq, frame)."""
        if block.rate is not None:
            raise ValueError("NMF needs the whole clip, so it cannot run online")
        share = block.share
        mean = power @ share.mT
        floor = FLOOR * mean + 1e-12
        if "spectra" not in block.memory:
            place = torch.linspace(0, torch.pi, power.shape[2], dtype=power.dtype, device=power.device)[:, None]
            ripples = 1.1 + (place * torch.arange(self.bases, device=power.device)).cos()
            block.memory["spectra"] = (mean + 1e-12) * ripples / ripples.sum(1, keepdim=True)
            block.memory["courses"] = power.new_ones(*power.shape[:2], self.bases, power.shape[3])
        spectra, courses = block.memory["spectra"], block.memory["courses"]

        def inverse_variance() -> Tensor:
            return (
                torch.cat([spectra, floor], -1) @ torch.nn.functional.pad(courses, (0, 0, 0, 1), value=1)
            ).reciprocal_()

        inverse, counted = inverse_variance(), (courses * share).mT
        spectra = spectra * _step((power * inverse).mul_(inverse) @ counted, inverse @ counted)
        inverse = inverse_variance()
        courses = courses * _step(spectra.mT @ (power * inverse).mul_(inverse), spectra.mT @ inverse)
        block.memory.update(spectra=spectra, courses=courses)
        return inverse_variance()


def _step(wanted: Tensor, given: Tensor) -> Tensor:
    return ((wanted + 1e-10) / (given + 1e-10)).clamp_min(1e-4).sqrt()
