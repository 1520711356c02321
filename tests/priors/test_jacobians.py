"""Under Pyro, a hyperparameter has the distribution that its prior names."""

import math

import pyro
import pytest
import torch
from pyro.infer.mcmc.util import initialize_model
from support.oracles import close
from torch import distributions as T

import covary
from covary import priors
from covary.constraints import Interval

pytestmark = pytest.mark.filterwarnings(
    "ignore::UserWarning", "ignore::RuntimeWarning", "ignore::torch.jit.TracerWarning"
)

# Each with the distribution of its value.
TRANSFORMED = {
    "log": (lambda: priors.NormalPrior(0.2, 0.5, transform=torch.log), lambda: T.LogNormal(0.2, 0.5)),
    "falling": (lambda: priors.GammaPrior(4.0, 2.0, transform=torch.reciprocal), lambda: T.InverseGamma(4.0, 2.0)),
    "square": (lambda: priors.LogNormalPrior(0.4, 0.6, transform=torch.square), lambda: T.LogNormal(0.2, 0.3)),
    "bounded": (lambda: priors.UniformPrior(3.0, 5.0, transform=lambda x: 2 * x + 1), lambda: T.Uniform(1.0, 2.0)),
    "half": (lambda: priors.GammaPrior(1.0, 6.0, transform=torch.log), lambda: T.Pareto(1.0, 6.0)),
}


def through_a_module(prior, **options):
    kernel = covary.kernels.RBFKernel(lengthscale_prior=prior, **options)
    return lambda: kernel.pyro_sample_from_prior().lengthscale


def directly(prior):
    return lambda: pyro.sample("site", prior)


def potential_of(program, **options):
    """The log density that NUTS sees, its map from coordinates to values, and a start."""
    start, potential, transforms, _ = initialize_model(program, **options)
    ((name, z),) = start.items()
    return lambda z: -potential({name: z}), transforms[name].inv, z.detach()


def assert_density(program, expected, free=torch.flatten, **options):
    """``expected`` is a density over the ``free`` entries of the value."""
    density, value_at, start = potential_of(program, **options)
    for _ in range(3):
        z = torch.randn_like(start).requires_grad_()
        jacobian = torch.autograd.functional.jacobian(lambda z: free(value_at(z)), z, create_graph=True)
        sides = density(z), expected(value_at(z)).sum() + jacobian.reshape(z.numel(), -1).slogdet().logabsdet
        close(*[(side, torch.autograd.grad(side, z)) for side in sides], 1e-6)


@pytest.mark.parametrize("route", [through_a_module, directly])
@pytest.mark.parametrize("name", TRANSFORMED)
def test_nuts_sees_the_density_of_the_value(name, route):
    prior, expected = (build() for build in TRANSFORMED[name])
    assert_density(route(prior), expected.log_prob)


@pytest.mark.parametrize("route", [through_a_module, directly])
def test_a_compiled_potential_has_the_jacobian_too(route):
    prior, expected = (build() for build in TRANSFORMED["falling"])
    assert_density(route(prior), expected.log_prob, jit_compile=True, skip_jit_warnings=True)


def test_a_prior_over_vectors_has_a_jacobian_for_each_entry():
    mean, covariance = torch.zeros(2), torch.eye(2) + 1
    program = through_a_module(priors.MultivariateNormalPrior(mean, covariance, transform=torch.log), ard_num_dims=2)
    assert_density(
        program, T.TransformedDistribution(T.MultivariateNormal(mean, covariance), T.ExpTransform()).log_prob
    )


@pytest.mark.parametrize("route", [through_a_module, directly])
@pytest.mark.parametrize("name", TRANSFORMED)
def test_draws_are_of_the_value(name, route):
    prior, expected = (build() for build in TRANSFORMED[name])
    with pyro.plate("draws", 4000, dim=-3):
        draws = route(prior)().flatten()
    levels = torch.tensor([0.1, 0.5, 0.9])
    close(draws.quantile(levels), expected.sample([40_000]).quantile(levels), 0.05)


def test_a_transformed_prior_is_cut_to_the_constraint():
    prior, expected = (build() for build in TRANSFORMED["log"])
    program = through_a_module(prior, lengthscale_constraint=Interval(1.0, 1.5))
    assert_density(program, expected.log_prob)
    with pyro.plate("draws", 100, dim=-3):
        assert ((program() - 1.25).abs() < 0.25).all()


def test_a_prior_of_the_user_s_own_may_declare_its_support():
    class Decaying(priors.Prior):
        support, arg_constraints = T.constraints.positive, {}

        def __init__(self):
            T.Distribution.__init__(self, validate_args=False)
            self._transform = torch.log

        def log_prob(self, x):
            return -self.transform(x)

        def sample(self, sample_shape=()):
            return torch.empty(self.shape(sample_shape)).exponential_()

    assert_density(through_a_module(Decaying()), T.Pareto(1.0, 1.0).log_prob)


def test_sample_from_prior_sets_the_value_and_not_its_transform():
    kernel = covary.kernels.RBFKernel(lengthscale_prior=priors.NormalPrior(-3.0, 1e-4, transform=torch.log))
    kernel.sample_from_prior("lengthscale_prior")
    assert kernel.lengthscale.item() == pytest.approx(math.exp(-3), rel=1e-2)


@pytest.mark.parametrize("transform", [torch.sin, lambda x: x.sum(-1), lambda x: x.cumsum(-1)])
def test_a_transform_without_an_elementwise_inverse_is_refused(transform):
    with pytest.raises(ValueError, match="elementwise and monotonic"):
        through_a_module(priors.NormalPrior(0.0, 1.0, transform=transform), ard_num_dims=2)()


def holding_a_matrix(prior):
    module = covary.Module()
    module.matrix = torch.nn.Parameter(torch.eye(prior.n))
    module.register_prior("prior", prior, "matrix")
    return lambda: module.pyro_sample_from_prior().matrix


@pytest.mark.parametrize("route", [holding_a_matrix, directly])
@pytest.mark.parametrize("size", [2, 4])
def test_nuts_sees_the_lkj_density_of_a_correlation_matrix(size, route):
    rows, columns = torch.tril_indices(size, size, -1)
    expected = pyro.distributions.LKJ(size, torch.tensor(2.5)).log_prob
    assert_density(route(priors.LKJPrior(size, 2.5)), expected, lambda matrix: matrix[rows, columns])


@pytest.mark.parametrize("route", [holding_a_matrix, directly])
@pytest.mark.parametrize("name", ["plain", "log", "bounded"])
def test_nuts_sees_lkj_correlations_and_the_prior_of_each_deviation(name, route):
    builders = TRANSFORMED.get(name, (lambda: priors.GammaPrior(3.0, 2.0), lambda: T.Gamma(3.0, 2.0)))
    (prior, expected), (rows, columns) = (build() for build in builders), torch.tril_indices(3, 3, -1)

    def parts(matrix):
        deviations = matrix.diagonal().sqrt()
        return matrix / deviations.outer(deviations), deviations

    def density(matrix):
        correlations, deviations = parts(matrix)
        return pyro.distributions.LKJ(3, torch.tensor(2.0)).log_prob(correlations) + expected.log_prob(deviations).sum()

    program = route(priors.LKJCovariancePrior(3, 2.0, prior))
    assert_density(program, density, lambda matrix: torch.cat([parts(matrix)[0][rows, columns], parts(matrix)[1]]))


def under_a_guide_of_one_point(distribution, value):
    """The ELBO, which is the model's log density at the point."""

    def guide():
        pyro.sample("site", pyro.distributions.Delta(value, event_dim=value.dim()))

    return -pyro.infer.Trace_ELBO().differentiable_loss(directly(distribution), guide)


@pytest.mark.parametrize("name", TRANSFORMED)
def test_a_hand_written_guide_sees_the_density_of_the_value(name):
    (prior, expected), values = (build() for build in TRANSFORMED[name]), torch.tensor([1.2, 1.7], requires_grad=True)
    for site, value in ((prior, values[0]), (prior.expand([2]).mask(torch.ones(2) > 0).to_event(1), values)):
        sides = under_a_guide_of_one_point(site, value), expected.log_prob(value).sum()
        close(*[(side, torch.autograd.grad(side + value.sum(), values, retain_graph=True)) for side in sides], 1e-8)


def test_a_hand_written_guide_sees_the_lkj_density():
    expected = pyro.distributions.LKJ(3, torch.tensor(2.5))
    matrix = expected.sample()
    close(under_a_guide_of_one_point(priors.LKJPrior(3, 2.5), matrix), expected.log_prob(matrix), 1e-8)


@pytest.mark.parametrize("guide", ["AutoNormal", "AutoMultivariateNormal", "AutoNormalMessenger", "AutoDelta"])
def test_an_automatic_guide_counts_the_jacobian_once(guide):
    prior, losses = TRANSFORMED["log"][0](), []
    for site in (prior, pyro.distributions.LogNormal(0.2, 0.5)):
        with pyro.get_param_store().scope():
            program, start = directly(site), pyro.infer.autoguide.init_to_value(values={"site": torch.tensor(2.0)})
            automatic = getattr(pyro.infer.autoguide, guide)(program, init_loc_fn=start)
            automatic()
            torch.manual_seed(0)
            losses.append(pyro.infer.Trace_ELBO().loss(program, automatic))
    assert losses[0] == pytest.approx(losses[1], abs=1e-6)
