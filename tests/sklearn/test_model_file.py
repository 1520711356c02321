"""Saving, loading and exporting estimators."""

import json
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pandas as pd
import pytest
import safetensors.numpy
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support.model_files import CASES, TABLE, X, Y, outputs, places, rewritten

import covary
from covary import kernels
from covary.cli import main
from covary.errors import ExportError, ModelFileError
from covary.sklearn import GPRegressor

STORED = Path(__file__).parents[1] / "stored"


def raw(x):
    if not isinstance(x, pd.DataFrame):
        return x
    seconds = (x.when - pd.Timestamp("1970-01-01")).dt.total_seconds()
    return np.c_[x.dose, x.site.map({"north": 0, "south": 1, "west": 2}), seconds]


@pytest.fixture(scope="module")
def fitted():
    return CASES["table"]()[0]


@pytest.fixture(scope="module")
def saved(fitted, tmp_path_factory):
    covary.save(fitted, path := tmp_path_factory.mktemp("saved") / "model.covary")
    return path


@pytest.mark.parametrize("case", CASES)
def test_a_loaded_estimator_predicts_identically_and_exports(case, tmp_path):
    estimator, x = CASES[case]()
    covary.save(estimator, tmp_path / "m.covary", {"note": ["é", 1]})
    loaded = covary.load(tmp_path / "m.covary")
    np.testing.assert_equal(outputs(loaded, x), outputs(estimator, x))
    np.testing.assert_equal(loaded.predict(x), estimator.predict(x))
    assert loaded.summaries_ == estimator.summaries_ and loaded.metadata_ == {"note": ["é", 1]}
    covary.export(loaded, tmp_path / "m.pt")
    found = torch.jit.load(tmp_path / "m.pt")(torch.tensor(raw(x)))
    for got, want in zip(found if isinstance(found, tuple) else [found], outputs(estimator, x), strict=True):
        np.testing.assert_allclose(got, want, rtol=1e-6)


@pytest.mark.parametrize("case", [pytest.param(c, marks=[pytest.mark.slow] * (c != "table")) for c in CASES])
def test_onnx_takes_raw_features_to_the_targets_units(case, tmp_path):
    estimator, x = CASES[case]()
    report = covary.export(estimator, tmp_path / "m.onnx")
    found = onnxruntime.InferenceSession(tmp_path / "m.onnx").run(None, {"x": raw(x)})
    for got, want in zip(found, outputs(estimator, x), strict=True):
        np.testing.assert_allclose(got, want, rtol=1e-6)
    if x is TABLE:
        (metadata,) = [json.loads(p.value) for p in onnx.load(tmp_path / "m.onnx").metadata_props if p.key == "covary"]
        assert metadata["features"][1]["categories"] == ["north", "south", "west"]
        assert "Unix seconds" in metadata["features"][2]["encoding"]
        assert "Unix seconds" in str(report) and "1 for 'south'" in str(report)


def test_a_frozen_estimator_gives_the_joint_covariance():
    estimator, x = CASES["targets"]()
    found = covary.freeze(estimator, covariance=True)(torch.tensor(x[:4]))[2].reshape(4, 2, 4, 2)
    np.testing.assert_allclose(found.diagonal(0, 1, 3), estimator.predict(x[:4], return_cov=True)[1], rtol=1e-6)


def test_float32_is_refused_where_it_cannot_hold_the_dates(tmp_path):
    table = pd.DataFrame({"when": pd.date_range("2024-01-01", periods=30, freq="min")})
    with pytest.raises(ExportError, match="float64"):
        covary.export(GPRegressor("rbf").fit(table, np.sin(np.arange(30) / 3)), tmp_path / "m.pt", dtype=torch.float32)


@pytest.mark.parametrize("name", ["regressor", "series", "classifier"])
def test_files_of_version_one_still_predict_what_they_did(name):
    """These files and the predictions in their metadata are never to be written again."""
    estimator = covary.load(STORED / f"version1_{name}.covary")
    query = pd.DataFrame(estimator.metadata_["query"])
    np.testing.assert_allclose(outputs(estimator, query), estimator.metadata_["expected"], rtol=1e-7)


@pytest.mark.parametrize("name", ["mixture", "table", "series", "classifier"])
def test_files_of_version_two_still_predict_what_they_did(name):
    """Nor are these."""
    estimator = covary.load(STORED / f"version2_{name}.covary")
    query, stored = pd.DataFrame(estimator.metadata_["query"]), estimator.metadata_
    np.testing.assert_allclose(outputs(estimator, query), stored["expected"], rtol=1e-7)
    if "quantiles" in stored:
        found = estimator.predict_quantiles(query, [0.05, 0.5, 0.95])
        np.testing.assert_allclose(found, stored["quantiles"], rtol=1e-6, atol=1e-7)


@pytest.mark.parametrize("method", ["dense", "vecchia", "variational"])
@pytest.mark.parametrize(
    "build",
    [
        lambda: kernels.RBFKernel(active_dims=[0, 2]),
        lambda: kernels.ScaleKernel(kernels.RBFKernel(active_dims=[2])) + kernels.MaternKernel(active_dims=[0]),
    ],
)
def test_a_column_that_the_kernel_leaves_out_is_not_in_the_file(build, method, tmp_path):
    """Then the file is the same whatever the column held."""
    stored = []
    for secret in (X[:12, 0] ** 2, 1e6 + Y[:12]):
        x = np.c_[X[:12, 0], secret, X[:12, 1]]
        covary.save(estimator := GPRegressor(build(), method=method).fit(x, Y[:12]), tmp_path / "m.covary")
        stored.append(safetensors.numpy.load_file(tmp_path / "m.covary"))
    np.testing.assert_equal(*stored)
    np.testing.assert_array_equal(stored[0]["inputs"], x * [1, 0, 1])
    np.testing.assert_array_equal(covary.load(tmp_path / "m.covary").predict(x), estimator.predict(x * [1, 0, 1]))


def test_the_command_saves_no_held_out_row_no_ignored_column_and_no_path(tmp_path):
    table = pd.DataFrame({"when": pd.date_range("2020-01-01", periods=30), "salary": 1e3 * X[:, 0], "y": Y})
    stored = []
    for name, frame in {"private": table, "secret": table.assign(salary=Y, y=np.r_[Y[:24], -Y[24:]])}.items():
        frame.to_csv(source := tmp_path / f"{name}.csv", index=False)
        path, flags = source.with_suffix(".covary"), ["--ignore=salary", "--holdout=0.2", "--kernel=rbf", "-ty", "-o"]
        assert main(["fit", str(source), *flags, str(path)]) == 0
        with safetensors.safe_open(path, "np") as file:
            stored.append(file.metadata())  # with the digest of the tensors
        assert b"salary" not in path.read_bytes() and tmp_path.name.encode() not in path.read_bytes()
    assert stored[0] == stored[1]


def test_other_files_are_refused_by_name(saved, tmp_path):
    whole, path = saved.read_bytes(), tmp_path / "other.covary"
    contents = [
        *[(whole[:size], "truncated") for size in (0, 5, 200, len(whole) - 1)],
        (b"x,y\n1,2\n" * 9, r"not a covary model file\.$"),
        (safetensors.numpy.save({"w": np.ones(2)}), "not a covary model"),
        (whole[:-3] + bytes([whole[-3] ^ 1]) + whole[-2:], "checksum"),
    ]
    for content, words in contents:
        path.write_bytes(content)
        with pytest.raises(ModelFileError, match=words):
            covary.load(path)
    rewritten(saved, path, lambda description, arrays: description.update(version=3))
    with pytest.raises(ModelFileError, match=r"version 3.*Upgrade"):
        covary.load(path)


@settings(max_examples=150)
@given(st.integers(0, 10**6), st.sampled_from([None, -1, 0, 10**12, 1e300, "rbf", [], [99], {}, True, "vecchia"]))
def test_a_file_with_any_entry_changed_loads_or_is_refused(saved, position, value):
    def change(description, arrays):
        entries = list(places(description))
        node, key = entries[position % len(entries)]
        node[key] = value

    rewritten(saved, path := saved.with_name("changed.covary"), change)
    try:
        assert isinstance(covary.load(path), GPRegressor)
    except ModelFileError as error:
        assert str(path) in str(error)


def test_a_kernel_with_code_of_its_own_is_refused_and_the_old_file_stays(fitted, tmp_path):
    class Own(kernels.RBFKernel):
        pass

    covary.save(fitted, path := tmp_path / "m.covary")
    old = path.read_bytes()
    with pytest.raises(ModelFileError, match=r"(?s)Own.*covary\.export"):
        covary.save(GPRegressor(Own()).fit(X, Y), path)
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [old]


def test_a_kernel_with_a_hook_is_refused(tmp_path):
    (kernel := kernels.RBFKernel()).register_forward_hook(lambda module, inputs, matrix: matrix * 2)
    with pytest.raises(ModelFileError, match="hooks"):
        covary.save(GPRegressor(kernel).fit(X[:9], Y[:9]), tmp_path / "m.covary")


def test_a_subclass_with_predictions_of_its_own_is_neither_saved_nor_frozen(tmp_path):
    class Shifted(GPRegressor):
        def predict(self, X):
            return super().predict(X) + 300

    estimator = Shifted("rbf").fit(X[:9], Y[:9])
    with pytest.raises(ModelFileError, match="overrides predict"):
        covary.save(estimator, tmp_path / "m.covary")
    with pytest.raises(ExportError, match="overrides predict"):
        covary.freeze(estimator)


def test_metadata_takes_numpys_and_torchs_numbers(fitted, tmp_path):
    given = {"score": np.float32(0.5), "rows": np.int64(3), "kept": [np.True_, np.arange(2)], "loss": torch.tensor(2.0)}
    covary.save(fitted, tmp_path / "m.covary", given)
    assert covary.load(tmp_path / "m.covary").metadata_ == {"score": 0.5, "rows": 3, "kept": [True, [0, 1]], "loss": 2}


@pytest.mark.parametrize("value", [np.nan, np.array([np.inf]), np.float32("nan"), {1}, b"x", 1j])
def test_metadata_that_is_not_json_is_refused_and_nothing_is_written(fitted, tmp_path, value):
    with pytest.raises(ValueError, match="metadata must be"):
        covary.save(fitted, tmp_path / "m.covary", {"score": value})
    assert not list(tmp_path.iterdir())
