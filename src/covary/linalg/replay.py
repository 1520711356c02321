"""The way back to plain autograd, for what a hand-written gradient cannot do."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from covary._runtime.capture import is_transformed
from covary._runtime.tensors import differentiable


class KeptInputs:
    """Inputs that a backward pass reads again. Unlike ``save_for_backward``, it takes inference tensors too."""

    def __init__(self, *tensors: Tensor) -> None:
        self._tensors, self._versions = tensors, self._versions_of(tensors)

    @staticmethod
    def _versions_of(tensors: Sequence[Tensor]) -> list[int]:
        return [tensor._version for tensor in tensors if not tensor.is_inference()]

    def unchanged(self) -> tuple[Tensor, ...]:
        if self._versions_of(self._tensors) != self._versions:
            raise RuntimeError(
                "One of the variables needed for gradient computation has been modified by an inplace operation.\n"
                "Call backward() before an optimizer's step, or any other change to a parameter or an input."
            )
        return self._tensors


def must_replay(upstream: Tensor) -> bool:
    """Whether the running backward pass is itself being differentiated or vectorised."""
    return torch.is_grad_enabled() or is_transformed(upstream)


def replay(function: Callable[..., Tensor], inputs: Sequence[Tensor], upstream: Tensor) -> list[Tensor | None]:
    """The gradients of ``function(*inputs)`` by autograd, which can be differentiated again."""
    again = torch.is_grad_enabled()
    with torch.enable_grad():
        # Without fresh views, an input computed from another would have its gradient counted twice.
        views = [tensor.view_as(tensor) if tensor.requires_grad else differentiable(tensor) for tensor in inputs]
        wanted, result = [view for view in views if view.requires_grad], function(*views)
        if not result.requires_grad:
            return [None] * len(views)
        found = iter(torch.autograd.grad(result, wanted, upstream, create_graph=again, allow_unused=True))
    return [next(found) if view.requires_grad else None for view in views]
