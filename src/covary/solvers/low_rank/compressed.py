"""A dense posterior as weights over features, for a sparse model whose noise the low-rank solver cannot take.

A multitask kernel with missing targets is one such case. The covariance between test and training points is
still ``L R^T``, with features L of the test points and R of the training points. So a prediction needs only
``R^T alpha`` and a root of ``R^T K^-1 R``, and no training row.
"""

from __future__ import annotations

import torch
from torch import Tensor

from covary._runtime.tensors import broadcast_shapes, cast, identity_like, promoted
from covary.covariance import Covariance, Dense, Product, Sum
from covary.covariance.low_rank import has_real_root, rank, split
from covary.covariance.structure import without_scales
from covary.covariance.tasks import Kronecker
from covary.solvers.conditionals.dense import DenseConditional
from covary.solvers.protocol import Conditional, Traits


def compressed(conditional: Conditional, prior: Covariance, observed: Tensor | None) -> Conditional:
    """The conditional without its training points, if the prior has fewer features than rows; else unchanged.

    ``prior`` is the ``[..., n, n]`` training covariance without noise, and ``observed [..., n]`` marks the targets
    that are not missing.
    """
    width = _width(prior) if type(conditional) is DenseConditional and not torch.is_grad_enabled() else None
    if not width or width >= prior.shape[-1]:
        return conditional
    assert isinstance(conditional, DenseConditional)
    features = _features(prior, of_test_points=False)
    features = features if observed is None else features * observed.unsqueeze(-1)
    features = cast(features, conditional.alpha.dtype)
    whitened = torch.cat([panel @ features[..., : panel.shape[-1], :] for panel in conditional.factors], -2)
    root = torch.linalg.qr(whitened, mode="r").R.contiguous()
    return _Compressed(DenseConditional(features.mT @ conditional.alpha, [root], conditional.needs_float64))


class _Compressed(Conditional):
    traits = Traits(needs_points=False)

    def __init__(self, weights: DenseConditional) -> None:
        super().__init__()
        self.weights, self.needs_float64 = weights, weights.needs_float64

    def predict(self, prior: Covariance, cross: Covariance) -> tuple[Tensor, Covariance]:
        return self.weights.predict(prior, Dense(_features(prior, of_test_points=True)))

    def for_mean(self) -> Conditional:
        return _Compressed(self.weights.for_mean())


def _width(node: Covariance) -> int | None:
    """The number of its `_features`, or None if it has none."""
    if (width := rank(node)) is not None:
        return width if has_real_root(node) else None
    if isinstance(node, Kronecker):
        width = None if node.per_task else _width(node.points)
        return None if width is None else width * node.tasks
    if isinstance(node, Sum):
        widths = [_width(part) for part in node.parts]
        return None if None in widths else sum(filter(None, widths))
    kernel, scales = without_scales(node)
    return _width(kernel) if kernel is not None and scales else None


def _has_features(node: Covariance) -> bool:
    """Whether any of it is shared between points, for a node that has a `_width`. It survives capture."""
    if isinstance(node, Kronecker):
        return _has_features(node.points)
    if (width := rank(node)) is not None:
        return width > 0
    assert isinstance(node, Sum | Product)
    return any(map(_has_features, node.parts if isinstance(node, Sum) else node.parts[:1]))


def _features(node: Covariance, of_test_points: bool) -> Tensor:
    """L or R, ``[..., n, width]``. L takes the scales and the task covariances, which then need no root."""
    if rank(node) is not None:
        root = split(node).root
        assert root is not None
        return root
    if isinstance(node, Kronecker):
        points, block = promoted(_features(node.points, of_test_points), node.block.to_dense())
        block = block if of_test_points else identity_like(block)
        return (points[..., :, None, :, None] * block[..., None, :, None, :]).flatten(-2).flatten(-3, -2)
    assert isinstance(node, Sum | Product)
    if isinstance(node, Sum):
        parts = promoted(*(_features(part, of_test_points) for part in node.parts if _has_features(part)))
        rows = broadcast_shapes(*(part.shape[:-1] for part in parts))
        return torch.cat([part.expand(*rows, -1) for part in parts], -1)
    features = _features(node.parts[0], of_test_points)
    for scale in node.parts[1:] if of_test_points else ():
        features = features * scale.compute_dense()
    return features
