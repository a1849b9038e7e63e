"""Rules for the real operators that only pick, join and rearrange entries."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from torchiva.exporting.graph import constant
from torchiva.exporting.layout import LONG, Value, computed, leading
from torchiva.exporting.tracing import value

RESHAPES = "alias clone contiguous detach flatten reshape squeeze unflatten unsqueeze view _unsafe_view _to_copy to"


def _transposed(out: Tensor, x: Tensor, first: int, second: int) -> Value:
    axes = list(range(x.ndim))
    axes[first], axes[second] = axes[second], axes[first]
    return value(x).permuted(axes)


def _expanded(out: Tensor, x: Tensor, *_: Any, **__: Any) -> Value:
    source = value(x).with_rank(out.ndim)
    if source.shape == out.shape:
        return source
    order = source.order_with(*range(out.ndim))
    return computed("Expand", [source.laid(order), constant([out.shape[axis] for axis in order])], out, order)


def _sliced(
    out: Tensor, x: Tensor, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1
) -> Value:
    source, dim = value(x), dim % x.ndim
    if out.shape == x.shape:
        return source
    start, end, _ = slice(start, end).indices(x.shape[dim])
    settings = (constant([each]) for each in (start, end, source.order.index(dim), step))
    return computed("Slice", [source.laid(source.order), *settings], out, source.order)


def _selected(out: Tensor, x: Tensor, dim: int, index: int) -> Tensor:
    return x.narrow(dim, index, 1).squeeze(dim)


def _split(out: list[Tensor], x: Tensor, sizes: Any, dim: int = 0) -> list[Tensor]:
    lengths = [part.shape[dim] for part in out]
    return [x.narrow(dim, sum(lengths[:place]), length) for place, length in enumerate(lengths)]


def _joined(out: Tensor, tensors: Sequence[Tensor], dim: int = 0) -> Value:
    values, dim = [value(tensor, out.dtype) for tensor in tensors if tensor.numel()], dim % out.ndim
    if len(values) == 1:
        return values[0]
    order = leading(values).order_with(dim)
    return computed("Concat", [each.laid(order) for each in values], out, order, axis=order.index(dim))


def _padded(out: Tensor, x: Tensor, widths: list[int], fill: float = 0) -> Tensor:
    for dim, (before, after) in enumerate(zip(widths[::2], widths[1::2], strict=True), 1):
        x = x.narrow(-dim, max(0, -before), x.shape[-dim] + min(0, before) + min(0, after))
        shapes = ((*x.shape[:-dim], max(0, width), *x.shape[x.ndim - dim + 1 :]) for width in (before, after))
        first, last = (x.new_full(shape, fill) for shape in shapes)
        x = torch.cat([first, x, last], -dim)
    return x


def _repeated(out: Tensor, x: Tensor, counts: list[int]) -> Tensor:
    x = x.view((1,) * (out.ndim - x.ndim) + x.shape)
    for dim, count in enumerate(counts):
        x = torch.cat([x] * count, dim)
    return x


def _flipped(out: Tensor, x: Tensor, dims: list[int]) -> Tensor:
    for dim in dims:
        x = x.index_select(dim, torch.arange(x.shape[dim]).flip(0))
    return x


def _windows(out: Tensor, x: Tensor, dim: int, size: int, step: int) -> Tensor:
    dim %= x.ndim
    return torch.stack([x.narrow(dim, place * step, size).movedim(dim, -1) for place in range(out.shape[dim])], dim)


def _diagonal(out: Tensor, x: Tensor, offset: int = 0, first: int = 0, second: int = 1) -> Tensor:
    width = x.shape[second]
    entries = x.movedim((first, second), (-2, -1)).flatten(-2)
    return entries[..., max(offset, -offset * width) :: width + 1][..., : out.shape[-1]]


def _triangle(name: str, out: Tensor, x: Tensor, diagonal: int = 0) -> Tensor:
    return x.where(getattr(torch.ones(x.shape[-2:], dtype=torch.bool), name)(diagonal), 0)


def _picked(out: Tensor, x: Tensor, dim: int, index: Tensor) -> Value:
    source, dim = value(x), dim % x.ndim
    order = source.order_with(dim)
    if order[-1] == dim and x.numel() >= LONG * x.shape[dim]:  # whole rows are copied far quicker than single entries
        order = [*range(x.ndim)]
    return computed("Gather", [source.laid(order), value(index.view(-1)).plain()], out, order, axis=order.index(dim))


def _indexed(out: Tensor, x: Tensor, indices: list[Tensor | None]) -> Tensor:
    """`x[indices]`, as one choice along all the indexed axes together."""
    given = {dim: index for dim, index in enumerate(indices) if index is not None}
    if any(index.dtype == torch.bool for index in given.values()):
        raise NotImplementedError("cannot export indexing by a mask, whose result has no fixed shape")
    flat, dims = torch.zeros((), dtype=torch.long), list(given)
    for dim, index in given.items():
        flat = flat * x.shape[dim] + index.where(index >= 0, index + x.shape[dim])
    place = dims[0] if dims[-1] - dims[0] < len(dims) else 0
    merged = x.movedim(dims, [*range(place, place + len(dims))]).flatten(place, place + len(dims) - 1)
    return merged.index_select(place, flat.flatten()).view(out.shape)


def _gathered(out: Tensor, x: Tensor, dim: int, index: Tensor, sparse_grad: bool = False) -> Value:
    return computed("GatherElements", [value(x).plain(), value(index).plain()], out, axis=dim)


def _taken(out: Tensor, x: Tensor, index: Tensor, dim: int) -> Tensor:
    if index.numel() == index.shape[dim]:
        return x.index_select(dim, index.flatten()).expand(out.shape)
    shape = [x.shape[axis] if axis == dim % x.ndim else length for axis, length in enumerate(out.shape)]
    return x.expand(shape).gather(dim, index.expand(out.shape))


def _scattered(out: Tensor, x: Tensor, dim: int, index: Tensor, new: Tensor | float, reduce: str = "none") -> Value:
    new = new[tuple(map(slice, index.shape))] if isinstance(new, Tensor) else x.new_full(index.shape, new)
    inputs = [value(part).plain() for part in (x, index, new)]
    return computed("ScatterElements", inputs, out, axis=dim, reduction=reduce)


def _index_added(out: Tensor, x: Tensor, dim: int, index: Tensor, source: Tensor, alpha: float = 1) -> Tensor:
    members = (index[:, None] == torch.arange(x.shape[dim])).to(x.dtype) * alpha
    rows = source.movedim(dim, -1)
    sums = rows.reshape(math.prod(rows.shape[:-1]), -1) @ members
    return sums.view(*rows.shape[:-1], -1).movedim(-1, dim) + x


def _bagged(out: Any, x: Tensor, *settings: Any) -> list[Tensor]:
    """Fixed bags of rows are a matrix, which the operator itself gives for the identity."""
    weights = torch.ops.aten.embedding_bag(torch.eye(len(x)), *settings)[0]
    return [(x.T @ weights.T).T, *out[1:]]


RULES: dict[str, Any] = {
    **dict.fromkeys(RESHAPES.split(), lambda out, x, *_, **__: value(x).reshaped(out.shape)),
    "permute": lambda out, x, axes: value(x).permuted(axes),
    "transpose": _transposed,
    "expand": _expanded,
    "slice": _sliced,
    "select": _selected,
    **dict.fromkeys(("split", "split_with_sizes"), _split),
    "unbind": lambda out, x, dim=0: [x.select(dim, index) for index in range(len(out))],
    "cat": _joined,
    "stack": lambda out, tensors, dim=0: torch.cat([tensor.unsqueeze(dim) for tensor in tensors], dim),
    "constant_pad_nd": _padded,
    "repeat": _repeated,
    "flip": _flipped,
    "unfold": _windows,
    "diagonal": _diagonal,
    "tril": partial(_triangle, "tril"),
    "triu": partial(_triangle, "triu"),
    "index_select": _picked,
    "index": _indexed,
    "gather": _gathered,
    "take_along_dim": _taken,
    "scatter": _scattered,
    "scatter_add": partial(_scattered, reduce="add"),
    "embedding_bag": _bagged,
    "index_add": _index_added,
}
