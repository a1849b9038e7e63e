"""A numba type for `WIDTH` floats that the processor works on at once.

Loops that the compiler vectorizes by itself lose most of their speed on short rows, and cannot keep a tile of sums in
registers. Offsets count floats from the start of a contiguous float32 or complex64 array, and are not checked.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from functools import partial
from typing import Any

from llvmlite import ir  # type: ignore[import-untyped]
from numba import extending, float32, int64, njit, types
from numba.core.cgutils import alloca_once, get_or_insert_function
from numba.extending import lower_builtin, models, register_model, type_callable

WIDTH = 16  # LLVM splits a vector where the registers are narrower
HALVINGS = WIDTH.bit_length() - 1
INDEX = ir.IntType(32)
FLOATS, INDICES = ir.VectorType(ir.FloatType(), WIDTH), ir.VectorType(INDEX, WIDTH)

intrinsic: Any = extending.intrinsic  # it drops each function's first parameter, which its annotations do not say
inlined: Any = partial(njit, forceinline=True, error_model="numpy")


class Vector(types.Type):
    """It has +, -, * and /, lane by lane."""


vector = Vector("torchiva.vector")
register_model(Vector)(lambda manager, kind: models.PrimitiveModel(manager, kind, FLOATS))


def _define(operation: Any, instruction: str) -> None:
    type_callable(operation)(lambda _: lambda left, right: vector if left == right == vector else None)
    lower_builtin(operation, Vector, Vector)(
        lambda _, builder, __, values: getattr(builder, instruction)(*values, flags=("contract",))
    )


for _name, _instruction in {"add": "fadd", "sub": "fsub", "mul": "fmul", "truediv": "fdiv"}.items():
    _define(getattr(operator, _name), _instruction)
    _define(getattr(operator, f"i{_name}"), _instruction)


@intrinsic
def splat(_: Any, value: Any) -> tuple:
    """`value` in every lane."""
    return vector(float32), lambda _, builder, __, values: _repeat(builder, values[0])


@intrinsic
def scratch(_: Any, count: Any) -> tuple:
    """Room for `count` vectors, on the stack until the kernel returns, so never ask for it in a loop."""
    return types.CPointer(vector)(int64), lambda _, builder, __, values: builder.alloca(FLOATS, values[0])


@intrinsic
def registers(_: Any) -> tuple:
    """Room for `WIDTH` vectors. They stay in registers if all loops over them have lengths fixed at compile time."""

    def emit(_: Any, builder: Any, *__: Any) -> Any:
        with builder.goto_entry_block():
            return builder.alloca(FLOATS, WIDTH)

    return types.CPointer(vector)(), emit


@intrinsic
def load(_: Any, array: Any, offset: Any, count: Any) -> tuple:
    """Up to `count` floats, and zeros in any other lanes."""

    def emit(context: Any, builder: Any, signature: Any, values: tuple) -> Any:
        address, result = _address(context, builder, array, *values[:2]), alloca_once(builder, FLOATS)

        def read(mask: Any) -> None:
            builder.store(
                _call(builder, f"llvm.masked.load.v{WIDTH}f32.p0", FLOATS, address, INDEX(4), mask, FLOATS(None)),
                result,
            )

        _masked(context, builder, values[2], read)
        return builder.load(result)

    return vector(array, int64, int64), emit


@intrinsic
def store(_: Any, array: Any, offset: Any, count: Any, value: Any) -> tuple:
    """Write up to `count` lanes."""

    def emit(context: Any, builder: Any, signature: Any, values: tuple) -> None:
        address = _address(context, builder, array, *values[:2])
        write = partial(
            _call, builder, f"llvm.masked.store.v{WIDTH}f32.p0", ir.VoidType(), values[3], address, INDEX(4)
        )
        _masked(context, builder, values[2], write)

    return types.void(array, int64, int64, vector), emit


@intrinsic
def prefetch(_: Any, array: Any, offset: Any) -> tuple:
    """Start to bring these floats into the cache. The offset may lie outside the array."""

    def emit(context: Any, builder: Any, signature: Any, values: tuple) -> None:
        address = _address(context, builder, array, *values)
        _call(builder, "llvm.prefetch.p0", ir.VoidType(), address, INDEX(0), INDEX(2), INDEX(1))  # to read, as data

    return types.void(array, int64), emit


@intrinsic
def unzip(_: Any, first: Any, second: Any) -> tuple:
    """The even lanes of both vectors, and their odd lanes."""

    def emit(context: Any, builder: Any, signature: Any, values: tuple) -> Any:
        halves = [builder.shuffle_vector(*values, INDICES(list(range(odd, 2 * WIDTH, 2)))) for odd in (0, 1)]
        return context.make_tuple(builder, signature.return_type, halves)

    return types.UniTuple(vector, 2)(vector, vector), emit


@intrinsic
def where_positive(_: Any, test: Any, chosen: Any, other: Any) -> tuple:
    def emit(_: Any, builder: Any, __: Any, values: tuple) -> Any:
        return builder.select(builder.fcmp_ordered(">", values[0], FLOATS(None)), *values[1:])

    return vector(vector, vector, vector), emit


@intrinsic
def any_positive(_: Any, test: Any) -> tuple:
    def emit(_: Any, builder: Any, __: Any, values: tuple) -> Any:
        flags = builder.fcmp_ordered(">", values[0], FLOATS(None))
        return _call(builder, f"llvm.vector.reduce.or.v{WIDTH}i1", ir.IntType(1), flags)

    return types.boolean(vector), emit


@inlined
def totals(block: Any) -> Any:
    """The sums of `WIDTH` vectors, one in each lane. It overwrites them."""
    for step in range(HALVINGS):
        for index in range(WIDTH >> (step + 1)):
            even, odd = unzip(block[2 * index], block[2 * index + 1])
            block[index] = even + odd
    return block[0]


@inlined
def transpose(block: Any) -> None:
    """Exchange lanes and vectors among `WIDTH` vectors."""
    other = registers()
    for _ in range(HALVINGS):
        for index in range(WIDTH // 2):
            other[index], other[WIDTH // 2 + index] = unzip(block[2 * index], block[2 * index + 1])
        for index in range(WIDTH):
            block[index] = other[index]


def _repeat(builder: Any, value: Any) -> Any:
    first = builder.insert_element(ir.VectorType(value.type, WIDTH)(None), value, INDEX(0))
    return builder.shuffle_vector(first, first, INDICES(None))


def _address(context: Any, builder: Any, kind: Any, array: Any, offset: Any) -> Any:
    floats = builder.bitcast(context.make_array(kind)(context, builder, array).data, ir.FloatType().as_pointer())
    return builder.bitcast(builder.gep(floats, [offset]), FLOATS.as_pointer())


def _masked(context: Any, builder: Any, count: Any, access: Callable) -> None:
    """Emit `access` for the first `count` lanes. Only AVX-512 masks for free, so others test for a whole vector."""
    mask = builder.icmp_signed("<", INDICES(list(range(WIDTH))), _repeat(builder, builder.trunc(count, INDEX)))
    if "+avx512f" in context.codegen().magic_tuple()[-1]:
        access(mask)
        return
    with builder.if_else(builder.icmp_signed(">=", count, count.type(WIDTH)), likely=True) as (whole, partly):
        with whole:
            access(mask.type([1] * WIDTH))
        with partly:
            access(mask)


def _call(builder: Any, name: str, result: Any, *values: Any) -> Any:
    kind = ir.FunctionType(result, [value.type for value in values])
    return builder.call(get_or_insert_function(builder.module, kind, name), values)
