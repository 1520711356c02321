"""A low-rank upper bound on the posterior variance, from r directions instead of n.

For any ``Q [n, r]``, ``Q (Q^T K Q)^-1 Q^T`` is at most ``K^-1``: it gives the posterior after observing only ``Q^T y``.
The leading eigenvectors of K lose least, and randomized subspace iteration approximates them.
"""

import torch
from torch import Tensor

from covary import linalg
from covary._runtime.tensors import cast_like, float64_device
from covary.covariance import Covariance, Reduced
from covary.covariance.downcast import Downcast
from covary.solvers.conditionals.buffers import widen_to_match
from covary.solvers.products import tiled
from covary.solvers.protocol import Conditional

_POWER_ITERATIONS = 3


class Sketched(Conditional):
    """The exact mean, and a variance that stores ``r x n`` numbers."""

    rows: Tensor

    def __init__(self, exact: Conditional, covariance: Covariance, rank: int) -> None:
        super().__init__()
        self.mean, self.needs_float64 = exact.for_mean(), exact.needs_float64
        wide = tiled(covariance.to(float64_device(covariance.device), torch.float64))
        generator = torch.Generator().manual_seed(0)
        basis = torch.randn(wide.shape[-1], rank, generator=generator, dtype=torch.float64, device="cpu")
        for _ in range(_POWER_ITERATIONS):
            basis = torch.linalg.qr(wide.matmul(basis.to(wide.device))).Q
        rows = linalg.solve_lower(linalg.cholesky(basis.mT @ wide.matmul(basis)), basis.mT)
        self.register_buffer(
            "rows", (rows if self.needs_float64 else cast_like(rows, covariance.zero_scalar())).contiguous()
        )

    def predict(self, prior: Covariance, cross: Covariance) -> tuple[Tensor, Covariance]:
        shift, _ = self.mean.predict(prior, cross)
        if self.rows.device != shift.device:
            wide = Reduced(prior.to(self.rows), cross.to(self.rows), None, [self.rows], shift.dtype)
            return shift, Downcast(wide, prior.zero_scalar())
        prior, cross = widen_to_match(self.rows, prior, cross)
        return shift, Reduced(prior, cross, None, [self.rows], shift.dtype)

    def for_mean(self) -> Conditional:
        return self.mean
