"""The GP latent variable model (Titsias and Lawrence 2010), trained on minibatches (Lalchand et al. 2022)."""

from typing import Any

import torch
from torch import Tensor
from torch.distributions import Distribution, Normal, kl_divergence

from covary._runtime.checks import require_finite
from covary.errors import ShapeError
from covary.models.approximate_gp import ApproximateGP
from covary.module import AddedLossTerm, Module
from covary.priors import Prior
from covary.variational import _VariationalStrategy

__all__ = ["BayesianGPLVM", "LatentVariable", "MAPLatentVariable", "PointLatentVariable", "VariationalLatentVariable"]


class LatentVariable(Module):
    """The unknown inputs of n observations. Define ``forward()`` to return them, ``[n, dim]``.

    Args:
        n: The number of observations.
        dim: The number of latent dimensions.
    """

    def __init__(self, n: int, dim: int) -> None:
        super().__init__()
        self.n, self.latent_dim = n, dim


class PointLatentVariable(LatentVariable):
    """Points ``X``, learned by maximum likelihood.

    Args:
        n: The number of observations.
        latent_dim: The number of latent dimensions.
        X_init: The initial points ``[n, latent_dim]``, such as principal components.
    """

    def __init__(self, n: int, latent_dim: int, X_init: Tensor) -> None:
        super().__init__(n, latent_dim)
        self.X = _as_parameter(self, X_init)

    def forward(self) -> Tensor:
        return self.X


class MAPLatentVariable(PointLatentVariable):
    """Points ``X`` with a prior, whose log density is added to the objective.

    Args:
        n: The number of observations.
        latent_dim: The number of latent dimensions.
        X_init: The initial points ``[n, latent_dim]``.
        prior_x: p(X).
    """

    def __init__(self, n: int, latent_dim: int, X_init: Tensor, prior_x: Prior) -> None:
        super().__init__(n, latent_dim, X_init)
        self.register_prior("prior_x", prior_x, "X")


class VariationalLatentVariable(LatentVariable):
    """``q(X) = N(q_mu, softplus(q_log_sigma)^2)``. A call draws from it, and adds its divergence to the objective.

    Args:
        n: The number of observations.
        data_dim: The number of outputs, among which that divergence is divided.
        latent_dim: The number of latent dimensions.
        X_init: The initial mean ``[n, latent_dim]``.
        prior_x: p(X), a `NormalPrior`.
    """

    def __init__(self, n: int, data_dim: int, latent_dim: int, X_init: Tensor, prior_x: Prior) -> None:
        super().__init__(n, latent_dim)
        self.data_dim, self.prior_x = data_dim, prior_x
        self.q_mu = torch.nn.Parameter(_as_parameter(self, X_init))
        self.q_log_sigma = torch.nn.Parameter(torch.randn(n, latent_dim).to(X_init.device))
        self.register_added_loss_term("x_kl")

    def forward(self) -> Tensor:
        q = Normal(self.q_mu, torch.nn.functional.softplus(self.q_log_sigma), validate_args=False)
        self.update_added_loss_term("x_kl", KLGaussianAddedLossTerm(q, self.prior_x, self.n, self.data_dim))
        return q.rsample()


class KLGaussianAddedLossTerm(AddedLossTerm):
    r"""The divergence of a GPLVM's latent points, for each point and each output.

    $$\frac{1}{n D} \mathrm{KL}(q(X) \,\|\, p(X))$$

    Args:
        q_x: q(X), over ``[n, latent_dim]``.
        p_x: p(X).
        n: The number of points.
        data_dim: D, the number of outputs.
    """

    def __init__(self, q_x: Distribution, p_x: Distribution, n: int, data_dim: int) -> None:
        self.q_x, self.p_x, self.n, self.data_dim = q_x, p_x, n, data_dim

    def loss(self) -> Tensor:
        try:
            return kl_divergence(self.q_x, self.p_x).sum() / (self.n * self.data_dim)
        except NotImplementedError:
            kinds = " from a ".join(type(side).__name__ for side in (self.q_x, self.p_x))
            raise TypeError(f"The divergence of a {kinds} has no closed form. Use a NormalPrior.") from None


class BayesianGPLVM(ApproximateGP):
    """A variational GP whose inputs ``X`` are learned too. Train it on ``model(model.sample_latent_variable())``.

    Args:
        X: The latent points.
        variational_strategy: Usually with one batch member for each column of the data.
    """

    def __init__(self, X: LatentVariable, variational_strategy: _VariationalStrategy) -> None:
        if not isinstance(X, torch.nn.Module):
            raise TypeError(f"X must be a LatentVariable, such as PointLatentVariable, not {type(X).__name__}.")
        super().__init__(variational_strategy)
        self.X = X

    def sample_latent_variable(self, *args: Any, **kwargs: Any) -> Tensor:
        """The latent points ``[n, latent_dim]``, or one draw of them."""
        return self.X(*args, **kwargs)


def _as_parameter(latent: LatentVariable, start: Tensor) -> torch.nn.Parameter:
    if start.shape[-2:] != (latent.n, latent.latent_dim):
        raise ShapeError(f"X_init must be [n, latent_dim], {(latent.n, latent.latent_dim)}, not {tuple(start.shape)}.")
    require_finite({"X_init": start}, "Start from principal components, or from random points.")
    return start if isinstance(start, torch.nn.Parameter) else torch.nn.Parameter(start.detach().clone())
