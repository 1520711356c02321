"""Capturing, freezing and exporting variational models."""

import io
import threading

import onnxruntime
import pytest
import torch
from support.svgp import Counts, Moments, data, gaussian, stirred
from torch.testing import assert_close

import covary


@pytest.mark.parametrize(("family", "strategy", "batch"), [("Natural", "", ()), ("Delta", "Unwhitened", (2,))])
def test_a_wrapper_is_captured_without_a_solve(family, strategy, batch):
    module, (x, _), blob = Moments(stirred(family, strategy, batch)).eval(), data(), io.BytesIO()
    example, want = (x[:4].clone(),), module(x)
    assert_close(torch.jit.trace(module, example)(x), want)
    program = torch.export.export(module, example, dynamic_shapes=({0: torch.export.Dim("n")},))
    assert_close(program.module()(x), want)
    assert "linalg" not in str(program.graph)
    torch.onnx.export(module, example, blob, dynamo=False, input_names=["x"], dynamic_axes={"x": {0: "n"}})
    got = onnxruntime.InferenceSession(blob.getvalue()).run(None, {"x": x.numpy()})
    assert_close(tuple(map(torch.from_numpy, got)), want)


def test_freezing_in_float64_keeps_the_jitter_that_was_trained_with(float32):
    x, model = data()[0].double(), stirred()
    predictor = covary.freeze(model, dtype=torch.float64)
    assert model.training and predictor._recording.graphs
    model.variational_strategy.jitter_val = 1e-4
    assert_close(predictor(x), Moments(model.double())(x), atol=1e-12, rtol=0)


def test_a_likelihood_without_a_closed_form_is_integrated():
    x, model = data()[0], stirred().eval()
    mean, variance = Moments(model)(x)
    rate = torch.exp(mean + variance / 2)
    assert_close(covary.freeze(model, likelihood=Counts())(x), (rate, rate + rate.square() * variance.expm1()))
    assert_close(covary.freeze(model, likelihood=Counts(), variance=False)(x), rate)


class Votes(covary.likelihoods.Likelihood):
    def marginal(self, f):
        return torch.distributions.Bernoulli(torch.sigmoid(f.mean / (1 + f.variance).sqrt()))


@pytest.mark.parametrize(("suffix", "likelihood"), [("onnx", Votes), ("pt", gaussian), ("pt2", Counts)])
@pytest.mark.sweep
def test_export_writes_a_checked_file(suffix, likelihood, tmp_path, float32):
    report = covary.export(stirred(), tmp_path / f"gp.{suffix}", likelihood=likelihood())
    assert report.max_error < 1e-3 and report.inputs == {"x": ("n", 2)}


def test_capturing_a_likelihood_leaves_other_threads_their_validation():
    refused = []

    def elsewhere():
        with pytest.raises(ValueError, match="rate"):
            torch.distributions.Poisson(-torch.ones(1))
        refused.append(True)

    class Watched(Counts):
        def forward(self, f):
            thread = threading.Thread(target=elsewhere)
            thread.start()
            thread.join()
            return super().forward(f)

    likelihood, normal = Watched(), covary.distributions.MultivariateNormal
    torch.jit.trace(lambda x: likelihood(normal(x, x.diag())).mean, torch.rand(3), check_trace=False)
    assert refused == [True]
