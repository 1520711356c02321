"""Deep GPs and DSPPs, against GPyTorch and against layers composed by hand."""

import copy
import io
import math

import gpytorch
import pytest
import torch
from support import deep_models
from support.builders import exactly, scrambled
from support.second_device import second_device
from torch.testing import assert_close

import covary
from covary.errors import ShapeError
from covary.models.deep_gps import DeepGP, DeepGPLayer, DeepLikelihood
from covary.models.serving import serving

KINDS = {
    "deep": {"hidden": (2, 3)},
    "tasks": {"tasks": 2},
    "skip": {"skip": True},
    "dspp": {"dspp": True, "q": "MeanField"},
    "dspp_tasks": {"dspp": True, "tasks": 3},
}


def trained(**options):
    model = deep_models.deep(**options)
    model(torch.randn(2, 3))
    return scrambled(model)


def data(tasks=None, **_):
    return torch.randn(5, 3), torch.randn(5, *[tasks] * bool(tasks))


def seeded(function, *inputs):
    torch.manual_seed(1)
    return function(*inputs)


@pytest.mark.parametrize("options", KINDS.values(), ids=KINDS)
def test_a_seed_gives_gpytorch_s_parameters_objective_gradient_and_prediction(options):
    x, y = data(**options)
    ours, theirs = (seeded(lambda gp: deep_models.deep(gp, **options), gp) for gp in (covary, gpytorch))
    assert_close(seeded(ours, x).mean, seeded(theirs, x).mean)
    ours.load_state_dict(scrambled(theirs).state_dict(), strict=True)
    theirs.load_state_dict(ours.state_dict(), strict=True)

    def results(model, gp):
        output = seeded(model.train(), x)
        value = deep_models.objective(model, 20, gp)(output, y)
        value.backward()
        gradients = {name: p.grad for name, p in model.named_parameters()}
        with torch.no_grad():
            latent = seeded(model.eval(), x)
            observed, scores = model.likelihood(latent), model.likelihood.log_marginal(y, latent)
            by_point = observed.to_data_independent_dist().variance
            return value, gradients, output.variance, scores, observed.mean, observed.covariance_matrix, by_point

    with exactly():
        assert_close(results(ours, covary), results(theirs, gpytorch))


def test_samples_share_one_factorisation_and_keep_their_own_covariances(monkeypatch):
    layer, samples, shapes = trained().hidden[0], torch.randn(4, 7, 5, 3), []
    layer(samples, are_samples=True)
    factorise = torch.linalg.cholesky_ex
    monkeypatch.setattr(torch.linalg, "cholesky_ex", lambda matrix: (shapes.append(matrix.shape), factorise(matrix))[1])
    layer(samples[:, 0], are_samples=True)
    assert shapes == [(2, 6, 6)]
    together, alone = layer(samples, are_samples=True), layer(samples[2, 1])[0]
    assert_close((together.mean[2, 1], together.covariance_matrix[2, 1]), (alone.mean, alone.covariance_matrix))
    assert_close(together[2, 1, :3, 0].covariance_matrix, alone.covariance_matrix[:3, :3])


def test_samples_stay_apart_in_a_layer_whose_rows_influence_each_other():
    layer, samples = trained().last, torch.randn(4, 5, 2)
    layer._covary_folds, forward = None, layer.forward
    layer.forward = lambda x: forward(x / x.norm(dim=-2, keepdim=True))
    assert_close(layer(samples, are_samples=True).mean[2], layer(samples[2]).mean[0])


def test_a_prior_is_paid_in_full_when_there_are_as_many_samples_as_outputs():
    model, (x, y) = trained(), data()
    objective, kernel = deep_models.objective(model, 20), model.hidden[0].covar_module
    with covary.settings.num_likelihood_samples(2):
        before = objective(seeded(model, x), y)
        kernel.register_prior("prior", covary.priors.NormalPrior(0.0, 1.0), "outputscale")
        after = objective(seeded(model, x), y)
    assert_close(after - before, torch.distributions.Normal(0.0, 1.0).log_prob(kernel.outputscale).sum() / 20)


def test_a_deep_likelihood_averages_over_the_samples():
    model, (x, y) = trained(), data()
    output, old = model(x), covary.mlls.VariationalELBO(DeepLikelihood(model.likelihood), model, 20)
    assert_close(old(output, y), deep_models.objective(model, 20)(output, y))
    assert_close(old.likelihood(output).variance, output.variance + model.likelihood.noise)


def test_mistakes_are_named():
    model, dspp, (x, _) = trained(), trained(dspp=True), data()
    with pytest.raises(ShapeError, match="input_dims=3"):
        model(x[:, :2])
    with pytest.raises(ValueError, match="needs a DSPP"):
        covary.mlls.DeepPredictiveLogLikelihood(model.likelihood, model, 5)
    dspp.hidden[0].num_quad_sites = 3
    with pytest.raises(ShapeError, match="same num_quad_sites"):
        dspp(x)


@pytest.mark.parametrize("kind", ["skip", "dspp_tasks"])
def test_a_model_trains_on_another_device_and_in_mixed_precision(kind):
    model, (x, y) = trained(**KINDS[kind]).float(), data(**KINDS[kind])
    expected = seeded(model, x).mean
    assert expected.dtype == torch.float64
    with second_device() as device:
        moved = copy.deepcopy(model).to(device)
        output = seeded(moved, x.to(device))
        deep_models.objective(moved, 20)(output, y.to(device)).backward()
        assert_close(output.mean.cpu(), expected)


# Freezing and exporting.


def mixture(weights, means, variances):
    mean = torch.tensordot(weights, means, 1)
    return mean, torch.tensordot(weights, variances + means**2, 1) - mean**2


@pytest.mark.parametrize("kind", ["dspp", "dspp_tasks"])
def test_a_frozen_dspp_gives_its_mixture_s_moments(kind):
    model, x = trained(**KINDS[kind]).eval(), torch.randn(7, 3)
    observed = model.likelihood(model(x))
    expected = mixture(model.quad_weights.exp(), observed.mean, observed.variance)
    assert_close(covary.freeze(model, likelihood=model.likelihood)(x), expected)
    assert_close(covary.freeze(model, variance=False)(x), expected[0])


@pytest.mark.parametrize(("kind", "classify"), [("deep", True), ("tasks", False)])
def test_a_frozen_deep_gp_agrees_with_sampling_and_leaves_the_generator_alone(kind, classify):
    model, x = trained(**KINDS[kind]).eval(), torch.randn(4, 3)
    likelihood = covary.likelihoods.BernoulliLikelihood() if classify else model.likelihood
    with covary.settings.num_likelihood_samples(2000), torch.no_grad():
        observed = likelihood(model(x))
    state = torch.get_rng_state()
    with covary.settings.num_likelihood_samples(200):
        predictor = covary.freeze(model, likelihood=likelihood)
    expected = mixture(torch.full((2000,), 1 / 2000), observed.mean, observed.variance)
    assert_close(predictor(x), expected, atol=0.03, rtol=0)
    assert_close(predictor(x.repeat(20, 1))[0][5], predictor(x)[0][1])
    assert torch.equal(state, torch.get_rng_state())


def test_no_two_layers_share_base_samples():
    class Difference(DeepGP):
        def __init__(self, model):
            super().__init__()
            self.last, self.first = model.last, model.hidden[0]

        def forward(self, x):
            hidden = self.first(x)
            self.gap = ((hidden.rsample() - hidden.rsample()) / hidden.stddev).std(0)
            return self.last(hidden)

    with covary.settings.num_likelihood_samples(200):
        predictor = covary.freeze(Difference(trained()))
    inputs, _ = serving(predictor._pipeline.members[0].model).example_data()
    assert inputs[0].shape == (6, 3)  # although the last layer was made first
    predictor(torch.randn(70, 3))
    assert_close(predictor._pipeline.members[0].model.gap, torch.full((70, 2), math.sqrt(2)), atol=0.15, rtol=0)


def test_a_model_exports_without_an_example(tmp_path):
    model = trained(skip=True, tasks=2)
    state = torch.get_rng_state()
    report = covary.export(model, tmp_path / "model.pt", likelihood=model.likelihood)
    assert report.inputs == {"x": ("n", 3)} and report.max_error < 1e-9
    assert torch.equal(state, torch.get_rng_state())


def test_a_user_s_own_trace_is_the_frozen_model():
    class Wrapper(torch.nn.Module):
        def __init__(self, model):
            super().__init__()
            self.model = model

        def forward(self, x):
            output = self.model.likelihood(self.model(x))
            return output.mean.mean(0)

    model, x = trained(tasks=2, skip=True).eval(), torch.randn(9, 3)
    with covary.settings.num_likelihood_samples(32):  # what freezing takes by default
        traced = torch.jit.trace(Wrapper(model), x[:3], check_trace=False)
    assert_close(traced(x), covary.freeze(model)(x)[0])


class Layer(DeepGPLayer):
    def __init__(self, input_dims):
        q = covary.variational.CholeskyVariationalDistribution(4)
        super().__init__(covary.variational.VariationalStrategy(self, torch.randn(4, input_dims), q), input_dims, None)
        self.kernel = covary.kernels.RBFKernel()

    def forward(self, x):
        return covary.distributions.MultivariateNormal(x.sum(-1), self.kernel(x))


class AfterNetwork(DeepGP):
    def __init__(self):
        super().__init__()
        self.layers = torch.nn.Sequential(torch.nn.Linear(5, 2), Layer(2), Layer(1))

    def forward(self, x):
        return self.layers(x)


def test_a_model_with_a_network_pickles_follows_its_parameters_and_asks_for_an_example(tmp_path):
    model, x, file = AfterNetwork(), torch.randn(3, 5), io.BytesIO()
    model(x)
    before = seeded(model.eval(), x).mean
    torch.save(model, file)
    file.seek(0)
    assert_close(seeded(torch.load(file, weights_only=False), x).mean, before)
    assert_close(seeded(scrambled(model), x).mean, seeded(copy.deepcopy(model).train(), x).mean)
    with pytest.raises(ValueError, match="example="):
        covary.export(model, tmp_path / "model.pt")
    covary.export(model, tmp_path / "model.pt", example=x)


# Fitting.


@pytest.mark.parametrize("dspp", [False, True])
def test_fit_learns_a_step(dspp):
    x, test = torch.linspace(-2, 2, 60), torch.tensor([-1.5, -0.7, -0.3, 0.3, 0.7, 1.5])
    model = deep_models.deep(dspp=dspp, width=1, hidden=(1,), inducing=10)
    with covary.settings.num_likelihood_samples(3):
        covary.fit(model, x, 50 + 10 * x.sign() + 0.3 * torch.randn(60), max_iterations=70)
    assert not model.training
    assert_close(covary.freeze(model)(test)[0], 50 + 10 * test.sign(), atol=2, rtol=0)


@pytest.mark.parametrize("options", [{"tasks": 2, "q": "Natural"}, {"skip": True, "q": "Delta"}])
def test_fit_takes_minibatches_of_any_deep_gp(options):
    model, x = deep_models.deep(**options), torch.randn(30, 3)
    y = x[:, :2] if "tasks" in options else x[:, 0]
    objective = covary.mlls.VariationalELBO(model.likelihood, model, 30)
    start = covary.fit(model, x, y, objective=objective, max_iterations=1)
    assert start.objective == pytest.approx(objective(model(x), y).mean().item(), rel=0.2)
    covary.fit(model, x, y, objective=objective, batch_size=10, max_iterations=15)
    assert objective(model(x), y).mean() > start.objective + 1


def test_fit_trains_a_network_that_ends_in_a_gp():
    class Head(covary.models.ApproximateGP):
        def forward(self, x):
            return covary.distributions.MultivariateNormal(0 * x[..., 0], self.kernel(x))

    q, head = covary.variational.CholeskyVariationalDistribution(8), Head.__new__(Head)
    head.__init__(covary.variational.VariationalStrategy(head, torch.linspace(-2, 2, 8), q))
    head.kernel = covary.kernels.ScaleKernel(covary.kernels.RBFKernel())
    model, images = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(6, 1), head), torch.randn(90, 2, 3)
    labels, likelihood = (images[:, 1, 2] > 0).double(), covary.likelihoods.BernoulliLikelihood()
    covary.fit(model, images, labels, likelihood=likelihood, batch_size=45, max_iterations=70)
    assert (likelihood(model(images)).mean.round() == labels).double().mean() > 0.93
