"""From an exact GP's prior and data to its posterior: cached while the model may change, stored once it is frozen."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from covary._runtime.binding import descendants, prefixed_modules, user_classes
from covary._runtime.capture import static_shape
from covary._runtime.overrides import is_built_in, runs_no_user_code
from covary.covariance import Covariance, Diagonal
from covary.covariance.grids import has_grid
from covary.distributions import MultivariateNormal
from covary.distributions.multivariate_normal import Origin
from covary.distributions.warped import Warped
from covary.likelihoods import _GaussianLikelihoodBase
from covary.likelihoods.expansion import fingerprint
from covary.likelihoods.missing import nan_policy
from covary.models.base import checked_inputs, draws_of
from covary.models.serving import ExampleData, Mixture, Serving
from covary.posterior import Conditioning, Posterior, condition
from covary.posterior.pairing import Route
from covary.posterior.paths import holds_paths
from covary.posterior.plain import plain_parts
from covary.posterior.prior import prior_at
from covary.solvers import Solver
from covary.solvers.grid.nodes import GridWoodbury
from covary.solvers.implicit.solver import Implicit

_MAX_FREEZING_COST = 1e11  # operations spent on solving over a grid's nodes: a few seconds
_READ_FROM_MODEL = {
    "likelihood",
    "solver",
    "train_inputs",
    "train_targets",
    "training",
    "_call_impl",
    "__getattribute__",
}
_OWN_KEYS = {(name,) for name in _READ_FROM_MODEL}


class ExactConditioning(Conditioning):
    """How an `ExactGP` gets its posterior."""

    def condition(self, known: Posterior | None = None, earlier: Posterior | None = None) -> Posterior:
        """``earlier`` is the posterior given the first of the observations, whose factor may be extended."""
        model = self.model
        inputs, forward = checked_inputs(model.train_inputs, "train_inputs"), partial(prior_at, model, **self.options)
        if model._covary_expands_fantasies:
            inputs = [_unexpanded(x, model.train_targets) for x in inputs]
        with nan_policy(model.likelihood):
            is_plain = earlier is None and known is None and plain_parts(model) is not None
            return condition(forward, model._covary_observations, inputs, earlier, known, is_plain)

    def points(self) -> Sequence[Tensor]:
        return self.model.train_inputs

    def data(self) -> Sequence[Tensor]:
        return *self.model.train_inputs, self.model.train_targets

    def within_reach(self, state: dict[Any, Any]) -> dict[Any, Any]:
        """A plain prior under built-in noise runs none of the model's other methods, of which BoTorch's have dozens."""
        model = self.model
        parts, classes = plain_parts(model), user_classes(type(model))
        if parts is None or any(vars(kind).keys() & _READ_FROM_MODEL for kind in classes):
            return state
        if not runs_no_user_code(model.likelihood):
            return state
        reached = {id(module) for part in (*parts, model.likelihood) for module in descendants(part)}
        paths = {None, *(path for path, module in prefixed_modules(model) if id(module) in reached)}
        own = {key: value for key, value in state.items() if key[0] in paths or key[1:2] in _OWN_KEYS}
        return own | {("", "forward"): type(model).forward}

    def constants(self) -> tuple[Any, ...]:
        solver = solver_of(self.model)  # the built-in ones cannot be changed in place
        return () if solver is None or is_built_in(type(solver)) else (getattr(solver, "__dict__", None),)

    def probe(self, points: Sequence[Tensor]) -> list[MultivariateNormal]:
        prior, likelihood = self.forward(self.model, *points), self.model.likelihood
        if runs_no_user_code(likelihood):
            return [prior]
        if not isinstance(likelihood, _GaussianLikelihoodBase):
            terms = fingerprint(likelihood, self.model.train_targets, prior.loc)
            return [prior, MultivariateNormal(terms, Diagonal(terms.new_ones(terms.shape)))]
        noisy = likelihood(prior.with_moments(prior.loc, prior.lazy_covariance, Origin(True)), list(points))
        if not isinstance(noisy, Warped):
            return [noisy]
        warped = noisy.warp(self.model.train_targets).flatten().nan_to_num()
        return [noisy.base, MultivariateNormal(warped.square().mean()[None], Diagonal(torch.ones_like(warped[:1])))]


class ExactServing(Serving):
    """An `ExactGP`, which alone among the models is frozen as a whole."""

    def example_data(self, like: Tensor | None = None) -> ExampleData:
        return self.model.train_inputs, self.model.train_targets if has_data(self.model) else None

    def broadcast_inputs(self, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        draws = draws_of(self.model)
        return inputs if draws is None else [draws.make_room(x) for x in inputs]

    @property
    def mixture(self) -> Mixture | None:
        draws = draws_of(self.model)
        return None if draws is None or holds_paths(self.posterior) else Mixture(draws.count, draws.rank)

    @property
    def posterior(self) -> Posterior | None:
        return self.model._covary_posterior

    @property
    def options(self) -> dict[str, Any] | None:
        """The keywords that the model was frozen with, or None if it is not frozen."""
        return self.model._covary_frozen_options

    def freeze(self, options: dict[str, Any]) -> None:
        """Condition for the last time. ``options`` are the keywords that every later call passes on to ``forward``."""
        self.model._covary_store_posterior(options)
        if self.posterior is not None and solver_of(self.model) is None:
            _move_onto_nodes(self.model, self.posterior, options)

    def store(self, posterior: Posterior, options: dict[str, Any]) -> None:
        """`freeze`, with this posterior in place of the model's own."""
        self.model._covary_posterior, self.model._covary_frozen_options = posterior, options

    def honor_prior_mode(self) -> None:
        """Follow `settings.prior_mode` even when frozen, because the user's own call switches it on."""
        self.model._covary_honors_prior_mode = True


def _unexpanded(x: Tensor, targets: Tensor) -> Tensor:
    """One copy of points that a view repeats along its first dimension, so that its members share a factor."""
    is_repeated = x.dim() > 2 and x.stride(0) == 0 and x.shape[0] > 1 and not (x.is_leaf and x.requires_grad)
    return x[:1] if is_repeated and targets.shape[: x.dim() - 1] == x.shape[:-1] else x


def _move_onto_nodes(model: Any, posterior: Posterior, options: dict[str, Any]) -> None:
    """Solve an interpolated model over its nodes, even if a dense factor was quicker, so that it needs no points."""
    conditional = posterior.conditional
    if posterior.route is not Route.PAIRED or isinstance(conditional, Implicit) or not conditional.traits.needs_points:
        return
    if any(getattr(part, "interpolation_mode", False) for part in model.modules()):
        problem = training_problem(model, options)
        if not has_grid(problem.covariance):
            return
        if (solver := GridWoodbury.within_budget(problem.covariance, _MAX_FREEZING_COST)) is not None:
            posterior.conditional = solver.condition(problem.covariance, problem.residual)


def solver_of(model: Any) -> Solver | None:
    """The solver that the user chose. A model written for GPyTorch may keep something else under that name."""
    return model.solver if isinstance(model.solver, Solver) else None


def set_solver(model: Any, solver: Solver | None) -> None:
    """Replace the solver, but leave anything else that the model calls ``solver`` if there is no change."""
    if solver is not solver_of(model):
        model.solver = solver


def training_covariance(model: Any, /, **options: Any) -> Covariance:
    """``K + noise`` at the training inputs, ``[..., n, n]``. ``options`` are the keywords for ``forward``."""
    return training_problem(model, options).covariance


def training_problem(model: Any, options: dict[str, Any]) -> Any:
    """The `Problem` on which the posterior conditions. ``options`` are the keywords for ``forward``."""
    with nan_policy(model.likelihood):
        prior = prior_at(model, *model.train_inputs, **options)
        add_noise, targets = model._covary_observations(prior)
        return add_noise(prior).problem_for(targets, "train_targets")


def has_data(model: Any) -> bool:
    """Whether an exact GP holds at least one observation."""
    return (
        model.train_inputs is not None
        and model.train_targets is not None
        and static_shape(model.train_inputs[0])[-2] > 0
    )


def with_noise(model: Any, prior: MultivariateNormal) -> Any:
    """The distribution of the training targets, ``N(m, K + noise)`` under any warp, from the prior at their inputs."""
    at_training_inputs = prior.with_moments(prior.loc, prior.lazy_covariance, Origin(True, solver_of(model)))
    return model.likelihood(at_training_inputs, list(model.train_inputs or ()))
