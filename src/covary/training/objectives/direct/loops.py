"""The chain rule of a direct evaluation, compiled: on a few dozen points, NumPy's calls would cost more than the GP.

An `ElementaryMap`'s terms for entry i are ``first[i]`` to ``first[i + 1]``. An empty array stands for a result that is
not wanted. Importing this file loads Numba.
"""

import math

from numpy import ndarray

from covary._runtime.jit import compiled


@compiled
def apply_map(
    first: ndarray,
    column: ndarray,
    coefficient: ndarray,
    reads_exp: ndarray,
    offset: ndarray,
    is_exp: ndarray,
    vector: ndarray,
    entries: ndarray,
    slopes: ndarray,
) -> None:
    """Write the ``entries`` at a vector, and each term's derivative to ``slopes``."""
    for i in range(len(offset)):
        total = offset[i]
        for term in range(first[i], first[i + 1]):
            factor, u = coefficient[term, 0], coefficient[term, 1] * vector[column[term]]
            size = factor * math.exp(u) if reads_exp[term] else factor
            total += size if reads_exp[term] else size * u
            slopes[term] = size * coefficient[term, 1]
        entries[i] = math.exp(total) if is_exp[i] else total
        if is_exp[i]:
            for term in range(first[i], first[i + 1]):
                slopes[term] *= entries[i]


@compiled
def pull_back(
    first: ndarray,
    column: ndarray,
    slopes: ndarray,
    rows: ndarray,
    by_row: ndarray,
    curvature: ndarray,
    gradient: ndarray,
    information: ndarray,
) -> None:
    """Add the derivatives of a sum of functions of single entries, given its slope and curvature at those rows."""
    for i in range(len(rows)):
        start, stop = first[rows[i]], first[rows[i] + 1]
        for term in range(start, stop):
            gradient[column[term]] += by_row[i] * slopes[term]
            if len(information):
                for other in range(start, stop):
                    information[column[term], column[other]] += curvature[i] * slopes[term] * slopes[other]


@compiled
def gather(entries: ndarray, by_point: ndarray, data: ndarray, noise: ndarray, residual: ndarray) -> None:
    """Write each point's noise and residual. `CompiledEvidence` describes ``by_point`` and ``data``."""
    for i in range(len(noise)):
        residual[i], noise[i] = (data[0, i] - entries[by_point[0, i]]) * data[1, i], 0.0
        for part in range(1, len(by_point)):
            noise[i] += entries[by_point[part, i]]


@compiled
def chain(
    first: ndarray,
    column: ndarray,
    slopes: ndarray,
    parameters: ndarray,
    by_point: ndarray,
    data: ndarray,
    place: ndarray,
    weight: float,
    by_parameter: ndarray,
    by_noise: ndarray,
    by_residual: ndarray,
    kernel_directions: ndarray,
    gradient: ndarray,
    directions: ndarray,
) -> None:
    """Add a log density's gradient, and for each input add ``dK alpha + sqrt(2) dm`` to its ``place`` in directions."""
    for p in range(len(parameters)):
        for term in range(first[parameters[p]], first[parameters[p] + 1]):
            gradient[column[term]] += weight * slopes[term] * by_parameter[p]
            if len(directions):
                row, slope = place[column[term]], slopes[term]
                for i in range(len(by_noise)):
                    directions[row, i] += slope * kernel_directions[p, i]
    for part in range(len(by_point)):
        for i in range(len(by_noise)):
            alpha = -by_residual[i] * data[1, i]
            for term in range(first[by_point[part, i]], first[by_point[part, i] + 1]):
                gradient[column[term]] += weight * slopes[term] * (by_noise[i] if part else alpha)
                if len(directions):
                    directions[place[column[term]], i] += slopes[term] * (alpha if part else math.sqrt(2) * data[1, i])
