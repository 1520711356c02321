"""Splits keep scored rows from the fit, and scores and baselines are what their formulas say."""

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import stats

from covary.automatic.observations import UNBOUNDED, Normal
from covary.automatic.predictions import Component, Prediction
from covary.cli.baselines import naive_rules
from covary.cli.results import Numbers
from covary.cli.scoring import Assessment
from covary.cli.selection import Request, select
from covary.cli.splits import splits
from covary.cli.tables import Reading, read_table
from covary.warps import Log

RANDOM = np.random.default_rng(0)
NOISE = RANDOM.normal(size=(3, 20_000))


@pytest.fixture
def selected(tmp_path):
    def selected(columns, holdout=0.0, time=None):
        pd.DataFrame(columns).to_csv(tmp_path / "t.csv", index=False)
        return select(read_table(tmp_path / "t.csv", Reading()), Request(["y"], holdout=holdout, time=time))

    return selected


@pytest.mark.parametrize("holdout", [0, 0.2])
@pytest.mark.parametrize("name, times", [("when", pd.date_range("2020", periods=50)), ("step", np.arange(50))])
def test_a_forecast_sees_only_earlier_rows(selected, holdout, name, times):
    order = np.random.default_rng(0).permutation(100)
    columns = {"a": NOISE[0, :100], "site": np.array(["n", "s"])[order // 50], name: times[order % 50]}
    data = selected(columns | {"y": NOISE[1, :100]}, holdout)
    _, parts = splits(data, 0)
    assert data.keys == ["site"] and len(parts) == (1 if holdout else 4)
    for train, test in parts:
        assert (order[train] % 50).max() + 1 == (order[test] % 50).min()
    assert selected(columns | {"y": NOISE[1, :100]}, time="none").time is None


def test_folds_score_each_row_once_and_never_by_its_copy(selected):
    rows = np.r_[np.arange(40), np.arange(20)]
    _, parts = splits(selected({"a": NOISE[0, rows], "y": NOISE[1, rows]}), 0)
    assert sorted(np.concatenate([test for _, test in parts])) == list(range(60))
    assert not any(set(rows[train]) & set(rows[test]) for train, test in parts)


def test_every_refit_has_every_class(selected):
    labels = np.array([*"a" * 20, *"bb", "c"])
    _, parts = splits(selected({"a": NOISE[0, :23], "y": labels}), 0)
    assert all(set(labels[train]) == {*"abc"} for train, _ in parts)


def test_a_large_table_is_refitted_once(selected):
    assert len(splits(selected({"a": NOISE[0], "y": NOISE[1]}), 0)[1]) == 1


def test_the_last_season_is_each_series_own(selected):
    y = (np.tile(np.arange(12), 10) * np.repeat([1, -3], 60) + NOISE[0, :120] / 10).round(6)
    months = np.tile(pd.date_range("2020", periods=60, freq="MS"), 2)
    data = selected({"month": months, "site": np.repeat(["n", "s"], 60), "y": y}, holdout=0.3)
    result = dict(naive_rules(data, y, splits(data, 0)[1], []))["the last season"]
    np.testing.assert_allclose(result.mean, np.tile(y.reshape(2, 60)[:, 30:42], 2)[:, :18].ravel())


@pytest.mark.parametrize("holdout", [0, 0.2])
def test_a_date_in_the_wrong_century_is_not_the_latest_row(selected, holdout):
    dates = pd.date_range("2020", periods=50, freq="MS").to_list()
    dates[20] = pd.Timestamp("2202-09-01")
    _, parts = splits(selected({"when": dates, "y": NOISE[0, :50]}, holdout), 0)
    assert parts[-1].test.max() == 49 and not any(20 in test for _, test in parts)


@pytest.mark.parametrize("name, times", [("when", pd.date_range("2020", periods=20)), ("week", np.arange(20))])
def test_numbers_may_name_the_series_of_a_panel(selected, name, times):
    store = np.repeat([7, 3, 12], 20)
    columns = {"price": NOISE[0, :60], "open": NOISE[1, :60] > 0, "store": store, "area": store**2}
    data = selected(columns | {name: np.tile(times, 3), "y": NOISE[2, :60]})
    assert (data.time, data.keys) == (name, ["store", "area"])


def test_one_repeated_date_or_many_sales_a_day_make_no_panel(selected):
    days = pd.date_range("2020", periods=40)
    flags = {"holiday": ["no", "yes"] * 20 + ["yes"], "rooms": np.arange(41) % 2}
    assert not selected({"when": [*days, days[0]], "y": NOISE[0, :41]} | flags).keys
    sales = {"when": days.repeat(10), "rooms": (NOISE[1, :400] > 0) + 1, "area": NOISE[2, :400]}
    assert not selected(sales | {"y": NOISE[0, :400]}).keys


def test_the_density_is_that_of_the_mixture_in_the_target_s_units():
    def component(observation, weight):
        return Component(observation, *(torch.tensor(each).double() for each in (weight, [0.25], [0.5], [0.5])))

    members = [component(Normal(1, 2, 0.5), 0.25), component(Normal(0, 0.5, 0.5, Log()), 0.75)]
    for y in (-1.0, 0.3, 40.0):
        expected = 0.25 * stats.norm.pdf(y, 1.5, 2) + 0.75 * stats.lognorm.pdf(y, 0.5, scale=np.exp(0.125))
        found = Numbers.of(np.array([y]), Prediction(members, UNBOUNDED))
        assert found.log_density[0] == pytest.approx(np.log(expected))


@pytest.mark.parametrize("known, std, is_better, miss", [(0.7, 1, True, False), (0.001, 0.5, False, True)])
def test_the_verdicts(known, std, is_better, miss):
    signal, noise = NOISE[:2, :200]
    model, baseline = (Numbers.normal(signal + noise, share * signal, np.full(200, std)) for share in (known, 0))
    result = Assessment(model, "the mean", baseline, np.ones(200, bool), np.zeros(200, bool))
    assert (result.is_better, result.intervals_miss) == (is_better, miss)
