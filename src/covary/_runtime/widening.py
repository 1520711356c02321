"""Running a user's float32 code in float64, and telling from its source whether it needs that."""

import dis
from collections.abc import Iterator, Sequence
from functools import lru_cache
from types import FunctionType
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from covary._runtime.binding import descendants
from covary._runtime.copying.origins import package_of
from covary._runtime.copying.reach import codes_in, names_in, referred_to

# A copy in the place of these operations' first argument would lose what is later written to the result.
_VIEWS = {"__get__", "__set__", "__getitem__", "__setitem__", "detach", "view", "select", "narrow", "diagonal"}
_IN_PLACE = {"__iadd__", "__isub__", "__imul__", "__itruediv__", "__ipow__"}
_PERIODIC = {"sin", "cos", "tan", "sin_", "cos_", "sinc", "polar", "remainder", "fmod", "frac", "bessel_j0"}
_LIBRARIES = {"covary", "torch", "numpy", "scipy", "builtins", "abc", "typing"}


class Widening(TorchFunctionMode):
    """Gives every operation float64 operands for its float32 ones, and float64 wherever it asks for float32.

    Unlike a cast of the module, it reaches globals and ``.float()``, and leaves the module itself to be written to.
    """

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        kept = int(name in _VIEWS or name in _IN_PLACE or (name.endswith("_") and not name.endswith("__")))
        wide = {key: value if key == "out" else _widened(value) for key, value in (kwargs or {}).items()}
        return (Tensor.double if name == "float" else func)(*args[:kept], *map(_widened, args[kept:]), **wide)


def _widened(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.double() if value.dtype == torch.float32 else value
    if type(value) in (list, tuple):
        return type(value)(map(_widened, value))
    return torch.float64 if value is torch.float32 else value


def takes_phases(root: torch.nn.Module) -> bool:
    """Whether the user's code in a module names a periodic function, whose argument loses digits with each period."""
    for module in descendants(root):
        held = (value for value in vars(module).values() if callable(value))
        kind: Any = type(module)
        if _is_periodic(kind) or any(map(_is_periodic.__wrapped__, held)):
            return True
    return False


@lru_cache(maxsize=256)
def _is_periodic(code: Any) -> bool:
    if getattr(code, "__name__", None) in _PERIODIC:
        return True
    for function in _functions_from(code):
        steps = (step for each in codes_in(function.__code__) for step in dis.get_instructions(each))
        if names_in(function) & _PERIODIC or any(s.argrepr == "%" or isinstance(s.argval, complex) for s in steps):
            return True
    return False


def _functions_from(start: Any) -> Iterator[FunctionType]:
    """The user's functions that a class or a function leads to."""
    seen, pending = {id(start): start}, [start]
    while pending:
        item = pending.pop()
        if isinstance(item, Tensor | dict | list) or (isinstance(item, type) and package_of(item) in _LIBRARIES):
            continue
        if isinstance(item, FunctionType) and package_of(item) not in _LIBRARIES:
            yield item
        fresh = {id(part): part for part in referred_to(item) if id(part) not in seen}
        seen |= fresh
        pending += fresh.values()
