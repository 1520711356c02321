"""The leaf of a kernel that depends on distance alone."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple, Self

import torch
from torch import Tensor

from covary._runtime.tensors import cast, cast_like
from covary.covariance.distance import Slope, expansion_center, proposed_center, squared_distance
from covary.covariance.pairing import Anchor
from covary.covariance.pairwise import Pairs, Pairwise


class Profile(NamedTuple):
    """A kernel as a function of the squared distance."""

    value: Callable[..., Tensor]
    """From ``r2``, and any further parameters, to ``k``, which is 1 at 0. Rounding can leave ``r2`` just below 0."""
    slope: Slope | None = None
    """The same with its derivative, where there are no further parameters. Autograd steps in without it."""
    rough: bool = False
    """Whether there is a kink at zero."""


class Radial(Pairwise):
    """``profile(|(a - b) / lengthscale|^2, *others)``, where the ``parameters`` are the lengthscale and the others.

    `prepared` chooses the `expansion_center` once, so that all submatrices compute their distances in the same way.
    """

    autograd_copies = 3

    def __init__(self, profile: Profile, left: Tensor, right: Tensor | None, *parameters: Tensor) -> None:
        super().__init__(left, right, *parameters)
        self.profile = profile
        self.has_chosen_center = False
        self.center: Tensor | None = None

    def prepared(self) -> Self:
        if self.has_chosen_center:
            return self
        return self.replace(
            has_chosen_center=True, center=expansion_center(self.column_points, self.parameters[0], self.profile.rough)
        )

    def prepared_without_sync(self, deferred_checks: list[Tensor]) -> Self:
        proposed = (
            None
            if self.has_chosen_center
            else proposed_center(self.column_points, self.parameters[0], self.profile.rough)
        )
        if proposed is None:
            return self.prepared()
        deferred_checks.append(proposed[1])
        return self.replace(has_chosen_center=True, center=proposed[0])

    def _entries(self, pairs: Pairs, *parameters: Tensor) -> Tensor:
        lengthscale, *others = parameters
        if pairs.matched and self.right is None:
            return torch.ones_like(pairs.left[..., :1])
        center = None if pairs.matched else self.prepared().center
        center = None if center is None else cast(center, lengthscale.dtype)
        return squared_distance(
            pairs, lengthscale, center, lambda r2: self.profile.value(r2, *others), self.profile.slope
        )

    def converted_like(self, like: Tensor) -> Self:
        # What suited one dtype may not suit the next.
        return self.map_tensors(lambda tensor: cast_like(tensor, like)).replace(has_chosen_center=False, center=None)

    def anchor(self) -> Anchor:
        return super().anchor()._replace(center=self.prepared().center)

    def cross_with(self, anchor: Anchor) -> Self:
        center = anchor.center
        # The center cancels, so it has no gradient.
        center = center.detach() if center is not None and center.requires_grad else center
        return super().cross_with(anchor).replace(has_chosen_center=True, center=center)
