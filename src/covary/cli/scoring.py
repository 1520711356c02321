"""Scores on rows that neither the model nor its hyperparameters have seen, beside those of a baseline."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy import special

from covary.automatic.fitting import fit_classification, fit_regression
from covary.cli.baselines import best_naive, commonest_class
from covary.cli.results import Classes, Numbers, joined, only
from covary.cli.selection import Selection
from covary.cli.splits import FOLDS, HELD_OUT, Split, splits

_LEAST_GAIN, _PLAIN_GAIN = 0.02, 0.5  # as shares of the baseline's loss
_SIGNIFICANT = 1.28  # standard errors: chance gives that one time in ten
_POOR_COVERAGE = 0.9


@dataclass(frozen=True)
class Assessment:
    """One target's predictions and its baseline's, at the same rows. ``trusted`` marks those that are not suspect."""

    model: Any
    baseline_name: str
    baseline: Any
    trusted: np.ndarray

    @property
    def is_better(self) -> bool:
        """Whether the squared error or the log loss is below the baseline's by more than chance explains."""
        losses, others = (only(result, self.trusted).losses for result in (self.model, self.baseline))
        gains = others - losses
        if gains.mean() <= _LEAST_GAIN * others.mean():
            return False
        error = gains.std() / np.sqrt(max(len(gains) - 1, 1))
        return bool(gains.mean() > min(_SIGNIFICANT * error, _PLAIN_GAIN * others.mean()))

    @property
    def intervals_miss(self) -> bool:
        """Whether the 95% intervals hold too few of the observations for chance."""
        inside = self.model.inside
        return bool(inside.mean() < _POOR_COVERAGE and special.bdtr(inside.sum(), len(inside), 0.95) < 0.05)


@dataclass(frozen=True)
class Evaluation:
    """How a fit was scored, and the outcome for each target."""

    kind: str
    splits: list[Split]
    targets: list[Assessment]


def learn(data: Selection, rows: np.ndarray, options: dict[str, Any]) -> Any:
    """The `Regression` or `Classification` of these rows."""
    x = data.x.iloc[rows].astype(dict.fromkeys(data.categorical, "category"))
    model = (fit_classification if data.classifies else fit_regression)(x, data.y.iloc[rows], **options)
    # Times of day went in as hours, and `predict` and exports must know that.
    return replace(model, columns=tuple(replace(column, kind=data.kinds[column.name]) for column in model.columns))


def evaluate(model: Any, data: Selection, options: dict[str, Any], stage: Callable[[str], None]) -> Evaluation:
    """Score the model on the held-out rows, or else quick refits of it on the rows that each leaves out."""
    kind, parts = splits(data, options["random_state"])
    found: list[list[Any]] = []
    for number, (train, test) in enumerate(parts, 1):
        if kind == HELD_OUT:
            found.append(_results(model, data, test, model.classes))
        elif data.classifies and data.y.iloc[train, 0].nunique() < 2:
            found.append([commonest_class(data, model.classes, [Split(train, test)])[1]])
        else:
            stage(f"Scoring: refit {number} of {len(parts)}")
            with warnings.catch_warnings(action="ignore"):  # they would be about a model that the user never gets
                found.append(_results(learn(data, train, options | {"quick": True}), data, test, model.classes))
    scored, targets = np.concatenate([test for _, test in parts]), []
    for name, summary, results in zip(data.y, model.summaries, zip(*found, strict=True), strict=True):
        suspects = np.flatnonzero(~data.held_out)[list(summary.suspects)]
        if data.classifies:
            baseline: tuple[str, Any] = commonest_class(data, model.classes, parts)
        else:
            periods = [period for column, period in summary.periods if column == data.time]
            clean = [Split(train[~np.isin(train, suspects)], test) for train, test in parts]  # or it is easily beaten
            baseline = best_naive(
                data, data.y[name].to_numpy(), clean, periods if data.time and kind != FOLDS else None
            )
        trusted = ~np.isin(scored, suspects)
        targets.append(Assessment(joined(results), *baseline, trusted | ~trusted.any()))
    return Evaluation(kind, parts, targets)


def _results(model: Any, data: Selection, rows: np.ndarray, classes: Any) -> list[Any]:
    x, y = model.encode(data.x.iloc[rows]), data.y.iloc[rows]
    if not data.classifies:
        return [Numbers.of(*pair) for pair in zip(y.to_numpy().T, model.predict(x), strict=True)]
    places = model.classes.astype(object)[:, None] == classes.astype(object)  # a refit may lack a class
    return [Classes(y.to_numpy(object) == classes.astype(object), model.probabilities(x).cpu().numpy() @ places)]
