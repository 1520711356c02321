"""The base class of kernels: feature selection, batches, and the way from a call to a covariance expression."""

from __future__ import annotations

import copy
import inspect
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from functools import lru_cache, partial
from typing import Any, ClassVar, Self

import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

import covary.kernels as kernels
from covary import settings
from covary._runtime.binding import Snapshot, module_tensors, with_module_tensors
from covary._runtime.capture import capturing, needs_plain_autograd
from covary._runtime.checks import require_one_device
from covary._runtime.overrides import (
    call_with_hooks,
    has_custom_call,
    has_hooks,
    is_built_in,
    is_overridden,
    refuse_overrides,
    warn_of_unknown,
    warn_of_unused,
)
from covary._runtime.tensors import as_points, broadcast_shapes, promoted
from covary.constraints import Interval
from covary.covariance import Covariance, KernelCall, Pairs, Pairwise, as_covariance, expansion_center, squared_distance
from covary.covariance.provenance import select_columns
from covary.errors import ShapeError
from covary.module import Constrained, Module
from covary.priors import Prior

# A number of features that each active_dims is known to fit. Looking again would stall a GPU at every step.
_FITTING = WeakTensorKeyDictionary()
# Whether a kernel further out has taken responsibility for the keywords that it passes to its parts.
_PASSING_KEYWORDS: ContextVar[bool] = ContextVar("covary.kernels.keywords", default=False)
_OVERRIDE_FORWARD = "Compute the covariance in a forward of your own instead."


class Kernel(Module):
    """The base of covariance functions.

    To write one, define ``forward(x1, x2, diag=False, **params)``: from ``[..., n, d]`` and ``[..., m, d]`` to
    ``[..., n, m]``, or to ``[..., n]`` if ``diag`` (which it may ignore). Set ``has_lengthscale = True`` to get one.

    Args:
        ard_num_dims: The number of features, to give each its own lengthscale.
        batch_shape: The shape of a batch of independent parameters.
        active_dims: The columns of the input that the kernel sees.
        lengthscale_prior, lengthscale_constraint: By default none, and positive.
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
                "lengthscale", self._per_feature(), lengthscale_prior, lengthscale_constraint
            )

    def _per_feature(self) -> tuple[int, ...]:
        return *self._batch_shape, 1, self.ard_num_dims or 1

    @property
    def batch_shape(self) -> torch.Size:
        return broadcast_shapes(self._batch_shape, *[kernel.batch_shape for kernel in self.sub_kernels()])

    @batch_shape.setter
    def batch_shape(self, value: Sequence[int]) -> None:
        self._batch_shape = torch.Size(value)

    @property
    def dtype(self) -> torch.dtype:
        return next((parameter.dtype for parameter in self.parameters()), torch.get_default_dtype())

    @property
    def device(self) -> torch.device | None:
        return next((parameter.device for parameter in self.parameters()), None)

    @property
    def is_stationary(self) -> bool:
        return self.has_lengthscale

    def named_sub_kernels(self) -> Iterator[tuple[str, Kernel]]:
        return ((name, m) for name, m in self.named_modules() if isinstance(m, Kernel) and m is not self)

    def sub_kernels(self) -> Iterator[Kernel]:
        return (kernel for _, kernel in self.named_sub_kernels())

    def num_outputs_per_input(self, x1: Tensor, x2: Tensor) -> Any:
        return 1

    # From a call to an expression.

    def __call__(
        self, x1: Tensor, x2: Tensor | None = None, diag: bool = False, last_dim_is_batch: bool = False, **params: Any
    ) -> Any:
        """The lazy ``[..., n, m]`` covariance between two sets of points, or its ``[..., n]`` diagonal as a tensor."""
        left, right = self._selected(x1), None if x2 is None or x2 is x1 else self._selected(x2)
        if right is not None and not capturing():
            require_one_device({"x1": left, "x2": right})
            if left.shape[-1] != right.shape[-1] or (diag and left.shape[-2] != right.shape[-2]):
                needs = "rows and features" if diag else "features"
                raise ShapeError(
                    f"x1 and x2 must have as many {needs}, but are {tuple(left.shape)} and {tuple(right.shape)}."
                )
        self._require_features(left, self.ard_num_dims)
        if params and not capturing() and not _PASSING_KEYWORDS.get() and not self._may_read_keywords():
            warn_of_unused(self, params, "No built-in kernel takes further keywords in a call.")
        if last_dim_is_batch:
            params["last_dim_is_batch"] = True
        covariance = _passing(params, self._covary_covariance, left, right, params)
        return covariance.diagonal() if diag else covariance

    def _may_read_keywords(self) -> bool:
        return any(not is_built_in(type(part)) or has_custom_call(part) for part in (self, *self.sub_kernels()))

    def _require_features(self, x: Tensor, count: int | None) -> None:
        if count is not None and not capturing() and x.shape[-1] != count:
            raise ShapeError(f"{type(self).__name__} has ard_num_dims={count}, but got {x.shape[-1]} features.")

    def _selected(self, x: Tensor) -> Tensor:
        x, active = as_points(x), self.active_dims
        if active is None:
            return x
        if not capturing() and (torch.compiler.is_compiling() or _FITTING.get(active) != x.shape[-1]):
            if ((active >= x.shape[-1]) | (active < -x.shape[-1])).any():
                raise ShapeError(
                    f"{type(self).__name__} has active_dims {active.cpu().tolist()}, but got {x.shape[-1]} features."
                )
            _FITTING[active] = x.shape[-1]
        return select_columns(x, active.reshape(-1))

    def _covary_covariance(self, left: Tensor, right: Tensor | None, params: dict[str, Any]) -> Covariance:
        """The expression over selected features. What a subclass overrides has the last word."""
        if self._covary_watcher is not None:
            self._covary_watcher(self, left)
        if "prediction_strategy" in self.__dict__ or hasattr(type(self), "prediction_strategy"):
            refuse_overrides(self, ["prediction_strategy"], "Remove it, and choose how to predict with solver=.")
        if not has_hooks(self):
            return self._unhooked(left, right, **params)
        sides = [left] if right is None else [left, right]
        return as_covariance(call_with_hooks(self, self._unhooked, *sides, **params))

    def _unhooked(self, left: Tensor, right: Tensor | None = None, /, **params: Any) -> Covariance:
        if is_overridden(self, "forward"):
            return self._deferred_call(left, right, params)
        refuse_overrides(self, self._covary_uncalled, _OVERRIDE_FORWARD)
        if type(self).forward is not Kernel.forward or is_overridden(self, "covar_dist"):
            return self._deferred_call(left, right, params)
        return self.build_covariance(left, right, params)

    def build_covariance(self, left: Tensor, right: Tensor | None, params: dict[str, Any]) -> Covariance:
        """What a built-in kernel defines instead of ``forward``."""
        raise NotImplementedError(f"{type(self).__name__} must define forward(x1, x2, diag=False, **params).")

    def forward(
        self, x1: Tensor, x2: Tensor, diag: bool = False, last_dim_is_batch: bool = False, **params: Any
    ) -> Any:
        refuse_overrides(self, self._covary_uncalled, _OVERRIDE_FORWARD)
        if last_dim_is_batch:
            params["last_dim_is_batch"] = True
        covariance = _passing(params, self.build_covariance, x1, None if x2 is x1 else x2, params)
        return covariance.diagonal() if diag else covariance if self._covary_lazy_forward else covariance.to_dense()

    def _finished(self, leaf: Pairwise, params: dict[str, Any]) -> Covariance:
        """A built-in kernel's leaf, checked, and split into one matrix for each feature if that was asked for."""
        self._require_features(leaf.left, None if self.ard_num_dims == 1 else self.ard_num_dims)
        require_one_device({"the inputs": leaf.left, "the kernel's parameters": leaf.tensors()[-1]})
        return leaf.map_tensors(_by_feature) if params.get("last_dim_is_batch") else leaf

    def _deferred_call(self, left: Tensor, right: Tensor | None, params: dict[str, Any]) -> Covariance:
        held, columns = module_tensors(self), left if right is None else right
        dtypes = [tensor.dtype for tensor in (left, columns, *self.parameters()) if tensor.is_floating_point()]
        outputs = self.num_outputs_per_input(left, columns)
        # A prediction is read later, and must not change if the kernel does in between.
        kept = None if self.training or needs_plain_autograd() else _KeptKernel(self, held)
        return KernelCall(
            partial(_call_forward, self, params, kept),
            left,
            right,
            *(held if kept is None else kept.copies),
            name=type(self).__name__,
            batch=self.batch_shape,
            outputs=outputs if isinstance(outputs, tuple) else (outputs, outputs),
            split=params.get("last_dim_is_batch", False),
            result=max(dtypes, key=lambda dtype: dtype.itemsize, default=torch.get_default_dtype()),
        )

    def covar_dist(
        self,
        x1: Tensor,
        x2: Tensor,
        diag: bool = False,
        last_dim_is_batch: bool = False,
        square_dist: bool = False,
        **params: Any,
    ) -> Tensor:
        """Euclidean distances ``[..., n, m]``, or ``[..., n]`` if ``diag``, with finite gradients at zero."""
        left, right = promoted(*((_by_feature(x1), _by_feature(x2)) if last_dim_is_batch else (x1, x2)))
        unit = left.new_ones((1, 1))
        centre = None if diag else expansion_center(right, unit, rough=not square_dist)
        squared = squared_distance(Pairs(left, right, matched=diag), unit, centre)
        squared = squared.squeeze(-1) if diag else squared
        # Lifting what rounding left below zero must not cut off its derivatives.
        return squared - squared.detach().clamp_max(0) if square_dist else squared.clamp_min(1e-30).sqrt()

    # Other kernels from this one.

    def __add__(self, other: Kernel) -> Kernel:
        return kernels.AdditiveKernel._of(self, other)

    def __mul__(self, other: Kernel) -> Kernel:
        return kernels.ProductKernel._of(self, other)

    def __rmul__(self, other: Kernel) -> Kernel:
        return kernels.ProductKernel._of(other, self)

    def __getitem__(self, index: Any) -> Self:
        """A copy with the parameters of some members of the batch."""
        if not self.batch_shape:
            return self
        return self._rebatched(torch.arange(self.batch_shape.numel()).view(self.batch_shape)[index])

    __iter__ = None  # an unbatched kernel answers every index, so iterating would never end

    def expand_batch(self, *sizes: Any) -> Self:
        """A copy whose parameters are repeated to fill a larger batch shape."""
        shape = sizes[0] if len(sizes) == 1 and isinstance(sizes[0], Sequence) else sizes
        return self._rebatched(torch.arange(self.batch_shape.numel()).view(self.batch_shape).expand(shape))

    def _covary_batched_tensors(self) -> list[Tensor]:
        """Its own tensors that start with its batch dimensions."""
        return list(self.parameters(recurse=False))

    def _rebatched(self, members: Tensor) -> Self:
        """A copy whose batch holds the given members, numbered in row-major order."""
        result, whole = copy.deepcopy(self), self.batch_shape
        family: list[Kernel] = [result, *result.sub_kernels()]
        for kernel in family:
            for parameter in kernel._covary_batched_tensors():
                tail = parameter.shape[len(kernel._batch_shape) :]
                parameter.data = (
                    parameter.data.expand((*whole, *tail)).reshape(-1, *tail)[members.to(parameter.device)].clone()
                )
                parameter.grad = None
            kernel._batch_shape = members.shape
        return result


def _by_feature(tensor: Tensor) -> Tensor:
    return tensor.transpose(-1, -2).unsqueeze(-1)


def _passing(params: dict[str, Any], function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call a function that hands ``params`` on to other kernels, which need not all read them."""
    if not params or capturing() or torch.compiler.is_compiling():
        return function(*args, **kwargs)
    token = _PASSING_KEYWORDS.set(True)
    try:
        return function(*args, **kwargs)
    finally:
        _PASSING_KEYWORDS.reset(token)


@lru_cache(maxsize=256)
def _accepts_diag(forward: Callable[..., Any]) -> bool:
    parameters = inspect.signature(forward).parameters
    return "diag" in parameters or any(p.kind is p.VAR_KEYWORD for p in parameters.values())


class _KeptKernel:
    """A kernel and the settings as they are now, with copies of its tensors."""

    def __init__(self, kernel: Kernel, held: list[Tensor]) -> None:
        self.kernel, self.held, self.copies = kernel, held, [tensor.clone() for tensor in held]
        self.snapshot, self.settings = Snapshot(kernel), settings.snapshot()

    def holding(self, tensors: Sequence[Tensor]) -> Kernel:
        # While nothing has changed, run the kernel itself, which may want to store something on itself.
        unchanged = self.snapshot.is_current() and all(
            given is copy and copy.dtype == now.dtype and copy.device == now.device and torch.equal(copy, now)
            for given, copy, now in zip(tensors, self.copies, self.held, strict=True)
        )
        return self.kernel if unchanged else self.snapshot.rebuild(dict(zip(map(id, self.held), tensors, strict=True)))


def _call_forward(
    kernel: Kernel,
    params: dict[str, Any],
    kept: _KeptKernel | None,
    left: Tensor,
    right: Tensor,
    diag: bool,
    *held: Tensor,
) -> Any:
    if kept is None:
        return _run_forward(with_module_tensors(kernel, held), params, left, right, diag)
    with settings.restored(kept.settings):
        return _run_forward(kept.holding(held), params, left, right, diag)


def _run_forward(kernel: Kernel, params: dict[str, Any], left: Tensor, right: Tensor, diag: bool) -> Any:
    forward = kernel.forward
    # A function that was patched onto one kernel stays out of the cache, which would keep that kernel alive.
    accepts = (
        _accepts_diag.__wrapped__(forward) if "forward" in kernel.__dict__ else _accepts_diag(type(kernel).forward)
    )
    found = _passing(params, forward, left, right, **({"diag": diag} if accepts else {}), **params)
    split = params.get("last_dim_is_batch") and not diag and not capturing() and left.shape[-1] > 1
    # One matrix would broadcast, and so count once for every feature.
    if split and (len(found.shape) <= left.dim() or found.shape[-3] != left.shape[-1]):
        raise NotImplementedError(
            f"{type(kernel).__name__}.forward ignores last_dim_is_batch, which asks for a matrix for each feature.\n"
            "Return [..., d, n, m] then, or make one kernel for each feature with active_dims."
        )
    return found
