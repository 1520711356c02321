"""The distribution of a hyperparameter's own value, for samplers.

A prior's ``log_prob`` is the term that it adds to an objective: the density of ``transform(value)``, or of a matrix's
Cholesky factor. A sampler that moves the value needs the Jacobian of that change of variables too.
"""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.distributions import constraints

from covary._runtime.capture import capturing, uncaptured
from covary._runtime.extras import when_imported
from covary._runtime.tensors import to_float64_if_supported
from covary.distributions.base import Distribution, load_pyro
from covary.errors import OutOfBoundsError

Bounds = tuple[Tensor, Tensor] | None

_MAX_COORDINATE, _BISECTIONS, _REDRAWS = 30.0, 60, 200


class ValueDistribution(Distribution):
    """A prior with its Jacobian. ``bounds`` are those of the value's constraint, if it has one."""

    arg_constraints: ClassVar[dict[str, Any]] = {}

    def __init__(self, prior: Any, bounds: Bounds = None) -> None:
        self.prior, self.bounds, self.has_rsample = prior, bounds, prior.has_rsample
        super().__init__(prior.batch_shape, prior.event_shape, validate_args=False)

    @property
    def support(self) -> Any:
        return self.prior._covary_value_support(self.bounds)

    def expand(self, batch_shape: Sequence[int], _instance: Any = None) -> ValueDistribution:
        return ValueDistribution(self.prior.expand(batch_shape), self.bounds)

    def log_prob(self, value: Tensor) -> Tensor:
        return self.prior.log_prob(value) + self.prior._covary_log_jacobian(value)

    def rsample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        return self.prior._covary_draw_value(torch.Size(sample_shape), self.bounds)


def _as_site(distribution: Any) -> Any:
    """The distribution, with a `ValueDistribution` for any prior in it whose ``log_prob`` lacks a Jacobian."""
    if hasattr(distribution, "_covary_needs_jacobian"):
        return ValueDistribution(distribution) if distribution._covary_needs_jacobian() else distribution
    for name in ("base_dist", "_component_distribution"):  # as after to_event() or mask(), or in a mixture
        inner = getattr(distribution, "__dict__", {}).get(name)
        if inner is not None and (site := _as_site(inner)) is not inner:
            distribution = copy.copy(distribution)
            setattr(distribution, name, site)
    return distribution


def _with_jacobians(handle: Callable[[Any], None]) -> Callable[[Any], None]:
    @wraps(handle)
    def handle_site(message: Any) -> None:
        if message["type"] == "sample" and not message["is_observed"]:
            message["fn"] = _as_site(message["fn"])
        handle(message)

    return handle_site


def _join_pyro() -> None:
    # Pyro scores a replayed value by log_prob alone, and has no hook by which a distribution learns that it is a site.
    pyro = load_pyro()
    pyro.primitives.apply_stack = _with_jacobians(pyro.primitives.apply_stack)
    runtime = pyro.poutine.runtime  # a handler such as lift makes its sites on the way
    runtime.default_process_message = _with_jacobians(runtime.default_process_message)


when_imported("pyro", _join_pyro)


def log_slope(function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """``log |f'(x)|`` for an elementwise f. It can be differentiated in turn."""
    return _slope(function, x).abs().log()


def _slope(function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    if capturing():  # a trace cannot record a backward pass. In float64 a central difference keeps ten digits.
        wide = to_float64_if_supported(x)
        step = torch.finfo(wide.dtype).eps ** (1 / 3) * torch.where(wide == 0, 1, wide.detach().abs())
        return ((function(wide + step) - function(wide - step)) / (2 * step)).to(x.dtype)
    wanted = torch.is_grad_enabled() and x.requires_grad
    with torch.inference_mode(False), torch.enable_grad():
        at = x if wanted else x.detach().clone().requires_grad_()
        return torch.autograd.grad(function(at).sum(), at, create_graph=wanted)[0]


class Monotonic:
    """A prior's elementwise, monotonic ``transform``, within ``bounds``, or else on the line or its positive half."""

    def __init__(self, prior: Any, bounds: Bounds) -> None:
        self.function, like = prior.transform, next(prior.buffers(), torch.zeros(()))
        infinity = like.new_full((), math.inf)
        lower, upper = (-infinity, infinity) if bounds is None else (bound.to(like) for bound in bounds)
        with uncaptured(), torch.no_grad():
            shape = torch.broadcast_shapes(prior.shape(), lower.shape, upper.shape)
            for start in (lower, lower.clamp_min(0)) if bounds is None else (lower,):
                self.lower, self.upper = start, upper
                if self._is_invertible(like.new_zeros(shape)):
                    return
        raise ValueError(
            f"The transform of a {type(prior).__name__} is not elementwise and monotonic, so it gives its "
            "hyperparameter no distribution to sample.\nRegister the prior with a closure and a setting_closure."
        )

    def _at(self, z: Tensor) -> Tensor:
        """The point of the domain at the unbounded coordinate z. It increases with z."""
        low, high = self.lower.isfinite(), self.upper.isfinite()
        between = self.lower + (self.upper - self.lower) * z.sigmoid()
        one_sided = torch.where(low, self.lower + z.exp(), self.upper - (-z).exp())
        return torch.where(low & high, between, torch.where(low | high, one_sided, z.sinh()))

    def _is_invertible(self, zeros: Tensor) -> bool:
        grid = torch.linspace(-8, 8, 65, dtype=zeros.dtype, device=zeros.device).view(-1, *[1] * zeros.dim())
        points = self._at(grid + zeros)
        try:
            images, nudged = self.function(points), points[32].clone()
            nudged.view(-1)[0] = points[33].reshape(-1)[0]
            if images.shape != points.shape or images.isnan().any():
                return False
            apart = torch.allclose(self.function(nudged).reshape(-1)[1:], images[32].reshape(-1)[1:])
        except (RuntimeError, IndexError):
            return False
        self.rises = images[-1] > images[0]
        ordered = torch.where(self.rises, images[1:] >= images[:-1], images[1:] <= images[:-1])
        return apart and bool(ordered.all() and (images[-1] != images[0]).all())

    def _bisected(self, y: Tensor) -> Tensor:
        z, step = torch.zeros_like(y + self.lower + self.upper), _MAX_COORDINATE
        for _ in range(_BISECTIONS):
            step /= 2
            z = z + torch.where((self.function(self._at(z)) < y) == self.rises, step, -step)
        return z

    def inverse(self, y: Tensor) -> Tensor:
        """The x with ``transform(x) = y``, by bisection, or NaN if the domain has none."""
        with torch.no_grad():
            z = self._bisected(y)
            x = self._at(z)
            reached = (z.abs() < 0.999 * _MAX_COORDINATE) & (x > self.lower) & (x < self.upper)
        if y.requires_grad:
            x = x + (y - y.detach()) / torch.where(reached, _slope(self.function, x), 1)
        return torch.where(reached, x, torch.nan)

    def drawn(self, draw: Callable[[], Tensor]) -> Tensor:
        """The inverse of ``draw()``, drawn again wherever it has none."""
        value = self.inverse(draw())
        for _ in range(_REDRAWS):
            if capturing() or not value.isnan().any():
                return value
            value = torch.where(value.isnan(), self.inverse(draw()), value)
        raise OutOfBoundsError("A prior has next to no mass where its transform takes the hyperparameter's values.")

    def preimage(self, support: Any) -> constraints.Constraint:
        """The part of the domain that maps into a prior's support."""
        support = getattr(support, "base_constraint", support)
        lower, upper = self.lower, self.upper
        with uncaptured(), torch.no_grad():
            for name, from_below in (("lower_bound", self.rises), ("upper_bound", ~self.rises)):
                if hasattr(support, name):
                    end = self.inverse(self.lower.new_zeros(self.rises.shape) + getattr(support, name))
                    lower = torch.where(from_below & end.isfinite(), end, lower)
                    upper = torch.where(~from_below & end.isfinite(), end, upper)
            return interval(lower, upper)


def interval(lower: Tensor, upper: Tensor) -> constraints.Constraint:
    """Torch's constraint between bounds that may be infinite."""
    if lower.isfinite().all():
        return constraints.interval(lower, upper) if upper.isfinite().all() else constraints.greater_than(lower)
    return constraints.less_than(upper) if upper.isfinite().all() else constraints.real
