"""BoTorch's own models under the switch, against dense formulas."""

import tempfile
from pathlib import Path
from unittest import mock

import torch
from botorch import acquisition, models
from botorch.fit import fit_gpytorch_mll
from botorch.models.transforms import Log, Normalize, Standardize
from botorch.optim import optimize_acqf
from gpytorch.mlls import ExactMarginalLogLikelihood

import covary
from covary.posterior.conditioning import Conditioning

torch.manual_seed(0)
X, Z = 10 * torch.rand(2, 12, 2, dtype=torch.float64)
Y = 50 + 20 * torch.stack([(X / 3).sin().sum(-1), (X / 4).cos().sum(-1)], -1)
BOUNDS = torch.tensor([[0.0, 0.0], [10.0, 10.0]], dtype=torch.float64)
close = torch.testing.assert_close


def single(y=Y[:, :1], **options):
    return models.SingleTaskGP(X, y, input_transform=Normalize(2, bounds=BOUNDS), **options)


def claim_the_posterior_is_the_textbooks():
    model, y = single(), Y[:, 0]
    fit_gpytorch_mll(ExactMarginalLogLikelihood(model.likelihood, model))
    both = torch.cat([X, Z]) / 10 / model.covar_module.lengthscale
    joint = (-0.5 * (both[:, None] - both).square().sum(-1)).exp()
    gain = joint[12:, :12] @ (joint[:12, :12] + model.likelihood.noise * torch.eye(12)).inverse()
    level, found = y.mean() + y.std() * model.mean_module.constant, model.posterior(Z).distribution
    close(found.mean, level + gain @ (y - level))
    close(found.covariance_matrix, y.var() * (joint[12:, 12:] - gain @ joint[:12, 12:]))


def claim_a_repeated_prediction_does_not_run_forward():
    model, changed = single(), single()
    function = acquisition.LogExpectedImprovement(model, 60.0)
    function(Z[:, None])
    with mock.patch.object(Conditioning, "forward", side_effect=AssertionError):
        function(Z[:, None].requires_grad_())
    for each in (model, changed):
        each.covar_module.raw_lengthscale.data *= 2
    close(model.posterior(Z).mean, changed.posterior(Z).mean)


def claim_noisy_improvement_reuses_its_factor_for_several_outputs():
    objective = acquisition.LinearMCObjective(torch.ones(2, dtype=torch.float64))
    function = acquisition.qLogNoisyExpectedImprovement(single(Y), X, objective=objective)
    assert function._cache_root
    points, value = optimize_acqf(function, BOUNDS, 2, 1, 4, options={"maxiter": 3})
    assert points.shape == (2, 2) and value.isfinite()


def claim_export_gives_the_posterior_in_the_original_units():
    tasks = (torch.arange(12) % 2).to(X)[:, None]
    cases = [
        (single(), Z),
        (single(Y, train_Yvar=torch.full_like(Y, 0.5)), Z),
        (models.ModelListGP(single(), single(Y[:, 1:])), Z),
        (models.MultiTaskGP(torch.cat([X / 10, tasks], -1), Y[:, :1], task_feature=-1), torch.cat([Z / 10, tasks], -1)),
    ]
    for model, points in cases:
        expected, (mean, variance) = model.posterior(points), covary.freeze(model)(points)
        close((mean.view(12, -1), variance.view(12, -1)), (expected.mean, expected.variance))
    with tempfile.TemporaryDirectory() as folder:
        covary.export(cases[0][0], Path(folder, "gp.pt"))
        close(torch.jit.load(Path(folder, "gp.pt"))(Z)[0], cases[0][0].posterior(Z).mean[:, 0])


def claim_export_keeps_a_nonlinear_transform():
    model = single(Y[:, :1].exp(), outcome_transform=Log())
    close(covary.freeze(model)(Z)[0], model.posterior(Z).mean[:, 0])


def claim_export_keeps_the_transforms_of_a_model_that_only_holds_a_gp():
    transforms = {"input_transform": Normalize(2, bounds=BOUNDS), "outcome_transform": Standardize(1)}
    variational = models.SingleTaskVariationalGP(X, Y[:, :1], inducing_points=5, **transforms)
    for model in (variational, models.ModelList(variational, single())):
        expected, (mean, variance) = model.posterior(Z), covary.freeze(model)(Z)
        close((mean.view(12, -1), variance.view(12, -1)), (expected.mean, expected.variance))


def claim_covarys_own_surrogate_still_works():
    from covary.botorch import StandardSurrogate

    for y in (Y[:, :1], Y):
        ours = StandardSurrogate(X, y, input_transform=Normalize(2, bounds=BOUNDS))
        many = torch.cat([Z, 10 * torch.rand(600, 2, dtype=torch.float64)])
        close(ours.posterior(many).variance[:12], ours.posterior(Z).variance)
        objective = acquisition.LinearMCObjective(torch.ones(y.shape[-1], dtype=torch.float64))
        assert acquisition.qLogNoisyExpectedImprovement(ours, X, objective=objective)(Z[:, None]).isfinite().all()
        close(covary.freeze(ours)(Z)[0].view(12, -1), ours.posterior(Z).mean)
