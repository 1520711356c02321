"""A nearest-neighbor objective is the same in a trace and under torch.func."""

import pytest
import torch
from support.oracles import close

import covary
from covary import variational


class Model(covary.models.ApproximateGP):
    def __init__(self, x, **options):
        q = variational.MeanFieldVariationalDistribution(len(x))
        super().__init__(variational.NNVariationalStrategy(self, x, q, k=3, **options))
        self.kernel = covary.kernels.MaternKernel()

    def forward(self, x):
        return covary.distributions.MultivariateNormal(torch.zeros_like(x[..., 0]), self.kernel(x))


class Objective(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.bound = covary.mlls.VariationalELBO(covary.likelihoods.GaussianLikelihood(), model, 12)

    def forward(self, x, y):
        return self.bound(self.bound.model(x), y)


@pytest.mark.filterwarnings("error::torch.jit.TracerWarning")
def test_a_trace_follows_each_minibatch_with_the_whole_divergence():
    x, y = torch.rand(12, 2), torch.randn(12)
    objective = Objective(Model(x, training_batch_size=4))
    objective(x[:4], y[:4])  # which starts q(u)
    traced = torch.jit.trace(objective, (x[:4], y[:4]), check_trace=False)
    objective.bound.model.variational_strategy.compute_full_kl = True
    for batch in ((x[6:10], y[6:10]), (x[:4] + 0.05, y[:4])):
        expected = objective(*batch)
        close(traced(*batch), expected, 1e-7)
        close(torch.func.grad_and_value(objective, argnums=1)(*batch)[1], expected, 1e-7)


def test_a_trace_refuses_to_keep_one_of_the_strategy_s_own_minibatches():
    model = Model(torch.rand(12, 2), training_batch_size=4)
    model.requires_grad_(False)(None)
    with pytest.raises(RuntimeError, match="next minibatch"):
        torch.jit.trace(lambda shift: model(None).mean + shift, torch.zeros(()))
