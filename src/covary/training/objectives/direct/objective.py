"""`DirectObjective`, and the trace of a model that builds one."""

import math
from collections import defaultdict
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from covary._runtime import processes, sizes
from covary._runtime.overrides import is_built_in, is_overridden
from covary._runtime.registries import has_any_hook, own_parameters
from covary._runtime.threads import one_blas_thread
from covary.covariance import Constant, Diagonal
from covary.covariance.pairwise import Pairwise
from covary.distributions.warped import unwarped
from covary.likelihoods.gaussian import in_warped_units, warp_of
from covary.mlls.base import log_priors, prior_batch, sum_per_member
from covary.solvers import Cholesky
from covary.solvers.problem import Problem
from covary.training.objectives.coordinates import Coordinates
from covary.training.objectives.direct.evidence import SolverEvidence, Template, Totals, compiled_members
from covary.training.objectives.direct.maps import (
    ElementaryMap,
    Sample,
    Unsupported,
    as_array,
    identify,
    without_repeats,
)
from covary.training.objectives.direct.priors import Derivatives, formula_of
from covary.training.objectives.flat import BAD_STEP, Evaluation, undefined

_GOLDEN_RATIO = (1 + math.sqrt(5)) / 2


class _PriorTerm(NamedTuple):
    """All the priors of one kind: the rows of their arguments, and for each its weight and its constants."""

    formula: Callable[..., Derivatives]
    rows: np.ndarray
    weights: np.ndarray
    constants: list[np.ndarray]
    is_exp: np.ndarray

    def add_to(self, totals: Totals) -> None:
        x = totals.entries[self.rows]
        value, slope, bend = self.formula(x, *self.constants)
        totals.value += self.weights @ value
        if totals.order > 1:  # the second term is the curvature of the exponential that gives x
            curvature = np.maximum(-bend - slope / np.where(self.is_exp, x, np.inf), 0)
            totals.pull_back(self.rows, self.weights * slope, self.weights * curvature)
        elif totals.order:
            totals.pull_back(self.rows, self.weights * slope)


@dataclass(frozen=True)
class DirectObjective:
    r"""The `FlatObjective` $\sum_b w_b \left(\log N(y_b \mid m_b, K_b) + \log p(\theta)\right)$ over a batch.

    Attributes:
        mapping: From the vector to the entries that the terms read.
        evidence, priors: The terms.
        constant: The priors' normalizers.
    """

    mapping: ElementaryMap
    evidence: list[Any]
    priors: list[_PriorTerm]
    constant: float

    def __call__(self, vector: np.ndarray, order: int = 1) -> Evaluation:
        totals = Totals(self.mapping, vector, order if len(vector) <= sizes.NEWTON_MAX_PARAMETERS else min(order, 1))
        if processes.rank_and_size()[1] > 1:
            found = processes.attempt_on_all(lambda: self._summed(totals), BAD_STEP)
            found = found and _from_rank0(found)
        else:
            try:
                found = self._summed(totals)
            except BAD_STEP:
                found = None
        if found is None or not math.isfinite(found.value):
            return undefined(vector)
        is_finite = not order or (np.isfinite(found.gradient).all() and np.isfinite(totals.information).all())
        return found if is_finite else undefined(vector)

    def _summed(self, totals: Totals) -> Evaluation:
        for term in self.evidence:
            term.add_to(totals)
        if self.priors:
            with np.errstate(all="ignore"):  # what overflows is undefined
                for prior in self.priors:
                    prior.add_to(totals)
        information = totals.information if totals.order > 1 else None
        return Evaluation(float(totals.value) + self.constant, totals.gradient, information)

    def threads(self) -> AbstractContextManager[object]:
        """A block for many evaluations, which saves each from setting up the compiled loops' threads."""
        return nullcontext() if isinstance(self.evidence[0], SolverEvidence) else one_blas_thread()


def _from_rank0(found: Evaluation) -> Evaluation:
    """Machines may round differently, but must take the same steps."""
    arrays = [np.array([found.value]), *(array for array in found[1:] if array is not None)]
    processes.broadcast_from_rank0([*map(torch.from_numpy, arrays)])
    return found._replace(value=arrays[0].item())


def direct_objective(
    model: Any, owner: Any, targets: Tensor, space: Coordinates, per_point: bool = True
) -> DirectObjective | None:
    """The model's evidence and priors as a function of its coordinates, or None if that needs its modules.

    The result has been compared with the model's tensors at two points, and with nothing else.

    Args:
        model: An exact GP in training mode, with its parameters at the space's start. It is left there.
        owner: The module whose ``likelihood`` and priors count: the training objective, or the model.
        targets: ``[..., n]``.
        space: The coordinates.
        per_point: Whether to count as `ExactMarginalLogLikelihood` does, which adds the priors to each member of a
            batch and divides by n. If not, the result is the log joint density.
    """
    if not 0 < len(space.start) <= sizes.DIRECT_MAX_PARAMETERS or not _has_built_in_parts(owner):
        return None
    if any(tensor.device.type != "cpu" for tensor in (targets, *space.parameters)):
        return None
    if (warp := warp_of(owner.likelihood)) is not None and any(p.requires_grad for p in warp.parameters()):
        return None
    raws = [parameter.detach().clone() for parameter in space.parameters]
    try:
        return _traced(model, owner, targets, space, per_point)
    except (Unsupported, *BAD_STEP):
        return None
    finally:
        for parameter, raw in zip(space.parameters, raws, strict=True):
            parameter.data.copy_(raw)


def _has_built_in_parts(owner: torch.nn.Module) -> bool:
    """Whether nothing watches the model's calls, and no code of the user's comes with a trainable parameter."""
    modules = list(owner.modules())
    if has_any_hook(*modules):
        return False
    for module in modules:
        trained = [p for p in own_parameters(module).values() if p is not None and p.requires_grad]
        if trained and (not is_built_in(type(module)) or "forward" in vars(module)):
            return False
        if any(parameter._backward_hooks for parameter in trained):
            return False
    return not is_overridden(owner, "_add_other_terms")


class _Call:
    """What the model gives at its present parameters: the ``points``, and the ``tensors`` that the map is to give."""

    def __init__(self, model: Any, owner: Any, targets: Tensor, space: Coordinates) -> None:
        latent = model(*model.train_inputs)
        if len(latent.event_shape) != 1 or next(iter(model.added_loss_terms()), None) is not None:
            raise Unsupported
        marginal = owner.likelihood(latent, *[model.train_inputs] * model.likelihood.noise_needs_inputs)
        self.problem: Problem = marginal.problem_for(targets, "train_targets")
        self.is_point: list[bool] = []
        for leaf in self.problem.covariance.leaves():
            if not isinstance(leaf, Pairwise | Constant | Diagonal):
                raise Unsupported
            count = len(leaf.parameters) if isinstance(leaf, Pairwise) else 1
            self.is_point += [True] * (len(leaf.tensors()) - count) + [False] * count
        tensors = list(zip(self.problem.covariance.tensors(), self.is_point, strict=True))
        self.points = [tensor for tensor, is_point in tensors if is_point]
        if any(tensor.requires_grad for tensor in self.points):
            raise Unsupported
        self.priors = [(module, prior, read(module)) for _, module, prior, read, _ in owner.named_priors()]
        self.formulas = [formula_of(prior) for _, prior, _ in self.priors]
        arguments = [prior.transform(value) for _, prior, value in self.priors]
        self.shapes = [argument.shape for argument in arguments]
        varying = [*(tensor for tensor, is_point in tensors if not is_point), unwarped(marginal).loc, *arguments]
        self.sample = Sample(space.values(), [*map(without_repeats, varying)])

    def matches(self, other: Self) -> bool:
        """Whether the two have the same structure and the same points."""
        outlines = [
            ([*map(type, call.problem.covariance.leaves())], call.is_point, [t.shape for t in call.sample.tensors])
            for call in (self, other)
        ]
        pairs = zip(self.points, other.points, strict=False)
        return outlines[0] == outlines[1] and all(a is b or torch.equal(a, b) for a, b in pairs)


def _traced(model: Any, owner: Any, targets: Tensor, space: Coordinates, per_point: bool) -> DirectObjective:
    with torch.no_grad():
        other = _Call(model, owner, targets, space)
        other.sample = Sample(*([tensor.clone() for tensor in part] for part in other.sample))  # some are views
    space.assign(second := _second_point(space))
    with torch.enable_grad():
        call = _Call(model, owner, targets, space)
        if not call.matches(other):
            raise Unsupported
        at = -1 - len(call.priors)  # a constant mean comes as n copies, of which one will do
        if all((each.sample.tensors[at] == each.sample.tensors[at][..., :1]).all() for each in (call, other)):
            for each in call, other:
                each.sample.tensors[at] = each.sample.tensors[at][..., :1]
        mapping = identify(space, call.sample, other.sample)

    ends = np.cumsum([tensor.numel() for tensor in call.sample.tensors])
    rows = (np.arange(end - t.numel(), end).reshape(t.shape) for t, end in zip(call.sample.tensors, ends, strict=True))
    problem = call.problem
    batch = np.broadcast_shapes(problem.covariance.batch_shape, problem.residual.shape[:-1])
    shape, observed = (*batch, problem.residual.shape[-1]), problem.observed
    template = Template(
        problem.covariance,
        [None if is_point else next(rows) for is_point in call.is_point],
        next(rows),
        np.nan_to_num(np.broadcast_to(as_array(in_warped_units(owner.likelihood, targets)), shape)),
        None if observed is None else np.broadcast_to(as_array(observed), shape).copy(),
        np.full(batch, 1 / as_array(torch.as_tensor(problem.count(), device="cpu")) if per_point else 1.0),
    )
    is_dense = type(problem.solver) is Cholesky and math.prod(batch) <= sizes.DIRECT_MAX_MEMBERS
    members = compiled_members(template, mapping, len(space.start)) if is_dense else None
    evidence: list[Any] = members or [SolverEvidence(template, mapping, problem.solver)]
    priors, constant = _prior_terms(call, list(rows), mapping, template.weights if per_point else None), 0.0
    if priors:
        with torch.no_grad(), np.errstate(all="ignore"):
            totals = Totals(mapping, second, 0)
            for term in priors:
                term.add_to(totals)
            weights = torch.from_numpy(template.weights)
            terms = (weights * term if per_point else term for term in log_priors(owner, weights))
            constant = sum(term.sum().item() for term in terms) - totals.value
    if problem.log_jacobian is not None:
        constant += float((template.weights * as_array(problem.log_jacobian)).sum())
    return DirectObjective(mapping, evidence, priors, constant)


def _second_point(space: Coordinates) -> np.ndarray:
    """A vector within the bounds that differs from the start in every coordinate, each by another amount."""
    start, (lower, upper) = space.start, space.bounds
    shares = 0.3 + 0.4 * (_GOLDEN_RATIO * np.arange(1, len(start) + 1) % 1)
    reach = np.where(space.is_positive, 1 / space.scale, 1)
    above, below = np.minimum(upper - start, reach), np.minimum(start - lower, reach)
    return start + shares * np.where(above >= below, above, -below)


def _prior_terms(
    call: _Call, rows: list[np.ndarray], mapping: ElementaryMap, member_weights: np.ndarray | None
) -> list[_PriorTerm]:
    """The priors, joined by kind. Each counts for the members of the batch that it applies to, or else once."""
    kinds = defaultdict(list)
    for (module, _, _), (formula, constants), shape, own in zip(
        call.priors, call.formulas, call.shapes, rows, strict=True
    ):
        weights = np.ones(np.broadcast_shapes(shape, *(constant.shape for constant in constants)))
        if member_weights is not None and member_weights.shape:
            with torch.enable_grad():
                density, members = torch.from_numpy(weights).requires_grad_(), member_weights.shape
                total = sum_per_member(density, prior_batch(module, members), members) * torch.from_numpy(
                    member_weights
                )
                weights = torch.autograd.grad(total.sum(), density)[0].numpy()
        elif member_weights is not None:
            weights *= member_weights
        kinds[formula].append([np.broadcast_to(array, weights.shape).ravel() for array in (own, weights, *constants)])
    joined = {formula: [*map(np.concatenate, zip(*parts, strict=True))] for formula, parts in kinds.items()}
    return [
        _PriorTerm(formula, own, weights, constants, mapping.is_exp[own])
        for formula, (own, weights, *constants) in joined.items()
    ]
