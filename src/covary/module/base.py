"""A ``torch.nn.Module`` whose parameters can have constraints and priors."""

from __future__ import annotations

import copy
import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import torch
from torch import Tensor

import covary.module.random_modules as random_modules
from covary._runtime.binding import descendants, prefixed_modules
from covary._runtime.capture import capturing, exporting_onnx, is_trace_input, uncaptured
from covary._runtime.checks import all_finite, require_finite
from covary._runtime.overrides import is_overridden, uncalled_members
from covary._runtime.patches import with_copyable_patches
from covary._runtime.registries import own_buffers, own_parameters
from covary._runtime.tensors import cast_to
from covary.constraints import Interval, Positive
from covary.covariance import Covariance
from covary.distributions import MultivariateNormal
from covary.errors import ConversionError, ExportError, OutOfBoundsError, ShapeError
from covary.priors import Prior

Getter = Callable[[Any], Tensor]
Setter = Callable[[Any, Tensor], Any]


class Constrained(property):
    """A hyperparameter that is read and set on its natural scale, and stored unconstrained as ``raw_<name>``.

    Declare it in the body of a `Module`, and create its storage in ``__init__`` with
    `Module.register_constrained_parameter`. Reading gives ``constraint.transform(raw)``. Setting checks the bounds,
    broadcasts the value and stores its inverse transform. The class also gains the three methods that GPyTorch has for
    each hyperparameter: ``_set_<name>``, ``_<name>_param`` and ``_<name>_closure``.

    Examples:
        >>> import covary
        >>> class Decay(covary.Module):
        ...     rate = covary.Constrained()
        ...
        ...     def __init__(self):
        ...         super().__init__()
        ...         self.register_constrained_parameter("rate", (1,))
        >>> decay = Decay()
        >>> decay.rate = 2.0
        >>> round(decay.rate.item(), 4), list(dict(decay.named_parameters()))
        (2.0, ['raw_rate'])
    """

    def __set_name__(self, owner: type, name: str) -> None:
        if self.fget is not None:  # a subclass has put in a getter or setter of its own
            return
        raw = f"raw_{name}"
        property.__init__(self, lambda m: constrained_value(m, raw), lambda m, value: getattr(m, f"_set_{name}")(value))
        # GPyTorch's setter and prior closures, which subclasses call and override.
        setattr(owner, f"_set_{name}", lambda m, value: set_constrained(m, raw, value))
        setattr(owner, f"_{name}_param", lambda _, m: getattr(m, name))
        setattr(owner, f"_{name}_closure", lambda _, m, value: setattr(m, name, value))


@dataclass(frozen=True)
class Attribute:
    """Reads and sets a hyperparameter by name. Unlike a lambda, it pickles."""

    name: str

    def __call__(self, module: Module) -> Tensor:
        return getattr(module, self.name)

    def set(self, module: Module, value: Tensor) -> None:
        module.initialize(**{self.name: value})


@dataclass(frozen=True)
class Closures:
    """Reads and sets a hyperparameter through the prior closures that a subclass has overridden."""

    name: str

    def __call__(self, module: Module) -> Tensor:
        return getattr(module, f"_{self.name}_param")(module)

    def set(self, module: Module, value: Tensor) -> None:
        getattr(module, f"_{self.name}_closure")(module, value)


class AddedLossTerm(ABC):
    """A term that a module adds to the objective, through `Module.update_added_loss_term`."""

    @abstractmethod
    def loss(self, *params: Any) -> Tensor:
        """The term's value: a scalar, or one for each member of the batch. ``params`` are the objective's extras."""


class Module(torch.nn.Module):
    """The base of models, kernels, means and likelihoods: a ``torch.nn.Module`` with constraints and priors.

    A hyperparameter is stored as an unconstrained parameter ``raw_<name>``, whose constraint is the submodule
    ``raw_<name>_constraint``. A prior is a submodule too, and applies to the constrained value.

    A subclass may use any attribute name that it could use in GPyTorch, apart from the documented members of its base.
    covary's own internal attributes all begin with ``_covary_``.

    Examples:
        >>> import covary
        >>> kernel = covary.kernels.RBFKernel()
        >>> kernel.register_constraint("raw_lengthscale", covary.constraints.Interval(0.1, 10.0))
        >>> kernel.register_prior("lengthscale_prior", covary.priors.GammaPrior(3.0, 6.0), "lengthscale")
        >>> round(kernel.initialize(lengthscale=0.5).lengthscale.item(), 4)
        0.5
    """

    _covary_random = False  # whether setting a parameter rebinds it to the given tensor, keeping the graph
    _covary_uncalled: ClassVar[tuple[str, ...]] = ()

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        cls._covary_uncalled = uncalled_members(cls)

    def __init__(self) -> None:
        super().__init__()
        self._priors: dict[str, tuple[Prior, Getter, Setter | None]] = {}
        self._added_loss_terms: dict[str, Any] = {}
        # Initial values of the parameters that the user has not set. `fit` may choose better ones for these.
        self._covary_defaults: dict[str, Tensor] = {}
        self._covary_strict_shapes = True

    def __setattr__(self, name: str, value: Any) -> None:
        # Torch would register a Parameter under this name instead of calling the setter.
        if isinstance(value, Tensor) and isinstance(getattr(type(self), name, None), property):
            object.__setattr__(self, name, value)
        else:
            super().__setattr__(name, value)

    def __getstate__(self) -> dict[str, Any]:
        # Non-leaf tensors cannot be deep-copied, and a forward pass may have stored some on the module.
        state = {name: without_graph(value) for name, value in super().__getstate__().items()}
        terms = {name: term if _outlives_forward(term) else None for name, term in self._added_loss_terms.items()}
        return with_copyable_patches(state, self) | {"_added_loss_terms": terms}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "_strict_init" in state and "_covary_defaults" not in state:
            raise ConversionError(
                f"This {type(self).__name__} was pickled by GPyTorch, whose modules hold other things than covary's.\n"
                "Load it in a process that uses GPyTorch itself, without covary.install(), and pass it to "
                "covary.from_gpytorch. Or save its state_dict() there, which loads here."
            )
        super().__setstate__(state)

    def train(self, mode: bool = True) -> Self:
        """Enter training mode, or with False eval mode, and drop the caches that depend on the parameters."""
        # The older ONNX exporter ends with wrapper.train(wrapper.training), which would undo the user's eval().
        if mode and exporting_onnx():
            return self
        if mode or self.training:
            drop_caches(self)
        return super().train(mode)

    def _clear_cache(self) -> None:
        """For a subclass to drop what it has stored. Called by ``train``, on leaving training mode, and on loading."""

    # Parameters and constraints.

    def register_parameter(self, name: str, parameter: torch.nn.Parameter | None = None, **torch_style: Any) -> None:  # type: ignore[override]
        """As in torch, with the tensor given as ``parameter`` or as torch's ``param``."""
        super().register_parameter(name, torch_style.get("param", parameter))

    def register_default_parameter(self, name: str, start: Tensor) -> None:
        """Add a parameter whose initial value `covary.fit` may replace with one suited to the data, until it is set.

        Args:
            name: The parameter's name.
            start: Its initial value, which gives its shape.
        """
        self.register_parameter(name, torch.nn.Parameter(start))
        self._covary_defaults[name] = start.clone()

    def register_constrained_parameter(
        self, name: str, shape: Sequence[int], prior: Prior | None = None, constraint: Interval | None = None
    ) -> None:
        """Create the parameter ``raw_<name>``, at zero, behind the `Constrained` attribute ``name``.

        Args:
            name: The attribute, which the class declares as ``name = Constrained()``.
            shape: The hyperparameter's shape, batch dimensions included.
            prior: A prior on the constrained value, registered as ``<name>_prior``.
            constraint: By default `Positive`, under which the value starts at log 2.
        """
        if not hasattr(type(self), name):
            raise AttributeError(f"{type(self).__name__} must declare {name} = covary.Constrained() in its class body.")
        self.register_default_parameter(f"raw_{name}", torch.zeros(tuple(shape)))
        if prior is not None:
            register_constructor_prior(self, f"{name}_prior", prior, name)
        self.register_constraint(f"raw_{name}", Positive() if constraint is None else constraint)

    def register_constraint(self, param_name: str, constraint: Interval, replace: bool = True) -> None:
        """Constrain a parameter, and set it to the constraint's ``initial_value`` if there is one.

        Args:
            param_name: The raw parameter, such as ``"raw_lengthscale"``.
            constraint: The range of the constrained value.
            replace: With False, an existing constraint is intersected with this one.
        """
        if param_name not in self._parameters:
            raise RuntimeError(f"{type(self).__name__} has no parameter {param_name!r} to constrain.")
        if not isinstance(constraint, Interval):
            raise TypeError(
                f"A constraint must come from covary.constraints, and {type(constraint).__name__} does not."
            )
        current = constraint_of(self, param_name)
        self.add_module(
            f"{param_name}_constraint", constraint if replace or current is None else current.intersect(constraint)
        )
        if (initial_value := constraint._initial_value) is not None:
            set_constrained(self, param_name, initial_value)

    def _covary_freeze(self) -> None:
        """Cache each constrained value as a buffer, for a frozen copy whose parameters will not change again."""
        for raw in self._parameters:
            if constraint_of(self, raw) is not None:
                self.register_buffer(f"{raw}_folded", constrained_value(self, raw).detach().clone())

    def initialize(self, **kwargs: Any) -> Self:
        """Set parameters by name, and return the module.

        Args:
            **kwargs: Numbers or tensors that broadcast to each parameter's shape. A name may be raw
                (``raw_lengthscale``), constrained (``lengthscale``) or a submodule's (``"base_kernel.lengthscale"``).
        """
        for path, value in kwargs.items():
            parent, _, name = path.rpartition(".")
            module = self.get_submodule(parent)
            if not hasattr(module, name):
                raise AttributeError(f"Unknown parameter {name} for {type(module).__name__}.")
            if name not in own_parameters(module) and name not in own_buffers(module):
                setattr(module, name, value)
                continue
            if self._covary_random:
                random_modules.rebind(module, name, value)
                continue
            target, label = getattr(module, name), f"{type(module).__name__}.{name}"
            value = _shaped_like(target, value, label)
            if torch.jit.is_tracing() and is_trace_input(value, is_weight=False):
                raise ExportError(
                    f"{label} is being set from the trace's inputs, but a trace would keep their example values.\n"
                    "Set it before tracing."
                )
            if isinstance(module, Module):
                constraint = constraint_of(module, name)
                if constraint is not None and constraint.enforced and not constraint.check_raw(value):
                    raise _out_of_bounds(label, name, constraint)
                module._covary_defaults.pop(name, None)
            target.data.copy_(value)
        return self

    def constraint_for_parameter_name(self, param_name: str) -> Interval | None:
        """The constraint of the parameter that ``named_parameters`` lists as ``param_name``, or None."""
        parent, _, name = param_name.rpartition(".")
        module = self.get_submodule(parent)
        return constraint_of(module, name) if isinstance(module, Module) else None

    def named_parameters_and_constraints(self) -> Iterator[tuple[str, torch.nn.Parameter, Interval | None]]:
        """``(name, raw parameter, constraint or None)`` for every parameter, those of submodules included."""
        for name, parameter in self.named_parameters():
            yield name, parameter, self.constraint_for_parameter_name(name)

    def named_constraints(self) -> Iterator[tuple[str, Interval]]:
        """``(name, constraint)`` for every constrained parameter."""
        for name, _, constraint in self.named_parameters_and_constraints():
            if constraint is not None:
                yield f"{name}_constraint", constraint

    def constraints(self) -> Iterator[Interval]:
        """The constraint of every constrained parameter."""
        return (constraint for _, constraint in self.named_constraints())

    def named_variational_parameters(self) -> Iterator[tuple[str, torch.nn.Parameter]]:
        """``(name, parameter)`` for the parameters of every variational distribution q(u)."""
        for prefix, module in self.named_modules():
            if getattr(module, "_covary_is_variational", False):
                yield from module.named_parameters(prefix, recurse=False)

    def variational_parameters(self) -> Iterator[torch.nn.Parameter]:
        """The parameters of every variational distribution q(u), for a natural-gradient optimizer."""
        return (parameter for _, parameter in self.named_variational_parameters())

    def named_hyperparameters(self) -> Iterator[tuple[str, torch.nn.Parameter]]:
        """``(name, parameter)`` for every parameter that is not variational."""
        variational = dict(self.named_variational_parameters())
        return ((name, parameter) for name, parameter in self.named_parameters() if name not in variational)

    def hyperparameters(self) -> Iterator[torch.nn.Parameter]:
        """Every parameter that is not variational, inducing points included."""
        return (parameter for _, parameter in self.named_hyperparameters())

    # Priors.

    def register_prior(
        self, name: str, prior: Prior, param_or_closure: str | Getter, setting_closure: Setter | None = None
    ) -> None:
        """Put a prior on a hyperparameter. Objectives add its log density.

        Args:
            name: The name of the prior, as a submodule and as a Pyro site.
            prior: The distribution.
            param_or_closure: The name of an attribute, or a function from the module to the value.
            setting_closure: ``(module, value) -> None``, which lets a sampler set a value that a function gives.
        """
        if not isinstance(prior, torch.nn.Module):
            raise TypeError(f"{name} must come from covary.priors, and {type(prior).__name__} does not.")
        if isinstance(param_or_closure, str):
            if not hasattr(self, param_or_closure):
                raise AttributeError(f"Unknown parameter {param_or_closure} for {type(self).__name__}.")
            attribute = Attribute(param_or_closure)
            closures: tuple[Getter, Setter | None] = attribute, setting_closure or attribute.set
        elif inspect.signature(param_or_closure).parameters:
            closures = param_or_closure, setting_closure
        else:
            raise ValueError(f"The closure for {name} must take the module as its argument.")
        self.add_module(name, prior)
        self._priors[name] = prior, *closures

    def named_priors(self) -> Iterator[tuple[str, Module, Prior, Getter, Setter | None]]:
        """``(name, module, prior, closure, setting_closure)`` for every prior. ``closure(module)`` is the value."""
        for prefix, module in _modules_having(self, "_priors"):
            for name, closures in module._priors.items():
                yield prefix + name, module, getattr(module, name), *closures[-2:]

    def sample_from_prior(self, prior_name: str) -> None:
        """Set the hyperparameter of this module's prior ``prior_name`` to a draw from it."""
        if prior_name not in self._priors:
            raise RuntimeError(f"{type(self).__name__} has no prior named {prior_name!r}.")
        setter = self._priors[prior_name][-1]
        if setter is None:
            raise RuntimeError(f"{prior_name} was registered without a setting_closure, so it cannot set its value.")
        prior = getattr(self, prior_name)
        setter(self, prior().detach() if isinstance(prior, Prior) else prior.sample())

    # Pyro.

    def to_random_module(self) -> Self:
        """A copy in which setting a hyperparameter keeps the graph, so that gradients reach what it was set to."""
        return random_modules.random_copy(self, shared=False)

    to_pyro_random_module = to_random_module

    def pyro_sample_from_prior(self) -> Self:
        """A copy in which each hyperparameter that has a prior is a ``pyro.sample`` site, named as the prior is."""
        return random_modules.sampled_from_priors(_without_draws(self))

    def pyro_load_from_samples(self, samples_dict: Mapping[str, Tensor]) -> None:
        """Become a batch of S draws. ``samples_dict`` has ``[S, ...]`` for each site of `pyro_sample_from_prior`."""
        values = random_modules.raw_draws(_without_draws(self), samples_dict)
        if not values:
            raise RuntimeError(f"{type(self).__name__} has no priors, so there is nothing to load.")
        self._covary_load_draws(values)

    def local_load_samples(self, samples_dict: Mapping[str, Tensor], memo: Any, prefix: str) -> None:
        """`pyro_load_from_samples` for this module's own priors, at the sites ``prefix.name``. ``memo`` is unused."""
        if values := random_modules.raw_draws(_without_draws(self), samples_dict, prefix and f"{prefix}.", own=True):
            self._covary_load_draws(values)

    def _covary_unload_draws(self) -> None:
        """Hook for a model that holds a batch of hyperparameter draws: keep only the last draw."""

    def _covary_load_draws(self, values: Mapping[str, Tensor]) -> None:
        """Become a batch, given the raw values ``[S, *shape]`` of some parameters by name."""
        random_modules.load_draws(self, values)

    # Terms that a module adds to the objective.

    def register_added_loss_term(self, name: str) -> None:
        """Reserve ``name`` for a term of the objective, which ``forward`` supplies with `update_added_loss_term`."""
        self._added_loss_terms[name] = None

    def update_added_loss_term(self, name: str, added_loss_term: Any) -> None:
        """Store ``added_loss_term``, an `AddedLossTerm` or None, under a registered ``name``."""
        if name not in self._added_loss_terms:
            raise RuntimeError(f"The loss term {name!r} was never registered with register_added_loss_term.")
        if not isinstance(added_loss_term, AddedLossTerm | None):
            raise RuntimeError(f"A loss term must be an mlls.AddedLossTerm, not {type(added_loss_term).__name__}.")
        self._added_loss_terms[name] = added_loss_term

    def named_added_loss_terms(self) -> Iterator[tuple[str, Any]]:
        """``(name, term)`` for every term that is set, those of submodules included."""
        for prefix, module in _modules_having(self, "_added_loss_terms"):
            yield from ((prefix + name, term) for name, term in module._added_loss_terms.items() if term is not None)

    def added_loss_terms(self) -> Iterator[Any]:
        """Every term that is set, those of submodules included."""
        return (term for _, term in self.named_added_loss_terms())

    # State dicts.

    def load_strict_shapes(self, value: bool) -> None:
        """With ``value=False``, loading a state dict may change the shapes of parameters, to a batch for instance."""
        for module in self.modules():
            if isinstance(module, Module):
                module._covary_strict_shapes = value

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        for name, tensor in (*self._parameters.items(), *self._buffers.items()):
            if tensor is not None and not self._covary_strict_shapes and prefix + name in state_dict:
                tensor.data = tensor.new_empty(state_dict[prefix + name].shape)
        drop_caches(self)
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)


class RandomModuleMixin(Module):
    """Listed before a module's class, it makes that behave as the result of `Module.to_random_module` does."""

    _covary_random = True

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)


def _outlives_forward(term: Any) -> bool:
    """Whether a loss term holds only modules and constants, and so does not belong to one forward pass."""
    lasting = torch.nn.Module | torch.nn.Parameter | int | float | str | None
    return hasattr(term, "__dict__") and all(isinstance(value, lasting) for value in vars(term).values())


def without_graph(value: Any) -> Any:
    """The value with every non-leaf tensor in it detached, or the same object if it has none."""
    if isinstance(value, Tensor):
        return value if value.is_leaf else value.detach()
    if isinstance(value, Covariance):
        return value.detach()
    if isinstance(value, MultivariateNormal):
        return value.with_moments(value.loc.detach(), value.lazy_covariance.detach())
    if type(value) in (tuple, list, dict):
        before = list(value.values() if isinstance(value, dict) else value)
        after = [without_graph(item) for item in before]
        if any(old is not new for old, new in zip(before, after, strict=True)):
            return dict(zip(value, after, strict=True)) if isinstance(value, dict) else type(value)(after)
    return value


def _shaped_like(target: Tensor, value: Any, label: str) -> Tensor:
    """``value`` reshaped or broadcast to the target's shape, in its dtype and on its device."""
    given = value.detach() if isinstance(value, Tensor) else torch.as_tensor(value, dtype=target.dtype, device="cpu")
    tensor = cast_to(given, target.device, target.dtype)
    if tensor.numel() == target.numel():
        return tensor.reshape(target.shape)
    try:
        return tensor.expand_as(target)
    except RuntimeError:
        raise ShapeError(
            f"{label} has shape {tuple(target.shape)}, which {tuple(tensor.shape)} does not fit."
        ) from None


def _out_of_bounds(label: str, raw: str, constraint: Interval) -> OutOfBoundsError:
    return OutOfBoundsError(
        f"The new {label} is out of bounds of its constraint, {constraint!r}.\n"
        f"Widen that first: pass a constraint to the constructor, or call register_constraint({raw!r}, ...)."
    )


def constraint_of(module: Module, raw: str) -> Interval | None:
    """The constraint of the module's own parameter ``raw``, or None."""
    return module._modules.get(f"{raw}_constraint")  # type: ignore[return-value]


def constrained_value(module: Module, raw: str) -> Any:
    """The constrained value of the module's own parameter ``raw``, or None if it has no such parameter."""
    folded = module._buffers.get(f"{raw}_folded")
    if folded is not None:
        return folded
    parameters = module._parameters
    parameter = parameters[raw] if raw in parameters else getattr(module, raw, None)
    constraint = constraint_of(module, raw)
    if parameter is None or constraint is None:
        return parameter
    if not module.training and parameter.requires_grad and torch.is_grad_enabled() and not capturing():
        parameter = parameter.clone()  # a prediction's gradient must not follow a later change to it
    return constraint.transform(parameter)


def set_constrained(module: Module, raw: str, value: Any) -> None:
    """Set the module's parameter ``raw`` from a constrained value, which must be finite and within bounds."""
    label = f"{type(module).__name__}.{raw.removeprefix('raw_')}"
    if getattr(module, raw, None) is None:
        raise RuntimeError(f"There is no {label} to set.")
    if module._covary_random:
        random_modules.rebind(module, raw, value, constraint_of(module, raw))
        return
    value, constraint = _shaped_like(getattr(module, raw), value, label), constraint_of(module, raw)
    require_finite({f"The new {label}": value}, "A hyperparameter must be finite.")
    if constraint is not None and constraint.enforced:
        lower, upper = (bound.to(value) for bound in constraint)
        inside = value.clamp(lower, upper)
        # Bounds are often stored in float32, and a value on one must not fail for that rounding.
        if ((value - inside).abs() > 2e-7 * inside.abs()).any():
            raise _out_of_bounds(label, raw, constraint)
        # A value on a bound has an infinite raw value; a large one gives the same result and stays finite.
        value = constraint.inverse_transform(inside).nan_to_num(torch.nan, 80.0, -80.0)
    module.initialize(**{raw: value})


def register_constructor_prior(module: Module, prior_name: str, prior: Prior, name: str) -> None:
    """Put a constructor's prior on the `Constrained` attribute ``name``."""
    if any(is_overridden(module, member) for member in (name, f"_{name}_param", f"_{name}_closure")):
        module.register_prior(prior_name, prior, Closures(name), Closures(name).set)
    else:
        module.register_prior(prior_name, prior, name)


def require_finite_parameters(module: Module) -> None:
    """Raise `NanError`, naming the parameter, if any in the module or its submodules is NaN or infinite."""
    if capturing() or all_finite(*[p for m in descendants(module) for p in m._parameters.values() if p is not None]):
        return
    for name, parameter, constraint in module.named_parameters_and_constraints():
        # GPyTorch stores a value on its bound as an infinite raw value, which is harmless.
        if constraint is None or not all_finite(constraint.transform(parameter)):
            advice = "Training has probably diverged. Reload or reset it, and lower the learning rate."
            require_finite({f"The parameter {name}": parameter}, advice)


def drop_caches(module: Module) -> None:
    """Drop this module's memoized results, and call its ``_clear_cache``."""
    vars(module).pop("_memoize_cache", None)  # where `utils.memoize.cached` keeps its results
    module._clear_cache()


def _modules_having(root: Module, having: str) -> list[tuple[str, Module]]:
    """The submodules whose dict ``having`` is not empty, with name prefixes. Usually none, so no names are built."""
    if not any(module.__dict__.get(having) for module in descendants(root)):
        return []
    return [(prefix, module) for prefix, module in prefixed_modules(root) if isinstance(module, Module)]


def _without_draws(module: Module) -> Module:
    """The module, or if any part of it holds draws, a copy with only the last of them."""
    if not any(vars(part).get("_covary_draws") for part in descendants(module)):
        return module
    with uncaptured():
        single = copy.deepcopy(module)
        for part in descendants(single):
            if isinstance(part, Module):
                part._covary_unload_draws()
    return single
