"""Keeping all 32 bits where the arithmetic needs them."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor

_BACKENDS: tuple[Any, ...] = torch.backends.cuda.matmul, torch.backends.mkldnn.matmul  # type: ignore[attr-defined]


@contextmanager
def full_precision(like: Tensor) -> Iterator[None]:
    """Switch autocast off, and TensorFloat-32 too: transforms and covariances survive neither.

    The second is a setting of the whole process, which is put back when the last such block ends.
    """
    device = "cpu" if like.is_meta else like.device.type
    # An exported program that holds an autocast region, even an idle one, does not load again.
    with torch.autocast(device, enabled=False) if torch.is_autocast_enabled(device) else nullcontext():
        if torch.compiler.is_compiling():
            yield
        else:
            with _EXACT_PRODUCTS:
                yield


class _ExactProducts:
    def __init__(self) -> None:
        self.lock, self.depth = threading.Lock(), 0
        self.saved: list[tuple[Any, str]] = []

    def __enter__(self) -> None:
        with self.lock:
            self.depth += 1
            for backend in _BACKENDS if self.depth == 1 else ():
                if (setting := backend.fp32_precision) not in ("none", "ieee"):
                    self.saved.append((backend, setting))
                    backend.fp32_precision = "ieee"

    def __exit__(self, *_: object) -> None:
        with self.lock:
            self.depth -= 1
            while self.saved and not self.depth:
                backend, setting = self.saved.pop()
                backend.fp32_precision = setting


_EXACT_PRODUCTS = _ExactProducts()
