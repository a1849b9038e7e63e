"""Spectrograms as real planes, and the products with them that are single matrix multiplications."""

from __future__ import annotations

import torch
from torch import Tensor


def to_planes(spectrogram: Tensor) -> Tensor:
    """Complex (batch, mic, freq, frame) to real (batch, freq, 2 * mic, frame)."""
    return torch.view_as_real(spectrogram.resolve_conj()).permute(0, 2, 4, 1, 3).contiguous().flatten(2, 3)


def from_planes(planes: Tensor) -> Tensor:
    """Real (batch, freq, 2 * mic, frame) to complex (batch, mic, freq, frame)."""
    return torch.complex(*planes.chunk(2, 2)).transpose(1, 2)


def apply_filters(filters: Tensor, planes: Tensor) -> Tensor:
    """`w^H x` for each row of `filters`, as planes (batch, freq, 2 * source, frame)."""
    real, imag = filters.real, filters.imag
    return torch.cat([torch.cat([real, -imag], -1), torch.cat([imag, real], -1)], -2) @ planes


def correlation(left: Tensor, right: Tensor) -> Tensor:
    """`sum_t u v^H` of two sets of planes, as complex (batch, freq, left mic, right mic)."""
    (real_real, real_imag), (imag_real, imag_imag) = (rows.chunk(2, -1) for rows in (left @ right.mT).chunk(2, -2))
    return torch.complex(real_real + imag_imag, imag_real - real_imag)
