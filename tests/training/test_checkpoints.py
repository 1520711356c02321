"""A checkpoint replaces only what the fit trains, and the files of every version go on opening."""

import copy
import shutil
from unittest import mock

import pytest
import torch
from support import stored_fits
from support.stored_fits import (
    KINDS,
    STORED,
    Exact,
    Network,
    Pair,
    Variational,
    built,
    data,
    fit,
    interrupt,
    prediction,
)

import covary
from covary import kernels
from covary.errors import CheckpointError
from covary.training.checkpoints import Checkpoint

pytestmark = pytest.mark.filterwarnings("ignore::covary.errors.GPInputWarning")
QUICK = ["restarts", "float64_data", "ski", "random_features", "list", "variational", "small_targets", "network"]
NAMES = [pytest.param(name, marks=[pytest.mark.slow] * (name not in QUICK)) for name in KINDS]


@pytest.fixture(scope="module")
def version1():
    return torch.load(STORED / "version1_state_dicts.pt", weights_only=True)


@pytest.mark.parametrize("name", KINDS)
def test_a_state_dict_of_version_1_predicts_as_it_did(name, version1):
    model, *_ = built(name)
    if name == "random_features":
        prediction(name, model)  # which draws the features that the state dict replaces
    model.load_state_dict(version1[name]["state_dict"])
    tolerance = 1e-8 if KINDS[name].dtype == torch.float64 else 1e-4
    torch.testing.assert_close(
        prediction(name, model), version1[name]["prediction"], rtol=tolerance, atol=tolerance / 10
    )


@pytest.mark.parametrize("name", NAMES)
def test_a_checkpoint_of_version_1_resumes_to_the_result_of_its_day_or_a_better_one(name, version1, tmp_path):
    path, arguments = shutil.copy(STORED / f"version1_{name}.checkpoint", tmp_path), built(name)
    report = fit(name, arguments, checkpoint=path)
    if len(arguments) == 1:  # an exact GP starts a new search from the file's parameters
        assert report.objective > version1[name]["objective"] - 1e-3
        floors = [buffer for key, buffer in arguments[0].named_buffers() if "noise" in key and "lower_bound" in key]
        assert floors and all(floor.item() == pytest.approx(1e-4) for floor in floors)
        return
    assert report.objective == pytest.approx(version1[name]["objective"], abs=1e-3)
    if name == "network":  # before batch normalization, a bias's gradient is rounding alone, which Adam follows
        drifting = dict.fromkeys(["features.0.bias", "features.1.running_mean"], 0)
        torch.testing.assert_close(arguments[0].state_dict() | drifting, version1[name]["state_dict"] | drifting)
        return
    torch.testing.assert_close(prediction(name, arguments[0]), version1[name]["prediction"], rtol=1e-2, atol=1e-3)


@pytest.mark.parametrize("name", stored_fits.LATER_KINDS)
def test_a_checkpoint_of_version_2_goes_on_from_where_it_was(name, tmp_path):
    path = shutil.copy(STORED / f"version2_{name}.checkpoint", tmp_path)
    stored = [fit["state"] for fit in Checkpoint(path, 0).fits]
    with mock.patch("tqdm.tqdm.update") as update:
        report = fit(name, built(name), checkpoint=path)
    assert 0 < update.call_count == report.evaluations - sum(state["evaluations"] for state in stored)
    assert report.objective > sum(state["best"] for state in stored) / len(stored)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.sweep
def test_a_fit_resumes_bit_for_bit_in_a_new_model_or_the_same_one(name, tmp_path):
    unbroken, stopped, fresh = built(name), built(name), built(name)
    torch.manual_seed(1)
    expected = fit(name, unbroken).objective
    torch.manual_seed(1)
    interrupt(name, stopped, tmp_path / "same")
    shutil.copy(tmp_path / "same", tmp_path / "new")
    for arguments, path in (stopped, tmp_path / "same"), (fresh, tmp_path / "new"), (built(name), tmp_path / "new"):
        assert fit(name, arguments, checkpoint=path).objective == expected
        torch.testing.assert_close(arguments[0].state_dict(), unbroken[0].state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("name", stored_fits.CORRECTED)
def test_one_whose_objective_was_wrong_starts_a_new_search_from_its_parameters(name, tmp_path):
    path, arguments = shutil.copy(STORED / f"version1_{name}.checkpoint", tmp_path), built(name)
    stored = Checkpoint(path, 0).fits[0]["state"]
    (key,) = (key for key in stored["model"] if key.endswith("raw_lengthscale"))
    (kernel,) = (part for part in arguments[0].modules() if getattr(part, "has_lengthscale", False))
    seen = []
    with mock.patch("tqdm.tqdm.update", side_effect=lambda: seen.append(kernel.raw_lengthscale.detach().clone())):
        report = fit(name, arguments, checkpoint=path)
    exact = len(arguments) == 1
    # A variational fit reports after its first step, which Adam keeps to about the learning rate.
    torch.testing.assert_close(
        seen[0], stored["best_state" if exact else "model"][key], rtol=0, atol=1e-6 if exact else 0.06
    )
    if name == "tiny_noise":  # the file's noise floor is far above that of a new fit
        assert arguments[0].likelihood.second_noise.item() == pytest.approx(1e-4, rel=0.1)
    else:
        assert report.objective > fit(name, built(name)).objective - 0.1
    assert fit(name, built(name), checkpoint=path).objective == report.objective


def test_another_forward_is_refused_by_a_file_of_version_1(tmp_path):
    path, (model,) = tmp_path / "fit", built("restarts")
    shutil.copy(STORED / "version1_restarts.checkpoint", path)
    assert_refused(path, lambda: fit("restarts", [with_attribute(model, 2.0)], checkpoint=path), model)


def assert_refused(path, run, model, words=None):
    """The file and the model are left as they were."""
    contents, state = path.read_bytes(), copy.deepcopy(model.state_dict())
    parameters, modes = [*map(id, model.parameters())], [part.training for part in model.modules()]
    with pytest.raises(CheckpointError, match=words):
        run()
    assert path.read_bytes() == contents
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert [*map(id, model.parameters())] == parameters
    assert [part.training for part in model.modules()] == modes


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.sweep
def test_another_forward_is_refused(name, tmp_path):
    interrupt(name, built(name), path := tmp_path / "fit")
    arguments = built(name)
    gp = [part for part in arguments[0].modules() if hasattr(part, "kernel") or hasattr(part, "covar_module")][-1]
    gp.forward = lambda x: type(gp).forward(gp, x * 0.9)
    assert_refused(path, lambda: fit(name, arguments, checkpoint=path), arguments[0])


def test_other_active_dims_are_refused_by_a_file_of_version_1(tmp_path):
    path = tmp_path / "fit"
    shutil.copy(STORED / "version1_active_dims.checkpoint", path)
    model = Exact(*data(), kernels.RBFKernel(active_dims=[1]))
    assert_refused(path, lambda: fit("active_dims", [model], checkpoint=path), model, r"kernel\..*active_dims differs")


def with_buffer(model, value):
    model.register_buffer("level", torch.tensor(value))  # read only in eval mode, say, so no objective shows it
    return model


def with_fixed_points(offset):
    return Variational(data()[0][:6] + offset, learn_inducing_locations=False)


def with_attribute(model, value):
    model.factor = torch.tensor(value)
    model.forward = lambda x: type(model).forward(model, x * model.factor)
    return model


def with_late_effect(value):
    """The change is multiplied by a weight that starts at zero."""
    model = Exact(*data())
    model.weight = torch.nn.Parameter(torch.zeros(()))
    model.forward = lambda x: Exact.forward(model, x) + model.weight * x[:, 0] ** (1 + value)
    return model


def second_member(value):
    model = Pair(*data())
    with_buffer(model.models[1], value)
    return model


DIFFERENCES = {
    "active_dims": lambda v: Exact(*data(), kernels.RBFKernel(active_dims=[int(v)])),
    "exact buffer": lambda v: with_buffer(Exact(*data()), v),
    "variational buffer": lambda v: with_buffer(Variational(data()[0][:6]), v),
    "network buffer": lambda v: with_buffer(Network(data()[0][:6]), v),
    "buffer's shape": lambda v: with_buffer(Exact(*data()), [0.0] * int(1 + v)),
    "one more buffer": lambda v: with_buffer(Exact(*data()), v) if v else Exact(*data()),
    "second member": second_member,
    "inducing points": with_fixed_points,
    "jitter": lambda v: Variational(data()[0][:6], jitter_val=1e-6 + 1e-2 * v),
    "random features": lambda v: Exact(*data(), kernels.RFFKernel(8, num_dims=2)),
    "grid": lambda v: Exact(*data(), kernels.GridInterpolationKernel(kernels.RBFKernel(), 8, 2, [(-1, 2 + v)] * 2)),
    "exact attribute": lambda v: with_attribute(Exact(*data()), 1 + 1e-3 * v),
    "variational attribute": lambda v: with_attribute(Variational(data()[0][:6]), 1 + 1e-3 * v),
    "late effect": with_late_effect,
}


@pytest.mark.parametrize("name", DIFFERENCES)
def test_any_other_fixed_value_is_refused(name, tmp_path):
    def run(model):
        given = () if isinstance(model, Exact | Pair) else data()
        covary.fit(model, *given, max_iterations=4, checkpoint=tmp_path / "fit")

    run(DIFFERENCES[name](0.0))
    other = DIFFERENCES[name](1.0).eval()
    assert_refused(tmp_path / "fit", lambda: run(other), other)


def test_a_refusal_undoes_the_promotion_to_float64(tmp_path):
    with stored_fits.default_dtype(torch.float32):
        x, y = (tensor.double() for tensor in data())
        first, second = (with_buffer(Exact(x, y), value) for value in (0.0, 1.0))
    covary.fit(first, max_iterations=2, checkpoint=(path := tmp_path / "fit"))
    assert_refused(path, lambda: covary.fit(second, max_iterations=2, checkpoint=path), second)


@pytest.mark.parametrize("spelling", ["table.csv", "absent/../table.csv", "link"])
def test_a_file_of_another_kind_is_never_replaced(spelling, tmp_path):
    (tmp_path / "table.csv").write_text("x,y\n1,2\n")
    (tmp_path / "link").symlink_to(tmp_path / "table.csv")
    with pytest.raises(CheckpointError, match="not a checkpoint"):
        covary.fit(Exact(*data()), checkpoint=tmp_path / spelling)
    assert (tmp_path / "table.csv").read_text() == "x,y\n1,2\n"
