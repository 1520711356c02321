"""Launches and waits, which are most of a GPU's time on small work, counted on the stand-in beside GPyTorch's."""

import gpytorch
import pytest
import torch
from support.oracles import close
from support.second_device import DEVICE, counting, second_device

import covary
from covary import settings
from covary._runtime import sizes
from covary._runtime.speculation import Speculation

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture(autouse=True)
def on_the_stand_in():
    with second_device():
        yield


def exact(gp, count, features=3, kernel=None, batch=(), tasks=0, solver=None, spread=1):
    x, k, each = spread * torch.rand(*batch, count, features), gp.kernels, {"batch_shape": torch.Size(batch)}
    y = x.sum(-1).sin() + 0.1 * torch.randn(*batch, count)
    y = y.unsqueeze(-1) * torch.randn(tasks) + 0.1 * torch.randn(count, tasks) if tasks else y
    noise = gp.likelihoods.MultitaskGaussianLikelihood(tasks) if tasks else gp.likelihoods.GaussianLikelihood(**each)

    class Model(gp.models.ExactGP):
        def forward(self, x):
            return self.normal(self.mean(x), self.kernel(x))

    model = Model(x, y, noise)
    model.normal = gp.distributions.MultitaskMultivariateNormal if tasks else gp.distributions.MultivariateNormal
    model.mean = gp.means.MultitaskMean(gp.means.ConstantMean(), tasks) if tasks else gp.means.ConstantMean(**each)
    model.kernel = (
        k.ScaleKernel(k.MaternKernel(ard_num_dims=features, **each), **each) if kernel is None else kernel(k, noise)
    )
    if gp is covary:  # GPyTorch has no Vecchia solver, so there the peer is its exact GP
        model.solver = solver
    return model, gp.ExactMarginalLogLikelihood(noise, model), x, y


def svgp(gp, inducing, count, batch=()):
    each, v = {"batch_shape": torch.Size(batch)}, gp.variational

    class Model(gp.models.ApproximateGP):
        def __init__(self):
            q = v.CholeskyVariationalDistribution(inducing, **each, mean_init_std=0)
            super().__init__(v.VariationalStrategy(self, torch.randn(*batch, inducing, 8), q))
            self.kernel = gp.kernels.ScaleKernel(gp.kernels.RBFKernel(**each), **each)
            self.likelihood = gp.likelihoods.GaussianLikelihood()

        def forward(self, x):
            return gp.distributions.MultivariateNormal(torch.zeros_like(x[..., 0]), self.kernel(x))

    model, x = Model(), torch.randn(count, 8)
    return model, gp.mlls.VariationalELBO(model.likelihood, model, count), x, x[:, 0].sin().expand(*batch, -1).clone()


def inducing_points(k, noise):
    return k.InducingPointKernel(k.ScaleKernel(k.MaternKernel()), torch.rand(110, 3), noise)


def grid(k, noise):
    return k.ScaleKernel(k.GridInterpolationKernel(k.RBFKernel(), 12, grid_bounds=[(-0.2, 1.2)] * 2))


MODELS = {
    "exact": lambda gp: exact(gp, 530),
    "batched": lambda gp: exact(gp, 40, batch=(12,)),
    "far apart": lambda gp: exact(gp, 30, 60, spread=1000),
    "rough": lambda gp: exact(gp, 30, 60, lambda k, _: k.MaternKernel(0.5, ard_num_dims=60)),
    "periodic": lambda gp: exact(gp, 30, 40, lambda k, _: k.PeriodicKernel(ard_num_dims=40)),
    "sgpr": lambda gp: exact(gp, 700, kernel=inducing_points),
    "svgp": lambda gp: svgp(gp, 200, 64),
    "batched svgp": lambda gp: svgp(gp, 100, 16, (8,)),
    "vecchia": lambda gp: exact(gp, 300, solver=covary.solvers.Vecchia(30, 10)),
    "multitask": lambda gp: exact(gp, 30, kernel=lambda k, _: k.MultitaskKernel(k.RBFKernel(), 3), tasks=3),
    "ski": lambda gp: exact(gp, 400, 2, grid),
}


def built(name, gp=covary, device=DEVICE):
    torch.manual_seed(0)
    model, objective, x, y = MODELS[name](gp)
    model.to(device)
    return model, objective, getattr(model, "train_inputs", [x.to(device)])[0], y.to(device)


def step(model, objective, x, y):
    value = objective(model(x), y).sum()
    return [value.detach(), *torch.autograd.grad(value, [*model.parameters()], materialize_grads=True)]


def moments(model, z):
    with torch.no_grad(), gpytorch.settings.fast_pred_var():
        found = model(z)
        return found.mean, found.variance


def peer_of(name):
    """GPyTorch's SKI takes sparse tensors, which the stand-in lacks. Its SGPR, with far fewer launches, stands in."""
    return "sgpr" if name == "ski" else name


def work_of(action):
    action()
    with counting() as work:
        action()
    return work


def stepping(name, gp):
    parts = built(name, gp)
    return work_of(lambda: step(*parts))


def predicting(name, gp, count):
    model, _, x, _ = built(name, gp)
    z = torch.rand(count, x.shape[-1]).to(DEVICE)
    model.eval()
    return work_of(lambda: moments(model, z))


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.sweep
def test_a_step_takes_about_gpytorch_s_launches_and_waits(name):
    ours, theirs = stepping(name, covary), stepping(peer_of(name), gpytorch)
    assert ours.launches <= 2 * theirs.launches
    assert ours.waits <= (24 if name == "ski" else theirs.waits + 6)  # SKI reads the rank of each axis


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.sweep
def test_a_prediction_s_work_does_not_grow_with_the_points_that_a_cpu_would_split(name, set_sizes):
    set_sizes(ROW_BLOCK_ENTRIES=2**13, MIN_BLOCK_ROWS=8, VECCHIA_CPU_ENTRIES=2**11, GRID_BLOCK_ENTRIES=2**13)
    few, many, theirs = (
        predicting(name, covary, 10),
        predicting(name, covary, 200),
        predicting(peer_of(name), gpytorch, 10),
    )
    assert many.launches <= few.launches + 10 and many.waits <= few.waits
    assert many.launches <= 4 * theirs.launches and many.waits <= theirs.waits + 6


@pytest.mark.parametrize("name", ["far apart", "rough", "periodic", "sgpr", "batched svgp"])
@pytest.mark.parametrize("blocks", [{}, {"CPU_TILE_ENTRIES": 100, "PRODUCT_PANEL": 4}], ids=["one", "several"])
def test_the_device_s_blocks_give_the_cpu_s_numbers(name, blocks, set_sizes):
    expected = step(*built(name, device="cpu"))
    if blocks:
        set_sizes(**blocks)
    close([each.cpu() for each in step(*built(name))], expected, 1e-7)


def test_blocks_shrink_to_the_free_memory_but_not_below_the_cpu_s():
    assert sizes.block_entries(1000, torch.device("cpu")) == 1000 < sizes.block_entries(1000, DEVICE)
    with settings.available_memory(0):
        assert sizes.block_entries(1000, DEVICE) == 1000


def test_a_prediction_stays_within_the_free_memory(set_sizes):
    set_sizes(ROW_BLOCK_ENTRIES=2**13, MIN_BLOCK_ROWS=8, KEPT_CROSS_ENTRIES=0, CPU_TILE_ENTRIES=2**13)
    model, z = built("exact")[0].eval(), torch.rand(500, 3).to(DEVICE)
    assert work_of(lambda: moments(model, z)).largest == 500 * 530
    with settings.available_memory(2**23):
        assert 2**13 < work_of(lambda: moments(model, z)).largest <= 2**16


@pytest.mark.parametrize("name", ["rough", "sgpr", "svgp", pytest.param("vecchia", marks=pytest.mark.slow)])
@pytest.mark.sweep
def test_fit_waits_at_most_twice_for_a_usual_evaluation(name, monkeypatch):
    """From the end of one evaluation to the end of the next. The first, and one after a wrong guess, wait more."""
    (model, _, x, y), fetch, totals = built(name), Speculation.fetch, []

    def noting(self, evaluate):
        found = fetch(self, evaluate)
        totals.append(work.waits)
        return found

    monkeypatch.setattr(Speculation, "fetch", noting)
    with counting() as work:
        covary.fit(model, *(x, y) if name == "svgp" else (), max_iterations=5)
    assert len(totals) >= 5 and torch.tensor(totals).diff().median() <= 2
