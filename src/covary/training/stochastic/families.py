"""How minibatch training differs for deep GPs, GPLVMs and networks that end in a GP."""

from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from covary._runtime.tensors import as_points
from covary.distributions import MultivariateNormal
from covary.errors import ShapeError
from covary.likelihoods import Likelihood
from covary.means import LinearMean
from covary.mlls import DeepApproximateMLL, DeepPredictiveLogLikelihood, MarginalLogLikelihood, VariationalELBO
from covary.models import ApproximateGP
from covary.models.deep_gps import DSPP, DeepGP
from covary.models.deep_gps.deep_gp import layer_inputs
from covary.models.gplvm import BayesianGPLVM, VariationalLatentVariable
from covary.posterior.pairing import FORWARD_ERRORS
from covary.posterior.prior import prior_at
from covary.training.starts.initializer import Initializer
from covary.training.stochastic.trainer import NO_DATA, START_ROWS, PriorView, Trainer, has_additive_noise
from covary.variational import _VariationalStrategy
from covary.variational.strategy import strategies_of


def variational_part(model: torch.nn.Module) -> ApproximateGP | DeepGP | None:
    """The model itself, or the one variational GP that a network ends in."""
    if isinstance(model, ApproximateGP | DeepGP):
        return model
    found = {part for child in model.children() if (part := variational_part(child)) is not None}
    if len(found) > 1:
        raise TypeError(f"{type(model).__name__} holds several variational GPs. For layers, subclass DeepGP.")
    return found.pop() if found else None


def count_rows(model: torch.nn.Module, x: Tensor | None) -> int:
    """The number of data points in this process."""
    if isinstance(model, BayesianGPLVM):
        return model.X.n
    if not isinstance(x, Tensor):
        raise TypeError(NO_DATA)
    points = as_points(x)
    return points.shape[-2 if isinstance(model, ApproximateGP | DeepGP) else 0]


def call_on_two_rows(model: torch.nn.Module, x: Tensor | None) -> list[Tensor]:
    """Call the model on two rows, to see whether its dtypes work together.

    The prior is called too, because its inputs are not promoted by being concatenated with the inducing points.
    """
    points: Any = model.sample_latent_variable() if isinstance(model, BayesianGPLVM) else x
    rows = as_points(points)[..., :2, :] if isinstance(model, ApproximateGP | DeepGP) else points[:2]
    outputs = [model(rows, prior=True), model(rows)] if isinstance(model, ApproximateGP) else [model(rows)]
    return [output.variance for output in outputs]


def default_objective(gp: ApproximateGP | DeepGP, likelihood: Likelihood, count: int) -> MarginalLogLikelihood:
    """The objective that `fit` uses for a variational GP on ``count`` rows."""
    if isinstance(gp, DSPP):
        return DeepPredictiveLogLikelihood(likelihood, gp, count)
    elbo = VariationalELBO(likelihood, gp, count)
    return DeepApproximateMLL(elbo) if isinstance(gp, DeepGP) else elbo


def trainer_for(model: torch.nn.Module) -> type[Trainer]:
    """The kind of `Trainer` for this model."""
    kinds = {DeepGP: _DeepTrainer, BayesianGPLVM: _LatentTrainer, ApproximateGP: Trainer}
    return next((trainer for kind, trainer in kinds.items() if isinstance(model, kind)), _NetworkTrainer)


class _LayerPriorView(PriorView):
    def forward(self, x: Tensor) -> MultivariateNormal:
        return prior_at(self.model, x)  # a layer's own call would sample


class _NetworkView(PriorView):
    def __init__(self, network: Any, likelihood: torch.nn.Module) -> None:
        super().__init__(network, likelihood)

    def forward(self, x: Tensor) -> MultivariateNormal:
        return self.model(x)  # until it is trained, q is the prior


def _first_guess(gp: ApproximateGP, likelihood: Likelihood | None, x: Tensor, y: Tensor) -> dict[int, Tensor]:
    """Initialize with long lengthscales and little noise, and return the step sizes.

    The inputs are yet to be learned, so choosing by the evidence would explain all of y as noise.
    """
    start = Initializer(_LayerPriorView(gp, likelihood), (x,), y)
    if has_additive_noise(likelihood):
        start.first_guess()
    else:
        start.without_targets(1.0)
    return start.raw_scales()


class _DeepTrainer(Trainer):
    """A deep GP or a DSPP."""

    round_steps, is_monte_carlo = 100, True
    model: Any
    last: Any = None

    def natural_strategies(self) -> list[_VariationalStrategy]:
        # Only the last layer takes natural-gradient steps: a hidden layer's curvature depends on those after it.
        return [] if self.last is None else strategies_of(self.last)

    def _event_rank(self, x: Tensor) -> int:
        return len(self.model(x).event_shape)

    def _start(self) -> dict[int, Tensor]:
        x, y, _ = self._sample(START_ROWS)
        layers = list(layer_inputs(self.model, x))
        if not layers:
            return {}
        *hidden, self.last = layers
        for layer in hidden:  # each changes what the next one sees
            _first_guess(layer, None, layer_inputs(self.model, x)[layer], y)
        # Targets give the last layer its scale only if it has one function for each column of them.
        direct = self.last.output_dims == (y.shape[-1] if self.row_axis == -2 else None)
        likelihood = self.objective.likelihood if direct else None
        return _first_guess(self.last, likelihood, layer_inputs(self.model, x)[self.last], y.movedim(self.row_axis, -1))


class _LatentTrainer(Trainer):
    """A GPLVM. ``x`` only gives the shape of the latent points, which are sampled at each step."""

    round_steps, is_monte_carlo = 100, True

    def _checked(self, x: Tensor | None, y: Tensor) -> tuple[Tensor, Tensor]:
        if x is not None:
            raise TypeError("A GPLVM learns its inputs. Pass only the observations: fit(model, y=Y, likelihood=...).")
        model: Any = self.model
        x = model.X.q_mu if isinstance(model.X, VariationalLatentVariable) else model.sample_latent_variable()
        x, y = super()._checked(x, y)
        prior = model(x[..., :2, :])
        if len(prior.event_shape) == 1 and prior.batch_shape:  # its outputs are a batch, [D, n]
            shape = (x.shape[-2], prior.batch_shape[-1])
            if y.shape[-2:] not in (shape, shape[::-1]):
                raise ShapeError(f"y must be [points, outputs], {shape}, but has shape {tuple(y.shape)}.")
            y = y.mT if y.shape[-2:] == shape else y
        return x, y

    def _output(self, rows: Tensor) -> MultivariateNormal:
        model: Any = self.model
        return model(model.sample_latent_variable()[..., rows, :])

    def _start(self) -> dict[int, Tensor]:
        x, y, _ = self._sample(START_ROWS)
        return _first_guess(self.gp, self.objective.likelihood if self.row_axis == -1 else None, x, y)


class _NetworkTrainer(Trainer):
    """A module that ends in a variational GP. Its inputs, such as images, have their rows on the first dimension."""

    def _checked(self, x: Tensor | None, y: Tensor) -> tuple[Tensor, Tensor]:
        if isinstance(x, Tensor):
            self.shape, x = x.shape[1:], x.reshape(len(x), x.shape[1:].numel())
        return super()._checked(x, y)

    def _event_rank(self, x: Tensor) -> int:
        return len(self.model(x.reshape(len(x), *self.shape)).event_shape)

    def _output(self, rows: Tensor) -> MultivariateNormal:
        return self.model(self.x[rows].reshape(len(rows), *self.shape))

    def natural_strategies(self) -> list[_VariationalStrategy]:
        return [] if isinstance(self.gp, DeepGP) else super().natural_strategies()

    def _start(self) -> dict[int, Tensor]:
        likelihood = self.objective.likelihood
        if isinstance(self.gp, DeepGP) or not has_additive_noise(likelihood):
            return {}
        x, y, _ = self._sample(START_ROWS)
        start = Initializer(_NetworkView(self.model, likelihood), (x.reshape(len(x), *self.shape),), y)
        # Features are recorded for the inducing points and the rows together, so none can be matched with a target.
        start.features = {part: seen for part, seen in start.features.items() if not isinstance(part, LinearMean)}
        with suppress(*FORWARD_ERRORS):  # a network may arrange the GP's outputs in some way of its own
            start.without_inputs()
        return start.scales
