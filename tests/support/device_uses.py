"""A model of every family and solver, what people do with one, and the places where they do it."""

import copy
from contextlib import ExitStack, contextmanager
from functools import partial

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

import covary
from covary import kernels, solvers
from covary.training.stochastic.families import default_objective
from covary.variational.fitting import set_minibatch
from covary.variational.strategy import strategies_of
from support import builders
from support.families import EVERY, exact
from support.second_device import DEVICE, default_device, like_apple, second_device


def solved_by(solver, features=2):
    x = torch.rand(20, features)
    model = builders.Exact(x, x.sum(-1).sin() + 0.1 * torch.randn(20), kernels.ScaleKernel(kernels.MaternKernel(1.5)))
    model.solver = solver()
    return model


def many_points_on_a_grid():
    base = kernels.GridInterpolationKernel(kernels.RBFKernel(), 8, grid_bounds=[(-0.2, 1.2)])
    return builders.Exact(torch.rand(320, 1), torch.randn(320), kernels.ScaleKernel(base))


MODELS = EVERY | {
    "vecchia": partial(exact, solved_by, partial(solvers.Vecchia, 5)),
    "state_space": partial(exact, solved_by, solvers.StateSpace, 1),
    "conjugate_gradients": partial(exact, solved_by, partial(solvers.ConjugateGradients, tolerance=1e-9)),
    "over_nodes": partial(exact, many_points_on_a_grid),
}


def prepared(name):
    """The parts after a first call, which may draw starting values."""
    model, x, y, likelihood = MODELS[name]()
    if x is None:
        return model, model.train_inputs, model.train_targets, model.likelihood
    model(x)
    return model, [x], y, likelihood


def moved(parts, device):
    model, inputs, y, likelihood = copy.deepcopy(parts)
    return model.to(device), [x.to(device) for x in inputs], y.to(device), likelihood.to(device)


def objective(model, inputs, y, likelihood):
    if isinstance(model, covary.models.ExactGP):
        params = [inputs] if likelihood.noise_needs_inputs else []
        return covary.ExactMarginalLogLikelihood(likelihood, model)(model(*inputs), y, *params).sum()
    for strategy in strategies_of(model):
        set_minibatch(strategy, torch.arange(inputs[0].shape[-2], device=y.device))
    return default_objective(model, likelihood, 10)(model(*inputs), y).sum()


def queries(inputs):
    """Three new points among the old."""
    return [torch.where(x == x.round(), x, 0.98 * x)[..., :3, :].flip(-2).to(x.dtype) for x in inputs]


def gradients(value, tensors, **options):
    return torch.autograd.grad(value, [t for t in tensors if t.requires_grad], materialize_grads=True, **options)


def moments(prediction):
    return prediction.mean, prediction.variance


# What people do with a model. Each takes the parts, and gives tensors that should be on their device.


def step(model, inputs, y, likelihood, folder):
    value = objective(model, inputs, y, likelihood)
    return value, gradients(value, model.parameters())


def predict(model, inputs, y, likelihood, folder):
    test = [x.requires_grad_(x.is_floating_point()) for x in queries(inputs)]
    found = model.eval()(*test)
    slopes = gradients(found.mean.sum() + found.variance.sum(), [*test, *model.parameters()])
    with torch.no_grad():
        return moments(found), slopes, model(*queries(inputs)).covariance_matrix


def sample(model, inputs, y, likelihood, folder):
    test = queries(inputs)
    latent = model.eval()(*test)
    draws = latent.rsample(torch.Size([2]))
    observed = likelihood(latent, *([test] if getattr(likelihood, "noise_needs_inputs", False) else []))
    return draws, gradients(draws.sum(), model.parameters()), observed.mean, observed.sample().shape


def score(model, inputs, y, likelihood, folder):
    test, found = queries(inputs), []
    if isinstance(model, covary.models.ExactGP):
        params = [inputs] if likelihood.noise_needs_inputs else []
        value = covary.mlls.LeaveOneOutPseudoLikelihood(likelihood, model)(model(*inputs), y, *params).sum()
        found = [value, gradients(value, model.parameters())]
    normal = model.eval()(*test).add_jitter(0.1)
    divergence = torch.distributions.kl_divergence(normal, normal * 2 + 1)
    return found, normal.log_prob(normal.mean + 0.1), normal.entropy(), divergence, normal.confidence_region()


def do_algebra(model, inputs, y, likelihood, folder):
    matrix = model.eval()(*queries(inputs)).lazy_covariance_matrix.add_jitter(0.1)
    column = torch.ones_like(matrix.diagonal()).unsqueeze(-1)
    found = [matrix @ column, matrix.solve(column), matrix.logdet(), matrix.cholesky().to_dense()]
    if len(inputs) == 1 and isinstance(model, builders.Exact) and type(model).forward is builders.Exact.forward:
        found.append(model.covar_module(*queries(inputs), *inputs).to_dense())
    return found, matrix[..., :2, 1:].to_dense(), matrix.cpu().double().to_dense().to(y.dtype).to(y.device)


def differentiate_twice(model, inputs, y, likelihood, folder):
    first = gradients(objective(model, inputs, y, likelihood), model.parameters(), create_graph=True)
    return gradients(sum(each.square().sum() for each in first), model.parameters())


def fit(model, inputs, y, likelihood, folder):
    if isinstance(model, covary.models.ExactGP):
        covary.fit(model, max_iterations=2, restarts=1)
    elif isinstance(model, covary.models.gplvm.BayesianGPLVM):
        covary.fit(model, y=y.T, likelihood=likelihood, max_iterations=2)
    else:
        covary.fit(model, *inputs, y, likelihood=likelihood, max_iterations=2)
    return moments(model(*queries(inputs)))


def fantasize(model, inputs, y, likelihood, folder):
    test, model.likelihood = queries(inputs), likelihood
    with torch.no_grad():
        targets = model.eval()(*test).mean + 0.1
    known = isinstance(likelihood, covary.likelihoods.FixedNoiseGaussianLikelihood)
    options = {"noise": torch.full_like(targets, 0.1)} if known else {}
    fantasy = model.get_fantasy_model(test if len(test) > 1 else test[0], targets, **options)
    found = fantasy(*queries(test))
    return moments(found), gradients(found.mean.sum() + found.variance.sum(), fantasy.parameters())


def freeze(model, inputs, y, likelihood, folder):
    predictor = covary.freeze(model)
    return predictor(*queries(inputs)), copy.deepcopy(predictor)(*queries(inputs))


def freeze_at_low_rank(model, inputs, y, likelihood, folder):
    return covary.freeze(model, rank=4)(*queries(inputs))


def move_after_use(model, inputs, y, likelihood, folder):
    test = queries(inputs)
    model.cpu().eval()(*[x.cpu() for x in test])
    return covary.freeze(model, dtype=y.dtype).to(y.device)(*test), moments(model.to(y.device)(*test))


def export(model, inputs, y, likelihood, folder, suffix=".pt"):
    covary.export(model, path := folder / f"gp{suffix}")
    with torch.device("cpu"):  # torch cannot read a program under another default device
        module = torch.jit.load(path) if suffix == ".pt" else torch.export.load(path).module()
    return [each.to(y.device) for each in module(*[x.cpu() for x in queries(inputs)])]


def export_a_program(*parts):
    return export(*parts, suffix=".pt2")


USES = [
    step,
    predict,
    sample,
    score,
    do_algebra,
    differentiate_twice,
    fit,
    fantasize,
    freeze,
    freeze_at_low_rank,
    move_after_use,
    export,
]
PLACES = ["device", "default_device", "cpu_under_a_default_device", "apple"]


@contextmanager
def place(where):
    """The device that the model goes to."""
    with ExitStack() as stack:
        stack.enter_context(second_device())
        if "default" in where:
            stack.enter_context(default_device(DEVICE))
        if where == "apple":
            stack.enter_context(like_apple())
        yield torch.device("cpu") if where.startswith("cpu") else DEVICE


def outcome(use, parts, device, folder):
    torch.manual_seed(0)
    found = use(*moved(parts, device), folder)
    assert {each.device for each in tree_leaves(found) if isinstance(each, torch.Tensor)} == {torch.device(device)}
    return tree_map_only(torch.Tensor, lambda each: each.detach().cpu(), found)
