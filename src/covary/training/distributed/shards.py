"""How processes divide an exact GP. A low-rank one is split by rows, since its objective needs only m x m sums."""

import math
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from covary import linalg, settings
from covary._runtime import processes
from covary._runtime.tensors import identity_like, to_float64
from covary.covariance.low_rank import rank
from covary.distributions import MultivariateNormal
from covary.errors import GPInputWarning
from covary.kernels.trace_term import InducingPointKernelAddedLossTerm, bind_trace_terms
from covary.likelihoods import FixedNoiseGaussianLikelihood
from covary.mlls import ExactMarginalLogLikelihood, MarginalLogLikelihood
from covary.mlls.base import log_priors
from covary.models import ExactGP
from covary.models.exact_conditioning import solver_of, with_noise
from covary.solvers import LowRank, Vecchia
from covary.solvers.low_rank.solver import scaled_features
from covary.solvers.problem import Problem
from covary.training.distributed.job import OPT_OUT, all_gather_rows, broadcast_module, is_same_on_all_ranks

_START_ROWS = 20_000

Sample = tuple[tuple[Tensor, ...], Tensor]
"""Inputs and targets."""


@dataclass(frozen=True)
class Rows:
    """An exact GP's data, each ``[..., n, columns]``: the ``arity`` inputs, the targets, and any known noise."""

    tensors: list[Tensor]
    arity: int

    @staticmethod
    def of(model: ExactGP) -> "Rows":
        assert model.train_inputs is not None and model.train_targets is not None
        columns = [model.train_targets]
        if isinstance(model.likelihood, FixedNoiseGaussianLikelihood) and model.likelihood.noise_covar.noise.dim():
            columns.append(model.likelihood.noise_covar.noise)
        return Rows([*model.train_inputs, *(column.unsqueeze(-1) for column in columns)], len(model.train_inputs))

    def __len__(self) -> int:
        return self.tensors[0].shape[-2]

    def take(self, rows: slice) -> "Rows":
        return Rows([tensor[..., rows, :] for tensor in self.tensors], self.arity)

    def gathered(self) -> "Rows":
        return Rows([all_gather_rows(tensor, -2) for tensor in self.tensors], self.arity)

    def sample(self) -> Sample:
        return tuple(self.tensors[: self.arity]), self.tensors[self.arity].squeeze(-1)

    def load_into(self, model: ExactGP) -> None:
        """Make these rows the model's training data."""
        model.set_train_data(*self.sample(), strict=False)
        for noise in self.tensors[self.arity + 1 :]:
            model.likelihood.noise_covar.noise = noise.squeeze(-1)


@contextmanager
def divided(model: ExactGP, objective: MarginalLogLikelihood) -> Iterator[tuple[MarginalLogLikelihood, Sample | None]]:
    """Yield this process's objective and, if it keeps only some rows, a sample of all the rows to initialize from.

    A model that was split by rows gets all of them at the end, so that it is an ordinary model of the whole data.
    """
    own, size = processes.rank_and_size()
    if size == 1:
        yield objective, None
        return
    rows = Rows.of(model)
    usual = type(objective) is ExactMarginalLogLikelihood
    with torch.no_grad():
        inputs, targets = rows.sample()
        problem = with_noise(model, model(*inputs)).problem_for(targets, "train_targets")
        broadcast_module(objective)
        by_rows, splits = (
            usual and _is_separable_by_rows(model, problem, rows),
            usual and isinstance(problem.solver, Vecchia),
        )
        del problem
    by_rows, copies = all(processes.all_gather_objects(by_rows)), is_same_on_all_ranks(rows.tensors)
    if by_rows and not (copies and len(rows) < size):
        whole = rows if copies else rows.gathered()
        try:
            (rows.take(slice(own, None, size)) if copies else rows).load_into(model)
            sample = whole.take(slice(None, None, math.ceil(len(whole) / _START_ROWS))).sample()
            yield ShardedMarginalLogLikelihood(model.likelihood, model), sample
        finally:
            whole.load_into(model)
        return
    if not copies:
        reason = (
            "Vecchia looks for neighbours among all the points"
            if splits
            else "only variational and low-rank models, such as SGPR, can be fitted from shards"
        )
        raise ValueError(f"The processes hold different data, but {reason}. Give each one all of it.\n{OPT_OUT}")
    if not splits and not own:
        message = f"This model cannot be split, so all {size} processes do the same work. SGPR and Vecchia can be."
        warnings.warn(message, GPInputWarning, stacklevel=5)
    yield objective, None


def _is_separable_by_rows(model: ExactGP, problem: Problem, rows: Rows) -> bool:
    """Whether the covariance has low rank, and ``forward`` treats each row independently of the others."""
    if not isinstance(solver_of(model), LowRank | None) or model._covary_task_shape() or not rank(problem.covariance):
        return False
    few = min(len(rows), 16)
    half = (few + 1) // 2
    with settings.debug(False):
        among, alone = (model(*rows.take(slice(count)).sample()[0]) for count in (few, half))
    pairs = (among.mean[..., :half], alone.mean), (among.covariance_matrix[..., :half, :half], alone.covariance_matrix)
    return all(bool((a - b).abs().max() <= 1e-3 * a.abs().max()) for a, b in pairs)


class ShardedMarginalLogLikelihood(ExactMarginalLogLikelihood):
    """The log evidence of all ranks' rows, for a covariance $Z Z^T + D$ with D diagonal.

    With $A = D^{-1/2} Z$ and $b = D^{-1/2} r$, the ranks need only sum $A^T A$, $A^T b$ and a scalar. The gradient is
    the mean of the ranks' own gradients.
    """

    def forward(self, function_dist: MultivariateNormal, target: Tensor, *params: Any, **kwargs: Any) -> Tensor:
        problem = self.likelihood(function_dist, *params, **kwargs).problem_for(target, "train_targets")
        scaled, noise_std, column = scaled_features(problem.covariance, to_float64(problem.residual))
        gram, projected = _sum_over_ranks(scaled.mT @ scaled, (column.mT @ scaled).mT.detach())
        factor = linalg.cholesky(gram + identity_like(gram))
        # The weights minimize the two sums of squares, so the gradient through them is zero.
        weights = linalg.solve_factored(factor.detach(), projected)
        misfit = column - (weights.mT @ scaled.mT).mT
        by_row = -(misfit.square() / 2 + noise_std.log() + math.log(2 * math.pi) / 2).sum((-2, -1))
        once = -weights.square().sum((-2, -1)) / 2 - factor.diagonal(dim1=-2, dim2=-1).log().sum(-1)
        by_row, once = by_row.to(target.device), once.to(target.device)
        bind_trace_terms(self.model, function_dist, self.likelihood, problem.observed, by_row.dtype, kwargs)
        for term in list(self.model.added_loss_terms()):
            value = term.loss(*params)
            if isinstance(term, InducingPointKernelAddedLossTerm):
                by_row = by_row + value
            else:
                once = once + value
        observed = torch.ones_like(problem.residual) if problem.observed is None else problem.observed
        by_row, count = _sum_over_ranks(by_row, observed.sum(-1, dtype=by_row.dtype))
        total = by_row + once
        return sum(log_priors(self, total), total) / count.clamp_min(1)


def _sum_over_ranks(*parts: Tensor) -> list[Tensor]:
    """Sums over the ranks. Each has the gradient of this rank's part, times the world size."""
    sums = [part.detach().clone() for part in parts]
    processes.all_reduce_sum(sums)
    return [
        total + processes.rank_and_size()[1] * (part - part.detach()) for total, part in zip(sums, parts, strict=True)
    ]
