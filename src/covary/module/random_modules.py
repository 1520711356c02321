"""Copies of a module whose hyperparameters are Pyro samples, so that gradients flow through them to the draws."""

import copy
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.distributions import constraints

from covary._runtime.binding import descendants, module_tensors, prefixed_modules
from covary._runtime.capture import capturing, static_shape, uncaptured
from covary._runtime.registries import own_buffers, own_modules, own_parameters
from covary._runtime.tensors import broadcast_shapes
from covary.constraints import Interval
from covary.distributions.base import Distribution, load_pyro
from covary.errors import OutOfBoundsError, ShapeError
from covary.priors import Prior
from covary.priors.jacobians import ValueDistribution, interval

_REDRAWS = 1000
_TRACED_REDRAWS = 30  # a captured graph cannot leave the rejection loop early


def random_copy(module: Any, shared: bool) -> Any:
    """A copy in which setting a parameter keeps the graph. If ``shared``, it starts with the very same tensors."""
    memo: dict[int, Any] = {}
    with uncaptured():
        if shared:
            stores = [value for part in descendants(module) for value in vars(part).values()]
            memo = {id(item): item for store in stores for item in _items(store) if isinstance(item, Tensor)}
            memo |= {id(part): part for part in descendants(module) if isinstance(part, Prior | Interval)}
        clone = copy.deepcopy(module, memo)
    for part in descendants(clone):
        if hasattr(part, "_covary_random"):
            part._covary_random = True  # type: ignore[assignment]
    return clone


def _items(value: Any) -> Iterable[Any]:
    return value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else (value,)


def rebind(module: torch.nn.Module, name: str, value: Any, constraint: Interval | None = None) -> None:
    """Put a tensor in a parameter's place: the value itself, or its raw form under a constraint."""
    old = getattr(module, name)
    value = value.to(old.dtype) if isinstance(value, Tensor) else old.new_tensor(value)
    given, wanted = static_shape(value), static_shape(old)
    if given != wanted:  # a larger value is a batch of draws
        alike = given.numel() == wanted.numel()
        value = value.reshape(wanted) if alike else value.expand(broadcast_shapes(given, wanted))
    if constraint is not None and constraint.enforced:
        if not capturing() and not constraint.check(value):
            label = f"{type(module).__name__}.{name.removeprefix('raw_')}"
            message = f"A draw of {label} is out of bounds of its constraint, {constraint!r}. Widen that, or its prior."
            raise OutOfBoundsError(message)._caused_by(value)
        value = constraint.inverse_transform(value)
    own_parameters(module).pop(name, None)
    own_buffers(module)[name] = value


def sampled_from_priors(module: Any) -> Any:
    """A copy that holds a ``pyro.sample`` for each prior, and the module's own tensors for all else."""
    pyro, clone = load_pyro(), random_copy(module, shared=True)
    if torch.jit.is_tracing():
        _fix_unregistered_parameters(clone)
    for name, owner, prior, getter, setter in _settable_priors(clone):
        with uncaptured(), torch.no_grad():
            current = getter(owner)
            constraint = _constraint_behind(owner, setter, current)
        value = pyro.sample(name, _site(prior, static_shape(current), constraint))
        fits = static_shape(value).numel() == static_shape(current).numel()
        setter(owner, value.reshape(static_shape(current)) if fits else value)
    return clone


def raw_draws(module: Any, samples: Mapping[str, Tensor], prefix: str = "", own: bool = False) -> dict[str, Tensor]:
    """From S draws at each prior's site, ``[S, ...]`` for each raw parameter that they set.

    The sites' names begin with ``prefix``. With ``own``, the priors of sub-modules are left out.
    """

    def priors(root: Any) -> list[tuple[str, Any, Prior, Any, Any]]:
        return [(prefix + name, *rest) for name, *rest in _settable_priors(root) if not own or rest[0] is root]  # type: ignore[misc]

    names = [name for name, *_ in priors(module)]
    if missing := [name for name in names if name not in samples]:
        raise KeyError(f"There are no samples for {', '.join(missing)}, only for {', '.join(samples) or 'nothing'}.")
    counts = {name: len(samples[name]) if samples[name].dim() else 0 for name in names}
    if len(set(counts.values())) > 1 or 0 in counts.values():
        raise ShapeError(f"Each site needs equally many draws on its first dimension, not {counts}.")
    clone, probe = copy.deepcopy(module), random_copy(module, shared=True)
    with torch.no_grad():
        for _, owner, _, getter, setter in priors(probe):
            setter(owner, getter(owner))  # rebinding removes what it sets from named_parameters()
        found: dict[str, list[Tensor]] = {name: [] for name, _ in clone.named_parameters()}
        for name, _ in probe.named_parameters():
            found.pop(name, None)
        settable = [(samples[name], owner, getter(owner), setter) for name, owner, _, getter, setter in priors(clone)]
        for draw in range(max(counts.values(), default=0)):  # setting closures are written for one value
            for values, owner, like, setter in settable:
                value = values[draw].to(like)
                setter(owner, value.reshape(like.shape) if value.numel() == like.numel() else value)
            for name, drawn in found.items():
                drawn.append(clone.get_parameter(name).clone())
    return {name: torch.stack(drawn) for name, drawn in found.items()}


def load_draws(module: torch.nn.Module, values: Mapping[str, Tensor]) -> None:
    """Replace each parameter with its draws, or leave that to a sub-module that knows how."""
    for name, child in module.named_children():
        part = {path.partition(".")[2]: value for path, value in values.items() if path.startswith(f"{name}.")}
        if part:
            getattr(child, "_covary_load_draws", partial(load_draws, child))(part)
    for name in values.keys() & own_parameters(module).keys():
        own_parameters(module)[name] = torch.nn.Parameter(values[name], getattr(module, name).requires_grad)


def _settable_priors(module: Any) -> Iterator[tuple[str, Any, Prior, Any, Any]]:
    """``named_priors()``, checked to have setting closures."""
    for name, owner, prior, getter, setter in list(module.named_priors()):
        if setter is None:
            raise RuntimeError(f"{name} was registered without a setting_closure, so Pyro cannot set its value.")
        yield name, owner, prior, getter, setter


def _fix_unregistered_parameters(clone: torch.nn.Module) -> None:
    """Pyro's traces take the param store as inputs. Any other parameter is a constant, which can have no gradient."""
    with uncaptured():
        stored = {id(value) for _, value in load_pyro().get_param_store().named_parameters()}
        for part in descendants(clone):
            for name, parameter in list(own_parameters(part).items()):
                if parameter is not None and id(parameter) not in stored and not isinstance(part, Prior):
                    own_parameters(part)[name] = torch.nn.Parameter(parameter.detach(), requires_grad=False)


def _constraint_behind(owner: torch.nn.Module, setter: Any, current: Tensor) -> Interval | None:
    """The constraint on what a prior is about. Closures are opaque, so this sets the value and sees what changes."""
    before = {id(tensor): tensor for tensor in module_tensors(owner)}
    setter(owner, current.clone())
    for _, part in prefixed_modules(owner):
        for name, raw in own_buffers(part).items():
            constraint = own_modules(part).get(f"{name}_constraint")
            if raw is not None and id(raw) not in before and isinstance(constraint, Interval) and constraint.enforced:
                value = constraint.transform(raw)
                if value.numel() == current.numel() and torch.allclose(value.flatten(), current.flatten(), rtol=1e-4):
                    return constraint
    return None


def _site(prior: Prior, shape: torch.Size, constraint: Interval | None) -> Distribution:
    """The prior, expanded to the hyperparameter's shape and truncated to its constraint."""
    event = tuple(prior.event_shape)
    with uncaptured():
        batch = shape[: len(shape) - len(event)] if event and shape[-len(event) :] == event else shape
        batch = broadcast_shapes(batch, tuple(map(int, prior.batch_shape)))
    site = prior.expand(batch)
    if site._covary_needs_jacobian():
        with uncaptured():
            bounds: Any = None if constraint is None else tuple(_like_site(end, shape, site) for end in constraint)
        return ValueDistribution(site, bounds)
    support: Any = getattr(site.support, "base_constraint", site.support)
    if constraint is None or not (support is constraints.real or hasattr(support, "lower_bound")):
        return site
    with uncaptured(), torch.no_grad():
        lower, upper = (_like_site(bound, shape, site) for bound in constraint)
        own = getattr(support, "lower_bound", -torch.inf), getattr(support, "upper_bound", torch.inf)
        if (lower <= own[0]).all() and (upper >= own[1]).all():
            return site
        lower, upper = lower.clamp(min=own[0]), upper.clamp(max=own[1])
        if not (lower < upper).all():
            raise OutOfBoundsError(f"A {type(prior).__name__} has no mass within its constraint, {constraint!r}.")
        return _Truncated(site, interval(lower, upper))


def _like_site(bound: Tensor, shape: torch.Size, site: Prior) -> Tensor:
    """A constraint's bound, in the shape of a draw at the site."""
    return bound.expand(shape).reshape(site.shape()) if bound.dim() else bound


class _Truncated(Distribution):
    """A prior truncated to a constraint. It is not renormalized, so its density inside is still the prior's."""

    arg_constraints: ClassVar[dict[str, Any]] = {}

    def __init__(self, prior: Prior, bounds: constraints.Constraint) -> None:
        self.prior, self.bounds, self.has_rsample = prior, bounds, prior.has_rsample
        super().__init__(prior.batch_shape, prior.event_shape, validate_args=False)

    @property
    def support(self) -> Any:
        return constraints.independent(self.bounds, self.event_dim) if self.event_dim else self.bounds

    def expand(self, batch_shape: Sequence[int], _instance: Any = None) -> "_Truncated":
        return _Truncated(self.prior.expand(batch_shape), self.bounds)

    def log_prob(self, value: Tensor) -> Tensor:
        return torch.where(self.support.check(value), self.prior.log_prob(value), -torch.inf)

    def rsample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        value = self.prior(sample_shape)
        for _ in range(_TRACED_REDRAWS if capturing() else _REDRAWS):
            inside = self.support.check(value)
            if not capturing() and inside.all():
                return value
            value = torch.where(inside[(..., *[None] * self.event_dim)], value, self.prior(sample_shape))
        if capturing():
            return value
        raise OutOfBoundsError(f"A {type(self.prior).__name__} has next to no mass within {self.bounds}.")
