"""A frozen or exported surrogate gives its posterior."""

import pickle
from functools import partial

import onnxruntime
import pytest
import torch
from botorch.models import ModelListGP
from botorch.models.transforms import Log, Normalize
from support.botorch_models import (
    PAIRS,
    D,
    assert_same,
    data,
    exact,
    sampler,
    standard,
    written,
)

import covary
from covary.botorch import StandardSurrogate, as_model
from covary.errors import ConversionError, ExportError

pytestmark = pytest.mark.filterwarnings("ignore::botorch.exceptions.BotorchWarning")


def conditioned(kind):
    model, x = PAIRS[kind]()[0], torch.rand(2, D)
    return model.condition_on_observations(x, x[:, : model.num_outputs])


def with_own_call():
    model, call = exact(covary, "sum"), covary.models.ExactGP.__call__
    model.__class__ = type("Shifted", (type(model),), {"__call__": lambda self, x: call(self, x) + 300})
    return as_model(model)


SERVED = {
    "own call": with_own_call,
    **{kind: lambda kind=kind: PAIRS[kind]()[0] for kind in PAIRS},
    **{f"{kind}, conditioned": partial(conditioned, kind) for kind in ("known noise", "two outputs", "multitask")},
    "independent tasks": lambda: written("independent")[0],
    "second output": lambda: standard(2)[0].subset_output([1]),
    "outputs reversed": lambda: standard(2)[0].subset_output([1, 0]),
    "list of surrogates": lambda: ModelListGP(standard()[0], standard(stretch=9, input_transform=Normalize(D))[0]),
}


def summary(model, x, noisy=False):
    posterior = model.posterior(x, observation_noise=noisy)
    names = ("mixture_mean", "mixture_variance") if hasattr(posterior, "mixture_mean") else ("mean", "variance")
    return tuple(getattr(posterior, name).detach().squeeze(-1) for name in names)


@pytest.mark.parametrize("noisy", [pytest.param(False, marks=pytest.mark.slow), True])
@pytest.mark.parametrize("kind", SERVED)
@pytest.mark.sweep
def test_a_frozen_model_gives_its_posterior_and_needs_no_botorch(kind, noisy):
    model = SERVED[kind]()
    predictor = covary.freeze(model, likelihood=model.likelihood if noisy else None)
    for x in (torch.rand(1, D), torch.rand(70, D), torch.rand(2, 4, D)):
        assert_same(predictor(x), summary(model, x, noisy))
    assert not [part for part in predictor.modules() if type(part).__module__.startswith(("botorch", "gpytorch"))]


def test_a_pickled_surrogate_predictor_holds_no_outcome():
    model, x = PAIRS["normalised"]()[0], torch.rand(2, D)
    stored = pickle.dumps(covary.freeze(model))
    assert_same(pickle.loads(stored)(x), summary(model, x))
    assert not [y for y in (*model.train_Y, *model.train_targets) if y.numpy().tobytes() in stored]


@pytest.mark.parametrize("suffix", [".pt", *(pytest.param(s, marks=pytest.mark.slow) for s in (".pt2", ".onnx"))])
@pytest.mark.parametrize("kind", ["normalised", "two outputs, known noise", "sampled", "list of surrogates"])
@pytest.mark.sweep
def test_an_exported_surrogate_gives_its_posterior(kind, suffix, tmp_path):
    model, x, path = SERVED[kind](), torch.rand(7, D), tmp_path / f"model{suffix}"
    covary.export(model, path, likelihood=model.likelihood)
    if suffix == ".onnx":
        found = map(torch.from_numpy, onnxruntime.InferenceSession(path).run(None, {"x": x.numpy()}))
    else:
        found = (torch.jit.load(path) if suffix == ".pt" else torch.export.load(path).module())(x)
    assert_same(tuple(found), summary(model, x, noisy=True))


@pytest.mark.parametrize("kind", ["normalised", "two outputs"])
def test_a_surrogate_freezes_with_every_option_as_botorch_s_model_does(kind):
    x = torch.rand(4, D)
    for options in ({"covariance": True, "gradients": True}, {"variance": False}):
        assert_same(*[covary.freeze(model, **options)(x) for model in PAIRS[kind]()])
    assert covary.freeze(PAIRS[kind]()[0], rank=2).rank_error > 0


def test_a_posterior_that_cannot_be_frozen_is_refused():
    model, x = standard()[0], torch.rand(2, D)
    with pytest.raises(ConversionError, match="Standardize"):
        covary.freeze(standard(outcome_transform=Log())[0])
    for other in (model.fantasize(x, sampler(2)), conditioned("variational")):
        with pytest.raises(NotImplementedError, match="further observations"):
            covary.freeze(other)
    shifted = type("Shifted", (StandardSurrogate,), {"posterior": lambda self, X: model.posterior(X + 1)})
    with pytest.raises(ExportError, match="of its own"):
        covary.freeze(shifted(*data()))
    with pytest.raises(TypeError, match="own noise"):
        covary.freeze(model, likelihood=covary.likelihoods.GaussianLikelihood())
