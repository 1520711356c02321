"""The GP behind an estimator. It sees standardised numbers, category codes and standardised targets."""

import operator
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any, Self

import torch
from torch import Tensor

from covary import settings, solvers
from covary._runtime import sizes
from covary.constraints import GreaterThan
from covary.covariance import Covariance, Formula, Pairs
from covary.distributions import MultivariateNormal
from covary.kernels import InducingPointKernel, Kernel
from covary.kernels.base import checked_leaf
from covary.kernels.elementary import decay
from covary.likelihoods import FixedNoiseGaussianLikelihood, GaussianLikelihood
from covary.means import ConstantMean
from covary.models import ExactGP
from covary.solvers.conditionals.dense import DenseConditional

SOLVERS: dict[str, Any] = {
    "dense": solvers.Cholesky,
    "state-space": solvers.StateSpace,
    "vecchia": solvers.Vecchia,
    "variational": lambda: None,  # inducing points make the covariance low-rank, which picks its own solver
}


class CategoriesKernel(Kernel):
    """``k = exp(-sum 1 / lengthscale_d)``, over the features d in which two points' codes differ."""

    has_lengthscale = True

    def build_covariance(self, left: Tensor, right: Tensor | None, params: dict[str, Any]) -> Covariance:
        return checked_leaf(self, Formula(_overlap, left, right, self.lengthscale), params)


def _overlap(pairs: Pairs, lengthscale: Tensor) -> Tensor:
    return decay(reduce(operator.add, (gap.abs().clamp_max(1) * rate for gap, rate in pairs.gaps(-1 / lengthscale))))


@dataclass(frozen=True)
class Data:
    """A table's training data.

    Attributes:
        x: The encoded inputs ``[n, d]``, in their own units.
        y: The standardized targets ``[n]``, or class indicators ``[classes, n]``.
        noise: Known noise variances ``[n]`` of those targets, or None.
        center: ``[d]``.
    """

    x: Tensor
    y: Tensor
    noise: Tensor | None
    center: Tensor
    scale: Tensor
    """The kernel sees ``(x - center) / scale``."""

    def __len__(self) -> int:
        return len(self.x)

    @property
    def features(self) -> Tensor:
        """The standardized inputs ``[n, d]``."""
        return (self.x - self.center) / self.scale

    def rows(self, index: Tensor) -> Self:
        """The same data, restricted to these rows."""
        noise = None if self.noise is None else self.noise[index]
        return replace(self, x=self.x[index], y=self.y[..., index], noise=noise)


@dataclass(frozen=True)
class Method:
    """A key of `SOLVERS`, that solver's arguments, and for the variational method its standardized inducing points."""

    name: str
    options: dict[str, Any]
    inducing: Tensor | None = None


class TableGP(ExactGP):
    """A constant mean, a kernel, and learned or known noise."""

    center: Tensor
    scale: Tensor
    likelihood: Any
    _covary_training_only = ("data", "method")

    def __init__(self, data: Data, kernel: Kernel, method: Method, likelihood: Any = None) -> None:
        """Without known noise, the ``likelihood`` is a Gaussian one."""
        likelihood = likelihood if data.noise is None else FixedNoiseGaussianLikelihood(data.noise)
        super().__init__(data.x, data.y, likelihood, SOLVERS[method.name](**method.options))
        self.data, self.method = data, method
        self.register_buffer("center", data.center)
        self.register_buffer("scale", data.scale)
        self.mean_module, self.covar_module = ConstantMean(), kernel
        if method.inducing is not None:
            self.covar_module = InducingPointKernel(kernel, method.inducing, likelihood)
            self.covar_module.inducing_points.requires_grad_(False)
        self.to(data.x.device, torch.float64)

    @classmethod
    def at(cls, data: Data, kernel: Kernel, method: Method, mean: float, noise: float) -> Self:
        """A fixed model in eval mode, with exactly this mean and noise, which softplus would round."""
        likelihood = GaussianLikelihood(noise_constraint=GreaterThan(0, transform=None)).double()
        model = cls(data, kernel, method, likelihood.initialize(raw_noise=noise))
        model.mean_module.constant = mean
        return model.requires_grad_(False).eval()

    def forward(self, x: Tensor) -> MultivariateNormal:
        features = (x - self.center) / self.scale
        return MultivariateNormal(self.mean_module(features), self.covar_module(features))

    @property
    def kernel(self) -> Kernel:
        """The kernel, without any inducing-point approximation."""
        return self.covar_module if self.method.inducing is None else self.covar_module.base_kernel  # type: ignore[return-value]

    @property
    def level(self) -> float:
        """The constant mean."""
        return self.mean_module.constant.item()

    @property
    def noise(self) -> float:
        """The variance of a new observation's noise: the learned one, or the mean of the known."""
        return self.likelihood.noise.mean().item()

    @torch.no_grad()
    def moments(self, x: Tensor, variance: bool = True, covariance: bool = False) -> list[Tensor]:
        """The latent mean ``[..., m]`` at ``x [m, d]``, then if asked the variance and the covariance."""
        with settings.debug(False):  # predicting at the training inputs is no mistake here
            blocks = (self(rows) for rows in x.split(len(x) if covariance else sizes.ESTIMATOR_BLOCK_ROWS))
            wanted = ["mean", *["variance"] * variance, *["covariance_matrix"] * covariance]
            found = [[getattr(block, name) for name in wanted] for block in blocks]
        return [torch.cat(parts, -1) for parts in zip(*found, strict=True)]

    @torch.no_grad()
    def leave_one_out(self) -> tuple[Tensor, Tensor]:
        """Each observation's mean and variance given all the others: ``y - alpha / p`` and ``1 / p``.

        ``p`` is the diagonal of ``K^-1`` (Rasmussen and Williams 2006, 5.12).
        """
        x, y = self.data.x, self.data.y
        self.moments(x[:1], variance=False)
        conditional = self.prediction_strategy and self.prediction_strategy.conditional
        if isinstance(conditional, DenseConditional):
            alpha, precision = conditional.alpha.squeeze(-1), x.new_zeros(len(x))
            for panel in conditional.factors:
                precision[: panel.shape[-1]] += panel.square().sum(-2)
        else:  # the posterior at the training inputs determines alpha and p too, less accurately
            (mean, variance), noise = self.moments(x), self.likelihood.noise
            if self.method.inducing is not None:  # what the inducing points miss acts as further noise
                features = self.data.features
                missed = self.kernel(features, diag=True) - self.covar_module(features, features.clone(), diag=True)
                variance, noise = variance - missed, noise + missed
            alpha, precision = (y - mean) / noise, (noise - variance) / noise.square()
            precision = precision.maximum(1 / (self.kernel(self.data.features, diag=True) + noise))
        return y - alpha / precision, (1 / precision).expand_as(y)
