"""Any inputs: predicted against observed, calibration and relevance."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import SubFigure
from scipy.stats import binom, binomtest

from covary.cli.plots.style import BLUE, GUIDE, INK, dots, label, name_ticks
from covary.cli.plots.view import View
from covary.cli.results import Classes, Numbers, only

_MOST_BARS = 15


def checks(figure: SubFigure, view: View) -> float:
    result, has_bars = only(view.assessment.model, view.assessment.trusted), view.facts["better_than_baseline"]
    agreement, calibration, *relevance = figure.subplots(1, 2 + has_bars, width_ratios=[1, 1, 0.8][: 2 + has_bars])
    if isinstance(result, Classes):
        _confusion(agreement, result, [label(name, 12) for name in view.model.classes])
        _reliability(calibration, result)
    else:
        _scatter(agreement, result, label(view.y.name, 22))
        _coverage(calibration, result)
    calibration.plot([0, 1], [0, 1], color=GUIDE, linewidth=0.7, linestyle="--", zorder=1)
    calibration.set(title="Calibration", xlim=(0, 1), ylim=(0, 1))
    for axes in relevance:
        _relevance(axes, np.array([*view.facts["relevance"].values()]), list(view.data.x))
    return 2.4


def _scatter(axes: Axes, result: Numbers, name: str) -> None:
    observed, mean, count = result.observed, result.mean, len(result.mean)
    few = count <= 400
    axes.scatter(observed, mean, color=BLUE, alpha=0.9 if few else 0.5, **dots(count))
    limits = min(*axes.get_xlim(), *axes.get_ylim()), max(*axes.get_xlim(), *axes.get_ylim())
    if few:  # after the limits, which one long interval must not set
        axes.vlines(observed, result.lower, result.upper, color=BLUE, alpha=0.2, linewidth=0.6)
    axes.plot(limits, limits, color=GUIDE, linewidth=0.7, linestyle="--", zorder=0)
    axes.set(xlabel=f"observed {name}", ylabel=f"predicted {name}", xlim=limits, ylim=limits)
    axes.set_title("Predictions, with 95% intervals" if few else "Predictions")
    axes.locator_params(nbins=5)


def _coverage(axes: Axes, result: Numbers) -> None:
    levels, count = np.linspace(0, 1, 101), len(result.rank)
    lower, upper = (np.array(binom.interval(0.95, count, levels)) / count).clip(0, 1)
    axes.fill_between(levels, lower, upper, color="0.9", linewidth=0, label="95% range if calibrated")
    inside = np.searchsorted(np.sort(np.abs(2 * result.rank - 1)), levels) / count
    axes.plot(levels, inside, color=BLUE, linewidth=1.2)
    axes.set(xlabel="probability of the interval", ylabel="share of observations inside")
    axes.legend(loc="lower right", handlelength=1, borderaxespad=0.1, fontsize=6)


def _confusion(axes: Axes, result: Classes, names: list[str]) -> None:
    counts = result.observed.T @ np.eye(len(names))[result.probabilities.argmax(1)]
    shares = counts / counts.sum(1, keepdims=True).clip(1)
    axes.imshow(shares, cmap="Blues", vmin=0, vmax=1, aspect="auto", interpolation="nearest")
    axes.set(title="Predictions", xlabel="predicted", ylabel="observed", xticks=[], yticks=[])
    axes.spines[:].set_visible(False)
    axes.tick_params(length=0)
    if len(names) <= 12:
        name_ticks(axes, names, room=24)
        axes.set_yticks(range(len(names)), names)
        for row, column in np.argwhere(counts):
            color, size = "white" if shares[row, column] > 0.55 else INK, min(8, 50 / len(names))
            axes.text(column, row, f"{counts[row, column]:.0f}", ha="center", va="center", color=color, size=size)


def _reliability(axes: Axes, result: Classes) -> None:
    """Over every row and class. With two classes, the first would only mirror the second."""
    skip = int(result.observed.shape[1] == 2)
    stated, happened = result.probabilities[:, skip:].ravel(), result.observed[:, skip:].ravel()
    count = int(np.clip(len(result.observed) ** 0.5 / 2, 3, 10))
    bins = (stated * count).astype(int).clip(max=count - 1)
    groups = [bins == each for each in np.unique(bins)]
    x, y = ([values[rows].mean() for rows in groups] for values in (stated, happened))
    ranges = [binomtest(happened[rows].sum(), rows.sum()).proportion_ci(method="wilson") for rows in groups]
    axes.vlines(x, *np.transpose(ranges), color=BLUE, alpha=0.35, linewidth=1)
    axes.plot(x, y, "o-", color=BLUE, linewidth=1, markersize=3, clip_on=False)
    axes.set(xlabel="predicted probability", ylabel="observed frequency")


def _relevance(axes: Axes, shares: np.ndarray, names: list[str]) -> None:
    top = np.argsort(-shares, kind="stable")[:_MOST_BARS]
    axes.barh(range(len(top)), shares[top], color=BLUE, height=0.65)
    axes.set_yticks(range(len(top)), [label(names[index], 18) for index in top])
    axes.set(title=f"Relevance (top {len(top)})" if len(top) < len(names) else "Relevance", xlabel="share")
    axes.set_ylim(max(len(top), 5) - 0.4, -0.6)
    axes.tick_params(axis="y", length=0)
