"""Numba kernels for a 3 by 3 convolution on (batch, band, frame, channel), at half of its multiplications.

Along the bands it is Winograd's F(4, 3) (Lavin and Gray, 2016). Six neighbouring bands are mixed into six
*terms*, each is convolved over frames with weights of its own, and the products are mixed into four bands of output.
"""

from __future__ import annotations

import numpy as np
from numba import uint64

from torchiva.primitives.kernels import Count, kernel
from torchiva.primitives.vectors import WIDTH, inlined, load, registers, splat, store, transpose, where_positive

TAPS, GROUP, TERMS = 3, 4, 6
FRAMES = 48  # that are taken at once, to stay in the cache; a multiple of any tile's


@kernel
def mix_weights(weights: np.ndarray) -> np.ndarray:
    """(output, band, frame * input) to (term, output / WIDTH, frame * input, WIDTH)."""
    outputs, _, inputs = weights.shape
    mixed = np.empty((TERMS, -(-outputs // WIDTH), inputs, WIDTH), np.float32)
    below, level, above, terms = registers(), registers(), registers(), registers()
    for first in range(0, outputs, WIDTH):
        for at in range(0, inputs, WIDTH):
            for band, block in enumerate((below, level, above)):
                for lane in range(WIDTH):
                    block[lane] = load(
                        weights, (min(first + lane, outputs - 1) * TAPS + band) * inputs + at, inputs - at
                    )
                transpose(block)
            for k in range(min(WIDTH, inputs - at)):
                outer, graded = below[k] + above[k], below[k] * splat(1 / 24) + above[k] * splat(1 / 6)
                terms[0], terms[5] = below[k] * splat(1 / 4), above[k]
                terms[1], terms[2] = (outer + level[k]) * splat(-1 / 6), (outer - level[k]) * splat(-1 / 6)
                terms[3], terms[4] = graded + level[k] * splat(1 / 12), graded - level[k] * splat(1 / 12)
                for term in range(TERMS):
                    store(mixed, (term * mixed.shape[1] * inputs + at + k) * WIDTH + first * inputs, WIDTH, terms[term])
    return mixed


@kernel
def residual_convolution(
    hidden: np.ndarray, weights: np.ndarray, offsets: np.ndarray, dilation: int, tile: Count, out: np.ndarray,
    start: int, stop: int,
) -> None:  # fmt: skip
    """Fill `out`. `offsets` are (batch, band, 1, channel). A job is FRAMES frames of one group of bands."""
    _, bands, frames, channels = hidden.shape
    terms = np.zeros((TERMS, FRAMES + 2 * dilation, channels), np.float32)
    products = np.empty((TERMS, FRAMES, channels), np.float32)
    for job in range(start, stop):
        place, part = divmod(job, -(-frames // FRAMES))
        item, group = divmod(place, -(-bands // GROUP))
        band, first, count = group * GROUP, part * FRAMES, min(FRAMES, frames - part * FRAMES)
        _mix_bands(hidden, item, band - 1, first - dilation, count + 2 * dilation, terms)
        for term in range(TERMS):
            _multiply(terms, weights, term, count, dilation, tile, products)
        _mix_products(products, hidden, offsets, item, band, first, count, out)


@inlined
def _mix_bands(hidden: np.ndarray, item: int, band: int, first: int, count: int, terms: np.ndarray) -> None:
    """The `terms` of `relu(hidden)`, which is zero past its edges, from this `band` and `first` frame on."""
    (_, bands, frames, channels), x, mixed, zero = hidden.shape, registers(), registers(), splat(0)
    for frame in range(count):
        for at in range(0, channels, WIDTH):
            for k in range(TERMS):
                x[k] = zero
                if 0 <= first + frame < frames and 0 <= band + k < bands:
                    value = load(
                        hidden, ((item * bands + band + k) * frames + first + frame) * channels + at, channels - at
                    )
                    x[k] = where_positive(zero - value, zero, value)
            even, odd = x[4] - splat(4) * x[2], x[3] - splat(4) * x[1]
            mixed[0], mixed[1], mixed[2] = splat(4) * x[0] - x[2] + even, even + odd, even - odd
            mixed[5], even, odd = x[5] - x[3] - splat(4) * (x[3] - x[1]), x[4] - x[2], splat(2) * (x[3] - x[1])
            mixed[3], mixed[4] = even + odd, even - odd
            for k in range(TERMS):
                store(terms, (k * terms.shape[1] + frame) * channels + at, channels - at, mixed[k])


@inlined
def _multiply(
    terms: np.ndarray, weights: np.ndarray, term: int, count: int, dilation: int, tile: Count, products: np.ndarray
) -> None:
    """Fill `count` frames of one term's `products`, with the sums for a `tile` of frames held in registers."""
    (_, length, channels), blocks, flat, sums = terms.shape, weights.shape[1], terms.reshape(-1), registers()
    for block in range(blocks):
        for frame in range(0, count, len(tile)):
            for k in range(len(tile)):
                sums[k] = splat(0)
            for tap in range(TAPS):
                source = (term * length + frame + tap * dilation) * channels
                row = ((term * blocks + block) * TAPS + tap) * channels
                for channel in range(channels):
                    weight = load(weights, (row + channel) * WIDTH, WIDTH)
                    for k in range(len(tile)):
                        sums[k] += splat(flat[uint64(source + k * channels + channel)]) * weight
            for k in range(len(tile)):
                at = (term * FRAMES + frame + k) * channels + block * WIDTH
                store(products, at, channels - block * WIDTH, sums[k])


@inlined
def _mix_products(
    products: np.ndarray, hidden: np.ndarray, offsets: np.ndarray, item: int, band: int, first: int, count: int,
    out: np.ndarray,
) -> None:  # fmt: skip
    (_, bands, frames, channels), x, y = out.shape, registers(), registers()
    for frame in range(count):
        for at in range(0, channels, WIDTH):
            for k in range(TERMS):
                x[k] = load(products, (k * FRAMES + frame) * channels + at, channels - at)
            near, near_odd, far, far_odd = x[1] + x[2], x[1] - x[2], x[3] + x[4], x[3] - x[4]
            y[0], y[1] = x[0] + near + far, near_odd + splat(2) * far_odd
            y[2], y[3] = near + splat(4) * far, x[5] + near_odd + splat(8) * far_odd
            for k in range(GROUP):
                if band + k < bands:
                    row, rest = item * bands + band + k, channels - at
                    to = (row * frames + first + frame) * channels + at
                    store(out, to, rest, y[k] + load(hidden, to, rest) + load(offsets, row * channels + at, rest))
