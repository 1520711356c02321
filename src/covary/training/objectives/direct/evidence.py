"""The log evidence as a function of the entries of an `ElementaryMap`: by the compiled loops, or by any solver."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from covary._runtime import sizes
from covary.covariance import Constant, Covariance, Diagonal, Radial
from covary.solvers import Solver
from covary.solvers.compiled.description import PRODUCT, Description, describe
from covary.solvers.protocol import Tangents
from covary.training.objectives.direct.maps import ElementaryMap, as_array


@dataclass(frozen=True)
class Template:
    """A model's Gaussian, with row numbers of the map in place of the tensors that the map gives.

    Attributes:
        covariance: ``[*batch, n, n]``, noise included.
        rows: For each of its tensors, row numbers that broadcast to it. None for the points.
        mean: The row numbers of the mean, which broadcast to ``[*batch, n]``.
        targets: ``[*batch, n]``, zero where they are missing.
        observed: ``[*batch, n]``, or None if none is missing.
        weights: ``[*batch]``, the factor on each member's log density.
    """

    covariance: Covariance
    rows: list[np.ndarray | None]
    mean: np.ndarray
    targets: np.ndarray
    observed: np.ndarray | None
    weights: np.ndarray


_NO_MATRIX = np.empty((0, 0))


class Totals:
    """A map at one vector, and the sums that the terms of an objective add to.

    Attributes:
        entries, slopes: The map's entries, and the derivative of each of its terms.
        order: As for a `FlatObjective`. A term that has no information lowers it to 1.
        gradient, information: ``[k]``, and ``[k, k]`` if the order is 2.
    """

    def __init__(self, mapping: ElementaryMap, vector: np.ndarray, order: int) -> None:
        self.mapping, self.order, self.value, size = mapping, order, 0.0, len(vector)
        self.entries, self.slopes = np.empty(len(mapping.offset)), np.empty(len(mapping.column))
        self.gradient, self.information = np.zeros(size), np.zeros((size, size)) if order > 1 else _NO_MATRIX
        _loops().apply_map(*mapping, vector, self.entries, self.slopes)

    def pull_back(self, rows: np.ndarray, slope: np.ndarray, curvature: np.ndarray | None = None) -> None:
        """Add the derivatives of a sum of functions of single entries."""
        second = (slope, _NO_MATRIX) if curvature is None else (curvature, self.information)
        _loops().pull_back(*self.mapping[:2], self.slopes, rows, slope, second[0], self.gradient, second[1])


@cache
def _loops() -> Any:
    from covary.training.objectives.direct import loops  # loading Numba takes a while

    return loops


class CompiledEvidence:
    """One member's dense log density, by the compiled loops.

    Args:
        evidence: The loops, bound to its points.
        parameters: The row numbers ``[P]`` of the kernel's parameters.
        by_point: ``[1 + terms, n]``, those of the mean and of each term of the noise.
        data: ``[2, n]``, the targets, and 1 where they are observed.
        weight: The factor on the log density.
        mapping, inputs: The map, and the length of its vector.
    """

    def __init__(
        self,
        evidence: Any,
        parameters: np.ndarray,
        by_point: np.ndarray,
        data: np.ndarray,
        weight: float,
        mapping: ElementaryMap,
        inputs: int,
    ) -> None:
        self.evidence, self.parameters, self.by_point, self.data = evidence, parameters, by_point, data
        self.weight, (self.noise, self.residual) = weight, np.empty(data.shape)
        reads = mapping.reads(np.concatenate([parameters, *by_point]), inputs)
        self.place, self.block = reads.cumsum() - 1, ... if reads.all() else np.ix_(reads, reads)
        in_mean = mapping.reads(by_point[0], inputs)[reads]
        # The expected information between the mean and the covariance is zero.
        self.information_weights = weight * (in_mean[:, None] == in_mean)

    def add_to(self, totals: Totals) -> None:
        _loops().gather(totals.entries, self.by_point, self.data, self.noise, self.residual)
        arguments = totals.entries[self.parameters], self.noise, self.residual
        if not totals.order:
            totals.value += self.weight * self.evidence.value(*arguments)
            return
        count = len(self.information_weights) if totals.order > 1 else 0
        if (found := self.evidence.gradient(*arguments, directions=count > 0)) is None:
            totals.value = math.nan
            return
        totals.value += self.weight * found.value
        directions = np.zeros((count, len(self.noise)))
        own = self.parameters, self.by_point, self.data, self.place, self.weight
        derivatives = found.parameters, found.noise, found.residual, found.directions if count else _NO_MATRIX
        _loops().chain(*totals.mapping[:2], totals.slopes, *own, *derivatives, totals.gradient, directions)
        if count:
            totals.information[self.block] += self.information_weights * self.evidence.information(directions)


def compiled_members(template: Template, mapping: ElementaryMap, inputs: int) -> list[CompiledEvidence] | None:
    """A term for each member of the batch. None if the compiled loops lack the kernel."""
    if (description := describe(template.covariance)) is None:
        return None
    evidence = _evidence_for(template.covariance, description)
    pairs = zip(template.covariance.tensors(), template.rows, strict=True)
    batch, rows_of = template.weights.shape, {id(tensor): rows for tensor, rows in pairs if rows is not None}
    parameters = np.empty((*batch, 1, sum(tensor.shape[-1] for tensor in description.tensors)), np.int64)
    for tensor, place in zip(description.tensors, description.slices, strict=True):
        parameters[..., place] = rows_of[id(tensor)]

    def stacked(arrays: list[Any], dtype: type) -> np.ndarray:
        return np.stack([np.full(template.targets.shape, array, dtype) for array in arrays], -2)

    by_point = stacked([template.mean, *(rows_of[id(tensor)] for tensor in description.noise)], np.int64)
    data = stacked([template.targets, 1 if template.observed is None else template.observed], float)
    points, expression = description.points(batch), description.expression
    return [
        CompiledEvidence(
            evidence(expression, points[i]),
            parameters[i][0],
            by_point[i],
            data[i],
            template.weights[i].item(),
            mapping,
            inputs,
        )
        for i in np.ndindex(batch)
    ]


def _evidence_for(covariance: Covariance, description: Description) -> Callable[..., Any]:
    """The class that evaluates this kernel. Importing either loads Numba, which takes a while."""
    kernel, *others = (leaf for leaf in covariance.leaves() if not isinstance(leaf, Diagonal))
    is_scaled = [*map(type, others)] == [Constant] and description.expression[-1].kind == PRODUCT
    if isinstance(kernel, Radial) and (is_scaled or not others) and kernel.profile.slope and not kernel.profile.rough:
        features, points = kernel.parameters[0].shape[-1], kernel.shape[-1]
        if features >= sizes.WIDE_MIN_FEATURES and points <= sizes.WIDE_MAX_POINTS:
            from covary.training.objectives.direct.wide import WideEvidence

            return partial(WideEvidence, slope=kernel.profile.slope)
    from covary.solvers.compiled.evidence import Evidence

    return Evidence


class SolverEvidence:
    """The log density of the whole batch by any solver: with its `Solver.score` if it has one, or else autograd."""

    def __init__(self, template: Template, mapping: ElementaryMap, solver: Solver) -> None:
        self.template, self.solver, self.row = template, solver, mapping.row
        self.originals = [t.detach().double() if t.is_floating_point() else t for t in template.covariance.tensors()]
        *self.varies, self.mean_varies = [
            rows is not None and mapping.first[rows.flat[0]] < mapping.first[rows.flat[-1] + 1]
            for rows in (*template.rows, template.mean)
        ]
        self.has_score = not template.weights.shape

    def add_to(self, totals: Totals) -> None:
        if totals.order > 1 and self.has_score and self._scored(totals):
            return
        totals.order = min(totals.order, 1)
        entries = torch.from_numpy(totals.entries).requires_grad_(totals.order > 0)
        with torch.set_grad_enabled(entries.requires_grad):
            value = self.solver.log_density(*self._problem(entries))
            value = (value * torch.from_numpy(self.template.weights)).sum()
        totals.value += value.item()
        if value.requires_grad:
            totals.pull_back(np.arange(len(entries)), as_array(torch.autograd.grad(value, entries)[0].contiguous()))

    @torch.no_grad()
    def _scored(self, totals: Totals) -> bool:
        dense = np.zeros((len(totals.gradient), len(totals.entries)))
        dense[totals.mapping.column, self.row] = totals.slopes
        jacobian, template = torch.from_numpy(dense), self.template
        mean = self._masked(-_gathered(jacobian, template.mean)) if self.mean_varies else None
        tangents = Tangents(
            None if mean is None else mean.expand(-1, len(template.targets)), self._tensors(jacobian), len(jacobian)
        )
        score = self.solver.score(*self._problem(torch.from_numpy(totals.entries)), tangents)
        if score is None:
            self.has_score = False
            return False
        weight = template.weights.item()
        totals.value += weight * float(score.value)
        totals.gradient += weight * as_array(score.gradient)
        totals.information += weight * as_array(score.information)
        return True

    def _tensors(self, entries: Tensor) -> list[Tensor | None]:
        """From ``entries [..., m]``, each of the covariance's tensors that varies."""
        return [
            _gathered(entries, rows).expand((*entries.shape[:-1], *like.shape)) if varies else None
            for like, rows, varies in zip(self.originals, self.template.rows, self.varies, strict=True)
        ]

    def _problem(self, entries: Tensor) -> tuple[Covariance, Tensor]:
        pairs = zip(self.originals, self._tensors(entries), strict=True)
        covariance = self.template.covariance.with_tensors([old if new is None else new for old, new in pairs])
        mean = _gathered(entries if self.mean_varies else entries.detach(), self.template.mean)
        return covariance, self._masked(torch.from_numpy(self.template.targets) - mean)

    def _masked(self, tensor: Tensor) -> Tensor:
        return tensor if self.template.observed is None else tensor * torch.from_numpy(self.template.observed)


def _gathered(entries: Tensor, rows: Any) -> Tensor:
    """``entries[..., rows]``, as a view: one tensor's rows are consecutive."""
    return entries[..., rows.flat[0] : rows.flat[0] + rows.size].view((*entries.shape[:-1], *rows.shape))
