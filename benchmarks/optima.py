"""How often a default `covary.fit` ends below the best of 20 broad restarts, on generated problems of many kinds.

A restart sets every hyperparameter at random, so it owes nothing to the starts that `fit` would propose.
"""

import argparse
import json
import math
import time
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

import covary
from covary import kernels
from covary.errors import NanError, NotPSDError

Random = np.random.Generator
SIZES = 20, 30, 50, 80, 120, 200, 300, 500


class Problem(NamedTuple):
    x: np.ndarray
    signal: np.ndarray
    kernel: Callable[[], kernels.Kernel]
    detail: float = 1.0
    """The size of the signal's smallest part, to which the noise is relative."""


class Model(covary.models.ExactGP):
    def __init__(self, x: torch.Tensor, y: torch.Tensor, kernel: kernels.Kernel) -> None:
        super().__init__(x, y, covary.likelihoods.GaussianLikelihood())
        self.mean, self.kernel = covary.means.ConstantMean(), kernel

    def forward(self, x: torch.Tensor) -> covary.distributions.MultivariateNormal:
        return covary.distributions.MultivariateNormal(self.mean(x), self.kernel(x))


def log_uniform(random: Random, low: float, high: float, size: int | None = None) -> np.ndarray:
    return np.exp(random.uniform(math.log(low), math.log(high), size))


def draw(random: Random, x: np.ndarray, lengthscale: np.ndarray | float) -> np.ndarray:
    """A function of about unit variance, by random Fourier features of an RBF or a Matérn kernel."""
    frequencies = random.normal(size=(x.shape[1], 300))
    if (freedom := random.choice([0, 3, 5])) > 0:
        frequencies /= np.sqrt(random.chisquare(freedom, 300) / freedom)
    return (
        np.cos(x / lengthscale @ frequencies + random.uniform(0, 2 * np.pi, 300)) @ random.normal(size=300) / 150**0.5
    )


def radial(random: Random, features: int | None) -> Callable[[], kernels.Kernel]:
    base = [kernels.RBFKernel, *(partial(kernels.MaternKernel, nu) for nu in (2.5, 1.5))][random.integers(3)]
    return lambda: kernels.ScaleKernel(base(ard_num_dims=features))


def smooth(random: Random, n: int) -> Problem:
    d = int(random.choice([1, 2, 3, 5, 8]))
    x = random.random((n, d))
    return Problem(x, draw(random, x, log_uniform(random, 0.1, 1.5, d) * d**0.5), radial(random, d))


def isotropic(random: Random, n: int) -> Problem:
    d = int(random.choice([1, 2, 4]))
    x = random.normal(size=(n, d))
    return Problem(x, draw(random, x, log_uniform(random, 3 * n ** (-1 / d), 4)), radial(random, None))


def far_rows(random: Random, n: int) -> Problem:
    d = int(random.choice([1, 2, 3]))
    x = random.random((n, d))
    x[: random.integers(1, 4), random.integers(d)] += log_uniform(random, 30, 1e5)
    return Problem(x, draw(random, x, log_uniform(random, 0.08, 0.4, d) * d), radial(random, d))


def clusters(random: Random, n: int) -> Problem:
    d, count = int(random.choice([1, 2, 3])), random.integers(2, 7)
    centers = log_uniform(random, 20, 1e4) * random.normal(size=(count, d)) * (np.arange(d) < random.integers(1, d + 1))
    x = random.random((n, d)) + centers[random.integers(count, size=n)]
    return Problem(x, draw(random, x, log_uniform(random, 0.15, 0.5, d) * d), radial(random, d))


def few_inputs(random: Random, n: int) -> Problem:
    d = int(random.choice([4, 6, 10]))
    x = random.random((n, d))
    first, second = x[:, random.permutation(d)[:2]].T
    signal = np.sin(random.uniform(5, min(n / 3, 40)) * first) + random.choice([0, 1]) * np.cos(4 * second)
    return Problem(x, signal, radial(random, d))


def two_scales(random: Random, n: int) -> Problem:
    d = int(random.choice([1, 1, 2]))
    x, detail = random.random((n, d)), float(log_uniform(random, 0.05, 1))
    short = min(log_uniform(random, 1, 4) * n ** (-1 / d), 0.1 * d)
    first, second, is_sum = radial(random, d), radial(random, d), random.random() < 0.7
    signal = draw(random, x, random.uniform(0.3, 0.8)) + detail * draw(random, x, short)
    return Problem(x, signal, (lambda: first() + second()) if is_sum else first, detail)


def season(random: Random, n: int) -> Problem:
    x = (random.random(n) if random.random() < 0.5 else np.linspace(0, 1, n))[:, None]
    phase, detail = 2 * np.pi * x[:, 0] * log_uniform(random, 3, max(n / 5, 4)), float(log_uniform(random, 0.05, 1))
    wave = np.sin(phase) + random.choice([0, 0.4, 1.2]) * np.sin(2 * phase + random.uniform(0, 6))
    trend, drifts = radial(random, None), random.random() < 0.3

    def kernel() -> kernels.Kernel:
        periodic = kernels.PeriodicKernel() * kernels.RBFKernel() if drifts else kernels.PeriodicKernel()
        return kernels.ScaleKernel(periodic) + trend()

    return Problem(x, draw(random, x, log_uniform(random, 0.1, 1)) + detail * wave, kernel, detail)


def skewed(random: Random, n: int) -> Problem:
    """Columns as in a real table: long tails, a few levels, and one that follows another."""
    columns = [random.lognormal(0, 1.5, n), random.integers(3, size=n), random.normal(size=n), random.random(n) < 0.2]
    x = np.stack([*columns, columns[2] + 0.3 * random.normal(size=n)], -1)[:, : random.integers(2, 6)]
    return Problem(x, draw(random, np.arcsinh(x), log_uniform(random, 0.7, 5, x.shape[1])), radial(random, x.shape[1]))


def line_and_wiggle(random: Random, n: int) -> Problem:
    d = int(random.choice([1, 2, 3]))
    x, rest = random.uniform(-1, 1, (n, d)), radial(random, d)
    signal = x @ random.normal(0, 3, d) + draw(random, x, log_uniform(random, 0.15, 0.6) * d)
    return Problem(x, signal, lambda: kernels.LinearKernel() + rest())


def formula(random: Random, n: int) -> Problem:
    """Functions that no stationary GP would draw: Friedman's, Ishigami's, a step and a chirp."""
    d, function = [
        (6, lambda x: (10 * np.sin(np.pi * x[0] * x[1]) + 20 * (x[2] - 0.5) ** 2 + 10 * x[3] + 5 * x[4]) / 5),
        (3, lambda x: np.sin(6.3 * x[0]) * (0.3 + 3 * (2 * x[2] - 1) ** 4) + 2 * np.sin(6.3 * x[1]) ** 2),
        (2, lambda x: 2.0 * (x[0] > 0.4) + x[1]),
        (1, lambda x: np.sin(30 * x[0] ** 2)),
    ][random.integers(4)]
    x = random.random((n, d))
    return Problem(x, function(x.T), radial(random, d))


KINDS = smooth, isotropic, far_rows, clusters, few_inputs, two_scales, season, skewed, line_and_wiggle, formula


def generate(seed: int, index: int) -> tuple[str, Callable[[], Model]]:
    """A problem's description, and a function that builds its model. Inputs and targets have arbitrary units."""
    random, kind = np.random.default_rng([seed, index]), KINDS[index % len(KINDS)]
    problem, noise = kind(random, n := int(random.choice(SIZES))), log_uniform(random, 0.01, 0.6)
    y = problem.signal + noise * problem.detail * random.normal(size=n) + random.normal(0, 3)
    x, y = (torch.from_numpy(each * log_uniform(random, 1e-3, 1e3)) for each in (problem.x, y))
    name = f"{kind.__name__}, {n} rows, {x.shape[1]} features, noise {noise:.2f}"
    return name, lambda: Model(x, y, problem.kernel()).double()


def scatter(model: Model, random: Random) -> None:
    """Set every hyperparameter at random, over all the scales that the data could show."""
    x, y = model.train_inputs[0].numpy(), model.train_targets.numpy()
    (n, d), spans = x.shape, np.ptp(x, axis=0) + 1e-300
    gaps = np.array([np.median(np.diff(np.unique(column)).tolist() or [1.0]) for column in x.T])
    finest = np.minimum(gaps * n ** (1 - 1 / d), spans / 2)
    model.mean.constant = y.mean()
    model.likelihood.noise = y.var() * log_uniform(random, 1e-4, 0.7)
    for kernel in model.kernel.modules():
        if isinstance(kernel, kernels.ScaleKernel):
            kernel.outputscale = y.var() * log_uniform(random, 0.03, 5)
        elif isinstance(kernel, kernels.LinearKernel):
            kernel.variance = y.var() / np.square(x).sum(-1).mean() * log_uniform(random, 0.03, 5)
        elif isinstance(kernel, kernels.PeriodicKernel):
            kernel.period_length = log_uniform(random, 3 * gaps[0], spans[0] / 2)
            kernel.lengthscale = log_uniform(random, 0.2, 5)
        elif isinstance(kernel, kernels.Kernel) and kernel.has_lengthscale:
            lengths = finest * (3 * d**0.5 * spans / finest) ** random.random() * random.lognormal(0, 1, d)
            kernel.lengthscale = torch.from_numpy(lengths[: kernel.lengthscale.shape[-1]])


def evidence(model: Model) -> float:
    """The log evidence that `fit` reaches, in nats."""
    return covary.fit(model, progress=False, standard_errors=False).objective * len(model.train_targets)


def best_of_restarts(build: Callable[[], Model], count: int, random: Random) -> float:
    best = -math.inf
    for _ in range(count):
        model = build()
        # The same floor as a default fit's, but set first, so that it does not limit the noise's start.
        floor = covary.constraints.GreaterThan(1e-7 * model.train_targets.var(correction=0).item())
        model.likelihood = covary.likelihoods.GaussianLikelihood(noise_constraint=floor).double()
        scatter(model, random)
        try:
            best = max(best, evidence(model))
        except (NanError, NotPSDError):
            continue
    return best


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--problems", type=int, default=100)
    parser.add_argument("--restarts", type=int, default=20)
    parser.add_argument("--cache", type=Path, help="a JSON file that keeps the restarts' results between runs")
    options = parser.parse_args()
    warnings.simplefilter("ignore", covary.errors.NumericalWarning)
    known = json.loads(options.cache.read_text()) if options.cache and options.cache.exists() else {}
    gaps, seconds = [], []
    for index in range(options.problems):
        name, build = generate(options.seed, index)
        if (key := f"{options.seed} {index} {options.restarts} {name}") not in known:
            known[key] = best_of_restarts(build, options.restarts, np.random.default_rng([options.seed, index, 1]))
            if options.cache:
                options.cache.write_text(json.dumps(known))
        model, began = build(), time.perf_counter()
        gaps.append(known[key] - evidence(model))
        seconds.append(time.perf_counter() - began)
        if gaps[-1] > 1:
            print(f"{index:3} {name}: {gaps[-1]:.1f} nats below")
    below, above = sum(gap > 1 for gap in gaps), sum(gap < -1 for gap in gaps)
    print(
        f"Of {len(gaps)} fits, {below} end more than a nat below the best of {options.restarts} restarts, and {above} "
        f"more than a nat above. The median fit takes {1e3 * np.median(seconds):.0f} ms."
    )


if __name__ == "__main__":
    main()
