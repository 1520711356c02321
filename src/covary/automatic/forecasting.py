"""The recipe for a table with a time axis: a mixture of structural models, on a few scales of the target.

The evidence chooses the seasons, and weighs the scales. On a logarithmic one the trend, the seasons and the intervals
all grow with the level.
"""

import logging
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from covary._runtime import sizes
from covary.automatic.methods import series_method
from covary.automatic.models import Data, Scaling, TableGP, mean_and_std
from covary.automatic.observations import LARGEST_WARPED, UNBOUNDED, Normal, Support, knee_at
from covary.automatic.outliers import wild_rows
from covary.automatic.recipes import Fit, Member, Task
from covary.automatic.structural import Estimate, Form, Structure
from covary.automatic.subsets import distinct_rows
from covary.automatic.time_axes import TimeAxis, Timeline, latest_and_spread
from covary.warps import BoxCox, Log, Warp

log = logging.getLogger("covary.sklearn")

_TEMPERATURE = 2.0  # on the evidence, which is overconfident under a misspecified model
_LEAST_ODDS, _RESTLESS_ODDS = 0.1, 1 / 3
_SEARCH_NATS = 3.0  # the gain in log evidence that a choice suggested by the data needs
_TABLE_NATS = 8.0  # about what the trend's wide priors cost a series that has none
_COARSE_LENGTHSCALE = 0.05  # of a long series' periodic kernels, which then need at most 25 harmonics
_KNEE = 1000.0  # times the largest target, which leaves room for exponential growth
_SCREENINGS, _WILD_SCORE, _GLARING_SCORE = 3, 3.0, 10.0


def forecast(task: Task, axis: TimeAxis, as_table: Callable[[Task], Fit]) -> Fit:
    """Fit a series along the ``axis``. Where that may not be time, the recipe ``as_table`` competes by its evidence."""
    if axis.is_certain:
        return _screened(task, axis.column)
    # Each recipe takes a subset of its own from a larger table, and their evidences would not compare.
    rows = _sample(task, torch.arange(len(task.y)), axis.column, sizes.AUTO_SERIES_CONTEST_ROWS)
    contest = task if len(rows) == len(task.y) else replace(_rows_of(task, rows), method="dense", quick=True)
    series, table = _screened(contest, axis.column), as_table(contest)
    if (table.log_evidence - series.log_evidence) * series.n_learned > _TABLE_NATS:
        return table if contest is task else as_table(task)
    return series if contest is task else _screened(task, axis.column)


def _rows_of(task: Task, rows: Tensor) -> Task:
    return replace(task, data=task.data.rows(rows), y=task.y[rows])


def _sample(task: Task, rows: Tensor, column: int, size: int) -> Tensor:
    return rows[latest_and_spread(task.data.x[rows, column], size, task.random)]


def _screened(task: Task, column: int) -> Fit:
    """Fit, and while some targets are wild, fit again without them."""
    kept = torch.ones(len(task.y), dtype=torch.bool)
    # Where most targets are the same, as sales of a rare item are, the others are the signal.
    for screening in range(_SCREENINGS if 2 * task.y.unique(return_counts=True)[1].max() <= len(kept) else 0):
        is_costly = screening and len(kept) > sizes.AUTO_SERIES_COMPARED_ROWS
        least = _GLARING_SCORE if is_costly else _WILD_SCORE
        fit = _fit_of_rows(task, column, kept)
        rows = fit.members[0].rows
        assert rows is not None
        if not len(wild := rows[_spikes(fit.members[0].gp, column, least)]):
            return fit
        kept[wild.cpu()] = False
        del fit  # free its memory before the next fit
    return _fit_of_rows(task, column, kept)


def _fit_of_rows(task: Task, column: int, kept: Tensor) -> Fit:
    rows = kept.nonzero()[:, 0]
    fit = _Series(_rows_of(task, rows), column).fit()
    members = [replace(member, rows=rows[member.rows].to(task.y.device)) for member in fit.members]
    return replace(fit, members=members, suspects=(~kept).nonzero()[:, 0].tolist())


def _spikes(gp: TableGP, column: int, least: float) -> Tensor:
    """A mask of the GP's worst outliers. Milder residuals may only be the effect of those on their neighbors.

    They are at ``least`` that many deviations from their leave-one-out predictions.
    """
    mean, variance = gp.leave_one_out()
    misses = gp.data.y - mean
    scores = misses / variance.sqrt()
    wild = wild_rows(scores) & (scores.abs() > least) & (misses.abs() > 0.01)  # exact data leaves only rounding
    if not wild.any():
        return wild
    x = gp.data.x.cpu().numpy()
    # Either side of a lasting jump misses by as much as the other, in the opposite direction.
    for order in [np.lexsort([x[:, column], *np.delete(x, column, 1).T]), x[:, column].argsort(kind="stable")]:
        own = scores[order]
        padded = torch.nn.functional.pad(own, (1, 1))
        wild[order] &= torch.minimum(padded[:-2] / own, padded[2:] / own) > -0.8
    return wild & (scores.abs() >= (scores.abs() * wild).max() / 2)


class _Scale(NamedTuple):
    """The target after a warp: ``warp(y) = level + spread * data.y``."""

    warp: Warp | None
    level: float
    spread: float
    data: Data
    log_slopes: Tensor
    """``[n]``, of ``data.y`` in the task's standardized target."""


def _scales(task: Task) -> Iterator[_Scale]:
    for warp in _warps(task):
        z = task.y if warp is None else warp.to(task.y.device).requires_grad_(False)(task.y)
        level, spread = (each.item() for each in mean_and_std(z[:, None]))
        slopes = torch.zeros_like(z) if warp is None else warp.log_slope(task.y)
        noise = None if task.data.noise is None else task.data.noise * (task.spread / spread) ** 2
        data = replace(task.data, y=(z - level) / spread, noise=noise)
        yield _Scale(warp, level, spread, data, slopes + math.log(task.spread / spread))


def _warps(task: Task) -> list[Warp | None]:
    """The logarithm, the square root and a linear scale, or the last alone where the others would add nothing."""
    y, least = task.y, task.y.min()
    if task.data.noise is not None or not 0 <= least < y.max() < LARGEST_WARPED:  # known noise is in y's units
        return [None]
    if least > 10 * y.std():  # so far from zero, every power is nearly linear
        return [None]
    if least > 0:
        return [Log(), BoxCox(0.5, scale=least).double(), BoxCox(1.0, scale=least).double()]
    shift = y[y > 0].min().maximum(y[y > 0].median() / 10)
    milder: list[Warp | None] = [BoxCox(0.5, shift.item(), shift).double(), None]
    return milder if _support(y).is_piled(y) else [Log(shift.item()), *milder]  # as in `targets_for`


def _support(y: Tensor) -> Support:
    if y.min() < 0:
        return UNBOUNDED
    return Support(lower=0.0, whole=bool((y == y.round()).all()) and 2 * len(y.unique()) <= len(y))


@dataclass(frozen=True)
class _Candidate:
    """A model of one scale, fitted to some ``rows``."""

    scale: _Scale
    estimate: Estimate
    rows: Tensor

    @property
    def form(self) -> Form:
        return self.estimate.structure.form

    @property
    def log_jacobian(self) -> float:
        return self.scale.log_slopes[self.rows].sum().item()

    @property
    def score(self) -> float:
        """The log evidence of the task's standardized target."""
        return self.estimate.log_evidence + self.log_jacobian


class _Series:
    """The choice and the fit of a mixture, for a task without wild targets."""

    def __init__(self, task: Task, column: int) -> None:
        self.task, self.column, self.scales = task, column, [*_scales(task)]
        self.timeline = Timeline.of(task.data.x, self.scales[0].data.y, task.columns, column)
        self.changes = {id(s): self.timeline.typical_change(s.data.x, s.data.y, task.columns) for s in self.scales}
        self.is_long = len(task.y) > sizes.AUTO_SERIES_DENSE_ROWS

    def fit(self) -> Fit:
        task, distinct = self.task, distinct_rows(self.task.data)
        rows = _sample(task, distinct, self.column, sizes.AUTO_SERIES_COMPARED_ROWS)
        first = self._with_seasons(rows)
        found = [first, *(self._fitted(scale, first.form, rows, first) for scale in self.scales[1:])]
        found[-1] = self._with_growth(found[-1])
        found.sort(key=lambda each: -each.score)
        odds = math.exp((found[1].score - found[0].score) / _TEMPERATURE) if len(found) > 1 else 0.0
        found = found[: 1 if self.is_long or odds < _LEAST_ODDS else 2]  # each member is a copy in an exported file
        if len(rows) < len(distinct) and not task.quick:
            rows = _sample(task, distinct, self.column, sizes.AUTO_SERIES_LAST_FIT_ROWS)
            found = [self._fitted(each.scale, each.form, rows, each) for each in found]
        best, *others = found
        member, size = self._member(best, best.estimate.mode, 1.0)
        members = [member, *(self._member(each, each.estimate.mode, odds)[0] for each in others)]
        if size <= sizes.AUTO_SERIES_MEMBER_BYTES:
            weight = _RESTLESS_ODDS * sum(each.weight for each in members)
            members.append(self._member(best, best.estimate.restless, weight)[0])
        evidence = (best.estimate.log_likelihood + best.log_jacobian) / len(rows)
        return Fit(members, evidence, len(rows), support=_support(task.y))

    def _fitted(self, scale: _Scale, form: Form, rows: Tensor, start: _Candidate | None = None) -> _Candidate:
        log.info("Learning a trend%s from %s rows", " and seasons" * bool(form.seasons), f"{len(rows):,}")
        own = scale.data.rows(rows)  # on the CPU, whose Newton steps are the quicker at this size
        scaling = Scaling(own.center.cpu(), own.scale.cpu())
        data = Data(own.x.cpu(), own.y.cpu(), None if own.noise is None else own.noise.cpu(), scaling)
        structure = Structure(data, self.task.columns, self.timeline, form, self.changes[id(scale)])
        return _Candidate(scale, structure.fitted({} if start is None else start.estimate.deviations), rows)

    def _with_seasons(self, rows: Tensor) -> _Candidate:
        """Add each candidate season that raises the evidence."""
        best = self._fitted(self.scales[0], Form(finest=_COARSE_LENGTHSCALE) if self.is_long else Form(), rows)
        for season in self.timeline.seasons:
            # It starts afresh, since the other terms have bent to stand in for the season.
            trial = self._fitted(best.scale, best.form._replace(seasons=(*best.form.seasons, season)), rows)
            if trial.score > best.score + _SEARCH_NATS * bool(season.tolerance):
                best = trial
        return best

    def _with_growth(self, best: _Candidate) -> _Candidate:
        """Let the seasons' amplitude grow on the unwarped target, if that clearly raises the evidence."""
        if not best.form.seasons or self.is_long:  # it doubles the state
            return best
        trial = self._fitted(best.scale, best.form._replace(seasons_grow=True), best.rows, best)
        return trial if trial.score > best.score + _SEARCH_NATS else best

    def _member(self, candidate: _Candidate, vector: np.ndarray, weight: float) -> tuple[Member, float]:
        """The GP with these hyperparameters, and the bytes of its posterior."""
        task, scale, (kernel, noise) = self.task, candidate.scale, candidate.estimate.at(vector)
        plan = series_method(task.method, scale.data, kernel.to(task.y.device), noise, task.random)
        rows = _sample(task, torch.arange(len(task.y)), self.column, plan.rows)
        log.info("Conditioning on %s rows (%s)", f"{len(rows):,}", plan.method.name)
        gp = TableGP.at(scale.data.rows(rows), kernel, plan.method, 0.0, noise)
        observation = Normal(
            scale.level, scale.spread, gp.noise, scale.warp, knee=knee_at(_KNEE * task.y.max(), scale.warp)
        )
        return Member(gp, observation, weight, candidate.estimate.structure.terms, rows), plan.bytes
