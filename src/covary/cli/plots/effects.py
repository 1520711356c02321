"""Each input's effect: the function along it, with the other inputs at typical values."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import SubFigure

from covary.cli.plots.style import BLUE, COLORS, INK, between, label, legend, name_ticks, time_ticks
from covary.cli.plots.view import View

_MOST_PANELS, _COLUMNS, _MOST_LEVELS, _STEPS, _RUG = 12, 4, 12, 80, 300


def varied(view: View) -> list[str]:
    """The inputs that no map or series shows, the most relevant first."""
    data = view.data
    shown = [*view.globe, *([data.time, *data.keys] if view.is_series else [])]
    return sorted((name for name in data.x if name not in shown), key=lambda name: -view.facts["relevance"][name])


def effects(figure: SubFigure, view: View) -> float:
    names = varied(view)[:_MOST_PANELS]
    rows = -(-len(names) // _COLUMNS)
    grid = figure.subplots(rows, -(-len(names) // rows), sharey=True, squeeze=False)
    for axes, name in zip(grid.flat, names, strict=False):
        _effect(axes, view, name)
    for axes in grid.flat[len(names) :]:
        axes.remove()
    classes = view.model.classes
    is_pair = classes is not None and len(classes) == 2
    if classes is None:
        _fit_to_data(grid[0, 0], view)
    for axes in grid[:, 0]:
        own = f"probability of {label(classes[1], 12)}" if is_pair else "probability"
        axes.set_ylabel(label(view.y.name, 22) if classes is None else own)
    which = f"the {len(names)} most relevant inputs" if len(names) < len(varied(view)) else "each input"
    bands = ", and the function's 95% band" if classes is None or is_pair else ""
    figure.suptitle(f"The effect of {which}, with the others at typical values{bands}", x=0.01, ha="left", size=8)
    if classes is not None and not is_pair:
        legend(
            figure,
            dict(zip((label(each, 20) for each in classes), grid[0, 0].lines[-len(classes) :], strict=False)),
            columns=5,
        )
    return 0.5 + 1.5 * rows


def _fit_to_data(axes: Axes, view: View) -> None:
    """Cut off a band that goes far beyond all observations, since it would flatten every other panel."""
    seen, (low, high) = view.y[~view.suspect], axes.get_ylim()
    if margin := 0.25 * np.ptp(seen):
        axes.set_ylim(max(low, seen.min() - margin), min(high, seen.max() + margin))


def _effect(axes: Axes, view: View, name: str) -> None:
    seen, is_category = view.data.x[name].dropna(), name in view.data.categorical or view.data.x[name].nunique() == 2
    if is_category:
        values: Any = sorted(seen.value_counts().index[:_MOST_LEVELS])
        at = np.arange(len(values))
        name_ticks(axes, [label(value, 12) for value in values], room=20)
        axes.set_xlim(-0.6, len(values) - 0.4)
    else:
        at = values = between(seen.min(), seen.max(), _STEPS)
        rug = seen.sample(min(len(seen), _RUG), random_state=0)
        axes.plot(rug, np.full(len(rug), 0.02), "|", color=INK, ms=3.5, mew=0.4, transform=axes.get_xaxis_transform())
        time_ticks(axes, view.data.kinds[name], most=4)
    if not view.data.classifies:
        mean, *ends = view.band({name: values}, latent=True)
        lines = [mean]
    else:
        lines, ends = list(view.probabilities({name: values}).T), []
        if len(lines) == 2:
            lines, ends = lines[1:], view.class_bands({name: values})
        axes.set_ylim(-0.06, 1.02)
    for line, color in zip(lines, COLORS, strict=False):
        axes.plot(at, line, "o" if is_category else "-", color=color, linewidth=1.2, markersize=3)
    if ends:
        shade = axes.vlines if is_category else axes.fill_between
        shade(at, ends[0], ends[1], color=BLUE, alpha=0.2, linewidth=5 * is_category)
    axes.set_xlabel(label(name, 24))
