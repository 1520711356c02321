"""Exact inference for structured kernel interpolation (SKI), ``W Kuu W^T + diag(d)``, in time linear in n.

W is the sparse n x M interpolation matrix. This is the Woodbury identity in the space of the M grid nodes: with
``Kuu = F F^T`` at its numerical rank r, and ``G = W^T d^-1 W``, the only matrix factorized is ``I + F^T G F = L L^T``.
Given the data, the nodes have the covariance ``Z Z^T`` with ``Z = F L^-T``.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import reduce
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from covary import linalg
from covary._runtime import sizes
from covary._runtime.capture import unwrapped
from covary._runtime.checks import require_finite
from covary._runtime.tensors import arange_like, feature_count, float64_device
from covary.covariance import Covariance
from covary.covariance.interpolation import (
    Axis,
    factor_matrix,
    sampled_matmul,
    sparse_matmul,
    sparse_transposed_matmul,
)
from covary.covariance.nodal import Nodal
from covary.solvers.implicit.inverse import Inverse
from covary.solvers.implicit.solver import Implicit, ImplicitSolver
from covary.solvers.members import batch_indices, batch_member
from covary.solvers.protocol import Conditional

_ROUNDING = 2e-15  # relative to the largest, a variance below this is rounding
_NOISE_RANGE = 1e10  # beyond this, the quietest points round the others out of G

Member = tuple[int, ...]


def _root(factor: Tensor, max_rank: int) -> Tensor | None:
    """``F [m, r]`` with ``F F^T = factor``; or None if that is indefinite, or needs more columns than allowed."""
    size = feature_count(factor)
    if size <= sizes.NODES_EIGEN_SIZE or len(factor) == size:
        spectrum, basis = torch.linalg.eigh(factor_matrix(factor))
        kept = (spectrum > _ROUNDING * spectrum[-1]) | (arange_like(spectrum) == size - 1)
        return None if spectrum[0] < -1e-6 * spectrum[-1] else basis[:, kept] * spectrum[kept].clamp_min(0).sqrt()
    # Pivoted Cholesky stops at the numerical rank. It is skipped if the first 32 nodes show a rough kernel's full rank.
    row, scale = factor[0], float(factor[0, 0])
    corner, failed = torch.linalg.cholesky_ex(factor_matrix(factor[:, :32]))
    if failed or corner[-1, -1] ** 2 < 1e-12 * scale:
        mirrored, remaining = torch.cat([row[1:].flip(0), row]), torch.full_like(row, scale)
        rows = row.new_empty(min(max_rank, size), size)
        for rank in range(len(rows)):
            pivot = int(remaining.argmax())
            largest = float(remaining[pivot])
            if rank and largest <= 10 * _ROUNDING * scale:
                return None if remaining.min() < -1e-6 * scale else rows[:rank].T.clone()
            if largest <= 0:
                return None
            column = torch.addmv(mirrored[size - 1 - pivot :][:size], rows[:rank].T, rows[:rank, pivot], alpha=-1)
            rows[rank] = column.div_(math.sqrt(largest))
            remaining.addcmul_(column, column, value=-1)
    if size > max_rank:
        return None
    whole, failed = torch.linalg.cholesky_ex(factor_matrix(factor))
    return _root(factor_matrix(factor), max_rank) if failed else whole


class _Block(NamedTuple):
    """A term's root: chosen columns of the Kronecker product of its axes' roots."""

    roots: list[Tensor]
    columns: list[Tensor]

    @classmethod
    def of(cls, factors: list[Tensor], max_rank: int) -> _Block | None:
        block, variances = cls([], []), factors[0].new_ones(1)
        for factor in factors:
            root = _root(factor, max_rank)
            if root is None:
                return None
            variances = variances.unsqueeze(-1) * root.square().sum(0)
            old, new = (variances >= _ROUNDING * variances.max()).nonzero().unbind(-1)
            block, variances = cls([*block.roots, root], [*(c[old] for c in block.columns), new]), variances[old, new]
        return block

    def dense(self) -> Tensor:
        chosen = [root[:, columns] for root, columns in zip(self.roots, self.columns, strict=True)]
        return reduce(lambda a, b: (a.unsqueeze(1) * b).flatten(0, 1), chosen)


def _gram_costs(count: int, width: int, size: int, rank: int) -> tuple[float, float]:
    """The costs of ``G F``, point by point and by forming G, in units of a matrix product's operations."""
    return (
        40 * count * width * rank,
        3 * size**2 * rank + 300 * count * width**2 if size**2 <= sizes.NODES_MAX_ENTRIES else math.inf,
    )


class _Fit(NamedTuple):
    node_root: Tensor
    """Z, a root of the nodes' posterior covariance."""
    inverse: Tensor
    """``L^-1``."""
    half_logdet: Tensor
    """Of L."""
    gram_root: Tensor
    """``G Z``, if the gradient is wanted."""
    variance_slopes: Tensor
    """Half the gradient of each point's posterior variance with respect to its ``[n, k]`` weights, likewise."""


def _fit(root: Tensor, index: Tensor, weight: Tensor, noise: Tensor, with_gradient: bool) -> _Fit:
    """One member of the batch, whose ``noise`` is a column."""
    (count, width), (size, rank), scaled = index.shape, root.shape, weight / noise
    by_points, by_nodes = _gram_costs(count, width, size, rank)
    entries = sizes.block_entries(sizes.NODES_BLOCK_ENTRIES, root.device)
    step = max(entries // width**2, 1) if by_nodes < by_points else max(entries // rank, size)
    blocks = list(zip(index.split(step), weight.split(step), scaled.split(step), strict=True))

    def pairs(nodes: Tensor) -> Tensor:
        return (nodes.unsqueeze(-1) * size + nodes.unsqueeze(-2)).flatten()

    if by_nodes < by_points:
        gram = root.new_zeros(size * size)
        for nodes, weights, scaled_weights in blocks:
            gram.index_add_(0, pairs(nodes), (weights.unsqueeze(-1) * scaled_weights.unsqueeze(-2)).flatten())
        gram_root = gram.view(size, size) @ root
    else:
        gram_root = reduce(
            Tensor.add_,
            (
                sparse_transposed_matmul(i, scaled_weights, sparse_matmul(i, w, root), size)
                for i, w, scaled_weights in blocks
            ),
        )
    precision = root.T @ gram_root
    precision.diagonal().add_(1)
    factor = linalg.cholesky(precision)
    node_root, half_logdet = linalg.solve_lower(factor, root.T).T.contiguous(), factor.diagonal().log().sum()
    inverse = linalg.invert_lower_(factor.clone(memory_format=torch.contiguous_format))
    if not with_gradient:
        return _Fit(node_root, inverse, half_logdet, root[:, :0], weight[:, :0])
    if by_nodes < by_points:
        joint = (node_root @ node_root.T).flatten()
        variance_slopes = [
            (joint.index_select(0, pairs(i)).view(-1, width, width) * w.unsqueeze(-2)).sum(-1) for i, w, _ in blocks
        ]
    else:
        variance_slopes = [sampled_matmul(i, sparse_matmul(i, w, node_root), node_root) for i, w, _ in blocks]
    return _Fit(node_root, inverse, half_logdet, linalg.solve_lower(factor, gram_root.T).T, torch.cat(variance_slopes))


class _Woodbury(Inverse):
    """``K^-1 b = (b - W Z Z^T W^T d^-1 b) / d``, with W stored as the ``index`` and ``weight`` of its nonzeros."""

    index: Tensor
    weight: Tensor
    noise: Tensor
    node_root: Tensor

    def means(self, rhs: Tensor) -> Tensor:
        """The posterior mean of the nodes, had ``rhs`` been observed."""
        return self.node_root @ (
            self.node_root.mT
            @ sparse_transposed_matmul(self.index, self.weight, rhs / self.noise, self.node_root.shape[-2])
        )

    def forward(self, covariance: Covariance, rhs: Tensor) -> Tensor:
        return (rhs - sparse_matmul(self.index, self.weight, self.means(rhs))) / self.noise


@dataclass(frozen=True, eq=False)
class GridWoodbury(ImplicitSolver):
    """It serves only the covariance that it was made for: `within_budget` had to compute F, and it keeps that."""

    blocks: dict[Member, list[_Block]]

    @classmethod
    def within_budget(cls, covariance: Covariance, budget: float) -> GridWoodbury | None:
        """The solver for this covariance, if it applies, fits in memory, and needs at most ``budget`` operations."""
        if budget <= sizes.NODES_SETUP_COST:
            return None
        with torch.no_grad():
            nodal = Nodal.of(covariance.to(float64_device(covariance.device), torch.float64))
            if nodal is None or nodal.noise is None:
                return None
            count, width, size = covariance.shape[-1], nodal.width, nodal.size
            max_rank = int(min(sizes.NODES_MAX_ENTRIES // size, math.sqrt(budget / (4 * size))))
            noise = nodal.noise
            if (
                not max_rank
                or width > sizes.NODES_MAX_WIDTH
                or not unwrapped(noise.amin(-1) * _NOISE_RANGE > noise.amax(-1)).all()
            ):
                return None
            factors = [axis.factor for term in nodal.terms for axis in term]
            require_finite(
                {f"The grid's covariance, factor {i},": f for i, f in enumerate(factors)}, "Check the kernel."
            )
            blocks = {}
            for member in batch_indices(covariance.batch_shape):
                found = [
                    _Block.of([batch_member(axis.factor, member, 2) for axis in term], max_rank) for term in nodal.terms
                ]
                if any(block is None for block in found):
                    return None
                blocks[member] = [block for block in found if block is not None]
                rank = sum(len(block.columns[0]) for block in blocks[member])
                if rank > max_rank or 4 * size * rank**2 + min(_gram_costs(count, width, size, rank)) > budget:
                    return None
        return cls(blocks) if blocks else None

    def _fitted(self, covariance: Covariance, with_gradient: bool) -> tuple[Nodal, Tensor, Tensor, Tensor, _Fit]:
        nodal = Nodal.of(covariance)
        assert nodal is not None and nodal.noise is not None
        (index, weight), noise, fits = nodal.weights(), nodal.noise.unsqueeze(-1), []
        with torch.no_grad():
            for member, blocks in self.blocks.items():
                roots = [block.dense() for block in blocks]
                root = torch.block_diag(*roots) if len(roots) > 1 else roots[0]
                own_index, own_weight, own_noise = (batch_member(t, member, 2) for t in (index, weight, noise))
                fits.append(_fit(root, own_index, own_weight, own_noise, with_gradient))
        fit = _Fit(*(_stacked(parts, covariance.batch_shape) for parts in zip(*fits, strict=True)))
        return nodal, index, weight, noise, fit

    def _density(self, covariance: Covariance, column: Tensor, with_gradient: bool) -> tuple[Tensor, Tensor | None]:
        nodal, index, weight, noise, fit = self._fitted(covariance, with_gradient)
        with torch.no_grad():
            whitened = fit.node_root.mT @ sparse_transposed_matmul(index, weight, column / noise, nodal.size)
            means, coefficients = fit.node_root @ whitened, fit.inverse.mT @ whitened
        misfit = column - sparse_matmul(index, weight, means)
        in_points = -0.5 * (misfit.square() / noise + torch.log(2 * math.pi * noise)).sum((-2, -1))
        with torch.no_grad():
            node_alpha = sparse_transposed_matmul(index, weight, misfit / noise, nodal.size)
            # Two sums of squares, where the textbook form is a difference of large numbers.
            value = in_points - 0.5 * coefficients.square().sum((-2, -1)) - fit.half_logdet
        if not with_gradient:
            return value, None
        # Weights and noise get the gradient of the expected log likelihood. Kuu gets (a a^T - W^T K^-1 W) / 2, where
        # a is ``node_alpha`` and W^T K^-1 W = G - G Z Z^T G.
        variances = ((2 * weight - weight.detach()) * fit.variance_slopes).sum(-1, keepdim=True)
        fixed_weights = [[Axis(axis.nodes, axis.weight.detach(), axis.factor) for axis in term] for term in nodal.terms]
        prior = reduce(torch.add, [reduce(torch.mul, map(Axis.diagonal, term)) for term in fixed_weights]).unsqueeze(-1)
        in_nodes = sum((side * nodal.times(side)).sum((-2, -1)) for side in (node_alpha, fit.gram_root))
        return value, in_points + 0.5 * (in_nodes - (variances / noise + prior / noise.detach()).sum((-2, -1)))

    def _condition(self, covariance: Covariance, column: Tensor, like: Tensor) -> Conditional:
        with torch.no_grad():
            _, index, weight, noise, fit = self._fitted(covariance, with_gradient=False)
            inverse = _Woodbury(index=index, weight=weight, noise=noise, node_root=fit.node_root)
            means = inverse.means(column)
        return Implicit(covariance, column, inverse, node_root=fit.node_root, means=means)


def _stacked(parts: tuple[Tensor, ...], batch: torch.Size) -> Tensor:
    """The members as a batch. Those of a lower rank are padded with zeros."""
    if not batch:
        return parts[0]
    if parts[0].dim():
        rows, columns = max(map(len, parts)), max(map(feature_count, parts))
        parts = tuple(pad(part, (0, columns - feature_count(part), 0, rows - len(part))) for part in parts)
    return torch.stack(parts).unflatten(0, batch)
