"""Linear algebra on a positive definite lazy matrix K. All of it is exact, whatever ``method`` is asked for."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

import covary.covariance as nodes  # the subclasses, read at call time as in base.py
from covary import linalg
from covary._runtime.capture import capturing
from covary._runtime.tensors import broadcast_shapes, promoted
from covary.errors import ShapeError

if TYPE_CHECKING:
    from covary.covariance.base import Covariance, Span


class Factorization(NamedTuple):
    """``K^-1 rhs`` for ``rhs [..., n, k]``, and ``log |K|``, without the dense K."""

    solve: Callable[[Tensor], Tensor]
    logdet: Callable[[], Tensor]


# The solvers build on this package, so they add their rule when they are imported.
STRUCTURE_RULES: list[Callable[[Any], Factorization | None]] = []


class Algebra:  # no ABC, whose isinstance is several times as slow
    """The methods of `Covariance` that factorize ``K [..., n, n]``. Solves and determinants use its structure."""

    @property
    @abstractmethod
    def shape(self) -> torch.Size: ...

    @abstractmethod
    def to_dense(self) -> Tensor: ...

    @abstractmethod
    def diagonal(self) -> Tensor: ...

    @abstractmethod
    def submatrix(self, rows: Span, columns: Span) -> Covariance: ...

    @abstractmethod
    def to_dense_checked(self, copies: float, copies_with_gradient: float) -> Tensor:
        """`to_dense`, after checking that memory has room for this many more matrices, without autograd and with it."""

    # By the Cholesky factor.

    def require_square(self, operation: str) -> None:
        """Raise a `ShapeError` that names the ``operation``, unless the matrix is square."""
        if not capturing() and self.shape[-1] != self.shape[-2]:
            raise ShapeError(f"{operation} needs a square matrix, but this one has shape {tuple(self.shape)}.")

    def cholesky_factor(self) -> Tensor:
        """The lower Cholesky factor as a tensor, with jitter if it is needed."""
        self.require_square("A factorisation")
        return linalg.cholesky(self.to_dense_checked(*linalg.FACTOR_COPIES))

    def cholesky(self, upper: bool = False) -> Covariance:
        """The triangular ``L [..., n, n]`` with ``L L^T = K``, or ``L^T`` if ``upper``."""
        factor = nodes.Triangular(self.cholesky_factor(), upper=False)
        return factor.mT if upper else factor

    def root_decomposition(self, method: str | None = None) -> nodes.Root:
        """The same matrix as ``A A^T``, with ``A`` in its ``root``."""
        self.require_square("root_decomposition")
        return nodes.Root(linalg.square_root(self.to_dense_checked(*linalg.FACTOR_COPIES)))

    def root_inv_decomposition(
        self, initial_vectors: Any = None, test_vectors: Any = None, method: str | None = None
    ) -> nodes.Root:
        """The inverse as ``A A^T``, with ``A`` in its ``root``."""
        factor = self.cholesky_factor()
        return nodes.Root(linalg.invert_lower(factor).mT)

    def solve(self, right_tensor: Tensor, left_tensor: Tensor | None = None) -> Tensor:
        """``K^-1 right`` for ``right [..., n, k]`` or ``[n]``; or ``left K^-1 right`` for ``left [..., j, n]``."""
        flat = right_tensor.dim() == 1
        solved = self.solve_columns(right_tensor.unsqueeze(-1) if flat else right_tensor.to_dense())
        solved = solved if left_tensor is None else torch.matmul(*promoted(left_tensor, solved))
        return solved.squeeze(-1) if flat else solved

    def _structured(self, rhs: Tensor | None) -> Factorization | None:
        self.require_square("A factorisation")
        if capturing() or (rhs is not None and (rhs.shape[-2] != self.shape[-1] or not rhs.numel())):
            return None
        return next(filter(None, (rule(self) for rule in STRUCTURE_RULES)), None)

    def solve_columns(self, rhs: Tensor) -> Tensor:
        """``K^-1 rhs`` for ``rhs [..., n, k]``."""
        if (structured := self._structured(rhs)) is not None:
            return structured.solve(rhs)
        rhs, factor = promoted(rhs, self.cholesky_factor())
        return torch.cholesky_solve(rhs, factor)

    def inv_quad_logdet(
        self, inv_quad_rhs: Tensor | None = None, logdet: bool = False, reduce_inv_quad: bool = True
    ) -> tuple[Any, Any]:
        """``B^T K^-1 B`` for each column of ``B``, summed unless told otherwise, and ``log |K|``; None if not asked."""
        rhs = inv_quad_rhs.unsqueeze(-1) if inv_quad_rhs is not None and inv_quad_rhs.dim() == 1 else inv_quad_rhs
        summed = (-2, -1) if reduce_inv_quad else -2
        if (structured := self._structured(rhs)) is not None:
            quadratic = None if rhs is None else (rhs * structured.solve(rhs)).sum(summed)
            return quadratic, structured.logdet() if logdet else None
        factor = self.cholesky_factor()
        quadratic = None if rhs is None else linalg.solve_lower(*promoted(factor, rhs)).square().sum(summed)
        return quadratic, 2 * factor.diagonal(dim1=-2, dim2=-1).log().sum(-1) if logdet else None

    def inv_quad(self, inv_quad_rhs: Tensor, reduce_inv_quad: bool = True) -> Tensor:
        """``tr(B^T K^-1 B)`` as ``[...]`` for ``B [..., n, k]``; or its k terms, if not ``reduce_inv_quad``."""
        return self.inv_quad_logdet(inv_quad_rhs, reduce_inv_quad=reduce_inv_quad)[0]

    def logdet(self) -> Tensor:
        """``log |K|``, of shape ``[...]``."""
        return self.inv_quad_logdet(logdet=True)[1]

    def zero_mean_mvn_samples(self, num_samples: int) -> Tensor:
        """``[num_samples, ..., n]`` draws from ``N(0, K)``."""
        root = self.root_decomposition().root.to_dense()
        return (root @ root.new_empty((*root.shape[:-2], root.shape[-1], num_samples)).normal_()).movedim(-1, 0)

    def pivoted_cholesky(self, rank: int, error_tol: float | None = None, return_pivots: bool = False) -> Any:
        """``A [..., n, r]`` with ``A A^T`` near ``K``, from r of its columns; and on request their order ``[..., n]``.

        It stops before ``rank`` once the trace of the error is below ``error_tol`` (1e-3) of the largest variance.
        """
        self.require_square("pivoted_cholesky")
        if rank < 1:
            raise ValueError(f"rank must be at least 1, not {rank}.")

        def columns(pivot: Tensor) -> Tensor:
            own = torch.arange(pivot.numel(), device=pivot.device).view(*pivot.shape, 1)
            return self.submatrix(slice(None), pivot.flatten()).to_dense().take_along_dim(own, -1)

        root, order = linalg.pivoted_cholesky(self.diagonal(), columns, rank, 1e-3 if error_tol is None else error_tol)
        return (root, order) if return_pivots else root

    # By the spectrum.

    def eigh(self) -> tuple[Tensor, Covariance]:
        """The eigenvalues ``[..., n]`` in ascending order, and the eigenvectors as columns."""
        self.require_square("eigh")
        spectrum, basis = torch.linalg.eigh(self.to_dense_checked(*linalg.SPECTRUM_COPIES))
        return spectrum, nodes.Dense(basis)

    def diagonalization(self, method: str | None = None) -> tuple[Tensor, Covariance]:
        """The same as `eigh`."""
        return self.eigh()

    def eigvalsh(self) -> Tensor:
        """The eigenvalues ``[..., n]`` in ascending order."""
        self.require_square("eigvalsh")
        return torch.linalg.eigvalsh(self.to_dense_checked(*linalg.FACTOR_COPIES))

    def svd(self) -> tuple[Covariance, Tensor, Covariance]:
        """``U, S, V`` with ``K = U diag(S) V^T``, and S in descending order."""
        left, values, right = torch.linalg.svd(self.to_dense_checked(*linalg.SPECTRUM_COPIES), full_matrices=False)
        return nodes.Dense(left), values, nodes.Dense(right.mT)

    def sqrt_inv_matmul(self, rhs: Tensor, lhs: Tensor | None = None) -> Any:
        """``K^-1/2 rhs`` with the symmetric root; or ``lhs K^-1/2 rhs`` and the diagonal of ``lhs K^-1 lhs^T``."""
        self.require_square("sqrt_inv_matmul")
        root = linalg.inverse_square_root(self.to_dense_checked(*linalg.SPECTRUM_COPIES))
        if lhs is None:
            return torch.matmul(*promoted(root, rhs))
        lhs, root, rhs = promoted(lhs, root, rhs)
        half = lhs @ root
        return half @ rhs, half.square().sum(-1)

    # Larger matrices from this one. No factor is kept, so the options on how to update one have no effect.

    def add_low_rank(self, low_rank_mat: Any, *options: Any, **named_options: Any) -> Covariance:
        """``K + B B^T`` for ``B [..., n, r]``."""
        return nodes.Root(low_rank_mat) + self

    def cat_rows(self, cross_mat: Any, new_mat: Any, *options: Any, **named_options: Any) -> Covariance:
        """``[[K, B^T], [B, D]]`` for ``B [..., k, n]`` and ``D [..., k, k]``."""
        parts = promoted(self.to_dense(), cross_mat.to_dense(), new_mat.to_dense())
        batch = broadcast_shapes(*[part.shape[:-2] for part in parts])
        old, cross, new = (part.expand(*batch, -1, -1) for part in parts)
        return nodes.Dense(torch.cat([torch.cat([old, cross.mT], -1), torch.cat([cross, new], -1)], -2))
