"""Hard problems against 50 digits. The tolerances are those that docs/limits.md states."""

import copy
import itertools
import warnings
from contextlib import nullcontext

import mpmath as mp
import numpy as np
import pytest
import torch
from support.dense_models import Model, built, step
from support.oracles import close
from support.sizes import without_compiled_loops

import covary
from covary.automatic import fitting, screening
from covary.constraints import GreaterThan
from covary.errors import NumericalWarning
from covary.sklearn import GPRegressor

USUAL = {"d": 3, "lengthscale": 0.5, "noise": 1e-2, "offset": 0, "twins": None}
CASES = {
    "near duplicates": {"twins": 1e-7},
    "near duplicates without noise": {"twins": 1e-7, "noise": 1e-8},
    "duplicates without noise": {"twins": 0, "noise": 1e-8},
    "no noise": {"d": 1, "noise": 1e-8},
    "short": {"lengthscale": 1e-6, "twins": 1e-6},
    "long": {"lengthscale": 1e6},
    "long without noise": {"lengthscale": 1e6, "noise": 1e-8},
    "far": {"offset": 1e9},
    "far in one dimension": {"d": 1, "offset": 1e9},
    "wide": {"d": 1000, "lengthscale": 10},
    "wide with near duplicates": {"d": 1000, "lengthscale": 1, "twins": 1e-3, "noise": 1e-8},
}


def problem(kind, dtype, d, lengthscale, noise, offset, twins):
    x = torch.rand(10, d)
    if twins is not None:
        x[5:] = x[:5] + twins * torch.randn(5, d)
    query = torch.cat([x[:1], x[1:3] + min(lengthscale, 1) * torch.randn(2, d) / d**0.5])
    y = (3 * x[:, 0]).sin() + noise**0.5 * torch.randn(10)
    model = Model((x + offset).to(dtype), y.to(dtype), built((kind, False, ()), d))
    model.likelihood = covary.likelihoods.GaussianLikelihood(noise_constraint=GreaterThan(0))
    model.kernel.lengthscale, model.likelihood.noise = lengthscale, noise
    return model.to(dtype), (query + offset).to(dtype)


@mp.workdps(50)
def precisely(kind, model, query):
    """The objective, the means and the variances, for the very numbers that the model holds."""
    x, y = model.train_inputs[0], mp.matrix(model.train_targets.tolist())

    def entry(a, b):
        gaps = [mp.fsub(u, v) for u, v in zip(a, b, strict=True)]
        r = mp.sqrt(mp.fdot(gaps, gaps)) / model.kernel.lengthscale.item()
        s = mp.sqrt(5) * r
        return {"0.5": mp.exp(-r), "2.5": (1 + s + s**2 / 3) * mp.exp(-s), "RBFKernel": mp.exp(-(r**2) / 2)}[kind]

    gram, cross = (mp.matrix([[entry(a, b) for b in x.tolist()] for a in rows.tolist()]) for rows in (x, query))
    gram += model.likelihood.noise.item() * mp.eye(len(x))
    inverse = mp.inverse(gram)
    objective = -((y.T * inverse * y)[0] + mp.log(mp.det(2 * mp.pi * gram))) / (2 * len(x))
    explained = cross * inverse * cross.T
    found = [objective], cross * inverse * y, [1 - explained[i, i] for i in range(len(query))]
    return [torch.tensor([float(value) for value in each]) for each in found]


def every_problem():
    for (i, (case, options)), (j, kind) in itertools.product(
        enumerate(CASES.items()), enumerate(["0.5", "2.5", "RBFKernel"])
    ):
        for dtype in (torch.float64, torch.float32):
            quick = (i + j) % 3 == 2 and (options.get("d") != 1000 or (case, dtype) == ("wide", torch.float32))
            yield pytest.param(case, kind, dtype, marks=[] if quick else pytest.mark.slow)


@pytest.mark.parametrize(("case", "kind", "dtype"), list(every_problem()))
@pytest.mark.sweep
def test_a_hard_problem_is_solved_to_the_stated_tolerance(case, kind, dtype):
    options, single = USUAL | CASES[case], dtype == torch.float32
    model, query = problem(kind, dtype, **options)
    objective, *moments = precisely(kind, model, query)
    with warnings.catch_warnings(record=True) as jittered:
        warnings.simplefilter("always" if single else "error", NumericalWarning)
        value, *gradients = step(model)
    assert all(gradient.isfinite().all() for gradient in gradients)
    if not any(issubclass(warning.category, NumericalWarning) for warning in jittered):
        close(value, objective[0], 1e-7 if not single else 1e-4 if options["noise"] >= 1e-2 else 1e-3)
    with warnings.catch_warnings():
        warnings.simplefilter("error", NumericalWarning)  # conditioning is in float64, and needs no jitter
        eager, frozen = model.eval()(query), covary.freeze(model)
        for found in (eager.mean, eager.variance), frozen(query), [each[:3] for each in frozen(query.repeat(30, 1))]:
            close(list(found), moments, 1e-4 if single else 1e-7)


@pytest.mark.filterwarnings("error::covary.errors.NumericalWarning")
@pytest.mark.parametrize("case", [case for case, options in CASES.items() if options.get("d") != 1000])
def test_the_other_solvers_meet_the_hard_problems_too(case):
    model, query = problem("2.5", torch.float64, **USUAL | CASES[case])
    objective, *moments = precisely("2.5", model, query)
    series = [covary.solvers.StateSpace()] if query.shape[-1] == 1 else []
    for model.solver in covary.solvers.Vecchia(10), covary.solvers.ConjugateGradients(), *series:
        close(step(model.train())[0], objective[0], 1e-6)
        found = model.eval()(query)
        close([found.mean, found.variance], moments, 1e-6)


@pytest.mark.parametrize("general", [False, True])
@pytest.mark.parametrize("noise", [1e-3, 1e-4, 4e-5, 1e-5, 1e-6, 3e-7, 1e-8])
@pytest.mark.filterwarnings("error::covary.errors.NumericalWarning")
def test_a_float32_objective_is_right_without_jitter(noise, general):
    for twins, kind in itertools.product([0, 1e-4, None], ["2.5", "RBFKernel"]):
        model, _ = problem(kind, torch.float32, 1, 0.5, noise, 0, twins)
        with without_compiled_loops() if general else nullcontext():
            value = step(model)[0]
        assert value.dtype == torch.float32
        close(value, step(model.double())[0], 1e-3)


def test_one_large_noise_does_not_send_a_float32_step_to_float64(float32):
    x, noise = 8 * torch.rand(1500, 4), torch.full((1500,), 0.01).index_fill(0, torch.tensor([5]), 1e6)
    model = Model(x, x.sum(-1).sin(), covary.kernels.MaternKernel(1.5))
    model.likelihood = covary.likelihoods.FixedNoiseGaussianLikelihood(noise)
    with covary.settings.available_memory(7 * 1500**2):  # less than one float64 matrix
        value = step(model)[0]
    close(value, step(model.double())[0], 1e-4)


def singular():
    x = torch.rand(4, 1).repeat(5, 1)
    model = Model(x, x[:, 0].sin(), built(("RBFKernel", False, ()), 1))
    model.likelihood = covary.likelihoods.GaussianLikelihood(noise_constraint=GreaterThan(0))
    model.likelihood.initialize(noise=1e-30).requires_grad_(False)
    return model


@pytest.mark.parametrize(
    "use",
    [lambda model: step(model.requires_grad_()), covary.fit, covary.freeze, lambda m: m.eval()(torch.rand(2, 1)).mean],
)
def test_jitter_is_reported(use):
    with pytest.warns(NumericalWarning, match="added jitter of 1e-08"):
        use(singular())


def test_sampling_reports_the_jitter_of_its_draws():
    model = singular()
    model.kernel.register_prior("prior", covary.priors.GammaPrior(3, 6), "lengthscale")
    with pytest.warns(NumericalWarning, match="added jitter of 1e-08"):
        covary.sample_hyperparameters(model, warmup=3, samples=3, max_tree_depth=2)


def test_a_variational_fit_reports_jitter_once():
    class Sparse(covary.models.ApproximateGP):
        def __init__(self, points):
            q = covary.variational.CholeskyVariationalDistribution(len(points))
            super().__init__(covary.variational.VariationalStrategy(self, points, q, False, jitter_val=0))
            self.kernel = covary.kernels.RBFKernel()

        def forward(self, x):
            return covary.distributions.MultivariateNormal(0 * x[..., 0], self.kernel(x))

    x = singular().train_inputs[0]
    with pytest.warns(NumericalWarning, match="added jitter of 1e-08") as caught:
        covary.fit(Sparse(x), x, x[:, 0], likelihood=covary.likelihoods.GaussianLikelihood(), max_iterations=3)
    assert len(caught) == 1


def test_a_traced_loss_reports_jitter():
    def loss(root):
        return covary.distributions.MultivariateNormal(0 * root[0], root @ root.mT).log_prob(root[0])

    traced = torch.jit.trace(loss, torch.eye(3), check_trace=False)
    with pytest.warns(UserWarning, match="added jitter"):
        traced(torch.ones(3, 3).tril() * torch.tensor([1, 0, 0]))


def test_a_fit_reports_its_result_s_jitter_once_and_so_does_a_resumed_one(tmp_path):
    for model in (first := singular(), copy.deepcopy(first)):
        with pytest.warns(NumericalWarning) as caught:
            covary.fit(model, checkpoint=tmp_path / "fit")
        assert len(caught) == 1


def test_an_estimator_reports_the_jitter_of_the_model_that_it_keeps(monkeypatch):
    for module in fitting, screening:
        monkeypatch.setattr(module, "NOISE_FLOOR", 1e-30)  # under its own floor, it never needs any
    x = np.linspace(0, 1, 30)[:, None]
    with covary.settings.min_fixed_noise(0, 1e-30), pytest.warns(NumericalWarning, match="added jitter") as caught:
        GPRegressor("rbf", noise=0).fit(x, x[:, 0] ** 2)
    assert len(caught) == 1


@pytest.mark.parametrize(("unit", "offset"), [(1e-6, 0), (1e6, 0), (1, 1e9)])
def test_an_estimator_interpolates_near_duplicates_in_any_units(unit, offset):
    x = (np.linspace(0, 1, 15) + np.array([[0], [2e-7]])).reshape(-1, 1)
    estimator, query = GPRegressor("rbf").fit(x * unit + offset, np.sin(3 * x[:, 0])), x[:14] + 0.03
    np.testing.assert_allclose(estimator.predict(query * unit + offset), np.sin(3 * query[:, 0]), atol=1e-3)
