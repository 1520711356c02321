"""The base of covary's distributions. It has the interface that ``pyro.sample`` needs, and does not import Pyro."""

from collections.abc import Sequence
from typing import Any, Self

import torch
from torch import Tensor

from covary._runtime.extras import require, when_imported
from covary.errors import CovaryError


def load_pyro() -> Any:
    return require("pyro", "pyro", "Working with Pyro")


def _pyro_mixin() -> Any:
    return load_pyro().distributions.torch_distribution.TorchDistributionMixin


class Distribution(torch.distributions.Distribution):
    """A torch distribution with the further methods that ``pyro.sample`` needs, so that it serves as one of Pyro's."""

    def __call__(self, sample_shape: Sequence[int] = ()) -> Tensor:
        """A draw ``[*sample_shape, *batch_shape, *event_shape]``, differentiable if there is an ``rsample``."""
        return (self.rsample if self.has_rsample else self.sample)(torch.Size(sample_shape))

    @property
    def event_dim(self) -> int:
        """The number of dimensions of one event."""
        return len(self.event_shape)

    def shape(self, sample_shape: Sequence[int] = ()) -> torch.Size:
        """The shape of a draw: ``sample_shape + batch_shape + event_shape``."""
        return torch.Size(sample_shape) + self.batch_shape + self.event_shape

    def expand_by(self, sample_shape: Sequence[int]) -> Any:
        """The distribution with ``sample_shape`` as further batch dimensions on the left."""
        return self.expand(torch.Size(sample_shape) + self.batch_shape)

    def has_rsample_(self, value: bool) -> Self:
        """Choose by ``value`` whether Pyro differentiates through draws, and return the distribution."""
        self.has_rsample = value
        return self

    def to_event(self, reinterpreted_batch_ndims: int | None = None) -> Any:
        """The distribution with its last ``reinterpreted_batch_ndims`` batch dimensions, by default all, as event."""
        return _pyro_mixin().to_event(self, reinterpreted_batch_ndims)

    def mask(self, mask: bool | Tensor) -> Any:
        """The distribution with a log density of zero wherever the mask is False."""
        return _pyro_mixin().mask(self, mask)

    def score_parts(self, x: Tensor, *args: Any, **kwargs: Any) -> Any:
        """The log density at ``x``, with the score-function and entropy terms of Pyro's gradient estimators."""
        log_prob = self.log_prob(x, *args, **kwargs)
        parts = (0, log_prob) if self.has_rsample else (log_prob, 0)
        return load_pyro().distributions.score_parts.ScoreParts(log_prob, *parts)


def _join_pyro() -> None:
    # A plate broadcasts only instances of Pyro's mixin, and silently skips any other distribution.
    _pyro_mixin().register(Distribution)
    integrator = require("pyro.ops.integrator", "pyro", "Sampling")
    integrator.register_exception_handler("covary", _rejects_a_proposal, warn_on_overwrite=False)


def _rejects_a_proposal(error: BaseException | None) -> bool:
    """Whether NUTS may treat the error as a rejected proposal. One that the data cause must stop it."""
    if isinstance(error, CovaryError):
        return error._depends_on_parameters
    return error is not None and _rejects_a_proposal(error.__cause__)  # Pyro re-raises some with the site's name


when_imported("pyro", _join_pyro)
