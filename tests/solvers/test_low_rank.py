"""The low-rank solver equals the dense one, and the kernels built on it equal GPyTorch's."""

import copy
import math
import pickle

import gpytorch
import pytest
import torch
from support import oracles
from support.builders import D, Exact, Moments, data, exactly, gradients, loss, points, scrambled
from support.exporters import by_dynamo_onnx, by_export, by_legacy_onnx, by_trace
from support.low_rank_models import KERNELS, build, over_tasks, sgpr
from support.oracles import close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import covary
from covary import kernels, settings
from covary.covariance import Diagonal, Root
from covary.errors import NotPSDError, ShapeError
from covary.solvers import Cholesky, LowRank
from covary.solvers.choice import choose
from covary.testing.models import _LargestTensor

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def dense_twin(model):
    twin = copy.deepcopy(model)
    twin.solver = Cholesky()
    return twin


def by_name(model):
    return [parameter for _, parameter in sorted(model.named_parameters())]


def prediction(model, x):
    out = model.eval()(x)
    return out.mean, out.variance, out.covariance_matrix


def crowded(n=300):
    """So many inducing points on a line that Kzz is singular to rounding."""
    x, likelihood = torch.rand(n, 1), covary.likelihoods.GaussianLikelihood().initialize(noise=0.01)
    kernel = kernels.InducingPointKernel(kernels.ScaleKernel(kernels.RBFKernel()), torch.linspace(0, 1, 40), likelihood)
    kernel.base_kernel.base_kernel.lengthscale = 0.2
    return Exact(x, torch.sin(6 * x[:, 0]) + 0.1 * torch.randn(n), kernel, likelihood)


# The solver.


@pytest.mark.parametrize(("own", "given"), [((), ()), ((2,), ()), ((), (3,)), ((2, 1), (4, 1, 3))])
def test_density_gradients_and_conditional_are_the_textbook_s(own, given):
    a, b, scale, noise, y = inputs = [
        torch.rand(shape).add(0.1).requires_grad_() for shape in [(*own, 12, 3), (12, 2), (), (12,), (*given, 12)]
    ]
    covariance = (Root(a) + Diagonal(noise)) * scale + Root(b) + Diagonal(noise)
    matrix = scale * a @ a.mT + b @ b.mT + (1 + scale) * noise.diag()
    assert choose(covariance, None) == LowRank()
    cross, prior = torch.randn(4, 12), 1e3 * torch.eye(4)
    shift, posterior = LowRank().condition(covariance, y).predict(*map(covary.covariance.Dense, (prior, cross)))
    close(shift, (cross @ matrix.inverse() @ y.unsqueeze(-1)).squeeze(-1))
    close(posterior.to_dense(), prior - cross @ matrix.inverse() @ cross.T)
    found, expected = (
        LowRank().log_density(covariance, y),
        oracles.log_density(matrix, y.expand(*shift.shape[:-1], 12)),
    )
    close(gradients(found, inputs), gradients(expected, inputs))


def test_the_dense_solver_keeps_what_is_not_safely_low_rank():
    root, noise = Root(torch.randn(8, 2)), Diagonal(torch.ones(8))
    uneven = [Diagonal(torch.tensor([small] + [1.0] * 7)) for small in (0, 1e-13)]
    others = [root, noise, root * -0.01 + noise, Root(torch.randn(8, 8)) + noise, root + torch.eye(8)]
    assert all(choose(covariance, None) == Cholesky() for covariance in [*others, *(root + d for d in uneven)])
    with pytest.raises(ValueError, match="low-rank terms"):
        LowRank().log_density(others[-1], torch.zeros(8))
    with pytest.raises(NotPSDError, match="positive noise"):
        LowRank().log_density(root, torch.zeros(8))


@pytest.mark.parametrize("batch", [(), (2,)])
@pytest.mark.parametrize("name", KERNELS)
def test_a_model_is_the_same_under_either_solver(name, batch):
    model, query = build(name, batch=batch), points(3, 1, 7)
    twin = dense_twin(model)
    assert choose(model.likelihood(model(*model.train_inputs)).lazy_covariance, None) == LowRank()
    close(*[gradients(loss(m), by_name(m)) for m in (model, twin)])
    close(prediction(model, query), prediction(twin, query))
    close(*[gradients(m(query).mean + m(query).variance, by_name(m)) for m in (model, twin)])


class Opaque(Exact):
    def forward(self, x):
        return covary.distributions.MultivariateNormal(self.mean_module(x), self.covar_module(x).to_dense())


class Coupled(Exact):
    def forward(self, x):
        return super().forward(x / x.max())


@pytest.mark.parametrize("kind", [Opaque, Coupled])
def test_a_forward_that_cannot_be_paired_is_still_right(kind):
    model, query = build("sgpr", kind=kind), 2 * points(7)
    close(
        prediction(model, query), prediction(dense_twin(build("sgpr", kind=kind if kind is Coupled else None)), query)
    )
    close(covary.freeze(model, variance=False)(query), model(query).mean)


@pytest.mark.parametrize("name", ["sgpr", "rff"])
def test_masking_targets_is_dropping_them_in_each_member(name):
    model, query = build(name), points(5)
    (x,), y = model.train_inputs, model.train_targets
    kept = torch.rand(2, 30) > 0.3
    masked = copy.deepcopy(model)
    masked.set_train_data(targets=y.where(kept, math.nan), strict=False)
    with settings.observation_nan_policy("mask"):
        value, (mean, variance, _) = loss(masked), prediction(masked, query)
    for member, rows in enumerate(kept):
        model.train().set_train_data(x[rows], y[rows], strict=False)
        close(value[member], loss(model))
        close((mean[member], variance[member]), prediction(model, query)[:2])


def test_gradients_at_test_points_are_the_dense_solver_s():
    model, query = build("sum").eval(), points(5).requires_grad_()
    close(*[gradients(m(query).mean + m(query).variance, [query]) for m in (model, dense_twin(model))])


def test_second_derivatives_are_the_dense_solver_s():
    def curvature(model):
        first = torch.autograd.grad(loss(model), by_name(model), create_graph=True)
        return torch.autograd.grad(sum(g.square().sum() for g in first), by_name(model))

    close(curvature(build("sgpr")), curvature(dense_twin(build("sgpr"))))


class Largest(TorchDispatchMode):
    entries = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        self.entries = max([self.entries, *(t.numel() for t in tree_leaves(result) if isinstance(t, torch.Tensor))])
        return result


@pytest.mark.parametrize("name", ["sgpr", "rff", "sum"])
def test_nothing_larger_than_points_by_features_is_formed(name):
    model = build(name, n=400)
    with Largest() as largest:
        loss(model).backward()
        model.likelihood(model.eval()(points(400))).variance.sum().backward()
    assert largest.entries < 400 * 12


# The kernels.


@pytest.mark.parametrize(("name", "correct"), [("sgpr", True), ("sgpr", False), ("rff", True)])
@pytest.mark.parametrize("batch", [(), (2,)])
def test_objective_gradients_predictions_and_state_dict_are_gpytorch_s(name, correct, batch):
    ours, theirs, query = build(name, batch=batch), build(name, batch=batch, gp=gpytorch), points(7)
    theirs.load_state_dict(ours.state_dict(), strict=True)
    ours.load_state_dict(scrambled(theirs).state_dict(), strict=True)
    with exactly(), settings.sgpr_diagonal_correction(correct), gpytorch.settings.sgpr_diagonal_correction(correct):
        close(gradients(loss(ours), by_name(ours)), gradients(loss(theirs, gpytorch), by_name(theirs)), 1e-7)
        close(prediction(ours, query), prediction(theirs, query), 1e-7)


def test_the_bound_under_known_noise_is_titsias_s():
    (x, y), z, noise = data(20), points(5), 0.1 + torch.rand(20)
    likelihood, base = covary.likelihoods.FixedNoiseGaussianLikelihood(noise), kernels.RBFKernel()
    model = Exact(x, y, kernels.InducingPointKernel(base, z, likelihood), likelihood)
    cross = oracles.kernel_matrix(base, x, z)
    q = cross @ oracles.kernel_matrix(base, z, z).inverse() @ cross.T
    close(20 * loss(model), oracles.log_density(q + noise.diag(), y) - 0.5 * ((1 - q.diag()) / noise).sum())
    (term,) = model.added_loss_terms()
    assert isinstance(term, covary.mlls.AddedLossTerm)
    close(term.loss(), -0.5 * ((1 - q.diag()) / noise).sum())
    assert not list(model.eval().added_loss_terms())


@pytest.mark.parametrize("name", ["sgpr", "rff", "own_points"])
def test_a_kernel_s_result_behaves_as_its_dense_matrix(name, small_blocks):
    kernel, x, v = build(name, batch=(2,)).covar_module.eval(), points(9), torch.randn(9, 2)
    lazy = kernel(x)
    matrix = lazy.to_dense()
    for operation in (lambda m: m[1, 2:7, :4], lambda m: m @ v, lambda m: m.mT.sum(0), lambda m: m.detach().float()):
        close(operation(lazy).to_dense(), operation(matrix), 1e-6)
    close(kernel(x, diag=True), matrix.diagonal(dim1=-2, dim2=-1))
    close(kernel(x[:4], x[4:]).to_dense(), matrix[:, :4, 4:])
    close(kernel[1](x).to_dense(), matrix[1])


def test_frequencies_are_drawn_at_the_first_call_as_in_gpytorch_and_load_before_it():
    x, found = points(5), []
    for gp in (covary, gpytorch):
        torch.manual_seed(2)
        kernel = gp.kernels.RFFKernel(4)
        found.append(kernel(x).to_dense())
    fresh = kernels.RFFKernel(4)
    fresh.load_state_dict(kernel.state_dict(), strict=True)
    close(found, [fresh(x).to_dense()] * 2)


def test_the_wrong_number_of_features_is_named():
    for name, message in (("sgpr", "inducing points have shape"), ("rff", "drew its frequencies for 4")):
        kernel = kernels.RFFKernel(3, D) if name == "rff" else build(name).covar_module
        with pytest.raises(ShapeError, match=message):
            kernel(torch.rand(5, 2))


def test_nothing_is_stale_and_copies_are_independent():
    model, query = build("sgpr"), points(5)
    loss(model).backward()
    copies = [copy.deepcopy(model), pickle.loads(pickle.dumps(model))]
    before, frozen = prediction(model, query), covary.freeze(model)
    with settings.sgpr_diagonal_correction(False):
        close(prediction(model, query), prediction(dense_twin(model), query))
        assert (model(query).variance < before[1]).all()
        close(frozen(query.expand(1, 5, D))[1][0], before[1])
    model.covar_module.inducing_points.data += 0.2
    close(prediction(model, query), prediction(dense_twin(model), query))
    assert not torch.allclose(model(query).mean, before[0])
    for other in copies:
        assert other.covar_module.likelihood is other.likelihood
        close(prediction(other, query), before)


def test_a_fantasy_model_equals_conditioning_on_everything():
    model, (x, y), query = build("sgpr").eval(), data(4), points(5)
    fantasy = model.get_fantasy_model(x, y)
    model.set_train_data(torch.cat([model.train_inputs[0], x]), torch.cat([model.train_targets, y]), strict=False)
    close(prediction(fantasy, query), prediction(dense_twin(model), query))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_singular_kzz_gives_the_exact_gp_in_either_dtype(dtype):
    model, query = crowded(), torch.rand(80, 1)
    exact = Exact(*model.train_inputs, model.train_targets, model.covar_module.base_kernel, model.likelihood)
    value, expected = loss(exact), prediction(exact, query)[:2]
    close(covary.freeze(model, dtype=torch.float32)(query.float()), expected, 1e-4)
    tolerance = 1e-4 if dtype == torch.float32 else 1e-7
    close(loss(model.to(dtype).train()), value, tolerance)
    close(prediction(model, query.to(dtype))[:2], expected, tolerance)
    assert model.prediction_strategy.route.name == "PAIRED"


@pytest.mark.parametrize("name", ["sgpr", "rff"])
def test_fit_finds_the_noise_of_unscaled_data_and_the_result_exports(name, float32, tmp_path):
    x, likelihood = 100 * torch.rand(300, 1), covary.likelihoods.GaussianLikelihood()
    kernel = kernels.ScaleKernel(kernels.RFFKernel(15) if name == "rff" else kernels.RBFKernel())
    kernel = kernel if name == "rff" else kernels.InducingPointKernel(kernel, x[:12], likelihood)
    model = Exact(x, 50 * torch.sin(x[:, 0] / 15) + 5 * torch.randn(300), kernel, likelihood)
    covary.fit(model, max_iterations=40)
    assert 18 < likelihood.noise.item() < 32
    assert covary.export(model, tmp_path / "model.pt").max_error < 1e-2


@pytest.mark.parametrize(
    "route", [by_trace, by_export, by_legacy_onnx, pytest.param(by_dynamo_onnx, marks=pytest.mark.slow)]
)
def test_a_wrapper_is_captured_without_a_factorisation(route):
    model = crowded(60)
    model.covar_module += kernels.RFFKernel(3)
    wrapper, example = Moments(model.eval()), (torch.rand(5, 1),)
    wrapper(*example)
    captured = route(wrapper, example)
    assert not any(word in str(getattr(captured, "code", "")) for word in ("cholesky", "solve"))
    for query in (torch.rand(1, 1), torch.rand(70, 1)):
        close(captured(query), wrapper(query), 1e-9)


@pytest.mark.parametrize(("batch", "rank", "alike"), [((), 0, True), ((), 2, False), ((2,), 0, False)])
def test_several_tasks_keep_the_low_rank(batch, rank, alike):
    model, query = over_tasks(batch=batch, rank=rank), points(2, 1, 4)
    model = model if alike else scrambled(model)
    dense, weights = dense_twin(model), 1 + torch.rand(batch)
    close(gradients(weights * loss(model), by_name(model)), gradients(weights * loss(dense), by_name(dense)))

    def curvature(model):
        slopes = torch.autograd.grad(loss(model).sum(), by_name(model), create_graph=True, materialize_grads=True)
        return gradients(sum(slope.square().sum() for slope in slopes), by_name(model))

    close(curvature(model), curvature(dense))
    close(prediction(model, query), prediction(dense, query))
    assert not model.prediction_strategy.conditional.traits.needs_points
    new = points(2), torch.randn(2, 3)
    close(prediction(model.get_fantasy_model(*new), query), prediction(dense.get_fantasy_model(*new), query))


@pytest.mark.parametrize("options", [{"batch": (2,)}, pytest.param({"rank": 2}, marks=pytest.mark.slow)])
def test_several_tasks_over_a_low_rank_conform(options):
    covary.testing.check_model(scrambled(over_tasks(**options)))


def test_each_task_pays_the_trace_term():
    model = scrambled(over_tasks())
    (x,), kernel = model.train_inputs, model.covar_module.data_covar_module
    z, base, tasks = kernel.inducing_points, kernel.base_kernel, model.covar_module.task_covar_module.covar_matrix
    cross, noise = oracles.kernel_matrix(base, x, z), model.likelihood.task_noises + model.likelihood.noise
    nystrom = cross @ torch.linalg.solve(oracles.kernel_matrix(base, z, z), cross.T)
    gram = torch.kron(nystrom, tasks.to_dense()) + torch.diag(noise.repeat(20))
    trace = (oracles.kernel_matrix(base, x, x) - nystrom).trace() * (tasks.diagonal() / noise).sum()
    close(loss(model), (oracles.log_density(gram, model.train_targets.flatten()) - trace / 2) / 60)


def test_samples_at_many_points_have_the_right_covariance_without_forming_it():
    likelihood = covary.likelihoods.GaussianLikelihood()
    posterior = Exact(*data(30), sgpr(kernels, likelihood), likelihood).eval()(points(1100))
    with _LargestTensor() as largest:
        samples = posterior.sample([500])
    assert largest.entries < 1100**2
    close((samples.var(0) / posterior.variance).mean(), torch.tensor(1.0), 0.05)
    close(samples[:, :5].T.cov(), posterior[:5].covariance_matrix, 0.1)
    close(samples.mean(0), posterior.mean, 0.2)


def test_independent_tasks_each_pay_their_own_trace_term():
    class Tasks(Exact):
        def forward(self, x):
            return covary.distributions.MultitaskMultivariateNormal.from_batch_mvn(super().forward(x))

    (x, y), two = data(20), torch.Size([2])
    joint = scrambled(covary.likelihoods.MultitaskGaussianLikelihood(2))
    apart = covary.likelihoods.GaussianLikelihood(batch_shape=two)
    apart.noise = (joint.task_noises + joint.noise).unsqueeze(-1)
    base, z = scrambled(kernels.RBFKernel(batch_shape=two)), points(5)
    tasks = Tasks(x, torch.stack([y, -y], -1), kernels.InducingPointKernel(base, z, joint), joint, two)
    batch = Exact(x, torch.stack([y, -y]), kernels.InducingPointKernel(base, z, apart), apart, two)
    close(loss(tasks), loss(batch).mean())
    close([moment.T for moment in Moments(tasks.eval())(z + 0.1)], list(Moments(batch.eval())(z + 0.1)))
    assert not tasks.prediction_strategy.conditional.traits.needs_points  # it was solved at low rank
    close(torch.jit.trace(Moments(tasks), z[:2], check_trace=False)(z), Moments(tasks)(z))


@pytest.mark.parametrize("terms", [pytest.param(1, marks=pytest.mark.slow), 2])
def test_a_sparse_model_of_tasks_with_missing_targets_keeps_no_training_row(terms, tmp_path):
    noise, kernels = covary.likelihoods.MultitaskGaussianLikelihood(2), covary.kernels
    sparse = [kernels.InducingPointKernel(kernels.RBFKernel(), torch.rand(3, 2), noise) for _ in range(terms)]

    class Tasks(Exact):
        def forward(self, x):
            return covary.distributions.MultitaskMultivariateNormal(0 * x, self.covar_module(x))

    x, y, query = torch.rand(40, 2), torch.randn(40, 2), torch.rand(4, 2)
    y[3, 0] = y[7, 1] = torch.nan
    model = Tasks(x, y, kernels.ScaleKernel(kernels.LCMKernel(sparse, 2)), noise).eval()
    with covary.settings.observation_nan_policy("mask"):
        found, frozen = model(query), covary.freeze(model)
        covary.export(model, tmp_path / "tasks.onnx")
        model.solver = covary.solvers.Cholesky()
        expected = model(query)
    close((found.mean, found.covariance_matrix), (expected.mean, expected.covariance_matrix))
    close(frozen(query), (expected.mean, expected.variance))
    assert max(tensor.numel() for tensor in frozen.buffers()) <= (6 * terms) ** 2
    assert not any(row.numpy().tobytes() in (tmp_path / "tasks.onnx").read_bytes() for row in x)
