"""Gives Numba a vector of sixteen float32 numbers, which LLVM maps to the processor's SIMD registers.

Numba vectorises only long loops, and the loops over a pair's channels are short. Numba's cache does not
notice a change of this file, so save `loops.py` again after one.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

LANES = 16
_VECTOR = ir.VectorType(ir.FloatType(), LANES)
_INDEX = ir.IntType(32)
_intrinsic: Callable[[Any], Any] = intrinsic
"""Numba's decorator. Its own annotation counts a first argument that callers do not pass."""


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


def _shuffle(builder: Any, vector: Any, order: list[int]) -> Any:
    return builder.shuffle_vector(vector, vector, ir.Constant(ir.VectorType(_INDEX, LANES), order))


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
        return _shuffle(builder, vector, [0] * LANES)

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
_define(operator.mul, "fmul")


@_intrinsic
def sum_lanes(_: Any, vector: Any) -> Any:
    """Returns the sum of a vector's lanes."""

    def generate(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        (total,) = arguments
        for distance in (LANES >> n for n in range(1, LANES.bit_length())):
            total = builder.fadd(total, _shuffle(builder, total, [lane ^ distance for lane in range(LANES)]))
        return builder.extract_element(total, _INDEX(0))

    return types.float32(_lanes), generate
