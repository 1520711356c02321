"""The compiled dense log density as one node of autograd."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, from_numpy

from covary import linalg
from covary._runtime.capture import is_plain_eager, suits_numpy
from covary._runtime.memory import UNCHECKED_BYTES
from covary._runtime.tensors import broadcast_shapes
from covary.covariance import Covariance, require_dense_memory
from covary.solvers.compiled.description import Description, describe

_NUMPY = {torch.float32: np.float32, torch.float64: np.float64}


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
    tensors, size = (*found.tensors, *found.inputs, *found.noise), found.inputs[0].shape[-2]
    shapes = [x.shape[:-2] for x in found.tensors + found.inputs] + [x.shape[:-1] for x in found.noise]
    batch = tuple(broadcast_shapes(*shapes)) if any(shapes) else ()
    # Several residuals for one matrix share its factor, which the loops cannot do.
    if residual.shape[-1:] != (size,) or broadcast_shapes(batch, residual.shape[:-1]) != batch:
        return None
    if not size or 0 in batch:
        return None
    dtype = residual.dtype
    gradient = _evaluate(covariance, found, residual, batch, dtype)
    if gradient is None and dtype == torch.float32 and (wide := describe(covariance)) is not None:
        gradient = _evaluate(covariance, wide, residual, batch, torch.float64)
    if gradient is None:
        return None
    return _LogDensity.apply((covariance, found, reference, gradient, batch, dtype), residual, *tensors)


def _evaluate(
    covariance: Covariance, found: Description, residual: Tensor, batch: tuple[int, ...], dtype: torch.dtype
) -> Any:
    from covary.solvers.compiled import evidence  # which loads Numba

    mode = evidence.VALUES
    if torch.is_grad_enabled():
        if any(x.requires_grad for x in found.inputs):
            mode = evidence.INPUTS
        elif any(x.requires_grad for x in found.tensors + found.noise):
            mode = evidence.PARAMETERS
    members, size = math.prod(batch), residual.shape[-1]
    if size**2 >= UNCHECKED_BYTES // 8:
        require_dense_memory(covariance.to(dtype), 1.1 / members, whole=False)
    noise, targets = vectors = np.zeros((2, *batch, size))
    targets[...] = residual.numpy(force=True)
    with np.errstate(all="ignore"):
        for term in found.noise:
            noise += term.numpy(force=True)
    points = found.points(batch if any(x.dim() > 2 for x in found.inputs) else ())
    parameters = found.parameters(batch)
    solver = evidence.Evidence(found.expression, points, _NUMPY[dtype])
    return solver.evaluate(parameters.reshape(members, parameters.shape[-1]), *vectors.reshape(2, members, size), mode)


class _LogDensity(linalg.ClosedForm):
    """Hands out a value and a gradient that have been computed already."""

    @staticmethod
    def reference(fixed: Any, residual: Tensor, *tensors: Tensor) -> Tensor:
        covariance, found, reference, *_, dtype = fixed
        given = dict(zip(map(id, found.tensors + found.inputs + found.noise), tensors, strict=True))
        wide = covariance.map_tensors(lambda x: given.get(id(x), x)).double()
        return reference(wide, residual.double()).to(dtype)

    @staticmethod
    def forward(ctx: Any, fixed: Any, *tensors: Tensor) -> Tensor:
        *_, gradient, batch, dtype = fixed
        return torch.tensor(gradient.value.reshape(batch), dtype=dtype, device="cpu")

    @staticmethod
    def backward(
        ctx: Any, upstream: Tensor, inputs: Sequence[Tensor], saved: Sequence[Tensor]
    ) -> Sequence[Tensor | None]:
        _, found, _, gradient, batch, _ = ctx.fixed
        if not (is_plain_eager() and suits_numpy(upstream)):
            return NotImplemented
        weight = upstream.numpy(force=True)[..., None]
        with np.errstate(all="ignore"):
            by_parameter = (gradient.parameters.reshape(*batch, gradient.parameters.shape[-1]) * weight)[..., None, :]
            parts = [gradient.residual.reshape(*batch, -1) * weight, *[by_parameter[..., at] for at in found.slices]]
            if gradient.points is None:
                parts += [None] * len(found.inputs)
            else:
                by_point = gradient.points.reshape(*batch, *gradient.points.shape[1:]) * weight[..., None]
                parts += [by_point[..., at, :].swapaxes(-1, -2) for at in found.columns]
            wanted = ctx.needs_input_grad[1:]
            parts += [
                gradient.noise.reshape(*batch, -1) * weight if is_wanted else None for is_wanted in wanted[len(parts) :]
            ]
        # Autograd sums each to its input's shape, and casts it to its dtype.
        return [from_numpy(part) if is_wanted else None for part, is_wanted in zip(parts, wanted, strict=True)]
