"""The `FlatObjective` of any exact GP and any training objective, by calling them under autograd."""

import math

import numpy as np
import torch
from torch import Tensor

from covary._runtime import processes
from covary._runtime.modes import jitter_log
from covary._runtime.tensors import to_float64_if_supported
from covary.likelihoods.base import extra_arguments
from covary.mlls import MarginalLogLikelihood
from covary.models import ExactGP
from covary.training.distributed.job import speculation_for
from covary.training.objectives.coordinates import Coordinates
from covary.training.objectives.flat import BAD_STEP, Evaluation, undefined


class GeneralObjective:
    """``objective(model(x), y)``, summed over any batch. It is undefined on every rank if it is on any.

    Args:
        model: The GP, in training mode.
        objective: What to maximize.
        space: The coordinates of its parameters.

    Attributes:
        jitter: The jitter that the latest value needed.
    """

    def __init__(self, model: ExactGP, objective: MarginalLogLikelihood, space: Coordinates) -> None:
        assert model.train_inputs is not None and model.train_targets is not None
        self.model, self.objective, self.space, self.inputs = model, objective, space, model.train_inputs
        # Float64 targets promote the whole computation. Float32 rounding would defeat the search.
        self.targets = to_float64_if_supported(model.train_targets)
        self.params = extra_arguments(model.likelihood, self.inputs)
        self.jitter = 0.0
        self.speculations = [speculation_for(objective, self.targets.device) for _ in ("value", "gradient")]

    def compute(self) -> Tensor:
        """The value at the model's present parameters. Where it is undefined, an error may say why."""
        with jitter_log(added := {0.0}):
            value = self.objective(self.model(*self.inputs), self.targets, *self.params).sum()
        self.jitter = max(added)
        return value

    def present_value(self) -> float:
        """The value at the model's present parameters, or ``-inf``."""
        return self._evaluate(None, 0).value

    def __call__(self, vector: np.ndarray, order: int = 1) -> Evaluation:
        return self._evaluate(vector, order)

    def _evaluate(self, vector: np.ndarray | None, order: int) -> Evaluation:
        def value_and_raw_gradient() -> Tensor:
            with torch.set_grad_enabled(order > 0):
                value = self.compute()
            parameters = self.space.parameters if order else []
            if value.requires_grad and parameters:
                gradients = torch.autograd.grad(value, parameters, allow_unused=True, materialize_grads=True)
            else:
                gradients = tuple(map(torch.zeros_like, parameters))
            return torch.cat([part.detach().to(value.device).flatten() for part in (value, *gradients)])

        def fetched() -> Tensor:
            if vector is not None:
                self.space.assign(vector)
            return self.speculations[order > 0].fetch(value_and_raw_gradient).cpu().double()

        found, (rank, size) = processes.attempt_on_all(fetched, BAD_STEP), processes.rank_and_size()
        if found is not None and size > 1:
            found[0] *= rank == 0  # machines may round differently, but must take the same steps
            processes.all_reduce_sum([found])
        if found is None or not math.isfinite(value := found[0].item()):
            return undefined(self.space.start)
        if vector is None or not order:
            return Evaluation(value, np.zeros_like(self.space.start))
        gradient = self.space.gradient(found[1:] / size, vector)
        return Evaluation(value, gradient) if np.isfinite(gradient).all() else undefined(vector)
