"""The closed-form gradients of SVGP and SGPR, against dense formulas and plain autograd."""

import copy

import pytest
import torch

import covary
from covary import kernels
from covary.solvers.low_rank import collapsed
from covary.variational import marginals

KERNELS = {
    "rbf": lambda: kernels.ScaleKernel(kernels.RBFKernel(ard_num_dims=3)),
    "rough": lambda: kernels.MaternKernel(0.5),
    "mixed": lambda: kernels.ScaleKernel(kernels.MaternKernel(2.5) * kernels.RQKernel()) + kernels.LinearKernel(),
}


@pytest.fixture(autouse=True)
def several_panels_and_strips(set_sizes):
    torch.manual_seed(0)
    set_sizes(PRODUCT_PANEL=8, CPU_TILE_ENTRIES=1)


class Collapsed(covary.models.ExactGP):
    def __init__(self, x, y, z, kernel, likelihood):
        super().__init__(x, y, likelihood)
        self.mean, self.kernel = covary.means.ConstantMean(), kernels.InducingPointKernel(kernel, z, likelihood)

    def forward(self, x):
        return covary.distributions.MultivariateNormal(self.mean(x), self.kernel(x))

    def loss(self, x, y):
        return covary.ExactMarginalLogLikelihood(self.likelihood, self)(self(x), y)


class Variational(covary.models.ApproximateGP):
    def __init__(self, x, y, z, kernel, likelihood):
        q = covary.variational.CholeskyVariationalDistribution(len(z))
        super().__init__(covary.variational.VariationalStrategy(self, z, q, jitter_val=1e-4))
        self.mean, self.kernel, self.likelihood = covary.means.ConstantMean(), kernel, likelihood
        self.variational_strategy.variational_params_initialized.fill_(1)
        for parameter in q.parameters():
            parameter.data += 0.1 * torch.randn_like(parameter)

    forward = Collapsed.forward

    def loss(self, x, y):
        return covary.mlls.VariationalELBO(self.likelihood, self, 1000)(self(x), y)


def built(family, kernel="rbf", known_noise=False):
    x, likelihoods = 3 * torch.rand(300, 3, dtype=torch.float64), covary.likelihoods
    y, noise = x.sin().sum(-1), 0.1 + torch.rand_like(x[:, 0])
    likelihood = likelihoods.FixedNoiseGaussianLikelihood(noise) if known_noise else likelihoods.GaussianLikelihood()
    return family(x, y, 3 * torch.rand_like(x[:20]), KERNELS[kernel](), likelihood).double(), x, y


def switch_off(monkeypatch):
    monkeypatch.setattr(collapsed, "log_density", lambda *_: None)
    monkeypatch.setattr(marginals, "applies", lambda *_: False)


def gradients(value, model, **options):
    return [value, *torch.autograd.grad(value, list(model.parameters()), materialize_grads=True, **options)]


@pytest.mark.parametrize("family", [Collapsed, Variational])
@pytest.mark.parametrize(("kernel", "known_noise"), [("rbf", False), ("rough", True), ("mixed", False)])
def test_first_repeated_and_second_derivatives_are_those_of_autograd(family, kernel, known_noise, monkeypatch):
    model, x, y = built(family, kernel, known_noise)

    def derivatives():
        loss = model.loss(x, y)
        first, again = (gradients(loss, model, retain_graph=True) for _ in range(2))
        size = sum(gradient.square().sum() for gradient in gradients(loss, model, create_graph=True))
        return first, again, gradients(size, model)

    quick = derivatives()
    switch_off(monkeypatch)
    torch.testing.assert_close(quick, derivatives(), atol=1e-9, rtol=1e-7)


@pytest.mark.parametrize("weight", [0, 1])
def test_a_sparse_density_and_any_use_of_its_variances_follow_the_dense_formula(weight):
    model, x, y = built(Collapsed)
    prior, weights = model(x), weight * torch.randn_like(y)
    found = model.likelihood(prior).log_prob(y) + prior.variance @ weights
    base, z = model.kernel.base_kernel, model.kernel.inducing_points
    q = base(x, z).to_dense() @ torch.linalg.solve(base(z).to_dense(), base(z, x).to_dense())
    dense = torch.distributions.MultivariateNormal(model.mean(x), q + model.likelihood.noise * torch.eye(len(x)))
    torch.testing.assert_close(gradients(found, model), gradients(dense.log_prob(y) + q.diagonal() @ weights, model))


def test_the_joint_covariance_of_a_training_call_is_still_there(monkeypatch):
    model, x, y = built(Variational)

    def read():
        covariance = model(x).lazy_covariance_matrix
        return gradients(y @ covariance.to_dense() @ y + (covariance @ y).sum() + covariance[:5, 3:9].sum(), model)

    quick = read()
    switch_off(monkeypatch)
    torch.testing.assert_close(quick, read())


@pytest.mark.parametrize("family", [Collapsed, Variational])
@pytest.mark.parametrize("lengthscale", [1.0, 5.0])
def test_float32_stays_near_float64_with_little_noise_and_an_ill_conditioned_kzz(family, lengthscale):
    model, x, y = built(family)
    next(part for part in model.modules() if isinstance(part, kernels.RBFKernel)).lengthscale = lengthscale
    model.likelihood.noise = 1e-3
    narrow, x, y = copy.deepcopy(model.float()), x.float(), y.float()
    if family is Collapsed:
        narrow.set_train_data(x, y)
        model.set_train_data(x.double(), y.double(), strict=False)
    expected = gradients(model.double().loss(x.double(), y.double()), model)
    for found, exact in zip(gradients(narrow.loss(x, y), narrow), expected, strict=True):
        assert (found - exact).norm() < 1e-2 * exact.norm()


@pytest.mark.parametrize("panel", [8, 96])
def test_a_variational_step_runs_under_autocast(panel, set_sizes):
    set_sizes(PRODUCT_PANEL=panel)
    model, x, y = built(Variational, "rough")
    expected = gradients(model.loss(x, y), model)
    with torch.autocast("cpu"):
        loss = model.float().loss(x.float(), y.float())
    for found, exact in zip(gradients(loss, model), expected, strict=True):
        torch.testing.assert_close(found.double(), exact, atol=0.05 * exact.abs().max().item(), rtol=0)


def test_the_objective_uses_a_divergence_that_is_set_on_the_strategy():
    model, x, y = built(Variational)
    strategy, loss = model.variational_strategy, model.loss(x, y)
    divergence = strategy.kl_divergence()
    strategy.kl_divergence = lambda: 3 * divergence
    torch.testing.assert_close(model.loss(x, y), loss - 2 * divergence / 1000)
