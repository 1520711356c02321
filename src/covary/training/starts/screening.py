"""Choosing the start of a fit: where to hold the `Race`, and how to carry its result over to the model."""

import math
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor

from covary._runtime import processes
from covary._runtime.threads import one_blas_thread
from covary.kernels import InducingPointKernel
from covary.mlls import ExactMarginalLogLikelihood
from covary.module import Module
from covary.posterior.pairing import FORWARD_ERRORS
from covary.training.distributed.job import broadcast_module
from covary.training.objectives.coordinates import Coordinates
from covary.training.objectives.flat import BAD_STEP
from covary.training.optimizers.landscape import Climb, Landscape, landscape_of
from covary.training.starts.data_scales import rows_at_all_scales
from covary.training.starts.initializer import SHAPES, Initializer
from covary.training.starts.pilot import known_noise_of, pilot_of, slows_a_race
from covary.training.starts.proposals import Proposals
from covary.training.starts.race import BatchRace, Race, distinct
from covary.training.starts.saas import sparse_starts

_PILOT_ROWS, _MAX_ROWS_WITHOUT_PILOT, _MANY_ROWS = 256, 320, 10_000
_MAX_VARIATIONAL_NOISE_DROP = 3.0  # in its logarithm, below the first guess
_MAX_FINALISTS, _CLOSE = 3, 8.0  # all the rows may reverse a lead of that many nats on a few
_STEPS_FROM_EARLIER = 5


def best_start(start: Initializer, landscape: Landscape, earlier: np.ndarray | None = None) -> np.ndarray:
    """The vector from which to search an exact GP's objective.

    Args:
        start: It has made its first guess.
        landscape: The objective, in coordinates that start at that guess.
        earlier: The result of an earlier fit, as values or their logarithms. It competes with the new starts, since a
            part that was idle on other data has no gradient by which to return.
    """
    space = landscape.space
    start.limit(space)
    proposals = Proposals(start, space)
    if earlier is None:
        return _best_new_start(start, landscape, proposals)
    known = landscape.climb(np.clip(space.vector_at(earlier), *space.bounds), _STEPS_FROM_EARLIER)
    space.assign(space.start)
    new = _best_new_start(start, landscape, proposals)
    return new if landscape.value(new) > known.value else known.vector


def _best_new_start(start: Initializer, landscape: Landscape, proposals: Proposals) -> np.ndarray:
    space = landscape.space
    saas = [_applied(guess, start, space) for guess in sparse_starts(start)]
    if not (proposals.lengths or proposals.periods or saas):
        return landscape.start
    is_sparse = any(isinstance(module, InducingPointKernel) for module in start.modules)
    is_large = start.targets.shape[-2 if start.multitask else -1 :].numel() > _MAX_ROWS_WITHOUT_PILOT
    plain = proposals.plain()
    if saas or _learns_features(start):
        return max([*plain, *saas], key=landscape.value)
    if not (is_sparse or is_large or slows_a_race(start.likelihood)):
        summits = _raced(start.model, landscape, proposals)
        return summits[0].vector if summits else landscape.start
    space.assign(space.start)
    noise = known_noise_of(start.model.likelihood)
    if noise is not None and is_sparse:  # the rows may be a sample of several processes', which comes without its noise
        axis = -2 if start.multitask else -1
        totals = torch.stack([noise.nansum(axis, keepdim=True), noise.isfinite().sum(axis, keepdim=True)]).double()
        processes.all_reduce_sum([totals])
        noise = (totals[0] / totals[1]).to(noise).repeat_interleave(start.inputs[0].shape[-2], axis)
    found = _pilot_summits(start, space, noise, landscape.max_steps)
    finalists = [proposals.awakened(vector) for vector in found]
    if is_sparse:  # what the inducing points cannot explain is noise, and they may not resolve the best scale at all
        finalists = [proposals.noisier(vector, nats) for vector in finalists for nats in (0, 2, 4, 7)]
    if is_sparse or not finalists:
        finalists += plain
    elif landscape.count > _MANY_ROWS:  # they may show what the pilot's cannot, and their solver gives a value cheaply
        finalists += plain[::-3]  # the scales in steps of about five, with little and much noise in turn
    return finalists[0] if len(finalists) == 1 else max(finalists, key=landscape.value)


def start_variational(start: Initializer, known_noise: Tensor | None) -> None:
    """Give a variational GP the hyperparameters that are best for its exact prior on a sample."""
    start.first_guess()
    broadcast_module(start.model)
    if any(name in SHAPES for _, name in start.chosen):
        _pilot_summits(start, None, known_noise)


def _raced(model: Any, landscape: Landscape, proposals: Proposals) -> list[Climb]:
    """The summits of an exact GP's landscape, from best to worst."""
    space, inputs, targets = landscape.space, model.train_inputs, model.train_targets
    batch = targets.shape[: -1 - len(model._covary_task_shape())]
    if batch.numel() == 1 or any(parameter.shape[: len(batch)] != batch for parameter in space.parameters):
        return Race(landscape, proposals).run()
    evidence = ExactMarginalLogLikelihood(model.likelihood, model)

    def values(vector: np.ndarray) -> np.ndarray:
        space.assign(vector)
        found = torch.full((batch.numel(),), -math.inf, dtype=torch.float64, device="cpu")
        with suppress(*BAD_STEP):
            each = evidence(model(*inputs), targets, *[inputs] * model.likelihood.noise_needs_inputs)
            found = (
                each.detach().cpu().double().reshape(-1, len(found)).sum(0).nan_to_num(-math.inf, -math.inf, -math.inf)
            )
        processes.broadcast_from_rank0([found])
        return found.numpy()

    members = [np.arange(batch.numel()).repeat(p.numel() // batch.numel()) for p in space.parameters]
    return BatchRace(landscape, proposals, np.concatenate(members), values).run()


def _learns_features(start: Initializer) -> bool:
    """Whether a network is trained too. An optimum for the features that it starts with would mislead."""
    foreign = (module for module in start.modules if not isinstance(module, Module))
    return any(parameter.requires_grad for module in foreign for parameter in module.parameters(recurse=False))


def _pilot_summits(
    start: Initializer, space: Coordinates | None, known_noise: Tensor | None, max_steps: float = math.inf
) -> list[np.ndarray]:
    """The best local optima on a subset of the rows, in those coordinates. The model is left at the best of all."""
    x, targets, axis = start.inputs[0], start.given_targets, -2 if start.multitask else -1
    count, tasks = x.shape[-2], targets.shape[-1] if start.multitask else 1
    if known_noise is not None and known_noise.shape[axis:][:1] != (count,):
        return []
    rows, most = np.arange(count), max(_PILOT_ROWS // tasks, 30)
    if count > max(_MAX_ROWS_WITHOUT_PILOT // tasks, most):
        rows = rows_at_all_scales(x.detach().reshape(-1, *x.shape[-2:])[0].cpu().double().numpy(), most)
    index = torch.from_numpy(rows).to(x.device)
    inputs = tuple(each.index_select(-2, index) for each in start.inputs)
    noise = None if known_noise is None else known_noise.index_select(axis, index)
    with pilot_of(start.model, inputs, targets.index_select(axis, index), noise) as evidence:
        own = start.coordinates(evidence)
        proposals, found = Proposals(start, own), []
        if space is None:  # inducing points and minibatches cannot fit as closely as the exact prior
            lower = own.bounds[0]
            lower[proposals.noise] = np.maximum(lower, own.start - _MAX_VARIATIONAL_NOISE_DROP)[proposals.noise]
        try:
            # A forward may refuse any rows but its own.
            with suppress(*FORWARD_ERRORS), one_blas_thread():
                start.limit(own)
                landscape = landscape_of(evidence.model, evidence, own)
                landscape.max_steps = max_steps
                if _learns_features(start):
                    found = [max(proposals.plain(), key=landscape.value)]
                else:
                    summits = _raced(evidence.model, landscape, proposals)
                    close = [s for s in summits if (summits[0].value - s.value) * landscape.count < _CLOSE]
                    found = distinct([summit.vector for summit in close], proposals)[:_MAX_FINALISTS]
        finally:
            own.assign(proposals.awakened(found[0]) if found else own.start)
    return [] if space is None else [_transferred(vector, own, space) for vector in found]


def _applied(guess: Callable[[], None], start: Initializer, space: Coordinates) -> np.ndarray:
    """The vector of the parameters that a function sets."""
    guess()
    own = start.coordinates(start.model, with_periods=False)
    return _transferred(own.start, own, space)


def _transferred(vector: np.ndarray, source: Coordinates, target: Coordinates) -> np.ndarray:
    """The target's start, with the entries of the parameters that the source has too."""
    parts = dict(zip(map(id, source.parameters), _split(vector, source), strict=True))
    own = zip(target.parameters, _split(target.start, target), strict=True)
    return np.clip(np.concatenate([parts.get(id(parameter), part) for parameter, part in own]), *target.bounds)


def _split(vector: np.ndarray, space: Coordinates) -> list[np.ndarray]:
    return np.split(vector, np.cumsum([parameter.numel() for parameter in space.parameters])[:-1])
