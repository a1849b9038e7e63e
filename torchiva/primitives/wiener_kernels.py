"""The numba kernel for a least-squares fit in each bin, with one bin in each lane of a vector."""

from __future__ import annotations

from typing import Any

import numpy as np

from torchiva.primitives.kernels import kernel
from torchiva.primitives.vectors import WIDTH, inlined, load, prefetch, scratch, splat, store, unzip

BINS, FRAMES = 32 * WIDTH, 8  # in a job, and that it reads side by side


@kernel
def equations(
    x: np.ndarray, wanted: np.ndarray, weights: np.ndarray, relative: float, absolute: float, matrices: np.ndarray,
    columns: np.ndarray, start: int, stop: int,
) -> None:  # fmt: skip
    """Fill the packed `matrices` and the `columns` of `solve_packed`, from `x` (batch, mic, frame, freq).

    Both are parts of one weighted covariance, in which `wanted` is the last channel.
    """
    _, mics, frames, bins = x.shape
    size = mics + 1
    plain, weighted = scratch(2 * size * FRAMES), scratch(2 * size * FRAMES)
    for job in range(start, stop):
        item, part = divmod(job, -(-bins // BINS))
        low, high = part * BINS, min(bins, (part + 1) * BINS)
        sums = np.zeros((-(-(high - low) // WIDTH), size, size, WIDTH), np.float32)
        for frame in range(0, frames, FRAMES):
            taken = min(FRAMES, frames - frame)
            for first in range(low, high, WIDTH):
                for t in range(taken):
                    own = (item * frames + frame + t) * bins + first
                    weight = load(weights, own, high - first)
                    for mic in range(mics):
                        at = ((item * mics + mic) * frames + frame + t) * bins + first
                        _read(x, at, high - first, weight, mic * FRAMES + t, plain, weighted)
                    _read(wanted, own, high - first, weight, mics * FRAMES + t, plain, weighted)
                _add_products(sums, (first - low) * size * size, weighted, plain, size, taken)
        for first in range(low, high, WIDTH):
            _write(sums[(first - low) // WIDTH], relative, absolute, matrices[item], columns[item], first)


@inlined
def _read(values: np.ndarray, at: int, count: int, weight: Any, row: int, plain: Any, weighted: Any) -> None:
    """Up to `count` complex `values`, as the two factors whose product is an entry of a packed matrix."""
    real, imag = unzip(load(values, 2 * at, 2 * count), load(values, 2 * at + WIDTH, 2 * count - WIDTH))
    prefetch(values, 2 * at + 4 * WIDTH)
    prefetch(values, 2 * at + 5 * WIDTH)
    plain[2 * row], plain[2 * row + 1] = real, imag
    weighted[2 * row], weighted[2 * row + 1] = weight * (imag + real), weight * (imag - real)


@inlined
def _add_products(sums: np.ndarray, first: int, weighted: Any, plain: Any, size: int, frames: int) -> None:
    for i in range(size):
        for j in range(size):
            at = first + (i * size + j) * WIDTH
            even, odd = load(sums, at, WIDTH), splat(0)
            for t in range(frames):
                left, right = 2 * (i * FRAMES + t), 2 * (j * FRAMES + t)
                even += weighted[left] * plain[right]
                odd += weighted[left + 1] * plain[right + 1]
            store(sums, at, WIDTH, even + odd)


@inlined
def _write(
    sums: np.ndarray, relative: float, absolute: float, matrices: np.ndarray, columns: np.ndarray, first: int
) -> None:
    """From `sums` (mic + 1, mic + 1, WIDTH) to one item's bins from the `first` on, with the diagonal loaded."""
    (mics, _, bins), size, trace = matrices.shape, len(sums), splat(0)
    for i in range(mics):
        trace += load(sums, (i * size + i) * WIDTH, WIDTH)
    loading = trace * splat(relative) + splat(absolute)
    for i in range(mics):
        for j in range(mics):
            entry = load(sums, (i * size + j) * WIDTH, WIDTH)
            store(matrices, (i * mics + j) * bins + first, bins - first, entry + loading if i == j else entry)
        below, above = load(sums, (i * size + mics) * WIDTH, WIDTH), load(sums, (mics * size + i) * WIDTH, WIDTH)
        store(columns, 2 * i * bins + first, bins - first, (below + above) * splat(0.5))
        store(columns, (2 * i + 1) * bins + first, bins - first, (below - above) * splat(0.5))
