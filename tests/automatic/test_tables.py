"""The default recipe for tables, on simulations whose truth is known."""

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import stats

from covary.automatic.effects import CategoryEffectsKernel, EffectsKernel
from covary.automatic.fitting import fit_regression
from covary.automatic.noise import Residuals, chosen_noise

LEVELS = [0.025, 0.5, 0.975]


def predicted(model, x):
    (prediction,) = model.predict(model.encode(x))
    return prediction.mean.numpy(), prediction.quantiles(torch.tensor(LEVELS, dtype=torch.float64)).numpy()


def uniform(count, width, seed=0):
    random = np.random.default_rng(seed)
    return random, random.uniform(-2, 2, (count, width)), random.uniform(-1.9, 1.9, (100, width))


def test_effects_are_sums_over_the_columns():
    x = torch.tensor([[0.0, 1.0], [2.0, 1.0], [0.0, 4.0]], dtype=torch.float64)
    gaps, sizes = (x[:, None] - x).numpy(), torch.tensor([[2.0, 5.0]], dtype=torch.float64)
    numbers = EffectsKernel(2).double().initialize(variance=sizes, width=3.0)
    codes = CategoryEffectsKernel(2).double().initialize(variance=sizes)
    np.testing.assert_allclose(numbers(x).to_dense().detach(), 1 / (1 + gaps**2 / 9) @ [2, 5])
    np.testing.assert_allclose(codes(x).to_dense().detach(), (gaps == 0) @ [2.0, 5.0])


def test_relative_errors_give_lognormal_quantiles_in_any_units():
    random, x, new = uniform(120, 2)
    y = np.exp(x[:, 0] + 0.3 * random.normal(size=120))
    mean, quantiles = predicted(fit_regression(x, y), new)
    truth = np.exp(new[:, :1] + 0.3 * stats.norm.ppf(LEVELS))
    assert np.abs(np.log(quantiles / truth)).mean() < 0.1
    assert np.abs(np.log(mean) - new[:, 0] - 0.045).mean() < 0.08
    scaled = predicted(fit_regression(x * [1e6, 1e-4], 1e-7 * y), new * [1e6, 1e-4])[1]
    np.testing.assert_allclose(1e7 * scaled, quantiles, rtol=0.02)


def test_counts_get_whole_quantiles_that_are_never_negative():
    random, x, new = uniform(150, 1)
    model = fit_regression(x, random.poisson(np.exp(x[:, 0])))
    mean, quantiles = predicted(model, new)
    assert quantiles.min() == 0 and (quantiles % 1 == 0).all() and not model.summaries[0].suspects
    assert np.abs(quantiles - stats.poisson.ppf(LEVELS, np.exp(new))).mean() < 0.7
    assert mean.mean() == pytest.approx(np.exp(new).mean(), rel=0.15)


@pytest.mark.parametrize("many", [False, True])
def test_noise_that_varies_is_followed(many, set_sizes):
    set_sizes(AUTO_AVERAGED_ROWS=100 if many else 1000)
    random, x, _ = uniform(200, 1)
    y = x[:, 0] + (0.1 + np.exp(-2 * x[:, 0] ** 2)) * random.normal(size=200)
    model = fit_regression(x, y, kernel="linear" if many else None)
    quantiles = predicted(model, np.array([[-1.7], [0.0], [1.7]]))[1]
    np.testing.assert_allclose((quantiles[:, 2] - quantiles[:, 0]) / 3.92, [0.1, 1.1, 0.1], rtol=0.5)


def test_the_noise_gets_only_the_form_that_it_has():
    random = np.random.default_rng(0)
    features = np.column_stack([random.normal(size=600), random.integers(3, size=600)])

    def noise(error):
        rows = Residuals(features, features[:, 0], np.zeros(600), error)
        return chosen_noise(rows, error.var(), np.ones(2), np.array([False, True]), np.inf)

    assert noise(random.normal(size=600)).form.is_plain
    assert noise(random.standard_t(3, 600)).form.tail > 0
    deviation = np.array([1.0, 3.0, 1.0])[features[:, 1].astype(int)]
    np.testing.assert_allclose(noise(deviation * random.normal(size=600)).at_rows ** 0.5, deviation, rtol=0.25)


@pytest.mark.parametrize("many", [False, True])
def test_wild_targets_are_listed_and_do_no_harm(many, set_sizes):
    set_sizes(AUTO_FIRST_FIT_ROWS=40 if many else 100, AUTO_DENSE_ROWS=60 if many else 100)
    random, x, new = uniform(100, 2)
    y = 3 + np.sin(x[:, 0]) + 0.1 * random.normal(size=100)
    y[[3, 50, 70]] = -999, 4e6, 30
    model = fit_regression(x, y)
    assert model.summaries[0].suspects == (3, 50, 70)
    assert model.summaries[0].noise_std == pytest.approx(0.1, rel=0.25)
    assert np.abs(predicted(model, new)[0] - 3 - np.sin(new[:, 0])).mean() < 0.05


def test_a_step_and_a_rare_group_are_not_wild():
    random, x, _ = uniform(120, 1)
    table = pd.DataFrame({"x": x[:, 0], "group": ["rare"] * 3 + ["usual"] * 117})
    y = (table.x > 0) + 4 * (table.group == "rare") + 0.02 * random.normal(size=120)
    assert fit_regression(table, y).summaries[0].suspects == ()


def test_a_target_of_pure_noise_is_predicted_by_its_mean():
    random, x, new = uniform(40, 10)
    y = random.normal(size=40)
    np.testing.assert_allclose(predicted(fit_regression(x, y), new)[0], y.mean(), atol=0.1)


def test_a_smooth_function_without_noise_is_interpolated():
    _, x, new = uniform(80, 3)
    y, truth = (np.sin(2 * each[:, 0]) + each[:, 1] ** 2 + 3 for each in (x, new))
    assert np.abs(predicted(fit_regression(x, y), new)[0] - truth).max() < 0.01


def test_a_small_wide_table_does_as_well_as_least_squares_on_a_linear_truth():
    random, x, new = uniform(40, 8)
    slopes = random.normal(size=8)
    y = x @ slopes + random.normal(size=40)
    theirs = np.c_[new, np.ones(100)] @ np.linalg.lstsq(np.c_[x, np.ones(40)], y)[0]
    ours = predicted(fit_regression(x, y), new)[0]
    assert np.std(ours - new @ slopes) < 1.2 * np.std(theirs - new @ slopes)


def test_a_warp_gives_no_absurd_mean_far_from_the_data():
    random, x, new = uniform(60, 2)
    y = np.exp(x[:, 0] + np.sin(2 * x[:, 1]) + 0.2 * random.normal(size=60))
    model = fit_regression(x, y)
    (far,) = model.predict(model.encode(30 * new))
    assert model.summaries[0].warp in ("Log", "BoxCox")
    assert (far.mean < 1000 * y.max()).all()


def test_a_plain_linear_model_is_in_the_average_where_it_is_true():
    random, x, _ = uniform(30, 4)
    model = fit_regression(x, x @ random.normal(size=4) + 0.5 * random.normal(size=30))
    assert model.summaries[0].kernel == "linear"
