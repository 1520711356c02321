"""The operator classes. A constructor builds a node, and ``_covary_has_form`` recognizes nodes built elsewhere."""

from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import torch
from torch import Tensor

from covary._runtime.capture import capturing
from covary.compat.operators.base import LinearOperator
from covary.covariance import (
    Constant,
    Covariance,
    Dense,
    Diagonal,
    Formula,
    Pairs,
    Product,
    Root,
    Sum,
    Triangular,
    Zero,
    as_covariance,
)
from covary.covariance.tasks import BlockDiagonal, DiagonalTaskBlock, Identity, Kronecker, TaskBlock
from covary.errors import ShapeError
from covary.solvers.algebra import is_diagonal


def _is(kind: type, condition: Callable[[Any], bool] = lambda node: True) -> Any:
    return staticmethod(lambda node: isinstance(node, kind) and condition(node))


def _lazy(matrix: Any) -> Covariance:
    """As `as_covariance`, but an operator stays what it is."""
    return matrix if isinstance(matrix, Covariance) else as_covariance(matrix)


class DenseLinearOperator(LinearOperator):
    """A lazy matrix whose entries are stored.

    Args:
        tensor: ``[..., n, m]``.
    """

    _covary_has_form = _is(Dense)

    def __init__(self, tensor: Tensor) -> None:
        self.tensor, self._covary_node = tensor, as_covariance(tensor)


class TriangularLinearOperator(LinearOperator):
    """A matrix that is known to be triangular, so that ``solve`` substitutes and does not factorize.

    Args:
        tensor: ``[..., n, n]``.
        upper: Whether it is upper triangular.
    """

    _covary_has_form = staticmethod(lambda node: isinstance(node, Triangular) or is_diagonal(node))

    def __init__(self, tensor: Any, upper: bool = False) -> None:
        self._tensor, self.upper, self._covary_node = tensor, upper, Triangular(tensor.to_dense(), upper)


class DiagLinearOperator(TriangularLinearOperator):
    """A diagonal matrix ``[..., n, n]``.

    Args:
        tensor: Its diagonal ``[..., n]``.
        diag: The same, under linear_operator's name.
    """

    _covary_has_form = staticmethod(is_diagonal)

    def __init__(self, tensor: Any = None, diag: Any = None) -> None:
        if (tensor is None) == (diag is None):
            raise TypeError(f"{type(self).__name__} takes the diagonal, once.")
        self._diag = self.tensor = diag if tensor is None else tensor
        self.upper, self._covary_node = False, Diagonal(self._diag)

    def inverse(self) -> "DiagLinearOperator":
        """The diagonal matrix of reciprocals."""
        return DiagLinearOperator(self.diagonal().reciprocal())

    def sqrt(self) -> "DiagLinearOperator":
        """The diagonal matrix of square roots."""
        return DiagLinearOperator(self.diagonal().sqrt())

    def exp(self) -> "DiagLinearOperator":
        """The diagonal matrix of exponentials. Unlike a tensor's, the other entries stay zero."""
        return DiagLinearOperator(self.diagonal().exp())

    def log(self) -> "DiagLinearOperator":
        """The diagonal matrix of logarithms. Unlike a tensor's, the other entries stay zero."""
        return DiagLinearOperator(self.diagonal().log())


class ConstantDiagLinearOperator(DiagLinearOperator):
    """``c I``.

    Args:
        diag_values: ``c [..., 1]``.
        diag_shape: The size n.
    """

    def __init__(self, diag_values: Tensor, diag_shape: int) -> None:
        super().__init__(diag_values.expand(*diag_values.shape[:-1], diag_shape))
        self.diag_values, self.diag_shape = diag_values, diag_shape


class IdentityLinearOperator(ConstantDiagLinearOperator):
    """The identity matrix ``[*batch_shape, n, n]``.

    Args:
        diag_shape: The size n.
        batch_shape: The leading dimensions.
        dtype: The dtype of the entries.
        device: The device of the entries.
    """

    _covary_has_form = _is(Identity)

    def __init__(
        self, diag_shape: int, batch_shape: Sequence[int] = (), dtype: Any = torch.float32, device: Any = None
    ) -> None:
        super().__init__(torch.ones((*batch_shape, 1), dtype=dtype, device=device), diag_shape)


class ZeroLinearOperator(LinearOperator):
    """A matrix of zeros.

    Args:
        *sizes: Its shape ``[..., n, m]``. Without one, it can be added to a matrix of any shape.
        dtype: The dtype of the entries.
        device: The device of the entries.
    """

    _covary_has_form = _is(Zero)

    def __init__(self, *sizes: int, dtype: torch.dtype | None = None, device: Any = None) -> None:
        sides = (torch.zeros((*sizes[:-2], size, 1), dtype=dtype, device=device) for size in sizes[-2:])
        self.sizes = list(sizes)
        self._covary_node = Zero(*sides) if sizes else Constant(torch.zeros(1, 1, dtype=dtype, device=device))


class RootLinearOperator(LinearOperator):
    """``A A^T``.

    Args:
        root: ``A [..., n, r]``.
    """

    root: Covariance
    _covary_has_form = _is(Root, lambda node: node.right is None)

    def __init__(self, root: Any) -> None:
        self.root, self._covary_node = _lazy(root), Root(root)


class CholLinearOperator(RootLinearOperator):
    """A matrix given by its Cholesky factor: ``L L^T``, or ``U^T U``.

    Args:
        chol: The factor ``[..., n, n]``.
        upper: Whether it is the upper factor U.
    """

    def __init__(self, chol: Any, upper: bool = False) -> None:
        super().__init__(chol.transpose(-1, -2) if upper else chol)
        self.upper = upper


class ToeplitzLinearOperator(LinearOperator):
    """The symmetric Toeplitz matrix with entries ``column[..., |i - j|]``, all of which it stores.

    Args:
        column: Its first column ``[..., n]``.
    """

    def __init__(self, column: Tensor) -> None:
        position = torch.arange(column.shape[-1], device=column.device)
        self.column, self._covary_node = column, Dense(column[..., (position.unsqueeze(-1) - position).abs()])


def kronecker_factors(node: Covariance) -> tuple[Covariance, ...]:
    """The matrices whose Kronecker product a node is. Any other node is its own only factor."""
    if not isinstance(node, Kronecker) or node.per_task:
        return (node,)
    block = node.block.compute_dense()
    last = Diagonal(node.block.compute_diagonal()) if isinstance(node.block, DiagonalTaskBlock) else Dense(block)
    return *kronecker_factors(node.points), last


def _kronecker(first: Covariance, second: Covariance) -> Covariance:
    """A task block is square, so a rectangular one is padded with zeros, whose rows or columns are then left out."""
    block = second.to_dense()
    if capturing() or second.is_square:
        return Kronecker(first, (DiagonalTaskBlock if is_diagonal(second) else TaskBlock)(block))
    rows, columns = block.shape[-2:]
    size = max(rows, columns)
    padded = Kronecker(first, TaskBlock(torch.nn.functional.pad(block, (0, size - columns, 0, size - rows))))
    positions = (torch.arange(count * size, device=block.device).view(count, size) for count in first.matrix_shape)
    return padded.submatrix(*(p[:, :kept].flatten() for p, kept in zip(positions, (rows, columns), strict=True)))


class KroneckerProductLinearOperator(LinearOperator):
    """The Kronecker product ``first ⊗ others[0] ⊗ ...``.

    Args:
        first: ``[..., n, m]``. It stays lazy.
        *others: The further factors, which are evaluated.
    """

    _covary_has_form = _is(Kronecker, lambda node: not node.per_task)

    def __init__(self, first: Any, *others: Any) -> None:
        self.linear_ops = tuple(map(_lazy, (first, *others)))
        self._covary_node = reduce(_kronecker, map(as_covariance, self.linear_ops))

    def _covary_product(self, other: Any) -> Any:
        if not isinstance(other, Tensor) or other.dim() < 2 or other.shape[-2] != self.shape[-1] or not other.numel():
            return super()._covary_product(other)
        rhs = other
        for factor in self.linear_ops:  # each acts on the slowest index of the rows, which then becomes the fastest
            product = factor.matmul(rhs.unflatten(-2, (factor.shape[-1], -1)).flatten(-2))
            rhs = product.unflatten(-1, (-1, rhs.shape[-1])).transpose(-3, -2).flatten(-3, -2)
        return rhs

    def eigh(self) -> tuple[Tensor, Covariance]:
        """The products of the factors' eigenvalues, which are not sorted, and the product of their eigenvectors."""
        values, vectors = zip(*(factor.eigh() for factor in self.linear_ops), strict=True)
        return _outer(values), KroneckerProductLinearOperator(*vectors)


def _outer(vectors: Sequence[Tensor]) -> Tensor:
    return reduce(lambda a, b: (a.unsqueeze(-1) * b.unsqueeze(-2)).flatten(-2), vectors)


class KroneckerProductDiagLinearOperator(DiagLinearOperator):
    """The Kronecker product of diagonal matrices.

    Args:
        first: ``[..., n, n]``.
        *others: The further factors.
    """

    _covary_has_form = _is(Kronecker, is_diagonal)

    def __init__(self, first: Any, *others: Any) -> None:
        product = KroneckerProductLinearOperator(first, *others)
        super().__init__(product.diagonal())
        self.linear_ops, self._covary_node = product.linear_ops, product.as_node()


class BlockLinearOperator(LinearOperator):
    """The base of matrices made from a batch of t blocks.

    Args:
        base_linear_op: The blocks ``[..., t, n, m]``.
        block_dim: The batch dimension that holds them.
    """

    _covary_has_form = staticmethod(lambda node: isinstance(node, BlockDiagonal) or getattr(node, "per_task", False))
    _covary_join: Callable[[Covariance], Covariance]

    def __init__(self, base_linear_op: Any, block_dim: int = -3) -> None:
        blocks = as_covariance(base_linear_op)
        if blocks.dim() < 3:
            raise ShapeError(f"Blocks need a batch dimension, but these have shape {tuple(blocks.shape)}.")
        order = list(range(blocks.dim()))
        order.insert(len(order) - 3, order.pop(block_dim))
        self.base_linear_op = blocks.permute(order)
        self._covary_node = self._covary_join(self.base_linear_op)


class BlockDiagLinearOperator(BlockLinearOperator):
    """The block-diagonal matrix ``[..., t n, t m]`` of ``base_linear_op``'s t matrices along ``block_dim``."""

    _covary_has_form, _covary_join = _is(BlockDiagonal), staticmethod(BlockDiagonal)


class BlockInterleavedLinearOperator(BlockLinearOperator):
    """`BlockDiagLinearOperator` of ``base_linear_op`` along ``block_dim``, with row i of block a at ``i * t + a``."""

    _covary_has_form = _is(Kronecker, lambda node: node.per_task and isinstance(node.block, DiagonalTaskBlock))
    _covary_join = staticmethod(lambda blocks: BlockDiagonal(blocks).interleaved())


class SumBatchLinearOperator(BlockLinearOperator):
    """The sum ``[..., n, m]`` of ``base_linear_op``'s matrices along ``block_dim``."""

    _covary_join = staticmethod(lambda blocks: blocks.sum(-3))


class BatchRepeatLinearOperator(LinearOperator):
    """A batch of matrices, repeated as by ``Tensor.repeat``.

    Args:
        base_linear_op: The matrices ``[..., n, m]``.
        batch_repeat: The number of repetitions along each batch dimension.
    """

    def __init__(self, base_linear_op: Any, batch_repeat: Sequence[int] = (1,)) -> None:
        self.base_linear_op, self.batch_repeat = _lazy(base_linear_op), torch.Size(batch_repeat)
        counts = (*[1] * (self.base_linear_op.batch_dim - len(batch_repeat)), *batch_repeat)
        self._covary_node = as_covariance(base_linear_op).repeat(*counts, 1, 1)


class MatmulLinearOperator(LinearOperator):
    """The matrix product ``A B``. The factors are evaluated, and their product is not.

    Args:
        left_linear_op: ``A [..., n, k]``.
        right_linear_op: ``B [..., k, m]``.
    """

    def __init__(self, left_linear_op: Any, right_linear_op: Any) -> None:
        self.left_linear_op, self.right_linear_op = _lazy(left_linear_op), _lazy(right_linear_op)
        left, right = left_linear_op.to_dense(), right_linear_op.to_dense()
        if not capturing() and left.shape[-1] != right.shape[-2]:
            raise ShapeError(f"Matrices of shapes {tuple(left.shape)} and {tuple(right.shape)} cannot be multiplied.")
        self._covary_node = Formula(Pairs.inner, left, right.transpose(-1, -2))


class MulLinearOperator(LinearOperator):
    """The elementwise product of two matrices.

    Args:
        left_linear_op: ``[..., n, m]``.
        right_linear_op: ``[..., n, m]``.
    """

    def __init__(self, left_linear_op: Any, right_linear_op: Any) -> None:
        self.left_linear_op, self.right_linear_op = _lazy(left_linear_op), _lazy(right_linear_op)
        self._covary_node = as_covariance(left_linear_op) * right_linear_op


class ConstantMulLinearOperator(LinearOperator):
    """``c A``.

    Args:
        base_linear_op: ``A [..., n, m]``.
        constant: A number, or ``c [...]`` with one for each matrix of the batch.
    """

    _covary_has_form = _is(Product, lambda node: len(node.parts) == 2 and isinstance(node.parts[1], Constant))

    def __init__(self, base_linear_op: Any, constant: Any) -> None:
        self.base_linear_op, self._constant = _lazy(base_linear_op), constant
        scale = constant[..., None, None] if getattr(constant, "ndim", 0) else constant
        self._covary_node = as_covariance(base_linear_op) * scale


class SumLinearOperator(LinearOperator):
    """The sum of matrices. Solvers recognize a Kronecker product or a low-rank matrix plus a diagonal by themselves.

    Args:
        *linear_ops: The terms ``[..., n, m]``.
        **kwargs: Unused.
    """

    _covary_has_form = _is(Sum)

    def __init__(self, *linear_ops: Any, **kwargs: Any) -> None:
        self.linear_ops = tuple(map(_lazy, linear_ops))
        self._covary_node = reduce(Covariance.add, map(as_covariance, linear_ops))


class MaskedLinearOperator(LinearOperator):
    """The submatrix at the rows and columns whose mask is true.

    Args:
        base: ``[..., n, m]``.
        row_mask: Booleans ``[n]``.
        col_mask: Booleans ``[m]``.
    """

    def __init__(self, base: Any, row_mask: Tensor, col_mask: Tensor) -> None:
        self.base, self.row_mask, self.col_mask = _lazy(base), row_mask, col_mask
        self._covary_node = as_covariance(base).submatrix(*(m.nonzero().squeeze(-1) for m in (row_mask, col_mask)))


class InterpolatedLinearOperator(LinearOperator):
    """``W A V^T``, where each row of W and of V has a few weights. A is evaluated.

    Args:
        base_linear_op: ``A [..., p, q]``.
        left_interp_indices: The columns ``[..., n, k]`` of W's weights. By default W is the identity.
        left_interp_values: Those weights, ``[..., n, k]``. By default ones.
        right_interp_indices: The same for V.
        right_interp_values: The same for V.
    """

    def __init__(
        self,
        base_linear_op: Any,
        left_interp_indices: Tensor | None = None,
        left_interp_values: Tensor | None = None,
        right_interp_indices: Tensor | None = None,
        right_interp_values: Tensor | None = None,
    ) -> None:
        self.base_linear_op, base = _lazy(base_linear_op), base_linear_op.to_dense()
        self.left_interp_indices, self.left_interp_values = left_interp_indices, left_interp_values
        self.right_interp_indices, self.right_interp_values = right_interp_indices, right_interp_values
        left = _weights(left_interp_indices, left_interp_values, base.mT)
        self._covary_node = Formula(Pairs.inner, left @ base, _weights(right_interp_indices, right_interp_values, base))


def _weights(indices: Tensor | None, values: Tensor | None, like: Tensor) -> Tensor:
    """The dense interpolation matrix, with as many columns as ``like``."""
    if indices is None:
        return torch.eye(like.shape[-1], dtype=like.dtype, device=like.device)
    indices, values = torch.broadcast_tensors(indices, like.new_ones(()) if values is None else values.to(like))
    return like.new_zeros(*indices.shape[:-1], like.shape[-1]).scatter_add(-1, indices, values)


class CatLinearOperator(LinearOperator):
    """``torch.cat`` of matrices, which are evaluated.

    Args:
        *linear_ops: The matrices. Their shapes agree except along ``dim``.
        dim: The dimension to join along.
        output_device: Where to put the result. By default, with the inputs.
    """

    def __init__(self, *linear_ops: Any, dim: int = 0, output_device: Any = None) -> None:
        self.linear_ops, self.cat_dim = tuple(map(_lazy, linear_ops)), dim
        self._covary_node = Dense(torch.cat([part.to_dense() for part in linear_ops], dim).to(device=output_device))
