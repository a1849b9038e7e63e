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

from torchiva.primitives import kernels, plain

MIN_WORK = 4_000_000  # multiply-adds that repay waking a thread
MAX_UNKNOWNS = 16  # beyond which LAPACK solves faster


def power(filters: Tensor, planes: Tensor, bands: Tensor | None, band_count: int) -> Tensor:
    return _band_sums(kernels.power, filters, filters.shape[2], planes, bands, band_count)


def quadratic(matrices: Tensor, planes: Tensor, bands: Tensor | None, band_count: int) -> Tensor:
    return _band_sums(kernels.quadratic, matrices, len(matrices), planes, bands, band_count)


def covariance(planes: Tensor, weights: Tensor, bands: Tensor | None) -> Tensor:
    batch, bins, mics, sources = planes.shape[0], planes.shape[1], planes.shape[2] // 2, weights.shape[1]
    inputs = _array(planes), _array(weights), _band_of_bin(bands, weights.shape[2], bins)
    out = np.empty((sources, batch, bins, mics, mics), np.complex64)
    _spread(partial(kernels.covariance, *inputs, out), batch * bins, planes.numel() * mics * sources)
    return torch.from_numpy(out)


def weighted_product(matrices: Tensor, planes: Tensor, weights: Tensor, bands: Tensor | None) -> Tensor:
    sources, batch, bins, mics, _ = matrices.shape
    inputs = _array(matrices), _array(planes), _array(weights), _band_of_bin(bands, weights.shape[2], bins), (0,) * mics
    out = planes.new_zeros(planes.shape)
    _spread(partial(kernels.weighted_product, *inputs, out.numpy()), batch * bins, 2 * out.numel() * mics * sources)
    return out


def solve(matrices: Tensor, columns: Tensor) -> Tensor:
    if matrices.shape[-1] > MAX_UNKNOWNS:
        return plain.solve(matrices, columns)
    return _on_stacks(kernels.solve, matrices, columns)


def matmul(left: Tensor, right: Tensor) -> Tensor:
    return _on_stacks(kernels.matmul, left, right)


def _band_sums(
    kernel: Callable, matrices: Tensor, sources: int, planes: Tensor, bands: Tensor | None, band_count: int
) -> Tensor:
    """Threads would share a band, so each sums into an output of its own. That pays only when the output is small."""
    batch, bins, rows, frames = planes.shape
    inputs = _array(matrices), _array(planes), _band_of_bin(bands, band_count, bins), (0,) * (rows // 2)

    def part(start: int, stop: int) -> np.ndarray:
        out = np.zeros((batch, sources, band_count, frames), np.float32)
        kernel(*inputs, out, start, stop)
        return out

    total, *others = _spread(part, batch * bins, 4 * matrices.numel() * frames if band_count == 1 else 0)
    return torch.from_numpy(sum(others, total))


def _on_stacks(kernel: Callable, left: Tensor, right: Tensor) -> Tensor:
    first, second = _array(left), _array(right)
    out = np.empty((*first.shape[:-1], second.shape[-1]), np.complex64)
    (rows, inner), width = first.shape[-2:], second.shape[-1]
    stacks = first.reshape(-1, rows, inner), second.reshape(-1, inner, width), out.reshape(-1, rows, width)
    _spread(partial(kernel, *stacks), len(stacks[0]), 8 * first.size * width)
    return torch.from_numpy(out)


def _array(tensor: Tensor) -> np.ndarray:
    if tensor.is_conj():
        return np.conjugate(tensor.conj().numpy(force=True), order="C")
    return np.ascontiguousarray(tensor.numpy(force=tensor.requires_grad or tensor.is_neg()))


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
