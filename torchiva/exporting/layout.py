"""Tensors in the graph, whose axes may lie in memory in any order.

ONNX has no strides, and its runtimes are quick only along a long last axis. So a transposition is only noted, results
keep the order of their inputs, and data is moved only when an operator needs another order.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import dropwhile
from math import prod
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchiva.exporting.graph import TYPES, Node, constant, stored_type

Axes = Sequence[int]
LONG = 32  # entries, from which an axis is worth having last


class Value(NamedTuple):
    """A tensor of this `shape`. `node` holds its entries, with its axes longer than 1 in this `order`."""

    node: Node
    shape: tuple[int, ...]
    order: tuple[int, ...]

    @classmethod
    def of(cls, node: Node, shape: Axes, order: Axes | None = None) -> Value:
        axes = range(len(shape)) if order is None else order
        return cls(node, tuple(shape), tuple(axis for axis in axes if shape[axis] != 1))

    @classmethod
    def constant(cls, tensor: Tensor) -> Value:
        return cls.of(constant(tensor), tensor.shape)

    @property
    def is_constant(self) -> bool:
        return self.node.op == "Constant"

    def laid(self, order: Axes, shape: Axes | None = None) -> Node:
        """A node with the axes in this `order`, and by default with their lengths as its `shape`."""
        node, wanted = self.node, tuple(axis for axis in order if self.shape[axis] != 1)
        if wanted != self.order:
            node = _reshaped(node, [self.shape[axis] for axis in self.order])
            node = _transposed(node, [self.order.index(axis) for axis in wanted])
        return _reshaped(node, [self.shape[axis] for axis in order] if shape is None else shape)

    def plain(self) -> Node:
        return self.laid(range(len(self.shape)))

    def order_with(self, *axes: int) -> list[int]:
        """`order`, with those of `axes` in front that it lacks."""
        return [*(axis for axis in axes if axis not in self.order), *self.order]

    def permuted(self, axes: Axes) -> Value:
        axes = [axis % len(axes) for axis in axes]
        return Value.of(self.node, [self.shape[axis] for axis in axes], [axes.index(axis) for axis in self.order])

    def reshaped(self, shape: Axes) -> Value:
        def place(group: tuple[list[int], list[int]]) -> int:
            return self.order.index(max(group[0], key=self.shape.__getitem__))

        groups = sorted(_matching_axes(self.shape, shape), key=place)
        before, after = ([axis for group in groups for axis in group[side]] for side in (0, 1))
        return Value.of(self.node if tuple(before) == self.order else self.laid(before), shape, after)

    def with_rank(self, rank: int) -> Value:
        return self.reshaped((1,) * (rank - len(self.shape)) + self.shape)

    def cast(self, dtype: torch.dtype) -> Value:
        node, dtype = self.node, stored_type(dtype)
        if node.dtype == dtype:
            return self
        if self.is_constant:
            return self._replace(node=constant(node.attributes["value"].to(dtype)))
        return self._replace(node=Node("Cast", (node,), node.shape, dtype, {"to": TYPES[dtype]}))


def computed(op: str, inputs: Sequence[Node], out: Tensor, order: Axes | None = None, **attributes: Any) -> Value:
    """The result of an ONNX operator. It has the shape and type of `out`, with the axes in this `order`."""
    order = range(out.ndim) if order is None else order
    shape = tuple(out.shape[axis] for axis in order)
    return Value.of(Node(op, tuple(inputs), shape, stored_type(out.dtype), attributes), out.shape, order)


def elementwise(op: str, values: Sequence[Value], out: Tensor) -> Value:
    """An operator that broadcasts. The result lies like the largest input."""
    values = [value.with_rank(out.ndim) for value in values]
    order = _completed(leading(values).order, out.shape)
    lengths = [out.shape[axis] for axis in order]
    full = [value.laid(order, lengths) for value in values if value.order and len(value.order) == len(order)]
    if len(full) == sum(bool(value.order) for value in values):  # nothing is broadcast but single numbers
        shape = _unshaped((full or [leading(values).node])[0]).shape or (1,)
        nodes = [value.laid(order, shape) if value.order else value.laid((), (1,)) for value in values]
        return Value.of(Node(op, tuple(nodes), shape, stored_type(out.dtype)), out.shape, order)
    shapes = ([*dropwhile(lambda length: length == 1, (value.shape[axis] for axis in order))] for value in values)
    nodes = [value.laid(order, shape or (1,)) for value, shape in zip(values, shapes, strict=True)]
    return computed(op, nodes, out, order)


def leading(values: Sequence[Value]) -> Value:
    """The one that would cost most to move. Constants are moved beforehand."""
    return max(values, key=lambda value: (not value.is_constant, prod(value.shape)))


def _completed(known: Axes, shape: Axes) -> list[int]:
    """An order for all of `shape`, from that of some axes. A long axis goes last, and others among their neighbours."""
    order = list(known)
    for axis in (axis for axis, length in enumerate(shape) if length != 1 and axis not in known):
        if not order or shape[axis] >= max(LONG, shape[order[-1]]):
            order.append(axis)
        else:
            order.insert(next((place for place, other in enumerate(order) if other > axis), len(order) - 1), axis)
    return order


def _matching_axes(before: Axes, after: Axes) -> Iterator[tuple[list[int], list[int]]]:
    """The shortest runs of axes that hold the same entries in two shapes."""
    old, new = (iter([axis for axis, length in enumerate(shape) if length != 1]) for shape in (before, after))
    for first in old:
        olds, news = [first], [next(new)]
        while (excess := prod(before[axis] for axis in olds) - prod(after[axis] for axis in news)) != 0:
            if excess > 0:
                news.append(next(new))
            else:
                olds.append(next(old))
        yield olds, news


def _unshaped(node: Node) -> Node:
    return node.inputs[0] if node.op == "Reshape" else node


def _reshaped(node: Node, shape: Axes) -> Node:
    source, shape = _unshaped(node), tuple(shape)
    if source.shape == shape:
        return source
    if source.op == "Constant":
        return constant(source.attributes["value"].reshape(shape))
    return Node("Reshape", (source, constant(shape)), shape, source.dtype)


def _transposed(node: Node, axes: list[int]) -> Node:
    if node.op == "Constant":
        return constant(node.attributes["value"].permute(axes))
    return Node("Transpose", (node,), tuple(node.shape[axis] for axis in axes), node.dtype, {"perm": axes})
