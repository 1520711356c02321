"""`covary.freeze` and `covary.export`."""

import copy
import gc

import onnx
import pytest
import torch
from support import builders, oracles
from support.builders import FAMILIES, Exact, Moments, data, family, points, queries
from support.exporters import load
from support.oracles import close
from torch.multiprocessing.reductions import StorageWeakRef

import covary
from covary.deploy import recording
from covary.errors import ExportError, GPInputWarning


@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.parametrize("size", [1, 5, 100])
@pytest.mark.sweep
def test_a_frozen_model_is_an_independent_copy(name, size):
    model, (x, *rest) = family(name), queries(name, size)
    frozen, mean_only = covary.freeze(model).train(), covary.freeze(model, variance=False)
    assert model.training and all(parameter.requires_grad for parameter in model.parameters())
    found, expected = frozen(x, *rest), Moments(model.eval())(x.requires_grad_(), *rest)
    gradient = builders.gradients(sum(expected), [x])
    builders.scrambled(model).train_inputs[0].zero_()
    close([found, mean_only(x.detach(), *rest)], [expected, expected[0]], 1e-10)
    close(builders.gradients(sum(frozen(x, *rest)), [x]), gradient, 1e-10)
    assert not found[0].requires_grad


def test_a_few_points_skip_the_python_forward_unless_it_branches():
    class Branching(Exact):
        def forward(self, x):
            prior = super().forward(x)
            return prior + 1 if x.max() > 100 else prior

    for Model, passes in ((Exact, 0), (Branching, 1)):
        model, calls = Model(*data(9)), []
        frozen = covary.freeze(model)
        frozen._pipeline.members[0].model.register_forward_hook(lambda *_, calls=calls: calls.append(1))
        query = 200 * points(2)
        close(frozen(query), Moments(model.eval())(query))
        assert len(calls) == passes


def test_only_a_change_of_its_tensors_makes_a_frozen_model_record(tmp_path, monkeypatch):
    model, query = Exact(*data(9)), points(2)
    frozen = covary.freeze(model)
    with monkeypatch.context() as patch:
        patch.setattr(recording, "traced", lambda *_, **__: pytest.fail("It traced."))
        frozen.cpu().double().to(query)(query)
        covary.export(model, tmp_path / "gp.pt")
    assert frozen.float()._recording.replay([query.float()])


def test_a_dropped_frozen_model_frees_its_tensors():
    frozen = covary.freeze(Exact(*data(30)))
    assert frozen._recording.graphs
    storages = [StorageWeakRef(buffer.untyped_storage()) for buffer in frozen.buffers()]
    del frozen
    gc.collect()
    assert all(storage.expired() for storage in storages)


def test_a_frozen_model_that_was_cast_in_inference_mode_gives_gradients():
    model, query = Exact(*data(9)).eval(), points(2).requires_grad_()
    with torch.inference_mode():
        frozen = covary.freeze(model).float()
    close(
        builders.gradients(sum(frozen(query.float())), [query]),
        builders.gradients(sum(Moments(model)(query)), [query]),
        1e-5,
    )


@pytest.mark.parametrize("cast", [False, True])
def test_a_frozen_model_that_was_loaded_in_inference_mode_predicts_and_gives_gradients(cast):
    model, query = family("deep").eval(), points(2).requires_grad_()
    saved, expected = covary.freeze(model), Moments(model)(query)
    given = query.float() if cast else query
    with torch.inference_mode():
        frozen = copy.deepcopy(saved).to(given.dtype)  # which restores it as unpickling does
        close(frozen(given.detach()), expected, 1e-4)
    close(builders.gradients(sum(frozen(given)), [query]), builders.gradients(sum(expected), [query]), 1e-4)


def test_a_frozen_model_takes_another_s_state_dict():
    first, second, query = covary.freeze(Exact(*data(9))), covary.freeze(builders.scrambled(Exact(*data(9)))), points(2)
    first.load_state_dict(second.state_dict())
    close(first(query), second(query))


def test_a_likelihood_adds_only_the_noise_that_belongs_to_new_points():
    model, query = family("fixed_noise"), points(30)
    latent = covary.freeze(model)(query)[1]
    close(covary.freeze(model, likelihood=model.likelihood)(query)[1], latent + model.likelihood.second_noise)
    with pytest.warns(GPInputWarning, match="training points only"):
        close(
            covary.freeze(model, likelihood=covary.likelihoods.FixedNoiseGaussianLikelihood(torch.ones(30)))(query)[1],
            latent,
        )


@pytest.mark.parametrize(
    ("name", "suffix"),
    [(name, ".pt") for name in FAMILIES] + [(name, s) for name in ("batch", "hadamard") for s in (".pt2", ".onnx")],
)
@pytest.mark.sweep
def test_an_exported_file_predicts_as_the_model_does(name, suffix, tmp_path):
    model, path = family(name), tmp_path / f"gp{suffix}"
    report = covary.export(model, path)
    assert report.max_error < 1e-10 and 1 in report.sizes and list(tmp_path.iterdir()) == [path] and model.training
    query = queries(name, *model.train_inputs[0].shape[:-2], 11)
    close(load(path)(*query), Moments(model.eval())(*query), 1e-10)


def test_an_onnx_file_is_valid_named_and_free_of_local_paths(tmp_path):
    (x, y), query, path = data(600), points(9), tmp_path / "gp.onnx"
    model = Exact(x, y)
    report = covary.export(model, str(path), likelihood=model.likelihood, dtype=torch.float32)
    onnx.checker.check_model(path, full_check=True)
    graph = onnx.load(path).graph
    assert [[slot.name for slot in slots] for slots in (graph.input, graph.output)] == [["x"], ["mean", "variance"]]
    assert b"site-packages" not in path.read_bytes() and b"builders.py" not in path.read_bytes()
    assert 0 < report.max_error < 1e-4 and "x[n, 4] -> mean, variance" in str(report)
    mean, variance = oracles.moments(model, x, y, query)
    close(load(path)(query.float()), (mean, variance + model.likelihood.noise), 1e-4)


def test_an_example_shapes_the_input_and_stands_in_for_data(tmp_path):
    path, x, query = tmp_path / "gp.onnx", torch.rand(9), torch.rand(4)
    model = Exact(x, x.sin()).eval()
    assert covary.export(model, path, example=x, variance=False).inputs == {"x": ("n",)}
    close(load(path)(query), (model(query).mean,))
    with pytest.raises(ValueError, match="example="):
        covary.export(Exact(None, None), tmp_path / "prior.pt")
    assert covary.export(Exact(None, None), tmp_path / "prior.pt", example=x).max_error < 1e-12


def timestamps():
    x = 1.7e9 + 600 * torch.rand(40)
    return Exact(x, torch.sin(x / 50)).initialize(**{"covar_module.base_kernel.lengthscale": 50})


def ill_conditioned():
    x = torch.rand(300)
    return Exact(x, x.sin()).initialize(**{"covar_module.outputscale": 1e3, "likelihood.noise": 1e-4})


@pytest.mark.parametrize("build", [timestamps, ill_conditioned])
def test_too_inexact_a_float32_names_the_remedy_and_keeps_the_old_file(build, tmp_path):
    model, path = build(), tmp_path / "gp.pt"
    old = covary.export(Exact(*data(9)), path).path.read_bytes()
    with pytest.raises(ExportError, match=r"dtype=torch\.float64"):
        covary.export(model, path, dtype=torch.float32, example=torch.zeros(1, 1))
    assert path.read_bytes() == old and list(tmp_path.iterdir()) == [path]
    assert covary.export(model, path, dtype=torch.float64).max_error < 1e-8


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize("suffix", [".pt", ".pt2"])
def test_a_forward_that_depends_on_the_size_is_not_shipped(suffix, tmp_path):
    class Sized(Exact):
        def forward(self, x):
            return super().forward(x) + (1.0 if len(x) > 100 else 0.0)

    with pytest.raises(ExportError, match="branch"):
        covary.export(Sized(*data(9)), tmp_path / f"gp{suffix}")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("failure", [OSError("No space left on device"), KeyboardInterrupt()])
def test_an_interrupted_write_keeps_the_old_file(failure, tmp_path, monkeypatch):
    def fail(module, file, **options):
        file.write(b"half")
        raise failure

    path = tmp_path / "gp.pt"
    old = covary.export(Exact(*data(9)), path).path.read_bytes()
    monkeypatch.setattr(torch.jit, "save", fail)
    with pytest.raises(type(failure)):
        covary.export(Exact(*data(9)), path)
    assert path.read_bytes() == old and list(tmp_path.iterdir()) == [path]


def test_a_replaced_file_keeps_its_permissions_and_links(tmp_path):
    (tmp_path / "v1.pt").touch(0o600)
    (tmp_path / "gp.pt").symlink_to("v1.pt")
    covary.export(Exact(*data(9)), tmp_path / "gp.pt")
    assert (tmp_path / "gp.pt").is_symlink() and (tmp_path / "v1.pt").stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize(
    ("name", "error"), [("gp.pkl", ValueError), ("missing/gp.pt", FileNotFoundError), ("\udce9gp.pt", ValueError)]
)
def test_a_bad_path_is_named(name, error, tmp_path):
    with pytest.raises(error, match=r"gp\.p"):
        covary.export(Exact(*data(9)), tmp_path / name)


def test_a_forward_that_is_defined_only_near_its_data_is_exported(tmp_path):
    class Logged(Exact):
        def forward(self, x):
            return super().forward(x.log())

    assert covary.export(Logged(0.01 + torch.rand(20), torch.randn(20)), tmp_path / "gp.pt").max_error < 1e-10


@pytest.mark.parametrize("name", ["rbf", "hadamard"])
def test_a_frozen_model_takes_the_usual_dynamic_shapes(name):
    frozen, example, query, rows = (
        covary.freeze(family(name)),
        queries(name, 3),
        queries(name, 8),
        torch.export.Dim("n"),
    )
    strict = name == "rbf" and torch.__version__ >= "2.12"  # 2.11 cannot trace a read of __dict__
    program = torch.export.export(frozen, example, dynamic_shapes=tuple({0: rows} for _ in example), strict=strict)
    close(program.module()(*query), frozen(*query))


@pytest.mark.parametrize("suffix", [pytest.param(each, marks=pytest.mark.slow) for each in (".onnx", ".pt2")])
def test_an_einsum_of_three_tensors_leaves_the_rows_free(suffix, tmp_path):
    class Quadratic(Exact):
        def forward(self, x):
            return super().forward(x) + torch.einsum("ni,ij,nj->n", x, self.form, x)

    model, query = Quadratic(*data(9)).eval(), points(3)
    model.form = torch.randn(builders.D, builders.D)
    close(load(covary.export(model, tmp_path / f"gp{suffix}").path)(query), Moments(model)(query), 1e-10)
