"""The metric for the neighbor search: Euclidean distance between the kernels' features, in their lengthscales."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from covary._runtime.checks import require_finite
from covary.covariance import Covariance, Formula, Pairs, Pairwise, Radial, Root, Zero, matching

_STEPS = 4  # for each doubling. Weights are rounded, so that training seldom has to search again.
_NEGLIGIBLE = 1e-4  # of the widest feature's range
_SAMPLE = 64


class Metric(NamedTuple):
    """Some ``columns`` of `stacked_features`, and a weight for each, which is about its inverse lengthscale."""

    columns: tuple[int, ...]
    weights: tuple[float, ...]

    @classmethod
    def of(cls, covariance: Covariance) -> Metric:
        leaves = _spatial_leaves(covariance)
        if not leaves:
            raise TypeError("Vecchia needs a kernel that depends on distance. A linear one is exact without a solver.")
        features = stacked_features(covariance).detach().cpu()
        require_finite({"The kernel's input": features}, "Check what forward does to the points before the kernel.")
        squares = torch.cat([_rates(leaf).cpu().double().square() for leaf in leaves]).nan_to_num(0, 0)
        # Terms that see the same feature share one column.
        first: dict[Any, int] = {}
        for j, key in enumerate(features[:: max(len(features) // _SAMPLE, 1)].T.tolist()):
            i = first.setdefault(tuple(key), j)
            if i != j and torch.equal(features[:, i], features[:, j]):
                squares[i], squares[j] = squares[i] + squares[j], 0
        extent = squares.sqrt() * (features.amax(0) - features.amin(0))
        kept = (extent > _NEGLIGIBLE * extent.max()).nonzero().flatten()
        if not len(kept):
            return cls((0,), (1.0,))
        steps = (_STEPS / 2 * (squares[kept] / squares[kept].max()).log2()).round()
        return cls(tuple(kept.tolist()), tuple((2 ** (steps / _STEPS)).tolist()))

    def points(self, covariance: Covariance) -> Tensor:
        """The scaled coordinates ``[n, columns]`` of the rows, in float64 on the CPU."""
        features = stacked_features(covariance).detach().cpu()[:, list(self.columns)].double()
        return features * features.new_tensor(self.weights)


def stacked_features(covariance: Covariance) -> Tensor:
    """The features of all leaves that depend on distance, concatenated as ``[n, columns]``."""
    return torch.cat([leaf.left for leaf in _spatial_leaves(covariance)], -1)


def _spatial_leaves(covariance: Covariance) -> list[Pairwise]:
    """The leaves that depend on distance. They are the same in a training covariance and in a test point's."""
    leaves = (leaf for leaf in covariance.leaves() if isinstance(leaf, Pairwise) and not isinstance(leaf, Root | Zero))
    return [leaf for leaf in leaves if not (isinstance(leaf, Formula) and leaf.function in (Pairs.inner, matching))]


@torch.no_grad()
def _rates(leaf: Pairwise) -> Tensor:
    """For each feature, an estimate of its inverse lengthscale."""
    if isinstance(leaf, Radial):
        return leaf.parameters[0].reciprocal().expand_as(leaf.left[:1])[0]
    # Move one feature at a time to its next value in a sample, and see how much correlation that costs.
    here = leaf.left[:: max(len(leaf.left) // _SAMPLE, 1)]
    ranked, order = here.sort(0)
    onward = torch.empty_like(here).scatter_(0, order, torch.cat([ranked[1:], ranked[-1:]]))
    rates = []
    for j in range(here.shape[-1]):
        there = here.clone()
        there[:, j] = onward[:, j]
        own, other, shared = (
            leaf.replace(left=a, right=b).diagonal() for a, b in [(here, here), (there, there), (here, there)]
        )
        lost = (2 - 2 * shared / (own * other).sqrt()).nan_to_num(0).clamp_min(0)
        rates.append((lost.sum() / (there - here).square().sum()).sqrt())
    return torch.stack(rates)
