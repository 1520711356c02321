"""Every writer replaces an earlier output of its own kind, and refuses any other file before it starts to work."""

import gzip
import importlib
import os
import shutil
import sys
import zipfile
from pathlib import Path

import numpy as np
import onnx
import pandas as pd
import pytest
import safetensors.numpy
import torch
from PIL import Image

import covary
from covary._runtime.files import MODEL, atomic_write
from covary.automatic import model_file
from covary.cli import fitting, main, predicting
from covary.errors import CheckpointError
from covary.models import SaasGP

X = np.random.default_rng(0).random((12, 2))
TABLE = pd.DataFrame({"a": X[:, 0], "b": X[:, 1], "y": np.sin(3 * X.sum(1))})
FIT = "fit t.csv -t y --kernel rbf"


def command(text):
    def write(path):
        if main([*text.split(), str(path)]):
            raise FileExistsError

    return write


def save(path):
    covary.save(covary.load("m.covary"), path)


def export(path):
    covary.export(covary.load("m.covary"), path)


def checkpoint(path):
    model = SaasGP(torch.tensor(X), torch.tensor(TABLE.y)).double()
    covary.fit(model, checkpoint=path, max_iterations=2, progress=False)


# Each writer, by the name of what it writes. Names that differ only before the dot are of one kind.
WRITERS = {
    "saved.covary": save,
    "fitted.covary": command(f"{FIT} -o"),
    "fit.checkpoint": checkpoint,
    **{f"exported{suffix}": export for suffix in (".pt", ".pt2", ".onnx")},
    "commanded.pt": command("export m.covary"),
    "fitted.pt": command(f"{FIT} --export"),
    **{f"fitted{suffix}": command(f"{FIT} --plot") for suffix in (".png", ".pdf", ".svg")},
    **{f"new{suffix}": command("predict m.covary t.csv -o") for suffix in (".csv", ".tsv", ".csv.gz", ".parquet")},
    **{f"drawn.graph{suffix}": command("inspect m.pt --draw") for suffix in (".svg", ".dot")},
}
SLOW = "exported.pt2", "exported.onnx"


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """A folder with the inputs, what each writer writes, and in ``theirs`` files that a user might have."""
    folder = tmp_path_factory.mktemp("files")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        TABLE.to_csv("t.csv", index=False)
        command(f"{FIT} -o m.covary --export")("m.pt")
        for name in WRITERS.keys() - SLOW:
            WRITERS[name](name)
        torch.export.save(torch.export.export(torch.nn.ReLU(), (torch.ones(1),)), "exported.pt2")
        onnx.save(onnx.helper.make_model(onnx.helper.make_graph([], "empty", [], [])), "exported.onnx")
        os.mkdir("theirs")
        patch.chdir("theirs")
        TABLE.to_csv("table.csv", index=False)
        TABLE.assign(mean=1.0, std=2.0).to_csv("table.tsv", sep="\t", index=False)
        pd.read_csv("../new.csv").assign(remark="checked").to_csv("annotated.csv", index=False)
        TABLE.assign(mean=1.0, std=1.0, lower=-0.96, upper=2.96).to_csv("summary.csv", index=False)
        TABLE.to_parquet("table.parquet")
        Path("table.csv.gz").write_bytes(gzip.compress(Path("table.csv").read_bytes()))
        torch.save({"weight": torch.ones(2)}, "weights.pt")
        safetensors.numpy.save_file({"weight": X}, "weights.safetensors", {"format": "np"})
        Image.new("RGB", (2, 2)).save("photograph.png")
        Image.new("RGB", (2, 2)).save("paper.pdf")
        Path("logo.svg").write_text('<?xml version="1.0"?>\n<svg xmlns="http://www.w3.org/2000/svg" width="1"/>')
        Path("own.dot").write_text("digraph { a -> b }")
        with zipfile.ZipFile("archive.zip", "w") as archive:
            archive.write("table.csv")
    return folder


@pytest.fixture(autouse=True)
def folder(files, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("t.csv", "m.covary", "m.pt"):
        shutil.copy(files / name, name)


@pytest.fixture
def no_work(monkeypatch):
    def started(*arguments, **options):
        pytest.fail("The work started.")

    estimator, fitted = covary.load("m.covary"), model_file.read("m.covary", torch.device("cpu"))
    monkeypatch.setattr(covary, "load", lambda *arguments, **options: estimator)
    monkeypatch.setattr(model_file, "read", lambda *arguments: fitted)
    for module, name in ((fitting, "read_table"), (predicting, "stream_table"), (torch.linalg, "cholesky_ex")):
        monkeypatch.setattr(module, name, started)


def contents():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


def refused(name, path, capsys):
    before = contents()
    with pytest.raises((FileExistsError, CheckpointError)) as caught:
        WRITERS[name](path)
    message = capsys.readouterr().err + str(caught.value)
    return contents() == before and Path(path).name in message and "delete it" in message


@pytest.mark.parametrize("name", WRITERS)
def test_a_file_of_another_kind_is_kept_whatever_its_name(name, files, no_work, capsys):
    others = [files / other for other in WRITERS if other.partition(".")[2] != name.partition(".")[2]]
    for other in [*others, *(files / "theirs").iterdir()]:
        shutil.copy(other, name)
        assert refused(name, name, capsys), other.name


@pytest.mark.parametrize("name", WRITERS)
def test_a_table_is_kept_through_links_and_other_spellings(name, no_work, capsys):
    os.makedirs("real/inner")
    shutil.copy("t.csv", table := Path("real", name))
    os.symlink(table, f"soft-{name}")
    os.link(table, f"hard-{name}")
    os.symlink("real/inner", "shortcut")
    for path in (f"soft-{name}", f"hard-{name}", f"shortcut/../{name}", f"real/absent/../{name}", table.absolute()):
        assert refused(name, path, capsys), path


@pytest.mark.parametrize("name", [pytest.param(name, marks=[pytest.mark.slow] * (name in SLOW)) for name in WRITERS])
def test_an_earlier_output_is_replaced(name, files):
    old = Path(shutil.copy(files / name, name)).stat().st_ino
    os.link(name, "kept")  # so that the new file cannot get the same inode
    for _ in range(1 + (name in SLOW)):  # the first of these replaces another exporter's file
        WRITERS[name](name)
    assert Path(name).stat().st_ino != old or name == "fit.checkpoint"  # that fit is finished


def test_an_empty_file_and_a_truncated_model_are_replaced():
    for start in (b"", Path("m.covary").read_bytes()[:200]):
        Path("new").write_bytes(start)
        save("new")
        assert covary.load("new").target_names_ == ("y",)


@pytest.mark.parametrize("flags", ["-t mean -t y", "-t label", "-t mean"])
def test_predictions_of_any_model_are_replaced_by_those_of_another(flags):
    TABLE.assign(mean=TABLE.y * 2, label=["a, b", "c\nd"] * 6, predicted=X[:, 0] ** 2).to_csv("t.csv", index=False)
    command(f"fit t.csv --kernel rbf {flags} -o")("other.covary")
    command("predict other.covary t.csv -o")("out.csv")
    command("predict m.covary t.csv -o")("out.csv")
    assert list(pd.read_csv("out.csv"))[-4:] == ["mean_2", "std", "lower", "upper"]


def test_two_outputs_of_one_fit_may_not_be_one_file(no_work, capsys):
    os.symlink("t.covary", "plot.png")
    assert main(f"{FIT} --plot plot.png".split()) == 1 and "same file" in capsys.readouterr().err


def test_a_table_that_appears_during_the_work_is_kept():
    with pytest.raises(FileExistsError), atomic_write(Path("new"), MODEL) as draft:
        shutil.copy("m.covary", draft)
        shutil.copy("t.csv", "new")
    assert Path("new").read_bytes() == Path("t.csv").read_bytes()


def test_a_file_that_is_only_named_like_a_model_s_data_is_kept():
    shutil.copy("t.csv", "m.covary.20240131.data")
    save("m.covary")
    assert Path("m.covary.20240131.data").exists()


@pytest.mark.parametrize(("system", "private"), [("linux", True), ("win32", False)])
def test_a_draft_s_folder_is_private_except_where_the_file_would_stay_so(system, private, monkeypatch):
    importlib.import_module("filelock")  # which picks its kind of lock by the platform that it is imported on
    mask = os.umask(0o022)
    try:
        with monkeypatch.context() as patch:
            patch.setattr(sys, "platform", system)
            with atomic_write(Path("new"), MODEL) as draft:
                draft.touch()
                mode = draft.parent.stat().st_mode & 0o777
    finally:
        os.umask(mask)
    assert mode == (0o700 if private else 0o755) and Path("new").stat().st_mode & 0o777 == 0o644
