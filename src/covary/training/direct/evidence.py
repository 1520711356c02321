"""The log evidence as a function of the entries of an `ElementaryMap`: by the compiled loops, or by any solver."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from covary.covariance import Covariance
from covary.solvers import Solver
from covary.solvers.compiled.description import describe
from covary.solvers.protocol import Tangents
from covary.training.direct.maps import ElementaryMap, as_array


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


@dataclass
class Totals:
    """The sums that the terms of an objective add to. The derivatives that were not asked for are None.

    Attributes:
        entries: ``[m]``, where the terms are evaluated.
        jacobian: ``[k, m]``, their derivatives, if the information is wanted.
        by_entry: The gradient ``[m]`` in the entries.
        by_input: A further gradient ``[k]`` in the map's inputs.
        information: ``[k, k]``. A term that has none sets it to None.
    """

    entries: np.ndarray
    jacobian: Any
    by_entry: Any
    by_input: Any
    information: Any
    value: float = 0.0


class CompiledEvidence:
    """One member's dense log density, by the compiled loops.

    Args:
        evidence: The loops, bound to its points.
        parameters: The row numbers ``[P]`` of the kernel's parameters.
        noises, mean: Those of each term of the noise and of the mean, each ``[n]`` or ``[1]``.
        targets, observed, weight: As in `Template`.
        mapping: The map.
    """

    def __init__(
        self,
        evidence: Any,
        parameters: np.ndarray,
        noises: list[np.ndarray],
        mean: np.ndarray,
        targets: np.ndarray,
        observed: np.ndarray | None,
        weight: float,
        mapping: ElementaryMap,
    ) -> None:
        self.evidence, self.parameters, self.noises, self.mean = evidence, parameters, noises, mean
        self.targets, self.observed, self.weight = targets, observed, weight
        self.rows = np.concatenate([parameters, mean, *noises])
        self.columns = mapping.columns_of(self.rows)
        self.block = np.ix_(self.columns, self.columns) if len(self.columns) < mapping.inputs else ...
        in_mean = np.isin(self.columns, mapping.columns_of(mean))
        # The expected information between the mean and the covariance is zero.
        self.information_weights = weight * (in_mean[:, None] == in_mean)

    def add_to(self, totals: Totals) -> None:
        entries = totals.entries
        noise = sum((entries[rows] for rows in self.noises), np.zeros(len(self.targets)))
        arguments = entries[self.parameters], noise, self._masked(self.targets - entries[self.mean])
        if totals.by_entry is None:
            totals.value += self.weight * self.evidence.value(*arguments)
            return
        found = self.evidence.gradient(*arguments, directions=totals.information is not None)
        if found is None:
            totals.value = math.nan
            return
        totals.value += self.weight * found.value
        alpha = -found.residual
        by_point = [(self.mean, self._masked(alpha)), *((rows, found.noise) for rows in self.noises)]
        slopes = [slope if len(rows) > 1 else slope.sum(keepdims=True) for rows, slope in by_point]
        totals.by_entry += np.bincount(
            self.rows, self.weight * np.concatenate([found.parameters, *slopes]), len(entries)
        )
        if totals.information is not None and len(self.columns):
            jacobian = totals.jacobian if self.block is ... else totals.jacobian[self.columns]
            directions = jacobian[:, self.parameters] @ found.directions
            directions += self._masked(math.sqrt(2) * jacobian[:, self.mean])
            for rows in self.noises:
                directions += jacobian[:, rows] * alpha
            totals.information[self.block] += self.information_weights * self.evidence.information(directions)

    def _masked(self, array: np.ndarray) -> np.ndarray:
        return array if self.observed is None else array * self.observed


def compiled_members(template: Template, mapping: ElementaryMap) -> list[CompiledEvidence] | None:
    """A term for each member of the batch. None if the loops lack the kernel."""
    if (description := describe(template.covariance)) is None:
        return None
    from covary.solvers.compiled.evidence import Evidence  # loading Numba takes a while

    pairs = zip(template.covariance.tensors(), template.rows, strict=True)
    batch, rows_of = template.weights.shape, {id(tensor): rows for tensor, rows in pairs if rows is not None}

    def by_member(rows: np.ndarray, trailing: int) -> np.ndarray:
        return np.broadcast_to(rows, (*batch, *rows.shape[-trailing:])).reshape(*batch, -1)

    parameters = np.concatenate(
        [np.zeros((*batch, 0), int), *(by_member(rows_of[id(t)], 2) for t in description.tensors)], -1
    )
    noises = [by_member(rows_of[id(tensor)], 1) for tensor in description.noise]
    points, mean, observed = description.points(batch), by_member(template.mean, 1), template.observed
    return [
        CompiledEvidence(
            Evidence(description.expression, points[i]),
            parameters[i],
            [noise[i] for noise in noises],
            mean[i],
            template.targets[i],
            None if observed is None else observed[i],
            template.weights[i],
            mapping,
        )
        for i in np.ndindex(batch)
    ]


class SolverEvidence:
    """The log density of the whole batch by any solver: with its `Solver.score` if it has one, or else autograd."""

    def __init__(self, template: Template, mapping: ElementaryMap, solver: Solver) -> None:
        self.template, self.solver = template, solver
        self.originals = [t.detach().double() if t.is_floating_point() else t for t in template.covariance.tensors()]
        self.varies = [rows is not None and len(mapping.columns_of(rows)) > 0 for rows in template.rows]
        self.mean_varies = len(mapping.columns_of(template.mean)) > 0
        self.has_score = not template.weights.shape

    def add_to(self, totals: Totals) -> None:
        if totals.by_entry is not None and totals.information is not None and self.has_score and self._scored(totals):
            return
        totals.information = None
        entries = torch.from_numpy(totals.entries).requires_grad_(totals.by_entry is not None)
        with torch.set_grad_enabled(entries.requires_grad):
            value = self.solver.log_density(*self._problem(entries))
            value = (value * torch.from_numpy(self.template.weights)).sum()
        totals.value += value.item()
        if value.requires_grad:
            totals.by_entry += as_array(torch.autograd.grad(value, entries)[0])

    @torch.no_grad()
    def _scored(self, totals: Totals) -> bool:
        jacobian, template = torch.from_numpy(totals.jacobian), self.template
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
        totals.by_input += weight * as_array(score.gradient)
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
