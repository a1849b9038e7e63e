"""The fused CUDA forms: tensors to the Triton kernels and back. Large matrices take the plain forms."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from torchiva.core.constants import kept
from torchiva.primitives import plain, triton_kernels
from torchiva.primitives.plain import quadratic, weighted_product

__all__ = ["covariance", "matmul", "power", "quadratic", "solve", "weighted_product", "whitening"]

MAX_SIZE = 16
TILE = 2048  # values that one program holds in registers


def power(filters: Tensor, planes: Tensor, bands: Tensor | None, band_count: int) -> Tensor:
    (batch, bins, sources, mics), frames = filters.shape, planes.shape[-1]
    edges = _edges(planes, bins, band_count) if bands is None else _edges_of(bands, band_count)
    out, tile = planes.new_empty(batch, sources, band_count, frames), min(16, next_power_of_2(sources))
    grid = batch * band_count * cdiv(frames, 32), cdiv(sources, tile)
    _launch("power", grid, filters, planes, edges, out, bins, band_count, sources, frames, mics, tile, 32)
    return out


def covariance(planes: Tensor, weights: Tensor, bands: Tensor | None) -> Tensor:
    (batch, bins, rows, frames), (_, sources, band_count, _) = planes.shape, weights.shape
    if (mics := rows // 2) > MAX_SIZE:
        return plain.covariance(planes, weights, bands)
    out, tile = planes.new_empty(sources, batch, bins, mics, mics, dtype=torch.complex64), next_power_of_2(mics)
    tiles = tile, min(TILE // tile**2, next_power_of_2(max(1, frames)))
    inputs, sizes = (planes, weights, _bands(planes, bands, band_count)), (bins, band_count, sources, frames, mics)
    _launch("covariance", (batch * bins * sources,), *inputs, out, batch * bins, *sizes, *tiles)
    return out


def solve(matrices: Tensor, columns: Tensor) -> Tensor:
    return _on_stacks("solve", matrices, columns.expand(*matrices.shape[:-1], -1), matrices.shape[-1])


def matmul(left: Tensor, right: Tensor) -> Tensor:
    return _on_stacks("matmul", left, right, 0)


def whitening(covariances: Tensor) -> Tensor:
    size, count = covariances.shape[-1], covariances.shape[:-2].numel()
    if size > MAX_SIZE:
        return plain.whitening(covariances)
    out, tile = covariances.new_empty(covariances.shape), next_power_of_2(size)
    stack = max(1, TILE // 4 // tile**2)
    _launch("whitening", (cdiv(count, stack),), covariances, out, count, size, stack, tile)
    return out


def _on_stacks(name: str, left: Tensor, right: Tensor, extra_columns: int) -> Tensor:
    (height, inner), width, count = left.shape[-2:], right.shape[-1], left.shape[:-2].numel()
    if max(height, inner, width) > MAX_SIZE:
        return getattr(plain, name)(left, right)
    out, tiles = (
        left.new_empty(*left.shape[:-1], width),
        (next_power_of_2(height), next_power_of_2(width + extra_columns)),
    )
    stack = max(1, TILE // 2 // (tiles[0] * tiles[1]))
    _launch(name, (cdiv(count, stack),), left, right, out, count, height, inner, width, stack, *tiles)
    return out


def _bands(planes: Tensor, bands: Tensor | None, band_count: int) -> Tensor:
    return _even_bands(planes, planes.shape[1], band_count) if bands is None else bands


@kept
def _even_bands(like: Tensor, bins: int, band_count: int) -> Tensor:
    return torch.arange(bins, device=like.device) * (band_count > 1)


@kept
def _edges(like: Tensor, bins: int, band_count: int) -> Tensor:
    return _edges_of(_even_bands(like, bins, band_count), band_count)


def _edges_of(bands: Tensor, band_count: int) -> Tensor:
    """(band_count + 1,): the first bin of each band, and the end."""
    return torch.searchsorted(bands, torch.arange(band_count + 1, device=bands.device))


def _launch(name: str, grid: tuple[int, ...], *arguments: Any) -> None:
    if all(grid):
        with torch.cuda.device_of(arguments[0]):
            getattr(triton_kernels, name)[grid](*(_floats(a) if isinstance(a, Tensor) else a for a in arguments))


def _floats(tensor: Tensor) -> Tensor:
    tensor = tensor.detach().resolve_conj().resolve_neg().contiguous()
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor
