"""Rules for the real operators that compute: element by element, over axes, and as products."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from torchiva.exporting.graph import Node, constant
from torchiva.exporting.layout import LONG, Value, computed, elementwise, leading
from torchiva.exporting.tracing import value

Operand = Tensor | float
Dims = Sequence[int] | int | None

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
    angle = (y / x).atan().where((x != 0) | (y != 0), 0)
    return angle + (x < 0) * torch.where(y < 0, -math.pi, math.pi)


def _axes(x: Tensor, dims: Dims) -> list[int]:
    return [dim % x.ndim for dim in ([dims] if isinstance(dims, int) else dims or range(x.ndim))]


def _reduced(op: str, out: Tensor, x: Tensor, dim: Dims = None, keepdim: bool = False, dtype: Any = None) -> Value:
    source = value(x, torch.float32 if out.dtype == torch.bool else out.dtype)
    axes, lengths = _axes(x, dim), [x.shape[axis] for axis in source.order]
    places = [place for place, axis in enumerate(source.order) if axis in axes]
    if not places:
        return source.reshaped(out.shape)
    kept = [1 if axis in axes else length for axis, length in enumerate(x.shape)]
    before, count, after = map(math.prod, (lengths[: places[0]], [x.shape[a] for a in axes], lengths[places[-1] + 1 :]))
    if op == "ReduceSum" and out.is_floating_point() and after >= LONG and before * count * after == x.numel():
        inputs = constant(torch.ones(1, count)), source.laid(source.order, (before, count, after))
        node = Node("MatMul", inputs, (before, 1, after), out.dtype)  # many times quicker in ONNX Runtime
    else:
        shape = tuple(x.shape[axis] for axis in source.order if axis not in axes)
        node = Node(op, (source.laid(source.order), constant(places)), shape, source.node.dtype, {"keepdims": 0})
    return Value.of(node, kept, source.order).reshaped(out.shape)


def _mean(out: Tensor, x: Tensor, dim: Dims = None, keepdim: bool = False, dtype: Any = None) -> Tensor:
    return x.sum(_axes(x, dim), keepdim) / (x.numel() // out.numel())


def _variance(
    out: Tensor, x: Tensor, dim: Dims = None, unbiased: bool = True, keepdim: bool = False, correction: Any = None
) -> Tensor:
    squares = (x - x.mean(_axes(x, dim), True)).square().sum(_axes(x, dim), keepdim)
    return squares / (x.numel() // out.numel() - (int(unbiased) if correction is None else correction))


def _variance_and_mean(out: Any, x: Tensor, dim: Dims = None, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
    return _variance(out[0], x, dim, *args, **kwargs), x.mean(_axes(x, dim)).view(out[1].shape)


def _norm(
    out: Tensor, x: Tensor, order: float = 2, dim: Dims = None, keepdim: bool = False, dtype: Any = None
) -> Tensor:
    if order == 2:
        return x.square().sum(_axes(x, dim), keepdim).sqrt()
    return (x.abs() ** order).sum(_axes(x, dim), keepdim) ** (1 / order)


def _position(op: str, out: Tensor, x: Tensor, dim: int | None = None, keepdim: bool = False) -> Value:
    source = value(x.flatten() if dim is None else x, torch.float32).plain()
    return computed(
        op, [source], out.squeeze() if dim is None else out, axis=dim or 0, keepdims=int(keepdim and dim is not None)
    )


def _extreme(name: str, out: Any, x: Tensor, dim: int | Tensor | None = None, keepdim: bool = False) -> Any:
    """`max` and `min`, in their three forms."""
    if isinstance(dim, Tensor):
        return getattr(x, f"{name}imum")(dim)
    extreme = getattr(x, f"a{name}")(_axes(x, dim), keepdim)
    return extreme if dim is None else (extreme, getattr(x, f"arg{name}")(dim, keepdim))


def _top(out: Any, x: Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> list[Value]:
    inputs = value(x, torch.float32).plain(), constant([k])
    examples = out[0].float(), out[1]
    return [computed("TopK", inputs, each, axis=dim, largest=int(largest), result=n) for n, each in enumerate(examples)]


def _sorted(out: Any, x: Tensor, dim: int = -1, descending: bool = False, stable: bool = False) -> list[Value]:
    return _top(out, x, x.shape[dim], dim, descending)


def _median(out: Any, x: Tensor, dim: int, keepdim: bool = False) -> list[Tensor]:
    """Of the numbers that are not NaN. Like torch's, it is the lower of two in the middle."""
    is_number = ~x.isnan()
    middle = (is_number.sum(dim, True) - 1).clamp_min(0) // 2
    places = x.where(is_number, torch.inf).sort(dim).indices.gather(dim, middle)
    return [x.gather(dim, places).view(out[0].shape), places.view(out[0].shape)]


def _softmax(out: Tensor, x: Tensor, dim: int, *_: Any) -> Tensor:
    weights = (x - x.amax(dim, True)).exp()
    return weights / weights.sum(dim, True)


def _cumulative_sum(out: Tensor, x: Tensor, dim: int, dtype: Any = None) -> Value:
    return computed("CumSum", [value(x, out.dtype).plain(), constant(torch.tensor(dim))], out)


def _product(out: Tensor, left: Tensor, right: Tensor) -> Value | Tensor:
    if left.ndim == 1 or right.ndim == 1:
        return (left.unsqueeze(0) @ right if left.ndim == 1 else left @ right.unsqueeze(1)).view(out.shape)
    lead = leading([value(side).with_rank(out.ndim) for side in (left, right)])
    last = lead.order[-1] if lead.order else out.ndim - 1
    if (
        right.ndim > 2 and last < out.ndim - 2 and out.shape[last] >= LONG > out.shape[-1]
    ):  # small matrices, side by side in memory
        return (left[..., None] * right[..., None, :, :]).sum(-2)
    return computed("MatMul", [value(left).plain(), value(right).plain()], out)


def _linear(out: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    product = (x.reshape(-1, x.shape[-1]) @ weight.T).view(out.shape)
    return product if bias is None else product + bias


def _convolution(
    out: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None, stride: list[int], padding: list[int],
    dilation: list[int], transposed: bool, output_padding: list[int], groups: int,
) -> Value:  # fmt: skip
    if transposed:
        raise NotImplementedError("cannot export a transposed convolution")
    inputs = [value(part).plain() for part in (x, weight, bias) if part is not None]
    stride, padding, dilation = (each * ((x.ndim - 2) // len(each)) for each in (stride, padding, dilation))
    return computed("Conv", inputs, out, strides=stride, pads=padding * 2, dilations=dilation, group=groups)


def _moving_mean(out: Tensor, x: Tensor, size: list[int], stride: Any = (), padding: Sequence[int] = (0,)) -> Value:
    settings = {"kernel_shape": size, "strides": stride or size, "pads": [*padding] * 2, "count_include_pad": 1}
    return computed("AveragePool", [value(x).plain()], out, None, **settings)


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
    "sum": partial(_reduced, "ReduceSum"),
    "prod": partial(_reduced, "ReduceProd"),
    **dict.fromkeys(("amax", "any"), partial(_reduced, "ReduceMax")),
    **dict.fromkeys(("amin", "all"), partial(_reduced, "ReduceMin")),
    "mean": _mean,
    "var": _variance,
    "var_mean": _variance_and_mean,
    "linalg_vector_norm": _norm,
    "argmax": partial(_position, "ArgMax"),
    "argmin": partial(_position, "ArgMin"),
    "max": partial(_extreme, "max"),
    "min": partial(_extreme, "min"),
    "topk": _top,
    "sort": _sorted,
    **dict.fromkeys(("median", "nanmedian"), _median),
    "_softmax": _softmax,
    "_log_softmax": lambda out, x, dim, _: x - x.logsumexp(dim, True),
    "cumsum": _cumulative_sum,
    **dict.fromkeys(("matmul", "mm", "bmm"), _product),
    "linear": _linear,
    "convolution": _convolution,
    "avg_pool1d": _moving_mean,
}
