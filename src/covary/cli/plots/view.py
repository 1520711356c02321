"""What the panels of one target show."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np
import pandas as pd

from covary.cli.facts import Facts
from covary.cli.places import globe, unwrapped, wrapped
from covary.cli.plots.style import label
from covary.cli.report import scored
from covary.cli.results import INTERVAL
from covary.cli.scoring import Assessment
from covary.cli.selection import Selection

Inputs: TypeAlias = dict[str, Any] | pd.DataFrame
"""Values for some of the inputs. The others are typical."""


@dataclass(frozen=True)
class View:
    """One target of a fit. ``facts`` are its own, with the kind of ``evaluation``."""

    model: Any
    data: Selection
    index: int
    assessment: Assessment
    facts: Facts

    @property
    def y(self) -> pd.Series:
        return self.data.y.iloc[:, self.index]

    @property
    def suspect(self) -> np.ndarray:
        return self.assessment.suspect

    @property
    def is_series(self) -> bool:
        """Whether to draw the target along time. Places that are each visited once make no series."""
        return bool(self.data.time and not self.data.classifies and (self.data.keys or not self.globe))

    @property
    def title(self) -> str:
        facts, trusted = self.facts, self.facts["without_suspects"]
        scores = scored(trusted or facts, "rmse", "coverage_95", "accuracy", "log_loss")
        baseline, how = (trusted or facts)["baseline"], facts["evaluation"].replace("rolling-", "rolling ")
        verdict = "Baseline," if facts["better_than_baseline"] else "No better than"
        return (
            f"{label(self.y.name, 30)}: {scores} ({how}{', without suspect rows' * bool(trusted)})\n"
            f"{verdict} {baseline['name']}: {scored(baseline, 'rmse', 'accuracy', 'log_loss')}"
        )

    @cached_property
    def globe(self) -> list[str]:
        """The names of the latitude and the longitude, or none."""
        return [self.data.x.columns[position] for position in globe(self.model.mixtures[self.index])]

    @cached_property
    def typical(self) -> dict[str, Any]:
        """Each input's median, or its commonest category."""
        x = self.data.x
        found = {
            name: x[name].mode()[0] if name in self.data.categorical else x[name].quantile(0.5, "lower") for name in x
        }
        for name in self.globe[1:]:
            found[name] = float(wrapped(np.nanmedian(unwrapped(x[name].to_numpy())), x[name].to_numpy()))
        return found

    def _encoded(self, inputs: Inputs) -> Any:
        return self.model.encode(pd.DataFrame(self.typical | dict(inputs)))

    def probabilities(self, inputs: Inputs) -> np.ndarray:
        return self.model.probabilities(self._encoded(inputs)).cpu().numpy()

    def moments(self, inputs: Inputs) -> list[np.ndarray]:
        """An observation's mean and standard deviation."""
        prediction = self.model.predict(self._encoded(inputs))[self.index]
        return [part.cpu().numpy() for part in (prediction.mean, prediction.variance.sqrt())]

    def band(self, inputs: Inputs, latent: bool = False) -> list[np.ndarray]:
        """The mean, and the two ends of the 95% interval."""
        prediction = self.model.predict(self._encoded(inputs), latent)[self.index]
        return [part.cpu().numpy() for part in (prediction.mean, *prediction.quantiles(INTERVAL).T)]

    def class_bands(self, inputs: Inputs) -> list[np.ndarray]:
        """The second of two classes' probability, at the ends of the 95% interval of the latent function."""
        mixture = self.model.mixtures[0]
        moments, ends = mixture.latent(self._encoded(inputs)), []
        for z in (-1.96, 1.96):
            known = [(mean + z * variance.sqrt(), 0 * variance) for mean, variance in moments]
            ends.append(mixture.combiner.probabilities(known)[:, 1].cpu().numpy())
        return ends

    def terms(self, inputs: Inputs) -> dict[str, np.ndarray]:
        """The mean of the trend, of each season, and of any other named term."""
        found = self.model.terms(self._encoded(inputs))[self.index]
        return {name: mean.cpu().numpy() for name, (mean, _) in found.items()}
