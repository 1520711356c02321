"""Predicting beyond a dynamic grid from sums over its nodes, with no training point.

With ``K = W Kuu W^T + D``, a test point whose covariance with the nodes is k has the mean ``k^T W^T alpha``. Its
variance falls by ``k^T W^T K^-1 W k = k^T (G - G Z Z^T G) k``, where ``G = W^T D^-1 W`` and Z is a root of the
nodes' posterior covariance.
"""

from functools import partial, reduce

import torch
from torch import Tensor

from covary._runtime.tensors import broadcast_shapes, cast, feature_count, promoted, widest_dtype
from covary.covariance import Covariance, Dense, Diagonal
from covary.covariance.interpolation import Axis, sparse_matmul, sparse_transposed_matmul
from covary.covariance.nodal import Nodal
from covary.solvers.implicit.inverse import StoredInverse
from covary.solvers.implicit.solver import Implicit, Solved
from covary.solvers.protocol import Conditional


class Continued(Conditional):
    """The ``tables`` of a grid, and what continues them to a longer one.

    Args:
        tables: The posterior at the nodes.
        nodal: The training covariance, in float64.
        alpha: ``K^-1 r``, ``[..., n, 1]``.
    """

    node_alpha: Tensor
    gram_index: Tensor
    gram_weight: Tensor

    def __init__(self, tables: Implicit, nodal: Nodal, alpha: Tensor) -> None:
        super().__init__()
        self.tables, self.traits = tables, tables.traits
        self.register_buffer("node_alpha", sparse_transposed_matmul(*nodal.weights(), alpha, nodal.size))
        if tables.node_root is not None:
            for name, tensor in zip(("gram_index", "gram_weight"), _gram(nodal), strict=True):
                self.register_buffer(name, tensor)

    def predict(self, prior: Covariance, cross: Covariance) -> tuple[Tensor, Covariance]:
        nodal, layout = Nodal.of(prior), self.tables.layout
        assert nodal is not None and layout is not None
        if nodal.layout == layout:
            return self.tables.predict(prior, cross)
        dtype, wide = widest_dtype(prior.dtype, cross.dtype), prior.to(self.node_alpha)
        with_nodes = cast(_with_nodes(Nodal.of(wide) or nodal, layout), self.node_alpha.dtype)
        shift = cast((with_nodes @ self.node_alpha).squeeze(-1), dtype)
        if self.tables.node_root is None:
            return shift, prior
        nodes = Diagonal(torch.ones_like(self.node_alpha).squeeze(-1))
        precision = StoredInverse(partial(self._precision_times, self.tables.node_root))
        return shift, Solved(wide, Dense(with_nodes), nodes, precision, dtype)

    def _precision_times(self, node_root: Tensor, rhs: Tensor) -> Tensor:
        weighted = sparse_matmul(self.gram_index, self.gram_weight, rhs)
        return weighted - sparse_matmul(self.gram_index, self.gram_weight, node_root @ (node_root.mT @ weighted))


def _gram(nodal: Nodal) -> tuple[Tensor, Tensor]:
    """G, as the index and the weight ``[..., M, k]`` of each row's nonzeros."""
    from scipy.sparse import csr_array  # slow to import

    assert nodal.noise is not None
    index, weight = nodal.weights()
    index, weight = torch.broadcast_tensors(index, weight * nodal.noise.rsqrt().unsqueeze(-1))
    batch, (count, width), size = index.shape[:-2], index.shape[-2:], nodal.size
    # The members of the batch are the blocks of one matrix.
    nodes = index.cpu().reshape(-1, count * width) + size * torch.arange(batch.numel(), device="cpu").unsqueeze(-1)
    starts = torch.arange(0, nodes.numel() + 1, width, device="cpu")
    parts = [part.detach().cpu().flatten().numpy() for part in (weight, nodes, starts)]
    scaled = csr_array(tuple(parts), shape=(batch.numel() * count, batch.numel() * size))
    gram = (scaled.T @ scaled).tocsr()
    lengths = torch.from_numpy(gram.indptr).diff().to(index.device)
    filled = torch.arange(int(lengths.max()), device=index.device) < lengths.unsqueeze(-1)
    columns, values = index.new_zeros(filled.shape), weight.new_zeros(filled.shape)
    columns[filled], values[filled] = index.new_tensor(gram.indices) % size, weight.new_tensor(gram.data)
    return columns.view(*batch, size, -1), values.view(*batch, size, -1)


def _with_nodes(nodal: Nodal, layout: list[list[int]]) -> Tensor:
    """The points' covariance ``[..., m, M]`` with the nodes of ``layout``, which are the middle of their own grid."""

    def outer(first: Tensor, second: Tensor) -> Tensor:
        return (first.unsqueeze(-1) * second.unsqueeze(-2)).flatten(-2)

    terms = [reduce(outer, map(_along, term, counts)) for term, counts in zip(nodal.terms, layout, strict=True)]
    rows = broadcast_shapes(*[term.shape[:-1] for term in terms])
    return torch.cat([term.expand(*rows, -1) for term in terms], -1)


def _along(axis: Axis, count: int) -> Tensor:
    """``W factor`` at the middle ``count`` nodes of one axis, ``[..., m, count]``."""
    weight, factor = promoted(axis.weight, axis.factor)
    if factor.shape[-2] > 1:
        return weight @ factor
    middle = torch.arange(count, device=factor.device) + (feature_count(factor) - count) // 2
    rows = broadcast_shapes(axis.nodes.shape[:-1], weight.shape[:-1], factor.shape[:-1])
    lags = ((nodes.unsqueeze(-1) - middle).abs().expand(*rows, -1) for nodes in axis.nodes.long().unbind(-1))
    entries = (factor.expand(*rows, -1).gather(-1, lag) for lag in lags)
    return reduce(torch.add, map(torch.mul, weight.unsqueeze(-1).unbind(-2), entries))
