"""What the figures share."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from covary.cli.report import scored
from covary.cli.scoring import Classes, Numbers, moments
from covary.cli.selection import Selection
from covary.inspection.report import printable

# Okabe and Ito's colours, which colour-blind readers can tell apart, and three of Tol's.
COLOURS = ["#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#332288", "#882255", "#999933", "#777777"]
BLUE, ORANGE, INK, GUIDE = COLOURS[0], COLOURS[1], "0.15", "0.55"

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


@dataclass(frozen=True)
class View:
    """One target of a fit."""

    estimator: Any
    data: Selection
    index: int
    result: Numbers | Classes

    @property
    def y(self) -> pd.Series:
        return self.data.y.iloc[:, self.index]

    @property
    def categorical(self) -> list[str]:
        return [name for name in self.data.x if self.data.kinds[name] == "category"]

    @property
    def continuous(self) -> list[str]:
        return [name for name in self.data.x if self.data.kinds[name] != "category"]

    @property
    def title(self) -> str:
        scores = scored(self.result.scores(), "rmse", "coverage_95", "accuracy", "log_loss")
        return f"{label(self.y.name)}: {'held-out' if self.data.held.any() else 'leave-one-out'} {scores}"

    def moments(self, inputs: dict[str, Any]) -> tuple[np.ndarray, np.ndarray]:
        mean, std = moments(self.estimator, pd.DataFrame(inputs)[self.data.x.columns])
        return mean[:, self.index], std[:, self.index]


def label(text: Any, most: int = 40) -> str:
    text = printable(str(text))
    return text if len(text) <= most else text[: most - 1] + "…"


def between(first: Any, last: Any, count: int) -> np.ndarray:
    """Even steps, over numbers or dates."""
    if isinstance(first, pd.Timestamp):
        return pd.date_range(first, last, periods=count, unit="us").to_numpy()
    return np.linspace(first, last, count)


def dots(count: int) -> dict[str, Any]:
    """Markers that suit this many points. Thousands of them would make a PDF or SVG file slow."""
    return {"s": float(np.clip(150 / count**0.55, 0.4, 12)), "linewidths": 0, "rasterized": count > 3000}


def legend(where: Any, entries: dict[str, Any], **options: Any) -> None:
    # Matplotlib hides a label that starts with an underscore.
    box = where.legend(entries.values(), [" " * text.startswith("_") + text for text in entries], **options)
    for handle in box.legend_handles:
        if hasattr(handle, "set_sizes"):
            handle.set(sizes=[14], alpha=1)
