"""A prediction as a value: its gradient is that of the call, whatever happens to the model afterwards."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge
from torch.overrides import has_torch_function

from covary import settings
from covary._runtime.binding import Snapshot, descendants, module_tensors, with_module_tensors
from covary._runtime.capture import capturing, transforming, untransformed
from covary._runtime.entry import entry_point
from covary.distributions import MultivariateNormal
from covary.module import without_graph
from covary.posterior.conditioning import Conditioning
from covary.posterior.fused import FusedMoments
from covary.posterior.gradients import Link, Pinned, Read, Recomputed, Results, Reuse, with_gradients
from covary.posterior.operands import ReplaceOperands
from covary.posterior.plain import PlainPrior
from covary.posterior.posterior import Posterior
from covary.posterior.probe import ForwardProbe
from covary.posterior.state import Key, State


class ModelSnapshot(NamedTuple):
    """A model as it was, and the id that each tensor of its state has in there."""

    objects: Snapshot[Conditioning]
    ids: dict[Key, int]

    @classmethod
    def of(cls, conditioning: Conditioning, tensors: State, replacements: Mapping[int, Any]) -> ModelSnapshot:
        """The model now, with each object whose id is a key of ``replacements`` replaced, and so not kept alive."""
        objects = Snapshot(conditioning)
        ids = {key: id(replacements.get(id(tensor), tensor)) for key, tensor in tensors.items()}
        return cls(Snapshot(objects.rebuild(replacements)) if replacements else objects, ids)

    def rebuild(self, tensors: Mapping[Key, Tensor]) -> Conditioning:
        """A copy of that model, over these tensors."""
        return self.objects.rebuild({self.ids[key]: tensor for key, tensor in tensors.items()})


@dataclass
class GradientState:
    """What the cache keeps beside a posterior, for the sake of its gradients."""

    probe: ForwardProbe
    copies: dict[Key, Tensor]
    """The model's tensors by value, in tensors that never change."""
    unread_results: frozenset[Key]
    """Attributes that hold results of earlier computations, with their graphs, and that ``forward`` does not read."""
    fused: FusedMoments | None
    """The quick way to a few points' moments and their gradient, if the posterior has one."""
    contained: ModelSnapshot | None = None
    """The model over the copies, if it is sure to read nothing else. It serves every call."""


@dataclass
class CachedPosterior:
    """A posterior that is valid for a model in this ``state``.

    ``stored`` is None under a ``torch.func`` transform, where the posterior is not cached and has its own graph.
    """

    conditioning: Conditioning
    posterior: Posterior
    state: State
    stored: GradientState | None
    plain: PlainPrior | None = None

    def predict(self, inputs: Sequence[Tensor]) -> MultivariateNormal:
        """The posterior at test points, differentiable in everything that it depends on."""
        model, forward = self.conditioning.model, self.conditioning.forward
        learned = self._learned()
        if not learned:
            return self._from_stored(inputs)
        if not self.is_replayable():
            known = None if self.stored is None or self.stored.probe.is_random else self.posterior
            return self.conditioning.condition(known).predict(model, forward, inputs)
        if transforming():
            with untransformed():
                posterior = _Call(self, learned).linked_posterior()
            return posterior.predict(model, forward, inputs)
        link = _Call(self, learned).link(inputs)
        with torch.set_grad_enabled(any(x.requires_grad for x in inputs)):
            prediction = self._from_stored(inputs)
        return with_gradients(prediction, link)

    def _from_stored(self, inputs: Sequence[Tensor]) -> MultivariateNormal:
        """The prediction, whose gradient is right in the test points alone."""
        stored, model, forward = self.stored, self.conditioning.model, self.conditioning.forward
        if stored is None:
            return self.posterior.predict(model, forward, inputs)
        if self.plain is not None and (prediction := self.plain.predict(model, inputs)) is not None:
            return prediction
        prediction = self.posterior.predict(model, forward, inputs, stored.fused)
        return prediction if stored.contained is not None else stored.probe.guarded(prediction)

    def is_replayable(self) -> bool:
        """Whether ``backward`` can rerun ``forward``. Not if it is random, or has a scripted, learned part."""
        if self.stored is None or self.stored.probe.is_random:
            return False
        return self.stored.contained is not None or not any(
            map(_is_learned_script, descendants(self.conditioning.model))
        )

    def _learned(self) -> dict[int, tuple[Tensor, Tensor]]:
        """By its id, each tensor that a gradient may have to reach through the posterior, and its copy."""
        if self.stored is None or not torch.is_grad_enabled() or capturing():
            return {}
        copies, unread_results = self.stored.copies, self.stored.unread_results
        pairs = [(self.state[key], copy) for key, copy in copies.items() if key not in unread_results]
        return {id(now): (now, copy) for now, copy in pairs if now.requires_grad and not now.is_inference()}


def _is_learned_script(module: torch.nn.Module) -> bool:
    return isinstance(module, torch.jit.ScriptModule) and any(p.requires_grad for p in module.parameters())


class _Call:
    """A model, its data and the settings as they were when it was called."""

    def __init__(self, current: CachedPosterior, learned: dict[int, tuple[Tensor, Tensor]]) -> None:
        assert current.stored is not None
        state, stored = current.state, current.stored
        self.posterior, self.settings = current.posterior, settings.snapshot()
        originals = [original for original, _ in learned.values()]
        # Under a mode that replaces operands, only an operation is given the replacement.
        inputs = [tensor.view_as(tensor) for tensor in originals] if has_torch_function(originals) else originals
        self.learned = Pinned.apply([copy for _, copy in learned.values()], *inputs)
        self.originals, self.stored = originals, stored
        self.tensors = tensors = {key: state[key] for key in stored.copies if key not in stored.unread_results}
        # Parameters may have been tied or untied since the stored snapshot was made, without a change in any value.
        snapshot = stored.contained
        self.is_contained = snapshot is not None and _same_ties(tensors, snapshot.ids)
        if snapshot is None or not self.is_contained:
            # With their graphs, each prediction would keep all those before it alive.
            results = [state[key] for key in stored.unread_results if key in state and id(state[key]) not in learned]
            snapshot = ModelSnapshot.of(current.conditioning, tensors, {id(r): without_graph(r) for r in results})
        self.snapshot = snapshot

    def link(self, inputs: Sequence[Tensor]) -> Link:
        return Link(self._predict, [x.clone() for x in inputs], self.learned)

    def _predict(self, points: Sequence[Tensor], learned: Sequence[Tensor], reuse: Reuse, read: Read) -> Results:
        with self._restored(learned) as conditioning:
            posterior = self.posterior
            if reuse is not Reuse.POSTERIOR:
                posterior = conditioning.condition(posterior if reuse is Reuse.FACTOR else None)
            result = read(posterior.predict(conditioning.model, conditioning.forward, points))
        _require_closed(result, [*points, *learned], conditioning)
        return result

    def linked_posterior(self) -> Posterior:
        """The stored posterior, with the gradients of its tensors. A ``torch.func`` transform can predict from this."""
        stored = module_tensors(self.posterior)
        floats = [i for i, tensor in enumerate(stored) if tensor.is_floating_point()]

        def recompute(*learned: Tensor) -> list[Tensor]:
            with self._restored(learned) as conditioning:
                posterior = conditioning.condition()
            if _layout(posterior) != _layout(self.posterior):
                raise RuntimeError(
                    "This model's stored posterior has no gradient in its hyperparameters under a torch.func transform "
                    "or forward-mode differentiation.\n"
                    "Use torch.autograd.grad(..., create_graph=True), or pass them in with torch.func.functional_call."
                )
            found = module_tensors(posterior)
            _require_closed(found, learned, conditioning)
            return [found[i] for i in floats]

        linked = dict(zip(floats, Recomputed.apply([stored[i] for i in floats], recompute, *self.learned), strict=True))
        return with_module_tensors(self.posterior, [linked.get(i, tensor) for i, tensor in enumerate(stored)])

    @contextmanager
    def _restored(self, learned: Sequence[Tensor]) -> Iterator[Conditioning]:
        """A copy of the model as it was, with these for its learned tensors."""
        replacements = {id(old): new for old, new in zip(self.originals, learned, strict=True)}
        tensors = {key: replacements.get(id(old), self.stored.copies[key]) for key, old in self.tensors.items()}
        conditioning = self.snapshot.rebuild(tensors)
        elsewhere = nullcontext() if self.is_contained else ReplaceOperands(replacements)
        with settings.restored(self.settings), entry_point(), elsewhere:
            if not (self.is_contained or self.stored.probe.holds_for(conditioning)):
                raise RuntimeError(
                    f"Something that {type(conditioning.model).__name__}.forward reads from outside the model, such as "
                    "a global or a closure's variable, has been modified since this prediction was made.\n"
                    "Take the gradient before changing it, or make it an attribute of the model."
                )
            yield conditioning


def _same_ties(tensors: State, ids: dict[Key, int]) -> bool:
    """Whether the keys that share a tensor are those that share an id."""
    pairs = {(id(tensor), ids[key]) for key, tensor in tensors.items()}
    return len(pairs) == len({now for now, _ in pairs}) == len({then for _, then in pairs})


def _layout(posterior: Posterior) -> list[Any]:
    return [*map(type, posterior.modules()), *((tensor.shape, tensor.dtype) for tensor in module_tensors(posterior))]


def _require_closed(results: Sequence[Tensor], inputs: Sequence[Tensor], conditioning: Conditioning) -> None:
    """Refuse results that depend on a learned tensor besides the inputs, whose gradient would be lost."""
    seen = {get_gradient_edge(tensor).node for tensor in inputs if tensor.requires_grad}
    pending = [result.grad_fn for result in results]
    for node in pending:
        if node is not None and node not in seen:
            if hasattr(node, "variable"):
                raise RuntimeError(
                    f"{type(conditioning.model).__name__}.forward reads a tensor that requires a gradient, and that a "
                    "prediction cannot pass one to.\nMake it a parameter of the model, or detach it."
                )
            seen.add(node)
            pending += [parent for parent, _ in node.next_functions]
