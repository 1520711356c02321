"""Predictions beside what was observed, and their scores. Each field has a row for each scored row of the table."""

from collections.abc import Sequence
from statistics import NormalDist
from typing import NamedTuple, Self, TypeVar

import numpy as np
import torch
from torch import Tensor

from covary.automatic.predictions import Prediction

INTERVAL = (0.025, 0.975)


class Numbers(NamedTuple):
    """One numeric target. ``lower`` and ``upper`` are the 95% interval, and ``rank`` is uniform if calibrated."""

    observed: np.ndarray
    mean: np.ndarray
    lower: np.ndarray
    upper: np.ndarray
    log_density: np.ndarray
    rank: np.ndarray

    @classmethod
    def of(cls, observed: np.ndarray, prediction: Prediction) -> Self:
        y = prediction.mean.new_tensor(observed)
        parts = prediction.mean, *prediction.quantiles(INTERVAL).T, _log_density(prediction, y), _rank(prediction, y)
        return cls(observed, *(part.cpu().numpy() for part in parts))

    @classmethod
    def normal(cls, observed: np.ndarray, mean: np.ndarray, std: np.ndarray) -> Self:
        with np.errstate(all="ignore"):  # a constant target has no deviation
            z, (lower, upper) = (observed - mean) / std, (mean + NormalDist().inv_cdf(end) * std for end in INTERVAL)
            rank = torch.special.ndtr(torch.from_numpy(z)).numpy()
            return cls(observed, mean, lower, upper, -(z**2 + np.log(2 * np.pi)) / 2 - np.log(std), rank)

    @property
    def losses(self) -> np.ndarray:
        return (self.observed - self.mean) ** 2

    @property
    def inside(self) -> np.ndarray:
        return (self.lower <= self.observed) & (self.observed <= self.upper)

    def scores(self) -> dict[str, float]:
        return {
            "rmse": float(np.sqrt(self.losses.mean())),
            "log_predictive_density": float(self.log_density.mean()),
            "coverage_95": float(self.inside.mean()),
        }


class Classes(NamedTuple):
    """``[n, classes]`` each. ``observed`` is true at each row's class, and nowhere if the fit never saw that class."""

    observed: np.ndarray
    probabilities: np.ndarray

    @property
    def losses(self) -> np.ndarray:
        return -np.log((self.probabilities * self.observed).sum(1).clip(np.finfo(float).eps))

    def scores(self) -> dict[str, float]:
        right = self.observed[np.arange(len(self.observed)), self.probabilities.argmax(1)]
        return {"accuracy": float(right.mean()), "log_loss": float(self.losses.mean())}


Result = TypeVar("Result", Numbers, Classes)


def joined(parts: Sequence[Result]) -> Result:
    return type(parts[0])(*map(np.concatenate, zip(*parts, strict=True)))


def only(result: Result, rows: np.ndarray) -> Result:
    return type(result)(*(field[rows] for field in result))


def _log_density(prediction: Prediction, y: Tensor) -> Tensor:
    """Of the mixture over members and scales of noise, in the target's units."""
    terms = []
    for observation, weight, mean, variance, noise in prediction.components:
        assert noise is not None
        scales, shares = observation.scales, observation.shares
        if scales is None or shares is None:
            scales = shares = y.new_ones(1)
        variances = variance[:, None] + noise[:, None] * scales
        gaps = (observation.warped(y) - observation.level) / observation.spread - mean
        own = (weight * shares).log() - (gaps[:, None].square() / variances + (2 * torch.pi * variances).log()) / 2
        terms.append(own.logsumexp(-1) - observation.spread.log() + observation.log_slope(y))
    stacked = torch.stack(terms)
    return stacked.masked_fill(stacked.isnan(), -torch.inf).logsumexp(0)  # a warp gives NaN outside its domain


def _rank(prediction: Prediction, y: Tensor) -> Tensor:
    """The distribution function at y, drawn within its jump at a whole number or a bound."""
    support = prediction.support
    below, above = prediction.cdf(y[:, None] + y.new_tensor([-0.5, 0.5]) * support.whole).T
    below, above = below.masked_fill(y <= support.lower, 0), above.masked_fill(y >= support.upper, 1)
    return below + (above - below) * y.new_tensor(np.random.default_rng(0).random(len(y)))
