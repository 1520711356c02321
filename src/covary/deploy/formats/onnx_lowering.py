"""Each ONNX operator of fixed shape, as operations on `Matrices`."""

import math
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import onnx_ir as ir

from covary.deploy.formats.matrices import Matrices, NotMatrices, Operand, Variable

_VIEWS = {"Identity", "Reshape", "Squeeze", "Unsqueeze", "Flatten"}
_ELEMENTWISE = {"Add", "Sub", "Mul", "Div", "Pow", "Neg", "Abs", "Sign", "Reciprocal", "Sqrt", "Exp", "Log", "Erf"}
_ELEMENTWISE |= {"Sin", "Cos", "Tan", "Asin", "Acos", "Atan", "Sinh", "Cosh", "Tanh", "Asinh", "Acosh", "Atanh"}
_ELEMENTWISE |= {"Floor", "Ceil", "Round", "Sigmoid", "Softplus", "Softsign", "LeakyRelu", "Elu", "Selu", "Gelu"}
_ELEMENTWISE |= {"Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual", "Not", "And", "Or", "Where"}


def lowered(m: Matrices, node: ir.Node, operands: Sequence[Any], layouts: Sequence[np.ndarray]) -> Sequence[Operand]:
    """The results of a node, given its operands and an array with the shape and dtype of each result."""
    if not any(y.size for y in layouts):
        return layouts
    attributes = {name: attribute.value for name, attribute in node.attributes.items()}
    with suppress(NotMatrices):
        if node.op_type == "Split":
            axis = attributes.get("axis", 0) % layouts[0].ndim
            ends = np.cumsum([0, *(y.shape[axis] for y in layouts)]).tolist()
            return [m.narrow(operands[0], axis, *ends[i : i + 2]) for i in range(len(layouts))]
        return [_result(m, node.op_type, [*operands, *[None] * 4], attributes, layouts[0]).reshape(layouts[0].shape)]
    return m.unchanged(node, operands, layouts)


def _result(m: Matrices, op: str, operands: list[Any], attributes: dict[str, Any], like: np.ndarray) -> Operand:
    x, second, third, fourth, fifth = operands[:5]
    given, rank, each = [own for own in operands if own is not None], len(x.shape), m.elementwise
    axis, zero = attributes.get("axis", 0) % max(rank, 1), np.zeros((), x.dtype)
    fixed = not any(isinstance(own, Variable) for own in given[1:])
    match op:
        case _ if op in _VIEWS:
            return x
        case "Pow" if fixed and second.size == 1 and second.item() in (1, 2):
            return x if second.item() == 1 else each("Mul", x, x)
        case "Mul" | "Div" | "Add" | "Sub" if fixed and x.shape == like.shape and (second == (op in "MulDiv")).all():
            return x
        case "Div" if x.dtype.kind != "f":  # CasADi would not round it
            raise NotMatrices
        case "Round":  # which CasADi lacks. Halves go to the even neighbor.
            half, two = np.array(0.5, x.dtype), np.array(2, x.dtype)
            low = each("Floor", x)
            rest, odd = each("Sub", x, low), each("Sub", low, each("Mul", each("Floor", each("Mul", low, half)), two))
            up = each("Where", each("Equal", rest, half), odd, _cast(m, each("Greater", rest, half), x.dtype))
            return each("Add", low, up)
        case _ if op in _ELEMENTWISE:
            return each(op, *given, **attributes)
        case "IsNaN":
            return each("Not", each("Equal", x, x))
        case "IsInf" if all(attributes.values()):
            return each("Greater", each("Abs", x), np.array(np.finfo(x.dtype).max))
        case "Cast" | "CastLike":
            return _cast(m, x, like.dtype)
        case "Clip" | "Relu":
            x = _extreme(m, "Less", x, zero if op == "Relu" else second)
            return _extreme(m, "Greater", x, third)
        case "Max" | "Min":
            for other in given[1:]:
                x = _extreme(m, "Less" if op == "Max" else "Greater", x, other)
            return x
        case "Expand":
            return m.expand(x, like.shape)
        case "Transpose":
            return m.transpose(x, attributes.get("perm", range(rank)[::-1]))
        case "Concat":
            return m.concat(given, axis)
        case "Slice" if fixed:
            axes, steps = (
                range(len(second)) if fourth is None else fourth,
                [1] * len(second) if fifth is None else fifth,
            )
            for dim, *span in zip(axes, second, third, steps, strict=True):
                x = _select(m, x, int(dim) % rank, np.arange(x.shape[dim])[slice(*map(int, span))])
            return x
        case "Pad" if fixed and attributes.get("mode", "constant") == "constant":
            for dim, before, after in zip(range(rank) if fourth is None else fourth % rank, *second.reshape(2, -1)):  # noqa: B905
                x = m.narrow(x, dim, max(-int(before), 0), x.shape[dim] - max(-int(after), 0))
                shapes = [(*x.shape[:dim], max(count, 0), *x.shape[dim + 1 :]) for count in (before, after)]
                ends = [np.full(shape, 0 if third is None else third.item(), x.dtype) for shape in shapes]
                x = m.concat([ends[0], x, ends[1]], dim)
            return x
        case "Gather" if fixed:
            return _select(m, x, axis, second.ravel() % x.shape[axis])
        case "Gather":
            outer, inner = math.prod(x.shape[:axis]), math.prod(x.shape[axis + 1 :])
            index = [np.arange(outer)[:, None, None], second.reshape((math.prod(second.shape), 1)), np.arange(inner)]
            return _look_up(m, x.reshape((outer, x.shape[axis], inner)), index)
        case "GatherElements":
            places: tuple[Any, ...] = np.indices(like.shape, sparse=True)
            return _look_up(m, x, [second if i == axis else own for i, own in enumerate(places)])
        case "GatherND" if not attributes.get("batch_dims"):
            depth, inner = second.shape[-1], math.prod(x.shape[second.shape[-1] :])
            index = [m.narrow(second, len(second.shape) - 1, i, i + 1) for i in range(depth)]
            return _look_up(m, x.reshape((*x.shape[:depth], inner)), [*index, np.arange(inner)])
        case "MatMul":
            a = x.reshape((1, *x.shape)) if rank == 1 else x
            return m.matmul(a, second.reshape((*second.shape, 1)) if len(second.shape) == 1 else second)
        case "Gemm":
            a, b = (m.transpose(own, (1, 0)) if attributes.get(f"trans{n}") else own for own, n in zip(given, "AB"))  # noqa: B905
            if (attributes.get("alpha", 1), attributes.get("beta", 1)) == (1, 1):
                return m.matmul(a, b) if third is None else each("Add", m.matmul(a, b), third)
        case "ReduceSum" | "ReduceMean" | "ReduceL2" | "ReduceMax" | "ReduceMin" if fixed:
            return _reduce(m, op, x, second, like)
    raise NotMatrices


def _cast(m: Matrices, x: Variable, dtype: np.dtype) -> Variable:
    """CasADi takes any cast to change nothing, so the rounding is spelled out."""
    if dtype == x.dtype:
        return x
    if dtype.kind == "b":
        return m.elementwise("Not", m.elementwise("Equal", x, np.zeros((), x.dtype)))
    if x.dtype.kind == "f" and dtype.kind != "f":
        # C leaves the cast of NaN, or of too large a number, undefined.
        size, limit = m.elementwise("Abs", x), np.array(np.iinfo(dtype).max // 2 + 1, x.dtype)
        whole = m.elementwise("Mul", m.elementwise("Sign", x), m.elementwise("Floor", size))
        x = m.elementwise("Where", m.elementwise("Less", size, limit * np.array(2, x.dtype)), whole, -limit)
    return m.elementwise("Cast", x, dtype=dtype, to=ir.DataType.from_numpy(dtype))


def _extreme(m: Matrices, test: str, a: Operand, b: Operand | None) -> Operand:
    """The larger of two for the test "Less", and else the smaller. C's own ``fmax`` would turn NaN into a number."""
    if b is None:
        return a
    a, b = (a, b) if isinstance(a, Variable) else (b, a)
    replaced = m.elementwise(test, a, b)
    if isinstance(b, Variable) and b.dtype.kind == "f":
        replaced = m.elementwise("Or", replaced, m.elementwise("Not", m.elementwise("Equal", b, b)))
    return m.elementwise("Where", replaced, b, a)


def _select(m: Matrices, x: Operand, axis: int, index: np.ndarray) -> Operand:
    """The slices of ``x`` at some fixed positions along an axis."""
    runs = np.split(index, np.flatnonzero(np.diff(index) != 1) + 1)
    if len(runs) <= 8:
        return m.concat([m.narrow(x, axis, int(run[0]), int(run[-1]) + 1) for run in runs], axis)
    return m.take(x, np.arange(math.prod(x.shape), dtype=np.int64).reshape(x.shape).take(index, axis))


def _look_up(m: Matrices, x: Operand, indices: Sequence[Operand]) -> Operand:
    """``x[*indices]``. An index that is out of range gives NaN, where C would read foreign memory."""
    each, offset, terms, checks = m.elementwise, np.zeros((), np.int64), [], []
    for dim, index in enumerate(indices):
        size, stride = np.array(x.shape[dim], np.int64), np.array(math.prod(x.shape[dim + 1 :]), np.int64)
        if not isinstance(index, Variable):
            offset = offset + index % size * stride
            continue
        index, zero = _cast(m, index, size.dtype), np.zeros_like(size)
        index = each("Where", each("Less", index, zero), each("Add", index, size), index)
        checks.append(each("And", each("GreaterOrEqual", index, zero), each("Less", index, size)))
        terms.append(each("Mul", each("Where", checks[-1], index, zero), stride))
    position: Operand = np.asarray(offset)
    for term in terms:
        position = each("Add", term, position)
    found = m.take(x, position)
    for check in checks if x.dtype.kind == "f" else ():
        found = each("Mul", found, each("Where", check, np.ones((), x.dtype), np.full((), np.nan, x.dtype)))
    return found


def _reduce(m: Matrices, op: str, x: Variable, axes: np.ndarray | None, like: np.ndarray) -> Operand:
    rank, count = len(x.shape), math.prod(x.shape) // like.size
    if count == 1:
        return m.elementwise("Abs", x) if op == "ReduceL2" else x
    if op in ("ReduceMax", "ReduceMin"):
        if like.size > 1:
            raise NotMatrices
        return m.node(op, [m.shaped(x, 1, count)], (1, 1), x.dtype)
    summed = list(range(rank)) if axes is None or not axes.size else sorted((axes % rank).tolist())
    terms = m.elementwise("Mul", x, x) if op == "ReduceL2" else x
    terms = terms if x.dtype.kind == "f" else _cast(m, terms, np.dtype(np.float64))
    rows = m.transpose(terms, [*(i for i in range(rank) if i not in summed), *summed]).reshape((like.size, count))
    total: Any = m.matmul(rows, np.ones((count, 1), terms.dtype))
    if op == "ReduceMean":
        total = m.elementwise("Div", total, np.array(count, total.dtype))
    return _cast(m, m.elementwise("Sqrt", total) if op == "ReduceL2" else total, like.dtype)
