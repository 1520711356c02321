"""Gradients from a prediction back to the hyperparameters, paid for only if they are asked for."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from operator import methodcaller
from typing import Any

import torch
from torch import Tensor

from covary._binding import held_tensors, holding
from covary.covariance import Covariance, Leaf, Span
from covary.distributions import MultivariateNormal
from covary.linalg import replay


def with_gradients(
    prediction: MultivariateNormal, model: torch.nn.Module, afresh: Callable[[Any], MultivariateNormal]
) -> MultivariateNormal:
    """A prediction made without gradients, whose backward pass runs ``afresh(model)`` under autograd."""
    held = held_tensors(model)
    learned = [i for i, tensor in enumerate(held) if tensor.requires_grad and not tensor.is_inference()]
    if not learned:
        return prediction
    inputs = [held[i] for i in learned]

    def again(*tensors: Tensor) -> MultivariateNormal:
        replaced = dict(zip(learned, tensors, strict=True))
        return afresh(holding(model, [replaced.get(i, old) for i, old in enumerate(held)]))

    mean = _Known.apply(prediction.loc, lambda *tensors: again(*tensors).loc, *inputs)
    return prediction._with(
        mean, _Relinked(prediction._covariance, lambda *tensors: again(*tensors)._covariance, inputs)
    )


class _Known(torch.autograd.Function):
    """``function(*inputs)``, where that is known to be ``value``."""

    @staticmethod
    def forward(ctx: Any, value: Tensor, function: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
        ctx.function, ctx.inputs = function, inputs
        return value.detach()

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *replay(ctx.function, ctx.inputs, upstream)


class _Relinked(Leaf):
    """The covariance ``build(*inputs)``, where that is known to equal ``known``."""

    _tileable = False

    def __init__(self, known: Covariance, build: Callable[..., Covariance], inputs: Sequence[Tensor]) -> None:
        self.known, self.build, self.inputs = known, build, inputs

    def __reduce__(self) -> Any:
        return Covariance.detach, (self.known,)

    def _measure(self) -> torch.Size:
        return self.known.shape

    def _read(self, read: Callable[[Covariance], Tensor]) -> Tensor:
        with torch.no_grad():
            value = read(self.known)
        return _Known.apply(value, lambda *inputs: read(self.build(*inputs)), *self.inputs)

    def _dense(self) -> Tensor:
        return self._read(Covariance.to_dense)

    def _diagonal(self) -> Tensor:
        return self._read(Covariance.diagonal)

    def _after(self, change: Callable[[Covariance], Covariance]) -> Covariance:
        return _Relinked(change(self.known), lambda *inputs: change(self.build(*inputs)), self.inputs)

    def _block(self, rows: Span, columns: Span) -> Covariance:
        return self._after(methodcaller("_take", rows, columns))

    def _transposed(self) -> Covariance:
        return self._after(methodcaller("transpose", -1, -2))

    def _converted(self, like: Tensor) -> Covariance:
        return self._after(methodcaller("to", like))

    def _detached(self) -> Covariance:
        return self.known.detach()

    def _dtype(self) -> torch.dtype:
        return self.known.dtype

    def _first_tensor(self) -> Tensor:
        return self.known._first_tensor()

    def _own_tensors(self) -> list[Tensor]:
        return [self._first_tensor(), *self.inputs]

    def _with_tensors(self, change: Callable[[Tensor], Tensor]) -> Leaf:
        _, *inputs = map(change, self._own_tensors())
        return _Relinked(self.known, self.build, inputs)
