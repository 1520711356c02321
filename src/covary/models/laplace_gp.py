"""The GP for labels, counts and heavy tails that needs no inducing points."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from covary._runtime.entry import entry_point
from covary._runtime.tensors import cast
from covary.distributions.multivariate_normal import MultivariateNormal, Origin
from covary.likelihoods import Likelihood
from covary.likelihoods.expansion import log_likelihood_class
from covary.likelihoods.missing import nan_policy
from covary.models.exact_conditioning import has_data, solver_of
from covary.models.exact_gp import ExactGP
from covary.models.training_data import Inputs
from covary.posterior.laplace import Laplace
from covary.posterior.posterior import Observations
from covary.posterior.prior import prior_at
from covary.solvers import Solver


class LaplaceGP(ExactGP):
    r"""A GP whose posterior under a non-Gaussian likelihood is approximated by a normal at its mode.

    Define ``forward(*inputs)`` as for an `ExactGP`. With the mode $\hat f$, and the gradient g and curvature W of
    $\log p(y \mid f)$ there, the posterior is that of an exact GP with the targets z and the noise $W^{-1}$:

    $$z = \hat f + W^{-1} g, \qquad f \mid y \approx N\left(\hat f,\; (K^{-1} + W)^{-1}\right)$$

    So it takes every solver, and freezes and exports as an exact GP does. `covary.fit` maximizes its
    `LaplaceMarginalLogLikelihood`.

    Args:
        train_inputs: ``[..., n, d]`` or ``[n]``, a tuple of such tensors, or None for a model without data.
        train_targets: ``[..., n]``, or ``[..., n, t]`` for t tasks.
        likelihood: A Bernoulli, Poisson, negative binomial, beta or Student-t likelihood, or any other smooth
            `_OneDimensionalLikelihood`. Or a `SoftmaxLikelihood` without mixing weights, for which ``forward`` returns
            a batch with one normal for each class.
        solver: One of `covary.solvers`. By default the covariance's structure picks it.

    Examples:
        >>> import covary
        >>> class Classifier(LaplaceGP):
        ...     def __init__(self, x, y):
        ...         super().__init__(x, y, covary.likelihoods.BernoulliLikelihood())
        ...         self.covar_module = covary.kernels.ScaleKernel(covary.kernels.RBFKernel())
        ...
        ...     def forward(self, x):
        ...         return MultivariateNormal(x.new_zeros(x.shape[:-1]), self.covar_module(x))
        >>> x = torch.linspace(-1, 1, 20)
        >>> model = Classifier(x, x > 0).eval()
        >>> model.likelihood(model(torch.tensor([-0.5, 0.5]))).probs.round().tolist()
        [0.0, 1.0]
    """

    likelihood: Any

    def __init__(
        self,
        train_inputs: Inputs | None,
        train_targets: Tensor | None,
        likelihood: Likelihood,
        solver: Solver | None = None,
    ) -> None:
        super().__init__(train_inputs, train_targets, likelihood, solver)  # type: ignore[arg-type]

    def _covary_require_likelihood(self, likelihood: Likelihood) -> None:
        log_likelihood_class(likelihood)

    def pseudo_observations(self, **kwargs: Any) -> tuple[Tensor, Tensor]:
        """The targets z and noise variances ``1 / W`` with which an exact GP has this model's posterior.

        Args:
            **kwargs: For ``forward``.

        Returns:
            Both in the shape of the prior's mean at the training inputs.
        """
        if not has_data(self):
            raise ValueError("The model has no training data. Call set_train_data first.")
        with entry_point(), nan_policy(self.likelihood):
            prior = prior_at(self, *self.train_inputs or (), **kwargs).as_interleaved()
            targets, noise = map(prior.shaped_like_mean, _targets_and_noise(self, prior))
        return targets, noise

    def _covary_observations(self, prior: MultivariateNormal) -> Observations:
        targets, noise = _targets_and_noise(self, prior)
        return Observations(partial(_with_noise, noise, solver_of(self)), prior.shaped_like_mean(targets))


def _targets_and_noise(model: Any, prior: MultivariateNormal) -> tuple[Tensor, Tensor]:
    """The pseudo-observations. The mode search has no warm start, so that they do not depend on earlier calls."""
    found = Laplace(prior, model.likelihood, model.train_targets, solver_of(model))
    dtype = torch.promote_types(prior.loc.dtype, model.train_targets.dtype)
    return cast(found.targets, dtype), cast(found.noise, dtype)


def _with_noise(noise: Tensor, solver: Solver | None, prior: MultivariateNormal) -> MultivariateNormal:
    return prior.with_moments(prior.loc, prior.lazy_covariance.add_diagonal(noise), Origin(True, solver))
