"""Numba kernels on float32 arrays. Each is serial and fills one range of its output, so threads can share a call.

All of them stay in this file, because numba's cache does not notice a change in another one.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress

import numpy as np
from numba import complex64, float32, njit

LANES = 64  # small systems solved side by side, one in each vector lane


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


@kernel
def power(
    filters: np.ndarray, planes: np.ndarray, bands: np.ndarray, mics: tuple[int, ...], out: np.ndarray,
    start: int, stop: int,
) -> None:  # fmt: skip
    """Add to `out` (batch, source, band, frame). The length of `mics` is a compile-time count, so that loop unrolls."""
    bins, count = planes.shape[1], len(mics)
    for job in range(start, stop):
        item, bin_ = divmod(job, bins)
        x = planes[item, bin_]
        for source in range(filters.shape[2]):
            w, total = filters[item, bin_, source], out[item, source, bands[bin_]]
            for frame in range(x.shape[1]):
                real, imag = _row_times_frame(w, x, count, frame)
                total[frame] += real * real + imag * imag


@kernel
def covariance(
    planes: np.ndarray, weights: np.ndarray, bands: np.ndarray, out: np.ndarray, start: int, stop: int
) -> None:
    """Fill `out` (source, batch, freq, mic, mic). Sources go four at a time, to share each product of microphones."""
    bins, count, last = planes.shape[1], planes.shape[2] // 2, weights.shape[1] - 1
    for job in range(start, stop):
        item, bin_ = divmod(job, bins)
        x, band = planes[item, bin_], bands[bin_]
        for s0 in range(0, last + 1, 4):
            s1, s2, s3 = min(s0 + 1, last), min(s0 + 2, last), min(s0 + 3, last)
            for i in range(count):
                for j in range(i + 1):
                    r0 = r1 = r2 = r3 = i0 = i1 = i2 = i3 = float32(0)
                    if s0 == last:
                        for t in range(x.shape[1]):
                            weight = weights[item, s0, band, t]
                            r0 += weight * (x[i, t] * x[j, t] + x[count + i, t] * x[count + j, t])
                            i0 += weight * (x[count + i, t] * x[j, t] - x[i, t] * x[count + j, t])
                    else:
                        for t in range(x.shape[1]):
                            real = x[i, t] * x[j, t] + x[count + i, t] * x[count + j, t]
                            imag = x[count + i, t] * x[j, t] - x[i, t] * x[count + j, t]
                            w0, w1 = weights[item, s0, band, t], weights[item, s1, band, t]
                            w2, w3 = weights[item, s2, band, t], weights[item, s3, band, t]
                            r0, r1, r2, r3 = r0 + w0 * real, r1 + w1 * real, r2 + w2 * real, r3 + w3 * real
                            i0, i1, i2, i3 = i0 + w0 * imag, i1 + w1 * imag, i2 + w2 * imag, i3 + w3 * imag
                    for source, real, imag in ((s3, r3, i3), (s2, r2, i2), (s1, r1, i1), (s0, r0, i0)):
                        imag = imag if i != j else float32(0)
                        out[source, item, bin_, j, i] = complex(real, -imag)
                        out[source, item, bin_, i, j] = complex(real, imag)


@kernel
def quadratic(
    matrices: np.ndarray, planes: np.ndarray, bands: np.ndarray, mics: tuple[int, ...], out: np.ndarray,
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
    matrices: np.ndarray, planes: np.ndarray, weights: np.ndarray, bands: np.ndarray, mics: tuple[int, ...],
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


@kernel
def matmul(left: np.ndarray, right: np.ndarray, out: np.ndarray, start: int, stop: int) -> None:
    for job in range(start, stop):
        for i in range(left.shape[1]):
            for j in range(right.shape[2]):
                total = complex64(0)
                for k in range(left.shape[2]):
                    total += left[job, i, k] * right[job, k, j]
                out[job, i, j] = total


@kernel
def solve(matrices: np.ndarray, columns: np.ndarray, out: np.ndarray, start: int, stop: int) -> None:
    """Gauss-Jordan elimination with partial pivoting, on (system, n, n) and (system or 1, n, k)."""
    size, width = columns.shape[1], columns.shape[1] + columns.shape[2]
    rows = np.zeros((size, width, 2 * LANES), np.float32)  # real parts of all lanes, then imaginary parts
    factor = np.zeros(2 * LANES, np.float32)
    for first in range(start, stop, LANES):
        used = min(LANES, stop - first)
        for i in range(size):
            for j in range(width):
                source, column = (matrices, j) if j < size else (columns, j - size)
                step = min(len(source) - 1, 1)
                for lane in range(used):
                    value = source[(first + lane) * step, i, column]
                    rows[i, j, lane], rows[i, j, LANES + lane] = value.real, value.imag
        for k in range(size):
            for i in range(k + 1, size):
                for lane in range(LANES):
                    below = abs(rows[i, k, lane]) + abs(rows[i, k, LANES + lane])
                    margin = below - abs(rows[k, k, lane]) - abs(rows[k, k, LANES + lane])
                    factor[lane] = factor[LANES + lane] = margin
                for j in range(k, width):
                    for lane in range(2 * LANES):
                        upper, lower, swap = rows[k, j, lane], rows[i, j, lane], factor[lane] > 0
                        rows[k, j, lane], rows[i, j, lane] = (lower if swap else upper), (upper if swap else lower)
            for lane in range(LANES):
                real, imag = rows[k, k, lane], rows[k, k, LANES + lane]
                scale = float32(1) / (real * real + imag * imag)
                factor[lane], factor[LANES + lane] = real * scale, -imag * scale
            for j in range(k + 1, width):
                for lane in range(LANES):
                    real, imag = rows[k, j, lane], rows[k, j, LANES + lane]
                    rows[k, j, lane] = real * factor[lane] - imag * factor[LANES + lane]
                    rows[k, j, LANES + lane] = real * factor[LANES + lane] + imag * factor[lane]
            for i in range(size):
                if i == k:
                    continue
                for j in range(k + 1, width):
                    for lane in range(LANES):
                        real, imag = rows[k, j, lane], rows[k, j, LANES + lane]
                        by_real, by_imag = rows[i, k, lane], rows[i, k, LANES + lane]
                        rows[i, j, lane] -= real * by_real - imag * by_imag
                        rows[i, j, LANES + lane] -= real * by_imag + imag * by_real
        for i in range(size):
            for j in range(size, width):
                for lane in range(used):
                    out[first + lane, i, j - size] = complex(rows[i, j, lane], rows[i, j, LANES + lane])
