"""Predictions for rows that the model did not learn from, and how good they are."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pandas as pd

from covary.cli.selection import Selection
from covary.cli.tables.writing import Z95


def moments(estimator: Any, x: pd.DataFrame | np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """An observation's mean and standard deviation, ``[n, targets]``."""
    mean, std = estimator.predict(x, return_std=True)
    return mean.reshape(len(x), -1), std.reshape(len(x), -1)


@dataclass(frozen=True)
class Numbers:
    """The observed values of one numeric target, and their predicted means and standard deviations, ``[n]`` each."""

    observed: np.ndarray
    mean: np.ndarray
    std: np.ndarray

    @property
    def z(self) -> np.ndarray:
        return np.abs(self.observed - self.mean) / self.std

    def scores(self) -> dict[str, float]:
        return {
            "rmse": np.sqrt(np.mean((self.observed - self.mean) ** 2)),
            "log_predictive_density": np.mean(-0.5 * (self.z**2 + np.log(2 * np.pi)) - np.log(self.std)),
            "coverage_95": np.mean(self.z <= Z95),
        }


@dataclass(frozen=True)
class Classes:
    """The observed classes and their predicted probabilities, ``[n, classes]`` each."""

    observed: np.ndarray
    """``[n, classes]``: true at each row's class, and nowhere if the fit never saw that class."""
    probabilities: np.ndarray

    @classmethod
    def of(cls, estimator: Any, labels: pd.Series, probabilities: np.ndarray) -> Self:
        return cls(labels.to_numpy(object)[:, None] == estimator.classes_.astype(object), probabilities)

    def scores(self) -> dict[str, float]:
        right = self.observed[np.arange(len(self.observed)), self.probabilities.argmax(1)]
        given = (self.probabilities * self.observed).sum(1)
        return {"accuracy": right.mean(), "log_loss": -np.log(given.clip(np.finfo(float).eps)).mean()}


def assess(estimator: Any, data: Selection) -> list[Numbers] | list[Classes]:
    """For each target, on the held-out rows, or else by leaving out each row in turn."""
    held_out = data.held_out.any()
    x, y = (data.x[data.held_out], data.y[data.held_out]) if held_out else (data.x, data.y)
    if data.classifies:
        return [
            Classes.of(estimator, y.iloc[:, 0], estimator.predict_proba(x) if held_out else estimator.leave_one_out())
        ]
    mean, std = (part.reshape(y.shape) for part in (moments(estimator, x) if held_out else estimator.leave_one_out()))
    return [Numbers(*columns) for columns in zip(y.to_numpy().T, mean.T, std.T, strict=True)]
