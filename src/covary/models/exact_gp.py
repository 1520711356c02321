"""The exact Gaussian process.

Training: ``__call__`` gives the prior N(m, K) at X. The objective adds the noise, and a solver scores r = y - m.
Prediction: `ExactConditioning` stores what follows from K + noise and r, and the `Posterior` applies it to test points.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from operator import is_
from typing import Any, Self

import torch
from torch import Tensor

from covary import settings
from covary._runtime.capture import capturing, needs_plain_autograd
from covary._runtime.checks import Check, defer_check, deferring_checks
from covary._runtime.entry import entry_point
from covary._runtime.overrides import runs_no_user_code
from covary._runtime.tensors import as_points, broadcast_shapes
from covary.covariance import Diagonal
from covary.distributions.mixture import NormalMixture
from covary.distributions.multivariate_normal import MultivariateNormal, Origin
from covary.distributions.warped import Warped
from covary.errors import ExportError, ShapeError
from covary.kernels.trace_term import bind_trace_terms
from covary.likelihoods import _GaussianLikelihoodBase, _MultitaskGaussianLikelihoodBase
from covary.likelihoods.base import extra_arguments
from covary.likelihoods.missing import nan_policy
from covary.models import draws, strategy
from covary.models.base import GP, checked_inputs, widen_to_load
from covary.models.exact_conditioning import (
    ExactConditioning,
    ExactServing,
    has_data,
    solver_of,
    with_noise,
)
from covary.models.serving import serving
from covary.models.training_data import (
    Inputs,
    appended,
    are_training_inputs,
    as_targets,
    as_tuple,
    require_alike,
    require_training_inputs,
    warn_of_eval_mode,
    warn_of_missing_data,
)
from covary.module.base import require_finite_parameters
from covary.posterior import Posterior, PosteriorCache
from covary.posterior.posterior import Observations
from covary.posterior.prior import prior_at
from covary.posterior.state import same_options
from covary.solvers import Solver


class ExactGP(GP):
    r"""A GP conditioned exactly on observations with Gaussian noise.

    Define ``forward(*inputs)`` to return the prior. Calling the model gives that prior in training mode, and the
    posterior of the latent function in eval mode. With $C = k(X, X) + \Sigma$, the prior covariance plus the noise:

    $$f(z) \mid y \sim N\left(m(z) + k(z, X) C^{-1} (y - m(X)),\; k(z, z) - k(z, X) C^{-1} k(X, z)\right)$$

    Test points ``z [..., m, d]`` give a normal over ``[..., m]``. The factor of C is computed at the first prediction,
    and again whenever the parameters or the data have changed.

    Args:
        train_inputs: ``[..., n, d]`` or ``[n]``, a tuple of such tensors, or None for a model without data.
        train_targets: ``[..., n]``, or ``[..., n, t]`` for t tasks.
        likelihood: A Gaussian likelihood.
        solver: One of `covary.solvers`. By default the covariance's structure picks it.

    Examples:
        >>> import covary
        >>> class Regression(ExactGP):
        ...     def __init__(self, x, y):
        ...         super().__init__(x, y, covary.likelihoods.GaussianLikelihood())
        ...         self.mean_module = covary.means.ConstantMean()
        ...         self.covar_module = covary.kernels.ScaleKernel(covary.kernels.RBFKernel())
        ...
        ...     def forward(self, x):
        ...         return MultivariateNormal(self.mean_module(x), self.covar_module(x))
        >>> x = torch.linspace(0, 1, 20)
        >>> model = Regression(x, torch.sin(6 * x)).eval()
        >>> model(torch.tensor([0.25, 0.5, 2.0])).variance.shape
        torch.Size([3])
    """

    train_inputs: tuple[Tensor, ...] | None
    train_targets: Tensor | None
    likelihood: _GaussianLikelihoodBase
    solver: Solver | None
    """It may be replaced at any time."""

    _covary_serving = ExactServing
    _covary_expands_fantasies = False  # whether inputs that fantasies share are a view with the targets' batch
    _covary_strategy: Any = None  # see `strategy.customization`
    _covary_was_loaded = False
    _covary_honors_prior_mode = False  # once frozen: only if the user's own call switches it on

    def __init__(
        self,
        train_inputs: Inputs | None,
        train_targets: Tensor | None,
        likelihood: _GaussianLikelihoodBase,
        solver: Solver | None = None,
    ) -> None:
        self._covary_require_likelihood(likelihood)
        if not isinstance(solver, Solver | None):
            raise TypeError(f"solver must be an instance, such as covary.solvers.Vecchia(), not {solver!r}.")
        super().__init__()
        self.likelihood = likelihood
        self.train_inputs = self.train_targets = None
        self.solver = solver
        self._covary_cache = PosteriorCache()
        self._covary_posterior: Posterior | None = None
        self._covary_frozen_options: dict[str, Any] | None = None
        ExactGP.set_train_data(self, train_inputs, train_targets, strict=False)

    def _covary_require_likelihood(self, likelihood: Any) -> None:
        if not isinstance(likelihood, _GaussianLikelihoodBase):
            given = f"the class {likelihood.__name__}" if isinstance(likelihood, type) else type(likelihood).__name__
            raise RuntimeError(
                f"ExactGP needs a Gaussian likelihood from covary, not {given}.\n"
                "Pass GaussianLikelihood(), or use a LaplaceGP or an ApproximateGP for labels, counts and other noise."
            )

    def _covary_observations(self, prior: MultivariateNormal) -> Observations:
        """What to condition on, given the prior at the training inputs."""
        assert self.train_targets is not None
        return Observations(partial(with_noise, self), self.train_targets)

    def __call__(self, *args: Tensor, **kwargs: Any) -> MultivariateNormal:
        """The prior at the training inputs in training mode, or the posterior at ``[..., m, d]`` in eval mode.

        Keywords are passed on to ``forward``.
        """
        with entry_point(), nan_policy(getattr(self, "likelihood", None)):
            if self._covary_frozen_options is not None:
                return self._covary_frozen_prediction(args, kwargs)
            return self._covary_training_prior(args, kwargs) if self.training else self._covary_prediction(args, kwargs)

    def _covary_training_prior(self, args: Sequence[Tensor], kwargs: dict[str, Any]) -> MultivariateNormal:
        """The prior, marked with what ``log_prob`` needs later: the model's solver, and the deferred checks."""
        if self.train_inputs is None:
            raise RuntimeError("The model has no training data. Call set_train_data, or self.eval() for its prior.")
        checks: list[Check] = []
        with deferring_checks(checks, self.train_inputs[0]):
            if not defer_check(partial(require_finite_parameters, self), self.train_inputs[0]):
                require_finite_parameters(self)
            inputs = checked_inputs(args, "train_inputs", len(args) < 2 or not strategy.customization(self))
            at_training_inputs = require_training_inputs(self, inputs)
            prior = prior_at(self, *inputs, **kwargs)
        origin = Origin(at_training_inputs or None, solver_of(self), (*checks,))
        prior = prior.with_moments(prior.loc, prior.lazy_covariance, origin)
        bind_trace_terms(self, prior, self.likelihood)
        return prior

    def _covary_prediction(self, args: Sequence[Tensor], kwargs: dict[str, Any]) -> MultivariateNormal:
        """The posterior of a model that may still change, from a cache that notices if it has."""
        is_customized = strategy.customization(self) is not None
        inputs = checked_inputs(args, "test_inputs", equally_long=not is_customized)
        if self._covary_draws is not None and not capturing():
            self._covary_draws.require_broadcastable([*inputs, *(self.train_inputs or ())])
        wants_posterior = settings.prior_mode.off()
        if wants_posterior and has_data(self):
            if is_customized:
                require_finite_parameters(self)
                return strategy.predict(self, inputs, kwargs)
            conditioning = ExactConditioning(self, kwargs)
            result = self._covary_cache.get(conditioning, partial(_condition_checked, conditioning)).predict(inputs)
            skips = settings.skip_posterior_variances.on()
            covariance = Diagonal(torch.zeros_like(result.loc)) if skips else result.lazy_covariance
        else:
            require_finite_parameters(self)
            if wants_posterior:
                self._covary_warn_if_data_is_missing()
            result = prior_at(self, *inputs, **kwargs)
            covariance = result.lazy_covariance
        at_training_inputs = not needs_plain_autograd() and are_training_inputs(self, inputs)
        if at_training_inputs and wants_posterior and settings.debug.on():
            warn_of_eval_mode()
        return result.with_moments(result.loc, covariance, Origin(at_training_inputs))

    def _get_train_prior_distribution(self, train_inputs: Sequence[Tensor], **kwargs: Any) -> MultivariateNormal:
        """For a subclass to override: the prior at the training inputs, on which a prediction conditions."""
        return prior_at(self, *train_inputs, **kwargs)

    def _get_test_prior_mean_and_covariances(
        self, train_inputs: Sequence[Tensor], test_inputs: Sequence[Tensor], **kwargs: Any
    ) -> tuple[Tensor, Any, Any, torch.Size, torch.Size, type]:
        """For a subclass to override: the prior at the test points, and what the posterior is to look like.

        Returns:
            The flat mean, the covariance, the covariance with the training points, and the result's batch shape,
            event shape and class.
        """
        return strategy.joined_prior(self, train_inputs, test_inputs, **kwargs)

    # Data.

    def set_train_data(self, inputs: Inputs | None = None, targets: Tensor | None = None, strict: bool = True) -> None:
        """Replace the training data, and drop the cached posterior.

        Args:
            inputs: ``[..., n, d]`` or a tuple of such tensors. None keeps the current ones.
            targets: ``[..., n]``. None keeps the current ones.
            strict: Whether to raise if a shape, dtype or device would change.
        """
        points = self.train_inputs if inputs is None else as_tuple(inputs)
        targets = self.train_targets if targets is None else as_targets(targets)
        if strict:
            require_alike(self, points, targets)
        self.train_inputs, self.train_targets = points, targets
        ExactGP._clear_cache(self)

    def get_fantasy_model(self, inputs: Inputs, targets: Tensor, **kwargs: Any) -> Self:
        """Condition on further observations. A cached Cholesky factor is extended, and not computed again.

        Args:
            inputs: ``[..., k, d]``. Leading dimensions that the model lacks make the result a batch.
            targets: ``[..., k]``, or ``[..., k, t]``.
            **kwargs: For the likelihood. Under known noise, pass the new points' ``noise=``.

        Returns:
            A copy of the model with n + k observations. The model itself is unchanged.
        """
        if strategy.customization(self) == "prediction_strategy":
            raise NotImplementedError(
                f"This model predicts through a {type(self._covary_strategy).__name__}, whose get_fantasy_strategy "
                "covary does not call.\nAdd the data with set_train_data, and assign a new prediction_strategy."
            )
        new, targets = checked_inputs(as_tuple(inputs), "inputs"), as_targets(targets)
        tasks, rows = self._covary_task_shape(), new[0].shape[-2]
        if not tasks and has_data(self):  # a plain normal may have several rows for each point
            rows *= max(self.train_targets.shape[-1] // self.train_inputs[0].shape[-2], 1)  # type: ignore[index, union-attr]
        event = (rows, *tasks)
        if targets.shape[-len(event) :] != event:
            raise ShapeError(f"The new targets have shape {tuple(targets.shape)}, which must end in {tuple(event)}.")
        kwargs = self.likelihood._covary_fantasy_keywords(targets, kwargs)
        points, targets = appended(self, new, targets, multitask=len(event) == 2)
        if self._covary_expands_fantasies:
            batch = targets.shape[: -len(event)]
            points = tuple(x.expand(*broadcast_shapes(batch, x.shape[:-2]), -1, -1) for x in points)
        fantasy = copy.deepcopy(self, {id(self.likelihood): self.likelihood.get_fantasy_likelihood(**kwargs)})
        fantasy.train_inputs, fantasy.train_targets = points, targets
        with entry_point():
            # A user's likelihood may give the old rows other noise too, and Laplace's approximation does.
            if (
                rows == new[0].shape[-2] > 0
                and not needs_plain_autograd()
                and runs_no_user_code(self.likelihood)
                and isinstance(self.likelihood, _GaussianLikelihoodBase)
                and (earlier := self._covary_cache.current(ExactConditioning(self, {})))
            ):
                conditioning = ExactConditioning(fantasy, {})
                fantasy._covary_cache.get(conditioning, partial(_condition_checked, conditioning, earlier.posterior))
        return fantasy

    def _covary_warn_if_data_is_missing(self) -> None:
        if self._covary_was_loaded and (self.train_inputs is None or self.train_targets is None):
            warn_of_missing_data()

    # Draws of the hyperparameters.

    @property
    def num_draws(self) -> int:
        """How many draws of its hyperparameters the model holds, as its first batch dimension. 0 if unsampled."""
        return 0 if self._covary_draws is None else self._covary_draws.count

    def mixture(
        self, *inputs: Tensor, likelihood: _GaussianLikelihoodBase | None = None, noise: Tensor | None = None
    ) -> NormalMixture:
        r"""Each test point's distribution, averaged over the S draws of the hyperparameters.

        $$p(f(z) \mid y) = \frac1S \sum_s N(\mu_s(z), \sigma_s^2(z))$$

        Args:
            *inputs: Test points ``[..., m, d]``, with any batch.
            likelihood: If given, the result is the distribution of an observation, and not of the latent function.
            noise: Known noise variances ``[..., m]`` at these points. It implies the model's own likelihood.

        Returns:
            Independent mixtures ``[..., m]``. For an unsampled model each has one component.
        """
        if self.training:
            raise RuntimeError("The model is in training mode. Call model.eval() to predict.")
        if not isinstance(self.likelihood, _GaussianLikelihoodBase) and (likelihood is not None or noise is not None):
            raise TypeError("This model's observations are no mixture of normals. Use likelihood(model(x)).")
        points = serving(self).broadcast_inputs([as_points(x) for x in inputs])
        each = self(*points)
        if noise is not None:
            likelihood = self.likelihood if likelihood is None else likelihood
            if isinstance(noise, Tensor) and noise.dim() > 1:  # its batch is that of the points
                noise = serving(self).broadcast_inputs([noise.unsqueeze(-1)])[0].squeeze(-1)
            each = likelihood(each, *extra_arguments(likelihood, points), noise=noise)
        elif likelihood is not None:
            each = likelihood(each, *extra_arguments(likelihood, points))
        if isinstance(each, Warped):
            raise NotImplementedError(
                "Warped observations are no mixture of normals. likelihood(model(x)) gives each draw's distribution, "
                "and covary.freeze(model, likelihood=likelihood) the mean and the variance over all draws."
            )
        mixture = serving(self).mixture
        axis, moments = None if mixture is None else mixture.axis(each), (each.mean, each.variance)
        return NormalMixture(*(m.unsqueeze(-1) if axis is None else m.movedim(axis, -1) for m in moments))

    def _covary_load_draws(self, values: Mapping[str, Tensor]) -> None:
        """Become a batch, given the raw values ``[S, *shape]`` of some parameters by name."""
        draws.load(self, values)

    def _covary_unload_draws(self) -> None:
        draws.unload(self)

    # Freezing.

    def _covary_store_posterior(self, options: dict[str, Any]) -> None:
        """Condition for the last time. ``options`` are the keywords that every later call passes on to ``forward``."""
        if name := strategy.customization(self):
            raise ExportError(
                f"{type(self).__name__} predicts through its own {name}, which a frozen model would not call.\n"
                "Put the change in forward or in a kernel, or use the model as it is."
            )
        self._covary_warn_if_data_is_missing()
        self._covary_posterior = ExactConditioning(self, options).condition() if has_data(self) else None
        self._covary_frozen_options = options

    def _covary_frozen_prediction(self, args: Sequence[Tensor], kwargs: dict[str, Any]) -> MultivariateNormal:
        """The posterior of a predictor's copy. That never changes, so nothing is checked and a graph can be made."""
        if not same_options(kwargs, self._covary_frozen_options or {}):
            raise ExportError(
                f"This frozen model was conditioned with the keywords {self._covary_frozen_options}, not {kwargs}.\n"
                "A keyword that changes from call to call changes the posterior, so it cannot be frozen."
            )
        inputs, forward = [as_points(x) for x in args], partial(prior_at, **kwargs)
        posterior = None if self._covary_honors_prior_mode and settings.prior_mode.on() else self._covary_posterior
        result = prior_at(self, *inputs, **kwargs) if posterior is None else posterior.predict(self, forward, inputs)
        return result.with_moments(result.loc, result.lazy_covariance, Origin(at_training_inputs=False))

    # State.

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if self._covary_draws is not None and not capturing():
            destination[f"{prefix}draws"] = draws.described(self._covary_draws)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        widen_to_load(self, state_dict, prefix, self.train_inputs or (), self.train_targets)
        saved = {name: state_dict[prefix + name] for name, _ in self.named_parameters() if prefix + name in state_dict}
        draws.restore(self, state_dict.pop(f"{prefix}draws", None), saved)
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)
        self._covary_was_loaded = self._covary_was_loaded or bool(saved)

    def _covary_task_shape(self) -> tuple[int, ...]:
        """``(t,)`` if the targets have a column for each task."""
        if isinstance(self.likelihood, _MultitaskGaussianLikelihoodBase):
            return (self.likelihood.num_tasks,)
        if self.train_inputs is None or self.train_targets is None:
            return ()
        count, shape = self.train_inputs[0].shape[-2], self.train_targets.shape
        return () if shape[-1] == count or shape[-2:-1] != (count,) else (shape[-1],)

    def _clear_cache(self) -> None:
        vars(self).pop("_covary_strategy", None)
        if (cache := vars(self).get("_covary_cache")) is not None:  # a subclass may have skipped __init__
            cache.clear()

    @property
    def prediction_strategy(self) -> Any:
        """A view of the stored posterior with its ``mean_cache`` and ``covar_cache``, or None if there is none.

        A strategy that is assigned here makes the predictions, until the mode or the data change. None clears it.
        """
        posterior = getattr(vars(self).get("_covary_cache"), "posterior", None)
        return self._covary_strategy if posterior is None else strategy.view_of(posterior, self, {})

    @prediction_strategy.setter
    def prediction_strategy(self, value: Any) -> None:
        if value is not None and not hasattr(value, "exact_prediction"):
            raise TypeError(f"A prediction_strategy needs exact_prediction, which {type(value).__name__} lacks.")
        ExactGP._clear_cache(self)
        if value is not None and not strategy.is_view(value):
            self._covary_strategy = value

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        if self.train_inputs is not None:
            moved = tuple(map(fn, self.train_inputs))
            # BoTorch calls `to` before each prediction, and a new tuple would make the cache walk the model again.
            if not all(map(is_, moved, self.train_inputs)):
                self.train_inputs = moved
        if self.train_targets is not None and (targets := fn(self.train_targets)) is not self.train_targets:
            self.train_targets = targets
        return super()._apply(fn, recurse)


def _condition_checked(conditioning: ExactConditioning, earlier: Posterior | None = None) -> Posterior:
    """A posterior to cache. It is reused only at equal parameters, so later calls need not check them again."""
    require_finite_parameters(conditioning.model)
    posterior = conditioning.condition(earlier=earlier)
    if conditioning.options:
        strategy.view_of(posterior, conditioning.model, conditioning.options)
    return posterior
