"""Functions that an export may carry out in a way of its own."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from functools import wraps
from types import MappingProxyType
from typing import Any, TypeVar, cast

import torch

Function = TypeVar("Function", bound=Callable)

_replacements: ContextVar[Mapping[Callable, Callable]] = ContextVar("replacements", default=MappingProxyType({}))


def replaceable(function: Function) -> Function:
    """Let `replacing` stand another function in for this one."""

    @wraps(function)
    def call(*args: Any) -> Any:
        chosen = function if torch.compiler.is_compiling() else _replacements.get().get(call, function)
        return chosen(*args)

    return cast(Function, call)


@contextmanager
def replacing(replacements: Mapping[Callable, Callable]) -> Iterator[None]:
    """Inside this block and this thread, each key is replaced by its value."""
    token = _replacements.set(replacements)
    try:
        yield
    finally:
        _replacements.reset(token)
