"""Several models, trained and called as one."""

from collections.abc import Sequence
from functools import partial
from typing import Any, Self, cast

import torch
from torch import Tensor

from covary._runtime.overrides import call_with_hooks
from covary.likelihoods import Likelihood, LikelihoodList
from covary.likelihoods.lists import for_each
from covary.models.base import GP


class AbstractModelList(GP):
    """The base of lists of models."""

    def forward_i(self, i: int, *args: Any, **kwargs: Any) -> Any:
        """The prior of member ``i``: its ``forward``, with these arguments."""
        raise NotImplementedError

    def likelihood_i(self, i: int, *args: Any, **kwargs: Any) -> Any:
        """The likelihood of member ``i``, called with these arguments."""
        raise NotImplementedError


class IndependentModelList(AbstractModelList):
    """Independent GPs, each with its own data, that are trained and called together.

    A call takes one input, or tuple of inputs, for each member, and returns a list of distributions.
    `SumMarginalLogLikelihood` is its objective.

    Args:
        *models: The members. Each must have a ``likelihood``.
    """

    def __init__(self, *models: GP) -> None:
        super().__init__()
        self.models: Any = torch.nn.ModuleList(models)
        self.likelihood = LikelihoodList(*[cast(Likelihood, model.likelihood) for model in models])

    @property
    def train_inputs(self) -> list[Any]:
        return [model.train_inputs for model in self.models]

    @property
    def train_targets(self) -> list[Tensor]:
        return [model.train_targets for model in self.models]

    def __call__(self, *args: Any, **kwargs: Any) -> list[Any]:
        return call_with_hooks(self, partial(_call_each, self), *args, **kwargs)

    def forward(self, *args: Any, **kwargs: Any) -> list[Any]:
        return for_each(self.models, "forward", args, kwargs)

    def forward_i(self, i: int, *args: Any, **kwargs: Any) -> Any:
        return self.models[i].forward(*args, **kwargs)

    def likelihood_i(self, i: int, *args: Any, **kwargs: Any) -> Any:
        return self.likelihood.likelihoods[i](*args, **kwargs)

    def get_fantasy_model(self, inputs: Sequence[Any], targets: Sequence[Tensor], **kwargs: Any) -> Self:
        """Condition each member on further observations.

        Args:
            inputs: ``[..., k, d]`` for each member.
            targets: ``[..., k]`` for each member.
            **kwargs: For the members' own method.

        Returns:
            A list of the same class, of the members' fantasy models.
        """
        return type(self)(*for_each(self.models, "get_fantasy_model", list(zip(inputs, targets, strict=True)), kwargs))


def shares_parameters(model_list: IndependentModelList) -> bool:
    """Whether any parameter belongs to two members, so that they cannot be fitted one at a time."""
    return len({*model_list.parameters()}) < sum(len({*member.parameters()}) for member in model_list.models)


def _call_each(model_list: IndependentModelList, /, *args: Any, **kwargs: Any) -> list[Any]:
    return for_each(model_list.models, "__call__", args, kwargs)
