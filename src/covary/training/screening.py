"""Choosing the start of a fit: screen many candidates by their values, climb from a few, then vary the best."""

import math
from collections.abc import Callable
from contextlib import suppress

import numpy as np
import torch
from torch import Tensor

from covary.kernels import InducingPointKernel
from covary.module import Module
from covary.posterior.pairing import FORWARD_ERRORS
from covary.training.coordinates import Coordinates
from covary.training.data_scales import rows_at_all_scales
from covary.training.distributed.job import broadcast_module
from covary.training.landscape import Climb, Landscape, landscape_of
from covary.training.pilot import known_noise_of, pilot_of
from covary.training.proposals import Group, Proposals
from covary.training.saas_start import sparse_starts
from covary.training.start import Initializer

SUBSET_ROWS = 300
_TOLERANCE = 0.03  # in nats, as are the next two
_WORTH_VARYING, _CLOSE = 0.3, 8.0
_LEG, _MAX_LEGS = 3, 12
T = dict(open=4, per=2, change=3, rounds=3, hope=3, near=0.7, margin=1e9)


class _Race:
    """Climbs from one start after another, and gives up on any climb that will not take the lead."""

    def __init__(self, landscape: Landscape, proposals: Proposals) -> None:
        self.landscape, self.proposals = landscape, proposals
        self.summits: list[Climb] = []
        """Where the climbs ended, from best to worst."""

    def finalists(self, groups: list[Group], count: int) -> list[np.ndarray]:
        """The best of each group by value, and then the second best, up to this many."""
        ranked = []
        for group in groups:
            values = np.array([self.landscape.value(vector) for vector in group])
            order = [i for i in np.argsort(-values, kind="stable")[: T["per"]] if values[i] > -math.inf]
            ranked += [(place, -values[i], group[i]) for place, i in enumerate(order)]
        return [entry[2] for entry in sorted(ranked, key=lambda entry: entry[:2])[:count]]

    def climb(self, vector: np.ndarray) -> None:
        count, before = self.landscape.count, -math.inf
        for _ in range(_MAX_LEGS):
            here = self.landscape.climb(vector, _LEG, _TOLERANCE / count)
            if here.converged or here.value == -math.inf:
                break
            if self.summits and here.value < self.summits[0].value:
                if here.value + T["hope"] * (here.value - before) < self.summits[0].value or self._is_known(here):
                    break
            vector, before = here.vector, here.value
        self.summits = sorted([*self.summits, here], key=lambda summit: -summit.value)

    def _is_known(self, here: Climb) -> bool:
        """Whether a climb is about to reach the summit of an earlier one."""
        at = self.proposals.awakened(here.vector)
        higher = (summit for summit in self.summits if summit.value >= here.value)
        return any(np.abs(self.proposals.awakened(summit.vector) - at).max() < T["near"] for summit in higher)

    def run(self) -> list[Climb]:
        for vector in self.finalists(self.proposals.openings(), T["open"]):
            self.climb(vector)
        for _ in range(T["rounds"] * bool(self.summits)):
            best = self.summits[0]
            for vector in self.finalists(self.proposals.changes(best.vector), T["change"]):
                self.climb(vector)
            if (self.summits[0].value - best.value) * self.landscape.count < _WORTH_VARYING:
                break
        return self.summits


def best_start(start: Initializer, landscape: Landscape) -> np.ndarray:
    """The vector from which to search an exact GP's objective, after ``start`` has made its first guess."""
    space = landscape.space
    proposals = Proposals(start, space)
    saas = [_applied(guess, start, space) for guess in sparse_starts(start)]
    if not (proposals.lengths or proposals.periods or saas):
        return landscape.start
    is_sparse = any(isinstance(module, InducingPointKernel) for module in start.modules)
    is_large = start.targets.shape[-2 if start.multitask else -1 :].numel() > 1.3 * SUBSET_ROWS
    plain = [vector for group in proposals.plain() for vector in group]
    if saas or _learns_features(start):
        return max([*plain, *saas], key=landscape.value)
    if not is_sparse and not is_large:
        summits = _Race(landscape, proposals).run()
        return summits[0].vector if summits else landscape.start
    space.assign(space.start)
    found = _pilot_summits(start, space, known_noise_of(start.model.likelihood), landscape.max_steps)
    finalists = [proposals.awakened(vector) for vector in found]
    if is_sparse:  # what the inducing points cannot explain is noise, and they may not resolve the best scale at all
        finalists = [proposals.noisier(vector, nats) for vector in finalists for nats in (0, 2, 4, 7)]
    if is_sparse or not finalists:
        finalists += plain
    return finalists[0] if len(finalists) == 1 else max(finalists, key=landscape.value)


def start_variational(start: Initializer, known_noise: Tensor | None) -> None:
    """Give a variational GP the hyperparameters that are best for its exact prior on a sample."""
    start.first_guess()
    broadcast_module(start.model)
    if start.chosen:
        _pilot_summits(start, None, known_noise)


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
    if known_noise is not None and known_noise.shape[-1] != count:
        return []
    rows, most = np.arange(count), max(SUBSET_ROWS // tasks, 30)
    if count > 1.3 * most:
        rows = rows_at_all_scales(x.detach().reshape(-1, *x.shape[-2:])[0].cpu().double().numpy(), most)
    index = torch.from_numpy(rows).to(x.device)
    inputs = tuple(each.index_select(-2, index) for each in start.inputs)
    noise = None if known_noise is None else known_noise.index_select(-1, index)
    with pilot_of(start.model, inputs, targets.index_select(axis, index), noise) as evidence:
        own = Coordinates(evidence, start.scales, start.log_scales())
        proposals, found = Proposals(start, own), []
        try:
            # A forward may refuse any rows but its own.
            with suppress(*FORWARD_ERRORS):
                landscape = landscape_of(evidence.model, evidence, own)
                landscape.max_steps = max_steps
                if _learns_features(start):
                    found = [max((vector for group in proposals.plain() for vector in group), key=landscape.value)]
                else:
                    summits = _Race(landscape, proposals).run()
                    close = [s for s in summits if (summits[0].value - s.value) * landscape.count < _CLOSE]
                    found = [summit.vector for summit in close[:3]]
        finally:
            own.assign(proposals.awakened(found[0]) if found else own.start)
    return [] if space is None else [_transferred(vector, own, space) for vector in found]


def _applied(guess: Callable[[], None], start: Initializer, space: Coordinates) -> np.ndarray:
    """The vector of the parameters that a function sets."""
    guess()
    own = Coordinates(start.model, start.scales)
    return _transferred(own.start, own, space)


def _transferred(vector: np.ndarray, source: Coordinates, target: Coordinates) -> np.ndarray:
    """The target's start, with the entries of the parameters that the source has too."""
    parts = dict(zip(map(id, source.parameters), _split(vector, source), strict=True))
    own = zip(target.parameters, _split(target.start, target), strict=True)
    return np.clip(np.concatenate([parts.get(id(parameter), part) for parameter, part in own]), *target.bounds)


def _split(vector: np.ndarray, space: Coordinates) -> list[np.ndarray]:
    return np.split(vector, np.cumsum([parameter.numel() for parameter in space.parameters])[:-1])
