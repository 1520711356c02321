"""The variational Gaussian process."""

import copy
from functools import partial
from typing import Any

import torch
from torch import Tensor

from covary._runtime.entry import entry_point
from covary._runtime.speculation import with_one_read
from covary.distributions import MultivariateNormal
from covary.distributions.recomputing import recomputable
from covary.likelihoods import (
    FixedNoiseGaussianLikelihood,
    FixedNoiseMultitaskGaussianLikelihood,
    _GaussianLikelihoodBase,
)
from covary.models.base import GP, checked_inputs, widen_to_load
from covary.models.exact_gp import ExactGP
from covary.models.pyro_sites import _PyroMixin
from covary.models.serving import ExampleData, Serving
from covary.module.base import require_finite_parameters
from covary.variational import _VariationalStrategy
from covary.variational.serving import example_points, pin_strategy_defaults
from covary.variational.strategy import initialize_q, strategies_of


class VariationalServing(Serving):
    """A model that predicts through variational strategies, at any depth. Those are frozen one by one."""

    def example_data(self, like: Tensor | None = None) -> ExampleData:
        points = [example_points(strategy) for strategy in strategies_of(self.model)]
        # A __call__ of the user's own may take other inputs than the inducing points are made of.
        return (points[:1] if points and type(self.model).__call__ is ApproximateGP.__call__ else None), None

    def pin_defaults(self) -> None:
        for strategy in strategies_of(self.model):
            pin_strategy_defaults(strategy)


class ApproximateGP(GP, _PyroMixin):
    r"""A GP whose posterior is learned, so that it takes any likelihood and any amount of data, and holds neither.

    Define ``forward(x)`` to return the prior. In either mode, calling the model gives the variational posterior, where
    u are the function's values at the inducing points:

    $$q(f) = \int p(f \mid u) \, q(u) \, du$$

    Args:
        variational_strategy: One of `covary.variational`. It holds the inducing points and q(u).

    Examples:
        >>> import covary
        >>> class Sparse(ApproximateGP):
        ...     def __init__(self, z):
        ...         q = covary.variational.CholeskyVariationalDistribution(len(z))
        ...         super().__init__(covary.variational.VariationalStrategy(self, z, q))
        ...         self.mean_module, self.covar_module = covary.means.ZeroMean(), covary.kernels.RBFKernel()
        ...
        ...     def forward(self, x):
        ...         return MultivariateNormal(self.mean_module(x), self.covar_module(x))
        >>> x = torch.linspace(0, 1, 100)
        >>> model, labels = Sparse(x[::20]), (x > 0.5).float()
        >>> elbo = covary.mlls.VariationalELBO(covary.likelihoods.BernoulliLikelihood(), model, num_data=100)
        >>> elbo(model(x[:10]), labels[:10]).shape  # from a minibatch
        torch.Size([])
    """

    _covary_serving = VariationalServing

    def __init__(self, variational_strategy: _VariationalStrategy) -> None:
        if not isinstance(variational_strategy, torch.nn.Module):
            raise TypeError(
                f"ApproximateGP takes a strategy from covary.variational, not {type(variational_strategy).__name__}."
            )
        super().__init__()
        self.variational_strategy = variational_strategy

    def __call__(self, inputs: Tensor | None, prior: bool = False, **kwargs: Any) -> MultivariateNormal:
        """q(f), a normal over ``[..., n]``.

        Args:
            inputs: ``[..., n, d]`` or ``[n]``. Only `NNVariationalStrategy` takes None, for its next minibatch.
            prior: Whether to give the prior at the inputs instead.
            **kwargs: Passed on to the strategy, and by it to ``forward``.
        """

        def checked() -> Any:
            require_finite_parameters(self)
            return None if inputs is None else checked_inputs([inputs], "inputs")[0]

        with entry_point():
            points = with_one_read(checked, inputs) if isinstance(inputs, Tensor) else checked()
            return recomputable(self, partial(self.variational_strategy, points, prior=prior, **kwargs))

    def get_fantasy_model(self, inputs: Tensor, targets: Tensor, **kwargs: Any) -> ExactGP:
        """Condition q(f) on further observations (Maddox et al. 2021). ``model.likelihood`` must be Gaussian.

        Args:
            inputs: ``[..., k, d]``.
            targets: ``[..., k]``.
            **kwargs: For the likelihood. Under known noise, pass ``noise=``.

        Returns:
            An exact GP in eval mode, which holds the new observations, and a copy of this model as its prior.
        """
        return self.variational_strategy.get_fantasy_model(inputs, targets, **kwargs)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        points = [getattr(strategy, "inducing_points", None) for strategy in strategies_of(self)]
        widen_to_load(self, state_dict, prefix, points)
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)

    def _covary_as_exact(self) -> ExactGP:
        strategy, likelihood = self.variational_strategy, getattr(self, "likelihood", None)
        if not strategy.has_fantasy_strategy:
            raise NotImplementedError(f"A model with this {type(strategy).__name__} cannot take fantasies.")
        if likelihood is None:
            raise AttributeError("Fantasies need the noise of their observations: set model.likelihood = likelihood.")
        if not isinstance(likelihood, _GaussianLikelihoodBase):
            raise NotImplementedError(f"Fantasies need a Gaussian likelihood, not {type(likelihood).__name__}.")
        for part in strategies_of(self):
            initialize_q(part, {})
        return _UpdatedGP(copy.deepcopy(self)).eval()


class _UpdatedGP(ExactGP):
    """An exact GP whose prior is the q(f) of a variational one, which it takes the likelihood from."""

    def __init__(self, approximate: ApproximateGP) -> None:
        likelihood: Any = approximate.likelihood
        del approximate.likelihood
        if isinstance(likelihood, FixedNoiseGaussianLikelihood):
            likelihood.noise = likelihood.noise_covar.noise[..., :0]  # q(f) has absorbed those observations
        elif isinstance(likelihood, FixedNoiseMultitaskGaussianLikelihood):
            likelihood.noise = likelihood.noise_covar.noise[..., :0, :]
        super().__init__(None, None, likelihood)
        self.approximate = approximate

    @property
    def mean_module(self) -> Any:
        return self.approximate.mean_module

    @property
    def covar_module(self) -> Any:
        return self.approximate.covar_module

    def forward(self, x: Tensor, **kwargs: Any) -> MultivariateNormal:
        return self.approximate(x, **kwargs)
