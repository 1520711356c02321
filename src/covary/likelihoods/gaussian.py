"""Gaussian likelihoods, under which everything has a closed form."""

import math
import warnings
from collections.abc import Sequence
from typing import Any, Self

import torch
from torch import Tensor

from covary._checks import observed_targets, require_one_device
from covary._tensors import broadcast_shapes
from covary.constraints import Interval
from covary.covariance import Covariance, as_covariance
from covary.distributions import MultivariateNormal
from covary.distributions.base_distributions import Normal
from covary.errors import GPInputWarning
from covary.likelihoods.base import Likelihood
from covary.likelihoods.noise_models import FixedGaussianNoise, HomoskedasticNoise
from covary.priors import Prior


class _GaussianLikelihoodBase(Likelihood):
    """``y = f + e``, with the covariance of e given by the module ``noise_covar``."""

    has_analytic_marginal = True

    def __init__(self, noise_covar: Any, **kwargs: Any) -> None:
        super().__init__()
        self.noise_covar = noise_covar

    @property
    def _needs_inputs(self) -> bool:
        """Whether the noise may depend on the points, which must then be passed along."""
        return self.noise_covar is not None and getattr(self.noise_covar, "_needs_inputs", True)

    def _shaped_noise_covar(self, base_shape: torch.Size, *params: Any, **kwargs: Any) -> Any:
        if kwargs.get("noise") is not None:
            _require_tensor(kwargs["noise"])
        return self.noise_covar(*params, shape=base_shape, **kwargs)

    def _noise_for(self, function_dist: MultivariateNormal, *params: Any, **kwargs: Any) -> Covariance:
        if not function_dist._origin.at_training_inputs:
            self._require_finite_parameters()  # the model has checked its own likelihood, and this may be another
        if isinstance(self.noise_covar, FixedGaussianNoise):
            kwargs["at_training_inputs"] = function_dist._origin.at_training_inputs
        noise = as_covariance(self._shaped_noise_covar(function_dist.loc.shape, *params, **kwargs))
        require_one_device({"the model's output": function_dist.loc, "the likelihood's noise": noise._first_tensor()})
        return noise

    def forward(self, function_samples: Tensor, *params: Any, **kwargs: Any) -> torch.distributions.Normal:
        noise = as_covariance(self._shaped_noise_covar(function_samples.shape, *params, **kwargs)).diagonal()
        return Normal(function_samples, noise.sqrt(), validate_args=False)

    def marginal(self, function_dist: MultivariateNormal, *params: Any, **kwargs: Any) -> MultivariateNormal:
        """The distribution of observations: the function's, with the noise added to its covariance."""
        latent = function_dist._by_point()
        noise = self._noise_for(latent, *params, **kwargs)
        return latent._with(latent.loc, latent._covariance + noise)._laid_out_as(function_dist)

    def expected_log_prob(self, target: Tensor, input: MultivariateNormal, *params: Any, **kwargs: Any) -> Tensor:  # type: ignore[override]
        latent = input._by_point()
        noise = latent._shaped(self._noise_for(latent, *params, **kwargs).diagonal())
        return _normal_log_density(target, latent, noise, latent.variance)

    def log_marginal(
        self, observations: Tensor, function_dist: MultivariateNormal, *params: Any, **kwargs: Any
    ) -> Tensor:
        marginal = self.marginal(function_dist._by_point(), *params, **kwargs)
        return _normal_log_density(observations, marginal, marginal._shaped(marginal.lazy_covariance_matrix.diagonal()))


def _require_tensor(noise: Any) -> None:
    if not isinstance(noise, Tensor):
        raise TypeError(f"noise must be a tensor, not {type(noise).__name__}. Convert it with torch.as_tensor.")


def _normal_log_density(
    targets: Tensor, normal: MultivariateNormal, variance: Tensor, spread: Tensor | float = 0
) -> Tensor:
    """``E[log N(targets | f, variance)]`` at each point, for ``f ~ N(normal.mean, spread)``. Missing targets give 0."""
    mean = normal.mean
    observed = observed_targets(targets, mean, "targets")
    if observed is not None:
        targets, variance = torch.where(observed, targets, mean), torch.where(observed, variance, 1)
    result = -0.5 * (((targets - mean).square() + spread) / variance + variance.log() + math.log(2 * math.pi))
    result = result if observed is None else result * observed
    return result.sum(-1) if len(normal.event_shape) == 2 else result


class GaussianLikelihood(_GaussianLikelihoodBase):
    """``y = f + e`` with independent ``e ~ N(0, noise)``. ``noise [*batch, 1]`` is learned, by default above 1e-4."""

    def __init__(
        self,
        noise_prior: Prior | None = None,
        noise_constraint: Interval | None = None,
        batch_shape: Sequence[int] = (),
        **kwargs: Any,
    ) -> None:
        super().__init__(HomoskedasticNoise(noise_prior, noise_constraint, batch_shape))
        if kwargs and type(self).__module__.startswith("covary."):  # a user's subclass may have read them
            message = (
                f"{type(self).__name__} ignores {', '.join(f'{name}=' for name in kwargs)}. "
                "To start from a variance, set likelihood.noise. For known ones, use FixedNoiseGaussianLikelihood."
            )
            kinds = [kind for kind in type(self).__mro__ if issubclass(kind, GaussianLikelihood)]
            warnings.warn(message, GPInputWarning, stacklevel=1 + sum("__init__" in vars(kind) for kind in kinds))

    @property
    def noise(self) -> Tensor:
        return self.noise_covar.noise

    @noise.setter
    def noise(self, value: Tensor | float) -> None:
        self.noise_covar.initialize(noise=value)

    @property
    def raw_noise(self) -> Tensor:
        return self.noise_covar.raw_noise

    @raw_noise.setter
    def raw_noise(self, value: Tensor | float) -> None:
        self.noise_covar.initialize(raw_noise=value)


class FixedNoiseGaussianLikelihood(_GaussianLikelihoodBase):
    """Independent noise of known variances. At test points, pass theirs as ``likelihood(prediction, noise=...)``.

    Args:
        noise: ``[..., n]``, one variance for each training point.
        learn_additional_noise: Add one learned variance, ``second_noise``, at training and test points alike.
            ``batch_shape``, ``noise_prior`` and ``noise_constraint`` apply to it.
    """

    def __init__(
        self, noise: Tensor, learn_additional_noise: bool = False, batch_shape: Sequence[int] = (), **kwargs: Any
    ) -> None:
        super().__init__(FixedGaussianNoise(noise))
        self.second_noise_covar = (
            HomoskedasticNoise(kwargs.get("noise_prior"), kwargs.get("noise_constraint"), batch_shape)
            if learn_additional_noise
            else None
        )

    @property
    def noise(self) -> Tensor:
        """Reads as known plus learned noise, and sets the known."""
        return self.noise_covar.noise + self.second_noise

    @noise.setter
    def noise(self, value: Tensor | float) -> None:
        known = self.noise_covar.noise
        value = torch.as_tensor(value, dtype=None if isinstance(value, Tensor) else known.dtype).to(known.device)
        self.noise_covar = FixedGaussianNoise(value if value.dim() else value.expand_as(known).clone()).train(
            self.training
        )

    @property
    def second_noise(self) -> Tensor | float:
        return 0.0 if self.second_noise_covar is None else self.second_noise_covar.noise

    @second_noise.setter
    def second_noise(self, value: Tensor | float) -> None:
        if self.second_noise_covar is None:
            raise RuntimeError("There is no second_noise to set without learn_additional_noise=True.")
        self.second_noise_covar.initialize(noise=value)

    def _shaped_noise_covar(self, base_shape: torch.Size, *params: Any, **kwargs: Any) -> Any:
        if self.second_noise_covar is None:
            return super()._shaped_noise_covar(base_shape, *params, **kwargs)
        learned = self.second_noise_covar(*params, shape=base_shape)
        if kwargs.get("noise") is None and kwargs.get("at_training_inputs") is False:
            return learned
        return super()._shaped_noise_covar(base_shape, *params, **kwargs) + learned

    def get_fantasy_likelihood(self, **kwargs: Any) -> Self:
        if kwargs.get("noise") is None:
            raise RuntimeError("New observations under known noise need theirs: pass noise=.")
        old, new = self.noise_covar.noise, kwargs["noise"]
        _require_tensor(new)
        batch = broadcast_shapes(old.shape[:-1], new.shape[:-1])
        fantasy = super().get_fantasy_likelihood()
        fantasy.noise = torch.cat([old.expand(*batch, -1), new.expand(*batch, -1)], -1)
        return fantasy
