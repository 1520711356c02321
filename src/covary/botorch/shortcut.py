"""The joint posterior of a few points under one radial kernel, in as few operations as it takes.

Optimising an acquisition function asks for it hundreds of times. At a few hundred observations, building and pairing
covariance expressions would cost several times the arithmetic.
"""

from __future__ import annotations

from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.nn.functional import pad

from covary import settings
from covary._capture import plain_autograd
from covary._checks import all_finite
from covary._posterior import Posterior
from covary._posterior.pairing import Route
from covary.covariance import Constant, Covariance, Dense, Product, Radial
from covary.distributions import MultivariateNormal
from covary.models import ExactGP
from covary.solvers.weights import Weights

_MOST_OBSERVATIONS = 1024  # beyond that, arithmetic is most of the time either way
_MOST_POINTS = 64
_MOST_ENTRIES = 2**22

_tables: WeakKeyDictionary[Posterior, _Tables | None] = WeakKeyDictionary()


def predicted(model: torch.nn.Module, x: Tensor) -> MultivariateNormal | None:
    """``model(x)``, or None if the general way must give it, or raise its error."""
    if not isinstance(model, ExactGP) or type(model).__call__ is not ExactGP.__call__ or plain_autograd():
        return None
    if torch.is_grad_enabled() and not x.requires_grad:  # then any gradient is for the hyperparameters
        return None
    if settings.prior_mode.on() or settings.skip_posterior_variances.on() or settings.detach_test_caches.off():
        return None
    posterior = None if model._differentiate_data else model._cache.current(model)
    if posterior is None:
        return None
    if posterior not in _tables:
        with torch.inference_mode(False), torch.no_grad():
            _tables[posterior] = _Tables.of(model, posterior)
    tables = _tables[posterior]
    if tables is None or not tables.suit(x):
        return None
    prior = model._prior(x)
    leaf, _ = scaled_radial(prior._covariance)
    return None if leaf is None else tables.at(prior.loc, leaf.left)


def scaled_radial(covariance: Covariance) -> tuple[Radial | None, Tensor | float]:
    """The leaf and the factor of a covariance that is no more than a scaled radial kernel."""
    leaf, *factors = covariance.parts if type(covariance) is Product else (covariance,)
    if type(leaf) is not Radial or len(factors) > 1 or any(type(factor) is not Constant for factor in factors):
        return None, 1.0
    return leaf, factors[0]._dense() if factors else 1.0


class _Tables:
    """All that does not depend on the test points."""

    @classmethod
    def of(cls, model: ExactGP, posterior: Posterior) -> _Tables | None:
        weights, (x, *others) = posterior.conditional, posterior.train_inputs
        if posterior.route is not Route.PAIRED or posterior.observed is not None or type(weights) is not Weights:
            return None
        leaf, scale = scaled_radial(model._prior(x, *others)._covariance)
        if leaf is None or not 0 < weights.count <= _MOST_OBSERVATIONS or others:
            return None
        return cls(x, leaf, scale, weights) if x.dtype == leaf.dtype == weights.alpha.dtype else None

    def __init__(self, x: Tensor, leaf: Radial, scale: Tensor | float, weights: Weights) -> None:
        self.like, self.profile, self.points = (x.shape[-1], x.dtype, x.device), leaf.profile.value, leaf.left
        self.lengthscale, *self.others = (parameter.detach() for parameter in leaf.parameters)
        self.scale, self.centre = scale.detach() if isinstance(scale, Tensor) else scale, leaf._settled().centre
        if self.centre is not None:
            b = (self.points - self.centre) / self.lengthscale
            self.doubled, self.norms = -2 * b.mT, b.square().sum(-1).unsqueeze(-2)
        rows = [pad(panel, (0, weights.count - panel.shape[-1])) for panel in weights.panels]
        rows.append(weights.alpha.mT)
        batch = torch.broadcast_shapes(*[row.shape[:-2] for row in rows])
        # [..., n, n + 1]: one product with a cross-covariance gives both the whitened rows and the mean.
        self.columns = torch.cat([row.expand(*batch, -1, -1) for row in rows], -2).mT * self.scale
        self.width = self.columns[..., 0].numel() * (self.points.shape[-1] if self.centre is None else 1)

    def suit(self, x: Tensor) -> bool:
        few = x.dim() > 1 and x.shape[-2] <= _MOST_POINTS and x.shape[:-1].numel() * self.width <= _MOST_ENTRIES
        return few and (x.shape[-1], x.dtype, x.device) == self.like

    def at(self, mean: Tensor, features: Tensor) -> MultivariateNormal | None:
        if self.centre is None:
            r2 = self._squared_distance(features, self.points)
        else:
            a = (features - self.centre) / self.lengthscale
            r2 = _times(a, self.doubled) + self.norms + (a * a).sum(-1, keepdim=True)
        whitened, shift = _times(self.profile(r2, *self.others), self.columns).split(r2.shape[-1], -1)
        if features.shape[-2] == 1:
            covariance = self.scale - (whitened * whitened).sum(-1, keepdim=True)
        else:
            own = self.profile(self._squared_distance(features, features), *self.others)
            covariance = own * self.scale - whitened @ whitened.mT
        mean = mean + shift.squeeze(-1)
        return MultivariateNormal(mean, Dense(covariance)) if all_finite(mean, features) else None

    def _squared_distance(self, left: Tensor, right: Tensor) -> Tensor:
        gaps = (left.unsqueeze(-2) - right.unsqueeze(-3)) / self.lengthscale.unsqueeze(-2)
        return (gaps * gaps).sum(-1)


def _times(left: Tensor, right: Tensor) -> Tensor:
    # matmul would copy a batch of matrices on the right for each member of a larger batch on the left.
    return left @ right if right.dim() == 2 else torch.einsum("...ij,...jk->...ik", left, right)
