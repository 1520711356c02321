"""An adapter's posterior as a GP that needs nothing of BoTorch, so that it can be frozen and exported."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from covary._runtime.registries import own_modules
from covary._runtime.tensors import as_points
from covary.botorch.layout import Layout
from covary.compat.conversion.botorch_translator import BoTorchTranslator
from covary.compat.conversion.scaled_models import TaskTable
from covary.covariance import Diagonal, Root
from covary.distributions import MultitaskMultivariateNormal, MultivariateNormal
from covary.likelihoods import FixedNoiseGaussianLikelihood, _GaussianLikelihoodBase
from covary.models import GP
from covary.models.serving import ExampleData, Mixture, Serving, serving
from covary.posterior import Posterior


def to_served_gp(adapter: Any, model: Any, layout: Layout, chosen: list[int] | None, noisy: bool) -> ServedGP:
    """The adapter as a `ServedGP` around the same model, with its transforms turned into constants."""
    translator = BoTorchTranslator({"model": adapter})
    layout.require_draws_last(model)
    inputs: Any = serving(model).example_data()[0]
    x = inputs[0].detach().flatten(0, -2)
    eval_transforms = torch.nn.Module()
    for name in {"input_transform", "outcome_transform"} & own_modules(adapter).keys():
        setattr(eval_transforms, name, copy.deepcopy(getattr(adapter, name)).eval())
    steps = translator.inputs(
        getattr(adapter, "input_transform", None), getattr(eval_transforms, "input_transform", None), x
    )
    offset, scale = translator.outcome(adapter, eval_transforms, x, layout.outputs)
    likelihood = adapter.likelihood if noisy else None
    if noisy and not isinstance(likelihood, _GaussianLikelihoodBase):
        raise TypeError(f"Observation noise needs a Gaussian likelihood, not {type(likelihood).__name__}.")
    return ServedGP(model, layout, steps, offset, scale, likelihood, chosen)


class _AdapterServing(Serving):
    """The answers of the model inside a `ServedGP`, in the outer one's units and layout."""

    def example_data(self, like: Tensor | None = None) -> ExampleData:
        inputs, _ = serving(self.model.model).example_data()
        if inputs is None:
            return None, None
        x = inputs[0].detach().flatten(0, -2)
        for step in reversed(self.model.steps):
            x = step.offset + step.scale * x
        return [x], None

    @property
    def mixture(self) -> Mixture | None:
        inner = serving(self.model.model).mixture
        return None if inner is None else Mixture(inner.size, 0)

    @property
    def posterior(self) -> Posterior | None:
        return serving(self.model.model).posterior


class ServedGP(GP):
    """``offset + scale * model(steps(x))``, with outputs as tasks, and with a likelihood's noise if one is given.

    Under known noise, a new observation's is the average. ``chosen`` are the outputs to give, or None for all.
    """

    likelihood = None  # a list asks its members for theirs
    usual_noise: Tensor | None
    _covary_serving = _AdapterServing

    def __init__(
        self,
        model: Any,
        layout: Layout,
        steps: Sequence[torch.nn.Module],
        offset: TaskTable,
        scale: TaskTable,
        likelihood: Any,
        chosen: list[int] | None,
    ) -> None:
        super().__init__()
        self.model, self.layout, self.chosen = model, layout, chosen
        self.steps, self.offset, self.scale = torch.nn.Sequential(*steps), offset, scale
        known = isinstance(likelihood, FixedNoiseGaussianLikelihood)
        self.register_buffer("usual_noise", likelihood.noise.detach().mean(-1, keepdim=True) if known else None)
        self.noise_model = None if known else likelihood

    def forward(self, x: Tensor) -> MultivariateNormal:
        features = self.steps(as_points(x))
        points = self.layout.with_output_dims(features.unsqueeze(-3) if serving(self.model).mixture else features)
        normal = self.model(points).as_interleaved()
        if self.noise_model is not None:
            normal = self.noise_model(normal, points).as_interleaved()
        covariance = normal.lazy_covariance
        if self.usual_noise is not None:
            covariance = covariance + Diagonal(self.usual_noise + torch.zeros_like(normal.loc))
        scale = self.scale(features)
        mean = self.offset(features) + scale * self.layout.by_point(normal.mean)
        covariance = covariance * Root(self.layout.flat(scale.expand_as(mean)).unsqueeze(-1))
        if self.layout.in_batch:
            normal = MultitaskMultivariateNormal.from_task_covariances(mean, covariance)
        elif self.layout.multitask:
            normal = MultitaskMultivariateNormal(mean, covariance)
        else:
            return MultivariateNormal(mean.squeeze(-1), covariance)
        return normal if self.chosen is None else normal[..., self.chosen[0] if len(self.chosen) == 1 else self.chosen]
