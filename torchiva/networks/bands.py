"""The time-frequency grid on which the mask network works. It is the same at every sample rate."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

from torchiva.core.constants import constant, is_transforming, kept

# (bands, bins in each): single bins up to 750 Hz, where harmonics tell voices apart, then widening up to 8 kHz.
LAYOUT = ((48, 1), (32, 2), (20, 4), (16, 8), (12, 16))
WIDTHS = tuple(width for count, width in LAYOUT for _ in range(count))
BANDS, BINS = len(WIDTHS), sum(WIDTHS)


@kept
def band_of_bin(like: Tensor) -> Tensor:
    """(BINS,): the band of each bin below 8 kHz, on the device of `like`."""
    return torch.cat(
        [torch.arange(count * width, device=like.device) // width + WIDTHS.index(width) for count, width in LAYOUT]
    )


def fit_bins(planes: Tensor, bins: int = BINS) -> Tensor:
    """Crop (batch, freq, ...) at 8 kHz or at so many `bins`, or fill it up to there with silence."""
    if planes.shape[1] >= bins:
        return planes[:, :bins].contiguous()
    return torch.cat([planes, planes.new_zeros(len(planes), bins - planes.shape[1], *planes.shape[2:])], 1)


def squared(values: Tensor) -> Tensor:
    """The squared magnitude of complex `values`."""
    real, imag = values.real, values.imag
    return (real * real).addcmul_(imag, imag)


def scaled_log(value: Tensor, slope: float, shift: float) -> Tensor:
    """How a positive quantity is brought into a network's working range."""
    return constant(value, shift).add(value.log(), alpha=slope)


def band_mean(values: Tensor) -> Tensor:
    """(batch, BINS, ...) to (batch, BANDS, ...)."""
    if values.numel() and not (values.requires_grad or is_transforming()):  # quicker, but short of derivatives
        rows, starts = _rows(values, len(values)), _first_rows(values, len(values))
        return embedding_bag(rows, values.reshape(len(rows), -1), starts).view(-1, BANDS, *values.shape[2:])
    parts = values.split([count * width for count, width in LAYOUT], 1)
    return torch.cat([part.unflatten(1, shape).mean(2) for part, shape in zip(parts, LAYOUT, strict=True)], 1)


@kept
def _rows(like: Tensor, batch: int) -> Tensor:
    return torch.arange(batch * BINS, device=like.device)


@kept
def _first_rows(like: Tensor, batch: int) -> Tensor:
    """(batch * BANDS,), where each band starts."""
    widths = constant(like, WIDTHS, torch.long).repeat(batch)
    return widths.cumsum(0) - widths


def spread_over_bins(values: Tensor, bins: int, oversampling: int = 1) -> Tensor:
    """(..., BANDS, frame) to (..., bins, frame), for a transform `oversampling` times as long as the mask's.

    Bins above 8 kHz follow the mean of the bands from 5 to 8 kHz.
    """
    above = values[..., -LAYOUT[-1][0] :, :].mean(-2, keepdim=True)
    return torch.cat([values, above], -2).index_select(-2, _nearest_bands(values, bins, oversampling))


@kept
def _nearest_bands(like: Tensor, bins: int, oversampling: int) -> Tensor:
    bands = torch.nn.functional.pad(band_of_bin(like), (0, 1), value=BANDS)
    return bands[((torch.arange(bins, device=like.device) + oversampling // 2) // oversampling).clamp_max(BINS)]
