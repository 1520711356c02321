"""NUTS over hyperparameters, SAAS, and models that hold draws."""

import copy
import math
import pickle
import warnings

import numpy as np
import pytest
import scipy.optimize
import scipy.stats
import torch

import covary
from covary import constraints, kernels, likelihoods, means, priors
from covary.distributions import MultitaskMultivariateNormal, MultivariateNormal
from covary.distributions.mixture import NormalMixture
from covary.errors import GPInputWarning, NanError, NumericalWarning, ShapeError
from covary.models import ExactGP, IndependentModelList, SaasGP
from covary.sampling.density import Density
from covary.sampling.direct import fastest_equivalent
from covary.sampling.nuts import _diagnosed

pytestmark = pytest.mark.filterwarnings("ignore:The draws may not represent", "ignore:The noise stopped")
QUICK = {"warmup": 24, "samples": 8, "thinning": 2, "max_tree_depth": 3}


class Model(ExactGP):
    def __init__(self, x, y, kernel, likelihood=None, mean=None):
        super().__init__(x, y, likelihood or likelihoods.GaussianLikelihood())
        self.mean_module, self.covar_module = mean or means.ZeroMean(), kernel

    def forward(self, x):
        mean = self.mean_module(x)
        kind = MultitaskMultivariateNormal if isinstance(self.mean_module, means.MultitaskMean) else MultivariateNormal
        return kind(mean, self.covar_module(x))


def data(n=12, d=1, seed=0):
    generator = torch.Generator().manual_seed(seed)
    x = torch.rand(n, d, generator=generator)
    y = torch.sin(6 * x[:, 0]) + 0.2 * torch.randn(n, generator=generator)
    return x, (y - y.mean()) / y.std()


def rbf(a, b, length):
    return np.exp(-0.5 * (((a[:, None] - b[None]) / length) ** 2).sum(-1))


def matern(a, b, length):
    s = np.sqrt(5 * (((a[:, None] - b[None]) / length) ** 2).sum(-1))
    return (1 + s + s**2 / 3) * np.exp(-s)


def evidence(matrix, residual):
    return scipy.stats.multivariate_normal(cov=matrix).logpdf(residual)


def two_parameters():
    likelihood = likelihoods.GaussianLikelihood(priors.LogNormalPrior(-2.0, 1.0))
    kernel = kernels.RBFKernel(
        lengthscale_prior=priors.GammaPrior(2.0, 3.0), lengthscale_constraint=constraints.Interval(0.05, 2.0)
    )
    return Model(*data(), kernel, likelihood)


def test_the_draws_follow_the_posterior_on_a_dense_grid():
    model = two_parameters()
    report = covary.sample_hyperparameters(model, warmup=60, samples=1600, max_tree_depth=3)
    x, y = (t.numpy() for t in data())
    lengths, noises = np.linspace(0.05, 2, 400), np.linspace(1e-4, 1.5, 1500)
    log = []
    for length in lengths:
        values, vectors = np.linalg.eigh(rbf(x, x, length))
        spectrum = values + noises[:, None]
        log.append(-0.5 * ((vectors.T @ y) ** 2 / spectrum + np.log(spectrum)).sum(-1))
    log = np.array(log) + scipy.stats.gamma(2, scale=1 / 3).logpdf(lengths)[:, None]
    mass = np.exp(log + scipy.stats.lognorm(1, scale=math.exp(-2)).logpdf(noises))
    for name, grid, axis in (("covar_module.lengthscale", lengths, 1), ("likelihood.noise_covar.noise", noises, 0)):
        share, draws, ess = mass.sum(axis) / mass.sum(), report.draws[name].log().numpy(), report.ess[name].item()
        mean = share @ np.log(grid)
        spread = math.sqrt(share @ (np.log(grid) - mean) ** 2)
        assert ess > 100 and report.r_hat[name].item() < 1.05
        assert abs(draws.mean() - mean) < 3.5 * spread / math.sqrt(ess)
        assert draws.std() == pytest.approx(spread, rel=0.15)
    assert model.num_draws == math.ceil(1600 / 16) and not model.training


def _closure(kernel):
    kernel.register_prior("square_prior", priors.GammaPrior(2.0, 3.0), lambda k: k.lengthscale**2)
    return kernel


def _second_prior(kernel):
    kernel.register_prior("other_prior", priors.NormalPrior(1.0, 1.0), "lengthscale")
    return kernel


GAMMA = scipy.stats.gamma(2, scale=1 / 3)
# Each kernel, with the density of its lengthscale under its priors.
LENGTH_PRIORS = {
    "softplus": (lambda: kernels.RBFKernel(lengthscale_prior=priors.GammaPrior(2.0, 3.0)), GAMMA.logpdf),
    "support": (lambda: kernels.RBFKernel(lengthscale_prior=priors.UniformPrior(0.2, 0.9)), lambda v: 0.0),
    "upper bound": (
        lambda: kernels.RBFKernel(
            lengthscale_prior=priors.NormalPrior(0.0, 2.0), lengthscale_constraint=constraints.LessThan(5.0)
        ).initialize(lengthscale=4.0),
        scipy.stats.norm(0, 2).logpdf,
    ),
    "no inverse": (
        lambda: kernels.RBFKernel(
            lengthscale_prior=priors.GammaPrior(2.0, 3.0),
            lengthscale_constraint=type("Own", (constraints.Positive,), {})(torch.sigmoid).requires_grad_(False),
        ),
        GAMMA.logpdf,
    ),
    "transform": (
        lambda: kernels.RBFKernel(lengthscale_prior=priors.NormalPrior(0.0, 1.0, transform=torch.log)),
        scipy.stats.lognorm(1).logpdf,
    ),
    "closure": (lambda: _closure(kernels.RBFKernel()), lambda v: GAMMA.logpdf(v**2) + np.log(v)),
    "two priors": (
        lambda: _second_prior(kernels.RBFKernel(lengthscale_prior=priors.GammaPrior(2.0, 3.0))),
        lambda v: GAMMA.logpdf(v) + scipy.stats.norm(1, 1).logpdf(v),
    ),
}


@pytest.mark.parametrize("case", LENGTH_PRIORS)
def test_the_density_includes_every_jacobian(case):
    build, log_prior = LENGTH_PRIORS[case]
    kernel = build()
    if case == "no inverse":
        kernel.raw_lengthscale_constraint._inv_transform = None
    (x, y), noise = data(), math.log(2) + 1e-4
    density = Density(Model(x, y, kernel))

    def length(z):
        density(z)
        return density.model.covar_module.lengthscale.item()

    def expected(z):
        slope = (length(z + 1e-5) - length(z - 1e-5)) / 2e-5
        matrix = rbf(x.numpy(), x.numpy(), length(z)) + noise * np.eye(len(y))
        return evidence(matrix, y) + log_prior(length(z)) + math.log(abs(slope))

    here, there = density.start + 0.3, density.start - 0.9
    assert density(here)[0] - density(there)[0] == pytest.approx(expected(here) - expected(there), abs=1e-7)
    assert density(here)[1][0] == pytest.approx((density(here + 1e-5)[0] - density(here - 1e-5)[0]) / 2e-5, abs=1e-6)
    assert density.fixed == ["likelihood.noise_covar.raw_noise"]


@pytest.mark.parametrize("known", [None, 0.02])
@pytest.mark.parametrize("default", [torch.float32, torch.float64])
def test_saas_has_the_published_priors_in_closed_form_too(known, default):
    x, y = data(15, 4)
    torch.set_default_dtype(default)
    density = Density(SaasGP(x, y, known))
    closed = fastest_equivalent(density)
    assert closed is not density

    def expected(z):
        *excess, mean, log_scale, log_tau2 = z[:-4]
        scale, tau2, rho = math.exp(log_scale), math.exp(log_tau2), np.exp(z[-4:])
        noise = known or 1e-4 + math.exp(excess[0])
        matrix = scale * matern(x.numpy(), x.numpy(), (tau2 * rho) ** -0.5) + noise * np.eye(15)
        return (
            evidence(matrix, y.numpy() - mean)
            + scipy.stats.norm.logpdf(mean)
            + scipy.stats.gamma(2, scale=1 / 0.15).logpdf(scale)
            + scipy.stats.halfcauchy(scale=0.1).logpdf(tau2)
            + scipy.stats.halfcauchy.logpdf(rho).sum()
            + scipy.stats.gamma(0.9, scale=0.1).logpdf(np.exp(excess)).sum()
            + (z.sum() - mean)
        )

    here, there = density.start + np.random.default_rng(1).normal(size=(2, len(density.start)))
    for each in (density, closed):
        (value, gradient, _), other = each(here), each(there).value
        assert value - other == pytest.approx(expected(here) - expected(there), abs=1e-7)
        np.testing.assert_allclose(gradient, scipy.optimize.approx_fprime(here, expected, 1e-7), 1e-3, 1e-4)


SAAS_CHANGES = {
    "a further prior": lambda m: m.covar_module.register_prior(
        "box", priors.SmoothedBoxPrior(0.0, 20.0), "outputscale"
    ),
    "a second prior of a known kind": lambda m: m.covar_module.register_prior(
        "again", priors.GammaPrior(1.0, 1e-9), "outputscale"
    ),
    "a noise prior without the floor": lambda m: m.likelihood.noise_covar.register_prior(
        "noise_prior", priors.GammaPrior(0.9, 10.0), "noise"
    ),
    "a fixed mean": lambda m: m.mean_module.requires_grad_(False),
    "another smoothness": lambda m: setattr(m.covar_module.base_kernel, "nu", 1.5),
}


@pytest.mark.parametrize("change", SAAS_CHANGES)
def test_the_closed_form_follows_a_changed_saas_model(change):
    model = SaasGP(*data(15, 4))
    SAAS_CHANGES[change](model)
    density = Density(model)
    closed, here = fastest_equivalent(density), density.start - 1.5
    assert closed is not density
    torch.testing.assert_close(closed(here)[:2], density(here)[:2])


def test_a_saas_model_with_a_hook_leaves_the_closed_form():
    model = SaasGP(*data(15, 4))
    model.covar_module.register_forward_hook(lambda *_: None)
    density = Density(model)
    assert fastest_equivalent(density) is density


def test_the_closed_form_follows_the_model_s_own_priors():
    model = SaasGP(*data(15, 4))
    model.covar_module.base_kernel.tau2_prior.scale = 0.5
    model.covar_module.register_prior("outputscale_prior", priors.LogNormalPrior(0.3, 0.7), "outputscale")
    model.mean_module.mean_prior.loc = -0.4
    density = Density(model)
    closed, here, there = fastest_equivalent(density), density.start + 1.5, density.start - 2
    assert closed is not density
    assert closed(here)[0] - closed(there)[0] == pytest.approx(density(here)[0] - density(there)[0], abs=1e-8)
    torch.testing.assert_close(closed(there)[1], density(there)[1])
    assert closed(here + 1000)[0] == density(here + 1000)[0] == -math.inf


def hidden(n, d, dtype=torch.float64):
    x = torch.rand(n, d, generator=torch.Generator().manual_seed(0), dtype=dtype)
    y = torch.sin(5 * x[:, 3]) * x[:, 7] + x[:, 7]
    return x, (y - y.mean()) / y.std()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_saas_finds_the_inputs_that_matter_at_its_mode_and_by_sampling(dtype):
    model = SaasGP(*hidden(30, 40, dtype))
    assert covary.fit(model).converged
    assert {*(model.median_lengthscale < 10).nonzero().flatten().tolist()} == {3, 7}
    model = SaasGP(*hidden(30, 40, dtype))
    covary.sample_hyperparameters(model, warmup=100, samples=32, thinning=4)
    assert {*(model.median_lengthscale < 10).nonzero().flatten().tolist()} == {3, 7}
    assert model.mixture(torch.rand(3, 40, dtype=dtype)).mean.dtype == dtype


@pytest.mark.slow
def test_saas_agrees_with_botorch_within_monte_carlo_error():
    import arviz
    from botorch.fit import fit_fully_bayesian_model_nuts
    from botorch.models.fully_bayesian import SaasFullyBayesianSingleTaskGP

    x, y = hidden(25, 8)
    y = y + 0.1 * torch.randn_like(y)
    ours, theirs = SaasGP(x, y), SaasFullyBayesianSingleTaskGP(x, y[:, None])
    covary.sample_hyperparameters(ours, samples=1000, thinning=1)
    fit_fully_bayesian_model_nuts(theirs, num_samples=1000, thinning=1, disable_progbar=True)

    def columns(model):
        scales = model.covar_module.base_kernel.lengthscale, model.covar_module.outputscale, model.likelihood.noise
        found = [*(s.log() for s in scales), model.mean_module.constant]
        return torch.cat([t.detach().reshape(1000, -1) for t in found], -1).numpy().T

    for a, b in zip(columns(ours), columns(theirs), strict=True):
        # Variances as means of squares, since ArviZ's error of a standard deviation fails where Numba is installed.
        for u, v in ((a, b), ((a - a.mean()) ** 2, (b - b.mean()) ** 2)):
            errors = [w.std() / math.sqrt(arviz.ess(w, method="mean")) for w in (u, v)]
            assert abs(u.mean() - v.mean()) < 4 * math.hypot(*errors)


def test_a_seed_fixes_the_draws_and_leaves_torch_s_generator():
    state = torch.get_rng_state()
    found = [covary.sample_hyperparameters(SaasGP(*data(8, 2)), seed=s, chains=2, **QUICK) for s in (1, 1, 2)]
    first, same, other = (report.draws["mean_module.constant"] for report in found)
    assert torch.equal(first, same) and not torch.equal(first, other) and not torch.equal(*first)
    assert torch.equal(state, torch.get_rng_state())
    assert "divergences" in str(found[0]) and "R-hat" in str(found[0])


class Unbatched(kernels.Kernel):
    """Written with no thought of batches."""

    def __init__(self):
        super().__init__()
        self.rate = torch.nn.Parameter(torch.ones(2))
        self.register_prior("rate_prior", priors.NormalPrior(1.0, 0.3), "rate")

    def forward(self, a, b, **params):
        return torch.exp(-((a.unsqueeze(-2) - b.unsqueeze(-3)) * self.rate).square().sum(-1))


def _length(**options):
    return kernels.RBFKernel(lengthscale_prior=priors.GammaPrior(2.0, 3.0), **options)


def _noisy(**options):
    return likelihoods.GaussianLikelihood(priors.GammaPrior(2.0, 10.0), **options)


FAMILIES = {
    "saas": lambda x, y: SaasGP(x, y),
    "known noise": lambda x, y: SaasGP(x, y, torch.full_like(y, 0.05)),
    "noise alone": lambda x, y: Model(x, y, kernels.ScaleKernel(kernels.RBFKernel()), _noisy()),
    "sum": lambda x, y: Model(
        x,
        y,
        kernels.ScaleKernel(_length()) + kernels.PeriodicKernel(period_length_prior=priors.UniformPrior(0.5, 2.0)),
        mean=means.ConstantMean(priors.NormalPrior(0.0, 1.0)),
    ),
    "own kernel": lambda x, y: Model(x, y, kernels.ScaleKernel(Unbatched(), priors.GammaPrior(2.0, 1.0)), _noisy()),
    "batch": lambda x, y: Model(x, torch.stack([y, -y, y * y]), _length(batch_shape=[3]), _noisy()),
    "batch of data": lambda x, y: Model(torch.stack([x, 1 - x]), torch.stack([y, -y]), Unbatched(), _noisy()),
    "batch of targets": lambda x, y: Model(x, torch.stack([y, -y, y * y, y + 1]), _length(), _noisy()),
    "targets, own kernel": lambda x, y: Model(x, torch.stack([y, -y]), Unbatched(), _noisy()),
    "tasks": lambda x, y: Model(
        x,
        torch.stack([y, -y], -1),
        kernels.MultitaskKernel(_length(), 2),
        likelihoods.MultitaskGaussianLikelihood(2, noise_prior=priors.GammaPrior(2.0, 10.0)),
        means.MultitaskMean(means.ConstantMean(priors.NormalPrior(0.0, 1.0)), 2),
    ),
    "sparse": lambda x, y: Model(x, y, kernels.InducingPointKernel(_length(), x[:5].clone(), (lik := _noisy())), lik),
}


def drawn(family):
    """A model that holds four made-up draws, and a plain model for each."""
    plain = FAMILIES[family](*data(10, 2))
    names = [axis.name for axis in Density(plain).axes]
    values = {
        name: plain.get_parameter(name).detach() + 0.3 * torch.randn(4, *plain.get_parameter(name).shape)
        for name in names
    }
    each = [
        copy.deepcopy(plain).initialize(**{name: value[i] for name, value in values.items()}).eval() for i in range(4)
    ]
    model = copy.deepcopy(plain)
    model._covary_load_draws(values)
    return model.eval(), each, plain


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.sweep
def test_a_sampled_model_is_the_batch_and_the_mixture_of_its_draws(family):
    model, each, plain = drawn(family)
    own = [1] * len(each[0](torch.rand(1, 2)).batch_shape)
    for x in (torch.rand(5, 2), torch.rand(4, *own, 5, 2), torch.rand(2, 3, *own, 1, 2)):
        parts = [
            one.likelihood(one(x), **({"noise": x[..., 0] * 0} if family == "known noise" else {})) for one in each
        ]
        latent = [one(x) for one in each]
        spread = x.unsqueeze(-3 - len(own)) if x.dim() > 2 else x
        expected = torch.stack([part.covariance_matrix for part in latent], -3 - len(own))
        torch.testing.assert_close(model(spread).covariance_matrix, expected)
        likelihood = None if family == "known noise" else model.likelihood
        centres, variances = torch.stack([p.mean for p in parts]), torch.stack([p.variance for p in parts])
        moments = centres.mean(0), variances.mean(0) + centres.var(0, correction=0)
        mixture = model.mixture(x, likelihood=likelihood)
        torch.testing.assert_close((mixture.mean, mixture.variance), moments)
        torch.testing.assert_close(covary.freeze(model, likelihood=likelihood)(x), moments)
        below = scipy.stats.norm.cdf(mixture.quantile(0.1).detach(), centres.detach(), variances.detach().sqrt())
        np.testing.assert_allclose(below.mean(0), 0.1, atol=1e-10)
    observations, plain.train_inputs = plain.train_inputs, None  # a model may get its data after its parameters
    plain.load_state_dict(model.state_dict())
    plain.set_train_data(observations)
    for other in (plain.eval(), pickle.loads(pickle.dumps(model))):
        assert other.num_draws == 4
        torch.testing.assert_close(other.mixture(x).variance, model.mixture(x).variance)
    model.load_state_dict(each[1].state_dict())
    assert model.num_draws == 0
    torch.testing.assert_close(model(x).mean, each[1](x).mean)


@pytest.mark.parametrize("family", ["sum", "batch of data", "tasks", "sparse"])
def test_any_exact_model_can_be_sampled_again_or_fitted(family):
    model = drawn(family)[0]
    covary.sample_hyperparameters(model, warmup=6, samples=3, thinning=1, max_tree_depth=2)
    assert model.num_draws == 3 and model.mixture(torch.rand(2, 2)).variance.isfinite().all()
    covary.fit(model, max_iterations=2)
    assert model.num_draws == 0


def test_points_that_leave_no_room_for_the_draws_are_told_how_to():
    with pytest.raises(ShapeError, match=r"4 draws.\n.*unsqueeze\(-3\)"):
        drawn("saas")[0](torch.rand(3, 5, 2))


def test_each_point_of_a_mixture_is_sampled_from_a_draw_of_its_own():
    mixture = NormalMixture(torch.tensor([[-9.0, 9.0]] * 3), torch.ones(3, 2)).expand((2, 3))
    signs = mixture.sample((2000,)).sign().flatten(1)
    torch.testing.assert_close(signs.T @ signs / 2000, torch.eye(6), atol=0.1, rtol=0)


def test_the_density_is_that_of_the_model_that_will_predict():
    class Deep(Model):
        def forward(self, x):
            return super().forward(self.network(x))

    model = Deep(*data(8, 2), kernels.RFFKernel(4, lengthscale_prior=priors.GammaPrior(2.0, 3.0)))
    model.network = torch.nn.Sequential(torch.nn.BatchNorm1d(2), torch.nn.Dropout(0.5))
    density, (x, y) = Density(model), data(8, 2)
    assert model.network.training and not model.network[0].running_mean.any()
    density(density.start)
    with torch.no_grad():
        matrix = model.likelihood(model.eval().forward(x)).covariance_matrix
        assert density._log_likelihood().item() == pytest.approx(evidence(matrix, y))


def test_a_chain_that_never_moves_has_no_effective_samples():
    draws = torch.stack([torch.ones(1, 20), torch.randn(1, 20)], -1)
    assert (_diagnosed(draws, "ess") > 0).tolist() == _diagnosed(draws, "rhat").isfinite().tolist() == [False, True]


@pytest.mark.parametrize("family", ["known noise", "batch"])
@pytest.mark.parametrize("batch", [(), (4,), (2, 4)])
def test_known_noise_at_test_points_widens_each_draw_of_a_mixture(family, batch):
    model, each, _ = drawn(family)
    shape = (*batch, *each[0](torch.rand(1, 2)).batch_shape, 5)
    x, noise = torch.rand(*shape, 2), torch.rand(shape)
    expected = torch.stack([one(x).variance + noise for one in each], -1)
    for options in ({}, {"likelihood": model.likelihood}):
        torch.testing.assert_close(model.mixture(x, noise=noise, **options).component_distribution.variance, expected)


def test_quantiles_have_gradients():
    model = drawn("saas")[0]
    assert torch.autograd.gradcheck(
        lambda x: model.mixture(x).quantile([0.05, 0.6]), torch.rand(2, 2, requires_grad=True)
    )
    with pytest.raises(ValueError, match="between 0 and 1"):
        model.mixture(torch.rand(2, 2)).quantile(95)
    with pytest.raises(TypeError, match="Score a mixture"):
        covary.metrics.negative_log_predictive_density(model.mixture(torch.rand(2, 2)), torch.rand(2))


@pytest.mark.parametrize(
    ("family", "suffix"),
    [
        pytest.param(
            family,
            suffix,
            marks=() if (family, suffix) in (("saas", ".pt"), ("own kernel", ".pt")) else pytest.mark.slow,
        )
        for family in FAMILIES
        for suffix in (".pt", ".pt2", ".onnx")
    ],
)
def test_the_mixture_exports(family, suffix, tmp_path):
    model = drawn(family)[0]
    assert covary.export(model, tmp_path / f"mixture{suffix}").max_error < 1e-9


def test_a_fantasy_keeps_the_draws():
    (model, each, _), (x, y), test = drawn("saas"), data(3, 2, seed=1), torch.rand(4, 2)
    expected = torch.stack([one.get_fantasy_model(x, y)(test).mean for one in each]).mean(0)
    torch.testing.assert_close(model.get_fantasy_model(x, y).mixture(test).mean, expected)


def test_a_list_is_sampled_member_by_member():
    models = IndependentModelList(SaasGP(*data(8, 2)), SaasGP(*data(8, 2, seed=1)))
    report = covary.sample_hyperparameters(models, **QUICK)
    assert "models.1.mean_module.constant" in report.ess
    x = torch.rand(3, 2)
    torch.testing.assert_close(covary.freeze(models)(x)[0][:, 1], models.models[1].mixture(x).mean)


def _botorch_ensembles():
    from botorch.models.fully_bayesian import SaasFullyBayesianSingleTaskGP
    from botorch.models.fully_bayesian_multitask import SaasFullyBayesianMultiTaskGP
    from botorch.models.map_saas import EnsembleMapSaasSingleTaskGP
    from botorch.models.transforms import Normalize, Standardize

    x, y = data(10, 3)
    x[:, -1], y = torch.arange(10) % 2, 5 + 3 * y[:, None]

    def loaded(model, d=3, **more):
        draws = {"mean": torch.randn(4), "outputscale": torch.rand(4) + 1, "lengthscale": torch.rand(4, 1, d) + 0.3}
        model.load_mcmc_samples(draws | {"noise": 0.01 + 0.1 * torch.rand(4, 1)} | more)
        return model.eval()

    transforms = {"input_transform": Normalize(3), "outcome_transform": Standardize(1)}
    tasks = {"mean": torch.randn(4, 2), "latent_features": torch.randn(4, 2, 2), "task_lengthscale": torch.ones(4, 2)}
    return {
        "learned": lambda: loaded(SaasFullyBayesianSingleTaskGP(7 * x, y, **transforms)),
        "known": lambda: loaded(SaasFullyBayesianSingleTaskGP(x, y, 0.1 + torch.rand(10, 1), **transforms)),
        "tasks": lambda: loaded(SaasFullyBayesianMultiTaskGP(x, y, -1), 2, **tasks),
        "map": lambda: EnsembleMapSaasSingleTaskGP(x, y).eval(),
    }


@pytest.mark.parametrize("kind", ["learned", "known", "tasks", "map"])
@pytest.mark.sweep
def test_botorch_s_saas_models_convert(kind):
    pytest.importorskip("botorch")
    source = _botorch_ensembles()[kind]()
    model, x = covary.from_gpytorch(source), torch.rand(2, 5, 2 if kind == "tasks" else 3)
    assert model.num_draws == 4
    for noisy in (False, True):
        posterior = source.posterior(x, observation_noise=noisy)
        expected = posterior.mixture_mean.squeeze(-1), posterior.mixture_variance.squeeze(-1)
        torch.testing.assert_close(covary.freeze(model, likelihood=model.likelihood if noisy else None)(x), expected)
    torch.testing.assert_close(
        model.mixture(x).quantile(0.3),
        source.posterior(x).quantile(torch.tensor(0.3)).squeeze(-1),
        atol=1e-4,
        rtol=1e-4,
    )


@pytest.mark.parametrize("flaw", ["repeated", "constant", "one point", "masked"])
def test_awkward_data_gives_a_working_model(flaw):
    x, y = data(8, 3)
    x, y = {
        "repeated": (x[:4].repeat(2, 1), y[:4].repeat(2)),
        "constant": (x, torch.zeros(8)),
        "one point": (x[:1], y[:1]),
        "masked": (x, y.index_fill(0, torch.tensor([2]), math.nan)),
    }[flaw]
    with covary.settings.observation_nan_policy("mask"):
        for train in (covary.fit, lambda model: covary.sample_hyperparameters(model, **QUICK)):
            model = SaasGP(x, y)
            train(model)
            assert torch.stack(model.mixture(torch.rand(4, 3)).confidence_region()).isfinite().all()


def test_mistakes_are_named_and_leave_the_model_as_it_was():
    x, y = data(8, 3)
    with pytest.raises(NanError, match="train_targets"):
        covary.sample_hyperparameters(SaasGP(x, y / (y > 0) * (y > 0)), **QUICK)
    with pytest.raises(ValueError, match="has a prior"):
        covary.sample_hyperparameters(Model(x, y, kernels.RBFKernel()))
    with pytest.raises(ValueError, match="at least 1"):
        covary.sample_hyperparameters(SaasGP(x, y), thinning=0)
    with pytest.raises(TypeError, match="ExactGP"):
        covary.sample_hyperparameters(torch.nn.Linear(1, 1))
    with pytest.raises(ShapeError, match="IndependentModelList"):
        SaasGP(x, x)
    with pytest.warns(GPInputWarning, match="unit cube"):
        SaasGP(x, 100 * y)

    class Failing(Model):
        calls = 0

        def forward(self, x):
            Failing.calls += 1
            if Failing.calls > 20:
                raise KeyError("from the user's forward")
            return super().forward(x)

    model = Failing(x[:, :2], y, _length() * Unbatched())  # a kernel of one's own needs forward at every step
    with pytest.raises(KeyError, match="user's forward"):
        covary.sample_hyperparameters(model)
    assert model.num_draws == 0 and not model.covar_module.kernels[0].raw_lengthscale.any()


def test_chains_that_disagree_draw_a_warning():
    with warnings.catch_warnings(), pytest.raises(NumericalWarning, match="R-hat"):
        warnings.simplefilter("error", NumericalWarning)
        covary.sample_hyperparameters(SaasGP(*hidden(20, 10)), warmup=2, samples=10, chains=2, max_tree_depth=1)


def test_pyro_samples_models_that_hold_draws_afresh():
    import pyro

    models = IndependentModelList(drawn("sum")[0], drawn("saas")[0])
    models.pyro_load_from_samples(pyro.infer.Predictive(models.pyro_sample_from_prior, num_samples=3)())
    assert [model.eval()(torch.rand(5, 2)).mean.shape for model in models.models] == [(3, 5)] * 2
