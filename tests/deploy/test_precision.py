"""A float32 model is never refused for precision, and a runtime that lowers it loses what the report says."""

import copy
import sys

import numpy as np
import pytest
import torch
from support.exporters import load

import covary

slow = pytest.mark.slow


class Exact(covary.models.ExactGP):
    def __init__(self, x, y, net=None):
        super().__init__(x, y, covary.likelihoods.GaussianLikelihood())
        self.kernel, self.net = covary.kernels.ScaleKernel(covary.kernels.RBFKernel()), net or torch.nn.Identity()
        self.to(x.dtype).eval()

    def forward(self, x):
        return covary.distributions.MultivariateNormal(torch.zeros_like(x[..., 0]), self.kernel(self.net(x)))


def in_float64(model, x):
    with torch.no_grad():
        want = copy.deepcopy(model).double()(x.double())
        return want.mean, want.variance


def offset_model():
    """Its network adds so much to each input that float32 keeps two digits of it."""
    x, net = torch.rand(40, 1, dtype=torch.float32), torch.nn.Linear(1, 1)
    net.weight.data.fill_(3), net.bias.data.fill_(1e6)
    return Exact(x, (6 * x[:, 0]).sin(), net), torch.rand(9, 1, dtype=torch.float32)


@pytest.mark.parametrize("route", ["freeze", ".pt", *(pytest.param(each, marks=slow) for each in (".pt2", ".onnx"))])
def test_float32_goes_in_and_out_around_float64_where_it_must(route, tmp_path):
    model, x = offset_model()
    run = covary.freeze(model) if route == "freeze" else load(covary.export(model, tmp_path / f"gp{route}").path)
    torch.testing.assert_close(list(run(x)), [moment.float() for moment in in_float64(model, x)])


def test_a_predictor_takes_the_dtype_that_its_user_names():
    model, x = offset_model()
    for narrow in (covary.freeze(model, dtype=torch.float32), covary.freeze(model).float()):
        assert {tensor.dtype for tensor in narrow.state_dict().values()} == {torch.float32}
    assert covary.freeze(model).double()(x)[0].dtype == torch.float64


def test_a_file_does_not_answer_for_digits_that_float32_inputs_never_had(tmp_path):
    x = 1e6 + torch.linspace(0, 8, 30, dtype=torch.float32).unsqueeze(-1)
    model = Exact(x, x[:, 0].sin())
    found = load(covary.export(model, tmp_path / "gp.pt").path)(x + 0.125)
    torch.testing.assert_close([each.double() for each in found], [*in_float64(model, x + 0.125)], rtol=0, atol=1e-4)


class Casting(torch.nn.Linear):
    def forward(self, x):
        return super().forward(x.float())


def test_a_forward_that_casts_to_float32_is_exported(tmp_path):
    x = torch.rand(20, 2, dtype=torch.float32)
    model = Exact(x, x.sum(-1), Casting(2, 2))
    want = model(x + 0.1)
    for dtype in (torch.float32, torch.float64):
        found = load(covary.export(model, tmp_path / "gp.pt", dtype=dtype).path)((x + 0.1).to(dtype))
        torch.testing.assert_close([each.float() for each in found], [want.mean, want.variance], rtol=0, atol=1e-5)


def spread_model(dtype, width):
    x = width * torch.rand(150, 3, dtype=dtype)
    model = Exact(x, x.sum(-1).sin()).initialize(**{"likelihood.noise": 1e-2})
    return model, x[:50] + 0.1


@pytest.mark.parametrize("rows", [pytest.param(None, marks=slow), 50])
def test_openvino_loses_little_and_about_what_the_report_says(rows, tmp_path):
    assert sys.modules["openvino_telemetry"] is None
    openvino = pytest.importorskip("openvino")
    model, x = spread_model(torch.float64, 30)
    report = covary.export(model, tmp_path / "gp.onnx", rows=rows)
    compiled = openvino.Core().compile_model(report.path, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    assert "float32 arithmetic" in str(report)
    for name, got, want in zip(report.errors, compiled(x.numpy()).to_tuple(), in_float64(model, x), strict=True):
        assert np.abs(got - want.numpy()).max() < 5 * report.float32_errors[name] < 1e-4
        assert report.errors[name] < 1e-10 < report.float32_errors[name]


@slow
def test_the_mean_survives_tf32_products(tmp_path):
    from onnx.reference import ReferenceEvaluator
    from onnx.reference.op_run import OpRun

    class MatMul(OpRun):
        def _run(self, *sides):
            a, b = (((np.array(each).view(np.uint32) + 0x1000) & 0xFFFFE000).view(np.float32) for each in sides)
            return (a @ b,)

    model, x = spread_model(torch.float32, 3)
    covary.export(model, tmp_path / "gp.onnx", variance=False, dtype=torch.float32, rows=50)
    (mean,) = ReferenceEvaluator(str(tmp_path / "gp.onnx"), new_ops=[MatMul]).run(None, {"x": x.numpy()})
    np.testing.assert_allclose(mean, in_float64(model, x)[0], atol=1e-4)
