"""A trained model as a plain function of its test inputs."""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor

from covary._runtime.binding import leave_inference_mode
from covary._runtime.tensors import as_points
from covary.deploy.pipeline import Pipeline
from covary.deploy.recording import Recording


class Predictor(torch.nn.Module):
    """What `freeze` returns: ``mean, variance = predictor(x)``, or whatever ``output_names`` lists.

    It owns its tensors and stays in eval mode. It can be cast, moved, pickled or handed to any exporter.
    """

    rank_error = 0.0
    """The most by which ``rank=`` was measured to overstate a variance."""

    def __init__(self, pipeline: Pipeline) -> None:
        super().__init__()
        self._pipeline, self._is_custom, self.rank_error = pipeline, pipeline.is_custom, pipeline.rank_error
        self.train(False)
        self.register_load_state_dict_post_hook(Predictor._record)
        self._record()

    @property
    def output_names(self) -> list[str]:
        """The name of each output in order, such as ``["mean", "variance"]``."""
        return self._pipeline.output_names

    def forward(self, x: Tensor, second: Tensor | None = None, third: Tensor | None = None, *others: Tensor) -> Any:
        """Predict at the test points.

        Args:
            x: The points, ``[..., n, d]`` or ``[n]``.
            second, third, others: The model's further inputs, if it takes any, by position.

        Returns:
            A tuple in the order of ``output_names``, or the tensor itself if there is only one. Means and variances
            are ``[..., n]``, or ``[..., n, t]`` for t tasks.
        """
        # With *inputs alone, torch.export would want its dynamic_shapes in a nested tuple.
        given = [x] if second is None else [tensor for tensor in (x, second, third, *others) if tensor is not None]
        points = [tensor if type(tensor) is Tensor and tensor.dim() == 2 else as_points(tensor) for tensor in given]
        if self._is_custom:  # a user's own __call__ gets its inputs unchanged
            points = given
        results = self._recording.replay(points) or self._pipeline.results(*points)
        return results if len(results) > 1 else results[0]

    @torch.inference_mode(False)
    def _record(self, incompatible_keys: object = None) -> None:
        """Trace the pipeline. This runs whenever the tensors have changed, so that no call has to wait for it."""
        leave_inference_mode(self)  # a parameter that was loaded in that mode would break when it is cast or moved
        pipeline = self._pipeline
        quick = [posterior.conditional.traits.quick_in_a_graph for _, posterior in pipeline.posteriors()]
        rows = pipeline.known_points()[0] if quick and all(quick) and not pipeline.outputs.gradients else None
        if rows and pipeline.has_float32_interface:
            rows = [x.float() if x.is_floating_point() else x for x in rows]
        self._recording = Recording(pipeline.results, rows) if rows else Recording()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._record()

    def train(self, mode: bool = True) -> Self:
        """Stay in eval mode, whatever ``mode`` is."""
        return super().train(False)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        changed = False

        def applied(tensor: Tensor) -> Tensor:
            nonlocal changed
            result = fn(tensor)
            changed = changed or result is not tensor
            return result

        super()._apply(applied, recurse)
        if changed:
            self._record()
        return self
