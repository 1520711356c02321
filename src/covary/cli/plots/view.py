"""What a row of panels shows."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from covary.cli.plots.style import label
from covary.cli.report import scored
from covary.cli.scoring import Classes, Numbers, moments
from covary.cli.selection import Selection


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
    def title(self) -> str:
        scores = scored(self.result.scores(), "rmse", "coverage_95", "accuracy", "log_loss")
        return f"{label(self.y.name)}: {'held-out' if self.data.held_out.any() else 'leave-one-out'} {scores}"

    def probabilities(self, inputs: dict[str, Any]) -> np.ndarray:
        return self.estimator.predict_proba(pd.DataFrame(inputs)[self.data.x.columns])

    def moments(self, inputs: dict[str, Any]) -> tuple[np.ndarray, np.ndarray]:
        mean, std = moments(self.estimator, pd.DataFrame(inputs)[self.data.x.columns])
        return mean[:, self.index], std[:, self.index]
