"""The posterior of a low-rank model that holds one shard of its data, and only the sums over the other shards."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from covary import linalg
from covary._runtime.tensors import identity_like, to_float64
from covary.covariance import Covariance
from covary.solvers.low_rank.regression import Sums, regress
from covary.solvers.low_rank.solver import LowRank, WeightSpace, scaled_features
from covary.solvers.protocol import Conditional, Solver

_WAYS_OUT = "Fit it again in all the processes, or give it all the rows by set_train_data and set model.solver = None."


@dataclass(frozen=True, eq=False)
class Summarized(LowRank):
    """Conditions on its own rows and on the `Sums` of the others, which hold only at the fitted hyperparameters."""

    replaced: Solver | None
    """The solver that the model named before."""
    count: int = field(default=0, repr=False)
    """The rows of the shard. Any after them were added later."""
    own: Sums | None = field(default=None, repr=False)
    """The shard's sums, which change if the hyperparameters or the shard do. None if the fit did not finish."""
    others: Sums | None = field(default=None, repr=False)
    dtype: torch.dtype = field(default=torch.float64, repr=False)

    __eq__, __hash__ = object.__eq__, object.__hash__  # tensors do not compare to one truth value

    def log_density(self, covariance: Covariance, residual: Tensor) -> Tensor:
        raise RuntimeError(f"This model holds only one shard of its data, so its evidence is unknown.\n{_WAYS_OUT}")

    def condition(self, covariance: Covariance, residual: Tensor) -> Conditional:
        if self.own is None or self.others is None:
            raise RuntimeError(f"This model holds only one shard of its data, and its fit did not finish.\n{_WAYS_OUT}")
        if torch.is_grad_enabled() and (covariance.requires_grad or residual.requires_grad):
            raise RuntimeError(
                "This model holds only one shard of its data, so a prediction has no gradient in its hyperparameters.\n"
                "For the test points' gradient alone, use torch.autograd.grad or covary.freeze(model)."
            )
        scaled, _, target = scaled_features(covariance, to_float64(residual))
        tolerance = 1e-9 if self.dtype == residual.dtype == torch.float64 else 1e-4
        if not _agree(Sums.of(scaled[..., : self.count, :], target[..., : self.count, :]), self.own, tolerance):
            raise RuntimeError(
                "This model holds only one shard of its data, and a summary of the rest that is now out of date: its "
                f"hyperparameters, data or settings have changed since the fit.\n{_WAYS_OUT}"
            )
        others = self.others
        fit = regress(scaled, target, lambda own: others)
        root = linalg.solve_lower(fit.factor, identity_like(fit.factor)).mT
        return WeightSpace(fit.weights.contiguous(), root.contiguous(), residual.shape[-1], needs_float64=True)


def _agree(found: Sums, stored: Sums, tolerance: float) -> bool:
    if found.gram.shape[-1] != stored.gram.shape[-1]:
        return False
    return all((a - b.to(a)).abs().max() <= tolerance * a.abs().max() for a, b in zip(found, stored, strict=True))
