"""The compiled dense log density as one node of autograd."""

import math
from collections.abc import Callable, Sequence
from functools import cache, reduce
from importlib import import_module
from operator import attrgetter
from typing import Any

import numpy as np
import torch
from torch import Tensor, from_numpy

from covary import linalg
from covary._runtime import sizes
from covary._runtime.capture import is_plain_eager, suits_numpy
from covary._runtime.memory import UNCHECKED_BYTES
from covary._runtime.tensors import broadcast_shapes
from covary.covariance import Covariance, Radial, require_dense_memory
from covary.covariance.adjoints import is_closed_form
from covary.solvers.compiled.description import Description, describe

_requires_grad = attrgetter("requires_grad")


def compiled_log_density(
    covariance: Covariance, residual: Tensor, reference: Callable[[Covariance, Tensor], Tensor]
) -> Tensor | None:
    """The log density ``[...]``; or None where the loops do not apply, or the matrix needs jitter or is not finite.

    Args:
        covariance: ``[..., n, n]``.
        residual: ``[..., n]``, in the dtype of the result. Float32 is widened if its rounding would show.
        reference: The same function in plain torch and float64, for higher derivatives.
    """
    if not is_plain_eager() or not suits_numpy(residual) or (found := describe(covariance, residual.dtype)) is None:
        return None
    tensors = found.tensors + found.inputs + found.noise
    shapes = [x.shape[:-2] for x in found.tensors + found.inputs] + [x.shape[:-1] for x in found.noise]
    batch, size = tuple(broadcast_shapes(*shapes)) if any(shapes) else (), found.inputs[0].shape[-2]
    # Several residuals for one matrix share its factor, which the loops cannot do.
    shape = residual.shape
    if shape[-1:] != (size,) or (len(shape) > 1 and broadcast_shapes(batch, shape[:-1]) != batch):
        return None
    if not size or 0 in batch or _product_is_quicker(covariance, found, residual):
        return None
    result = _evaluate(covariance, found, residual, batch, residual.dtype)
    if result is None and residual.dtype == torch.float32 and (wide := describe(covariance)) is not None:
        result = _evaluate(covariance, wide, residual, batch, torch.float64)
    return result and _LogDensity.apply((covariance, found, reference, *result), residual, *tensors)


def _product_is_quicker(covariance: Covariance, found: Description, residual: Tensor) -> bool:
    """Whether there are so many features that torch does better, with its distances from one matrix product."""
    features = found.columns[-1].stop * (8 // residual.dtype.itemsize) * (1 + any(map(_requires_grad, found.inputs)))
    if (features - sizes.COMPILED_MAX_FEATURES) * residual.shape[-1] ** 2 <= sizes.COMPILED_HEAD_START:
        return False
    radial = [leaf for leaf in covariance.leaves() if isinstance(leaf, Radial)]
    return is_closed_form(covariance) and all(leaf.prepared().center is not None for leaf in radial)


@cache
def _evidence() -> Any:
    return import_module("covary.solvers.compiled.evidence")  # which loads Numba


def _evaluate(
    covariance: Covariance, found: Description, residual: Tensor, batch: tuple[int, ...], dtype: torch.dtype
) -> tuple[Any, np.ndarray] | None:
    """The plan and its completed records ``[*batch, :]``, or None on failure."""
    size = residual.shape[-1]
    if size**2 >= UNCHECKED_BYTES // 8:
        require_dense_memory(covariance.to(dtype), 1.1 / math.prod(batch), whole=False)
    evidence = _evidence()
    mode = evidence.VALUES
    if torch.is_grad_enabled():
        if any(map(_requires_grad, found.inputs)):
            mode = evidence.INPUTS
        elif any(map(_requires_grad, found.tensors + found.noise)):
            mode = evidence.PARAMETERS
    plan = evidence.plan(found.expression, size, dtype.itemsize, mode)
    records = plan.records(*batch)
    records[..., plan.parameters], records[..., plan.residual] = found.parameters(batch), residual.numpy(force=True)
    noise = found.noise if len(found.noise) < 2 else [term.detach().double() for term in found.noise]
    records[..., plan.noise] = reduce(torch.add, noise).numpy(force=True) if noise else 0
    points = found.points(batch if batch and any(x.dim() > 2 for x in found.inputs) else ())
    succeeded = plan.run(points.reshape(-1, *points.shape[-2:]), records.reshape(-1, records.shape[-1])) is not None
    return (plan, records) if succeeded else None


class _LogDensity(linalg.ClosedForm):
    """Hands out a value and a gradient that have been computed already."""

    @staticmethod
    def reference(fixed: Any, residual: Tensor, *tensors: Tensor) -> Tensor:
        covariance, found, reference, *_ = fixed
        given = dict(zip(map(id, found.tensors + found.inputs + found.noise), tensors, strict=True))
        wide = covariance.map_tensors(lambda x: given.get(id(x), x)).double()
        return reference(wide, residual.double()).to(residual.dtype)

    @staticmethod
    def forward(ctx: Any, fixed: Any, residual: Tensor, *tensors: Tensor) -> Tensor:
        *_, plan, records = fixed
        value = from_numpy(records[..., plan.value].copy())
        return value if residual.dtype == torch.float64 else value.float()

    @staticmethod
    def backward(
        ctx: Any, upstream: Tensor, inputs: Sequence[Tensor], saved: Sequence[Tensor]
    ) -> Sequence[Tensor | None]:
        _, found, _, plan, records = ctx.fixed
        if not (is_plain_eager() and suits_numpy(upstream)):
            return NotImplemented
        with np.errstate(all="ignore"):
            weight = upstream.numpy(force=True)[..., None] if records.ndim > 1 else upstream.item()
            gradient = records[..., plan.gradient] * weight
        wanted, by_parameter = ctx.needs_input_grad[1:], gradient[..., None, plan.by_parameter]
        parts = [gradient[..., plan.by_residual], *[by_parameter[..., place] for place in found.slices]]
        if plan.by_point.start == plan.by_point.stop:
            parts += [None] * len(found.columns)
        else:
            by_point = gradient[..., plan.by_point].reshape(*records.shape[:-1], -1, plan.size).swapaxes(-1, -2)
            parts += [by_point[..., place] for place in found.columns]
        # Autograd may keep a gradient as it is, and add to it.
        parts += [gradient[..., plan.by_noise].copy() for _ in found.noise]
        # It also sums each to its input's shape, and casts it to its dtype.
        return [from_numpy(part) if is_wanted else None for part, is_wanted in zip(parts, wanted, strict=True)]
