"""A mixture of warped GPs predicts what draws from it show, in Python, from its file and when exported."""

import pickle

import numpy as np
import onnxruntime
import pytest
import torch
from scipy import optimize, stats
from support import mixtures
from support.mixtures import QUERY, X, Y

import covary
from covary import warps
from covary.automatic.observations import Normal, Support, knee_at
from covary.automatic.predictions import Component, Prediction
from covary.automatic.warp_records import warp_from_record, warp_to_record

LEVELS = [0.025, 0.3, 0.5, 0.975]
HOLED = np.where([[0, 0], [1, 0], [0, 1], [1, 1]], np.nan, QUERY)


@pytest.fixture(scope="module")
def fitted():
    return mixtures.fitted()


@pytest.fixture(scope="module")
def draws():
    return mixtures.draws(QUERY, 400_000)


def test_the_moments_are_those_of_draws(fitted, draws):
    mean, std = fitted.predict(QUERY, return_std=True)
    np.testing.assert_allclose([mean, std], [draws.mean(0), draws.std(0)], rtol=0.01)
    np.testing.assert_array_equal(fitted.predict(QUERY), mean)
    scale = np.outer(std, std)
    np.testing.assert_allclose(fitted.predict(QUERY, return_cov=True)[1] / scale, np.cov(draws.T) / scale, atol=0.015)


def test_the_quantiles_are_those_of_draws(fitted, draws):
    expected = np.quantile(draws, LEVELS, 0).T
    np.testing.assert_allclose(fitted.predict_quantiles(QUERY, LEVELS), expected, rtol=0.015, atol=0.005)


def test_samples_are_joint(fitted, draws):
    own = fitted.sample_y(QUERY, 100_000).T
    np.testing.assert_allclose(np.quantile(own, LEVELS, 0), np.quantile(draws, LEVELS, 0), rtol=0.03, atol=0.01)
    np.testing.assert_allclose(np.corrcoef(own.T), np.corrcoef(draws.T), atol=0.02)


@pytest.mark.parametrize("row", [0, 7])
def test_a_row_that_is_left_out_is_predicted_as_a_new_one(fitted, row):
    draws = mixtures.draws(X[[row]], 200_000, without=row)
    np.testing.assert_allclose(np.array(fitted.leave_one_out())[:, row], [draws.mean(), draws.std()], rtol=0.015)


def test_counts_get_whole_quantiles_and_samples(fitted):
    counts = mixtures.fitted(whole=True)
    expected = fitted.predict_quantiles(QUERY, LEVELS).round()
    np.testing.assert_array_equal(counts.predict_quantiles(QUERY, LEVELS), expected)
    assert set(counts.sample_y(QUERY, 50).ravel()) <= set(range(1000))


@pytest.mark.parametrize("seed", range(8))
def test_quantiles_are_found_however_far_apart_the_members_are(seed):
    random, levels = np.random.default_rng(seed), [1e-6, *LEVELS, 0.9999]
    weights, means, stds = -np.sort(-random.dirichlet([0.5] * 4)), random.normal(0, 2, 4), random.lognormal(-1, 1.2, 4)
    components = [
        Component(Normal(0, 1, 0, warps.Log() if i % 2 else None), *torch.tensor([[w], [m], [s**2]]), None)
        for i, (w, m, s) in enumerate(zip(weights, means, stds, strict=True))
    ]
    found = Prediction(components, Support()).quantiles(levels)[0]

    def excess(y, level):
        scores = (np.array([y, np.log(y) if y > 0 else -np.inf] * 2) - means) / stds
        return weights @ stats.norm.cdf(scores) - level

    expected = [optimize.brentq(excess, -1e4, 1e40, (level,), maxiter=1000) for level in levels]
    np.testing.assert_allclose(found, expected, rtol=1e-6, atol=1e-6)


@pytest.mark.parametrize("levels", [0.5, [], [0.0], [95], [np.nan], [[0.5]], ["low"]])
def test_levels_that_are_not_shares_are_refused(fitted, levels):
    with pytest.raises(ValueError, match="between 0 and 1"):
        fitted.predict_quantiles(QUERY, levels)


def everything(estimator, x):
    mean, std = estimator.predict(x, return_std=True)
    return [mean, std**2, estimator.predict(x, return_cov=True)[1], estimator.predict_quantiles(x, LEVELS)]


def test_a_file_and_a_pickle_predict_the_same_to_the_last_bit(fitted, tmp_path):
    covary.save(fitted, tmp_path / "m.covary")
    pickled = pickle.dumps(fitted)
    assert b"covary.automatic" not in pickled and b"torch" not in pickled
    for copy in (covary.load(tmp_path / "m.covary"), pickle.loads(pickled)):
        np.testing.assert_equal(everything(copy, HOLED), everything(fitted, HOLED))
        np.testing.assert_equal(copy.leave_one_out(), fitted.leave_one_out())
        assert copy.summaries_ == fitted.summaries_ and copy.summaries_[0].warp == "Log"


def test_a_pickle_whose_device_is_gone_predicts_on_the_cpu():
    (estimator := mixtures.fitted()).device = "cuda:99"
    with pytest.warns(covary.errors.GPInputWarning, match="CPU"):
        copy = pickle.loads(pickle.dumps(estimator))
    np.testing.assert_array_equal(copy.predict(QUERY), estimator.predict(QUERY))


def test_each_warp_comes_back_from_its_record():
    y, skewed = torch.tensor([0.1, 0.7]), warps.SinhArcsinh(0.2, 0.3).initialize(skew=-0.4, tail=0.7)
    for warp in (warps.Log(0.1), warps.Arcsinh(0.3), warps.BoxCox(0.3, 0.1, 1.7), skewed):
        assert torch.equal(warp_from_record(warp_to_record(warp.requires_grad_(False)))(y), warp(y))


@pytest.mark.slow
@pytest.mark.parametrize("ending", [".pt", ".onnx", ".pt2"])
def test_an_exported_mixture_takes_missing_inputs_and_gives_everything(fitted, ending, tmp_path):
    report = covary.export(fitted, path := tmp_path / f"m{ending}", covariance=True, quantiles=LEVELS)
    assert list(report.errors) == ["mean", "variance", "covariance", "quantiles"]
    if ending == ".onnx":
        found = onnxruntime.InferenceSession(path).run(None, {"x": HOLED})
    else:
        found = (torch.jit.load(path) if ending == ".pt" else torch.export.load(path).module())(torch.tensor(HOLED))
    for got, want in zip(found, everything(fitted, HOLED), strict=True):
        np.testing.assert_allclose(got, want, rtol=1e-6, atol=1e-7)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "options"), [("m.c", {}), ("m.onnx", {"rows": 2}), ("m.pt", {"gradients": True})])
def test_the_other_forms_of_export_take_a_mixture(fitted, name, options, tmp_path):
    assert covary.export(fitted, tmp_path / name, quantiles=LEVELS, **options).max_error < 1e-5


def test_several_frozen_targets_are_tasks_and_the_mean_alone_is_still_the_mean():
    both, x = mixtures.fitted(y=np.c_[Y, Y[::-1]]), torch.tensor(QUERY)
    mean, quantiles, slopes = covary.freeze(both, variance=False, quantiles=LEVELS, gradients=True)(x)
    np.testing.assert_allclose(mean, both.predict(QUERY), rtol=1e-9)
    np.testing.assert_allclose(quantiles, both.predict_quantiles(QUERY, LEVELS), rtol=1e-6, atol=1e-8)
    step = np.array([1e-5, 0])
    np.testing.assert_allclose(slopes[..., 0], (both.predict(QUERY + step) - both.predict(QUERY - step)) / 2e-5, 1e-3)
    np.testing.assert_allclose(covary.freeze(both, variance=False)(x), mean, rtol=1e-9)


def test_a_logarithm_goes_on_as_its_tangent_above_the_knee():
    warp, one = warps.Log(), torch.ones(1, dtype=torch.float64)
    halves = [
        Component(Normal(0, 1, 0, warp, knee=knee_at(5 * one, warp)), one / 2, one, s * one, None) for s in (4, 9)
    ]
    random, prediction = np.random.default_rng(0), Prediction(halves, Support(0.0))
    z = 1 + random.choice([2, 3], 400_000) * random.normal(size=400_000)
    y = np.where(z < np.log(5), np.exp(z), 5 * (1 + z - np.log(5)))
    np.testing.assert_allclose([prediction.mean.item(), prediction.variance.item()], [y.mean(), y.var()], rtol=0.01)
    np.testing.assert_allclose(prediction.quantiles(LEVELS)[0], np.quantile(y, LEVELS), rtol=0.03)
