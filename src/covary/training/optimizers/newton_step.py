"""The arithmetic of one trust-region step, compiled. Importing this file loads Numba."""

import math

from numpy import ndarray

from covary._runtime.jit import compiled

_HALVINGS = 40  # of a damping that is sure to keep the step within the radius
_SHORT_STEP = 0.25  # in every coordinate. The information hardly changes over it.
_LEAST_SHARE = 0.2  # of the curvature along a step, that one update leaves


@compiled
def correct(
    curvature: ndarray, information: ndarray, gradient: ndarray, step: ndarray, change: ndarray, pushed: ndarray
) -> None:
    """Bring the curvature up to date in place, with a BFGS update by the latest step (Powell's damped form).

    Short steps add up their updates. After any other, the curvature starts again from the information.

    As a lengthscale grows without bound, or a variance vanishes, the objective levels off like ``exp(-z)``. Its
    curvature is then about the size of its slope, while the information is the square of that. The long steps of
    such coordinates would also swamp the secant, so it leaves them out.

    Args:
        curvature: ``[k, k]``, by which the step was chosen.
        information: ``[k, k]``, at the new point. If the step was rejected, this is the ``curvature`` too.
        gradient: ``[k]``, at the new point, or zero if the step was rejected.
        step, change: That step, and how much the gradient fell in it. Both are overwritten.
        pushed: ``[k]`` to work in.
    """
    size, seen, expected, is_short = len(step), 0.0, 0.0, True
    for i in range(size):
        if information[i, i] < abs(gradient[i]):
            step[i], change[i], is_short = 0.0, 0.0, False
        is_short &= abs(step[i]) < _SHORT_STEP
    for i in range(0 if is_short else size):
        for j in range(size):
            curvature[i, j] = information[i, j]
        curvature[i, i] += abs(gradient[i]) / 2
    for i in range(size):
        pushed[i] = 0.0
        for j in range(size):
            pushed[i] += curvature[i, j] * step[j]
        seen, expected = seen + step[i] * change[i], expected + step[i] * pushed[i]
    if not expected > 1e-200:
        return
    if seen < _LEAST_SHARE * expected:
        share, seen = (1 - _LEAST_SHARE) * expected / (expected - seen), _LEAST_SHARE * expected
        for i in range(size):
            change[i] = share * change[i] + (1 - share) * pushed[i]
    for i in range(size):
        for j in range(size):
            curvature[i, j] += change[i] * change[j] / seen - pushed[i] * pushed[j] / expected


@compiled
def _damped_solve(curvature: ndarray, free: ndarray, count: int, damping: float, work: ndarray) -> float:
    """Solve ``(curvature + damping I) step = pull`` in the first ``count`` of the ``free`` coordinates, by Cholesky.

    ``work`` has the factor, and then a row each for the pull and the step. The result is the step's largest entry.
    """
    pull, step, length = len(work) - 2, len(work) - 1, 0.0
    for i in range(count):
        for j in range(i + 1):
            total = curvature[free[i], free[j]]
            for m in range(j):
                total -= work[i, m] * work[j, m]
            if i == j and not total + damping > 0:
                return math.inf
            work[i, j] = math.sqrt(total + damping) if i == j else total / work[j, j]
        total = work[pull, i]
        for m in range(i):
            total -= work[i, m] * work[step, m]
        work[step, i] = total / work[i, i]
    for i in range(count - 1, -1, -1):
        work[step, i] /= work[i, i]
        for m in range(i):
            work[step, m] -= work[i, m] * work[step, i]
        if not abs(work[step, i]) <= length:
            length = abs(work[step, i])
    return length


@compiled
def propose(
    here: ndarray,
    gradient: ndarray,
    curvature: ndarray,
    lower: ndarray,
    upper: ndarray,
    radius: float,
    free: ndarray,
    work: ndarray,
    at: ndarray,
) -> tuple[float, float, float]:
    """Write the next point to ``at``, a copy of ``here``: the Newton step, damped until it is within the radius.

    Coordinates that would cross a bound stop on it, and the others allow for that. ``free [k]`` and
    ``work [k + 2, k]`` are to work in.

    Returns:
        The gain that the step promises, its largest entry, and the largest slope that no bound blocks.
    """
    size, count, slope = len(here), 0, 0.0
    for i in range(size):
        if here[i] != (lower[i] if gradient[i] < 0 else upper[i]):
            free[count], count, slope = i, count + 1, max(slope, abs(gradient[i]))
    while count:
        squares = 0.0
        for i in range(count):
            pull = gradient[free[i]]
            for j in range(size):
                pull -= curvature[free[i], j] * (at[j] - here[j])
            work[size, i], squares = pull, squares + pull * pull
        # Bisect for the most halvings that keep it within the radius, trying first whether all do.
        damping, enough, too_many, trial = 1.001 * math.sqrt(squares) / radius + 1e-200, 0, _HALVINGS + 1, _HALVINGS
        while True:
            fits = _damped_solve(curvature, free, count, damping / 2.0**trial, work) <= radius
            enough, too_many = (trial, too_many) if fits else (enough, trial)
            if too_many - enough <= 1 and trial == enough:
                break
            trial = (enough + too_many) // 2
        if not fits:  # rounding has left the curvature indefinite
            break
        before, count = count, 0
        for i in range(before):
            j = free[i]
            wanted = here[j] + work[size + 1, i]
            if lower[j] <= wanted <= upper[j]:
                free[count], count = j, count + 1
            else:
                at[j] = min(max(wanted, lower[j]), upper[j])
        if count == before:
            for i in range(count):
                at[free[i]] += work[size + 1, i]
            break
    promised = length = 0.0
    for i in range(size):
        pushed = 0.0
        for j in range(size):
            pushed += curvature[i, j] * (at[j] - here[j])
        promised += (gradient[i] - pushed / 2) * (at[i] - here[i])
        length = max(length, abs(at[i] - here[i]))
    return promised, length, slope
