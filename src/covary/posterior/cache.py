"""Keeping a posterior for exactly as long as the model that it came from is unchanged."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from covary import settings
from covary._runtime.binding import Snapshot, descendants
from covary._runtime.capture import (
    in_fake_mode,
    is_fake,
    is_fake_of,
    is_plain_eager,
    is_trace_input,
    is_transformed,
    transforming,
    uncaptured,
)
from covary._runtime.checks import nan_is_missing
from covary.distributions import MultivariateNormal
from covary.errors import ExportError
from covary.posterior.conditioning import Conditioning
from covary.posterior.containment import Containment
from covary.posterior.plain import PlainPrior
from covary.posterior.posterior import Posterior
from covary.posterior.prediction import CachedPosterior, GradientState, ModelSnapshot
from covary.posterior.probe import ForwardProbe
from covary.posterior.state import Key, NotState, State, StateTable, copied, same, state_of

_OUTSIDE = "outside"  # in the place of a module's path, for tensors that forward reads and no module holds


class _Entry:
    """A posterior, with copies of the model's state and of the result of ``forward`` that it was computed from.

    Attributes:
        originals: The model's state, as the objects themselves.
        copies: The same by value, which each prediction compares the model with.
        outputs: The attributes that ``forward`` writes at every call. They are not compared.
        outside: The tensors that ``forward`` reads and the model does not hold, such as a closure's.
        needs_probe: Whether ``forward`` must be run for each check, whatever the `Containment` says.
        plain: The prior, if it is known without running ``forward``.
        checked_under: The settings under which the posterior was last found valid.
    """

    def __init__(self, conditioning: Conditioning, posterior: Posterior) -> None:
        self.posterior = posterior
        first = state_of(conditioning)
        before, probe, probed = copied(first), ForwardProbe(conditioning), state_of(conditioning)
        self.containment = Containment(conditioning.model, conditioning.within_reach(probed))
        contained = not probe.is_random and self.containment.is_closed
        # Recording operands takes as long as conditioning on a hundred points.
        operands = [] if contained and not _results(first, probed) else probe.operands(conditioning)[1]
        outside = _outside(probed, operands)
        before |= copied(outside)
        posterior.rehearse(conditioning.model, conditioning.forward)
        self.originals = state_of(conditioning) | outside
        after = copied(self.originals)
        # What forward writes every time, such as a counter or its last features, is an output and not an input.
        self.outputs = {key[:2] for key in after if key not in before or not same(after[key], before[key])}
        self.copies = {key: value for key, value in after.items() if key[:2] not in self.outputs}
        self.outside, self.outside_keys = outside, outside.keys() - self.outputs
        tensors = {key: copy for key, copy in self.copies.items() if isinstance(copy, Tensor)}
        unread_results = _unread_results(conditioning, _results(probed, self.originals), operands)
        self.stored = GradientState(probe, tensors, unread_results, posterior.fused())
        self.checked_under = _settings_in_force()
        is_watched = all(id(tensor) in self.containment.tensors for tensor in outside.values())
        self.needs_probe = probe.is_random or bool(self.outputs) or not is_watched
        self.table: StateTable | None = None
        self.plain: PlainPrior | None = None
        if contained and not self.needs_probe:
            # It has no way back to the model or its cache, which can then be freed.
            own = {key: self.originals[key] for key in tensors}
            replacements = {id(own[key]): copy for key, copy in tensors.items()} | _caches(conditioning)
            self.stored.contained = ModelSnapshot.of(conditioning, own, replacements)
            self.plain = PlainPrior.of(conditioning, self.stored.fused)

    def read(self, conditioning: Conditioning) -> tuple[State, State]:
        """The model's state, and the part of it that is still to be compared."""
        table = self.table
        if table is None or not table.is_current(conditioning.model):
            table = self.table = StateTable(conditioning.model, self.copies)
        return table.read(conditioning)

    def matches(self, state: State, captured: bool) -> bool:
        """Whether these values, which need not be all, are the stored ones."""
        for key, value in state.items():
            copy = self.copies.get(key, self)
            # Identity first: numbers and strings are stored as they are, and are most of the state.
            agrees = value is copy or same(self.real(key, value) if captured else value, copy)
            if not agrees and key[:2] not in self.outputs:
                return False
        return True

    def current(self, conditioning: Conditioning, captured: bool) -> CachedPosterior | None:
        """The posterior, if it is still valid: the state is unchanged, and ``forward`` gives what it gave."""
        if captured or self.outputs or not is_plain_eager():
            state = unsure = state_of(conditioning)
            if _is_transformed(state):
                return None
        else:
            state, unsure = self.read(conditioning)
        count = sum(key[:2] not in self.outputs for key in state) if self.outputs else len(state)
        if count + len(self.outside_keys) != len(self.copies) or not self.matches(unsure, captured):
            return None
        if self.posterior.observed is not None and not nan_is_missing():
            return None
        probe, in_force = self.stored.probe, _settings_in_force()
        may_skip = not (self.needs_probe or (self.outside and (captured or transforming())))
        may_skip = may_skip and self.containment.is_unchanged()
        if may_skip and in_force == self.checked_under:
            state = state | self.outside if self.outside else state
            return CachedPosterior(conditioning, self.posterior, state, self.stored, self.plain)
        if captured and any(map(is_fake, state.values())):
            real = {id(value): self.originals.get(key) for key, value in state.items() if is_fake(value)}
            holds = probe.holds_for(Snapshot(conditioning).rebuild(real))
        elif self.outside or captured or transforming():
            holds, operands = probe.operands(conditioning)
            outside = _outside(state, operands)
            holds = holds and outside.keys() - self.outputs == self.outside_keys and not _is_transformed(outside)
            holds, state = holds and self.matches(outside, captured), state | outside
        else:
            holds = probe.holds_for(conditioning)
        if not holds:
            return None
        if may_skip:
            self.checked_under = in_force
        return self.lookup(conditioning, state)

    def lookup(self, conditioning: Conditioning, state: State) -> CachedPosterior:
        return CachedPosterior(conditioning, self.posterior, state, self.stored)

    def real(self, key: Key, value: Any) -> Any:
        """The value, or the real tensor behind it if ``torch.export`` has put a fake one there."""
        if not is_fake(value):
            return value
        original = self.originals.get(key)
        return original if isinstance(original, Tensor) and is_fake_of(value, original) else None


def _outside(state: State, operands: Sequence[Tensor]) -> State:
    """The operands that are not in the model's state, as further state."""
    in_model = {id(value) for value in state.values()}
    return {(_OUTSIDE, i): tensor for i, tensor in enumerate(t for t in operands if id(t) not in in_model)}


def _results(before: State, after: State) -> dict[Key, Tensor]:
    """The model's attributes that hold a result: one with a graph, or one that forward has just replaced."""
    tensors = {key: value.loc if isinstance(value, MultivariateNormal) else value for key, value in before.items()}
    return {
        key: tensor
        for key, tensor in tensors.items()
        if key[0] is not None and isinstance(tensor, Tensor)
        if tensor.grad_fn is not None or after.get(key) is not before[key]
    }


def _unread_results(
    conditioning: Conditioning, results: dict[Key, Tensor], operands: Sequence[Tensor]
) -> frozenset[Key]:
    """The results that conditioning does not read, such as a loss, a prediction, or what forward stores."""
    if not results:
        return frozenset()
    model = conditioning.model
    read = {id(tensor) for tensor in (*operands, *conditioning.data(), *model.parameters(), *model.buffers())}
    return frozenset(key for key, tensor in results.items() if id(tensor) not in read)


def _caches(conditioning: Conditioning) -> dict[int, PosteriorCache]:
    """An empty cache for each of the model's, by id."""
    attributes = (value for module in descendants(conditioning.model) for value in vars(module).values())
    return {id(value): PosteriorCache() for value in attributes if isinstance(value, PosteriorCache)}


def _settings_in_force() -> tuple[Any, ...]:
    """Something that is equal for equal settings, which ``forward`` may read."""
    blocks, defaults = settings.snapshot()
    changed = [(type(block), block._value) for block in blocks if not isinstance(block, settings.debug)]
    return changed, defaults, torch.get_default_dtype()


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

    def current(self, conditioning: Conditioning) -> CachedPosterior | None:
        """The cached posterior if it is still valid, or else None. It never conditions."""
        entry = self._entry
        return None if entry is None else entry.current(conditioning, False)

    def get(self, conditioning: Conditioning, build: Callable[[], Posterior] | None = None) -> CachedPosterior:
        """The posterior of the model as it is now. ``build`` is a quicker way to what ``condition`` gives."""
        without_values, tracing = in_fake_mode(), torch.jit.is_tracing()
        with uncaptured() if without_values or tracing else nullcontext():
            found = self._get(conditioning, build or conditioning.condition, without_values, tracing)
        if tracing:
            _require_no_trace_input(conditioning, found.state)
        return found

    def _get(
        self, conditioning: Conditioning, build: Callable[[], Posterior], fake: bool, tracing: bool
    ) -> CachedPosterior:
        entry = self._entry
        if entry is not None and (found := entry.current(conditioning, fake or tracing)):
            return found
        if fake:
            raise ExportError(
                "torch.export cannot condition a GP on its data, because it hides the parameters' values.\n"
                "Call the model once in eval mode after its last change, or export covary.freeze(model)."
            )
        if transforming():  # its tensors belong to the transform, and must not outlive it
            return CachedPosterior(conditioning, build(), state_of(conditioning), None)
        with self._lock, torch.inference_mode(False), torch.no_grad():
            newer = None if self._entry is entry else self._entry  # from a thread that held the lock
            if newer is not None and (found := newer.current(conditioning, tracing)):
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
