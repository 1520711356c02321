"""Variational models with several tasks, against GPyTorch and through export."""

import gpytorch
import pytest
import torch
import zoo
from oracles import close

import covary

every_kind = pytest.mark.parametrize("kind", ["independent", "lmc"])


def build(kind, gp=covary):
    batch = torch.Size([3 if kind == "independent" else 2])

    class Model(gp.models.ApproximateGP):
        def __init__(self):
            q = gp.variational.CholeskyVariationalDistribution(6, batch_shape=batch)
            base = gp.variational.VariationalStrategy(self, torch.rand(*batch, 6, 1), q)
            if kind == "lmc":
                super().__init__(gp.variational.LMCVariationalStrategy(base, 3, num_latents=2))
            else:
                super().__init__(gp.variational.IndependentMultitaskVariationalStrategy(base, 3))
            self.mean_module = gp.means.ConstantMean(batch_shape=batch)
            self.covar_module = gp.kernels.ScaleKernel(gp.kernels.MaternKernel(batch_shape=batch), batch_shape=batch)

        def forward(self, x):
            return gp.distributions.MultivariateNormal(self.mean_module(x), self.covar_module(x))

    model = Model()
    model(torch.rand(2, 1))
    return model


@every_kind
@pytest.mark.parametrize("indexed", [False, True])
def test_objective_gradients_and_predictions_match_gpytorch(kind, indexed):
    x, y, found = torch.rand(8, 1), torch.randn(8) if indexed else torch.randn(8, 3), []
    options, state = (
        {"task_indices": torch.randint(3, (8,))} if indexed else {},
        zoo.scrambled(build(kind)).state_dict(),
    )
    for gp in (covary, gpytorch):
        model = build(kind, gp)
        model.load_state_dict(state)
        likelihood = gp.likelihoods.GaussianLikelihood() if indexed else gp.likelihoods.MultitaskGaussianLikelihood(3)
        value = gp.mlls.VariationalELBO(likelihood, model, num_data=50)(model(x, **options), y)
        results = zoo.gradients(value, [parameter for _, parameter in sorted(model.named_parameters())])
        prediction = model.eval()(x, **options)
        found.append([*results, prediction.mean, prediction.variance, prediction.covariance_matrix])
    close(*found, 1e-7)


@every_kind
@pytest.mark.parametrize(("suffix", "classes"), [(".onnx", False), (".pt2", False), (".pt", True)])
def test_an_export_is_verified(kind, suffix, classes, tmp_path):
    likelihood = (
        covary.likelihoods.SoftmaxLikelihood(3, 4) if classes else covary.likelihoods.MultitaskGaussianLikelihood(3)
    )
    assert covary.export(zoo.scrambled(build(kind)), tmp_path / f"gp{suffix}", likelihood=likelihood).max_error < 1e-9


@every_kind
def test_fit_learns_every_task(kind):
    x = torch.rand(150, 1)
    clean = torch.cat([torch.sin(4 * x), torch.cos(4 * x), -torch.sin(4 * x)], -1)
    model = build(kind)
    covary.fit(
        model, x, clean + 0.1 * torch.randn(150, 3), likelihood=covary.likelihoods.MultitaskGaussianLikelihood(3)
    )
    assert (model(x).mean - clean).square().mean(0).sqrt().max() < 0.1
