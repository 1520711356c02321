"""A kernel expression and its derivatives, at a run of pairs of points.

The expression is interpreted, each node over the whole run, so a new sum or product needs no compilation.
"""

from functools import lru_cache
from typing import Any

import numpy as np

from covary._runtime.jit import at, call, routine
from covary.solvers.compiled import loops
from covary.solvers.compiled.description import CONSTANT, KERNEL, PRODUCT, SUM, Node

VALUES, PARAMETERS, INPUTS = range(3)
"""What `evaluate_pairs` computes. Each includes those before it."""

# A program's first row has the numbers of nodes, parameters and features. Then each node has a row of these.
_KIND, _FIRST, _SECOND, _P, _P_STEP, _Q, _Q_STEP, _R, _R_STEP, _OUTER, _MATCHED = range(11)
_TERM, _PROFILE, _SLOPES, _BY_PARAMETER, _BY_INPUT, _FIELDS = range(11, 17)


@lru_cache(maxsize=256)
def program(expression: tuple[Node, ...], with_inputs: bool = False, matched: bool = False) -> np.ndarray:
    """The expression as `evaluate_pairs` reads it, which the mode INPUTS needs ``with_inputs``.

    If ``matched``, the pairs are (row + k, column + k) for each k, and not a run of the lower triangle.
    It holds addresses, so it means nothing in another process.
    """
    table = np.zeros((1 + len(expression), _FIELDS), np.int64)
    leaves = [node for node in expression if node.kind in (CONSTANT, KERNEL)]
    parameter_count = sum(length for leaf in leaves for _, length in leaf.parameters)
    table[0, :3] = len(expression), parameter_count, max(sum(leaf.operands) for leaf in leaves)
    for row, (kind, operands, places, formula) in zip(table[1:], expression, strict=True):
        row[:_TERM] = kind, *operands, *(-1, 0) * 3, places[0][0] if kind == CONSTANT else -1, matched
        if kind == KERNEL:
            assert formula is not None
            for field, i in zip((_P, _Q, _R), formula.of_term, strict=False):
                row[field : field + 2] = places[i][0], places[i][1] > 1
            for i in formula.of_profile:
                row[_OUTER] = places[i][0]
            row[_TERM:] = loops.addresses(formula, with_inputs, matched)
    return table


def work_rows(program: np.ndarray) -> int:
    """The rows of the ``work`` of `evaluate_pairs`."""
    nodes, parameters, features = program[0, :3].tolist()
    return 1 + parameters + 2 * features + 3 * nodes


@routine("iFFF")
def multiply(count: int, out: Any, left: Any, right: Any) -> None:
    for j in range(count):
        out[j] = left[j] * right[j]


@routine("iIFFiiiiFFFi")
def _over_features(
    stage: int,
    node: Any,
    parameters: Any,
    points: Any,
    stride: int,
    row: int,
    column: int,
    count: int,
    seed: Any,
    first: Any,
    second: Any,
    width: int,
) -> None:
    """Run one of a leaf's loops over each of its features. ``first`` and ``second`` are for its first feature."""
    first_step, second_step = 0, 0
    if stage == _BY_PARAMETER:
        first_step, second_step = node[_P_STEP] * width, node[_Q_STEP] * width
    elif stage == _BY_INPUT:
        first_step, second_step = 2 * width, 2 * width
    done = 0
    while done < count:
        run = count if node[_MATCHED] else min(row + 1 - column, count - done)
        for f in range(node[_SECOND]):
            feature = at(points, (node[_FIRST] + f) * stride)
            # A loop reads three parameters, even if the term has fewer.
            p = at(parameters, node[_P] + f * node[_P_STEP]) if node[_P] >= 0 else points
            q = at(parameters, node[_Q] + f * node[_Q_STEP]) if node[_Q] >= 0 else points
            r = at(parameters, node[_R] + f * node[_R_STEP]) if node[_R] >= 0 else points
            one, other = at(first, done + f * first_step), at(second, done + f * second_step)
            call(node[stage], (run, at(feature, row), at(feature, column), p, q, r, at(seed, done), one, other))
        done, row, column = done + run, row + 1, 0


@routine("IFFiiiiFii")
def evaluate_pairs(
    program: Any,
    parameters: Any,
    points: Any,
    stride: int,
    row: int,
    column: int,
    count: int,
    work: Any,
    width: int,
    mode: int,
) -> None:
    """Evaluate ``count`` entries of the lower triangle, row by row from (row, column), with the diagonal.

    Feature f of point i is ``points[f * stride + i]``. ``work`` is ``[work_rows, width]``. Its row 0 gets the entries,
    and the next P rows their derivatives in the parameters. Then each feature has two rows: the derivatives in that
    feature of the row's point, and of the column's.
    """
    nodes, parameter_count, feature_count = program[0], program[1], program[2]
    by_parameter, by_input = at(work, width), at(work, (1 + parameter_count) * width)
    # Each node has three rows: its value, the derivative of the whole in that value, and its slope in its total.
    own, step = at(by_input, 2 * feature_count * width), 3 * width
    for k in range(nodes):
        node, value = at(program, (k + 1) * _FIELDS), work if k == nodes - 1 else at(own, k * step)
        kind, left, right = node[_KIND], at(own, node[_FIRST] * step), at(own, node[_SECOND] * step)
        if kind == SUM:
            for j in range(count):
                value[j] = left[j] + right[j]
        elif kind == PRODUCT:
            multiply(count, value, left, right)
        elif kind == CONSTANT:
            constant = parameters[node[_OUTER]]
            for j in range(count):
                value[j] = constant
        else:
            total, slope = at(own, k * step + width), at(own, k * step + 2 * width)
            for j in range(count):
                total[j] = 0.0
            _over_features(_TERM, node, parameters, points, stride, row, column, count, total, total, total, width)
            p = at(parameters, node[_OUTER]) if node[_OUTER] >= 0 else points
            loop = node[_PROFILE if mode == VALUES else _SLOPES]
            call(loop, (count, p, total, p, p, p, value, slope, at(by_parameter, node[_OUTER] * width)))
    if mode == VALUES:
        return

    for j in range(2 * feature_count * width if mode == INPUTS else 0):
        by_input[j] = 0.0
    whole = at(own, (nodes - 1) * step + width)
    for j in range(count):
        whole[j] = 1.0
    for k in range(nodes - 1, -1, -1):
        node, adjoint = at(program, (k + 1) * _FIELDS), at(own, k * step + width)
        kind, left, right = node[_KIND], at(own, node[_FIRST] * step), at(own, node[_SECOND] * step)
        outer = at(by_parameter, node[_OUTER] * width)
        if kind == SUM or kind == PRODUCT:  # noqa: SIM109
            multiply(count, at(left, width), adjoint, whole if kind == SUM else right)
            multiply(count, at(right, width), adjoint, whole if kind == SUM else left)
        elif kind == CONSTANT:
            multiply(count, outer, adjoint, whole)
        else:
            # The node's value has been used up by now. Loops whose output is also an input would not vectorize.
            seed, slope = at(own, k * step), at(adjoint, width)
            multiply(count, seed, slope, adjoint)
            if node[_OUTER] >= 0:
                multiply(count, slope, outer, whole)
                multiply(count, outer, slope, adjoint)
            for field in range(_P, _OUTER, 2):
                rows = at(by_parameter, node[field] * width)
                for j in range((node[_SECOND] if node[field + 1] else node[field] >= 0) * width):
                    rows[j] = 0.0
            if node[_P] >= 0:
                p, q = at(by_parameter, node[_P] * width), at(by_parameter, node[_Q] * width)
                _over_features(_BY_PARAMETER, node, parameters, points, stride, row, column, count, seed, p, q, width)
            if mode == INPUTS:
                a = at(by_input, 2 * node[_FIRST] * width)
                b = at(a, width)
                _over_features(_BY_INPUT, node, parameters, points, stride, row, column, count, seed, a, b, width)
