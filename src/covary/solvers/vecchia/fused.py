"""Vecchia's density, score and kriging by the compiled passes of `loops.py`, for the built-in kernels on a CPU."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from covary import linalg
from covary._runtime import processes, sizes
from covary._runtime.capture import is_plain_eager
from covary._runtime.checks import require_finite
from covary._runtime.threads import map_ranges, thread_count
from covary.covariance import Covariance
from covary.errors import NotPSDError
from covary.solvers.compiled.description import Description, describe
from covary.solvers.protocol import Score, Tangents
from covary.solvers.tangents import by_point

Terms = Sequence[tuple[Tensor, float]]
"""Pairs of blocks ``[b, k]``, which -1 may pad at the front, and the weight of their log densities."""


class Fused(NamedTuple):
    """A float64 covariance with no batch, and its description for compiled code."""

    covariance: Covariance
    description: Description

    @classmethod
    def of(cls, covariance: Covariance, block_points: int) -> Fused | None:
        """None where the compiled passes do not apply, or where LAPACK is quicker for blocks of this size."""
        # The first k points take a block each, k^4 in all, which only enough further points make up for.
        if not is_plain_eager() or block_points > min(sizes.VECCHIA_COMPILED_POINTS, 8 * covariance.shape[-1] ** 0.5):
            return None
        description = describe(covariance)
        return None if description is None else cls(covariance, description)

    def log_density(self, residual: Tensor, terms: Terms, with_gradient: bool) -> tuple[Tensor, list[Tensor | None]]:
        """The value, and its gradients in the residual and in each of the covariance's tensors but the points."""
        none, described = np.empty((0, 1)), self.description
        score, slopes = self._summed(residual, terms, (none, none) if with_gradient else None, with_gradient)
        if not with_gradient:
            return score.value, []
        parts = [(t, score.gradient[where]) for t, where in zip(described.tensors, described.slices, strict=True)]
        found: dict[int, Tensor] = {}
        for tensor, slope in [*parts, *((noise, slopes[:, 0]) for noise in described.noise)]:
            found[id(tensor)] = slope.reshape(tensor.shape) + found.get(id(tensor), 0)
        return score.value, [slopes[:, 1], *(found.pop(id(tensor), None) for tensor in self.covariance.tensors())]

    def score(self, residual: Tensor, terms: Terms, tangents: Tangents) -> Score:
        """`Solver.score`, in one pass."""
        tangent_of = dict(zip(map(id, self.covariance.tensors()), tangents.covariance, strict=True))
        noise, mean = by_point(self.covariance, tangents)
        of_noise, of_mean = np.flatnonzero(noise.any(-1)), np.flatnonzero(mean.any(-1))
        (value, gradient, information), _ = self._summed(residual, terms, (noise[of_noise], mean[of_mean]), False)
        jacobian, pointwise = residual.new_zeros(tangents.directions, len(gradient)), [*of_noise, *of_mean]
        for tensor, where in zip(self.description.tensors, self.description.slices, strict=True):
            if (tangent := tangent_of[id(tensor)]) is not None:
                jacobian[:, where] = tangent.reshape(tangents.directions, -1)
        jacobian.numpy()[pointwise, range(-len(pointwise), 0)] = 1
        return Score(value, jacobian @ gradient, jacobian @ information @ jacobian.T)

    def krige(self, sides: Tensor) -> Tensor:
        """``[b, 2]``: ``c^T K^-1 [r, c]`` for ``sides [b, k, 2]``, where each k points in turn are a block.

        It is not finite for a block that is not positive definite.
        """
        from covary.solvers.vecchia import loops

        (count, k, _), kernel = sides.shape, loops.kernel_of(self.description, with_slopes=False)
        table, features = self._table(*sides.reshape(-1, 2).numpy().T)
        blocks, found = np.arange(count * k, dtype=np.int32).reshape(count, k), np.empty((count, 2))

        def task(start: int, stop: int) -> None:
            scratch = loops.scratch_for(kernel, table, blocks, 0)
            loops.krige(kernel, table, features, blocks[start:stop], scratch, found[start:stop])

        map_ranges(task, count, _task_size(count, thread_count()))
        return torch.from_numpy(found)

    def _table(self, *columns: np.ndarray) -> tuple[np.ndarray, int]:
        """The table of `loops.py`, with these ``[n or 1]`` after the noise, and the number of features."""
        points, noise = self.description.points(), sum(part.detach().numpy() for part in self.description.noise)
        features, count = points.shape
        table = np.zeros((count + 1, features + 1 + len(columns)))
        for column, values in zip(table[:-1].T, [*points, noise, *columns], strict=True):
            column[:] = values
        table[-1, :features], table[-1, features] = table[0, :features], 1  # the padding is an independent zero
        return table, features

    def _summed(
        self, residual: Tensor, terms: Terms, tangents: tuple[np.ndarray, np.ndarray] | None, with_points: bool
    ) -> tuple[Score, Tensor]:
        """The score over all processes, and ``with_points`` the gradients ``[n, 2]`` in the noise and the residual.

        The directions are the kernel's parameters, and then the rows of the ``tangents`` of the noise and of the
        residual. Without those there are no directions.
        """
        from covary.solvers.vecchia import loops

        kernel = loops.kernel_of(self.description, with_slopes=tangents is not None)
        rows = [row for part in tangents or () for row in part]
        table, features = self._table(residual.detach().numpy(), *rows)
        directions, noises = kernel[3] + len(rows), len(tangents[0]) if tangents else 0
        shapes = (), (1 + directions, directions), (len(table) * with_points, 2)
        totals: list[np.ndarray] = [np.zeros(shape) for shape in shapes]
        # Each task has sums of its own, so that the result does not depend on timing.
        tasks = min(thread_count(), sizes.VECCHIA_POINTWISE_TASKS) if with_points else sizes.VECCHIA_TASKS

        def add(blocks: np.ndarray, weight: float) -> np.ndarray:
            """Add the blocks that are positive definite, and return the others."""
            failed = np.empty(len(blocks), bool)

            def task(start: int, stop: int) -> tuple[Any, ...]:
                scratch, own = (
                    loops.scratch_for(kernel, table, blocks, directions),
                    [np.zeros(t.shape) for t in totals[1:]],
                )
                given = kernel, table, features, noises, blocks[start:stop], scratch, *own, failed[start:stop]
                return loops.add_conditionals(*given), own[0], own[1]

            for parts in map_ranges(task, len(blocks), _task_size(len(blocks), tasks)):
                for total, part in zip(totals, parts, strict=True):
                    total += weight * part
            return blocks[failed]

        value, sums, slopes = tensors = [torch.from_numpy(total) for total in totals]
        with processes.all_reducing(tensors):
            left = [(rest, weight) for blocks, weight in terms if len(rest := add(blocks.numpy(), weight))]
            if left:
                noise, jitter = table[:-1, features].copy(), 0.0
                for jitter in self._jitters(residual):
                    table[:-1, features] = noise + jitter
                    if not (left := [(rest, weight) for blocks, weight in left if len(rest := add(blocks, weight))]):
                        break
                else:
                    raise NotPSDError(
                        f"The covariance matrix is not positive definite among row {left[0][0][0, -1]} and its "
                        f"neighbours, even with jitter of {jitter:.0e} on the diagonal.\n"
                        "Check that the kernel is valid for these inputs, or raise the noise's lower bound."
                    )
                linalg.report_jitter(jitter)
        return Score(value, sums[0], sums[1:] + sums[1:].tril(-1).T), slopes[:-1]

    def _jitters(self, residual: Tensor) -> list[float]:
        """The amounts to try on blocks that have failed. It raises if no amount could help."""
        diagonal, advice = self.covariance.detach().diagonal(), "Check the kernel, its parameters and its inputs."
        parameters = torch.from_numpy(self.description.parameters())
        require_finite({"The covariance matrix": torch.cat([diagonal, parameters]), "The residual": residual}, advice)
        return [amount.item() for amount in linalg.jitters(diagonal, torch.float64)]


def _task_size(blocks: int, tasks: int) -> int:
    return max(-(-blocks // tasks), sizes.VECCHIA_TASK_BLOCKS)
