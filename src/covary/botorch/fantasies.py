"""Further observations, applied by conditioning a joint posterior, without changing the model.

For k of them that costs O(n^2 k), keeps gradients, and is the same for every kind of model.
"""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn.functional import pad

from covary import linalg
from covary._runtime.tensors import promoted
from covary.covariance import Dense, Reduced
from covary.distributions import MultivariateNormal
from covary.posterior.pairing import join


class Fantasies(torch.nn.Module):
    """``inputs [..., k, d]``, ``targets [..., k t, 1]`` point by point, and their ``noise [..., k t, k t]``.

    ``points`` are the inputs before any transform. ``has_own_noise`` is whether the caller gave any of the noise.
    """

    points: Tensor
    inputs: Tensor
    targets: Tensor
    noise: Tensor

    def __init__(self, points: Tensor, inputs: Tensor, targets: Tensor, noise: Tensor, has_own_noise: bool) -> None:
        super().__init__()
        self.has_own_noise = has_own_noise
        for name, tensor in (("points", points), ("inputs", inputs), ("targets", targets), ("noise", noise)):
            self.register_buffer(name, tensor.clone(), persistent=False)

    def concatenate(self, later: Fantasies) -> Fantasies:
        """These observations, followed by the later ones."""
        first, second = self.noise.shape[-1], later.noise.shape[-1]
        noise = pad(self.noise, (0, second, 0, second)) + pad(later.noise, (first, 0, first, 0))
        points, inputs = join(self.points, later.points), join(self.inputs, later.inputs)
        has_own_noise = self.has_own_noise or later.has_own_noise
        return Fantasies(points, inputs, join(self.targets, later.targets), noise, has_own_noise)

    def condition(self, joint: MultivariateNormal) -> MultivariateNormal:
        """From the posterior at ``inputs`` followed by other points, that of the others given ``targets``."""
        if not self.noise.shape[-1]:  # as for a member of a list that is not evaluated: only the batch grows
            return joint.with_moments(joint.loc + self.targets.sum(-2), joint.lazy_covariance)
        seen, rest = slice(0, self.noise.shape[-1]), slice(self.noise.shape[-1], None)
        columns = joint.lazy_covariance.submatrix(slice(None), seen).to_dense()
        columns, noise, residual = promoted(columns, self.noise, self.targets - joint.loc[..., seen, None])
        inverse, cross = linalg.invert_lower(linalg.cholesky(columns[..., seen, :] + noise)), columns[..., rest, :]
        mean = joint.loc[..., rest] + (cross @ inverse.mT @ (inverse @ residual)).squeeze(-1)
        return joint.with_moments(
            mean, Reduced(joint.lazy_covariance.submatrix(rest, rest), Dense(cross), None, [inverse], mean.dtype)
        )
