"""The doubly stochastic deep GP (Salimbeni and Deisenroth 2017)."""

import copy
from collections.abc import Callable, Sequence
from contextlib import ExitStack, nullcontext, suppress
from functools import partial
from typing import Any, ClassVar

import torch
from torch import Tensor

from covary import settings
from covary._runtime.binding import prefixed_modules
from covary._runtime.capture import capturing
from covary._runtime.tensors import as_points
from covary.distributions import MultivariateNormal
from covary.distributions.recomputing import recomputable
from covary.errors import ShapeError
from covary.likelihoods import Likelihood
from covary.models.approximate_gp import ApproximateGP, VariationalServing
from covary.models.base import GP
from covary.models.deep_gps.folding import can_fold, folded
from covary.models.deep_gps.outputs import LayerMultitaskNormal, LayerNormal, fixed_draws, marginal_draws
from covary.models.serving import ExampleData, Mixture, Serving, serving
from covary.posterior.pairing import FORWARD_ERRORS
from covary.variational import _VariationalStrategy
from covary.variational.serving import example_points
from covary.variational.strategy import strategies_of

_FROZEN_SAMPLES = 32  # their error is the same at every call, so it cannot be averaged away


class DeepGPLayer(ApproximateGP):
    """``output_dims`` independent variational GPs over the same inputs. Define ``forward(x)`` to return their prior.

    Args:
        variational_strategy: With the batch shape ``[output_dims]``, if there are several outputs.
        input_dims: The number of features that it takes.
        output_dims: t, or None for one output without a dimension of its own.
    """

    _covary_watcher: Callable[["DeepGPLayer", Tensor], None] | None = None  # set by `layer_inputs`

    def __init__(self, variational_strategy: _VariationalStrategy, input_dims: int, output_dims: int | None) -> None:
        super().__init__(variational_strategy)
        self.input_dims, self.output_dims = input_dims, output_dims
        self._covary_folds: bool | None = None

    def __call__(  # type: ignore[override]
        self, inputs: Tensor | MultivariateNormal, are_samples: bool = False, **kwargs: Any
    ) -> MultivariateNormal:
        """q(f) for each of S samples of the inputs: ``[S, ..., n, t]``, or ``[S, ..., n]``.

        Args:
            inputs: Points ``[..., n, d]``, or another layer's output, which is sampled.
            are_samples: Whether the points are ``[S, ..., n, d]`` already.
        """
        if isinstance(inputs, MultivariateNormal):
            inputs, are_samples = self._covary_inputs_from(inputs), True
        x = as_points(inputs)
        require_width(self, x)
        if self.output_dims is not None:
            x = x.unsqueeze(-3).expand(*x.shape[:-2], self.output_dims, -1, -1)
        if self._covary_watcher is not None:
            self._covary_watcher(self, x[0] if are_samples and inputs.dim() > 2 else x)
        fold = are_samples and inputs.dim() > 2 and not kwargs and self._covary_folds_samples()
        output = folded(super().__call__, x) if fold else super().__call__(x, **kwargs)
        if not are_samples:
            output = output.expand((self._covary_sample_count(), *output.batch_shape))
        if self.output_dims is not None:
            result: Any = LayerMultitaskNormal.from_task_covariances(
                output.loc.transpose(-1, -2), output.lazy_covariance
            )
        elif len(output.event_shape) == 2:  # a multitask strategy has made the tasks itself
            result = LayerMultitaskNormal(output.mean, output.as_interleaved().lazy_covariance)
        else:
            result = LayerNormal(output.loc, output.lazy_covariance)
        result.origin = output.origin
        return result if self.output_dims is None else result.in_other_layout()

    def _covary_folds_samples(self) -> bool:
        """Whether to evaluate all samples as one long set of points, so that ``Kzz`` is factorized once."""
        if not self.training or capturing():  # eval mode stores the factor
            return False
        if self._covary_folds is None:
            self._covary_folds = can_fold(self)
        return self._covary_folds

    def _covary_inputs_from(self, previous: MultivariateNormal) -> Tensor:
        """This layer's inputs ``[S, ..., n, d]``, from the previous layer's output."""
        values = marginal_draws(previous)
        return values if len(previous.event_shape) == 2 else values.unsqueeze(-1)

    def _covary_sample_count(self) -> int:
        return settings.num_likelihood_samples.value()


class _DeepGPVariationalStrategy:
    """What an objective asks of a strategy, answered for all the layers together."""

    def __init__(self, model: torch.nn.Module) -> None:
        self.model = model

    @property
    def sub_variational_strategies(self) -> list[_VariationalStrategy]:
        return [
            module.variational_strategy
            for _, module in prefixed_modules(self.model)
            if isinstance(module, ApproximateGP)
        ]

    def kl_divergence(self) -> Any:
        return sum(strategy.kl_divergence().sum() for strategy in self.sub_variational_strategies)


class DeepServing(VariationalServing):
    """A deep GP. Frozen, it predicts from a fixed number of fixed base samples."""

    def example_data(self, like: Tensor | None = None) -> ExampleData:
        return self.model._covary_example_inputs(), None

    def pin_defaults(self) -> None:
        super().pin_defaults()
        self.model._covary_pin_sample_count()

    @property
    def mixture(self) -> Mixture:
        return Mixture(self.model._covary_frozen_samples, None)


class DeepGP(GP):
    r"""A composition of variational GPs.

    Define ``forward(x)`` to pass the inputs through `DeepGPLayer` sub-modules, and return the last one's output. Each
    layer is evaluated at samples $h_s$ of the one before it, so the prediction is a mixture of normals:

    $$q(f(x)) \approx \frac1S \sum_{s=1}^S q(f_L(h_s))$$

    A call gives these S components on the first batch dimension. S is `settings.num_likelihood_samples`.
    Train it with `DeepApproximateMLL`.
    """

    _covary_serving: ClassVar[type[Serving]] = DeepServing

    def __init__(self) -> None:
        super().__init__()
        self.variational_strategy = _DeepGPVariationalStrategy(self)
        self._covary_input_layer: int | None = None
        self._covary_frozen_samples = 0  # 0 unless this is a frozen copy

    def __call__(self, *inputs: Any, **kwargs: Any) -> Any:
        if self._covary_frozen_samples:
            with settings.num_likelihood_samples(self._covary_frozen_samples), fixed_draws():
                return super().__call__(*inputs, **kwargs)
        with fixed_draws() if capturing() and not self.training else nullcontext():
            return recomputable(self, partial(super().__call__, *inputs, **kwargs))

    def _covary_example_inputs(self) -> list[Tensor] | None:
        """The inducing points of the layer that takes the model's inputs, if any does."""
        points = [example_points(strategy) for strategy in strategies_of(self)]
        if self._covary_input_layer is None:
            self._covary_input_layer = _first_accepted(self, points)
        return None if self._covary_input_layer < 0 else [points[self._covary_input_layer]]

    def _covary_pin_sample_count(self) -> None:
        setting = settings.num_likelihood_samples
        count = max(setting.value(), _FROZEN_SAMPLES) if setting.is_default() else setting.value()
        self._covary_frozen_samples = self._covary_frozen_samples or count


def _first_accepted(model: DeepGP, candidates: Sequence[Tensor]) -> int:
    """Which of these ``forward`` accepts, or -1: layers are made in any order, and a network may come first."""
    with torch.inference_mode(False), torch.no_grad():
        trial = copy.deepcopy(model).eval()
        serving(trial).pin_defaults()
        for position, points in enumerate(candidates):
            with suppress(TypeError, *FORWARD_ERRORS):
                trial(points[:2])
                return position
    return -1


class DeepLikelihood(Likelihood):
    """A likelihood whose scores are averaged over a deep GP's samples. `mlls.DeepApproximateMLL` replaces it.

    Args:
        base_likelihood: p(y | f) for one sample.
    """

    def __init__(self, base_likelihood: Likelihood) -> None:
        super().__init__()
        self.base_likelihood = base_likelihood

    def expected_log_prob(
        self, observations: Tensor, function_dist: MultivariateNormal, *params: Any, **kwargs: Any
    ) -> Tensor:
        return self.base_likelihood.expected_log_prob(observations, function_dist, *params, **kwargs).mean(0)

    def log_marginal(
        self, observations: Tensor, function_dist: MultivariateNormal, *params: Any, **kwargs: Any
    ) -> Tensor:
        return self.base_likelihood.log_marginal(observations, function_dist, *params, **kwargs).mean(0)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.base_likelihood(*args, **kwargs)

    marginal = forward


def require_width(layer: DeepGPLayer, x: Tensor) -> None:
    if not capturing() and x.shape[-1] != layer.input_dims:
        raise ShapeError(
            f"{type(layer).__name__} has input_dims={layer.input_dims}, but its inputs have shape {tuple(x.shape)}.\n"
            "A layer takes as many features as the data has, or as the layer before it has output_dims."
        )


def layer_inputs(model: DeepGP, x: Tensor) -> dict[DeepGPLayer, Tensor]:
    """One sample of what reaches each layer in ``model(x)``, in the order of their calls."""
    seen: dict[DeepGPLayer, Tensor] = {}
    with ExitStack() as undo:
        for layer in model.modules():
            if isinstance(layer, DeepGPLayer):
                layer._covary_watcher = seen.__setitem__
                undo.callback(delattr, layer, "_covary_watcher")
        model(x)
    return seen
