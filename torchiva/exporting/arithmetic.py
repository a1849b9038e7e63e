"""Rules for the real operators that work element by element."""

from __future__ import annotations

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor

from torchiva.exporting.layout import Value, elementwise
from torchiva.exporting.tracing import value

Operand = Tensor | float

SAME_NAME = "abs acos asin atan ceil cos erf exp floor log neg reciprocal round sigmoid sign sin sqrt tan tanh"
ARITHMETIC = {name: name.capitalize() for name in SAME_NAME.split()} | {"maximum": "Max", "minimum": "Min"}
COMPARISONS = {"eq": "Equal", "gt": "Greater", "ge": "GreaterOrEqual", "lt": "Less", "le": "LessOrEqual"}
LOGIC = {"and": "And", "or": "Or", "xor": "Xor", "not": "Not"}


def _arithmetic(op: str, out: Tensor, *operands: Operand) -> Value:
    dtype = torch.int64 if out.dtype == torch.bool else out.dtype
    return elementwise(op, [value(operand, dtype) for operand in operands], out.to(dtype))


def _compared(op: str, out: Tensor, first: Tensor, second: Operand) -> Value:
    dtype = torch.promote_types(torch.result_type(first, second), torch.int64)
    return elementwise(op, [value(first, dtype), value(second, dtype)], out)


def _logic(op: str, out: Tensor, *operands: Operand) -> Value:
    if out.dtype != torch.bool:
        raise NotImplementedError("cannot export logic on the bits of whole numbers")
    return elementwise(op, [value(operand, torch.bool) for operand in operands], out)


def _added(op: str, out: Tensor, first: Tensor, second: Operand, alpha: float = 1) -> Value:
    return _arithmetic(op, out, first, second if alpha == 1 else second * alpha)


def _divided(out: Tensor, first: Tensor, second: Operand, rounding_mode: str | None = None) -> Value | Tensor:
    if rounding_mode is None:
        return _arithmetic("Div", out, first, second)
    quotient = first / second
    return quotient.floor() if rounding_mode == "floor" else quotient.sign() * quotient.abs().floor()


def _power(out: Tensor, base: Operand, exponent: Operand) -> Value | Operand:
    return (
        base * base if isinstance(exponent, int | float) and exponent == 2 else _arithmetic("Pow", out, base, exponent)
    )


def _where(out: Tensor, condition: Tensor, first: Operand, second: Operand) -> Value:
    dtype = torch.int64 if out.dtype == torch.bool else out.dtype
    return elementwise("Where", [value(condition), value(first, dtype), value(second, dtype)], out.to(dtype))


def _clamped(out: Tensor, x: Tensor, min: Operand | None = None, max: Operand | None = None) -> Tensor:
    x = x if min is None else x.clamp_min(min)
    return x if max is None else x.clamp_max(max)


def _numbers(out: Tensor, x: Tensor, nan: Any = None, posinf: Any = None, neginf: Any = None) -> Tensor:
    largest = torch.finfo(x.dtype).max
    x = x.where(x != torch.inf, largest if posinf is None else posinf)
    return x.where(x != -torch.inf, -largest if neginf is None else neginf).where(~x.isnan(), nan or 0)


def _atan2(out: Tensor, y: Tensor, x: Tensor) -> Tensor:
    angle = (y / x).atan().where(x != 0, y.sign() * math.pi / 2)
    return angle + (x < 0) * torch.where(y < 0, -math.pi, math.pi)


RULES: dict[str, Any] = {
    **{name: partial(_arithmetic, op) for name, op in ARITHMETIC.items()},
    **{name: partial(_compared, op) for name, op in COMPARISONS.items()},
    **{f"{kind}_{name}": partial(_logic, op) for name, op in LOGIC.items() for kind in ("bitwise", "logical")},
    "ne": lambda out, first, second: ~(first == second),
    "isnan": lambda out, x: elementwise("IsNaN", [value(x)], out),
    "isinf": lambda out, x: x.abs() == torch.inf,
    "add": partial(_added, "Add"),
    "sub": partial(_added, "Sub"),
    "rsub": lambda out, x, other, alpha=1: _added("Sub", out, other, x, alpha),
    "mul": partial(_arithmetic, "Mul"),
    "div": _divided,
    "floor_divide": partial(_divided, rounding_mode="floor"),
    "remainder": lambda out, x, other: x - x // other * other,
    "pow": _power,
    "addcmul": lambda out, x, first, second, value=1: x.add(first * second, alpha=value),
    "lerp": lambda out, start, end, weight: start + (end - start) * weight,
    "where": _where,
    "clamp": _clamped,
    "clamp_min": partial(_arithmetic, "Max"),
    "clamp_max": partial(_arithmetic, "Min"),
    "relu": lambda out, x: _arithmetic("Relu", out, x) if out.is_floating_point() else x.clamp_min(0),
    "rsqrt": lambda out, x: x.sqrt().reciprocal(),
    "exp2": lambda out, x: (x * math.log(2)).exp(),
    "expm1": lambda out, x: x.exp() - 1,
    "log1p": lambda out, x: (x + 1).log(),
    "log2": lambda out, x: x.log() / math.log(2),
    "log10": lambda out, x: x.log() / math.log(10),
    "logit": lambda out, x: (x / (1 - x)).log(),
    "deg2rad": lambda out, x: x * (math.pi / 180),
    "rad2deg": lambda out, x: x * (180 / math.pi),
    "hypot": lambda out, x, y: (x * x + y * y).sqrt(),
    "atan2": _atan2,
    "nan_to_num": _numbers,
}
