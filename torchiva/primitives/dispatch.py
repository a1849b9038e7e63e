"""The primitives as callers see them, and the one place that chooses between their forms."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from importlib import import_module
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from torchiva.primitives import plain

_fusing = ContextVar("fusing", default=True)


def power(filters: Tensor, planes: Tensor, bands: Tensor | None = None, band_count: int = 1) -> Tensor:
    """`|w^H x|^2` summed over the bins of each band: (batch, source, band, frame).

    Without `bands`, `band_count` is either 1, which sums over all bins, or the number of bins.
    """
    return _run("power", filters, planes, bands, band_count)


def covariance(planes: Tensor, weights: Tensor, bands: Tensor | None = None) -> Tensor:
    """`sum_t weight x x^H` for `weights` (batch, source, band, frame): complex (source, batch, freq, mic, mic).

    Without `bands`, there is either one band, or one for each bin.
    """
    return _run("covariance", planes, weights, bands)


def solve(matrices: Tensor, columns: Tensor) -> Tensor:
    """Solve complex systems (..., n, n) for `columns` (..., n, k). A singular one gives NaN, not an error."""
    return _run("solve", matrices, columns.expand(*matrices.shape[:-1], -1))


@contextmanager
def unfused() -> Iterator[None]:
    """Use plain torch inside this block. For a short job in a new process, that is quicker than loading numba."""
    token = _fusing.set(False)
    try:
        yield
    finally:
        _fusing.reset(token)


def _run(name: str, *args: Any) -> Tensor:
    if torch.compiler.is_compiling():
        return getattr(plain, name)(*args)
    if torch.is_grad_enabled() and (args[0].requires_grad or args[1].requires_grad):
        return _Recomputed.apply(name, *args)
    return getattr(_forms(args[0]), name)(*args)


def _forms(tensor: Tensor) -> ModuleType:
    fusable = type(tensor) is Tensor and tensor.is_cpu and tensor.dtype in (torch.float32, torch.complex64)
    return _cpu_forms() if fusable and _fusing.get() else plain


@cache
def _cpu_forms() -> ModuleType:
    return import_module("torchiva.primitives.cpu")


class _Recomputed(torch.autograd.Function):
    """Keeps only a primitive's inputs for the backward pass, where its plain form is run again and differentiated."""

    @staticmethod
    def forward(ctx: Any, name: str, first: Tensor, second: Tensor, *settings: Any) -> Tensor:
        ctx.name, ctx.settings = name, settings
        ctx.save_for_backward(first, second)
        return getattr(_forms(first), name)(first, second, *settings)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        with torch.enable_grad(), torch.autocast(gradient.device.type, enabled=False):
            inputs = [tensor.view_as(tensor) for tensor in ctx.saved_tensors]  # views keep the two paths apart
            output = getattr(plain, ctx.name)(*inputs, *ctx.settings)
        wanted = [tensor for tensor in inputs if tensor.requires_grad]
        found = iter(torch.autograd.grad(output, wanted, gradient, create_graph=torch.is_grad_enabled()))
        return None, *(next(found) if tensor.requires_grad else None for tensor in inputs), *[None] * len(ctx.settings)
