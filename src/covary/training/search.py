"""Fitting an exact GP: L-BFGS from the best of a few initial guesses.

A solver may list cheaper approximations of itself as its ``fit_stages``. Each stage starts at the best of the last.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from covary import settings
from covary._runtime import processes
from covary._runtime.tensors import to_float64_if_supported
from covary.errors import NanError
from covary.mlls import MarginalLogLikelihood
from covary.models import ExactGP
from covary.models.exact_conditioning import set_solver, solver_of
from covary.solvers import Solver
from covary.training.checkpoints import Checkpoint, tolerance_for
from covary.training.coordinates import Coordinates
from covary.training.distributed.job import broadcast_module
from covary.training.distributed.shards import Sample
from covary.training.earlier_objectives import exact_may_differ
from covary.training.lbfgs import Outcome, Progress, empty_history
from covary.training.objective import BAD_STEP, maximize, undefined
from covary.training.start import Initializer
from covary.training.state import State, restore, snapshot

_EARLY_STAGE_TOLERANCE = 1e-5


class Search:
    """The `FlatObjective` of any exact GP, by autograd, and the runs of L-BFGS over it.

    It keeps a snapshot of the model at the best value so far, and all the progress that a checkpoint stores.

    Args:
        model: The GP, in training mode.
        objective: What to maximize. Its parameters are those that are searched.
        bar: Counts the evaluations.
        checkpoint: Where progress is saved, and resumed from.
    """

    def __init__(self, model: ExactGP, objective: MarginalLogLikelihood, bar: tqdm, checkpoint: Checkpoint) -> None:
        assert model.train_inputs is not None and model.train_targets is not None
        self.model, self.objective, self.bar, self.checkpoint = model, objective, bar, checkpoint
        self.inputs, targets = model.train_inputs, model.train_targets
        # Float64 targets promote the whole computation. Float32 rounding would defeat the line search.
        self.targets = to_float64_if_supported(targets)
        with torch.no_grad():
            model(*self.inputs).problem_for(self.targets, "train_targets")  # bad data is an error, not a bad step
        self.params = [self.inputs] if model.likelihood.noise_needs_inputs else []
        self.evaluations, self.best, self.best_state = 0, -math.inf, snapshot(objective)
        self.jitter = 0.0
        """The jitter that the best value needed."""
        self.stage, self.history = 0, empty_history()
        self.points: list[Tensor] = []
        """The starting vectors of this stage's runs."""
        self.outcomes: list[Outcome] = []
        """The outcomes of the runs that have finished."""
        self.opening: list[State] = []
        """The states evaluated in this stage up to its first success. Resuming replays them: a solver may cache."""
        self.first_value: float | None = None
        self.progress: Progress | None = None

    def restore_best(self) -> None:
        restore(self.objective, self.best_state)

    def _value(self) -> Tensor:
        value = self.objective(self.model(*self.inputs), self.targets, *self.params).sum()
        processes.broadcast_from_rank0([value])  # machines may round differently, but must take the same steps
        if not value.isfinite():
            raise NanError(f"The objective is {value.item()}. Check the priors and the scale of the data.")
        return value

    def _evaluate(self) -> Tensor:
        """The objective at the model's current parameters, which are recorded if they are the best so far."""
        self.evaluations += 1
        self.bar.update()
        if self.first_value is None:
            self.opening.append(snapshot(self.objective))
        with settings._jitter_log(added := {0.0}):
            value = self._value()
        if self.first_value is None:
            self.first_value = value.item()
        if value.item() > self.best:
            self.best_state, self.best, self.jitter = snapshot(self.objective), value.item(), max(added)
            self.bar.set_postfix_str(f"objective {self.best:.5g}", refresh=False)
        return value

    def _try(self, prepare: Callable[[], None]) -> Tensor | None:
        """Set the parameters by ``prepare`` and evaluate. None on every rank, if the objective is undefined on any."""

        def action() -> Tensor:
            prepare()
            return self._evaluate()

        return processes.attempt_on_all(action, BAD_STEP)

    def run(self, restarts: int, max_iterations: int, tolerance: float, seed: int, sample: Sample | None) -> Outcome:
        """Run every stage, and return the outcome of the last one's best run.

        Initial values are chosen from the ``sample``, or else from the model's own data. The rest are options of `fit`.
        """
        own, saved = solver_of(self.model), self.checkpoint.saved
        stages: list[Solver | None] = [own] if own is None else [*own.fit_stages(self.inputs[0].shape[-2])]
        try:
            set_solver(self.model, stages[0 if saved is None else saved["stage"]])
            if saved is None or not self._resume(saved):
                set_solver(self.model, stages[0])
                self._start(restarts, seed, sample)
            if not self.space.parameters:
                self.outcomes, self.stage = [Outcome(-self.best, 0, True, "there is nothing to train")], len(stages) - 1
            while self.space.parameters:
                last = self.stage == len(stages) - 1
                for point in self.points[len(self.outcomes) :]:
                    self._descend(point, max_iterations, tolerance if last else max(tolerance, _EARLY_STAGE_TOLERANCE))
                if last:
                    self.checkpoint.offer(self._state, last=True)
                    break
                # The next stage's objective is similar, so the L-BFGS history is kept.
                self.stage, self.best, self.points = self.stage + 1, -math.inf, [self.best_point]
                set_solver(self.model, stages[self.stage])
                self.outcomes, self.opening, self.first_value = [], [], None
        finally:
            set_solver(self.model, own)
        if stages[-1] is not own:
            self.restore_best()
            self.best = -math.inf
            with torch.no_grad():
                self._evaluate()
        return min(self.outcomes)

    @torch.no_grad()
    def _start(self, restarts: int, seed: int, sample: Sample | None) -> None:
        """Try the initial guesses, and set up the coordinates and the restarts around the best."""

        def take(guess: Callable[[], None]) -> None:
            guess()
            broadcast_module(self.objective)

        with settings.debug(sample is None and settings.debug.on()):  # a sample is not the training inputs
            start = Initializer(self.model, *(sample or (self.inputs, self.targets)))
            for guess in start.candidates():
                self._try(partial(take, guess))
        self.restore_best()
        space = self.space = Coordinates(self.objective, start.scales, start.log_scales())
        if self.best == -math.inf:
            space.assign(space.start)
            self._evaluate()  # if the user's own values fail too, this says why
        generator = torch.Generator().manual_seed(seed)
        self.best_point = space.box[1]
        self.points = [self.best_point, *(space.random_restart(generator) for _ in range(restarts))]

    def _descend(self, start: Tensor, max_iterations: int, tolerance: float) -> None:
        """One run of L-BFGS, or the rest of one that was resumed."""

        def on_step(progress: Progress) -> None:
            self.progress = progress
            self.checkpoint.offer(self._state)

        origin, resolution = self.progress or start, (solver_of(self.model) or Solver).fit_tolerance
        options = {"history": self.history, "on_step": on_step, "resolution": resolution}
        self.outcomes.append(maximize(self, max_iterations, tolerance, origin, **options))
        self.progress = None
        if len(self.points) > 1:
            self.history.clear()

    # The `FlatObjective` protocol.

    @property
    def start(self) -> np.ndarray:
        return self.space.start

    @property
    def bounds(self) -> tuple[np.ndarray, np.ndarray]:
        return self.space.bounds

    def assign(self, vector: np.ndarray) -> None:
        self.space.assign(vector)

    def __call__(self, vector: np.ndarray) -> tuple[float, np.ndarray]:
        value = self._try(lambda: self.space.assign(vector))
        if value is None:
            return undefined(vector)
        gradient = self.space.gradient(value, point := torch.from_numpy(vector))
        processes.all_reduce_sum([gradient])
        if not gradient.isfinite().all():
            return undefined(vector)
        if value.item() >= self.best:
            self.best_point = point
        return value.item(), gradient.numpy() / processes.rank_and_size()[1]

    # Checkpoints. These names are stored in files.

    _STORED = "stage", "points", "evaluations", "best", "best_point", "best_state", "opening", "first_value"

    def _state(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self._STORED} | {
            "outcomes": self.outcomes,
            "jitter": self.jitter,
            "progress": self.progress,
            "history": [*self.history],
            "box": self.space.box,
            "scales": [axis.scale for axis in self.space.axes],
            "model": snapshot(self.objective),
        }

    @torch.no_grad()
    def _resume(self, saved: dict[str, Any]) -> bool:
        """Load a checkpoint's state. False if only its parameters can be used, as the start of a new search."""
        self.checkpoint.require_same_buffers(saved["model"], saved["best_state"], *saved["opening"][:1])
        if not self._reproduces(saved):
            if not (self.checkpoint.is_from_first_release and exact_may_differ(self.objective, self._solver())):
                raise self.checkpoint.mismatch("another model", "the objective at the same parameters")
            restore(self.objective, saved["best_state"])
            self.best_state = snapshot(self.objective)
            return False
        vars(self).update({name: saved[name] for name in self._STORED})
        self.outcomes, self.jitter = [Outcome(*outcome) for outcome in saved["outcomes"]], saved.get("jitter", 0.0)
        self.progress = saved["progress"] and Progress(*saved["progress"])
        self.history.extend(saved["history"])
        restore(self.objective, saved["model"])
        self.space = Coordinates(self.objective)
        self.space.box = saved["box"]
        for axis, scale in zip(self.space.axes, saved["scales"], strict=True):
            axis.scale = scale
        return True

    def _solver(self) -> Solver:
        marginal = self.model.likelihood(self.model(*self.inputs), *self.params)
        return marginal.problem_for(self.targets, "train_targets").solver

    def _reproduces(self, saved: dict[str, Any]) -> bool:
        """Whether the objective has the saved values at the saved parameters."""
        value = None
        for state in saved["opening"]:
            restore(self.objective, state)
            value = processes.attempt_on_all(self._value, BAD_STEP)
        if saved["first_value"] is not None and not _is_close(
            value, saved["first_value"], tolerance_for(self.objective)
        ):
            return False
        if not math.isfinite(saved["best"]) or saved.get("jitter"):
            return True
        # A change to forward may not show at the start, where a weight can be zero. Rounding is larger at the best.
        restore(self.objective, saved["best_state"])
        return _is_close(processes.attempt_on_all(self._value, BAD_STEP), saved["best"], 1e-4)


def _is_close(value: Tensor | None, stored: float, tolerance: float) -> bool:
    return value is not None and math.isclose(value, stored, rel_tol=tolerance, abs_tol=tolerance)
