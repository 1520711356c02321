"""Making a GPyTorch module's twin: covary's constructor builds it, and the source's state is then copied in."""

import inspect
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from itertools import chain
from operator import attrgetter
from types import FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor

from covary._runtime.copying.copier import contents, is_cache
from covary._runtime.copying.origins import derives_from, is_gpytorch, module_name_of, package_of
from covary.compat.conversion.names import counterpart
from covary.compat.conversion.parts import BetaPrior, GridInterpolationKernel, PositiveIndexKernel
from covary.compat.conversion.rebinding import Rebinder
from covary.constraints import softplus
from covary.covariance import Dense
from covary.distributions import MultitaskMultivariateNormal, MultivariateNormal
from covary.errors import ConversionError
from covary.module import Attribute, Module

# How to read the constructor arguments that no attribute is named after. Where an argument only initializes a
# parameter, its shape is all that matters, because the source's values are copied afterwards.
_ARGUMENTS: dict[str, Callable[[Any], Any]] = {
    "a": lambda m: m.low,
    "b": lambda m: m.high,
    "base_kernels": lambda m: [kernel.data_covar_module for kernel in m.covar_module_list],
    "base_means": lambda m: list(m.base_means),
    "concentration0": lambda m: m._buffered_concentration0,
    "concentration1": lambda m: m._buffered_concentration1,
    "covar_variational_strategy": lambda m: m.base_variational_strategy,
    "eta": lambda m: m.correlation_prior.eta,
    "grid_bounds": lambda m: list(zip(m.grid[0].tolist(), m.grid[-1].tolist(), strict=True)),
    "grid_size": lambda m: [len(axis) for axis in m.grid] if hasattr(m, "grid_sizes") else len(m.grid),
    "input_size": lambda m: m.weights.shape[-2],
    "learn_inducing_locations": lambda m: "inducing_points" in m._parameters,
    "n": lambda m: m.correlation_prior.n,
    "num_deltas": lambda m: m.raw_Z.shape[-2],
    "num_tasks": lambda m: _first(m, "raw_var", "raw_noise", "covar_module_list.0.task_covar_module.raw_var").shape[-1],
    "scale_tril": lambda m: m._unbroadcasted_scale_tril,
    "X_init": lambda m: _first(m, "X", "q_mu"),
}
_NOT_ARGUMENTS = {"covariance_matrix", "precision_matrix", "validate_args", "noise_prior", "prior"}
# GPyTorch's own bookkeeping, for which we have ours or need none.
_NOT_COPIED = {
    *("_constraints", "_load_strict_shapes", "_strict_init", "_Kernel__pdist_supports_batch", "distance_module"),
    *("_priors", "_added_loss_terms", "_train_targets", "prediction_strategy", "correlation_prior", "_beta"),
    "train_neighbors",
    # A GPyTorch module calls its forward directly, so hooks on it have never run.
    *("_forward_hooks", "_forward_pre_hooks"),
    *("_parameters", "_buffers", "_modules", "_non_persistent_buffers_set", "_load_state_dict_pre_hooks"),
}
_PARTS = {
    ("botorch", "BetaPrior"): BetaPrior,
    ("botorch", "PositiveIndexKernel"): PositiveIndexKernel,
    ("gpytorch", "GridInterpolationKernel"): GridInterpolationKernel,
}
_UNKNOWN: Any = object()
_REFUSED = "Cannot convert"
ADVICE = "Replace that part, or write the model with covary and load the source's state_dict into it."


def _first(module: torch.nn.Module, *names: str) -> Tensor:
    parameters = dict(module.named_parameters())
    return parameters[next((name for name in names if name in parameters), names[0])]


def _part(kind: Any) -> type | None:
    return _PARTS.get((package_of(kind), kind.__name__)) if isinstance(kind, type) else None


def conversion_error(path: str, module: Any, reason: str) -> ConversionError:
    """The error for the module at the dotted ``path`` in the model."""
    return ConversionError(f"{_REFUSED} {path} ({type(module).__name__}): {reason}")


class Translator(Rebinder):
    """Copies the modules ``roots``, given by name, with a covary twin in the place of each GPyTorch module."""

    def __init__(self, roots: dict[str, torch.nn.Module]) -> None:
        named = [pair for name, root in reversed(roots.items()) for pair in root.named_modules(prefix=name)]
        self.paths = {id(module): path for path, module in named}
        tensors = (tensor for root in roots.values() for tensor in chain(root.parameters(), root.buffers()))
        super().__init__([*self.paths, *map(id, tensors)])
        self.roots = roots
        self.twins: list[tuple[Any, Any, Any]] = []
        """Each source, its twin, and the class of ours that built it."""

    def translate(self) -> dict[str, Any]:
        """The converted roots, by name."""
        result = {name: self(root) for name, root in self.roots.items()}
        self.finish()
        return result

    def finish(self) -> None:
        """Restore the parameters that constructors have changed, rebuild derived state, and attach the priors."""
        for source, made in list(self.memo.values()):
            if isinstance(source, torch.nn.Parameter):
                made.requires_grad_(source.requires_grad).data = source.detach().clone()
        for source, twin, base in self.twins:
            state = {name: t for name, t in (*twin._parameters.items(), *twin._buffers.items()) if t is not None}
            # A covary module recomputes its derived state when a state dict is loaded.
            base._load_from_state_dict(twin, state, "", {}, False, [], [], [])
            for name, (_, getter, setter) in vars(source).get("_priors", {}).items():
                twin._priors[name] = getattr(twin, name), *self.closures(source, twin, name, getter, setter)

    def conversion_error(self, module: Any, reason: str) -> ConversionError:
        return conversion_error(self.paths.get(id(module), "a module that the model refers to"), module, reason)

    def made(self, value: Any) -> Any:
        return _part(value) or super().made(value)

    def other(self, value: Any) -> Any:
        if derives_from(value, "linear_operator", "LinearOperator"):
            return Dense(value.to_dense().detach().clone())
        if derives_from(value, "gpytorch", "MultitaskMultivariateNormal"):
            return MultitaskMultivariateNormal(
                self(value.mean), self(value.lazy_covariance_matrix), interleaved=value._interleaved
            )
        if derives_from(value, "gpytorch", "MultivariateNormal"):
            return MultivariateNormal(self(value.mean), self(value.lazy_covariance_matrix))
        if is_gpytorch(value):
            raise ConversionError(
                f"it holds a {module_name_of(value)}.{type(value).__name__}, which has no counterpart."
            )
        return super().other(value)

    def module(self, value: torch.nn.Module) -> torch.nn.Module:
        try:
            return self.twin(value) if derives_from(value, "gpytorch") else super().module(value)
        except Exception as error:
            if str(error).startswith(_REFUSED):  # a part has been named already
                raise
            cause = error if isinstance(error, ConversionError) else f"{type(error).__name__}: {error}"
            raise self.conversion_error(value, f"{cause}\n{ADVICE}") from error

    def twin(self, source: Any) -> torch.nn.Module:
        """The covary module for one GPyTorch module, with its parts converted too."""
        if derives_from(source, "gpytorch", "PiecewisePolynomialKernel") and source.q == 2:
            raise self.conversion_error(
                source,
                "for q=2, GPyTorch has a wrong coefficient and covary the textbook's, so the predictions would differ."
                "\nUse q=1 or q=3, or build the model with covary and train it again.",
            )
        library = next(k for k in type(source).__mro__ if is_gpytorch(k) or _part(k))
        base, kind = self(library), self(type(source))
        if not isinstance(base, type):
            raise ConversionError(f"covary has no {library.__name__}.")
        # The twin gets the user's class only once it is complete, so that no constructor of the user's runs.
        blank = _concrete(base)
        twin = self.keep(source, blank.__new__(blank))
        positional, named = self.arguments(source, base)
        blank.__init__(twin, *positional, **named)
        self.fill(twin, source, {f"{mark}{name}" for name in named for mark in ("", "_")})
        object.__setattr__(twin, "__class__", kind)
        self.twins.append((source, twin, base))
        return twin

    def arguments(self, source: Any, base: Any) -> tuple[list[Any], dict[str, Any]]:
        """The positional and keyword arguments with which covary's class ``base`` builds a module like ``source``."""
        positional: list[Any] = []
        named: dict[str, Any] = {}
        for name, parameter in _signature(base).items():
            optional = parameter.default is not parameter.empty or parameter.kind is parameter.VAR_POSITIONAL
            if optional and (name in _NOT_ARGUMENTS or name.endswith(("_prior", "_constraint"))):
                continue
            value = _argument(source, name)
            if value is _UNKNOWN:
                if not optional:
                    raise ConversionError(f"its {name} cannot be told from its attributes.")
            elif parameter.kind is parameter.VAR_POSITIONAL:
                positional = [self(item) for item in value]
            elif type(parameter.default) is bool and isinstance(value, torch.nn.Parameter | None):
                named[name] = value is not None  # such as bias=True, stored as a parameter named bias
            elif type(value) is torch.nn.Softplus and (value.beta, value.threshold) == (1, 20):
                named[name] = softplus  # the same function, but ours reaches ONNX in float64
            else:
                named[name] = self(value)
        return positional, named

    def fill(self, twin: Any, source: Any, given: set[str]) -> None:
        """Replace the state that the constructor made with the source's. State that only covary has stays.

        ``given`` names the attributes that the constructor has set from its arguments.
        """
        own, base = vars(twin), type(twin)

        def wanted(name: str, value: Any) -> bool:
            if name in _NOT_COPIED or is_cache(source, name) or isinstance(getattr(base, name, None), property):
                return False
            return not (name in own and (name in given or _is_internal(value)))

        derived = {name: twin._buffers[name] for name in twin._non_persistent_buffers_set - source._buffers.keys()}
        only_ours = {name: module for name, module in twin._modules.items() if name not in source._modules}
        own["_parameters"] = {name: self(value) for name, value in source._parameters.items()}
        own["_buffers"] = derived | {name: self(value) for name, value in source._buffers.items()}
        own["_non_persistent_buffers_set"] = derived.keys() | source._non_persistent_buffers_set
        own["_modules"] = {name: self(part) for name, part in source._modules.items() if wanted(name, part)} | only_ours
        for name in (*own["_parameters"], *own["_buffers"], *own["_modules"]):
            own.pop(name, None)
        for name, value in vars(source).items():
            if wanted(name, value):
                store = twin._buffers if name in twin._buffers else own
                store[name] = self(value)
        if isinstance(twin, Module):
            twin._covary_defaults, twin._priors = {}, {}  # `fit` starts from these values, whatever they are
            for name, term in vars(source).get("_added_loss_terms", {}).items():
                twin._added_loss_terms[name] = self.loss_term(term)

    def loss_term(self, term: Any) -> Any:
        """A converted added loss term, or None if the next forward pass makes it anew, as it does most.

        A term is kept only if it holds nothing but modules, parameters and constants.
        """
        persistent = torch.nn.Module | torch.nn.Parameter | int | float | str | None
        if term is None or not all(isinstance(value, persistent) for value in vars(term).values()):
            return None
        if derives_from(term, "gpytorch", "NoiseModelAddedLossTerm"):
            return self(type(term))(self(term.noise_mll.model))
        return None if is_gpytorch(term) else self(term)

    def closures(self, source: Any, twin: Any, name: str, getter: Any, setter: Any) -> tuple[Any, Any]:
        """The getter and setter of the value that the prior ``name`` is over.

        The user's own are rebuilt. For GPyTorch's, the twin's attribute that gives the same value is looked for.
        """
        home = getattr(getter, "__func__", getter)
        if not (is_gpytorch(home) or (package_of(home) == "botorch" and isinstance(twin, PositiveIndexKernel))):
            return self(getter), None if _is_internal(setter) else self(setter)
        value = getter(source)
        value = (value() if isinstance(value, MethodType) else value).to_dense()
        captured = [item for cell in getattr(home, "__closure__", None) or () for item in contents(cell)]
        exact = [item for item in captured if isinstance(item, str)]
        properties = [key for key in dir(type(twin)) if isinstance(getattr(type(twin), key, None), property)]
        likely = sorted([*properties, *twin._parameters], key=lambda key: -len(key) * (f"{key}_" in name))
        # First a name that the closure holds, then those that the prior is named after, and then all others.
        for key in (*exact, *likely, "_eval_covar_matrix", "_eval_corr_matrix"):
            with suppress(Exception):
                ours = _Method(key) if key.startswith("_eval") else Attribute(key)
                found = ours(twin)
                if key in exact or (found.shape == value.shape and torch.allclose(found, value, equal_nan=True)):
                    sets = ours.set if type(ours) is Attribute and setter is not None else None
                    return ours, sets
        raise self.conversion_error(source, f"covary cannot tell what {name} is a prior over.\n{ADVICE}")


class _Method(Attribute):
    """A prior's getter that calls a method of the module."""

    def __call__(self, module: Module) -> Tensor:
        return getattr(module, self.name)()


@cache
def _concrete(base: type) -> Any:
    """A subclass of ``base`` that can be instantiated even if ``base`` is abstract."""
    blank: Any = type(base)(base.__name__, (base,), {"__module__": base.__module__})
    blank.__abstractmethods__ = frozenset()
    return blank


def _signature(base: Any) -> dict[str, inspect.Parameter]:
    """The constructor's parameters, and the kernels' common ones, which most of them take as ``**kwargs``."""
    _, *parameters = inspect.signature(base.__init__).parameters.values()
    named = {p.name: p for p in parameters if p.kind is not p.VAR_KEYWORD}
    if len(named) < len(parameters) and hasattr(base, "has_lengthscale"):
        common = ("ard_num_dims", "batch_shape", "active_dims")
        return {name: inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None) for name in common} | named
    return named


def _argument(source: Any, name: str) -> Any:
    """What the source's constructor was given under this name, as far as its attributes tell."""
    readers: list[Any] = [attrgetter(f"_{name}"), attrgetter(name), _ARGUMENTS.get(name)]
    for read in filter(None, readers):
        with suppress(AttributeError, KeyError, RuntimeError):
            value = read(source)
            return _UNKNOWN if _is_internal(value) else value
    return _UNKNOWN


def _is_internal(value: Any) -> bool:
    """Whether it is a function or helper of GPyTorch's with no counterpart, for which our constructor has its own."""
    if isinstance(value, MethodType | FunctionType):
        function = getattr(value, "__func__", value)
        return is_gpytorch(function) and counterpart(function) is None
    return type(value).__name__ == "_DeepGPVariationalStrategy"
