"""Checks on the targets of a likelihood that scores each observation separately."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from covary._runtime.capture import capturing, unwrapped
from covary._runtime.checks import DROP_OR_MASK, nan_is_missing, require_finite
from covary.errors import OutOfBoundsError


class Support(NamedTuple):
    """The targets that a likelihood allows: a description, a test, and advice for the error message."""

    description: str
    contains: Callable[[Tensor], Tensor]
    advice: str

    def require(self, targets: Tensor, owner: object) -> None:
        """Raise for a target outside the support. A NaN is left to the policy on missing targets."""
        if capturing():
            return
        found = unwrapped(targets).detach()
        outside = ~(self.contains(found) | found.isnan())
        if not outside.any():
            return
        outside, found = outside.cpu(), found.cpu()
        first = outside.nonzero()[0].tolist() or [0]
        raise OutOfBoundsError(
            f"{type(owner).__name__} needs targets that are {self.description}, but {int(outside.sum())} of "
            f"{found.numel()} are not: the first is {found[outside][0].item():g}, "
            f"at index {first[0] if len(first) == 1 else tuple(first)}.\n{self.advice}"
        )


def class_labels(count: int) -> Support:
    """The support of ``count`` classes, numbered from 0."""
    return Support(
        f"class numbers from 0 to {count - 1}",
        lambda y: (y >= 0) & (y < count) & (y == y.long()),
        "Renumber the labels, for instance with torch.unique(labels, return_inverse=True)[1].",
    )


def observed_entries(targets: Tensor) -> Tensor | None:
    """Which targets are observed, or None for all, when nothing is known of their shape or support."""
    if not isinstance(targets, Tensor) or not targets.is_floating_point():
        return None
    if nan_is_missing():
        return ~targets.isnan()
    # A user's likelihood may give infinity a meaning, as the open end of a censored observation for instance.
    require_finite(
        {"targets": targets.masked_fill(targets.isinf(), 0)},
        DROP_OR_MASK,
    )
    return None


def filled(targets: Tensor, observed: Tensor, fallback: float) -> Tensor:
    """The targets with each gap filled by the smallest observed one, which is in the support whatever that is."""
    if not targets.is_floating_point() or not targets.numel():
        return targets
    smallest = targets.detach().masked_fill(~observed, torch.inf).min()
    return torch.where(observed, targets, smallest.masked_fill(smallest.isinf(), fallback))
