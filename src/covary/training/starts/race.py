"""The search among local optima: rank candidates by value, climb from a few, then vary the best summit."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from covary.training.optimizers.landscape import Climb, Landscape
from covary.training.starts.proposals import Group, Proposals

_TOLERANCE, _WORTH_VARYING, _REACH, _REACH_PER_ROW = 0.05, 0.5, 25.0, 0.7  # in nats
_FINALISTS_PER_GROUP, _MAX_LEGS, _MAX_ROUNDS = 4, 12, 3
_HOPE = 2  # the legs for which a climb is trusted to keep its pace
_SAME_SUMMIT = 0.7  # in every coordinate


class _Effort(NamedTuple):
    openings: int
    """The climbs from `Proposals.openings`."""
    changes: int
    """The climbs from `Proposals.changes`, in each round."""
    leg: int
    """The steps between decisions on whether a climb goes on."""


_COMPILED, _BY_AUTOGRAD = _Effort(4, 2, 3), _Effort(3, 1, 6)
_COMPILED_WITH_PERIODS = _Effort(7, 4, 3)  # every peak of the periodogram is an optimum


class Race:
    """Climbs from one start after another, and gives up on any climb that will not take the lead.

    Attributes:
        summits: Where the climbs have ended, from best to worst.
    """

    def __init__(self, landscape: Landscape, proposals: Proposals) -> None:
        self.landscape, self.proposals = landscape, proposals
        compiled = _COMPILED_WITH_PERIODS if proposals.periods else _COMPILED
        self.effort = compiled if landscape.is_compiled else _BY_AUTOGRAD
        self.summits: list[Climb] = []

    def run(self) -> list[Climb]:
        """The `summits`, once varying the best of them has stopped paying."""
        self._heat(self.proposals.openings(), self.effort.openings, _REACH + _REACH_PER_ROW * self.landscape.count)
        for _ in range(_MAX_ROUNDS if self.summits else 0):
            best = self.summits[0]
            self._heat(self.proposals.changes(best.vector), self.effort.changes, _REACH)
            if (self.summits[0].value - best.value) * self.landscape.count < _WORTH_VARYING:
                break
        return self.summits

    def _heat(self, groups: list[Group], count: int, reach: float) -> None:
        """Climb from up to ``count`` candidates, unless they are more than ``reach`` nats below the best summit."""
        if self.proposals.has_terms or self.proposals.periods:  # their candidates are too rough to be ruled out so
            reach = math.inf
        places = [entry for group in groups for entry in enumerate(self._ranked(group)[:_FINALISTS_PER_GROUP])]
        places.sort(key=lambda entry: (entry[0], -entry[1].value))  # each group's best comes before any second best
        for _, candidate in places[:count]:
            least = self.summits[0].value - reach / self.landscape.count if self.summits else -math.inf
            if candidate.value > least:
                self._climb(candidate.vector)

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
        return distinct([each.vector for each in (*higher, here)], self.proposals)[-1] is not here.vector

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

    def _heat(self, groups: list[Group], count: int, reach: float) -> None:
        super()._heat(groups, count, math.inf)  # a candidate may suit one member, however badly it suits the rest

    def _is_in_vain(self, here: Climb, pace: float) -> bool:
        return pace * self.landscape.count < _WORTH_VARYING

    def _record(self, summit: Climb) -> None:
        self.summits = self._ranked([each.vector for each in (*self.summits, summit)])[:1]


def distinct(vectors: list[np.ndarray], proposals: Proposals) -> list[np.ndarray]:
    """The vectors that are near no earlier one. How idle an idle part is makes no difference."""
    places = np.stack([proposals.awakened(vector) for vector in vectors]) if vectors else np.zeros((0, 1))
    is_near = np.abs(places[:, None] - places).max(-1) < _SAME_SUMMIT
    return [vector for i, vector in enumerate(vectors) if not is_near[i, :i].any()]
