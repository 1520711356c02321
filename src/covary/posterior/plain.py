"""The commonest prior, a constant mean and a scaled radial kernel, which is known without running ``forward``."""

from __future__ import annotations

import dis
import math
from collections.abc import Sequence
from functools import lru_cache
from types import CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from covary._runtime.overrides import has_custom_call, is_built_in, is_overridden, runs_no_user_code
from covary._runtime.registries import has_any_hook, own_modules
from covary.distributions import MultivariateNormal
from covary.kernels import MaternKernel, RBFKernel, ScaleKernel
from covary.means import ConstantMean, ZeroMean
from covary.module import Module
from covary.posterior.conditioning import Conditioning
from covary.posterior.fused import FusedMoments, ScaledRadial

_ATTRIBUTES, _VARIABLES = {"LOAD_ATTR", "LOAD_METHOD"}, {"LOAD_GLOBAL", "LOAD_DEREF"}
# With any other instruction, of this Python or a later one, there is no proof.
_STRAIGHT = {"CALL", "COPY_FREE_VARS", "NOP", "PRECALL", "PUSH_NULL", "RESUME", "RETURN_VALUE"}
_PATH_TO_NORMAL = {"distributions", "MultivariateNormal"}


def plain_parts(model: Any) -> list[torch.nn.Module] | None:
    """The modules of the mean and the kernel, if ``forward`` provably just puts their results in a normal."""
    forward = type(model).forward
    if type(forward) is not FunctionType or "forward" in vars(model) or model._covary_draws is not None:
        return None
    if (names := _names_in_three_calls(forward.__code__, _is_in_eval_mode(model))) is None:
        return None
    (attributes, variables), children = names, own_modules(model)
    try:
        cells = zip(forward.__code__.co_freevars, forward.__closure__ or (), strict=True)
        scope = {name: cell.cell_contents for name, cell in cells if name in variables}
        values = [scope[name] if name in scope else forward.__globals__[name] for name in variables]
        parts: list[Any] = [children[name] for name in attributes - _PATH_TO_NORMAL]
    except (KeyError, ValueError):
        return None
    is_ours = [v is MultivariateNormal or is_covary_module(v) for v in values]
    is_shadowed = [hasattr(type(model), name) or name in vars(model) for name in attributes]
    if not all(is_ours) or any(is_shadowed) or len(parts) != 2 or children.keys() & _PATH_TO_NORMAL:
        return None
    if type(model).__getattr__ is not Module.__getattr__:  # it could put other modules in their place
        return None
    mean, kernel = parts if type(parts[0]) in (ConstantMean, ZeroMean) else parts[::-1]
    kernels = [kernel, kernel.base_kernel] if type(kernel) is ScaleKernel else [kernel]
    if type(mean) not in (ConstantMean, ZeroMean) or type(kernels[-1]) not in (RBFKernel, MaternKernel):
        return None
    if is_overridden(kernels[-1], "covar_dist") or not all(map(runs_no_user_code, parts)):
        return None
    found = [mean, *kernels]
    return None if _is_intercepted(model, found) else found


def is_covary_module(value: Any) -> bool:
    """Whether it is one of covary's Python modules, or one that `covary.install` has put in GPyTorch's place."""
    return type(value) is ModuleType and (
        value.__name__.partition(".")[0] == "covary" or is_built_in(type(value.__loader__))
    )


def _is_in_eval_mode(model: Any) -> bool:
    return vars(model).get("training") is False and not hasattr(type(model), "training")


def _is_intercepted(model: torch.nn.Module, parts: Sequence[torch.nn.Module]) -> bool:
    return has_any_hook(model, *parts) or any(map(has_custom_call, parts))


@lru_cache(maxsize=256)
def _names_in_three_calls(code: CodeType, in_eval_mode: bool) -> tuple[frozenset[str], frozenset[str]] | None:
    """The attributes and outer variables that a function of ``(self, x)`` names, if it only makes three calls."""
    instructions = [*dis.get_instructions(code)]
    if in_eval_mode:
        instructions = _past_training_branch(instructions, code.co_varnames[:1])
    kinds = [instruction.opname for instruction in instructions]
    others = {kind for kind in kinds if not kind.startswith(("LOAD_FAST", "STORE_FAST"))}
    if code.co_argcount != 2 or kinds.count("CALL") != 3 or others - _STRAIGHT - _ATTRIBUTES - _VARIABLES:
        return None
    attributes, variables = (
        {i.argval for i in instructions if i.opname in group} for group in (_ATTRIBUTES, _VARIABLES)
    )
    return frozenset(attributes), frozenset(variables)


def _past_training_branch(instructions: list[dis.Instruction], own_name: tuple[str, ...]) -> list[dis.Instruction]:
    """What runs in eval mode, if a method opens with ``if self.training:``. Otherwise all of it."""
    match [i for i in instructions if i.opname not in ("COPY_FREE_VARS", "RESUME", "TO_BOOL")]:
        case [load, read, jump, *rest] if (
            (load.opname.startswith("LOAD_FAST") and load.argval in own_name)
            and (read.opname, read.argval) == ("LOAD_ATTR", "training")
            and jump.opname in ("POP_JUMP_IF_FALSE", "POP_JUMP_FORWARD_IF_FALSE")
        ):
            return [i for i in rest if i.offset >= jump.argval]
    return instructions


class PlainPrior(NamedTuple):
    """The values of a model's `plain_parts`. They hold for as long as its state and its code are unchanged."""

    parts: list[torch.nn.Module]
    constant: Tensor
    kernel: ScaledRadial
    fused: FusedMoments

    @classmethod
    def of(cls, conditioning: Conditioning, fused: FusedMoments | None) -> PlainPrior | None:
        model, points = conditioning.model, conditioning.points()
        if fused is None or conditioning.options or len(points) > 1 or (parts := plain_parts(model)) is None:
            return None
        x = points[0][..., :1, :].clone()
        prior = conditioning.forward(model, x)
        found = fused.kernel_of(prior.lazy_covariance)
        if found is None or type(prior) is not MultivariateNormal or prior.loc.dtype != x.dtype:
            return None
        if not found[0].is_set_to(x):  # not `is`: under no_grad a kernel may detach its inputs
            return None
        profile, lengthscale, scale = found[1]
        kernel = ScaledRadial(profile, lengthscale.clone(), None if scale is None else scale.clone())
        return cls(parts, prior.loc.clone(), kernel, fused)

    def predict(self, model: torch.nn.Module, inputs: Sequence[Tensor]) -> MultivariateNormal | None:
        """The posterior, differentiable in the test points alone. If None, the general path gives it or the error."""
        if len(inputs) > 1 or _is_intercepted(model, self.parts):
            return None
        (x,), constant = inputs, self.constant
        # A copy, since the caller may reuse its tensor before the backward pass.
        moments = self.fused.moments(x.clone() if x.requires_grad else x, self.kernel)
        if moments is None:
            return None
        mean = constant + moments[0]
        return MultivariateNormal(mean, moments[1]) if math.isfinite(mean.sum().item()) else None
