"""The primitives as callers see them, and the one place that chooses between their forms."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from importlib import import_module
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from torchiva.core.constants import is_tracing, is_transforming
from torchiva.core.precision import full_precision
from torchiva.primitives import gradients, plain

TRITON_SWITCH = "TORCHIVA_TRITON"  # the Triton kernels are opt-in until they have passed on a card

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
    """Solve complex systems (..., n, n) for `columns` (..., n, k) or (n, k). A singular one gives NaN."""
    return _run("solve", matrices, columns)


def matmul(left: Tensor, right: Tensor) -> Tensor:
    """The products of small complex matrices (..., n, m) and (..., m, k), with the same leading axes."""
    return _run("matmul", left, right)


@contextmanager
def unfused() -> Iterator[None]:
    """Use plain torch inside this block. For a short job in a new process, that is quicker than loading numba."""
    token = _fusing.set(False)
    try:
        yield
    finally:
        _fusing.reset(token)


def suits_numba(*tensors: Tensor) -> bool:
    """Whether the CPU's kernels that pass no gradient may take these."""
    if is_tracing(tensors[0]) or (torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)):
        return False
    return tensors[0].is_cpu and forms_for(tensors[0]) is not plain


@cache
def fused(name: str) -> ModuleType:
    """A module of this folder, imported only now, as numba and Triton are slow to load."""
    return import_module(f"torchiva.primitives.{name}")


def _run(name: str, first: Tensor, second: Tensor, *settings: Any) -> Tensor:
    if is_transforming():
        return getattr(plain, name)(first, second, *settings)
    if torch.is_grad_enabled() and (first.requires_grad or second.requires_grad):
        return _Primitive.apply(name, first, second, *settings)
    return getattr(forms_for(first), name)(first, second, *settings)


def forms_for(tensor: Tensor) -> ModuleType:
    if type(tensor) is not Tensor or tensor.dtype not in (torch.float32, torch.complex64) or not _fusing.get():
        return plain
    if tensor.is_cpu:
        return fused("cpu")
    return fused("cuda") if tensor.is_cuda and os.environ.get(TRITON_SWITCH) == "1" else plain


class _Primitive(torch.autograd.Function):
    """Keeps only a primitive's inputs for the backward pass, so all iterations share one copy of the spectrogram."""

    @staticmethod
    def forward(ctx: Any, name: str, first: Tensor, second: Tensor, *settings: Any) -> Tensor:
        ctx.name, ctx.settings, ctx.forms = name, settings, forms_for(first)
        ctx.save_for_backward(first, second)
        return getattr(ctx.forms, name)(first, second, *settings)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        forms = plain if torch.is_grad_enabled() else ctx.forms  # second derivatives go through the plain forms
        with full_precision(gradient):
            wanted = ctx.needs_input_grad[1:3]
            found = getattr(gradients, ctx.name)(forms, wanted, gradient, *ctx.saved_tensors, *ctx.settings)
        return None, *found, *[None] * len(ctx.settings)
