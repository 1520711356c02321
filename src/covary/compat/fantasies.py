"""Fantasies with a known ``noise=`` under a likelihood that learns its own, which BoTorch's entropy search makes."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import wraps
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from covary._runtime.checks import require_finite
from covary.covariance import Diagonal
from covary.distributions import MultivariateNormal
from covary.errors import OutOfBoundsError
from covary.likelihoods import GaussianLikelihood
from covary.posterior.pairing import join


@dataclass
class _KnownRows:
    """A forward hook, for which every fast path steps aside. ``noise [..., n]`` is NaN where it is learned."""

    noise: Tensor

    def __call__(self, likelihood: Any, arguments: tuple[Any, ...], result: Any) -> Any:
        prior = arguments[0]
        if not (isinstance(prior, MultivariateNormal) and prior.origin.at_training_inputs):
            return None
        if prior.loc.shape[-1] != self.noise.shape[-1]:  # a probe of a few rows, or other data
            return None
        learned = likelihood.noise_covariance_for(*arguments).diagonal()
        known = self.noise.to(learned)
        return result.with_moments(result.loc, prior.lazy_covariance + Diagonal(known.where(~known.isnan(), learned)))


def taking_noise(get_fantasy_model: Callable[..., Any]) -> Callable[..., Any]:
    """`ExactGP.get_fantasy_model`, in which the new rows may have their own noise while the old keep the learned."""

    @wraps(get_fantasy_model)
    def wrapper(self: Any, inputs: Any, targets: Tensor, **kwargs: Any) -> Any:
        noise = kwargs.pop("noise", None) if type(self.likelihood) is GaussianLikelihood else None
        fantasy = get_fantasy_model(self, inputs, targets, **kwargs)
        added, hooks = targets.shape[-1], fantasy.likelihood._forward_hooks.values()
        hook = next((hook for hook in hooks if isinstance(hook, _KnownRows)), None)
        if noise is None:
            if hook is not None:
                hook.noise = pad(hook.noise, (0, added), value=torch.nan)
            return fantasy
        require_finite({"The noise": noise}, "Give a variance for each new observation.")
        if (noise < 0).any():
            raise OutOfBoundsError("The noise of a new observation is a variance, which cannot be negative.")
        unknown = noise.new_full((fantasy.train_targets.shape[-1] - added,), torch.nan)
        if hook is None:
            fantasy.likelihood.register_forward_hook(hook := _KnownRows(unknown))
        old = hook.noise if hook.noise.shape[-1] == len(unknown) else unknown
        hook.noise = join(old.unsqueeze(-1), noise.detach().expand(*noise.shape[:-1], added).unsqueeze(-1)).squeeze(-1)
        fantasy.prediction_strategy = None
        return fantasy

    return wrapper
