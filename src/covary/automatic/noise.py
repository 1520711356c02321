"""How a table's noise varies and how heavy its tails are, from a GP's leave-one-out residuals.

A residual has the variance of the latent function plus the noise's, whose logarithm is linear in a few features of the
row. So each form of the noise is a small Bayesian regression, and Laplace's approximation to its evidence picks one.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

import numpy as np
from torch import Tensor

from covary.automatic.building import NOISE_FLOOR

MIN_ROWS = 12
"""Fewer residuals say nothing about the noise's form."""

_WIDE = 9.0  # the variance of a heavy tail's noise, over that of the rest
_TAIL_SHARES = (0.02, 0.06, 0.18)
_NATS = 1.5  # the log evidence that a more complex form must gain
_LEVEL_STD = 0.4  # the prior on the log variance's change over one deviation of the mean
_CENTERS = 24
_MAX_SLOPES, _MAX_GROUPINGS = 50, 8
_APART = 8.0  # the rate at which bumps on category codes do not overlap


class Residuals(NamedTuple):
    """For each row: its ``features [n, d]``, and the latent ``mean`` and ``variance`` and the ``error`` without it."""

    features: np.ndarray
    mean: np.ndarray
    variance: np.ndarray
    error: np.ndarray

    @classmethod
    def of(cls, *tensors: Tensor) -> Self:
        """From the same as tensors."""
        return cls(*(tensor.numpy(force=True) for tensor in tensors))


@dataclass(frozen=True)
class Form:
    """What the log variance depends on, each with the deviation of its prior, and the share of a heavy tail."""

    level_std: float = 0.0
    slope_stds: np.ndarray | None = None
    centers: np.ndarray | None = None
    rates: np.ndarray | None = None
    bump_std: float = 0.0
    tail: float = 0.0

    @property
    def is_plain(self) -> bool:
        """Whether the noise is normal and of one size."""
        return not (self.level_std or self.tail)

    def bumps(self, features: np.ndarray) -> np.ndarray:
        """``[n, k]``: a Gaussian bump about each center."""
        assert self.centers is not None and self.rates is not None
        gaps = (((features - center) * self.rates) ** 2 for center in self.centers)
        return np.exp(-np.stack([gap.sum(-1) for gap in gaps], -1) / 2)


@dataclass(frozen=True)
class Noise:
    """A fitted form.

    Attributes:
        variance, arguments: The ``noise`` and the keywords that `observations.Normal` takes.
        at_rows: ``[n]``, the variance that it expects at each row, apart from any heavy tail.
        inflation: ``[n]``, a further factor for the rows whose errors put them in the tail.
    """

    form: Form
    evidence: float
    variance: float
    at_rows: np.ndarray
    inflation: np.ndarray
    arguments: dict[str, Any] = field(default_factory=dict)


def chosen_noise(rows: Residuals, start: float, rates: np.ndarray, coded: np.ndarray, max_variance: float) -> Noise:
    """The noise of the form with the highest evidence.

    Args:
        rows: The residuals.
        start: The variance, if it is constant.
        rates: ``[d]``, how fast the mean varies along each feature.
        coded: Which features are category codes.
        max_variance: The most that a heavy tail may have.
    """

    def best(base: Noise, forms: list[Form], margin: float = _NATS) -> Noise:
        top = max((fitted_noise(form, rows, start) for form in forms), key=lambda each: each.evidence, default=base)
        return top if top.evidence > base.evidence + margin else base

    def with_tail(base: Noise) -> Noise:
        shares = _TAIL_SHARES if _WIDE * np.quantile(base.at_rows, 0.9) < max_variance else ()
        return best(base, [replace(base.form, tail=share) for share in shares])

    # Try heavy tails first, or a few outliers would be explained as input-dependent noise.
    found = with_tail(fitted_noise(Form(), rows, start))
    forms = [replace(form, tail=found.form.tail) for form in _varying_forms(rows.features, rates, coded)]
    found = best(best(found, forms[:1]), forms[1:], 2 * _NATS)
    return with_tail(fitted_noise(replace(found.form, tail=0.0), rows, start)) if found.form.level_std else found


def _varying_forms(features: np.ndarray, rates: np.ndarray, coded: np.ndarray) -> Iterator[Form]:
    """Noise that follows the mean alone; and then also the numbers linearly, or smoothly, or one column's groups."""
    yield (level := Form(_LEVEL_STD))
    if 0 < (count := (~coded).sum()) <= _MAX_SLOPES:
        yield replace(level, slope_stds=~coded * 0.6 / math.sqrt(count))
    if (rates := rates * ~coded).any():
        rates = rates / np.linalg.norm(rates)
        centers = features[_far_apart(features * rates)] * ~coded
        for length, bump_std in (1.0, 0.8), (0.5, 1.5):
            yield replace(level, centers=centers, rates=rates / length, bump_std=bump_std)
    for own in np.eye(len(coded))[coded][:_MAX_GROUPINGS]:
        if 1 < len(codes := np.unique(features @ own)) <= _CENTERS:
            yield replace(level, centers=codes[:, None] * own, rates=_APART * own, bump_std=0.7)


def _far_apart(points: np.ndarray) -> list[int]:
    """Rows that cover the points: each is the farthest from those before it."""
    chosen = [int(np.square(points).sum(-1).argmin())]
    distance = np.full(len(points), np.inf)
    while len(chosen) < _CENTERS:
        distance = np.minimum(distance, np.square(points - points[chosen[-1]]).sum(-1))
        if distance.max() < 0.01:
            break
        chosen.append(int(distance.argmax()))
    return chosen


def fitted_noise(form: Form, rows: Residuals, start: float) -> Noise:
    """The most probable noise of one form, by Fisher scoring from the constant variance ``start``."""
    terms = _terms(form, rows)
    design = np.hstack([values @ root for values, root in terms.values()] or [np.zeros((len(rows.error), 0))])
    offsets = design.mean(0)
    design = np.column_stack([np.ones(len(design)), design - offsets])
    scales, shares = np.array([[1.0, 1 - form.tail], [_WIDE, form.tail]][: 1 + bool(form.tail)]).T

    def at(weights: np.ndarray) -> tuple[float, np.ndarray, np.ndarray, np.ndarray]:
        noise = start * np.exp(design @ weights)[:, None] * scales
        total = rows.variance[:, None] + noise
        squares, part = rows.error[:, None] ** 2 / total, noise / total
        logs = np.log(shares) - (squares + np.log(total)) / 2
        each = np.logaddexp.reduce(logs, -1)
        chances = np.exp(logs - each[:, None])
        gradient = design.T @ (chances * part * (squares - 1)).sum(-1) / 2 - weights
        information = (design.T * (chances * part**2).sum(-1) / 2) @ design + np.eye(len(weights))
        return each.sum() - weights @ weights / 2, gradient, information, chances

    weights = np.zeros(design.shape[1])
    value, gradient, information, chances = at(weights)
    for _ in range(30):
        step = np.linalg.solve(information, gradient)
        if gradient @ step < 0.02:
            break
        step /= max(np.abs(design @ step).max() / 2, 1)
        while (trial := at(weights + step))[0] < value and np.abs(step).max() > 1e-4:
            step /= 2
        weights, (value, gradient, information, chances) = weights + step, trial

    arguments: dict[str, Any] = {"scales": scales, "shares": shares} if form.tail else {}
    variance, rest = start * math.exp(weights[0] - offsets @ weights[1:]), weights[1:]
    at_rows = np.maximum(start * np.exp(design @ weights), NOISE_FLOOR)
    for name, (_, root) in terms.items():
        own, rest = np.split(rest, [root.shape[1]])
        arguments[name] = (root @ own).item() if name == "mean_slope" else root @ own
    if terms:  # nothing is known of noise beyond that of the rows
        arguments["limits"] = np.log(np.array([at_rows.min(), at_rows.max()]) / variance)
    if form.centers is not None:
        arguments |= {"centers": form.centers, "rates": form.rates}
    evidence = value - np.linalg.slogdet(information)[1] / 2
    return Noise(form, evidence, variance, at_rows, 1 / (chances @ (1 / scales)), arguments)


def _terms(form: Form, rows: Residuals) -> dict[str, tuple[np.ndarray, np.ndarray]]:
    """By the name of their coefficients in `Normal`: the values ``[n, k]``, and a root of the coefficients' prior."""
    terms = {}
    if form.level_std:  # a flat mean's leave-one-out values only mirror the errors, so they are not magnified
        terms["mean_slope"] = rows.mean[:, None], np.array([[form.level_std / max(rows.mean.std(), 0.3)]])
    if form.slope_stds is not None:
        terms["slopes"] = rows.features, np.diag(form.slope_stds)[:, form.slope_stds > 0]
    if form.centers is not None:
        factor = np.linalg.cholesky(form.bumps(form.centers) + 1e-2 * np.eye(len(form.centers)))
        terms["heights"] = form.bumps(rows.features), form.bump_std * np.linalg.inv(factor).T
    return terms
