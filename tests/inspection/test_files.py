"""`inspect` and the command line read exported files, and never run them."""

import json
import os
import pickle
import subprocess
import sys
import zipfile
from xml.etree import ElementTree

import numpy as np
import onnx
import pytest
import torch
from onnx import TensorProto, helper, numpy_helper
from support import leaky
from support.leak_subjects import Calling, marked_line, subject

import covary
from covary.cli import main

pytestmark = pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")


def saved(function, path, how="traced", **extra):
    x = torch.rand(4, 3)
    if how == "exported":
        graph = torch.export.export(function, (x,))
        torch.export.save(graph, path, extra_files=extra)
    else:
        graph = torch.jit.trace(function, x) if how == "traced" else torch.jit.script(function)
        torch.jit.save(graph, str(path), _extra_files=extra)
    return graph


def onnx_file(path, name="weight", location=None):
    weight = numpy_helper.from_array(np.ones((3, 500), "float32"), name)
    if location:
        onnx.external_data_helper.set_external_data(weight, location)
        weight.ClearField("raw_data")
    node = helper.make_node("MatMul", ["x", name], ["y"])
    helper.set_metadata_props(node, {"pkg.torch.onnx.stack_trace": 'File "C:\\a\\net.py", line 7, in f\n    x @ w'})
    x, y = (helper.make_tensor_value_info(n, TensorProto.FLOAT, ["n", d]) for n, d in [("x", 3), ("y", 500)])
    path.write_bytes(helper.make_model(helper.make_graph([node], "net", [x], [y], [weight])).SerializeToString())
    return path


def rewritten(path, change):
    with zipfile.ZipFile(path) as old:
        entries = {name: change(name, old.read(name)) for name in old.namelist()}
    with zipfile.ZipFile(path, "w") as new:
        for name, content in entries.items():
            new.writestr(name, content)


@pytest.mark.parametrize("how", ["traced", "scripted", "exported"])
def test_a_file_tells_what_its_graph_in_memory_does(how, tmp_path):
    def facts(report):
        return (
            [op.operator for op in report.operations],
            sorted((value.shape, value.dtype, value.device) for value in report.constants),
            [(leak.kind, leak.file, leak.line) for leak in report.leaks],
        )

    graph = saved(leaky.Attribute(), tmp_path / "model.pt2", how)
    misleading = (tmp_path / "model.pt2").rename(tmp_path / "model.onnx")
    report = covary.inspect(misleading)
    assert facts(report) == facts(covary.inspect(graph)) and report.size == misleading.stat().st_size
    assert [(leak.kind, leak.line) for leak in report.leaks] == [("device", marked_line("Attribute"))]
    assert {(op.source.file, op.source.line) for op in report.operations} == {(leaky.__file__, report.leaks[0].line)}
    assert [value.name for value in report.inputs] == ["x"] and report.outputs[0].name == report.operations[-1].name
    saved(leaky.Buffer().eval(), tmp_path / "clean.pt2", how)
    assert covary.inspect(tmp_path / "clean.pt2").leaks == []


@pytest.mark.parametrize("how", ["traced", "scripted"])
def test_a_baked_device_is_found_unless_the_tensor_is_carried_over(how, tmp_path):
    def carried(x):
        return x[torch.arange(2)] * torch.eye(3)[0].exp().type_as(x) * torch.tensor(2.0).sqrt()

    for name in ("factory", "index", "attention", "left_on_the_cpu"):
        for graph in (saved(subject(name), tmp_path / "f.pt", how), tmp_path / "f.pt"):
            leaks = covary.inspect(graph).leaks
            assert [(leak.kind, leak.line) for leak in leaks] == [("baked device", marked_line(name))]
    for graph in (saved(carried, tmp_path / "f.pt", how), tmp_path / "f.pt"):
        assert covary.inspect(graph).leaks == []


def test_layers_may_have_names_that_python_forbids(tmp_path):
    layers = torch.nn.Sequential()
    for name in ("in", "0", "a b"):
        layers.add_module(name, torch.nn.Linear(3, 3, bias=False))
    saved(layers, tmp_path / "f.pt")
    assert [value.name for value in covary.inspect(tmp_path / "f.pt").constants] == [*layers.state_dict()]


@pytest.mark.parametrize("ending", [".pt", ".pt2"])
def test_our_own_file_has_its_names_shapes_and_metadata(ending, tmp_path):
    covary.export(leaky.OwnMean(), tmp_path / f"gp{ending}", feature_names=["a", "b", "c"])
    report = covary.inspect(tmp_path / f"gp{ending}")
    assert [(value.name, value.shape, value.dtype) for value in report.inputs] == [("x", ("n", 3), "float64")]
    assert [value.name for value in report.outputs] == ["mean", "variance"] and report.leaks == report.notes == []
    assert report.metadata["training_size"] == 9 and "a, b, c" in str(report) and "Operations by kind" in str(report)
    assert " more" in str(report) and " more" not in report.table()


def test_onnx_and_its_external_data(tmp_path):
    report = covary.inspect(onnx_file(tmp_path / "net.pt"))
    assert [str(value) for value in (*report.inputs, *report.constants, *report.outputs)] == [
        *("x [n, 3] float32", "weight [3, 500] float32", "y [n, 500] float32")
    ]
    assert report.operations[0].source.code == "x @ w" and "  net.py:7" in str(report)
    (tmp_path / "in").mkdir()
    for path in (tmp_path / "outside", tmp_path / "in/data"):
        path.write_bytes(bytes(6000))
    (tmp_path / "in/link").symlink_to(tmp_path / "outside")
    outside = dict.fromkeys(["../outside", str(tmp_path / "outside"), "link"], "outside the model's folder")
    for location, note in ({"data": "", "gone": "missing"} | outside).items():
        path = onnx_file(tmp_path / "in/net.onnx", location=location)
        report = covary.inspect(path)
        assert report.size == path.stat().st_size + 6000 * (not note) and note in "".join(report.notes)


@pytest.mark.parametrize(
    ("attribute", "shape", "dtype"), [({"value_ints": [3, 4]}, (2,), "int64"), ({"value_float": 0.5}, (), "float32")]
)
def test_an_onnx_constant_of_plain_numbers_has_a_shape_and_a_dtype(tmp_path, attribute, shape, dtype):
    nodes = [helper.make_node("Constant", [], ["c"], **attribute), helper.make_node("Identity", ["c"], ["y"])]
    graph = helper.make_graph(nodes, "g", [], [helper.make_empty_tensor_value_info("y")])
    onnx.save(helper.make_model(graph), tmp_path / "c.onnx")
    assert [(each.shape, each.dtype) for each in covary.inspect(tmp_path / "c.onnx").constants] == [(shape, dtype)]


def test_onnx_names_its_missing_package(tmp_path, monkeypatch):
    path = onnx_file(tmp_path / "net.onnx")
    monkeypatch.setitem(sys.modules, "onnx", None)
    with pytest.raises(ImportError, match="from the onnx extra"):
        covary.inspect(path)


def test_nothing_in_a_file_is_run_and_no_source_file_is_opened(tmp_path):
    marker, path = tmp_path / "marker", tmp_path / "f.pt"

    class Marking:
        def __reduce__(self):
            return os.mkdir, (str(marker),)

    payload = pickle.dumps((Marking(),))
    pickle.loads(payload)
    marker.rmdir()  # so it works
    for entry in ("constants.pkl", "data.pkl", "debug_pkl"):
        saved(leaky.factory, path)
        rewritten(path, lambda name, content, entry=entry: payload if name.endswith(entry) else content)
        assert main(["inspect", str(path)]) == (entry != "constants.pkl")
    saved(leaky.factory, path)
    rewritten(path, lambda name, code: f"import os; os.mkdir({str(marker)!r})\n".encode() * (name[-3:] == ".py") + code)
    assert covary.inspect(path).operations and not marker.exists()
    saved(leaky.factory, path)
    (leak,) = covary.inspect(path).leaks
    assert (leak.file, leak.source.code) == (leaky.__file__, "")


def test_a_file_that_cannot_be_read_gets_one_line_with_the_cause(tmp_path, capsys):
    saved(leaky.factory, tmp_path / "whole")
    script, net = (tmp_path / "whole").read_bytes(), onnx_file(tmp_path / "net").read_bytes()
    contents = {"empty": b"", "truncated": script[:-99], "ONNX file does": net[:999], "pickle": pickle.dumps({})}
    contents |= {"not a TorchScript": b"x,y\n1,2\n", "damaged": script.replace(b"Placeholder", b"placeholder")}
    contents |= {"cannot be read": net.replace(b"weight", b"\xffeight")}
    paths = {cause: tmp_path / f"{i}.pt" for i, cause in enumerate([*contents, "checkpoint", "zip", "not exist"])}
    for cause, content in contents.items():
        paths[cause].write_bytes(content)
    torch.save({"weight": torch.ones(3)}, paths["checkpoint"])
    with zipfile.ZipFile(paths["zip"], "w") as other:
        other.writestr("notes.txt", "")
    for cause, path in (paths | {"a folder": tmp_path}).items():
        assert main(["inspect", str(path)]) == 1
        out, error = capsys.readouterr()
        assert not out and error.count("\n") == 1 and cause in error.removeprefix(f"covary: {path}")


def test_names_and_metadata_are_printed_as_text(tmp_path, capsys):
    saved(Calling(torch.sin), tmp_path / "f.pt", covary=json.dumps({"model": "\x1b[2J\n"}))
    for path in (tmp_path / "f.pt", onnx_file(tmp_path / "net.onnx", name="<b>\x1b[2J\n")):
        assert main(["inspect", str(path), "--all", "--draw", str(tmp_path / "graph.svg")]) == 0
        assert r"\x1b[2J\n" in capsys.readouterr().out and ElementTree.parse(tmp_path / "graph.svg")
    for metadata in ("{", "[1]", '{"inputs": 3}'):
        saved(leaky.factory, tmp_path / "f.pt", covary=metadata)
        assert "not as covary writes it" in str(covary.inspect(tmp_path / "f.pt"))


def test_json_version_and_usage(tmp_path, capsys):
    saved(leaky.factory, tmp_path / "f.pt")
    assert main(["inspect", str(tmp_path / "f.pt"), "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["leaks"][0]["source"]["line"] == marked_line("factory")
    for arguments, code, text in [(["--version"], 0, covary.__version__), ([], 2, "command"), (["inspect"], 2, "FILE")]:
        assert main(arguments) == code
        printed = "".join(capsys.readouterr())
        assert text in printed and printed.count("\n") == 1


def test_the_command_needs_no_torch_no_unicode_and_no_reader(tmp_path):
    saved(leaky.factory, tmp_path / "f.pt", covary=json.dumps({"model": "Größe"}))
    command = [sys.executable, "-B", "-X", "importtime", "-m", "covary", "inspect", tmp_path / "f.pt"]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"PYTHONIOENCODING": "ascii"})
    assert done.returncode == 0 and r"Gr\xf6\xdfe" in done.stdout and " torch\n" not in done.stderr
    reading, writing = os.pipe()
    os.close(reading)
    done = subprocess.run([*command[:2], *command[4:]], stdout=writing, stderr=subprocess.PIPE)
    os.close(writing)
    assert (done.returncode, done.stderr) == (141, b"")
