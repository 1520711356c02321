"""The forward filter and the backward smoother for one member of a batch, on the CPU.

Both take a chunk of points at a time. To bound memory, only the states between chunks are stored, and the backward pass
filters each chunk again.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from covary import linalg
from covary._runtime import sizes
from covary._runtime.memory import require_memory
from covary._runtime.workspace import pooled_array
from covary.errors import NotPSDError
from covary.solvers.state_space.system import System


class Gradients(NamedTuple):
    """Those of the log density, with points in the data's order. ``times`` is ``[D, n]``, by the rows of F."""

    rates: np.ndarray
    frequencies: np.ndarray
    p: np.ndarray
    residual: np.ndarray
    noise: np.ndarray
    times: np.ndarray


class Sweep:
    """One series. The constructor runs the filter, with jitter if it must, and leaves the log density in ``value``.

    ``times``, ``noise`` and ``residual`` are ``[n]``, in float64 on the CPU, and in any order.
    """

    def __init__(self, system: System, times: Tensor, noise: Tensor, residual: Tensor) -> None:
        from covary.solvers.state_space import recursions

        self.recursions, self.layout = recursions, system.layout
        self.rates, self.frequencies, self.p = (tensor.numpy().copy() for tensor in system[1:])
        self.times, self.noise, self.residual = times.numpy(), noise.numpy(), residual.numpy()
        self.order = None
        if (self.times[1:] < self.times[:-1]).any():
            self.order = torch.sort(times, stable=True).indices.numpy()
            self.times, self.noise, self.residual = (x[self.order] for x in (self.times, self.noise, self.residual))
        layout, count, size = self.layout, len(self.times), self.layout.size
        step = min(max(sizes.STATE_SPACE_CHUNK_ENTRIES // size**2, 128), count)
        self.chunks = [slice(start, min(start + step, count)) for start in range(0, count, step)]
        needed, what = 8 * (step + len(self.chunks) + 8) * size**2, f"A Kalman filter with a state of {size:,} numbers"
        require_memory(needed, times.device, what, "Raise StateSpace's tolerance, or multiply fewer kernels.")
        self.kept = np.empty((step, size + 2, size)), np.empty((step, 2))
        self.table = np.zeros((layout.zero + 1, step))
        form: Any = tuple if count >= sizes.UNROLL_MIN_POINTS and size <= sizes.UNROLL_MAX_STATES else np.array
        self.shape = form(layout.h.tolist()), form([0.0] * layout.width), layout.start
        self.value = self._with_jitter()

    def _jitters(self) -> Iterator[float]:
        yield 0.0
        diagonal = torch.from_numpy(self.p @ self.layout.h + self.noise)
        yield from (amount.item() for amount in linalg.jitters(diagonal, torch.float64))

    def _with_jitter(self) -> float:
        for jitter in self._jitters():
            self.jitter = jitter
            state, total, self.states = self._zero_state(), 0.0, []
            for rows in self.chunks:
                self.states.append(state.copy())
                value, failed_at = self._filter(rows, state)
                total += value
                if failed_at >= 0:
                    break
            else:
                linalg.report_jitter(self.jitter)
                return total
        raise NotPSDError(
            f"The covariance matrix is not positive definite: the filter fails at the time "
            f"{self.times[rows.start + failed_at]:g}, even with jitter of {self.jitter:.0e} on the diagonal.\n"
            "Raise the noise's lower bound or, for an RBF kernel, lower StateSpace's tolerance."
        )

    def _zero_state(self) -> np.ndarray:
        return np.zeros((self.layout.size + 1, self.layout.size))

    def _tabulate(self, rows: slice) -> None:
        times = self.times[rows.start - 1 : rows.stop] if rows.start else np.append(self.times[0], self.times[rows])
        self.gaps = times[1:] - times[:-1]
        self.recursions.tabulate(self.rates, self.frequencies, self.layout.powers, self.gaps, self.table)

    def _filter(self, rows: slice, state: np.ndarray) -> tuple[float, int]:
        self._tabulate(rows)
        data = self.noise[rows] + self.jitter, np.ascontiguousarray(self.residual[rows])
        return self.recursions.filtered(*self.shape, self.layout.forward, self.table, self.p, *data, state, self.kept)

    def _back(self, F: np.ndarray, totals: tuple[np.ndarray, ...], by_point: tuple[np.ndarray, ...]) -> Iterator[slice]:
        """Yields each chunk, last first, when it has been smoothed. It can run only once."""
        state = self._zero_state()
        for rows in self.chunks[::-1]:
            if rows is not self.chunks[-1]:
                self._filter(rows, self.states[rows.start // self.chunks[0].stop])
            out = *totals, *(array[rows] for array in by_point)
            self.recursions.smoothed(*self.shape, self.layout.backward, self.table, self.gaps, F, state, self.kept, out)
            yield rows

    def gradients(
        self, with_time_gradient: bool, on_chunk: Callable[[slice, np.ndarray], None] | None = None
    ) -> Gradients:
        """The gradients of the log density, from one backward pass. ``on_chunk`` sees each chunk's in the residual."""
        layout, count, size = self.layout, len(self.times), self.layout.size
        F = self.rates[layout.block, None] * layout.decay + self.frequencies[layout.block, None] * layout.turn
        grad_p, grad_F, residual, noise = np.zeros(size), np.zeros_like(F), np.empty(count), np.empty(count)
        gaps, unwanted = np.empty((count * with_time_gradient, size)), (np.empty((0, size)), np.empty((0, size, size)))
        for rows in self._back(F, (grad_p, grad_F), (residual, noise, gaps, *unwanted)):
            if on_chunk is not None:
                on_chunk(rows, residual[rows])
        gaps[:-1] -= gaps[1:]  # a time ends one gap and starts the next
        by_point = [residual, noise, gaps]
        for array in by_point[: 2 + with_time_gradient] if self.order is not None else ():
            array[self.order] = array.copy()
        by_block = (np.bincount(layout.block, (grad_F * pattern).sum(-1)) for pattern in (layout.decay, layout.turn))
        return Gradients(next(by_block), next(by_block), grad_p, residual, noise, gaps.T)

    def score(self, system: np.ndarray, noise: np.ndarray, residual: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The gradient ``[k]``, and the average information ``U K^-1 U^T / 2 + dr K^-1 dr^T`` with ``U = dK alpha``.

        The pass back also sums one triangle of U. A pass forward adds the other, and whitens U and dr by the filter's
        gains. Both take O(k D W) operations for each point.

        Args:
            system: The tangents ``[k, 2 blocks + D]`` of the rates, the frequencies and p.
            noise, residual: Their tangents, ``[k, n or 1]``, with points in the data's order.
        """
        layout, size, count = self.layout, self.layout.size, len(self.times)
        of_K, of_r = np.flatnonzero(system.any(-1) | noise.any(-1)), np.flatnonzero(residual.any(-1))
        rates, frequencies, p = np.split(system[of_K], [len(self.rates), 2 * len(self.rates)], -1)
        banded = self.p[layout.start[:, None] + np.arange(layout.width)]
        decay, turn = (layout.decay * banded).sum(-1), (layout.turn * banded).sum(-1)
        tangents = np.ascontiguousarray([p, rates[:, layout.block] * decay + frequencies[:, layout.block] * turn])
        shapes = (len(of_K) + len(of_r), count), (count, size + 1), (count,)
        rows, gains, alpha = (pooled_array(shape, np.float64) for shape in shapes)
        (later, earlier), means = np.zeros((2, 2, size)), np.zeros((len(rows) + 1, size))

        def within(chunk: slice, tangents: np.ndarray) -> np.ndarray:
            return (
                tangents[:, chunk if self.order is None else self.order[chunk]] if tangents.shape[1] > 1 else tangents
            )

        def add_slopes(chunk: slice, backward: bool, sums: np.ndarray) -> None:
            given = layout.backward, self.table, self.gaps, tangents, alpha[chunk], backward
            self.recursions.add_slopes(*self.shape, *given, sums, rows, chunk.start)

        def on_chunk(chunk: slice, minus_alpha: np.ndarray) -> None:
            before, innovations = (kept[: len(minus_alpha)] for kept in self.kept)
            for i in range(size):  # NumPy would loop over the short axis innermost
                gains[chunk, i] = before[:, -1, i]
            gains[chunk, size], alpha[chunk] = innovations[:, 1], -minus_alpha
            np.multiply(within(chunk, noise)[of_K], alpha[chunk], out=rows[: len(of_K), chunk])
            rows[len(of_K) :, chunk] = within(chunk, residual)[of_r]
            add_slopes(chunk, True, later)

        found = self.gradients(False, on_chunk)
        for chunk in self.chunks:
            self._tabulate(chunk)
            add_slopes(chunk, False, earlier)
            self.recursions.whiten(*self.shape, layout.forward, self.table, gains[chunk], means, rows, chunk.start)
        gradient, information = system @ np.concatenate(found[:3]), np.zeros((len(system), len(system)))
        for moved, slopes in ((noise, found.noise), (residual, found.residual)):
            gradient += moved @ (slopes if moved.shape[1] > 1 else slopes.sum(keepdims=True))
        for directions, whitened, weight in zip((of_K, of_r), np.split(rows, [len(of_K)]), (0.5, 1.0), strict=True):
            information[np.ix_(directions, directions)] += weight * (whitened @ whitened.T)
        return gradient, information

    def smooth(self, past: Any, S: Any, future: Any, N: Any, gains: Any) -> None:
        """Fill these ``[n, ...]`` arrays for `Smoothed`, in the order of time.

        At each point, ``past`` and ``S`` are the states just after it, and ``future`` and ``N`` those just before it.
        """
        count, size, F = len(self.times), self.layout.size, np.zeros_like(self.layout.decay)
        minus_alpha = np.empty(count)
        by_point = minus_alpha, np.empty(count), np.empty((0, size)), future, N
        for rows in self._back(F, (np.zeros(size), F.copy()), by_point):
            kept = self.kept[0][: rows.stop - rows.start]
            before, m, gains[rows] = kept[:, :size], kept[:, size], kept[:, size + 1]
            past[rows] = m - np.einsum("kij,kj->ki", before, future[rows]) - minus_alpha[rows, None] * self.p
            S[rows] = before + gains[rows, :, None] * (self.p - before @ self.layout.h)[:, None]
