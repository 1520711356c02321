"""Arithmetic on ONNX values, in which a Python number keeps all its digits."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import onnx_ir as ir
import onnxscript

op: Any = onnxscript.opset18


def constant(value: Any, dtype: Any) -> Any:
    """A number as a constant of this ONNX type. The exporter itself would round it to float32 first."""
    return op.Cast(op.Constant(value=ir.tensor(value, ir.DataType.DOUBLE)), to=dtype)


def _binary(name: str, reflected: bool = False) -> Callable[[Term, Term | float], Term]:
    return lambda self, other: self.apply(name, *((other, self) if reflected else (self, other)))


def _unary(name: str) -> Callable[[Term], Term]:
    return lambda self: self.apply(name, self)


class Term:
    """A value in the graph that the exporter is building, with the floating-point type of its formula."""

    def __init__(self, value: Any, dtype: Any) -> None:
        self.value, self.dtype = value, dtype

    def apply(self, name: str, *inputs: Any, **attributes: Any) -> Term:
        """The ONNX operator ``name``. Its inputs may be terms, numbers of this term's type, or lists of indices."""

        def value(given: Any) -> Any:
            if isinstance(given, Term):
                return given.value
            return constant(given, self.dtype) if isinstance(given, int | float) else given

        return Term(getattr(op, name)(*map(value, inputs), **attributes), self.dtype)

    def choose(self, if_true: Term | float, if_false: Term | float) -> Term:
        """``torch.where``, with this comparison as its condition."""
        return self.apply("Where", self, if_true, if_false)

    __add__, __radd__ = _binary("Add"), _binary("Add", reflected=True)
    __sub__, __rsub__ = _binary("Sub"), _binary("Sub", reflected=True)
    __mul__, __rmul__ = _binary("Mul"), _binary("Mul", reflected=True)
    __truediv__, __rtruediv__ = _binary("Div"), _binary("Div", reflected=True)
    __lt__, __gt__ = _binary("Less"), _binary("Greater")
    __neg__, __abs__ = _unary("Neg"), _unary("Abs")
    exp, log, sqrt, sin, cos, tanh = map(_unary, ("Exp", "Log", "Sqrt", "Sin", "Cos", "Tanh"))
