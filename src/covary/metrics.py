"""Scores of a predictive distribution against test targets. Each gives one value for each batch member and task."""

import math
from statistics import NormalDist

import torch
from torch import Tensor

from covary._runtime.checks import observed_targets
from covary.distributions import MultivariateNormal
from covary.distributions.mixture import NormalMixture
from covary.distributions.warped import Warped, unwarped, warped_targets

__all__ = [
    "mean_absolute_error",
    "mean_squared_error",
    "mean_standardized_log_loss",
    "negative_log_predictive_density",
    "quantile_coverage_error",
    "standardized_mean_squared_error",
]


def _points(pred_dist: MultivariateNormal) -> int:
    """The dimension that runs over points, which for a multitask distribution is not the last."""
    if isinstance(pred_dist, NormalMixture):
        raise TypeError("These scores are for a normal prediction. Score a mixture by its mean, log_prob or quantile.")
    return -len(pred_dist.event_shape)


def _average(scores: Tensor, pred_dist: MultivariateNormal, test_y: Tensor) -> Tensor:
    observed = observed_targets(test_y, pred_dist.mean, "test_y")
    dim = _points(pred_dist)
    return scores.mean(dim) if observed is None else scores.where(observed, 0).sum(dim) / observed.sum(dim)


def _errors(pred_dist: MultivariateNormal, test_y: Tensor) -> Tensor:
    observed_targets(test_y, pred_dist.mean, "test_y")
    return pred_dist.mean - test_y


def _on_normal_scale(pred_dist: MultivariateNormal, test_y: Tensor) -> tuple[MultivariateNormal, Tensor, Tensor | int]:
    """The prediction and the targets after any warp, and its log slopes."""
    if not isinstance(pred_dist, Warped):
        return pred_dist, test_y, 0
    observed = observed_targets(test_y, pred_dist.base.mean, "test_y")
    return pred_dist.base, *warped_targets(pred_dist.warp, test_y, observed, "test_y")


def _variance(targets: Tensor, dim: int) -> Tensor:
    squares = (targets - targets.nanmean(dim, keepdim=True)).square()
    return squares.nansum(dim, keepdim=True) / ((~targets.isnan()).sum(dim, keepdim=True) - 1)


def _log_loss(errors: Tensor, variance: Tensor) -> Tensor:
    return 0.5 * (torch.log(2 * math.pi * variance) + errors.square() / variance)


def mean_absolute_error(pred_dist: MultivariateNormal, test_y: Tensor) -> Tensor:
    r"""The mean absolute error, $\frac1m \sum_i |y_i - \mu_i|$.

    Args:
        pred_dist: A normal prediction at m test points, usually ``likelihood(model(test_x))``.
        test_y: Their targets ``[..., m]``, or ``[..., m, t]`` for t tasks.

    Returns:
        ``[...]``, or ``[..., t]``.

    Examples:
        >>> prediction = MultivariateNormal(torch.zeros(2), torch.eye(2))
        >>> mean_absolute_error(prediction, torch.tensor([1.0, -3.0])).item()
        2.0
    """
    return _average(_errors(pred_dist, test_y).abs(), pred_dist, test_y)


def mean_squared_error(pred_dist: MultivariateNormal, test_y: Tensor, squared: bool = True) -> Tensor:
    r"""The mean squared error, $\frac1m \sum_i (y_i - \mu_i)^2$.

    Args:
        pred_dist: A normal prediction at m test points, usually ``likelihood(model(test_x))``.
        test_y: Their targets ``[..., m]``, or ``[..., m, t]`` for t tasks.
        squared: False gives its square root.

    Returns:
        ``[...]``, or ``[..., t]``.
    """
    error = _average(_errors(pred_dist, test_y).square(), pred_dist, test_y)
    return error if squared else error.sqrt()


def standardized_mean_squared_error(pred_dist: MultivariateNormal, test_y: Tensor) -> Tensor:
    """The mean squared error over the sample variance of the test targets. Predicting their mean scores about 1.

    Args:
        pred_dist: A normal prediction at m test points, usually ``likelihood(model(test_x))``.
        test_y: Their targets ``[..., m]``, or ``[..., m, t]`` for t tasks.

    Returns:
        ``[...]``, or ``[..., t]``.
    """
    dim = _points(pred_dist)
    return mean_squared_error(pred_dist, test_y) / _variance(test_y, dim).squeeze(dim)


def negative_log_predictive_density(pred_dist: MultivariateNormal, test_y: Tensor) -> Tensor:
    r"""The negative joint log density for each test point, $-\frac1m \log N(y \mid \mu, \Sigma)$.

    Args:
        pred_dist: A normal prediction at m test points, usually ``likelihood(model(test_x))``.
        test_y: Their targets ``[..., m]``, or ``[..., m, t]`` for t tasks.

    Returns:
        ``[...]``. The density is joint over the tasks too.
    """
    _points(pred_dist)
    problem = pred_dist.problem_for(test_y, "test_y")
    return -problem.log_density() / (problem.count() / unwarped(pred_dist).outputs_per_point)


def mean_standardized_log_loss(pred_dist: MultivariateNormal, test_y: Tensor, train_y: Tensor | None = None) -> Tensor:
    r"""The mean negative marginal log density (Rasmussen and Williams 2006, 2.5).

    $$\frac1m \sum_i \left(\frac12 \log(2 \pi \sigma_i^2) + \frac{(y_i - \mu_i)^2}{2 \sigma_i^2}\right)$$

    Args:
        pred_dist: A normal prediction at m test points, usually ``likelihood(model(test_x))``.
        test_y: Their targets ``[..., m]``, or ``[..., m, t]`` for t tasks.
        train_y: ``[..., n]`` or ``[..., n, t]``. If given, the loss of a normal with its moments is subtracted.

    Returns:
        ``[...]``, or ``[..., t]``.
    """
    normal, targets, log_slopes = _on_normal_scale(pred_dist, test_y)
    loss = _log_loss(_errors(normal, targets), normal.variance) - log_slopes
    if train_y is not None:
        dim = _points(pred_dist)
        loss = loss - _log_loss(test_y - train_y.nanmean(dim, keepdim=True), _variance(train_y, dim))
    return _average(loss, pred_dist, test_y)


def quantile_coverage_error(pred_dist: MultivariateNormal, test_y: Tensor, quantile: float = 95.0) -> Tensor:
    """The absolute difference between the fraction of targets inside a central interval, and that interval's level.

    Args:
        pred_dist: A normal prediction at m test points, usually ``likelihood(model(test_x))``.
        test_y: Their targets ``[..., m]``, or ``[..., m, t]`` for t tasks.
        quantile: The level, in percent.

    Returns:
        ``[...]``, or ``[..., t]``.
    """
    if not 0 < quantile < 100:
        raise ValueError(f"quantile is a percentage between 0 and 100, not {quantile}.")
    normal, targets, _ = _on_normal_scale(pred_dist, test_y)
    errors = _errors(normal, targets)
    inside = errors.abs() < NormalDist().inv_cdf(0.5 + quantile / 200) * normal.stddev
    return (_average(inside.to(errors.dtype), pred_dist, test_y) - quantile / 100).abs()
