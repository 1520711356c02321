"""Where a model keeps its outputs, which BoTorch has on the last dimension."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from covary import settings
from covary.distributions import MultitaskMultivariateNormal
from covary.errors import ShapeError
from covary.models import ApproximateGP, ExactGP
from covary.models.base import draws_of
from covary.models.deep_gps import DeepGP
from covary.models.serving import serving


class Layout(NamedTuple):
    """How a model's predictions map to BoTorch's ``[..., q, outputs]``."""

    batch: tuple[int, ...] = ()
    """The batch shape without the draws, which the model may gain or lose after it is wrapped."""
    outputs: int = 1
    multitask: bool = False
    """Whether it returns a multitask normal."""
    in_batch: bool = False
    """Whether it returns a batch of normals, the last dimension of which counts the outputs."""
    output_dims: int = 0
    """How many of the inputs' last batch dimensions the model turns into outputs."""

    def require_draws_last(self, model: Any) -> None:
        if (_dims_after_draws(model) or 0) > self.in_batch:
            raise ShapeError(
                "BoTorch needs the draws last in a batch, but this model has a batch of its own after them.\n"
                "If that counts outputs, pass outputs_in_batch=True to as_model."
            )

    def with_output_dims(self, X: Tensor) -> Tensor:
        """``X [..., q, d]`` with a dimension of size 1 before q for each of the ``output_dims``."""
        return X[(..., *[None] * self.output_dims, slice(None), slice(None))] if self.output_dims else X

    def from_outputs_last(self, values: Tensor) -> Tensor:
        """``[..., q, outputs]`` in the shape of the model's mean."""
        return values if self.multitask else values.mT if self.in_batch else values.squeeze(-1)

    def by_point(self, values: Tensor) -> Tensor:
        """The inverse of `from_outputs_last`."""
        return values if self.multitask else values.transpose(-1, -2) if self.in_batch else values.unsqueeze(-1)

    def flat(self, values: Tensor) -> Tensor:
        """``[..., q, outputs]`` with one value for each row of the model's covariance."""
        return values.flatten(-2) if self.multitask else self.from_outputs_last(values)


def _dims_after_draws(model: Any) -> int | None:
    """How many batch dimensions follow that of the hyperparameter draws, or None if the model has no draws."""
    draws = draws_of(model)
    return None if draws is None else draws.rank


def layout_of(model: Any, outputs_in_batch: bool) -> Layout:
    """Find a model's layout by predicting at two of its points."""
    if not isinstance(model, ExactGP | ApproximateGP) or isinstance(model, DeepGP):
        raise TypeError(
            f"as_model takes a covary ExactGP, ApproximateGP or IndependentModelList, not {type(model).__name__}.\n"
            "Convert a GPyTorch model with covary.from_gpytorch. A deep GP has no Gaussian posterior to offer."
        )
    points, _ = serving(model.eval()).example_data()
    if points is None or len(points) != 1:
        raise ValueError("BoTorch needs a model with data or inducing points, which takes one tensor of inputs.")
    x = points[0].flatten(0, -2)[:2].detach()
    with torch.no_grad(), settings.debug(False):
        found = model(x)
        batch = list(found.batch_shape)
        if (after := _dims_after_draws(model)) is not None:
            del batch[-1 - after]
        if isinstance(found, MultitaskMultivariateNormal) and not outputs_in_batch:
            # Tasks may come from a batch of kernels, which would otherwise meet BoTorch's batch of candidates.
            rank = len(found.batch_shape) + 3
            return Layout(
                tuple(batch), found.num_tasks, True, output_dims=rank - len(model(x[(None,) * rank]).batch_shape)
            )
    if not outputs_in_batch:
        return Layout(tuple(batch))
    if len(found.event_shape) > 1 or not batch:
        raise ShapeError(f"outputs_in_batch needs a batch of single-output GPs, but the prediction is a {found}.")
    return Layout(tuple(batch[:-1]), batch[-1], in_batch=True, output_dims=1)
