"""The variational strategies on grids."""

from functools import reduce

import gpytorch
import pytest
import torch
from support.builders import exactly, gradients, scrambled
from support.grid_models import (
    TWO,
    UNIT,
    sample,
)
from torch.testing import assert_close

import covary
from covary.testing import check_model


def variational(strategy, gp=covary):
    class Model(gp.models.ApproximateGP):
        def __init__(self):
            super().__init__(strategy(self, gp.variational))
            self.mean, self.kernel = gp.means.ConstantMean(), gp.kernels.ScaleKernel(gp.kernels.RBFKernel())

        def forward(self, x):
            return gp.distributions.MultivariateNormal(self.mean(x), self.kernel(x))

    return Model()


def plane(model, V):
    return V.GridInterpolationVariationalStrategy(model, 6, UNIT * 2, V.CholeskyVariationalDistribution(36))


def layer(model, V):
    each = V.GridInterpolationVariationalStrategy(model, 8, UNIT, V.CholeskyVariationalDistribution(8, TWO))
    return V.IndependentMultitaskVariationalStrategy(each, 2)


def additive(model, V):
    q = V.NaturalVariationalDistribution(8, TWO)
    return V.AdditiveGridInterpolationVariationalStrategy(model, 8, UNIT, 2, q, mixing_params=True)


@pytest.mark.parametrize(("strategy", "shape"), [(plane, (9, 2)), (layer, (2, 9, 1))])
def test_a_strategy_gives_gpytorch_s_numbers(strategy, shape):
    theirs, ours, x = variational(strategy, gpytorch), variational(strategy), torch.rand(shape)
    theirs(x)
    ours.load_state_dict(scrambled(theirs).state_dict())
    found = []
    with exactly():
        for model in (ours, theirs):
            q, divergence = model(x), model.variational_strategy.kl_divergence()
            total = q.mean.sum() + q.variance.sum() + 1e-3 * divergence
            found.append([q.mean, q.variance, *gradients(total, [p for _, p in sorted(model.named_parameters())])])
    assert_close(*found)
    theirs.load_state_dict(ours.state_dict())


def test_the_additive_strategy_sums_a_function_of_each_feature():
    model, (x, y) = variational(additive), sample(20, 2)
    model.load_state_dict(variational(additive, gpytorch).state_dict())
    found, strategy = model(x), model.variational_strategy
    q, terms = strategy.variational_distribution, []
    for i in range(2):
        index, weight = gpytorch.utils.interpolation.Interpolation().interpolate([strategy.grid[:, 0]], x[:, [i]])
        matrix = torch.zeros(20, 8).scatter(1, index, weight) / 2
        terms.append(torch.cat([matrix @ q.mean[i, :, None], matrix @ q.covariance_matrix[i] @ matrix.T], -1))
    assert_close(torch.cat([found.mean[:, None], found.covariance_matrix], -1), reduce(torch.add, terms))
    likelihood = covary.likelihoods.GaussianLikelihood()
    check_model(model, x, y, likelihood=likelihood, skip=["objective_gradient"])  # its gradient is the natural one
