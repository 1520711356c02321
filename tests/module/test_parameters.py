"""Constraints, priors, setters and settings."""

import copy
import pickle
import threading

import gpytorch
import pytest
import scipy.integrate
import scipy.stats
import torch
from support import builders
from support.oracles import close

import covary
from covary import constraints, kernels, priors, settings
from covary.errors import NanError, OutOfBoundsError, ShapeError

CONSTRAINTS = [("Positive", ()), ("GreaterThan", (0.3,)), ("LessThan", (2.0,)), ("Interval", (-1.0, 4.0))]
PRIORS = {
    "NormalPrior": ((0.3, 2.0), scipy.stats.norm(0.3, 2)),
    "LogNormalPrior": ((0.3, 2.0), scipy.stats.lognorm(2, scale=1.3498588075760032)),
    "GammaPrior": ((2.0, 3.0), scipy.stats.gamma(2, scale=1 / 3)),
    "UniformPrior": ((0.0, 4.0), scipy.stats.uniform(0, 4)),
    "HalfNormalPrior": ((2.0,), scipy.stats.halfnorm(0, 2)),
    "HalfCauchyPrior": ((2.0,), scipy.stats.halfcauchy(0, 2)),
    "HorseshoePrior": ((0.5,), None),
    "SmoothedBoxPrior": ((0.2, 0.6, 0.1), None),
    "MultivariateNormalPrior": ((torch.ones(4).double(), torch.eye(4).double() + 0.5), None),
}


@pytest.mark.parametrize(("name", "bounds"), CONSTRAINTS)
def test_constraints_match_gpytorch_and_invert(name, bounds):
    ours, theirs, raw = (
        getattr(constraints, name)(*bounds),
        getattr(gpytorch.constraints, name)(*bounds),
        torch.linspace(-9, 9, 19),
    )
    close(ours.transform(raw), theirs.transform(raw), 1e-14)
    close(ours.inverse_transform(ours.transform(raw)), raw)
    assert repr(ours) == repr(theirs)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_traced_constraint_keeps_its_digits_and_gradient(dtype):
    raw = torch.tensor([-60, -18, -9, 0, 3, 19, 25, 1e4], dtype=dtype, requires_grad=True)
    constraint = constraints.Positive()
    found, expected = torch.jit.trace(lambda raw: constraint.transform(raw), raw)(raw), constraint.transform(raw)
    torch.testing.assert_close(
        builders.gradients(found, [raw]), builders.gradients(expected, [raw]), atol=0, rtol=8 * torch.finfo(dtype).eps
    )


def test_constraints_start_narrow_and_load():
    kernel = kernels.RBFKernel(lengthscale_constraint=constraints.Interval(1, 3, initial_value=2.5))
    close(kernel.lengthscale.item(), 2.5)
    kernel.register_constraint("raw_lengthscale", constraints.GreaterThan(2), replace=False)
    assert [bound.item() for bound in kernel.constraint_for_parameter_name("raw_lengthscale")] == [2, 3]
    kernel.load_state_dict({"raw_lengthscale": torch.zeros(1, 1)})
    close(kernel.lengthscale.item(), 2.5)
    kernel.load_state_dict(kernel.state_dict() | {"raw_lengthscale_constraint.upper_bound": torch.tensor(8.0)})
    close(kernel.lengthscale.item(), 5.0)


def test_setters_take_numbers_lists_tensors_and_paths():
    model = builders.Exact(*builders.data(5), builders.kernel("rbf_ard", (2,)))
    base, raw = model.covar_module.base_kernel, model.covar_module.base_kernel.raw_lengthscale
    base.lengthscale = [1, 2, 3, 4]
    model.initialize(**{"likelihood.noise": 0.3, "covar_module.outputscale": torch.tensor([5.0, 600.0])})
    model.mean_module.constant = torch.nn.Parameter(torch.tensor(7.0))
    close(base.lengthscale, torch.arange(1.0, 5).expand(2, 1, 4), 1e-14)
    close([model.likelihood.noise.item(), model.mean_module.constant.item()], [0.3, 7.0], 1e-14)
    close(model.covar_module.outputscale, torch.tensor([5.0, 600.0]), 1e-14)
    assert base.raw_lengthscale is raw


def test_a_value_on_its_bound_trains(float32):
    model = builders.Exact(*builders.data(5))
    model.likelihood.noise = 1e-4
    assert model.likelihood.noise.item() == pytest.approx(1e-4) and model.likelihood.raw_noise.isfinite().all()
    model.likelihood.raw_noise.data.fill_(-torch.inf)  # as GPyTorch stores it
    assert all(t.isfinite().all() for t in builders.gradients(builders.loss(model), model.parameters()))


@pytest.mark.parametrize(
    ("value", "error"), [(-1.0, OutOfBoundsError), (torch.nan, NanError), ([1.0, 2.0], ShapeError)]
)
def test_a_bad_value_is_refused_and_changes_nothing(value, error):
    kernel = kernels.RBFKernel()
    with pytest.raises(error, match=r"RBFKernel\.lengthscale"):
        kernel.lengthscale = value
    assert kernel.raw_lengthscale.item() == 0


@pytest.mark.parametrize("name", PRIORS)
def test_priors_match_scipy_and_gpytorch_and_survive_copies(name):
    (arguments, reference), x = PRIORS[name], torch.rand(3, 4)
    prior, theirs = getattr(priors, name)(*arguments), getattr(gpytorch.priors, name)(*arguments)
    expected = theirs.log_prob(x)
    if reference is not None:
        close(prior.log_prob(x), torch.from_numpy(reference.logpdf(x)))
        assert scipy.stats.kstest(prior.sample((2000,)), reference.cdf).pvalue > 1e-3
    for other in (
        prior,
        copy.deepcopy(prior),
        pickle.loads(pickle.dumps(prior)),
        prior.expand((3, 4) if expected.dim() == 2 else (3,)),
    ):
        close(other.log_prob(x), expected)
    assert prior.sample((2,)).shape == theirs.sample((2,)).shape
    assert prior.float().log_prob(x.float()).dtype == prior.sample().dtype == torch.float32


@pytest.mark.parametrize("name", PRIORS)
@pytest.mark.parametrize("batch", [(), (2,)])
def test_a_model_with_a_prior_matches_gpytorch(name, batch):
    (x, y), arguments = builders.data(9), PRIORS[name][0]
    ours, theirs = (
        model(
            x,
            y,
            gp.kernels.RBFKernel(4, torch.Size(batch), lengthscale_prior=getattr(gp.priors, name)(*arguments)),
            batch=batch,
        )
        for gp, model in ((covary, builders.Exact), (gpytorch, builders.PeerExact))
    )
    ours.load_state_dict(builders.scrambled(theirs).state_dict())
    theirs.load_state_dict(ours.state_dict())
    close(
        builders.gradients(builders.loss(ours), ours.parameters()),
        builders.gradients(builders.loss(theirs, gpytorch), theirs.parameters()),
    )


def test_loaded_prior_parameters_take_effect_under_either_name():
    prior = priors.LogNormalPrior(0, 1)
    prior.load_state_dict({"_transformed_loc": torch.tensor(1.0), "_transformed_scale": torch.tensor(2.0)})
    close(prior.log_prob(torch.tensor(3.0)), torch.distributions.LogNormal(1.0, 2.0).log_prob(torch.tensor(3.0)))


def test_the_smoothed_box_is_normalised_and_samples_its_density():
    prior = priors.SmoothedBoxPrior(0.0, 1.0, 0.3)

    def mass(a, b):
        return scipy.integrate.quad(lambda v: prior.log_prob(torch.tensor([v])).exp().item(), a, b)[0]

    close(mass(-4, 5), 1.0, 1e-6)
    close((prior.sample((20_000,)) > 1.1).double().mean().item(), mass(1.1, 5), 0.01)


def test_priors_on_closures_are_paid_sampled_and_named():
    model = builders.Exact(*builders.data(8))
    before, prior = builders.loss(model), priors.UniformPrior(0.5, 0.9)
    model.likelihood.register_prior("std_prior", prior, lambda m: m.noise.sqrt(), lambda m, v: m.initialize(noise=v**2))
    close(8 * (builders.loss(model) - before), -torch.tensor(0.4).log())
    model.likelihood.sample_from_prior("std_prior")
    assert 0.25 < model.likelihood.noise < 0.81
    model.likelihood.noise = 2
    with pytest.raises(OutOfBoundsError, match=r"likelihood\.std_prior.*support"):
        builders.loss(model)


def test_each_member_of_a_batch_pays_for_its_own_prior_and_all_of_a_shared_one():
    (x, y), prior = builders.data(2, 6), priors.GammaPrior(2.0, 3.0)
    model = builders.scrambled(builders.Exact(x, y, kernels.ScaleKernel(kernels.RBFKernel(4), batch_shape=(2,))))
    before, scale = builders.loss(model), model.covar_module
    scale.register_prior("a", prior, "outputscale")
    scale.base_kernel.register_prior("b", prior, "lengthscale")
    close(
        6 * (builders.loss(model) - before),
        prior.log_prob(scale.outputscale) + prior.log_prob(scale.base_kernel.lengthscale).sum(),
    )


def test_a_box_on_a_batch_of_scalars_is_paid_by_each_member_alone():
    kernel = kernels.ScaleKernel(kernels.RBFKernel(), batch_shape=(2,)).initialize(outputscale=torch.tensor([0.5, 3]))
    model, prior = builders.Exact(*builders.data(6), kernel), priors.SmoothedBoxPrior(0.1, 2.0, 0.5)
    before = builders.loss(model)
    kernel.register_prior("box", prior, "outputscale")
    close(
        6 * (builders.loss(model) - before), torch.stack([prior.log_prob(scale[None]) for scale in kernel.outputscale])
    )


@pytest.mark.parametrize("batch", [(3,), (2, 3), (3, 3)])
def test_a_batch_that_the_model_sums_over_pays_all_its_priors_together(batch):
    class Additive(builders.Exact):
        def forward(self, x):
            return covary.distributions.MultivariateNormal(self.mean_module(x), self.covar_module(x).sum(-3))

    kernel, prior = builders.scrambled(kernels.RBFKernel(batch_shape=batch)), priors.GammaPrior(2.0, 3.0)
    model = Additive(*builders.data(6), kernel)
    before = builders.loss(model)
    kernel.register_prior("a", prior, "lengthscale")
    close(6 * (builders.loss(model) - before), prior.log_prob(kernel.lengthscale).sum((-3, -2, -1)))


@pytest.mark.parametrize("name", gpytorch.settings.__all__)
def test_every_setting_of_gpytorch_is_accepted_with_its_default(name):
    ours, theirs = getattr(settings, name), getattr(gpytorch.settings, name)
    if hasattr(theirs, "on"):
        assert ours.on() == theirs.on()
        with ours(ours.off()):
            assert ours.on() != theirs.on()
    elif hasattr(theirs, "_global_double_value"):
        with ours(float_value=0.5):
            assert (ours.value(torch.float32), ours.value(torch.float64)) == (0.5, theirs.value(torch.float64))
    elif hasattr(theirs, "value"):
        assert ours.value() == theirs.value()
    else:
        with ours() as entered:
            assert isinstance(entered, ours)


def test_a_setting_stays_in_its_thread():
    seen, block = [], settings.prior_mode()

    def other_thread():
        seen.append(settings.prior_mode.on())
        with block:
            seen.append(settings.prior_mode.on())

    with block:
        thread = threading.Thread(target=other_thread)
        thread.start()
        thread.join()
        seen.append(settings.prior_mode.on())
    assert (seen, settings.prior_mode.on()) == ([False, True, True], False)
