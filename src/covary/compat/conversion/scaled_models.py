"""What BoTorch's models become: exact GPs that take and predict the original units, with parameters in scaled units."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor

from covary._runtime.capture import capturing, static_shape, unwrapped
from covary._runtime.tensors import as_points, broadcast_shapes
from covary.covariance import Covariance, Diagonal, Root
from covary.covariance.task_lookup import lookup_tasks
from covary.covariance.tasks import DiagonalTaskBlock, Identity, Kronecker
from covary.distributions import MultitaskMultivariateNormal, MultivariateNormal
from covary.errors import OutOfBoundsError, ShapeError
from covary.likelihoods import LikelihoodList, _GaussianLikelihoodBase
from covary.means import MultitaskMean
from covary.models import ExactGP, IndependentModelList
from covary.models.exact_conditioning import ExactServing
from covary.models.serving import ExampleData


class Affine(torch.nn.Module):
    """``(x - offset) / scale``, with both ``[..., 1, d]``."""

    offset: Tensor
    scale: Tensor

    def __init__(self, offset: Tensor, scale: Tensor) -> None:
        super().__init__()
        self.register_buffer("offset", offset)
        self.register_buffer("scale", scale)

    def forward(self, x: Tensor) -> Tensor:
        return (x - self.offset) / self.scale


class TaskTable(torch.nn.Module):
    """A constant that may depend on the task. Called on points ``[..., n, d]``, it gives ``[..., n or 1, m]``.

    Args:
        entries: ``[..., K, m]``, with a row for each of K tasks and a column for each output. Unknown tasks have NaN.
        column: The input column that holds each point's task. If None, there is one row, which all points share.
    """

    entries: Tensor

    def __init__(self, entries: Tensor, column: int | None = None) -> None:
        super().__init__()
        self.register_buffer("entries", entries.detach().clone())
        self.column = column

    def forward(self, x: Tensor | None) -> Tensor:
        if self.column is None:
            return self.entries
        if x is None:
            raise ValueError("The noise depends on the task, so pass the points too: likelihood(model(x), x).")
        tasks = x[..., self.column, None]
        rows = lookup_tasks(self.entries, tasks, "This model")
        if not capturing() and unwrapped(rows).isnan().any():
            known = self.entries.isfinite().all(-1).nonzero()[:, -1].unique().tolist()
            raise OutOfBoundsError(f"This model has the tasks {known}, but got {tasks.unique().tolist()}.")
        return rows


def outputs_last(tensor: Tensor, outputs: int) -> Tensor:
    """``[..., m, n]``, or ``[..., n]`` for one output, as ``[..., n, m]``."""
    return tensor.unsqueeze(-1) if outputs == 1 else tensor.transpose(-1, -2)


class ScaledLikelihood(_GaussianLikelihoodBase):
    """Gaussian noise in the original units, of variance ``scale^2 * noise``.

    Args:
        noise_covar: Holds the learned ``noise``, or is None if the noise is known.
        scale: The outcome transform's scale.
        usual: What gives the noise at test points. If it is learned for each task, the ``[K, t]`` weights that pick a
            task's. If it is known, its ``[..., K, m]`` averages over the training points. Otherwise None.
        known: The training points' own variances ``[..., n, m]``, in the original units.
    """

    known: Tensor | None
    _covary_training_only = ("known",)

    def __init__(self, noise_covar: Any, scale: TaskTable, usual: TaskTable | None, known: Tensor | None) -> None:
        super().__init__(noise_covar)
        self.scale, self.usual, self.outputs = scale, usual, scale.entries.shape[-1]
        self.tasks: OutputTasks | None = None
        self.register_buffer("known", known, persistent=False)

    @property
    def noise_needs_inputs(self) -> bool:
        return any(table is not None and table.column is not None for table in (self.scale, self.usual))

    def variances(self, x: Tensor | None) -> Tensor:
        """The noise variances ``[..., n or 1, m]`` at test points."""
        if self.usual is None:
            noise = outputs_last(self.noise_covar.noise, self.outputs)
        elif self.noise_covar is None:
            noise = self.usual(x)
        else:
            noise = self.usual(x) @ self.noise_covar.noise.unsqueeze(-1)
        return self.scale(x).square() * noise

    def noise_covariance_for(self, function_dist: MultivariateNormal, *params: Any, **kwargs: Any) -> Covariance:
        x = (params[0][0] if isinstance(params[0], tuple | list) else params[0]) if params else None
        mean = function_dist.mean if self.outputs > 1 else function_dist.loc.unsqueeze(-1)
        if kwargs.get("noise") is not None:
            variances = kwargs["noise"].expand_as(function_dist.mean).reshape(mean.shape)
        elif self.known is not None and function_dist.origin.at_training_inputs:
            variances = self.known
        elif self.tasks is not None and len(function_dist.event_shape) == 2:
            points = function_dist.mean[..., :1].new_zeros(*function_dist.mean.shape[:-1], self.tasks.features)
            variances = self.variances(self.tasks.for_each(points))
        else:
            variances = self.variances(x if x is None else as_points(x))
            if self.outputs > 1 and not self.noise_needs_inputs:  # which keeps the outputs apart for the solver
                return Kronecker(
                    Identity(variances.new_ones(mean.shape[-2])), DiagonalTaskBlock.of(variances.squeeze(-2))
                )
        if not capturing() and variances.shape[-2] not in (1, mean.shape[-2]):
            raise ShapeError(f"There are {mean.shape[-2]} points, but {variances.shape[-2]} noise variances.")
        return Diagonal(variances.expand(*variances.shape[:-2], *mean.shape[-2:]).flatten(-2))

    def forward(self, function_samples: Tensor, *params: Any, **kwargs: Any) -> torch.distributions.Normal:
        scale = self.variances(params[0] if params else None).sqrt()
        return torch.distributions.Normal(function_samples, scale if self.outputs > 1 else scale.squeeze(-1))

    def get_fantasy_likelihood(self, **kwargs: Any) -> Self:
        fantasy = super().get_fantasy_likelihood(**kwargs if self.known is None else {})
        if self.known is not None:
            if kwargs.get("noise") is None:
                raise RuntimeError("New observations under known noise need theirs: pass noise=.")
            sides = self.known, kwargs["noise"] if self.outputs > 1 else kwargs["noise"].unsqueeze(-1)
            batch = broadcast_shapes(*[side.shape[:-2] for side in sides])
            fantasy.known = torch.cat([side.expand(*batch, -1, -1) for side in sides], -2)
        return fantasy


class ScaledGP(ExactGP):
    """``offset + scale * f(input_transform(x))``, for a GP f. Several outputs are a batch of independent f.

    ``parts`` are f's mean, its kernel, and the input transform.
    """

    def __init__(
        self,
        x: Tensor,
        y: Tensor,
        likelihood: ScaledLikelihood,
        parts: Sequence[Any],
        offset: TaskTable,
        scale: TaskTable,
    ) -> None:
        super().__init__(x, y, likelihood)
        self.mean_module, self.covar_module, self.input_transform = parts
        self.offset, self.scale, self.outputs = offset, scale, likelihood.outputs

    def _covary_task_shape(self) -> tuple[int, ...]:
        return (self.outputs,) if self.outputs > 1 else ()

    def _scaled(self, x: Tensor) -> tuple[Tensor, Covariance]:
        features = self.input_transform(x)
        features = features.unsqueeze(-3) if self.outputs > 1 else features
        return self.mean_module(features), self.covar_module(features)

    def forward(self, x: Tensor) -> MultivariateNormal:
        (mean, covariance), scale = self._scaled(x), self.scale(x)
        mean = self.offset(x) + scale * outputs_last(mean, self.outputs)
        scale = scale.transpose(-1, -2).unsqueeze(-1) if self.outputs > 1 else scale
        covariance = covariance * (scale.square() if self.scale.column is None else Root(scale))
        if self.outputs == 1:
            return MultivariateNormal(mean.squeeze(-1), covariance)
        return MultitaskMultivariateNormal.from_task_covariances(mean, covariance)


class OutputTasks(torch.nn.Module):
    """The tasks that are predicted at a point that has no task column."""

    numbers: Tensor

    def __init__(self, numbers: Tensor, column: int, features: int) -> None:
        super().__init__()
        self.register_buffer("numbers", numbers)
        self.column, self.features = column, features

    def for_each(self, x: Tensor) -> Tensor:
        """Repeat each point for the t tasks, with a task column: ``[..., n, d]`` to ``[..., n t, d + 1]``."""
        x = x.unsqueeze(-2).expand(*x.shape[:-1], static_shape(self.numbers)[0], -1)
        tasks = self.numbers.to(x.dtype).unsqueeze(-1).expand(*x.shape[:-1], 1)
        return torch.cat([x[..., : self.column], tasks, x[..., self.column :]], -1).flatten(-3, -2)


class _MultitaskServing(ExactServing):
    def example_data(self, like: Tensor | None = None) -> ExampleData:
        model = self.model
        if like is None or model.train_inputs is None or not model._lacks_tasks([like]):
            return super().example_data()
        own, column = model.train_inputs[0], model.tasks.column
        return [torch.cat([own[..., :column], own[..., column + 1 :]], -1)], None


class ScaledMultitaskGP(ScaledGP):
    """One column of the inputs is each point's task. Points without that column get all the output tasks."""

    index: TaskTable
    tasks: OutputTasks
    _covary_serving = _MultitaskServing

    def _scaled(self, x: Tensor) -> tuple[Tensor, Covariance]:
        features, index, column = self.input_transform(x), self.index(x), self.tasks.column
        before, after = features[..., :column], features[..., column + 1 :]
        features = torch.cat([before, index.to(features.dtype).expand(*before.shape[:-1], 1), after], -1)
        if not isinstance(self.mean_module, MultitaskMean):
            return self.mean_module(features), self.covar_module(features)
        means = self.mean_module(torch.cat([before, after], -1))
        own = means.new_ones(self.mean_module.num_tasks).cumsum(0) - 1 == index
        return (means * own).sum(-1), self.covar_module(features)

    def __call__(self, *args: Tensor, **kwargs: Any) -> MultivariateNormal:
        return self._by_task(partial(super().__call__, **kwargs), args)

    def _lacks_tasks(self, inputs: Sequence[Tensor]) -> bool:
        return len(inputs) == 1 and static_shape(as_points(inputs[0]))[-1] == self.tasks.features

    def _by_task(self, predict: Callable[..., MultivariateNormal], inputs: Sequence[Tensor]) -> MultivariateNormal:
        if not self._lacks_tasks(inputs):
            return predict(*inputs)
        flat, count = predict(self.tasks.for_each(as_points(inputs[0]))), static_shape(self.tasks.numbers)[0]
        result = MultitaskMultivariateNormal(flat.loc.reshape(*flat.loc.shape[:-1], -1, count), flat.lazy_covariance)
        return result.with_moments(result.loc, result.lazy_covariance, flat.origin)


class ScaledLikelihoodList(LikelihoodList):
    """Also takes the one distribution that a `ScaledList` gives for one set of points."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not args or not isinstance(args[0], MultitaskMultivariateNormal) or not all(map(torch.is_tensor, args[1:])):
            return super().__call__(*args, **kwargs)
        joint, x = args[0].as_interleaved(), as_points(args[1]) if args[1:] else None
        members: Any = self.likelihoods
        noise = torch.cat([each.variances(x).expand_as(joint.mean[..., :1]) for each in members], -1)
        return joint.with_moments(joint.loc, joint.lazy_covariance + Diagonal(noise.flatten(-2)))


class ScaledList(IndependentModelList):
    """Called with one set of points, it gives one distribution with a task for each model."""

    def __init__(self, *models: Any) -> None:
        super().__init__(*models)
        self.likelihood = ScaledLikelihoodList(*[model.likelihood for model in models])

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if len(args) != 1 or len(self.models) == 1:
            return super().__call__(*args, **kwargs)
        each = super().__call__(*args * len(self.models), **kwargs)
        if any(len(output.event_shape) > 1 for output in each):
            raise ShapeError("Some of these models have several outputs, so call the list with inputs for each.")
        return MultitaskMultivariateNormal.from_independent_mvns(each)
