"""Finding the tensors inside a function's arguments and results."""

from collections.abc import Iterator, Mapping
from dataclasses import fields, is_dataclass
from itertools import islice
from types import GeneratorType, ModuleType, SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from covary.inspection.records import Source, Value

_DEEPEST, _MOST_YIELDS, _MOST_ROWS = 6, 100, 1000


def described(name: str, tensor: Any, source: Source | None = None) -> Value:
    """A tensor as a report lists it. Anything else has only its name."""
    if not isinstance(tensor, Tensor):
        return Value(name, source=source)
    # The tracer wraps sizes as tensors.
    shape = tuple(str(size) if isinstance(size, torch.SymInt) else int(size) for size in tensor.shape)
    return Value(name, shape, dtype_name(tensor.dtype), str(tensor.device), source)


def dtype_name(dtype: torch.dtype | None) -> str | None:
    return None if dtype is None else str(dtype).removeprefix("torch.")


def tensors_in(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


def given(name: str, value: Any, depth: int = _DEEPEST) -> Iterator[tuple[str, Tensor]]:
    """An argument's tensors with their names, those on plain objects included. A module's are left to `Owners`."""
    if isinstance(value, Tensor):
        yield name, value
    elif depth and not isinstance(value, torch.nn.Module | torch.optim.Optimizer | ModuleType | type):
        if isinstance(value, Mapping | list | tuple):
            items = value.items() if isinstance(value, Mapping) else enumerate(value)
            parts = {f"{name}[{key!r}]": part for key, part in items}
        else:
            parts = {f"{name}.{key}": part for key, part in _attributes(value).items()}
        for path, part in parts.items():
            yield from given(path, part, depth - 1)


def returned(result: Any) -> Iterator[Tensor]:
    """A result's tensors. Generators, lazy matrices and distributions are evaluated, as they defer their work."""
    for leaf in tree_leaves(result):
        if isinstance(leaf, Tensor):
            yield leaf
        elif isinstance(leaf, GeneratorType):
            yield from returned(list(islice(leaf, _MOST_YIELDS)))
        elif isinstance(leaf, torch.distributions.Distribution):
            try:
                yield from (leaf.mean, leaf.variance)
            except NotImplementedError:
                continue
            if _is_small_lazy_matrix(covariance := getattr(leaf, "lazy_covariance_matrix", None)):
                yield from returned(covariance)  # a kernel may have other code for its diagonal
        elif _is_small_lazy_matrix(leaf):
            yield leaf.to_dense()
        elif is_dataclass(leaf) or isinstance(leaf, SimpleNamespace):
            yield from tensors_in(_attributes(leaf))


def _is_small_lazy_matrix(value: Any) -> bool:
    return hasattr(value, "to_dense") and max(getattr(value, "shape", ()), default=0) <= _MOST_ROWS


def _attributes(value: Any) -> dict[str, Any]:
    if is_dataclass(value):  # it may have slots
        return {field.name: getattr(value, field.name, None) for field in fields(value)}
    return getattr(value, "__dict__", {})
