"""Scores on rows that neither the model nor its hyperparameters have seen, beside those of a baseline."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from covary.automatic.fitting import fit_classification, fit_regression
from covary.automatic.outliers import wild_rows
from covary.automatic.summary import Summary
from covary.cli.baselines import commonest_class, naive_rules
from covary.cli.results import Classes, Numbers, joined, only
from covary.cli.selection import Selection
from covary.cli.splits import FOLDS, HELD_OUT, Split, splits

_LEAST_GAIN, _PLAIN_GAIN = 0.02, 0.5  # as shares of the baseline's loss
_SIGNIFICANT = 1.28  # standard errors: chance gives that one time in ten
_POOR_COVERAGE = 0.9
_FAR_WIDTHS = 1.5  # from the mean


@dataclass(frozen=True)
class Assessment:
    """One target's predictions and its baseline's, at the same rows."""

    model: Any
    baseline_name: str
    baseline: Any
    trusted: np.ndarray
    """Whether each scored row is not suspect."""
    suspect: np.ndarray
    """Whether each kept row of the table looks like an error."""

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
        if (inside := self.model.inside).mean() >= _POOR_COVERAGE:
            return False
        from scipy.special import bdtr  # slow to import

        return bool(bdtr(inside.sum(), len(inside), 0.95) < 0.05)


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
    each = zip(data.y, model.summaries, zip(*found, strict=True), strict=True)
    targets = [_assess(data, name, summary, joined(own), kind, parts, model.classes) for name, summary, own in each]
    return Evaluation(kind, parts, targets)


def _assess(
    data: Selection, target: str, summary: Summary, result: Any, kind: str, parts: list[Split], classes: Any
) -> Assessment:
    """Find the suspect rows, and the baseline that does best on the others."""
    suspect = data.held_out & (data.x.notna() & data.plausible.isna()).any(axis=1).to_numpy()
    suspect[np.flatnonzero(~data.held_out)[list(summary.suspects)]] = True
    scored = np.concatenate([test for _, test in parts])
    if data.classifies:
        rules: list[tuple[str, Any]] = [commonest_class(data, classes, parts)]
    else:
        periods = [period for column, period in summary.periods if column == data.time]
        clean = [Split(train[~suspect[train]], test) for train, test in parts]  # outliers would weaken the baseline
        rules = naive_rules(data, data.y[target].to_numpy(), clean, periods if data.time and kind != FOLDS else None)
        # No fit has screened the held-out targets. A row that only the model misses is the model's fault.
        if kind == HELD_OUT:
            suspect[scored] |= _far_off(result) & np.any([_far_off(own) for _, own in rules], 0)
    trusted = ~suspect[scored] | suspect[scored].all()
    return Assessment(result, *min(rules, key=lambda rule: rule[1].losses[trusted].mean()), trusted, suspect)


def _far_off(result: Numbers) -> np.ndarray:
    """Which few rows lie beyond their interval by more than its width, and far beyond the other rows."""
    with np.errstate(all="ignore"):  # a constant target's interval has no width
        misses = np.nan_to_num((result.observed - result.mean) / (result.upper - result.lower), posinf=0, neginf=0)
    return wild_rows(torch.from_numpy(misses)).numpy() & (np.abs(misses) > _FAR_WIDTHS)


def _results(model: Any, data: Selection, rows: np.ndarray, classes: Any) -> list[Any]:
    x, y = model.encode(data.x.iloc[rows]), data.y.iloc[rows]
    if not data.classifies:
        return [Numbers.of(*pair) for pair in zip(y.to_numpy().T, model.predict(x), strict=True)]
    places = model.classes.astype(object)[:, None] == classes.astype(object)  # a refit may lack a class
    return [Classes(y.to_numpy(object) == classes.astype(object), model.probabilities(x).cpu().numpy() @ places)]
