"""`covary.install` and ``python -m covary.run`` put covary in GPyTorch's place, and nothing else does."""

import sys
from pathlib import Path

import gpytorch
import pytest
import torch
from support.switched import check, claims_in, python

import covary

FOLDER = Path(__file__).with_name("switched")


@pytest.mark.parametrize("claim", claims_in(FOLDER / "gpytorch_claims.py"))
def test_under_the_switch(claim):
    check(FOLDER / "gpytorch_claims.py", claim)


@pytest.mark.slow
@pytest.mark.parametrize("claim", claims_in(FOLDER / "botorch_claims.py"))
def test_with_botorch_under_the_switch(claim):
    check(FOLDER / "botorch_claims.py", claim)


@pytest.mark.slow
def test_every_kind_of_child_process_inherits_the_switch():
    done = python("-m", "covary.run", FOLDER / "workers.py")
    assert len(done.stdout.split()) >= 3 and set(done.stdout.split()) == {"covary.errors"}, done.stderr


def test_installing_too_late_raises_and_changes_nothing():
    before = list(sys.meta_path), list(sys.path)
    with pytest.raises(RuntimeError, match=r"(?s)already imported gpytorch and linear_operator.*covary\.run"):
        covary.install()
    assert (sys.meta_path, sys.path) == before and gpytorch.kernels is not covary.kernels


@pytest.mark.parametrize("how", [["folder/program.py"], ["-m", "folder.program"]])
def test_a_program_runs_as_python_would_run_it(how, tmp_path):
    (tmp_path / "folder").mkdir()
    (tmp_path / "folder" / "program.py").write_text(
        "import sys\nprint(__name__, __file__, sys.argv, [p for p in sys.path if 'workers' not in p][0])\nsys.exit(3)"
    )
    plain, switched = (python(*run, *how, "-m", "a b", cwd=tmp_path) for run in ([], ["-m", "covary.run"]))
    assert (switched.returncode, switched.stdout) == (3, plain.stdout)


@pytest.mark.parametrize(("arguments", "words"), [([], "usage"), (["-m"], "usage"), (["absent.py"], "no file")])
def test_a_wrong_command_line_is_explained(arguments, words):
    done = python("-m", "covary.run", *arguments)
    assert done.returncode == 2 and words in done.stderr


@pytest.mark.slow
def test_a_model_that_gpytorch_pickled_shows_the_way_under_the_switch(tmp_path):
    botorch = pytest.importorskip("botorch")
    x = torch.rand(6, 2, dtype=torch.float64)
    model = botorch.models.SingleTaskGP(x, x.sum(-1, keepdim=True))
    model.posterior(x / 2)
    torch.save(model, tmp_path / "model.pt")
    (tmp_path / "load.py").write_text("import torch; torch.load('model.pt', weights_only=False)")
    assert "covary.from_gpytorch" in python("-m", "covary.run", "load.py", cwd=tmp_path).stderr
