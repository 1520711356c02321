r"""A kernel's formula as a graph of scalar operations, found by running its torch code on symbols.

So a kernel is written once, and its compiled loops and their derivatives follow from that. The formulas that can be
traced have the form $k = \text{profile}(\sum_d \text{term}(a_d, b_d, p_d, q_d, r_d), p)$, for features a and b of the
two points and parameters p, q and r. The last has no gradient: it is what float32 rounded off a period.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import cache
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch


class Untraceable(Exception):
    """The formula has another form, or an operation that the loops lack."""


class Symbol:
    """The result of an ``operation`` on symbols and numbers. It stands in for a tensor."""

    device = torch.device("cpu")
    requires_grad = True  # so that a formula takes the branch whose derivatives are right

    def __init__(self, operation: str, *operands: Any, dtype: torch.dtype | None = None) -> None:
        self.operation, self.operands = operation, operands
        self.dtype: torch.dtype | None = dtype or next((x.dtype for x in operands if isinstance(x, Symbol)), None)

    def __add__(self, other: Any) -> Symbol:
        return self if other == 0 else Symbol("add", self, other)

    def __mul__(self, other: Any) -> Symbol:
        return self if other == 1 else Symbol("multiply", self, other)

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Symbol:
        return self * -1

    def __sub__(self, other: Any) -> Symbol:
        return self + -other

    def __rsub__(self, other: Any) -> Symbol:
        return -self + other

    def __truediv__(self, other: Any) -> Symbol:
        return self * (1 / other)

    def __rtruediv__(self, other: Any) -> Symbol:
        return Symbol("reciprocal", self) * other

    def __pow__(self, power: Any) -> Symbol:
        if isinstance(power, Symbol) or not 1 <= power < 2**16 or power % 1:
            raise Untraceable
        return self if power == 1 else (self * self) ** (power // 2) * (self if power % 2 else 1)

    def to(self, *place: Any) -> Symbol:
        return self

    double = to

    def square(self) -> Symbol:
        return self * self

    def sqrt(self) -> Symbol:
        return Symbol("sqrt", self)

    def clamp(self, low: float | None, high: float | None) -> Symbol:
        raised = self if low is None else Symbol("at_least", self, low)
        return raised if high is None else Symbol("at_most", raised, high)

    def clamp_min(self, low: float) -> Symbol:
        return self.clamp(low, None)

    def clamp_max(self, high: float) -> Symbol:
        return self.clamp(None, high)

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(name) if name.startswith("_") else Untraceable

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Symbol:
        if function is torch.addcmul and not kwargs:
            return args[0] + args[1] * args[2]
        if function not in (torch.exp, torch.log1p, torch.sin, torch.cos) or kwargs:
            raise Untraceable
        return Symbol(function.__name__, *args)


# From the gradient g of a result y, and the operands, to the gradient of each operand that can be a symbol.
_CHAIN_RULES: dict[str, Callable[..., tuple[Any, ...]]] = {
    "add": lambda g, y, a, b: (g, g),
    "multiply": lambda g, y, a, b: (2 * g * a,) if a is b else (g * b, g * a),
    "reciprocal": lambda g, y, a: (g * -(y * y),),
    "sqrt": lambda g, y, a: (g * (0.5 / y),),
    "exp": lambda g, y, a: (g * y,),
    "log1p": lambda g, y, a: (g / (1 + a),),
    "sin": lambda g, y, a: (g * Symbol("cos", a),),
    "cos": lambda g, y, a: (-g * Symbol("sin", a),),
    "at_least": lambda g, y, a, low: (Symbol("zero_if_less", g, a, low),),
    "at_most": lambda g, y, a, high: (Symbol("zero_if_less", g, high, a),),
}


def in_order(*results: Any) -> list[Symbol]:
    """Every symbol that the results depend on, each after its operands. A sum over features is not entered."""
    found: dict[Symbol, None] = {}

    def visit(node: Any) -> None:
        if isinstance(node, Symbol) and node not in found:
            for operand in node.operands if node.operation != "total" else ():
                visit(operand)
            found[node] = None

    for result in results:
        visit(result)
    return list(found)


def gradients(result: Symbol, seed: Any, inputs: Iterable[Symbol]) -> list[Any]:
    """``seed`` times the derivative of ``result`` in each input, in reverse mode."""
    found: dict[Symbol, Any] = {result: seed}
    for node in reversed(in_order(result)):
        if node.operation in _CHAIN_RULES:
            shares = _CHAIN_RULES[node.operation](found[node], node, *node.operands)
            for operand, share in zip(node.operands, shares, strict=False):
                if isinstance(operand, Symbol):
                    found[operand] = found.get(operand, 0) + share
    return [found.get(symbol, 0) for symbol in inputs]


class _SymbolicPairs:
    """Stands in for `Pairs`, with one feature that stands for all of them."""

    def __init__(self, dtype: torch.dtype) -> None:
        self.a, self.b = Symbol("input", dtype=dtype), Symbol("input", dtype=dtype)
        self.left = SimpleNamespace(dtype=torch.float64)  # that of the loops' arithmetic

    def sum_over_gaps(self, term: Callable[..., Symbol], *parameters: Symbol) -> Symbol:
        return Symbol("total", term(self.a - self.b, *parameters))

    def inner(self, weights: Any = 1) -> Symbol:
        return Symbol("total", self.a * weights * self.b)

    def zeros(self) -> int:
        return 0

    def __getattr__(self, name: str) -> Any:
        raise Untraceable


class Traced(NamedTuple):
    """A traced formula. One that is only its parameter has no ``term`` and no ``total``."""

    profile: Symbol
    total: Symbol | None
    term: Symbol | None
    features: tuple[Symbol, Symbol]
    parameters: tuple[Symbol, ...]
    of_term: tuple[int, ...]
    """Which of the parameters the term reads: at most three, each shared or with an entry for each feature."""
    of_profile: tuple[int, ...]
    """Which of them the profile reads: at most one."""


@cache
def trace(
    function: Callable[..., Any], arguments: tuple[Any, ...], is_radial: bool, count: int, dtype: torch.dtype
) -> Traced | None:
    """The formula ``function(*arguments, pairs, *parameters)``, or None if it cannot be traced.

    Args:
        function: It must depend on nothing but its arguments, since the result is cached.
        arguments: Its leading constants, such as a Matérn kernel's smoothness.
        is_radial: Whether it takes ``r2`` in place of the pairs and the first parameter, a lengthscale.
        count: The number of parameters.
        dtype: That of the matrix, which sets where the formula clamps.
    """
    pairs, parameters = _SymbolicPairs(dtype), tuple(Symbol("input", dtype=dtype) for _ in range(count))
    try:
        if is_radial:
            r2 = pairs.sum_over_gaps(lambda gap, scale: (gap / scale).square(), parameters[0])
            profile = function(*arguments, r2, *parameters[1:])
        else:
            profile = function(*arguments, pairs, *parameters)
    except (Untraceable, TypeError, AttributeError):
        return None
    outer = in_order(profile)
    totals = [node for node in outer if node.operation == "total"]
    total, further = next(iter(totals), None), totals[1:]
    term = None if total is None else total.operands[0]
    inner = in_order(term)
    of_term, of_profile = (tuple(i for i, p in enumerate(parameters) if p in part) for part in (inner, outer))
    if further or pairs.a in outer or any(node.operation == "total" for node in inner):
        return None
    if len(of_term) > 3 or len(of_profile) > 1 or len(of_term + of_profile) != len({*of_term, *of_profile}):
        return None
    if len(of_term + of_profile) != count or (total is None and profile not in parameters):
        return None
    return Traced(profile, total, term, (pairs.a, pairs.b), parameters, of_term, of_profile)
