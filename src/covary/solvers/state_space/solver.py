"""Gaussian-process regression over one feature by Kalman filtering and smoothing (Hartikainen and Särkkä 2010).

A Matérn kernel is the covariance of a linear stochastic differential equation, so the points form a Markov chain in a
state of D numbers, and inference takes O(n D^3).

`terms.py` rewrites the kernel as damped oscillations, and `system.py` stacks those into one linear system. `sweeps.py`
runs the compiled filter and smoother of `recursions.py`, and `posterior.py` predicts from the smoothed states.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from covary._runtime.checks import require_finite
from covary._runtime.tensors import broadcast_shapes
from covary.covariance import Covariance, Diagonal, Radial
from covary.covariance.structure import Structure, signal_and_noise
from covary.solvers.implicit.solver import ImplicitSolver, condition_by_density
from covary.solvers.members import batch_indices, batch_member
from covary.solvers.protocol import Conditional, Score, Tangents
from covary.solvers.state_space.posterior import Smoothed
from covary.solvers.state_space.sweeps import Gradients, Sweep
from covary.solvers.state_space.system import System
from covary.solvers.state_space.terms import Series, is_matern_sum
from covary.solvers.tangents import by_point


@dataclass(frozen=True)
class StateSpace(ImplicitSolver):
    """A Kalman filter over one feature, in O(n) time and memory. It runs on the CPU.

    It is exact for sums and products of Matérn, cosine and constant kernels, plus independent noise. It approximates
    periodic, RBF and spectral mixture kernels by a series. It is chosen automatically for long series under Matérn
    kernels.

    Args:
        tolerance: The largest error of that approximation, as a fraction of the kernel's variance.
    """

    tolerance: float = 1e-9

    def __post_init__(self) -> None:
        if not 1e-13 <= self.tolerance < 1:
            raise ValueError(f"tolerance must be at least 1e-13 and below 1, not {self.tolerance}.")

    def accepts(self, structure: Structure) -> bool:
        """Only for sums and products of Matérn kernels on one feature, for which it is exact."""
        return is_matern_sum(structure)

    def _density(self, covariance: Covariance, column: Tensor, with_gradient: bool) -> tuple[Tensor, Tensor | None]:
        problem = _Problem(covariance, column, self.tolerance)
        with_time_gradient = any(term.times is not None and term.times.requires_grad for term in problem.series.terms)
        values, found = [], []
        for sweep in problem.sweeps():
            values.append(sweep.value)
            found += [sweep.gradients(with_time_gradient)] if with_gradient else []
        if with_gradient and with_time_gradient and problem.is_rough:
            # Repeated times sit on a kink. Mirroring time gives the other slope, and the dense solver takes their mean.
            for one, sweep in zip(found, problem.sweeps(mirrored=True), strict=True):
                one.times[...] = (one.times - sweep.gradients(with_time_gradient).times) / 2
        value = torch.from_numpy(np.array(values)).to(column.device).reshape(problem.shape[:-1])
        return value, problem.surrogate(found) if with_gradient else None

    def score(self, covariance: Covariance, residual: Tensor, tangents: Tangents) -> Score | None:
        """With the average information, which takes one more pass over the series."""
        if not residual.numel() or not all(isinstance(term, Diagonal) for term in signal_and_noise(covariance)[1]):
            return None
        is_noise = [isinstance(leaf, Diagonal) for leaf in covariance.leaves() for _ in leaf.tensors()]
        tensors, moved = covariance.tensors(), []
        for i, tangent in enumerate(tangents.covariance):
            if tangent is not None and not is_noise[i]:
                tensors[i] = tensors[i].detach().clone().requires_grad_()
                moved.append((tensors[i], tangent))
        with torch.enable_grad():
            problem = _Problem(covariance.with_tensors(tensors), residual.unsqueeze(-1), self.tolerance)
            system = _pushed_forward(torch.cat(problem.system[1:]), moved, tangents.directions)
        (sweep,) = problem.sweeps()
        return Score(*map(residual.new_tensor, (sweep.value, *sweep.score(system, *by_point(covariance, tangents)))))

    def condition(self, covariance: Covariance, residual: Tensor) -> Conditional:
        if torch.is_grad_enabled() and (covariance.requires_grad or residual.requires_grad):
            return condition_by_density(self, covariance, residual)
        return super().condition(covariance, residual)

    def _condition(self, covariance: Covariance, column: Tensor, like: Tensor) -> Conditional:
        problem = _Problem(covariance, column, self.tolerance)
        return Smoothed(problem.system, problem.sweeps(), problem.shape, problem.series.times, problem.is_rough)


def _pushed_forward(result: Tensor, moved: list[tuple[Tensor, Tensor]], directions: int) -> np.ndarray:
    """The tangents ``[k, m]`` of ``result [m]``, from pairs of a tensor that it depends on and its own tangents."""
    found = result.new_zeros(directions, len(result))
    if result.requires_grad:
        # A gradient is linear in its seed, so differentiating it in the seed gives the forward derivative.
        seed = torch.zeros_like(result, requires_grad=True)
        slopes = torch.autograd.grad(result, [pair[0] for pair in moved], seed, create_graph=True, allow_unused=True)
        pairs = [(slope, pair[1]) for slope, pair in zip(slopes, moved, strict=True) if slope is not None]
        for i in range(directions):
            (found[i],) = torch.autograd.grad([p[0] for p in pairs], seed, [p[1][i] for p in pairs], retain_graph=True)
    return found.cpu().numpy()


class _Problem:
    """A batch of series. It converts between autograd's tensors and Numba's arrays."""

    def __init__(self, covariance: Covariance, column: Tensor, tolerance: float) -> None:
        self.series, self.residual = Series.of(covariance, tolerance), column.squeeze(-1)
        self.system = System.of(self.series.terms)
        self.shape = broadcast_shapes(covariance.shape[:-1], self.residual.shape)
        self.is_rough = any(isinstance(leaf, Radial) and leaf.profile.rough for leaf in covariance.leaves())
        parts = {"The kernel's feature": self.series.times, "The noise": self.series.noise}
        parts["The kernel's state-space form"] = torch.cat([tensor.flatten() for tensor in self.system[1:]])
        require_finite(parts, "Check the kernel, its parameters and its inputs.")

    def sweeps(self, mirrored: bool = False) -> Iterator[Sweep]:
        """A filtered `Sweep` for each member of the batch, with time reversed if ``mirrored``."""
        _, times, noise, present = self.series
        noise = noise if present is None else torch.where(present > 0, noise, torch.inf)
        data = [x.detach().cpu().double() for x in (-times if mirrored else times, noise, self.residual)]
        parameters = [x.detach().cpu() for x in self.system[1:]]
        for i in batch_indices(self.shape[:-1]):
            system = System(self.system.layout, *(batch_member(x, i, 1) for x in parameters))
            yield Sweep(system, *(batch_member(x.expand(self.shape), i, 1) for x in data))

    def surrogate(self, found: list[Gradients]) -> Tensor:
        """Zeros ``[...]`` whose gradient, for each member, is the one that the smoother ``found``."""

        def paired(tensor: Tensor, each: list[np.ndarray]) -> Tensor:
            slopes = torch.from_numpy(np.stack(each) if len(each) > 1 else each[0]).to(tensor.device)
            return _Slope.apply(tensor, slopes.reshape(*self.shape[:-1], -1))

        tensors = *self.system[1:], self.residual, self.series.noise
        parts = [paired(x, [one[i] for one in found]) for i, x in enumerate(tensors) if x.requires_grad]
        for block, term in enumerate(self.series.terms):
            if term.times is not None and term.times.requires_grad:
                parts.append(paired(term.times, [one.times[self.system.layout.block == block].sum(0) for one in found]))
        return sum(parts, self.residual.new_zeros(()))


class _Slope(torch.autograd.Function):
    """Zero, with the gradient of ``(tensor * slopes).sum(-1)``, whose value would cost a pass and a copy."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, slopes: Tensor) -> Tensor:
        ctx.save_for_backward(slopes)
        return slopes.new_zeros(slopes.shape[:-1])

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None]:
        return ctx.saved_tensors[0] * upstream.unsqueeze(-1), None
