"""`covary.sample_paths` behind BoTorch's pathwise sampling."""

from typing import Any

import torch
from botorch.sampling.pathwise import SamplePath
from botorch.sampling.pathwise.posterior_samplers import DrawMatheronPaths
from botorch.sampling.pathwise.prior_samplers import draw_kernel_feature_paths
from botorch.sampling.pathwise.update_strategies import gaussian_update
from botorch.sampling.pathwise.utils import get_input_transform, get_output_transform
from torch import Tensor

from covary.botorch.adapter import Adapter
from covary.deploy.members import packed
from covary.posterior.paths import PathConditional
from covary.sampling import sample_paths

_ADVICE = "For Thompson sampling from any model, use botorch.generation.MaxPosteriorSampling."


@DrawMatheronPaths.register(Adapter)
def _draw(adapter: Adapter, *, sample_shape: torch.Size, **strategies: Any) -> SamplePath:
    if not set(strategies.values()) <= {draw_kernel_feature_paths, gaussian_update}:
        raise NotImplementedError("A covary model draws its own paths. Leave prior_sampler and update_strategy out.")
    has_tasks = hasattr(getattr(adapter.model, "variational_strategy", None), "num_tasks")
    if has_tasks or adapter.fantasies is not None or adapter._chosen is not None:
        raise NotImplementedError(f"Pathwise sampling takes neither tasks nor fantasies.\n{_ADVICE}")
    try:
        paths = sample_paths(adapter.eval().model, torch.Size(sample_shape).numel(), seed=None)
    except NotImplementedError as error:
        raise NotImplementedError(f"{error}\n{_ADVICE}") from None
    for part in paths.modules():
        if isinstance(part, PathConditional):
            part.broadcast_as(sample_shape)
    return _Path(packed(paths, None, None).model, adapter)


class _Path(SamplePath):
    """The paths, between the adapter's transforms. As in BoTorch, they broadcast against the points' batch."""

    def __init__(self, drawn: torch.nn.Module, adapter: Adapter) -> None:
        super().__init__()
        self.drawn, self.is_ensemble, self.ensemble_as_batch = drawn, adapter._is_ensemble, False
        self.input_transform, self.output_transform = get_input_transform(adapter), get_output_transform(adapter)

    def forward(self, x: Tensor) -> Tensor:
        return self.drawn(x.unsqueeze(-3) if self.is_ensemble and not self.ensemble_as_batch else x).mean

    def train(self, mode: bool = True) -> "_Path":
        return super().train(False)  # a variational model would give q(f) again

    def set_ensemble_as_batch(self, ensemble_as_batch: bool) -> None:
        self.ensemble_as_batch = ensemble_as_batch
