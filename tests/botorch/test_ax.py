"""The surrogates through Ax's Client."""

import logging
import math
import subprocess
import sys

import pytest
import torch
from ax.adapter.cross_validation import cross_validate
from ax.api.client import Client
from ax.api.configs import ChoiceParameterConfig, RangeParameterConfig
from botorch.models import ModelListGP

from covary.botorch import SaasSurrogate, StandardSurrogate
from covary.botorch.ax import generation_strategy

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::RuntimeWarning")
SHORT_CHAIN = {"warmup": 64, "samples": 32, "thinning": 8}


@pytest.fixture(autouse=True)
def quietly(caplog):
    caplog.set_level(logging.WARNING, "ax.api.client")


def start(objective, dimensions=2, budget=6, surrogate=StandardSurrogate, extra=(), constraints=None):
    client = Client(random_seed=0)
    ranges = [RangeParameterConfig(f"x{i}", (0.0, 1.0), "float") for i in range(dimensions)]
    client.configure_experiment([*ranges, *extra])
    client.configure_optimization(objective, constraints)
    options = SHORT_CHAIN if surrogate is SaasSurrogate else None
    strategy = generation_strategy(surrogate, options, initialization_budget=budget, initialization_random_seed=0)
    # Ax's own search over the acquisition function would be most of these tests' time.
    search = {"num_restarts": 2, "raw_samples": 64, "options": {"maxiter": 25}}
    strategy._nodes[-1].generator_specs[0].generator_gen_kwargs["model_gen_options"] = {"optimizer_kwargs": search}
    client.set_generation_strategy(strategy)
    return client


def run(client, trials, evaluate):
    for _ in range(trials):
        ((index, point),) = client.get_next_trials(1).items()
        client.complete_trial(index, evaluate(point))
    return point


def fitted(client):
    return client._generation_strategy.adapter.generator.surrogate.model


def bowl(point):
    return (point["x0"] - 0.3) ** 2 + (point["x1"] - 0.7) ** 2


def branin(point):
    u, v = 15 * point["x0"] - 5, 15 * point["x1"]
    ridge = v - 5.1 / (4 * math.pi**2) * u**2 + 5 / math.pi * u - 6
    return ridge**2 + 10 * (1 - 1 / (8 * math.pi)) * math.cos(u) + 10


def test_a_client_optimises_cross_validates_saves_and_goes_on(tmp_path):
    client = start("-loss", budget=10)
    run(client, 14, lambda point: {"loss": bowl(point)})
    best, predicted, *_ = client.get_best_parameterization()
    assert type(fitted(client)) is StandardSurrogate
    assert bowl(best) < 0.005 and abs(predicted["loss"][0] - bowl(best)) < 0.01
    folds = cross_validate(client._generation_strategy.adapter)
    pairs = torch.tensor([(fold.observed.data.means[0], fold.predicted.means[0]) for fold in folds])
    assert torch.corrcoef(pairs.T)[0, 1] > 0.8

    client.save_to_json_file(tmp_path / "client.json")
    loaded = Client.load_from_json_file(tmp_path / "client.json")
    run(loaded, 1, lambda point: {"loss": bowl(point)})
    assert type(fitted(loaded)) is StandardSurrogate


@pytest.mark.parametrize("surrogate", [StandardSurrogate, pytest.param(SaasSurrogate, marks=pytest.mark.slow)])
def test_several_objectives_with_a_constraint_known_noise_and_a_category(surrogate):
    choice = ChoiceParameterConfig("kind", ["a", "b"], "str", is_ordered=False)
    client = start("-loss, gain", budget=8, surrogate=surrogate, extra=[choice], constraints=["cost <= 1.2"])
    run(client, 9, lambda p: {"loss": (bowl(p), 0.01), "gain": (p["x0"], 0.01), "cost": p["x0"] + p["x1"]})
    model = fitted(client)
    assert isinstance(model, ModelListGP) and [type(member) for member in model.models] == [surrogate] * 3
    assert client.get_pareto_frontier()
    (found,) = client.predict([{"x0": 0.4, "x1": 0.5, "kind": "a"}])
    assert found["gain"][0] == pytest.approx(0.4, abs=0.05) and found["cost"][0] == pytest.approx(0.9, abs=0.1)


@pytest.mark.slow
def test_saasbo_finds_the_two_dimensions_of_branin():
    client = start("-loss", dimensions=12, budget=24, surrogate=SaasSurrogate)
    values = []
    run(client, 27, lambda point: values.append(branin(point)) or {"loss": values[-1]})
    assert set(fitted(client).median_lengthscale.argsort()[:2].tolist()) == {0, 1}
    assert min(values[24:]) < sorted(values[:24])[3]
    folds = cross_validate(client._generation_strategy.adapter, folds=3)
    assert all(math.isfinite(fold.predicted.means[0]) for fold in folds)


@pytest.mark.parametrize("surrogate", [StandardSurrogate, pytest.param(SaasSurrogate, marks=pytest.mark.slow)])
def test_failed_trials_repeated_points_and_constant_outcomes_leave_a_working_model(surrogate):
    client = start("-loss", budget=3, surrogate=surrogate)
    run(client, 2, lambda point: {"loss": 1.0})
    for outcome in (1.0, 1.0, math.nan):
        client.complete_trial(client.attach_trial({"x0": 0.2, "x1": 0.9}), {"loss": outcome})
    client.mark_trial_failed(client.attach_trial({"x0": 0.8, "x1": 0.1}))
    point = run(client, 1, lambda point: {"loss": 1.0})
    mean, error = client.predict([point])[0]["loss"]
    assert type(fitted(client)) is surrogate and mean == pytest.approx(1, abs=0.2) and math.isfinite(error)


@pytest.mark.slow
def test_a_fresh_process_loads_a_saved_client(tmp_path):
    client = start("-loss", surrogate=SaasSurrogate)
    run(client, 7, lambda point: {"loss": bowl(point)})
    client.save_to_json_file(tmp_path / "client.json")
    script = """
import covary.botorch.ax
from ax.api.client import Client
client = Client.load_from_json_file("client.json")
assert client.get_next_trials(1)
assert client._generation_strategy.adapter.generator.surrogate.model.model.num_draws == 4
"""
    subprocess.run([sys.executable, "-c", script.replace("client.json", str(tmp_path / "client.json"))], check=True)
