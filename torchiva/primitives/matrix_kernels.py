"""Numba kernels on stacks of small complex matrices.

Products and solves give each matrix one lane of a vector. `lanes` then holds a vector of real parts and one of
imaginary parts for each entry, row by row.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from numba import float32

from torchiva.primitives.kernels import kernel
from torchiva.primitives.vectors import (
    WIDTH,
    any_positive,
    inlined,
    load,
    registers,
    scratch,
    splat,
    store,
    transpose,
    where_positive,
)


@kernel
def load_items(matrices: np.ndarray, relative: np.ndarray, absolute: float, bins: int) -> None:
    """In place. The stack has `bins` matrices for each item in turn, once or more."""
    for row in range(len(matrices) // bins):
        share = relative[row % len(relative)]
        for job in range(row * bins, (row + 1) * bins):
            trace = float32(0)
            for i in range(matrices.shape[1]):
                trace += matrices[job, i, i].real
            for i in range(matrices.shape[1]):
                matrices[job, i, i] += trace * share + float32(absolute)


@kernel
def normalize(vectors: np.ndarray, duals: np.ndarray, by_root: bool) -> None:
    """In place, on (vector, n)."""
    for job in range(len(vectors)):
        size = float32(0)
        for i in range(vectors.shape[1]):
            size += (vectors[job, i] * duals[job, i]).real
        scale = float32(1) / (np.sqrt(abs(size)) if by_root else abs(size))
        for i in range(vectors.shape[1]):
            vectors[job, i] *= scale


@kernel
def matmul(lefts: np.ndarray, rights: np.ndarray, out: np.ndarray, start: int, stop: int) -> None:
    (_, height, inner), width = lefts.shape, rights.shape[2]
    left, right = scratch(2 * height * inner + WIDTH), scratch(2 * inner * width + WIDTH)
    product = scratch(2 * height * width)
    for first in range(start, stop, WIDTH):
        _to_lanes(lefts, first, left)
        _to_lanes(rights, first, right)
        for i in range(height):
            for j in range(width):
                real = imag = splat(0)
                for k in range(inner):
                    a, b = 2 * (i * inner + k), 2 * (k * width + j)
                    real += left[a] * right[b] - left[a + 1] * right[b + 1]
                    imag += left[a] * right[b + 1] + left[a + 1] * right[b]
                product[2 * (i * width + j)], product[2 * (i * width + j) + 1] = real, imag
        _from_lanes(product, out, first, stop)


@kernel
def solve(matrices: np.ndarray, columns: np.ndarray, out: np.ndarray, start: int, stop: int) -> None:
    """Gaussian elimination with partial pivoting, on (system, n, n) and (system or 1, n, k), a system in each lane."""
    _, size, width = columns.shape
    left, right = scratch(2 * size * size + WIDTH), scratch(2 * size * width + WIDTH)
    for first in range(start, stop, WIDTH):
        _to_lanes(matrices, first, left)
        _to_lanes(columns, first, right)
        for k in range(size):
            pivot = 2 * (k * size + k)
            for i in range(k + 1, size):
                margin = _magnitude(left, 2 * (i * size + k)) - _magnitude(left, pivot)
                if any_positive(margin):
                    _exchange(left, size, k, i, k, margin)
                    _exchange(right, width, k, i, 0, margin)
            scale = splat(1) / (left[pivot] * left[pivot] + left[pivot + 1] * left[pivot + 1])
            real, imag = left[pivot] * scale, splat(0) - left[pivot + 1] * scale
            _scale_row(left, size, k, k + 1, real, imag)
            _scale_row(right, width, k, 0, real, imag)
            for i in range(k + 1, size):
                real, imag = left[2 * (i * size + k)], left[2 * (i * size + k) + 1]
                _subtract_row(left, size, k, i, k + 1, real, imag)
                _subtract_row(right, width, k, i, 0, real, imag)
        for k in range(size - 1, 0, -1):
            for i in range(k):
                _subtract_row(right, width, k, i, 0, left[2 * (i * size + k)], left[2 * (i * size + k) + 1])
        _from_lanes(right, out, first, stop)


@inlined
def _to_lanes(stack: np.ndarray, first: int, lanes: Any) -> None:
    """Give each lane one matrix of `stack`, from `first` on. The last matrix fills any lanes that are left."""
    floats, block = 2 * stack.shape[1] * stack.shape[2], registers()
    for at in range(0, floats, WIDTH):
        for lane in range(WIDTH):
            block[lane] = load(stack, min(first + lane, len(stack) - 1) * floats + at, floats - at)
        transpose(block)
        for index in range(WIDTH):
            lanes[at + index] = block[index]


@inlined
def _from_lanes(lanes: Any, stack: np.ndarray, first: int, stop: int) -> None:
    floats, block = 2 * stack.shape[1] * stack.shape[2], registers()
    for at in range(0, floats, WIDTH):
        for index in range(WIDTH):
            block[index] = lanes[min(at + index, floats - 1)]
        transpose(block)
        for lane in range(min(WIDTH, stop - first)):
            store(stack, (first + lane) * floats + at, floats - at, block[lane])


@inlined
def _magnitude(lanes: Any, at: int) -> Any:
    real, imag = lanes[at], lanes[at + 1]
    return where_positive(real, real, splat(0) - real) + where_positive(imag, imag, splat(0) - imag)


@inlined
def _exchange(lanes: Any, width: int, row: int, other: int, start: int, margin: Any) -> None:
    """Swap two rows from column `start` on, in the lanes where `margin` is positive."""
    for j in range(2 * start, 2 * width):
        upper, lower = lanes[2 * row * width + j], lanes[2 * other * width + j]
        lanes[2 * row * width + j] = where_positive(margin, lower, upper)
        lanes[2 * other * width + j] = where_positive(margin, upper, lower)


@inlined
def _scale_row(lanes: Any, width: int, row: int, start: int, real: Any, imag: Any) -> None:
    for j in range(start, width):
        at = 2 * (row * width + j)
        lanes[at], lanes[at + 1] = lanes[at] * real - lanes[at + 1] * imag, lanes[at] * imag + lanes[at + 1] * real


@inlined
def _subtract_row(lanes: Any, width: int, row: int, target: int, start: int, real: Any, imag: Any) -> None:
    for j in range(start, width):
        at, source = 2 * (target * width + j), 2 * (row * width + j)
        row_real, row_imag = lanes[source], lanes[source + 1]
        lanes[at] = lanes[at] - real * row_real + imag * row_imag
        lanes[at + 1] = lanes[at + 1] - real * row_imag - imag * row_real
