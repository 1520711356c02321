"""Fitting an exact GP: choosing a start, climbing from it, checking the result, and resuming all that.

A solver may list cheaper approximations of itself as its ``fit_stages``. Each stage starts at the best of the last.
"""

import math
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor, from_numpy
from tqdm import tqdm

from covary import settings
from covary._runtime import processes
from covary._runtime.tensors import to_float64_if_supported
from covary.errors import NanError
from covary.mlls import ExactMarginalLogLikelihood, LaplaceMarginalLogLikelihood, MarginalLogLikelihood
from covary.models import ExactGP, LaplaceGP
from covary.models.exact_conditioning import set_solver, solver_of
from covary.solvers import Solver
from covary.training.checkpoints import Checkpoint, tolerance_for
from covary.training.distributed.job import broadcast_module
from covary.training.distributed.shards import Sample, ShardedMarginalLogLikelihood
from covary.training.earlier_objectives import exact_may_differ
from covary.training.objectives.coordinates import Coordinates
from covary.training.objectives.direct import DirectObjective, direct_objective
from covary.training.objectives.flat import Evaluation, FlatObjective
from covary.training.objectives.general import GeneralObjective
from covary.training.optimizers import lbfgs, newton
from covary.training.optimizers.landscape import Landscape, Progress, agree, direct_equivalent
from covary.training.optimizers.lbfgs import Outcome
from covary.training.standard_errors import has_few_parameters, observed_information, standard_errors
from covary.training.starts import laplace
from covary.training.starts.defaults import fitted_parameters, reset
from covary.training.starts.initializer import Initializer
from covary.training.starts.screening import best_start
from covary.training.state import State, restore, snapshot

_EARLY_STAGE_TOLERANCE = 1e-5
_EVIDENCES = ExactMarginalLogLikelihood, LaplaceMarginalLogLikelihood, ShardedMarginalLogLikelihood


class Search:
    """The runs of an optimizer over an exact GP's hyperparameters.

    It climbs a `DirectObjective` while that agrees with the model's own, and the model's own otherwise. It keeps the
    best point so far, and all the progress that a checkpoint stores.

    Args:
        model: The GP, in training mode.
        objective: What to maximize. Its parameters are those that are searched.
        bar: Counts the evaluations.
        checkpoint: Where progress is saved, and resumed from.
    """

    space: Coordinates
    general: GeneralObjective
    direct: DirectObjective | None = None

    def __init__(self, model: ExactGP, objective: MarginalLogLikelihood, bar: tqdm, checkpoint: Checkpoint) -> None:
        assert model.train_inputs is not None and model.train_targets is not None
        self.model, self.objective, self.bar, self.checkpoint = model, objective, bar, checkpoint
        self.inputs, self.targets = model.train_inputs, to_float64_if_supported(model.train_targets)
        with torch.no_grad():  # bad data is an error, not a bad step
            count = model(*self.inputs).problem_for(self.targets, "train_targets").count()
        self.counts = np.array(count.tolist() if isinstance(count, Tensor) else count, float)
        """The number of observations, for each member of the batch."""
        self.evaluations, self.best, self.best_point = 0, -math.inf, np.zeros(0)
        self.best_state: State = snapshot(objective)
        self.is_assigned = True
        """Whether `best_state` is at `best_point`. A direct evaluation leaves the model alone."""
        self.information: np.ndarray | None = None
        """The information at the best point, if its evaluation gave one."""
        self.jitter = 0.0
        """The jitter that the best value needed."""
        self.errors: np.ndarray | None = None
        """The standard errors of the result, if it has any."""
        self.stage, self.history = 0, lbfgs.empty_history()
        self.points: list[np.ndarray] = []
        """The starting vectors of this stage's runs."""
        self.outcomes: list[Outcome] = []
        """The outcomes of the runs that have finished."""
        self.opening: list[State] = []
        """The state that this stage evaluated first. Resuming replays it, since a solver may cache what it saw."""
        self.first_value: float | None = None
        self.progress: Progress | None = None

    def restore_best(self) -> None:
        restore(self.objective, self.best_state)
        if not self.is_assigned:
            self.space.assign(self.best_point)

    def _observe(self, objective: FlatObjective, vector: np.ndarray, found: Evaluation) -> None:
        """Count an evaluation, and record it if it is the best so far."""
        if found.value >= self.best and found.value > -math.inf:
            self.best_point, self.information, self.is_assigned = vector.copy(), found.information, False
            if objective is self.general:
                self.best_state, self.is_assigned, self.jitter = snapshot(self.objective), True, self.general.jitter
            self.best = found.value
            if not self.bar.disable:
                self.bar.set_postfix_str(f"objective {self.best:.5g}", refresh=False)
        self.evaluations += 1
        self.bar.update()

    def _own_value(self, vector: np.ndarray, is_assigned: bool = False) -> float:
        """Evaluate the model's own objective."""
        found = Evaluation(self.general.present_value(), 0 * vector) if is_assigned else self.general(vector, 0)
        self._observe(self.general, vector, found)
        return found.value

    def _landscape(self, max_steps: float = math.inf) -> Landscape:
        return Landscape(self.direct or self.general, self.space, self.counts.mean(), self._observe, max_steps)

    def _threads(self) -> AbstractContextManager[object]:
        return nullcontext() if self.direct is None else self.direct.threads()

    def run(
        self, restarts: int, max_iterations: int, tolerance: float, seed: int, sample: Sample | None, with_errors: bool
    ) -> Outcome:
        """Run every stage, and return the outcome of the last one's best run.

        Initial values are chosen from the ``sample``, or else from the model's own data. The rest are options of `fit`.
        """
        own, saved = solver_of(self.model), self.checkpoint.saved
        count = 0 if isinstance(self.model, LaplaceGP) else self.inputs[0].shape[-2]  # a mode takes no minibatches
        stages: list[Solver | None] = [own] if own is None else [*own.fit_stages(count)]
        if sample is not None:
            processes.all_reduce_sum([from_numpy(self.counts)])
        try:
            set_solver(self.model, stages[0 if saved is None else min(saved["stage"], len(stages) - 1)])
            if saved is not None and self._resume(saved):
                landscape = self._landscape()
            else:
                set_solver(self.model, stages[0])
                landscape = self._start(restarts, max_iterations, seed, sample)
            if not self.space.parameters:
                self.outcomes, self.stage = [Outcome(-self.best, 0, True, "there is nothing to train")], len(stages) - 1
            while self.stage < len(stages) - 1:
                self._descend(landscape, max_iterations, max(tolerance, _EARLY_STAGE_TOLERANCE))
                # The next stage's objective is similar, so any L-BFGS history is kept.
                self.stage, self.points, self.outcomes = self.stage + 1, [self.best_point], []
                set_solver(self.model, stages[self.stage])
                self._open_stage(self.best_point)
                landscape = self._landscape()
            if self.space.parameters:
                self._descend(landscape, max_iterations, tolerance)
                if with_errors and self.errors is None and min(self.outcomes).converged:
                    self.errors = self._standard_errors()
                self.checkpoint.offer(self._state, last=True)
        finally:
            set_solver(self.model, own)
        if stages[-1] is not own:
            self.best = -math.inf
            if self._own_value(self.best_point) == -math.inf:
                self._explain_failure()
        return min(self.outcomes)

    @torch.no_grad()
    def _start(self, restarts: int, max_iterations: int, seed: int, sample: Sample | None) -> Landscape:
        """Set up the coordinates, choose the best start, and place the restarts around it."""
        start = earlier = None
        is_laplace = isinstance(self.model, LaplaceGP)
        if self.checkpoint.saved is None:
            if fitted := fitted_parameters(self.model):
                earlier = Coordinates(self.objective).start
                processes.broadcast_from_rank0([from_numpy(earlier)])
                reset(fitted)
            with settings.debug(sample is None and settings.debug.on()):  # a sample is not the training inputs
                start = Initializer(self.model, *(sample or (self.inputs, self.targets)))
                laplace.first_guess(start) if is_laplace else start.first_guess()
                broadcast_module(self.objective)
                self._use(start.coordinates(self.objective))
        self._open_stage(first := self.space.start)
        landscape = self._landscape(max_iterations)
        if start is not None and self.space.parameters:
            with self._threads():
                first = (laplace.best_start if is_laplace else best_start)(start, landscape, earlier)
        if self.best == -math.inf:  # the user's own values may work
            self.restore_best()
            self._use(
                Coordinates(self.objective) if start is None else start.coordinates(self.objective, with_periods=False)
            )
            self._open_stage(first := self.space.start)
            landscape = self._landscape()
        if self.best == -math.inf:
            self._explain_failure()
        generator = torch.Generator().manual_seed(seed)
        self.points = [first, *(self.space.random_restart(first, generator) for _ in range(restarts))]
        return landscape

    def _explain_failure(self) -> NoReturn:
        """Raise the error that makes the objective undefined at the model's parameters."""
        with processes.failing_together():
            value = self.general.compute().item()
        raise NanError(f"The objective is {value}. Check the priors and the scale of the data.")

    def _use(self, space: Coordinates) -> None:
        self.space, self.general = space, GeneralObjective(self.model, self.objective, space)

    def _open_stage(self, vector: np.ndarray) -> None:
        """Evaluate the model's own objective, and take the direct one if that agrees with it."""
        self.space.assign(vector)
        self.best, self.direct, self.opening = -math.inf, None, [snapshot(self.objective)]
        value = self._own_value(vector, is_assigned=True)
        self.first_value = value if value > -math.inf else None
        self.direct = direct_equivalent(self.general, vector, value)

    def _descend(self, landscape: Landscape, max_iterations: int, tolerance: float) -> None:
        """Make this stage's remaining runs, and check their result."""

        def on_step(progress: Progress) -> None:
            self.progress = progress
            self.checkpoint.offer(self._state)

        resolution = (solver_of(self.model) or Solver).fit_tolerance
        for point in self.points[len(self.outcomes) :]:
            origin = self.progress or point
            with self._threads():
                outcome, _ = landscape.run(origin, max_iterations, tolerance, self.history, on_step, resolution)
            self.outcomes.append(outcome)
            self.progress = None
            if len(self.points) > 1:
                self.history.clear()
        if self.direct is not None and not self._confirmed(self.direct, max_iterations):
            self._descend(self._landscape(), max_iterations, tolerance)

    def _confirmed(self, direct: DirectObjective, max_iterations: int) -> bool:
        """Leave the direct objective. If the model's own does not bear out its result, set up the runs to be made."""
        claimed, point, information, outcome = self.best, self.best_point, self.information, min(self.outcomes)
        self.direct, self.best = None, -math.inf
        if not agree(self.space, self._own_value(point), claimed):
            self._own_value(self.space.start if not self.stage else self.points[0])
            self.points = [self.best_point, *self.points[1:]]
        elif not outcome.converged and outcome.iterations < max_iterations:
            self.points = [point]  # the model's own can add jitter, and L-BFGS needs no information
        else:
            self.information = direct(point, 2).information if information is None else information
            return True
        self.outcomes = []
        return False

    def _standard_errors(self) -> np.ndarray | None:
        if type(self.objective) not in _EVIDENCES:
            return None  # the curvature of anything but a likelihood is no precision
        information, accuracy = self.information, 1e-10
        if information is None:
            if not has_few_parameters(self.space):
                return None
            is_exact = tolerance_for(self.objective) < 1e-5 and not (solver_of(self.model) or Solver).fit_tolerance
            step = 1e-5 if is_exact else 1e-3
            information, accuracy = observed_information(self.general, self.space, self.best_point, step), 10 * step
        return standard_errors(information, self.space, self.best_point, self.counts, accuracy)

    # Checkpoints. These names are stored in files.

    _STORED = "stage", "evaluations", "best", "best_state", "is_assigned", "opening", "first_value", "jitter"
    _ARRAYS = "best_point", "information", "errors"

    def _state(self) -> dict[str, Any]:
        model, own_best = snapshot(self.objective), self.best
        if not self.is_assigned:  # what a resumed fit is to reproduce
            self.restore_best()
            own_best = self.general.present_value()
            restore(self.objective, model)
        return {name: _as_stored(getattr(self, name)) for name in (*self._STORED, *self._ARRAYS)} | {
            "points": [*map(from_numpy, self.points)],
            "outcomes": self.outcomes,
            "progress": self.progress and [*map(_as_stored, self.progress)],
            "history": [*self.history],
            "box": [*map(from_numpy, (self.space.bounds[0], self.space.start, self.space.bounds[1]))],
            "scales": [axis.scale for axis in self.space.axes],
            "centers": [self.space.centers.get(id(parameter)) for parameter in self.space.parameters],
            "model": model,
            "own_best": own_best,
            "is_direct": self.direct is not None,
        }

    @torch.no_grad()
    def _resume(self, saved: dict[str, Any]) -> bool:
        """Load a checkpoint's state. False if only its parameters can be used, as the start of a new search."""
        self.checkpoint.require_same_buffers(saved["model"], saved["best_state"], *saved["opening"][:1])
        restore(self.objective, saved["model"])
        trainable = [p for p in self.objective.parameters() if p.requires_grad and p.numel()]
        scales = dict(zip(map(id, trainable), saved["scales"], strict=True))
        centers = {id(p): at for p, at in zip(trainable, saved.get("centers", ()), strict=False) if at is not None}
        self._use(Coordinates(self.objective, scales, scales, centers))
        lower, self.space.start, upper = map(_as_array, saved["box"])
        self.space.bounds, is_current = (lower, upper), self.checkpoint.version > 1
        if not self._reproduces(saved) and (is_current or not exact_may_differ(self.objective, self._solver())):
            raise self.checkpoint.mismatch("another model", "the objective at the same parameters")
        if not is_current:
            restore(self.objective, saved["best_state"])
            self.best_state = snapshot(self.objective)
            self._use(Coordinates(self.objective, scales, scales))
            return False
        vars(self).update({name: saved[name] for name in self._STORED})
        vars(self).update({name: _as_array(saved[name]) for name in self._ARRAYS})
        self.points = [*map(_as_array, saved["points"])]
        self.outcomes = [Outcome(*outcome) for outcome in saved["outcomes"]]
        if (progress := saved["progress"]) and len(progress) == len(newton.Progress._fields):
            self.progress = newton.Progress(*map(_as_array, progress))
        elif progress:
            self.progress = lbfgs.Progress(*progress)
        self.history.extend(saved["history"])
        if saved["is_direct"]:
            self.space.assign(self.space.start)
            self.direct = direct_objective(self.model, self.objective, self.targets, self.space)
            if self.direct is None:  # a hook has been added, say: go on from the best point by the model's own
                self.points, self.outcomes, self.progress, self.best = [self.best_point], [], None, -math.inf
        restore(self.objective, saved["model"])
        return True

    def _solver(self) -> Solver:
        marginal = self.model.likelihood(self.model(*self.inputs), *self.general.params)
        return marginal.problem_for(self.targets, "train_targets").solver

    def _reproduces(self, saved: dict[str, Any]) -> bool:
        """Whether the objective has the saved values at the saved parameters."""
        value, best = -math.inf, saved.get("own_best", saved["best"])
        for state in saved["opening"]:
            restore(self.objective, state)
            value = self.general.present_value()
        if saved["first_value"] is not None and not _is_close(
            value, saved["first_value"], tolerance_for(self.objective)
        ):
            return False
        if not math.isfinite(best) or saved.get("jitter"):
            return True
        # A change to forward may not show at the start, where a weight can be zero. Rounding is larger at the best.
        restore(self.objective, saved["best_state"])
        if not saved.get("is_assigned", True):
            self.space.assign(saved["best_point"].numpy())
        return _is_close(self.general.present_value(), best, 1e-4)


def _is_close(value: float, stored: float, tolerance: float) -> bool:
    return math.isclose(value, stored, rel_tol=tolerance, abs_tol=tolerance)


def _as_stored(value: Any) -> Any:
    return from_numpy(value) if isinstance(value, np.ndarray) else value


def _as_array(value: Any) -> Any:
    return value.numpy() if isinstance(value, Tensor) else value
