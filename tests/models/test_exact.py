"""Exact GPs in the styles that people write them, against GPyTorch and dense formulas."""

import gpytorch
import pytest
import torch
from support import builders, oracles
from support.builders import FAMILIES, Exact, Moments, data, family, gradients, loss, points, queries
from support.oracles import close

import covary
from covary import settings
from covary.errors import GPInputWarning
from covary.likelihoods import FixedNoiseGaussianLikelihood

every_family = pytest.mark.parametrize("name", FAMILIES)


@every_family
@pytest.mark.parametrize("n", [20, 80])
def test_every_family_matches_gpytorch(name, n, small_blocks, device):
    ours, theirs, query = family(name, n).to(device), family(name, n, gpytorch), queries(name, 9)
    theirs.load_state_dict(ours.state_dict())
    tol = 1e-6 if name in ("every_builtin", "own_kernels") else 1e-8  # GPyTorch's distances, near zero
    with builders.exactly():
        close(gradients(loss(ours), ours.parameters()), gradients(loss(theirs, gpytorch), theirs.parameters()), tol)
        found, expected = ours.eval()(*(x.to(device) for x in query)), theirs.eval()(*query)
        close([found.mean, found.covariance_matrix], [expected.mean, expected.covariance_matrix], tol)
        close(
            found.variance.flatten(-len(found.event_shape)), expected.covariance_matrix.diagonal(dim1=-2, dim2=-1), tol
        )


@every_family
def test_blocks_change_neither_predictions_nor_their_gradients(name, request):
    model, (x, *rest) = family(name).eval(), queries(name, 11)

    def run():
        return gradients(sum(Moments(model)(x.requires_grad_(), *rest)), [x, *model.parameters()])

    whole = run()
    request.getfixturevalue("small_blocks")
    close(run(), whole)


def test_the_regression_tutorial_gives_gpytorch_s_numbers(float32):
    def script(gp, Model):
        torch.manual_seed(0)
        x = torch.linspace(0, 1, 100)
        model = Model(x, torch.sin(x * 6.28) + 0.2 * torch.randn(100))
        optimizer = torch.optim.Adam(model.parameters(), lr=0.1)
        objective = gp.mlls.ExactMarginalLogLikelihood(model.likelihood, model)
        for _ in range(50):
            optimizer.zero_grad()
            (-objective(model(x), model.train_targets)).backward()
            optimizer.step()
        with torch.no_grad(), gp.settings.fast_pred_var():
            prediction = model.likelihood(model.eval()(torch.linspace(0, 1, 51)))
        return [*model.state_dict().values(), *(bound.numpy() for bound in prediction.confidence_region())]

    close(script(covary, Exact), script(gpytorch, builders.PeerExact), 2e-4)


def test_leave_one_out_is_the_mean_of_n_predictions():
    x, y = data(9)
    model, terms = builders.scrambled(Exact(x, y)), []
    for i in range(9):
        rest = torch.arange(9) != i
        mean, variance = oracles.moments(model, x[rest], y[rest], x[i : i + 1])
        terms.append(torch.distributions.Normal(mean, (variance + model.likelihood.noise).sqrt()).log_prob(y[i]))
    found = covary.mlls.LeaveOneOutPseudoLikelihood(model.likelihood, model)(model(x), y)
    close(gradients(found, model.parameters()), gradients(torch.cat(terms).mean(), model.parameters()))


@pytest.mark.parametrize("n", [10, 80])
def test_second_derivatives_transforms_and_repeated_backward_passes_work(n, small_blocks):
    x, y = data(n)
    model, raw = Exact(x, y, builders.kernel("matern_52")), torch.randn(1, 4)
    wrapper = Moments(model)

    def through(function):
        wrapper.forward = function
        return lambda raw: torch.func.functional_call(
            wrapper, {"model.covar_module.base_kernel.raw_lengthscale": raw}, ()
        )

    expected = torch.autograd.functional.hessian(through(lambda: oracles.objective(model, x, y)), raw)
    ours = through(lambda: loss(model))
    close(torch.autograd.functional.hessian(ours, raw), expected)
    close(torch.func.hessian(ours)(raw), expected)
    close(torch.autograd.functional.jacobian(ours, raw, vectorize=True), torch.func.grad(ours)(raw))
    close(torch.func.vmap(ours)(torch.stack([raw, 2 * raw])), torch.stack([ours(raw), ours(2 * raw)]))
    value, parameters = loss(model), list(model.parameters())
    close(torch.autograd.grad(value, parameters, retain_graph=True), torch.autograd.grad(value, parameters))


def test_transforms_work_on_a_first_prediction_and_leave_nothing_behind():
    (x, y), query = data(10), points(3)
    model = Exact(x, y).eval()
    expected = torch.func.jacrev(lambda q: oracles.moments(model, x, y, q))(query)
    close(torch.func.jacrev(Moments(model))(query), expected)
    close(torch.func.jacfwd(Moments(model))(query), expected)
    close(torch.func.vmap(Moments(model))(query[:, None]), Moments(model)(query[:, None]))


@pytest.mark.parametrize("of_inputs", [False, True])
def test_predictions_have_exact_hyperparameter_gradients(of_inputs, small_blocks):
    (x, y), query = data(10), points(9).requires_grad_(of_inputs)
    model = Exact(x, y).eval()
    expected = gradients(sum(oracles.moments(model, x, y, query)), model.parameters())
    for detach in (True, False):
        with settings.detach_test_caches(detach):
            close(gradients(sum(Moments(model)(query)), model.parameters()), expected)


@pytest.mark.parametrize(("inputs", "targets"), [((), ()), ((), (3,)), ((3,), (3,)), ((2, 1), (2, 3))])
def test_a_fantasy_model_is_conditioned_on_all_the_data(inputs, targets):
    (x, y), new_x, new_y, query = data(8), points(*inputs, 2).requires_grad_(), torch.randn(*targets, 2), points(4)
    model = Exact(x, y).eval()
    fantasy = model.get_fantasy_model(new_x, new_y)
    both = torch.cat([x.expand(*inputs, 8, 4), new_x], -2), torch.cat([y.expand(*targets, 8), new_y], -1)
    close(
        gradients(sum(Moments(fantasy)(query)), [new_x]), gradients(sum(oracles.moments(model, *both, query)), [new_x])
    )
    close(Moments(model)(query), oracles.moments(model, x, y, query))


def test_a_fantasy_model_needs_and_uses_known_noise():
    (x, y), noise, query = data(9), 0.1 + torch.rand(9), points(3)
    model = Exact(x[:6], y[:6], None, FixedNoiseGaussianLikelihood(noise[:6])).eval()
    with pytest.raises(RuntimeError, match="noise="):
        model.get_fantasy_model(x[6:], y[6:])
    whole = Exact(x, y, None, FixedNoiseGaussianLikelihood(noise)).eval()
    close(Moments(model.get_fantasy_model(x[6:], y[6:], noise=noise[6:]))(query), Moments(whole)(query))


def test_known_noise_is_not_given_to_test_points_that_are_as_many():
    (x, y), noise, query = data(6), 0.1 + torch.rand(6), points(6)
    model = Exact(x, y, None, FixedNoiseGaussianLikelihood(noise)).eval()
    latent = model(query)
    with pytest.warns(GPInputWarning, match="noise="):
        close(model.likelihood(latent * 1 + 0).variance, latent.variance)
    close(model.likelihood(latent, noise=2 * noise).variance, latent.variance + 2 * noise)
    with pytest.warns(GPInputWarning, match="training data"):
        close(model.likelihood(model(x)).variance, model(x).variance + noise)


def test_gaussian_expectations_match_gpytorch():
    (x, y), found = data(6), []
    for model in (Exact(x, y), builders.PeerExact(x, y)):
        likelihood, prior = model.likelihood, model(x)
        found.append([likelihood.expected_log_prob(y, prior), likelihood.log_marginal(y, prior), likelihood(y).scale])
    close(*found)


def test_the_prior_is_returned_without_data_or_on_request():
    query, model = points(3), Exact(*data(5)).eval()
    expected = oracles.kernel_matrix(model.covar_module, query, query)
    close(Exact(None, None).eval()(query).covariance_matrix, expected)
    close(Exact(*data(0)).eval()(query).covariance_matrix, expected)
    with settings.prior_mode():
        close(model(query).covariance_matrix, expected)


def test_coupling_that_shows_only_outside_the_training_range_is_found():
    class Clipped(Exact):
        def forward(self, x):
            return super().forward(x / x.abs().max().clamp_min(1))

    x, y, query = torch.rand(8, 1), torch.randn(8), torch.tensor([[0.5], [3.0]])
    model = Clipped(x, y).eval()
    cross = oracles.kernel_matrix(model.covar_module, query / 3, x / 3)
    close(model(query).mean, cross @ torch.linalg.solve(oracles.gram(model, x), y))


def test_a_model_uses_the_solver_that_it_is_given():
    class Counting(covary.solvers.Solver):
        calls = 0

        def log_density(self, covariance, residual):
            self.calls += 1
            return oracles.log_density(covariance.to_dense(), residual)

        def condition(self, covariance, residual):
            self.calls += 10
            return covary.solvers.Cholesky().condition(covariance, residual)

    class Model(covary.models.ExactGP):
        def forward(self, x):
            return covary.distributions.MultivariateNormal(x[:, 0], covary.kernels.RBFKernel()(x))

    solver = Counting()
    model = Model(*data(5), covary.likelihoods.GaussianLikelihood(), solver=solver)
    loss(model), model.eval()(points(2)), model(points(3))
    assert solver.calls == 11


def test_blocks_of_an_opaque_model_pass_gradients_to_fantasies_and_through_products(request):
    model, query, new = family("opaque").eval(), points(11).requires_grad_(), [t.requires_grad_() for t in data(2)]

    def run():
        prediction = model.get_fantasy_model(*new)(query)
        return gradients(prediction.mean + prediction.lazy_covariance_matrix @ torch.ones(11), [query, *new])

    whole = run()
    request.getfixturevalue("small_blocks")
    close(run(), whole)


def test_coupling_is_found_in_whole_numbered_inputs(small_blocks):
    class Rescaled(Exact):
        def forward(self, x):
            return super().forward(5 * x / x.max())

    x, y, query = torch.arange(8.0)[:, None], torch.randn(8), torch.linspace(0, 14, 9)[:, None]
    model = Rescaled(x, y).eval()
    cross = oracles.kernel_matrix(model.covar_module, 5 * query / 14, 5 * x / 14)
    close(model(query).mean, cross @ torch.linalg.solve(oracles.gram(model, 5 * x / 7), y))


@pytest.mark.parametrize(("inputs", "targets"), [((), ()), ((), (3,)), ((3,), (3,))])
@pytest.mark.parametrize("n", [10, 300])
def test_fantasies_after_a_prediction_extend_the_factor(inputs, targets, n, monkeypatch):
    (x, y), query = data(n), points(4)
    first = model = Exact(x, y).eval()
    model(query)
    monkeypatch.delattr(covary.solvers.Cholesky, "condition")
    monkeypatch.setattr(covary.solvers.Solver, "condition", None)
    for _ in range(2):
        new_x, new_y = points(*inputs, 2), torch.randn(*targets, 2)
        model = model.get_fantasy_model(new_x, new_y)
        x, y = torch.cat([x.expand(*inputs, -1, 4), new_x], -2), torch.cat([y.expand(*targets, -1), new_y], -1)
        found, (mean, covariance) = model(query), oracles.posterior(first, x, y, query)
        close([found.mean, found.covariance_matrix], [mean, covariance.expand(*targets, 4, 4)])
