"""Evaluating a model's prior, whatever its own ``__call__`` would give."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from covary.distributions import MultivariateNormal


def prior_at(model: Any, /, *inputs: Tensor, **kwargs: Any) -> MultivariateNormal:
    """``model.forward(*inputs, **kwargs)`` between the model's hooks, checked to be a normal.

    A model with hyperparameter draws that its ``forward`` cannot broadcast over is run once for each draw.
    """
    draws = model._covary_draws
    if draws is not None and draws.apart:
        return draws.stacked(model, partial(_single_prior, **kwargs), inputs)
    return _single_prior(model, *inputs, **kwargs)


def _single_prior(model: torch.nn.Module, /, *inputs: Tensor, **kwargs: Any) -> MultivariateNormal:
    prior = torch.nn.Module.__call__(model, *inputs, **kwargs)
    if not isinstance(prior, MultivariateNormal):
        kind = f"{type(prior).__module__}.{type(prior).__name__}"
        raise TypeError(f"{type(model).__name__}.forward must return covary's MultivariateNormal, not {kind}.")
    return prior if model.training else prior.as_interleaved()
