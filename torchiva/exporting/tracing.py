"""Tensors that record what is done to them, as nodes of a graph.

Each also carries an example, on which every operator really runs. That gives the shapes and types of the results, and
the values of all that does not depend on an input.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import cache, partial
from itertools import count
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._decomp import decomposition_table
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from torchiva.exporting.graph import Node
from torchiva.exporting.layout import Value

# By the operator's name, a rule that takes an example of the result, and then the operator's arguments. It returns
# values, or tensors that it has worked out with other operators.
REAL_RULES: dict[str, Callable] = {}
COMPLEX_RULES: dict[str, Callable] = {}
FACTORIES = {"empty", "full", "ones", "zeros"}  # whose `new_` and `_like` forms read only a type or a shape
HOST_READS = {"_local_scalar_dense", "allclose", "equal", "is_nonzero", "item"}

_groups = count()


class Parts(NamedTuple):
    """A complex tensor as two real ones."""

    real: Tensor
    imag: Tensor


class Traced(Tensor):
    """It works in inference mode only, in which operators arrive whole.

    Attributes:
        form: How the graph holds it, or None if it is a constant.
        view_of: If it shares another's memory, that tensor, and how to take this view of it.
        writes: How often that memory had been written to when `form` was last right.
    """

    example: Tensor
    form: Value | Parts | None
    view_of: tuple[Traced, Callable[[Tensor], Tensor]] | None
    writes: int

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(cls, example: Tensor, form: Value | Parts | None) -> Traced:
        example = example.resolve_conj().resolve_neg()
        self = Tensor._make_wrapper_subclass(cls, example.shape, example.stride(), dtype=example.dtype)
        self.example, self.form, self.view_of, self.writes = example, form, None, 0
        return self

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Traced({self.dtype}, {tuple(self.shape)})"

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:  # type: ignore[override]
        kwargs, name = kwargs or {}, op.overloadpacket.__name__
        if op._schema.is_mutable:
            return _in_place(op, name, args, kwargs)
        examples, settings = tree_map_only(Traced, lambda tensor: tensor.example, (args, kwargs))
        out = op(*examples, **settings)
        if out is examples[0]:
            return args[0]
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        is_factory = name.removeprefix("new_").removesuffix("_like") in FACTORIES
        if is_factory or not any(map(is_variable, tensors)) or (isinstance(out, Tensor) and not out.numel()):
            result = tree_map_only(Tensor, lambda tensor: Traced(tensor, None), out)
        elif isinstance(out, Tensor):
            result = _wrapped(out, _lowered(op, out, tensors, args, kwargs))
        elif isinstance(out, list | tuple):
            result = type(out)(map(_wrapped, out, _lowered(op, out, tensors, args, kwargs)))
        elif name in HOST_READS:
            raise NotImplementedError(f"cannot export {op}, which reads a tensor's values on the host")
        else:
            return out
        if op.is_view and isinstance(args[0], Traced):
            _note_views(result, args[0], lambda base: op(base, *args[1:], **kwargs))
        return result

    def current(self) -> Value | Parts | None:
        """`form`, brought up to date if the memory was written to through another view."""
        if self.view_of:
            base, take = self.view_of
            base.current()
            if base.writes != self.writes:
                self.form, self.writes = _form(take(base)), base.writes
        return self.form

    def write(self, new: Tensor) -> None:
        form = _form(new.to(self.dtype).expand(self.shape))
        if self.view_of:
            base, take = self.view_of
            if base.dtype != self.dtype:
                raise NotImplementedError("cannot export a write to one part of a complex tensor")
            places = take(torch.arange(base.numel()).view(base.shape)).flatten()
            base.write(base.flatten().scatter(0, places, Traced(self.example, form).flatten()).view(base.shape))
        self.form, self.writes = form, self.view_of[0].writes if self.view_of else self.writes + 1


def traced_input(name: str, example: Tensor) -> Traced:
    node = Node("Input", (), tuple(example.shape), example.dtype, {"name": name})
    return Traced(example, Value.of(node, example.shape))


def is_variable(tensor: Tensor) -> bool:
    return isinstance(tensor, Traced) and tensor.current() is not None


def value(operand: Tensor | float, dtype: torch.dtype | None = None) -> Value:
    """A real tensor or a number as the graph holds it, in this `dtype`."""
    form = _form(operand if isinstance(operand, Tensor) else torch.tensor(operand, dtype=dtype))
    assert isinstance(form, Value)
    return form if dtype is None else form.cast(dtype)


def parts(tensor: Tensor) -> Parts:
    form = _form(tensor)
    assert isinstance(form, Parts)
    return form


def branched(flags: Tensor, compute: Callable, inputs: tuple, otherwise: Any) -> Any:
    """`when` for a batch of one. It becomes an `If`, which holds all the work that only one side needs."""
    condition, group, choices = value(flags).laid(()), next(_groups), list[Node]()

    def chosen(first: Tensor, second: Tensor) -> Tensor:
        if first is second or not first.numel():
            return first
        if first.is_complex():
            return torch.complex(*map(chosen, parts(first), parts(second)))
        one, other = value(first), value(second, first.dtype)
        sides = one.laid(one.order), other.laid(one.order)
        choices.append(Node("Choice", (condition, *sides), sides[0].shape, sides[0].dtype, {"group": group}))
        return Traced(_example(first), one._replace(node=choices[-1]))

    result = tree_map(chosen, compute(*inputs), otherwise)
    for choice in choices:  # they are one operator, which comes after all their inputs
        choice.renew()
    return result


def _example(tensor: Tensor) -> Tensor:
    return tensor.example if isinstance(tensor, Traced) else tensor


def _form(tensor: Tensor) -> Value | Parts:
    if isinstance(tensor, Traced) and (form := tensor.current()) is not None:
        return form
    known = _example(tensor).resolve_conj()
    return Parts(known.real, known.imag) if known.is_complex() else Value.constant(known)


def _lowered(op: Any, out: Any, tensors: list[Tensor], args: tuple, kwargs: dict) -> Any:
    """By one of our rules, or else in terms of simpler operators, as torch itself defines it."""
    is_complex = any(tensor.is_complex() for tensor in (*tensors, *tree_leaves(out)))
    if rule := (COMPLEX_RULES if is_complex else REAL_RULES).get(op.overloadpacket.__name__):
        return rule(out, *args, **kwargs)
    if (result := op.decompose(*args, **kwargs)) is not NotImplemented:
        return result
    if op in _decompositions():
        return _decompositions()[op](*args, **kwargs)
    raise NotImplementedError(f"cannot export {op} for {'complex' if is_complex else 'real'} tensors")


def _wrapped(example: Tensor, result: Value | Parts | Tensor) -> Traced:
    if not example.numel():
        return Traced(example, None)
    form = _form(result) if isinstance(result, Tensor) else result
    assert example.shape == (form if isinstance(form, Value) else form.real).shape
    return Traced(example, form.cast(example.dtype) if isinstance(form, Value) else form)


def _note_views(result: Any, base: Traced, take: Callable) -> None:
    if not isinstance(result, Traced):
        for index, view in enumerate(result):
            _note_views(view, base, partial(lambda index, whole: take(whole)[index], index))
    elif result.example.untyped_storage().data_ptr() == base.example.untyped_storage().data_ptr():
        result.view_of, result.writes = (base, take), base.writes


def _in_place(op: Any, name: str, args: tuple, kwargs: dict) -> Tensor:
    target = args[0]
    if not isinstance(target, Traced) or "out" in kwargs:
        raise NotImplementedError(f"cannot export {op}: write only to tensors that are made from the step's inputs")
    functional = name.replace("__i", "__") if name.startswith("__i") else name.removesuffix("_")
    target.write(args[1] if name == "copy_" else getattr(torch.ops.aten, functional)(*args, **kwargs))
    return target


@cache
def _decompositions() -> dict[Any, Callable]:
    return {**decomposition_table, **torch.export.default_decompositions().materialize()}
