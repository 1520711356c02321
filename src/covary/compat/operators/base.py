"""The base of the operator classes. Each is a front for one of covary's own lazy matrices."""

from collections.abc import Callable
from functools import wraps
from typing import Any, ClassVar

import torch
from torch import Tensor

from covary.covariance import Covariance, Dense, as_covariance

# A subclass that overrides one of these has entries of its own.
_ENTRIES = "to_dense", "_matmul", "matmul"


class _Recognizing(type):
    """A node that has an operator's form, such as a kernel's result or a sum, counts as an instance of it."""

    def __instancecheck__(cls, matrix: Any) -> bool:
        if type.__instancecheck__(cls, matrix):
            return True
        if not isinstance(matrix, Covariance) or (has_form := vars(cls).get("_covary_has_form")) is None:
            return False
        node = vars(matrix).get("_covary_node")
        return has_form(matrix if node is None else node)

    def __subclasscheck__(cls, kind: type) -> bool:
        return type.__subclasscheck__(Covariance if cls is LinearOperator else cls, kind)


def _of_node(name: str) -> Callable[..., Any]:
    @wraps(getattr(Covariance, name), updated=())
    def method(self: Covariance, *args: Any, **kwargs: Any) -> Any:
        return getattr(self.as_node(), name)(*args, **kwargs)

    return method


class LinearOperator(Covariance, metaclass=_Recognizing):
    """A lazy ``[..., n, m]`` matrix with a tensor's methods. Every lazy matrix of covary's is an instance.

    A subclass passes its tensors to ``__init__``, and defines ``_size()`` and ``_matmul(rhs)``. It may add
    ``_diagonal()``, ``_transpose_nonbatch()`` and ``to_dense()``. Its products use ``_matmul``. All else evaluates it.

    Args:
        *args: The tensors and matrices that it is made of.
        **kwargs: Likewise.
    """

    _covary_has_form: ClassVar[Any] = staticmethod(lambda node: True)
    _covary_node: Covariance | None = None  # set by the built-in operators
    _covary_is_custom: ClassVar[bool] = False
    compute_dense, submatrix = _of_node("compute_dense"), _of_node("submatrix")
    leaves, map_leaves = _of_node("leaves"), _of_node("map_leaves")
    with_batch_op, _operands = _of_node("with_batch_op"), _of_node("_operands")
    solve_columns, inv_quad_logdet = _of_node("solve_columns"), _of_node("inv_quad_logdet")
    root_decomposition = _of_node("root_decomposition")

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        cls._covary_is_custom = any(getattr(cls, name) is not getattr(LinearOperator, name) for name in _ENTRIES)

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self._args, self._kwargs = args, kwargs

    def as_node(self) -> Covariance:
        return Dense(self.to_dense()) if self._covary_is_custom else self._covary_given()

    def _covary_given(self) -> Covariance:
        if self._covary_node is None:
            raise NotImplementedError(f"{type(self).__name__} must define _size() and _matmul(rhs).")
        return self._covary_node

    def _covary_product(self, other: Any) -> Any:
        return self._covary_given().matmul(other)

    def _covary_sample(self) -> Covariance | Tensor:
        """Something with this matrix's dtype and device."""
        parts = self._covary_node, *getattr(self, "_args", ()), *getattr(self, "_kwargs", {}).values()
        found = (part for part in parts if isinstance(part, Tensor | Covariance) and part.dtype.is_floating_point)
        return next(found, torch.zeros(()))

    # linear_operator's protocol.

    def _size(self) -> torch.Size:
        return self._covary_given().shape

    def _matmul(self, rhs: Tensor) -> Tensor:
        return self._covary_product(rhs)

    def _diagonal(self) -> Tensor:
        return self.as_node().diagonal()

    def _transpose_nonbatch(self) -> Covariance:
        return self.as_node().mT

    # covary's, in its terms.

    def compute_shape(self) -> torch.Size:
        return torch.Size(self._size())

    def compute_diagonal(self) -> Tensor:
        return self._diagonal()

    def to_dense(self) -> Tensor:
        if not self._covary_has_products():
            return self._covary_given().to_dense()
        identity = torch.eye(self.shape[-1], dtype=self.dtype, device=self.device)
        return self.matmul(identity.expand(*self.batch_shape, -1, -1))

    def _covary_has_products(self) -> bool:
        return type(self)._matmul is not LinearOperator._matmul or type(self).matmul is not LinearOperator.matmul

    def matmul(self, other: Any) -> Any:
        if type(self)._matmul is LinearOperator._matmul:
            overrides_entries = type(self).to_dense is not LinearOperator.to_dense
            return self.as_node().matmul(other) if overrides_entries else self._covary_product(other)
        if not isinstance(other, Tensor):
            return as_covariance(self._matmul(other.to_dense()))
        return self._matmul(other.unsqueeze(-1)).squeeze(-1) if other.dim() == 1 else self._matmul(other)

    def __matmul__(self, other: Any) -> Any:
        return self.matmul(other)

    @property
    def mT(self) -> Covariance:
        return self._transpose_nonbatch()

    @property
    def dtype(self) -> torch.dtype:
        return self._covary_sample().dtype

    @property
    def device(self) -> torch.device:
        return self._covary_sample().device

    def __repr__(self) -> str:
        return f"<{type(self).__name__} of shape {tuple(self.shape)}>"
