"""The posterior density of a model of built-in parts, without calling its modules."""

import math
from collections.abc import Iterable

import numpy as np

from covary.sampling.density import Density
from covary.training.objectives.coordinates import Coordinates
from covary.training.objectives.direct import DirectObjective, direct_objective
from covary.training.objectives.flat import Evaluation, FlatObjective


class DirectDensity:
    """A `Density` from the log joint density in a fit's coordinates. Where that needs jitter, it is the density itself.

    Args:
        density: Gives the sampler's unbounded coordinates.
        joint: The log joint density.
        is_positive: ``[k]``, whether that takes a hyperparameter's logarithm.
    """

    def __init__(self, density: Density, joint: DirectObjective, is_positive: np.ndarray) -> None:
        self.density, self.joint, self.is_positive = density, joint, is_positive
        self.origin, self.step, self.one_sided, self.between = (
            np.concatenate([getattr(axis, name).numpy().ravel() for axis in density.axes])
            for name in ("origin", "step", "one_sided", "between")
        )
        self.any_between = self.between.any()
        self.offset = 0.0
        self.offset = density(density.start).value - self(density.start).value  # the Jacobians of transformed priors

    def __call__(self, vector: np.ndarray, order: int = 1) -> Evaluation:
        with np.errstate(all="ignore"):
            log_slope, log_slope_gradient = vector * self.one_sided, self.one_sided
            slope = np.exp(log_slope)
            unit = np.where(self.one_sided, slope, vector)
            if self.any_between:
                unit = np.where(self.between, 1 / (1 + np.exp(-vector)), unit)
                log_slope = log_slope - 2 * self.between * np.logaddexp(vector / 2, -vector / 2)
                slope, log_slope_gradient = np.exp(log_slope), self.one_sided - self.between * np.tanh(vector / 2)
            value = self.origin + self.step * unit
            found = self.joint(np.where(self.is_positive, np.log(value), value))
            gradient = found.gradient * self.step * slope / np.where(self.is_positive, value, 1) + log_slope_gradient
        total = found.value + log_slope.sum() + self.offset
        return Evaluation(total, gradient) if math.isfinite(total + gradient.sum()) else self.density(vector)


def fastest_equivalent(density: Density) -> FlatObjective:
    """A `DirectDensity` if there is one that agrees with the density near its start, or else the density itself."""
    density.unassign()
    space = Coordinates(density.model)
    space.assign(space.start)
    joint = direct_objective(density.model, density.model, density.targets, space, per_point=False)
    if joint is None:
        return density
    direct = DirectDensity(density, joint, space.is_positive)
    probes = density.start + np.random.default_rng(0).uniform(-1, 1, (2, len(density.start)))
    return direct if agrees_at(density, direct, probes) else density


def agrees_at(density: Density, other: FlatObjective, vectors: Iterable[np.ndarray]) -> bool:
    """Whether the two have the same gradients there. Their values may differ by a constant."""
    tolerance = 1e-5 if all(axis.parameter.element_size() == 8 for axis in density.axes) else 1e-3
    for vector in vectors:
        found, expected = other(vector), density(vector).gradient
        if found.value == -math.inf or np.abs(found.gradient - expected).max() > tolerance * (
            1 + np.abs(expected).max()
        ):
            return False
    return True
