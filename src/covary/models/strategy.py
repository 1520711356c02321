"""GPyTorch's prediction strategy: a view of an exact GP's posterior, and the route of models that customize it.

An ordinary prediction never comes here. See `covary.posterior` for that.
"""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from covary import linalg, settings
from covary._runtime.overrides import is_overridden
from covary._runtime.tensors import promoted
from covary.covariance import Covariance, Diagonal, Reduced, as_covariance
from covary.distributions.multivariate_normal import MultivariateNormal, Origin
from covary.distributions.warped import unwarped
from covary.likelihoods.missing import nan_policy
from covary.posterior import Posterior
from covary.posterior.pairing import join
from covary.posterior.prior import prior_at
from covary.posterior.state import NotState
from covary.solvers.problem import Problem

HOOKS = "_get_train_prior_distribution", "_get_test_prior_mean_and_covariances"


class DefaultPredictionStrategy(NotState):
    """The exact posterior, from ``C = K + noise`` and the residual ``r = y - m``.

    To predict in a way of your own, subclass it and assign an instance to the model's ``prediction_strategy``.

    Args:
        train_inputs: The training inputs, for the likelihood.
        train_prior_dist: The prior at them.
        train_labels: The targets y.
        likelihood: The Gaussian noise.
        root: A root of C. It is not needed.
        inv_root: A root of ``C^-1``, to serve as `covar_cache`.
    """

    _covary_is_temporary = False  # made for one prediction, so its results may keep their graph

    def __init__(
        self,
        train_inputs: Any,
        train_prior_dist: Any,
        train_labels: Tensor,
        likelihood: Any,
        root: Any = None,
        inv_root: Any = None,
    ) -> None:
        if inv_root is not None:
            vars(self)["covar_cache"] = inv_root.to_dense()
        self.train_inputs, self.train_prior_dist = train_inputs, train_prior_dist
        self.train_labels, self.likelihood = train_labels, likelihood

    def __deepcopy__(self, memo: Any) -> None:
        return None  # a copy of a model starts without a posterior

    def __reduce_ex__(self, protocol: Any) -> Any:
        return (type(None), ()) if self._covary_is_temporary or is_view(self) else super().__reduce_ex__(protocol)

    @property
    def train_shape(self) -> torch.Size:
        """``[n]``, or ``[n, t]``."""
        return self.train_prior_dist.event_shape

    @property
    def num_train(self) -> int:
        """N, the number of rows of C."""
        return self.train_shape.numel()

    @cached_property
    def _covary_noisy(self) -> MultivariateNormal:
        prior = self.train_prior_dist
        prior = prior.with_moments(prior.loc, prior.lazy_covariance, Origin(at_training_inputs=True))
        return self.likelihood(prior, list(self.train_inputs))

    @cached_property
    def _covary_problem(self) -> Problem:
        with nan_policy(self.likelihood):
            return self._covary_noisy.problem_for(self.train_labels, "train_targets")

    def _covary_graph(self) -> Any:
        return torch.set_grad_enabled(self._covary_is_temporary and torch.is_grad_enabled())

    @property
    def lik_train_train_covar(self) -> Covariance:
        """The lazy ``C [..., N, N]``."""
        return unwarped(self._covary_noisy).lazy_covariance_matrix

    @cached_property
    def mean_cache(self) -> Tensor:
        """``C^-1 r``, as ``[..., N]``. It is zero at a missing target."""
        problem = self._covary_problem
        with self._covary_graph():
            return problem.covariance.solve(problem.residual.unsqueeze(-1)).squeeze(-1)

    @cached_property
    def covar_cache(self) -> Tensor:
        """``R [..., N, N]`` with ``R R^T = C^-1``. The row of a missing target is zero."""
        problem = self._covary_problem
        with self._covary_graph():
            root = linalg.invert_lower(problem.covariance.cholesky_factor()).mT
            return root if problem.observed is None else root * problem.observed.unsqueeze(-1)

    def exact_prediction(self, test_mean: Tensor, test_test_covar: Any, test_train_covar: Any) -> tuple[Tensor, Any]:
        """The posterior mean ``[..., m]`` and covariance, from the prior's mean and its two blocks of covariance."""
        mean = self.exact_predictive_mean(test_mean, test_train_covar)
        return mean, self.exact_predictive_covar(test_test_covar, test_train_covar)

    def exact_predictive_mean(self, test_mean: Tensor, test_train_covar: Any) -> Tensor:
        """``test_mean + k C^-1 r``, for ``k = test_train_covar [..., m, N]``."""
        return test_mean + as_covariance(test_train_covar).matmul(self.mean_cache.unsqueeze(-1)).squeeze(-1)

    def exact_predictive_covar(self, test_test_covar: Any, test_train_covar: Any) -> Covariance:
        """The lazy ``test_test_covar - k C^-1 k^T``."""
        prior, cross = as_covariance(test_test_covar), as_covariance(test_train_covar)
        if settings.skip_posterior_variances.on():
            return Diagonal(torch.zeros_like(prior.diagonal()))
        root, like = promoted(self.covar_cache, prior.zero_scalar())
        return Reduced(prior, cross, None, [root.mT], like.dtype)


# Some packages patch the class itself, to change what every model predicts.
_UNPATCHED = {
    name: vars(DefaultPredictionStrategy)[name]
    for name in ("exact_prediction", "exact_predictive_mean", "exact_predictive_covar", "mean_cache", "covar_cache")
}


class _View(DefaultPredictionStrategy):
    """The strategy of a cached posterior. It computes nothing until it is read, and keeps neither of the two alive."""

    def __init__(self, posterior: Posterior, model: Any, options: dict[str, Any]) -> None:
        self._covary_posterior, self._covary_model = weakref.proxy(posterior), weakref.proxy(model)
        self.train_inputs, self.train_labels = model.train_inputs, model.train_targets
        self.likelihood, self._covary_options = model.likelihood, options

    @cached_property
    def train_prior_dist(self) -> MultivariateNormal:
        model = self._covary_model.eval.__self__  # the model itself, and not its proxy
        with torch.no_grad():
            return prior_at(model, *self.train_inputs, **self._covary_options)

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_covary_posterior"), name)


_VIEWS: weakref.WeakKeyDictionary[Posterior, _View] = weakref.WeakKeyDictionary()


def view_of(posterior: Posterior, model: Any, options: dict[str, Any]) -> DefaultPredictionStrategy:
    """The one view of a posterior. ``options``, the keywords of ``forward``, count at the first call."""
    return _VIEWS.get(posterior) or _VIEWS.setdefault(posterior, _View(posterior, model, options))


def is_view(strategy: Any) -> bool:
    """Whether it only shows what a model computes by itself, as when a script puts back one that it has saved."""
    return isinstance(strategy, _View)


def customization(model: Any) -> str | None:
    """The member through which a model changes how it predicts, if there is one."""
    strategy = model._covary_strategy
    if strategy is not None and not getattr(strategy, "_covary_is_temporary", False):
        return "prediction_strategy"
    for name in HOOKS:
        if is_overridden(model, name):
            return name
    for name, member in _UNPATCHED.items():
        if getattr(DefaultPredictionStrategy, name) is not member:
            return f"DefaultPredictionStrategy.{name}"
    return None


def predict(model: Any, inputs: Sequence[Tensor], options: dict[str, Any]) -> MultivariateNormal:
    """The posterior of a model with a `customization`. Its own strategy is kept, and any other is made afresh."""
    train_inputs = list(model.train_inputs)
    if customization(model) != "prediction_strategy":
        prior = model._get_train_prior_distribution(train_inputs, **options)
        model._covary_strategy = DefaultPredictionStrategy(train_inputs, prior, model.train_targets, model.likelihood)
        model._covary_strategy._covary_is_temporary = True
    mean, own, cross, batch_shape, test_shape, kind = model._get_test_prior_mean_and_covariances(
        train_inputs=train_inputs, test_inputs=list(inputs), **options
    )
    mean, covariance = model._covary_strategy.exact_prediction(
        test_mean=mean, test_test_covar=own, test_train_covar=cross
    )
    result = kind(mean.reshape(*batch_shape, *test_shape), covariance)
    result.origin = Origin(at_training_inputs=False)
    return result


def joined_prior(model: Any, train_inputs: Sequence[Tensor], test_inputs: Sequence[Tensor], /, **options: Any) -> Any:
    """What `ExactGP._get_test_prior_mean_and_covariances` returns, from ``forward`` on both sets joined."""
    both = [join(*promoted(train, test)) for train, test in zip(train_inputs, test_inputs, strict=True)]
    joint = prior_at(model, *both, **options)
    count = train_inputs[0].shape[-2] * (joint.loc.shape[-1] // both[0].shape[-2])
    old, new, block = slice(count), slice(count, None), joint.lazy_covariance_matrix.submatrix
    shape = torch.Size(((joint.loc.shape[-1] - count) // joint.outputs_per_point, *joint.event_shape[1:]))
    return joint.loc[..., new], block(new, new), block(new, old), joint.batch_shape, shape, type(joint)
