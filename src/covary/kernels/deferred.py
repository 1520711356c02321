"""Wraps a kernel's own ``forward`` in a `KernelCall` node, which runs it only when entries are read."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from contextvars import ContextVar
from functools import lru_cache, partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from covary import settings
from covary._runtime.binding import Snapshot, module_tensors, with_module_tensors
from covary._runtime.capture import capturing, needs_plain_autograd
from covary._runtime.tensors import has_float64
from covary._runtime.widening import Widening, takes_phases
from covary.covariance import Covariance, KernelCall
from covary.kernels.trace_term import keeping_trace_terms

if TYPE_CHECKING:
    from covary.kernels.base import Kernel

# Whether an enclosing kernel is passing its call's keywords on to its parts, and so has checked them already.
PASSING_KEYWORDS: ContextVar[bool] = ContextVar("covary.kernels.keywords", default=False)


def passing_keywords(params: dict[str, Any], function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call a function that passes the keywords ``params`` on to sub-kernels, which then do not warn of unused ones."""
    if not params or capturing() or torch.compiler.is_compiling():
        return function(*args, **kwargs)
    token = PASSING_KEYWORDS.set(True)
    try:
        return function(*args, **kwargs)
    finally:
        PASSING_KEYWORDS.reset(token)


def deferred_forward(kernel: Kernel, left: Tensor, right: Tensor | None, params: dict[str, Any]) -> Covariance:
    """A lazy matrix whose entries come from ``kernel.forward``. Its tensors are the node's, so gradients reach them."""
    tensors, columns = module_tensors(kernel), left if right is None else right
    dtypes = [tensor.dtype for tensor in (left, columns, *kernel.parameters()) if tensor.is_floating_point()]
    outputs = kernel.num_outputs_per_input(left, columns)
    # A prediction is read later, and must not change if the kernel does in between.
    snapshot = None if kernel.training or needs_plain_autograd() else _KernelSnapshot(kernel, tensors)
    result = max(dtypes, key=lambda dtype: dtype.itemsize, default=torch.get_default_dtype())
    # A phase of a thousand periods has four digits left in float32. The built-in periodic kernels widen theirs too.
    wide = torch.float32 in dtypes and has_float64(left.device) and not torch.compiler.is_dynamo_compiling()
    return KernelCall(
        keeping_trace_terms(kernel, partial(_call_forward, kernel, params, snapshot)),
        left,
        right,
        *(tensors if snapshot is None else snapshot.copies),
        name=type(kernel).__name__,
        batch=kernel.batch_shape,
        outputs=outputs if isinstance(outputs, tuple) else (outputs, outputs),
        split=params.get("last_dim_is_batch", False),
        result=result,
        wide=wide and takes_phases(kernel),
    )


class _KernelSnapshot:
    """A kernel and the settings as they are now, with copies of its tensors."""

    def __init__(self, kernel: Kernel, tensors: list[Tensor]) -> None:
        self.kernel, self.tensors, self.copies = kernel, tensors, [tensor.clone() for tensor in tensors]
        self.state, self.settings = Snapshot(kernel), settings.snapshot()

    def with_tensors(self, values: Sequence[Tensor]) -> Kernel:
        # While nothing has changed, run the kernel itself, which may want to store something on itself.
        unchanged = self.state.is_current() and all(
            given is copy and copy.dtype == now.dtype and copy.device == now.device and torch.equal(copy, now)
            for given, copy, now in zip(values, self.copies, self.tensors, strict=True)
        )
        return self.kernel if unchanged else self.state.rebuild(dict(zip(map(id, self.tensors), values, strict=True)))


def _call_forward(
    kernel: Kernel,
    params: dict[str, Any],
    snapshot: _KernelSnapshot | None,
    left: Tensor,
    right: Tensor,
    diag: bool,
    *tensors: Tensor,
    wide: bool = False,
) -> Any:
    kernel = with_module_tensors(kernel, tensors) if snapshot is None else snapshot.with_tensors(tensors)
    with nullcontext() if snapshot is None else settings.restored(snapshot.settings):
        if not wide:
            return _run_forward(kernel, params, left, right, diag)
        with Widening():
            return _run_forward(kernel, params, left, right, diag)


def _run_forward(kernel: Kernel, params: dict[str, Any], left: Tensor, right: Tensor, diag: bool) -> Any:
    forward = kernel.forward
    # A function that was patched onto one kernel stays out of the cache, which would keep that kernel alive.
    accepts = (
        _accepts_diag.__wrapped__(forward) if "forward" in kernel.__dict__ else _accepts_diag(type(kernel).forward)
    )
    found = passing_keywords(params, forward, left, right, **({"diag": diag} if accepts else {}), **params)
    split = params.get("last_dim_is_batch") and not diag and not capturing() and left.shape[-1] > 1
    # One matrix would broadcast, and so count once for every feature.
    if split and (len(found.shape) <= left.dim() or found.shape[-3] != left.shape[-1]):
        raise NotImplementedError(
            f"{type(kernel).__name__}.forward ignores last_dim_is_batch, which asks for a matrix for each feature.\n"
            "Return [..., d, n, m] then, or make one kernel for each feature with active_dims."
        )
    return found


@lru_cache(maxsize=256)
def _accepts_diag(forward: Callable[..., Any]) -> bool:
    parameters = inspect.signature(forward).parameters
    return "diag" in parameters or any(p.kind is p.VAR_KEYWORD for p in parameters.values())
