"""The posterior density of a model's hyperparameters, over unbounded coordinates."""

import copy
import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from covary._tensors import float64_device, widened
from covary.errors import NanError
from covary.mlls import ExactMarginalLogLikelihood
from covary.models import ExactGP, draws
from covary.module import Attribute, Module
from covary.training.coordinates import allowed_range, bounds_of
from covary.training.fitting import leave_inference_mode

LogDensity = Callable[[np.ndarray], tuple[float, np.ndarray]]
"""From a position to the log density there, and its gradient."""


class _Axis:
    """One parameter, by the logarithm of its value's distance from a bound, or by its logit between two.

    Raw values would do, but softplus leaves a heavy tail heavy, and knows nothing of a prior's support.
    """

    def __init__(self, model: ExactGP, name: str) -> None:
        path, _, raw = name.rpartition(".")
        module = model.get_submodule(path)
        self.name, self.label = name, name.removesuffix(raw) + raw.removeprefix("raw_")
        self.parameter = module.get_parameter(raw)
        self.slots = [
            (m._parameters, key) for m in model.modules() for key, p in m._parameters.items() if p is self.parameter
        ]
        self.constraint = module._constraint(raw) if isinstance(module, Module) else None
        (low, high), inside = bounds_of(module, raw), allowed_range(module, raw)
        self.is_raw = bool(self.constraint and self.constraint.enforced and self.constraint._inv_transform is None)
        if self.is_raw:
            self.constraint, low, high = None, torch.full_like(low, -math.inf), torch.full_like(low, math.inf)
        if not (low < high).all():
            raise ValueError(f"The constraint on {self.label} and the support of its prior have nothing in common.")
        self.between, self.ended = low.isfinite() & high.isfinite(), low.isfinite() ^ high.isfinite()
        self.origin = torch.where(low.isfinite(), low, high.nan_to_num(posinf=0))
        self.step = torch.where(self.between, high - low, torch.where(high.isfinite(), -1.0, 1.0))
        self.any_between, self.all_ended = bool(self.between.any()), bool(self.ended.all())
        value = self.parameter if self.constraint is None else self.constraint.transform(self.parameter)
        value = value.detach().cpu().double()
        unit = ((value if self.is_raw else value.clamp(*inside)) - self.origin) / self.step
        self.start = torch.where(
            self.between, unit.logit(1e-3), torch.where(self.ended, unit.log().clamp(min=-30), unit)
        )

    def value(self, z: Tensor) -> tuple[Tensor, Tensor]:
        """The value at ``z [..., *shape]``, and the logarithm of its slope up to a constant."""
        if self.all_ended:
            return torch.addcmul(self.origin, self.step, z.exp()), z
        log_slope = z * self.ended
        unit = torch.where(self.ended, log_slope.exp(), z)
        if self.any_between:
            unit = torch.where(self.between, z.sigmoid(), unit)
            log_slope = log_slope - 2 * self.between * torch.logaddexp(z / 2, -z / 2)
        return torch.addcmul(self.origin, self.step, unit), log_slope

    def raw(self, value: Tensor) -> Tensor:
        value = value.to(float64_device(self.parameter.device))
        return (value if self.constraint is None else self.constraint.inverse_transform(value)).to(self.parameter)


class Density:
    """``log p(y | hyperparameters) + log priors + log Jacobians``, on a copy of the model.

    It covers the trainable parameters that a prior depends on. The others keep their values.
    """

    def __init__(self, model: ExactGP) -> None:
        self.model: Any = copy.deepcopy(model)
        draws.unload(self.model)
        leave_inference_mode(self.model.train())
        self.objective = ExactMarginalLogLikelihood(self.model.likelihood, self.model)
        trainable = {name: p for name, p in self.model.named_parameters() if p.requires_grad and p.numel()}
        priors = [(partial(_described, *entry[1:4]), *entry[1:4]) for entry in self.model.named_priors()]
        reach = [_depends_on(read(), trainable) for read, *_ in priors]
        self.axes = [_Axis(self.model, name) for name in trainable if any(name in names for names in reach)]
        if not self.axes:
            raise ValueError(
                f"No trainable parameter of {type(model).__name__} has a prior, so there is nothing to sample.\n"
                "Pass priors to its parts, as in RBFKernel(lengthscale_prior=GammaPrior(3, 6)), or use covary.fit."
            )
        self.held = [name for name in trainable if not any(name in names for names in reach)]
        for name in self.held:
            trainable[name].requires_grad_(False)
        self.derived = self._derived(priors, reach)
        self.sizes = [axis.start.numel() for axis in self.axes]
        self.start = torch.cat([axis.start.reshape(-1) for axis in self.axes]).numpy()
        targets = self.model.train_targets.detach()
        self.targets = widened(targets) if float64_device(targets.device) == targets.device else targets
        self.params = [self.model.train_inputs] if self.model.likelihood._needs_inputs else []

    def _derived(self, priors: list[Any], reach: list[set[str]]) -> list[tuple[list[Any], list[int]]]:
        """Groups of priors on functions of parameters, with their axes, that describe as many numbers as those hold.

        Only they are a change of variables. Any other prior is a factor in the density of the parameters' values.
        """
        groups: list[tuple[list[Any], set[str]]] = []
        for entry, names in zip(priors, reach, strict=True):
            linked = [group for group in groups if group[1] & names]
            groups = [group for group in groups if not group[1] & names]
            groups.append(([entry, *(e for g in linked for e in g[0])], names.union(*(g[1] for g in linked))))
        found = []
        for entries, names in groups:
            own = [i for i, axis in enumerate(self.axes) if axis.name in names]
            square = sum(read().numel() for read, *_ in entries) == sum(self.axes[i].start.numel() for i in own)
            if square and not (len(entries) == len(own) == 1 and _is_direct(self.axes[own[0]], *entries[0][1:])):
                reads = [read for read, *_ in entries]
                if _log_jacobian(reads, [self.axes[i].parameter for i in own]).isfinite():
                    found.append((reads, own))
        return found

    def values(self, position: Tensor) -> list[tuple[Tensor, Tensor]]:
        """Each axis's `_Axis.value` at ``position [..., k]``."""
        parts = zip(self.axes, position.split(self.sizes, -1), strict=True)
        return [axis.value(part.reshape((*part.shape[:-1], *axis.start.shape))) for axis, part in parts]

    def __call__(self, position: np.ndarray) -> tuple[float, np.ndarray]:
        at = torch.from_numpy(position.copy()).requires_grad_()
        values, log_slopes = zip(*self.values(at), strict=True)
        for axis, value in zip(self.axes, values, strict=True):
            raw = axis.raw(value)
            for store, key in axis.slots:
                store[key] = raw
        problem = self.model.likelihood(self.model(*self.model.train_inputs), *self.params)._problem(
            self.targets, "train_targets"
        )
        total = self._log_joint(problem).cpu() + torch.cat([slope.reshape(-1) for slope in log_slopes]).sum()
        for reads, own in self.derived:
            total = total + _log_jacobian(reads, [values[i] for i in own])
        (gradient,) = torch.autograd.grad(total, at)
        if not (total.isfinite() and gradient.isfinite().all()):
            raise NanError(f"The log posterior is {total.item()}, or has no gradient. Check the priors and the data.")
        return total.item(), gradient.numpy()

    def _log_joint(self, problem: Any) -> Tensor:
        """Unlike the objective, it counts a prior once even if a batch shares it."""
        total = problem.log_density()
        for term in self.model.added_loss_terms():
            total = total + term._over(problem.observed, total, self.params)
        return sum(
            (prior.log_prob(read(module)).sum() for _, module, prior, read, _ in self.model.named_priors()), total.sum()
        )


def _described(module: Module, prior: Any, read: Callable[[Module], Tensor]) -> Tensor:
    """The quantity whose distribution a prior is."""
    return prior.transform(read(module)) if hasattr(prior, "transform") else read(module)


def _is_direct(axis: _Axis, module: Module, prior: Any, read: Any) -> bool:
    untransformed = getattr(prior, "_transform", None) is None and not axis.is_raw
    return untransformed and read == Attribute(axis.label.rpartition(".")[2])


def _depends_on(value: Tensor, parameters: dict[str, Any]) -> set[str]:
    found = (
        torch.autograd.grad(value.sum(), list(parameters.values()), allow_unused=True) if value.requires_grad else ()
    )
    return {name for name, gradient in zip(parameters, found, strict=False) if gradient is not None}


def _log_jacobian(reads: list[Callable[[], Tensor]], inputs: list[Tensor]) -> Tensor:
    outputs = torch.cat([read().reshape(-1) for read in reads])
    rows = [torch.autograd.grad(y, inputs, create_graph=True, materialize_grads=True) for y in outputs]
    return torch.stack([torch.cat([g.reshape(-1) for g in row]) for row in rows]).cpu().double().slogdet().logabsdet
