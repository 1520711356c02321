"""Kernels as text, such as ``matern52 + periodic * rbf``. It is parsed, and never evaluated."""

import re
from functools import partial
from typing import Any

from covary import kernels
from covary.automatic.effects import CategoryEffectsKernel, EffectsKernel
from covary.automatic.models import CategoriesKernel
from covary.errors import KernelTextError
from covary.kernels import Kernel

KERNELS: dict[str, Any] = {
    "matern12": partial(kernels.MaternKernel, 0.5),
    "matern32": partial(kernels.MaternKernel, 1.5),
    "matern52": partial(kernels.MaternKernel, 2.5),
    "rbf": kernels.RBFKernel,
    "rq": kernels.RQKernel,
    "periodic": kernels.PeriodicKernel,
    "linear": kernels.LinearKernel,
    "effects": EffectsKernel,
    "constant": kernels.ConstantKernel,
}
_MAX_TOKENS = 100  # which bounds the depth of the recursion too

Terms = list[list["str | Terms"]]
"""A sum of products, whose factors are names or sums."""


def parse(text: str) -> Terms:
    """The sum of products that the text spells. Raises `KernelTextError` if it is not one.

    Examples:
        >>> parse("matern52 + periodic * rbf")
        [['matern52'], ['periodic', 'rbf']]
    """
    tokens = re.findall(r"\w+|\S", text.lower())[::-1]

    def refusal(problem: str) -> KernelTextError:
        return KernelTextError(
            f"Cannot read the kernel {text[:80]!r}: {problem}. Combine {', '.join(KERNELS)} with +, * and brackets."
        )

    def took(symbol: str) -> bool:
        return tokens[-1:] == [symbol] and bool(tokens.pop())

    def factor() -> "str | Terms":
        if took("("):
            inner = terms()
            if not took(")"):
                raise refusal("a bracket is not closed")
            return inner
        if not tokens or tokens[-1] not in KERNELS:
            raise refusal(f"{tokens[-1][:30]!r} is not a kernel" if tokens else "it ends where a kernel should be")
        return tokens.pop()

    def terms() -> Terms:
        found = [[factor()]]
        while True:
            if took("+"):
                found.append([factor()])
            elif took("*"):
                found[-1].append(factor())
            else:
                return found

    if len(tokens) > _MAX_TOKENS:
        raise refusal(f"it has over {_MAX_TOKENS} parts")
    result = terms()
    if tokens:
        raise refusal(f"{tokens[-1][:30]!r} stands where + or * should be")
    return result


def as_text(kernel: Kernel) -> str:
    """The text that `parse` would take, as far as the kernel's parts have names. It omits the categories' parts."""
    if isinstance(kernel, kernels.ScaleKernel):
        return as_text(kernel.base_kernel)
    if isinstance(kernel, kernels.AdditiveKernel):
        return " + ".join(as_text(part) for part in kernel.kernels if not isinstance(part, CategoryEffectsKernel))
    if isinstance(kernel, kernels.ProductKernel):
        parts = [as_text(part) for part in kernel.kernels if not isinstance(part, CategoriesKernel)]
        return " * ".join(f"({part})" if "+" in part and len(parts) > 1 else part for part in parts)
    if type(kernel) is kernels.MaternKernel:
        return f"matern{round(2 * kernel.nu)}2"
    return type(kernel).__name__.removesuffix("Kernel").lower()
