"""A trained model as a plain function of its test inputs."""

from collections.abc import Callable, Sequence
from typing import Any, Self

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from covary._runtime.entry import entry_point
from covary._runtime.tensors import as_points
from covary.covariance import Dense
from covary.covariance.tasks import Kronecker
from covary.deploy.gradients import past_no_grad, with_input_gradients
from covary.deploy.isolating import CopiedTensors
from covary.deploy.members import Head, KnownPoints, Member, Outputs
from covary.deploy.recording import Recording
from covary.models.base import GP, checked_inputs
from covary.models.serving import serving
from covary.module import Module
from covary.posterior import Posterior
from covary.posterior.prior import prior_at
from covary.training.state import leave_inference_mode


class Predictor(torch.nn.Module):
    """``mean, variance = predictor(x)``, or whatever ``output_names`` lists. It owns its tensors, in eval mode.

    Points ``[..., n, d]`` give moments ``[..., n]``, or ``[..., n, t]`` for several outputs. A model with several
    inputs takes them by position.
    """

    rank_error = 0.0
    """The most by which ``rank=`` was measured to overstate a variance."""

    def __init__(
        self, members: Sequence[Member], listed: bool, outputs: Outputs, head: Head, copied: CopiedTensors
    ) -> None:
        super().__init__()
        self._members: Any = torch.nn.ModuleList(members)
        self._listed, self._outputs, self._head = listed, outputs, head
        self._is_custom, self._copied = any(member.is_custom for member in members), copied
        self._records, self._recording = False, Recording()  # `export` makes one too, and never replays
        self.train(False)
        self.register_load_state_dict_post_hook(_record_again)

    @property
    def output_names(self) -> list[str]:
        return self._head.names(self._outputs)

    def forward(self, x: Tensor, second: Tensor | None = None, third: Tensor | None = None, *others: Tensor) -> Any:
        # With *inputs alone, torch.export would want its dynamic_shapes in a nested tuple.
        given = [x] if second is None else [tensor for tensor in (x, second, third, *others) if tensor is not None]
        points = [tensor if type(tensor) is Tensor and tensor.dim() == 2 else as_points(tensor) for tensor in given]
        if self._is_custom:  # a call of the user's own gets its inputs as they came
            points = given
        results = self._recording.replay(points) or self._results(*points)
        return results if len(results) > 1 else results[0]

    def _results(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        points = inputs if self._is_custom else checked_inputs(inputs, "test_inputs")
        with entry_point():
            if self._outputs.gradients:
                moments = past_no_grad(self._moments) if self._outputs.past_no_grad else self._moments
                return with_input_gradients(moments, points, 1 + self._outputs.variance)
            return tuple(self._moments(points)[0])

    def _moments(self, points: Sequence[Tensor]) -> tuple[list[Tensor], bool]:
        found, tasks = self._of_members(points)
        return self._head(found, self._outputs), tasks

    def _of_members(self, points: Sequence[Tensor]) -> tuple[list[Tensor], bool]:
        """The outputs but for the gradients, and whether they have tasks. A list's members are independent tasks."""
        each = [
            part
            for member in self._members
            for part in member.moments(points if member.is_custom else [*map(as_points, points)], self._outputs)
        ]
        if len(each) == 1 and (each[0][1] or not self._listed):
            return each[0]
        joined = [
            torch.cat([found[i] if tasks else found[i].unsqueeze(-1) for found, tasks in each], -1)
            for i in range(1 + self._outputs.variance)
        ]
        if self._outputs.covariance:
            if any(tasks for _, tasks in each):
                raise ValueError("covariance=True takes a list of models with one output each. Freeze these apart.")
            blocks = torch.stack([found[-1] for found, _ in each], -3)
            joined.append(Kronecker.independent(Dense(blocks), blocks.new_ones(len(each))).to_dense())
        return joined, True

    def _known_points(self, like: Tensor | None = None) -> KnownPoints:
        inputs, targets = self._members[0].known_points(like)
        return inputs, targets if not self._listed and type(self._head) is Head else None

    def _posteriors(self) -> list[tuple[Any, Posterior]]:
        """Each stored posterior, after the GP whose ``forward`` is its prior."""
        pairs = [(owner, part) for owner in self.modules() for part in owner.children() if isinstance(part, Posterior)]
        return [(owner if isinstance(owner, GP) else owner.model, part) for owner, part in pairs]

    @torch.inference_mode(False)
    def _record(self) -> None:
        """Record now, whenever the tensors have changed, so that no call has to wait for it."""
        leave_inference_mode(self)  # a parameter that was loaded there would break when it is cast or moved
        quick = [posterior.conditional.quick_in_a_graph for _, posterior in self._posteriors()]
        rows = self._known_points()[0] if self._records and quick and all(quick) else None
        self._recording = Recording(self._results, rows) if rows else Recording()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._record()

    def train(self, mode: bool = True) -> Self:
        return super().train(False)

    @torch.inference_mode(False)  # or the new tensors could never be part of a gradient
    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        moved = cast = False

        def applied(tensor: Tensor) -> Tensor:
            nonlocal moved, cast
            result = fn(tensor)
            moved, cast = moved or result is not tensor, cast or result.dtype != tensor.dtype
            return result

        super()._apply(applied, recurse)
        apply_to_the_rest(self, self._copied, applied)
        if cast:  # how distances are best computed depends on the dtype
            with torch.no_grad():
                for model, posterior in self._posteriors():
                    posterior.anchor(prior_at(model, *posterior.train_inputs, **getattr(serving(model), "options", {})))
        if moved:
            self._record()
        return self


def _record_again(predictor: Predictor, keys: object) -> None:
    predictor._record()


def apply_to_the_rest(root: torch.nn.Module, copied: CopiedTensors, fn: Callable[[Tensor], Tensor]) -> None:
    """Cast or move the tensors that torch leaves behind: plain attributes, and whatever else an isolator has copied."""
    internal = vars(Module()).keys()
    for module in root.modules():
        for name in vars(module).keys() - internal:
            value = getattr(module, name)
            if isinstance(value, Tensor | list | tuple | dict):
                vars(module)[name] = tree_map_only(Tensor, fn, value)
    copied.apply(fn)
