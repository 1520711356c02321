"""A model's parameters, data and attributes as a flat table, which can be copied and compared by value."""

import numbers
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.modules.module import _global_forward_hooks, _global_forward_pre_hooks

from covary import settings
from covary._runtime.binding import prefixed_modules, user_classes
from covary._runtime.capture import own_type
from covary.module import Module
from covary.posterior.conditioning import Conditioning

Key = tuple[Any, ...]
"""A module's path, an attribute's name, and any positions in it. What is not in a module has None for its path."""
State = dict[Key, Any]

_BOOKKEEPING = vars(Module()).keys() - {"training"}
_CLASS_BOOKKEEPING = {
    *("__init__", "__module__", "__doc__", "__dict__", "__weakref__", "__annotations__", "__slotnames__"),
    *("__abstractmethods__", "_abc_impl", "__firstlineno__", "__static_attributes__", "_covary_uncalled"),
}
_PLAIN = (numbers.Number, str)


class NotState:
    """The base of attributes that `state_of` skips, such as the cache itself."""

    __slots__ = ()


def state_of(conditioning: Conditioning) -> State:
    """Everything in the model that its posterior may depend on. The values are the objects themselves, not copies."""
    state: State = {(None,): settings.sgpr_diagonal_correction.on()}
    _add(state, (None, "hooks"), [*_global_forward_pre_hooks.values(), *_global_forward_hooks.values()])
    for path, module in prefixed_modules(conditioning.model):
        attributes = vars(module)
        kind = state[path,] = own_type(module)
        for depth, base in enumerate(user_classes(kind)):
            for name, value in vars(base).items():
                if name not in _CLASS_BOOKKEEPING:
                    _add(state, (path, f"class {depth}: {name}"), value)
        if module._forward_hooks or module._forward_pre_hooks:
            _add(state, (path, "_forward_hooks"), [*module._forward_pre_hooks, *module._forward_hooks])
        for name, tensor in (*module._parameters.items(), *module._buffers.items()):
            state[path, name] = tensor
        for name in attributes.keys() - _BOOKKEEPING:
            _add(state, (path, name), attributes[name])
    _add(state, (None, "options"), conditioning.options)
    _add(state, (None, "constants"), conditioning.constants())
    return state


def _add(state: State, key: Key, value: Any) -> None:
    if isinstance(value, (tuple, list, dict)):
        for name, item in value.items() if isinstance(value, dict) else enumerate(value):
            _add(state, (*key, name), item)
    elif not isinstance(value, NotState):
        state[key] = value


def same(now: Any, then: Any) -> bool:
    """Whether two entries of a state agree: tensors, arrays, numbers and strings by value, the rest by identity."""
    if isinstance(now, Tensor) and isinstance(then, Tensor):
        # Values, not versions: a write through .data or NumPy changes no version, and inference tensors have none.
        if now.dtype != then.dtype or now.device != then.device or now.shape != then.shape:
            return False
        if now.layout != torch.strided:
            now, then = now.to_dense(), then.to_dense()
        return torch.equal(now, then) or bool(((now == then) | (now.isnan() & then.isnan())).all())
    if isinstance(now, np.ndarray) and isinstance(then, np.ndarray):
        return (now.dtype, now.shape, now.tobytes()) == (then.dtype, then.shape, then.tobytes())
    return now is then or (type(now) is type(then) and isinstance(now, _PLAIN) and now == then)


def same_options(first: Mapping[str, Any], second: Mapping[str, Any]) -> bool:
    """Whether two sets of keywords for ``forward`` have the same values."""
    return first.keys() == second.keys() and all(same(first[name], second[name]) for name in first)


def copied(state: State) -> State:
    """The state with its tensors and arrays cloned."""

    def copy(value: Any) -> Any:
        if isinstance(value, Tensor):
            return value.detach().clone()
        return value.copy() if isinstance(value, np.ndarray) else value

    return {key: copy(value) for key, value in state.items()}
