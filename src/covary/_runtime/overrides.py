"""What a user has changed about a built-in part, so that each override, hook and keyword is honored or refused."""

import inspect
import os
import warnings
from collections.abc import Callable, Iterable
from types import BuiltinFunctionType
from typing import Any

import torch

from covary.errors import GPInputWarning

# Members through which GPyTorch computes a result, and which have no counterpart in covary's computation.
# A class has the entry of its nearest listed base.
_UNCALLED = {
    "ArcKernel": ("default_delta_func",),
    "GaussHermiteQuadrature1D": ("_locs_and_weights", "locations", "weights"),
    "CiqVariationalStrategy": ("_ngd",),
    "GaussianLikelihoodWithMissingObs": ("_get_masked_obs",),
    "GridInterpolationKernel": ("_compute_grid", "_inducing_forward", "_tight_grid_bounds"),
    "GridKernel": ("grid",),
    "GridInterpolationVariationalStrategy": ("_expand_inputs",),
    "HammingIMQKernel": ("_imq",),
    "InducingPointKernel": ("_covar_diag", "_get_covariance", "_inducing_inv_root", "_inducing_mat"),
    "Matern52KernelGrad": ("covar_dist",),
    "NNVariationalStrategy": ("_cholesky_factor", "_firstk_kl_helper", "_kl_divergence", "_stochastic_kl_helper"),
    "PeriodicKernel": ("covar_dist",),
    "RBFKernelGrad": ("covar_dist",),
    "RFFKernel": ("_featurize", "_init_weights"),
    "SpectralMixtureKernel": ("_create_input_grid",),
    "VariationalStrategy": ("_compute_predictive_updates",),
}


def is_built_in(kind: type) -> bool:
    """Whether covary itself defines the class."""
    return kind.__module__.startswith("covary.")


def is_overridden(part: object, name: str) -> bool:
    """Whether a method or property of the part is the user's: from a subclass, or patched onto it or its class."""
    if name in part.__dict__:
        return True
    member = getattr(type(part), name, None)
    if member is None:
        return False
    function = member.fget if isinstance(member, property) else member
    # Not __module__, which functools.wraps copies from the function that was replaced.
    return not getattr(function, "__globals__", {}).get("__name__", "").startswith("covary.")


def has_hooks(module: torch.nn.Module) -> bool:
    """Whether the module has a forward hook or pre-hook."""
    return bool(module._forward_hooks or module._forward_pre_hooks)


def has_custom_call(module: torch.nn.Module) -> bool:
    """Whether calling the module may give something other than what its built-in class gives."""
    if has_hooks(module) or is_overridden(module, "forward"):
        return True
    return type(module).__call__ is not torch.nn.Module.__call__ and is_overridden(module, "__call__")


def runs_no_user_code(root: torch.nn.Module) -> bool:
    """Whether a module and all below it are built in, with no hook, patched method or function of the user's."""
    modules = [root]
    for module in modules:
        kind = type(module)
        if not (is_built_in(kind) or kind is torch.nn.ModuleList) or has_hooks(module):
            return False
        if any(map(_is_user_function, module.__dict__.values())):
            return False
        modules += [child for child in module._modules.values() if child is not None]
    return True


def _is_user_function(value: Any) -> bool:
    if not callable(value) or isinstance(value, torch.nn.Module | BuiltinFunctionType):
        return False
    return not getattr(value, "__globals__", {}).get("__name__", "").startswith(("covary.", "torch."))


def call_with_hooks(module: torch.nn.Module, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """``function(*args, **kwargs)`` between the module's forward hooks, for a call that bypasses ``forward``."""
    for key, hook in list(module._forward_pre_hooks.items()):
        if key in module._forward_pre_hooks_with_kwargs:
            args, kwargs = hook(module, args, kwargs) or (args, kwargs)
        elif (changed := hook(module, args)) is not None:
            args = changed if isinstance(changed, tuple) else (changed,)
    result = function(*args, **kwargs)
    for key, hook in list(module._forward_hooks.items()):
        given = (args, kwargs) if key in module._forward_hooks_with_kwargs else (args,)
        if (changed := hook(module, *given, result)) is not None:
            result = changed
    return result


def uncalled_members(kind: type) -> tuple[str, ...]:
    """The members that a subclass could override in GPyTorch, and that would have no effect here."""
    listed = (base.__name__ for base in kind.__mro__ if is_built_in(base) and base.__name__ in _UNCALLED)
    return _UNCALLED.get(next(listed, ""), ())


def refuse_overrides(part: object, names: Iterable[str], advice: str) -> None:
    """Raise ``NotImplementedError`` if the user has overridden any of these members, which covary would ignore."""
    for name in names:
        if is_overridden(part, name):
            raise NotImplementedError(f"{type(part).__name__} overrides {name}, which covary does not call.\n{advice}")


def refuse_uncalled(module: Any, advice: str) -> None:
    """`refuse_overrides` for the `uncalled_members` of a covary module, which its class has looked up once."""
    if names := module._covary_uncalled:
        refuse_overrides(module, names, advice)


def takes_argument(method: Callable[..., Any], position: int) -> bool:
    """Whether a bound method accepts a positional argument at this index."""
    kinds = [parameter.kind for parameter in inspect.signature(method).parameters.values()]
    positional = inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD
    return inspect.Parameter.VAR_POSITIONAL in kinds or sum(kind in positional for kind in kinds) > position


def warn_of_unused(part: object, names: Iterable[str], advice: str) -> None:
    """Name the keywords that have no effect. GPyTorch ignores them too, so its scripts must still run."""
    if listed := ", ".join(f"{name}=" for name in names):
        warnings.warn(
            f"{type(part).__name__} ignores {listed}. {advice}", GPInputWarning, stacklevel=_level_of_caller()
        )


def warn_of_unknown(part: object, names: Iterable[str], advice: str) -> None:
    """`warn_of_unused` for a constructor's leftover keywords, unless a user's subclass may have read them."""
    if names and is_built_in(type(part)):
        warn_of_unused(part, names, advice)


def _level_of_caller() -> int:
    """The ``stacklevel`` of the nearest frame outside covary and torch."""
    packages = tuple(os.path.dirname(file) + os.sep for file in (os.path.dirname(__file__), torch.__file__))
    frame, level = inspect.currentframe(), 0
    while frame is not None and frame.f_code.co_filename.startswith(packages):
        frame, level = frame.f_back, level + 1
    return level
