"""A model's parameters, data and attributes as a flat table, which can be copied and compared by value."""

import numbers
from collections import OrderedDict, defaultdict
from collections.abc import Mapping
from itertools import chain
from operator import attrgetter, is_
from types import MappingProxyType
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.modules.module import _global_forward_hooks, _global_forward_pre_hooks

from covary import settings
from covary._runtime.binding import prefixed_modules, user_classes
from covary._runtime.capture import own_type
from covary._runtime.speculation import all_equal
from covary.module import Module
from covary.posterior.conditioning import Conditioning

Key = tuple[Any, ...]
"""A module's path, an attribute's name, and any positions in it. What is not in a module has None for its path."""
State = dict[Key, Any]

_BOOKKEEPING = vars(Module()).keys() - {"training"} | {"_covary_fitted"}
_CLASS_BOOKKEEPING = {
    *("__init__", "__module__", "__doc__", "__dict__", "__weakref__", "__annotations__", "__slotnames__"),
    *("__abstractmethods__", "_abc_impl", "__firstlineno__", "__static_attributes__", "_covary_uncalled"),
}
_HOOKS = "_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks"
_REGISTRIES = "_modules", "_parameters", "_buffers", *_HOOKS
_WATCHABLE = {dict, OrderedDict, MappingProxyType, list}
_BARE_CONTAINERS = {tuple, list, dict, OrderedDict, defaultdict, torch.Size}
_KIND = attrgetter("dtype", "device", "shape")
_PLAIN = (numbers.Number, str)


class NotState:
    """The base of attributes that `state_of` skips, such as the cache itself."""

    __slots__ = ()


def state_of(conditioning: Conditioning) -> State:
    """Everything in the model that its posterior may depend on. The values are the objects themselves, not copies."""
    return _of_model(conditioning.model, []) | _of_call(conditioning)


def _of_call(conditioning: Conditioning) -> State:
    state: State = {(None,): settings.sgpr_diagonal_correction.on()}
    _add(state, (None, "hooks"), [*_global_forward_pre_hooks.values(), *_global_forward_hooks.values()], [])
    _add(state, (None, "options"), conditioning.options, [])
    _add(state, (None, "constants"), conditioning.constants(), [])
    return state


def _of_model(model: torch.nn.Module, containers: list[Any]) -> State:
    """The model's part of the state. Each container that it reads, besides a module's ``vars``, is appended."""
    state: State = {}
    for path, module in prefixed_modules(model):
        attributes = vars(module)
        kind = state[path,] = own_type(module)
        for depth, base in enumerate(user_classes(kind)):
            containers.append(vars(base))
            for name, value in vars(base).items():
                if name not in _CLASS_BOOKKEEPING:
                    _add(state, (path, f"class {depth}: {name}"), value, containers)
        containers += [attributes.get(name) for name in _REGISTRIES]
        for name in filter(attributes.get, _HOOKS):
            _add(state, (path, name), [*attributes[name]], [])
        for name, tensor in (*module._parameters.items(), *module._buffers.items()):
            state[path, name] = tensor
        for name in attributes.keys() - _BOOKKEEPING:
            _add(state, (path, name), attributes[name], containers)
    return state


def _add(state: State, key: Key, value: Any, containers: list[Any]) -> None:
    if isinstance(value, (tuple, list, dict)):
        containers += [] if isinstance(value, tuple) else [value]
        if type(value) not in _BARE_CONTAINERS:  # it may have attributes and methods besides its items
            state[key] = type(value)
        for name, item in value.items() if isinstance(value, dict) else enumerate(value):
            _add(state, (*key, name), item, containers)
    elif not isinstance(value, NotState):
        state[key] = value


class StateTable:
    """`state_of` for one model, laid out to be compared with ``copies`` again and again in few Python calls.

    It serves for as long as every container on the way holds the very same objects.
    """

    def __init__(self, model: torch.nn.Module, copies: State) -> None:
        containers: list[Any] = []
        self._state = state = _of_model(model, containers)
        dense = [key for key, value in state.items() if _is_dense(value) and _is_dense(copies.get(key))]
        self._tensors, self._copies = [state[key] for key in dense], [copies[key] for key in dense]
        self._kinds = [*map(_KIND, self._copies)]
        self._others = {key: state[key] for key in state.keys() - dense if state[key] is not copies.get(key, self)}

        # Views are live. The model's own attributes are read anew: they hold the cache, and a view would make a cycle.
        self._is_watchable = all(type(container) in _WATCHABLE for container in containers)
        self._containers = containers if self._is_watchable else []
        self._submodules, self._views = [module for _, module in prefixed_modules(model)[1:]], []
        for container in filter(None, self._containers):
            self._views += [container] if type(container) is list else [container.keys(), container.values()]
        references = self._references(model)
        self._lengths = [*map(len, self._containers)]
        self._skipped = [i for i, item in enumerate(references) if isinstance(item, NotState)]
        self._seen = [None if isinstance(item, NotState) else item for item in references]

    def _references(self, model: torch.nn.Module) -> list[Any]:
        found = [*chain.from_iterable(self._views)]
        for module in (model, *self._submodules):
            attributes = module.__dict__
            found.append(type(module).__mro__)
            found += attributes
            found += attributes.values()
        return found

    def is_current(self, model: torch.nn.Module) -> bool:
        """Whether every attribute, class and container of the model holds the objects that it held."""
        if not self._is_watchable or [*map(len, self._containers)] != self._lengths:
            return False
        found = self._references(model)
        if len(found) != len(self._seen) or not all(isinstance(found[i], NotState) for i in self._skipped):
            return False
        for i in self._skipped:
            found[i] = None
        return all(map(is_, found, self._seen))

    def read(self, conditioning: Conditioning) -> tuple[State, State]:
        """Given that the table is current: `state_of`, and the part of it that is not known to equal its copies."""
        call, tensors = _of_call(conditioning), self._tensors
        state = self._state | call
        agree = [*map(_KIND, tensors)] == self._kinds and all_equal(tensors, self._copies)
        return state, self._others | call if agree else state


def _is_dense(value: Any) -> bool:
    return isinstance(value, Tensor) and value.layout is torch.strided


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
    return {key: copy_of(value) for key, value in state.items()}


def copy_of(value: Any) -> Any:
    """What `same` can later compare a value with."""
    if isinstance(value, Tensor):
        return value.detach().clone()
    return value.copy() if isinstance(value, np.ndarray) else value
