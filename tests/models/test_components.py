"""The posterior of each term of a sum of kernels, against dense formulas."""

import pytest
import torch
from support import svgp
from support.builders import Exact
from support.oracles import close, kernel_matrix

import covary
from covary import kernels as k
from covary import solvers
from covary.distributions import MultitaskMultivariateNormal


def series(n=40):
    x = 5 * torch.rand(n, 1)
    return x, x[:, 0] + torch.sin(6 * x[:, 0]) + 0.1 * torch.randn(n)


def scaled(kernel, outputscale):
    return k.ScaleKernel(kernel).initialize(outputscale=outputscale)


def expected_term(term, matrix, residual, x, query):
    cross = term(query, x)
    weights = torch.linalg.solve(matrix, cross.mT).mT
    return weights @ residual, term(query, query) - weights @ cross.mT


def dense(*factors):
    return lambda a, b: torch.stack([kernel_matrix(factor, a, b) for factor in factors]).prod(0)


@pytest.mark.parametrize(
    "solver", [None, solvers.StateSpace(1e-12), solvers.Vecchia(5), solvers.ConjugateGradients()], ids=str
)
@pytest.mark.parametrize("missing", [0, 3])
def test_a_product_is_multiplied_out_under_every_solver(solver, missing):
    (x, y), query = series(), 7 * torch.rand(6, 1) - 1
    trend, season = scaled(k.MaternKernel(2.5).initialize(lengthscale=3), 2.0), k.PeriodicKernel()
    envelope, rest = k.MaternKernel(1.5).initialize(lengthscale=9), scaled(k.MaternKernel(0.5), 0.1)
    model = Exact(x, y.index_fill(0, torch.arange(missing), torch.nan), (trend + season) * envelope + rest).eval()
    model.solver, model.mean_module.constant = solver, 2.0
    with covary.settings.observation_nan_policy("mask"):
        found = covary.components(model, query)
    x, y, inner = x[missing:], y[missing:], "covar_module.kernels.0.kernels"
    terms = {f"{inner}.0.kernels.{i} * {inner}.1": dense(part, envelope) for i, part in enumerate([trend, season])}
    terms["covar_module.kernels.1"] = dense(rest)
    assert list(found) == ["mean", *terms]
    close(found["mean"].mean, torch.full([6], 2.0))
    matrix = sum(term(x, x) for term in terms.values()) + model.likelihood.noise * torch.eye(len(x))
    for name, term in terms.items():
        mean, covariance = expected_term(term, matrix, y - 2, x, query)
        tolerance = 1e-3 if isinstance(solver, solvers.ConjugateGradients) else 1e-7
        close((found[name].mean, found[name].variance), (mean, covariance.diagonal()), tolerance)
        close(found[name].covariance_matrix, covariance, tolerance)


def test_the_means_add_up_in_a_batch(default_dtype):
    (x, y), query, batch = series(), torch.rand(4, 1), {"batch_shape": [2]}
    covar = k.ScaleKernel(k.MaternKernel(**batch) + k.MaternKernel(0.5) + k.ConstantKernel(), **batch)
    covar.outputscale = torch.tensor([1.0, 3.0])
    for solver in None, solvers.StateSpace():
        model = Exact(x, torch.stack([y, -y]), covar, batch=[2]).eval()
        model.solver = solver
        found = covary.components(model, query)
        assert list(found)[1:] == [f"covar_module.base_kernel.kernels.{i}" for i in range(3)]
        assert {(each.variance.shape, each.mean.dtype) for each in found.values()} == {((2, 4), default_dtype)}
        close(sum(each.mean for each in found.values()), model(query).mean, 1e-4)


def test_inducing_points_pin_down_the_sum(set_sizes):
    set_sizes(DENSE_GRADIENT_POINTS=4)
    (x, y), query, z = series(), 5 * torch.rand(6, 1), torch.linspace(0, 5, 7)[:, None]
    parts, likelihood = [k.MaternKernel(), scaled(k.MaternKernel(0.5), 0.3)], covary.likelihoods.GaussianLikelihood()
    model = Exact(x, y, k.InducingPointKernel(parts[0] + parts[1], z, likelihood), likelihood).eval()
    _, *found = covary.components(model, query).values()
    close(sum(each.mean for each in found), model(query).mean)
    whole = dense(model.covar_module.base_kernel)
    to_data = torch.linalg.solve(whole(z, z), whole(z, x))
    approximate = whole(x, z) @ to_data
    matrix = approximate + (whole(x, x) - approximate + likelihood.noise).diagonal().diag()
    for each, part in zip(found, parts, strict=True):
        cross = dense(part)(query, z) @ to_data
        close(each.covariance_matrix, dense(part)(query, query) - cross @ matrix.inverse() @ cross.T, 1e-5)


def test_a_variational_term_follows_from_the_inducing_values():
    model, query = svgp.stirred("Cholesky", "Unwhitened", jitter_val=1e-10), torch.rand(5, 2)
    model.kernel = model.kernel + k.RBFKernel()
    _, *found = covary.components(model.eval(), query).values()
    z, q = model.variational_strategy.inducing_points, model.variational_strategy.variational_distribution
    prior = dense(model.kernel)(z, z)
    for each, part in zip(found, model.kernel.kernels, strict=True):
        weights = dense(part)(query, z) @ prior.inverse()
        close(each.mean, weights @ (q.mean - model.mean.constant), 1e-6)
        change = weights @ (q.covariance_matrix - prior) @ weights.T
        close(each.covariance_matrix, dense(part)(query, query) + change, 1e-6)


def test_each_task_has_each_term():
    class Tasks(Exact):
        def forward(self, x):
            return MultitaskMultivariateNormal(x.new_zeros(*x.shape[:-1], 2), self.covar_module(x))

    (x, y), query = series(), torch.rand(4, 1)
    covar = k.MultitaskKernel(k.RBFKernel() + k.PeriodicKernel(), 2)
    model = Tasks(x, torch.stack([y, y.sin()], -1), covar, covary.likelihoods.MultitaskGaussianLikelihood(2)).eval()
    found = covary.components(model, query)
    assert [each.variance.shape for each in found.values()] == [(4, 2)] * 3
    close(sum(each.mean for each in found.values()), model(query).mean)


def test_what_cannot_be_split_is_refused():
    class Shifted(Exact):
        def __call__(self, x):
            return super().__call__(x - 1)

    class Evaluated(Exact):
        def forward(self, x):
            return covary.distributions.MultivariateNormal(self.mean_module(x), self.covar_module(x).to_dense())

    for kind, words in (Shifted, "a __call__ of its own"), (Evaluated, "evaluates its covariance"):
        with pytest.raises(NotImplementedError, match=words):
            covary.components(kind(*series()).eval(), torch.rand(3, 1))
    with pytest.raises(RuntimeError, match="training mode"):
        covary.components(Exact(*series()), torch.rand(3, 1))
    with pytest.raises(covary.errors.ShapeError, match="features"):
        covary.components(Exact(*series()).eval(), torch.rand(3, 2))
