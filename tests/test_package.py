"""The package as a whole: its imports, and whole programs that use it."""

import re
import runpy
import subprocess
import sys
from inspect import isfunction
from pathlib import Path

import pytest
from support.shared import ROOT, SHARED, needs_shared

from covary._runtime import sizes


def python(*arguments, cwd=None):
    result = subprocess.run([sys.executable, "-B", *map(str, arguments)], capture_output=True, text=True, cwd=cwd)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def test_nothing_heavy_is_imported_before_it_is_needed():
    script = """
import sys, covary
assert "torch" not in sys.modules
for name in covary.__all__: getattr(covary, name)
heavy = "gpytorch linear_operator onnx onnxruntime pandas pyro scipy sklearn sympy torch._dynamo"
print(sorted({*heavy.split()} & set(sys.modules)))
"""
    assert python("-c", script).strip() == "[]"


@pytest.mark.parametrize("name", sorted(path.stem for path in (ROOT / "tests" / "programs").glob("*.py")))
def test_a_whole_program_for_each_family_meets_its_own_assertion(name, tmp_path, monkeypatch, float32):
    monkeypatch.chdir(tmp_path)
    path = ROOT / "tests" / "programs" / f"{name}.py"
    assert "\nassert " in path.read_text()
    runpy.run_path(path, run_name="__main__")


@pytest.mark.slow
def test_the_demo_forecasts_plots_and_exports(tmp_path):
    command = ["make", "-s", "demo", "READY=", f"BIN={Path(sys.executable).parent}", f"DEMO={tmp_path}"]
    done = subprocess.run(command, capture_output=True, text=True, cwd=ROOT)
    assert done.returncode == 0, done.stdout + done.stderr
    assert float(re.search(r"Model +RMSE ([\d.]+)", done.stdout)[1]) < 2
    lower, upper = map(float, re.search(r"\n2002-01-05,.*,(.*),(.*)", done.stdout).groups())
    assert "1 year in date" in done.stdout and lower < 371.5 < upper  # the record's last value, a week before
    assert {"co2.onnx", "co2.png", "co2_weekly.covary"} < {path.name for path in tmp_path.iterdir()}


def sources(folder):
    return {path.relative_to(ROOT): path.read_text() for path in (ROOT / folder).rglob("*.py")}


def test_every_size_is_read_where_it_is_used_so_that_a_test_can_change_it():
    source = "".join(sources("src").values())
    read = set(re.findall(r"\bsizes\.([A-Z]\w+)", source)) - {"NAME"}
    read |= {
        name for each in vars(sizes).values() if isfunction(each) for name in each.__code__.co_names if name.isupper()
    }
    assert {name for name in vars(sizes) if name[0].isupper()} == read
    assert "sizes import" not in source and not re.findall(r"(?m)^\w.* = .*\bsizes\.[A-Z]", source)


def test_no_test_imports_another_or_patches_covary_by_a_dotted_path():
    tangle = re.compile(r"""^ *(from|import) (tests\b|test_)|(setattr|patch)\(\s*["']covary\.""", re.MULTILINE)
    assert not [path for path, text in sources("tests").items() if tangle.search(text)]


@needs_shared
@pytest.mark.slow
def test_the_shared_cases_pass():
    files = ["five_reports.py", "user_reports.py", "second_device.py"]
    output = python("-m", "pytest", "-q", "-p", "no:cacheprovider", *files, cwd=SHARED / "cases")
    assert " passed" in output


@needs_shared
@pytest.mark.slow
def test_the_shared_export_matrix_passes():
    assert "36/36 cells" in python("export_matrix.py", cwd=SHARED / "cases")
