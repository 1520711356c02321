"""Further observations, taken into a joint posterior and not into the model.

For k of them that costs O(n^2 k), keeps gradients, and is the same for every kind of model.
"""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn.functional import pad

from covary import linalg
from covary._posterior.pairing import join
from covary._tensors import promoted
from covary.covariance import Dense, Reduced
from covary.distributions import MultivariateNormal


class Fantasies(torch.nn.Module):
    """``inputs [..., k, d]``, ``targets [..., k t, 1]`` point by point, and their ``noise [..., k t, k t]``."""

    inputs: Tensor
    targets: Tensor
    noise: Tensor

    def __init__(self, inputs: Tensor, targets: Tensor, noise: Tensor) -> None:
        super().__init__()
        for name, tensor in (("inputs", inputs), ("targets", targets), ("noise", noise)):
            self.register_buffer(name, tensor.clone(), persistent=False)

    def then(self, later: Fantasies) -> Fantasies:
        first, second = self.noise.shape[-1], later.noise.shape[-1]
        noise = pad(self.noise, (0, second, 0, second)) + pad(later.noise, (first, 0, first, 0))
        return Fantasies(join(self.inputs, later.inputs), join(self.targets, later.targets), noise)

    def given(self, joint: MultivariateNormal) -> MultivariateNormal:
        """From the posterior at ``inputs`` followed by other points, that of the others given ``targets``."""
        seen, rest = slice(0, self.noise.shape[-1]), slice(self.noise.shape[-1], None)
        columns = joint._covariance._take(slice(None), seen).to_dense()
        columns, noise, residual = promoted(columns, self.noise, self.targets - joint.loc[..., seen, None])
        inverse, cross = linalg.inverted(linalg.cholesky(columns[..., seen, :] + noise)), columns[..., rest, :]
        mean = joint.loc[..., rest] + (cross @ inverse.mT @ (inverse @ residual)).squeeze(-1)
        return joint._with(
            mean, Reduced(joint._covariance._take(rest, rest), Dense(cross), None, [inverse], mean.dtype)
        )
