"""A Matérn-3/2 likelihood with its gradient beside celerite2's, and how time and memory grow. Linux only."""

import math
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from common import machine, race, table
from memory import _growth, _status, alone

import covary

VARIANCE, LENGTHSCALE, NOISE = 1.3, 2.0, 0.1


def series(n: int) -> tuple[torch.Tensor, torch.Tensor]:
    generator = torch.Generator().manual_seed(0)
    t = 0.2 * torch.rand(n, generator=generator, dtype=torch.float64).cumsum(0)
    return t, t.sin() + 0.3 * torch.randn(n, generator=generator, dtype=torch.float64)


class Model(covary.models.ExactGP):
    def __init__(self, t: torch.Tensor, y: torch.Tensor) -> None:
        super().__init__(t, y, covary.likelihoods.GaussianLikelihood())
        self.mean_module = covary.means.ConstantMean()
        self.covar_module = covary.kernels.ScaleKernel(covary.kernels.MaternKernel(1.5))

    def forward(self, t: torch.Tensor) -> Any:
        return covary.distributions.MultivariateNormal(self.mean_module(t), self.covar_module(t))


def with_covary(t: torch.Tensor, y: torch.Tensor) -> Callable[[], np.ndarray]:
    """The log likelihood for each point, and its gradient in the variance, lengthscale, noise and mean."""
    model = Model(t, y).double()
    kernel, objective = model.covar_module, covary.mlls.ExactMarginalLogLikelihood(model.likelihood, model)
    kernel.outputscale, kernel.base_kernel.lengthscale, model.likelihood.noise = VARIANCE, LENGTHSCALE, NOISE
    raw = [kernel.raw_outputscale, kernel.base_kernel.raw_lengthscale, model.likelihood.raw_noise]
    softplus_slopes = [1, *(p.sigmoid().item() for p in raw), 1]

    def step() -> np.ndarray:
        value = objective(model(t), y)
        slopes = torch.autograd.grad(value, [*raw, model.mean_module.raw_constant])
        return np.array([x.item() for x in (value, *slopes)]) / softplus_slopes

    return step


def with_celerite(times: torch.Tensor, targets: torch.Tensor) -> Callable[[], np.ndarray]:
    """The same from celerite2's compiled passes, into buffers that are made once.

    Its own Matérn term is an approximation that takes sines and cosines. These generators are exact, and quicker.
    """
    from celerite2 import backprop

    t, y, n, rate = times.numpy(), targets.numpy()[:, None], len(times), math.sqrt(3) / LENGTHSCALE
    a, d, bd, bt, ba = np.empty((5, n))
    (U, V, W, bU, bV, bW, solve_bU), F = np.empty((7, n, 2)), np.empty((n, 2, 1))
    (Z, bZ, bY), S, (bc, solve_bc) = np.empty((3, n, 1)), np.empty((n, 2, 2)), np.empty((2, 2))
    V[:, 0], V[:, 1] = 1, t

    def step() -> np.ndarray:
        c, a[:] = np.full(2, rate), VARIANCE + NOISE
        U[:, 0], U[:, 1] = VARIANCE + VARIANCE * rate * t, -VARIANCE * rate
        backprop.factor_fwd(t, c, a, U, V, d, W, S)
        backprop.solve_lower_fwd(t, c, U, W, y, Z, F)
        np.divide(Z[:, 0], -d, out=bZ[:, 0])
        value = 0.5 * (bZ[:, 0] @ Z[:, 0] - np.log(d).sum() - n * math.log(2 * math.pi))
        np.multiply(0.5, bZ[:, 0] ** 2 - 1 / d, out=bd)
        backprop.solve_lower_rev(t, c, U, W, y, Z, F, bZ, bt, solve_bc, solve_bU, bW, bY)
        backprop.factor_rev(t, c, a, U, V, d, W, S, bd, bW, bt, bc, ba, bU, bV)
        level, slope = np.add(bU, solve_bU, out=bU).T
        of_noise, of_product = ba.sum(), level @ t - slope.sum()
        of_variance, of_rate = of_noise + level.sum() + rate * of_product, VARIANCE * of_product + sum(bc + solve_bc)
        return np.array([value, of_variance, -of_rate * rate / LENGTHSCALE, of_noise, -bY.sum()]) / n

    return step


def scaling(n: int) -> Any:
    """A step's milliseconds, its own bytes, and the process's."""
    with_covary(*series(50_000))()  # loads the compiled code
    step = with_covary(*series(n))
    growth, peak = _growth(lambda: (step(), step())), _status("VmHWM")
    return race({"": step}, 1.5)[""], growth, peak


def whole_fit(n: int) -> Any:
    """The seconds to fit and to predict at 10,000 points, and the process's peak bytes."""
    t, y = series(n)
    model = Model(t, y).double()
    report, began = covary.fit(model, progress=False), time.perf_counter()
    with torch.no_grad():
        query = t[:: n // 10_000] + 0.01
        prediction = model(query)
        assert report.converged and ((prediction.mean - query.sin()).square() / prediction.variance).mean() < 2
    return report.seconds, time.perf_counter() - began, _status("VmHWM")


if __name__ == "__main__":
    rows: list[list[object]] = []
    for n in (10**5, 10**6):
        steps = {"covary": with_covary(*series(n)), "celerite2": with_celerite(*series(n))}
        difference = np.abs(steps["covary"]() - steps["celerite2"]()).max()
        assert difference < 1e-6, difference
        rows.append([f"{n:,}", *(f"{ms:.0f}" for ms in race(steps, 3).values()), f"{difference:.0e}"])
    table(f"Matérn-3/2 likelihood with gradient, in ms ({machine()})", ["points", *steps, "difference"], rows)
    rows = []
    for n in (10**5, 10**6, 10**7):
        ms, growth, peak = alone(scaling, n)
        rows.append([f"{n:,}", f"{ms:.0f}", f"{growth / 2**20:.0f}", f"{peak / 2**20:.0f}"])
    table("Growth, each size in a process of its own", ["points", "step, ms", "step, MiB", "process, MiB"], rows)
    fit, predict, peak = alone(whole_fit, 10**6)
    rows = [[f"{fit:.1f}", f"{predict:.1f}", f"{peak / 2**20:.0f}"]]
    table("A million points, from a fresh process", ["fit, s", "first prediction, s", "process, MiB"], rows)
