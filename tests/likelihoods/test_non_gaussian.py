"""Likelihoods beyond the Gaussian, against SciPy and GPyTorch, on bad targets, and in captured graphs."""

import copy
import math
import pickle

import gpytorch
import numpy as np
import pytest
import torch
from scipy import integrate, special, stats
from support.builders import Exact, PeerExact, scrambled
from support.exporters import by_dynamo_onnx, by_export, by_legacy_onnx, by_trace
from support.oracles import close
from support.second_device import second_device

import covary
from covary import likelihoods, settings
from covary.errors import DeviceError, NanError, OutOfBoundsError, ShapeError
from covary.likelihoods import base as likelihoods_base
from covary.likelihoods.conditionals import normal_cdf

N = 5
REALS, COUNTS = [0.3, -1.2, 2.0, 0.1, 0.7], [0.0, 3.0, 1.0, 7.0, 2.0]


@pytest.fixture(autouse=True)
def gpytorch_without_pyro(monkeypatch):
    """Where Pyro is installed, GPyTorch takes the same random numbers in another order."""
    plain = gpytorch.likelihoods.likelihood._Likelihood._draw_likelihood_samples
    monkeypatch.setattr(gpytorch.likelihoods.Likelihood, "_draw_likelihood_samples", plain)


def softplus(f):
    return np.logaddexp(0, f)


# The class, its arguments, valid targets, and SciPy's log density.
UNIVARIATE = {
    "bernoulli": ("Bernoulli", {}, [0.0, 1.0, 1.0, 0.0, 1.0], lambda m, y, f: special.log_ndtr((2 * y - 1) * f)),
    "beta": (
        "Beta",
        {},
        [0.1, 0.5, 0.9, 0.3, 0.99],
        lambda m, y, f: stats.beta.logpdf(y, *(special.expit([f, -f]) * m.scale.item() + 1)),
    ),
    "laplace": ("Laplace", {}, REALS, lambda m, y, f: stats.laplace.logpdf(y, f, m.noise.item() ** 0.5)),
    "student": ("StudentT", {}, REALS, lambda m, y, f: stats.t.logpdf(y, m.deg_free.item(), f, m.noise.item() ** 0.5)),
    "poisson": ("Poisson", {}, COUNTS, lambda m, y, f: stats.poisson.logpmf(y, softplus(f))),
    "counts": (
        "NegativeBinomial",
        {},
        COUNTS,
        lambda m, y, f: stats.nbinom.logpmf(y, softplus(f) * (1 / m.probs.item() - 1), 1 - m.probs.item()),
    ),
    "failures": (
        "NegativeBinomial",
        {"num_failures_param": True},
        COUNTS,
        lambda m, y, f: stats.nbinom.logpmf(y, softplus(f), 1 - m.probs.item()),
    ),
}
ALL = {
    **UNIVARIATE,
    "softmax": ("Softmax", {"num_features": 2, "num_classes": 3}, [0.0, 2.0, 1.0, 1.0, 0.0]),
    "unmixed": ("Softmax", {"num_classes": 2, "mixing_weights": False}, [0.0, 1.0, 1.0, 1.0, 0.0]),
}
every_likelihood = pytest.mark.parametrize("name", ALL)
both_scores = pytest.mark.parametrize("score", ["expected_log_prob", "log_marginal"])


def build(name, gp=covary, **options):
    kind, arguments, *_ = ALL[name]
    return getattr(gp.likelihoods, f"{kind}Likelihood")(**arguments, **options)


def targets(name):
    return torch.tensor(ALL[name][2])


def moments(name=None, batch=()):
    batch = (*batch, 2) if name in ALL.keys() - UNIVARIATE.keys() else batch
    root = 0.2 * torch.randn(*batch, N, N)
    return torch.randn(*batch, N).requires_grad_(), root @ root.mT + 0.1 * torch.eye(N)


def normal(mean, covariance, gp=covary):
    return gp.distributions.MultivariateNormal(mean, covariance)


def seeded(function, *arguments):
    torch.manual_seed(1)
    return function(*arguments)


@both_scores
@pytest.mark.parametrize("name", UNIVARIATE)
def test_quadrature_gives_the_integral_of_scipy_s_density(name, score):
    with settings.num_gauss_hermite_locs(200):
        likelihood = scrambled(build(name))
    f, y = normal(*moments()), targets(name)
    z = np.linspace(-9, 9, 4001)[:, None]
    logs = ALL[name][3](likelihood, y.numpy(), f.mean.detach().numpy() + f.stddev.detach().numpy() * z)
    integral = integrate.simpson((np.exp(logs) if score == "log_marginal" else logs) * stats.norm.pdf(z), x=z, axis=0)
    expected = torch.tensor(np.log(integral) if score == "log_marginal" else integral)
    close(getattr(likelihood, score)(y, f), expected, 5e-3 if name == "laplace" else 1e-8)  # Laplace has a kink


@both_scores
@every_likelihood
@pytest.mark.parametrize("training", [True, False])
def test_scores_gradients_and_state_dicts_are_gpytorch_s(name, score, training):
    ours, theirs = seeded(build, name).train(training), seeded(build, name, gpytorch).train(training)
    close(dict(ours.state_dict()), dict(theirs.state_dict()))
    ours.load_state_dict(scrambled(theirs).state_dict())
    theirs.load_state_dict(pickle.loads(pickle.dumps(ours)).state_dict())
    mean, covariance = moments(name, batch=(3,))
    results = []
    for gp, likelihood in ((covary, ours), (gpytorch, theirs)):
        value = seeded(getattr(likelihood, score), targets(name), normal(mean, covariance, gp))
        results.append((value, *torch.autograd.grad(value.sum(), [mean, *likelihood.parameters()])))
    # GPyTorch approximates the logarithm of the normal distribution function.
    close(*results, 5e-3 if (name, score) == ("bernoulli", "expected_log_prob") else 1e-8)


@every_likelihood
def test_the_same_seed_gives_gpytorch_s_predictions(name):
    ours, theirs, f = scrambled(build(name)).eval(), build(name, gpytorch).eval(), moments(name)
    theirs.load_state_dict(ours.state_dict())
    found, expected = seeded(ours, normal(*f)), seeded(theirs, normal(*f, gpytorch))
    assert isinstance(found, getattr(torch.distributions, type(expected).__name__))
    close(found.log_prob(targets(name)), expected.log_prob(targets(name)))
    close(seeded(found.sample), seeded(expected.sample))
    assert found.expand((2, *found.batch_shape)).batch_shape == (2, *expected.batch_shape)
    if name in UNIVARIATE:
        close((found.mean, found.variance), (expected.mean, expected.variance))
    else:
        close(found.mean, expected.probs)


def own(gp, base, **options):
    class Own(getattr(gp.likelihoods, base)):
        def forward(self, function_samples, exposure=1.0):
            return torch.distributions.Poisson(exposure * function_samples.exp())

    return Own(**options)


@both_scores
@pytest.mark.parametrize("base", ["Likelihood", "_OneDimensionalLikelihood"])
def test_a_user_s_likelihood_scores_as_in_gpytorch_and_follows_the_nan_policy(base, score):
    (mean, covariance), y = moments(), torch.tensor(COUNTS)
    ours, f = getattr(own(covary, base), score), normal(mean, covariance)
    whole = seeded(ours, y, f)
    close(whole, seeded(getattr(own(gpytorch, base), score), y, normal(mean, covariance, gpytorch)))
    close(seeded(lambda: ours(y, f, exposure=2.0)), seeded(ours, y, f + math.log(2)))
    y[1] = math.nan
    with pytest.raises(NanError, match="targets holds 1 NaN"):
        ours(y, f)
    with settings.observation_nan_policy("mask"):
        close(seeded(ours, y, f), whole.masked_fill(y.isnan(), 0))


@pytest.mark.parametrize("batch", [(), (3,)])
@pytest.mark.parametrize("nesting", [1, 2, 3])
def test_samples_are_laid_out_as_in_gpytorch(batch, nesting):
    f, shapes = moments(batch=batch), []
    for gp in (covary, gpytorch):
        with gp.settings.num_likelihood_samples(7):
            shapes.append(own(gp, "Likelihood", max_plate_nesting=nesting)(normal(*f, gp)).batch_shape)
    assert shapes[0] == shapes[1]


def test_quadrature_is_exact_for_polynomials_even_after_a_round_trip_through_float32():
    ours = covary.utils.quadrature.GaussHermiteQuadrature1D(3).float().double()
    theirs = gpytorch.utils.quadrature.GaussHermiteQuadrature1D(3)
    close((ours.locations, ours.weights), (theirs.locations, theirs.weights))
    f = torch.distributions.Normal(torch.randn(2, 3), torch.rand(2, 3))
    close(ours(lambda x: x**4, f), f.mean**4 + 6 * f.mean**2 * f.variance + 3 * f.variance**2, 1e-13)
    close(type(ours)(360)(torch.square, f), f.mean**2 + f.variance)
    with pytest.raises(ValueError, match="from 1 to 360"):
        type(ours)(0)


@both_scores
@pytest.mark.parametrize("name", ["beta", "laplace", "student", "counts"])
def test_a_batch_that_only_the_parameters_or_the_targets_have_broadcasts(name, score):
    batched, single = scrambled(build(name, batch_shape=(20,))), build(name)
    single.load_state_dict({key: value[4] if value.dim() else value for key, value in batched.state_dict().items()})
    f, y = normal(*moments()), targets(name)
    expected = getattr(single, score)(y, f)
    close(getattr(batched, score)(y, f)[4], expected)
    close(getattr(single, score)(y.expand(20, N), f), expected.expand(20, N))
    assert batched(f).batch_shape == (10, 20, N)


@both_scores
@every_likelihood
def test_a_nan_target_is_an_error_or_missing(name, score):
    likelihood, (mean, covariance), y = build(name), moments(name), targets(name)
    scores, f = getattr(likelihood, score), normal(mean, covariance)
    whole = seeded(scores, y, f)
    y[2] = math.nan
    with pytest.raises(NanError, match="targets holds 1 NaN value of 5, the first at index 2"):
        scores(y, f)
    with pytest.raises(ShapeError, match="squeeze"):
        scores(y.unsqueeze(-1), f)
    with settings.observation_nan_policy("mask"):
        masked, nothing = seeded(scores, y, f), scores(torch.full((N,), math.nan), f)
    close((masked, nothing), (whole.masked_fill(y.isnan(), 0), torch.zeros(N)))
    gradients = torch.autograd.grad((masked + nothing).sum(), [mean, *likelihood.parameters()])
    assert all(gradient.isfinite().all() for gradient in gradients)
    assert not gradients[0][..., 2].any()


@both_scores
@pytest.mark.parametrize(
    ("name", "value"),
    [("bernoulli", 2), ("bernoulli", 0.5), ("bernoulli", -1), ("beta", 1), ("poisson", -1), ("counts", 0.5),
     ("softmax", 3), ("softmax", -1)],
)  # fmt: skip
def test_a_target_outside_the_support_is_named(name, value, score, device):
    y = targets(name)
    y[2] = value
    with pytest.raises(OutOfBoundsError, match=f"1 of 5 are not: the first is {value}, at index 2"):
        getattr(build(name).to(device), score)(y.to(device), normal(*(t.to(device) for t in moments(name))))


@both_scores
def test_labels_and_counts_may_have_any_dtype(score):
    for name in ("bernoulli", "poisson", "counts", "softmax"):
        scores, f, y = getattr(build(name), score), normal(*moments(name)), targets(name)
        forms = [y.bool(), 2 * y - 1] if name == "bernoulli" else []
        for form in (y.long(), y.to(torch.uint8), *forms):
            close(seeded(scores, form, f), seeded(scores, y, f))


@both_scores
@every_likelihood
def test_a_confident_mistake_has_a_finite_score_and_gradient_in_float32(name, score, float32):
    mean, covariance = moments(name)
    scores = getattr(build(name), score)(targets(name), normal(mean * 300, covariance))
    assert scores.dtype == torch.float32
    assert scores.isfinite().all() and torch.autograd.grad(scores.sum(), mean)[0].isfinite().all()


@every_likelihood
def test_another_device_gives_the_same_scores_and_errors(name):
    likelihood, f, y = build(name), [t.detach() for t in moments(name)], targets(name)
    expected = seeded(likelihood.expected_log_prob, y, normal(*f))
    with second_device() as device, torch.no_grad():
        moved, remote = copy.deepcopy(likelihood).to(device), normal(*(t.to(device) for t in f))
        found = seeded(moved.expected_log_prob, y.to(device), remote).cpu()
        with pytest.raises(NanError, match="targets"):
            moved.expected_log_prob((y * math.nan).to(device), remote)
        with pytest.raises(DeviceError):
            moved.expected_log_prob(y, remote)
    close(found, expected)


def test_softmax_tells_points_from_features_when_there_are_as_many():
    likelihood, mean = likelihoods.SoftmaxLikelihood(N, 3), torch.randn(N, N)
    expected = (mean @ likelihood.mixing_weights.T).softmax(-1)
    close(likelihood(mean).probs, expected)
    close(likelihood(normal(mean.T, 1e-12 * torch.eye(N))).probs[0], expected, 1e-4)
    with pytest.raises(ShapeError, match="5 latent functions"):
        likelihood(torch.randn(3, 4))


@pytest.mark.parametrize("points", [1, 3, N])
@pytest.mark.parametrize("training", [True, False])
def test_softmax_takes_a_normal_over_the_features_at_each_point(points, training):
    likelihood, mean = likelihoods.SoftmaxLikelihood(N, 3).train(training), torch.randn(points, N)
    joint = covary.distributions.MultitaskMultivariateNormal(mean, 1e-12 * torch.eye(points * N))
    expected, each = (mean @ likelihood.mixing_weights.T).softmax(-1), joint.to_data_independent_dist(0.0)
    close(likelihood(each).probs.mean(0), expected, 1e-4)
    close(likelihood.expected_log_prob(torch.zeros(points).long(), each), expected[:, 0].log(), 1e-4)


@both_scores
def test_the_likelihood_with_missing_observations_needs_no_policy(score):
    f, y = moments(), torch.tensor([0.3, math.nan, 1.0, math.nan, -2.0])
    scores = [
        getattr(gp.likelihoods.GaussianLikelihoodWithMissingObs(), score)(y, normal(*f, gp))
        for gp in (covary, gpytorch)
    ]
    close(*scores)


def dirichlet(gp, x, labels):
    likelihood = gp.likelihoods.DirichletClassificationLikelihood(labels, 0.1, True, dtype=torch.float64)
    kind = Exact if gp is covary else PeerExact
    batch = torch.Size([likelihood.num_classes])
    return kind(x, likelihood.transformed_targets, gp.kernels.RBFKernel(batch_shape=batch), likelihood, batch)


def test_dirichlet_classification_trains_and_predicts_as_in_gpytorch():
    x, labels, query = torch.rand(12, 2), torch.arange(12) % 3, torch.rand(4, 2)
    ours, theirs, results = scrambled(dirichlet(covary, x, labels)), dirichlet(gpytorch, x, labels), []
    theirs.load_state_dict(ours.state_dict())
    for gp, model in ((covary, ours), (gpytorch, theirs)):
        objective = gp.ExactMarginalLogLikelihood(model.likelihood, model)(model(x), model.train_targets)
        prediction = model.eval()(query)
        results.append((objective, prediction.mean, prediction.variance))
    close(*results)


def test_dirichlet_classification_turns_new_labels_into_noise():
    labels, new = torch.arange(12) % 3, torch.tensor([1, 0, 0, 1, 1])
    likelihood, f = dirichlet(covary, torch.rand(12, 2), labels).likelihood, normal(*moments(batch=(3,)))
    noise = torch.log(1 / (torch.eye(3)[:, new] + 0.1) + 1)
    close(likelihood(f, targets=new).variance, f.variance + noise + likelihood.second_noise)
    fantasy = likelihood.get_fantasy_likelihood(targets=new)
    whole = dirichlet(covary, torch.rand(17, 2), torch.cat([labels, new])).likelihood
    close((fantasy.noise, fantasy.transformed_targets), (whole.noise, whole.transformed_targets))
    with pytest.raises(OutOfBoundsError, match="class numbers"):
        likelihoods.DirichletClassificationLikelihood(torch.tensor([-1, 1]))
    with pytest.raises(NanError, match="targets"):
        likelihoods.DirichletClassificationLikelihood(torch.tensor([0, math.nan]))


class Observed(torch.nn.Module):
    """Every likelihood in one graph, since each export takes seconds."""

    def __init__(self):
        super().__init__()
        self.likelihoods = torch.nn.ModuleList(scrambled(build(name)) for name in ALL)

    def forward(self, *inputs):
        (x,) = inputs
        covariance = covary.operators.DiagLinearOperator(x[:, 2].square() + 0.125)
        one, two = normal(x[:, 0], covariance), normal(x[:, :2].transpose(0, 1), covariance)
        outputs = [m(one if name in UNIVARIATE else two) for name, m in zip(ALL, self.likelihoods, strict=True)]
        return tuple(moment for output in outputs for moment in (output.mean, output.variance))


# Tracing notices that eager predictions are random where the graph's are fixed.
@pytest.mark.filterwarnings("ignore::UserWarning", "ignore:Output nr:torch.jit.TracerWarning")
@pytest.mark.parametrize(
    "route", [by_trace, by_export, by_legacy_onnx, pytest.param(by_dynamo_onnx, marks=pytest.mark.slow)]
)
def test_predictions_are_captured_for_any_number_of_points_without_drawing_random_numbers(route, monkeypatch):
    wrapper, example = Observed().eval(), (torch.randn(5, 3),)
    state = torch.get_rng_state()
    captured = route(wrapper, example)
    assert route is by_trace or torch.equal(state, torch.get_rng_state())  # tracing also runs it eagerly
    # An eager call on the same fixed draws. Bernoulli's needs none, and is compared with torch's own erfc.
    monkeypatch.setattr(likelihoods_base, "capturing", lambda: True)
    for size in (1, 2, 40):
        x = 3 * torch.randn(size, 3)
        outputs = captured(x)
        close(outputs, wrapper(x), 1e-9)
        draws = outputs[2 * list(ALL).index("laplace")]
        close((draws.mean(0), draws.var(0, correction=0)), (x[:, 0], x[:, 2].square() + 0.125))


@pytest.mark.parametrize(("dtype", "lowest", "tolerance"), [(torch.float64, -35, 1e-11), (torch.float32, -8, 1e-4)])
def test_the_captured_normal_cdf_is_accurate_in_the_tail(dtype, lowest, tolerance):
    z = torch.linspace(lowest, 50, 2001, dtype=dtype)
    found = torch.jit.trace(normal_cdf, z)(z)
    close(found / torch.tensor(special.ndtr(z.double().numpy())), torch.ones(2001), tolerance)
    assert found.min() >= 0 and found.max() <= 1


@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::covary.errors.NumericalWarning")
@pytest.mark.parametrize("name", ["bernoulli", "softmax"])
def test_a_frozen_classifier_gives_repeatable_class_probabilities_and_exports(name, float32):
    x, query, likelihood = torch.rand(12, 2), torch.rand(70, 2), build(name).eval()
    model = Exact(x, 3 * x.T, batch=(2,)).eval()
    predictor = covary.freeze(model, likelihood=likelihood)
    close(predictor(query), predictor(query), 0)
    with settings.num_likelihood_samples(5000):
        probs = likelihood(model(query)).probs
    close(predictor(query)[0], probs.mean(0) if name == "softmax" else probs, 1e-2)
    close(by_legacy_onnx(predictor, (query[:5],))(query), predictor(query), 1e-5)


def test_a_subclass_that_skips_the_initializer_of_likelihoods_still_integrates():
    class Unit(likelihoods.Likelihood):
        def __init__(self):
            super(likelihoods.Likelihood, self).__init__()

        def forward(self, f):
            return torch.distributions.Normal(f, 1.0)

    y, certain = torch.tensor(REALS), covary.distributions.MultivariateNormal(torch.zeros(N), 1e-24 * torch.eye(N))
    close(Unit().expected_log_prob(y, certain), torch.tensor(stats.norm.logpdf(REALS)))
