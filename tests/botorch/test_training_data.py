"""The training data that BoTorch reads from a model, before and after conditioning."""

import copy
from operator import attrgetter

import pytest
import torch
from botorch import acquisition
from botorch.acquisition.active_learning import qNegIntegratedPosteriorVariance
from botorch.acquisition.input_constructors import get_acqf_input_constructor
from botorch.acquisition.joint_entropy_search import qJointEntropySearch
from botorch.acquisition.objective import ScalarizedPosteriorTransform
from botorch.models import ModelListGP, SingleTaskGP
from botorch.models.transforms import Normalize
from botorch.sampling.pathwise.utils import get_train_inputs, get_train_targets
from support.botorch_models import (
    PAIRS,
    D,
    assert_same,
    data,
    moments,
    sampled,
    sampler,
    standard,
    variational,
    written,
)

from covary.botorch import StandardSurrogate

pytestmark = pytest.mark.filterwarnings("ignore::botorch.exceptions.BotorchWarning")


def training_data(model):
    found = [model.train_inputs, model.train_targets]
    return [*found, get_train_inputs(model), get_train_inputs(model, True), get_train_targets(model)]


@pytest.mark.parametrize("kind", [kind for kind in PAIRS if kind not in ("variational", "sampled", "multitask")])
def test_the_training_data_is_botorch_s_in_either_mode_and_after_conditioning(kind):
    found, x = [], torch.rand(2, 3, D)
    for model in PAIRS[kind]():
        y, listed = torch.ones(4, 3, model.num_outputs).cumsum(1), kind == "list"
        noise = {"noise": torch.full_like(y[0], 0.1)} if "known" in kind else {}
        model.posterior(x)
        models = [model, model.fantasize(x, sampler(2))]
        if not listed:
            models += [model.condition_on_observations(x[0], y[0], **noise)]
            models += [models[-1].condition_on_observations(x[1], y[1], **noise)]
        if "two" in kind:
            models += [model.subset_output([1]), model.subset_output([1, 0])]
        read = training_data if model.num_outputs == 1 or listed else attrgetter("train_inputs", "train_targets")
        found.append([read(each) for each in models] + [read(copy.deepcopy(model).train())[0]])
    assert_same(*found)


@pytest.mark.parametrize("kind", ["multitask", "independent"])
def test_a_multitask_model_lists_its_further_observations_by_point(kind):
    (x, y), new, seen = data(2), torch.rand(2, D), torch.rand(5, 2, 2)
    more = written(kind)[0].condition_on_observations(new, seen)
    assert_same(more.train_inputs, (torch.cat([x, new]).expand(5, -1, -1),))
    assert_same(more.train_targets, torch.cat([y.expand(5, -1, -1) - 3, seen], 1))


def test_a_new_surrogate_lists_its_inputs_as_they_were_given_until_it_is_fitted():
    x, y = data()
    ours, theirs = (kind(5 * x, y, input_transform=Normalize(D)) for kind in (StandardSurrogate, SingleTaskGP))
    assert_same(training_data(ours), training_data(theirs))
    ours.fit(max_iterations=1)
    assert_same(training_data(ours), training_data(theirs.eval()))


def test_a_sampled_surrogate_lists_its_data_and_a_variational_model_has_none():
    (ours, theirs), x = sampled(), torch.rand(2, D)
    assert_same(training_data(ours), training_data(theirs))
    more = ours.condition_on_observations(x, x[:, :1])
    assert_same([get_train_inputs(more)[0][12:], get_train_targets(more)[12:]], [x, x[:, 0]])
    assert not any(hasattr(variational()[0], name) for name in ("train_inputs", "train_targets"))


@pytest.mark.parametrize("kind", ["normalised", "two outputs"])
def test_an_acquisition_function_that_reads_the_last_point_is_botorch_s(kind):
    found, x = [], torch.rand(4, 1, D)
    for model in PAIRS[kind]():
        model.posterior(x)
        model = model.condition_on_observations(x[0], torch.ones(1, model.num_outputs))
        scalar = ScalarizedPosteriorTransform(torch.ones(model.num_outputs))
        improvement = acquisition.ExpectedImprovement(model, 0.0, scalar)
        found.append(acquisition.ProximalAcquisitionFunction(improvement, torch.ones(D))(x))
    assert_same(*found)


def test_botorch_builds_the_inputs_of_acquisition_functions_that_ask_for_the_targets():
    for kind, options in ((qNegIntegratedPosteriorVariance, {}), (qJointEntropySearch, {"num_optima": 2})):
        inputs = get_acqf_input_constructor(kind)(model=standard()[0], bounds=[(0.0, 1.0)] * D, **options)
        assert kind(**inputs)(torch.rand(3, 1, D)).isfinite().all()


@pytest.mark.parametrize("way", ["plain", "with gradients", "in a list"])
@pytest.mark.parametrize(("outputs", "known"), [(1, False), (1, True), (2, False), (2, True)])
def test_a_conditioned_surrogate_refits_on_all_its_data_and_leaves_its_parent_alone(outputs, known, way):
    (x, y), test = data(outputs, 20), torch.rand(3, D)
    x, y, noise = 5 * x, y + 0.2 * torch.randn_like(y), 0.05 + 0.1 * torch.rand_like(y) if known else None
    inputs = Normalize(D, bounds=torch.tensor([[0.0] * D, [5.0] * D]))
    parent = StandardSurrogate(x[:12], y[:12], noise[:12] if known else None, input_transform=inputs)
    before, (scaled, scaled_noise) = moments(parent.posterior(test)), parent.outcome_transform(y, noise)
    if way == "in a list" and outputs == 1:
        given = {"noise": noise[12:]} if known else {}
        (more,) = ModelListGP(parent).condition_on_observations([x[12:]], y[12:], **given).models
    else:
        new = x[12:].clone().requires_grad_(way != "plain")
        more = parent.condition_on_observations(new, y[12:], scaled_noise[12:] if known else None)
    whole = StandardSurrogate(x, scaled, scaled_noise, None, inputs)
    more.fit(), whole.fit()
    assert type(more) is StandardSurrogate
    assert_same(more.posterior(test).mean, parent.outcome_transform.untransform(whole.posterior(test).mean)[0])
    assert_same((more.train_X, more.train_Y, getattr(more, "train_Yvar", None)), (x, y, noise))
    assert_same(moments(parent.posterior(test)), before)


def test_a_conditioned_surrogate_outlives_a_refit_of_its_parent_and_samples_on_all_its_data():
    (x, y), test = data(), torch.rand(3, D)
    parent = StandardSurrogate(x[:8], y[:8])
    more = parent.condition_on_observations(x[8:], y[8:])
    before = moments(more.posterior(test))
    parent.fit()
    assert_same(moments(more.posterior(test)), before)
    more = sampled()[0].condition_on_observations(test, y[:3])
    more.fit(warmup=5, samples=2, thinning=1)
    assert more.batch_shape == (2,) and more.model.train_targets.shape == (15,)


def test_no_further_observation_changes_nothing_but_the_batch():
    model, x = standard()[0], torch.rand(3, D)
    expected = moments(model.posterior(x))
    assert_same(moments(model.condition_on_observations(x[:0], x[:0, :1]).posterior(x)), expected)
    fantasies = model.fantasize(x[:0], sampler(2))
    assert_same(moments(fantasies.posterior(x)), [moment.expand(2, -1, -1) for moment in expected])


def test_observations_that_cannot_be_training_data_are_not_passed_over_in_a_fit():
    model, x = standard()[0], torch.rand(2, D)
    with pytest.raises(NotImplementedError, match="batch of fantasies"):
        model.fantasize(x, sampler(2)).fit()
    with pytest.raises(NotImplementedError, match="known noise"):
        model.condition_on_observations(x, x[:, :1], noise=x[:, 1:2]).fit()
