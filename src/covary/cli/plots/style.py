"""The look that the figures share."""

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.dates import AutoDateLocator, ConciseDateFormatter
from matplotlib.figure import SubFigure

from covary.inspection.records import printable

# Okabe and Ito's colors, which color-blind readers can tell apart, and three of Tol's.
COLORS = ["#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#332288", "#882255", "#999933", "#777777"]
BLUE, ORANGE, INK, GUIDE = COLORS[0], COLORS[1], "0.15", "0.55"

STYLE = {
    "text.parse_math": False,  # names are the user's, and "$" is a currency
    "text.usetex": False,
    "axes.formatter.use_mathtext": False,
    "axes.formatter.useoffset": False,
    "axes.formatter.limits": (-4, 7),
    "axes.linewidth": 0.6,
    "axes.spines.right": False,
    "axes.spines.top": False,
    "axes.titlelocation": "left",
    "axes.titlesize": 8,
    "date.converter": "concise",
    "figure.constrained_layout.h_pad": 0.06,
    "figure.constrained_layout.w_pad": 0.07,
    "figure.titlesize": 9,
    "font.size": 8,
    "legend.fontsize": 7,
    "legend.frameon": False,
    "pdf.fonttype": 42,  # publishers refuse Type 3 fonts
    **{f"{axis}tick.labelsize": 7 for axis in "xy"},
    **{f"{axis}tick.major.width": 0.6 for axis in "xy"},
}


def label(text: Any, most: int = 40) -> str:
    text = f"{text:.8g}" if isinstance(text, float) else printable(str(text))
    return text if len(text) <= most else text[: most - 1] + "…"


def between(first: Any, last: Any, count: int) -> np.ndarray:
    """Even steps, over numbers or dates."""
    if isinstance(first, pd.Timestamp):
        return pd.date_range(first, last, periods=count, unit="us").to_numpy()
    return np.linspace(first, last, count)


def dots(count: int) -> dict[str, Any]:
    """Markers that suit this many points. Thousands of them would make a PDF or SVG file slow."""
    return {"s": float(np.clip(150 / count**0.55, 0.4, 12)), "linewidths": 0, "rasterized": count > 3000}


def name_ticks(axes: Axes, names: list[str], room: int) -> None:
    """Along x, and slanted if they need more than ``room`` letters."""
    slant: dict[str, Any] = {"rotation": 45, "ha": "right"} if len(names) * max(map(len, names)) > room else {}
    axes.set_xticks(range(len(names)), names, **slant)


def time_ticks(axes: Axes, kind: str, most: int) -> None:
    """Few enough ticks along x for a narrow panel."""
    if kind == "date":
        axes.xaxis.set_major_locator(locator := AutoDateLocator(minticks=2, maxticks=most + 2))
        axes.xaxis.set_major_formatter(ConciseDateFormatter(locator))
    else:
        axes.locator_params(axis="x", nbins=most)


def legend(figure: SubFigure, entries: dict[str, Any], columns: int) -> None:
    # Matplotlib hides a label that starts with an underscore.
    texts = [f" {text}" if text.startswith("_") else text for text in entries]
    box: Any = figure.legend(entries.values(), texts, loc="outside lower center", ncols=min(len(entries), columns))
    for handle in box.legend_handles:
        if hasattr(handle, "set_sizes"):
            handle.set(sizes=[14], alpha=1)
