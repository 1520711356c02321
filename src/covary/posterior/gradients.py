"""Gradients of a prediction that was made from a stored posterior, paid for only if they are asked for.

A gradient in the test points alone needs only the stored posterior. Any other needs the posterior's own gradient, so
the backward pass conditions and predicts again under autograd.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from enum import Enum, auto
from functools import cached_property, partial, reduce
from itertools import compress
from operator import attrgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from covary._runtime.capture import backward_needs, is_transformed
from covary.covariance import Covariance, Leaf, Wrapper
from covary.distributions import MultivariateNormal
from covary.linalg import replay
from covary.posterior.fused import Evaluated

Read = Callable[[Any], Any]
Results = tuple[Tensor, ...]


class Reuse(Enum):
    """How much of the stored posterior a prediction uses when it is computed again."""

    POSTERIOR = auto()
    """All of it, as constants."""
    FACTOR = auto()
    """Its factor, to solve with."""
    NOTHING = auto()
    """A vectorized backward pass can follow only torch's own operations."""


class Link(NamedTuple):
    """What a result depends on, and how to compute it again."""

    run: Callable[[Sequence[Tensor], Sequence[Tensor], Reuse, Read], Results]
    """``run(points, learned, reuse, read)`` predicts again, and gives ``read(prediction)``."""
    points: Sequence[Tensor]
    """The tensors that the posterior does not depend on."""
    learned: Sequence[Tensor]
    """Those that it does."""
    reads: tuple[Read, ...] = ()
    """The steps from the prediction to the results."""

    def then(self, read: Read) -> Link:
        """The link of ``read(result)``."""
        return Link(self.run, self.points, self.learned, (*self.reads, read))

    def recompute(self, points: Sequence[Tensor], learned: Sequence[Tensor], reuse: Reuse) -> Results:
        return self.run(points, learned, reuse, partial(reduce, lambda value, read: read(value), self.reads))

    def attach(self, *values: Tensor) -> Results:
        """The values, with the gradients of the recomputed results. Any graph of their own must lead to the points."""
        return _Known.apply(self, *values, *self.points, *self.learned)


def with_gradients(prediction: MultivariateNormal, link: Link) -> MultivariateNormal:
    """The prediction, whose mean and covariance have the gradients of what the link recomputes."""
    covariance = prediction.lazy_covariance
    if type(covariance) is Evaluated:  # one node, so that a backward pass conditions once for both
        mean, *others = link.then(partial(_read_moments, covariance.prior.shape)).attach(
            prediction.loc, *covariance.tensors()
        )
        return prediction.with_moments(mean, Evaluated(*others))
    (mean,) = link.then(lambda again: (again.loc,)).attach(prediction.loc)
    return prediction.with_moments(mean, _Linked(covariance, link.then(attrgetter("lazy_covariance"))))


def _read_moments(prior_shape: torch.Size, prediction: MultivariateNormal) -> Results:
    """The mean and the tensors of an `Evaluated` covariance, from a prediction that was not fused."""
    covariance: Any = prediction.lazy_covariance
    prior = covariance.prior.compute_diagonal()  # the same at every point
    prior = prior.sum_to_size(prior_shape) * (prior_shape.numel() / prior.numel())
    return prediction.loc, covariance.to_dense(), prior


class Pinned(torch.autograd.Function):
    """``values``, which are copies of ``tensors``, with their gradients. Later changes to the tensors do not matter."""

    @staticmethod
    def forward(ctx: Any, values: Sequence[Tensor], *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        return tuple(value.detach() for value in values)

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor | None) -> tuple[Tensor | None, ...]:
        return None, *upstream


class Recomputed(torch.autograd.Function):
    """``function(*inputs)``, a list of tensors that is known to equal ``values``."""

    @staticmethod
    def forward(ctx: Any, values: Sequence[Tensor], function: Any, *inputs: Tensor) -> tuple[Tensor, ...]:
        ctx.function, ctx.inputs = function, inputs
        return tuple(value.detach() for value in values)

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        def flat(tensors: Sequence[Tensor]) -> Tensor:
            return torch.cat([tensor.flatten() for tensor in tensors])

        return None, None, *replay(lambda *inputs: flat(ctx.function(*inputs)), ctx.inputs, flat(upstream))


class _Known(torch.autograd.Function):
    """Values that are already computed. The backward pass recomputes only as much as the requested gradients need."""

    @staticmethod
    def forward(ctx: Any, link: Link, *inputs: Tensor) -> Results:
        ctx.set_materialize_grads(False)
        ctx.link = link
        return tuple([value.detach() for value in inputs[: len(inputs) - len(link.points) - len(link.learned)]])

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor | None) -> tuple[Tensor | None, ...]:
        link, unused = ctx.link, [None] * len(upstream)
        count, unasked = len(link.points), [None] * len(link.learned)
        weights = [weight for weight in upstream if weight is not None]
        needs_learned = bool(weights) and backward_needs(link.learned)
        has_graph = any(ctx.needs_input_grad[1 : 1 + len(upstream)])
        if not weights or (has_graph and not needs_learned and not torch.is_grad_enabled()):
            return None, *upstream, *[None] * count, *unasked
        link = link.then(partial(_selected, [weight is not None for weight in upstream]))
        if needs_learned:
            reuse = Reuse.NOTHING if any(map(is_transformed, weights)) else Reuse.FACTOR

            def whole(*tensors: Tensor) -> Results:
                return link.recompute(tensors[:count], tensors[count:], reuse)

            return None, *unused, *replay(whole, [*link.points, *link.learned], weights)
        slopes = [_slope(link, i, weights) if point.requires_grad else None for i, point in enumerate(link.points)]
        return None, *unused, *slopes, *unasked


def _selected(wanted: Sequence[bool], results: Results) -> Results:
    return tuple(compress(results, wanted))


def _slope(link: Link, position: int, upstream: Sequence[Tensor]) -> Tensor:
    """The gradient in one of the points. It is itself a result with a link, so derivatives of any order are right."""

    def run(points: Sequence[Tensor], learned: Sequence[Tensor], reuse: Reuse, read: Read) -> Results:
        others, weights = points[: len(link.points)], points[len(link.points) :]

        def moved(point: Tensor) -> Results:
            return link.recompute([*others[:position], point, *others[position + 1 :]], learned, reuse)

        (slope,) = replay(moved, [others[position]], weights)
        return read((torch.zeros_like(others[position]) if slope is None else slope,))

    again = Link(run, [*link.points, *upstream], link.learned)
    values = again.recompute(again.points, again.learned, Reuse.POSTERIOR)
    return (again.attach(*values) if torch.is_grad_enabled() else values)[0]


class _Linked(Wrapper):
    """The covariance that ``link`` recomputes, which is known to equal ``inner``."""

    def __init__(self, inner: Covariance, link: Link, has_graph: bool = True) -> None:
        self.inner, self.link = inner, link
        self.has_graph = has_graph and any(point.requires_grad for point in link.points)

    def __reduce__(self) -> Any:
        return Covariance.detach, (self.inner,)

    def _read(self, read: Callable[[Covariance], Tensor]) -> Tensor:
        with torch.set_grad_enabled(self.has_graph and torch.is_grad_enabled()):
            value = read(self.inner)
        return self.link.then(lambda again: (read(again),)).attach(value if self.has_graph else value.detach())[0]

    def compute_dense(self) -> Tensor:
        return self._read(Covariance.to_dense)

    def compute_diagonal(self) -> Tensor:
        return self._read(Covariance.diagonal)

    def map_inner(self, change: Callable[[Covariance], Covariance]) -> _Linked:
        with torch.set_grad_enabled(self.has_graph):
            return _Linked(change(self.inner), self.link.then(change), self.has_graph)

    def detach(self) -> Covariance:
        return self.inner.detach()

    @cached_property
    def like(self) -> Tensor:
        return self.first_tensor().detach()

    def tensors(self) -> list[Tensor]:
        return [self.like, *self.link.points, *self.link.learned]

    def map_tensors(self, change: Callable[[Tensor], Tensor]) -> Leaf:
        _, *tensors = map(change, self.tensors())
        count = len(self.link.points)
        return _Linked(self.inner, self.link._replace(points=tensors[:count], learned=tensors[count:]), False)
