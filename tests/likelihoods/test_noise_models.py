"""Noise that is known, that another GP predicts, or that is correlated between tasks."""

import copy
import math
import pickle

import gpytorch
import pytest
import torch
from support.builders import Exact, PeerExact, data, exactly, gradients, points, scrambled
from torch.nn.functional import softplus
from torch.testing import assert_close

import covary
from covary import errors


def heteroskedastic(x, y, levels, Model=Exact, batch=()):
    gp = Model.gp
    noise_model = Model(x, levels, batch=batch)
    likelihood = gp.likelihoods._GaussianLikelihoodBase(gp.likelihoods.HeteroskedasticNoise(noise_model))
    model = Model(x, y, likelihood=likelihood, batch=batch)
    model.register_added_loss_term("noise")
    model.update_added_loss_term("noise", gp.mlls.NoiseModelAddedLossTerm(noise_model))
    return model


def example(*batch):
    x, y = data(*batch, 15)
    return x, y, 3 * x[..., 0] - 3


def objective(model):
    (x,) = model.train_inputs
    return model.gp.ExactMarginalLogLikelihood(model.likelihood, model)(model(x), model.train_targets, x)


def observed(model, x):
    result = model.likelihood(model(x), x)
    return result.mean, result.variance


@pytest.mark.parametrize("batch", [(), (2,)])
def test_objective_gradient_and_prediction_equal_gpytorch_s(batch):
    given, queries = example(*batch), points(5)
    peer, model = scrambled(heteroskedastic(*given, PeerExact, batch)), heteroskedastic(*given, batch=batch)
    model.load_state_dict(peer.state_dict(), strict=True)
    peer.load_state_dict(model.state_dict(), strict=True)
    with exactly():
        assert_close(*[gradients(objective(m), m.parameters()) for m in (model, peer)])
        assert all(module.training for module in model.modules())
        assert_close(*[observed(m.eval(), queries) for m in (model, peer)])


def test_copies_keep_the_noise_model_s_term():
    model = scrambled(heteroskedastic(*example()))
    expected = gradients(objective(model), model.parameters())
    for twin in copy.deepcopy(model), pickle.loads(pickle.dumps(model)):
        assert_close(gradients(objective(twin), twin.parameters()), expected)


def test_a_change_to_the_noise_model_reaches_the_prediction():
    (x, y, levels), queries = example(), points(5)
    model = heteroskedastic(x, y, levels).eval()
    observed(model, queries)
    model.likelihood.noise_covar.noise_model.set_train_data(targets=-levels)
    assert_close(observed(model, queries), observed(heteroskedastic(x, y, -levels).eval(), queries))


def test_fit_finds_where_the_noise_is_large():
    x = torch.linspace(0, 1, 50)
    variances = (0.05 + 0.4 * x).square()
    y = 100 + torch.sin(6 * x) + variances.sqrt() * torch.randn(50)
    model = heteroskedastic(x, y, variances.log() + 0.2 * torch.randn(50))
    covary.fit(model, max_iterations=40)
    assert (model.likelihood.noise_covar(x).diagonal() / variances).log().abs().mean() < 0.2


@pytest.mark.parametrize(("suffix", "dtype"), [(".pt", torch.float32), (".pt2", torch.float64)])
def test_the_noise_model_is_frozen_and_exported_too(suffix, dtype, tmp_path):
    model, queries = scrambled(heteroskedastic(*example())).eval(), points(70)
    assert_close(covary.freeze(model, likelihood=model.likelihood)(queries), observed(model, queries))
    report = covary.export(model, tmp_path / f"gp{suffix}", likelihood=model.likelihood, dtype=dtype)
    assert report.max_error < (1e-4 if dtype == torch.float32 else 1e-10)


def test_the_likelihood_asks_for_the_right_points():
    model = heteroskedastic(*example()).eval()
    with pytest.raises(ValueError, match="needs the points"):
        model.likelihood(model(points(3)))
    with pytest.raises(errors.ShapeError, match="same inputs"):
        model.likelihood(model(points(3)), points(4))


@pytest.mark.parametrize("rank", [1, 3])
def test_task_noise_has_gpytorch_s_correlations(rank):
    ours, theirs = (
        gp.likelihoods._MultitaskGaussianLikelihoodBase(
            3, gp.likelihoods.noise_models.MultitaskHomoskedasticNoise(3), rank
        )
        for gp in (covary, gpytorch)
    )
    ours.load_state_dict(scrambled(theirs).state_dict(), strict=True)
    deviations = theirs.noise_covar.noise.sqrt()
    block = theirs._eval_corr_matrix() * deviations * deviations.unsqueeze(-1)
    latent = covary.distributions.MultitaskMultivariateNormal(torch.zeros(2, 3), torch.eye(6))
    assert_close(ours(latent).covariance_matrix, torch.eye(6) + torch.block_diag(block, block))


@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::RuntimeWarning", "ignore::torch.jit.TracerWarning")
def test_a_trace_that_could_not_train_the_noise_model_is_refused():
    noise = heteroskedastic(*example()).likelihood.noise_covar
    with pytest.raises(errors.ExportError, match="eval"):
        torch.jit.trace(lambda x: noise(x).diagonal(), points(3))


# Noise for several tasks, against the dense formulas.


class Tasks(Exact):
    def __init__(self, x, y, likelihood):
        super().__init__(x, y, covary.kernels.MultitaskKernel(covary.kernels.RBFKernel(), 2), likelihood)

    def forward(self, x):
        return covary.distributions.MultitaskMultivariateNormal(x.new_zeros(*x.shape[:-1], 2), self.covar_module(x))


def assert_follows_dense_formulas(model, noise, keep=slice(None)):
    """The objective and the mean of a GP with mean zero, given the noise's matrix and the rows that are observed."""
    (x,), z = model.train_inputs, points(3)
    y, kernel = model.train_targets.flatten()[keep], model.covar_module
    covariance = (kernel(x).to_dense() + noise)[keep][:, keep]
    evidence = torch.distributions.MultivariateNormal(torch.zeros_like(y), covariance).log_prob(y)
    assert_close(objective(model.train()), evidence / len(y))
    expected = kernel(z, x).to_dense()[:, keep] @ torch.linalg.solve(covariance, y)
    assert_close(model.eval()(z).mean.flatten(), expected)
    assert_close(covary.freeze(model)(z)[0].flatten(), expected)


def task_noise(kind):
    """A noise model of two tasks, and its variances at some points."""
    models = covary.likelihoods.noise_models
    if kind == "known":
        known = 0.05 + torch.rand(6, 2)
        return models.FixedGaussianNoise(known), lambda x: known
    if kind == "predicted":
        inner = Tasks(points(5), torch.randn(5, 2), covary.likelihoods.MultitaskGaussianLikelihood(2)).eval()
        return models.HeteroskedasticNoise(inner), lambda x: softplus(inner.eval()(x).mean) + 1e-4

    class Doubled(models.MultitaskHomoskedasticNoise):
        def forward(self, *params, **kwargs):
            return super().forward(*params, **kwargs) * 2

    doubled = scrambled(Doubled(2))
    return doubled, lambda x: 2 * doubled.noise.expand(len(x), 2)


@pytest.mark.parametrize("rank", [0, 1])
@pytest.mark.parametrize("kind", ["known", "predicted", "overridden"])
def test_any_noise_model_serves_several_tasks(kind, rank):
    (noise_model, variances), x = task_noise(kind), points(6)
    likelihood = covary.likelihoods._MultitaskGaussianLikelihoodBase(2, noise_model, rank)
    correlations = likelihood._eval_corr_matrix() if rank else torch.eye(2)
    blocks = [correlations * row.sqrt() * row.sqrt().unsqueeze(-1) for row in variances(x)]
    assert_follows_dense_formulas(Tasks(x, torch.randn(6, 2), likelihood), torch.block_diag(*blocks))


def test_known_noise_of_several_tasks_grows_with_a_fantasy():
    x, y, known = points(6), torch.randn(6, 2), 0.05 + torch.rand(6, 2)
    noise_model = covary.likelihoods.noise_models.FixedGaussianNoise(known[:4])
    model = Tasks(x[:4], y[:4], covary.likelihoods._MultitaskGaussianLikelihoodBase(2, noise_model)).eval()
    assert_follows_dense_formulas(model.get_fantasy_model(x[4:], y[4:], noise=known[4:]), known.flatten().diag())


def test_an_override_gives_each_point_its_own_covariance_of_the_tasks():
    roots = 0.3 * torch.randn(6, 2, 2)
    noise = torch.block_diag(*(roots @ roots.mT + 0.01 * torch.eye(2)))

    class PerPoint(covary.likelihoods.MultitaskGaussianLikelihood):
        def _shaped_noise_covar(self, shape, add_noise=True, interleaved=True):
            return covary.operators.DenseLinearOperator(noise)

    assert_follows_dense_formulas(Tasks(points(6), torch.randn(6, 2), PerPoint(2)), noise)
    by_task = covary.distributions.MultitaskMultivariateNormal(torch.zeros(6, 2), torch.eye(12), interleaved=False)
    with pytest.raises(NotImplementedError, match="ignores interleaved="):
        PerPoint(2)(by_task)


@pytest.mark.parametrize("flags", [{"add_noise": False}, {"interleaved": False}])
def test_the_flags_of_the_task_noise_are_gpytorch_s(flags):
    ours, theirs = (gp.likelihoods.MultitaskGaussianLikelihood(2, rank=1) for gp in (covary, gpytorch))
    ours.load_state_dict(scrambled(theirs).state_dict())
    assert_close(*(part._shaped_noise_covar(torch.Size([3, 2]), **flags).to_dense() for part in (ours, theirs)))


# Known noise and the model's scale.


def in_units(scale, variance, dtype, sparse):
    x = torch.linspace(0, 1, 10, dtype=dtype)
    likelihood = covary.likelihoods.FixedNoiseGaussianLikelihood(torch.full_like(x, variance * scale**2))
    kernel = covary.kernels.MaternKernel(1.5)
    if sparse:
        kernel = covary.kernels.InducingPointKernel(kernel, x[::2], likelihood)
    kernel = covary.kernels.ScaleKernel(
        kernel, outputscale_constraint=covary.constraints.Positive(torch.exp, torch.log)
    )
    model = Exact(x, scale * torch.sin(6 * x), kernel, likelihood).to(dtype)
    kernel.outputscale = scale**2
    return model


@pytest.mark.filterwarnings("error::covary.errors.NumericalWarning")
@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("variance", [0.01, 0.0])
@pytest.mark.parametrize("scale", [1e-5, 1e3])
def test_known_noise_means_the_same_in_any_units(scale, variance, dtype, sparse):
    scaled, plain = (in_units(size, variance, dtype, sparse) for size in (scale, 1.0))
    tolerances, z = {"rtol": 2e-3, "atol": 2e-3, "check_dtype": False}, torch.tensor([0.3, 0.71], dtype=dtype)
    assert_close(objective(scaled) + math.log(scale), objective(plain), **tolerances)
    found, expected = scaled.eval()(z), plain.eval()(z)
    assert_close([found.mean / scale, found.stddev / scale], [expected.mean, expected.stddev], **tolerances)


def test_small_known_noise_is_used_as_given_unless_a_floor_is_set():
    likelihood = covary.likelihoods.FixedNoiseGaussianLikelihood(torch.full((6,), 1e-8))
    assert_follows_dense_formulas(Exact(*data(6), None, likelihood), 1e-8 * torch.eye(6))
    with covary.settings.min_fixed_noise(double_value=0.1), pytest.warns(errors.NumericalWarning, match="up to 0.1"):
        likelihood = covary.likelihoods.FixedNoiseGaussianLikelihood(torch.zeros(6))
    assert_follows_dense_formulas(Exact(*data(6), None, likelihood), 0.1 * torch.eye(6))


def test_the_expected_score_under_no_noise_is_finite_and_follows_the_units():
    likelihood, y = covary.likelihoods.FixedNoiseGaussianLikelihood(torch.zeros(3)), torch.randn(3)
    f = covary.distributions.MultivariateNormal(y + 1e-5, 1e-10 * torch.eye(3))
    assert_close(likelihood.expected_log_prob(100 * y, f * 100) + math.log(100), likelihood.expected_log_prob(y, f))


# Noise that follows from the targets.


@pytest.mark.parametrize("batch", [(), (2,)])
def test_a_dirichlet_fantasy_takes_its_noise_from_the_transformed_targets(batch):
    x, z = points(9), points(3)

    def classifier(count):
        likelihood = covary.likelihoods.DirichletClassificationLikelihood(torch.arange(count) % 3, 0.05, dtype=x.dtype)
        return Exact(x[:count], likelihood.transformed_targets, None, likelihood, batch=(3,)).eval()

    whole, part = classifier(9), classifier(7)
    fantasy = part.get_fantasy_model(x[7:], whole.train_targets[:, 7:].expand(*batch, -1, -1))
    assert_close(fantasy(z).mean, whole(z).mean.expand(*batch, -1, -1))
    with pytest.raises(ValueError, match="not the transformed_targets"):
        part.get_fantasy_model(x[7:], torch.randn(3, 2))


def test_the_likelihood_for_missing_observations_leaves_them_out_of_an_exact_model():
    x, y = data(8)
    y[[1, 6]] = torch.nan
    model, keep = Exact(x, y, None, covary.likelihoods.GaussianLikelihoodWithMissingObs()), ~y.isnan()
    assert_follows_dense_formulas(model, model.likelihood.noise * torch.eye(8), keep)
    assert covary.fit(model).objective == pytest.approx(covary.fit(Exact(x[keep], y[keep])).objective, abs=1e-3)


@pytest.mark.parametrize("kind", ["LaplaceLikelihood", "StudentTLikelihood"])
def test_a_likelihood_s_batch_never_lines_up_with_the_points_of_several_outputs(kind):
    f = covary.distributions.MultitaskMultivariateNormal(torch.randn(2, 2, 3), torch.eye(6))
    with pytest.raises(errors.ShapeError, match=r"batch_shape=\(2, 1\)"):
        getattr(covary.likelihoods, kind)(batch_shape=[2]).expected_log_prob(f.mean, f)
    batch, single = (
        scrambled(getattr(covary.likelihoods, kind)(batch_shape=[2, 1])),
        getattr(covary.likelihoods, kind)(),
    )
    single.initialize(**{name: parameter[1, 0] for name, parameter in batch.named_parameters()})
    assert_close(batch.expected_log_prob(f.mean, f)[1], single.expected_log_prob(f.mean[1], f[1]))
