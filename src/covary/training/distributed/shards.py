"""How processes divide an exact GP. A low-rank one is split by rows, since its objective needs only m x m sums."""

import math
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from covary import settings
from covary._runtime import processes, sizes
from covary._runtime.tensors import to_float64
from covary.covariance.low_rank import rank
from covary.distributions import MultivariateNormal
from covary.errors import GPInputWarning
from covary.kernels.trace_term import InducingPointKernelAddedLossTerm, bind_trace_terms
from covary.likelihoods import FixedNoiseGaussianLikelihood
from covary.mlls import ExactMarginalLogLikelihood, MarginalLogLikelihood
from covary.mlls.base import log_priors
from covary.models import ExactGP
from covary.models.exact_conditioning import set_solver, solver_of, with_noise
from covary.posterior.pairing import Route, choose_route
from covary.posterior.prior import prior_at
from covary.solvers import LowRank, Solver, Vecchia
from covary.solvers.low_rank import collapsed
from covary.solvers.low_rank.regression import Sums, regress
from covary.solvers.low_rank.solver import scaled_features
from covary.solvers.low_rank.summarized import Summarized
from covary.solvers.problem import Problem
from covary.training.distributed.job import OPT_OUT, all_gather_rows, broadcast_module, is_same_on_all_ranks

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

    A model that was split by rows predicts from all of them afterwards.
    """
    own, size = processes.rank_and_size()
    rows = Rows.of(model)
    if size == 1 and len(rows) <= sizes.SHARED_SAMPLE_ROWS:
        yield objective, None
        return
    usual = type(objective) is ExactMarginalLogLikelihood
    with torch.no_grad():
        inputs, targets = rows.sample()
        prior = model(*inputs)
        problem = (with_noise(model, prior) if usual else prior).problem_for(targets, "train_targets")
        broadcast_module(objective)
        by_rows, splits = (
            usual and _is_separable_by_rows(model, problem, rows),
            usual and isinstance(problem.solver, Vecchia),
        )
        del problem
    if size == 1:  # from the sample that several processes would start from, so that their number changes no result
        stride = math.ceil(len(rows) / sizes.SHARED_SAMPLE_ROWS)
        yield objective, rows.take(slice(None, None, stride)).sample() if by_rows else None
        return
    by_rows, copies = all(processes.all_gather_objects(by_rows)), is_same_on_all_ranks(rows.tensors)
    if by_rows and not (copies and len(rows) < size):
        with _split_by_rows(model, objective, rows, copies) as sample:
            yield ShardedMarginalLogLikelihood(model.likelihood, model), sample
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


@contextmanager
def _split_by_rows(model: ExactGP, objective: MarginalLogLikelihood, rows: Rows, copies: bool) -> Iterator[Sample]:
    """Leave the model its shard for the block, and afterwards what it needs of the other shards to predict."""
    (own, size), solver = processes.rank_and_size(), solver_of(model)
    counts = [len(rows)] if copies else processes.all_gather_objects(len(rows))
    stride = math.ceil(sum(counts) / sizes.SHARED_SAMPLE_ROWS)
    sample = rows.take(slice(0 if copies else -sum(counts[:own]) % stride, None, stride))
    sample = sample if copies else sample.gathered()
    whole = rows if copies else sample if stride == 1 else None
    solver = solver.replaced if isinstance(solver, Summarized) else solver
    set_solver(model, solver)
    try:
        (rows.take(slice(own, None, size)) if copies else rows).load_into(model)
        yield sample.sample()
    finally:
        # Until there is a summary, the model must not pass for one of all the data.
        set_solver(model, Summarized(solver)) if whole is None else whole.load_into(model)
    if whole is None:
        broadcast_module(objective)
        _summarize(model, rows, solver)


@torch.no_grad()
def _summarize(model: ExactGP, rows: Rows, solver: Solver | None) -> None:
    """Give the model the sums over the other ranks' rows. One whose posterior needs the rows themselves gets those."""
    (inputs, targets), forward = rows.sample(), partial(prior_at, model.eval())
    prior = forward(*inputs)
    problem = with_noise(model, prior).problem_for(targets, "train_targets")
    by_weights = rank(prior.lazy_covariance) == rank(problem.covariance)  # or the noise has features of its own
    few = rows.take(slice(None, None, math.ceil(len(rows) / sizes.SHARD_PROBED_ROWS))).sample()[0]
    if not all(processes.all_gather_objects(by_weights and choose_route(forward, forward(*few), few) is Route.PAIRED)):
        rows.gathered().load_into(model)
        set_solver(model, solver)
        return
    scaled, _, column = scaled_features(problem.covariance, to_float64(problem.residual))
    own = Sums.of(scaled, column)
    own, others = (Sums(*(part.cpu() for part in sums)) for sums in (own, _OtherRanks()(own)))
    set_solver(model, Summarized(solver, len(rows), own, others, problem.residual.dtype))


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
        residual, others, size = to_float64(problem.residual), _OtherRanks(), processes.rank_and_size()[1]
        own = collapsed.log_density(problem.covariance, residual, others, size)
        if own is None:
            scaled, noise_std, column = scaled_features(problem.covariance, residual)
            own = regress(scaled, column, others).log_evidence(shards=size) - noise_std.log().sum((-2, -1))
        own = problem.with_jacobian(own)
        bind_trace_terms(self.model, function_dist, self.likelihood, problem.observed, own.dtype, kwargs)
        for term in list(self.model.added_loss_terms()):  # a trace term is a sum over rows, and any other counts once
            own = own + term.loss(*params).to(own.device) / (
                1 if isinstance(term, InducingPointKernelAddedLossTerm) else size
            )
        observed = torch.ones_like(problem.residual) if problem.observed is None else problem.observed
        total, count = own.detach().clone(), observed.to(own.device).sum(-1, dtype=own.dtype)
        processes.all_reduce_sum([total, count])
        total, count = (total + size * (own - own.detach())).to(target.device), count.to(target.device)
        return sum(log_priors(self, total), total) / count.clamp_min(1)


class _OtherRanks:
    """`OtherRows` by one all-reduce. A later call, from a backward pass that not every rank need take, repeats it."""

    sums: Sums | None = None

    def __call__(self, own: Sums) -> Sums:
        if self.sums is None:
            totals = [part.detach().clone() for part in own]
            processes.all_reduce_sum(totals)
            self.sums = Sums(*(total - part.detach() for total, part in zip(totals, own, strict=True)))
        return self.sums
