"""Local kriging: each test point is predicted from its nearest observations, by a search and one small solve."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from covary import linalg
from covary._runtime import sizes
from covary._runtime.capture import capturing, needs_plain_autograd, static_shape, unwrapped
from covary._runtime.tensors import broadcast_shapes, cast, widest_dtype
from covary.covariance import Covariance, KernelCall, LazyJoint, Pairs, Pairwise, map_blocks, squared_distance
from covary.covariance.nodal import noise_of
from covary.errors import ExportError
from covary.linalg import NeighborIndex
from covary.solvers.conditionals.buffers import register_covariance, stored_covariance
from covary.solvers.members import batch_indices, batch_member
from covary.solvers.protocol import Conditional, Traits
from covary.solvers.vecchia.fused import Fused
from covary.solvers.vecchia.gathering import (
    block_size,
    blocks_among,
    detached_for_search,
    member_of,
    observed_rows,
    require_batch_support,
    rows_between,
)
from covary.solvers.vecchia.metric import Metric, stacked_features
from covary.solvers.vecchia.ordering import untied

_FAR = 1e100  # where a squared distance overflows, the tree finds no neighbour


class NeighborConditional(Conditional):
    """One `_Neighborhoods` for each member of a batch, since each has its own metric. It holds float64."""

    traits = Traits(quick_in_a_graph=False, sketchable=False)

    def __init__(self, covariance: Covariance, column: Tensor, count: int) -> None:
        super().__init__()
        self.batch = broadcast_shapes(covariance.batch_shape, column.shape[:-2])
        each = (
            _Neighborhoods(member_of(covariance, i), batch_member(column, i, 2), count)
            for i in batch_indices(self.batch)
        )
        self.members: Any = torch.nn.ModuleList(each)
        noise, rounding = noise_of(covariance), torch.finfo(torch.float32).eps * covariance.diagonal()
        self.needs_float64 = noise is None or bool(unwrapped(rounding > 1e-3 * noise).any())

    def predict(self, prior: Covariance, cross: Covariance) -> tuple[Tensor, Covariance]:
        dtype, like = widest_dtype(prior.dtype, cross.dtype), self.members[0].column
        prior, cross, shape = prior.to(like), cross.to(like), cross.shape
        shape = torch.Size((*broadcast_shapes(shape[:-2], self.batch), shape[-2]))
        free = len(shape) - 1 - len(self.batch)
        if not capturing() and shape[free:-1] != self.batch:  # the test points fill out a dimension of size one
            found = [self._member(i).moments(member_of(cross, i)) for i in batch_indices(shape[:-1])]
            shift, explained = torch.stack(found, 1).reshape(2, *shape).unbind()
        else:
            found = [
                part.moments(_flattened(cross, shape, i))
                for part, i in zip(self.members, batch_indices(self.batch), strict=True)
            ]
            stacked = torch.stack([each.reshape(2, *shape[:free], shape[-1]) for each in found], -2)
            shift, explained = stacked.reshape(2, *shape).unbind()
        variance = cast(prior.compute_diagonal() - explained, dtype)
        return cast(shift, dtype), LazyJoint(variance, partial(self._joint, prior, cross, shape))

    def _member(self, position: tuple[int, ...]) -> Any:
        numbers = torch.arange(len(self.members), device="cpu").view(self.batch)
        return self.members[int(batch_member(numbers, position, 0))]

    def _joint(self, prior: Covariance, cross: Covariance, shape: torch.Size) -> Tensor:
        if capturing():
            raise ExportError("A Vecchia model exports its variances, but no joint covariance. Leave covariance out.")
        found = [self._member(i).explained(member_of(cross, i)) for i in batch_indices(shape[:-1])]
        return prior.to_dense() - torch.stack(found).reshape(*shape, shape[-1])


def _flattened(cross: Covariance, shape: torch.Size, position: tuple[int, ...]) -> Covariance:
    """The rows for one member of the model's batch, with any further batches of test points as more rows."""

    def of_leaf(leaf: Covariance) -> Covariance:
        if not isinstance(leaf, Pairwise):
            return member_of(leaf, position)
        own: Any = (..., *position, slice(None), slice(None))
        left = leaf.left.expand(*shape, -1)[own].flatten(0, -2)
        right = leaf.column_points[(0,) * max(leaf.column_points.dim() - 2 - len(position), 0)]
        shared = (
            leaf.parameters
            if isinstance(leaf, KernelCall)
            else tuple(batch_member(p, position, 2) for p in leaf.parameters)
        )
        return leaf.replace(left=left, right=batch_member(right, position, 2), parameters=shared)

    return cross if len(shape) == 1 else cross.map_leaves(of_leaf)


class _Neighborhoods(torch.nn.Module):
    """The training covariance and residual, and the scaled coordinates (``places``) that the search runs over."""

    column: Tensor
    rows: Tensor
    places: Tensor
    center: Tensor
    weights: Tensor

    def __init__(self, covariance: Covariance, column: Tensor, count: int) -> None:
        super().__init__()
        with detached_for_search(covariance) as plain:
            require_batch_support(plain)
            metric, rows = Metric.of(plain), observed_rows(plain)
            points, self.count = metric.points(plain)[rows], min(count, len(rows))
            places = untied(points)
        self.register_buffer("rows", rows.to(column.device))
        weights, self.columns = points.new_tensor(metric.weights), list(metric.columns)
        kept = {"column": column, "places": places, "center": points.mean(0) / weights, "weights": weights}
        for name, tensor in kept.items():
            self.register_buffer(name, tensor.to(column).clone())
        self.template = register_covariance(self, covariance)
        self._search: tuple[Tensor, NeighborIndex] | None = None

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_search": None}

    def _training(self) -> Covariance:
        return stored_covariance(self, self.template).to(self.column)

    def _neighbors(self, cross: Covariance) -> Tensor:
        features = stacked_features(cross).detach()
        queries = (torch.stack([features[:, j] for j in self.columns], -1) - self.center) * self.weights
        if needs_plain_autograd():
            distances = squared_distance(Pairs(queries, self.places, False), torch.ones_like(self.weights[None]), None)
            return self.rows[distances.neg().topk(self.count).indices]
        if self._search is None or self._search[0] is not self.places:
            self._search = self.places, NeighborIndex(self.places.cpu().double())
        # What is not finite is refused once it has reached the mean.
        found = self._search[1].query(queries.cpu().double().nan_to_num(0).clamp(-_FAR, _FAR), self.count)
        return self.rows[found.to(queries.device)]

    def moments(self, cross: Covariance) -> Tensor:
        """``[2, m]``: each row's shift of the mean, and the variance that its neighbours explain."""
        training = self._training()
        size = len(training.tensors())

        def gathered(rows: slice, column: Tensor, tensors: Sequence[Tensor]) -> tuple[Covariance, Tensor, Tensor]:
            part = cross.with_tensors(tensors[size:])
            part = part if capturing() else part.submatrix(rows, slice(None))
            index = self._neighbors(part)
            sides = torch.cat([column[index], rows_between(part, slice(None), index).unsqueeze(-1)], -1)
            return training.with_tensors(tensors[:size]), index, sides

        def block(rows: slice, column: Tensor, *tensors: Tensor) -> Tensor:
            covariance, index, sides = gathered(rows, column, tensors)
            return _quadratic(blocks_among(covariance, index).to_dense(), sides).transpose(0, 1)

        tensors, step = [self.column, *training.tensors(), *cross.tensors()], block_size(self.count, cross.device)
        if capturing() or cross.shape[-2] <= step:
            return block(slice(None), *tensors)

        def by_torch(*tensors: Tensor) -> Tensor:
            return map_blocks(block, tensors, cross.shape[-2], step, dim=-1)

        if Fused.of(training, self.count) is None:
            return by_torch(*tensors)
        return _Kriging.apply((by_torch, gathered, cross.shape[-2], self.count), *tensors)

    def explained(self, cross: Covariance) -> Tensor:
        """``[m, m]``: the prior covariance minus the covariance of the predictions' errors."""
        training, index = self._training(), self._neighbors(cross)
        steps = torch.arange(len(index), device=index.device).split(block_size(self.count, index.device))
        weights = [
            linalg.solve_factored(
                linalg.cholesky(blocks_among(training, index[rows]).to_dense()),
                rows_between(cross, rows, index[rows]).unsqueeze(-1),
            )
            for rows in steps
        ]
        used, places = index.unique(return_inverse=True)
        all_weights = self.column.new_zeros(len(index), len(used)).scatter(-1, places, torch.cat(weights).squeeze(-1)).T
        shared = cross.submatrix(slice(None), used).matmul(all_weights)
        return shared + shared.T - all_weights.T @ blocks_among(training, used).matmul(all_weights)


class _Kriging(linalg.ClosedForm):
    """`_Neighborhoods.moments` by the compiled pass. A gradient computes them again by torch, as `map_blocks` does."""

    @staticmethod
    def reference(fixed: Any, *tensors: Tensor) -> Tensor:
        return fixed[0](*tensors)

    @staticmethod
    def forward(ctx: Any, fixed: Any, *tensors: Tensor) -> Tensor:
        by_torch, gathered, count, neighbors = fixed
        found, step = tensors[0].new_empty(2, count), max(sizes.VECCHIA_KRIGING_POINTS // neighbors, 1)
        for rows in (slice(start, start + step) for start in range(0, count, step)):
            covariance, index, sides = gathered(rows, tensors[0], tensors[1:])
            fused: Any = Fused.of(blocks_among(covariance, index.flatten()), 0)
            found[:, rows] = fused.krige(sides).T
        return found if found.isfinite().all() else by_torch(*tensors)  # which adds jitter, or names the cause

    @staticmethod
    def backward(ctx: Any, upstream: Tensor, inputs: Sequence[Tensor], saved: Sequence[Tensor]) -> Any:
        return NotImplemented


def _quadratic(matrix: Tensor, sides: Tensor) -> Tensor:
    """``[b, 2]``: ``k^T K^-1 [r, k]``, for ``matrix [b, m, m]`` and ``sides [b, m, 2]``."""
    if not capturing():
        whitened = linalg.solve_lower(linalg.cholesky(matrix), sides)
        return (whitened * whitened[..., 1:]).sum(-2)
    # No factorization reaches ONNX, so eliminate one neighbour at a time. Exporting takes long for each operation, and
    # longest for slices: with the test points last, a step needs seven, and rows that are done go only now and then.
    last = torch.cat([sides[..., 1:].transpose(-1, -2), torch.zeros_like(sides[:, :1])], -1)
    rest, count = torch.cat([torch.cat([matrix, sides], -1), last], -2).permute(1, 2, 0), static_shape(matrix)[-1]
    for start in range(0, count, sizes.VECCHIA_PANEL):
        steps = min(sizes.VECCHIA_PANEL, count - start)
        for j in range(steps):
            row = rest[j]
            rest = rest - (rest.select(1, j) / row[j]).unsqueeze(1) * row
        rest = rest[steps:, steps:]
    return -rest[0].transpose(0, 1)
