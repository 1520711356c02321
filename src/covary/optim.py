"""Natural gradient descent."""

from collections.abc import Callable, Iterable
from typing import Any

import torch

__all__ = ["NGD"]


class NGD(torch.optim.Optimizer):
    r"""Natural gradient descent, for a natural variational distribution. Give other parameters to another optimizer.

    $$\theta \leftarrow \theta - \mathrm{lr} \cdot N \cdot \theta.\mathrm{grad}$$

    Such a distribution's backward pass leaves the natural gradient in ``.grad``.

    Args:
        params: ``model.variational_parameters()``.
        num_data: N, the objective's ``num_data``, which it has divided the gradient by.
        lr: The fraction of a full natural step, at most 1.
    """

    def __init__(self, params: Iterable[Any], num_data: int, lr: float = 0.1) -> None:
        if num_data <= 0 or lr < 0:
            raise ValueError(f"num_data must be positive and lr at least 0, not {num_data} and {lr}.")
        super().__init__(params, {"lr": lr})
        self.num_data = num_data

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"num_data": self.num_data}

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Take one step. A ``closure`` is called first to compute the gradients, and its loss is returned."""
        with torch.enable_grad():
            loss = None if closure is None else closure()
        with torch.no_grad():
            for group in self.param_groups:
                for parameter in group["params"]:
                    if parameter.grad is not None:
                        parameter.sub_(parameter.grad, alpha=group["lr"] * self.num_data)
        return loss
