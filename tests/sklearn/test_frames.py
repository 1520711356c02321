"""The estimators read every library's frames and series as the same numbers, in fitting and predicting alike."""

import datetime
import decimal
import unicodedata
import warnings
from dataclasses import replace

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

import covary
from covary.cli import main
from covary.errors import NanError, TableError
from covary.sklearn import GPClassifier, GPRegressor

STEPS = np.random.default_rng(0).permutation(12)
Y = np.sin(STEPS / 3) + np.random.default_rng(1).normal(0, 0.1, 12)
MIDNIGHT = 1_711_756_800  # 2024-03-30 in UTC, the day before Europe's clocks changed
SECONDS, DAYS = MIDNIGHT + 5 * 3600 * STEPS, MIDNIGHT + 86400 * STEPS
CODES = STEPS % 3
NAMES = np.array(["Genève", "Malmö", "Zürich"])[CODES].tolist()
UNITS = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}

# Each type of column, with its kind and the numbers that it stands for.
COLUMNS = {
    **{kind: (pa.array(STEPS).cast(kind), "number", STEPS) for kind in ("int8", "uint64", "float32", "float64")},
    "bool": (pa.array(STEPS > 5), "number", STEPS > 5),
    "decimal": (pa.array([decimal.Decimal(int(i)) / 4 for i in STEPS]), "number", STEPS / 4),
    **{
        f"{unit} in {zone}": (pa.array(SECONDS * count, pa.timestamp(unit, zone)), "date", SECONDS)
        for unit, count in UNITS.items()
        for zone in (None, "Europe/Paris")
    },
    "date32": (pa.array(DAYS // 86400, pa.int32()).cast(pa.date32()), "date", DAYS),
    "date64": (pa.array(DAYS * 1000).cast(pa.date64()), "date", DAYS),
    **{
        f"duration in {unit}": (pa.array(90 * STEPS * count, pa.duration(unit)), "number", 90 * STEPS)
        for unit, count in UNITS.items()
    },
    "time32": (pa.array(1800 * STEPS, pa.int32()).cast(pa.time32("s")), "time", STEPS / 2),
    "time64": (pa.array(1800 * 10**9 * STEPS).cast(pa.time64("ns")), "time", STEPS / 2),
    "text": (pa.array(NAMES), "category", CODES),
    "large text": (pa.array(NAMES, pa.large_string()), "category", CODES),
    "decomposed text": (pa.array([unicodedata.normalize("NFD", name) for name in NAMES]), "category", CODES),
    "dictionary": (pa.array(NAMES).dictionary_encode(), "category", CODES),
}
LIBRARIES = {
    "Arrow": lambda table: table,
    "Arrow in chunks": lambda table: pa.concat_tables([table[:1], table[1:]]),
    "record batch": lambda table: table.combine_chunks().to_batches()[0],
    "polars": pl.from_arrow,
    "lazy polars": lambda table: pl.from_arrow(table).lazy(),
    "pandas": lambda table: table.to_pandas(),
    "nullable pandas": lambda table: table.to_pandas().convert_dtypes(),
    "pandas on Arrow": lambda table: table.to_pandas(types_mapper=pd.ArrowDtype),
}
SERIES = {
    "Arrow": lambda cells: pa.chunked_array([cells]),
    "Arrow array": lambda cells: cells,
    "polars": lambda cells: pl.Series(cells),
    "nullable pandas": lambda cells: cells.to_pandas().convert_dtypes(),
    "pandas on Arrow": lambda cells: cells.to_pandas(types_mapper=pd.ArrowDtype),
}
TABLE = pa.table({name: cells for name, (cells, _, _) in COLUMNS.items()})
ENCODED = np.column_stack([numbers for _, _, numbers in COLUMNS.values()]).astype(float)
X = STEPS[:, None] / 3


@pytest.fixture(scope="module")
def fitted():
    torch.set_default_dtype(torch.float64)  # as in the tests, whose fits start from the same digits
    return GPRegressor("rbf").fit(TABLE.to_pandas(), Y)


@pytest.mark.filterwarnings("ignore:X does not have valid feature names")
@pytest.mark.parametrize("library", LIBRARIES)
def test_every_type_of_column_is_read_as_its_documented_number(library, fitted):
    frame, expected = LIBRARIES[library](TABLE), fitted.predict(ENCODED)
    with warnings.catch_warnings(action="error"):
        np.testing.assert_allclose(fitted.predict(frame), expected, rtol=1e-12)
        own = GPRegressor("rbf").fit(frame, Y)
        np.testing.assert_allclose(own.predict(TABLE.to_pandas()), expected, rtol=1e-12)
    assert [(c.name, c.kind) for c in own.columns_] == [(name, kind) for name, (_, kind, _) in COLUMNS.items()]
    assert list(own.feature_names_in_) == list(COLUMNS) and own.columns_[-2].categories == tuple(sorted({*NAMES}))


def test_a_parquet_file_gives_the_command_the_same_numbers(fitted, tmp_path):
    covary.save(fitted, model := tmp_path / "m.covary")
    pq.write_table(TABLE, table := tmp_path / "t.parquet")
    assert main(["predict", str(model), str(table), "-o", str(tmp_path / "out.csv")]) == 0
    np.testing.assert_allclose(pd.read_csv(tmp_path / "out.csv")["mean"], fitted.predict(TABLE), rtol=1e-9)


@pytest.mark.parametrize("frequency", ["D", "M", "Q"])
def test_periods_in_a_parquet_file_are_dates(frequency, tmp_path):
    frame = pd.DataFrame({"when": pd.period_range("2020-01-01", periods=12, freq=frequency)[STEPS]})
    covary.save(estimator := GPRegressor("rbf").fit(frame, Y), model := tmp_path / "m.covary")
    frame.to_parquet(table := tmp_path / "t.parquet")
    assert main(["predict", str(model), str(table), "-o", str(tmp_path / "out.csv")]) == 0
    np.testing.assert_allclose(pd.read_csv(tmp_path / "out.csv")["mean"], estimator.predict(frame), rtol=1e-9)


@pytest.mark.parametrize("library", LIBRARIES)
def test_a_missing_value_of_any_type_is_nan(library, fitted):
    frame, expected = LIBRARIES[library](TABLE.take(pa.array([0, 1, None, *range(3, 12)]))), ENCODED.copy()
    expected[2] = np.nan
    with warnings.catch_warnings(action="ignore"):
        np.testing.assert_allclose(fitted.predict(frame), fitted.predict(expected), rtol=1e-12)
    own = GPRegressor("rbf").fit(frame, Y)
    assert [column.kind for column in own.columns_] == [kind for _, kind, _ in COLUMNS.values()]
    assert own.summaries_[0].n_train == 11


@pytest.mark.parametrize("library", LIBRARIES)
def test_reordered_and_nested_columns_are_refused(library, fitted):
    with pytest.raises(ValueError, match="same order"):
        fitted.predict(LIBRARIES[library](TABLE.select(list(COLUMNS)[::-1])))
    with pytest.raises(TableError, match="several values"):
        GPRegressor().fit(LIBRARIES[library](pa.table({"embedding": X.repeat(2, 1).tolist()})), Y)


def test_categories_are_matched_by_label_whatever_their_codes_and_storage():
    estimator = GPRegressor().fit(pd.DataFrame({"site": NAMES, "lot": pd.Categorical(CODES + 7)}), Y)
    expected = estimator.predict(pd.DataFrame({"site": NAMES, "lot": CODES + 7}))
    order = ["unused", "Zürich", "Genève", "Malmö"]
    frames = [
        pl.DataFrame({"site": pl.Series(NAMES, dtype=pl.Enum(order)), "lot": CODES + 7}),
        pa.table({"site": pd.Categorical(NAMES, order), "lot": pa.array(CODES + 7).dictionary_encode()}),
    ]
    for frame in frames:
        np.testing.assert_array_equal(estimator.predict(frame), expected)
    assert GPRegressor().fit(frames[1], Y).columns_ == GPRegressor().fit(frames[1].to_pandas(), Y).columns_


def test_the_row_labels_that_arrow_keeps_for_pandas_are_no_input():
    table = pa.Table.from_pandas(pd.DataFrame({"x": X[:, 0]}, index=STEPS))
    assert table.num_columns == 2 and GPRegressor("rbf").fit(table, Y).n_features_in_ == 1


@pytest.mark.parametrize("kind", ["datetime64", "timedelta64"])
def test_numpy_s_dates_and_durations_are_seconds_in_any_unit_and_container(kind):
    estimator = GPRegressor("rbf").fit(pd.DataFrame(SECONDS.astype(f"{kind}[s]")), Y)
    for unit in UNITS:
        cells = SECONDS.astype(f"{kind}[s]").astype(f"{kind}[{unit}]")
        rows = [[cell] for cell in cells]
        for x in (cells[:, None], rows, np.array(rows, object), pd.DataFrame(pd.Categorical(cells))):
            np.testing.assert_allclose(estimator.predict(x), estimator.predict(SECONDS[:, None]), rtol=1e-12)


def test_a_column_of_another_kind_is_converted_or_refused():
    time, date, duration, number = (
        pa.table({"t": COLUMNS[n][0]}) for n in ("time32", "date32", "duration in s", "int8")
    )
    clock = GPRegressor("rbf").fit(time, Y)
    since_midnight = pa.table({"t": [datetime.timedelta(minutes=30 * int(step)) for step in STEPS]})
    np.testing.assert_allclose(clock.predict(since_midnight), clock.predict(time), rtol=1e-12)
    for learned, others in [(time, [date]), (date, [time, duration]), (number, [date, time])]:
        estimator = GPRegressor("rbf").fit(learned, Y)
        for other in others:
            with pytest.raises(TableError, match="must hold"):
                estimator.predict(other)


def test_a_masked_value_is_missing():
    assert GPRegressor("rbf").fit(np.ma.masked_equal(X, 1), Y).summaries_[0].n_train == 11
    with pytest.raises(ValueError, match="NaN"):
        GPRegressor().fit(X, np.ma.masked_array(Y, STEPS == 1))


@pytest.mark.parametrize(
    "library", [pytest.param(name, marks=[pytest.mark.slow] * ("pandas" in name)) for name in SERIES]
)
def test_any_series_is_a_target(library):
    series, expected = SERIES[library], GPRegressor("rbf").fit(X, Y)
    found = GPRegressor("rbf").fit(X, series(pa.array(Y)))
    assert found.target_names_ == ("y",) and found.score(X, series(pa.array(Y))) == expected.score(X, Y)
    for name in ("bool", "text", "dictionary"):
        cells = COLUMNS[name][0]
        assert GPClassifier("rbf").fit(X, series(cells)).classes_.tolist() == sorted(set(cells.to_pylist()))
        with pytest.raises(NanError, match="index 2"):
            GPClassifier("rbf").fit(X, series(cells.take(pa.array([0, 1, None, *range(3, 12)]))))
    for name in ("duration in ms", "ns in None"):
        with pytest.raises(TableError, match="dates or durations"):
            GPRegressor().fit(X, series(COLUMNS[name][0]))


@pytest.mark.parametrize("library", ["Arrow", "polars"])
def test_a_frame_of_targets_gives_their_names(library):
    found = GPRegressor("rbf").fit(X, LIBRARIES[library](pa.table({"lift": Y, "drag": STEPS})))
    assert found.target_names_ == ("lift", "drag")
    np.testing.assert_array_equal(found.predict(X), GPRegressor("rbf").fit(X, np.c_[Y, STEPS]).predict(X))


def test_accents_survive_an_arrow_that_decomposes_them_and_so_do_the_models_that_it_made(tmp_path, monkeypatch):
    normalize = pa.compute.utf8_normalize
    monkeypatch.setattr(pa.compute, "utf8_normalize", lambda cells, form: normalize(cells, form[:-1] + "D"))
    monkeypatch.chdir(tmp_path)
    (frame := pd.DataFrame({"site": NAMES})).assign(y=CODES + Y / 9).to_csv("t.csv", index=False)
    assert main(["fit", "t.csv", "-t", "y"]) == 0
    estimator = covary.load("t.covary")
    (column,), expected = estimator.columns_, estimator.predict(frame)
    assert column.categories == tuple(sorted({*NAMES}))
    decomposed = tuple(unicodedata.normalize("NFD", name) for name in column.categories)
    estimator.columns_ = (replace(column, categories=decomposed),)
    covary.save(estimator, "older.covary")
    assert main(["predict", "older.covary", "t.csv", "-o", "out.csv"]) == 0
    np.testing.assert_allclose(pd.read_csv("out.csv")["mean"], expected, rtol=1e-9)
