"""The innermost loops of a traced kernel, written out as Python and compiled.

Each is ``loop(count, a, b, p, q, r, seed, first, second)``. It reads the numbers a, p, q and r and the vector
b, and writes the vectors ``first`` and ``second``. Kernels with the same term share its loops.
"""

import math
from functools import cache
from typing import Any

from covary._runtime.jit import address_of
from covary.solvers.compiled import elementary
from covary.solvers.compiled.formulas import Symbol, Traced, gradients, in_order

_HEAD = """def loop(count, a, b, p, q, r, seed, first, second):
 a0, p0, q0, r0 = a[0], p[0], q[0], r[0]
 for j in range(count):"""
# Every comparison lets NaN through.
_SPELLINGS = {
    "add": "{} + {}",
    "multiply": "{} * {}",
    "reciprocal": "1.0 / {}",
    "at_least": "{1} if {0} < {1} else {0}",
    "at_most": "{1} if {0} > {1} else {0}",
    "zero_if_less": "0.0 if {1} < {2} else {0}",
}
_FUNCTIONS = {"sqrt": math.sqrt} | {name: getattr(elementary, name) for name in ("exp", "log1p", "sin", "cos")}


def addresses(formula: Traced, with_inputs: bool, matched: bool) -> list[int]:
    """The loops for the term, the profile, the profile with its slopes, and the term's slopes in parameters and inputs.

    The term's loops add to what they write, and the slopes in them are multiplied by ``seed``. The profile with its
    slopes writes its value to ``seed``. Without ``with_inputs``, the last address is 0.
    If ``matched``, a is a vector.
    """
    term, total, profile, seed = formula.term, formula.total, formula.profile, Symbol("input")
    assert term is not None and total is not None
    inner, outer = ([formula.parameters[i] for i in which] for which in (formula.of_term, formula.of_profile))
    of_term = dict(
        zip(
            [*formula.features, seed, *inner],
            ["a[j]" if matched else "a0", "b[j]", "seed[j]", "p0", "q0", "r0"],
            strict=False,
        )
    )
    of_profile = dict(zip([total, *outer], ["b[j]", "p0"], strict=False))
    added, stored = ["first[j] +=", "second[j] +="], ["seed[j] =", "first[j] =", "second[j] ="]
    return [
        _loop(of_term, added, [term]),
        _loop(of_profile, stored, [profile]),
        _loop(of_profile, stored, [profile, *gradients(profile, 1, [total, *outer])]),
        _loop(of_term, added, gradients(term, seed, inner[:2])) if inner else 0,
        _loop(of_term, added, gradients(term, seed, formula.features)) if with_inputs else 0,
    ]


def _loop(inputs: dict[Symbol, str], targets: list[str], results: list[Any]) -> int:
    names = dict(inputs)
    lines: list[str] = []

    def spelled(value: Any) -> str:
        return names[value] if isinstance(value, Symbol) else repr(float(value))

    for node in in_order(*results):
        spelling = _SPELLINGS.get(node.operation, node.operation + "({})")
        value = names[node] if node in inputs else spelling.format(*map(spelled, node.operands))
        names[node] = f"v{len(lines)}"
        lines.append(f"{names[node]} = {value}")
    lines += [f"{target} {spelled(result)}" for target, result in zip(targets, results, strict=False)]
    return _compiled("\n  ".join([_HEAD, *lines]))


@cache
def _compiled(source: str) -> int:
    scope: dict[str, Any] = {"__name__": __name__, **_FUNCTIONS}
    exec(compile(source, __file__, "exec"), scope)
    return address_of(scope["loop"], "iFFFFFFFF", source)
