"""A few points' joint posterior, which is one fused node, against the textbook formula."""

import copy
import math

import pytest
import torch
from support import builders, oracles
from support.oracles import close

import covary
from covary import kernels
from covary.covariance import reduced
from covary.posterior.fused import Evaluated


class Deep(covary.models.ExactGP):
    def __init__(self, nu, width, batch):
        x = torch.rand(17, 3)
        super().__init__(x, x.sum(-1).sin(), covary.likelihoods.GaussianLikelihood())
        self.nu, self.net, self.mean = nu, torch.nn.Linear(3, width), covary.means.LinearMean(3)
        base = (
            kernels.RBFKernel() if nu == math.inf else kernels.MaternKernel(nu, ard_num_dims=width, batch_shape=batch)
        )
        self.kernel = kernels.ScaleKernel(base, batch_shape=batch)
        for parameter in self.parameters():
            parameter.data.add_(0.3 * torch.randn_like(parameter))

    def forward(self, x):
        return covary.distributions.MultivariateNormal(self.mean(x), self.kernel(self.net(x).tanh()))

    def textbook(self, z):
        def k(a, b):
            a, b = (self.net(side).tanh() / self.kernel.base_kernel.lengthscale for side in (a, b))
            r2 = (a.unsqueeze(-2) - b.unsqueeze(-3)).square().sum(-1)
            s = (2 * min(self.nu, 3) * r2).clamp_min(1e-40).sqrt()
            factor = {0.5: 1, 1.5: 1 + s, 2.5: 1 + s + s * s / 3}.get(self.nu)
            value = (-r2 / 2).exp() if factor is None else factor * (-s).exp()
            return self.kernel.outputscale[..., None, None] * value

        (x,), y = self.train_inputs, self.train_targets
        gain = k(z, x) @ torch.linalg.inv(k(x, x) + self.likelihood.noise * torch.eye(len(x)))
        return self.mean(z) + gain @ (y - self.mean(x)), k(z, z) - gain @ k(x, z)


@pytest.mark.parametrize("q", [1, 3])
@pytest.mark.parametrize(("nu", "width", "batch"), [(0.5, 3, ()), (1.5, 2, (2,)), (2.5, 3, (2,)), (math.inf, 4, ())])
def test_values_and_every_gradient_are_those_of_the_formula(nu, width, batch, q):
    model, z, weights = Deep(nu, width, batch).eval(), torch.rand(4, 1, q, 3).requires_grad_(), torch.randn(q, q)

    def score(mean, covariance, variance):
        return mean.sin().sum() + (covariance * weights).sum() + variance.log().sum()

    for tensors in [z], [z, *model.parameters()]:
        found, (mean, covariance) = model(z), model.textbook(z)
        assert type(found.lazy_covariance) is Evaluated
        ours = score(found.mean, found.covariance_matrix, found.variance)
        theirs = score(mean, covariance, covariance.diagonal(0, -2, -1))
        close(builders.gradients(ours, tensors), builders.gradients(theirs, tensors), 1e-7)


def test_a_forward_may_choose_its_outputscale_by_its_inputs():
    class Louder(builders.Exact):
        def forward(self, x):
            covariance = self.covar_module(x)
            return covary.distributions.MultivariateNormal(self.mean_module(x), covariance * (1 + 3 * (x.min() > 50)))

    model = Louder(*builders.data(9)).eval()
    model(builders.points(2))
    close(model(builders.points(2) + 100).variance, 4 * model.covar_module.outputscale.expand(2))


def test_a_floored_variance_follows_the_outputscale_and_so_does_its_gradient():
    x = torch.tensor([[0.0], [40.0]])
    likelihood = covary.likelihoods.GaussianLikelihood(noise_constraint=covary.constraints.GreaterThan(0.0))
    model = builders.Exact(x, torch.ones(2), None, likelihood.initialize(noise=1e-15)).eval()
    scale, floor = model.covar_module, 1e-13
    found, expected = model(x[:1]).variance.log(), (floor * scale.outputscale).log().view(1)
    close(builders.gradients(found, [scale.raw_outputscale]), builders.gradients(expected, [scale.raw_outputscale]))


@pytest.mark.parametrize("noise", [0.1, 2e-4])
def test_a_float32_model_has_the_gradients_of_its_float64_copy(noise, float32):
    model, z = builders.Exact(*builders.data(40)).eval(), builders.points(3).requires_grad_()
    model.likelihood.noise = noise
    found, expected = (
        builders.gradients(sum(builders.Moments(each)(z.to(each.train_targets))), [z, *each.parameters()])
        for each in (model, copy.deepcopy(model).double())
    )
    for ours, theirs in zip(found, expected, strict=True):
        torch.testing.assert_close(ours.double(), theirs.double(), atol=1e-3, rtol=1e-2)


@pytest.mark.parametrize("threads", [1, 3])
def test_many_variances_are_right_when_threads_share_the_rows(threads, set_sizes, monkeypatch):
    set_sizes(OPENBLAS_MIN_PRODUCTS=1, MIN_WHITENER_PANEL=8, FUSED_MAX_POINTS=0)
    monkeypatch.setattr(reduced, "thread_count", lambda: threads)
    (x, y), z = builders.data(30), builders.points(11)
    model = builders.Exact(x, y).eval()
    close(builders.Moments(model)(z), oracles.moments(model, x, y, z))
