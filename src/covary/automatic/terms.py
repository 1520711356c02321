"""The trend, the seasons and the other named terms of a mixture, in the target's units."""

import re
from collections.abc import Sequence

import torch
from torch import Tensor

from covary.automatic.observations import UNBOUNDED
from covary.automatic.recipes import Member
from covary.models.terms import grouped_components

TREND = "trend"


def term_moments(members: Sequence[Member], complete: Tensor) -> dict[str, tuple[Tensor, Tensor]]:
    """The mean and the deviation ``[m]`` of each term at the rows ``complete [m, d]``. Empty if no member names any.

    The trend includes the constant mean. Any other term is what it adds to the trend, so under a warp it grows with
    the level. Without a warp, the means add up to the model's. A member that lacks a term counts as a zero there.
    """
    named = [member for member in members if member.terms]
    each, found = [_of_member(member, complete) for member in named], {}
    weights, zero = complete.new_tensor([member.weight for member in named]), torch.zeros_like(complete[:, 0])
    for name in dict.fromkeys(name for own in each for name in own):
        means, variances = map(torch.stack, zip(*(own.get(name, (zero, zero)) for own in each), strict=True))
        mean = weights @ means / weights.sum()
        found[name] = mean, (weights @ (variances + (means - mean).square()) / weights.sum()).sqrt()
    return found


def _of_member(member: Member, complete: Tensor) -> dict[str, tuple[Tensor, Tensor]]:
    def name_of(path: str) -> str:
        summand = re.search(r"kernels\.(\d+)", path)
        return member.terms[int(summand[1]) if summand else 0]

    latent, observation = grouped_components(member.gp, [complete], {}, name_of), member.observation
    level = latent.pop("mean").mean + (latent[TREND].mean if TREND in latent else 0)
    variance = latent.pop(TREND).variance if TREND in latent else torch.zeros_like(level)
    found = {TREND: observation.moments(level, variance, None, UNBOUNDED)}
    for name, term in latent.items():
        mean, variance = observation.moments(level + term.mean, term.variance, None, UNBOUNDED)
        found[name] = mean - observation.target(level), variance
    return found
