"""Rules for the real operators that work along axes: sums, extremes and rankings."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from torchiva.exporting.graph import Node, constant
from torchiva.exporting.layout import LONG, Value, computed
from torchiva.exporting.tracing import value

Dims = Sequence[int] | int | None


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
    if not 0 < order < math.inf:
        raise NotImplementedError(f"cannot export a norm of order {order}")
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


RULES: dict[str, Any] = {
    "sum": partial(_reduced, "ReduceSum"),
    "prod": partial(_reduced, "ReduceProd"),
    "amax": partial(_reduced, "ReduceMax"),
    "amin": partial(_reduced, "ReduceMin"),
    "any": lambda out, x, *args, **kwargs: _reduced("ReduceMax", out, x.bool(), *args, **kwargs),
    "all": lambda out, x, *args, **kwargs: _reduced("ReduceMin", out, x.bool(), *args, **kwargs),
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
}
