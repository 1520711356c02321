"""Numba is loaded only for a step that needs it, and its cache is never stale, whatever other processes do."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import covary

# The residual is no sine, because torch's own sine may wait for ever in a forked child.
STEP = """
import torch, covary
def value(kernel=covary.kernels.RBFKernel, n=300):
    x = torch.linspace(0, 9, n, dtype=torch.float64)
    return covary.solvers.Cholesky().log_density(kernel().double()(x).add_jitter(0.1), x - 4).item()
"""
# What was loaded from the disk never met the compiler.
REPORT = STEP + "import sys; print(value(), 'numba.np.arraymath' in sys.modules)"


def start(script, **environment):
    return subprocess.Popen([sys.executable, "-c", script], env=os.environ | environment, stdout=subprocess.PIPE)


def output(process):
    printed = process.communicate(timeout=300)[0].decode().split()
    assert process.returncode == 0
    return printed


@pytest.fixture
def installed(tmp_path):
    """The environment of a copy of the library, with a cache of its own."""
    shutil.copytree(Path(covary.__file__).parent, tmp_path / "covary", ignore=shutil.ignore_patterns("__pycache__"))
    return {"PYTHONPATH": str(tmp_path), "NUMBA_CACHE_DIR": "", "XDG_CACHE_HOME": str(tmp_path / "cache")}


def test_predicting_and_training_a_users_kernel_never_import_numba():
    script = """
class Own(covary.kernels.StationaryKernel):
    profile = staticmethod(lambda r2: 1 / (1 + r2))
value(Own, 20)
x = torch.rand(20)
covary.solvers.Cholesky().condition(covary.kernels.RBFKernel()(x).add_jitter(0.1), x)
import sys; print('numba' in sys.modules)
"""
    assert output(start(STEP + script)) == ["False"]


@pytest.mark.slow
def test_the_cache_serves_processes_that_race_and_survives_damage_and_edits(installed, tmp_path):
    ((value, _),) = {tuple(output(process)) for process in [start(REPORT, **installed) for _ in range(2)]}
    assert output(start(REPORT, **installed)) == [value, "False"]
    next(tmp_path.rglob("*factor_tile*.nbc")).write_bytes(b"cut short")
    assert output(start(REPORT, **installed)) == [value, "True"]
    # Neither file holds a function that is cached.
    for name, old, new in [
        ("kernels/stationary.py", "decay(-0.5 * r2)", "decay(-0.6 * r2)"),
        ("solvers/compiled/elementary.py", "(1.0 + r *", "(1.5 + r *"),
    ]:
        path = tmp_path / "covary" / name
        path.write_text(path.read_text().replace(old, new))
        shutil.rmtree(path.parent / "__pycache__" if "kernels" in name else tmp_path / "none", ignore_errors=True)
        before, (value, _) = value, output(start(REPORT, **installed))
        assert value != before


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="XDG_CACHE_HOME")
@pytest.mark.parametrize("has_home", [True, False])
def test_an_installation_that_cannot_be_written_to_works(installed, tmp_path, has_home):
    # A file in a folder's place stops root too.
    blocked = [path.parent / "__pycache__" for path in tmp_path.rglob("__init__.py")]
    for path in blocked + [tmp_path / "cache"] * (not has_home):
        path.touch()
    assert float(output(start(REPORT, **installed))[0]) < 100
    assert any(tmp_path.rglob("*.nbc")) == has_home


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(os, "fork"), reason="no fork")
def test_a_forked_child_steps_on_threads_after_its_parent_has():
    script = """
import os, signal
torch.set_num_threads(2)
first = value()
if not os.fork():
    signal.alarm(60)
    os._exit(value() != first)
print(os.wait()[1])
"""
    assert output(start(STEP + script)) == ["0"]
