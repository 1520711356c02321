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
from covary.training.lbfgs import STALLED_GRADIENT, Outcome
from covary.training.objective import Evaluation, FlatObjective

_FIRST_RADIUS, _MAX_RADIUS, _MIN_RADIUS = 2.0, 3.0, 1e-7  # in any one coordinate
_DAMPINGS = 2.0 ** np.arange(-40.0, 1.0)  # as shares of one that is sure to keep a step within the radius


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
    return Progress(0, _FIRST_RADIUS, at, found.value, found.gradient, found.information)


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
    here, blocked = start, False

    def stopped(converged: bool, message: str) -> tuple[Outcome, Progress]:
        return Outcome(-here.value, here.iteration, converged, message), here

    while here.iteration < max_iterations:
        on_step(here)
        at = _proposal(here, *bounds)
        processes.broadcast_from_rank0([from_numpy(at)])  # machines' eigensolvers may round differently
        step = at - here.at
        length = np.abs(step).max()
        promised = ((here.gradient - (here.curvature * step).sum(-1) / 2) * step).sum()
        if promised <= max(tolerance, 1e-14) or here.radius < _MIN_RADIUS:
            slope = np.abs(here.gradient * _is_free(here, *bounds)).max()
            # A small promise means nothing if only failed steps have made it small.
            if slope <= STALLED_GRADIENT or (
                promised >= 0 and length < min(here.radius / 4, here.radius - _MIN_RADIUS)
            ):
                return stopped(True, "the objective stopped improving")
            if here.radius < _MIN_RADIUS:
                cause = "the covariance cannot be factorised" if blocked else "no step improves the objective"
                return stopped(False, f"{cause}, although the gradient is still {slope:.1e}")
        found = objective(at, 2) if promised > 0 else None
        gain = -math.inf if found is None or found.information is None else found.value - here.value
        blocked, radius = found is not None and gain == -math.inf, here.radius
        if gain < promised / 4:
            radius = min(length, radius) / 2
        elif gain > 3 * promised / 4:
            radius = min(2 * radius, _MAX_RADIUS)
        if gain > 0:
            assert found is not None
            curvature = _curvature(found, step, here.gradient)
            here = Progress(here.iteration + 1, radius, at, found.value, found.gradient, curvature)
        else:
            here = here._replace(iteration=here.iteration + 1, radius=radius)
    return stopped(False, f"reached max_iterations={max_iterations}")


def _is_free(here: Progress, lower: np.ndarray, upper: np.ndarray) -> np.ndarray:
    """Which coordinates are not at a bound with the gradient pointing outward."""
    return here.at != np.where(here.gradient < 0, lower, upper)


def _proposal(here: Progress, lower: np.ndarray, upper: np.ndarray) -> np.ndarray:
    """The next point. Coordinates that would cross a bound stop on it, and the others allow for that."""
    free = _is_free(here, lower, upper)
    at = here.at.copy()
    gradient, curvature = here.gradient, here.curvature
    while free.any():
        if not free.all():
            pull = here.gradient - here.curvature @ np.where(free, 0, at - here.at)
            gradient, curvature = pull[free], here.curvature[free][:, free]
        at[free] = here.at[free] + _damped_step(gradient, curvature, here.radius)
        if not (outside := (at < lower) | (at > upper)).any():
            break
        at, free = np.clip(at, lower, upper), free & ~outside
    return at


def _damped_step(gradient: np.ndarray, curvature: np.ndarray, radius: float) -> np.ndarray:
    """``(curvature + damping I)^-1 gradient``, with the least damping that keeps it within the radius."""
    spectrum, basis = np.linalg.eigh(curvature)
    dampings = _DAMPINGS * (1.001 * math.sqrt(gradient @ gradient) / max(radius, _MIN_RADIUS / 2) + 1e-200)
    steps = (gradient @ basis / (np.maximum(spectrum, 0) + dampings[:, None])) @ basis.T
    return steps[(np.abs(steps).max(-1) <= radius).argmax()]


def _curvature(found: Evaluation, step: np.ndarray, earlier_gradient: np.ndarray) -> np.ndarray:
    """The information, corrected for the logarithmic coordinates and by the latest step.

    As a lengthscale grows without bound, or a variance vanishes, the objective levels off like ``exp(-z)``. Its
    curvature is then about the size of its slope, while the information is the square of that. The long steps of
    such coordinates would also swamp the secant, so it leaves them out.
    """
    assert found.information is not None
    slopes = np.abs(found.gradient)
    is_informed = found.information.diagonal() >= slopes
    curvature = found.information + np.diag(slopes / 2)
    step, change = step * is_informed, (earlier_gradient - found.gradient) * is_informed
    pushed = (curvature * step).sum(-1)
    seen, expected = (step * change).sum(), (step * pushed).sum()
    if not (seen > 1e-8 * expected > 0):
        return curvature
    return curvature + change[:, None] * (change / seen) - pushed[:, None] * (pushed / expected)
