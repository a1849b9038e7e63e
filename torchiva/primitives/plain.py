"""The primitives in plain torch. These define them, and run on any device."""

from __future__ import annotations

import torch
from torch import Tensor

from torchiva.primitives.planes import apply_filters, correlation


def power(filters: Tensor, planes: Tensor, bands: Tensor | None, band_count: int) -> Tensor:
    squares = apply_filters(filters, planes).square()
    if bands is not None:
        squares = squares.new_zeros(len(squares), band_count, *squares.shape[2:]).index_add(1, bands, squares)
    elif band_count == 1:
        squares = squares.sum(1, keepdim=True)
    return squares.unflatten(2, (2, -1)).sum(2).transpose(1, 2)


def covariance(planes: Tensor, weights: Tensor, bands: Tensor | None) -> Tensor:
    if bands is not None:
        weights = weights.index_select(2, bands)
    return torch.stack([correlation(planes * weight[:, :, None], planes) for weight in weights.unbind(1)])


def solve(matrices: Tensor, columns: Tensor) -> Tensor:
    return torch.linalg.solve_ex(matrices, columns).result
