"""Pyro's NUTS on an exact GP's hyperparameters, against GPyTorch and quadrature."""

import math

import gpytorch
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.infer import MCMC, NUTS
from pyro.infer.mcmc.util import initialize_model
from pyro.ops.integrator import potential_grad
from support.pyro_models import data, exact
from torch.testing import assert_close

import covary
from covary import priors
from covary.distributions import MultivariateNormal
from covary.errors import OutOfBoundsError

pytestmark = pytest.mark.filterwarnings(
    "ignore::torch.jit.TracerWarning", "ignore::UserWarning", "ignore:trying to observe"
)


@pytest.fixture(autouse=True)
def empty_store():
    with pyro.get_param_store().scope():
        yield


@pytest.mark.filterwarnings("ignore::covary.errors.NumericalWarning")
def test_a_traced_density_adds_jitter_only_when_it_must():
    apart, repeated = torch.tensor([0.0, 1, 2]), torch.tensor([0.0, 0, 2])
    kernel = covary.kernels.RBFKernel().requires_grad_(False)

    def density(x):
        return MultivariateNormal(0 * x, kernel(x)).log_prob(x)

    for example, other in ((apart, repeated), (repeated, apart)):
        assert_close(torch.jit.trace(density, example)(other), density(other))


def program_of(model):
    def program(x, y):
        sampled = model.pyro_sample_from_prior()
        pyro.sample("obs", sampled.likelihood(sampled(x)), obs=y)

    return program


def dense_prior(a, b, lengthscale):
    return math.log(2) * torch.exp(-0.5 * ((a - b.mT) / lengthscale) ** 2)


@pytest.mark.parametrize("jit", [False, True])
def test_the_potential_and_its_gradient_are_gpytorch_s(jit, default_dtype):
    def potential(library, jit):
        start, function, *_ = initialize_model(program_of(exact(library)), data(), jit_compile=jit)
        points = [{name: torch.full_like(z, value) for name, z in start.items()} for value in (-1.0, 0.3)]
        return [potential_grad(function, point) for point in points]

    tolerance = 1e-4 if default_dtype == torch.float32 else 1e-9
    assert_close(potential(covary, jit), potential(gpytorch, False), rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize(
    "jit, count", [(True, 120), pytest.param(False, 200, marks=pytest.mark.slow)], ids=["compiled", "eager"]
)
def test_nuts_finds_the_posterior_of_a_prior_that_reaches_outside_its_constraint(jit, count, default_dtype):
    model, (x, y) = exact(lengthscale=priors.NormalPrior(0.0, 0.5)), data()
    model.kernel.base_kernel.register_constraint("raw_lengthscale", covary.constraints.Interval(0.1, 0.8))
    model.likelihood.noise = 0.05
    chain = MCMC(NUTS(program_of(model), jit_compile=jit, max_tree_depth=3), count, 40, disable_progbar=True)
    chain.run(x, y)
    draws = chain.get_samples()["kernel.base_kernel.lengthscale_prior"]

    grid = torch.linspace(0.1, 0.8, 200)
    normals = dist.MultivariateNormal(0 * y, dense_prior(x, x, grid[:, None, None]) + 0.05 * torch.eye(6))
    weights = (normals.log_prob(y) - 2 * grid**2).softmax(0)
    mean = weights @ grid
    spread = (weights @ (grid - mean) ** 2).sqrt()
    assert draws.shape == (count, 1, 1) and not chain.diagnostics()["divergences"]["chain 0"]
    assert abs(draws.mean() - mean) < 0.4 * spread and 0.7 < draws.std() / spread < 1.3


def test_draws_from_a_prior_stay_within_the_constraint_and_leave_the_model_alone():
    model = exact(lengthscale=priors.NormalPrior(-1.0, 1.0), noise=priors.SmoothedBoxPrior(0.1, 0.2))
    before = {name: value.clone() for name, value in model.state_dict().items()}
    assert all(model.pyro_sample_from_prior().kernel.base_kernel.lengthscale > 0 for _ in range(10))
    assert_close(model.state_dict(), before)
    with pytest.raises(OutOfBoundsError, match="no mass"):
        exact(lengthscale=priors.UniformPrior(-2.0, -1.0)).pyro_sample_from_prior()


@pytest.mark.parametrize("jit", [False, True])
def test_a_failed_factorisation_rejects_the_proposal(jit):
    def program():
        correlation = pyro.sample("correlation", dist.Normal(0.0, 1.0, validate_args=False))
        covariance = torch.eye(2) + correlation * (1 - torch.eye(2))
        pyro.sample("obs", MultivariateNormal(torch.zeros(2), covariance), obs=torch.ones(2))

    _, function, *_ = initialize_model(program, jit_compile=jit)
    energies = [potential_grad(function, {"correlation": torch.tensor(c)})[1] for c in (0.5, 2.0, math.nan, 0.5)]
    assert [bool(energy.isnan()) for energy in energies] == [False, True, True, False]


def test_nan_targets_stop_the_chain():
    x, y = data()
    with pytest.raises(ValueError, match="holds 6 NaN"):
        MCMC(NUTS(program_of(exact())), 2, disable_progbar=True).run(x, y * math.nan)


def test_loaded_samples_predict_as_each_draw_would():
    model, (x, y) = exact(), data()
    for count in (2, 3):  # loading again replaces the draws
        level, length, noise = torch.randn(count), 0.2 + torch.rand(count, 1, 1), 0.1 + torch.rand(count, 1)
        names = "mean.constant_prior", "kernel.base_kernel.lengthscale_prior", "likelihood.noise_prior"
        model.pyro_load_from_samples(dict(zip(names, (level, length, noise), strict=True)))
    gram = dense_prior(x, x, length) + noise[..., None] * torch.eye(6)
    weights = torch.linalg.solve(gram, (y - level[:, None])[..., None])
    for shape in [(3, 4, 1), (4, 1), (2, 1, 4, 1)]:
        new = torch.rand(shape)
        assert_close(model.eval()(new).mean, level[:, None] + (dense_prior(new, x, length) @ weights)[..., 0])
    assert_close(covary.freeze(model)(x / 2)[0], model(x / 2).mean.mean(0))
    with pytest.raises(KeyError, match="noise_prior"):
        model.pyro_load_from_samples({"mean.constant_prior": level})


def test_a_closure_is_sampled_and_loaded_through_its_setter():
    def set_log(kernel, value):
        kernel.initialize(raw_lengthscale=kernel.raw_lengthscale_constraint.inverse_transform(value.exp()))

    kernel = covary.kernels.RBFKernel(ard_num_dims=2)
    kernel.register_prior("log", priors.NormalPrior(0.0, 1.0), lambda k: k.lengthscale.log(), set_log)
    value = torch.tensor([[-1.0, 2.0]], requires_grad=True)
    sampled = pyro.condition(kernel.pyro_sample_from_prior, {"log": value})()
    assert_close(torch.autograd.grad(sampled.lengthscale.sum(), value)[0], value.exp())
    kernel.pyro_load_from_samples({"log": value.expand(3, 1, 2)})
    assert_close(kernel.lengthscale, value.exp().expand(3, 1, 2))
    assert kernel(torch.rand(4, 2)).to_dense().shape == (3, 4, 4)


def test_a_random_module_passes_gradients_to_what_it_is_set_to():
    kernel, value = covary.kernels.RBFKernel(), torch.tensor(2.0, requires_grad=True)
    random = kernel.to_pyro_random_module()
    random.lengthscale = value
    entry = random(torch.tensor([0.0, 1.0])).to_dense()[0, 1]
    assert_close(torch.autograd.grad(entry, value)[0], torch.exp(-0.5 / value**2) / value**3)
    assert kernel.lengthscale.item() == pytest.approx(math.log(2))
