"""`from_gpytorch`, against the source's own predictions at other points than the built-in check uses."""

import copy
import gc
import pickle
import re
import types

import gpytorch
import pytest
import torch
from botorch.models import ModelListGP, MultiTaskGP, SingleTaskGP
from botorch.models.gpytorch import GPyTorchModel
from botorch.models.transforms import Log, Normalize, Warp
from botorch.models.transforms.outcome import StratifiedStandardize
from gpytorch import kernels, likelihoods, priors, variational
from support import builders, deep_models, strategies
from support import written_for_gpytorch as theirs
from torch.testing import assert_close

import covary
from covary.errors import ConversionError, OutOfBoundsError

pytestmark = pytest.mark.filterwarnings("ignore:::gpytorch", "ignore:::botorch", "ignore:::linear_operator")


def data(n=20, d=2):
    x = torch.rand(n, d)
    return x, torch.sin(4 * x[:, 0]) + 0.1 * torch.randn(n)


def stirred(model):
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(0.1 * torch.rand_like(parameter))
    return model


def assert_same(found, expected, tolerance=1e-8):
    assert_close(found.mean, expected.mean, atol=tolerance, rtol=tolerance)
    assert_close(found.variance, expected.variance, atol=tolerance, rtol=tolerance)


def assert_converts(source, *x, tolerance=1e-8, **options):
    model = covary.from_gpytorch(source, **options)
    assert model.state_dict().keys() == source.state_dict().keys() and not foreign_objects(model)
    with builders.exactly(), torch.no_grad():
        torch.manual_seed(5)
        expected = source.eval()(*x)
        torch.manual_seed(5)
        assert_same(copy.deepcopy(model).eval()(*x), expected, tolerance)
    return model


def foreign_objects(root):
    """Whatever of the other libraries' can be reached, short of going through a Python module."""
    seen, pending, found = set(), [root], []
    while pending:
        item = pending.pop()
        if id(item) in seen or isinstance(item, types.ModuleType) or (type(item) is dict and "__loader__" in item):
            continue
        seen.add(id(item))
        home = str((item if isinstance(item, type | types.FunctionType) else type(item)).__module__).split(".")[0]
        if home in ("gpytorch", "botorch", "linear_operator"):
            found.append(item)
        elif not (isinstance(item, type) and home in ("covary", "torch", "builtins", "abc")):
            pending += gc.get_referents(item)
    return found


@pytest.mark.parametrize("name", ["every_builtin", "batch", "fixed_noise", "hadamard", "deep", "kronecker", "opaque"])
def test_exact_models_convert(name):
    assert_converts(builders.family(name, 15, gpytorch), *builders.queries(name, 6))


@pytest.mark.parametrize("build", [theirs.Plain, theirs.Aliased, theirs.Local, theirs.Mixed, theirs.closed])
def test_user_code_is_rebound_however_it_names_gpytorch(build):
    source = stirred(build(*data()))
    built, objective = list(theirs.BUILT), builders.loss(source, gpytorch)
    model = covary.from_gpytorch(source)
    assert built == theirs.BUILT and isinstance(model, covary.models.ExactGP)
    assert_close(
        builders.gradients(builders.loss(model), model.parameters()), builders.gradients(objective, source.parameters())
    )
    assert_converts(source, torch.rand(5, 2))


def test_a_helper_in_another_module_is_rebound():
    class Model(theirs.Plain):
        def forward(self, x):
            return theirs.normal(self.mean_module(x), self.covar_module(x))

    assert_converts(Model(*data()), torch.rand(5, 2))


def test_sharing_dtype_modes_and_frozen_parameters_carry_over():
    source = theirs.closed(*data()).float().eval()
    source.likelihood.train()
    source.net.bias.requires_grad_(False)
    model = covary.from_gpytorch(source)
    assert model.again is model.covar_module and model.mean_module.slope is model.likelihood.raw_noise
    assert [m.training for m in (model, model.net, model.likelihood)] == [False, False, True]
    for ours, original in zip(model.parameters(), source.parameters(), strict=True):
        assert (ours.dtype, ours.requires_grad) == (torch.float32, original.requires_grad)
        assert torch.equal(ours, original) and ours.data_ptr() != original.data_ptr()


def test_the_library_s_priors_keep_their_targets():
    gamma = priors.GammaPrior(2.0, 2.0)
    periodic = kernels.PeriodicKernel(period_length_prior=priors.UniformPrior(0.0, 3.0), lengthscale_prior=gamma)
    kernel = kernels.ScaleKernel(periodic, outputscale_prior=priors.LogNormalPrior(0.0, 1.0))
    source = theirs.Plain(*data(), kernel, likelihoods.GaussianLikelihood(noise_prior=priors.HalfCauchyPrior(1.0)))
    model = covary.from_gpytorch(source)  # where all four values are alike
    source.load_state_dict(stirred(model).state_dict())
    assert_close(builders.loss(model), builders.loss(source, gpytorch))


def test_the_result_trains_pickles_and_has_fantasies():
    source, x = theirs.Aliased(*data()), torch.rand(4, 2)
    with pytest.raises(TypeError, match="from_gpytorch"):
        covary.fit(source)
    model = covary.from_gpytorch(source)
    before = builders.loss(model).item()
    assert covary.fit(model, max_iterations=5).objective > before
    assert_same(pickle.loads(pickle.dumps(model))(x), model(x))
    assert len(model.get_fantasy_model(x, x[:, 0]).train_targets) == 24


@pytest.mark.parametrize("count", [6, 30])
def test_sgpr_converts_even_with_dependent_inducing_points(count):
    (x, y), likelihood = data(40), likelihoods.GaussianLikelihood()
    kernel = kernels.InducingPointKernel(kernels.RBFKernel(), x[:count].clone(), likelihood)
    source = theirs.Plain(x, y, kernel, likelihood)
    model = assert_converts(source, torch.rand(5, 2), tolerance=1e-8 if count == 6 else 1e-6)
    assert model.covar_module.likelihood is model.likelihood


@pytest.mark.parametrize("grid", [{"num_dims": 2}, {"grid_bounds": [(-0.5, 1.5), (-1, 2)]}])
def test_ski_converts_with_its_axes_as_gpytorch_took_them(grid):
    x, y = data()
    source = stirred(theirs.Plain(x, y, kernels.GridInterpolationKernel(kernels.RBFKernel(ard_num_dims=2), 10, **grid)))
    # GPyTorch's nodes are float32, and it lays a dynamic grid over the test points, so these span the data.
    assert_converts(source, torch.stack([x.amin(0), x.mean(0), x.amax(0)]), tolerance=1e-6)


@pytest.mark.parametrize("name", ["plain", "unwhitened", "orthogonal", "decoupled kernels"])
def test_variational_strategies_convert(name):
    source = strategies.Theirs(torch.rand(8, 2), *strategies.STRATEGIES[name])
    source(torch.rand(3, 2))
    assert_converts(stirred(source), torch.rand(5, 2))


def test_multitask_variational_models_and_deep_gps_convert():
    lmc = theirs.Variational(torch.rand(5, 3), lambda base: variational.LMCVariationalStrategy(base, 3, 2), (2,))
    for source in (lmc, deep_models.deep(gpytorch, skip=True), deep_models.deep(gpytorch, dspp=True, tasks=2)):
        source(torch.rand(4, 3))
        assert_converts(stirred(source), torch.rand(5, 3))


def test_a_network_that_ends_in_a_gp_converts_given_an_example():
    source, images = theirs.Network(), torch.randn(12, 2, 2)
    source(images)
    with pytest.raises(ConversionError, match=r"model \(Network\).*\n.*example=x"):
        covary.from_gpytorch(source)
    assert_converts(stirred(source), torch.randn(3, 2, 2), example=images)


def test_a_list_converts_and_freezes():
    source, x = gpytorch.models.IndependentModelList(theirs.Plain(*data()), theirs.Local(*data(9))), torch.rand(4, 2)
    _, variance = covary.freeze(source, likelihood=source.likelihood)(x)
    assert_close(variance, torch.stack([each.variance for each in source.likelihood(*source.eval()(x, x))], -1))


@pytest.mark.parametrize("kind", [theirs.Counts, likelihoods.StudentTLikelihood, likelihoods.BernoulliLikelihood])
def test_a_likelihood_converts_on_its_own(kind):
    source, f = stirred(kind()), torch.randn(5)
    assert_same(covary.from_gpytorch(source)(f), source(f))


def test_freeze_and_export_take_gpytorch_models_and_likelihoods(tmp_path):
    source, x = stirred(theirs.Local(*data())).eval(), torch.rand(7, 2)
    covary.export(source, tmp_path / "gp.pt", likelihood=source.likelihood)
    expected = source.likelihood(source(x))
    assert_close(torch.jit.load(tmp_path / "gp.pt")(x), (expected.mean, expected.variance))
    source, likelihood = theirs.Variational(torch.rand(5, 2)), likelihoods.BernoulliLikelihood()
    source(x)
    assert_close(covary.freeze(stirred(source), likelihood=likelihood)(x)[0], likelihood(source.eval()(x)).mean)


# BoTorch.


def botorch_model(name):
    x = 3 + 5 * torch.rand(12, 2)
    y = torch.stack([100 + 30 * x.sum(-1).sin(), 0.1 * x[:, 0]], -1)
    one, box = y[:, :1], Normalize(2)

    def tasks(*numbers):
        return torch.cat([x, torch.tensor(numbers).repeat(4)[:, None]], -1)

    by_task = StratifiedStandardize(-1, torch.tensor([0, 1, 3]))
    source = {
        "single": lambda: SingleTaskGP(x, one, input_transform=box),
        "known noise": lambda: SingleTaskGP(x, one, 0.01 * one),
        "outputs": lambda: SingleTaskGP(x, y, input_transform=box),
        "batch": lambda: SingleTaskGP(*[torch.stack([t, 1.3 * t, t + 1]) for t in (x, y, 0.01 * y)]),
        "tasks": lambda: MultiTaskGP(tasks(0, 1, 2), one, -1, input_transform=Normalize(3, indices=[0, 1])),
        "strata": lambda: MultiTaskGP(tasks(0, 1, 3), one, -1, 0.01 * one, outcome_transform=by_task),
        "list": lambda: ModelListGP(SingleTaskGP(x, one, input_transform=box), SingleTaskGP(x[:7], y[:7, 1:])),
    }[name]()
    points = 3 + 5 * torch.rand(4, 2)
    with_tasks = torch.cat([points, torch.tensor([[0], [1], [1], [0]])], -1)
    return stirred(source), {"tasks": [with_tasks, points], "strata": [with_tasks]}.get(name, [points])


@pytest.mark.parametrize("name", ["single", "known noise", "outputs", "batch", "tasks", "strata", "list"])
@pytest.mark.sweep
def test_botorch_models_take_raw_inputs_and_give_the_posterior(name):
    source, queries = botorch_model(name)
    model = covary.from_gpytorch(source).eval()
    assert not foreign_objects(model) and not re.search(rb"(?<![.\w])botorch\.", pickle.dumps(model))
    for x in queries:
        assert_same(model(x), source.posterior(x).distribution)
        assert_same(model.likelihood(model(x), x), source.posterior(x, observation_noise=True).distribution)
    x = queries[0]
    mean, variance = covary.freeze(source, likelihood=source.likelihood)(x)
    expected = source.posterior(x, observation_noise=True).distribution
    assert_close((mean, variance), (expected.mean, expected.variance))


@pytest.mark.parametrize("name", ["tasks", "batch"])
def test_a_botorch_model_trains_on_by_the_same_gradient(name):
    source, _ = botorch_model(name)
    model = covary.from_gpytorch(source)

    def gradients(gp, library):
        inputs = gp.train_inputs
        value = library.ExactMarginalLogLikelihood(gp.likelihood, gp)(gp(*inputs), gp.train_targets, *inputs)
        value.mean().backward()
        return {name: parameter.grad for name, parameter in gp.named_parameters()}

    assert_close(gradients(model, covary), gradients(source, gpytorch))
    covary.fit(model, max_iterations=3)


def test_a_botorch_model_exports(tmp_path):
    source, (x, _) = botorch_model("tasks")
    covary.export(source, tmp_path / "gp.pt")
    expected = source.posterior(x).distribution
    assert_close(torch.jit.load(tmp_path / "gp.pt")(x), (expected.mean, expected.variance))


def test_an_unknown_task_is_named():
    with pytest.raises(OutOfBoundsError, match=r"tasks \[0, 1, 3\]"):
        covary.from_gpytorch(botorch_model("strata")[0]).eval()(torch.tensor([[4.0, 4.0, 2.0]]))


def test_botorch_s_mixin_is_dropped():
    class Model(theirs.Plain, GPyTorchModel):
        _num_outputs = 1

    assert_converts(Model(*data()), torch.rand(3, 2))


@pytest.mark.parametrize("training", [True, False])
def test_the_source_is_left_untouched(training):
    source, (x,) = botorch_model("single")
    source.posterior(x)
    source.train(training)
    lazy = theirs.Variational(torch.rand(5, 2))  # which its first call would initialise

    def state():
        modules = [*source.modules(), *lazy.modules()]
        attributes = [{name: id(value) for name, value in vars(module).items()} for module in modules]
        tensors = [*source.state_dict().values(), *lazy.state_dict().values(), *source.train_inputs]
        names = {name: id(value) for name, value in vars(theirs).items()}
        settings = gpytorch.settings.max_cholesky_size.value(), gpytorch.settings.fast_computations.solves.on()
        return attributes, [t.tolist() for t in (*tensors, torch.get_rng_state())], names, settings

    before = state()
    covary.from_gpytorch(source), covary.from_gpytorch(lazy)
    assert state() == before


# Refusals.


class TwoFaced(kernels.RBFKernel):
    def forward(self, x1, x2, **params):
        return super().forward(x1, x2, **params) * (1 + 1e-6 * hasattr(self, "_strict_init"))


class Inside(theirs.Plain):
    def forward(self, x):
        assert gpytorch.models.exact_prediction_strategies.SGPRPredictionStrategy
        return super().forward(x)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda x, y: theirs.Plain(x, y, kernels.PiecewisePolynomialKernel(2)), r"covar_module \(Piecew.*coefficient"),
        (lambda x, y: theirs.Plain(x, y, kernels.ScaleKernel(TwoFaced())), r"base_kernel \(TwoFaced\).*differs"),
        (Inside, r"model \(Inside\).*SGPRPredictionStrategy"),
        (lambda x, y: SingleTaskGP(x, y[:, None].exp(), outcome_transform=Log()), r"model.outcome_transform \(Log\)"),
        (lambda x, y: SingleTaskGP(x, y[:, None], input_transform=Warp(2, [0])), r"model.input_transform \(Warp\)"),
    ],
)
def test_what_cannot_be_converted_is_refused_by_name(build, message):
    with pytest.raises(ConversionError, match=message):
        covary.from_gpytorch(build(*data()))


@pytest.mark.parametrize("in_a_list", [False, True])
def test_a_multitask_botorch_model_is_shipped_without_its_task_column(in_a_list, tmp_path):
    x, points = torch.cat([torch.rand(12, 2), torch.arange(12)[:, None] % 2], -1), torch.rand(4, 2)
    source = stirred(MultiTaskGP(x, x.sum(-1, keepdim=True).sin(), -1))
    expected = source.posterior(points, observation_noise=True)
    covary.export(
        source, tmp_path / "gp.pt", likelihood=source.likelihood, example=[points] if in_a_list else points[:1]
    )
    for predictor in (covary.freeze(source, likelihood=source.likelihood), torch.jit.load(tmp_path / "gp.pt")):
        assert_close(predictor(points), (expected.mean, expected.variance))


def test_gpytorch_s_float32_sums_do_not_fail_the_check(float32):
    source = theirs.Plain(*data())
    source.covar_module = kernels.NewtonGirardAdditiveKernel(kernels.RBFKernel(ard_num_dims=2), 2)
    source.likelihood.noise = 0.01
    assert_converts(stirred(source), torch.rand(5, 2), tolerance=1e-3)


def test_a_point_in_a_dynamic_grid_s_last_cell_does_not_fail_the_check():
    class Clamped(theirs.Plain):
        def forward(self, x):
            return super().forward(x.clamp(-0.2, 1.2))

    x = torch.linspace(0, 1, 20).unsqueeze(-1)
    source = Clamped(x, x[:, 0].sin(), kernels.GridInterpolationKernel(kernels.RBFKernel(), 16, num_dims=1))
    assert_converts(source, x[[0, 7, -1]], tolerance=1e-5)
