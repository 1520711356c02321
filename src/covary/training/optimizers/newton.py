"""A trust-region search within bounds, on an objective's information with a secant correction.

The average information (Gilmour, Thompson and Cullis 1995) is near the Hessian where the model fits. A BFGS update by
the latest step supplies what it misses along the direction of travel.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from torch import from_numpy

from covary._runtime import processes
from covary.training.objectives.flat import Evaluation, FlatObjective
from covary.training.optimizers.lbfgs import STALLED_GRADIENT, Outcome

_FIRST_RADIUS, _MAX_RADIUS, _MIN_RADIUS = 2.0, 3.0, 1e-7  # in any one coordinate
_ROUNDING = 1e-14  # of the objective


class Progress(NamedTuple):
    """All that is needed to resume a run. Checkpoints store the fields in this order."""

    iteration: int
    radius: float
    at: np.ndarray
    value: float
    gradient: np.ndarray
    curvature: np.ndarray
    """The information at ``at``, after its corrections."""


def begin(at: np.ndarray, found: Evaluation) -> Progress:
    """A run that has yet to take its first step."""
    assert found.information is not None
    # A steep start fits badly. Long Newton steps would explain the misfit by more variance, and end at a poor optimum.
    radius = _FIRST_RADIUS / min(max(2 * float(np.abs(found.gradient).max()), 1.0), 4.0)
    return Progress(0, radius, at, found.value, found.gradient, found.information)


def maximize(
    objective: FlatObjective,
    start: Progress,
    bounds: tuple[np.ndarray, np.ndarray],
    max_iterations: int,
    tolerance: float,
    on_step: Callable[[Progress], None] = lambda progress: None,
) -> tuple[Outcome, Progress]:
    """Maximize an objective within a box (Nocedal and Wright, algorithm 4.1).

    Args:
        objective: A function that gives its information. It may be undefined in places.
        start: From `begin`, or the progress of an earlier call.
        bounds: The lower and upper bounds ``[k]``, which may be infinite.
        max_iterations: The most steps, counting those before this call and those that were rejected.
        tolerance: The search stops when a step promises less than this.
        on_step: Called before each step.

    Returns:
        Why the run stopped, and where.
    """
    from covary.training.optimizers import newton_step  # loading Numba takes a while

    here, blocked, size = start, False, len(start.at)
    free, work, is_shared = np.empty(size, np.int64), np.empty((size + 2, size)), processes.rank_and_size()[1] > 1

    def stopped(converged: bool, message: str) -> tuple[Outcome, Progress]:
        return Outcome(-here.value, here.iteration, converged, message), here

    while here.iteration < max_iterations:
        on_step(here)
        at, radius = here.at.copy(), here.radius
        summary = newton_step.propose(here.at, here.gradient, here.curvature, *bounds, radius, free, work, at)
        if is_shared:  # machines may round differently, but must take the same steps
            processes.broadcast_from_rank0([from_numpy(at), shared := from_numpy(np.array(summary))])
            summary = shared.tolist()
        promised, length, slope = summary
        if promised <= max(tolerance, _ROUNDING) or radius <= _MIN_RADIUS:
            # A small promise means nothing if only failed steps have made it small.
            is_unhindered = promised > 0 and (radius >= 1 or length < radius / 4) and radius > _MIN_RADIUS
            if is_unhindered or (slope <= STALLED_GRADIENT and promised >= -_ROUNDING):
                return stopped(True, "the objective stopped improving")
            if radius <= _MIN_RADIUS:
                cause = "the covariance cannot be factorised" if blocked else "no step improves the objective"
                return stopped(False, f"{cause}, although the gradient is still {slope:.1e}")
        found = objective(at, 2) if promised > 0 else None
        gain = -math.inf if found is None or found.information is None else found.value - here.value
        blocked = found is not None and gain == -math.inf
        step, curvature = at - here.at, here.curvature.copy()
        if gain < promised / 4:  # shrink to the top of a parabola along the step
            rise = float(here.gradient @ step)
            share = rise / (2 * (rise - gain)) if -math.inf < gain < rise else 0.5
            radius = max(min(max(share, 0.2), 0.5) * length, _MIN_RADIUS)
        elif gain > 3 * promised / 4:
            radius = min(2 * radius, _MAX_RADIUS)
        if found is not None and gain > 0:
            change = here.gradient - found.gradient
            newton_step.correct(curvature, found.information, found.gradient, step, change, work[0])
            here = Progress(here.iteration + 1, radius, at, found.value, found.gradient, curvature)
            continue
        if found is not None and gain > -3 * promised:  # a near miss still shows the curvature
            newton_step.correct(curvature, curvature, 0 * step, step, here.gradient - found.gradient, work[0])
        here = here._replace(iteration=here.iteration + 1, radius=radius, curvature=curvature)
    return stopped(False, f"reached max_iterations={max_iterations}")
