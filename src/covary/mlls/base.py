"""What every objective shares."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor

from covary._capture import static_shape
from covary.errors import OutOfBoundsError
from covary.likelihoods import Likelihood
from covary.models import GP
from covary.module import Module


class MarginalLogLikelihood(Module):
    """The base of objectives: define ``forward(output, target)``."""

    def __init__(self, likelihood: Likelihood, model: GP) -> None:
        if not isinstance(model, GP):
            raise RuntimeError(
                f"An objective takes the likelihood and then a GP, but the second is {type(model).__name__}."
            )
        super().__init__()
        self.likelihood, self.model = likelihood, model

    def _add_other_terms(self, total: Tensor, params: Any, observed: Tensor | None = None) -> Tensor:
        """Add the modules' own terms, and for each member of the batch the log density of its priors."""
        for term in self.model.added_loss_terms():
            total = total + term._over(observed, total, params)
        return sum(self._log_priors(total), total)

    def _log_priors(self, total: Tensor) -> Iterator[Tensor]:
        for name, module, prior, read, _ in self.named_priors():
            try:
                log_prior = prior.log_prob(read(module))
            except OutOfBoundsError as error:
                raise OutOfBoundsError(f"{name.removeprefix('model.')}: {error}") from None
            yield _by_member(log_prior, module, total)


def _by_member(log_prior: Tensor, module: Module, total: Tensor) -> Tensor:
    """Sum a log prior over all but the batch dimensions of its module."""
    shape = static_shape(log_prior)
    batch = getattr(module, "_batch_shape", getattr(module, "batch_shape", static_shape(total)))
    if not batch or shape[: len(batch)] != tuple(batch):
        return log_prior.sum()
    return log_prior.reshape(*batch, -1).sum(-1)
