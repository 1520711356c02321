"""An objective with the optimizer that suits it: what the choice of a start explores, and what a fit climbs."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from torch import Tensor, from_numpy

from covary._runtime import processes
from covary.mlls import ExactMarginalLogLikelihood, MarginalLogLikelihood
from covary.models import ExactGP
from covary.training.objectives.coordinates import Coordinates
from covary.training.objectives.direct import DirectObjective, direct_objective
from covary.training.objectives.flat import Evaluation, FlatObjective
from covary.training.objectives.general import GeneralObjective
from covary.training.optimizers import lbfgs, newton
from covary.training.optimizers.lbfgs import History, Outcome

Progress = newton.Progress | lbfgs.Progress
Observer = Callable[[FlatObjective, np.ndarray, Evaluation], None]


class Climb(NamedTuple):
    """Where some steps led, and whether they found a maximum."""

    value: float
    vector: np.ndarray
    converged: bool


class Landscape:
    """Evaluates and climbs an objective: by Newton steps if it gives its information, and by L-BFGS if not.

    Args:
        objective: The function, for each observation.
        space: Its coordinates.
        count: The number of observations, so that ``value * count`` is in nats.
        observer: Called after each evaluation.
        max_steps: A limit on the steps of any `climb`.
    """

    def __init__(
        self,
        objective: FlatObjective,
        space: Coordinates,
        count: float,
        observer: Observer = lambda objective, vector, found: None,
        max_steps: float = math.inf,
    ) -> None:
        self.objective, self.space, self.count = objective, space, count
        self.observer, self.max_steps = observer, max_steps
        self.start, self.bounds = space.start, space.bounds
        self.is_compiled = isinstance(objective, DirectObjective)
        """Whether an evaluation calls none of the model's modules."""
        self._paused: dict[bytes, tuple[Progress, History]] = {}

    def __call__(self, vector: np.ndarray, order: int = 1) -> Evaluation:
        found = self.objective(vector, order)
        self.observer(self.objective, vector, found)
        return found

    def value(self, vector: np.ndarray) -> float:
        """The value alone, or ``-inf`` where it is undefined."""
        return self(vector, 0).value

    def climb(self, vector: np.ndarray, steps: int, tolerance: float = 1e-8) -> Climb:
        """Take up to this many steps. A later run from the vector that it returns goes on from there."""
        history = lbfgs.empty_history()
        outcome, end = self.run(vector, int(min(steps, self.max_steps)), tolerance, history)
        if end is None:
            return Climb(-math.inf, vector, False)
        at = np.asarray(end.at)
        if isinstance(end, lbfgs.Progress):  # what was a stall at this tolerance may be none at the next run's
            end = end._replace(stalls=0)
        self._paused[at.tobytes()] = end._replace(iteration=0), history
        return Climb(-outcome.loss, at, outcome.converged)

    def run(
        self,
        start: np.ndarray | Progress,
        max_iterations: int,
        tolerance: float,
        history: History,
        on_step: Callable[[Progress], None] = lambda progress: None,
        resolution: float = 0.0,
    ) -> tuple[Outcome, Progress | None]:
        """One run from a vector, or the rest of one. `lbfgs.minimize` describes the arguments."""
        if isinstance(start, np.ndarray) and start.tobytes() in self._paused:
            start, pairs = self._paused[start.tobytes()]
            history.extend(pairs)
        if isinstance(start, np.ndarray):
            found = self(start, 2)
            if found.value == -math.inf:
                return lbfgs.UNDEFINED_START, None
            if found.information is None:
                start = lbfgs.Progress(0, 0, from_numpy(start), -found.value, from_numpy(-found.gradient))
            else:
                start = newton.begin(start, found)
        if isinstance(start, newton.Progress):
            return newton.maximize(self, start, self.bounds, max_iterations, max(tolerance, resolution), on_step)
        lower, upper = map(from_numpy, self.bounds)
        return lbfgs.minimize(self._loss, start, lower, upper, max_iterations, tolerance, history, on_step, resolution)

    def _loss(self, point: Tensor) -> tuple[float, Tensor] | None:
        found = self(point.numpy())
        return None if found.value == -math.inf else (-found.value, from_numpy(-found.gradient))


def direct_equivalent(general: GeneralObjective, vector: np.ndarray, value: float) -> DirectObjective | None:
    """The same objective without the model's modules, if there is one and it has this value at that vector.

    The model's parameters must be at the vector.
    """
    if (
        value == -math.inf
        or type(general.objective) is not ExactMarginalLogLikelihood
        or "forward" in vars(general.objective)
    ):
        return None
    if vector is not general.space.start:
        general.space.assign(general.space.start)
    direct = direct_objective(general.model, general.objective, general.targets, general.space)
    if processes.rank_and_size()[1] > 1 and not all(processes.all_gather_objects(direct is not None)):
        return None
    agrees = direct is not None and agree(general.space, value, direct(vector, 0).value)
    return direct if agrees else None


def agree(space: Coordinates, own: float, direct: float) -> bool:
    """Whether two values of an objective differ by no more than the rounding of the model's parameters explains."""
    tolerance = 1e-6 if all(parameter.element_size() == 8 for parameter in space.parameters) else 1e-4
    return math.isfinite(own) and math.isclose(own, direct, rel_tol=tolerance, abs_tol=tolerance)


def landscape_of(model: ExactGP, objective: MarginalLogLikelihood, space: Coordinates) -> Landscape:
    """The quickest landscape of an exact GP in training mode, for one process."""
    general = GeneralObjective(model, objective, space)
    direct = direct_equivalent(general, space.start, general(space.start, 0).value)
    return Landscape(direct or general, space, general.inputs[0].shape[-2])
