"""Gives Numba a vector of sixteen float32 numbers, which LLVM maps to the processor's SIMD registers.

Numba vectorises only long loops, and the loops over a pair's channels are short. Numba's cache does not
notice a change of this file, so save the files with loops again after one.
"""

import functools
import operator
from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.core.cgutils import get_or_insert_function, unpack_tuple
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

LANES = 16
_VECTOR = ir.VectorType(ir.FloatType(), LANES)
_INDEX = ir.IntType(32)
_intrinsic: Callable[[Any], Any] = intrinsic
"""Numba's decorator. Its own annotation counts a first argument that callers do not pass."""


def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compiles a loop at its first call. The code is cached on disk, unless no folder can be written."""
    options: dict[str, Any] = {"nogil": True, "error_model": "numpy"}
    uncached = numba.njit(function, **options)
    try:
        cached = numba.njit(function, cache=True, **options)
    except RuntimeError:
        return uncached

    @functools.wraps(function)
    def call(*arguments: Any) -> Any:
        try:
            return (uncached if uncached.signatures else cached)(*arguments)
        except OSError:  # The disk is full, or another rank has just replaced a file on NFS.
            return uncached(*arguments)

    return call


inlined = numba.njit(error_model="numpy", forceinline=True)


class _Lanes(types.Type):
    """Numba's type of such a vector."""


_lanes = _Lanes("runner.lanes")
_floats = types.float32[::1]


@register_model(_Lanes)
class _LanesModel(models.PrimitiveModel):
    """Tells Numba how LLVM holds the vector."""

    def __init__(self, manager: Any, numba_type: Any) -> None:
        super().__init__(manager, numba_type, _VECTOR)


def _address(context: Any, builder: Any, array: Any, index: Any) -> Any:
    first = context.make_array(_floats)(context, builder, array).data
    return builder.bitcast(builder.gep(first, [index]), _VECTOR.as_pointer())


def _shuffle(builder: Any, first: Any, second: Any, order: list[int]) -> Any:
    return builder.shuffle_vector(first, second, ir.Constant(ir.VectorType(_INDEX, len(order)), order))


@_intrinsic
def load(_: Any, array: Any, index: Any) -> Any:
    """Returns `array[index : index + LANES]` of a flat array, without checking its bounds."""

    def generate(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        return builder.load(_address(context, builder, *arguments), align=4)

    return _lanes(_floats, types.intp), generate


@_intrinsic
def store(_: Any, array: Any, index: Any, vector: Any) -> Any:
    """Sets `array[index : index + LANES]` of a flat array, without checking its bounds."""

    def generate(context: Any, builder: Any, _: Any, arguments: Any) -> None:
        builder.store(arguments[2], _address(context, builder, *arguments[:2]), align=4)

    return types.none(_floats, types.intp, _lanes), generate


@_intrinsic
def repeat(_: Any, number: Any) -> Any:
    """Returns a vector with this number in every lane."""

    def generate(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        vector = builder.insert_element(ir.Constant(_VECTOR, None), arguments[0], _INDEX(0))
        return _shuffle(builder, vector, vector, [0] * LANES)

    return _lanes(types.float32), generate


def _define(operation: Any, instruction: str) -> None:
    """Defines an operator for two vectors. LLVM may fuse a product and a sum into one instruction."""

    @type_callable(operation)
    def result_type(_: Any) -> Any:
        return lambda first, second: _lanes if first == second == _lanes else None

    @lower_builtin(operation, _Lanes, _Lanes)
    def generate(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        return getattr(builder, instruction)(*arguments, flags=["contract"])


_define(operator.add, "fadd")
_define(operator.sub, "fsub")
_define(operator.mul, "fmul")


@_intrinsic
def inverse_root(_: Any, vector: Any) -> Any:
    """Returns 1 / √x in each lane."""

    def generate(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        kind = ir.FunctionType(_VECTOR, [_VECTOR])
        root = builder.call(get_or_insert_function(builder.module, kind, f"llvm.sqrt.v{LANES}f32"), arguments)
        return builder.fdiv(ir.Constant(_VECTOR, [1.0] * LANES), root)

    return _lanes(_lanes), generate


@_intrinsic
def store_columns(_: Any, array: Any, index: Any, step: Any, vectors: Any) -> Any:
    """Stores lane n of four vectors at `index + n * step` of a flat array, without checking its bounds."""

    def generate(context: Any, builder: Any, _: Any, arguments: Any) -> None:
        array, index, step, vectors = arguments
        a, b, c, d = unpack_tuple(builder, vectors)
        for start in range(0, LANES, 8):
            for low in (0, 2):  # Each of these shuffles is one instruction of AVX.
                order = [start + low + n + side for n in (0, 1, 4, 5) for side in (0, LANES)]
                halves = _shuffle(builder, a, b, order), _shuffle(builder, c, d, order)
                for lane in (0, 1):
                    both = _shuffle(builder, *halves, [2 * lane + n for n in (0, 1, 8, 9, 4, 5, 12, 13)])
                    for n in (0, 4):
                        column = _shuffle(builder, both, both, list(range(n, n + 4)))
                        at = builder.add(index, builder.mul(step, step.type(start + low + lane + n)))
                        address = builder.bitcast(
                            _address(context, builder, array, at), column.type.as_pointer()
                        )
                        builder.store(column, address, align=4)

    return types.none(_floats, types.intp, types.intp, types.UniTuple(_lanes, 4)), generate


@inlined
def spread(array: np.ndarray, index: int) -> Any:
    """Returns a vector with `array[index]` in every lane."""
    return repeat(array[np.uint64(index)])  # An unsigned index spares Numba its test for a negative one.


@inlined
def load_four(array: np.ndarray, at: int, step: int) -> Any:
    """Returns the four vectors that start at `at`, and after each further `step`."""
    return load(array, at), load(array, at + step), load(array, at + 2 * step), load(array, at + 3 * step)


@inlined
def spread_four(array: np.ndarray, at: int, step: int) -> Any:
    """Returns `spread` of the four numbers at `at`, and after each further `step`."""
    first, second = spread(array, at), spread(array, at + step)
    return first, second, spread(array, at + 2 * step), spread(array, at + 3 * step)


@inlined
def add_dot(total: Any, a: Any, b: Any) -> Any:
    """Adds the products of two sets of four vectors to one vector."""
    return total + a[0] * b[0] + a[1] * b[1] + a[2] * b[2] + a[3] * b[3]


@inlined
def add_each(totals: Any, a: Any, b: Any) -> Any:
    """Adds the products of two sets of four vectors to a third set."""
    return totals[0] + a[0] * b[0], totals[1] + a[1] * b[1], totals[2] + a[2] * b[2], totals[3] + a[3] * b[3]


@inlined
def multiply_four(matrix: Any, first: int, stride: int, width: int, vectors: Any, at: int, step: int) -> Any:
    """Multiplies four rows of a flat matrix, `stride` apart, by `width` vectors that are `step` apart."""
    totals = repeat(0), repeat(0), repeat(0), repeat(0)
    for c in range(width):
        totals = add_each(
            totals, spread_four(matrix, first + c, stride), load_four(vectors, at + c * step, 0)
        )
    return totals
