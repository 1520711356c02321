"""A lazy covariance of built-in parts as plain data: its structure, and the tensors that fill it in."""

from __future__ import annotations

from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from covary._runtime.capture import suits_numpy
from covary.covariance import Constant, Covariance, Diagonal, Formula, Pairs, Product, Radial, Root, Sum
from covary.covariance.pairwise import ObservedMask
from covary.solvers.compiled.formulas import Traced, trace

SUM, PRODUCT, CONSTANT, KERNEL = range(4)


class Node(NamedTuple):
    """A node of an expression. The nodes come after their operands, so the last is the whole."""

    kind: int
    operands: tuple[int, ...]
    """The positions of the two nodes that it adds or multiplies. For a leaf: its first feature, and how many."""
    parameters: tuple[tuple[int, int], ...] = ()
    """Where each parameter starts in the vector, and its length."""
    formula: Traced | None = None


class _Unsupported(Exception):
    pass


class Description:
    """A covariance ``kernel(inputs; tensors) + diag(sum(noise))``. `describe` makes one.

    Attributes:
        expression: The kernel's structure, which is hashable.
        tensors: Its parameters, ``[..., 1, k]`` each.
        slices: Where each of them lies in `parameters`.
        inputs: The distinct features ``[..., n, d]`` that its leaves read.
        columns: Where each of them lies in `points`.
        noise: The diagonal terms, ``[..., n]`` each.
    """

    def __init__(self, covariance: Covariance, dtype: torch.dtype) -> None:
        self.tensors: list[Tensor] = []
        self.slices: list[slice] = []
        self.inputs: list[Tensor] = []
        self.columns: list[slice] = []
        terms = covariance.parts if type(covariance) is Sum else (covariance,)
        self.noise = [term.tensor for term in terms if type(term) is Diagonal]
        self._nodes: list[Node] = []
        self._dtype = dtype
        self._combine(SUM, [term for term in terms if type(term) is not Diagonal])
        self.expression = tuple(self._nodes)
        if not self.inputs or not all(map(suits_numpy, self.tensors + self.inputs + self.noise)):
            raise _Unsupported
        if len({*[x.shape[-2] for x in self.inputs], *[x.shape[-1] for x in self.noise]}) > 1:
            raise _Unsupported

    def parameters(self, batch: tuple[int, ...] = ()) -> np.ndarray:
        """All the `tensors` in one float64 array ``[*batch, P]``."""
        result = np.empty((*batch, 1, self.slices[-1].stop if self.slices else 0))
        for tensor, place in zip(self.tensors, self.slices, strict=True):
            result[..., place] = tensor.numpy(force=True)
        return result[..., 0, :]

    def points(self, batch: tuple[int, ...] = ()) -> np.ndarray:
        """All the `inputs` in one float64 array ``[*batch, D, n]``, with the points along its rows."""
        result = np.empty((*batch, self.columns[-1].stop, self.inputs[0].shape[-2]))
        for tensor, place in zip(self.inputs, self.columns, strict=True):
            result[..., place, :] = tensor.numpy(force=True).swapaxes(-1, -2)
        return result

    def _combine(self, kind: int, parts: Any) -> None:
        for i, part in enumerate(parts):
            earlier = len(self._nodes) - 1
            self._visit(part)
            if i:
                self._nodes.append(Node(kind, (earlier, len(self._nodes) - 1)))

    def _visit(self, node: Any) -> None:
        kind = type(node)
        if kind is Sum or kind is Product:
            self._combine(SUM if kind is Sum else PRODUCT, node.parts)
        elif kind is Constant:
            self._nodes.append(Node(CONSTANT, (0, 0), (self._parameter(node.tensor, 1),)))
        elif kind in (Radial, Formula, Root, ObservedMask) and node.right is None:
            function = node.profile.value if kind is Radial else node.function if kind is Formula else Pairs.inner
            self._leaf(function, kind is Radial, node.left, node.parameters)
        else:
            raise _Unsupported

    def _leaf(self, function: Any, is_radial: bool, points: Tensor, parameters: tuple[Tensor, ...]) -> None:
        arguments: tuple[Any, ...] = ()
        if type(function) is partial and not function.keywords:
            function, arguments = function.func, function.args
        # A user's function may read anything, so one trace could not stand for all its calls.
        if not str(getattr(function, "__module__", "")).startswith("covary.") or not _is_literal(arguments):
            raise _Unsupported
        function = _inner if function is Pairs.inner else function
        formula, count = trace(function, arguments, is_radial, len(parameters), self._dtype), points.shape[-1]
        if formula is None or not count or any(parameters[i].requires_grad for i in formula.of_term[2:]):
            raise _Unsupported
        places = tuple(self._parameter(p, count if i in formula.of_term else 1) for i, p in enumerate(parameters))
        self._nodes.append(
            Node(CONSTANT if formula.term is None else KERNEL, (self._feature(points), count), places, formula)
        )

    def _parameter(self, tensor: Tensor, most: int) -> tuple[int, int]:
        shape, start = tensor.shape, self.slices[-1].stop if self.slices else 0
        if len(shape) < 2 or shape[-2] != 1 or shape[-1] not in (1, most):
            raise _Unsupported
        self.tensors.append(tensor)
        self.slices.append(slice(start, start + shape[-1]))
        return start, shape[-1]

    def _feature(self, points: Tensor) -> int:
        for known, place in zip(self.inputs, self.columns, strict=True):
            if known is points:
                return place.start
        start = self.columns[-1].stop if self.columns else 0
        self.inputs.append(points)
        self.columns.append(slice(start, start + points.shape[-1]))
        return start


def describe(covariance: Covariance, dtype: torch.dtype = torch.float64) -> Description | None:
    """The `Description` of a symmetric covariance on the CPU, or None if the compiled loops cannot evaluate it.

    Args:
        covariance: ``[..., n, n]``.
        dtype: That in which the matrix will be stored. Its entries are always computed in float64.
    """
    try:
        return Description(covariance, dtype)
    except _Unsupported:
        return None


def _inner(pairs: Any, *weights: Any) -> Any:
    return pairs.inner(*weights)


def _is_literal(value: Any) -> bool:
    return all(map(_is_literal, value)) if type(value) is tuple else isinstance(value, int | float)
