"""Fitting a table: the part that is the same for every recipe."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from covary._runtime.entry import entry_point
from covary.automatic.building import NOISE_FLOOR, unused_columns
from covary.automatic.censoring import censored
from covary.automatic.classes import classification
from covary.automatic.columns import Column, columns_of, encoded
from covary.automatic.fitted import Classification, Regression
from covary.automatic.forecasting import forecast
from covary.automatic.inputs import Inputs, globe_of, wild_cells
from covary.automatic.mixtures import Mixture
from covary.automatic.models import SOLVERS, Data, checked_device, mean_and_std
from covary.automatic.recipes import Fit, Task
from covary.automatic.tables import regress
from covary.automatic.time_axes import time_axis
from covary.errors import NanError, TableError
from covary.kernels import Kernel

MAX_CLASSES = 100
_HUGE_NOISE = 100.0  # a known variance is huge at this multiple of the less noisy rows' variance


def recipe_for(task: Task) -> Callable[[Task], Fit]:
    """The recipe that suits a task."""
    if task.classes:
        return classification
    if task.kernel is None and (axis := time_axis(task.data.x, task.data.y, task.columns)):
        return partial(forecast, axis=axis, as_table=regress)
    return regress


@dataclass(frozen=True)
class Options:
    """The arguments of a fit. All but the last are the estimators'.

    Attributes:
        kernel: Text, a kernel, or None to choose one.
        method: A key of `SOLVERS`, or ``"auto"``.
        device: Where to compute.
        random_state: A seed or a ``RandomState``.
        quick: Whether this is one of several refits for scoring, on which a recipe may spend less.
    """

    kernel: Any = None
    method: str = "auto"
    device: Any = "cpu"
    random_state: Any = 0
    quick: bool = False

    def __post_init__(self) -> None:
        if not isinstance(self.method, str) or self.method not in ("auto", *SOLVERS):
            raise ValueError(f"method must be one of auto, {', '.join(SOLVERS)}, not {self.method!r}.")
        if not isinstance(self.kernel, str | Kernel | None):
            raise TypeError(f"kernel must be text or one of covary.kernels, not {type(self.kernel).__name__}.")

    @property
    def parameters(self) -> dict[str, Any]:
        """Those that a model file keeps."""
        seed = int(self.random_state) if isinstance(self.random_state, int | np.integer) else None
        return {"kernel": self.kernel, "method": self.method, "random_state": seed}


def fit_regression(table: Any, y: Any, noise: Any = None, **options: Any) -> Regression:
    """Choose and fit a model for each numeric target.

    Args:
        table: A pandas frame, or a float64 matrix ``[n, d]``. Cells may be missing.
        y: Targets ``[n]`` or ``[n, t]``, perhaps as a named series or frame.
        noise: Known variances in the targets' squared units: a number, ``[n]`` or ``[n, t]``.
        **options: The fields of `Options`.
    """
    values = np.array(y, np.float64).reshape(len(y), -1)
    if not np.isfinite(values).all():
        raise NanError("y holds missing or infinite values. Drop those rows.")
    with _reading(table, values, Options(**options)) as given:
        targets = given.x.new_tensor(values.T.copy())
        known = _known_noise(noise, targets)
        counted = [given.informative_rows(own, variances) for own, variances in zip(targets, known, strict=True)]
        inputs, mixtures = given.inputs(torch.stack(counted).any(0)), []
        for own, variances, rows in zip(targets, known, counted, strict=True):
            level, spread = (each.item() for each in mean_and_std(own[rows, None]))
            scaled = None if variances is None else (variances[rows] / spread / spread).clamp_min(NOISE_FLOOR)
            task = given.task(inputs, rows, own[rows], (own[rows] - level) / spread, scaled, level, spread)
            mixtures.append(given.mixture(task, inputs, rows, variances))
    return Regression(given.options.parameters, given.columns, given.named, _names(y, len(targets)), mixtures)


def fit_classification(table: Any, y: Any, **options: Any) -> Classification:
    """Choose and fit a model for labels.

    Args:
        table: A pandas frame, or a float64 matrix ``[n, d]``. Cells may be missing.
        y: Labels ``[n]`` of 2 to 100 classes, perhaps as a named series.
        **options: The fields of `Options`.
    """
    classes, positions = np.unique(_labels(y), return_inverse=True)
    if not 2 <= (count := len(classes)) <= MAX_CLASSES:
        raise TableError(f"y has {count:,} class{'es' * (count > 1)}, and must have from 2 to {MAX_CLASSES}.")
    with _reading(table, np.eye(count, dtype=np.int8)[positions.reshape(-1)], Options(**options)) as given:
        codes = torch.tensor(positions.reshape(-1), device=given.x.device)
        indicators = torch.nn.functional.one_hot(codes).T.double()
        indicators = indicators[1] if count == 2 else indicators  # two classes need one function
        centered = indicators - indicators.mean(-1, keepdim=True)
        spread, rows = centered.square().mean().sqrt().item(), torch.ones_like(codes, dtype=torch.bool)
        inputs = given.inputs(rows)
        task = given.task(inputs, rows, codes, (centered / spread).contiguous(), None, 0.0, spread)
        mixture = given.mixture(replace(task, classes=count), inputs, rows, None)
    return Classification(given.options.parameters, given.columns, given.named, _names(y, 1), [mixture], classes)


@dataclass(frozen=True)
class _Table:
    """The encoded inputs ``x [n, d]`` of a fit. Wild cells count as missing, and ``wild [n]`` marks their rows."""

    x: Tensor
    wild: Tensor
    columns: tuple[Column, ...]
    named: bool
    options: Options
    random: np.random.RandomState

    @classmethod
    def of(cls, table: Any, targets: np.ndarray, options: Options) -> Self:
        columns, seed = columns_of(table), options.random_state
        x = torch.tensor(encoded(table, columns), dtype=torch.float64, device=checked_device(options.device))
        x[:, unused_columns(options.kernel, columns)] = 0  # so that no saved or exported file holds them
        if x.isnan().all():
            raise NanError("Every cell of X is missing.")
        wild = wild_cells(x, columns, targets)
        named = isinstance(table, pd.DataFrame) and all(isinstance(name, str) for name in table.columns)
        random = seed if isinstance(seed, np.random.RandomState) else np.random.RandomState(seed)
        return cls(x.masked_fill(wild, torch.nan), wild.any(-1), columns, named, options, random)

    def informative_rows(self, y: Tensor, noise: Tensor | None) -> Tensor:
        """Which rows ``[n]`` have some input, and no huge known noise."""
        rows = ~self.x.isnan().all(-1)
        return rows if noise is None else rows & (noise <= _largest_noise(y[rows], noise[rows]))

    def inputs(self, rows: Tensor) -> Inputs:
        x = self.x[rows]
        # A kernel of the user's acts on the columns as they are.
        return Inputs.of(x, self.columns, globe_of(x, self.columns) if self.options.kernel is None else ())

    def task(
        self, inputs: Inputs, rows: Tensor, y: Tensor, z: Tensor, noise: Tensor | None, level: float, spread: float
    ) -> Task:
        complete, options = inputs(self.x[rows]), self.options
        data, columns = Data(complete, z, noise, inputs.scaling(complete, self.columns)), inputs.columns(self.columns)
        return Task(data, y, level, spread, 0, columns, options.kernel, options.method, self.random, options.quick)

    def mixture(self, task: Task, inputs: Inputs, rows: Tensor, noise: Tensor | None) -> Mixture:
        """Run the recipe on a task that holds these ``rows [n]``, and condition its members."""
        fit, positions, members = recipe_for(task)(task), rows.nonzero()[:, 0], []
        for member in sorted(fit.members, key=lambda member: -member.weight):
            own = positions if member.rows is None else positions[member.rows]
            is_all = torch.equal(own, torch.arange(len(rows), device=own.device))
            member = replace(member, observation=member.observation.to(self.x.device))
            y = task.y if member.rows is None else task.y[member.rows]
            if noise is None and fit.support.is_piled(y):
                member = censored(member, y, fit.support)
            members.append(replace(member, rows=None if is_all else own))
        # A target may only look wild because an input was filled in.
        is_incomplete, is_suspect = self.x.isnan().any(-1), self.wild.clone()
        is_suspect[positions[[int(row) for row in fit.suspects]]] = True
        suspects = (is_suspect & ~is_incomplete | self.wild).nonzero()[:, 0].tolist()
        mixture = Mixture(replace(fit, members=members, suspects=suspects), self.x, self.columns, inputs, noise)
        if (is_incomplete & rows).any():
            mixture = mixture.with_missing_noise()
        mixture.latent(self.x[:1], variance=False)
        return mixture


@contextmanager
def _reading(table: Any, y: np.ndarray, options: Options) -> Iterator[_Table]:
    if len(table) != len(y):
        raise TableError(f"X has {len(table):,} rows, and y has {len(y):,}.")
    with torch.inference_mode(False), entry_point():
        yield _Table.of(table, y, options)


def _known_noise(noise: Any, targets: Tensor) -> Sequence[Tensor | None]:
    """For each of the ``targets [t, n]``, its known variances ``[n]``, or None."""
    count, rows = targets.shape
    if noise is None:
        return [None] * count
    given = targets.new_tensor(np.array(noise, dtype=np.float64))
    given = given.unsqueeze(-1) if given.dim() == 1 else given
    if given.shape not in ((), (rows, 1), (rows, count)) or not (given.isfinite() & (given >= 0)).all():
        raise ValueError(f"noise must be a finite variance of at least 0, or one for each of the {rows} rows.")
    return list(given.expand(rows, count).T.contiguous())


def _largest_noise(y: Tensor, noise: Tensor) -> float:
    """The largest known variance that is not huge: far beyond the next smaller one and those rows' own variance.

    Rows beyond such a gap still count if their targets say something, as a peak with a large error does.
    """
    order = noise.cpu().numpy().argsort(kind="stable")
    values, variances, counts = y.cpu().numpy()[order], noise.cpu().numpy()[order], np.arange(1, len(order) + 1)
    with np.errstate(all="ignore"):
        gaps, share = values - values[0], counts / len(counts)
        seen = np.cumsum(gaps**2) / counts - (np.cumsum(gaps) / counts) ** 2 + variances
        for last in np.flatnonzero((variances[1:] > _HUGE_NOISE * seen[:-1]) & (counts[:-1] > 2) & (share[:-1] >= 0.1)):
            far, large = gaps[last + 1 :], variances[last + 1 :]
            if share[last] >= 0.9:  # what each would move a prediction by, in standard deviations
                is_idle = (np.abs(far) * seen[last] ** 0.5 / large).max() < 0.1
            else:  # many weak rows add up
                is_idle = large[0] > _HUGE_NOISE**2 * seen[last] and np.mean(far**2 / large) < 9
            if is_idle and seen[last] > 0:
                return float(variances[last])
    return float(variances[-1])


def _labels(y: Any) -> np.ndarray:
    """A series keeps the type of pandas's nullable integers and booleans, which a frame would lose."""
    return np.asarray(y.iloc[:, 0] if isinstance(y, pd.DataFrame) else y)


def _names(y: Any, count: int) -> tuple[str, ...]:
    given: list[Any] = list(y.columns) if hasattr(y, "columns") else [getattr(y, "name", None)]
    if all(isinstance(name, str) for name in given):
        return tuple(given)
    return ("y",) if count == 1 else tuple(f"y{i}" for i in range(count))
