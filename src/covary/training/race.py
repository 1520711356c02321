"""The search among local optima: rank candidates by value, climb from a few, then vary the best summit."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from covary.training.landscape import Climb, Landscape
from covary.training.proposals import Group, Proposals

_TOLERANCE, _WORTH_VARYING = 0.03, 0.3  # in nats
_FINALISTS_PER_GROUP, _MAX_LEGS, _MAX_ROUNDS = 2, 12, 3
_HOPE = 3  # the legs for which a climb is trusted to keep its pace
_SAME_SUMMIT = 0.7  # in every coordinate


class _Effort(NamedTuple):
    openings: int
    """The climbs from `Proposals.openings`."""
    changes: int
    """The climbs from `Proposals.changes`, in each round."""
    leg: int
    """The steps between decisions on whether a climb goes on."""


_COMPILED, _BY_AUTOGRAD = _Effort(4, 3, 3), _Effort(3, 1, 6)


class Race:
    """Climbs from one start after another, and gives up on any climb that will not take the lead.

    Attributes:
        summits: Where the climbs have ended, from best to worst.
    """

    def __init__(self, landscape: Landscape, proposals: Proposals) -> None:
        self.landscape, self.proposals = landscape, proposals
        self.effort = _COMPILED if landscape.is_compiled else _BY_AUTOGRAD
        self.summits: list[Climb] = []

    def run(self) -> list[Climb]:
        """The `summits`, once varying the best of them has stopped paying."""
        for vector in self._finalists(self.proposals.openings(), self.effort.openings):
            self._climb(vector)
        for _ in range(_MAX_ROUNDS if self.summits else 0):
            best = self.summits[0]
            for vector in self._finalists(self.proposals.changes(best.vector), self.effort.changes):
                self._climb(vector)
            if (self.summits[0].value - best.value) * self.landscape.count < _WORTH_VARYING:
                break
        return self.summits

    def _finalists(self, groups: list[Group], count: int) -> list[np.ndarray]:
        """Up to this many candidates. The best of every group comes before the second best of any."""
        places = [entry for group in groups for entry in enumerate(self._ranked(group)[:_FINALISTS_PER_GROUP])]
        places.sort(key=lambda entry: (entry[0], -entry[1].value))
        return [candidate.vector for _, candidate in places if candidate.value > -math.inf][:count]

    def _ranked(self, group: Group) -> list[Climb]:
        return sorted((Climb(self.landscape.value(each), each, False) for each in group), key=lambda c: -c.value)

    def _climb(self, vector: np.ndarray) -> None:
        here, steps = Climb(-math.inf, vector, False), 0
        while steps < min(_MAX_LEGS * self.effort.leg, self.landscape.max_steps):
            before, steps = here, steps + self.effort.leg
            here = self.landscape.climb(before.vector, self.effort.leg, _TOLERANCE / self.landscape.count)
            if here.converged or here.value == -math.inf or self._is_in_vain(here, here.value - before.value):
                break
        if here.value > -math.inf:
            self._record(here)

    def _is_in_vain(self, here: Climb, pace: float) -> bool:
        """Whether a climb is too slow to catch up with the best, or is about to reach an earlier one's summit."""
        higher = [summit for summit in self.summits if summit.value > here.value]
        if not higher or here.value + _HOPE * pace < higher[0].value:
            return bool(higher)
        at = self.proposals.awakened(here.vector)
        return any(np.abs(self.proposals.awakened(summit.vector) - at).max() < _SAME_SUMMIT for summit in higher)

    def _record(self, summit: Climb) -> None:
        self.summits = sorted([*self.summits, summit], key=lambda each: -each.value)


class BatchRace(Race):
    """The race for a batch of independent GPs. They climb together, and each member keeps what is best for itself.

    Args:
        members: ``[k]``, the member that each coordinate belongs to.
        values: From a vector to the value of each member.
    """

    def __init__(
        self,
        landscape: Landscape,
        proposals: Proposals,
        members: np.ndarray,
        values: Callable[[np.ndarray], np.ndarray],
    ) -> None:
        super().__init__(landscape, proposals)
        self.members, self.values, self.effort = members, values, _BY_AUTOGRAD

    def _ranked(self, group: Group) -> list[Climb]:
        values = np.stack([self.values(each) for each in group])
        order = np.argsort(-values, 0, kind="stable")
        vectors = np.take_along_axis(np.stack(group), order[:, self.members], 0)
        totals = np.take_along_axis(values, order, 0).sum(-1)
        return [Climb(total, vector, False) for total, vector in zip(totals, vectors, strict=True)]

    def _is_in_vain(self, here: Climb, pace: float) -> bool:
        return pace * self.landscape.count < _WORTH_VARYING

    def _record(self, summit: Climb) -> None:
        self.summits = self._ranked([each.vector for each in (*self.summits, summit)])[:1]
