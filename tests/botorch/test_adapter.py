"""The BoTorch adapter, against BoTorch's own models at equal hyperparameters."""

import copy
import math
import pickle
import subprocess
import sys

import pytest
import torch
from botorch import acquisition
from botorch.acquisition.multi_objective import qLogNoisyExpectedHypervolumeImprovement
from botorch.acquisition.objective import LinearMCObjective, ScalarizedPosteriorTransform
from botorch.generation import MaxPosteriorSampling
from botorch.models import ModelListGP
from botorch.models.transforms import Log
from support.botorch_models import (
    PAIRS,
    D,
    assert_same,
    data,
    moments,
    sampled,
    sampler,
    standard,
    value_and_gradient,
    written,
)
from support.builders import exactly
from support.second_device import second_device

import covary
from covary.botorch import StandardSurrogate, as_model
from covary.errors import NanError, ShapeError

pytestmark = pytest.mark.filterwarnings("ignore::botorch.exceptions.BotorchWarning")


def acquisitions(model):
    """Each one's name, the number of points that it takes, and how to make it."""
    x, many = data()[0], model.num_outputs > 1
    weights = torch.tensor([0.7, -0.4])
    scalar = {"posterior_transform": ScalarizedPosteriorTransform(weights)} if many else {}
    objective = {"objective": LinearMCObjective(weights)} if many else {}
    yield "LogEI", 1, lambda: acquisition.LogExpectedImprovement(model, 1.0, **scalar)
    yield "qLogEI", 2, lambda: acquisition.qLogExpectedImprovement(model, 1.0, sampler(), **scalar)
    for root in (None, False):
        options = {"sampler": sampler(), "cache_root": root, "prune_baseline": False}
        yield "qLogNEI", 2, lambda o=options: acquisition.qLogNoisyExpectedImprovement(model, x, **o, **objective)
        if many:
            yield "qLogNEHVI", 2, lambda o=options: qLogNoisyExpectedHypervolumeImprovement(model, [-3, -3], x[:4], **o)


@pytest.mark.parametrize("kind", PAIRS)
def test_acquisition_values_and_gradients_are_botorch_s(kind):
    ours, theirs = PAIRS[kind]()
    assert (ours.num_outputs, ours.batch_shape) == (theirs.num_outputs, () if kind != "sampled" else (4,))
    for (name, q, first), (_, _, second) in zip(acquisitions(ours), acquisitions(theirs), strict=True):
        x, our, their = torch.rand(3, q, D), first(), second()
        assert getattr(our, "_cache_root", None) == getattr(their, "_cache_root", None) or kind == "variational"
        assert_same(value_and_gradient(our, x), value_and_gradient(their, x), name)


@pytest.mark.parametrize("kind", PAIRS)
def test_posteriors_are_botorch_s_for_few_points_and_for_many(kind):
    ours, theirs = PAIRS[kind]()
    for shape, noise in (((2, 3), True), ((70,), False), ((2, 70), True)):
        x = torch.rand(*shape, D)
        with exactly():
            our, their = (model.posterior(x, observation_noise=noise) for model in (ours, theirs))
            assert type(our) is type(their)
            assert_same(moments(our), moments(their))
            assert_same(sampler(2)(our), sampler(2)(their))
    chosen = []
    for model in (ours, theirs):
        torch.manual_seed(0)
        objective = LinearMCObjective(torch.ones(model.num_outputs))
        chosen.append(MaxPosteriorSampling(model, objective)(x[0], 3) if kind != "sampled" else None)
    assert_same(*chosen)


@pytest.mark.parametrize("kind", ["standard", "known noise", "normalised", "two outputs", "sum of kernels", "list"])
def test_the_knowledge_gradient_is_botorch_s(kind):
    x, found = torch.rand(2, 2 + 4, D), []
    for model in PAIRS[kind]():
        scalar = ScalarizedPosteriorTransform(torch.ones(2)) if model.num_outputs > 1 else None
        function = acquisition.qKnowledgeGradient(model, 4, sampler(4), posterior_transform=scalar)
        found.append(value_and_gradient(function, x))
    assert_same(*found)


@pytest.mark.parametrize("kind", ["multitask", "independent", "variational", "sampled", "two outputs, known noise"])
def test_fantasies_follow_the_conditioning_formula_and_have_right_gradients(kind):
    model = (PAIRS.get(kind) or (lambda: written(kind)))()[0]
    new, x, outputs = torch.rand(2, D), torch.rand(3, D), model.num_outputs
    y = 3 + torch.randn(2, outputs)

    def by_point(posterior):
        size, covariance = posterior.mean.shape[-2:].numel(), posterior.distribution.covariance_matrix
        order = torch.arange(size)
        order = order if getattr(posterior.distribution, "_interleaved", True) else order.view(outputs, -1).T.flatten()
        return posterior.mean.flatten(-2)[..., None], covariance[..., order, :][..., order]

    (mean, joint), k = by_point(model.posterior(torch.cat([new, x]))), 2 * outputs
    gain = joint[..., k:, :k] @ by_point(model.posterior(new, observation_noise=True))[1].inverse()
    expected = (
        mean[..., k:, :] + gain @ (y.view(-1, 1) - mean[..., :k, :]),
        joint[..., k:, k:] - gain @ joint[..., :k, k:],
    )
    stepwise = model.condition_on_observations(new[:1], y[:1]).condition_on_observations(new[1:], y[1:])
    assert_same(by_point(stepwise.posterior(x)), expected)

    scalar = ScalarizedPosteriorTransform(torch.ones(outputs))
    function = acquisition.qKnowledgeGradient(model, 2, sampler(2), posterior_transform=scalar)
    points = torch.rand(3, 3, D, requires_grad=True)
    assert_same(function(points), torch.cat([function(one) for one in points]))
    assert torch.autograd.gradcheck(function, points, fast_mode=True)


def test_fantasies_factorise_only_the_new_points(monkeypatch):
    function = acquisition.qKnowledgeGradient(standard()[0], 4)
    function(torch.rand(2, 6, D))
    sizes, factorise = set(), torch.linalg.cholesky_ex
    monkeypatch.setattr(torch.linalg, "cholesky_ex", lambda a, **k: sizes.add(a.shape[-1]) or factorise(a, **k))
    value_and_gradient(function, torch.rand(2, 6, D))
    assert sizes == {2}


def test_tasks_from_a_batch_of_kernels_do_not_meet_the_batch_of_candidates():
    ours, theirs = written("independent")
    x = torch.rand(2, 3, D)
    for i in range(2):
        assert_same([moment[i] for moment in moments(ours.posterior(x))], moments(theirs.posterior(x[i])))


@pytest.mark.parametrize("kind", ["two outputs", "multitask", "list"])
def test_outputs_can_be_chosen_and_noise_given(kind):
    model, x, noise = PAIRS[kind]()[0], torch.rand(2, 3, D), torch.rand(2, 3, 2)
    whole = model.posterior(x)
    for part in (model.posterior(x, output_indices=[1]), model.subset_output([1]).posterior(x)):
        assert_same((part.mean, part.variance), (whole.mean[..., 1:], whole.variance[..., 1:]))
    assert_same(model.posterior(x, output_indices=[1, 0]).variance, whole.variance.flip(-1))
    scale = 1 if kind == "multitask" else data(2)[1].var(0)
    assert_same(model.posterior(x, observation_noise=noise).variance, whole.variance + scale * noise)


def test_a_batch_is_a_batch_unless_it_is_declared_to_be_outputs():
    (ours, theirs), x = standard(2, outcome_transform=None), torch.rand(3, 4, D)
    batch, outputs = as_model(ours.model), as_model(ours.model, outputs_in_batch=True)
    assert (batch.batch_shape, batch.num_outputs, outputs.batch_shape, outputs.num_outputs) == ((2,), 1, (), 2)
    assert_same(moments(outputs.posterior(x)), moments(theirs.posterior(x)))
    assert_same(batch.posterior(x[:, None]).mean.squeeze(-1).mT, theirs.posterior(x).mean)


def test_a_nonlinear_outcome_transform_is_undone():
    x = torch.rand(2, 3, D)
    assert_same(*[sampler()(model.posterior(x)) for model in standard(outcome_transform=Log())])


@pytest.mark.parametrize("kind", ["standard", "sampled"])
def test_predictions_are_twice_differentiable_never_stale_and_survive_copying(kind):
    model, x = PAIRS[kind]()[0], torch.rand(2, 2, D, requires_grad=True)
    assert torch.autograd.gradgradcheck(lambda x: moments(model.posterior(x)), x, fast_mode=True)
    before = moments(model.posterior(x))
    twins = copy.deepcopy(model), pickle.loads(pickle.dumps(model))
    model.model.mean_module.raw_constant.data += 1
    assert not torch.allclose(model.posterior(x).mean, before[0])
    assert_same(moments(model.posterior(x)), moments(copy.deepcopy(model).posterior(x)))
    assert_same([moments(twin.posterior(x)) for twin in twins], [before] * 2)
    with pytest.raises(NanError, match="test_inputs"):
        model.posterior(x * math.inf)


def test_a_list_of_surrogates_takes_further_observations_as_botorch_s_does():
    (x, y), pairs = data(2), [standard(), standard()]
    new, test = [1 - x[:2]] * 2, torch.rand(3, D)
    lists = [ModelListGP(*members) for members in zip(*pairs, strict=True)]
    for model in lists:
        model.posterior(test)
    assert_same(*[moments(model.condition_on_observations(new, y[:2]).posterior(test)) for model in lists])


@pytest.mark.parametrize("kind", ["standard", "two outputs, known noise", "sampled"])
def test_no_tensor_is_made_on_a_fixed_device(kind):
    model, x = PAIRS[kind]()[0], torch.rand(2, 3, D)
    y = torch.ones(3, model.num_outputs)
    expected = model.condition_on_observations(x[0], y).posterior(x, observation_noise=True).mean
    with second_device() as device, torch.no_grad():
        model, x, y = copy.deepcopy(model).to(device), x.to(device), y.to(device)
        model.posterior(x)
        assert_same(model.condition_on_observations(x[0], y).posterior(x, observation_noise=True).mean.cpu(), expected)


def test_the_variances_of_many_points_do_not_cost_their_matrix():
    (ours, theirs), x = sampled(), torch.rand(100_000, D)
    with torch.no_grad():
        assert_same(ours.posterior(x).mixture_variance[:5], theirs.posterior(x[:5]).mixture_variance)


@pytest.mark.parametrize("kind", ["normalised", "two outputs", "list", "sampled"])
def test_a_converted_botorch_model_goes_back_into_botorch(kind):
    theirs, x = PAIRS[kind]()[1], torch.rand(2, 3, D)
    ours = as_model(covary.from_gpytorch(theirs))
    assert_same(moments(ours.posterior(x))[:2], moments(theirs.posterior(x))[:2])


@pytest.mark.slow
def test_ax_is_not_imported():
    script = "import sys, covary; covary.botorch.as_model; assert 'ax' not in sys.modules"
    subprocess.run([sys.executable, "-c", script], check=True)


def test_an_adapter_follows_a_model_that_loses_its_draws():
    gp = PAIRS["sampled"]()[0].model
    adapter = as_model(gp)
    covary.fit(gp, max_iterations=1)
    assert adapter.batch_shape == () and adapter.posterior(torch.rand(2, D)).mean.shape == (2, 1)


def test_draws_before_a_batch_of_the_model_s_own_are_refused():
    gp = StandardSurrogate(*data(2)).model
    gp._covary_load_draws({"mean_module.raw_constant": torch.randn(2, 2)})
    with pytest.raises(ShapeError, match="outputs_in_batch"):
        as_model(gp).posterior(torch.rand(2, 1, D))
    assert as_model(gp, outputs_in_batch=True).posterior(torch.rand(3, 1, D)).mean.shape == (3, 2, 1, 2)


def test_a_hook_on_the_mean_is_not_passed_over():
    gp, x = StandardSurrogate(*data()).model, torch.rand(2, D)
    gp.mean_module.register_forward_hook(lambda module, inputs, mean: mean + inputs[0].sum(-1))
    with torch.no_grad():
        torch.testing.assert_close(as_model(gp).posterior(x).mean[:, 0], gp(x).mean)


def test_a_cast_reaches_whichever_tensor_of_an_adapter_needs_it():
    x, y = torch.rand(8, D), torch.rand(8, 1)
    surrogate = StandardSurrogate(x, y)
    before = surrogate.posterior(x[:2]).mean
    torch.testing.assert_close(surrogate.to(x).posterior(x[:2]).mean, before)
    surrogate.model.train_targets = surrogate.model.train_targets.float()
    assert surrogate.to(x).model.train_targets.dtype == torch.float64
    surrogate.outcome_transform.float()
    assert surrogate.to(x).outcome_transform.means.dtype == torch.float64
    assert {t.dtype for t in (*surrogate.to(x.float()).parameters(), *surrogate.train_inputs)} == {torch.float32}


@pytest.mark.parametrize("outputs", [1, 2])
def test_the_search_ends_where_the_model_s_own_gradient_vanishes(outputs):
    x = torch.rand(20, D)
    model = StandardSurrogate(x, (4 * x[:, :outputs]).sin() + 0.3 * torch.randn(20, outputs)).model
    model.covar_module.register_prior("lengthscale_prior", covary.priors.GammaPrior(3.0, 6.0), "lengthscale")
    covary.fit(model)
    objective = covary.mlls.ExactMarginalLogLikelihood(model.likelihood, model.train())
    value = objective(model(x), model.train_targets).sum()
    assert all(gradient.abs().max() < 1e-2 for gradient in torch.autograd.grad(value, [*model.parameters()]))
