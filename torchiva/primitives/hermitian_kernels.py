"""Numba kernels that factorize Hermitian positive definite matrices. These need no pivoting.

Systems are solved side by side, one in each vector lane. Their lower triangles are (n, n, 2 * LANES): the real parts
of all lanes, then the imaginary parts.
"""

from __future__ import annotations

import numpy as np
from numba import float32, njit

from torchiva.primitives.kernels import kernel

LANES = 64


@njit(inline="always")
def _subtract_product(total: np.ndarray, left: np.ndarray, right: np.ndarray, sign: np.float32) -> None:
    """In each lane, `total -= left right`. A `sign` of -1 conjugates `right`."""
    for lane in range(LANES):
        a, b, c, d = left[lane], left[LANES + lane], right[lane], sign * right[LANES + lane]
        total[lane] -= a * c - b * d
        total[LANES + lane] -= a * d + b * c


@njit(inline="always")
def _factorize(lower: np.ndarray, scales: np.ndarray) -> None:
    """`L D L^H`: `lower` becomes L below its diagonal, and `scales` (n, LANES) becomes 1 / D."""
    scaled = np.empty(lower.shape[1:], np.float32)
    for i in range(len(lower)):
        for j in range(i + 1):
            for k in range(j):
                _subtract_product(lower[i, j], scaled[k], lower[j, k], float32(-1))
            if j < i:
                for lane in range(LANES):
                    real, imag = lower[i, j, lane], lower[i, j, LANES + lane]
                    scaled[j, lane], scaled[j, LANES + lane] = real, imag
                    lower[i, j, lane], lower[i, j, LANES + lane] = real * scales[j, lane], imag * scales[j, lane]
        for lane in range(LANES):
            scales[i, lane] = float32(1) / lower[i, i, lane]


@kernel
def solve_packed(matrices: np.ndarray, columns: np.ndarray, out: np.ndarray) -> None:
    """Fill `out`, like `columns` (batch, n, 2, freq), for packed `matrices` (batch, n, n, freq)."""
    batch, size, _, bins = matrices.shape
    lower, x = np.ones((size, size, 2 * LANES), np.float32), np.zeros((size, 2 * LANES), np.float32)
    scales = np.empty((size, LANES), np.float32)
    for item in range(batch):
        for first in range(0, bins, LANES):
            used = min(LANES, bins - first)
            for i in range(size):
                for j in range(i + 1):
                    below, above = matrices[item, i, j, first:], matrices[item, j, i, first:]
                    for lane in range(used):
                        lower[i, j, lane] = float32(0.5) * (below[lane] + above[lane])
                        lower[i, j, LANES + lane] = float32(0.5) * (below[lane] - above[lane])
                for part in range(2):
                    column = columns[item, i, part, first:]
                    for lane in range(used):
                        x[i, part * LANES + lane] = column[lane]
            _factorize(lower, scales)
            for i in range(size):
                for k in range(i):
                    _subtract_product(x[i], x[k], lower[i, k], float32(1))
            for i in range(size - 1, -1, -1):
                for lane in range(LANES):
                    x[i, lane] *= scales[i, lane]
                    x[i, LANES + lane] *= scales[i, lane]
                for k in range(i + 1, size):
                    _subtract_product(x[i], x[k], lower[k, i], float32(-1))
                for part in range(2):
                    column = out[item, i, part, first:]
                    for lane in range(used):
                        column[lane] = x[i, part * LANES + lane]


@kernel
def whitening(matrices: np.ndarray, out: np.ndarray) -> None:
    """Fill the lower triangles of `out` with `D^-1/2 L^-1`, for complex `matrices` (system, n, n)."""
    count, size, _ = matrices.shape
    lower, inverse = np.ones((size, size, 2 * LANES), np.float32), np.empty((size, size, 2 * LANES), np.float32)
    scales = np.empty((size, LANES), np.float32)
    for first in range(0, count, LANES):
        used = min(LANES, count - first)
        for i in range(size):
            for j in range(i + 1):
                for lane in range(used):
                    value = matrices[first + lane, i, j]
                    lower[i, j, lane], lower[i, j, LANES + lane] = value.real, value.imag
        _factorize(lower, scales)
        inverse[:] = 0
        for i in range(size):
            inverse[i, i, :LANES] = 1
            for lane in range(LANES):
                scales[i, lane] = np.sqrt(abs(scales[i, lane]))  # rounding can leave a pivot just below zero
            for j in range(i + 1):
                for k in range(j, i):
                    _subtract_product(inverse[i, j], inverse[k, j], lower[i, k], float32(1))
                for lane in range(used):
                    real, imag, scale = inverse[i, j, lane], inverse[i, j, LANES + lane], scales[i, lane]
                    out[first + lane, i, j] = complex(real * scale, imag * scale)
