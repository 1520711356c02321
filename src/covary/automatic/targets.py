"""The scale on which a table's target is modeled, and the values that it can take."""

import math
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from covary.automatic.models import mean_and_std
from covary.automatic.observations import LARGEST_WARPED, Support
from covary.warps import BoxCox, Log, Logit, SinhArcsinh, Warp

_POWERS = (0.0, 0.125, 0.25, 0.375, 0.5, 0.75)
_SKEWS = (-1.2, -0.8, -0.4, 0.4, 0.8, 1.2)
_POWER_NATS, _SKEW_NATS = 1.0, 4.0  # the log evidence that a warp must gain
_SKEW_NATS_PER_ROW = 0.04  # a skew can gain a little from any misfit, and bends what was linear
_FAR_DEVIATIONS = 10.0  # a bound at this distance from all targets is never met
_MIN_DISTINCT = 4  # with fewer values, a warp would gain density by crowding them and explain nothing
_SMALL_COUNT = 20
_MIN_PILE = 5  # rows with the same extreme value
_WHOLES, _NEARLY_WHOLE = (1.0, 100.0), 0.9  # of shares and percentages
COMMON_SHARE = 0.3  # of the rows. Beside a value that so many have, such as zero, every other would look wild.


@dataclass(frozen=True)
class Target:
    """The map ``z = (warp(y) - level) / spread``, to a scale on which the target has mean 0 and variance 1."""

    warp: Warp | None
    level: float
    spread: float

    @classmethod
    def of(cls, y: Tensor, warp: Warp | None = None) -> Self:
        """The one that standardizes ``y [n]`` after this warp."""
        warp = warp and warp.to(y.device, torch.float64).requires_grad_(False)
        level, spread = mean_and_std((y if warp is None else warp(y))[:, None])
        return cls(warp, level.item(), spread.item())

    def __call__(self, y: Tensor) -> Tensor:
        return ((y if self.warp is None else self.warp(y)) - self.level) / self.spread

    def inverse(self, z: Tensor) -> Tensor:
        """y."""
        return self.level + self.spread * z if self.warp is None else self.warp.inverse(self.level + self.spread * z)

    def log_slope(self, y: Tensor) -> float:
        """The mean of ``log dz/dy``, which turns the evidence per row for z into that for y."""
        return (0.0 if self.warp is None else self.warp.log_slope(y).mean().item()) - math.log(self.spread)

    def rounding(self, y: Tensor) -> Tensor:
        """The variance ``[n]`` in z of rounding each of ``y [n]`` to the smallest step between them."""
        step = y.unique().diff().min() / self.spread if y.max() > y.min() else 0.0
        return (step * (torch.ones_like(y) if self.warp is None else self.warp.log_slope(y).exp())).square() / 12

    @property
    def max_variance(self) -> float:
        """The variance of z beyond which the warp's inverse would let rare draws dominate the mean."""
        power = 0.0 if isinstance(self.warp, Log) else self.warp.power.item() if isinstance(self.warp, BoxCox) else 1.0
        return math.inf if power == 1 else ((1 - power) * self.spread) ** -2


def support_of(y: Tensor) -> Support:
    """Targets keep their sign and any floor or ceiling. Whole numbers stay whole, if repeats show it is no accident."""
    is_whole = bool((y == y.round()).all()) and 1 < len(y.unique()) < len(y) - 2
    is_binary = len(y) >= _MIN_PILE and y.unique().tolist() == [0, 1]
    return Support(_floor(y), 1.0 if is_binary else 0.0 - _floor(-y), is_whole)


def _is_positive(y: Tensor) -> bool:
    return bool(0 <= y.min() < _FAR_DEVIATIONS * mean_and_std(y[:, None])[1] and y.max() > y.min())


def _floor(y: Tensor) -> float:
    """The least target if rows pile up on it, as on a detection limit. Otherwise zero, or none."""
    values, counts = y.unique(return_counts=True)
    if len(values) >= _MIN_DISTINCT and counts[0] >= _MIN_PILE and counts[0] > 3 * counts[1:_MIN_DISTINCT].max():
        return values[0].item()
    return 0.0 if _is_positive(y) else -math.inf


def targets_for(y: Tensor, rows: int) -> dict[Target, float]:
    """The scales on which ``y [n]`` might be normal, with their log priors for a choice on so many ``rows``."""
    plain = Target.of(y)
    found = {plain: 0.0}
    if len(y.unique()) < _MIN_DISTINCT or y.abs().max() > LARGEST_WARPED:
        return found
    for skew in _SKEWS:
        skewed = SinhArcsinh(y.median(), y.new_tensor(plain.spread)).double().initialize(skew=skew, tail=1.0)
        found[Target.of(y, skewed)] = -_SKEW_NATS - _SKEW_NATS_PER_ROW * rows
    for whole in _WHOLES:
        if y.min() > 0 and _NEARLY_WHOLE * whole < y.max() < whole:
            found[Target.of(y, Logit(0.0, whole))] = -_SKEW_NATS - _SKEW_NATS_PER_ROW * rows
    if _is_positive(y):
        positive = y[y > 0]
        is_count = (support := support_of(y)).whole and positive.median() < _SMALL_COUNT
        shift = 0.0 if y.min() > 0 else 1.0 if is_count else positive.kthvalue(1 + len(positive) // 4).values.item()
        scale = (y + shift).log().mean().exp()
        # A logarithm gains density from a pile at zero, whatever the other rows are like, and gives them a huge tail.
        for power in _POWERS[_POWERS.index(0.5) if support.is_piled(y) else 0 :]:
            warp = BoxCox(None, shift, scale).double().initialize(power=power) if power else Log(shift)
            found[Target.of(y, warp)] = -_POWER_NATS
    return found


def best_target(targets: dict[Target, float], y: Tensor, covariance: Tensor) -> Target:
    """The most probable of `targets_for`, if z has this ``covariance [n, n]`` up to a factor, plus noise of any size.

    One eigendecomposition gives the evidence at every ratio of noise to signal, with the factor at its optimum.
    """
    if len(targets) == 1 or y.max() == y.min():
        return next(iter(targets))
    spectrum, basis = torch.linalg.eigh(covariance + 1)  # the constant stands for the unknown mean
    ratios = torch.logspace(-6, 2, 33, dtype=y.dtype, device=y.device)
    variances = spectrum.clamp_min(0) + ratios[:, None]
    squares = (torch.stack([target(y) for target in targets]) @ basis).square() @ variances.reciprocal().T
    evidence = -(len(y) * squares.log() + variances.log().sum(-1)).amin(-1) / 2
    scores = evidence + y.new_tensor([len(y) * target.log_slope(y) + prior for target, prior in targets.items()])
    return list(targets)[int(scores.argmax())]
