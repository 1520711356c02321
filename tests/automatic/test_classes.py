"""The classifier: expectation propagation against sampling, and the kinds of table that it must learn."""

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.special import expit, softmax

from covary._runtime import sizes
from covary.automatic.fitting import fit_classification
from covary.automatic.propagation import Cavity, Labels, Softmax


def probabilities(model, table):
    return np.asarray(model.probabilities(model.encode(table)))


def log_loss(model, table, codes):
    return -np.log(probabilities(model, table)[np.arange(len(codes)), codes]).mean()


@pytest.mark.parametrize("classes", [2, 4])
def test_sites_and_probabilities_are_those_of_sampling(classes):
    random, codes = np.random.default_rng(0), np.arange(12) % classes
    mean, variance = random.normal(size=(classes, 12)), random.uniform(0.3, 2, (classes, 12))
    own = 1 if classes == 2 else slice(None)
    if classes == 2:
        mean[0] = variance[0] = 0
    draws = mean + variance**0.5 * random.normal(size=(50_000, classes, 12))
    chances = softmax(draws, 1)
    weights = chances[:, codes, np.arange(12)][:, None]
    first, second = ((weights * draws**power).sum(0) / weights.sum(0) for power in (1, 2))

    labels, cavity = Labels(torch.tensor(codes)), Cavity(torch.tensor(mean[own]), torch.tensor(variance[own]))
    sites = labels.sites(cavity)
    gain = cavity.variance / (cavity.variance + sites.noise)
    shift, shrinkage = (gain * (sites.targets - cavity.mean)).numpy(), (gain * cavity.variance).numpy()
    for found, expected, error in [(shift, first - mean, 0.2), (shrinkage, variance - second + first**2, 0.3)]:
        assert np.linalg.norm(found - expected[own]) < error * np.linalg.norm(expected[own])  # the closed form's error
    np.testing.assert_allclose(Softmax(labels.bias)(*cavity), chances.mean(0).T, atol=0.04)


def test_a_rare_class_is_likely_where_it_lives():
    random = np.random.default_rng(0)
    x = random.normal(size=(400, 2))
    y = random.random(400) < expit(5 * x[:, 0] - 10)
    rare, common = probabilities(fit_classification(x, y), np.array([[2.8, 0], [0, 0]]))[:, 1]
    assert y.mean() < 0.04 and rare > 0.75 and common < 0.005


@pytest.mark.parametrize("classes", [2, 3])
def test_separable_classes_get_confident_probabilities(classes):
    codes = np.arange(180) % classes
    x = 8.0 * np.eye(3)[codes] + np.random.default_rng(0).normal(size=(180, 3))
    assert log_loss(fit_classification(x[:90], codes[:90]), x[90:], codes[90:]) < 0.04


def test_repeated_rows_give_their_frequencies():
    cells, shares = pd.DataFrame({"a": list("xxyy"), "b": list("uvuv")}), np.array([0.1, 0.9, 0.8, 0.2])
    y = (np.arange(50) < 50 * shares[:, None]).ravel()
    model = fit_classification(cells.loc[cells.index.repeat(50)], y)
    np.testing.assert_allclose(probabilities(model, cells)[:, 1], shares, atol=0.04)


def test_copies_of_rows_do_not_teach_it_to_memorize():
    random = np.random.default_rng(0)
    x = random.normal(size=(580, 2))
    y = 1 * (random.random(580) < expit(2 * x[:, 0]))
    once, thrice = (fit_classification(x[:80].repeat(n, 0), y[:80].repeat(n)) for n in (1, 3))
    assert log_loss(thrice, x[80:], y[80:]) < 1.1 * log_loss(once, x[80:], y[80:])


@pytest.mark.parametrize(("classes", "seed"), [(2, 0), (2, 1), (3, 2)])
def test_shuffled_labels_give_the_base_rates(classes, seed):
    random = np.random.default_rng(seed)
    x, y = random.normal(size=(160, 8)), random.integers(0, classes + 1, 60) % classes
    assert np.abs(probabilities(fit_classification(x[:60], y), x[60:]) - np.bincount(y) / 60).mean() < 0.03


def test_two_rows_and_a_class_of_one_row_are_fitted():
    x = np.arange(12.0)[:, None]
    for rows, y in [(x[:2], np.array([0, 1])), (x, np.array([0] * 6 + [1] * 5 + [2]))]:
        found = probabilities(fit_classification(rows, y), rows)
        assert found.min() > 0 and np.allclose(found.sum(-1), 1) and found[0, 0] > found[-1, 0]


def test_thinning_the_common_class_changes_no_probability(monkeypatch):
    for name, size in {"LEARNED_LABELS": 150, "DENSE_LABELS": 100, "CLASS_WORK": 160_000}.items():
        monkeypatch.setattr(sizes, f"AUTO_{name}", size)
    monkeypatch.setattr(sizes, "AUTO_MIN_CLASS_INDUCING", 20)
    random = np.random.default_rng(0)
    x = random.normal(size=(2000, 2))
    truth = expit(2 * x[:, 0] - 4)
    model = fit_classification(x, random.random(2000) < truth)
    assert (model.summaries[0].method, model.summaries[0].n_train) == ("variational", 400)
    assert np.abs(probabilities(model, x)[:, 1] - truth).mean() < 0.02
    assert np.abs(np.asarray(model.leave_one_out())[:, 1] - truth).mean() < 0.02


def test_a_few_classes_teach_the_kernel_of_many():
    random, codes = np.random.default_rng(0), np.arange(300) % 20
    x = 5 * random.normal(size=(20, 5))[codes] + random.normal(size=(300, 5))
    model = fit_classification(x[:160], codes[:160])
    assert model.summaries[0].n_learned == 80 and log_loss(model, x[160:], codes[160:]) < 0.4
