"""What every objective shares."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor

from covary._runtime.capture import static_shape
from covary._runtime.entry import entry_point
from covary.errors import OutOfBoundsError
from covary.likelihoods import Likelihood
from covary.likelihoods.missing import nan_policy
from covary.models import GP
from covary.models.gplvm import LatentVariable
from covary.module import Module


class MarginalLogLikelihood(Module):
    """The base of objectives, which are maximized: define ``forward(output, target)``.

    Args:
        likelihood: p(y | f).
        model: The GP, whose priors and added loss terms are counted.
    """

    def __init__(self, likelihood: Likelihood, model: GP) -> None:
        if not isinstance(model, GP):
            raise RuntimeError(
                f"An objective takes the likelihood and then a GP, but the second is {type(model).__name__}."
            )
        super().__init__()
        self.likelihood, self.model = likelihood, model

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with entry_point(), nan_policy(self.likelihood):
            return super().__call__(*args, **kwargs)


def sum_per_member(term: Tensor, batch: tuple[int, ...], members: tuple[int, ...]) -> Tensor:
    """Sum a log prior or a divergence over all but those of its ``batch`` dimensions that the objective has too.

    The model may have made the last of them into tasks, or summed over them.
    """
    if not batch or static_shape(term)[: len(batch)] != batch:
        return term.sum()
    while len(batch) > len(members) or any(a not in (1, b) for a, b in zip(batch[::-1], members[::-1], strict=False)):
        batch = batch[:-1]
    return term.reshape(*batch, -1).sum(-1)


def prior_batch(module: Module, members: tuple[int, ...]) -> tuple[int, ...]:
    """The leading dimensions of a module's hyperparameters that are a batch, in an objective with these members."""
    if isinstance(module, LatentVariable):  # its n points are no batch, even if there are n outputs
        return ()
    own = vars(module).get("_batch_shape")  # a miss on a module is slow
    return tuple(getattr(module, "batch_shape", members) if own is None else own)


def log_priors(objective: MarginalLogLikelihood, total: Tensor) -> Iterator[Tensor]:
    """The log density of each prior in the model and the likelihood, in a shape that can be added to ``total``."""
    members = static_shape(total)
    for name, module, prior, read, _ in objective.named_priors():
        value = read(module)
        batch = prior_batch(module, members)
        if batch and getattr(prior, "event_shape", ()) == (1,) and static_shape(value) == batch:
            value = value.unsqueeze(-1)  # or a box prior would treat the batch as its event, and sum over it
        try:
            log_prior = prior.log_prob(value)
        except OutOfBoundsError as error:
            raise OutOfBoundsError(f"{name.removeprefix('model.')}: {error}") from None
        yield sum_per_member(log_prior, batch, members)
