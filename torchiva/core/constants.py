"""Constant tensors, made once for each device, so that later calls copy nothing from the host."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from functools import wraps
from typing import Any

import torch
from torch import Tensor
from torch._subclasses import FakeTensor

MOST_KEPT = 4096  # for each function, in case a caller makes new arrays without end


def is_transforming() -> bool:
    """Whether this runs under `torch.compile`, `torch.export` or `torch.func`, which see torch's operators alone."""
    return torch.compiler.is_compiling() or torch._C._are_functorch_transforms_active()


def is_tracing(tensor: Tensor) -> bool:
    """Whether a graph is being compiled, transformed or captured, so that tensors have no values to be read."""
    if is_transforming() or isinstance(tensor, FakeTensor):
        return True
    return tensor.is_cuda and torch.cuda.is_current_stream_capturing()


def kept(make: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Remember `make(like, *settings)` for each device and type of `like`. Do not write to the result."""
    store: dict[Hashable, Tensor] = {}

    @wraps(make)
    def recall(like: Tensor, *settings: Any) -> Tensor:
        if is_transforming() or type(like) is not Tensor:
            return make(like, *settings)
        if (value := store.get(key := (like.device, like.dtype, *settings))) is None:
            with torch.inference_mode(False):
                value = make(like, *settings)
            if len(store) < MOST_KEPT and not is_tracing(value):
                store[key] = value
        return value

    return recall


@kept
def constant(like: Tensor, values: tuple, dtype: torch.dtype | None = None) -> Tensor:
    """`values` on the device of `like`, and by default with its type."""
    return torch.tensor(values, dtype=dtype or like.dtype, device=like.device)


def on_device(value: float | Tensor, like: Tensor) -> Tensor:
    """A number or a tensor, with the device and type of `like`."""
    if isinstance(value, int | float):
        return like.new_full((), value)
    if isinstance(value, Tensor):
        return value.to(like)
    return torch.as_tensor(value, dtype=like.dtype, device=like.device)
