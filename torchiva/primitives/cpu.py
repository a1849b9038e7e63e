"""The fused CPU forms: tensors to the numba kernels and back, over as many threads as torch uses."""

from __future__ import annotations

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from torchiva.primitives import kernels

MIN_WORK = 4_000_000  # multiply-adds that repay waking a thread


def power(filters: Tensor, planes: Tensor, bands: Tensor | None, band_count: int) -> Tensor:
    batch, bins, sources, mics = filters.shape
    inputs = _array(filters), _array(planes), _band_of_bin(bands, band_count, bins), (0,) * mics

    def part(start: int, stop: int) -> np.ndarray:
        out = np.zeros((batch, sources, band_count, planes.shape[-1]), np.float32)
        kernels.power(*inputs, out, start, stop)
        return out

    total, *others = _spread(part, batch * bins, 2 * planes.numel() * sources if band_count == 1 else 0)
    return torch.from_numpy(sum(others, total))


def covariance(planes: Tensor, weights: Tensor, bands: Tensor | None) -> Tensor:
    batch, bins, mics, sources = planes.shape[0], planes.shape[1], planes.shape[2] // 2, weights.shape[1]
    inputs = _array(planes), _array(weights), _band_of_bin(bands, weights.shape[2], bins)
    out = np.empty((sources, batch, bins, mics, mics), np.complex64)
    _spread(lambda *jobs: kernels.covariance(*inputs, out, *jobs), batch * bins, planes.numel() * mics * sources)
    return torch.from_numpy(out)


def solve(matrices: Tensor, columns: Tensor) -> Tensor:
    left, right = (_array(tensor).reshape(-1, *tensor.shape[-2:]) for tensor in (matrices, columns))
    out = np.empty_like(right)
    _spread(lambda *jobs: kernels.solve(left, right, out, *jobs), len(out), 8 * left.size * left.shape[-1])
    return torch.from_numpy(out.reshape(columns.shape))


def _array(tensor: Tensor) -> np.ndarray:
    return np.ascontiguousarray(tensor.numpy(force=True))


def _band_of_bin(bands: Tensor | None, band_count: int, bins: int) -> np.ndarray:
    if bands is not None:
        return _array(bands)
    return np.zeros(bins, np.int64) if band_count == 1 else np.arange(bins)


def _spread(run: Callable[[int, int], object], jobs: int, work: int) -> list:
    threads = min(torch.get_num_threads(), jobs, work // MIN_WORK)
    if threads <= 1:
        return [run(0, jobs)]
    first, *others = pairwise(jobs * index // threads for index in range(threads + 1))
    pending = [_pool(os.getpid()).submit(run, *span) for span in others]
    return [run(*first), *(future.result() for future in pending)]


@cache
def _pool(process: int) -> ThreadPoolExecutor:
    """One pool for each process, since a forked child inherits none of the threads."""
    return ThreadPoolExecutor(os.cpu_count())
