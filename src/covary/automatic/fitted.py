"""A fitted model of a table: all that the estimators and the command need to predict, explain, save and export."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from covary.automatic.columns import ENCODINGS, Column, encoded, instructions
from covary.automatic.heads import Predictions, Probabilities
from covary.automatic.mixtures import Mixture
from covary.automatic.observations import UNBOUNDED
from covary.automatic.predictions import Prediction
from covary.automatic.summary import Summary, summarize
from covary.automatic.terms import term_moments
from covary.deploy.members import Packed
from covary.errors import ExportError
from covary.models import IndependentModelList


@dataclass(frozen=True)
class Fitted:
    """What `Regression` and `Classification` share.

    Attributes:
        parameters: The options of the fit, such as ``kernel`` and ``method``.
        columns: How each input is encoded.
        named: Whether the table gave the columns their names.
        targets: The name of each target.
        mixtures: One for each target.
        classes: A classifier's labels, or None for regression.
        metadata: The user's own JSON.
        known_summaries: The `summaries`, once they have been computed or read.
    """

    parameters: dict[str, Any]
    columns: tuple[Column, ...]
    named: bool
    targets: tuple[str, ...]
    mixtures: list[Mixture]
    classes: Any = None
    metadata: Mapping[str, Any] = field(default_factory=dict)
    known_summaries: list[Summary] = field(default_factory=list)

    @property
    def summaries(self) -> tuple[Summary, ...]:
        """What was chosen and learned for each target."""
        if not self.known_summaries:
            self.known_summaries[:] = [summarize(mixture) for mixture in self.mixtures]
        return tuple(self.known_summaries)

    def encode(self, table: Any) -> Tensor:
        """A pandas frame with the fit's columns, or an encoded matrix, as rows ``[m, d]``. Missing cells are NaN."""
        return torch.tensor(encoded(table, self.columns), dtype=torch.float64, device=self.mixtures[0].x.device)

    def _covary_pack(self, dtype: torch.dtype | None, likelihood: Any = None) -> Packed:
        """What `covary.freeze` and `covary.export` take it for."""
        if likelihood is not None:
            raise TypeError("An estimator predicts observations already. Leave likelihood out.")
        dates = [column.name for column in self.columns if column.kind == "date"]
        if dates and dtype == torch.float32:
            raise ExportError(f"{dates[0]!r} is a date, which float32 would round by minutes. Keep float64.")
        gps = [member.gp for mixture in self.mixtures for member in mixture.fit.members]
        model, notes = gps[0] if len(gps) == 1 else IndependentModelList(*gps), instructions(self.columns)
        metadata = {
            "model": "GPRegressor" if self.classes is None else "GPClassifier",
            "feature_names": [column.name for column in self.columns],
            "features": [vars(column) | {"encoding": ENCODINGS[column.kind]} for column in self.columns],
            "target_names": self.targets,
            "training_size": max(len(gp.data) for gp in gps),
        }
        if self.classes is None:
            return Packed(model, Predictions(self.mixtures), metadata, notes)
        classes = self.classes.tolist()
        notes.append(f"The probabilities are those of {', '.join(map(repr, classes))}.")
        return Packed(model, Probabilities(self.mixtures), metadata | {"classes": classes}, notes)


class Regression(Fitted):
    """The fitted model of numeric targets. Each method takes encoded rows ``x [m, d]``, and answers for each target."""

    def predict(self, x: Tensor, latent: bool = False) -> list[Prediction]:
        """The distribution of new observations, or with ``latent`` that of the function without its noise."""
        return [each.combiner.prediction(each.inputs(x), each.latent(x), not latent) for each in self.mixtures]

    def mean(self, x: Tensor) -> list[Tensor]:
        """The means ``[m]`` of new observations, for which the variances are computed only if they matter."""
        return [
            each.combiner.prediction(each.inputs(x), each.latent(x, not each.combiner.is_linear)).mean
            for each in self.mixtures
        ]

    def covariance(self, x: Tensor) -> list[tuple[Tensor, Tensor]]:
        """The means ``[m]`` and the covariance ``[m, m]`` of new observations."""
        pairs = zip(self.predict(x), self.mixtures, strict=True)
        return [(prediction.mean, prediction.covariance(each.covariances(x))) for prediction, each in pairs]

    def sample(self, x: Tensor, count: int, random: np.random.RandomState) -> list[Tensor]:
        """Joint draws ``[m, count]`` of new observations."""
        pairs = zip(self.predict(x), self.mixtures, strict=True)
        return [prediction.sample(each.covariances(x), count, random) for prediction, each in pairs]

    def terms(self, x: Tensor) -> list[dict[str, tuple[Tensor, Tensor]]]:
        """The mean and the deviation ``[m]`` of each named term, such as the trend, as `term_moments` has them."""
        return [term_moments(each.fit.members, each.inputs(x)) for each in self.mixtures]

    def leave_one_out(self) -> list[Prediction]:
        """Each training row's target given all the other rows, with the hyperparameters and the weights fixed."""
        found = []
        for each in self.mixtures:
            prediction = each.combiner.prediction(each.inputs(each.x), each.left_out())
            if each.known_noise is not None:  # it is in the target's units, so it applies only without a warp
                components = [
                    own if own.observation.warp else own._replace(noise=each.known_noise / own.observation.spread**2)
                    for own in prediction.components
                ]
                prediction = Prediction(components, UNBOUNDED)  # at a bound, a row's large noise would move its mean
            found.append(prediction)
        return found


class Classification(Fitted):
    """The fitted model of labels. Probabilities are in the order of ``classes``."""

    def probabilities(self, x: Tensor) -> Tensor:
        """``[m, classes]``, at the encoded rows ``x [m, d]``."""
        return self.mixtures[0].combiner.probabilities(self.mixtures[0].latent(x))

    def leave_one_out(self) -> Tensor:
        """The probabilities ``[n, classes]`` of each training row's label, given all the other rows."""
        return self.mixtures[0].combiner.probabilities(self.mixtures[0].left_out())
