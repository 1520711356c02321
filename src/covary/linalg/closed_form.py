"""Hand-written gradients, and the fall-back to autograd for what they cannot do."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from covary import settings
from covary._runtime.capture import is_transformed
from covary._runtime.entry import entry_point
from covary._runtime.tensors import differentiable


class ClosedForm(torch.autograd.Function):
    """A function with a hand-written first derivative, called as ``apply(fixed, *inputs)``.

    ``inputs`` are the tensors to differentiate. ``fixed`` is everything else, as one value of any type, or None.
    A subclass has three static methods:

    - ``reference(fixed, *inputs)`` computes the result by ordinary torch operations. It is the definition.
    - ``forward(ctx, fixed, *inputs)`` computes the same result in any way. It passes intermediate tensors, but not
      the inputs, to ``ctx.save_for_backward``. It may replace ``ctx.fixed`` by something that holds less memory.
    - ``backward(ctx, upstream, inputs, saved)`` returns one gradient or None for each input, or ``NotImplemented``
      to leave this call to autograd. ``ctx.needs_input_grad[1:]`` says which are wanted. For a tuple of results,
      ``upstream`` is a tuple.

    The base class saves the inputs and raises if one was changed in place. It runs the backward pass under the
    settings of the forward pass, with autocast off. When that pass is itself differentiated or vectorized, it
    differentiates ``reference`` and does not call ``backward``. Under graph capture and ``torch.func``
    (`needs_plain_autograd`), the caller must use ``reference`` in place of ``apply``.

    Examples:
        >>> class Cube(ClosedForm):
        ...     reference = staticmethod(lambda fixed, x: x**3)
        ...     forward = staticmethod(lambda ctx, fixed, x: x**3)
        ...     backward = staticmethod(lambda ctx, upstream, inputs, saved: [3 * inputs[0] ** 2 * upstream])
        >>> x = torch.tensor(2.0, requires_grad=True)
        >>> (slope,) = torch.autograd.grad(Cube.apply(None, x), x, create_graph=True)
        >>> torch.autograd.grad(slope, x)
        (tensor(12.),)
    """

    reference: Callable[..., Any]
    forward: Callable[..., Any]
    backward: Callable[..., Any]

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        forward, backward, reference = (vars(cls)[name].__func__ for name in ("forward", "backward", "reference"))

        def saving(ctx: Any, fixed: Any, *inputs: Tensor) -> Any:
            ctx.fixed, ctx.settings, ctx.input_count = fixed, settings.snapshot(), len(inputs)
            result = forward(ctx, fixed, *inputs)
            if any(map(Tensor.is_inference, inputs)):
                ctx.kept_inputs, ctx.input_count = KeptInputs(*inputs), 0
            else:
                ctx.save_for_backward(*inputs, *(ctx.to_save or ()))
            return result

        def dispatching(ctx: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
            tensors, count = ctx.saved_tensors, ctx.input_count
            inputs, given = tensors[:count] or ctx.kept_inputs.unchanged(), upstream if upstream[1:] else upstream[0]
            with settings.restored(ctx.settings), entry_point():
                found: Any = NotImplemented
                if not (torch.is_grad_enabled() or any(map(is_transformed, upstream))):
                    found = backward(ctx, given, inputs, tensors[count:])
                if found is NotImplemented:
                    found = replay(partial(reference, ctx.fixed), inputs, given)
            return None, *found

        cls.forward, cls.backward = staticmethod(saving), staticmethod(dispatching)


class KeptInputs:
    """Inputs that a backward pass reads again. Unlike ``save_for_backward``, it takes inference tensors too."""

    def __init__(self, *tensors: Tensor) -> None:
        self._tensors, self._versions = tensors, self._versions_of(tensors)

    @staticmethod
    def _versions_of(tensors: Sequence[Tensor]) -> list[int]:
        return [tensor._version for tensor in tensors if not tensor.is_inference()]

    def unchanged(self) -> tuple[Tensor, ...]:
        """The tensors. It raises ``RuntimeError`` if one has been changed in place."""
        if self._versions_of(self._tensors) != self._versions:
            raise RuntimeError(
                "One of the variables needed for gradient computation has been modified by an inplace operation.\n"
                "Call backward() before an optimizer's step, or any other change to a parameter or an input."
            )
        return self._tensors


def replay(
    function: Callable[..., Any], inputs: Sequence[Tensor], upstream: Tensor | Sequence[Tensor]
) -> list[Tensor | None]:
    """Run ``function(*inputs)`` again, and return its vector-Jacobian product with ``upstream`` for each input.

    The gradients come from autograd, and can be differentiated again if gradients are enabled.
    """
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        # Without fresh views, an input computed from another would have its gradient counted twice.
        views = [tensor.view_as(tensor) if tensor.requires_grad else differentiable(tensor) for tensor in inputs]
        wanted, result = [view for view in views if view.requires_grad], function(*views)
        pairs = [(result, upstream)] if isinstance(result, Tensor) else zip(result, upstream, strict=True)
        live = [pair for pair in pairs if pair[0].requires_grad]
        if not live:
            return [None] * len(views)
        results, weights = zip(*live, strict=True)
        found = iter(torch.autograd.grad(results, wanted, weights, create_graph=create_graph, allow_unused=True))
    return [next(found) if view.requires_grad else None for view in views]
