"""`covary fit`, `predict` and `export`, run as a user would on small tables."""

import io
import json
import re
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import matplotlib
import numpy as np
import pandas as pd
import pytest
import torch
from support.model_files import gp_of

import covary
from covary.cli import main
from covary.cli.plots.style import STYLE
from covary.errors import ExportError

RANDOM = np.random.default_rng(0)
A, B, NOISE = RANDOM.uniform(0, 3, 40), RANDOM.uniform(0, 3, 40), RANDOM.normal(0, 0.1, 40)
TABLE = pd.DataFrame({"a": A, "b": B, "y": np.sin(2 * A) + NOISE}).round(4)
QUICK = ["--kernel", "rbf"]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch, float32):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLUMNS", "120")
    TABLE.to_csv("t.csv", index=False)


@pytest.fixture
def run(capsys):
    def run(*arguments, code=0):
        result, printed = main(arguments), capsys.readouterr()
        assert result == code, printed.err
        return printed

    return run


@pytest.fixture
def fit(run):
    def fit(frame, *flags):
        frame.to_csv("t.csv", index=False)
        return json.loads(run("fit", "t.csv", "--json", *flags).out, parse_constant=pytest.fail)

    return fit


def read(text):
    return pd.read_csv(io.StringIO(text))


def words(svg):
    return {"".join(text.itertext()).strip() for text in ElementTree.parse(svg).findall(".//{*}text")}


@pytest.fixture
def searchable(monkeypatch):
    monkeypatch.setitem(STYLE, "svg.fonttype", "none")


def test_help_imports_nothing_heavy_and_a_missing_extra_is_named(run, monkeypatch):
    script = """
import sys
from covary.cli import main
assert main(["--help"]) == main(["fit", "--help"]) == main(["--version"]) == 0
assert not {"matplotlib", "numpy", "pandas", "sklearn", "torch"} & set(sys.modules)
"""
    assert (
        "--holdout" in subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    )
    monkeypatch.setitem(sys.modules, "typer", None)
    listed = ["torch>=2.11", "onnx>=1.17; extra == 'onnx'", "rich>=13; extra == 'cli'", 'typer>=0.16; extra == "cli"']
    monkeypatch.setattr("importlib.metadata.requires", lambda name: listed)
    assert re.fullmatch(r'covary: .*typer.*pip install "rich>=13" "typer>=0.16"\n', run("--help", code=1).err)


def test_the_json_keeps_its_promised_keys(fit):
    def has(found, keys):
        return found.keys() >= set(keys.split())

    weekly = pd.DataFrame({"day": pd.date_range("2020-01-01", periods=40), "y": np.sin(np.arange(40) * 2 * np.pi / 7)})
    weekly["y"] = (weekly.y + NOISE).where(weekly.index != 3)
    facts = fit(weekly, "-t", "y", "--holdout", "0.1", "--kernel", "periodic", "--export", "m.pt")
    assert has(
        facts, "table task notes rows columns evaluation scoring time holdout targets warnings model plot export"
    )
    assert has(facts["rows"], "read kept fitted held_out") and has(facts["columns"][0], "name type role")
    assert has(facts["rows"]["dropped"][0], "reason column count lines") and has(facts["holdout"], "kind from")
    assert has(facts["export"], "path errors summary") and has(facts["seasons"][0], "column period text")
    each = "target method kernel seasons relevance log_evidence hyperparameter_rows baseline better_than_baseline"
    for found in facts, facts["targets"][0]:
        assert has(found, f"{each} noise_std rmse log_predictive_density coverage_95")
    labels = fit(TABLE.assign(y=np.where(TABLE.y > 0, "up", "down")), "-t", "y", *QUICK)
    assert has(labels["targets"][0], f"{each} classes accuracy log_loss")


def test_every_row_and_column_is_accounted_for(fit, run):
    frame = TABLE.assign(same=7, sparse=TABLE.b.where(TABLE.index < 5), site=["north", "south"] * 20, junk=1)
    frame = frame.assign(id=[f"row {'x' * i}" for i in range(40)], **{"junk, too": 2, "too": B**2})
    frame.loc[[3, 4], "y"], frame.loc[9, "a"] = np.nan, -200
    flags = ["--target", " Y", "--ignore", "junk, too", "--ignore", "junk,B", "--na", "-200", *QUICK]
    facts = fit(frame, *flags)
    dropped = {group["column"]: group["lines"] for group in facts["rows"].pop("dropped")}
    assert facts["rows"] == {"read": 40, "kept": 38, "fitted": 38, "held_out": 0, "incomplete": 1}
    assert dropped == {"y": [5, 6]}
    reasons = {column["name"]: column["reason"].split()[0] for column in facts["columns"] if "reason" in column}
    ignored = dict.fromkeys(["b", "junk", "junk, too"], "in")
    assert reasons == {"same": "constant", "sparse": "missing", "id": "identifiers:", **ignored}
    assert list(facts["relevance"]) == ["a", "site", "too"] and facts["relevance"]["a"] > 0.8
    assert facts["evaluation"] == "cross-validation" and 0.05 < facts["noise_std"] < facts["rmse"] < 0.4
    text = run("fit", "t.csv", *flags).out
    for fact in ["38 of 40 rows", "lines 5-6", "category (2)", f"RMSE {facts['rmse']:.4g}", "Saved t.covary"]:
        assert fact in text

    predicted = run("predict", "t.covary", "t.csv")  # the mark is remembered
    std = read(predicted.out)["std"]
    assert std.notna().all() and std.idxmax() == 9 and "line 11" in predicted.err


def test_a_time_series_is_scored_on_its_latest_rows_and_gets_its_season(fit, run, searchable):
    dates = pd.date_range("2021-01-01", periods=80)
    frame = pd.DataFrame({"day": dates, "y": np.sin(2 * np.pi * np.arange(80) / 7) + np.tile(NOISE, 2)})
    facts = fit(frame.sample(frac=1, random_state=0), "-t", "y", "--holdout", "0.25", "--plot", "p.svg")
    assert facts["holdout"] == {"kind": "latest", "from": "2021-03-02"} and facts["rows"]["fitted"] == 60
    assert facts["seasons"][0]["period"] == pytest.approx(7 * 86400, rel=0.01)
    assert {"held out", "95% interval", "end of training", "Mar"} <= words("p.svg")
    later = read(run("predict", "t.covary", "t.csv").out).query("day >= '2021-03-02'")
    assert facts["rmse"] == pytest.approx(np.sqrt(np.mean((later.y - later["mean"]) ** 2)), rel=1e-5)
    assert facts["baseline"]["name"] == "the last season" and {"Trend", "Weekly season"} <= words("p.svg")
    assert facts["coverage_95"] == later.y.between(later.lower, later.upper).mean()


def test_a_shuffled_target_is_no_better_than_the_mean_and_gets_no_bars(run, searchable):
    random = np.random.default_rng(1)
    pd.DataFrame(random.normal(size=(30, 5)), columns=[*"abcdy"]).to_csv("t.csv", index=False)
    text = run("fit", "t.csv", "-t", "y", "--plot", "p.svg", *QUICK).out
    assert "No better than the mean" in text and "Relevance" not in text and "Relevance" not in words("p.svg")


def test_a_panel_is_scored_by_forecasts_and_continued_by_series(fit, run):
    months = pd.date_range("2020-01-31", periods=20, freq="ME")
    frame = pd.DataFrame({"site": ["n"] * 20 + ["s"] * 19, "month": [*months, *months[:-1]]})
    frame["y"] = np.r_[np.arange(20), 50 - np.arange(19)] + NOISE[:39]
    frame.loc[7, "y"] = 9000
    facts = fit(frame, "-t", "y")
    assert facts["evaluation"] == "rolling-forecasts" and len(facts["scoring"]["cuts"]) > 2
    assert facts["suspect_lines"] == [9] and facts["better_than_baseline"]
    wide, narrow, latent = (
        read(run("predict", "t.covary", "--horizon", "2", *flags).out) for flags in ([], ["--level=.5"], ["--latent"])
    )
    assert list(wide.site + wide.month) == ["n2021-09-30", "n2021-10-31", "s2021-08-31", "s2021-09-30"]
    np.testing.assert_allclose(wide["mean"], [20, 21, 31, 30], atol=1.5)
    for inner in narrow, latent:
        assert (wide.lower < inner.lower).all() and (inner.upper < wide.upper).all()
    fit(frame.assign(price=A[:39]), "-t", "y", "--holdout", "0.1", *QUICK)
    assert "future of 'price'" in run("predict", "t.covary", "--horizon", "2", code=1).err


def test_a_horizon_knows_numbered_series_and_what_the_calendar_says(fit, run):
    days = pd.date_range("2024-01-01", periods=20).repeat(2)
    frame = pd.DataFrame({"day": days, "store": [1, 2] * 20, "weekday": days.day_name(), "y": TABLE.y})
    assert fit(frame, "-t", "y", "--holdout", "0.1", *QUICK)["series"] == {"count": 2, "keys": ["store"]}
    printed = run("predict", "t.covary", "--horizon", "2")
    rows = [
        [day, store, name] for store in (1, 2) for day, name in [("2024-01-19", "Friday"), ("2024-01-20", "Saturday")]
    ]
    assert read(printed.out).iloc[:, :3].to_numpy().tolist() == rows and "without --holdout" in printed.err
    weeks = pd.date_range("2024-01-01", periods=40, freq="W")
    fit(pd.DataFrame({"day": weeks, "price": A[weeks.month], "y": TABLE.y}), "-t", "y", "--holdout", "0.1", *QUICK)
    assert "future of 'price'" in run("predict", "t.covary", "--horizon", "2", code=1).err


def test_errors_among_the_held_out_rows_are_named_and_set_no_axis(fit, searchable):
    frame = pd.DataFrame({"t": np.arange(40), "a": A, "y": (A + NOISE).round(3)})
    frame.loc[33, "a"], frame.loc[37, "y"] = 70_000, 5000
    facts = fit(frame, "-t", "y", "--holdout", "0.25", "--plot", "p.svg", *QUICK)
    assert facts["suspect_lines"] == [35, 39] and facts["rmse"] > 1000 and facts["better_than_baseline"]
    rest = facts["without_suspects"]
    assert rest["rows"] == 8 and rest["rmse"] < 0.3 < rest["baseline"]["rmse"] < 2
    assert {word for word in words("p.svg") if re.fullmatch(r"\d{3,}", word)} == {"5000"}  # beside its cross


def test_a_row_far_outside_the_fitted_range_is_named(fit, run):
    fit(TABLE, "-t", "y", "--holdout", "0.1", *QUICK)
    Path("new.csv").write_text("a,b\n1,1\n8,-4\n1,-150.5\n")
    assert re.fullmatch(r"Warning: .* 1 row .* far outside .*\(line 4\).\n", run("predict", "t.covary", "new.csv").err)


def test_a_year_and_a_month_are_one_axis_in_fit_and_predict(fit, run):
    frame = pd.DataFrame({"year": 2001 + np.arange(40) // 12, "month": 1 + np.arange(40) % 12, "y": TABLE.y})
    facts = fit(frame, "-t", "y", "--holdout", "0.1", *QUICK)
    assert facts["time"] == "date" and facts["holdout"] == {"kind": "latest", "from": "2004-01-01"}
    ahead = read(run("predict", "t.covary", "--horizon", "4").out)
    np.testing.assert_allclose(ahead["mean"], read(run("predict", "t.covary", "t.csv").out)["mean"][36:])
    assert fit(frame, "-t", "y", "--holdout", "0.1", "--number", "year", *QUICK)["time"] == "year"


def test_a_map_and_its_grid_run_across_180_degrees(fit, run, searchable):
    frame = pd.DataFrame({"lat": B - 20, "lon": (358.5 + A) % 360 - 180, "y": np.sin(2 * A) + np.sin(2 * B) + NOISE})
    facts = fit(frame, "-t", "y", "--holdout", "0.2", "--plot", "p.svg")
    assert facts["range_km"].keys() == {"north_south", "east_west"}
    assert {"179°E", "180°", "179°W", "19°S"} <= words("p.svg")
    grid = read(run("predict", "t.covary", "--grid", "4").out)
    assert len(grid) == 16 and grid.lon.abs().between(178.5, 180).all() and grid.lat.between(-20, -17).all()
    assert "time axis" in run("predict", "t.covary", "--horizon", "2", code=1).err


def test_the_range_is_where_the_correlation_falls_to_a_twentieth(fit):
    frame = pd.DataFrame({"lat": B + 58, "lon": A, "y": np.sin(2 * A) * np.sin(2 * B) + NOISE})
    found, gp = fit(frame, "-t", "y", "--holdout", "0.1", *QUICK)["range_km"], gp_of(covary.load("t.covary"))
    (rbf,) = (part for part in gp.kernel.modules() if isinstance(part, covary.kernels.RBFKernel))
    degrees = (rbf.lengthscale[0] * gp.data.scale).numpy() * np.sqrt(2 * np.log(20))
    np.testing.assert_allclose([*found.values()], degrees * 111.2 * [1, np.cos(np.radians(59.5))], rtol=0.06)


@pytest.mark.slow
def test_a_file_of_the_first_version_covers_a_grid(run):
    printed = run("predict", str(Path(__file__).parents[1] / "stored/version1_series.covary"), "--grid", "3")
    assert read(printed.out).eval("lower < mean < upper").all()


@pytest.mark.slow
def test_a_job_imports_only_what_it_needs():
    script = """
import sys
from covary.cli import main
assert main("fit t.csv -t y --kernel rbf".split()) == main("predict t.covary t.csv".split()) == 0
slow = "matplotlib scipy.optimize scipy.signal scipy.spatial scipy.stats sklearn"
assert not (found := set(slow.split()) & set(sys.modules)), found
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_the_report_names_the_warp_of_a_skewed_target(run):
    TABLE.assign(y=np.exp(3 * TABLE.y)).to_csv("t.csv", index=False)
    assert re.search(r"Warp +(Log|BoxCox)", run("fit", "t.csv", "-t", "y", "--holdout", "0.1").out)


def test_a_random_holdout_follows_the_seed(fit):
    first, again, other = (fit(TABLE, "-t", "y", "--holdout", "0.2", "--seed", seed, *QUICK) for seed in "112")
    assert first == again and first["rmse"] != other["rmse"] and first["rows"]["held_out"] == 8


def test_several_targets_are_predicted_by_name_and_exported(fit, run, searchable):
    facts = fit(
        TABLE.assign(z=A * B + NOISE),
        "-t",
        "y",
        "-t",
        "z",
        "--plot",
        "p.svg",
        "--export",
        "m.pt",
        "--holdout=0.1",
        *QUICK,
    )
    assert [target["target"] for target in facts["targets"]] == ["y", "z"] and "Standard deviation" in words("p.svg")
    Path("new.csv").write_text("note,B,a\nfirst,2.50,1\nsecond,,1\nthird,0.5,2\n")
    assert not run("predict", "t.covary", "new.csv", "-o", "out.csv").out
    assert (
        Path("out.csv")
        .read_text()
        .startswith("note,B,a,y_mean,y_std,y_lower,y_upper,z_mean,z_std,z_lower,z_upper\nfirst,2.50,1,")
    )
    out = pd.read_csv("out.csv")
    x = torch.tensor(out[["a", "B"]].to_numpy())
    mean, variance = torch.jit.load("m.pt")(x)
    np.testing.assert_allclose(mean, out[["y_mean", "z_mean"]], atol=1e-6)
    np.testing.assert_allclose(variance.sqrt(), out[["y_std", "z_std"]], atol=1e-6)
    run("export", "t.covary", "q.pt", "--quantiles", "0.025,0.975")
    np.testing.assert_allclose(torch.jit.load("q.pt")(x)[-1][..., 1], out[["y_upper", "z_upper"]], atol=1e-4)
    assert "float32" in run("export", "t.covary", "small.pt", "--dtype", "float32", "--mean-only").out
    np.testing.assert_allclose(torch.jit.load("small.pt")(x.float()), mean, atol=1e-2)


@pytest.mark.parametrize(
    "labels, flags, drawn",
    [
        (["low", "high"], ["--features", "a"], "probability of y"),
        ([0, 1], ["--classify"], "Most probable class"),
    ],
)
def test_labels_are_classified(fit, run, searchable, labels, flags, drawn):
    frame = TABLE.assign(y=np.array(labels)[(A > 1.5).astype(int)])
    facts = fit(frame, "-t", "y", "--plot", "p.svg", *flags, *QUICK)
    assert facts["accuracy"] > 0.85 and facts["log_loss"] < 0.5 and drawn in words("p.svg")
    out = read(run("predict", "t.covary", "t.csv").out)
    assert (out.predicted == out.y).mean() > 0.9
    np.testing.assert_allclose(out[[f"probability_{label}" for label in labels]].sum(axis=1), 1, atol=1e-6)


def test_a_lone_category_is_drawn_by_level_and_a_new_one_is_announced(fit, run, searchable):
    fit(pd.DataFrame({"site": ["north", "south"] * 20, "y": np.tile([0, 5], 20) + NOISE}), "-t", "y", "--plot", "p.svg")
    assert {"north", "south", "95% interval"} <= words("p.svg")
    Path("new.csv").write_text("site\nsouth\nwest\n")
    printed = run("predict", "t.covary", "new.csv")
    known, new = read(printed.out).itertuples()
    assert known.lower < 5 < known.upper and new.std > 5 * known.std and "'west'" in printed.err


def test_a_user_s_text_is_only_ever_text(run, searchable):
    names = ["[/bold] :smile:", r"$\nope$", "\x1b[2Jc"]
    pd.DataFrame(dict(zip(names, [A, B, A * B], strict=True)) | {"y": np.where(A > 1.5, "$^$", "[red]")}).to_csv(
        "[b].csv", index=False
    )
    with matplotlib.rc_context({"text.usetex": True}):
        printed = "".join(run("fit", "[b].csv", "-t", "y", "--plot", "p.svg", *QUICK))
    assert "\x1b" not in printed and all(text in printed for text in [*names[:2], "[red]", "[b].covary"])
    assert {*names[:2], "$^$", "Calibration", "Relevance"} <= words("p.svg")


def test_a_model_fitted_to_arrays_takes_columns_by_position(run, monkeypatch):
    x = TABLE[["a", "b"]].to_numpy()
    model = covary.sklearn.GPRegressor(kernel="rbf").fit(x, TABLE.y.to_numpy())
    covary.save(model, "m.covary")
    text = TABLE.rename(columns={"y": "Mean"}).to_csv(index=False)
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(text.encode())))
    np.testing.assert_allclose(read(run("predict", "m.covary", "-").out).mean_2, model.predict(x), atol=1e-6)


@pytest.mark.parametrize(
    "command, cause",
    [
        ("fit absent.csv -t y", "absent.csv"),
        ("fit t.csv -t nope", "nope"),
        ("fit t.csv -t y --features a,y", "--features"),
        ("fit t.csv -t y --ignore a,b", "No column is left"),
        ("fit t.csv -t y --holdout 0.99", "--holdout"),
        ("fit t.csv -t y --holdout nan", "--holdout"),
        ("fit t.csv -t y --method fast", "vecchia"),
        ("fit t.csv -t y --kernel rbff", "rbff"),
        ("fit t.csv -t y --device cuda:99", "cuda:99"),
        ("fit t.csv -t y -o t.csv", "overwrite the input"),
        ("fit t.csv -t y --plot p.doc", ".png"),
        ("fit t.csv -t y --export absent/m.onnx", "does not exist"),
        ("predict t.covary t.csv -o t.csv", "overwrite the input"),
        ("predict t.covary t.csv -o absent/../t.csv", "overwrite the input"),
        ("predict t.covary t.csv -o out.csv", "out.csv"),
        ("predict t.covary t.csv -o new.csv", "t.covary"),
        ("predict t.covary", "one of TABLE"),
        ("predict t.covary t.csv --horizon 3", "one of TABLE"),
        ("predict t.covary --grid 3 --separator ;", "need a TABLE"),
        ("predict t.covary t.csv --level 95", "0.9"),
        ("fit t.csv -t y --time y", "--time"),
        ("export t.covary m.pt --quantiles 5,95", "--quantiles"),
        ("export t.covary m.zip", ".onnx"),
        ("export t.covary m.pt --rank 3 --mean-only", "Keep one"),
    ],
)
def test_a_mistake_gets_one_line_and_changes_no_file(capsys, tmp_path, command, cause):
    Path("t.covary").write_bytes((Path(__file__).parents[1] / "stored/version1_series.covary").read_bytes()[:-8])
    Path("out.csv").write_text("precious")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    assert main(command.split()) in (1, 2)
    out, error = capsys.readouterr()
    assert not out and error.count("\n") == 1 and cause in error
    assert before == {path: path.read_bytes() for path in tmp_path.iterdir()}


@pytest.mark.parametrize("error, code", [(ExportError("too inexact"), 1), (KeyboardInterrupt(), 130)])
def test_the_model_outlives_a_failed_export(run, monkeypatch, error, code):
    def fail(*_):
        raise error

    monkeypatch.setattr(covary, "export", fail)
    facts = json.loads(run("fit", "t.csv", "-t", "y", "--export", "m.pt", "--json", *QUICK, code=code).out)
    assert facts["export"] is None and covary.load(facts["model"]).target_names_ == ("y",)


def test_copied_rows_draw_a_warning_about_the_scores(fit):
    facts = fit(pd.concat([TABLE, TABLE[:10]]), "--target", "y", *QUICK)
    assert ["10 of 50 rows repeat" in warning for warning in facts["warnings"]] == [True]
    assert facts["hyperparameter_rows"] == 40 and facts["scoring"]["rows"] == 50


def test_a_table_without_rows_gets_a_header_without_rows(fit, run):
    fit(TABLE, "--target", "y", *QUICK)
    TABLE[:0].to_csv("none.csv", index=False)
    assert run("predict", "t.covary", "none.csv").out.split() == ["a,b,y,mean,std,lower,upper"]


@pytest.mark.parametrize("method", ["dense", "vecchia", "variational"])
def test_a_rank_is_honoured_or_refused(fit, run, method):
    fit(TABLE[:16], "--target", "y", "--method", method, "--holdout", "0.1", *QUICK)
    printed = run("export", "t.covary", "m.pt", "--rank", "2", code=0 if method == "dense" else 1)
    assert "overstates" in printed.out if method == "dense" else method in printed.err and not Path("m.pt").exists()


def test_a_number_that_restates_the_date_does_not_hide_the_series(fit):
    dates = pd.date_range("2001-01-01", periods=40, freq="MS")
    frame = pd.DataFrame({"day": dates, "year": (2001 + np.arange(40) / 12).round(3), "y": TABLE.y})
    facts = fit(frame, "-t", "y", "--holdout", "0.1", *QUICK)
    assert facts["holdout"]["kind"] == "latest" and "same as day" in facts["columns"][1]["reason"]
    assert list(fit(frame, "-t", "y", "--features", "day,year", "--holdout=0.1", *QUICK)["relevance"]) == [
        "day",
        "year",
    ]
    assert list(fit(frame.assign(year=A.cumsum()), "-t", "y", "--holdout=0.1", *QUICK)["relevance"]) == ["day", "year"]


@pytest.mark.parametrize("names, header, cause", [(["t", "T"], "t,u", "both 't' and 'T'"), (["a", "2"], "a,b", "'2'")])
def test_an_input_is_never_read_from_another_s_column(run, names, header, cause):
    covary.save(covary.sklearn.GPRegressor("rbf").fit(TABLE[["a", "b"]].set_axis(names, axis=1), TABLE.y), "m.covary")
    Path("new.csv").write_text(f"{header}\n0.5,1.5\n")
    assert cause in run("predict", "m.covary", "new.csv", code=1).err
