"""The scikit-learn estimators."""

import pickle

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.base import clone
from sklearn.datasets import make_blobs
from sklearn.exceptions import NotFittedError
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import ConstantKernel, Matern, WhiteKernel
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_dataframe_column_names_consistency, check_estimator
from support.model_files import gp_of
from support.shared import SHARED, needs_shared
from support.tables import mixed, smooth

import covary
from covary.automatic.kernel_text import KERNELS, parse
from covary.automatic.seasons import DAY, YEAR, seasons
from covary.errors import GPInputWarning, NanError, TableError
from covary.models.exact_conditioning import training_covariance
from covary.sklearn import GPClassifier, GPRegressor


def rmse(a, b):
    return np.sqrt(np.mean((np.asarray(a) - np.asarray(b)) ** 2))


@pytest.mark.parametrize("kind", [GPRegressor, GPClassifier])
@pytest.mark.parametrize("kernel", ["rbf", pytest.param(None, marks=pytest.mark.slow)])
def test_scikit_learns_checks_pass(kind, kernel):
    results = check_estimator(kind(kernel), on_skip=None)
    assert sum(result["status"] == "passed" for result in results) > 45
    check_dataframe_column_names_consistency(kind.__name__, kind(kernel))


def test_predictions_are_scikit_learns_at_the_same_hyperparameters():
    x, y = smooth()
    x, y = x * [1e3, 1e-3] + [1e6, 0], 1e-7 * y + 3e-6
    ours, query = GPRegressor("matern32").fit(x[:50], y[:50]), x[50:]
    model = gp_of(ours)
    scaled = model.kernel.kernels[0]
    lengths = scaled.base_kernel.kernels[0].lengthscale.numpy()[0] * x[:50].std(0)
    kernel = ConstantKernel(scaled.outputscale.item()) * Matern(lengths, nu=1.5) + WhiteKernel(model.noise)
    level, spread = y[:50].mean() + model.level * y[:50].std(), y[:50].std()
    theirs = GaussianProcessRegressor(kernel, alpha=0, optimizer=None).fit(x[:50], (y[:50] - level) / spread)
    mean, covariance = theirs.predict(query, return_cov=True)
    np.testing.assert_allclose(ours.predict(query), level + spread * mean, rtol=1e-8)
    np.testing.assert_allclose(ours.predict(query, return_cov=True)[1] / spread**2, covariance, atol=1e-8)
    np.testing.assert_allclose(ours.predict(query, return_std=True)[1], spread * covariance.diagonal() ** 0.5, 1e-7)
    assert ours.summaries_[0].log_evidence * 50 == pytest.approx(theirs.log_marginal_likelihood_value_, abs=1e-6)


@pytest.mark.parametrize("method", ["dense", "state-space", "vecchia", "variational"])
def test_each_method_learns_and_leaves_one_out(method):
    x, y = smooth(70, 1)
    fitted = GPRegressor("matern52", method=method).fit(x, y)
    assert fitted.summaries_[0].method == method
    assert rmse(fitted.predict(x), np.sin(2 * x[:, 0])) < 0.06
    model = gp_of(fitted)
    precision = np.linalg.inv(training_covariance(model).to_dense().numpy())
    mean, std = fitted.leave_one_out()
    residual = (y - y.mean()) / y.std() - model.level
    np.testing.assert_allclose(mean, y - y.std() * (precision @ residual) / precision.diagonal(), atol=1e-6)
    np.testing.assert_allclose(std, y.std() / precision.diagonal() ** 0.5, rtol=1e-6)


@pytest.mark.parametrize(
    ("width", "kernel", "method"),
    [(1, "matern32", "state-space"), (1, "rq", "vecchia"), (2, "rbf", "vecchia"), (4, "rbf", "variational")],
)
def test_the_method_follows_size_and_dimension(set_sizes, width, kernel, method):
    set_sizes(AUTO_STATE_SPACE_ROWS=30, AUTO_DENSE_ROWS=40, AUTO_VECCHIA_COLUMNS=3)
    set_sizes(AUTO_COMPARED_ROWS={"dense": 30, "state-space": 10_000})
    x, y = smooth(50, width)
    fitted = GPRegressor(kernel).fit(x, y)
    assert fitted.summaries_[0].method == method and fitted.score(x, y) > 0.9


@pytest.mark.parametrize(("truth", "expected"), [(0.5, "matern12"), (np.inf, "rbf")])
def test_the_evidence_finds_the_smoothness_and_the_relevant_column(truth, expected):
    random = np.random.default_rng(1)
    x = random.uniform(0, 6, (150, 2))
    y = np.linalg.cholesky(Matern(0.7, nu=truth)(x[:, :1]) + 1e-4 * np.eye(150)) @ random.normal(size=150)
    (summary,) = GPRegressor().fit(x, y).summaries_
    assert summary.kernel.startswith(expected) and summary.relevance[0] > 0.99


def test_copied_rows_do_not_collapse_the_noise_but_true_repeats_count():
    x, y = smooth(60, 4)
    y = y + 0.3 * np.random.default_rng(1).normal(size=60)
    assert GPRegressor("rbf").fit(np.tile(x, (2, 1)), np.tile(y, 2)).summaries_[0].noise_std > 0.2
    levels = np.repeat(np.arange(4.0), 40)[:, None]
    scores = (levels[:, 0] + 0.5 * np.random.default_rng(2).normal(size=160)).round()
    assert GPRegressor("rbf").fit(levels, scores).summaries_[0].noise_std == pytest.approx(0.57, abs=0.08)


def test_a_series_gets_its_trend_and_its_season():
    when, random = pd.date_range("2000-01-01", periods=120, freq="MS"), np.random.default_rng(0)
    years = (when - when[0]).days.to_numpy() / 365.25
    y = 3 * years + 2 * np.sin(2 * np.pi * years) + np.cos(4 * np.pi * years) + 0.2 * random.normal(size=120)
    table = pd.DataFrame({"when": when})
    fitted = GPRegressor().fit(table[:96], y[:96])
    assert fitted.summaries_[0].periods == (("when", pytest.approx(YEAR)),)
    assert rmse(fitted.predict(table[96:]), y[96:]) < 0.6


@pytest.mark.parametrize(("growth", "drift"), [(0, "matern12"), (0.5, "matern32")])
def test_a_season_that_grows_goes_on_growing(growth, drift):
    years = np.arange(120) / 12
    truth = 3 * years + (1 + growth * years) * (2 * np.sin(2 * np.pi * years) + np.cos(4 * np.pi * years))
    y = truth + 0.2 * np.random.default_rng(0).normal(size=120)
    fitted = GPRegressor().fit(years[:96, None], y[:96])
    assert fitted.summaries_[0].kernel.endswith(f"periodic * {drift}")
    assert rmse(fitted.predict(years[96:, None]), truth[96:]) < 0.5


def test_seasons_are_found_where_there_are_some():
    random, hours = np.random.default_rng(0), np.sort(np.random.default_rng(1).permutation(24 * 200)[:4000])
    walk = 0.05 * random.normal(size=4000).cumsum() + 0.3 * random.normal(size=4000)
    busy = 2.0 * (hours % 24 >= 8) * (hours % 24 < 18) + (hours // 24 % 7 >= 5)
    assert [season.period for season in seasons(3600.0 * hours, walk + busy, True)][:2] == [DAY, 7 * DAY]
    assert seasons(1.0 * hours, walk + np.sin(hours / 5), False)[0].period == pytest.approx(10 * np.pi, rel=1e-3)
    assert seasons(1.0 * hours, walk, False) == []


def test_a_table_may_hold_dates_and_categories():
    table, y = mixed(80)
    fitted = GPRegressor("rbf").fit(table[:60], y[:60])
    assert [column.kind for column in fitted.columns_] == ["number", "category", "date"]
    assert rmse(fitted.predict(table[60:]), y[60:]) < 2
    respelled = table.assign(
        site=pd.Categorical(table.site, ["west", "south", "north"]),
        when=table.when.dt.tz_localize("UTC").dt.tz_convert("Asia/Tokyo"),
    )
    np.testing.assert_array_equal(fitted.predict(respelled), fitted.predict(table))
    with pytest.warns(GPInputWarning, match="'site'.*'east'"):
        new = fitted.predict(table.assign(site="east"), return_std=True)[1]
    assert (new > 2 * fitted.predict(table, return_std=True)[1]).all()
    only = GPRegressor().fit(table[["site"]], y)
    assert rmse(only.predict(table[["site"]]), pd.Series(y).groupby(table.site).transform("mean")) < 2


def test_several_targets_are_predicted_and_sampled_as_each_alone():
    x, y = smooth(30)
    both = GPRegressor("rbf").fit(x, pd.DataFrame({"a": y, "b": 100 * x[:, 1] + 10 * y}))
    mean, covariance = both.predict(x[:3] + 0.3, return_cov=True)
    alone = GPRegressor("rbf").fit(x, y).predict(x[:3] + 0.3, return_cov=True)
    np.testing.assert_allclose(mean[:, 0], alone[0], rtol=1e-6)
    np.testing.assert_allclose(covariance[..., 0], alone[1], atol=1e-8)
    draws = both.sample_y(x[:3] + 0.3, 20_000)
    assert both.target_names_ == ("a", "b") and draws.shape == (3, 2, 20_000)
    np.testing.assert_allclose((draws.mean(-1) - mean) / draws.std(-1), 0, atol=0.03)
    np.testing.assert_allclose(np.cov(draws[:, 1]), covariance[..., 1], atol=0.05 * covariance[..., 1].max())


def test_known_noise_discounts_the_rows_that_have_much():
    x, y = smooth(60, 1)
    noise = np.where(np.arange(60) % 3, 0.01, 400.0)
    fitted = GPRegressor("rbf").fit(x, y + 20 * (noise > 1), noise=noise)
    assert rmse(fitted.predict(x), np.sin(2 * x[:, 0])) < 0.08
    assert GPRegressor("rbf", noise=0.25).fit(x, y).summaries_[0].noise_std == pytest.approx(0.5)


def test_a_kernel_object_is_copied_and_works_in_a_grid_search():
    x, y = smooth(40)
    kernel = covary.kernels.MaternKernel(1.5, active_dims=[0])
    grid = {"gpregressor__kernel": ["linear", kernel]}
    search = GridSearchCV(make_pipeline(StandardScaler(), GPRegressor()), grid, cv=2).fit(x, y)
    assert search.best_index_ == 1 and search.best_score_ > 0.9 and not kernel.raw_lengthscale.any()
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(search)).predict(x), search.predict(x))


def test_results_do_not_depend_on_torchs_modes():
    x, y = smooth(30)
    expected = GPRegressor("rbf").fit(x, y).predict(x)
    torch.set_default_dtype(torch.float32)
    try:
        with torch.inference_mode():
            np.testing.assert_allclose(GPRegressor("rbf").fit(x, y).predict(x), expected, atol=1e-4)
    finally:
        torch.set_default_dtype(torch.float64)


@pytest.mark.parametrize("count", [2, 3])
def test_probabilities_are_near_the_true_ones(count):
    centres = 2.0 * np.eye(3)[:count, :2]
    x, y = make_blobs(700, centers=centres, random_state=0)
    names = np.array(["ash", "elm", "oak"])
    fitted = GPClassifier("rbf").fit(x[:300], names[y[:300]])
    truth = np.exp(-0.5 * ((x[300:, None] - centres) ** 2).sum(-1))
    assert np.abs(fitted.predict_proba(x[300:]) - truth / truth.sum(-1, keepdims=True)).mean() < 0.05
    assert set(fitted.predict(x)) == set(names[:count]) and fitted.leave_one_out().shape == (300, count)
    assert fitted.predict_proba(x).min() > 1e-3
    assert fitted.predict_proba([[1e3, -1e3]]).max() < 0.7


@pytest.mark.parametrize("method", ["state-space", "vecchia", "variational"])
def test_each_method_classifies(method):
    x = np.linspace(0, 3, 45)[:, None]
    labels = x[:, 0].clip(0, 2.9).astype(int)
    assert GPClassifier("matern32", method=method).fit(x, labels).score(x, labels) > 0.95


def test_text_is_a_sum_of_products():
    assert parse(" Matern52+periodic * (rbf + linear)") == [["matern52"], ["periodic", [["rbf"], ["linear"]]]]
    x, y = smooth(30, 1)
    text = "constant + periodic * (rq + linear)"
    assert GPRegressor(text).fit(x, y).summaries_[0].kernel == text


@settings(max_examples=200)
@given(st.lists(st.sampled_from([*KERNELS, *"+*() +*().[é\0", "(" * 200]), max_size=12).map(" ".join))
def test_any_text_is_parsed_or_refused(text):
    try:
        assert all(parse(text))
    except ValueError as error:
        assert "Cannot read the kernel" in str(error)


@pytest.mark.parametrize(
    ("options", "change", "error", "words"),
    [
        ({"kernel": "__import__('os')"}, {}, ValueError, "'__import__' is not a kernel"),
        ({"kernel": "rbf rbf"}, {}, ValueError, r"where \+ or \*"),
        ({"kernel": Matern()}, {}, TypeError, "covary.kernels"),
        ({"method": "fast"}, {}, ValueError, "dense, state-space"),
        ({"method": "state-space"}, {}, ValueError, "one input"),
        ({"device": "abacus"}, {}, ValueError, "'abacus'"),
        ({"noise": -1}, {}, ValueError, "at least 0"),
        ({}, {"dose": [1.0, np.inf, 2.0]}, NanError, "'dose' holds 1 infinite values of 3, the first at index 1"),
        ({}, {"dose": [1.0, "lots", 2.0]}, TableError, "'dose' mixes numbers with 'lots'"),
    ],
)
def test_a_mistake_is_named_and_leaves_the_estimator_as_it_was(options, change, error, words):
    table, y = mixed(3)
    estimator = GPRegressor(**options)
    with pytest.raises(error, match=words):
        estimator.fit(table.assign(**change), y)
    assert vars(estimator).keys() == vars(clone(estimator)).keys()
    with pytest.raises(NotFittedError):
        estimator.predict(table)


@needs_shared
def test_carbon_dioxide_is_forecast_within_two_ppm():
    table = pd.read_csv(SHARED / "data" / "co2_weekly.csv", parse_dates=["date"]).dropna()
    seen, later = (table[(table.date.dt.year <= 1996) == side] for side in (True, False))
    assert rmse(GPRegressor().fit(seen[["date"]], seen.co2).predict(later[["date"]]), later.co2) < 2


@pytest.mark.parametrize("kernel", [None, "rbf"])
def test_a_series_without_noise_is_interpolated(kernel):
    x = np.linspace(0, 6, 520)[:, None]
    assert GPRegressor(kernel).fit(x, np.tanh(x[:, 0] - 3)).score(x + 0.005, np.tanh(x[:, 0] - 2.995)) > 0.9999


def test_times_of_day_and_durations_are_numbers_and_labels_keep_their_type():
    hours = np.linspace(0, 23, 24)
    table = pd.DataFrame(
        {"at": (pd.Timestamp(0) + pd.to_timedelta(hours, "h")).time, "for": pd.to_timedelta(hours, "s")}
    )
    fitted = GPClassifier("rbf").fit(table, pd.Series(hours // 12, dtype="Int64"))
    assert [column.kind for column in fitted.columns_] == ["time", "number"]
    assert fitted.predict(table[::23]).tolist() == [0, 1] and fitted.classes_.dtype.kind == "i"


@pytest.mark.parametrize("cells", [["1.5", "-2", "3e4"], ["2024-01-01", "2024-02-01T10:00Z", "1/3/2024"]])
def test_numbers_or_dates_held_as_text_draw_a_warning_unless_they_are_declared_categories(cells, recwarn):
    table = pd.DataFrame({"held": cells})
    GPRegressor().fit(table.astype("category"), [1, 2, 4])
    assert not [each for each in recwarn if each.category is GPInputWarning]
    with pytest.warns(GPInputWarning, match="'held' holds numbers or dates as text"):
        GPRegressor().fit(table, [1, 2, 4])


def test_numbers_held_as_text_are_predicted_as_numbers():
    table, y = mixed(20)
    fitted = GPRegressor("rbf").fit(table, y)
    np.testing.assert_array_equal(fitted.predict(table.assign(dose=table.dose.map(repr))), fitted.predict(table))
    with pytest.raises(TableError, match="'dose' must hold numbers"):
        fitted.predict(table.assign(dose="lots"))


def test_a_regressor_that_is_given_labels_names_the_classifier():
    with pytest.raises(ValueError, match=r"'north'.*use GPClassifier"):
        GPRegressor().fit(np.arange(6.0).reshape(-1, 1), pd.Series(["north", "south"] * 3))
