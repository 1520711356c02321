"""A Numba type that holds one float64 for each of `LANES` small problems, so that scalar code solves them all at once.

The rows of a small matrix are too short for a compiler to vectorize. Across matrices, every operation is a vector's.
"""

import operator
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba.core import cgutils
from numba.extending import lower_builtin, models, register_model, type_callable

from covary._runtime.jit import intrinsic

LANES = 8
_VECTOR = ir.VectorType(ir.DoubleType(), LANES)


class _Lanes(numba.types.Type):
    def __init__(self) -> None:
        super().__init__("covary.Lanes")


_LANES = _Lanes()
register_model(_Lanes)(lambda manager, kind: models.PrimitiveModel(manager, kind, _VECTOR))


def _define(function: Any, instruction: str) -> None:
    type_callable(function)(lambda context: lambda a, b: _LANES if a == b == _LANES else None)
    lower_builtin(function, _Lanes, _Lanes)(lambda _, builder, __, sides: getattr(builder, instruction)(*sides))


for _name, _instruction in {"add": "fadd", "sub": "fsub", "mul": "fmul"}.items():
    _define(getattr(operator, _name), _instruction)
    _define(getattr(operator, f"i{_name}"), _instruction)


def empty_lanes(count: int) -> np.ndarray:
    """``[count, LANES]``, aligned as `as_lanes` needs."""
    flat = np.empty((count + 1) * LANES)
    start = -flat.ctypes.data % (8 * LANES) // 8
    return flat[start : start + count * LANES].reshape(count, LANES)


@intrinsic
def as_lanes(typing: Any, start: Any) -> Any:
    """A pointer into an array from `empty_lanes`, as one to its rows."""

    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.bitcast(arguments[0], _VECTOR.as_pointer())

    return numba.types.CPointer(_LANES)(start), build


@intrinsic
def splat(typing: Any, number: Any) -> Any:
    """The number in every lane."""

    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        vector = _VECTOR(ir.Undefined)
        for lane in range(LANES):
            vector = builder.insert_element(vector, arguments[0], ir.IntType(32)(lane))
        return vector

    return _LANES(numba.float64), build


@intrinsic
def inverse_root(typing: Any, lanes: Any) -> Any:
    """``1 / sqrt(x)``."""

    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        kind = ir.FunctionType(_VECTOR, [_VECTOR])
        root = builder.call(cgutils.get_or_insert_function(builder.module, kind, f"llvm.sqrt.v{LANES}f64"), arguments)
        return builder.fdiv(_VECTOR([1.0] * LANES), root)

    return _LANES(_LANES), build
