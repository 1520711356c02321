"""The computation behind a frozen predictor or an exported file."""

from collections.abc import Callable, Sequence
from typing import Any, Self

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from covary._runtime.capture import capturing
from covary._runtime.entry import entry_point
from covary._runtime.tensors import as_points
from covary.covariance import Covariance, Dense, Radial
from covary.covariance.distance import expansion_center
from covary.covariance.tasks import Kronecker
from covary.deploy.gradients import past_no_grad
from covary.deploy.isolating import CopiedTensors
from covary.deploy.members import Head, KnownPoints, Member, Outputs
from covary.models.base import GP, checked_inputs
from covary.models.serving import serving
from covary.module import Module
from covary.posterior import Posterior
from covary.posterior.prior import prior_at


class Pipeline(torch.nn.Module):
    """Inputs -> each member's moments -> joined as tasks -> head -> input gradients, if asked for.

    `freeze` and `export` build one, condition it and trim it. `freeze` then wraps it in a `Predictor`.

    Args:
        members: Isolated copies of the models, each with its likelihood.
        is_list: Whether they are the members of a model list, whose outputs become tasks.
        outputs: What to return besides the mean.
        head: The last step, such as an estimator's change of units.
        copied: The tensors that were copied from closures and globals, which ``.to`` must reach too.
    """

    rank_error = 0.0
    """The most by which ``rank=`` was measured to overstate a variance."""
    has_float32_interface = False
    """Whether it computes in float64 for a float32 model, and so gives float32 outputs for float32 inputs."""

    def __init__(
        self, members: Sequence[Member], is_list: bool, outputs: Outputs, head: Head, copied: CopiedTensors
    ) -> None:
        super().__init__()
        self.members: Any = torch.nn.ModuleList(members)
        self.is_list, self.outputs, self.head, self.copied = is_list, outputs, head, copied
        self.is_custom = any(member.is_custom for member in members)
        self.train(False)

    @property
    def output_names(self) -> list[str]:
        """The name of each output, in order."""
        return self.head.names(self.outputs)

    def forward(self, *inputs: Tensor) -> Any:
        """The `results`, or the only one."""
        results = self.results(*inputs)
        return results if len(results) > 1 else results[0]

    def results(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        """Every output, in the order of `output_names`."""
        if not self.has_float32_interface or any(x.dtype == torch.float64 for x in inputs):
            return self._results(inputs)
        found = self._results([x.double() if x.is_floating_point() else x for x in inputs])
        return tuple(output.float() for output in found)

    def _results(self, inputs: Sequence[Tensor]) -> tuple[Tensor, ...]:
        if self.head.takes_missing and not capturing():
            checked_inputs([x.masked_fill(x.isnan(), 0) for x in inputs], "test_inputs")
        points = inputs if self.is_custom or self.head.takes_missing else checked_inputs(inputs, "test_inputs")
        with entry_point():
            if self.outputs.gradients:
                moments = past_no_grad(self.moments) if self.outputs.past_no_grad else self.moments
                return self.head.with_gradients(moments, points, 1 + self.outputs.variance)
            return tuple(self.moments(points)[0])

    def moments(self, points: Sequence[Tensor]) -> tuple[list[Tensor], bool]:
        """Every output except the gradients, and whether they have a task dimension."""
        return self.head.around(self._joined_moments, points, self.outputs)

    def _joined_moments(self, points: Sequence[Tensor]) -> tuple[list[Tensor], bool]:
        """`moments` before the head. The members of a list are joined as independent tasks."""
        outputs = self.head.needs(self.outputs)
        each = [
            part
            for member in self.members
            for part in member.moments(points if member.is_custom else [*map(as_points, points)], outputs)
        ]
        if len(each) == 1 and (each[0][1] or not self.is_list):
            return each[0]
        joined = [
            torch.cat([found[i] if tasks else found[i].unsqueeze(-1) for found, tasks in each], -1)
            for i in range(1 + outputs.variance)
        ]
        if self.outputs.covariance:
            if any(tasks for _, tasks in each):
                raise ValueError("covariance=True takes a list of models with one output each. Freeze these apart.")
            blocks = torch.stack([found[1 + outputs.variance] for found, _ in each], -3)
            joined.append(Kronecker.independent(Dense(blocks), blocks.new_ones(len(each))).to_dense())
        if outputs.quantiles:
            joined.append(torch.cat([found[-1] if tasks else found[-1].unsqueeze(-2) for found, tasks in each], -2))
        return joined, True

    def known_points(self, like: Tensor | None = None) -> KnownPoints:
        """The first member's example inputs, and its targets if the predicted mean is on their scale."""
        inputs, targets = self.members[0].known_points(like)
        return inputs and self.head.example(inputs), targets if not self.is_list and type(self.head) is Head else None

    def posteriors(self) -> list[tuple[Any, Posterior]]:
        """Pairs of a GP and a stored posterior whose prior is that GP's ``forward``."""
        return _posteriors_in(self)

    @torch.inference_mode(False)  # or the new tensors could never be part of a gradient
    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        cast = False

        def applied(tensor: Tensor) -> Tensor:
            nonlocal cast
            result = fn(tensor)
            cast = cast or result.dtype != tensor.dtype
            return result

        super()._apply(applied, recurse)
        apply_to_the_rest(self, self.copied, applied)
        if self.has_float32_interface:  # until the user names a dtype, as .double() does without any cast
            self.has_float32_interface = not cast and fn(torch.empty(0, dtype=torch.float32)).dtype == torch.float32
        if cast:  # how distances are best computed depends on the dtype
            self.anchor()
        return self

    def anchor(self, for_float32: bool = False) -> None:
        """`anchor_again`, for all its posteriors."""
        anchor_again(self, for_float32)


def _posteriors_in(root: torch.nn.Module) -> list[tuple[Any, Posterior]]:
    pairs = [(owner, part) for owner in root.modules() for part in owner.children() if isinstance(part, Posterior)]
    return [(owner if isinstance(owner, GP) else owner.model, part) for owner, part in pairs]


@torch.no_grad()
def anchor_again(root: torch.nn.Module, for_float32: bool = False) -> None:
    """Store the training points' features again. ``for_float32`` is for a runtime that may lower the precision."""
    for model, posterior in _posteriors_in(root):
        prior = prior_at(model, *posterior.train_inputs, **getattr(serving(model), "options", {}))
        if for_float32:
            prior = prior.with_moments(prior.loc, prior.lazy_covariance.map_leaves(_with_float32_distances))
        posterior.anchor(prior)


def _with_float32_distances(leaf: Covariance) -> Covariance:
    """The leaf, with distances by differences if their expansion into a product would cancel too much in float32."""
    if not isinstance(leaf, Radial):
        return leaf
    suits = expansion_center(leaf.column_points.float(), leaf.parameters[0].float(), leaf.profile.rough) is not None
    return leaf if suits else leaf.replace(has_chosen_center=True, center=None)


def apply_to_the_rest(root: torch.nn.Module, copied: CopiedTensors, fn: Callable[[Tensor], Tensor]) -> None:
    """Cast or move the tensors that ``Module.to`` misses: plain attributes, and those of closures and globals."""
    internal = vars(Module()).keys()
    for module in root.modules():
        for name in vars(module).keys() - internal:
            value = getattr(module, name)
            if isinstance(value, Tensor | list | tuple | dict):
                vars(module)[name] = tree_map_only(Tensor, fn, value)
    copied.apply(fn)
