"""Tensors of fixed shape, computed by ONNX operators on matrices alone.

CasADi has only matrices. Its reader passes over a `Reshape` to more dimensions and the axes of a reduction, and so
would silently compute something else. Only forms that it reads rightly are written here, and they make plain C too.
"""

import hashlib
import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from covary._runtime import sizes

Shape = tuple[int, ...]

_ARITHMETIC = {"Add", "Sub", "Mul", "Div", "Pow"}
_TESTS = {"Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual"}


class Variable(NamedTuple):
    """A tensor that depends on the inputs. ``value`` has its entries in order, but may have another shape."""

    value: ir.Value
    shape: Shape
    dtype: np.dtype

    def reshape(self, shape: Sequence[int]) -> "Variable":
        return self._replace(shape=tuple(shape))


Operand = Variable | np.ndarray


class NotMatrices(Exception):
    """An operation has no good form on matrices, and must be written as it was."""


class Matrices:
    """Collects the nodes and constants of a graph, each only once."""

    def __init__(self) -> None:
        self.nodes: list[ir.Node] = []
        self.constants: dict[Any, ir.Value] = {}
        self._made: dict[Any, ir.Value] = {}

    def node(self, op: str, inputs: Sequence[Any], shape: Shape, dtype: Any, **attributes: Any) -> Variable:
        """One operator, on values and on lists of whole numbers."""
        inputs = [self.constant(np.array(x, np.int64)) if isinstance(x, list) else x for x in inputs]
        key = op, *inputs, repr(attributes)
        if key not in self._made:
            self._made[key] = self._add(op, inputs, attributes, [(shape, dtype)])[0]
        return Variable(self._made[key], shape, np.dtype(dtype))

    def _add(self, op: str, inputs: Sequence[Any], attributes: Any, layouts: Sequence[Any]) -> list[ir.Value]:
        outputs = [
            ir.val(f"v{len(self.nodes)}_{i}", ir.DataType.from_numpy(np.dtype(dtype)), shape)
            for i, (shape, dtype) in enumerate(layouts)
        ]
        self.nodes.append(ir.node(op, inputs, attributes, outputs=outputs, name=f"{op}_{len(self.nodes)}"))
        return outputs

    def constant(self, array: np.ndarray) -> ir.Value:
        array = np.require(array, requirements="C")
        key = array.shape, array.dtype, hashlib.sha256(array.data).digest()
        if key not in self.constants:
            name = f"c{len(self.constants)}"
            self.constants[key] = ir.val(name, const_value=(tensor := ir.tensor(array, name=name)))
            self.constants[key].dtype, self.constants[key].shape = tensor.dtype, ir.Shape(array.shape)
        return self.constants[key]

    def shaped(self, x: Operand, *shape: int) -> ir.Value:
        """A value with the entries of ``x`` and exactly this shape."""
        if not isinstance(x, Variable):
            return self.constant(x.reshape(shape))
        value = x.value
        if (maker := value.producer()) is not None and maker.op_type == "Reshape" and value.shape != shape:
            value = maker.inputs[0] or value
        return value if value.shape == shape else self.node("Reshape", [value, list(shape)], shape, x.dtype).value

    def output(self, x: Operand, name: str) -> ir.Value:
        inputs = [self.shaped(x, 1, math.prod(x.shape)), self.constant(np.array(x.shape, np.int64))]
        (value,) = self._add("Reshape", inputs, {}, [(x.shape, x.dtype)])
        value.name = name
        return value

    def unchanged(self, node: ir.Node, operands: Sequence[Operand | None], layouts: Sequence[Any]) -> list[Variable]:
        """The node as it was. Its operands come through a `Squeeze`, which CasADi refuses rather than misreads."""
        inputs = [
            self.node("Squeeze", [self.shaped(x, 1, *x.shape), [0]], x.shape, x.dtype).value
            if isinstance(x, Variable)
            else (None if x is None else self.constant(x))
            for x in operands
        ]
        values = self._add(node.op_type, inputs, dict(node.attributes), [(y.shape, y.dtype) for y in layouts])
        return [Variable(value, y.shape, y.dtype) for value, y in zip(values, layouts, strict=True)]

    def elementwise(self, op: str, *operands: Operand, dtype: Any = None, **attributes: Any) -> Variable:
        """An operator that broadcasts."""
        shape = np.broadcast_shapes(*(x.shape for x in operands))
        dtype = dtype or (bool if op in _TESTS else operands[op == "Where"].dtype)
        shapes = _merged([x.shape for x in operands])
        whole = np.broadcast_shapes(*shapes)
        if len(whole) > 2 or (op not in _ARITHMETIC and whole[0] > 1):
            expanded = [x if math.prod(x.shape) == 1 else self.expand(x, shape) for x in operands]
            return self.elementwise(op, *expanded, dtype=dtype, **attributes)
        if whole not in shapes:  # CasADi would take a column and a row for two vectors
            first = [isinstance(x, Variable) for x in operands].index(True)
            return self.elementwise(op, *(self.expand(x, shape) if i == first else x for i, x in enumerate(operands)))
        inputs = [self.shaped(x, *own) for x, own in zip(operands, shapes, strict=True)]
        return self.node(op, inputs, whole, dtype, **attributes).reshape(shape)

    def expand(self, x: Operand, shape: Shape) -> Operand:
        if math.prod(x.shape) == math.prod(shape):
            return x.reshape(shape)
        own, whole = _merged([x.shape, shape])
        if len(whole) > 2:
            return self.take(x, np.broadcast_to(_positions(x), shape))
        repeats = [size // part for size, part in zip(whole, own, strict=True)]
        return self.node("Tile", [self.shaped(x, *own), repeats], whole, x.dtype).reshape(shape)

    def take(self, x: Operand, index: Operand) -> Operand:
        """The entries of the flattened ``x`` at the positions ``index``, which are in range."""
        flat, count = self.shaped(x, 1, math.prod(x.shape)), math.prod(index.shape)
        if isinstance(index, Variable):
            found = self.node("GatherElements", [flat, self.shaped(index, 1, count)], (1, count), x.dtype, axis=1)
        else:
            _limited(index.shape)
            found = self.node("Gather", [flat, self.shaped(index, count)], (1, count), x.dtype, axis=1)
        return found.reshape(index.shape)

    def narrow(self, x: Operand, axis: int, start: int, end: int) -> Operand:
        if not isinstance(x, Variable):
            return x.take(range(start, end), axis)
        shape = (*x.shape[:axis], end - start, *x.shape[axis + 1 :])
        if shape == x.shape:
            return x
        outer, inner = math.prod(x.shape[:axis]), math.prod(x.shape[axis + 1 :])
        inputs = [self.shaped(x, outer, x.shape[axis] * inner), [start * inner], [end * inner], [1], [1]]
        return self.node("Slice", inputs, (outer, (end - start) * inner), x.dtype).reshape(shape)

    def concat(self, parts: Sequence[Operand], axis: int) -> Operand:
        parts = [x for x in parts if math.prod(x.shape)]
        if len(parts) == 1:
            return parts[0]
        like, outer = parts[0], math.prod(parts[0].shape[:axis])
        shape = (*like.shape[:axis], sum(x.shape[axis] for x in parts), *like.shape[axis + 1 :])
        inputs = [self.shaped(x, outer, math.prod(x.shape[axis:])) for x in parts]
        return self.node("Concat", inputs, (outer, math.prod(shape[axis:])), like.dtype, axis=1).reshape(shape)

    def transpose(self, x: Operand, order: Sequence[int]) -> Operand:
        if not isinstance(x, Variable):
            return x.transpose(order)
        shape, moved = [x.shape[i] for i in order], [i for i in order if x.shape[i] != 1]
        if moved == (ordered := sorted(moved)):
            return x.reshape(shape)
        cut = ordered.index(moved[0])
        if moved != ordered[cut:] + ordered[:cut]:
            return self.take(x, _positions(x).transpose(order))
        rows, columns = math.prod(x.shape[: moved[0]]), math.prod(x.shape[moved[0] :])
        inputs = [self.shaped(x, rows, columns)]
        return self.node("Transpose", inputs, (columns, rows), x.dtype, perm=[1, 0]).reshape(shape)

    def matmul(self, a: Operand, b: Operand) -> Operand:
        """``[..., m, k] @ [..., k, n]``, one member of a batch at a time."""
        (m, k), n, batch = a.shape[-2:], b.shape[-1], np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
        counts = math.prod(a.shape[:-2]), math.prod(b.shape[:-2])
        if a.dtype.kind != "f" or (counts[1] > 1 and math.prod(batch) > sizes.FIXED_MAX_MEMBERS):
            raise NotMatrices
        if counts[1] == 1:
            m *= counts[0]
            # With k last on both sides, the generated C reads both in order.
            turned = n == 1 or not isinstance(b, Variable)
            right = self.shaped(self.transpose(b.reshape((k, n)), (1, 0)), n, k) if turned else self.shaped(b, k, n)
            found = self.node("Gemm", [self.shaped(a, m, k), right], (m, n), a.dtype, transB=int(turned))
            return found.reshape((*batch, a.shape[-2], n))
        members = [np.broadcast_to(np.arange(c).reshape(x.shape[:-2]), batch).flat for x, c in zip((a, b), counts)]  # noqa: B905
        a, b = a.reshape((counts[0], m, k)), b.reshape((counts[1], k, n))
        products = [
            self.matmul(self.narrow(a, 0, i, i + 1), self.narrow(b, 0, j, j + 1)) for i, j in zip(*members, strict=True)
        ]
        return self.concat(products, 0).reshape((*batch, m, n))


def _merged(shapes: Sequence[Shape]) -> list[Shape]:
    """Shapes of at least two dimensions, in which neighboring dimensions that broadcast alike are one."""
    rank = max(map(len, shapes))
    aligned = [(1,) * (rank - len(shape)) + shape for shape in shapes]
    columns = [own for own in zip(*aligned, strict=True) if set(own) != {1}]
    runs = [list(run) for _, run in itertools.groupby(columns, lambda own: [size == 1 for size in own])]
    return [
        (1,) * (2 - len(runs)) + tuple(math.prod(own[i] for own in run) for run in runs) for i in range(len(shapes))
    ]


def _limited(shape: Shape) -> Shape:
    if math.prod(shape) > sizes.FIXED_INDEX_ENTRIES:
        raise NotMatrices
    return shape


def _positions(x: Operand) -> np.ndarray:
    return np.arange(math.prod(_limited(x.shape)), dtype=np.int64).reshape(x.shape)
