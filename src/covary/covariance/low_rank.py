"""Recognizing an expression as ``A A^T + diag(d)``, and computing A and d."""

import math
from functools import reduce
from typing import NamedTuple

import torch
from torch import Tensor

from covary._runtime.capture import unwrapped
from covary._runtime.speculation import read_flag
from covary._runtime.tensors import broadcast_shapes, cast, feature_count, promoted
from covary.covariance.base import Covariance
from covary.covariance.branches import Product, Sum
from covary.covariance.features import Mapped, Nystrom
from covary.covariance.pairwise import Formula, Labeled, Pairs, Root
from covary.covariance.stored import Constant, Diagonal


class Split(NamedTuple):
    """``root [..., n, r]`` and ``diagonal [..., n]``. None stands for zero."""

    root: Tensor | None
    diagonal: Tensor | None


def rank(node: Covariance) -> int | None:
    """The width of the root that `split` gives, or None if it cannot. Nothing is evaluated."""
    if isinstance(node, Sum | Product):
        ranks = []
        for part in node.parts:
            if (found := rank(part)) is None:
                return None
            ranks.append(found)
        return sum(ranks) if isinstance(node, Sum) else math.prod(ranks)
    if isinstance(node, Diagonal | Constant):
        return int(isinstance(node, Constant))
    if isinstance(node, Nystrom) or (isinstance(node, Mapped | Labeled) and node.right is None):
        return node.rank
    if isinstance(node, Root) or (isinstance(node, Formula) and node.function is Pairs.inner):
        return feature_count(node.left) if node.right is None else None
    return None


def has_real_root(node: Covariance) -> bool:
    """Whether no term of an expression with a `rank` is negative. Zero scales fail too: sqrt has no slope there."""
    for leaf in node.leaves():
        scales = [leaf.tensor] if isinstance(leaf, Constant) else leaf.parameters if isinstance(leaf, Formula) else []
        if any(
            read_flag(unwrapped(scale <= 0).any()) for scale in ([leaf.left] if isinstance(leaf, Labeled) else scales)
        ):
            return False
        if isinstance(leaf, Diagonal) and read_flag(unwrapped(leaf.tensor < 0).any()):
            return False
    return True


def split(node: Covariance) -> Split:
    """A and d of an expression that has a `rank`. It can be captured with the number of points left free."""
    if isinstance(node, Sum | Product):
        return reduce(_added if isinstance(node, Sum) else _multiplied, map(split, node.parts))
    if isinstance(node, Diagonal):
        return Split(None, node.tensor)
    if isinstance(node, Constant):
        return Split(node.tensor.sqrt(), None)
    if isinstance(node, Nystrom | Mapped | Labeled):
        return Split(node.feature_matrix(), node.diagonal_correction() if isinstance(node, Nystrom) else None)
    assert isinstance(node, Root | Formula)
    return Split(reduce(torch.mul, map(torch.sqrt, node.parameters), cast(node.left, node.dtype)), None)


def _total(*terms: Tensor | None) -> Tensor | None:
    present = [term for term in terms if term is not None]
    return reduce(torch.add, present) if present else None


def _added(a: Split, b: Split) -> Split:
    root = a.root if b.root is None else b.root
    if a.root is not None and b.root is not None:
        rows = broadcast_shapes(a.root.shape[:-1], b.root.shape[:-1])
        root = torch.cat([side.expand(*rows, -1) for side in promoted(a.root, b.root)], -1)
    return Split(root, _total(a.diagonal, b.diagonal))


def _multiplied(a: Split, b: Split) -> Split:
    def times(diagonal: Tensor | None, other: Split) -> Tensor | None:
        if diagonal is None:
            return None
        whole = _total(None if other.root is None else (other.root * other.root).sum(-1), other.diagonal)
        return None if whole is None else diagonal * whole

    root = None if a.root is None or b.root is None else (a.root.unsqueeze(-1) * b.root.unsqueeze(-2)).flatten(-2)
    return Split(root, _total(times(a.diagonal, b), times(b.diagonal, Split(a.root, None))))
