"""Priors, against SciPy and GPyTorch, and what a model pays for them."""

import copy
import pickle

import gpytorch
import pytest
import scipy.integrate
import scipy.stats
import torch
from support import builders
from support.oracles import close

import covary
from covary import kernels, priors
from covary.errors import OutOfBoundsError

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
