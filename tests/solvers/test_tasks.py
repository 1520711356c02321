"""The solvers for several tasks equal the dense one, and form no joint matrix."""

import pytest
import torch
from support.builders import Moments, family, gradients, loss, points
from support.multitask_models import structured
from support.oracles import close

import covary
from covary import kernels
from covary.testing.models import _LargestTensor


@structured
@pytest.mark.parametrize("batch", [(), (3,)])
def test_structured_solvers_equal_the_dense_one(name, batch):
    found = []
    for solver in (None, covary.solvers.Cholesky()):
        model = family(name)
        model.covar_module, model.solver = kernels.ScaleKernel(model.covar_module), solver
        model.set_train_data(targets=torch.randn(*batch, 30, 2), strict=False)
        query, parameters = points(5).requires_grad_(), list(model.parameters())
        slopes = torch.autograd.grad(loss(model).sum(), parameters, create_graph=True)
        results = gradients(loss(model), parameters) + gradients(sum(slope.sum() for slope in slopes), parameters)
        prediction = model.eval()(query)
        results += [
            prediction.covariance_matrix,
            prediction[..., 1:, 0].variance,
            *gradients(prediction.mean + prediction.variance, [query]),
        ]
        found.append(results + gradients(sum(Moments(model)(query.detach())), parameters))
    close(*found)


@structured
def test_structured_solvers_form_no_joint_matrix(name):
    model = family(name, 100)
    with _LargestTensor() as largest:
        loss(model).backward()
        prediction = model.likelihood(model.eval()(points(20)))
        assert prediction.variance.shape == (20, 2)
    assert largest.entries < 200**2
