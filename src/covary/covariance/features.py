"""Leaves that are inner products of features, which are computed on demand."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from covary import linalg
from covary._runtime.capture import capturing, uncaptured, unwrapped
from covary._runtime.speculation import read_flag
from covary._runtime.tensors import broadcast_shapes, cast, cast_to, float64_device, widest_dtype
from covary.covariance.base import Covariance, Span
from covary.covariance.leaf import Leaf, same_span
from covary.covariance.pairing import Anchor, NotPairable, Pairable
from covary.covariance.pairwise import Pairs, Pairwise, Root
from covary.covariance.stored import Diagonal

_FLOOR = 1e-11
_OPAQUE_FLOOR = 1e-5
_FLOAT32_GAIN = 250.0


class Mapped(Pairwise):
    """``f(a) . f(b)``, for ``f = function(points, *parameters)`` from ``[..., n, d]`` to ``[..., n, rank]``."""

    is_tileable = False  # each tile would compute its features again

    def __init__(
        self, function: Callable[..., Tensor], rank: int, left: Tensor, right: Tensor | None, *parameters: Tensor
    ) -> None:
        super().__init__(left, right, *parameters)
        self.function, self.rank = function, rank

    def feature_matrix(self) -> Tensor:
        """``f(left)``, of shape ``[..., n, rank]``."""
        dtype = self.dtype
        return self.function(*[cast(tensor, dtype) for tensor in (self.left, *self.parameters)])

    def _entries(self, pairs: Pairs, *parameters: Tensor) -> Tensor:
        left = self.function(pairs.left, *parameters)
        right = left if self.right is None else self.function(pairs.right, *parameters)
        return Pairs(left, right, pairs.matched).inner()

    def _kind(self) -> str:
        return self.function.__name__


@dataclass(eq=False, repr=False)
class Nystrom(Pairable):
    """The Nystrom approximation ``Kxz Kzz^-1 Kzx``, whose features are ``Kxz W`` with ``W = chol(Kzz)^-T``.

    Args:
        cross: ``Kxz [..., n, M]``.
        inducing: ``Kzz [..., M, M]``.
        own: ``Kxx``, if the diagonal is to be raised to that of ``Kxx``, and otherwise None.
        result: The dtype of the entries.
        whitening: W, if it is known. A posterior stores it in the anchor, so that predicting factorizes nothing.
        exact: ``Kxx``, for the trace term of the objective. It plays no part in the entries.
    """

    cross: Covariance
    inducing: Covariance
    own: Covariance | None
    result: torch.dtype
    whitening: Tensor | None = None
    exact: Covariance | None = None
    # The solver and the trace term of the objective both need the features, which are most of the work.
    features: dict[tuple[torch.dtype, bool], Tensor] = field(default_factory=dict)
    corrections: dict[tuple[torch.dtype, bool], Tensor] = field(default_factory=dict)
    # A solver that does without the features leaves the diagonal here instead.
    explained: dict[tuple[torch.dtype, bool], Tensor] = field(default_factory=dict)

    is_tileable = False

    @property
    def rank(self) -> int:
        with uncaptured():
            return int(self.inducing.shape[-1])

    def _whitening(self) -> Tensor:
        return _whitening(self.inducing, self.result) if self.whitening is None else self.whitening

    def feature_matrix(self) -> Tensor:
        """``Kxz W``, of shape ``[..., n, M]``. It is cached."""
        key = self.result, torch.is_grad_enabled()
        if key not in self.features:
            whitening = self._whitening()
            dtype = widest_dtype(whitening.dtype, self.result)
            cross = self.cross if self.cross.dtype == dtype else self.cross.to(whitening.device, dtype)
            features = cross.to_dense() @ cast(whitening, dtype)
            self.features[key] = cast_to(features, self.cross.device, self.result)
            if self.own is not None:  # a small difference, which is taken before the features are rounded
                own = self.own if self.own.dtype == dtype else self.own.to(whitening.device, dtype)
                unexplained = (own.compute_diagonal() - (features * features).sum(-1)).clamp_min(0)
                self.corrections[key] = cast_to(unexplained, self.cross.device, self.result)
        return self.features[key]

    def diagonal_correction(self) -> Tensor | None:
        """The ``[..., n]`` variance that the inducing points leave unexplained, if it is to be added."""
        if self.own is None:
            return None
        self.feature_matrix()
        return self.corrections[self.result, torch.is_grad_enabled()]

    def prepared(self) -> Any:
        root, correction = Root(self.feature_matrix()), self.diagonal_correction()
        return root if correction is None else root + Diagonal(correction)

    def compute_shape(self) -> torch.Size:
        shape = self.cross.shape
        return torch.Size((*broadcast_shapes(shape[:-2], self.inducing.batch_shape), shape[-2], shape[-2]))

    def compute_dense(self) -> Tensor:
        return self.prepared().compute_dense()

    def compute_diagonal(self) -> Tensor:
        explained = self.explained.get((self.result, torch.is_grad_enabled()))
        return self.prepared().compute_diagonal() if explained is None else explained

    def submatrix(self, rows: Span, columns: Span) -> Covariance:
        if self.features or not same_span(rows, columns):
            return self.prepared().submatrix(rows, columns)
        own, exact = (None if part is None else part.submatrix(rows, rows) for part in (self.own, self.exact))
        return Nystrom(self.cross.submatrix(rows, slice(None)), self.inducing, own, self.result, self.whitening, exact)

    @property
    def dtype(self) -> torch.dtype:
        return self.result

    def tensors(self) -> list[Tensor]:
        parts = [self.cross, self.inducing, *([] if self.own is None else [self.own])]
        return [t for part in parts for t in part.tensors()] + ([] if self.whitening is None else [self.whitening])

    def _with_parts(self, change: Callable[[Covariance], Covariance], tensor: Callable[[Tensor], Tensor]) -> Nystrom:
        cross, inducing, own = change(self.cross), change(self.inducing), None if self.own is None else change(self.own)
        whitening = None if self.whitening is None else tensor(self.whitening)
        return Nystrom(cross, inducing, own, self.result, whitening, self.exact)

    def map_tensors(self, change: Callable[[Tensor], Tensor]) -> Leaf:
        return self._with_parts(lambda part: part.map_tensors(change), change)

    def detach(self) -> Covariance:
        exact = None if self.exact is None else self.exact.detach()
        return dataclasses.replace(self._with_parts(Covariance.detach, Tensor.detach), exact=exact)

    def converted_like(self, like: Tensor) -> Covariance:
        # The parts keep their digits, since W magnifies their rounding.
        here = self
        if like.device != self.device:
            here = self._with_parts(
                lambda part: part.to(like), lambda whitening: _moved_without_rounding(whitening, like.device)
            )
            here.exact = None if self.exact is None else self.exact.to(like)
        return dataclasses.replace(here, result=like.dtype)

    def anchor(self) -> Anchor:
        return Anchor("Nystrom", self.feature_matrix(), self._whitening())

    def with_anchor(self, anchor: Anchor) -> Leaf:
        if anchor.kind != "Nystrom":
            return self
        return dataclasses.replace(self, whitening=anchor.center, features={}, corrections={}, explained={})

    def cross_with(self, anchor: Anchor) -> Covariance:
        if anchor.kind != "Nystrom":
            raise NotPairable
        return Root(self.feature_matrix(), anchor.inputs)


def has_exact_kernel(leaf: Covariance) -> bool:
    """Whether it is a `Nystrom` leaf that knows the kernel which it approximates, as one does in training."""
    return isinstance(leaf, Nystrom) and leaf.exact is not None


def floor_eigenvalues(matrix: Tensor, floor: float = _FLOOR) -> Tensor:
    """The matrix plus just enough jitter to raise its least eigenvalue to ``floor`` times the mean diagonal.

    Unlike jitter after a failed factorization, this keeps the objective continuous.
    """
    diagonal = matrix.diagonal(dim1=-2, dim2=-1)
    least, fixed = floor * diagonal.mean(-1, keepdim=True).expand_as(diagonal), matrix.detach().nan_to_num(0, 0, 0)
    if not capturing():
        failed = torch.linalg.cholesky_ex(fixed - torch.diag_embed(least.detach())).info
        if not read_flag(unwrapped(failed).any()):
            return matrix
    return matrix + torch.diag_embed((least - torch.linalg.eigvalsh(fixed)[..., :1].clamp_min(0)).clamp_min(0))


def inducing_matrix(inducing: Covariance) -> Tensor:
    """``Kzz`` in float64, after `floor_eigenvalues`."""
    matrix = inducing.to(float64_device(inducing.device), torch.float64).to_dense()
    # A user's kernel computes in the model's dtype. Float64 gets the same floor, or casting would change W.
    return floor_eigenvalues(matrix, _FLOOR if all(leaf.is_tileable for leaf in inducing.leaves()) else _OPAQUE_FLOOR)


def whitening_needs_float64(matrix: Tensor, whitening: Tensor) -> bool:
    """Whether ``chol(matrix)^-T`` would magnify the rounding of a float32 ``Kxz`` too much."""
    scale = matrix.diagonal(dim1=-2, dim2=-1).mean(-1, keepdim=True)
    return read_flag(unwrapped(scale.sqrt() * whitening.norm(dim=-2) > _FLOAT32_GAIN).any())


def _whitening(inducing: Covariance, dtype: torch.dtype) -> Tensor:
    """``chol(Kzz)^-T`` in ``dtype``, or in float64 if `whitening_needs_float64`."""
    matrix = inducing_matrix(inducing)
    whitening = linalg.invert_lower(linalg.cholesky(matrix)).mT.contiguous()
    return whitening if whitening_needs_float64(matrix, whitening) else cast_to(whitening, inducing.device, dtype)


def _moved_without_rounding(whitening: Tensor, device: torch.device) -> Tensor:
    """On the device, unless that would round it."""
    return whitening.to(float64_device(device) if whitening.dtype == torch.float64 else device)
