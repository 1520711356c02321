"""A `FlatObjective` in closed form, for a constant mean, one radial kernel and diagonal noise.

On a few hundred points, autograd and the model's modules cost up to ten times the arithmetic. This calls neither.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from operator import attrgetter
from typing import Any

import numpy as np
import torch
from torch import Tensor

from covary.covariance import Profile
from covary.errors import NotPSDError
from covary.likelihoods import FixedNoiseGaussianLikelihood
from covary.models.saas import _LogOfHalfCauchy
from covary.module import Attribute
from covary.priors import GammaPrior, LogNormalPrior, NormalPrior
from covary.solvers.cholesky.small import evidence
from covary.training.objective import FlatSpace, undefined

_NOISE, _MEAN = "likelihood.noise_covar.raw_noise", "mean_module.raw_constant"
_OUTPUTSCALE = "covar_module.raw_outputscale"
_MAX_LOG = 300  # beyond it, the covariance may overflow


class Unsupported(Exception):
    """The model has a parameter or a prior that the closed form does not cover."""


class RadialObjective:
    r"""$\log N(y \mid m, s\,k_\ell(X, X) + \sigma^2 I) + \log p(m, s, \ell, \sigma^2)$, summed over the outputs.

    The coordinates are $m$, $\log s$, $\log(\sigma^2 - \text{noise\_floor})$, and z and t, where
    $\log \ell_j = \text{power} \cdot (z_j + t)$. The data
    and the priors are read from the model. Its ``forward`` and its constraints are assumed, so the caller must check
    the result against the model's own objective, or finish the search with that.

    Args:
        model: An exact GP with inputs ``[n, d]`` and targets ``[n]`` or ``[outputs, n]``.
        space: Its parameters in those coordinates.
        sizes: The number of coordinates of each parameter, by its name, in the order of the vector.
        profile: The kernel as a function of the squared distance.
        lengthscale: The name of the parameter whose coordinates are z, one for each feature.
        shared: The name of the one whose coordinate is t. Without it, t is 0.
        power: The factor that takes z + t to the log lengthscale.
        noise_floor: The offset of the noise's coordinate.
        as_density: Whether to add the log Jacobian of the coordinates, as a sampler needs. If not, the value is
            divided by n, as the training objective is.

    Raises:
        Unsupported: If the model has other trainable parameters, or other kinds of prior.
    """

    def __init__(
        self,
        model: Any,
        space: FlatSpace,
        sizes: Mapping[str, int],
        profile: Profile,
        lengthscale: str,
        *,
        shared: str | None = None,
        power: float = 1.0,
        noise_floor: float = 0.0,
        as_density: bool = False,
    ) -> None:
        self.start, self.bounds, self.assign = space.start, space.bounds, space.assign
        self.profile, self.power, self.noise_floor = profile, power, noise_floor
        x, y = _array(model.train_inputs[0]), np.atleast_2d(_array(model.train_targets))
        observed, has_known_noise = ~np.isnan(y).any(0), isinstance(model.likelihood, FixedNoiseGaussianLikelihood)
        self.x, self.y = x[observed], y.compress(observed, 1)
        self.known_noise = None
        if has_known_noise:
            self.known_noise = np.broadcast_to(_array(model.likelihood.noise), y.shape).compress(observed, 1)
        self.divisor = 1 if as_density else len(self.x)

        scalars = _MEAN, None if has_known_noise else _NOISE, _OUTPUTSCALE if _OUTPUTSCALE in sizes else None, shared
        if sizes != {name: len(y) for name in scalars if name} | {lengthscale: len(y) * x.shape[-1]}:
            raise Unsupported
        ends = np.cumsum([*sizes.values()]).tolist()
        slices = {name: slice(end - size, end) for (name, size), end in zip(sizes.items(), ends, strict=True)}
        # Where each parameter begins in the vector, or None. Its outputs follow one another.
        self.starts: list[Any] = [slices[name].start if name else None for name in (lengthscale, *scalars)]
        self.is_log = np.ones(ends[-1])
        self.is_log[slices[_MEAN]] = 0
        self.prior = _LogPrior(model, slices, noise_floor, as_density)

    def __call__(self, vector: np.ndarray) -> tuple[float, np.ndarray]:
        logs = vector * self.is_log
        if not np.abs(logs).max() <= _MAX_LOG:
            return undefined(vector)
        exp = np.exp(logs)
        value, gradient = self.prior(vector, exp)
        (first, mean, noise, scale, shared), features = self.starts, self.x.shape[-1]
        for i, y in enumerate(self.y):
            own = slice(first + i * features, first + (i + 1) * features)
            lengthscale = np.exp(
                (vector[own] if shared is None else vector[own] + vector.item(shared + i)) * self.power
            )
            outputscale = 1.0 if scale is None else exp.item(scale + i)
            variance = self.noise_floor + exp.item(noise + i) if self.known_noise is None else self.known_noise[i]
            try:
                with torch.inference_mode():
                    found, slopes = evidence(
                        self.profile, self.x, lengthscale, outputscale, variance, y - vector.item(mean + i)
                    )
            except NotPSDError:
                return undefined(vector)
            # The chain rule, from the hyperparameters to their coordinates.
            value += found
            gradient[own] += (by_own := slopes.lengthscale * lengthscale * self.power)
            gradient[mean + i] -= slopes.residual.sum()
            if shared is not None:
                gradient[shared + i] += by_own.sum()
            if scale is not None:
                gradient[scale + i] += slopes.scale * outputscale
            if noise is not None:
                gradient[noise + i] += slopes.noise.sum() * exp.item(noise + i)
        if not math.isfinite(value):
            return undefined(vector)
        return float(value) / self.divisor, gradient / self.divisor if self.divisor > 1 else gradient


class _LogPrior:
    r"""A model's log priors as a function of its coordinates z, up to a constant.

    Each supported prior is a case of $a z - b e^z - c (z - \mu)^2 / 2 - h \log(e^{z - \mu} + e^{\mu - z})$. So a few
    array operations evaluate them all at once.
    """

    def __init__(self, model: Any, slices: Mapping[str, slice], noise_floor: float, with_jacobian: bool) -> None:
        self.a, self.b, self.c, self.h, self.mu = np.zeros((5, max(part.stop for part in slices.values())))
        # The parameters whose coordinate is the logarithm of their value. Any other's is the value itself.
        positive = {name for name in slices if ".raw_" in name and name != _MEAN}
        without_prior = set(slices)
        for prior_name, _, prior, read, _ in model.named_priors():
            path = prior_name.rpartition(".")[0]
            names = {f"{path}.raw_{read.name}", f"{path}.{read.name}"} if type(read) is Attribute else set()
            if not (names := names & without_prior):
                raise Unsupported
            without_prior.remove(name := names.pop())
            # Any transform must do no more than remove the offset of the coordinate.
            probe = torch.tensor([1e-3, 1.0, 1e3], dtype=torch.float64, device="cpu")
            transformed = getattr(prior, "transform", torch.clone)(probe + noise_floor * (name == _NOISE))
            if transformed.shape != probe.shape or not torch.allclose(transformed, probe):
                raise Unsupported
            # Not get_parameter: a sampler puts plain tensors in the parameters' places.
            self._add(prior, slices[name], attrgetter(name)(model).shape, name in positive)
        for name in positive if with_jacobian else ():
            self.a[slices[name]] += 1

    def _add(self, prior: Any, part: slice, shape: torch.Size, is_positive: bool) -> None:
        def flat(tensor: Tensor) -> np.ndarray:
            try:
                return np.broadcast_to(_array(tensor), shape).ravel()
            except ValueError:
                raise Unsupported from None

        if type(prior) is GammaPrior and is_positive:
            self.a[part], self.b[part] = flat(prior.concentration) - 1, flat(prior.rate)
        elif type(prior) is LogNormalPrior and is_positive:  # its factor 1 / x shifts the peak
            self.mu[part], self.c[part] = flat(prior.loc) - flat(prior.scale) ** 2, flat(prior.scale) ** -2
        elif type(prior) is NormalPrior and not is_positive:
            self.mu[part], self.c[part] = flat(prior.loc), flat(prior.scale) ** -2
        elif type(prior) is _LogOfHalfCauchy and not is_positive:
            self.mu[part], self.h[part] = np.log(flat(prior.scale)), 1
        else:
            raise Unsupported

    def __call__(self, z: np.ndarray, exp: np.ndarray) -> tuple[float, np.ndarray]:
        """The value and the gradient, given ``exp(z)`` wherever b is not zero."""
        gap = z - self.mu
        scaled_gap = self.c * gap
        value, gradient = self.a.dot(z) - self.b.dot(exp) - scaled_gap.dot(gap) / 2, self.a - self.b * exp - scaled_gap
        return value - self.h.dot(np.logaddexp(gap, -gap)), gradient - self.h * np.tanh(gap)


def _array(tensor: Tensor) -> np.ndarray:
    return tensor.detach().cpu().double().numpy()
