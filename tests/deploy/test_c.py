"""``export`` to C, compiled as a user would and called through ctypes."""

import ctypes
import json
import re
import shutil
import subprocess
import threading
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from support import oracles, served
from support.builders import D, Exact, Moments, data, family, points, scrambled
from support.oracles import close

import covary
from covary import kernels
from covary._runtime import files, sizes
from covary.cli import main
from covary.errors import ExportError
from covary.sklearn import GPClassifier, GPRegressor

slow = pytest.mark.slow
pytestmark = pytest.mark.skipif(not shutil.which("cc"), reason="There is no C compiler.")

STRICT = "-std=c99 -pedantic -Wall -Wextra -Werror -O1"
FAST = "-O3 -march=native -ffast-math"
NAMES = ["*/ int broken; /*", 'a"\\', "??/\n#error", "höhe \u202e\x00"]


def compiled(path, flags=STRICT):
    """The function, from one point's inputs to its outputs. The header is included, so that the two must agree."""
    name, header = path.stem, path.with_suffix(".h")
    code, library = path.with_suffix(".o"), path.with_name(f"{name}{len(flags)}.so")
    subprocess.run(["cc", *flags.split(), "-fPIC", "-include", header, "-c", path, "-o", code], check=True)
    subprocess.run(["cc", "-shared", code, "-o", library, "-lm"], check=True)
    function, text = ctypes.CDLL(str(library))[name], header.read_text()
    counts = [int(count) for count in re.findall(r"^#define \w+_SIZE (\d+)$", text, re.MULTILINE)]

    def call(*inputs):
        inputs = [x.contiguous() for x in inputs]
        outputs = [inputs[0].new_empty(count) for count in counts[len(inputs) :]]
        function(*(ctypes.c_void_p(x.data_ptr()) for x in (*inputs, *outputs)))
        return outputs

    return call


@pytest.fixture(scope="module")
def drag(tmp_path_factory):
    torch.manual_seed(0)
    x, y = (tensor.double() for tensor in data(80))
    model = scrambled(Exact(x, y, kernels.ScaleKernel(kernels.MaternKernel(ard_num_dims=D))).double())
    report = covary.export(model, tmp_path_factory.mktemp("c") / "drag.c", feature_names=NAMES)
    return model, report, compiled(report.path)


def test_the_function_gives_the_dense_posterior_and_passes_nan_on(drag):
    (model, report, call), query = drag, points(5)
    assert report.checked and report.max_error < 1e-10 and report.runtime.startswith("C compiled by")
    assert "void drag(const double *x, double *mean, double *variance);" in report.path.with_suffix(".h").read_text()
    expected = oracles.moments(model, *model.train_inputs, model.train_targets, query)
    for function in (call, compiled(report.path, FAST)):
        close([torch.cat(each) for each in zip(*map(function, query), strict=True)], expected, 1e-10)
    assert all(y.isnan() for y in call(torch.tensor([0, torch.nan, 0, 0])))


@pytest.mark.skipif(not shutil.which("nm"), reason="There is no nm.")
def test_the_object_has_one_name_no_writable_memory_and_needs_only_libm(drag):
    code = drag[1].path.with_name("plain.o")
    subprocess.run(["cc", "-fno-stack-protector", "-c", drag[1].path, "-o", code], check=True)
    symbols = [line.split()[-2:] for line in subprocess.check_output(["nm", code], text=True).splitlines()]
    assert [name.lstrip("_") for kind, name in symbols if kind not in "Utrs"] == ["drag"]
    assert {name.lstrip("_") for kind, name in symbols if kind == "U"} <= {"exp", "sqrt", "memcpy"}


def test_the_user_s_names_stay_text(drag):
    header = drag[1].path.with_suffix(".h").read_text("ascii")
    assert header.count("*/") == header.count("/*") == 1 and "??" not in header
    assert json.loads(re.search("Metadata: (.*)", header)[1])["feature_names"] == NAMES


@slow
def test_threads_with_small_stacks_get_their_own_gradients(tmp_path):
    x, query = torch.rand(300, 16), torch.rand(4, 16)
    model = Exact(x, x.sum(-1).sin(), kernels.MaternKernel(0.5, ard_num_dims=16))
    path = covary.export(model, tmp_path / "wide.c", gradients=True, rank=20).path
    assert int(re.search(r"STACK_BYTES (\d+)", path.with_suffix(".h").read_text())[1]) < x.nbytes
    call, found = compiled(path), {}
    usual = threading.stack_size(2**18)
    try:
        threads = [
            threading.Thread(target=lambda i=i: found.update({i: [call(query[i]) for _ in range(200)]}))
            for i in range(4)
        ]
        for step in (threading.Thread.start, threading.Thread.join):
            list(map(step, threads))
    finally:
        threading.stack_size(usual)
    expected = covary.freeze(model, gradients=True, rank=20)(query)
    for i in range(4):
        close(
            [torch.stack(each) for each in zip(*found[i], strict=True)],
            [y[i].reshape(1, -1).expand(200, -1) for y in expected],
            1e-8,
        )


@slow
def test_the_mean_alone_in_float32(tmp_path):
    model, query = Exact(*data(30)).eval(), points(2)
    path = covary.export(model, tmp_path / "lift.c", variance=False, dtype=torch.float32, rows=2).path
    assert "void lift(const float *x, float *mean);" in path.read_text() and "double" not in path.read_text()
    close(compiled(path)(query.float())[0].double(), model(query).mean, 1e-4)


@slow
@pytest.mark.parametrize("name", served.FAMILIES)
def test_every_family_is_right_or_refused_by_name(name, tmp_path):
    model, _, inputs = served.built(name)
    if name in ("deep_gp", "dspp", "coupled"):
        with pytest.raises(ExportError, match=rf"{type(model).__name__}.* cannot be written as C"):
            covary.export(model, tmp_path / "gp.c", example=inputs)
        assert not list(tmp_path.iterdir())
        return
    call, point = (
        compiled(covary.export(model, tmp_path / "gp.c", example=inputs).path),
        [x[..., :1, :] for x in inputs],
    )
    close(call(*point), [y.flatten() for y in covary.freeze(model)(*point)], 1e-8)


@slow
def test_an_index_out_of_range_reads_no_foreign_memory(tmp_path):
    class Tabled(Exact):
        def forward(self, x):
            return covary.distributions.MultivariateNormal(self.table[x[..., -1].long()], self.covar_module(x))

    model, query = Tabled(*data(9)).eval(), points(1)
    model.table = torch.tensor([0.1, 0.2, 0.3])
    call = compiled(covary.export(model, tmp_path / "gp.c").path)
    close(call(query), Moments(model)(query), 1e-10)
    assert all(call(torch.tensor([0.0, 0, 0, index]))[0].isnan() for index in (3, -4, 1e15, 1e300, torch.nan))


@slow
@pytest.mark.parametrize("kind", [GPRegressor, GPClassifier])
def test_the_command_writes_an_estimator_with_any_names(kind, tmp_path):
    random = np.random.default_rng(0)
    table = pd.DataFrame({NAMES[0]: random.random(40), NAMES[1]: pd.Categorical(random.choice(NAMES[:3], 40))})
    codes = np.stack([table[NAMES[0]], table[NAMES[1]].cat.codes], -1)
    y = np.sin(4 * codes[:, 0]) + codes[:, 1] + 0.1 * random.normal(size=40)
    estimator = kind().fit(table, y if kind is GPRegressor else np.where(y > 1, NAMES[0], NAMES[2]))
    covary.save(estimator, tmp_path / "m.covary")
    assert not main(["export", str(tmp_path / "m.covary"), str(tmp_path / "gp.c")])
    expected = (estimator.predict if kind is GPRegressor else estimator.predict_proba)(table[:1])
    close(compiled(tmp_path / "gp.c")(torch.tensor(codes[0]))[0], torch.tensor(expected).flatten(), 1e-8)


@slow
@pytest.mark.parametrize("compiler", ["no-such-compiler", "true"])  # the second makes no program that runs
def test_without_a_compiler_the_report_says_unchecked(compiler, tmp_path, monkeypatch):
    monkeypatch.setenv("CC", compiler)
    model, query = Exact(*data(9)).eval(), points(1)
    report = covary.export(model, tmp_path / "gp.c")
    assert not report.checked and "unchecked" in str(report)
    close(compiled(report.path)(query), Moments(model)(query), 1e-10)


@pytest.mark.parametrize(
    "name",
    ["my-gp", "2d", "höhe", "a b", "_gp", "double", "class", "main", "exp", "powf", "y0", "math", "read", "size_t"],
)
def test_a_name_that_c_cannot_take_is_refused(name, tmp_path):
    with pytest.raises(ValueError, match="Choose another name, such as gp_"):
        covary.export(Exact(*data(9)), tmp_path / f"{name}.c")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("own", ["gp.c", "gp.h"])
def test_the_user_s_own_source_is_never_replaced(own, tmp_path):
    (tmp_path / own).write_text("/* mine */")
    with pytest.raises(FileExistsError, match=own):
        covary.export(Exact(*data(9)), tmp_path / "gp.c")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["/* mine */"]


@slow
@pytest.mark.parametrize("cause", ["stack", "tolerance"])
def test_a_failed_export_replaces_neither_file(cause, drag, tmp_path, monkeypatch):
    old = {Path(shutil.copy(path, tmp_path)): path.read_bytes() for path in drag[1].path.parent.glob("drag.[ch]")}
    monkeypatch.setattr(sizes, "C_MAX_STACK_BYTES", 10 if cause == "stack" else 10**6)
    with pytest.raises(ExportError, match=cause):
        covary.export(family("rbf"), tmp_path / "drag.c", dtype=torch.float32, tolerance=1e-12)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == old


@pytest.mark.parametrize("existed", [False, True])
@pytest.mark.parametrize("failing", [".c", ".h"])
def test_a_failed_rename_leaves_the_pair_as_it_was(failing, existed, tmp_path, monkeypatch):
    source, header, replace = tmp_path / "gp.c", tmp_path / "gp.h", Path.replace
    old = dict.fromkeys((source, header), "/* Written by covary */") if existed else {}
    for path, text in old.items():
        path.write_text(text)

    def fail(draft, target):
        if draft.suffix == failing:
            raise OSError("No room.")
        return replace(draft, target)

    monkeypatch.setattr(Path, "replace", fail)
    with (
        pytest.raises(OSError, match="No room"),
        files.atomic_pair(source, files.EXPORTS[".c"], header, files.C_HEADER) as draft,
    ):
        for path in (draft, draft.with_suffix(".h")):
            path.write_text("new")
    assert {path: path.read_text() for path in tmp_path.iterdir()} == old
