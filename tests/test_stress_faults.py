"""A full disk, Ctrl-C and a kill lose no file; threads agree; long use does not grow memory."""

import gc
import os
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from oracles import close
from test_fast_paths import Model, built

import covary
from covary._files import replacing
from covary.cli import main
from covary.sklearn import GPRegressor
from covary.training.search import Search

resource = pytest.importorskip("resource")
X = np.random.default_rng(0).random((40, 3))
Y = np.sin(3 * X.sum(1)) + np.random.default_rng(1).normal(0, 0.1, 40)


def model():
    return Model(torch.tensor(X), torch.tensor(Y), built(("scale", ("2.5", True, ()), ()), 3))


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("inputs")
    covary.save(GPRegressor("rbf").fit(X, Y), folder / "m.covary")
    np.savetxt(folder / "t.csv", np.c_[X, Y], delimiter=",", header="x0,x1,x2,y", comments="")
    return folder


def command(*arguments):
    if code := main([str(argument) for argument in arguments]):
        raise SystemExit(code)


def predict(path, inputs):
    command("predict", inputs / "m.covary", inputs / "t.csv", "-o", path)


WRITERS = {
    "saved.covary": lambda path, inputs: covary.save(covary.load(inputs / "m.covary"), path),
    "fitted.covary": lambda path, inputs: command("fit", inputs / "t.csv", "--target=y", "--kernel=rbf", "-o", path),
    "checkpoint": lambda path, inputs: covary.fit(model(), checkpoint=path, max_iterations=3),
    "exported.pt": lambda path, inputs: covary.export(model(), path),
    **dict.fromkeys(["predicted.csv", "predicted.csv.gz", "predicted.parquet"], predict),
}


@pytest.fixture(params=WRITERS)
def writer(request, inputs, tmp_path):
    """A call that would replace a file, which must be as it was and alone in its folder afterwards."""
    path = tmp_path / request.param
    if request.param == "checkpoint":  # a half-finished one, since any other would be refused
        with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr("covary.training.search.Search._state", interrupted_after_one(Search._state))
            covary.fit(model(), checkpoint=path, max_iterations=3, checkpoint_every=0)
    else:
        path.write_bytes(b"old")
    old = path.read_bytes()
    yield path, lambda: WRITERS[request.param](path, inputs)
    assert path.read_bytes() == old and list(tmp_path.iterdir()) == [path]


def interrupted_after_one(function):
    calls = []

    def call(*arguments):
        if calls:
            raise KeyboardInterrupt
        calls.append(None)
        return function(*arguments)

    return call


def test_a_full_disk_is_named(writer, capsys):
    (path, write), limits = writer, resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (300, limits[1]))
    try:
        with pytest.raises((OSError, SystemExit)) as caught:
            write()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    message = capsys.readouterr().err + str(caught.value)
    assert str(path) in message and "too large" in message


def test_ctrl_c_at_the_last_moment_changes_nothing(writer, monkeypatch):
    def interrupt(handle):
        raise KeyboardInterrupt

    monkeypatch.setattr(os, "fsync", interrupt)
    with pytest.raises((KeyboardInterrupt, SystemExit)) as caught:
        writer[1]()
    assert getattr(caught.value, "code", 130) == 130


KILLED = """
import os, signal, sys
from pathlib import Path
os.fsync = lambda handle: os.kill(os.getpid(), signal.SIGKILL)
path = Path(sys.argv[1])
"""


def kill_while(code, *arguments):
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    ended = subprocess.run([sys.executable, "-c", KILLED + code, *arguments], env=environment, check=False)
    assert ended.returncode == -signal.SIGKILL


def test_a_killed_writer_s_draft_goes_at_the_next_write_and_a_live_one_s_stays(tmp_path):
    (path := tmp_path / "file").write_text("old")
    with replacing(path) as live:
        live.write_text("new")
        for _ in range(3):
            kill_while("from covary._files import replacing\nwith replacing(path) as draft: draft.touch()", path)
            assert path.read_text() == "old" and len(list(tmp_path.iterdir())) == 3
    with replacing(path) as draft:
        draft.write_text(path.read_text() + "er")
    assert [file.read_text() for file in tmp_path.iterdir()] == ["newer"]


@pytest.mark.slow
def test_a_kill_changes_nothing(writer, inputs):
    code = "import torch, test_stress_faults\ntorch.set_default_dtype(torch.float64)\n"
    kill_while(code + "test_stress_faults.WRITERS[path.name](path, Path(sys.argv[2]))", writer[0], inputs)
    with pytest.raises(KeyboardInterrupt), replacing(writer[0]):
        raise KeyboardInterrupt


def test_threads_that_write_one_file_leave_one_whole_file(tmp_path):
    def write(count):
        with replacing(tmp_path / "file") as draft:
            draft.write_text(f"{count:3}" * 100)

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(write, range(100)))
    (text,) = [file.read_text() for file in tmp_path.iterdir()]
    assert text == text[:3] * 100


def eager(inputs):
    gp = model().eval()
    return lambda x: [(prediction := gp.likelihood(gp(x))).mean.detach(), prediction.variance.detach()]


def loaded(inputs):
    estimator = covary.load(inputs / "m.covary")
    return lambda x: estimator.predict(x.numpy(), return_std=True)


PREDICTORS = pytest.mark.parametrize(
    "make", [eager, lambda inputs: covary.freeze(model()), loaded], ids=["eager", "frozen", "loaded"]
)


@PREDICTORS
def test_eight_threads_agree_with_one_from_the_first_prediction(make, inputs):
    queries, alone, interval = (
        [torch.rand(size, 3) for size in (1, 2, 5, 70) * 2],
        make(inputs),
        sys.getswitchinterval(),
    )
    expected, together = [alone(query) for query in queries], threading.Barrier(8)

    def work(predictor, query):
        together.wait(60)
        return [predictor(query) for _ in range(3)]

    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(8) as pool:
            for _ in range(3):
                found = list(pool.map(work, [make(inputs)] * 8, queries))
                close(found, [[each] * 3 for each in expected], 1e-12)
    finally:
        sys.setswitchinterval(interval)


def growth(action, count):
    """Live objects and resident bytes that ``count`` calls add, after a tenth as many."""

    def after(calls):
        for i in range(calls):
            action(i)
        gc.collect()
        pages = Path("/proc/self/statm")
        resident = int(pages.read_text().split()[1]) * resource.getpagesize() if pages.exists() else 0
        return np.array([len(gc.get_objects()), resident])

    before = after(max(count // 10, 3))
    objects, resident = after(count) - before
    print(f"{count} calls added {objects} objects and {resident / 2**20:.1f} MiB")
    return objects, resident


@PREDICTORS
@pytest.mark.parametrize("count", [60, pytest.param(100_000, marks=pytest.mark.slow)])
def test_predictions_do_not_grow_memory(make, count, inputs):
    predictor = make(inputs)
    objects, resident = growth(lambda i: predictor(torch.rand((1, 5, 70)[i % 3], 3)), count)
    assert objects < min(count, 100) and resident < 2**23


@pytest.mark.parametrize(
    "fit",
    [lambda: covary.fit(model(), max_iterations=3), lambda: GPRegressor("linear").fit(X, Y)],
    ids=["model", "estimator"],
)
@pytest.mark.parametrize("count", [4, pytest.param(1000, marks=pytest.mark.slow)])
def test_fits_do_not_grow_memory(fit, count):
    objects, resident = growth(lambda i: fit(), count)
    assert objects < min(count, 100) and resident < 2**23
