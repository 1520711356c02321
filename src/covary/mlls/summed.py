"""The objective of a list of models."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from covary.likelihoods import Likelihood
from covary.mlls.base import MarginalLogLikelihood
from covary.mlls.exact import ExactMarginalLogLikelihood
from covary.models import IndependentModelList


class SumMarginalLogLikelihood(MarginalLogLikelihood):
    """The mean of the objectives of a list's members.

    Args:
        likelihood: Unused: each member's own is taken.
        model: The list.
        mll_cls: The class of each member's objective.
    """

    def __init__(
        self, likelihood: Likelihood, model: IndependentModelList, mll_cls: Any = ExactMarginalLogLikelihood
    ) -> None:
        super().__init__(model.likelihood, model)
        self.mlls = torch.nn.ModuleList(mll_cls(member.likelihood, member) for member in model.models)

    def forward(self, outputs: Sequence[Any], targets: Sequence[Tensor], *params: Sequence[Any]) -> Tensor:
        """The objective, from one of ``outputs``, of ``targets`` and, if given, of ``params`` for each member."""
        extras = params or [()] * len(self.mlls)
        values = [
            mll(output, target, *extra)
            for mll, output, target, extra in zip(self.mlls, outputs, targets, extras, strict=True)
        ]
        return sum(values[1:], values[0]) / len(values)
