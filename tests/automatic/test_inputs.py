"""Missing and wild inputs, rows with huge known noise, and places on the sphere, under any recipe."""

import numpy as np
import pandas as pd
import pytest
import torch

import covary
from covary.automatic.columns import Column
from covary.automatic.inputs import globe_of
from covary.errors import NanError, ShapeError
from covary.sklearn import GPClassifier, GPRegressor


def table(count, seed):
    random = np.random.default_rng(seed)
    x = random.normal(size=(count, 3))
    return x, 2 * x[:, 0] + np.sin(2 * x[:, 1]) + 0.3 * random.normal(size=count)


def holed(x, share):
    return np.where(np.random.default_rng(9).random(x.shape) < share, np.nan, x)


@pytest.mark.parametrize("share", [0, 0.1])
def test_intervals_hold_with_and_without_each_input(share):
    (x, y), (new, truth) = table(200, 0), table(1000, 1)
    fitted, widths = GPRegressor("matern52").fit(holed(x, share), y), []
    for missing in ([], [1], [0], [0, 1, 2]):
        low, high = fitted.predict_quantiles(np.where(np.isin(range(3), missing), np.nan, new), [0.05, 0.95]).T
        assert 0.85 < np.mean((low < truth) & (truth < high)) < 0.995
        widths.append(np.mean(high - low))
    assert widths == sorted(widths) and widths[0] < 2.2 and fitted.summaries_[0].suspects == ()


@pytest.mark.parametrize("method", ["dense", "vecchia", "variational"])
def test_each_method_takes_missing_numbers_and_categories(method, tmp_path):
    x, y = table(40, 0)
    frame = pd.DataFrame(holed(x[:, :2], 0.1), columns=["a", "b"]).assign(site=["east", "west", None, "east"] * 10)
    fitted = GPRegressor("matern32", method=method).fit(frame, y)
    assert fitted.summaries_[0].n_train == 40 - frame.isna().all(axis=1).sum() and fitted.score(frame, y) > 0.7
    covary.save(fitted, tmp_path / "m.covary")
    np.testing.assert_equal(covary.load(tmp_path / "m.covary").leave_one_out(), fitted.leave_one_out())


def test_a_classifier_is_less_sure_without_the_input_that_matters():
    x, y = table(80, 0)
    fitted, query = GPClassifier("rbf").fit(holed(x, 0.05), y > 0), np.array([[1.5, 0, 0], [np.nan, 0, 0]])
    sure, unsure = found = fitted.predict_proba(query)[:, 1]
    assert sure > 0.85 and 0.25 < unsure < 0.75
    frozen = covary.freeze(fitted)
    np.testing.assert_allclose(frozen(torch.tensor(query))[:, 1], found)
    with pytest.raises(NanError):
        frozen(torch.full((1, 3), torch.inf))
    with pytest.raises(ShapeError, match="1 columns"):
        frozen(torch.ones(2, 1))


@pytest.mark.parametrize("wild", [9999, -1e12])
def test_a_few_wild_inputs_are_listed_and_do_no_harm(wild):
    (x, y), (new, truth) = table(100, 0), table(200, 1)
    x[[5, 50], 0] = wild
    fitted = GPRegressor("matern52 + linear").fit(x, y)
    assert fitted.summaries_[0].suspects == (5, 50) and fitted.score(new, truth) > 0.93


def test_far_inputs_are_kept_if_their_targets_differ():
    x, y = table(100, 0)
    x[:3, 0], y[:3] = [100, 101, 102], 9
    fitted, query = GPRegressor("rbf").fit(x, y), [[101, *x[1, 1:]]]
    assert fitted.summaries_[0].suspects == () and fitted.predict(query) == pytest.approx(9, abs=1)
    assert GPClassifier().fit(x, x[:, 0] > 50).predict(query).all()


@pytest.mark.parametrize(("count", "value", "noise"), [(1, 1e9, 1e12), (2, 9999, 1e6), (25, -1e6, 1e12), (3, 1, 1e30)])
def test_a_row_with_huge_known_noise_counts_for_nothing(count, value, noise):
    x, y = table(40, 0)
    y, variances = 1 + np.exp(y / 2), np.full(40, 0.1)
    y[:count], variances[:count] = value, noise
    fitted, without = (GPRegressor("rbf").fit(x[i:], y[i:], noise=variances[i:]) for i in (0, count))
    np.testing.assert_allclose(fitted.predict(x, return_std=True), without.predict(x, return_std=True), rtol=1e-9)
    mean, std = (each[:count] for each in fitted.leave_one_out())
    assert std == pytest.approx(noise**0.5, rel=1e-4)
    np.testing.assert_allclose(mean, without.predict_quantiles(x[:count], [0.5])[:, 0], rtol=1e-9)


def test_a_peak_with_a_large_error_still_counts():
    x, y = np.arange(40.0)[:, None], np.random.default_rng(0).poisson(3, 40) + 1.0
    y[19:22] = 4000, 9000, 4000
    assert GPRegressor("matern32").fit(x, y, noise=y).predict(x)[20] > 5000


def test_places_are_on_a_sphere_without_a_seam(tmp_path):
    random = np.random.default_rng(0)
    places = pd.DataFrame({"Longitude": random.uniform(150, 210, 60), "lat": random.uniform(-30, 10, 60)})
    y = np.sin(places.Longitude / 9) + places.lat / 20 + 0.05 * random.normal(size=60)
    places["Longitude"] = (places.Longitude + 180) % 360 - 180
    fitted, seam = GPRegressor().fit(places, y), pd.DataFrame({"Longitude": [179.999, -179.999, 180], "lat": -10})
    np.testing.assert_allclose(found := fitted.predict(seam), np.sin(20) - 0.5, atol=0.1)
    assert np.ptp(found) < 1e-3 and len(fitted.summaries_[0].relevance) == 2
    covary.save(fitted, tmp_path / "m.covary")
    frozen = covary.freeze(covary.load(tmp_path / "m.covary"))
    np.testing.assert_allclose(frozen(torch.tensor(seam.to_numpy(float)))[0], found, rtol=1e-7)


@pytest.mark.parametrize(
    ("names", "values", "expected"),
    [
        (["site_lon", "Lat (deg)"], [200, -40], (1, 0)),
        (["decimalLatitude", "decimalLongitude"], [0, 0], (0, 1)),
        (["lat", "long"], [95, 0], ()),
        (["flat", "long"], [0, 0], ()),
        (["pickup_lat", "dropoff_lat", "lon"], [0, 0, 0], ()),
    ],
)
def test_a_place_needs_both_names_and_both_ranges(names, values, expected):
    assert globe_of(torch.tensor([values]).double(), [Column(name, "number") for name in names]) == expected
