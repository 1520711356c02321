"""The estimators, their files and the command give the CPU's numbers on the device that they are told."""

from contextlib import nullcontext

import numpy as np
import pandas as pd
import pytest
from support.model_files import gp_of
from support.second_device import default_device, like_apple, nearly_full, second_device

import covary
from covary.cli import main
from covary.errors import OutOfMemoryError
from covary.sklearn import GPClassifier, GPRegressor
from covary.training.optimizers import landscape

X = np.random.default_rng(0).random((16, 1))
Y = np.sin(6 * X[:, 0]) + 0.1 * np.random.default_rng(1).standard_normal(16)
KINDS = ["dense", "state-space", "vecchia", "variational", "classifier"]


def fitted(kind, device="cpu"):
    if kind == "classifier":
        return GPClassifier("matern32", device=device).fit(X, Y > 0)
    return GPRegressor("matern32", method=kind, device=device).fit(X, Y)


def outputs(estimator):
    if isinstance(estimator, GPClassifier):
        return estimator.predict_proba(0.9 * X)
    return np.stack(estimator.predict(0.9 * X, return_std=True))


def devices_of(estimator):
    return {tensor.device.type for tensor in gp_of(estimator).state_dict().values()}


@pytest.mark.parametrize("kind", [pytest.param(k, marks=pytest.mark.slow) if k == "variational" else k for k in KINDS])
def test_a_file_predicts_on_the_device_that_it_is_loaded_to(kind, tmp_path):
    estimator, path = fitted(kind), tmp_path / "model.covary"
    covary.save(estimator, path)
    expected = outputs(estimator)
    with second_device() as device:
        for asked, default in ((device, nullcontext()), ("cpu", default_device(device))):
            with default:
                loaded = covary.load(path, device=asked)
                np.testing.assert_allclose(outputs(loaded), expected, atol=1e-9)
            assert devices_of(loaded) == {getattr(asked, "type", asked)}


@pytest.mark.parametrize("kind", [k if k == "dense" else pytest.param(k, marks=pytest.mark.slow) for k in KINDS])
def test_an_estimator_fits_on_its_own_device_whatever_the_default(kind, tmp_path, monkeypatch):
    # The CPU then takes the same search. Its own stops elsewhere within the tolerance.
    monkeypatch.setattr(landscape, "direct_objective", lambda *args: None)
    expected = outputs(fitted(kind))
    with second_device() as device:
        covary.save(fitted(kind, str(device)), tmp_path / "model.covary")
        with default_device(device):
            np.testing.assert_allclose(outputs(fitted(kind)), expected, atol=1e-4)
    np.testing.assert_allclose(outputs(covary.load(tmp_path / "model.covary")), expected, atol=1e-4)


@pytest.fixture
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    pd.DataFrame({"x": X[:, 0], "y": Y}).to_csv("t.csv", index=False)
    assert main(["fit", "t.csv", "-t", "y", "--kernel", "rbf", "-o", "m.covary"]) == 0


def test_the_command_predicts_on_a_device(files):
    with second_device() as device:
        for name, output in (("cpu", "here.csv"), (str(device), "there.csv")):
            assert main(["predict", "m.covary", "t.csv", "--device", name, "-o", output]) == 0
    pd.testing.assert_frame_equal(pd.read_csv("there.csv"), pd.read_csv("here.csv"))


def test_a_device_that_is_full_or_lacks_float64_is_named_as_the_cause(files, capsys):
    with second_device() as device:
        for command in ("predict m.covary t.csv", "fit t.csv -t y -o other.covary"):
            for room in (50, 1000):
                capsys.readouterr()
                with nearly_full(room):
                    assert main([*command.split(), "--device", str(device)]) == 1
                *_, line = capsys.readouterr().err.splitlines()
                assert line.startswith("covary: ")
                assert "out of memory" in line and "--device cpu" in line
        with nearly_full(50), pytest.raises(OutOfMemoryError, match="CPU"):
            covary.load("m.covary", device=device)
        with like_apple(), pytest.raises(ValueError, match="float64"):
            covary.load("m.covary", device=device)
