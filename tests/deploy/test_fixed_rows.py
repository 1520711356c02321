"""``rows=``: a graph of one shape, which CasADi reads rightly or refuses."""

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime
import pytest
import torch
from onnx import helper, numpy_helper
from support import builders, oracles, served
from support.builders import Exact, Moments, data, points
from support.exporters import load
from support.oracles import close

import covary
from covary.deploy.formats.onnx_fixed import folded
from covary.sklearn import GPRegressor

slow = pytest.mark.slow


def in_casadi(path):
    return pytest.importorskip("casadi", minversion="3.8").GraphBuilder(str(path)).create("gp", {"symbolic": True})


def mean_and_slopes(path, x):
    """By CasADi, with each point's gradient in that point."""
    mean, casadi = in_casadi(path), pytest.importorskip("casadi")
    symbol = casadi.MX.sym("x", *x.shape)
    both = casadi.Function("both", [symbol], [mean(symbol), casadi.gradient(casadi.sum1(mean(symbol)), symbol)])
    value, slopes = (torch.tensor(np.array(y)) for y in both(x.numpy()))
    return value.flatten(), slopes


@pytest.mark.parametrize(
    ("name", "rows"),
    [
        pytest.param(name, rows, marks=() if (name, rows) == ("matern_52", 1) else slow)
        for name in builders.KERNELS
        for rows in (1, 9)  # as many as the training points, which makes a row as long as a column
    ],
)
def test_casadi_differentiates_the_mean(name, rows, tmp_path):
    model, query = Exact(*data(9), builders.kernel(name)), points(rows).requires_grad_()
    report = covary.export(model, tmp_path / "gp.onnx", variance=False, rows=rows)
    assert report.inputs == {"x": (rows, builders.D)}
    onnx.checker.check_model(report.path, full_check=True)
    assert not {node.op_type for node in onnx.load(report.path).graph.node} & {"Shape", "Size", "Loop", "If"}
    mean = oracles.moments(model, *model.train_inputs, model.train_targets, query)[0]
    expected = builders.gradients(mean + 0 * query.sum(), [query])
    close(mean_and_slopes(report.path, query.detach()), expected, 1e-9)


@slow
@pytest.mark.parametrize(("method", "width"), [("dense", 3), ("variational", 3), ("state-space", 1)])
def test_casadi_differentiates_an_estimator(method, width, tmp_path):
    x, query = 10 + torch.rand(60, width), 10 + torch.rand(1, width)
    estimator = GPRegressor(method=method).fit(x.numpy(), (4 * x).sin().sum(-1).numpy() + 0.1 * torch.randn(60).numpy())
    path = covary.export(estimator, tmp_path / "gp.onnx", variance=False, rows=1).path
    steps = 1e-5 * np.eye(width)
    slopes = (estimator.predict(query.numpy() + steps) - estimator.predict(query.numpy() - steps)) / 2e-5
    close(
        mean_and_slopes(path, query), [torch.tensor(estimator.predict(query.numpy())), torch.tensor(slopes)[None]], 1e-5
    )


@slow
@pytest.mark.parametrize("name", served.FAMILIES)
def test_every_family_takes_fixed_rows(name, tmp_path):
    model, _, inputs = served.built(name)
    report = covary.export(model, tmp_path / "gp.onnx", rows=5, example=inputs)
    assert not {node.op_type for node in onnx.load(report.path).graph.node} & {"Shape", "Size", "Loop", "If"}
    close(load(report.path)(*inputs), covary.freeze(model)(*inputs), 1e-8)


@pytest.mark.parametrize("suffix", [".pt", pytest.param(".pt2", marks=slow), pytest.param(".onnx", marks=slow)])
def test_a_fixed_file_refuses_another_number_of_rows(suffix, tmp_path):
    model, query = builders.family("coupled", 9).eval(), points(3)
    file = load(covary.export(model, tmp_path / f"gp{suffix}", rows=3, covariance=True).path)
    close(file(query), [*Moments(model)(query), model(query).covariance_matrix], 1e-10)
    with pytest.raises(Exception, match=r"shape|size|dimensions"):
        file(points(4))


@pytest.mark.parametrize("suffix", [".pt", pytest.param(".onnx", marks=slow)])
def test_code_that_counts_its_rows_needs_only_fixed_rows(suffix, tmp_path):
    class Looping(Exact):
        def forward(self, x):
            return super().forward(torch.stack([x[i].sin() for i in range(len(x))]))

    model, query, path = Looping(*data(9)).eval(), points(2), tmp_path / f"gp{suffix}"
    with pytest.raises(covary.errors.ExportError, match="pass rows="):
        covary.export(model, path)
    close(load(covary.export(model, path, rows=2).path)(query), Moments(model)(query), 1e-10)


@pytest.mark.parametrize("rows", [0, -1, 1.5, True, "1"])
def test_rows_is_a_positive_whole_number(rows, tmp_path):
    with pytest.raises(ValueError, match="rows must be"):
        covary.export(Exact(*data(9)), tmp_path / "gp.onnx", rows=rows)


def random_operation(random):
    """An operator, its operands and its attributes. The operands that are arrays become inputs, and lists constants."""
    shape = random.integers(1, 4, rank := int(random.integers(1, 4))).tolist()
    x, axis = 3 * random.normal(size=shape), int(random.integers(rank))

    def broadcasting():
        return random.normal(size=[size if random.random() < 0.5 else 1 for size in shape][random.integers(rank) :])

    def index(*sizes):
        return random.integers(-shape[axis], shape[axis], sizes)

    choices = [
        *((op, [broadcasting(), broadcasting()], {}) for op in ("Sub", "Max", "Less")),
        ("Div", [broadcasting().tolist(), broadcasting()], {}),
        ("Where", [broadcasting() > 0, broadcasting(), broadcasting().tolist()], {}),
        ("Expand", [broadcasting(), shape], {}),
        ("Round", [np.round(2 * x) / 2], {}),
        ("Cast", [x], {"to": onnx.TensorProto.INT64}),
        ("Clip", [x, -1.0, 2.0], {}),
        ("Transpose", [x], {"perm": random.permutation(rank).tolist()}),
        ("Concat", [x, x.tolist(), -x], {"axis": axis - rank}),
        ("Slice", [x, [-1], [-9], [axis], [-int(random.integers(1, 3))]], {}),
        ("Pad", [x, random.integers(3, size=2 * rank).tolist(), 0.5], {}),
        ("Gather", [x, index(2, 6).tolist()], {"axis": axis}),
        ("Gather", [x, index(2)], {"axis": axis}),
        ("GatherElements", [x, index(*shape)], {"axis": axis}),
        ("GatherND", [x, random.integers(shape[: axis + 1], size=(2, axis + 1))], {}),
        ("MatMul", [x, random.normal(size=[*shape[:-2], shape[-1], 2])], {}),
        ("MatMul", [x, random.normal(size=shape[-1]).tolist()], {}),
        *((op, [x, [axis]], {"keepdims": axis % 2}) for op in ("ReduceSum", "ReduceMean", "ReduceL2", "ReduceMax")),
    ]
    return choices[random.integers(len(choices))]


@pytest.mark.parametrize("count", [60, pytest.param(1000, marks=slow)])
def test_folding_changes_no_operator_and_casadi_misreads_none(count, tmp_path):
    random, path = np.random.default_rng(0), tmp_path / "graph.onnx"
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    for _ in range(count):
        op, operands, attributes = case = random_operation(random)
        feed = {f"x{i}": x.reshape(1, -1) for i, x in enumerate(operands) if isinstance(x, np.ndarray)}
        stored = [np.array(x.shape if isinstance(x, np.ndarray) else x) for x in operands]
        nodes = [helper.make_node("Reshape", [name, f"c{name[1:]}"], [f"{name}_"]) for name in feed]
        names = [f"x{i}_" if f"x{i}" in feed else f"c{i}" for i in range(len(operands))]
        nodes += [helper.make_node(op, names, ["y"], **attributes), helper.make_node("Flatten", ["y"], ["z"], axis=0)]
        inputs = [
            helper.make_tensor_value_info(n, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape) for n, x in feed.items()
        ]
        constants = [numpy_helper.from_array(x, f"c{i}") for i, x in enumerate(stored)]
        graph = helper.make_graph(nodes, "one", inputs, [helper.make_empty_tensor_value_info("z")], constants)
        model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 20)], ir_version=10)
        (expected,) = onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, feed)

        ir.save(folded(ir.from_proto(model), list(feed.values())), path)
        (found,) = onnxruntime.InferenceSession(path, options).run(None, feed)
        np.testing.assert_allclose(found, expected, 1e-12, 1e-12, err_msg=str(case), strict=True)
        if op == "ReduceMax" and 1 < expected.size < operands[0].size:
            with pytest.raises(RuntimeError, match="Unsupported operation"):
                in_casadi(path)
        else:
            found = np.array(in_casadi(path)(*(x.astype(float) for x in feed.values())))
            np.testing.assert_allclose(found, expected.astype(float), 1e-12, 1e-12, err_msg=str(case), strict=True)
