"""Numba kernels on planes. Each is serial and fills one range of its output, so threads can share a call.

Numba's cache does not notice a change in another file, so clear it after editing `vectors`.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np
from numba import float32, njit, uint64

from torchiva.primitives.vectors import WIDTH, inlined, load, prefetch, registers, splat, store, totals, transpose

OUTPUTS = 4  # filtered together, to share each load of the input
Count = tuple[int, ...]  # a tuple's length is known at compile time, so loops over it unroll


def kernel(function: Callable) -> Callable:
    """Compiled on first use, and cached on disk unless there is nowhere to write, as in a read-only container."""
    compiled = njit(function, nogil=True, error_model="numpy", fastmath={"contract", "reassoc", "nsz", "arcp"})
    with suppress(RuntimeError):
        compiled.enable_caching()
    return compiled


@njit(inline="always")
def _row_times_frame(row: np.ndarray, x: np.ndarray, count: int, frame: int) -> tuple[np.float32, np.float32]:
    real = imag = float32(0)
    for mic in range(count):
        real += row[mic].real * x[mic, frame] - row[mic].imag * x[count + mic, frame]
        imag += row[mic].real * x[count + mic, frame] + row[mic].imag * x[mic, frame]
    return real, imag


@inlined
def _add_product(sums: Any, output: int, factor: np.complex64, real: Any, imag: Any) -> None:
    """`sums` holds the real parts of all `OUTPUTS`, and then their imaginary parts."""
    by_real, by_imag = splat(factor.real), splat(factor.imag)
    sums[output] = sums[output] + by_real * real - by_imag * imag
    sums[OUTPUTS + output] = sums[OUTPUTS + output] + by_real * imag + by_imag * real


@inlined
def _prefetch_next_bin(planes: np.ndarray, at: int) -> None:
    """Ask for the real and imaginary parts that lie one bin after `at`, while this bin keeps the processor busy."""
    half = planes.shape[2] // 2 * planes.shape[3]
    prefetch(planes, at + 2 * half)
    prefetch(planes, at + 3 * half)


@kernel
def to_planes(x: np.ndarray, out: np.ndarray, start: int, stop: int) -> None:
    """Fill `out` from complex `x` (batch, mic, frame, freq). A job is the bins of one item that fill a vector."""
    (_, mics, frames, bins), block = x.shape, registers()
    for job in range(start, stop):
        item, part = divmod(job, -(-2 * bins // WIDTH))
        floats = min(WIDTH, 2 * bins - part * WIDTH)
        for mic in range(mics):
            for t in range(0, frames, WIDTH):
                for k in range(WIDTH):
                    at = ((item * mics + mic) * frames + min(t + k, frames - 1)) * 2 * bins + part * WIDTH
                    block[k] = load(x, at, floats)
                    prefetch(x, at + WIDTH)
                transpose(block)
                for k in range(WIDTH):
                    if k < floats:
                        row = (2 * item * bins + part * WIDTH + k) * mics + mic
                        store(out, row * frames + t, frames - t, block[k])


@kernel
def power(
    filters: np.ndarray, planes: np.ndarray, bands: np.ndarray, shape: tuple[Count, Count], out: np.ndarray,
    start: int, stop: int,
) -> None:  # fmt: skip
    """Add to `out` (batch, source, band, frame). `shape` counts the microphones, and the sources taken together."""
    (_, bins, _, frames), (_, sources, band_count, _) = planes.shape, out.shape
    mics, together, sums = len(shape[0]), len(shape[1]), registers()
    for job in range(start, stop):
        item, bin_ = divmod(job, bins)
        for first in range(0, sources, together):
            total = ((item * sources + first) * band_count + bands[bin_]) * frames
            for t in range(0, frames, WIDTH):
                for k in range(together):
                    sums[k] = sums[OUTPUTS + k] = splat(0)
                for mic in range(mics):
                    at = (2 * mics * job + mic) * frames + t
                    real, imag = load(planes, at, frames - t), load(planes, at + mics * frames, frames - t)
                    _prefetch_next_bin(planes, at)
                    for k in range(together):
                        _add_product(sums, k, filters[item, bin_, uint64(min(first + k, sources - 1)), mic], real, imag)
                for k in range(together):
                    if first + k < sources:
                        at, real, imag = total + k * band_count * frames + t, sums[k], sums[OUTPUTS + k]
                        store(out, at, frames - t, load(out, at, frames - t) + real * real + imag * imag)


@kernel
def covariance(
    planes: np.ndarray, weights: np.ndarray, bands: np.ndarray, weight_step: int, tiles: np.ndarray,
    places: np.ndarray, shape: tuple[Count, Count, Count], out: np.ndarray, start: int, stop: int,
) -> None:  # fmt: skip
    """Fill `out` (source, batch, freq, n, n) by a `Tiling`, whose weights are `weight_step` floats apart."""
    bins, sums = planes.shape[1], np.empty(len(tiles) * WIDTH, np.float32)
    for job in range(start, stop):
        item, bin_ = divmod(job, bins)
        first_weight = (item * weights.shape[1] * weights.shape[2] + bands[bin_]) * weights.shape[3]
        for tile in range(len(tiles)):
            found = _tile_sums(planes, job, weights, first_weight, weight_step, tiles, tile, shape)
            store(sums, tile * WIDTH, WIDTH, found * splat(0.5))
        for source in range(len(places)):
            for i in range(places.shape[1]):
                for j in range(i + 1):
                    below, above = sums[places[source, i, j]], sums[places[source, j, i]]
                    out[source, item, bin_, j, i] = complex(below + above, above - below)
                    out[source, item, bin_, i, j] = complex(below + above, below - above)


@inlined
def _tile_sums(
    planes: np.ndarray, job: int, weights: np.ndarray, first_weight: int, weight_step: int, tiles: np.ndarray,
    tile: int, shape: tuple[Count, Count, Count],
) -> Any:  # fmt: skip
    """`sum_t weight (Re + Im)(x_i[t] conj(x_j[t + shift]))` for each of a tile's rows i, columns j and weights."""
    rows, columns, depth = len(shape[0]), len(shape[1]), len(shape[2])
    mics, frames = planes.shape[2] // 2, planes.shape[3]
    row, column, shift, end = tiles[tile, 0], tiles[tile, 1], tiles[tile, 2], frames - max(0, tiles[tile, 2])
    sums, scales = registers(), registers()
    for index in range(WIDTH):
        sums[index] = splat(0)
    for t in range(max(0, -shift), end, WIDTH):
        for k in range(depth):
            scales[k] = load(weights, first_weight + tiles[tile, 3 + k] * weight_step + t, end - t)
        for i in range(rows):
            at = (2 * mics * job + row + i) * frames + t
            real, imag = load(planes, at, end - t), load(planes, at + mics * frames, end - t)
            if column == 0 and shift == 0:
                _prefetch_next_bin(planes, at)
            plus, minus = imag + real, imag - real
            for j in range(columns):
                at = (2 * mics * job + column + j) * frames + t + shift
                product = plus * load(planes, at, end - t) + minus * load(planes, at + mics * frames, end - t)
                for k in range(depth):
                    sums[(i * columns + j) * depth + k] += scales[k] * product
    return totals(sums)


@kernel
def filter_delayed(
    filters: np.ndarray, padded: np.ndarray, lags: np.ndarray, out: np.ndarray, start: int, stop: int
) -> None:
    """Fill the planes `out`. `padded` are the input's planes, with zeros in front for the longest lag."""
    (_, bins, rows, frames), length, sums = out.shape, padded.shape[3], registers()
    mics, last = padded.shape[2] // 2, rows // 2 - 1
    for job in range(start, stop):
        item, bin_ = divmod(job, bins)
        for first in range(0, last + 1, OUTPUTS):
            for t in range(0, frames, WIDTH):
                for k in range(2 * OUTPUTS):
                    sums[k] = splat(0)
                for tap in range(len(lags)):
                    for mic in range(mics):
                        at = (2 * mics * job + mic + 1) * length - frames + t - lags[tap]
                        real, imag = load(padded, at, frames - t), load(padded, at + mics * length, frames - t)
                        for k in range(OUTPUTS):
                            factor = filters[item, bin_, uint64(min(first + k, last)), uint64(tap * mics + mic)]
                            _add_product(sums, k, factor, real, imag)
                for k in range(OUTPUTS):
                    at = (job * rows + min(first + k, last)) * frames + t
                    store(out, at, frames - t, sums[k])
                    store(out, at + (last + 1) * frames, frames - t, sums[OUTPUTS + k])


@kernel
def quadratic(
    matrices: np.ndarray, planes: np.ndarray, bands: np.ndarray, mics: Count, out: np.ndarray,
    start: int, stop: int,
) -> None:  # fmt: skip
    """Add to `out` (batch, source, band, frame)."""
    bins, count = planes.shape[1], len(mics)
    for job in range(start, stop):
        item, bin_ = divmod(job, bins)
        x = planes[item, bin_]
        for source in range(len(matrices)):
            total = out[item, source, bands[bin_]]
            for i in range(count):
                row = matrices[source, item, bin_, i]
                for frame in range(x.shape[1]):
                    real, imag = _row_times_frame(row, x, count, frame)
                    total[frame] += real * x[i, frame] + imag * x[count + i, frame]


@kernel
def weighted_product(
    matrices: np.ndarray, planes: np.ndarray, weights: np.ndarray, bands: np.ndarray, mics: Count,
    out: np.ndarray, start: int, stop: int,
) -> None:  # fmt: skip
    """Add to `out`, which has the shape of `planes`."""
    bins, count = planes.shape[1], len(mics)
    for job in range(start, stop):
        item, bin_ = divmod(job, bins)
        x = planes[item, bin_]
        for source in range(len(matrices)):
            weight = weights[item, source, bands[bin_]]
            for i in range(count):
                row, reals, imags = matrices[source, item, bin_, i], out[item, bin_, i], out[item, bin_, count + i]
                for frame in range(x.shape[1]):
                    real, imag = _row_times_frame(row, x, count, frame)
                    reals[frame] += weight[frame] * real
                    imags[frame] += weight[frame] * imag
