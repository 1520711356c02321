"""The base of covary's distributions. It has the interface that ``pyro.sample`` needs, and does not import Pyro."""

from collections.abc import Sequence
from typing import Any, Self

import torch
from torch import Tensor

from covary._runtime.extras import require, when_imported
from covary.errors import CovaryError


def load_pyro() -> Any:
    return require("pyro", "pyro", "Working with Pyro")


def _pyros() -> Any:
    return load_pyro().distributions.torch_distribution.TorchDistributionMixin


class Distribution(torch.distributions.Distribution):
    """A torch distribution that also serves as one of Pyro's."""

    def __call__(self, sample_shape: Sequence[int] = ()) -> Tensor:
        """A draw, differentiable if it can be."""
        return (self.rsample if self.has_rsample else self.sample)(torch.Size(sample_shape))

    @property
    def event_dim(self) -> int:
        return len(self.event_shape)

    def shape(self, sample_shape: Sequence[int] = ()) -> torch.Size:
        """The shape of a draw."""
        return torch.Size(sample_shape) + self.batch_shape + self.event_shape

    def expand_by(self, sample_shape: Sequence[int]) -> Any:
        """The distribution with further batch dimensions on the left."""
        return self.expand(torch.Size(sample_shape) + self.batch_shape)

    def has_rsample_(self, value: bool) -> Self:
        """Choose whether Pyro differentiates through draws."""
        self.has_rsample = value
        return self

    def to_event(self, reinterpreted_batch_ndims: int | None = None) -> Any:
        """The distribution with its last batch dimensions, by default all of them, as part of the event."""
        return _pyros().to_event(self, reinterpreted_batch_ndims)

    def mask(self, mask: bool | Tensor) -> Any:
        """The distribution with a log density of zero wherever the mask is False."""
        return _pyros().mask(self, mask)

    def score_parts(self, x: Tensor, *args: Any, **kwargs: Any) -> Any:
        """The terms of Pyro's gradient estimators."""
        log_prob = self.log_prob(x, *args, **kwargs)
        parts = (0, log_prob) if self.has_rsample else (log_prob, 0)
        return load_pyro().distributions.score_parts.ScoreParts(log_prob, *parts)


def _join_pyro() -> None:
    # A plate broadcasts only what is one of Pyro's own, and passes over anything else in silence.
    _pyros().register(Distribution)
    integrator = require("pyro.ops.integrator", "pyro", "Sampling")
    integrator.register_exception_handler("covary", _rejects_a_proposal, warn_on_overwrite=False)


def _rejects_a_proposal(error: BaseException | None) -> bool:
    """Whether NUTS may carry on. An error in the data must stop it."""
    if isinstance(error, CovaryError):
        return error._depends_on_parameters
    return error is not None and _rejects_a_proposal(error.__cause__)  # Pyro raises some again, with the site's name


when_imported("pyro", _join_pyro)
