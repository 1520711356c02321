"""SciPy's L-BFGS-B, for a function that cannot be evaluated everywhere."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

Loss = Callable[[np.ndarray], tuple[float, np.ndarray] | None]
"""From a point to the loss and its gradient, or to None where there is none."""

_FLAT = 1e-5  # a gradient this small ends the search
_NEARLY_FLAT = 1e-2  # a search that cannot go on has converged only if the gradient is below this


class Outcome(NamedTuple):
    loss: float
    iterations: int
    converged: bool
    message: str


def minimise(
    loss: Loss, start: np.ndarray, lower: np.ndarray, upper: np.ndarray, max_iterations: int, tolerance: float
) -> Outcome:
    from scipy import optimize  # slow to import

    best, failures = (np.inf, start, np.zeros_like(start)), 0

    def guarded(point: np.ndarray) -> tuple[float, np.ndarray]:
        nonlocal best, failures
        found = loss(point)
        if found is not None:
            best = (found[0], point.copy(), found[1]) if found[0] < best[0] else best
            return found
        # Given infinity, the line search stops. Given a steep parabola through the best point, it backs off.
        failures += 1
        value, origin, gradient = best
        step = point - origin
        rise = 5 * abs(gradient @ step) + 1e-6
        return value + gradient @ step + rise, gradient + 2 * rise * step / max(step @ step, 1e-300)

    iterations, previous = 0, np.inf
    while True:
        options = {"maxiter": max_iterations - iterations, "ftol": tolerance, "gtol": _FLAT, "maxcor": 20}
        options["maxfun"] = 25 * max_iterations
        result = optimize.minimize(
            guarded, best[1], jac=True, method="L-BFGS-B", bounds=optimize.Bounds(lower, upper), options=options
        )
        iterations += max(result.nit, 1)
        value, point, gradient = best
        if value == np.inf:
            return Outcome(value, iterations, False, "the objective could not be evaluated at the start")
        steepness = float(np.abs(np.clip(point - gradient, lower, upper) - point).max())
        if result.status == 1 or (iterations >= max_iterations and steepness > _FLAT):
            return Outcome(value, iterations, False, f"reached max_iterations={max_iterations}")
        if steepness <= _NEARLY_FLAT:
            return Outcome(
                value,
                iterations,
                True,
                "the gradient vanished" if steepness <= _FLAT else "the objective stopped improving",
            )
        # A bad step spoils the curvature estimate. Start afresh for as long as that helps.
        if previous - value <= tolerance * max(abs(value), 1):
            break
        previous = value
    if failures:
        return Outcome(
            value, iterations, False, "the covariance cannot be factorised any further in the direction of improvement"
        )
    return Outcome(
        value, iterations, False, f"no step improves the objective, although its gradient is still {steepness:.1e}"
    )
