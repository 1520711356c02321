"""GPLVMs, against GPyTorch and against a known latent structure."""

import copy

import gpytorch
import pytest
import torch
from covary.models.gplvm.latent_variable import PointLatentVariable
from support import deep_models
from support.builders import exactly, scrambled
from support.second_device import second_device
from torch.testing import assert_close

import covary
from covary.errors import ShapeError


def build(gp=covary, kind="Variational", count=8):
    torch.manual_seed(1)
    model = deep_models.gplvm(gp, kind=kind, start=torch.randn(count, 2), outputs=4)
    model.likelihood = gp.likelihoods.GaussianLikelihood(batch_shape=torch.Size([4]))
    return model


def elbo(model, y, gp=covary):
    torch.manual_seed(2)
    output = model(model.sample_latent_variable()[:3])
    return gp.mlls.VariationalELBO(model.likelihood, model, model.X.n)(output, y[:3].T)


@pytest.mark.parametrize(("kind", "count"), [("Point", 8), ("MAP", 8), ("MAP", 4), ("Variational", 8)])
def test_a_seed_gives_gpytorch_s_objective_and_gradient(kind, count):
    ours, theirs, y = build(covary, kind, count), build(gpytorch, kind, count), torch.randn(count, 4)
    assert_close(elbo(ours, y), elbo(theirs, y, gpytorch))
    ours.load_state_dict(scrambled(theirs).state_dict(), strict=True)
    theirs.load_state_dict(ours.state_dict(), strict=True)

    def results(model, gp):
        value = elbo(model, y, gp)
        value.sum().backward()
        return value, {name: p.grad for name, p in model.named_parameters()}, model.eval()(y[:, :2]).variance

    with exactly():
        assert_close(results(ours, covary), results(theirs, gpytorch))


def test_a_model_copies_in_the_middle_of_a_step_and_trains_on_another_device():
    model, y = build(), torch.randn(8, 4)
    elbo(model, y)
    expected = elbo(model, y)
    with second_device() as device:
        assert_close(elbo(copy.deepcopy(model).to(device), y.to(device)).cpu(), expected)


def test_the_decoder_exports(tmp_path):
    model, latent = build(), torch.randn(11, 2)
    elbo(model, torch.randn(8, 4))
    covary.export(scrambled(model), tmp_path / "decoder.pt", likelihood=model.likelihood)
    expected = model.likelihood(model(latent))
    assert_close(torch.jit.load(tmp_path / "decoder.pt")(latent), (expected.mean, expected.variance))


def test_fit_recovers_the_order_of_points_on_a_curve():
    position = torch.linspace(-2, 2, 40)
    y = 20 + 5 * torch.sin(position[:, None] * torch.linspace(1, 2, 4) + torch.arange(4)) + 0.2 * torch.randn(40, 4)
    start = torch.linalg.svd(y - y.mean(0), full_matrices=False)[0][:, :2] * 40**0.5
    model = deep_models.gplvm(start=start, outputs=4, inducing=10)
    model.mean_module = covary.means.ConstantMean(batch_shape=[4])
    covary.fit(model, y=y, likelihood=covary.likelihoods.GaussianLikelihood(), batch_size=20, max_iterations=120)
    latent = model.X.q_mu.detach()
    nearest = (torch.cdist(latent, latent) + 1e9 * torch.eye(40)).argmin(1)
    assert (position[nearest] - position).abs().max() < 0.35
    assert (model(latent).mean.T - y).square().mean().sqrt() < 0.2 * y.std()


@pytest.mark.parametrize("kind", ["Point", "MAP"])
def test_fit_takes_the_observations_either_way_round(kind):
    y = torch.randn(8, 4)
    reports = covary.fit(build(kind=kind), y, max_iterations=3), covary.fit(build(kind=kind), y=y.T, max_iterations=3)
    assert reports[0].objective == pytest.approx(reports[1].objective)


def test_mistakes_are_named():
    with pytest.raises(ShapeError, match="X_init"):
        PointLatentVariable(5, 2, torch.zeros(2, 5))
    with pytest.raises(ShapeError, match=r"\(8, 4\)"):
        covary.fit(build(), y=torch.randn(8, 3))
    with pytest.raises(TypeError, match="learns its inputs"):
        covary.fit(build(), torch.randn(8, 2), torch.randn(8, 4))
