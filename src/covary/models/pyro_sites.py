"""A variational GP's part of a Pyro model and guide."""

import math
from typing import Any

from torch import Tensor

from covary import linalg
from covary.distributions import MultivariateNormal
from covary.distributions.base import load_pyro
from covary.distributions.base_distributions import Normal
from covary.kernels.trace_term import TraceTerm
from covary.variational.distributions import LowerRoot, lower_root
from covary.variational.inducing import _WhitenedStrategy
from covary.variational.strategy import initialize_q, strategies_of


class _PyroMixin:
    """Both methods return the marginals of f, for a ``pyro.sample`` in a plate over the points.

    That site adds nothing to the loss: the divergence is the one between the inducing values, at ``<name_prefix>.u``.
    """

    def pyro_guide(self: Any, input: Tensor, beta: float = 1.0, name_prefix: str = "") -> Any:
        """Sample u from q(u), in a Pyro guide.

        Args:
            input: Points ``[..., n, d]``.
            beta: The weight of the KL divergence.
            name_prefix: Begins the name of the site.

        Returns:
            The marginals of q(f) at the points, as independent normals.
        """
        # A whitened q(u) is built at its prior. Initializing it only adds noise, which GPyTorch draws after u.
        for strategy in strategies_of(self):
            if not isinstance(strategy, _WhitenedStrategy):
                if strategy.training:
                    strategy._covary_note_call(input, {})
                initialize_q(strategy, {})
        q = self.variational_strategy.variational_distribution
        if isinstance(q, MultivariateNormal) and isinstance(q.lazy_covariance, LowerRoot):
            q = _Factored(q.loc, q.lazy_covariance)
        _sample_inducing_values(q, beta, name_prefix)
        return _marginals(self(input))

    def pyro_model(self: Any, input: Tensor, beta: float = 1.0, name_prefix: str = "") -> Any:
        """Sample u from p(u), in a Pyro model, and add the log priors and the loss terms as factors.

        Args:
            input: Points ``[..., n, d]``.
            beta: The weight of the KL divergence, as in the guide.
            name_prefix: Begins the name of each site, as in the guide.

        Returns:
            The marginals of the prior at the points, as independent normals.
        """
        pyro, prior = load_pyro(), self.variational_strategy.prior_distribution
        _sample_inducing_values(prior, beta, name_prefix)
        function_dist, zero = self(input, prior=True), prior.loc.new_zeros(())
        log_priors = (density.log_prob(value(owner)).sum() for _, owner, density, value, _ in self.named_priors())
        pyro.factor(f"{name_prefix}.log_prior", sum(log_priors, zero))
        terms = [term for term in self.added_loss_terms() if not isinstance(term, TraceTerm)]  # as in the ELBO
        pyro.factor(f"{name_prefix}.added_loss", sum((term.loss().sum() for term in terms), zero))
        return _marginals(function_dist)


def _sample_inducing_values(distribution: Any, beta: float, name_prefix: str) -> None:
    pyro = load_pyro()
    with pyro.poutine.scale(scale=beta):
        pyro.sample(f"{name_prefix}.u", distribution.to_event())


def _marginals(normal: MultivariateNormal) -> Any:
    each: Any = Normal(normal.mean, normal.stddev, validate_args=False)
    return each.to_event(len(normal.event_shape) - 1).mask(False)


class _Factored(MultivariateNormal):
    """A q(u) that uses its own root. Squaring and factorizing that again would lose a narrow q in float32."""

    @property
    def _unbroadcasted_scale_tril(self) -> Tensor:  # type: ignore[override]
        root = lower_root(self.lazy_covariance)
        return root * root.diagonal(dim1=-2, dim2=-1).sign().unsqueeze(-2)

    def log_prob(self, value: Tensor) -> Tensor:
        root = self._unbroadcasted_scale_tril
        whitened = linalg.solve_lower(root, (value - self.loc).unsqueeze(-1)).squeeze(-1)
        return -(0.5 * (whitened.square() + math.log(2 * math.pi)) + root.diagonal(dim1=-2, dim2=-1).log()).sum(-1)
