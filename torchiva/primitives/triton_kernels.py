"""Triton kernels on contiguous float32. A complex number is a real part and then an imaginary one.

Sizes in capitals are known at compile time, and those that end in `_TILE` are powers of two.
"""

from collections.abc import Callable

import triton
import triton.language as tl


def kernel(function: Callable) -> triton.JITFunction:
    """Compiled once for all lengths and batch sizes. By default, Triton starts again when 16 divides one of them."""
    sizes = [name for name, kind in function.__annotations__.items() if kind is int]
    return triton.jit(function, do_not_specialize=sizes)


@triton.jit
def _load(pointer: tl.tensor, index: tl.tensor, mask: tl.tensor) -> tuple:
    return tl.load(pointer + 2 * index, mask, 0.0), tl.load(pointer + 2 * index + 1, mask, 0.0)


@triton.jit
def _store(pointer: tl.tensor, index: tl.tensor, real: tl.tensor, imag: tl.tensor, mask: tl.tensor) -> None:
    tl.store(pointer + 2 * index, real, mask)
    tl.store(pointer + 2 * index + 1, imag, mask)


@kernel
def power(
    filters: tl.tensor, planes: tl.tensor, edges: tl.tensor, out: tl.tensor,
    bins: int, band_count: int, sources: int, frames: int,
    MICS: tl.constexpr, SOURCE_TILE: tl.constexpr, FRAME_TILE: tl.constexpr,
) -> None:  # fmt: skip
    """Each program sums the bins of one band, from `edges[band]` up, so the order of addition never varies."""
    frame_tiles = tl.cdiv(frames, FRAME_TILE)
    job = tl.program_id(0).to(tl.int64) // frame_tiles
    item, band = job // band_count, job % band_count
    frame = tl.program_id(0) % frame_tiles * FRAME_TILE + tl.arange(0, FRAME_TILE)[None, :]
    source = tl.program_id(1) * SOURCE_TILE + tl.arange(0, SOURCE_TILE)[:, None]
    total = tl.zeros((SOURCE_TILE, FRAME_TILE), tl.float32)
    row, stop = item * bins + tl.load(edges + band), item * bins + tl.load(edges + band + 1)
    while row < stop:
        real, imag = tl.zeros_like(total), tl.zeros_like(total)
        for mic in tl.static_range(MICS):
            w_real, w_imag = _load(filters, (row * sources + source) * MICS + mic, source < sources)
            x = planes + (row * 2 * MICS + mic) * frames + frame
            x_real, x_imag = tl.load(x, frame < frames, 0.0), tl.load(x + MICS * frames, frame < frames, 0.0)
            real += w_real * x_real - w_imag * x_imag
            imag += w_real * x_imag + w_imag * x_real
        total += real * real + imag * imag
        row += 1
    place = ((item * sources + source) * band_count + band) * frames + frame
    tl.store(out + place, total, (source < sources) & (frame < frames))


@kernel
def covariance(
    planes: tl.tensor, weights: tl.tensor, bands: tl.tensor, out: tl.tensor,
    rows: int, bins: int, band_count: int, sources: int, frames: int,
    MICS: tl.constexpr, MIC_TILE: tl.constexpr, FRAME_TILE: tl.constexpr,
) -> None:  # fmt: skip
    """One program for each bin and source. A bin's programs are neighbours, so they share its frames in the cache."""
    row, source = tl.program_id(0).to(tl.int64) // sources, tl.program_id(0).to(tl.int64) % sources
    weights += ((row // bins * sources + source) * band_count + tl.load(bands + row % bins)) * frames
    mic = tl.arange(0, MIC_TILE)
    real = tl.zeros((MIC_TILE, MIC_TILE, FRAME_TILE), tl.float32)
    imag = tl.zeros_like(real)
    first = 0
    while first < frames:
        frame = first + tl.arange(0, FRAME_TILE)[None, :]
        x, inside = planes + (row * 2 * MICS + mic[:, None]) * frames + frame, (mic[:, None] < MICS) & (frame < frames)
        x_real, x_imag = tl.load(x, inside, 0.0), tl.load(x + MICS * frames, inside, 0.0)
        weight = tl.load(weights + frame, frame < frames, 0.0)
        left_real, left_imag = (x_real * weight)[:, None, :], (x_imag * weight)[:, None, :]
        real += left_real * x_real[None, :, :] + left_imag * x_imag[None, :, :]
        imag += left_imag * x_real[None, :, :] - left_real * x_imag[None, :, :]
        first += FRAME_TILE
    i, j = mic[:, None], mic[None, :]
    place = ((source * rows + row) * MICS + i) * MICS + j
    _store(out, place, tl.sum(real, 2), tl.where(i == j, 0.0, tl.sum(imag, 2)), (i < MICS) & (j < MICS))


@triton.jit
def _stack_indices(STACK_TILE: tl.constexpr, HEIGHT_TILE: tl.constexpr, WIDTH_TILE: tl.constexpr) -> tuple:
    """This program's matrices, and their rows and columns, each along its own axis."""
    job = tl.program_id(0).to(tl.int64) * STACK_TILE + tl.arange(0, STACK_TILE)[:, None, None]
    return job, tl.arange(0, HEIGHT_TILE)[None, :, None], tl.arange(0, WIDTH_TILE)[None, None, :]


@kernel
def matmul(
    left: tl.tensor, right: tl.tensor, out: tl.tensor, count: int,
    HEIGHT: tl.constexpr, INNER: tl.constexpr, WIDTH: tl.constexpr,
    STACK_TILE: tl.constexpr, HEIGHT_TILE: tl.constexpr, WIDTH_TILE: tl.constexpr,
) -> None:  # fmt: skip
    job, i, j = _stack_indices(STACK_TILE, HEIGHT_TILE, WIDTH_TILE)
    real = tl.zeros((STACK_TILE, HEIGHT_TILE, WIDTH_TILE), tl.float32)
    imag = tl.zeros_like(real)
    for k in tl.static_range(INNER):
        a_real, a_imag = _load(left, (job * HEIGHT + i) * INNER + k, (job < count) & (i < HEIGHT))
        b_real, b_imag = _load(right, (job * INNER + k) * WIDTH + j, (job < count) & (j < WIDTH))
        real += a_real * b_real - a_imag * b_imag
        imag += a_real * b_imag + a_imag * b_real
    _store(out, (job * HEIGHT + i) * WIDTH + j, real, imag, (job < count) & (i < HEIGHT) & (j < WIDTH))


@triton.jit
def _pick(real: tl.tensor, imag: tl.tensor, chosen: tl.tensor, AXIS: tl.constexpr) -> tuple:
    return (
        tl.sum(tl.where(chosen, real, 0.0), AXIS, keep_dims=True),
        tl.sum(tl.where(chosen, imag, 0.0), AXIS, keep_dims=True),
    )


@kernel
def solve(
    left: tl.tensor, right: tl.tensor, out: tl.tensor, count: int,
    HEIGHT: tl.constexpr, INNER: tl.constexpr, WIDTH: tl.constexpr,
    STACK_TILE: tl.constexpr, HEIGHT_TILE: tl.constexpr, WIDTH_TILE: tl.constexpr,
) -> None:  # fmt: skip
    """Gauss-Jordan elimination with partial pivoting. `WIDTH_TILE` spans both the matrix and its columns."""
    job, i, j = _stack_indices(STACK_TILE, HEIGHT_TILE, WIDTH_TILE)
    live = (job < count) & (i < HEIGHT)
    column, in_columns = (job * HEIGHT + i) * WIDTH + j - INNER, live & (j >= INNER) & (j < INNER + WIDTH)
    real, imag = _load(left, (job * HEIGHT + i) * INNER + j, live & (j < INNER))
    more_real, more_imag = _load(right, column, in_columns)
    real, imag = real + more_real, imag + more_imag
    for k in range(INNER):
        by_real, by_imag = _pick(real, imag, j == k, 2)
        best = tl.argmax(tl.where(i >= k, tl.abs(by_real) + tl.abs(by_imag), -1.0), 1, keep_dims=True)
        row_real, row_imag = _pick(real, imag, i == best, 1)
        old_real, old_imag = _pick(real, imag, i == k, 1)
        real, imag = tl.where(i == best, old_real, real), tl.where(i == best, old_imag, imag)
        pivot_real, pivot_imag = _pick(row_real, row_imag, j == k, 2)
        scale = 1 / (pivot_real * pivot_real + pivot_imag * pivot_imag)
        unit_real = (row_real * pivot_real + row_imag * pivot_imag) * scale
        unit_imag = (row_imag * pivot_real - row_real * pivot_imag) * scale
        by_real, by_imag = _pick(real, imag, j == k, 2)
        real = tl.where(i == k, unit_real, real - by_real * unit_real + by_imag * unit_imag)
        imag = tl.where(i == k, unit_imag, imag - by_real * unit_imag - by_imag * unit_real)
    _store(out, column, real, imag, in_columns)


@kernel
def whitening(
    matrices: tl.tensor, out: tl.tensor, count: int,
    SIZE: tl.constexpr, STACK_TILE: tl.constexpr, SIZE_TILE: tl.constexpr,
) -> None:  # fmt: skip
    """Gaussian elimination of `C = L L^H`. Each column that it clears is then free to hold that column of `L^-1`."""
    job, i, j = _stack_indices(STACK_TILE, SIZE_TILE, SIZE_TILE)
    place, inside = (job * SIZE + i) * SIZE + j, (job < count) & (i < SIZE) & (j < SIZE)
    real, imag = _load(matrices, place, inside)
    for k in range(SIZE):
        by_real, by_imag = _pick(real, imag, j == k, 2)
        pivot = tl.sum(tl.where(i == k, by_real, 0.0), 1, keep_dims=True)
        scale = tl.rsqrt(tl.abs(pivot))  # rounding can leave it just below zero
        by_real, by_imag = tl.where(i > k, by_real * scale, 0.0), tl.where(i > k, by_imag * scale, 0.0)
        row_real, row_imag = _pick(real, imag, i == k, 1)
        row_real = tl.where(j < k, row_real * scale, tl.where(j == k, scale, tl.permute(by_real, (0, 2, 1))))
        row_imag = tl.where(j < k, row_imag * scale, -tl.permute(by_imag, (0, 2, 1)))
        real, imag = tl.where(j == k, 0.0, real), tl.where(j == k, 0.0, imag)
        real = tl.where(i == k, row_real, tl.where(i > k, real - by_real * row_real + by_imag * row_imag, 0.0))
        imag = tl.where(i == k, row_imag, tl.where(i > k, imag - by_real * row_imag - by_imag * row_real, 0.0))
        _store(out, place, tl.where(j <= k, real, 0.0), tl.where(j <= k, imag, 0.0), inside & (i == k))
