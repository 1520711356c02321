"""The members of one target, conditioned on their rows, and what missing inputs do to their predictions."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from typing import Any

import numpy as np
import torch
from torch import Tensor

from covary._runtime import sizes
from covary.automatic.columns import Column
from covary.automatic.inputs import Inputs
from covary.automatic.models import TableGP
from covary.automatic.observations import Normal, Support
from covary.automatic.predictions import Component, Prediction
from covary.automatic.recipes import Fit, Member

_PROBED_ROWS, _MAX_PREDICTIONS = 200, 10_000
_PRIOR_ROWS = 5  # pseudo-observations, which shrink a correction of the learned noise toward none

Moments = Sequence[Tensor]
"""A member's latent mean and variance, each ``[..., m]``."""


class Combiner(torch.nn.Module):
    """From the members' latent moments to a `Prediction` or to probabilities. It holds no GP and no training data."""

    weights: Tensor

    def __init__(self, members: Sequence[Member], support: Support) -> None:
        super().__init__()
        self.support = support
        self.observations: Any = torch.nn.ModuleList(member.observation for member in members)
        self.scalings: Any = torch.nn.ModuleList(member.gp.scaling for member in members)
        total = sum(member.weight for member in members)
        self.register_buffer("weights", members[0].gp.data.x.new_tensor([m.weight / total for m in members]))

    @property
    def is_linear(self) -> bool:
        """Whether the predicted mean needs no variance."""
        return all(isinstance(each, Normal) and each.is_linear(self.support) for each in self.observations)

    def prediction(self, complete: Tensor, moments: Sequence[Moments], noisy: bool = True) -> Prediction:
        """At the rows ``complete [..., m, d]``: of observations, or else of the function without its noise."""
        components = [
            Component(own, self.weights[i], mean, variance, own.noise_at(scaling(complete), mean) if noisy else None)
            for i, (own, scaling, (mean, variance)) in enumerate(
                zip(self.observations, self.scalings, moments, strict=True)
            )
        ]
        return Prediction(components, self.support if noisy else self.support._replace(whole=False))

    def probabilities(self, moments: Sequence[Moments]) -> Tensor:
        """``[m, classes]``."""
        each = zip(self.observations, moments, strict=True)
        return reduce(torch.add, (self.weights[i] * link(*own) for i, (link, own) in enumerate(each)))


def missing_variance(x: Tensor, effects: Tensor) -> Tensor:
    """The latent variance ``[..., m]`` that the missing cells of ``x [..., m, d]`` add, given a member's effects."""
    return (x.isnan().to(effects.dtype) @ effects).square().sum(-1)


@dataclass
class Mixture:
    """The fitted model of one target, or of all classes.

    Attributes:
        fit: The recipe's result, with the heaviest member first, and with positions that count all of the table's rows.
        x: The table's encoded rows ``[n, d]``, with NaN for missing and wild cells.
        columns: What each column of x holds.
        inputs: What completes such rows.
        known_noise: The variance ``[n]`` of each row's noise in the target's units, or None.
        effects: For each member, a matrix E ``[d, r]``. A row whose missing cells are marked by the vector u has the
            further variance ``|u E|^2``. It is None until `missing_effects` is called.
    """

    fit: Fit
    x: Tensor
    columns: Sequence[Column]
    inputs: Inputs
    known_noise: Tensor | None = None
    effects: list[Tensor] | None = None

    @cached_property
    def combiner(self) -> Combiner:
        return Combiner(self.fit.members, self.fit.support)

    def latent(self, x: Tensor, variance: bool = True) -> list[Moments]:
        """Each member's moments at the encoded rows ``x [m, d]``. Without ``variance``, that is given as zero."""
        complete = self.inputs(x)
        found = [member.gp.moments(complete, variance) for member in self.fit.members]
        return self._widened(x, found) if variance else [(mean, torch.zeros_like(mean)) for (mean,) in found]

    def covariances(self, x: Tensor) -> list[Tensor]:
        """Each member's latent covariance ``[m, m]``."""
        found = [member.gp.moments(self.inputs(x), False, covariance=True)[1] for member in self.fit.members]
        if not x.isnan().any():
            return found
        return [own + missing_variance(x, e).diag() for own, e in zip(found, self.missing_effects(), strict=True)]

    def _widened(self, x: Tensor, found: Sequence[Moments]) -> list[Moments]:
        if not x.isnan().any():
            return list(found)
        pairs = zip(found, self.missing_effects(), strict=True)
        return [(mean, variance + missing_variance(x, effects)) for (mean, variance), effects in pairs]

    def left_out(self) -> list[Moments]:
        """Each member's moments at each training row, given all the other rows."""
        found: list[Moments] = []
        for member in self.fit.members:
            mean, variance = member.gp.leave_one_out()
            own = [mean, (variance - member.gp.likelihood.noise).clamp_min(0)]
            if member.rows is not None:
                others = torch.ones_like(self.x[:, 0], dtype=torch.bool).index_fill(0, member.rows, False)
                order = torch.cat([member.rows, others.nonzero()[:, 0]]).argsort()
                rest = member.gp.moments(self.inputs(self.x[others]))
                own = [torch.cat(pair, -1)[..., order] for pair in zip(own, rest, strict=True)]
            found.append(own)
        return self._widened(self.x, found)

    def probed_rows(self) -> tuple[Tensor, Tensor]:
        """Two samples of the rows that the heaviest member holds, always the same."""
        rows = self.fit.members[0].rows
        x = self.x if rows is None else self.x[rows]
        count = min(_PROBED_ROWS, max(_MAX_PREDICTIONS // x.shape[1], 20))
        first, second = x[torch.from_numpy(np.random.RandomState(0).randint(len(x), size=(2, count)))]
        return first, second

    def changes(self, gp: TableGP, rows: Tensor, others: Tensor) -> Tensor:
        """The changes ``[..., d, r]`` in a GP's mean at ``rows [r, d]``, as each column in turn takes other values."""
        (before,), found = gp.moments(self.inputs(rows), variance=False), []
        for own in torch.eye(rows.shape[1], device=rows.device).bool().split(sizes.ESTIMATOR_BLOCK_ROWS // len(rows)):
            (after,) = gp.moments(self.inputs(torch.where(own.unsqueeze(1), others, rows).flatten(0, 1)), False)
            found.append(after.unflatten(-1, (len(own), len(rows))) - before.unsqueeze(-2))
        return torch.cat(found, -2)

    def missing_effects(self) -> list[Tensor]:
        """The ``effects``, measured by hiding each column of some training rows.

        ``E E^T`` is the mean product of the changes that two columns cause. So ``|u E|^2`` is the mean squared error
        that comes from filling in the cells u, exactly if the function is a sum over the columns.
        """
        if self.effects is None:
            rows, _ = self.probed_rows()
            hidden = (~rows.isnan()).sum(0).clamp_min(1).to(rows)
            # If no training row lacks this category, the GP's own variance already covers a missing one.
            is_coded = torch.tensor([column.kind == "category" for column in self.columns], device=rows.device)
            hidden[is_coded & ~self.x.isnan().any(0)] = torch.inf
            effects = []
            for member in self.fit.members:
                changes = self.changes(member.gp, rows, rows * torch.nan) / hidden.sqrt().unsqueeze(-1)
                by_class = changes.reshape(-1, *changes.shape[-2:])
                effects.append(torch.linalg.qr(by_class.mT.flatten(0, 1)).R.T.contiguous() / len(by_class) ** 0.5)
            self.effects = effects
        return self.effects

    def with_missing_noise(self) -> "Mixture":
        """The same, with more noise on each training row that has missing cells."""
        members = []
        for member, effects in zip(self.fit.members, self.missing_effects(), strict=True):
            x, noise = self.x if member.rows is None else self.x[member.rows], member.gp.likelihood.noise
            gp, observation = (
                _with_noise(member.gp, noise + (added := missing_variance(x, effects))),
                member.observation,
            )
            if self.known_noise is None and isinstance(observation, Normal) and len(x) <= sizes.AUTO_DENSE_ROWS:
                # The learned noise includes the imputation error, so estimate it again from the complete rows.
                mean, variance = gp.leave_one_out()
                squares = ((gp.data.y - mean).square() / variance)[~x.isnan().any(-1)]
                factor = ((squares.sum() + _PRIOR_ROWS) / (len(squares) + _PRIOR_ROWS)).clamp_max(1)
                gp, observation = _with_noise(gp, noise * factor + added), copy.deepcopy(observation)
                observation.noise = observation.noise * factor
            members.append(replace(member, gp=gp, observation=observation))
        return replace(self, fit=replace(self.fit, members=members))


def _with_noise(gp: TableGP, noise: Tensor) -> TableGP:
    return TableGP.at(replace(gp.data, noise=noise), gp.kernel, gp.method, gp.level, gp.noise)
