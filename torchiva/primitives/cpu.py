"""The fused CPU forms: tensors to the numba kernels and back, over as many threads as torch uses."""

from __future__ import annotations

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from torchiva.primitives import convolution_kernels, hermitian_kernels, kernels, matrix_kernels, plain, wiener_kernels
from torchiva.primitives.packed import solve_packed
from torchiva.primitives.planes import to_planes as plain_planes
from torchiva.primitives.tiling import Tiling, tiling
from torchiva.primitives.vectors import WIDTH

MIN_WORK = 4_000_000  # multiply-adds that repay waking a thread
MAX_ENTRIES = 2048  # in two matrices and their result, which take up to 128 bytes each on the stack
FRAMES_IN_REGISTERS = (0,) * (12 if torch.backends.cpu.get_cpu_capability() == "AVX512" else 6)


def to_planes(spectrogram: Tensor) -> Tensor:
    """The kernel is for frequency last in memory, as a transform leaves it."""
    batch, mics, bins, frames = spectrogram.shape
    if frames < WIDTH or not spectrogram.mT.is_contiguous():
        return plain_planes(spectrogram)
    out = np.empty((batch, bins, 2 * mics, frames), np.float32)
    _spread(partial(kernels.to_planes, _array(spectrogram.mT), out), batch * -(-2 * bins // WIDTH), 8 * out.size)
    return torch.from_numpy(out)


def power(filters: Tensor, planes: Tensor, bands: Tensor | None, band_count: int) -> Tensor:
    _, _, sources, mics = filters.shape
    shape = (0,) * mics, (0,) * min(sources, kernels.OUTPUTS)
    return _band_sums(kernels.power, shape, filters, sources, planes, bands, band_count)


def quadratic(matrices: Tensor, planes: Tensor, bands: Tensor | None, band_count: int) -> Tensor:
    return _band_sums(kernels.quadratic, (0,) * matrices.shape[-1], matrices, len(matrices), planes, bands, band_count)


def covariance(planes: Tensor, weights: Tensor, bands: Tensor | None) -> Tensor:
    _, sources, band_count, frames = weights.shape
    return _covariance(planes, weights, bands, band_count * frames, tiling(planes.shape[2] // 2, sources, (0,)))


def delayed_covariance(planes: Tensor, weights: Tensor, lags: tuple[int, ...]) -> Tensor:
    padded = pad(weights, (0, max(lags))).transpose(1, 2)
    return _covariance(planes, padded, None, 1, tiling(planes.shape[2] // 2, 1, lags))[0]


def filter_delayed(filters: Tensor, planes: Tensor, lags: tuple[int, ...]) -> Tensor:
    batch, bins, sources, _ = filters.shape
    inputs = _array(filters), _array(pad(planes, (max(lags), 0)) if any(lags) else planes), np.array(lags)
    out = np.empty((batch, bins, 2 * sources, planes.shape[3]), np.float32)
    _spread(partial(kernels.filter_delayed, *inputs, out), batch * bins, 2 * out.size * filters.shape[3])
    return torch.from_numpy(out)


def weighted_product(matrices: Tensor, planes: Tensor, weights: Tensor, bands: Tensor | None) -> Tensor:
    sources, batch, bins, mics, _ = matrices.shape
    inputs = _array(matrices), _array(planes), _array(weights), _band_of_bin(bands, weights.shape[2], bins), (0,) * mics
    out = planes.new_zeros(planes.shape)
    _spread(partial(kernels.weighted_product, *inputs, out.numpy()), batch * bins, 2 * out.numel() * mics * sources)
    return out


def solve(matrices: Tensor, columns: Tensor) -> Tensor:
    return _on_stacks("solve", matrices, columns)


def matmul(left: Tensor, right: Tensor) -> Tensor:
    return _on_stacks("matmul", left, right)


def whitening(covariances: Tensor) -> Tensor:
    stack = _array(covariances).reshape(-1, *covariances.shape[-2:])
    hermitian_kernels.whitening(stack, white := np.zeros_like(stack))
    return torch.from_numpy(white.reshape(covariances.shape))


def load_items(matrices: Tensor, relative: Tensor, absolute: float) -> Tensor:
    out, (bins, size, _) = _array(matrices).copy(), matrices.shape[-3:]
    stack = out.reshape(-1, size, size)
    matrix_kernels.load_items(stack, _array(relative), absolute, bins)
    return torch.from_numpy(out)


def normalize(vectors: Tensor, duals: Tensor, by_root: bool) -> Tensor:
    out = _array(vectors).copy()
    size = out.shape[-2] * out.shape[-1]
    matrix_kernels.normalize(out.reshape(-1, size), _array(duals).reshape(-1, size), by_root)
    return torch.from_numpy(out)


def residual_convolution(hidden: Tensor, weight: Tensor, offset: Tensor, dilation: int) -> Tensor:
    if weight.shape[2] == 1:
        return plain.residual_convolution(hidden, weight, offset, dilation)
    (batch, bands, frames, channels), out = hidden.shape, hidden.new_empty(hidden.shape)
    mixed = convolution_kernels.mix_weights(_array(weight.permute(0, 2, 3, 1).flatten(2)))
    inputs = _array(hidden), mixed, _array(offset.expand(batch, bands, 1, channels)), dilation, FRAMES_IN_REGISTERS
    jobs = batch * -(-bands // convolution_kernels.GROUP) * -(-frames // convolution_kernels.FRAMES)
    _spread(partial(convolution_kernels.residual_convolution, *inputs, out.numpy()), jobs, out.numel() * channels)
    return out


def least_squares(
    x: Tensor, wanted: Tensor, weights: Tensor, relative: float, absolute: float
) -> tuple[Tensor, Tensor]:
    """With frequency last, as a transform leaves it: long frames are many bins, and too few to fill a vector."""
    (batch, mics, bins, _), x = x.shape, x.mT
    matrices, columns = (np.empty((batch, mics, width, bins), np.float32) for width in (mics, 2))
    inputs = _array(x), _array(wanted.mT), _array(weights.mT), relative, absolute
    jobs = batch * -(-bins // wiener_kernels.BINS)
    _spread(partial(wiener_kernels.equations, *inputs, matrices, columns), jobs, 4 * x.numel() * mics)
    real, imag = solve_packed(torch.from_numpy(matrices), torch.from_numpy(columns)).unbind(2)
    filters = torch.complex(real, -imag)
    output = filters[:, :1] * x[:, 0]
    for mic in range(1, mics):
        output.addcmul_(filters[:, mic, None], x[:, mic])
    return filters.mT[:, :, None], output.mT


def _covariance(planes: Tensor, weights: Tensor, bands: Tensor | None, weight_step: int, plan: Tiling) -> Tensor:
    (batch, bins, _, frames), (sources, size, _) = planes.shape, plan.places.shape
    inputs = _array(planes), _array(weights), _band_of_bin(bands, weights.shape[2], bins), weight_step
    out = np.empty((sources, batch, bins, size, size), np.complex64)
    _spread(partial(kernels.covariance, *inputs, *plan, out), batch * bins, 2 * out.size * frames)
    return torch.from_numpy(out)


def _band_sums(
    kernel: Callable,
    shape: tuple,
    matrices: Tensor,
    sources: int,
    planes: Tensor,
    bands: Tensor | None,
    band_count: int,
) -> Tensor:
    """Threads would share a band, so each sums into an output of its own. That pays only when the output is small."""
    batch, bins, _, frames = planes.shape
    inputs = _array(matrices), _array(planes), _band_of_bin(bands, band_count, bins), shape

    def part(start: int, stop: int) -> np.ndarray:
        out = np.zeros((batch, sources, band_count, frames), np.float32)
        kernel(*inputs, out, start, stop)
        return out

    total, *others = _spread(part, batch * bins, 4 * matrices.numel() * frames if band_count == 1 else 0)
    return torch.from_numpy(sum(others, total))


def _on_stacks(name: str, left: Tensor, right: Tensor) -> Tensor:
    (*leading, rows, inner), width = left.shape, right.shape[-1]
    if rows * inner + (rows + inner) * width > MAX_ENTRIES:
        return getattr(plain, name)(left, right)
    first, second = _array(left).reshape(-1, rows, inner), _array(right).reshape(-1, inner, width)
    out = np.empty((len(first), rows, width), np.complex64)
    _spread(partial(getattr(matrix_kernels, name), first, second, out), len(out), 2 * first.size * (inner + width))
    return torch.from_numpy(out.reshape(*leading, rows, width))


def _array(tensor: Tensor) -> np.ndarray:
    if tensor.is_conj():
        return np.conjugate(tensor.conj().numpy(force=True), order="C")
    return np.ascontiguousarray(tensor.numpy(force=True))


def _band_of_bin(bands: Tensor | None, band_count: int, bins: int) -> np.ndarray:
    if bands is not None:
        return _array(bands)
    return np.zeros(bins, np.int64) if band_count == 1 else np.arange(bins)


def _spread(run: Callable[[int, int], object], jobs: int, work: int) -> list:
    if work < 2 * MIN_WORK or (threads := min(torch.get_num_threads(), jobs, work // MIN_WORK)) == 1:
        return [run(0, jobs)]
    first, *others = pairwise(jobs * index // threads for index in range(threads + 1))
    pending = [_pool(os.getpid()).submit(run, *span) for span in others]
    return [run(*first), *(future.result() for future in pending)]


@cache
def _pool(process: int) -> ThreadPoolExecutor:
    """One pool for each process, since a forked child inherits none of the threads."""
    return ThreadPoolExecutor(os.cpu_count())
