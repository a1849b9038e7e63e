"""The primitives in plain torch. These define them, and run on any device."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn.functional import conv2d

from torchiva.primitives.planes import apply_filters, correlation

VALUES_AT_ONCE = 2**24  # of the filters' outputs, which can be many when they scan directions


def power(filters: Tensor, planes: Tensor, bands: Tensor | None, band_count: int) -> Tensor:
    sources = max(1, VALUES_AT_ONCE // max(1, 2 * planes[:, :, 0].numel()))
    outputs = (apply_filters(part, planes).chunk(2, 2) for part in filters.split(sources, 2))
    sums = [_sum_bands(real.square().addcmul(imag, imag), bands, band_count) for real, imag in outputs]
    return torch.cat(sums, 2).transpose(1, 2)


def covariance(planes: Tensor, weights: Tensor, bands: Tensor | None) -> Tensor:
    return torch.stack([correlation(planes * weight, planes) for weight in _for_each_source(weights, bands)])


def quadratic(matrices: Tensor, planes: Tensor, bands: Tensor | None, band_count: int) -> Tensor:
    """`x^H A x` for Hermitian `matrices` (source, batch, freq, mic, mic), summed like `power`."""
    forms = [(apply_filters(matrix, planes) * planes).sum(2) for matrix in matrices]
    return torch.stack([_sum_bands(form, bands, band_count) for form in forms], 1)


def weighted_product(matrices: Tensor, planes: Tensor, weights: Tensor, bands: Tensor | None) -> Tensor:
    """`sum_source weight A x` as planes, with `weights` as for `covariance`."""
    pairs = zip(matrices, _for_each_source(weights, bands), strict=True)
    return sum((apply_filters(matrix, planes) * weight for matrix, weight in pairs), torch.zeros_like(planes))


def solve(matrices: Tensor, columns: Tensor) -> Tensor:
    return torch.linalg.solve_ex(matrices, columns.expand(*matrices.shape[:-1], -1)).result


def matmul(left: Tensor, right: Tensor) -> Tensor:
    return left @ right


def whitening(covariances: Tensor) -> Tensor:
    eye = torch.eye(covariances.shape[-1], dtype=covariances.dtype, device=covariances.device)
    return solve(torch.linalg.cholesky_ex(covariances).L, eye)


def residual_convolution(hidden: Tensor, weight: Tensor, offset: Tensor, dilation: int) -> Tensor:
    """`hidden + weight * relu(hidden) + offset`, on (batch, band, frame, channel).

    `weight` (channel, channel, 1 or 3, 3) is centred, and reads frames `dilation` apart. All frames share `offset`.
    """
    padding = weight.shape[2] // 2, dilation
    update = conv2d(hidden.relu().permute(0, 3, 1, 2), weight, None, 1, padding, (1, dilation))
    return update.permute(0, 2, 3, 1).add_(hidden).add_(offset)


def _sum_bands(values: Tensor, bands: Tensor | None, band_count: int) -> Tensor:
    if bands is not None:
        return values.new_zeros(len(values), band_count, *values.shape[2:]).index_add(1, bands, values)
    return values.sum(1, keepdim=True) if band_count == 1 else values


def _for_each_source(weights: Tensor, bands: Tensor | None) -> tuple[Tensor, ...]:
    return (weights if bands is None else weights.index_select(2, bands))[:, :, :, None].unbind(1)
