"""`Solver.score` of the solvers for many points, against dense algebra and forward differences of the covariance."""

import math

import pytest
import torch
from support.oracles import close

from covary import kernels
from covary.covariance import Diagonal
from covary.kernels import CosineKernel, MaternKernel, PeriodicKernel, RBFKernel, ScaleKernel
from covary.solvers import StateSpace, Vecchia
from covary.solvers.problem import Problem
from covary.solvers.protocol import Tangents

DIRECTIONS = 4


def problem(kernel, features, count, kind):
    """A covariance, a residual, and random tangents of the residual, the noise and the kernel's parameters."""
    torch.manual_seed(0)
    x, residual, kernel = 4 * torch.rand(count, features), torch.randn(count), kernel()
    x[1] = x[2]
    for parameter in kernel.requires_grad_(False).parameters():
        parameter += 0.3 * torch.randn_like(parameter)
    observed = torch.rand(count) > 0.2 if kind == "missing" else None
    noise = torch.tensor(0.2).expand(count) if kind == "constant" else 0.1 + torch.rand(count)
    made = Problem(kernel(x) + Diagonal(noise), residual, observed, None)

    def by_point():
        if kind == "constant":
            return torch.randn(DIRECTIONS, 1).expand(-1, count)
        return torch.randn(DIRECTIONS, count) * (1 if observed is None else observed)

    moved = [
        by_point() if t.dim() == 1 else None if t.shape[-2] == count else torch.randn(DIRECTIONS, *t.shape)
        for t in made.covariance.tensors()
    ]
    kept = slice(None) if observed is None else observed
    return made.covariance, made.residual, Tangents(by_point(), moved, DIRECTIONS), kept


def dense_slopes(covariance, tangents, step=1e-6):
    def moved(i, by):
        pairs = zip(covariance.tensors(), tangents.covariance, strict=True)
        return covariance.with_tensors([t if d is None else t + by * d[i] for t, d in pairs]).to_dense()

    return torch.stack([moved(i, step) - moved(i, -step) for i in range(DIRECTIONS)]) / (2 * step)


SERIES = {
    "1/2": lambda: ScaleKernel(MaternKernel(0.5)),
    "sum": lambda: ScaleKernel(MaternKernel(1.5)) + MaternKernel(2.5) + kernels.ConstantKernel(),
    "product": lambda: ScaleKernel(CosineKernel() * MaternKernel(1.5)) * MaternKernel(0.5),
    "approximated": lambda: ScaleKernel(PeriodicKernel()) + RBFKernel(),
}


@pytest.mark.parametrize("kind", ["constant", "varying", "missing"])
@pytest.mark.parametrize("name", SERIES)
def test_state_space_gives_the_average_information(name, kind, set_sizes):
    set_sizes(STATE_SPACE_CHUNK_ENTRIES=1)  # two chunks
    covariance, residual, tangents, kept = problem(SERIES[name], 1, 140, kind)
    with torch.no_grad():
        found = StateSpace(1e-11).score(covariance, residual, tangents)
    K, dK = covariance.to_dense()[kept][:, kept], dense_slopes(covariance, tangents)[:, kept][:, :, kept]
    r, dr, inverse = residual[kept], tangents.residual[:, kept], torch.linalg.inv(K)
    U = dK @ inverse @ r
    close(found.value, -(r @ inverse @ r + K.logdet() + len(r) * math.log(2 * math.pi)) / 2, 1e-8)
    close(found.gradient, (U / 2 - dr) @ inverse @ r - (inverse * dK).sum((1, 2)) / 2, 1e-6)
    close(found.information, U @ inverse @ U.T / 2 + dr @ inverse @ dr.T, 1e-6)


def test_state_space_declines_scaled_noise():
    covariance = MaternKernel()(torch.rand(5, 1)) + Diagonal(torch.ones(5)) * MaternKernel()(torch.rand(5, 1))
    assert StateSpace().score(covariance, torch.ones(5), Tangents(None, [None] * 5, 1)) is None


FIELDS = {
    "ard": lambda: ScaleKernel(MaternKernel(0.5, ard_num_dims=2)),
    "sum": lambda: (
        ScaleKernel(RBFKernel() * PeriodicKernel(active_dims=[1])) + kernels.RQKernel() + kernels.LinearKernel()
    ),
}


@pytest.mark.parametrize("kind", ["constant", "varying", "missing"])
@pytest.mark.parametrize("name", FIELDS)
def test_vecchia_gives_the_information_of_its_conditionals(name, kind):
    covariance, residual, tangents, _ = problem(FIELDS[name], 2, 30, kind)
    solver = Vecchia(4)
    with torch.no_grad():
        found = solver.score(covariance, residual, tangents)
    sets, K, dK = solver._plans[()].sets, covariance.to_dense(), dense_slopes(covariance, tangents)
    blocks = [*(sets.first[: i + 1] for i in range(5)), *sets.blocks.long()]

    def conditionals(step):
        """Each point's error and the logarithm of its variance, given its neighbours."""
        matrix, r, moments = K + torch.tensordot(step, dK, 1), residual + step @ tangents.residual, []
        for block in blocks:
            row = torch.linalg.inv(matrix[block][:, block])[-1]
            moments.append(torch.stack([row @ r[block] / row[-1], -row[-1].log()]))
        return torch.stack(moments, -1)

    error, log_variance = conditionals(zero := torch.zeros(DIRECTIONS))
    (de, dv), precision = torch.func.jacrev(conditionals)(zero), (-log_variance).exp()
    close(found.value, -(error.square() * precision + log_variance + math.log(2 * math.pi)).sum() / 2, 1e-10)
    close(found.gradient, (error.square() * precision - 1) @ dv / 2 - (error * precision) @ de, 1e-6)
    close(found.information, dv.T @ dv / 2 + de.T * precision @ de, 1e-6)


def test_vecchia_declines_a_kernel_of_the_user_s():
    class Cauchy(kernels.StationaryKernel):
        profile = staticmethod(lambda r2: 1 / (1 + r2))

    covariance, residual, tangents, _ = problem(Cauchy, 2, 10, "constant")
    assert Vecchia(3).score(covariance, residual, tangents) is None
