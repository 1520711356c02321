"""Candidate starts, as vectors of a search's coordinates.

A GP's optima differ in which of its parts explains what: at which scale, along which inputs, with which period, and
what is left as noise. A part that explains nothing has no gradient. So each candidate gives one part one such job.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import product
from typing import Any

import numpy as np

from covary import kernels
from covary.training.objectives.coordinates import Coordinates
from covary.training.starts.data_scales import Cycle, cycles, scale_ladder
from covary.training.starts.initializer import FIRST_NOISE_SHARE, Initializer

Group = list[np.ndarray]
"""Candidates that are alternatives to one another, of which only the best few are worth a climb."""

_IDLE = math.log(8)  # a lengthscale this far above the first guess switches its input off
_PEAKS = 3
_MAX_INPUTS = 40


@dataclass
class _Part:
    """A kernel's coordinates ``[members, d or 1]``, and those of the amplitude that multiplies it."""

    index: np.ndarray
    amplitude: np.ndarray
    rungs: np.ndarray = field(default_factory=lambda: np.zeros((1, 1)))
    """``[r, d or 1]``: the logarithm of each length of the `scale_ladder`, relative to the first guess."""
    cycles: list[tuple[np.ndarray, Cycle]] = field(default_factory=list)
    """Each with its coordinates."""
    octave: np.ndarray = field(default_factory=lambda: np.zeros(1))
    """The change in the coordinates that doubles the period."""
    shape: np.ndarray = field(default_factory=lambda: np.zeros(0, int))
    """The coordinates of a periodic kernel's lengthscale."""

    def rung(self, number: int) -> np.ndarray:
        return self.rungs[min(max(number, 0), len(self.rungs) - 1)]


class Proposals:
    """Varies the hyperparameters that the first guess chose. Those that the user set keep their values.

    Args:
        start: It has made its first guess.
        space: Coordinates that start at that guess.
    """

    def __init__(self, start: Initializer, space: Coordinates) -> None:
        self.first, self.bounds = space.start, space.bounds
        ends = np.cumsum([axis.parameter.numel() for axis in space.axes])
        axes = {id(axis.parameter): (axis, end) for axis, end in zip(space.axes, ends, strict=True) if axis.logarithmic}
        index, steps = {}, {}
        for (module, name), parameter in start.chosen.items():
            if id(parameter) in axes:
                axis, end = axes[id(parameter)]
                index[module, name] = np.arange(end - parameter.numel(), end)
                steps[module, name] = 1 / np.broadcast_to(np.asarray(axis.scale), parameter.shape).ravel()

        def joined(keys: Any) -> np.ndarray:
            return np.concatenate([np.zeros(0, int), *(index[key] for key in keys)])

        self.noise = joined(key for key in index if key[1] in ("noise", "task_noises"))
        amplitudes = [key for key in index if key[1] in ("outputscale", "variance")]
        self.amplitudes, self.has_terms = joined(amplitudes), len(amplitudes) > 1
        self.lengths: list[_Part] = []
        self.periods: list[_Part] = []
        for (kernel, name), own in index.items():
            if name == "lengthscale" and isinstance(kernel, kernels.PeriodicKernel):
                continue  # it is the cycle's shape, and no distance
            if name in ("lengthscale", "period_length", "mixture_means") and start.features[kernel].numel():
                x = start.features[kernel].numpy()
                x, width = x.reshape(-1, *x.shape[-2:])[0], start.chosen[kernel, name].shape[-1]
                amplitude = joined([key for key in amplitudes if kernel in key[0].modules()][-1:])
                part, step = _Part(own.reshape(-1, width), amplitude), steps[kernel, name].reshape(-1, width)
                if name == "lengthscale":
                    part.rungs = _relative_ladder(x, width)
                    self.lengths.append(part)
                else:
                    part.shape = joined({(kernel, "lengthscale")} & index.keys())
                    self._add_periods(kernel, part, step, x, start.targets.numpy())
            elif name == "mixture_scales":  # a wider peak is a shorter envelope
                self.lengths.append(_Part(own.reshape(-1, 1), joined([]), math.log(2) * np.arange(4)[:, None]))
        self.depth = max((len(part.rungs) for part in self.lengths), default=1)

    def _add_periods(self, kernel: Any, part: _Part, step: np.ndarray, x: np.ndarray, y: np.ndarray) -> None:
        """One part for each feature of a periodic kernel, and for each component of a spectral mixture."""
        if y.shape[-1] != len(x):
            return
        y = y.reshape(-1, len(x))[0]
        seen, is_mixture = np.isfinite(y), isinstance(kernel, kernels.SpectralMixtureKernel)
        power, factor = -1 if is_mixture else 1, 0.5 if isinstance(kernel, kernels.CosineKernel) else 1
        components = kernel.num_mixtures if is_mixture else 1
        for feature in range(part.index.shape[-1] * bool(seen.any())):
            found = list(cycles(x[seen, feature], y[seen], _PEAKS))
            for component in range(components):
                where = slice(component, None, components), slice(feature, feature + 1)
                own = [(power * math.log(factor * cycle.period) * step[where], cycle) for cycle in found]
                octave = power * math.log(2) * step[where]
                self.periods.append(replace(part, index=part.index[where], cycles=own, octave=octave))

    def _within_bounds(self, groups: Iterator[Group]) -> list[Group]:
        return [list(np.clip(group, *self.bounds)) for group in groups if group]

    def openings(self) -> list[Group]:
        """Starts that owe nothing to any search."""
        return self._within_bounds(self._openings())

    def _uniform(self, rung: int, noise: float) -> np.ndarray:
        """Every lengthscale at this rung of its ladder, and this share of the targets' variance as noise."""
        vector = self.first.copy()
        vector[self.noise] += math.log(noise / FIRST_NOISE_SHARE)
        vector[self.amplitudes] += math.log((1 - noise) / (1 - FIRST_NOISE_SHARE))
        for part in self.lengths:
            vector[part.index] += part.rung(rung)
        return vector

    def plain(self) -> Group:
        """The starts in which all parts have one scale."""
        return [vector for group in self._within_bounds(self._plain()) for vector in group]

    def _plain(self) -> Iterator[Group]:
        noises = (0.02, 0.3) if len(self.noise) else (FIRST_NOISE_SHARE,)
        yield [self.first, *(self._uniform(0, noise) for noise in noises)]
        yield [self._uniform(rung, noise) for rung in range(1, self.depth) for noise in noises]

    def _openings(self) -> Iterator[Group]:
        yield from self._plain()
        for part in self.lengths:
            if 1 < part.index.shape[-1] <= _MAX_INPUTS:
                yield list(self._one_input(part))
            if self.has_terms and len(part.amplitude):
                yield list(self._one_short_term(part))
        for part in self.periods:
            yield list(self._one_period(part))

    def _one_input(self, part: _Part) -> Iterator[np.ndarray]:
        """The kernel varies along one input alone."""
        width, base = part.index.shape[-1], self._uniform(0, 0.3)
        base[part.index] += _IDLE / 2
        for feature, rung in product(range(width), range(min(len(part.rungs), 3))[-2:]):
            vector, own = base.copy(), part.index[:, feature]
            vector[own] = self.first[own] + part.rungs[rung, feature] - math.log(width) / 2
            yield vector

    def _one_short_term(self, part: _Part) -> Iterator[np.ndarray]:
        """One term of a sum is short and small, beside long ones."""
        for rung, share in product(range(1, len(part.rungs)), (0.3, 0.02)):
            vector = self._uniform(rung - 3, share / 10)
            vector[part.index] = self.first[part.index] + part.rungs[rung]
            vector[part.amplitude] += math.log(share)
            yield vector

    def _one_period(self, part: _Part) -> Iterator[np.ndarray]:
        """A cycle explains most of what a trend leaves. Its peak may be the second harmonic's."""
        for (period, cycle), octaves in product(part.cycles, (0, 1)):
            vector = self._uniform(cycle.trend_rung - 1, 0.2 * min(cycle.share, 1))
            vector[part.index] = period + octaves * part.octave
            vector[part.amplitude] += math.log(cycle.share) * self.has_terms
            for other in self.lengths:
                if self.has_terms and np.array_equal(other.amplitude, part.amplitude):  # the cycle's envelope
                    vector[other.index] = self.first[other.index] + other.rung(0)
            yield vector

    def changes(self, summit: np.ndarray) -> list[Group]:
        """Starts that differ from a local optimum in the job of one part."""
        return self._within_bounds(self._changes(self.awakened(summit)))

    def _changes(self, summit: np.ndarray) -> Iterator[Group]:
        def changed(*entries: tuple[np.ndarray, Any]) -> np.ndarray:
            vector = summit.copy()
            for index, value in entries:
                vector[index] = value
            return vector

        # The logarithm of the share of the targets' variance that is noise, and might be a part's to explain.
        left = math.log(FIRST_NOISE_SHARE) + ((summit - self.first)[self.noise].mean() if len(self.noise) else 0)
        less_noise = self.noise, summit[self.noise] - 1
        for part in self.lengths:
            now, first, width = summit[part.index], self.first[part.index], part.index.shape[-1]
            if 1 < width <= _MAX_INPUTS:
                idle = first + part.rungs[0] + _IDLE
                active = np.minimum(now - 1.5, first + part.rungs[0] - 0.5)
                features = [(part.index[:, j], j) for j in range(width)]
                yield [changed((own, active[:, j]), less_noise) for own, j in features]
                yield [changed((own, idle[:, j])) for own, j in features if (now < idle - 1)[:, j].any()]
            if self.has_terms and len(part.amplitude):
                size = part.amplitude, self.first[part.amplitude] + left
                others = [first + rung for rung in part.rungs if np.abs(first + rung - now).max() > 1]
                yield [changed((part.index, lengths), size, less_noise) for lengths in others]
        for part in self.periods:
            now, size = summit[part.index], self.first[part.amplitude]
            size = np.clip(summit[part.amplitude], size + min(left, 0), size)
            others = [now + part.octave, now - part.octave, *(period for period, _ in part.cycles)]
            others = [period for period in others if np.abs(period - now).max() > 2]
            fresh = (part.amplitude, size), (part.shape, self.first[part.shape])
            yield [changed((part.index, period), *fresh) for period in others]
        if len(self.noise) and self.lengths:  # the line between signal and noise, drawn at another scale
            lengths = np.concatenate([part.index.ravel() for part in self.lengths])
            yield [changed((lengths, summit[lengths] - 1), (self.noise, summit[self.noise] - 3))]
            noisier = self.first[self.noise] + min(max(left + 2, -4), -0.7) - math.log(FIRST_NOISE_SHARE)
            yield [changed((lengths, summit[lengths] + 0.7), (self.noise, noisier))]

    def noisier(self, vector: np.ndarray, nats: float) -> np.ndarray:
        """The vector with that much added to the logarithm of the noise."""
        return np.clip(vector + nats * np.isin(np.arange(len(vector)), self.noise), *self.bounds)

    def awakened(self, vector: np.ndarray) -> np.ndarray:
        """The vector with idle inputs and vanished terms brought back to where they still have a gradient."""
        vector, excess = vector.copy(), vector - self.first
        for part in self.lengths:
            relative = excess[part.index] - part.rungs[0]
            most = np.maximum(relative.min(-1, keepdims=True), 0) + 2 * _IDLE
            vector[part.index] -= np.maximum(relative - most, 0)
        least_noise = excess[self.noise].min(initial=0)
        vector[self.amplitudes] = np.maximum(vector[self.amplitudes], self.first[self.amplitudes] + least_noise - 7)
        return np.clip(vector, *self.bounds)


def _relative_ladder(x: np.ndarray, width: int) -> np.ndarray:
    """``[r, width]``: the logarithm of the `scale_ladder` over the standard deviation, for 1 or d lengthscales."""
    ladder, std = scale_ladder(x), x.std(0)
    if width == 1:
        ladder, std = np.linalg.norm(ladder, axis=-1, keepdims=True), np.linalg.norm(std, axis=0, keepdims=True)
    if len(std) != width:  # a user's kernel arranges its lengthscales in some way of its own
        return np.zeros((1, width))
    return np.log(np.divide(ladder, std, out=np.ones_like(ladder), where=(std > 0) & (ladder > 0)))
