"""The default recipe for a table with a time axis, on series whose truth is known."""

import numpy as np
import pandas as pd
import pytest

import covary
from covary import settings
from covary.automatic.seasons import DAY, YEAR
from covary.sklearn import GPRegressor

BAND = [0.025, 0.5, 0.975]


def dates(count, frequency, start="2000-01-01"):
    return pd.DataFrame({"when": pd.date_range(start, periods=count, freq=frequency)})


def noise(count, seed=0):
    return np.random.default_rng(seed).normal(size=count)


def rmse(found, truth):
    return np.sqrt(np.mean((found - truth) ** 2))


def periods(fitted):
    return [period for _, period in fitted.summaries_[0].periods]


def monthly(count):
    years = np.arange(count) / 12
    return dates(count, "MS"), years + 3 * np.sin(2 * np.pi * years) + np.cos(4 * np.pi * years)


@pytest.mark.parametrize("times", [dates(22, "YS"), np.arange(1990.0, 2012)[:, None], np.arange(22.0)[:, None]])
def test_a_rising_series_goes_on_rising_and_backcasts_fall(times):
    y = (1 + 0.7 * noise(22)).cumsum() - 8
    low, middle, high = GPRegressor().fit(times[3:17], y[3:17]).predict_quantiles(times, BAND).T
    assert (np.diff(middle[16:]) > 0).all()
    assert (np.diff(middle[:4]) > 0).all()
    assert (np.diff((high - low)[17:]) > 0).all()


def test_a_season_and_its_interval_grow_with_the_level():
    years = np.arange(96) / 12
    truth, table = np.exp(0.3 * years + 0.4 * np.sin(2 * np.pi * years)), dates(96, "MS")
    fitted = GPRegressor().fit(table[:72], (truth * np.exp(0.03 * noise(96)))[:72])
    low, middle, high = fitted.predict_quantiles(table, BAND).T
    assert periods(fitted) == [pytest.approx(YEAR)]
    np.testing.assert_allclose(middle[72:], truth[72:], rtol=0.1)
    assert (high - low)[60:72].mean() > 3 * (high - low)[:12].mean()


def test_a_falling_positive_series_is_never_forecast_below_zero():
    table, y = dates(40, "YS"), np.linspace(20, 1, 20) + 0.2 * noise(20)
    assert (GPRegressor().fit(table[:20], y).predict_quantiles(table[20:], [0.001]) > 0).all()


def test_a_typo_is_listed_and_changes_nothing():
    table, truth = monthly(84)
    y = truth + 0.3 * noise(84)
    fitted = GPRegressor().fit(table[:72], np.where(np.arange(72) == 40, 400, y[:72]))
    clean = GPRegressor().fit(table[:72].drop(40), np.delete(y[:72], 40))
    assert fitted.summaries_[0].suspects == (40,)
    np.testing.assert_allclose(fitted.predict(table[72:]), clean.predict(table[72:]), atol=0.01)


def test_a_typo_that_a_larger_one_hides_is_listed_too():
    table, truth = monthly(60)
    y = 10 + truth + 0.2 * noise(60)
    y[[20, 45]] = -999, 0
    assert GPRegressor().fit(table, y).summaries_[0].suspects == (20, 45)


def test_rare_events_are_not_typos():
    table, y = dates(70, "D"), 5.0 * np.isin(np.arange(60), [12, 41])
    fitted = GPRegressor().fit(table[:60], y)
    assert fitted.summaries_[0].suspects == ()
    assert (fitted.predict(table[60:], return_std=True)[1] > 0.1).all()


def test_a_lasting_jump_is_not_a_typo():
    table, y = dates(70, "YS"), 0.2 * noise(70) + 10.0 * (np.arange(70) >= 40)
    fitted = GPRegressor().fit(table[:65], y[:65])
    assert fitted.summaries_[0].suspects == ()
    np.testing.assert_allclose(fitted.predict(table[65:]), 10, atol=1.5)


def test_uneven_repeated_and_shuffled_times_are_interpolated_and_forecast():
    days = np.random.default_rng(0).integers(0, 1500, 150)
    table = pd.DataFrame({"when": pd.Timestamp("2010-01-01") + pd.to_timedelta(np.r_[days, 0:1800:20], "D")})
    truth = np.r_[days, 0:1800:20] / 500 + np.sin(2 * np.pi * np.r_[days, 0:1800:20] / 365.25)
    fitted = GPRegressor().fit(table[:150], truth[:150] + 0.2 * noise(150))
    assert rmse(fitted.predict(table[150:]), truth[150:]) < 0.15


def test_each_series_of_a_panel_keeps_its_own_level_and_slope(tmp_path):
    step, slopes = np.tile(np.arange(32), 3), np.repeat([0.5, 0.0, -0.3], 32)
    table = pd.concat([dates(32, "QS").assign(name=name) for name in "abc"], ignore_index=True)
    truth = np.repeat([0, 30, -20], 32) + slopes * step + np.array([2, 0, -1, -1])[step % 4]
    fitted = GPRegressor().fit(table[step < 28], (truth + 0.2 * noise(96))[step < 28])
    assert rmse(fitted.predict(table[step >= 28]), truth[step >= 28]) < 0.5
    covary.save(fitted, tmp_path / "panel.covary")
    np.testing.assert_allclose(covary.load(tmp_path / "panel.covary").predict(table), fitted.predict(table), rtol=1e-9)


def test_a_regressor_acts_beside_the_trend_and_the_season():
    (table, truth), price = monthly(84), noise(84, 1)
    table, truth = table.assign(price=price), truth - 2 * price
    fitted = GPRegressor().fit(table[:72], (truth + 0.2 * noise(84))[:72])
    assert rmse(fitted.predict(table[72:]), truth[72:]) < 0.4


def test_units_do_not_matter():
    table, y = dates(30, "YS"), np.exp(0.1 * noise(30).cumsum())
    first, second = (GPRegressor().fit(table[:25], c * y[:25]).predict_quantiles(table, BAND) / c for c in (1, 1e9))
    np.testing.assert_allclose(first, second, rtol=1e-4)


@pytest.mark.parametrize("y", [np.zeros(8), np.full(8, 3.0), np.arange(8.0), np.arange(8.0) - 20])
def test_an_exact_line_is_continued(y):
    table = dates(8, "D")
    np.testing.assert_allclose(GPRegressor().fit(table[:6], y[:6]).predict_quantiles(table, [0.5])[:, 0], y, atol=0.3)


@pytest.mark.parametrize(
    "method", ["dense", *(pytest.param(m, marks=pytest.mark.slow) for m in ("state-space", "vecchia"))]
)
def test_known_noise_and_the_method_are_honored(method):
    table, truth = monthly(60)
    fitted = GPRegressor(noise=0.04, method=method).fit(table[:48], (10 + truth + 0.2 * noise(60))[:48])
    assert fitted.summaries_[0].method == method
    assert fitted.summaries_[0].noise_std == pytest.approx(0.2, rel=1e-3)
    assert rmse(fitted.predict(table[48:]), 10 + truth[48:]) < 0.4


@pytest.mark.slow
def test_hourly_data_gets_a_day_and_a_week_within_the_memory_that_is_left():
    hours, table = np.arange(24 * 7 * 31), dates(24 * 7 * 31, "h")
    truth, seen = np.sin(2 * np.pi * hours / 24) + np.cos(2 * np.pi * hours / 168) + hours / 3000, 24 * 7 * 30
    with settings.available_memory(2e7):
        fitted = GPRegressor().fit(table[:seen], (truth + 0.2 * noise(len(hours)))[:seen])
    assert periods(fitted) == [pytest.approx(DAY), pytest.approx(7 * DAY)]
    assert 500 < fitted.summaries_[0].n_train < seen
    assert rmse(fitted.predict(table[seen:]), truth[seen:]) < 0.1


@pytest.mark.slow
def test_intervals_cover_short_random_walks_with_drift():
    table, inside = dates(26, "YS"), []
    for seed in range(40):
        y = (0.5 + noise(26, seed)).cumsum() - 5
        low, _, high = GPRegressor().fit(table[:20], y[:20]).predict_quantiles(table[20:], BAND).T
        inside.append((low <= y[20:]) & (y[20:] <= high))
    assert 0.9 <= np.mean(inside) < 1
