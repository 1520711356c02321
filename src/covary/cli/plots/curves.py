"""One input along an axis: the fit with its band, or each class's probability."""

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import SubFigure

from covary.cli.plots.style import COLORS, GUIDE, INK, ORANGE, between, dots, label, legend, name_ticks
from covary.cli.plots.view import View
from covary.cli.tables.writing import Z95

_FORECAST, _MARGIN = 0.15, 0.015  # of the record's length
_STEPS_A_SEASON, _CROWDED = 24, 25


def curves(figure: SubFigure, view: View) -> float:
    (name,) = view.data.continuous
    x = view.data.x[name]
    first, last, end = x.min(), x.max(), x[~view.data.held_out].max()
    dated = isinstance(first, pd.Timestamp)
    periods = sorted(period for _, period in view.estimator.summaries_[view.index].periods)
    # In microseconds, since nanoseconds overflow within three centuries.
    seasons = [pd.Timedelta(np.timedelta64(round(period * 1e6), "us")) if dated else period for period in periods]
    forecasts = dated or bool(seasons)
    reach = last + (_FORECAST if forecasts else _MARGIN) * (last - first)
    spans = [(first - _MARGIN * (last - first), reach)]
    if seasons and (reach - first) / seasons[0] > _CROWDED:  # add a closer look at where the forecast starts
        season = max(season for season in seasons if season / seasons[0] < 10)
        cycles = 5 if season == seasons[0] else 2
        spans.append((max(first, end - cycles * season), min(reach, end + 1.4 * cycles * season)))

    for axes, (start, stop) in zip(figure.subplots(len(spans), squeeze=False)[:, 0], spans, strict=True):
        steps = (stop - start) / seasons[0] * _STEPS_A_SEASON if seasons else min(len(x), 3000)
        grid = between(start, stop, int(np.clip(steps, 600, 12_000)))
        entries = (_probabilities if view.data.classifies else _bands)(axes, view, grid, x.between(start, stop))
        if forecasts:
            entries["end of training"] = axes.axvline(end, color=GUIDE, linewidth=0.7, linestyle="--")
        axes.set_xlim(start, stop)
    axes.set_xlabel(label(name))
    figure.axes[0].set_title(view.title)
    legend(figure, entries, columns=5)
    return 3.4 if len(spans) == 1 else 5.2


def levels(figure: SubFigure, view: View) -> float:
    """As `curves`, where the only input is a category."""
    (name,), held_out, axes = view.data.categorical, view.data.held_out, figure.subplots()
    axes.use_sticky_edges = False
    codes, names = pd.factorize(view.data.x[name], sort=True)
    at, (mean, std) = np.arange(len(names)), view.moments({name: names})
    entries: dict[str, Any] = {
        "mean": axes.hlines(mean, at - 0.3, at + 0.3, color=COLORS[0], linewidth=1.2, zorder=3),
        "95% interval": axes.bar(at, 2 * Z95 * std, 0.6, mean - Z95 * std, color=COLORS[0], alpha=0.2),
    }
    x = codes + np.random.default_rng(0).uniform(-0.2, 0.2, len(codes))
    for text, rows, color in [("observed", ~held_out, INK), ("held out", held_out, ORANGE)]:
        if rows.any():
            entries[text] = axes.scatter(x[rows], view.y[rows], color=color, **dots(len(x)))
    name_ticks(axes, [label(text, 18) for text in names], room=90)
    axes.set(title=view.title, xlabel=label(name), ylabel=label(view.y.name))
    legend(figure, entries, columns=4)
    return 3.4


def _bands(axes: Axes, view: View, grid: np.ndarray, shown: pd.Series) -> dict[str, Any]:
    (name,), data, entries = view.data.continuous, view.data, dict[str, Any]()
    x, marker = data.x[name], dots(shown.sum() or 1)
    groups: list[tuple[dict[str, Any], Any]] = [({}, shown)]
    for group in view.data.categorical:
        groups = [({group: level}, shown & (data.x[group] == level)) for level in sorted(data.x[group].unique())]
    for (level, rows), color in zip(groups, COLORS, strict=False):
        mean, std = view.moments({name: grid} | level)
        band = axes.fill_between(grid, mean - Z95 * std, mean + Z95 * std, color=color, linewidth=0)
        band.set(alpha=0.2 / len(groups) ** 0.6, rasterized=len(grid) > 3000)
        (line,) = axes.plot(grid, mean, color=color, linewidth=1.2 if len(grid) <= 600 else 0.6, zorder=3)
        seen, held_out = rows & ~data.held_out, rows & data.held_out
        points = axes.scatter(x[seen], view.y[seen], color=color if level else INK, **marker)
        if level:
            entries |= {f"{label(group, 16)} = {label(value, 16)}": (band, line) for group, value in level.items()}
            hollow: dict[str, Any] = marker | {"linewidths": 0.6, "facecolors": "none", "edgecolors": color}
            others = axes.scatter(x[held_out], view.y[held_out], **hollow)
        else:
            entries |= {"mean": line, "95% interval": band, "observed": points}
            others = axes.scatter(x[held_out], view.y[held_out], color=ORANGE, zorder=4, **marker)
    axes.set_ylabel(label(view.y.name))
    return entries | ({"held out": others} if data.held_out.any() else {})


def _probabilities(axes: Axes, view: View, grid: np.ndarray, shown: pd.Series) -> dict[str, Any]:
    (name,), data, entries = view.data.continuous, view.data, dict[str, Any]()
    probabilities = view.probabilities({name: grid})
    for index, (value, color) in enumerate(zip(view.estimator.classes_, COLORS, strict=False)):
        (entries[label(value, 20)],) = axes.plot(grid, probabilities[:, index], color=color, linewidth=1.2)
        for rows, marker in [(~data.held_out, "|"), (data.held_out, "x")]:  # a rug for each class, below zero
            at = data.x[name][shown & rows & (view.y == value)]
            rug = {"s": 14, "linewidths": 0.6, "rasterized": len(data.x) > 3000}
            axes.scatter(at, np.full(len(at), -0.05 * (index + 1)), color=color, marker=marker, **rug)  # type: ignore[arg-type]
    if data.held_out.any():
        entries["held out"] = axes.scatter(grid[:0], [], color=INK, marker="x", linewidths=0.6)
    axes.set(ylabel=f"probability of {label(view.y.name, 25)}", yticks=np.linspace(0, 1, 5))
    return entries
