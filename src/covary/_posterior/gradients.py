"""Gradients from a stored posterior back to the hyperparameters, paid for only if they are asked for."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from covary._binding import held_tensors, holding
from covary._posterior.posterior import Posterior
from covary.linalg import replay


def with_gradients(posterior: Posterior, model: torch.nn.Module, condition: Callable[[Any], Posterior]) -> Posterior:
    """The same posterior, whose backward pass runs ``condition(model)`` again under autograd."""
    held = held_tensors(model)
    learned = [i for i, tensor in enumerate(held) if tensor.requires_grad and not tensor.is_inference()]
    if not learned:
        return posterior

    def recompute(*tensors: Tensor) -> list[Tensor]:
        replaced = dict(zip(learned, tensors, strict=True))
        return held_tensors(condition(holding(model, [replaced.get(i, old) for i, old in enumerate(held)])))

    return holding(posterior, _Stored.apply(held_tensors(posterior), recompute, *[held[i] for i in learned]))


class _Stored(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, stored: list[Tensor], recompute: Callable[..., list[Tensor]], *inputs: Tensor) -> Any:
        ctx.recompute, ctx.inputs = recompute, inputs
        ctx.set_materialize_grads(False)
        return tuple(tensor.detach() for tensor in stored)

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor | None) -> tuple[Tensor | None, ...]:
        used = {i: gradient for i, gradient in enumerate(upstream) if gradient is not None}
        if not used:
            return (None,) * (2 + len(ctx.inputs))

        def flattened(*inputs: Tensor) -> Tensor:
            tensors = ctx.recompute(*inputs)
            return torch.cat([tensors[i].flatten() for i in used])

        return None, None, *replay(flattened, ctx.inputs, torch.cat([g.flatten() for g in used.values()]))
