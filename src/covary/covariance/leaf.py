"""The protocol of a leaf, and the base class of leaves that wrap another covariance."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable, Iterator
from typing import Any, ClassVar, Self

import torch
from torch import Tensor

from covary._runtime.tensors import cast_like
from covary.covariance.base import Covariance, Span


class Leaf(Covariance):
    """A node that computes its entries from tensors, and whose inside is hidden from the solvers.

    A subclass writes six methods: `compute_shape`, `compute_dense`, `compute_diagonal`, `submatrix`, `tensors` and
    `map_tensors`. The defaults of the rest suit a symmetric leaf whose tensors share one dtype. Any other overrides
    `mT`, `dtype` or `converted_like`. To be predicted from in bounded memory, a leaf is also `Pairable`.

    For entries that are a function of two points, `Pairwise` has all of this.
    """

    is_tileable: ClassVar[bool] = True
    """Whether a submatrix is cheap to take, and depends on nothing but `tensors`."""

    is_splittable: ClassVar[bool] = True
    """Whether a square matrix is sure to equal its blocks of rows, evaluated separately."""

    autograd_copies: ClassVar[int] = 0
    """About how many matrices of its own size autograd keeps when it is evaluated."""

    @abstractmethod
    def tensors(self) -> list[Tensor]:
        """Every tensor that the entries depend on. The first is on the leaf's device."""

    @abstractmethod
    def map_tensors(self, change: Callable[[Tensor], Tensor]) -> Leaf:
        """The same leaf over changed tensors, visited in the order of `tensors`."""

    # Defaults.

    def leaves(self) -> Iterator[Leaf]:
        yield self

    def first_tensor(self) -> Tensor:
        return self.tensors()[0]

    def map_leaves(self, change: Callable[[Leaf], Covariance]) -> Covariance:
        return change(self)

    @property
    def dtype(self) -> torch.dtype:
        return self.tensors()[0].dtype

    @property
    def requires_grad(self) -> bool:
        return any(tensor.requires_grad for tensor in self.tensors())

    @property
    def mT(self) -> Covariance:
        return self

    def detach(self) -> Covariance:
        return self.map_tensors(Tensor.detach)

    def converted_like(self, like: Tensor) -> Covariance:
        """The same matrix, in the dtype and on the device of ``like``."""
        return self.map_tensors(lambda tensor: cast_like(tensor, like))

    def prepared(self) -> Leaf:
        return self

    def prepared_without_sync(self, deferred_checks: list[Tensor]) -> Leaf:
        """`prepared` without reading from the device. It is valid if every flag that it appends is true."""
        return self.prepared()

    def replace(self, **fields: Any) -> Self:
        """A copy with these attributes changed. A subclass with a cache overrides this to empty it."""
        other = object.__new__(type(self))
        for name, value in {**self.__dict__, "_shape": None, **fields}.items():
            setattr(other, name, value)
        return other


class Wrapper(Leaf):
    """A leaf with the entries of ``inner``, which does something more when they are read.

    A subclass writes `compute_dense` and `compute_diagonal`. Indexing, transposing and casting all go through
    `map_inner`, so their results are wrapped too.
    """

    inner: Covariance
    is_tileable = False

    def map_inner(self, change: Callable[[Covariance], Covariance]) -> Self:
        """The same wrapper around ``change(inner)``."""
        return self.replace(inner=change(self.inner))

    def compute_shape(self) -> torch.Size:
        return self.inner.shape

    def submatrix(self, rows: Span, columns: Span) -> Covariance:
        return self.map_inner(lambda inner: inner.submatrix(rows, columns))

    def tensors(self) -> list[Tensor]:
        return self.inner.tensors()

    def map_tensors(self, change: Callable[[Tensor], Tensor]) -> Leaf:
        return self.map_inner(lambda inner: inner.map_tensors(change))

    def first_tensor(self) -> Tensor:
        return self.inner.first_tensor()

    @property
    def dtype(self) -> torch.dtype:
        return self.inner.dtype

    @property
    def mT(self) -> Covariance:
        return self.map_inner(lambda inner: inner.mT)

    def detach(self) -> Covariance:
        return self.map_inner(lambda inner: inner.detach())

    def converted_like(self, like: Tensor) -> Covariance:
        return self.map_inner(lambda inner: inner.to(like))


def same_span(rows: Span, columns: Span) -> bool:
    """Whether two choices are known to be equal without reading a tensor."""
    return rows is columns or (isinstance(rows, slice) and isinstance(columns, slice) and rows == columns)
