"""Targets that pile up at a bound, as rare counts and insurance claims do at zero.

A GP that is fitted to them has their mean and variance. Clipping its predictions to the bound would then move that mean
inward, to twice the truth for a rare count. So the normal is moved and stretched before it is clipped (Tobin 1958).
"""

import copy
import math
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from covary._runtime import sizes
from covary.automatic.observations import NODES, WEIGHTS, Support
from covary.automatic.recipes import Member

_STRETCHES = (1.0, 1.1, 1.25, 1.5, 2.0, 2.5, 3.0, 4.0, 6.0)
_MAX_SHIFT = 20.0  # in deviations of the target


@torch.no_grad()
def censored(member: Member, y: Tensor, support: Support) -> Member:
    """The member whose clipped leave-one-out predictions have the mean of its targets ``y [n]``, and the least CRPS."""
    from scipy import optimize  # slow to import, and rarely needed

    gp, given = member.gp, member.observation
    rows = torch.from_numpy(np.random.RandomState(0).permutation(len(y))[: sizes.AUTO_NOISE_ROWS])
    (mean, total), y = gp.leave_one_out(rows), y[rows]
    variance = (total - gp.likelihood.noise.expand_as(gp.data.y)[rows]).clamp_min(0)
    deviation = (variance + given.noise_at(gp.scaling(gp.data.x[rows]), mean)).sqrt()
    latent, weights = mean[:, None] + deviation[:, None] * y.new_tensor(NODES), y.new_tensor(WEIGHTS)
    levels = weights.cumsum(0) - weights / 2

    def misses(shift: float, stretch: float) -> Tensor:
        return support.clipped(given.target(shift + stretch * latent)) - y[:, None]

    def bias(shift: float, stretch: float) -> float:
        return ((misses(shift, stretch) @ weights).mean() / (y.max() - y.min())).clamp(-1, 1).item()

    # Shift only toward a bound that holds targets. A shift away would move even certain predictions off the bound.
    lowest, highest = -_MAX_SHIFT * (y == support.lower).any().item(), _MAX_SHIFT * (y == support.upper).any().item()
    least, best = math.inf, (0.0, 1.0)
    for stretch in _STRETCHES:
        if not bias(-_MAX_SHIFT, stretch) < 0 < bias(_MAX_SHIFT, stretch):
            break
        shift = min(max(optimize.brentq(bias, -_MAX_SHIFT, _MAX_SHIFT, (stretch,), xtol=1e-4), lowest), highest)
        gaps = misses(shift, stretch)
        if (score := (gaps * ((gaps > 0).to(gaps) - levels) @ weights).mean().item()) > least:
            break
        least, best = score, (shift, stretch)
    own = copy.deepcopy(given)
    own.level, own.spread = given.level + best[0] * given.spread, best[1] * given.spread
    return replace(member, observation=own)
