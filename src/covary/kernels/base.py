"""The base class of kernels, their sums and products, and the path from a call to a lazy covariance.

``Kernel.__call__`` selects the active features and calls `kernel_covariance`. That runs any hooks, and then either the
kernel's ``build_covariance`` or, if a subclass overrides ``forward``, wraps that in a node (`deferred_forward`).
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any, ClassVar, Self, TypeVar

import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from covary._runtime.capture import capturing, needs_plain_autograd
from covary._runtime.checks import require_one_device
from covary._runtime.overrides import (
    call_with_hooks,
    has_custom_call,
    has_hooks,
    is_built_in,
    is_overridden,
    refuse_overrides,
    refuse_uncalled,
    warn_of_unknown,
    warn_of_unused,
)
from covary._runtime.tensors import as_points, broadcast_shapes, exact_constant, feature_count, promoted
from covary.constraints import Interval
from covary.covariance import (
    Covariance,
    Pairs,
    Pairwise,
    Product,
    Sum,
    as_covariance,
    expansion_center,
    squared_distance,
)
from covary.covariance.provenance import select_columns
from covary.errors import ShapeError
from covary.kernels.deferred import PASSING_KEYWORDS, deferred_forward, passing_keywords
from covary.kernels.product_rule import (
    common_order,
    has_derivatives,
    product_with_derivatives,
    require_same_derivatives,
)
from covary.module import Constrained, Module
from covary.priors import Prior

# The feature count that each active_dims was last checked against. Checking again would sync a GPU at every step.
_CHECKED_ACTIVE_DIMS = WeakTensorKeyDictionary()
K = TypeVar("K", bound="Kernel")
_OVERRIDE_FORWARD = "Compute the covariance in a forward of your own instead."


class Kernel(Module):
    """The base of covariance functions ``k(x, x')``. A call gives a lazy matrix. ``+`` and ``*`` combine kernels.

    To write one, define `forward`. Set ``has_lengthscale = True`` to get a ``lengthscale``, and declare further
    hyperparameters with `covary.Constrained`. For a function of distance alone, derive from `StationaryKernel`.

    Args:
        ard_num_dims: The number of features d, to give each its own lengthscale.
        batch_shape: The shape of a batch of independent parameters.
        active_dims: The columns of the input that the kernel sees.
        lengthscale_prior: A prior on ``lengthscale``.
        lengthscale_constraint: Its constraint, by default positive.

    Examples:
        >>> import torch
        >>> import covary
        >>> class Brownian(covary.kernels.Kernel):
        ...     rate = covary.Constrained()
        ...
        ...     def __init__(self, **kwargs):
        ...         super().__init__(**kwargs)
        ...         self.register_constrained_parameter("rate", (*self.batch_shape, 1, 1))
        ...
        ...     def forward(self, x1, x2, **params):
        ...         return self.rate * torch.minimum(x1, x2.transpose(-1, -2))
        >>> kernel = Brownian().initialize(rate=2.0)
        >>> kernel(torch.tensor([1.0, 3.0])).to_dense().round().tolist()
        [[2.0, 2.0], [2.0, 6.0]]
    """

    has_lengthscale: ClassVar[bool] = False
    lengthscale = Constrained()
    """``[*batch, 1, d or 1]``, or None for a kernel without one."""

    active_dims: Tensor | None
    _covary_lazy_forward: ClassVar[bool] = False  # whether forward returns a lazy matrix, as it does in GPyTorch
    _covary_watcher: Callable[[Kernel, Tensor], None] | None = None  # lets `fit` see the features that reach a kernel

    def __init__(
        self,
        ard_num_dims: int | None = None,
        batch_shape: Sequence[int] | None = None,
        active_dims: Sequence[int] | Tensor | int | None = None,
        lengthscale_prior: Prior | None = None,
        lengthscale_constraint: Interval | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__()
        if isinstance(ard_num_dims, float):
            raise TypeError(
                f"ard_num_dims is a number of features, not {ard_num_dims}.\n"
                "To start from a lengthscale, set kernel.lengthscale after building the kernel."
            )
        warn_of_unknown(self, kwargs, "To give a hyperparameter a value, set its attribute after building the kernel.")
        if not self.has_lengthscale:
            given = {"lengthscale_prior": lengthscale_prior, "lengthscale_constraint": lengthscale_constraint}
            unused = [name for name, value in given.items() if value is not None]
            warn_of_unknown(self, unused, "It has no lengthscale. Give that to the kernel that has one.")
        self.ard_num_dims = ard_num_dims
        self._batch_shape = torch.Size(batch_shape or ())
        self.register_buffer(
            "active_dims", None if active_dims is None else torch.as_tensor(active_dims).long().clone()
        )
        if self.has_lengthscale:
            self.register_constrained_parameter(
                "lengthscale", ard_shape(self), lengthscale_prior, lengthscale_constraint
            )

    @property
    def batch_shape(self) -> torch.Size:
        """The batch shape of its parameters, broadcast with those of its sub-kernels."""
        inner = [kernel.batch_shape for kernel in self.sub_kernels()]
        return broadcast_shapes(self._batch_shape, *inner) if inner else self._batch_shape

    @batch_shape.setter
    def batch_shape(self, value: Sequence[int]) -> None:
        self._batch_shape = torch.Size(value)

    @property
    def dtype(self) -> torch.dtype:
        """The dtype of its parameters, or the default one if it has none."""
        return next((parameter.dtype for parameter in self.parameters()), torch.get_default_dtype())

    @property
    def device(self) -> torch.device | None:
        """The device of its parameters, or None if it has none."""
        return next((parameter.device for parameter in self.parameters()), None)

    @property
    def is_stationary(self) -> bool:
        """Whether it depends on ``x - x'`` alone. By default, whether it has a lengthscale."""
        return self.has_lengthscale

    def named_sub_kernels(self) -> Iterator[tuple[str, Kernel]]:
        """``(name, kernel)`` for every kernel inside this one, at any depth."""
        return ((name, m) for name, m in self.named_modules() if isinstance(m, Kernel) and m is not self)

    def sub_kernels(self) -> Iterator[Kernel]:
        """Every kernel inside this one, at any depth."""
        return (kernel for _, kernel in self.named_sub_kernels())

    def num_outputs_per_input(self, x1: Tensor, x2: Tensor) -> Any:
        """The rows of the covariance for each point of ``x1`` and ``x2``: 1, or the number of tasks or derivatives."""
        return 1

    # From a call to an expression.

    def __call__(
        self, x1: Tensor, x2: Tensor | None = None, diag: bool = False, last_dim_is_batch: bool = False, **params: Any
    ) -> Any:
        """The covariance between two sets of points.

        Args:
            x1: ``[..., n, d]``, or ``[n]`` for one feature.
            x2: ``[..., m, d]``, by default ``x1``.
            diag: Whether to return only ``k(x1_i, x2_i)``.
            last_dim_is_batch: Whether to apply the kernel to each feature alone, which gives ``[..., d, n, m]``.
            **params: Passed on to ``forward``.

        Returns:
            A lazy ``[..., n, m]`` matrix, or with ``diag`` a tensor ``[..., n]``.
        """
        left, right = active_features(self, x1), None if x2 is None or x2 is x1 else active_features(self, x2)
        if right is not None and not capturing():
            require_one_device({"x1": left, "x2": right})
            if left.shape[-1] != right.shape[-1] or (diag and left.shape[-2] != right.shape[-2]):
                needs = "rows and features" if diag else "features"
                raise ShapeError(
                    f"x1 and x2 must have as many {needs}, but are {tuple(left.shape)} and {tuple(right.shape)}."
                )
        require_features(self, left, self.ard_num_dims)
        if params and not capturing() and not PASSING_KEYWORDS.get() and not _may_read_keywords(self):
            warn_of_unused(self, params, "No built-in kernel takes further keywords in a call.")
        if last_dim_is_batch:
            params["last_dim_is_batch"] = True
        if params:
            covariance = passing_keywords(params, kernel_covariance, self, left, right, params)
        else:
            covariance = kernel_covariance(self, left, right, params)
        if diag:
            return covariance.diagonal()
        # An input, or a parameter without a transform, is held as it is, and the entries may be read outside no_grad.
        if not torch.is_grad_enabled() and not needs_plain_autograd() and covariance.requires_grad:
            return covariance.map_leaves(lambda leaf: leaf.detach() if leaf.requires_grad else leaf)
        return covariance

    def build_covariance(self, left: Tensor, right: Tensor | None, params: dict[str, Any]) -> Covariance:
        """The lazy covariance. Built-in kernels define this instead of ``forward``, so that solvers see its structure.

        Args:
            left: ``[..., n, d]``, after ``active_dims``.
            right: ``[..., m, d]``, or None for ``left`` itself.
            params: The keywords of the call, with ``last_dim_is_batch`` if that is True.
        """
        raise NotImplementedError(f"{type(self).__name__} must define forward(x1, x2, diag=False, **params).")

    def forward(
        self, x1: Tensor, x2: Tensor, diag: bool = False, last_dim_is_batch: bool = False, **params: Any
    ) -> Any:
        """The covariance's entries. A kernel of your own defines this, and may leave out the two flags.

        Args:
            x1: ``[..., n, d]``, after ``active_dims``.
            x2: ``[..., m, d]``.
            diag: Whether only the diagonal is needed. An override may ignore it.
            last_dim_is_batch: Whether to return a matrix for each feature, ``[..., d, n, m]``.
            **params: The further keywords of the call.

        Returns:
            ``[..., n, m]``, or ``[..., n]`` for the diagonal.
        """
        refuse_uncalled(self, _OVERRIDE_FORWARD)
        if last_dim_is_batch:
            params["last_dim_is_batch"] = True
        covariance = passing_keywords(params, self.build_covariance, x1, None if x2 is x1 else x2, params)
        return covariance.diagonal() if diag else covariance if self._covary_lazy_forward else covariance.to_dense()

    def covar_dist(
        self,
        x1: Tensor,
        x2: Tensor,
        diag: bool = False,
        last_dim_is_batch: bool = False,
        square_dist: bool = False,
        **params: Any,
    ) -> Tensor:
        """Euclidean distances ``[..., n, m]``, with finite gradients at zero.

        As in GPyTorch, equal points are 1e-15 apart, so that a kernel may divide by the distance. For tiny inputs that
        shrinks with them. Under a power below 0.5 it is not negligible: mask where the squared distance is zero.

        Args:
            x1: ``[..., n, d]``.
            x2: ``[..., m, d]``.
            diag: Whether to return only the ``[..., n]`` distances between matching rows.
            last_dim_is_batch: Whether to return the distances along each feature, ``[..., d, n, m]``.
            square_dist: Whether to return their squares.
        """
        left, right = promoted(*((features_as_batch(x1), features_as_batch(x2)) if last_dim_is_batch else (x1, x2)))
        unit = left.new_ones((1, 1)) if square_dist else _distance_unit(left, right)
        center = None if diag else expansion_center(right, unit, rough=not square_dist)
        squared = squared_distance(Pairs(left, right, matched=diag), unit, center)
        # Rounding can leave a square below zero. Clamping it directly would zero its gradient.
        found = squared - squared.detach().clamp_max(0) if square_dist else squared.clamp_min(1e-30).sqrt() * unit
        return found.squeeze(-1) if diag else found

    # Other kernels from this one.

    def __add__(self, other: Kernel) -> Kernel:
        return _flattened(AdditiveKernel, self, other)

    def __mul__(self, other: Kernel) -> Kernel:
        return _flattened(ProductKernel, self, other)

    def __rmul__(self, other: Kernel) -> Kernel:
        return _flattened(ProductKernel, other, self)

    def __getitem__(self, index: Any) -> Self:
        """A copy with the parameters of some members of the batch."""
        if not self.batch_shape:
            return self
        return _with_batch_members(self, torch.arange(self.batch_shape.numel()).view(self.batch_shape)[index])

    __iter__ = None  # an unbatched kernel answers every index, so iterating would never end

    def expand_batch(self, *sizes: Any) -> Self:
        """A copy whose parameters are repeated to fill the batch shape ``sizes``."""
        shape = sizes[0] if len(sizes) == 1 and isinstance(sizes[0], Sequence) else sizes
        return _with_batch_members(self, torch.arange(self.batch_shape.numel()).view(self.batch_shape).expand(shape))

    def _covary_batched_tensors(self) -> list[Tensor]:
        """The kernel's own tensors whose leading dimensions are its batch, which indexing must follow."""
        return list(self.parameters(recurse=False))

    def _covary_take_members(self, whole: torch.Size, members: Tensor) -> None:
        """Broadcast the kernel's own tensors to the batch ``whole``, and keep these of its members, in place."""
        for tensor in self._covary_batched_tensors():
            tail = tensor.shape[len(self._batch_shape) :]
            tensor.data = tensor.data.expand((*whole, *tail)).reshape(-1, *tail)[members.to(tensor.device)].clone()
            tensor.grad = None
        self._batch_shape = members.shape


def features_as_batch(tensor: Tensor) -> Tensor:
    """``[..., n, d]`` as ``[..., d, n, 1]``."""
    return tensor.transpose(-1, -2).unsqueeze(-1)


class _Combination(Kernel):
    _covary_lazy_forward = True
    _covary_node: ClassVar[type[Sum | Product]]

    def __init__(self, *kernels: Kernel) -> None:
        super().__init__()
        self.kernels: Any = torch.nn.ModuleList(kernels)

    @property
    def is_stationary(self) -> bool:
        return all(kernel.is_stationary for kernel in self.kernels)

    def num_outputs_per_input(self, x1: Tensor, x2: Tensor) -> Any:
        first = next(iter(self.kernels))
        return first.num_outputs_per_input(active_features(first, x1), active_features(first, x2))

    def build_covariance(self, left: Tensor, right: Tensor | None, params: dict[str, Any]) -> Covariance:
        return self._covary_node.of(*[as_covariance(kernel(left, right, **params)) for kernel in self.kernels])


class AdditiveKernel(_Combination):
    """``k = sum_i kernels[i]``, which ``a + b`` builds.

    Args:
        *kernels: The terms, each with its own ``active_dims``.

    Examples:
        >>> import torch
        >>> from covary.kernels import MaternKernel, RBFKernel
        >>> kernel = RBFKernel(active_dims=[0]) + MaternKernel(active_dims=[1])
        >>> kernel(torch.rand(3, 2), diag=True).round().tolist()
        [2.0, 2.0, 2.0]
    """

    _covary_node = Sum

    def build_covariance(self, left: Tensor, right: Tensor | None, params: dict[str, Any]) -> Covariance:
        if has_derivatives(self):
            require_same_derivatives(list(self.kernels), feature_count(left))
        return super().build_covariance(left, right, params)


class ProductKernel(_Combination):
    """``k = prod_i kernels[i]``, which ``a * b`` builds. Rows of derivatives follow the product rule.

    Args:
        *kernels: The factors, each with its own ``active_dims``.
    """

    _covary_node = Product

    def build_covariance(self, left: Tensor, right: Tensor | None, params: dict[str, Any]) -> Covariance:
        parts = list(self.kernels)
        if len(parts) < 2 or not has_derivatives(self):
            return super().build_covariance(left, right, params)
        rule = _ProductRule(parts, common_order(parts, feature_count(left)), self.training)
        return kernel_covariance(rule, left, right, params)


class _ProductRule(Kernel):
    """The covariance of ``f g`` and its derivatives, for independent f and g, by Leibniz's rule on each side."""

    def __init__(self, factors: list[Kernel], order: int, training: bool) -> None:
        super().__init__()
        self.factors, self.order, self.training = torch.nn.ModuleList(factors), order, training

    def num_outputs_per_input(self, x1: Tensor, x2: Tensor) -> int:
        first: Any = self.factors[0]
        return first.num_outputs_per_input(active_features(first, x1), active_features(first, x2))

    def forward(self, x1: Tensor, x2: Tensor, diag: bool = False, **params: Any) -> Tensor:  # type: ignore[override]
        outputs = int(self.num_outputs_per_input(x1, x2))
        return product_with_derivatives(self.factors, self.order, outputs, self.batch_shape, x1, x2, diag, params)


def _flattened(kind: type[_Combination], *kernels: Kernel) -> Kernel:
    """A sum or product of the kernels, in which ``(a + b) + c`` has three parts unless that would lose anything."""
    if not all(isinstance(kernel, Kernel) for kernel in kernels):
        raise TypeError("A kernel can only be combined with another kernel. ScaleKernel multiplies by a number.")

    def parts(kernel: Any) -> Iterable[Kernel]:
        is_plain = type(kernel) is kind and kernel.active_dims is None and not has_custom_call(kernel)
        return kernel.kernels if is_plain else (kernel,)

    return kind(*[part for kernel in kernels for part in parts(kernel)])


def ard_shape(kernel: Kernel) -> tuple[int, ...]:
    """``[*batch, 1, d or 1]``: the shape of a hyperparameter that has an entry for each feature under ARD."""
    return *kernel._batch_shape, 1, kernel.ard_num_dims or 1


def active_features(kernel: Kernel, x: Tensor) -> Tensor:
    """The columns of ``x`` that the kernel's ``active_dims`` selects, as ``[..., n, d]``."""
    x, active = as_points(x), kernel.active_dims
    if active is None:
        return x
    if not capturing() and (torch.compiler.is_compiling() or _CHECKED_ACTIVE_DIMS.get(active) != x.shape[-1]):
        if ((active >= x.shape[-1]) | (active < -x.shape[-1])).any():
            raise ShapeError(
                f"{type(kernel).__name__} has active_dims {active.cpu().tolist()}, but got {x.shape[-1]} features."
            )
        _CHECKED_ACTIVE_DIMS[active] = x.shape[-1]
    return select_columns(x, active.reshape(-1))


def require_features(kernel: Kernel, x: Tensor, count: int | None) -> None:
    """Raise `ShapeError` unless ``x`` has ``count`` features. None allows any number."""
    if count is not None and not capturing() and x.shape[-1] != count:
        raise ShapeError(f"{type(kernel).__name__} has ard_num_dims={count}, but got {x.shape[-1]} features.")


def _distance_unit(left: Tensor, right: Tensor) -> Tensor:
    """``[..., 1, 1]``: one, or the size of tiny points, whose distances would underflow or sink below the floor."""
    size = left.detach().abs().sum((-2, -1), keepdim=True) + right.detach().abs().sum((-2, -1), keepdim=True)
    if not size.is_floating_point():
        return torch.ones_like(size)
    # Points that are all at the origin have no size. They get the least floor whose square a kernel can divide by.
    least = exact_constant(1e-60 if size.dtype == torch.float64 else 2e-4, size)
    return torch.where(size < 1, torch.where(size < torch.finfo(size.dtype).tiny, least, size), 1)


def kernel_covariance(kernel: Kernel, left: Tensor, right: Tensor | None, params: dict[str, Any]) -> Covariance:
    """The kernel's lazy covariance over features that are already selected, with hooks and overrides applied."""
    if (watcher := kernel._covary_watcher) is not None:
        watcher(kernel, left)
    if "prediction_strategy" in kernel.__dict__ or hasattr(type(kernel), "prediction_strategy"):
        refuse_overrides(kernel, ["prediction_strategy"], "Remove it, and choose how to predict with solver=.")
    if not has_hooks(kernel):
        return _without_hooks(kernel, left, right, **params)
    sides = [left] if right is None else [left, right]
    return as_covariance(call_with_hooks(kernel, partial(_without_hooks, kernel), *sides, **params))


def _without_hooks(kernel: Kernel, left: Tensor, right: Tensor | None = None, /, **params: Any) -> Covariance:
    if is_overridden(kernel, "forward"):
        return deferred_forward(kernel, left, right, params)
    refuse_uncalled(kernel, _OVERRIDE_FORWARD)
    if type(kernel).forward is not Kernel.forward or is_overridden(kernel, "covar_dist"):
        return deferred_forward(kernel, left, right, params)
    return kernel.build_covariance(left, right, params)


def checked_leaf(kernel: Kernel, leaf: Pairwise, params: dict[str, Any]) -> Covariance:
    """A built-in kernel's leaf, checked, and split into one matrix for each feature if that was asked for."""
    require_features(kernel, leaf.left, None if kernel.ard_num_dims == 1 else kernel.ard_num_dims)
    require_one_device({"the inputs": leaf.left, "the kernel's parameters": leaf.tensors()[-1]})
    return leaf.map_tensors(features_as_batch) if params.get("last_dim_is_batch") else leaf


def _may_read_keywords(kernel: Kernel) -> bool:
    return any(not is_built_in(type(part)) or has_custom_call(part) for part in (kernel, *kernel.sub_kernels()))


def _with_batch_members(kernel: K, members: Tensor) -> K:
    """A copy whose batch holds the given members, numbered in row-major order."""
    result, whole = copy.deepcopy(kernel), kernel.batch_shape
    family: list[Kernel] = [result, *result.sub_kernels()]
    for part in family:
        part._covary_take_members(whole, members)
    return result


def require_all_features(kernel: Kernel, x: Tensor, params: dict[str, Any]) -> None:
    """The checks of a kernel that has no meaning for one feature at a time."""
    if params.get("last_dim_is_batch"):
        raise NotImplementedError(
            f"{type(kernel).__name__} cannot be split by feature with last_dim_is_batch.\n"
            "Make one kernel for each group of features with active_dims, and add or multiply them."
        )
    require_one_device({"the inputs": x, "the kernel's parameters": next(kernel.parameters(), x)})
