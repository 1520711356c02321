"""Predicting from the smoother's states at the observations on either side of each test point."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from covary._runtime import sizes
from covary._runtime.capture import capturing
from covary._runtime.memory import require_memory
from covary._runtime.tensors import broadcast_shapes, cast, nonnegative, widest_dtype
from covary.covariance import Covariance, LazyJoint, map_blocks
from covary.covariance.reduced import floor_variance
from covary.solvers.conditionals.buffers import with_only_buffers
from covary.solvers.protocol import Conditional, Traits
from covary.solvers.state_space.sweeps import Sweep
from covary.solvers.state_space.system import System, entries
from covary.solvers.state_space.terms import times_of

_STATES = ("past", "S", "future", "N", "gains")


class _Location(NamedTuple):
    """For test points ``[..., m]``: their rows of the states, and the transitions from and to their neighbors."""

    rows: Tensor
    since: Tensor
    until: Tensor


class Smoothed(Conditional):
    """The n sorted times cut the line into n + 1 intervals. Each member of the batch has n + 2 rows, from ``first``.

    Interval j runs from ``edges[j]`` to ``edges[j + 1]``. At its start, ``past [D]`` and ``S [D, D]`` sum up the
    earlier observations; at its end, ``future [D]`` and ``N [D, D]`` the later ones, of which the first has ``gains``.
    """

    traits = Traits(reads_columns=False, sketchable=False)

    edges: Tensor
    first: Tensor
    index: Tensor
    h: Tensor
    p: Tensor
    rates: Tensor
    frequencies: Tensor | None
    past: Tensor
    S: Tensor
    future: Tensor
    N: Tensor
    gains: Tensor
    readout: Tensor | None = None
    """What takes a state to the predicted function, if that is not h, which takes it to the observed one."""

    def __init__(self, system: System, sweeps: Iterable[Sweep], shape: torch.Size, times: Tensor, rough: bool) -> None:
        super().__init__()
        layout, (*batch, count), members = system.layout, shape, shape[:-1].numel()
        self.batch, self.count, self.size, self.powers, self.rough = batch, count, layout.size, layout.powers, rough
        needed = 8 * members * (count + 2) * (2 * self.size**2 + 3 * self.size + 1)
        what = f"The smoother for {count:,} points, with a state of {self.size} numbers,"
        advice = (
            "Raise StateSpace's tolerance, put a Matérn kernel in place of an RBF, or use covary.solvers.Vecchia()."
        )
        require_memory(needed, torch.device("cpu"), what, advice)
        vector, matrix = (members, count + 2, self.size), (members, count + 2, self.size, self.size)
        states, edges = [np.zeros(each) for each in (vector, matrix, vector, matrix, vector)], np.empty(vector[:2])
        for i, sweep in enumerate(sweeps):
            sweep.smooth(*(state[i, 1:-1] for state in states[:2]), *(state[i, :-2] for state in states[2:]))
            edges[i] = np.pad(sweep.times, 1, "edge")
            # A variance is a difference, which float32 gets to about its rounding of the prior's.
            self.needs_float64 |= bool(torch.finfo(torch.float32).eps * (sweep.p @ layout.h) > 1e-3 * sweep.noise.min())
        arrays = {name: state.reshape(-1, *state.shape[2:]) for name, state in zip(_STATES, states, strict=True)}
        arrays |= {"first": np.arange(members).reshape(*batch, 1) * (count + 2), "index": layout.index.flatten()}
        for name, array in (arrays | {"h": layout.h.copy()}).items():
            self.register_buffer(name, torch.from_numpy(array).to(times.device))
        self.register_buffer("edges", torch.from_numpy(edges.reshape(-1)).to(times))  # whole numbers stay whole
        self.register_buffer("p", system.p.detach().unsqueeze(-2).clone())
        self.register_buffer("rates", system.rates.detach().clone())
        self.register_buffer("frequencies", system.frequencies.detach().clone() if layout.turns else None)

    def predict(self, prior: Covariance, cross: Covariance) -> tuple[Tensor, Covariance]:
        dtype, times = widest_dtype(prior.dtype, cross.dtype), times_of(cross)
        times = cast(times, self.edges.dtype if self.edges.is_floating_point() else torch.float64)
        times = times.expand(broadcast_shapes(cross.shape[:-1], self.first.shape))
        step = (
            0
            if capturing()
            else max(sizes.STATE_SPACE_QUERY_ENTRIES // max(times.shape[:-1].numel() * self.size**2, 1), 1)
        )
        if capturing() or times.shape[-1] <= step:
            found = self._two_sided(self._moments, times)
        else:
            found = map_blocks(self._block, [times], times.shape[-1], step, dim=-1)
        if self.S is None:
            return cast(found[0], dtype), prior
        prior = prior.to(self.h)
        joint = partial(self._two_sided, partial(self._joint, prior), times)
        before = prior.compute_diagonal()
        return cast(found[0], dtype), LazyJoint(cast(floor_variance(before - found[1], before), dtype), joint)

    def for_mean(self) -> Conditional:
        return with_only_buffers(self, self._buffers.keys() - {"S", "N", "gains"})

    def of_part(self, p: Tensor) -> Smoothed:
        """The posterior of some of the terms, whose covariance ``p [..., D]`` with the state is zero for the rest."""
        part = with_only_buffers(self, self._buffers.keys())
        part.p = p.unsqueeze(-2).to(self.p)
        block = self.h.cumsum(0)  # h marks the first number of each block
        part.readout = self.h * (part.p.abs() @ (block[:, None] == block).to(self.p) > 0)
        return part

    def _block(self, span: slice, times: Tensor) -> Tensor:
        return self._two_sided(self._moments, times[..., span])

    def _two_sided(self, function: Callable[[_Location], Tensor], times: Tensor) -> Tensor:
        """At an observation a rough kernel has two slopes, and the dense solver gives their mean."""
        found = function(self._locate(times, torch.le))
        return (found + function(self._locate(times, torch.lt))) / 2 if self.rough and times.requires_grad else found

    def _locate(self, times: Tensor, precedes: Callable[[Tensor, Tensor], Tensor]) -> _Location:
        # A binary search by hand, since searchsorted does not export to ONNX.
        rows, last = self.first + torch.zeros_like(times, dtype=torch.long), self.first + self.count
        for bit in reversed(range(self.count.bit_length())):
            further = torch.minimum(rows + 2**bit, last)
            rows = torch.where(precedes(cast(self.edges[further], times.dtype), times), further, rows)
        start, end = cast(self.edges[rows], times.dtype), cast(self.edges[rows + 1], times.dtype)
        # Beyond the data a gap is negative, and the states on that side are zero.
        return _Location(rows, self._transition(nonnegative(times - start)), self._transition(nonnegative(end - times)))

    def _transition(self, gaps: Tensor) -> Tensor:
        """``[..., m, D, D]``."""
        table = entries(self.rates, self.frequencies, self.powers, cast(gaps, self.h.dtype)).transpose(-1, -2)
        return table.index_select(-1, self.index).reshape(*table.shape[:-1], self.size, self.size)

    def _since(self, location: _Location) -> Tensor:
        return _transposed_matvec(location.since, self.h if self.readout is None else self.readout)

    def _sides(self, location: _Location) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """u, ``S u``, v and ``N v``, where the past explains the variance ``u . S u``, and the future ``v . N v``."""
        u = self._since(location)
        Su = _matvec(self.S[location.rows], u)
        v = _matvec(location.until, self.p - _matvec(location.since, Su))
        return u, Su, v, _matvec(self.N[location.rows], v)

    def _moments(self, location: _Location) -> Tensor:
        """``[2, ..., m]``: the shift of the mean, and the variance that is explained, if that is kept."""
        before, after = self._since(location), _matvec(location.until, self.p)
        found = [(before * self.past[location.rows] + after * self.future[location.rows]).sum(-1)]
        if self.S is not None:
            u, Su, v, Nv = self._sides(location)
            found.append((u * Su + v * Nv).sum(-1))
        return torch.stack(found)

    def _joint(self, prior: Covariance, location: _Location) -> Tensor:
        """``[..., m, m]``. Between two intervals it is ``w . T ... T v``, with the filter's step T for each between.

        Intervals are merged in pairs until one is left, and each pair of points is done when its two are merged.
        """
        u, Su, v, Nv = self._sides(location)
        within = prior.to_dense() - u @ Su.transpose(-1, -2) - v @ Nv.transpose(-1, -2)
        w = u - _transposed_matvec(location.since, _transposed_matvec(location.until, Nv))
        v = v - self.gains[location.rows] * (v * self.h).sum(-1, keepdim=True)
        edges = self.edges.reshape(*self.batch, self.count + 2)
        steps = self._transition(edges[..., 1:] - edges[..., :-1])
        gains = self.gains.reshape(*self.batch, self.count + 2, self.size, 1)[..., :-1, :, :]
        steps = (steps - gains * _transposed_matvec(steps, self.h).unsqueeze(-2)).reshape(
            -1, self.count + 1, self.size, self.size
        )
        member, node = _quotient(self.first, self.count + 2), location.rows - self.first
        same, upper, length = node.unsqueeze(-1) == node.unsqueeze(-2), torch.zeros_like(within), self.count + 1
        while length > 1:
            if length % 2:  # no point lies beyond the padding
                steps, length = torch.cat([steps, steps[:, :1]], 1), length + 1
            parent = _quotient(node, 2)
            sibling, is_second = 4 * parent + 1 - node, (node > 2 * parent).unsqueeze(-1)
            meet = (sibling.unsqueeze(-1) == node.unsqueeze(-2)) & ~is_second
            upper = torch.where(meet, v @ w.transpose(-1, -2), upper)
            step = steps.flatten(0, 1)[member * length + sibling]
            v, w = torch.where(is_second, v, _matvec(step, v)), torch.where(is_second, _transposed_matvec(step, w), w)
            steps, node, length = steps[:, 1::2] @ steps[:, ::2], parent, length // 2
        return torch.where(same, within, upper + upper.transpose(-1, -2))


def _quotient(whole: Tensor, divisor: int) -> Tensor:
    return torch.div(whole, divisor, rounding_mode="floor")


def _matvec(matrix: Tensor, vector: Tensor) -> Tensor:
    return (matrix * vector.unsqueeze(-2)).sum(-1)


def _transposed_matvec(matrix: Tensor, vector: Tensor) -> Tensor:
    return (matrix * vector.unsqueeze(-1)).sum(-2)
