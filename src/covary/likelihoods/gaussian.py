"""Gaussian likelihoods, under which everything has a closed form."""

import math
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Self

import torch
from torch import Tensor

from covary._runtime.binding import module_tensors, with_module_tensors
from covary._runtime.capture import is_plain_eager
from covary._runtime.checks import observed_targets, require_one_device
from covary._runtime.overrides import is_built_in, is_overridden, takes_argument, warn_of_unknown, warn_of_unused
from covary._runtime.registries import own_modules
from covary._runtime.tensors import broadcast_shapes
from covary.constraints import Interval
from covary.covariance import Covariance, as_covariance
from covary.distributions import MultivariateNormal
from covary.distributions.base_distributions import Normal
from covary.distributions.warped import Warped, unwarped, warped_targets
from covary.errors import ShapeError
from covary.likelihoods.base import Likelihood
from covary.likelihoods.noise_models import FixedGaussianNoise, HomoskedasticNoise, is_custom, reads_inputs
from covary.module.base import require_finite_parameters
from covary.priors import Prior
from covary.warps import Warp

_SET_LATER = "To start from a variance, set likelihood.noise. For known ones, use FixedNoiseGaussianLikelihood."


class _GaussianLikelihoodBase(Likelihood):
    """The base of Gaussian likelihoods: ``y = f + e``, with e normal and independent of f.

    Args:
        noise_covar: The noise model: a module whose ``forward(*inputs, shape=)`` gives the covariance of e.
        warp: One of `covary.warps`. The targets are then normal after it, and the noise is in its units.
    """

    has_analytic_marginal = True

    _covary_point_axis: ClassVar[int] = -1  # the dimension of the points in known noise

    def __init__(self, noise_covar: Any, warp: Warp | None = None, **kwargs: Any) -> None:
        super().__init__()
        warn_of_unknown(self, kwargs, _SET_LATER)
        self.noise_covar = noise_covar
        if not isinstance(warp, Warp | None):
            raise TypeError(f"warp must be an instance, such as covary.warps.BoxCox(), not {warp!r}.")
        if warp is not None:
            self.warp = warp

    @property
    def noise_needs_inputs(self) -> bool:
        """Whether the noise may depend on the points, which a call must then pass after the distribution."""
        methods = [getattr(self, name) for name in ("_shaped_noise_covar", "marginal") if is_overridden(self, name)]
        if methods and all(takes_argument(method, 1) for method in methods):
            return True
        noise_models = self.noise_covar, getattr(self, "second_noise_covar", None)
        return any(model is not None and reads_inputs(model) for model in noise_models)

    def _shaped_noise_covar(self, base_shape: torch.Size, *params: Any, **kwargs: Any) -> Any:
        check_noise_keywords(self, kwargs)
        return self.noise_covar(*params, shape=base_shape, **kwargs)

    def noise_covariance_for(self, function_dist: MultivariateNormal, *params: Any, **kwargs: Any) -> Covariance:
        """The lazy ``[..., N, N]`` noise to add to an interleaved ``function_dist``. ``params`` are the inputs."""
        if not function_dist.origin.at_training_inputs:
            require_finite_parameters(self)  # the model has checked its own likelihood, and this may be another
        if isinstance(self.noise_covar, FixedGaussianNoise):
            kwargs["at_training_inputs"] = function_dist.origin.at_training_inputs
        noise = as_covariance(self._shaped_noise_covar(self._covary_noise_shape(function_dist), *params, **kwargs))
        require_one_device({"the model's output": function_dist.loc, "the likelihood's noise": noise.first_tensor()})
        return self._covary_floored(noise, function_dist.lazy_covariance.diagonal)

    def _covary_floored(self, noise: Covariance, variance: Callable[[], Tensor]) -> Covariance:
        """The noise, above any floor. That follows the function's ``variance()``, which is computed only if needed."""
        known = self.noise_covar
        return (
            known.floored(noise, variance())
            if isinstance(known, FixedGaussianNoise) and known.relative_floor
            else noise
        )

    def _covary_noise_shape(self, function_dist: MultivariateNormal) -> torch.Size:
        return function_dist.loc.shape

    def forward(self, function_samples: Tensor, *params: Any, **kwargs: Any) -> Any:
        noise = as_covariance(self._shaped_noise_covar(function_samples.shape, *params, **kwargs))
        scale = noise_variances(self, noise, function_samples).sqrt()
        return with_warp(self, Normal(function_samples, scale, validate_args=False))

    def marginal(self, function_dist: MultivariateNormal, *params: Any, **kwargs: Any) -> Any:
        """``N(mean, K + noise)``, for ``function_dist = N(mean, K)``. With a warp, it is inside a `Warped`.

        ``params`` are the inputs, if the noise depends on them. ``noise=`` gives variances in the shape of the mean,
        in place of the likelihood's own.
        """
        latent = function_dist.as_interleaved()
        noise = self.noise_covariance_for(latent, *params, **kwargs)
        noisy = latent.with_moments(latent.loc, latent.lazy_covariance + noise)
        return with_warp(self, noisy.in_layout_of(function_dist))

    def expected_log_prob(self, target: Tensor, input: MultivariateNormal, *params: Any, **kwargs: Any) -> Tensor:  # type: ignore[override]
        """``log N(target_i | mean_i, noise_i) - variance_i / (2 noise_i)`` as ``[..., n]``, for f from ``input``."""
        latent = input.as_interleaved()
        values = target.flatten(-2) if len(latent.event_shape) == 2 and target.dim() > 1 else target
        noise = latent.shaped_like_mean(
            noise_variances(self, self.noise_covariance_for(latent, *params, **kwargs), values)
        )
        return _log_density(self, target, latent, noise, latent.variance)

    def log_marginal(
        self, observations: Tensor, function_dist: MultivariateNormal, *params: Any, **kwargs: Any
    ) -> Tensor:
        """``log N(observations_i | mean_i, variance_i + noise_i)`` as ``[..., n]``, for f from ``function_dist``."""
        marginal = unwarped(self.marginal(function_dist.as_interleaved(), *params, **kwargs))
        return _log_density(
            self, observations, marginal, marginal.shaped_like_mean(marginal.lazy_covariance_matrix.diagonal())
        )

    def get_fantasy_likelihood(self, **kwargs: Any) -> Self:
        if not isinstance(self.noise_covar, FixedGaussianNoise):
            return super().get_fantasy_likelihood(**kwargs)
        if kwargs.get("noise") is None:
            raise RuntimeError("New observations under known noise need theirs: pass noise=.")
        _require_tensor(kwargs["noise"])
        sides, axis = (self.noise_covar.noise, kwargs["noise"]), self._covary_point_axis
        batch = broadcast_shapes(*[side.shape[:axis] for side in sides])
        fantasy = super().get_fantasy_likelihood()
        fantasy.noise_covar.set_noise(torch.cat([side.expand(*batch, *side.shape[axis:]) for side in sides], axis))
        return fantasy


def warp_of(likelihood: Any) -> Warp | None:
    """A Gaussian likelihood's warp. A subclass that was written for GPyTorch may keep something else by that name."""
    warp = own_modules(likelihood).get("warp") if isinstance(likelihood, _GaussianLikelihoodBase) else None
    if not isinstance(warp, Warp):
        return None
    tasks = likelihood.num_tasks if likelihood._covary_point_axis == -2 else None
    for part in warp.modules():
        if vars(part).get("num_tasks", tasks) != tasks:
            raise ShapeError(f"This likelihood needs {type(part).__name__}(num_tasks={tasks}), not {part.num_tasks}.")
    return warp


def in_warped_units(likelihood: Any, targets: Tensor) -> Tensor:
    """The targets as the latent function sees them, without a graph. Missing ones stay NaN."""
    warp = warp_of(likelihood)
    with torch.no_grad():
        return targets if warp is None else warped_targets(warp, targets, None, "The targets")[0]


def with_warp(likelihood: _GaussianLikelihoodBase, normal: Any) -> Any:
    """The distribution of the targets, from the normal one that they have after any warp."""
    if (warp := warp_of(likelihood)) is None:
        return normal
    if not likelihood.training and is_plain_eager():  # a prediction must not follow later changes to the warp
        warp = with_module_tensors(warp, [tensor.clone() for tensor in module_tensors(warp)])
    return Warped(normal, warp)


def _require_tensor(noise: Any) -> None:
    if not isinstance(noise, Tensor):
        raise TypeError(f"noise must be a tensor, not {type(noise).__name__}. Convert it with torch.as_tensor.")


def _log_density(
    likelihood: _GaussianLikelihoodBase,
    targets: Tensor,
    normal: MultivariateNormal,
    variance: Tensor,
    f_variance: Tensor | float = 0,
) -> Tensor:
    """``E[log N(targets | f, variance)]`` per point, for ``f ~ N(normal.mean, f_variance)``, or 0 if missing."""
    mean = normal.mean
    observed = observed_targets(targets, mean, "targets")
    warp, log_slopes = warp_of(likelihood), None
    if warp is not None:
        targets, log_slopes = warped_targets(warp, targets, observed, "targets")
    if observed is not None:
        targets, variance = torch.where(observed, targets, mean), torch.where(observed, variance, 1)
    result = -0.5 * (((targets - mean).square() + f_variance) / variance + variance.log() + math.log(2 * math.pi))
    result = result if log_slopes is None else result + log_slopes
    result = result if observed is None else result * observed
    return result.sum(-1) if len(normal.event_shape) == 2 else result


class GaussianLikelihood(_GaussianLikelihoodBase):
    """``y = f + e``, with independent ``e ~ N(0, noise)`` and a learned variance ``noise [*batch, 1]``.

    Args:
        noise_prior: A prior on ``noise``.
        noise_constraint: Its constraint, by default above 1e-4.
        batch_shape: The shape of a batch of independent variances.
        warp: One of `covary.warps`. The targets are then normal after it, and the noise is in its units.

    Examples:
        >>> import torch
        >>> from covary.distributions import MultivariateNormal
        >>> from covary.likelihoods import GaussianLikelihood
        >>> likelihood = GaussianLikelihood()
        >>> likelihood.noise = 0.25
        >>> observed = likelihood(MultivariateNormal(torch.zeros(3), torch.eye(3)))
        >>> round(observed.variance[0].item(), 4)
        1.25
    """

    def __init__(
        self,
        noise_prior: Prior | None = None,
        noise_constraint: Interval | None = None,
        batch_shape: Sequence[int] = (),
        *,
        warp: Warp | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(HomoskedasticNoise(noise_prior, noise_constraint, batch_shape), warp, **kwargs)

    @property
    def noise(self) -> Tensor:
        """The variance, ``[*batch, 1]``. It can be set."""
        return self.noise_covar.noise

    @noise.setter
    def noise(self, value: Tensor | float) -> None:
        self.noise_covar.initialize(noise=value)

    @property
    def raw_noise(self) -> Tensor:
        """The unconstrained parameter behind ``noise``."""
        return self.noise_covar.raw_noise

    @raw_noise.setter
    def raw_noise(self, value: Tensor | float) -> None:
        self.noise_covar.initialize(raw_noise=value)


class SecondNoise:
    """The learned noise that a likelihood may add to its known one."""

    second_noise_covar: Any

    @property
    def second_noise(self) -> Tensor | float:
        """The learned variance ``[*batch, 1]``, or ``[*batch, t]`` for tasks; 0 without ``learn_additional_noise``."""
        return 0.0 if self.second_noise_covar is None else self.second_noise_covar.noise

    @second_noise.setter
    def second_noise(self, value: Tensor | float) -> None:
        if self.second_noise_covar is None:
            raise RuntimeError("There is no second_noise to set without learn_additional_noise=True.")
        self.second_noise_covar.initialize(noise=value)


class FixedNoiseGaussianLikelihood(SecondNoise, _GaussianLikelihoodBase):
    """``y_i = f_i + e_i``, with independent ``e_i ~ N(0, noise_i)`` of known variances.

    At test points, pass theirs as ``likelihood(prediction, noise=...)``.

    Args:
        noise: ``[..., n]``, one variance for each training point. One near zero is raised to 1e-6 of the prior
            variance at its point, or to 1e-10 of it if ``noise`` is float64.
        learn_additional_noise: Whether to add a learned variance, ``second_noise``, at training and test points alike.
        batch_shape: That of ``second_noise [*batch, 1]``.
        **kwargs: ``noise_prior`` and ``noise_constraint``, for ``second_noise``; and a ``warp``, in whose units
            the noise then is.

    Examples:
        >>> import torch
        >>> from covary.distributions import MultivariateNormal
        >>> from covary.likelihoods import FixedNoiseGaussianLikelihood
        >>> likelihood = FixedNoiseGaussianLikelihood(torch.tensor([0.25, 0.5]))
        >>> likelihood(MultivariateNormal(torch.zeros(2), torch.eye(2))).variance.tolist()
        [1.25, 1.5]
    """

    second_noise_covar: HomoskedasticNoise | None

    def __init__(
        self, noise: Tensor, learn_additional_noise: bool = False, batch_shape: Sequence[int] = (), **kwargs: Any
    ) -> None:
        learned = {name: kwargs.pop(name, None) for name in ("noise_prior", "noise_constraint")}
        super().__init__(FixedGaussianNoise(noise), **kwargs)
        self.second_noise_covar = None
        if learn_additional_noise:
            self.second_noise_covar = HomoskedasticNoise(**learned, batch_shape=batch_shape)
        else:
            unused = [name for name, value in learned.items() if value is not None]
            warn_of_unknown(self, unused, "That applies to the variance that learn_additional_noise=True adds.")

    @property
    def noise(self) -> Tensor:
        """The known plus the learned variances, ``[..., n]``. Setting it replaces the known ones."""
        return self.noise_covar.noise + self.second_noise

    @noise.setter
    def noise(self, value: Tensor | float) -> None:
        known = self.noise_covar.noise
        value = torch.as_tensor(value, dtype=None if isinstance(value, Tensor) else known.dtype, device=known.device)
        self.noise_covar.set_noise(value if value.dim() else value.expand_as(known).clone())

    def _shaped_noise_covar(self, base_shape: torch.Size, *params: Any, **kwargs: Any) -> Any:
        if self.second_noise_covar is None:
            return super()._shaped_noise_covar(base_shape, *params, **kwargs)
        learned = self.second_noise_covar(*params, shape=base_shape)
        if kwargs.get("noise") is None and kwargs.get("at_training_inputs") is False:
            check_noise_keywords(self, kwargs)
            return learned
        return as_covariance(super()._shaped_noise_covar(base_shape, *params, **kwargs)) + learned


def check_noise_keywords(likelihood: _GaussianLikelihoodBase, kwargs: dict[str, Any]) -> None:
    """Check the type of ``noise=``, and warn about keywords that nothing will read."""
    if not kwargs:
        return
    if kwargs.get("noise") is not None:
        _require_tensor(kwargs["noise"])
    unknown = [name for name in kwargs if name not in ("noise", "at_training_inputs")]
    if (
        unknown
        and is_built_in(type(likelihood))
        and (likelihood.noise_covar is None or not is_custom(likelihood.noise_covar))
    ):
        warn_of_unused(likelihood, unknown, "The variances at these points go in noise=.")


def noise_variances(likelihood: _GaussianLikelihoodBase, noise: Covariance, values: Tensor) -> Tensor:
    """The noise's diagonal. With no prior variance at hand, any floor is relative to the mean square of ``values``."""
    return likelihood._covary_floored(
        noise, lambda: values.detach().nan_to_num(0.0).square().mean(-1, keepdim=True)
    ).diagonal()
