"""The variational GP as a Pyro model and guide."""

from typing import Any

from torch import Tensor

from covary.distributions.base import load_pyro
from covary.likelihoods import Likelihood
from covary.models.approximate_gp import ApproximateGP
from covary.models.pyro_sites import _PyroMixin
from covary.variational import _VariationalStrategy

__all__ = ["PyroGP", "_PyroMixin"]


class PyroGP(ApproximateGP):
    """A variational GP with its likelihood. Define ``forward(x)``, and hand ``model`` and ``guide`` to Pyro's SVI.

    Args:
        variational_strategy: As for `ApproximateGP`.
        likelihood: p(y | f). It may have sites of its own.
        num_data: The number of training points in all, however few a minibatch holds.
        name_prefix: Begins the name of every site and parameter. Each GP in one program needs its own.
        beta: The weight of the KL divergence.
    """

    def __init__(
        self,
        variational_strategy: _VariationalStrategy,
        likelihood: Likelihood,
        num_data: int,
        name_prefix: str = "",
        beta: float = 1.0,
    ) -> None:
        super().__init__(variational_strategy)
        self.likelihood, self.num_data, self.name_prefix, self.beta = likelihood, num_data, name_prefix, beta
        likelihood.num_data, likelihood.name_prefix = num_data, name_prefix

    def guide(self, input: Tensor, target: Tensor, *args: Any, **kwargs: Any) -> None:
        """The guide, q(u) and q(f), for ``input [n, d]`` and ``target [n]``. Further arguments go to the likelihood."""
        function_dist = self.pyro_guide(input, beta=self.beta, name_prefix=self.name_prefix)
        return self.likelihood.pyro_guide(function_dist, target, *args, **kwargs)

    def model(self, input: Tensor, target: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        """The joint distribution at ``input [n, d]``, with ``target [n]`` observed.

        It puts the parameters in Pyro's store. Further arguments go to the likelihood.
        """
        load_pyro().module(f"{self.name_prefix}.gp", self)
        function_dist = self.pyro_model(input, beta=self.beta, name_prefix=self.name_prefix)
        return self.likelihood.pyro_model(function_dist, target, *args, **kwargs)
