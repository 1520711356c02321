"""Noise that is learned as a function of the inputs, and known noise for several tasks."""

import pytest
import torch
from support import oracles, svgp
from support.builders import Exact, scrambled
from support.oracles import close

import covary
from covary import kernels
from covary.distributions import MultitaskMultivariateNormal
from covary.likelihoods import FixedNoiseMultitaskGaussianLikelihood, HeteroskedasticGaussianLikelihood


def stddev(x):
    return 0.1 * torch.exp(1.2 * torch.sin(5 * x[..., 0]))


def data(n, d=1, noise=stddev):
    x = torch.rand(n, d)
    return x, torch.sin(8 * x[:, 0]) + noise(x) * torch.randn(n)


def varying(x, y, **options):
    covar = kernels.ScaleKernel(kernels.RBFKernel(ard_num_dims=x.shape[-1]))
    return Exact(x, y, covar, HeteroskedasticGaussianLikelihood(x, **options))


def error(likelihood, query, unit=1.0, shift=0.0):
    """The root mean square error of the log standard deviation."""
    return (likelihood.noise_at(query * unit + shift).sqrt() / unit / stddev(query)).log().square().mean().sqrt()


def test_fit_learns_the_noise_in_any_units(default_dtype):
    (x, y), query = data(200), torch.rand(100, 1)
    models = [varying(x, y), varying(1e3 * x + 50, 1e3 * y)]
    assert all(covary.fit(model).converged for model in models)
    assert error(models[0].likelihood, query) < 0.2
    close(error(models[1].likelihood, query, 1e3, 50), error(models[0].likelihood, query), 1e-2)


@pytest.mark.parametrize(("n", "d"), [(30, 1), (200, 1), (150, 5)])
def test_constant_noise_stays_constant(n, d):
    model = varying(*data(n, d, lambda x: 0.2))
    covary.fit(model)
    assert model.likelihood.noise_at(torch.rand(100, d)).log().std() < 0.25


def test_the_posterior_weighs_each_row_by_its_noise():
    (x, y), query = data(30, 2), torch.rand(5, 2)
    model = scrambled(varying(x, y)).eval()
    matrix = oracles.kernel_matrix(model.covar_module, x, x) + model.likelihood.noise_at(x).diag()
    cross, level = oracles.kernel_matrix(model.covar_module, query, x), model.mean_module.constant
    variance = model.covar_module.outputscale - (cross @ matrix.inverse() * cross).sum(-1)
    expected = level + cross @ matrix.inverse() @ (y - level), variance + model.likelihood.noise_at(query)
    found = model.likelihood(model(query), query)
    close((found.mean, found.variance), expected)
    close(covary.freeze(model, likelihood=model.likelihood)(query), expected)
    with pytest.raises(ValueError, match="needs the points"):
        model.likelihood(model(query))


def test_the_prior_of_the_values_is_a_normalized_density():
    noise = HeteroskedasticGaussianLikelihood(torch.rand(40, 1), 2, batch_shape=[161**2]).noise_covar
    axis = torch.linspace(-40, 40, 161)
    noise.initialize(values=torch.cartesian_prod(axis, axis))
    ((prior, read),) = [(prior, read) for name, _, prior, read, _ in noise.named_priors() if name == "values_prior"]
    close(prior.log_prob(read(noise)).exp().sum() / 4, torch.tensor(2 * torch.pi), 1e-6)


def test_no_training_row_is_kept():
    x = torch.cat([torch.rand(20, 2), torch.tensor([[9.0, 9.0]])])
    noise = HeteroskedasticGaussianLikelihood(x).noise_covar
    assert torch.cdist(noise.points * noise.scale + noise.center, x).min() > 1e-4


@pytest.mark.slow
def test_a_variational_model_learns_it_too():
    x, y = data(400)
    likelihood = HeteroskedasticGaussianLikelihood(x)
    covary.fit(svgp.Ours(x[:16].clone()), x, y, likelihood=likelihood, max_iterations=200)
    assert error(likelihood, torch.rand(100, 1)) < 0.2


@pytest.mark.parametrize("ending", [".pt", *(pytest.param(e, marks=pytest.mark.slow) for e in (".onnx", ".pt2", ".c"))])
def test_a_file_has_the_noise(ending, tmp_path):
    model = scrambled(varying(*data(30, 2), active_dims=[1]))
    covary.export(model, tmp_path / f"gp{ending}", likelihood=model.likelihood)  # which verifies the file


class Tasks(Exact):
    def __init__(self, n=20, **options):
        x, noise = torch.rand(n, 1), 0.01 + 0.1 * torch.rand(n, 2)
        y = torch.sin(6 * x) * torch.tensor([1.0, -2.0]) + noise.sqrt() * torch.randn(n, 2)
        likelihood = FixedNoiseMultitaskGaussianLikelihood(noise, **options)
        super().__init__(x, y, kernels.MultitaskKernel(kernels.RBFKernel(), 2), likelihood)

    def forward(self, x):
        return MultitaskMultivariateNormal(x.new_zeros(*x.shape[:-1], 2), self.covar_module(x))


@pytest.mark.parametrize("learns", [False, True])
def test_known_noise_for_each_point_and_task(learns):
    model, query, new = scrambled(Tasks(learn_additional_noise=learns)), torch.rand(3, 1), torch.rand(3, 2)
    (x,), y, covar, extra = model.train_inputs, model.train_targets, model.covar_module, model.likelihood.second_noise
    noise, task = model.likelihood.noise_covar.noise + extra, covar.task_covar_module
    between = task.covar_factor @ task.covar_factor.T + task.var.diag()

    def matrix(a, b):
        return torch.kron(oracles.kernel_matrix(covar.data_covar_module, a, b), between)

    def mean(x, y, noise, query):
        return (matrix(query, x) @ torch.linalg.solve(matrix(x, x) + noise.flatten().diag(), y.flatten())).view(-1, 2)

    close(
        model.likelihood(model(x)).log_prob(y), oracles.log_density(matrix(x, x) + noise.flatten().diag(), y.flatten())
    )
    latent = model.eval()(query)
    close(latent.mean, mean(x, y, noise, query))
    close(model.likelihood(latent, noise=new).variance, latent.variance + new + extra)
    fantasy = model.get_fantasy_model(query, 2 * new, noise=new)
    joined = torch.cat([x, query]), torch.cat([y, 2 * new]), torch.cat([noise, new + extra])
    close(fantasy(query / 2).mean, mean(*joined, query / 2))
    if learns:
        close(covary.freeze(model, likelihood=model.likelihood)(query)[1], latent.variance + extra)
    else:
        with pytest.warns(covary.errors.GPInputWarning, match="training points only"):
            close(covary.freeze(model, likelihood=model.likelihood)(query)[1], latent.variance)


@pytest.mark.slow
def test_fit_finds_the_noise_that_each_task_has_besides():
    model = Tasks(170, learn_additional_noise=True)
    model.train_targets[:, 1] += torch.randn(170)
    covary.fit(model, tolerance=1e-5)
    close(model.likelihood.second_noise, torch.tensor([0.0, 1.0]), 0.15)


@pytest.mark.slow
def test_the_conformance_suite_passes():
    covary.testing.check_model(scrambled(varying(*data(30, 2))), formats=())
    covary.testing.check_model(Tasks(learn_additional_noise=True), formats=())
    x, y = data(12, 2)
    covary.testing.check_likelihood(scrambled(HeteroskedasticGaussianLikelihood(x)), y, x=x, formats=())
