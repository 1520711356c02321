"""One input along an axis: the fit with its band, or each class's probability."""

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import SubFigure

from covary.cli.calendars import following
from covary.cli.plots.style import (
    BLUE,
    COLORS,
    GUIDE,
    INK,
    ORANGE,
    between,
    dots,
    label,
    legend,
    name_ticks,
    time_ticks,
)
from covary.cli.plots.view import View
from covary.cli.series import as_dates, as_numbers, is_even, series_codes

MOST_CURVES = 6
_FEWEST_STEPS, _MOST_STEPS, _MOST_DOTS = 8, 12_000, 1000
_FORECAST, _MARGIN = 0.15, 0.015  # of the record's length
_STEPS_A_SEASON, _CROWDED = 24, 25


def curves(figure: SubFigure, view: View) -> float:
    """A panel for each of the longest series, or one for all the groups of an input that is not time."""
    data, name, seasons = view.data, _axis(view), sorted(_seasons(view))
    groups = _groups(view, data.keys if data.time else data.categorical)
    first, last, end = data.x[name].min(), data.x[name].max(), data.x[name][~data.held_out].max()
    # The future of any other input is not known.
    is_alone = not data.time or set(data.x) == {name, *data.keys}
    forecasts = is_alone and bool(data.time or seasons)
    reach = last + (_FORECAST if forecasts else _MARGIN) * (last - first)
    whole = (first - _MARGIN * (last - first), reach)
    panels = [(whole, [group]) for group in groups] if data.time else [(whole, groups)]
    if len(panels) == 1 and seasons and (reach - first) / seasons[0] > _CROWDED:
        # Look closer where the forecast starts.
        season = max(season for season in seasons if season / seasons[0] < 10)
        cycles = 5 if season == seasons[0] else 2
        panels.append(
            (
                (max(first, end - cycles * season), min(reach if forecasts else last, end + 1.4 * cycles * season)),
                groups,
            )
        )

    entries: dict[str, Any] = {}
    for axes, ((start, stop), own) in zip(figure.subplots(len(panels), squeeze=False)[:, 0], panels, strict=True):
        steps = (stop - start) / seasons[0] * _STEPS_A_SEASON if seasons else min(len(data.x), 3000)
        grid = _steps(view, start, stop, int(np.clip(steps, 600, _MOST_STEPS)))
        shown = data.x[name].between(start, stop)
        if data.classifies:
            entries |= _probabilities(axes, view, grid, shown)
        else:
            entries |= _bands(axes, view, grid if is_alone else None, [(level, rows & shown) for level, rows in own])
        if forecasts or (data.time and data.held_out.any()):
            entries["end of training"] = axes.axvline(end, color=GUIDE, linewidth=0.7, linestyle="--")
        if data.time and data.keys and not data.classifies:
            axes.set_title(_named(own[0][0]))
        axes.set_xlim(start, stop)
    axes.set_xlabel(label(name))
    if data.time and (count := series_codes(data.x, data.keys).max() + 1) > len(groups):
        figure.axes[0].set_title(f"{len(groups)} of {count:,} series", loc="right")
    legend(figure, entries, columns=6 if data.time else 4)
    return {1: 3.0, 2: 4.4}.get(len(panels), 0.6 + 1.5 * len(panels))


def terms(figure: SubFigure, view: View) -> float:
    """The trend over the record, and each season over its last two periods, with what they leave of each row.

    They have no bands, since a constant can move between them, and each band would show mostly that.
    """
    data, name = view.data, _axis(view)
    groups = _groups(view, [key for key in data.keys if key in data.categorical])  # numbers share these terms
    first, last, end = data.x[name].min(), data.x[name].max(), data.x[name][~data.held_out].max()
    found = [term for term in view.terms({name: [end]}) if "season" in term]  # in the order of the periods
    periods = {"trend": None} | dict(zip(found, _seasons(view), strict=False))
    grid = figure.subplots(1, len(periods), squeeze=False)[0]
    for axes, (term, period) in zip(grid, periods.items(), strict=True):
        at = _steps(
            view, first if period is None else max(first, end - 2 * period), last if period is None else end, 300
        )
        for (level, rows), color in zip(groups, COLORS, strict=False):
            own = data.x[rows & data.x[name].between(at[0], at[-1]) & ~view.suspect]
            if len(own := own.iloc[:: 1 + len(own) // _MOST_DOTS]):
                misses = view.y[own.index] - sum(
                    mean for other, mean in view.terms(own).items() if other != "short term"
                )
                partial = view.terms({name: own[name]} | level)[term] + misses
                axes.scatter(own[name], partial, color=color, alpha=0.35, **dots(4 * len(own)))
            axes.plot(at, view.terms({name: at} | level)[term], color=color, linewidth=1.2, label=f" {_named(level)}")
        apart = ", apart from the other inputs" * (period is None and len(data.continuous) > 1)
        axes.set(title=term.capitalize() + apart, xlabel=label(name), xlim=at[[0, -1]])
        time_ticks(axes, data.kinds[name], most=12 // len(grid))
    grid[0].set_ylabel(label(view.y.name, 25))
    if len(groups) > 1:
        legend(figure, {line.get_label().strip(): line for line in grid[0].lines}, columns=3)
    return 2.0 + 0.3 * (len(groups) > 1)


def _steps(view: View, start: Any, stop: Any, count: int) -> np.ndarray:
    """The times of a regular series' calendar, since nothing is observed between them. Or else even steps."""
    data = view.data
    if data.time and is_even(pd.Series(data.times)):
        times, dated = np.unique(data.times[~np.isnan(data.times)]), data.kinds[data.time] == "date"
        low, high = as_numbers(pd.Series([start, stop]))
        if (high - low) / (step := np.median(np.diff(times))) <= max(count, _MOST_STEPS * (count > 300)):
            first = times[max(int(times.searchsorted(low)) - 1, 0)]
            every = np.r_[first, following(times, first, int(1.1 * (high - first) / step) + 2, dated)]
            if len(every := every[(low <= every) & (every <= high + step / 2)]) >= _FEWEST_STEPS:
                return as_dates(every) if dated else every
    return between(start, stop, count)


def _axis(view: View) -> str:
    return view.data.time or view.data.continuous[0]


def _seasons(view: View) -> list[Any]:
    """The periods along the axis."""
    periods = [season["period"] for season in view.facts["seasons"] if season["column"] == _axis(view)]
    if view.data.kinds[_axis(view)] != "date":
        return periods
    # In microseconds, since nanoseconds overflow within three centuries.
    return [pd.Timedelta(np.timedelta64(round(period * 1e6), "us")) for period in periods]


def _groups(view: View, names: list[str]) -> list[tuple[dict[str, Any], pd.Series]]:
    """The values of these inputs and the rows of each curve. Of many series, the longest are shown."""
    x = view.data.x
    largest = sorted(x[names].value_counts().index[:MOST_CURVES]) if names and not view.data.classifies else []
    found = [(dict(zip(names, level, strict=True)), (x[names] == level).all(axis=1)) for level in largest]
    return found or [({}, pd.Series(True, x.index))]


def _named(level: dict[str, Any]) -> str:
    return ", ".join(f"{label(name, 16)} = {label(value, 16)}" for name, value in list(level.items())[:3])


def levels(figure: SubFigure, view: View) -> float:
    """As `curves`, where the only input is a category."""
    (name,), held_out, axes = view.data.categorical, view.data.held_out, figure.subplots()
    axes.use_sticky_edges = False
    codes, names = pd.factorize(view.data.x[name], sort=True)
    at, (mean, lower, upper) = np.arange(len(names)), view.band({name: names})
    entries: dict[str, Any] = {
        "mean": axes.hlines(mean, at - 0.3, at + 0.3, color=BLUE, linewidth=1.2, zorder=3),
        "95% interval": axes.bar(at, upper - lower, 0.6, lower, color=BLUE, alpha=0.2),
    }
    x = codes + np.random.default_rng(0).uniform(-0.2, 0.2, len(codes))
    for text, rows, color in [("observed", ~held_out, INK), ("held out", held_out, ORANGE)]:
        if rows.any():
            entries[text] = axes.scatter(x[rows], view.y[rows], color=color, **dots(len(x)))
    name_ticks(axes, [label(text, 18) for text in names], room=90)
    axes.set(xlabel=label(name), ylabel=label(view.y.name))
    legend(figure, entries, columns=4)
    return 3.0


def _bands(
    axes: Axes, view: View, grid: np.ndarray | None, groups: list[tuple[dict[str, Any], pd.Series]]
) -> dict[str, Any]:
    """Without a ``grid``, each row is predicted from its own inputs."""
    name, data, entries = _axis(view), view.data, dict[str, Any]()
    x, marker = data.x[name], dots(sum(rows.sum() for _, rows in groups) or 1)
    for (level, rows), color in zip(groups, COLORS, strict=False):
        if grid is None:
            own = data.x[rows].sort_values(name).iloc[:: 1 + rows.sum() // _MOST_STEPS]
            # Lines through several rows at one time would show nothing.
            inputs = {name: between(x.min(), x.max(), 600)} | level if own[name].duplicated().any() else own
        else:
            inputs = {name: grid} | level
        at, (mean, lower, upper) = inputs[name], view.band(inputs)
        band = axes.fill_between(at, lower, upper, color=color, linewidth=0)
        band.set(alpha=0.2 / len(groups) ** 0.6, rasterized=len(at) > 3000)
        (line,) = axes.plot(at, mean, color=color, linewidth=1.2 if len(at) <= 600 else 0.6, zorder=3)
        suspect = rows & view.suspect
        seen, held_out = rows & ~data.held_out & ~suspect, rows & data.held_out & ~suspect
        points = axes.scatter(x[seen], view.y[seen], color=color if len(groups) > 1 else INK, **marker)
        if len(groups) > 1:
            entries[_named(level)] = (band, line)
            hollow: dict[str, Any] = marker | {"linewidths": 0.6, "facecolors": "none", "edgecolors": color}
            others = axes.scatter(x[held_out], view.y[held_out], **hollow)
        else:
            typical = ", other inputs typical" if grid is None and isinstance(inputs, dict) else ""
            entries |= {f"mean{typical}": line, "95% interval": band, "observed": points}
            others = axes.scatter(x[held_out], view.y[held_out], color=ORANGE, zorder=4, **marker)
        if suspect.any():
            entries["suspect"] = _marked(
                axes, x[suspect], view.y[suspect], np.r_[lower, upper, view.y[rows & ~suspect]]
            )
    axes.set_ylabel(label(view.y.name, 25))
    return entries | ({"held out": others} if data.held_out.any() else {})


def _marked(axes: Axes, x: pd.Series, y: pd.Series, others: np.ndarray) -> Any:
    """Crosses on suspect rows. One that would flatten the rest is drawn at the edge, with its value."""
    low, high = others.min() - 0.2 * np.ptp(others), others.max() + 0.2 * np.ptp(others)
    for at, value in list(zip(x, y, strict=True))[:10]:
        if not low <= value <= high:
            axes.annotate(f"{value:.4g}", (at, np.clip(value, low, high)), (5, -2), textcoords="offset points", size=6)
    return axes.scatter(x, y.clip(low, high), s=20, color=COLORS[3], marker="x", linewidths=1, zorder=5)


def _probabilities(axes: Axes, view: View, grid: np.ndarray, shown: pd.Series) -> dict[str, Any]:
    (name,), data, entries = view.data.continuous, view.data, dict[str, Any]()
    probabilities = view.probabilities({name: grid})
    for index, (value, color) in enumerate(zip(view.model.classes, COLORS, strict=False)):
        (entries[label(value, 20)],) = axes.plot(grid, probabilities[:, index], color=color, linewidth=1.2)
        for rows, marker in [(~data.held_out, "|"), (data.held_out, "x")]:  # a rug for each class, below zero
            at = data.x[name][shown & rows & (view.y == value)]
            rug = {"s": 14, "linewidths": 0.6, "rasterized": len(data.x) > 3000}
            axes.scatter(at, np.full(len(at), -0.05 * (index + 1)), color=color, marker=marker, **rug)  # type: ignore[arg-type]
    if data.held_out.any():
        entries["held out"] = axes.scatter(grid[:0], [], color=INK, marker="x", linewidths=0.6)
    axes.set(ylabel=f"probability of {label(view.y.name, 25)}", yticks=np.linspace(0, 1, 5))
    return entries
