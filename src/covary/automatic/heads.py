"""What a frozen or exported estimator does before and after its GPs."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from covary._runtime.tensors import as_points
from covary.automatic.mixtures import Mixture, missing_variance
from covary.deploy.gradients import Predict
from covary.deploy.members import Head, Outputs


class _TableHead(Head):
    """Completes the rows, and combines the members of each target. The GPs are all the members, in order."""

    takes_missing = True

    def __init__(self, mixtures: Sequence[Mixture]) -> None:
        effects = [own for mixture in mixtures for own in mixture.missing_effects()]
        super().__init__(**{f"effects_{i}": own for i, own in enumerate(effects)})
        self.inputs, self.count = mixtures[0].inputs, len(effects)
        self.combiners: Any = torch.nn.ModuleList(mixture.combiner for mixture in mixtures)

    def example(self, points: Sequence[Tensor]) -> Sequence[Tensor]:
        return [self.inputs.inverse(points[0])]

    def _members(self, moments: Predict, x: Tensor, complete: Tensor, outputs: Outputs) -> list[list[Tensor]]:
        """Each member's latent mean and variance, and its covariance if that is asked for."""
        found, each = moments([complete])[0], []
        for i in range(self.count):
            mean, *variance = (
                own if self.count == 1 else own[..., i] for own in found[: 1 + self.needs(outputs).variance]
            )
            if variance:
                variance = [variance[0] + missing_variance(x, getattr(self, f"effects_{i}"))]
            joint = [found[-1][..., i :: self.count, i :: self.count]] if outputs.covariance else []
            each.append([mean, *(variance or [torch.zeros_like(mean)]), *joint])
        return each


class Predictions(_TableHead):
    """Gives the moments and quantiles of observations, in the targets' units. Several targets become tasks."""

    def needs(self, outputs: Outputs) -> Outputs:
        is_mean_alone = not (outputs.variance or outputs.covariance or outputs.quantiles)
        return outputs._replace(variance=not (is_mean_alone and all(c.is_linear for c in self.combiners)), quantiles=())

    def around(self, moments: Predict, points: Sequence[Tensor], outputs: Outputs) -> tuple[list[Tensor], bool]:
        complete = self.inputs(x := as_points(points[0]))
        members, targets = iter(self._members(moments, x, complete, outputs)), []
        for combiner in self.combiners:
            own = [next(members) for _ in combiner.observations]
            prediction = combiner.prediction(complete, [each[:2] for each in own])
            found = {"mean": prediction.mean}
            if outputs.variance:
                found["variance"] = prediction.variance
            if outputs.covariance:
                found["covariance"] = prediction.covariance([each[2] for each in own])
            if outputs.quantiles:
                found["quantiles"] = prediction.quantiles(outputs.quantiles)
            targets.append(found)
        if len(targets) == 1:
            return list(targets[0].values()), False
        return [_as_tasks(name, [found[name] for found in targets]) for name in targets[0]], True


def _as_tasks(name: str, each: list[Tensor]) -> Tensor:
    if name != "covariance":
        return torch.stack(each, -2 if name == "quantiles" else -1)
    zero = torch.zeros_like(each[0])
    rows = [torch.stack([own if i == j else zero for j in range(len(each))], -1) for i, own in enumerate(each)]
    return torch.stack(rows, -3).flatten(-2).flatten(-3, -2)


class Probabilities(_TableHead):
    """Gives a classifier's probabilities."""

    def names(self, outputs: Outputs) -> list[str]:
        if outputs != Outputs(variance=True, covariance=False, gradients=False):
            raise ValueError(
                "A classifier gives probabilities alone. Leave out variance, covariance, quantiles and gradients."
            )
        return ["probabilities"]

    def around(self, moments: Predict, points: Sequence[Tensor], outputs: Outputs) -> tuple[list[Tensor], bool]:
        x = as_points(points[0])
        return [self.combiners[0].probabilities(self._members(moments, x, self.inputs(x), outputs))], True
