"""The cross-covariance K(test, train), from the separate expressions K(train, train) and K(test, test).

A model builds the same expression for any points, so the two have the same leaves in the same order. Each training
leaf is reduced to an `Anchor`, and the test leaf in its position is paired with that.
"""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from covary.covariance.base import Covariance
from covary.covariance.leaf import Leaf


class Anchor(NamedTuple):
    """What a posterior stores of one leaf over the training points."""

    kind: str
    """Only leaves of the same kind pair."""
    inputs: Tensor | None = None
    """The features ``[..., n, d]`` of the training points."""
    center: Tensor | None = None
    """A precomputed tensor: the `expansion_center` of a `Radial` leaf, or the whitening matrix of a `Nystrom` one."""


class NotPairable(Exception):
    """The covariance between two sets of points cannot be computed from their separate expressions."""


class Pairable(Leaf):
    """A leaf that can be paired with the same leaf over other points. Either method may raise `NotPairable`."""

    @abstractmethod
    def anchor(self) -> Anchor:
        """What to store of this leaf, when its points are the training points."""

    @abstractmethod
    def cross_with(self, anchor: Anchor) -> Covariance:
        """The covariance of this leaf's points, as rows, with the anchor's points, as columns."""

    def with_anchor(self, anchor: Anchor) -> Leaf:
        """The same matrix, reusing what the anchor holds that is costly or cannot be captured in a graph."""
        return self


def anchors_of(training: Covariance) -> list[Anchor]:
    """One anchor for each leaf of the prior covariance of the training points. It may raise `NotPairable`."""
    return [_pairable(leaf).anchor() for leaf in training.leaves()]


def pair(test: Covariance, anchors: Sequence[Anchor]) -> tuple[Covariance, Covariance]:
    """K(test, test) ``[..., m, m]`` and K(test, train) ``[..., m, n]``. It may raise `NotPairable`."""
    if len([_pairable(leaf) for leaf in test.leaves()]) != len(anchors):
        raise NotPairable
    remaining = iter([*anchors, *anchors])
    test = test.map_leaves(lambda leaf: leaf.with_anchor(next(remaining)))  # type: ignore[attr-defined]
    return test, test.map_leaves(lambda leaf: leaf.cross_with(next(remaining)))  # type: ignore[attr-defined]


def _pairable(leaf: Leaf) -> Pairable:
    if not isinstance(leaf, Pairable):
        raise NotPairable
    return leaf
