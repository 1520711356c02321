"""The posterior density of a model's hyperparameters, over unbounded coordinates."""

import copy
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from covary._runtime.binding import leave_inference_mode
from covary._runtime.registries import own_parameters
from covary._runtime.tensors import cast_like, float64_device, to_float64_if_supported
from covary.errors import NanError
from covary.kernels.trace_term import bind_trace_terms
from covary.models import ExactGP, draws
from covary.models.base import checked_inputs
from covary.module import Module
from covary.module.base import constraint_of
from covary.posterior.prior import prior_at
from covary.training.objectives.coordinates import allowed_range, bounds_of, is_prior_on, lacks_inverse
from covary.training.objectives.flat import BAD_STEP, Evaluation, undefined


class _Axis:
    """The unbounded coordinates of one parameter: the log of its distance from one bound, or its logit between two.

    Raw values would be valid too, but softplus keeps a heavy tail heavy, and ignores a prior's support.
    """

    def __init__(self, model: ExactGP, name: str) -> None:
        path, _, raw = name.rpartition(".")
        module = model.get_submodule(path)
        self.name, self.label = name, name.removesuffix(raw) + raw.removeprefix("raw_")
        self.parameter = module.get_parameter(raw)
        self.slots: list[tuple[dict[str, Any], str]] = [
            (own_parameters(m), key)
            for m in model.modules()
            for key, p in own_parameters(m).items()
            if p is self.parameter
        ]
        self.constraint = constraint_of(module, raw) if isinstance(module, Module) else None
        (low, high), inside = bounds_of(module, raw), allowed_range(module, raw)
        self.is_raw = lacks_inverse(self.constraint)
        if self.is_raw:
            self.constraint, low, high = None, torch.full_like(low, -math.inf), torch.full_like(low, math.inf)
        if not (low < high).all():
            raise ValueError(f"The constraint on {self.label} and the support of its prior have nothing in common.")
        self.between, self.one_sided = low.isfinite() & high.isfinite(), low.isfinite() ^ high.isfinite()
        self.origin = torch.where(low.isfinite(), low, high.nan_to_num(posinf=0))
        self.step = torch.where(self.between, high - low, torch.where(high.isfinite(), -1.0, 1.0))
        self.any_between, self.all_one_sided = bool(self.between.any()), bool(self.one_sided.all())
        value = self.parameter if self.constraint is None else self.constraint.transform(self.parameter)
        value = value.detach().cpu().double()
        unit = ((value if self.is_raw else value.clamp(*inside)) - self.origin) / self.step
        self.start = torch.where(
            self.between, unit.logit(1e-3), torch.where(self.one_sided, unit.log().clamp(min=-30), unit)
        )

    def value(self, z: Tensor) -> tuple[Tensor, Tensor]:
        """The constrained value at ``z [..., *shape]``, and ``log |d value / d z|`` up to a constant."""
        if self.all_one_sided:
            return torch.addcmul(self.origin, self.step, z.exp()), z
        log_jacobian = z * self.one_sided
        unit = torch.where(self.one_sided, log_jacobian.exp(), z)
        if self.any_between:
            unit = torch.where(self.between, z.sigmoid(), unit)
            log_jacobian = log_jacobian - 2 * self.between * torch.logaddexp(z / 2, -z / 2)
        return torch.addcmul(self.origin, self.step, unit), log_jacobian

    def raw(self, value: Tensor) -> Tensor:
        value = value.to(float64_device(self.parameter.device))
        return cast_like(value if self.constraint is None else self.constraint.inverse_transform(value), self.parameter)


@dataclass(eq=False)
class _PriorTerm:
    """A prior, with the module and the closure that give its argument."""

    module: Module
    prior: Any
    read: Callable[[Module], Tensor]

    def log_prob(self) -> Tensor:
        return self.prior.log_prob(self.read(self.module)).sum()

    def argument(self) -> Tensor:
        """The quantity whose density the prior gives, after any transform."""
        value = self.read(self.module)
        return self.prior.transform(value) if hasattr(self.prior, "transform") else value

    def is_on(self, axis: _Axis) -> bool:
        """Whether that is the parameter's own value."""
        return not axis.is_raw and is_prior_on(self.prior, self.read, axis.name.rpartition(".")[2])

    def depends_on(self, parameters: dict[str, Any]) -> set[str]:
        """The names of the parameters that the argument depends on."""
        total = self.argument().sum()
        found = torch.autograd.grad(total, list(parameters.values()), allow_unused=True) if total.requires_grad else ()
        return {name for name, gradient in zip(parameters, found, strict=False) if gradient is not None}


class Density:
    r"""The log posterior of a copy of the model, as a `FlatObjective` over unbounded coordinates z.

    $$\log p(y \mid \theta) + \log p(\theta) + \log |\det \partial \theta / \partial z|$$

    It covers the trainable parameters that a prior depends on. The others, named in ``fixed``, keep their values.
    Unlike the training objective, it counts a prior once even if a batch shares it.
    """

    def __init__(self, model: ExactGP) -> None:
        _call_once(model)
        self.model: Any = copy.deepcopy(cast(Any, model))
        draws.unload(self.model)
        leave_inference_mode(self.model.train())
        for part in self.model.modules():  # dropout and batch norm must act as they will in predictions
            part.training = isinstance(part, Module)
        trainable = {name: p for name, p in self.model.named_parameters() if p.requires_grad and p.numel()}
        self.prior_terms = [_PriorTerm(module, prior, read) for _, module, prior, read, _ in self.model.named_priors()]
        dependencies = [term.depends_on(trainable) for term in self.prior_terms]
        self.fixed = [name for name in trainable if not any(name in names for names in dependencies)]
        self.axes = [_Axis(self.model, name) for name in trainable if name not in self.fixed]
        if not self.axes:
            raise ValueError(
                f"No trainable parameter of {type(model).__name__} has a prior, so there is nothing to sample.\n"
                "Pass priors to its parts, as in RBFKernel(lengthscale_prior=GammaPrior(3, 6)), or use covary.fit."
            )
        for name in self.fixed:
            trainable[name].requires_grad_(False)
        self.changes = list(self._changes_of_variables(dependencies))
        self.sizes = {axis.name: axis.start.numel() for axis in self.axes}
        self.start = torch.cat([axis.start.reshape(-1) for axis in self.axes]).numpy()
        targets = self.model.train_targets.detach()
        self.targets = to_float64_if_supported(targets)
        self.params = [self.model.train_inputs] if self.model.likelihood.noise_needs_inputs else []

    def _changes_of_variables(self, dependencies: list[set[str]]) -> Iterator[tuple[list[_PriorTerm], list[int]]]:
        """The groups of priors on functions of parameters that need a Jacobian, each with the indices of its axes.

        A group needs one if it has as many numbers as its parameters. Any other prior is just a factor in the density.
        """
        groups: list[tuple[list[_PriorTerm], set[str]]] = []
        for term, names in zip(self.prior_terms, dependencies, strict=True):
            terms = [term]
            for linked in [group for group in groups if group[1] & names]:
                groups.remove(linked)
                terms, names = terms + linked[0], names | linked[1]
            groups.append((terms, names))
        for terms, names in groups:
            own = [i for i, axis in enumerate(self.axes) if axis.name in names]
            parameters: list[Tensor] = [self.axes[i].parameter for i in own]
            square = sum(term.argument().numel() for term in terms) == sum(p.numel() for p in parameters)
            direct = len(terms) == len(own) == 1 and terms[0].is_on(self.axes[own[0]])
            if square and not direct and _log_jacobian(terms, parameters).isfinite():
                yield terms, own

    def values(self, position: Tensor) -> list[tuple[Tensor, Tensor]]:
        """Each axis's `_Axis.value` at ``position [..., k]``."""
        parts = zip(self.axes, position.split([*self.sizes.values()], -1), strict=True)
        return [axis.value(part.reshape((*part.shape[:-1], *axis.start.shape))) for axis, part in parts]

    def assign(self, vector: np.ndarray) -> None:
        """Put the raw values in the place of the copy's parameters, with a graph back to the position."""
        self._position = torch.from_numpy(vector.copy()).requires_grad_()
        self._assigned = self.values(self._position)
        for axis, (value, _) in zip(self.axes, self._assigned, strict=True):
            raw = axis.raw(value)
            for store, key in axis.slots:
                store[key] = raw

    def unassign(self) -> None:
        """Put the copy's own parameters back in their places."""
        for axis in self.axes:
            for store, key in axis.slots:
                store[key] = axis.parameter

    def __call__(self, vector: np.ndarray, order: int = 1) -> Evaluation:
        try:
            return self.evaluate(vector)
        except BAD_STEP:
            return undefined(vector)

    def evaluate(self, vector: np.ndarray) -> Evaluation:
        """The value and the gradient. Where they are undefined, an error says why."""
        self.assign(vector)
        values, log_jacobians = zip(*self._assigned, strict=True)
        terms = [self._log_likelihood(), *(term.log_prob() for term in self.prior_terms)]
        jacobians = [_log_jacobian(group, [values[i] for i in own]) for group, own in self.changes]
        total = sum(jacobians, sum(terms[1:], terms[0]).cpu()) + torch.cat([s.reshape(-1) for s in log_jacobians]).sum()
        (gradient,) = torch.autograd.grad(total, self._position)
        if not (total.isfinite() and gradient.isfinite().all()):
            raise NanError(f"The log posterior is {total.item()}, or has no gradient. Check the priors and the data.")
        return Evaluation(total.item(), gradient.numpy())

    def _log_likelihood(self) -> Tensor:
        latent = self.model(*self.model.train_inputs).as_interleaved()
        problem = self.model.likelihood(latent, *self.params).problem_for(self.targets, "train_targets")
        total = problem.log_density()
        bind_trace_terms(self.model, latent, self.model.likelihood, problem.observed, total.dtype)
        return sum((term.loss(*self.params) for term in list(self.model.added_loss_terms())), total).sum()


def _call_once(model: Any) -> None:
    """Call the model, so that parts built on first use, such as random features, are the same in every copy."""
    modes = {part: part.training for part in model.modules()}
    try:
        for part in modes:
            part.training = False  # or batch norm would learn from this call
        with torch.no_grad():
            prior_at(model, *checked_inputs(model.train_inputs, "train_inputs"))
    finally:
        for part, mode in modes.items():
            part.training = mode


def _log_jacobian(terms: list[_PriorTerm], inputs: list[Tensor]) -> Tensor:
    """``log |det|`` of the derivative of the priors' arguments in the inputs."""
    outputs = torch.cat([term.argument().reshape(-1) for term in terms])
    rows = [torch.autograd.grad(y, inputs, create_graph=True, materialize_grads=True) for y in outputs]
    return torch.stack([torch.cat([g.reshape(-1) for g in row]) for row in rows]).cpu().double().slogdet().logabsdet
