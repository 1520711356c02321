"""The deep sigma point process (Jankowiak et al. 2020): a deep GP with learned quadrature in place of sampling."""

from dataclasses import dataclass

import torch
from torch import Tensor

from covary._runtime.capture import capturing
from covary.distributions import MultivariateNormal
from covary.errors import ShapeError
from covary.models.deep_gps.deep_gp import DeepGP, DeepGPLayer, DeepServing, require_width
from covary.models.serving import Mixture
from covary.variational import _VariationalStrategy


class DSPPLayer(DeepGPLayer):
    """A layer that evaluates the one before it at ``mean + stddev * quad_sites``, and not at random samples.

    Args:
        variational_strategy: With the batch shape ``[output_dims]``, if there are several outputs.
        input_dims: The number of features that it takes.
        output_dims: t, or None for one output without a dimension of its own.
        num_quad_sites: Q, the same as the model's.
        quad_sites: ``[Q, input_dims]``, to share between layers or to fix. By default they are learned.
    """

    quad_sites: Tensor

    def __init__(
        self,
        variational_strategy: _VariationalStrategy,
        input_dims: int,
        output_dims: int | None,
        num_quad_sites: int = 3,
        quad_sites: Tensor | None = None,
    ) -> None:
        super().__init__(variational_strategy, input_dims, output_dims)
        self.num_quad_sites = num_quad_sites
        if quad_sites is None:
            self.quad_sites = torch.nn.Parameter(torch.randn(num_quad_sites, input_dims))
        elif isinstance(quad_sites, torch.nn.Parameter):
            self.quad_sites = quad_sites
        else:
            self.register_buffer("quad_sites", quad_sites, persistent=False)

    def _covary_inputs_from(self, previous: MultivariateNormal) -> Tensor:
        mean, stddev = (m if len(previous.event_shape) == 2 else m[..., None] for m in (previous.mean, previous.stddev))
        require_width(self, mean)
        return mean + stddev * align_sites(self.quad_sites, mean)

    def _covary_sample_count(self) -> int:
        return self.num_quad_sites


@dataclass(frozen=True)
class _QuadratureMixture(Mixture):
    """A DSPP's components, under its learned weights."""

    model: "DSPP"

    def average(self, components: Tensor) -> Tensor:
        return (align_sites(self.model.quad_weights.exp().unsqueeze(-1), components) * components).sum(0)


class _DSPPServing(DeepServing):
    @property
    def mixture(self) -> Mixture:
        return _QuadratureMixture(self.model.num_quad_sites, None, self.model)


class DSPP(DeepGP):
    r"""A deep GP of `DSPPLayer` sub-modules, whose prediction is a mixture with learned weights.

    $$q(f(x)) = \sum_{s=1}^Q \omega_s \, q(f_L(h_s))$$

    A call gives the Q normals on the first batch dimension, and ``quad_weights.exp()`` are the weights.
    Train it with `DeepPredictiveLogLikelihood`.

    Args:
        num_quad_sites: Q.
    """

    _covary_serving = _DSPPServing

    def __init__(self, num_quad_sites: int) -> None:
        super().__init__()
        self.num_quad_sites = num_quad_sites
        self.raw_quad_weights = torch.nn.Parameter(torch.randn(num_quad_sites))

    @property
    def quad_weights(self) -> Tensor:
        """The logarithms of the mixture's weights, ``[Q]``."""
        return self.raw_quad_weights.log_softmax(-1)


def align_sites(values: Tensor, components: Tensor) -> Tensor:
    """``[Q, k]`` as ``[Q, 1, ..., k]``, to broadcast against ``components [Q, ...]``."""
    if not capturing() and (components.dim() < 2 or len(components) != len(values)):
        raise ShapeError(
            f"Expected {len(values)} quadrature sites on the first dimension of the shape {tuple(components.shape)}.\n"
            "Give the DSPP and each of its layers the same num_quad_sites."
        )
    return values[(slice(None), *[None] * (components.dim() - 2))]
