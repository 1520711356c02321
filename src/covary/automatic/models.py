"""The GP behind an estimator. It sees standardised numbers, category codes and standardised targets."""

from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor

from covary import settings, solvers
from covary._runtime import sizes
from covary._runtime.memory import is_device_full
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
    return decay(pairs.sum_over_gaps(lambda gap, length: gap.square().clamp_max(1) * (-1 / length), lengthscale))


def mean_and_std(values: Tensor) -> tuple[Tensor, Tensor]:
    """Each column's mean and standard deviation, without NaN. A constant column gets its size as a deviation, or 1."""
    size = values.nan_to_num(0).abs().amax(0)
    size = size.where(size > 0, 1)  # squares of the values themselves could overflow
    level = (values / size).nanmean(0).nan_to_num(0)
    spread = (values / size - level).square().nanmean(0).sqrt()
    varies = values.nan_to_num(-torch.inf).amax(0) > values.nan_to_num(torch.inf).amin(0)
    return level * size, (spread * size).where(varies & (spread > 0), size)


def checked_device(name: Any) -> torch.device:
    """The device of that name, if it exists and computes in float64."""
    try:
        return torch.zeros((), dtype=torch.float64, device=name).add(1).cpu().to(name).device
    except (AssertionError, ImportError, RuntimeError, TypeError) as error:
        if is_device_full(error):
            raise
        reason = str(error).splitlines()[0][:200]
        raise ValueError(f"The device {name!r} cannot compute in float64 here: {reason}") from None


class Scaling(torch.nn.Module):
    """From rows to the features that a kernel sees: ``(x - center) / scale``. Each argument is ``[d]``.

    A column whose ``width`` is positive is first bent to ``asinh((x - origin) / width)``, which suits a skewed one.
    """

    center: Tensor
    scale: Tensor
    origin: Tensor
    width: Tensor | None

    def __init__(self, center: Tensor, scale: Tensor, origin: Tensor | None = None, width: Tensor | None = None):
        super().__init__()
        for name, tensor in {"center": center, "scale": scale, "origin": origin, "width": width}.items():
            self.register_buffer(name, tensor)

    def forward(self, x: Tensor) -> Tensor:
        if self.width is not None:
            is_bent = self.width > 0
            x = torch.where(is_bent, torch.asinh((x - self.origin) / self.width.where(is_bent, self.scale)), x)
        return (x - self.center) / self.scale

    def bent(self, x: Tensor, origin: Tensor, width: Tensor) -> "Scaling":
        """This scaling with some columns bent, and those standardized again on the rows ``x [n, d]``."""
        center, scale = mean_and_std(Scaling(torch.zeros_like(width), torch.ones_like(width), origin, width)(x))
        return Scaling(center.where(width > 0, self.center), scale.where(width > 0, self.scale), origin, width)


@dataclass(frozen=True)
class Data:
    """A table's training data.

    Attributes:
        x: The complete encoded inputs ``[n, d]``, in their own units.
        y: The standardized targets ``[n]``, or ``[classes, n]``.
        noise: The variances of those targets' noise, ``[n]`` or as ``y``. None if one is learned for all.
        scaling: From x to the features.
    """

    x: Tensor
    y: Tensor
    noise: Tensor | None
    scaling: Scaling

    @property
    def center(self) -> Tensor:
        return self.scaling.center

    @property
    def scale(self) -> Tensor:
        return self.scaling.scale

    def __len__(self) -> int:
        return len(self.x)

    @property
    def features(self) -> Tensor:
        """The standardized inputs ``[n, d]``."""
        return self.scaling(self.x)

    def rows(self, index: Tensor) -> Self:
        """The same data, restricted to these rows."""
        noise = None if self.noise is None else self.noise[..., index]
        return replace(self, x=self.x[index], y=self.y[..., index], noise=noise)


@dataclass(frozen=True)
class Method:
    """A key of `SOLVERS`, that solver's arguments, and for the variational method its standardized inducing points."""

    name: str
    options: dict[str, Any]
    inducing: Tensor | None = None


class TableGP(ExactGP):
    """A constant mean, a kernel, and learned or known noise."""

    likelihood: Any
    _covary_training_only = ("data", "method")

    def __init__(self, data: Data, kernel: Kernel, method: Method, likelihood: Any = None) -> None:
        """Without known noise, the ``likelihood`` is a Gaussian one."""
        likelihood = likelihood if data.noise is None else FixedNoiseGaussianLikelihood(data.noise)
        super().__init__(data.x, data.y, likelihood, SOLVERS[method.name](**method.options))
        self.data, self.method, self.scaling = data, method, data.scaling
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
        features = self.scaling(x)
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
    def leave_one_out(self, rows: Tensor | slice = slice(None)) -> tuple[Tensor, Tensor]:
        """The mean and variance of each of these rows, given all the others: ``y - alpha / p`` and ``1 / p``.

        ``p`` is the diagonal of ``K^-1`` (Rasmussen and Williams 2006, 5.12).
        """
        x, y = self.data.x[rows], self.data.y[..., rows]
        self.moments(x[:1], variance=False)
        conditional = self.prediction_strategy and self.prediction_strategy.conditional
        if isinstance(conditional, DenseConditional):
            alpha, precision = conditional.alpha.squeeze(-1), torch.zeros_like(self.data.y)
            for panel in conditional.factors:
                precision[..., : panel.shape[-1]] += panel.square().sum(-2)
            alpha, precision = alpha[..., rows], precision[..., rows]
        else:  # the posterior at the training inputs determines alpha and p too, less accurately
            (mean, variance), features = self.moments(x), self.scaling(x)
            noise = self.likelihood.noise.expand_as(self.data.y)[..., rows]
            if self.method.inducing is not None:  # what the inducing points miss acts as further noise
                missed = self.kernel(features, diag=True) - self.covar_module(features, features.clone(), diag=True)
                variance, noise = variance - missed, noise + missed
            alpha, precision = (y - mean) / noise, (noise - variance) / noise.square()
            precision = precision.maximum(1 / (self.kernel(features, diag=True) + noise))
        return y - alpha / precision, (1 / precision).expand_as(y)
