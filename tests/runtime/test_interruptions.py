"""A full disk, Ctrl-C, a kill or a second writer loses no file."""

import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from support.small_fits import export, model, resource

import covary
from covary._runtime.files import FileKind, atomic_write
from covary.cli import main
from covary.training.search import Search

ANY_FILE = FileKind("a file", Path.is_file)


def command(*arguments):
    if code := main([str(argument) for argument in arguments]):
        raise SystemExit(code)


def predict(path, inputs):
    command("predict", inputs / "m.covary", inputs / "t.csv", "-o", path)


WRITERS = {
    "saved.covary": lambda path, inputs: covary.save(covary.load(inputs / "m.covary"), path),
    "fitted.covary": lambda path, inputs: command("fit", inputs / "t.csv", "--target=y", "--kernel=rbf", "-o", path),
    "checkpoint": lambda path, inputs: covary.fit(model(), checkpoint=path, max_iterations=3),
    **dict.fromkeys(["exported.pt", "exported.pt2", "exported.onnx", "split.onnx"], export),
    **dict.fromkeys(["predicted.csv", "predicted.csv.gz", "predicted.parquet"], predict),
}


@pytest.fixture(
    params=[pytest.param(name, marks=[pytest.mark.slow] if name == "exported.onnx" else []) for name in WRITERS]
)
def writer(request, inputs, tmp_path):
    """A call that would replace a file, whose folder must be as it was afterwards."""
    path = tmp_path / request.param
    if request.param == "checkpoint":  # a half-finished one, since any other would be refused
        with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(Search, "_state", interrupted_after_one(Search._state))
            covary.fit(model(), checkpoint=path, max_iterations=3, checkpoint_every=0)
    else:
        path.touch()
    if request.param == "split.onnx":
        path.write_bytes(b"\x08\x0a\x12 split.onnx.0123abcd.data")
        (tmp_path / "split.onnx.0123abcd.data").write_bytes(b"old")
    old = files_in(tmp_path)
    yield path, lambda: WRITERS[request.param](path, inputs)
    assert files_in(tmp_path) == old


def files_in(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


def interrupted_after_one(function):
    calls = []

    def call(*arguments):
        if calls:
            raise KeyboardInterrupt
        calls.append(None)
        return function(*arguments)

    return call


@pytest.mark.sweep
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


@pytest.mark.sweep
def test_ctrl_c_at_the_last_moment_changes_nothing(writer, monkeypatch):
    def interrupt(handle):
        raise KeyboardInterrupt

    monkeypatch.setattr(os, "fsync", interrupt)
    with pytest.raises((KeyboardInterrupt, SystemExit)) as caught:
        writer[1]()
    assert getattr(caught.value, "code", 130) == 130


@pytest.mark.parametrize("moment", ["before", "after"])
@pytest.mark.parametrize("step", range(4))
def test_ctrl_c_at_any_step_leaves_one_file_with_its_own_data(step, moment, tmp_path, monkeypatch):
    def write(path, mark):
        path.write_text(f"gp.onnx.{mark * 8}.data")
        path.with_name(f"gp.onnx.{mark * 8}.data").write_text(mark)

    def interrupting(function):
        def call(*arguments):
            is_due = next(steps) == step
            if not (is_due and moment == "before"):
                function(*arguments)
            if is_due:
                raise KeyboardInterrupt

        return call

    steps = iter(range(4))  # each of the two files is flushed and renamed
    write(path := tmp_path / "gp.onnx", "a")
    monkeypatch.setattr(os, "fsync", interrupting(os.fsync))
    monkeypatch.setattr(os, "replace", interrupting(os.replace))
    with pytest.raises(KeyboardInterrupt), atomic_write(path, ANY_FILE) as draft:
        write(draft, "b")
    mark = "b" if (step, moment) == (3, "after") else "a"
    data = f"gp.onnx.{mark * 8}.data"
    assert files_in(tmp_path) == {"gp.onnx": data.encode(), data: mark.encode()}


def test_a_pipe_is_not_replaced(tmp_path):
    os.mkfifo(path := tmp_path / "gp.pt")
    with pytest.raises(OSError, match="not a regular file"):
        export(path)
    assert path.is_fifo()


def test_an_error_names_the_file_and_not_its_draft(tmp_path):
    with pytest.raises(FileNotFoundError) as caught, atomic_write(tmp_path / "file", ANY_FILE) as draft:
        draft.read_text()
    assert caught.value.filename == str(tmp_path / "file")


KILLED = """
import os, signal, sys
from pathlib import Path
from covary._runtime.files import FileKind, atomic_write
os.fsync = lambda handle: os.kill(os.getpid(), signal.SIGKILL)
path = Path(sys.argv[1])
"""


def kill_while(code, *arguments):
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    ended = subprocess.run([sys.executable, "-c", KILLED + code, *arguments], env=environment, check=False)
    assert ended.returncode == -signal.SIGKILL


def test_a_killed_writer_s_draft_goes_at_the_next_write_and_a_live_one_s_stays(tmp_path):
    (path := tmp_path / "file").write_text("old")
    with atomic_write(path, ANY_FILE) as live:
        live.write_text("new")
        for _ in range(3):
            kill_while("with atomic_write(path, FileKind('a file', Path.is_file)) as draft: draft.touch()", path)
            assert path.read_text() == "old" and len(list(tmp_path.iterdir())) == 3
    with atomic_write(path, ANY_FILE) as draft:
        draft.write_text(path.read_text() + "er")
    assert [file.read_text() for file in tmp_path.iterdir()] == ["newer"]


@pytest.mark.slow
def test_a_kill_changes_nothing(writer, inputs):
    code = "import runpy, torch\ntorch.set_default_dtype(torch.float64)\n"
    kill_while(code + f"runpy.run_path({__file__!r})['WRITERS'][path.name](path, Path(sys.argv[2]))", writer[0], inputs)
    with pytest.raises(KeyboardInterrupt), atomic_write(writer[0], ANY_FILE):
        raise KeyboardInterrupt


def test_threads_that_write_one_file_leave_one_whole_file(tmp_path):
    def write(count):
        with atomic_write(tmp_path / "file", ANY_FILE) as draft:
            draft.write_text(f"{count:3}" * 100)

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(write, range(100)))
    (text,) = [file.read_text() for file in tmp_path.iterdir()]
    assert text == text[:3] * 100
