"""L-BFGS within bounds, for a function that cannot be evaluated everywhere.

SciPy's cannot backtrack from such a point, and starts a second BLAS whose idle threads compete with torch's: on two
cores that made small fits five times as slow. Torch's has neither bounds nor the backtracking.
"""

import math
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

Loss = Callable[[Tensor], tuple[float, Tensor] | None]
"""From a point to the loss and its gradient, or to None where there is none."""

History = deque[tuple[Tensor, Tensor]]
"""Recent steps, each with the change of the gradient."""

_MEMORY = 30
_GRADIENT_TOLERANCE = 1e-5  # a gradient this small ends the search
STALLED_GRADIENT = 1e-2  # a search that cannot go on has converged only if the gradient is below this
_LONGEST_STEP = 4.0  # in any one coordinate
_MAX_LINE_SEARCH_TRIALS = 20


class Outcome(NamedTuple):
    """How a run ended. Outcomes sort by their loss."""

    loss: float
    iterations: int
    converged: bool
    message: str


UNDEFINED_START = Outcome(math.inf, 0, False, "the objective cannot be evaluated at the start")


class _Point(NamedTuple):
    at: Tensor
    loss: float
    gradient: Tensor


class Progress(NamedTuple):
    """With the history, all that is needed to resume a run. Checkpoints store the fields in this order."""

    iteration: int
    stalls: int
    at: Tensor
    loss: float
    gradient: Tensor


def empty_history() -> History:
    return deque(maxlen=_MEMORY)


def minimize(
    loss: Loss,
    start: Tensor | Progress,
    lower: Tensor,
    upper: Tensor,
    max_iterations: int,
    tolerance: float,
    history: History | None = None,
    on_step: Callable[[Progress], None] = lambda progress: None,
    resolution: float = 0.0,
) -> tuple[Outcome, Progress | None]:
    """Minimize a loss within a box.

    Args:
        loss: The function.
        start: A float64 vector ``[k]`` on the CPU, or the progress of an interrupted run.
        lower, upper: The bounds ``[k]``, which may be infinite.
        max_iterations: The most steps, counting those before a resumption.
        tolerance: A step that gains less than this counts as a stall.
        history: Curvature pairs, perhaps from a run on a similar function. New ones are appended to it.
        on_step: Called before each step.
        resolution: The numerical error of the loss. The line search does not look for smaller gains.

    Returns:
        Why the run stopped, and where, unless the loss is undefined at the start.
    """
    history = empty_history() if history is None else history
    if not isinstance(start, Progress):
        found = loss(start)
        if found is None:
            return UNDEFINED_START, None
        start = Progress(0, 0, start, *found)
    here, stalls = _Point(start.at, start.loss, start.gradient), start.stalls

    def stopped(iteration: int, converged: bool, message: str) -> tuple[Outcome, Progress]:
        return Outcome(here.loss, iteration, converged, message), Progress(iteration, stalls, *here)

    for iteration in range(start.iteration, max_iterations):
        on_step(Progress(iteration, stalls, *here))
        # A coordinate at a bound, with the gradient pointing outward, is fixed for this step.
        free = ~(((here.at <= lower) & (here.gradient > 0)) | ((here.at >= upper) & (here.gradient < 0)))
        gradient_norm = (here.gradient * free).abs().max().item()
        if gradient_norm <= _GRADIENT_TOLERANCE:
            return stopped(iteration, True, "the gradient vanished")
        if stalls >= 2 and gradient_norm <= STALLED_GRADIENT:
            return stopped(iteration, True, "the objective stopped improving")
        there, blocked = _line_search(
            loss, here, _direction(here.gradient * free, free, history), lower, upper, resolution
        )
        if there is not None:
            stalls = stalls + 1 if here.loss - there.loss <= tolerance else 0
            history.append((there.at - here.at, there.gradient - here.gradient))
            here = there
        if there is None and history and gradient_norm > STALLED_GRADIENT:
            history.clear()  # the curvature estimate may be to blame
        elif there is None and gradient_norm <= STALLED_GRADIENT:
            return stopped(iteration, True, "the objective stopped improving")
        elif there is None or stalls >= 10:
            cause = (
                "the covariance cannot be factorised any further on" if blocked else "no step improves the objective"
            )
            return stopped(iteration, False, f"{cause}, although the gradient is still {gradient_norm:.1e}")
    return stopped(max_iterations, False, f"reached max_iterations={max_iterations}")


def _direction(gradient: Tensor, free: Tensor, history: History) -> Tensor:
    """The quasi-Newton step in the free coordinates, by the two-loop recursion (Nocedal and Wright, algorithm 7.4)."""
    # NumPy's small operations are several times as quick as torch's. Products are summed by hand to stay off BLAS.
    mask, q = free.numpy(), gradient.numpy().copy()
    pairs = [(s.numpy() * mask, y.numpy() * mask) for s, y in history]
    curved = [(s, y, sy) for s, y in pairs if (sy := (s * y).sum()) > 1e-10 * (y * y).sum()]
    if not curved:
        return -gradient / gradient.norm().clamp_min(1)
    weights = []
    for s, y, sy in reversed(curved):
        weights.append((s * q).sum() / sy)
        q -= weights[-1] * y
    q /= _curvatures(curved)
    for (s, y, sy), weight in zip(curved, reversed(weights), strict=True):
        q += (weight - (y * q).sum() / sy) * s
    return torch.from_numpy(-q)


def _curvatures(pairs: list[tuple[np.ndarray, np.ndarray, float]]) -> np.ndarray:
    """The diagonal of the initial Hessian approximation (Gilbert and Lemaréchal 1989).

    The usual scalar suits the coordinate of greatest curvature, so irrelevant inputs' lengthscales move too slowly.
    """
    diagonal = np.ones_like(pairs[0][0])
    for s, y, sy in pairs:
        diagonal *= (y * y / diagonal).sum() / sy
        pushed = diagonal * s
        diagonal = np.maximum(diagonal + y * y / sy - pushed * pushed / (pushed * s).sum(), 1e-10 * diagonal)
    return diagonal


def _line_search(
    loss: Loss, here: _Point, direction: Tensor, lower: Tensor, upper: Tensor, resolution: float
) -> tuple[_Point | None, bool]:
    """A better point (meeting the weak Wolfe conditions, if one was found), and whether any trial was undefined."""
    longest = _LONGEST_STEP / direction.abs().max().item()
    length, too_long = min(1.0, longest), math.inf
    best, blocked = None, False
    for _ in range(_MAX_LINE_SEARCH_TRIALS):
        at = (here.at + length * direction).clamp(lower, upper)
        step = at - here.at
        predicted_change = (here.gradient * step).sum().item()
        if -max(1e-14 * max(abs(here.loss), 1), resolution) < predicted_change <= 0:
            break  # any gain would be lost in rounding
        found = loss(at) if predicted_change < 0 else None  # clamping can turn a step uphill
        blocked |= found is None and predicted_change < 0
        if found is None or found[0] > here.loss + 1e-4 * predicted_change:
            if best is not None:
                break
            # The minimum of the parabola through the two values and the slope, safeguarded.
            shrink = (
                0.1
                if found is None
                else min(max(-predicted_change / (2 * (found[0] - here.loss - predicted_change)), 0.1), 0.5)
            )
            length, too_long = length * shrink, length
            continue
        if best is not None and found[0] >= best.loss:
            break
        best = _Point(at, *found)
        if (best.gradient * step).sum().item() >= 0.9 * predicted_change or length >= longest or too_long < math.inf:
            break
        length = min(4 * length, longest)
    return best, blocked
