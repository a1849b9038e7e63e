"""Rules that carry out complex operators on real and imaginary parts, since ONNX has no complex arithmetic."""

from __future__ import annotations

import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map

from torchiva.exporting.tracing import Parts, parts

# Operators that treat both parts alike, and take any tensor of floats for a complex one.
LINEAR = """add alias cat clone constant_pad_nd contiguous detach diagonal expand flatten flip gather index index_select
mean neg permute repeat reshape scatter select slice split split_with_sizes squeeze stack sub sum transpose unbind
unflatten unsqueeze view where"""


def _is_complex(operand: Any) -> bool:
    return operand.is_complex() if isinstance(operand, Tensor) else isinstance(operand, complex)


def _pair(operand: Any) -> tuple[Any, Any]:
    return parts(operand) if isinstance(operand, Tensor) else (operand.real, operand.imag)


def _linear(name: str, out: Any, *args: Any, **kwargs: Any) -> Parts | list[Parts]:
    def part(index: int, operand: Any) -> Any:
        if _is_complex(operand):
            return _pair(operand)[index]
        if index == 1 and isinstance(operand, Tensor) and operand.is_floating_point():
            return torch.zeros_like(operand)
        is_number = isinstance(operand, float) or (isinstance(operand, int) and name in ("add", "sub", "where"))
        return 0 if index == 1 and is_number else operand

    real, imag = (getattr(torch.ops.aten, name)(*tree_map(partial(part, index), args), **kwargs) for index in (0, 1))
    return Parts(real, imag) if isinstance(out, Tensor) else [*map(Parts, real, imag)]


def _bilinear(times: Callable, out: Tensor, left: Any, right: Any) -> Parts:
    if not _is_complex(left):
        return Parts(*(times(left, part) for part in _pair(right)))
    if not _is_complex(right):
        return Parts(*(times(part, right) for part in _pair(left)))
    (a, b), (c, d) = _pair(left), _pair(right)
    return Parts(times(a, c) - times(b, d), times(a, d) + times(b, c))


def _divided(out: Tensor, x: Tensor, divisor: Any) -> Parts | Tensor:
    if _is_complex(divisor):
        real, imag = _pair(divisor)
        return x * divisor.conj() / (real * real + imag * imag)
    return Parts(*(part / divisor for part in parts(x)))


def _converted(out: Tensor, x: Tensor, *_: Any, **__: Any) -> Tensor | Parts:
    if x.is_complex():
        return parts(x) if out.is_complex() else parts(x).real
    return Parts(x.to(out.real.dtype), torch.zeros(x.shape))


RULES: dict[str, Any] = {
    **{name: partial(_linear, name) for name in LINEAR.split()},
    **dict.fromkeys(("to", "_to_copy"), _converted),
    **dict.fromkeys(("conj", "_conj"), lambda out, x: Parts(parts(x).real, -parts(x).imag)),
    "complex": lambda out, real, imag: Parts(real.expand(out.shape).clone(), imag.expand(out.shape).clone()),
    "real": lambda out, x: parts(x).real,
    "imag": lambda out, x: parts(x).imag,
    "view_as_real": lambda out, x: torch.stack(parts(x), -1),
    "view_as_complex": lambda out, x: Parts(*x.unbind(-1)),
    "abs": lambda out, x: (x.real.square() + x.imag.square()).sqrt(),
    "mul": partial(_bilinear, operator.mul),
    "matmul": partial(_bilinear, operator.matmul),
    "div": _divided,
    "addcmul": lambda out, x, first, second, value=1: x.add(first * second, alpha=value),
}
