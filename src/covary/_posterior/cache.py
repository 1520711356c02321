"""Keeping a posterior for exactly as long as the model that it came from is unchanged."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from covary._binding import Snapshot
from covary._capture import faking, is_fake, is_trace_input, is_transformed, stands_for, transforming, uncaptured
from covary._checks import masking
from covary._posterior.conditioning import Conditioning
from covary._posterior.posterior import Posterior
from covary._posterior.prediction import Current, Stored
from covary._posterior.state import Key, NotState, State, copied, same, state_of
from covary._posterior.witness import Witness
from covary.distributions import MultivariateNormal
from covary.errors import ExportError

_OUTSIDE = "outside"  # in the place of a module's path, for tensors that forward reads and no module holds


class _Entry:
    """A posterior, with the state of the model and the result of ``forward`` that it was computed from."""

    def __init__(self, conditioning: Conditioning, posterior: Posterior) -> None:
        self.posterior = posterior
        before = copied(state_of(conditioning))
        witness = self.witness = Witness(conditioning)
        _, operands = self.witness.operands(conditioning)
        outside = _outside(state_of(conditioning), operands)
        before |= copied(outside)
        posterior.rehearse(conditioning.model, conditioning.forward)
        self.originals, self.reads_outside = state_of(conditioning) | outside, bool(outside)
        after = copied(self.originals)
        # What forward writes every time, such as a counter or its last features, is an output and not an input.
        self.outputs = {key[:2] for key in after if key not in before or not same(after[key], before[key])}
        self.copies = {key: value for key, value in after.items() if key[:2] not in self.outputs}
        self.outside_keys = outside.keys() - self.outputs
        tensors = {key: copy for key, copy in self.copies.items() if isinstance(copy, Tensor)}
        self.stored = Stored(witness, tensors, _leftovers(conditioning, self.originals, operands))

    def matches(self, state: State) -> bool:
        """Whether these values, which need not be all, are the stored ones."""
        copies, outputs = self.copies, self.outputs  # most are not copies at all, but the very numbers and strings
        return all(
            value is copies.get(key, self) or key[:2] in outputs or same(self.real(key, value), copies.get(key, self))
            for key, value in state.items()
        )

    def current(self, conditioning: Conditioning, state: State, run_forward: bool, captured: bool) -> Current | None:
        """The posterior if it still holds. ``state`` gains the tensors that the model reads from outside itself."""
        count = sum(key[:2] not in self.outputs for key in state) if self.outputs else len(state)
        if count + len(self.outside_keys) != len(self.copies) or not self.matches(state):
            return None
        if self.posterior.observed is not None and not masking():
            return None
        if captured and any(map(is_fake, state.values())):
            real = {id(value): self.originals.get(key) for key, value in state.items() if is_fake(value)}
            holds = self.witness.holds_for(Snapshot(conditioning).rebuild(real))
        elif self.reads_outside or captured or transforming():
            holds, operands = self.witness.operands(conditioning)
            outside = _outside(state, operands)
            state |= outside
            holds = holds and outside.keys() - self.outputs == self.outside_keys and not _is_transformed(outside)
            holds = holds and self.matches(outside)
        else:
            holds = not run_forward or self.witness.holds_for(conditioning)
        return self.lookup(conditioning, state) if holds else None

    def lookup(self, conditioning: Conditioning, state: State) -> Current:
        return Current(conditioning, self.posterior, state, self.stored)

    def real(self, key: Key, value: Any) -> Any:
        """The value, or the tensor behind it if ``torch.export`` has put a stand-in there."""
        if not is_fake(value):
            return value
        original = self.originals.get(key)
        return original if isinstance(original, Tensor) and stands_for(value, original) else None


def _outside(state: State, operands: Sequence[Tensor]) -> State:
    held = {id(value) for value in state.values()}
    return {(_OUTSIDE, i): tensor for i, tensor in enumerate(t for t in operands if id(t) not in held)}


def _leftovers(conditioning: Conditioning, state: State, operands: Sequence[Tensor]) -> frozenset[Key]:
    """Where the model holds a result with a graph, such as a loss or a prediction, that conditioning does not read."""
    tensors = {
        key: value.loc if isinstance(value, MultivariateNormal) else value
        for key, value in state.items()
        if key[0] not in (None, _OUTSIDE)
    }
    results = {key: value for key, value in tensors.items() if isinstance(value, Tensor) and value.grad_fn is not None}
    if not results:
        return frozenset()
    model = conditioning.model
    read = {id(tensor) for tensor in (*operands, *conditioning.data(), *model.parameters(), *model.buffers())}
    return frozenset(key for key, value in results.items() if id(value) not in read)


def _is_transformed(state: State) -> bool:
    return transforming() and any(isinstance(value, Tensor) and is_transformed(value) for value in state.values())


class PosteriorCache(NotState):
    """At most one posterior. A copy or a pickle of it is empty, and threads that share it condition once."""

    __slots__ = ("_entry", "_lock")

    def __init__(self) -> None:
        self._entry: _Entry | None = None
        self._lock = threading.RLock()

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return PosteriorCache, ()

    @property
    def posterior(self) -> Posterior | None:
        entry = self._entry
        return None if entry is None else entry.posterior

    def clear(self) -> None:
        self._entry = None

    def current(self, conditioning: Conditioning, run_forward: bool = True) -> Current | None:
        """The stored posterior, if it still holds. ``forward`` need not run if it reads only the model."""
        entry = self._entry
        return None if entry is None else entry.current(conditioning, state_of(conditioning), run_forward, False)

    def get(self, conditioning: Conditioning, build: Callable[[], Posterior] | None = None) -> Current:
        """The posterior of the model as it is now. ``build`` is a quicker way to what ``condition`` gives."""
        without_values, tracing = faking(), torch.jit.is_tracing()
        with uncaptured():
            state = state_of(conditioning)
            found = self._get(conditioning, state, build or conditioning.condition, without_values, tracing)
        if tracing:
            _require_no_trace_input(conditioning, found.state)
        return found

    def _get(
        self, conditioning: Conditioning, state: State, build: Callable[[], Posterior], fake: bool, tracing: bool
    ) -> Current:
        entry = None if _is_transformed(state) else self._entry
        if entry is not None and (found := entry.current(conditioning, dict(state), True, fake or tracing)):
            return found
        if fake:
            raise ExportError(
                "torch.export cannot condition a GP on its data, because it hides the parameters' values.\n"
                "Call the model once in eval mode after its last change, or export covary.freeze(model)."
            )
        if transforming():  # its tensors belong to the transform, and must not outlive it
            return Current(conditioning, build(), state, None)
        with self._lock, torch.inference_mode(False), torch.no_grad():
            newer = None if self._entry is entry else self._entry  # from a thread that held the lock
            if newer is not None and (found := newer.current(conditioning, dict(state), True, tracing)):
                return found
            entry = newer = self._entry = None  # frees the old factor before the new one is built
            self._entry = entry = _Entry(conditioning, build())
            return entry.lookup(conditioning, entry.originals)


def _require_no_trace_input(conditioning: Conditioning, state: State) -> None:
    weights = {id(tensor) for tensor in conditioning.model.state_dict(keep_vars=True).values()}
    for key, value in state.items():
        if isinstance(value, Tensor) and is_trace_input(value, id(value) in weights):
            name = {None: f"the keyword {key[-1]}", _OUTSIDE: "a tensor that forward reads"}.get(key[0])
            raise ExportError(
                f"A traced GP holds its posterior as a constant, but {name or ''.join(key[:2])} comes from the "
                "trace's inputs, whose example values would be kept for good.\n"
                "Condition the model before tracing, and pass only the test points to the trace."
            )
