"""The base class of likelihoods."""

import copy
import math
from collections.abc import Sequence
from typing import Any, ClassVar, Self

import torch
from torch import Tensor
from torch.distributions import Distribution

from covary import settings
from covary._runtime.capture import capturing, static_shape
from covary._runtime.overrides import call_with_hooks, has_hooks, is_built_in, is_overridden, warn_of_unused
from covary.distributions import MultivariateNormal
from covary.distributions.multivariate_normal import Origin
from covary.distributions.warped import Warped, unwarped
from covary.likelihoods.conditionals import unvalidated
from covary.likelihoods.draws import base_samples
from covary.likelihoods.pyro_sites import PyroSites, particles
from covary.likelihoods.targets import filled, observed_entries
from covary.module import Module


class Likelihood(Module, PyroSites):
    """The base of likelihoods ``p(y | f)``. A subclass defines `forward`. Its integrals come from samples of f.

    If each observation depends on one function value, derive from `_OneDimensionalLikelihood`, which uses quadrature.
    In a captured graph or a frozen predictor the samples are fixed, and follow the marginal of each entry of f.

    Args:
        max_plate_nesting: How many trailing dimensions of f are batch or points. Samples go to the left of these.

    Attributes:
        has_analytic_marginal: Whether `marginal` is exact, and so has no dimension of samples.
    """

    has_analytic_marginal = False
    max_plate_nesting = 1  # for a subclass that skips __init__

    _covary_elementwise: ClassVar[bool] = False  # whether an observation depends on one function value only
    _covary_typical_target: ClassVar[float] = 0.0  # a value in the support, to fill in if all are missing
    _covary_frozen = False  # whether the draws of f are fixed

    def __init__(self, max_plate_nesting: int = 1) -> None:
        super().__init__()
        self.max_plate_nesting = max_plate_nesting

    def __call__(self, input: Tensor | MultivariateNormal, *args: Any, **kwargs: Any) -> Any:
        """The distribution of observations.

        Args:
            input: Function values ``[..., n]``, which go to `forward`, or their distribution, which goes to `marginal`.
            *args: Passed on, as are ``kwargs``: the inputs, for instance, if the noise depends on them.
        """
        if isinstance(input, Tensor):
            return super().__call__(input, *args, **kwargs)
        if not isinstance(input, Distribution):
            raise TypeError(f"A likelihood takes function values or their distribution, not {type(input).__name__}.")
        if has_hooks(self):
            result = call_with_hooks(self, self.marginal, input, *args, **kwargs)
        else:
            result = self.marginal(input, *args, **kwargs)
        normal = unwarped(result)
        both = isinstance(normal, MultivariateNormal) and isinstance(input, MultivariateNormal)
        # A distribution that an override built afresh must still go to the model's solver.
        if both and normal.origin is not input.origin and normal.origin == Origin():
            marked = normal.with_moments(normal.loc, normal.lazy_covariance, input.origin)
            return marked if normal is result else Warped(marked, result.warp)
        return result

    def forward(self, function_samples: Tensor, *args: Any, **kwargs: Any) -> Distribution:
        """``p(y | f)`` as a torch distribution, for ``function_samples [..., n]``, or ``[..., n, t]`` for t outputs."""
        raise NotImplementedError(f"{type(self).__name__} must define forward(function_samples).")

    def marginal(self, function_dist: MultivariateNormal, *args: Any, **kwargs: Any) -> Any:
        """``p(y) = E[p(y | f)]`` for f from ``function_dist``.

        Without a closed form, the result is ``p(y | f)`` with `settings.num_likelihood_samples` draws of f on a new
        leading dimension.
        """
        return self._draw_likelihood_samples(function_dist, *args, **kwargs)

    def expected_log_prob(
        self, observations: Tensor, function_dist: MultivariateNormal, *args: Any, **kwargs: Any
    ) -> Tensor:
        """``E[log p(y_i | f_i)]``, the data term of the ELBO.

        Args:
            observations: y, ``[..., n]``, or ``[..., n, t]`` for several tasks.
            function_dist: The distribution of f at the same points.

        Returns:
            ``[..., n]``, with zero for a missing observation.
        """
        return self._covary_integrate_observed(observations, function_dist, args, kwargs, marginal=False)

    def log_marginal(
        self, observations: Tensor, function_dist: MultivariateNormal, *args: Any, **kwargs: Any
    ) -> Tensor:
        """``log E[p(y_i | f_i)]``, the log predictive density of each observation alone.

        Args:
            observations: y, ``[..., n]``, or ``[..., n, t]`` for several tasks.
            function_dist: The distribution of f at the same points.

        Returns:
            ``[..., n]``, with zero for a missing observation.
        """
        return self._covary_integrate_observed(observations, function_dist, args, kwargs, marginal=True)

    def get_fantasy_likelihood(self, **kwargs: Any) -> Self:
        """A copy for a model with further observations. Known noise takes theirs as ``noise=``."""
        if kwargs.get("noise") is not None and not is_overridden(self, "get_fantasy_likelihood"):
            raise TypeError(
                f"{type(self).__name__} has no known noise, so it cannot keep the noise= of new observations.\n"
                "Leave it out, or give the model a FixedNoiseGaussianLikelihood."
            )
        return copy.deepcopy(self)

    def _covary_fantasy_keywords(self, targets: Tensor, kwargs: dict[str, Any]) -> dict[str, Any]:
        """The keywords for `get_fantasy_likelihood`, with any that follow from the new targets."""
        return kwargs

    # Samples of the function.

    def _covary_freeze(self) -> None:
        super()._covary_freeze()
        self._covary_frozen = True  # a frozen predictor must give what its exported graph does

    def _draw_likelihood_samples(
        self, function_dist: Distribution, *args: Any, sample_shape: Sequence[int] | None = None, **kwargs: Any
    ) -> Distribution:
        # As in GPyTorch, sample_shape includes the dimensions of the batch and the points.
        leading = None if sample_shape is None else sample_shape[: -len(function_dist.batch_shape) - 1]
        with unvalidated():
            samples = self._covary_function_samples(function_dist, leading, fixed=capturing())
            with particles(self, samples, function_dist):
                return self.forward(samples, *args, **kwargs)

    def _covary_function_samples(
        self, function_dist: Distribution, leading: Sequence[int] | None, fixed: bool
    ) -> Tensor:
        """Draws ``[*leading, ..., n]`` of f: joint in eval mode, and from the marginals in training or if ``fixed``."""
        if leading is None:
            padding = max(self.max_plate_nesting, self._covary_parameter_ndim()) - len(function_dist.batch_shape) - 1
            leading = [settings.num_likelihood_samples.value(), *[1] * padding]
        mean = function_dist.mean
        if fixed or self._covary_frozen:
            shape = self._covary_fixed_draw_shape(function_dist)
            draws = base_samples(math.prod(leading), shape, mean).reshape(*leading, *shape)
        elif self.training:
            draws = mean.new_empty((*leading, *mean.shape)).normal_()
        else:
            return function_dist.rsample(torch.Size(leading))
        return mean + function_dist.variance.sqrt() * draws

    def _covary_fixed_draw_shape(self, function_dist: Distribution) -> list[int]:
        """The shape of one fixed draw. Points share it, so that a graph takes any number of them."""
        sizes, points = static_shape(function_dist.mean), len(function_dist.batch_shape)
        return [
            1 if self._covary_elementwise or axis == points or not isinstance(size, int) else size
            for axis, size in enumerate(sizes)
        ]

    def _covary_parameter_ndim(self) -> int:
        """How many trailing dimensions of f the parameters broadcast against."""
        return 1

    # Integrals over the function.

    def _covary_integrate_observed(
        self, targets: Tensor, function_dist: Distribution, args: Sequence[Any], kwargs: dict[str, Any], marginal: bool
    ) -> Tensor:
        """The integral for each observation, after checking the targets, with zero for the missing ones."""
        observed = self._covary_check_targets(targets, function_dist)
        if observed is not None:
            # Masking the result alone would leave NaN in the gradient.
            targets = filled(targets, observed, self._covary_typical_target)
        scores, event_rank = self._covary_integrate(targets, function_dist, args, kwargs, marginal)
        if observed is None:
            return scores
        for _ in range(event_rank):
            observed = observed.all(-1)
        return torch.where(observed, scores, 0)

    def _covary_check_targets(self, targets: Tensor, function_dist: Distribution) -> Tensor | None:
        """Check the targets, and return which are observed, or None for all."""
        return observed_entries(targets)

    def _covary_log_probs(self, targets: Tensor, points: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, int]:
        """``log p(y | f)`` at the integration points, and how many dimensions of y make up one observation."""
        return _log_prob(self.forward(points, *args, **kwargs), targets)

    def _covary_integrate(
        self, targets: Tensor, function_dist: Distribution, args: Sequence[Any], kwargs: dict[str, Any], marginal: bool
    ) -> tuple[Tensor, int]:
        """``log E[p]`` if ``marginal`` and otherwise ``E[log p]``, and the number of dimensions of one observation."""
        if is_overridden(self, "_draw_likelihood_samples"):
            log_probs, event_rank = _log_prob(self._draw_likelihood_samples(function_dist, *args, **kwargs), targets)
        else:
            # A traced objective must draw afresh at each step.
            points = self._covary_function_samples(function_dist, None, fixed=capturing() and not self.training)
            with particles(self, points, function_dist):
                log_probs, event_rank = self._covary_log_probs(targets, points, *args, **kwargs)
        if marginal:
            return log_probs.logsumexp(0) - math.log(static_shape(log_probs)[0]), event_rank
        return log_probs.mean(0), event_rank


def _log_prob(conditional: Distribution, targets: Tensor) -> tuple[Tensor, int]:
    return conditional.log_prob(targets), len(getattr(conditional, "_event_shape", ()))


def extra_arguments(likelihood: Likelihood, inputs: Sequence[Tensor]) -> list[Sequence[Tensor]]:
    """The arguments that follow the function's distribution in a call: the model's inputs, if the noise needs them."""
    return [inputs] if getattr(likelihood, "noise_needs_inputs", False) else []


def refuse_keywords(likelihood: Likelihood, kwargs: dict[str, Any]) -> None:
    """Raise or warn about keywords that a built-in likelihood would ignore. A subclass may have read them already."""
    if not kwargs or not is_built_in(type(likelihood)) or is_overridden(likelihood, "forward"):
        return
    if kwargs.get("noise") is not None:
        raise TypeError(
            f"{type(likelihood).__name__} cannot use noise=, which gives the variances of Gaussian noise.\n"
            "Leave it out, or use a Gaussian likelihood."
        )
    warn_of_unused(likelihood, [name for name in kwargs if name != "noise"], "Check the keyword's spelling.")
