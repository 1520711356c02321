"""Likelihoods for class labels."""

from collections.abc import Sequence
from typing import Any, Self

import torch
from torch import Tensor
from torch.distributions import Distribution

from covary._runtime.capture import capturing, static_shape
from covary._runtime.checks import observed_targets, require_finite, require_one_device
from covary._runtime.overrides import is_overridden, warn_of_unused
from covary._runtime.tensors import arange_like, promoted
from covary.distributions import MultivariateNormal
from covary.distributions.base_distributions import Bernoulli
from covary.errors import ShapeError
from covary.likelihoods.base import Likelihood, refuse_keywords
from covary.likelihoods.conditionals import Categorical, normal_cdf
from covary.likelihoods.gaussian import FixedNoiseGaussianLikelihood
from covary.likelihoods.targets import Support, class_labels
from covary.likelihoods.univariate import Univariate
from covary.module.base import require_finite_parameters
from covary.priors import Prior


class BernoulliLikelihood(Univariate):
    """Two classes, with ``p(y = 1 | f) = Phi(f)``. Labels ``[..., n]`` are 0 and 1, or -1 and 1.

    The marginal is exact: ``p(y = 1) = Phi(mean / sqrt(1 + variance))``.

    Examples:
        >>> import torch
        >>> from covary.distributions import MultivariateNormal
        >>> from covary.likelihoods import BernoulliLikelihood
        >>> latent = MultivariateNormal(torch.tensor([0.0, 2.0]), 3 * torch.eye(2))
        >>> [round(p, 3) for p in BernoulliLikelihood()(latent).probs.tolist()]
        [0.5, 0.841]
    """

    has_analytic_marginal = True
    _covary_support = Support(
        "0 and 1 (or -1 and 1)",
        lambda y: (y == 1) | (y == torch.where((y == 0).any(), 0, -1)),
        "Recode two classes as (labels == positive).float(). For more, use SoftmaxLikelihood.",
    )

    def __init__(self) -> None:
        super().__init__()

    def forward(self, function_samples: Tensor, *args: Any, **kwargs: Any) -> Bernoulli:
        refuse_keywords(self, kwargs)
        return Bernoulli(normal_cdf(function_samples), validate_args=False)

    def marginal(self, function_dist: MultivariateNormal, *args: Any, **kwargs: Any) -> Bernoulli:
        refuse_keywords(self, kwargs)
        return Bernoulli(normal_cdf(_marginal_probit(function_dist)), validate_args=False)

    def sample_target(self, output_dist: Any, target: Tensor) -> Tensor:
        if target is not None:  # torch's Bernoulli takes only floats, and would score a label of -1 as a number
            target = target.to(output_dist.mean.dtype).clamp_min(0)
        return super().sample_target(output_dist, target)

    def log_marginal(
        self, observations: Tensor, function_dist: MultivariateNormal, *args: Any, **kwargs: Any
    ) -> Tensor:
        observed = self._covary_check_targets(observations, function_dist)
        if is_overridden(self, "marginal"):
            labels = (observations > 0).to(function_dist.mean.dtype)
            scores = self.marginal(function_dist, *args, **kwargs).log_prob(labels)
        else:
            scores = self._covary_log_density(observations, _marginal_probit(function_dist), *args, **kwargs)
        return scores if observed is None else torch.where(observed, scores, 0)

    def _covary_log_density(self, targets: Tensor, points: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        refuse_keywords(self, kwargs)
        # Taking the log of Phi would underflow, and leave a confident mistake with no gradient.
        return torch.special.log_ndtr(torch.where(targets > 0, points, -points))


def _marginal_probit(function_dist: Distribution) -> Tensor:
    return function_dist.mean / (1 + function_dist.variance).sqrt()


class SoftmaxLikelihood(Likelihood):
    """Several classes, with ``p(y | f) = softmax(mixing_weights @ f)`` for latent functions ``f [..., n, features]``.

    A batch of ``num_features`` single-output functions, ``[..., features, n]``, is accepted too. Labels ``[..., n]``
    are class numbers from 0.

    Args:
        num_features: The number of latent functions.
        num_classes: The number of classes.
        mixing_weights: Whether to learn a ``[num_classes, num_features]`` matrix. Without it, each class has its own
            function.
        mixing_weights_prior: A prior on that matrix.
    """

    mixing_weights: Tensor | None

    def __init__(
        self,
        num_features: int | None = None,
        num_classes: int | None = None,
        mixing_weights: bool = True,
        mixing_weights_prior: Prior | None = None,
    ) -> None:
        super().__init__()
        if num_classes is None:
            raise ValueError("SoftmaxLikelihood needs num_classes.")
        self.num_classes = self.num_features = num_classes
        if not mixing_weights:
            self.mixing_weights = None
            given = {
                "num_features": num_features not in (None, num_classes),
                "mixing_weights_prior": mixing_weights_prior,
            }
            unused = [name for name, value in given.items() if value]
            warn_of_unused(self, unused, "Without mixing_weights, each class has one latent function of its own.")
            return
        if num_features is None:
            raise ValueError("SoftmaxLikelihood needs num_features to mix them, or else mixing_weights=False.")
        self.num_features = num_features
        self.mixing_weights = torch.nn.Parameter(torch.randn(num_classes, num_features) / num_features)
        if mixing_weights_prior is not None:
            self.register_prior("mixing_weights_prior", mixing_weights_prior, "mixing_weights")

    def forward(self, function_samples: Tensor, *params: Any, **kwargs: Any) -> Categorical:
        refuse_keywords(self, kwargs)
        logits = _features_last(self, function_samples)
        if self.mixing_weights is not None:
            require_one_device({"the function": logits, "the likelihood's parameters": self.mixing_weights})
            require_finite_parameters(self)
            logits, weights = promoted(logits, self.mixing_weights)
            logits = logits @ weights.transpose(-1, -2)
        # Torch normalizes by logsumexp, which overflows in ONNX unless the logits are already small.
        return Categorical(logits=logits - logits.detach().amax(-1, keepdim=True), validate_args=False)

    def _covary_function_samples(
        self, function_dist: Distribution, leading: Sequence[int] | None, fixed: bool
    ) -> Tensor:
        # The distribution says which dimension is which, even when there are as many points as features.
        return _features_last(
            self, super()._covary_function_samples(function_dist, leading, fixed), _is_batch(function_dist)
        )

    def _covary_check_targets(self, targets: Tensor, function_dist: Distribution) -> Tensor | None:
        points = _features_last(self, function_dist.mean, _is_batch(function_dist))[..., 0]
        observed = observed_targets(targets, points, "targets")
        class_labels(self.num_classes).require(targets, self)
        return observed

    def _covary_log_probs(self, targets: Tensor, points: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, int]:
        while points.dim() <= targets.dim() + 1:
            points = points.unsqueeze(1)
        return super()._covary_log_probs(targets, points, *args, **kwargs)


def _is_batch(function_dist: Distribution) -> bool:
    """Whether the features come before the points."""
    if getattr(function_dist, "_covary_is_over_tasks", False):
        return False
    # Under Pyro, the points are a batch dimension too.
    return len(function_dist.event_shape) == isinstance(function_dist, MultivariateNormal)


class DirichletClassificationLikelihood(FixedNoiseGaussianLikelihood):
    """Classification as exact regression on ``transformed_targets [classes, n]`` (Milios and others, 2018).

    With ``alpha = one_hot(label) + alpha_epsilon``, the noise is ``log(1 / alpha + 1)`` and the regression target is
    ``log(alpha) - noise / 2``: a Dirichlet whose gamma components are matched by log-normals. Train a batch of
    ``num_classes`` GPs, and take the softmax of their samples. At test points, ``targets=`` gives the labels' noise.

    Args:
        targets: ``[n]`` class numbers, from 0.
        alpha_epsilon: The concentration of a class that was not observed.
        learn_additional_noise: Whether to add a learned variance for each class.
        batch_shape: Accepted for compatibility. The batch is always the classes.
        dtype: That of the noise and the transformed targets.
        **kwargs: ``noise_prior`` and ``noise_constraint``, for the learned variance.
    """

    targets: Tensor
    transformed_targets: Tensor

    def __init__(
        self,
        targets: Tensor,
        alpha_epsilon: float = 0.01,
        learn_additional_noise: bool = False,
        batch_shape: Sequence[int] = (),
        dtype: torch.dtype = torch.float32,
        **kwargs: Any,
    ) -> None:
        noise, transformed, num_classes = self._prepare_targets(targets, alpha_epsilon, dtype)
        super().__init__(noise, learn_additional_noise, (num_classes,), **kwargs)
        if tuple(batch_shape) not in ((), (num_classes,)):
            warn_of_unused(self, ["batch_shape"], f"Its batch is the {num_classes} classes.")
        self.alpha_epsilon, self.num_classes = alpha_epsilon, num_classes
        self.register_buffer("targets", targets, persistent=False)
        self.register_buffer("transformed_targets", transformed.transpose(-1, -2), persistent=False)

    def _prepare_targets(
        self,
        targets: Tensor,
        alpha_epsilon: float = 0.01,
        dtype: torch.dtype = torch.float32,
        num_classes: int | None = None,
    ) -> tuple[Tensor, Tensor, int]:
        """The noise ``[classes, n]``, the regression targets ``[n, classes]``, and the number of classes."""
        if not alpha_epsilon > 0:
            raise ValueError(f"alpha_epsilon must be positive, not {alpha_epsilon}.")
        if not capturing() and (targets.dim() != 1 or not (targets.numel() or num_classes)):
            raise ShapeError(f"targets must be a flat tensor of class numbers, but has shape {tuple(targets.shape)}.")
        require_finite({"targets": targets}, "Drop the rows that have no label.")
        num_classes = num_classes or max(int(targets.max()), 0) + 1
        class_labels(num_classes).require(targets, self)
        classes = arange_like(targets.new_ones(num_classes))
        alpha = (targets.unsqueeze(-1) == classes).to(dtype) + alpha_epsilon
        noise = (1 / alpha + 1).log()
        return noise.transpose(-1, -2), alpha.log() - noise / 2, num_classes

    def _covary_prepare_labels(self, targets: Tensor) -> tuple[Tensor, Tensor, int]:
        return self._prepare_targets(targets, self.alpha_epsilon, self.transformed_targets.dtype, self.num_classes)

    def _shaped_noise_covar(self, base_shape: torch.Size, *params: Any, **kwargs: Any) -> Any:
        labels = kwargs.pop("targets", None)
        if labels is not None:
            _refuse_both(kwargs)
            kwargs["noise"] = self._covary_prepare_labels(labels)[0]
        return super()._shaped_noise_covar(base_shape, *params, **kwargs)

    def _covary_fantasy_keywords(self, targets: Tensor, kwargs: dict[str, Any]) -> dict[str, Any]:
        """Recover the labels, and so the noise, from transformed targets."""
        if kwargs.get("noise") is not None:
            return kwargs
        if targets.dim() > 1 and targets.shape[-2] == self.num_classes:
            labels = targets.argmax(-2)
            noise, transformed, _ = self._covary_prepare_labels(labels.flatten())
            noise, transformed = (part.reshape(*labels.shape, self.num_classes).mT for part in (noise.mT, transformed))
            if torch.allclose(transformed.to(targets), targets, rtol=1e-4):
                return kwargs | ({"targets": labels} if labels.dim() == 1 else {"noise": noise})
        raise ValueError(
            f"The new targets, of shape {tuple(targets.shape)}, are not the transformed_targets of any labels.\n"
            "Take them from a DirichletClassificationLikelihood of the new labels, or pass their noise=."
        )

    def get_fantasy_likelihood(self, **kwargs: Any) -> Self:
        """The likelihood after new points, given by their labels as ``targets=`` or by their ``noise=``."""
        labels = kwargs.get("targets")
        if labels is None:
            return super().get_fantasy_likelihood(**kwargs)
        _refuse_both(kwargs)
        noise, transformed, _ = self._covary_prepare_labels(labels)
        fantasy = super().get_fantasy_likelihood(noise=noise)
        fantasy.targets = torch.cat([self.targets, labels])
        fantasy.transformed_targets = torch.cat([self.transformed_targets, transformed.transpose(-1, -2)], -1)
        return fantasy


def _refuse_both(kwargs: dict[str, Any]) -> None:
    if kwargs.get("noise") is not None:
        raise TypeError("The labels in targets= decide the noise, so pass either targets= or noise=, not both.")


def _features_last(likelihood: SoftmaxLikelihood, f: Tensor, batched: bool = False) -> Tensor:
    """``f`` as ``[..., n, features]``. If both last dimensions fit, ``batched`` says that features come first."""
    shape = static_shape(f)
    # The likelier dimension comes first, since a graph would fix the number of points if it were compared.
    for dim in (-2, -1) if batched else (-1, -2):
        if len(shape) >= -dim and shape[dim] == likelihood.num_features:
            return f.transpose(-1, -2) if dim == -2 else f
    raise ShapeError(
        f"SoftmaxLikelihood expects {likelihood.num_features} latent functions, but got the shape {tuple(shape)}.\n"
        "Give the model that many outputs, or change num_features."
    )
