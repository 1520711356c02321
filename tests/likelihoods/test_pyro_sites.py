"""What a likelihood observes under Pyro."""

import pyro
import pytest
import torch
from support.oracles import close

import covary


def observed(likelihood, f, target):
    """The log density that the site of the targets adds, given f."""
    marginals = pyro.distributions.Normal(torch.zeros(f.shape[-2:]), 1.0).to_event(1).mask(False)
    likelihood.num_data = 10 * f.shape[-2]
    program = pyro.poutine.condition(likelihood.pyro_model, {".f": f})
    with pyro.plate("particles", len(f), dim=-2):
        return pyro.poutine.trace(program).get_trace(marginals, target).log_prob_sum() / 10


@pytest.mark.parametrize("shape", [(1, 5, 2), (1, 3, 3), (4, 5, 2), (2, 5, 1)])
@pytest.mark.parametrize("coded", [torch.Tensor.double, torch.Tensor.long, lambda y: 2.0 * y - 1])
def test_each_output_has_its_own_bernoulli_label(shape, coded):
    f, y = torch.randn(shape), torch.rand(shape[1:]) > 0.5
    expected = torch.special.log_ndtr(torch.where(y, f, -f)).sum()
    close(observed(covary.likelihoods.BernoulliLikelihood(), f, coded(y)), expected, 1e-8)


def test_a_missing_output_leaves_the_others_of_its_point():
    f, y = torch.randn(1, 4, 2), torch.ones(4, 2)
    y[1, 0] = torch.nan
    with covary.settings.observation_nan_policy("mask"):
        found = observed(covary.likelihoods.BernoulliLikelihood(), f, y)
    close(found, torch.special.log_ndtr(f[0][y == 1]).sum(), 1e-8)


def test_outputs_that_make_one_observation_together_stay_so():
    class Heteroskedastic(covary.likelihoods.Likelihood):
        def forward(self, f):
            return pyro.distributions.Normal(f[..., 0], f[..., 1].exp())

    f, y = torch.randn(2, 2, 2), torch.randn(2)
    expected = torch.distributions.Normal(f[..., 0], f[..., 1].exp()).log_prob(y).sum()
    close(observed(Heteroskedastic(), f, y), expected, 1e-8)
