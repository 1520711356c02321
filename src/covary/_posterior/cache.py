"""Keeping a posterior for exactly as long as the model that it came from is unchanged."""

import numbers
import threading
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from covary import settings
from covary._binding import walk
from covary._capture import faking, is_fake, is_transformed, own_type, stands_for, transforming, uncaptured
from covary._checks import masking
from covary._posterior.posterior import Forward, Posterior
from covary.errors import ExportError
from covary.module import Module

State = dict[tuple[Any, ...], Any]

_BOOKKEEPING = vars(Module()).keys() - {"training"}
_PLAIN = (numbers.Number, str)


def _state(model: torch.nn.Module, options: Mapping[str, Any]) -> State:
    """Everything that the model's ``forward`` could read from it."""
    state: State = {(None,): settings.sgpr_diagonal_correction.on()}

    def note(key: tuple[Any, ...], value: Any) -> None:
        if isinstance(value, tuple | list | dict):
            for name, item in value.items() if isinstance(value, dict) else enumerate(value):
                note((*key, name), item)
        else:
            state[key] = value

    for path, module in walk(model):
        attributes = vars(module)
        state[path,] = own_type(module)
        for name, tensor in (*module._parameters.items(), *module._buffers.items()):
            state[path, name] = tensor
        for name in attributes.keys() - _BOOKKEEPING:
            note((path, name), attributes[name])
    for name, value in options.items():
        note((None, name), value)
    return state


def _same(now: Any, then: Any) -> bool:
    if isinstance(now, np.ndarray) and isinstance(then, np.ndarray):
        return (now.dtype, now.shape, now.tobytes()) == (then.dtype, then.shape, then.tobytes())
    if not (isinstance(now, Tensor) and isinstance(then, Tensor)):
        return now is then or (type(now) is type(then) and isinstance(now, _PLAIN) and now == then)
    # Values, not versions: a write through .data or a NumPy view changes no version, and inference tensors have none.
    if now.dtype != then.dtype or now.device != then.device or now.shape != then.shape:
        return False
    if now.layout != torch.strided:
        now, then = now.to_dense(), then.to_dense()
    return torch.equal(now, then) or bool(((now == then) | (now.isnan() & then.isnan())).all())


def same_options(first: Mapping[str, Any], second: Mapping[str, Any]) -> bool:
    """Whether two sets of keywords for ``forward`` have the same values."""
    return first.keys() == second.keys() and all(_same(first[name], second[name]) for name in first)


def _copied(state: State) -> State:
    def copy(value: Any) -> Any:
        if isinstance(value, Tensor):
            return value.detach().clone()
        return value.copy() if isinstance(value, np.ndarray) else value

    return {key: copy(value) for key, value in state.items()}


class _Entry:
    def __init__(
        self, model: torch.nn.Module, options: Mapping[str, Any], posterior: Posterior, forward: Forward
    ) -> None:
        self.posterior = posterior
        before = _copied(_state(model, options))
        posterior.rehearse(model, forward)
        self.originals = _state(model, options)
        after = _copied(self.originals)
        # What forward writes every time, such as a counter or its last features, is an output and not an input.
        self.outputs = {key[:2] for key in after if key not in before or not _same(after[key], before[key])}
        self.copies = {key: value for key, value in after.items() if key[:2] not in self.outputs}

    def holds_for(self, state: State) -> bool:
        if self.outputs:
            state = {key: value for key, value in state.items() if key[:2] not in self.outputs}
        if state.keys() != self.copies.keys() or (self.posterior.observed is not None and not masking()):
            return False
        copies = self.copies  # most are not copies at all, but the very numbers, strings and functions
        return all(value is copies[key] or _same(self._real(key, value), copies[key]) for key, value in state.items())

    def _real(self, key: tuple[Any, ...], value: Any) -> Any:
        """The value, or the tensor behind it if ``torch.export`` has put a stand-in there."""
        if not is_fake(value):
            return value
        return self.originals[key] if stands_for(value, self.originals[key]) else None


class PosteriorCache:
    """At most one posterior. A copy or a pickle of it is empty, and threads that share it condition once."""

    def __init__(self) -> None:
        self._entry: _Entry | None = None
        self._lock = threading.RLock()

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return PosteriorCache, ()

    @property
    def posterior(self) -> Posterior | None:
        entry = self._entry
        return None if entry is None else entry.posterior

    def current(self, model: torch.nn.Module) -> Posterior | None:
        """The stored posterior, if it still holds for the model without options."""
        entry = self._entry
        return entry.posterior if entry is not None and entry.holds_for(_state(model, {})) else None

    def clear(self) -> None:
        self._entry = None

    def get(
        self, model: torch.nn.Module, options: Mapping[str, Any], build: Callable[[], Posterior], forward: Forward
    ) -> Posterior:
        """The posterior of the model as it is now, with ``options`` passed to its ``forward``."""
        without_values = faking()
        with uncaptured():
            state = _state(model, options)
            if transforming() and any(isinstance(t, Tensor) and is_transformed(t) for t in state.values()):
                return build()
            entry = self._entry
            if entry is not None and entry.holds_for(state):
                return entry.posterior
            if without_values:
                raise ExportError(
                    "torch.export cannot condition a GP on its data, because it hides the parameters' values.\n"
                    "Call the model once in eval mode after its last change, or export covary.freeze(model)."
                )
            if transforming():
                with torch.no_grad():
                    return build()  # its tensors belong to the transform, and must not outlive it
            with self._lock, torch.inference_mode(False), torch.no_grad():
                if self._entry is entry or self._entry is None or not self._entry.holds_for(state):
                    entry = self._entry = None  # frees the old factor before the new one is built
                    self._entry = entry = _Entry(model, options, build(), forward)
                    return entry.posterior
                return self._entry.posterior
