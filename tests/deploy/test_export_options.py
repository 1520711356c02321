"""What deployers can ask of `freeze` and `export`, against the dense formulas."""

import json

import onnx
import pytest
import torch
from support import oracles
from support.builders import D, Exact, Moments, data, family, points, queries, scrambled
from support.exporters import load
from support.oracles import close
from support.second_device import DEVICE, second_device

import covary
from covary import kernels, variational
from covary.errors import ExportError, ShapeError


def matern(n=20):
    return scrambled(Exact(*data(n), kernels.ScaleKernel(kernels.MaternKernel(ard_num_dims=D))))


def slopes(function, x):
    """Central differences for each point and feature, as [..., n, (t,) d]."""
    steps = 1e-6 * torch.eye(x.shape[-1])
    ends = [zip(function(x + step), function(x - step), strict=True) for step in steps]
    return [torch.stack(each, -1) for each in zip(*[[(a - b) / 2e-6 for a, b in end] for end in ends], strict=True)]


@pytest.mark.parametrize("suffix", [".pt", pytest.param(".pt2", marks=pytest.mark.slow), ".onnx"])
def test_every_output_comes_with_free_batches_and_metadata(suffix, tmp_path):
    model, path, names = matern(), tmp_path / f"gp{suffix}", ["=1+1", 'a"b', "höhe", "<d>"]
    options = {"covariance": True, "gradients": True, "example": points(1, 2), "feature_names": names}
    report = covary.export(model, path, **options)
    assert report.inputs == {"x": ("b0", "n", D)} and report.max_error < 1e-10
    assert list(report.errors) == ["mean", "variance", "covariance", "mean_gradient", "variance_gradient"]
    known, query = (*model.train_inputs, model.train_targets), points(6, 9)
    expected = [*oracles.moments(model, *known, query), oracles.posterior(model, *known, query)[1]]
    close(load(path)(query), [*expected, *slopes(lambda x: oracles.moments(model, *known, x), query)], 1e-7)

    stored = {"covary": ""}
    if suffix == ".onnx":
        stored = {entry.key: entry.value for entry in onnx.load(path).metadata_props}
    elif suffix == ".pt":
        torch.jit.load(path, _extra_files=stored)
    else:
        torch.export.load(path, extra_files=stored)
    metadata = json.loads(stored["covary"])
    assert [metadata[key] for key in ("covary_version", "feature_names", "training_size")] == [
        covary.__version__,
        names,
        20,
    ]


@pytest.mark.parametrize("name", ["batch", "kronecker", "hadamard", "opaque"])
@pytest.mark.sweep
def test_each_member_and_task_has_its_own_gradient(name, tmp_path):
    model, (x, *rest) = family(name).eval(), queries(name, 6)
    expected = slopes(lambda x: Moments(model)(x, *rest), x)
    covary.export(model, tmp_path / "gp.pt", gradients=True, example=(x, *rest))
    with torch.inference_mode():
        close(covary.freeze(model, gradients=True)(x, *rest)[2:], expected, 1e-7)
    close(load(tmp_path / "gp.pt")(x, *rest)[2:], expected, 1e-7)


@pytest.mark.slow
def test_a_program_with_gradients_runs_on_another_device(tmp_path):
    model, query, path = matern().eval(), points(3), tmp_path / "gp.pt2"
    covary.export(model, path, gradients=True, dtype=torch.float32)
    module = load(path)
    assert "torch.device(" not in module.code and "device(type=" not in module.code
    with second_device():
        found = [output.cpu() for output in module.to(DEVICE)(query.float().to(DEVICE))]
    close(found[2:], slopes(Moments(model), query), 1e-4)


def test_a_kink_does_not_fail_a_float32_gradient(tmp_path):
    assert covary.export(family("deep", 12), tmp_path / "gp.pt", gradients=True, dtype=torch.float32).max_error < 1e-4


@pytest.mark.parametrize("name", ["batch", "separate_tasks"])
def test_only_dimensions_beyond_the_model_s_own_batch_are_free(name, tmp_path):
    model, query = family(name).eval(), points(6, 2, 4)
    assert covary.export(model, tmp_path / "gp.pt", example=points(3, 2, 1)).inputs == {"x": ("b0", 2, "n", D)}
    close(load(tmp_path / "gp.pt")(query), Moments(model)(query))


@pytest.mark.parametrize("name", ["rbf", "batch", "kronecker", "separate_tasks"])
@pytest.mark.sweep
def test_a_low_rank_never_understates_the_variance_and_says_what_it_costs(name, tmp_path):
    model, query, errors = family(name, 60).eval(), points(200), []
    mean, variance = Moments(model)(query)
    for rank in (3, 30, 500):
        predictor = covary.freeze(model, rank=rank)
        found = predictor(query)
        close(found[0], mean)
        assert (found[1] - variance).min() > -1e-12 and (found[1] - variance).max() < 2 * predictor.rank_error + 1e-12
        errors.append(predictor.rank_error)
    assert errors[0] > errors[1] > errors[2] == 0
    report = covary.export(model, tmp_path / "gp.pt", rank=3)
    assert report.max_error >= report.rank_error == pytest.approx(errors[0]) and "overstates" in str(report)


@pytest.mark.parametrize(
    ("solver", "rank", "recorded"), [(None, 3, 3), (None, 99, None), (covary.solvers.Vecchia(5), 3, None)]
)
def test_a_file_records_only_a_rank_that_took_effect(solver, rank, recorded, tmp_path):
    model = Exact(*data(20))
    model.solver = solver
    covary.export(model, tmp_path / "gp.pt", rank=rank)
    assert covary.inspect(tmp_path / "gp.pt").metadata["rank"] == recorded


def test_another_thread_s_onnx_export_does_not_keep_a_model_from_training(monkeypatch):
    monkeypatch.setattr(torch.onnx, "is_in_onnx_export", lambda: True)
    assert Exact(*data(5)).eval().train().training


def test_another_thread_s_onnx_export_leaves_the_curvature_at_zero_distance(monkeypatch):
    monkeypatch.setattr(torch.onnx, "is_in_onnx_export", lambda: True)
    kernel, origin = kernels.MaternKernel().initialize(lengthscale=1.0).requires_grad_(False), torch.zeros(1, 1)
    slope = torch.func.jacfwd(lambda x: kernel(x, origin).to_dense().sum())
    assert torch.func.jacfwd(slope)(origin).item() == pytest.approx(-5 / 3)


def test_a_model_predicts_while_another_thread_is_importing_the_onnx_exporter(monkeypatch):
    model, query = matern().eval(), points(3)
    expected = Moments(model)(query)
    monkeypatch.delattr(torch.onnx, "is_in_onnx_export")
    close(Moments(model.train().eval())(query), expected)


def test_a_large_onnx_file_keeps_its_tensors_beside_it(tmp_path, set_sizes):
    set_sizes(ONNX_INLINE_BYTES=1000)
    model, query, path = Exact(*data(60)).eval(), points(3), tmp_path / "gp.onnx"
    path.write_bytes(b"\x08\x0a\x12 gp.onnx.0123abcd.data")  # an ONNX file's first bytes, and its data's name
    (tmp_path / "gp.onnx.0123abcd.data").write_text("an older model's")
    covary.export(model, path)
    (beside,) = tmp_path.glob("gp.onnx.*.data")
    assert beside.stat().st_size > 60 * 60 * 8
    close(load(path)(query), Moments(model)(query))


def test_a_list_is_fitted_and_shipped_as_tasks(tmp_path):
    members, query = [Exact(*data(n)) for n in (15, 25)], points(4)
    models = covary.models.IndependentModelList(*members)
    assert covary.fit(models).converged and not models.training
    each = [member.likelihood(member(query)) for member in members]
    joint = covary.distributions.MultitaskMultivariateNormal.from_independent_mvns(each).as_interleaved()
    covary.export(models, tmp_path / "gp.pt", likelihood=models.likelihood, covariance=True)
    close(load(tmp_path / "gp.pt")(query), (joint.mean, joint.variance, joint.covariance_matrix))


def test_a_network_of_images_that_ends_in_a_gp_is_shipped(tmp_path):
    class Layer(covary.models.ApproximateGP):
        def __init__(self):
            q = variational.CholeskyVariationalDistribution(5, mean_init_std=1.0)
            super().__init__(variational.VariationalStrategy(self, torch.rand(5, 2), q))
            self.kernel = kernels.RBFKernel()

        def forward(self, x):
            return covary.distributions.MultivariateNormal(x[..., 0], self.kernel(x))

    network = torch.nn.Sequential(torch.nn.Conv2d(1, 2, 3), torch.nn.Flatten(), Layer()).eval()
    images = torch.rand(8, 1, 3, 3)
    expected = Moments(network)(images)
    assert covary.export(network, tmp_path / "gp.pt", example=images[:4]).inputs == {"x": ("n", 1, 3, 3)}
    close(load(tmp_path / "gp.pt")(images), expected)


@pytest.mark.parametrize(
    ("name", "options", "error", "words"),
    [
        ("rbf", {"rank": 0}, ValueError, "positive"),
        ("rbf", {"tolerance": float("nan")}, ValueError, "positive"),
        ("rbf", {"rank": 3, "variance": False}, ValueError, "variance=True"),
        ("rbf", {"feature_names": "abcd"}, ShapeError, "list of 4 names"),
        ("rbf", {"covariance": True, "likelihood": covary.likelihoods.BernoulliLikelihood()}, ValueError, "Gaussian"),
        ("rbf", {"example": torch.zeros(2, D).numpy()}, TypeError, "example must be a tensor"),
        ("coupled", {"gradients": True}, ValueError, "influence each other"),
    ],
)
def test_options_that_make_no_sense_are_refused(name, options, error, words, tmp_path):
    with pytest.raises(error, match=words):
        covary.export(family(name), tmp_path / "gp.pt", **options)
    assert not list(tmp_path.iterdir())


def test_a_backward_pass_is_not_traced_by_accident():
    with pytest.raises(ExportError, match="gradients=True"):
        torch.jit.trace(covary.freeze(matern(), gradients=True), points(3))
