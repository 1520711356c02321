"""One likelihood for each model of a list."""

from collections.abc import Sequence
from typing import Any

import torch

from covary._runtime.overrides import call_with_hooks
from covary.errors import ShapeError
from covary.likelihoods.base import Likelihood


def for_each(
    members: Sequence[Any] | torch.nn.ModuleList, method: str, args: Sequence[Any], kwargs: dict[str, Any]
) -> list[Any]:
    """Call each member's method with its own argument, or tuple of them, and its own entry of any ``noise=``."""
    if len(args) != len(members):
        raise ShapeError(f"Expected one argument for each of the {len(members)} members of the list, not {len(args)}.")
    if kwargs.get("noise") is not None and len(kwargs["noise"]) != len(members):
        raise ShapeError(
            f"noise= needs an entry, or None, for each of the {len(members)} members, not {len(kwargs['noise'])}."
        )
    results = []
    for i, (member, own) in enumerate(zip(members, args, strict=True)):
        noise = {"noise": kwargs["noise"][i]} if kwargs.get("noise") is not None else {}
        results.append(getattr(member, method)(*(own if isinstance(own, tuple | list) else (own,)), **(kwargs | noise)))
    return results


class LikelihoodList(Likelihood):
    """One likelihood for each model of an `IndependentModelList`.

    A call takes one argument, or tuple of arguments, for each member, and returns a list.

    Args:
        *likelihoods: The members, in the order of the models.
    """

    def __init__(self, *likelihoods: Likelihood) -> None:
        super().__init__()
        self.likelihoods = torch.nn.ModuleList(likelihoods)

    def __call__(self, *args: Any, **kwargs: Any) -> list[Any]:
        def call_each(*args: Any, **kwargs: Any) -> list[Any]:
            return for_each(self.likelihoods, "__call__", args, kwargs)

        return call_with_hooks(self, call_each, *args, **kwargs)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return for_each(self.likelihoods, "forward", args, kwargs)

    def expected_log_prob(self, *args: Any, **kwargs: Any) -> Any:
        return for_each(self.likelihoods, "expected_log_prob", args, kwargs)
