"""The rarely used kernels, against their formulas and GPyTorch, and inside models and captured graphs."""

import itertools
import math
import pickle

import gpytorch
import pytest
import torch
from support.builders import Exact, Moments, scrambled
from support.exporters import by_export, by_legacy_onnx
from support.oracles import close
from support.second_device import second_device

import covary
from covary import kernels
from covary.errors import OutOfBoundsError, ShapeError

D = 4


def manhattan(a, b):
    return (a.unsqueeze(-2) - b.unsqueeze(-3)).abs().sum(-1)


def large(x):
    return x > 0.1


KERNELS = {
    "keops_rbf": lambda k, **b: k.keops.RBFKernel(ard_num_dims=D, **b),
    "keops_matern": lambda k, **b: k.keops.MaternKernel(1.5, **b),
    "keops_periodic": lambda k, **b: k.keops.PeriodicKernel(**b),
    "multi_device": lambda k, **b: k.MultiDeviceKernel(k.RBFKernel(**b), [torch.device("cpu")]),
    "arc": lambda k, **b: k.ArcKernel(k.MaternKernel(), large, ard_num_dims=D, **b),
    "cylindrical": lambda k, **b: k.CylindricalKernel(3, k.RBFKernel(**b), **b),
    "hamming": lambda k, **b: k.HammingIMQKernel(2, **b),
    "spectral_delta": lambda k, **b: k.SpectralDeltaKernel(D, 6, **b),
    "distributional": lambda k, **b: k.DistributionalInputKernel(manhattan, **b),
    "symmetrized_kl": lambda k, **b: k.GaussianSymmetrizedKLKernel(**b),
    "additive": lambda k, **b: k.AdditiveStructureKernel(k.ScaleKernel(k.RBFKernel(ard_num_dims=D, **b), **b), D),
    "product": lambda k, **b: k.ProductStructureKernel(k.MaternKernel(**b), 2, active_dims=(0, 2)),
    "newton_girard": lambda k, **b: k.NewtonGirardAdditiveKernel(k.RBFKernel(ard_num_dims=D, **b), D, 3, **b),
}
every_kernel = pytest.mark.parametrize("name", KERNELS)
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore:.*KeOps")


def build(name, gp=covary, batch=()):
    torch.manual_seed(2)
    return KERNELS[name](gp.kernels, batch_shape=torch.Size(batch))


def points(name, count):
    return torch.eye(2)[torch.randint(2, (count, 2))].flatten(1) if name == "hamming" else 0.49 * torch.rand(count, D)


@every_kernel
def test_values_gradients_and_state_dicts_are_gpytorch_s(name):
    ours, theirs = build(name), build(name, gpytorch)
    close(dict(ours.state_dict()), dict(theirs.state_dict()))
    ours.load_state_dict(scrambled(theirs).state_dict())
    theirs.load_state_dict(pickle.loads(pickle.dumps(ours)).state_dict())
    a, b, weights, results = points(name, 5), points(name, 3), torch.randn(5, 3), []
    for kernel in (ours, theirs.base_kernel if name == "multi_device" else theirs):
        matrix, learned = kernel(a, b).to_dense(), [p for p in kernel.parameters() if p.requires_grad]
        results.append((matrix, kernel(a).to_dense(), *torch.autograd.grad((matrix * weights).sum(), learned)))
    close(*results)


@every_kernel
def test_a_batch_holds_its_members_and_the_diagonal_is_the_matrix_s(name):
    kernel, a, b = scrambled(build(name, batch=(2,))), points(name, 5), points(name, 5)
    single = build(name)
    state = single.state_dict()
    single.load_state_dict({k: v[1] if v.dim() > state[k].dim() else v for k, v in kernel.state_dict().items()})
    matrix = kernel(a, b).to_dense()
    close(matrix[1], single(a, b).to_dense())
    close(kernel(a, b, diag=True), matrix.diagonal(dim1=-2, dim2=-1))
    close(kernel(a, b)[..., 1:3, 2:].to_dense(), matrix[..., 1:3, 2:])


@every_kernel
def test_a_model_trains_and_predicts_as_the_dense_formulas_say(name, small_blocks):
    x, y, query = points(name, 30), torch.randn(30), points(name, 6)
    model = scrambled(Exact(x, y, build(name)))
    kernel, mean, learned = model.covar_module, model.mean_module(x), [p for p in model.parameters() if p.requires_grad]
    noisy = kernel(x).to_dense() + model.likelihood.noise * torch.eye(30)
    expected = torch.distributions.MultivariateNormal(mean, noisy).log_prob(y) / 30
    found = covary.ExactMarginalLogLikelihood(model.likelihood, model)(model(x), y)
    close((found, *torch.autograd.grad(found, learned)), (expected, *torch.autograd.grad(expected, learned)))
    cross, prediction = kernel(query, x).to_dense(), model.eval()(query)
    close(prediction.mean, mean[0] + cross @ torch.linalg.solve(noisy, y - mean))
    close(prediction.covariance_matrix, kernel(query).to_dense() - cross @ torch.linalg.solve(noisy, cross.T))


@every_kernel
def test_float32_parameters_promote_and_another_device_gives_the_same(name):
    kernel, x = build(name), points(name, 5)
    expected = kernel(x).to_dense()
    close(kernel.float()(x).to_dense(), expected, 1e-5)
    assert kernel(x).to_dense().dtype == torch.float64
    with second_device() as device, torch.no_grad():
        found = kernel.to(device)(x.to(device)).to_dense().cpu()
    close(found, expected, 1e-5)


def test_newton_girard_sums_every_interaction_up_to_its_degree():
    kernel, x = scrambled(build("newton_girard")), points("", 5)
    each = torch.exp(-0.5 * ((x[:, None] - x) / kernel.base_kernel.lengthscale) ** 2)
    groups = [group for order in (1, 2, 3) for group in itertools.combinations(range(D), order)]
    close(kernel(x).to_dense(), sum(kernel.outputscale[len(g) - 1] * each[..., list(g)].prod(-1) for g in groups))


def test_hamming_counts_the_positions_that_differ():
    kernel, tokens = scrambled(kernels.HammingIMQKernel(4)), torch.randint(4, (6, 7))
    expected = ((1 + kernel.alpha) / (kernel.alpha + (tokens[:, None] != tokens).sum(-1))) ** kernel.beta
    close(kernel(torch.nn.functional.one_hot(tokens, 4).flatten(-2)).to_dense(), expected)


def test_the_symmetrized_divergence_is_torch_s():
    kernel, x = scrambled(build("symmetrized_kl")), torch.randn(5, D)
    p, q = (torch.distributions.Normal(z[..., :2], (z[..., 2:] / 2).exp()) for z in (x[:, None], x))
    divergence = (torch.distributions.kl_divergence(p, q) + torch.distributions.kl_divergence(q, p)).sum(-1)
    close(kernel.distance_function(x, x), divergence, 1e-6)
    close(kernel(x).to_dense(), torch.exp(-divergence / kernel.lengthscale), 1e-6)


def test_the_cylindrical_kernel_is_differentiable_at_the_center_and_on_the_sphere():
    x = torch.tensor([[0, 0, 0, 0], [0, 0.4, 0, 0], [0.1, 0.2, 0.3, 0.4], [0.5, 0.5, 0.5, 0.5]], requires_grad=True)
    matrix = build("cylindrical")(x).to_dense()
    close(matrix, build("cylindrical", gpytorch)(x.detach().clone()).to_dense())
    assert torch.autograd.grad(matrix.sum(), x)[0].isfinite().all()


def test_spectral_deltas_start_at_the_data_s_frequencies():
    kernel, x = kernels.SpectralDeltaKernel(1, 50), torch.linspace(0, 10, 201)
    kernel.initialize_from_data(x, torch.sin(2 * math.pi * 3 * x))
    assert abs((kernel.Z / kernel.lengthscale).median() - 3) < 0.1
    kernel.initialize_from_data_simple(x, x)
    assert 8 < (kernel.Z / kernel.lengthscale).max() <= 10.001


@pytest.mark.parametrize(
    ("name", "x", "error", "message"),
    [
        ("cylindrical", torch.ones(2, D), OutOfBoundsError, "unit ball"),
        ("hamming", torch.ones(2, 3), ShapeError, "one_hot"),
        ("symmetrized_kl", torch.ones(2, 3), ShapeError, "log_variances"),
        ("spectral_delta", torch.ones(2, 3), ShapeError, "num_dims=4"),
    ],
)
def test_inputs_that_a_kernel_cannot_read_are_refused(name, x, error, message):
    with pytest.raises(error, match=message):
        build(name)(x)
    with pytest.raises(NotImplementedError, match="active_dims"):
        build(name)(points(name, 2), last_dim_is_batch=True)


@pytest.mark.parametrize("route", [pytest.param(by_export, marks=pytest.mark.slow), by_legacy_onnx])  # which traces too
def test_a_sum_of_them_all_is_captured_for_any_number_of_points(route):
    # Hamming's is a covariance only between one-hot rows, so the noise is made large enough to cover for it.
    names = [name for name in KERNELS if not name.startswith("keops")]
    model = Exact(points("", 8), torch.randn(8), kernels.AdditiveKernel(*map(build, names)))
    model.likelihood.noise = 5.0
    wrapper = Moments(model.eval())
    example = (points("", 5),)
    wrapper(*example)
    captured = route(wrapper, example)
    for size in (1, 20):
        query = points("", size)
        close(captured(query), wrapper(query), 1e-7)
