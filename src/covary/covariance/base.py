"""The protocol that every node meets, and the tensor-like interface written once on top of it."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from operator import methodcaller
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

# `a + b` is a Sum, which subclasses Covariance. So the subclasses are read from the package, at call time.
import covary.covariance as nodes
from covary._runtime.capture import capturing, static_shape
from covary._runtime.tensors import broadcast_shapes, cast, exact_constant, exact_product, promoted, widest_dtype
from covary.covariance.algebra import STRUCTURE_RULES, Algebra
from covary.covariance.batch_ops import Expansion, Fold
from covary.covariance.blocks import map_rows
from covary.covariance.indexing import index
from covary.errors import ShapeError

if TYPE_CHECKING:
    from covary.covariance.leaf import Leaf

Span = slice | Tensor
"""A choice of rows or columns: a slice, or a one-dimensional tensor of positions."""


class Covariance(Algebra):
    """A lazy ``[*batch, n, m]`` matrix: a node of an expression, which never changes once built.

    Each method that a tensor has too gives what the same call gives on ``to_dense()``, and stays lazy where it can.

    Inside covary, a kind of node is defined by six methods:

    - `compute_shape`, `compute_dense` and `compute_diagonal` evaluate it;
    - `submatrix` selects rows and columns without evaluating it;
    - `leaves` and `map_leaves` walk it. A `Leaf` has these two already, and lists its tensors instead.

    Everything else here follows from those. A node with structure may add `has_fast_matmul` and `fast_matmul`.

    Examples:
        >>> from covary.kernels import RBFKernel
        >>> matrix = (2 * RBFKernel()(torch.zeros(3, 1))).add_jitter(0.5)  # nothing is evaluated
        >>> matrix[:2, :2].to_dense().detach()
        tensor([[2.5000, 2.0000],
                [2.0000, 2.5000]])
    """

    # The protocol.

    @abstractmethod
    def compute_shape(self) -> torch.Size:
        """``[*batch, n, m]``. Callers read `shape`, which caches it."""

    @abstractmethod
    def compute_dense(self) -> Tensor:
        """The entries, in a shape that broadcasts to `shape`. `to_dense` adds the memory check and the broadcast."""

    @abstractmethod
    def compute_diagonal(self) -> Tensor:
        """The diagonal of a square node, in a shape that broadcasts to ``shape[:-1]``."""

    @abstractmethod
    def submatrix(self, rows: Span, columns: Span) -> Covariance:
        """``self[..., rows, :][..., columns]``. Passing one span for both says that the result is symmetric."""

    @abstractmethod
    def leaves(self) -> Iterator[Leaf]:
        """The leaves, left to right."""

    @abstractmethod
    def map_leaves(self, change: Callable[[Leaf], Covariance]) -> Covariance:
        """The same expression with each leaf replaced by ``change(leaf)``, called left to right."""

    def has_fast_matmul(self) -> bool:
        """Whether `fast_matmul` exists and is cheaper than evaluating the entries."""
        return False

    def fast_matmul(self, other: Tensor) -> Tensor:
        """The product with ``other [..., m, k]``, by structure. `matmul` calls it only if `has_fast_matmul`."""
        raise NotImplementedError

    def as_node(self) -> Covariance:
        """What stands for it in an expression. Only the classes of `covary.operators` are not nodes themselves."""
        return self

    def rescaled(self, rows: Tensor, columns: Tensor) -> Covariance:
        """``diag(rows) K diag(columns)``, for ``[..., n]`` and ``[..., m]``."""
        return self * nodes.Formula(nodes.Pairs.inner, rows.unsqueeze(-1), columns.unsqueeze(-1))

    # An expression as a function of its tensors.

    def tensors(self) -> list[Tensor]:
        """Every tensor that the entries depend on, leaf by leaf."""
        return [tensor for leaf in self.leaves() for tensor in leaf.tensors()]

    def map_tensors(self, change: Callable[[Tensor], Tensor]) -> Covariance:
        """The same expression over changed tensors, visited in the order of `tensors`."""
        return self.map_leaves(lambda leaf: leaf.map_tensors(change))

    def with_tensors(self, tensors: Sequence[Tensor]) -> Covariance:
        """The same expression with these in place of its `tensors`."""
        remaining = iter(tensors)
        return self.map_tensors(lambda _: next(remaining))

    def first_tensor(self) -> Tensor:
        """A tensor on this matrix's device."""
        return next(self.leaves()).tensors()[0]

    def zero_scalar(self) -> Tensor:
        """A scalar zero with this matrix's dtype and device."""
        return self.first_tensor().new_zeros((), dtype=self.dtype)

    def prepared(self) -> Covariance:
        """The same matrix, with what its submatrices share computed once, such as the center for distances."""
        return self.map_leaves(lambda leaf: leaf.prepared())

    # Description.

    _shape: torch.Size | None = None

    @property
    def shape(self) -> torch.Size:
        if self._shape is None:
            self._shape = self.compute_shape()
        return self._shape

    @property
    def dtype(self) -> torch.dtype:
        return widest_dtype(*[leaf.dtype for leaf in self.leaves()])

    @property
    def device(self) -> torch.device:
        return self.first_tensor().device

    @property
    def requires_grad(self) -> bool:
        return any(leaf.requires_grad for leaf in self.leaves())

    @property
    def batch_shape(self) -> torch.Size:
        return self.shape[:-2]

    @property
    def batch_dim(self) -> int:
        return self.dim() - 2

    @property
    def matrix_shape(self) -> torch.Size:
        return self.shape[-2:]

    @property
    def is_square(self) -> bool:
        return self.shape[-1] == self.shape[-2]

    def dim(self) -> int:
        return len(self.shape)

    ndimension = dim
    ndim = property(dim)

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    def numel(self) -> int:
        return self.shape.numel()

    def __len__(self) -> int:
        return self.shape[0]

    def __repr__(self) -> str:
        return f"<{type(self).__name__} covariance of shape {tuple(self.shape)}>"

    # Evaluation.

    def to_dense(self) -> Tensor:
        """The entries ``[*batch, n, m]``. It raises before allocating if they cannot fit in memory."""
        return self.to_dense_checked(0, 0)

    def to_dense_checked(self, copies: float, copies_with_gradient: float) -> Tensor:
        nodes.require_dense_memory(self, copies, copies_with_gradient)
        return _filled(self.compute_dense(), self.shape)

    evaluate = to_dense

    def evaluate_kernel(self) -> Covariance:
        return self

    def numpy(self) -> Any:
        return self.to_dense().detach().cpu().numpy()

    def diagonal(self, offset: int = 0, dim1: int = -2, dim2: int = -1) -> Tensor:
        """As ``Tensor.diagonal``, but of the last two dimensions by default. That evaluates no other entry."""
        shape = self.shape
        rank = len(shape)
        if offset or {dim1 % rank, dim2 % rank} != {rank - 2, rank - 1}:
            return self.to_dense().diagonal(offset, dim1, dim2)
        if not capturing() and shape[-1] != shape[-2]:
            square = slice(min(shape[-2:]))
            return self.submatrix(square, square).diagonal()
        return _filled(self.compute_diagonal(), shape[:-1])

    def __getitem__(self, key: Any) -> Any:
        return index(self, key)

    # Conversion.

    def to(self, *args: Any, **kwargs: Any) -> Covariance:
        # Casting a scalar to find these out would have Apple's GPU widen it.
        device, dtype, _, _ = torch._C._nn._parse_to(*args, **kwargs)
        target = self.zero_scalar().new_zeros((), device=device, dtype=dtype)
        return self.map_leaves(lambda leaf: leaf.converted_like(target))

    def double(self) -> Covariance:
        return self.to(torch.float64)

    def cpu(self) -> Covariance:
        return self.to("cpu")

    def cuda(self, device: int | None = None) -> Covariance:
        return self.to(torch.device("cuda", device))  # type: ignore[arg-type]

    def detach(self) -> Covariance:
        return self.map_leaves(lambda leaf: leaf.detach())

    def requires_grad_(self, val: bool = True) -> Covariance:
        for tensor in self.tensors():
            if tensor.is_leaf and tensor.is_floating_point():
                tensor.requires_grad_(val)
        return self

    def clone(self) -> Covariance:
        return self.map_tensors(Tensor.clone)

    # Batch operations. They act on what the node evaluates to, because a kernel's parameters have batches too.

    def with_batch_op(self, operation: Callable[[Tensor], Tensor]) -> Covariance:
        """Apply, lazily, a function of the dense matrix that touches only its batch dimensions."""
        return nodes.Rearranged(self, operation)

    def _axis(self, dim: int, extra: int = 0) -> int:
        """A dimension counted from the end."""
        rank = self.dim() + extra
        if not -rank <= dim < rank:
            raise IndexError(f"Dimension {dim} is out of range for a covariance of shape {tuple(self.shape)}.")
        return dim % rank - rank

    @property
    def mT(self) -> Covariance:
        return self.map_leaves(lambda leaf: leaf.mT)

    def t(self) -> Covariance:
        return self.permute(1, 0)

    T = property(t)

    def permute(self, *dims: Any) -> Covariance:
        axes = [self._axis(dim) for dim in _listed(dims)]
        if sorted(axes) != list(range(-self.dim(), 0)):
            raise ShapeError(f"{_listed(dims)} is not an order of the dimensions of shape {tuple(self.shape)}.")
        if min(axes[-2:]) < -2:
            return nodes.Dense(self.to_dense().permute(axes))
        matrix = self if axes[-1] == -1 else self.mT
        return (
            matrix
            if axes[:-2] == sorted(axes[:-2])
            else matrix.with_batch_op(methodcaller("permute", *axes[:-2], -2, -1))
        )

    def _permute_batch(self, *dims: int) -> Covariance:
        return self.permute(*(dim % len(dims) for dim in dims), -2, -1)

    def transpose(self, dim0: int, dim1: int) -> Covariance:
        order = list(range(self.dim()))
        first, second = self._axis(dim0), self._axis(dim1)
        order[first], order[second] = order[second], order[first]
        return self.permute(order)

    def expand(self, *sizes: Any) -> Covariance:
        *batch, rows, columns = _listed(sizes)
        if capturing() or (rows in (-1, self.shape[-2]) and columns in (-1, self.shape[-1])):
            return self.with_batch_op(Expansion(batch))
        return nodes.Dense(self.to_dense().expand(*batch, rows, columns))

    def repeat(self, *sizes: Any) -> Covariance:
        counts = _listed(sizes)
        return (
            self.with_batch_op(methodcaller("repeat", *counts))
            if counts[-2:] == [1, 1]
            else nodes.Dense(self.to_dense().repeat(counts))
        )

    def reshape(self, *sizes: Any) -> Any:
        shape = torch.empty(self.shape, device="meta").reshape(*sizes).shape
        if shape[-2:] != self.matrix_shape:
            return self.to_dense().reshape(shape)
        return self.with_batch_op(partial(_with_batch, batch=shape[:-2]))

    def unsqueeze(self, dim: int) -> Covariance:
        axis = self._axis(dim, extra=1)
        return (
            self.with_batch_op(methodcaller("unsqueeze", axis))
            if axis < -2
            else nodes.Dense(self.to_dense().unsqueeze(axis))
        )

    def squeeze(self, dim: int | None = None) -> Any:
        if dim is None:
            return self.reshape([size for size in self.shape if size != 1])
        axis = self._axis(dim)
        if self.shape[axis] != 1:
            return self
        return self.with_batch_op(methodcaller("squeeze", axis)) if axis < -2 else self.to_dense().squeeze(axis)

    def _reduced(self, method: str, dim: Any, keepdim: bool) -> Any:
        if isinstance(dim, int) and self._axis(dim) < -2:
            return self.with_batch_op(Fold(method, self._axis(dim), keepdim))
        return getattr(self.to_dense(), method)(*(() if dim is None else (dim, keepdim)))

    def sum(self, dim: int | Sequence[int] | None = None, keepdim: bool = False) -> Any:
        return self._reduced("sum", dim, keepdim)

    def prod(self, dim: int | None = None, keepdim: bool = False) -> Any:
        return self._reduced("prod", dim, keepdim)

    # Arithmetic.

    def _operands(self, other: Any) -> tuple[Covariance, Covariance]:
        """Both sides of an elementwise operation as nodes with the same rows and columns."""
        if not hasattr(other, "to_dense"):
            like = self.zero_scalar()
            other = like + exact_constant(other, like) if isinstance(other, int | float) else like.new_tensor(other)
        if isinstance(other, Tensor):
            if all(size == 1 for size in static_shape(other)[-2:]):
                other = other if other.dim() else other.to(self.dtype)
                return self, nodes.Constant(other if other.dim() > 1 else other.reshape(1, 1))
            other = other.expand(*other.shape[:-2], *broadcast_shapes(other.shape[-2:], self.matrix_shape))
        other = as_covariance(other)
        if capturing() or self.shape == other.shape or isinstance(other, nodes.Constant):
            return self, other
        if broadcast_shapes(self.shape, other.shape)[-2:] == self.matrix_shape == other.matrix_shape:
            return self, other
        first, second = torch.broadcast_tensors(self.to_dense(), other.to_dense())
        return nodes.Dense(first), nodes.Dense(second)

    def add(self, other: Any, alpha: Any = None) -> Covariance:
        return nodes.Sum.of(*self._operands(other if alpha is None else other * alpha))

    def sub(self, other: Any, alpha: Any = 1) -> Covariance:
        return self.add(other, alpha=-alpha)

    def mul(self, other: Any) -> Covariance:
        return nodes.Product.of(*self._operands(other))

    def div(self, other: Any) -> Covariance:
        return self.mul(1 / (other.to_dense() if hasattr(other, "to_dense") else other))

    __add__ = __radd__ = add
    __sub__ = sub
    __mul__ = __rmul__ = mul
    __truediv__ = div

    def __neg__(self) -> Covariance:
        return self.mul(-1)

    def __rsub__(self, other: Any) -> Covariance:
        return (-self).add(other)

    def __rtruediv__(self, other: Any) -> Tensor:
        return other / self.to_dense()

    def __pow__(self, exponent: Any) -> Tensor:
        return self.to_dense() ** exponent

    def add_diagonal(self, diag: Tensor) -> Covariance:
        """Add a scalar, a ``[..., 1]`` or a ``[..., n]`` tensor to the diagonal."""
        self.require_square("add_diagonal")
        diag = diag if diag.dim() else diag.to(self.dtype)
        return self.add(nodes.Diagonal(diag.expand(*diag.shape[:-1], self.shape[-1])))

    def add_jitter(self, jitter_val: Any = 1e-3) -> Covariance:
        """``K + jitter_val I``."""
        like = self.zero_scalar()
        return self.add_diagonal(
            like + (jitter_val if isinstance(jitter_val, Tensor) else exact_constant(jitter_val, like))
        )

    def matmul(self, other: Any) -> Any:
        """``K @ other`` for ``[..., m, k]`` or ``[m]``, by structure or in blocks. Lazy only if ``other`` is."""
        if not isinstance(other, Tensor):
            right = as_covariance(other)
            if not capturing() and self.shape[-1] == right.shape[-2]:
                if isinstance(self, nodes.Diagonal):
                    return right.rescaled(self.tensor, self.tensor.new_ones(right.shape[-1]))
                if isinstance(right, nodes.Diagonal):
                    return self.rescaled(right.tensor.new_ones(self.shape[-2]), right.tensor)
            return nodes.Dense(self.matmul(right.to_dense()))
        if other.dim() == 1:
            return self.matmul(other.unsqueeze(-1)).squeeze(-1)
        if not capturing() and self.has_fast_matmul() and other.shape[-2] == self.shape[-1] and other.numel():
            return self.fast_matmul(cast(other, widest_dtype(self.dtype, other.dtype)))
        return map_rows(self, _matmul, other)

    def rmatmul(self, other: Tensor) -> Tensor:
        """``other @ K``, for ``other [..., k, n]`` or ``[n]``."""
        return self.mT.matmul(other) if other.dim() == 1 else self.mT.matmul(other.transpose(-1, -2)).transpose(-1, -2)

    __matmul__ = matmul
    __rmatmul__ = rmatmul

    # Torch's own functions, and operators with a tensor on the left.

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any:
            """Any other method of a tensor that changes nothing, on the dense matrix."""
            if name.startswith("_") or name.endswith("_") or not callable(getattr(Tensor, name, None)):
                raise AttributeError(f"A lazy covariance has no attribute {name!r}.")
            return getattr(self.to_dense(), name)

    __array_ufunc__ = None  # makes NumPy scalars defer to __rmul__

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        name = func.__name__.strip("_")
        if not kwargs and args and isinstance(args[0], Covariance) and name in _LAZY_FUNCTIONS:
            return getattr(args[0], name)(*args[1:])
        if not kwargs and len(args) == 2 and func.__name__ in _REFLECTED:
            return getattr(args[1], f"__r{name}__")(args[0])
        if not kwargs and func in (torch.linalg.solve, torch.logdet) and _is_solved_by_structure(*args):
            return args[0].solve(args[1]) if len(args) == 2 else args[0].logdet()
        args, kwargs = tree_map_only(Covariance, Covariance.to_dense, (args, kwargs or {}))
        return func(*args, **kwargs)

    def float(self) -> Covariance:  # last, because it hides the built-in from the annotations after it
        return self.to(torch.float32)


_LAZY_FUNCTIONS = {"add", "sub", "mul", "div", "exp", "log", "matmul", "permute", "transpose", "unsqueeze"}
_REFLECTED = {name for op in ("add", "sub", "mul", "matmul") for name in (op, f"__{op}__")}


def _is_solved_by_structure(matrix: Any, rhs: Any = None) -> bool:
    """Torch's functions take any square matrix, and only a sum that has a solver is known to be symmetric."""
    if capturing() or not isinstance(matrix, Covariance) or not isinstance(node := matrix.as_node(), nodes.Sum):
        return False
    if rhs is not None and (not isinstance(rhs, Tensor) or (rhs.dim() > 1 and rhs.shape == node.shape[:-1])):
        return False  # torch reads the last as a batch of vectors
    return node.is_square and any(rule(node) is not None for rule in STRUCTURE_RULES)


def as_covariance(matrix: Any) -> Covariance:
    """A node from a node, a ``[..., n, m]`` tensor, or anything else with ``to_dense()``."""
    if isinstance(matrix, Covariance):
        return matrix.as_node()
    if not hasattr(matrix, "to_dense"):
        raise TypeError(f"A covariance must be a tensor or have to_dense(), and {type(matrix).__name__} has neither.")
    dense = matrix if isinstance(matrix, Tensor) and matrix.layout == torch.strided else matrix.to_dense()
    if dense.dim() < 2:
        raise ShapeError(f"A covariance needs at least two dimensions, but this one has shape {tuple(dense.shape)}.")
    return nodes.Dense(dense)


def _matmul(left: Tensor, right: Tensor) -> Tensor:
    return exact_product(*promoted(left, right))


def _filled(tensor: Tensor, shape: torch.Size) -> Tensor:
    """The tensor broadcast to ``shape``, with memory of its own for each entry."""
    if capturing():
        return tensor.expand(shape)
    return tensor if tensor.shape == shape else tensor.expand(shape).contiguous()


def _listed(sizes: tuple[Any, ...]) -> list[int]:
    return list(sizes[0] if len(sizes) == 1 and isinstance(sizes[0], Sequence) else sizes)


def _with_batch(tensor: Tensor, batch: torch.Size) -> Tensor:
    return tensor.reshape(*batch, *tensor.shape[-2:])
