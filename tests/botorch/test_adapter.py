"""The BoTorch adapter, against BoTorch's own models at equal hyperparameters."""

import copy
import math
import pickle
import subprocess
import sys
from functools import partial
from operator import attrgetter

import gpytorch
import onnxruntime
import pytest
import torch
from botorch import acquisition
from botorch.acquisition.active_learning import qNegIntegratedPosteriorVariance
from botorch.acquisition.input_constructors import get_acqf_input_constructor
from botorch.acquisition.joint_entropy_search import qJointEntropySearch
from botorch.acquisition.multi_objective import qLogNoisyExpectedHypervolumeImprovement
from botorch.acquisition.objective import LinearMCObjective, ScalarizedPosteriorTransform
from botorch.acquisition.thompson_sampling import PathwiseThompsonSampling
from botorch.fit import fit_gpytorch_mll
from botorch.generation import MaxPosteriorSampling
from botorch.models import ModelListGP, SingleTaskGP
from botorch.models.approximate_gp import ApproximateGPyTorchModel
from botorch.models.fully_bayesian import SaasFullyBayesianSingleTaskGP
from botorch.models.gpytorch import GPyTorchModel
from botorch.models.model import FantasizeMixin
from botorch.models.transforms import Log, Normalize, Standardize
from botorch.models.transforms.input import Warp
from botorch.optim import optimize_acqf
from botorch.sampling import SobolQMCNormalSampler
from botorch.sampling.pathwise import get_matheron_path_model
from botorch.sampling.pathwise.utils import get_train_inputs, get_train_targets
from support.builders import exactly
from support.second_device import second_device

import covary
from covary.botorch import SaasSurrogate, StandardSurrogate, as_model, shortcut
from covary.errors import ConversionError, ExportError, GPInputWarning, NanError, ShapeError

pytestmark = pytest.mark.filterwarnings("ignore::botorch.exceptions.BotorchWarning")
D = 3


@pytest.fixture(autouse=True)
def no_compiler(monkeypatch):
    """BoTorch would spend over a minute compiling its hypervolume kernel."""
    monkeypatch.setattr("botorch.acquisition.multi_objective.logei._load_attempted", True)


def data(outputs=1, n=12):
    x = torch.rand(n, D, generator=torch.Generator().manual_seed(1))
    return x, 3 + 2 * torch.stack([torch.sin(4 * x[:, i] + x[:, i + 1]) for i in range(outputs)], -1)


def shaken(model):
    for parameter in model.parameters():
        parameter.data *= 1 + torch.rand_like(parameter)
        parameter.data += 0.05 * torch.rand_like(parameter)
    return model


def standard(outputs=1, known=False, stretch=1, **transforms):
    x, y = data(outputs)
    given = stretch * x, y, 0.05 + 0.1 * torch.rand_like(y) if known else None
    theirs, ours = shaken(SingleTaskGP(*given, **copy.deepcopy(transforms))), StandardSurrogate(*given, **transforms)
    ours.model.load_state_dict({k: v for k, v in theirs.state_dict().items() if "_transform." not in k})
    return ours, theirs.eval()


def listed():
    (x, y), pairs = data(2), []
    transform = Standardize(2)
    for column, targets in zip(y.T, transform(y)[0].T, strict=True):
        theirs, ours = shaken(SingleTaskGP(x, column[:, None])), StandardSurrogate(x, targets[:, None], None, None)
        ours.model.load_state_dict({k: v for k, v in theirs.state_dict().items() if "_transform." not in k})
        pairs.append((ours.model, theirs))
    ours, theirs = zip(*pairs, strict=True)
    return as_model(covary.models.IndependentModelList(*ours), outcome_transform=transform), ModelListGP(*theirs)


def exact(gp, kind, *mixins):
    x, y = data(1 if kind == "sum" else 2)
    k, batch = gp.kernels, torch.Size([2] * (kind == "independent"))

    class Model(gp.models.ExactGP, *mixins):
        _num_outputs, _supports_cache_root = y.shape[-1], kind == "sum"

        def __init__(self):
            noise = gp.likelihoods.GaussianLikelihood if kind == "sum" else gp.likelihoods.MultitaskGaussianLikelihood
            super().__init__(x, y.squeeze(-1) - 3, noise() if kind == "sum" else noise(num_tasks=2))
            self.mean_module = gp.means.ConstantMean(batch_shape=batch)
            self.covar_module = k.ScaleKernel(k.MaternKernel(ard_num_dims=D, batch_shape=batch), batch_shape=batch)
            if kind == "sum":
                self.covar_module += k.LinearKernel()
            if kind == "multitask":
                self.mean_module = gp.means.MultitaskMean(self.mean_module, 2)
                self.covar_module = k.MultitaskKernel(self.covar_module, 2)

        def forward(self, x):
            normals, moments = gp.distributions, (self.mean_module(x), self.covar_module(x))
            if kind == "independent":
                return normals.MultitaskMultivariateNormal.from_batch_mvn(normals.MultivariateNormal(*moments))
            return (normals.MultivariateNormal if kind == "sum" else normals.MultitaskMultivariateNormal)(*moments)

    return Model()


def written(kind):
    ours, theirs = exact(covary, kind), shaken(exact(gpytorch, kind, GPyTorchModel, FantasizeMixin))
    ours.load_state_dict(theirs.state_dict())
    return as_model(ours), theirs.eval()


def variational():
    def build(gp):
        class Model(gp.models.ApproximateGP):
            def __init__(self):
                q = gp.variational.CholeskyVariationalDistribution(6)
                super().__init__(gp.variational.VariationalStrategy(self, data()[0][:6], q))
                self.mean_module, self.covar_module = gp.means.ConstantMean(), gp.kernels.MaternKernel()

            def forward(self, x):
                return gp.distributions.MultivariateNormal(self.mean_module(x), self.covar_module(x))

        return Model()

    ours, theirs = build(covary), build(gpytorch)
    theirs(data()[0])
    ours.load_state_dict(shaken(theirs).state_dict())
    return as_model(ours, likelihood=covary.likelihoods.GaussianLikelihood()), ApproximateGPyTorchModel(theirs).eval()


def sampled():
    x, y = data()
    theirs, ours = SaasFullyBayesianSingleTaskGP(x, y, outcome_transform=Standardize(1)), SaasSurrogate(x, y)
    draws = {"mean": torch.randn(4), "outputscale": 1 + torch.rand(4), "lengthscale": 0.3 + torch.rand(4, D)}
    theirs.load_mcmc_samples(draws | {"noise": 0.01 + 0.1 * torch.rand(4)})
    ours.model._covary_load_draws(
        {
            "mean_module.raw_constant": draws["mean"],
            "covar_module.raw_outputscale": draws["outputscale"].log(),
            "covar_module.base_kernel.log_tau2": torch.zeros(4, 1, 1),
            "covar_module.base_kernel.log_rho": -2 * draws["lengthscale"].log().unsqueeze(1),
            "likelihood.noise_covar.raw_noise": (theirs.likelihood.noise.detach() - 1e-4).log(),
        }
    )
    return ours, theirs.eval()


PAIRS = {
    "standard": standard,
    "known noise": lambda: standard(known=True),
    "normalised": lambda: standard(stretch=1.5, input_transform=Normalize(D)),
    "two outputs": lambda: standard(2),
    "two outputs, known noise": lambda: standard(2, known=True),
    "sum of kernels": lambda: written("sum"),
    "multitask": lambda: written("multitask"),
    "list": listed,
    "variational": variational,
    "sampled": sampled,
}


def sampler(count=16):
    return SobolQMCNormalSampler(torch.Size([count]), seed=3)


def acquisitions(model):
    """Each one's name, the number of points that it takes, and how to make it."""
    x, many = data()[0], model.num_outputs > 1
    weights = torch.tensor([0.7, -0.4])
    scalar = {"posterior_transform": ScalarizedPosteriorTransform(weights)} if many else {}
    objective = {"objective": LinearMCObjective(weights)} if many else {}
    yield "LogEI", 1, lambda: acquisition.LogExpectedImprovement(model, 1.0, **scalar)
    yield "qLogEI", 2, lambda: acquisition.qLogExpectedImprovement(model, 1.0, sampler(), **scalar)
    for root in (None, False):
        options = {"sampler": sampler(), "cache_root": root, "prune_baseline": False}
        yield "qLogNEI", 2, lambda o=options: acquisition.qLogNoisyExpectedImprovement(model, x, **o, **objective)
        if many:
            yield "qLogNEHVI", 2, lambda o=options: qLogNoisyExpectedHypervolumeImprovement(model, [-3, -3], x[:4], **o)


def value_and_gradient(function, x):
    x = x.clone().requires_grad_()
    value = function(x)
    return value, torch.autograd.grad(value.sum(), x)[0]


def assert_same(ours, theirs, name=""):
    torch.testing.assert_close(ours, theirs, rtol=1e-6, atol=1e-6, msg=lambda text: f"{name}: {text}")


def moments(posterior):
    return posterior.mean, posterior.variance, posterior.distribution.covariance_matrix


@pytest.mark.parametrize("kind", PAIRS)
def test_acquisition_values_and_gradients_are_botorch_s(kind):
    ours, theirs = PAIRS[kind]()
    assert (ours.num_outputs, ours.batch_shape) == (theirs.num_outputs, () if kind != "sampled" else (4,))
    for (name, q, first), (_, _, second) in zip(acquisitions(ours), acquisitions(theirs), strict=True):
        x, our, their = torch.rand(3, q, D), first(), second()
        assert getattr(our, "_cache_root", None) == getattr(their, "_cache_root", None) or kind == "variational"
        assert_same(value_and_gradient(our, x), value_and_gradient(their, x), name)


@pytest.mark.parametrize("kind", PAIRS)
def test_posteriors_are_botorch_s_for_few_points_and_for_many(kind):
    ours, theirs = PAIRS[kind]()
    for shape, noise in (((2, 3), True), ((70,), False), ((2, 70), True)):
        x = torch.rand(*shape, D)
        with exactly():
            our, their = (model.posterior(x, observation_noise=noise) for model in (ours, theirs))
            assert type(our) is type(their)
            assert_same(moments(our), moments(their))
            assert_same(sampler(2)(our), sampler(2)(their))
    chosen = []
    for model in (ours, theirs):
        torch.manual_seed(0)
        objective = LinearMCObjective(torch.ones(model.num_outputs))
        chosen.append(MaxPosteriorSampling(model, objective)(x[0], 3) if kind != "sampled" else None)
    assert_same(*chosen)


@pytest.mark.parametrize("kind", ["standard", "known noise", "normalised", "two outputs", "sum of kernels", "list"])
def test_the_knowledge_gradient_is_botorch_s(kind):
    x, found = torch.rand(2, 2 + 4, D), []
    for model in PAIRS[kind]():
        scalar = ScalarizedPosteriorTransform(torch.ones(2)) if model.num_outputs > 1 else None
        function = acquisition.qKnowledgeGradient(model, 4, sampler(4), posterior_transform=scalar)
        found.append(value_and_gradient(function, x))
    assert_same(*found)


@pytest.mark.parametrize("kind", ["multitask", "independent", "variational", "sampled", "two outputs, known noise"])
def test_fantasies_follow_the_conditioning_formula_and_have_right_gradients(kind):
    model = (PAIRS.get(kind) or (lambda: written(kind)))()[0]
    new, x, outputs = torch.rand(2, D), torch.rand(3, D), model.num_outputs
    y = 3 + torch.randn(2, outputs)

    def by_point(posterior):
        size, covariance = posterior.mean.shape[-2:].numel(), posterior.distribution.covariance_matrix
        order = torch.arange(size)
        order = order if getattr(posterior.distribution, "_interleaved", True) else order.view(outputs, -1).T.flatten()
        return posterior.mean.flatten(-2)[..., None], covariance[..., order, :][..., order]

    (mean, joint), k = by_point(model.posterior(torch.cat([new, x]))), 2 * outputs
    gain = joint[..., k:, :k] @ by_point(model.posterior(new, observation_noise=True))[1].inverse()
    expected = (
        mean[..., k:, :] + gain @ (y.view(-1, 1) - mean[..., :k, :]),
        joint[..., k:, k:] - gain @ joint[..., :k, k:],
    )
    stepwise = model.condition_on_observations(new[:1], y[:1]).condition_on_observations(new[1:], y[1:])
    assert_same(by_point(stepwise.posterior(x)), expected)

    scalar = ScalarizedPosteriorTransform(torch.ones(outputs))
    function = acquisition.qKnowledgeGradient(model, 2, sampler(2), posterior_transform=scalar)
    points = torch.rand(3, 3, D, requires_grad=True)
    assert_same(function(points), torch.cat([function(one) for one in points]))
    assert torch.autograd.gradcheck(function, points, fast_mode=True)


def test_fantasies_factorise_only_the_new_points(monkeypatch):
    function = acquisition.qKnowledgeGradient(standard()[0], 4)
    function(torch.rand(2, 6, D))
    sizes, factorise = set(), torch.linalg.cholesky_ex
    monkeypatch.setattr(torch.linalg, "cholesky_ex", lambda a, **k: sizes.add(a.shape[-1]) or factorise(a, **k))
    value_and_gradient(function, torch.rand(2, 6, D))
    assert sizes == {2}


def test_tasks_from_a_batch_of_kernels_do_not_meet_the_batch_of_candidates():
    ours, theirs = written("independent")
    x = torch.rand(2, 3, D)
    for i in range(2):
        assert_same([moment[i] for moment in moments(ours.posterior(x))], moments(theirs.posterior(x[i])))


@pytest.mark.parametrize("kind", ["two outputs", "multitask", "list"])
def test_outputs_can_be_chosen_and_noise_given(kind):
    model, x, noise = PAIRS[kind]()[0], torch.rand(2, 3, D), torch.rand(2, 3, 2)
    whole = model.posterior(x)
    for part in (model.posterior(x, output_indices=[1]), model.subset_output([1]).posterior(x)):
        assert_same((part.mean, part.variance), (whole.mean[..., 1:], whole.variance[..., 1:]))
    assert_same(model.posterior(x, output_indices=[1, 0]).variance, whole.variance.flip(-1))
    scale = 1 if kind == "multitask" else data(2)[1].var(0)
    assert_same(model.posterior(x, observation_noise=noise).variance, whole.variance + scale * noise)


def test_a_batch_is_a_batch_unless_it_is_declared_to_be_outputs():
    (ours, theirs), x = standard(2, outcome_transform=None), torch.rand(3, 4, D)
    batch, outputs = as_model(ours.model), as_model(ours.model, outputs_in_batch=True)
    assert (batch.batch_shape, batch.num_outputs, outputs.batch_shape, outputs.num_outputs) == ((2,), 1, (), 2)
    assert_same(moments(outputs.posterior(x)), moments(theirs.posterior(x)))
    assert_same(batch.posterior(x[:, None]).mean.squeeze(-1).mT, theirs.posterior(x).mean)


def test_a_nonlinear_outcome_transform_is_undone():
    x = torch.rand(2, 3, D)
    assert_same(*[sampler()(model.posterior(x)) for model in standard(outcome_transform=Log())])


@pytest.mark.parametrize("kind", ["standard", "normalised", "two outputs", "variational", "sampled", "list"])
def test_drawn_paths_have_the_posterior_s_moments(kind):
    model, x = PAIRS[kind]()[0], torch.rand(4, D)
    paths, posterior = get_matheron_path_model(model, torch.Size([300]))(x), model.posterior(x)
    assert ((paths.mean(0) - posterior.mean).abs() < 0.3 * posterior.variance.sqrt()).all()
    torch.testing.assert_close(paths.std(0), posterior.variance.sqrt(), rtol=0.35, atol=0)
    function = PathwiseThompsonSampling(model, LinearMCObjective(torch.ones(model.num_outputs)))
    assert torch.autograd.gradcheck(function, torch.rand(3, 2, D, requires_grad=True), fast_mode=True)


@pytest.mark.parametrize("kind", ["sum of kernels", "multitask"])
def test_paths_are_refused_where_the_spectrum_is_unknown(kind):
    model = PAIRS[kind]()[0]
    with pytest.raises(NotImplementedError, match="MaxPosteriorSampling"):
        get_matheron_path_model(model)


@pytest.mark.parametrize("kind", ["standard", "sampled"])
def test_predictions_are_twice_differentiable_never_stale_and_survive_copying(kind):
    model, x = PAIRS[kind]()[0], torch.rand(2, 2, D, requires_grad=True)
    assert torch.autograd.gradgradcheck(lambda x: moments(model.posterior(x)), x, fast_mode=True)
    before = moments(model.posterior(x))
    twins = copy.deepcopy(model), pickle.loads(pickle.dumps(model))
    model.model.mean_module.raw_constant.data += 1
    assert not torch.allclose(model.posterior(x).mean, before[0])
    assert_same(moments(model.posterior(x)), moments(copy.deepcopy(model).posterior(x)))
    assert_same([moments(twin.posterior(x)) for twin in twins], [before] * 2)
    with pytest.raises(NanError, match="test_inputs"):
        model.posterior(x * math.inf)


@pytest.mark.parametrize(("nu", "width", "batch"), [(0.5, 3, ()), (1.5, 2, (2,)), (2.5, 3, (2,)), (math.inf, 1, ())])
def test_the_shortcut_for_few_points_is_the_model_s_own_prediction(nu, width, batch):
    class Deep(covary.models.ExactGP):
        def __init__(self):
            super().__init__(data()[0], data()[1].squeeze(-1), covary.likelihoods.GaussianLikelihood())
            self.net, self.mean = torch.nn.Linear(D, width), covary.means.LinearMean(D)
            base = covary.kernels.RBFKernel() if nu == math.inf else covary.kernels.MaternKernel(nu, batch_shape=batch)
            self.kernel = covary.kernels.ScaleKernel(base, batch_shape=batch)

        def forward(self, x):
            return covary.distributions.MultivariateNormal(self.mean(x), self.kernel(self.net(x).tanh()))

    def score(normal):
        return normal.mean.sin().sum(-1) + (normal.covariance_matrix * weights).sum((-2, -1))

    model = shaken(Deep()).eval()
    model(torch.rand(1, D))
    for q in (1, 3):
        x, weights = torch.rand(4, 1, q, D), torch.randn(q, q)
        found = value_and_gradient(lambda x: score(shortcut.predicted(model, x)), x)
        assert_same(found, value_and_gradient(lambda x: score(model(x)), x))


def test_a_list_of_surrogates_takes_further_observations_as_botorch_s_does():
    (x, y), pairs = data(2), [standard(), standard()]
    new, test = [1 - x[:2]] * 2, torch.rand(3, D)
    lists = [ModelListGP(*members) for members in zip(*pairs, strict=True)]
    for model in lists:
        model.posterior(test)
    assert_same(*[moments(model.condition_on_observations(new, y[:2]).posterior(test)) for model in lists])


@pytest.mark.parametrize("kind", ["standard", "two outputs, known noise", "sampled"])
def test_no_tensor_is_made_on_a_fixed_device(kind):
    model, x = PAIRS[kind]()[0], torch.rand(2, 3, D)
    y = torch.ones(3, model.num_outputs)
    expected = model.condition_on_observations(x[0], y).posterior(x, observation_noise=True).mean
    with second_device() as device, torch.no_grad():
        model, x, y = copy.deepcopy(model).to(device), x.to(device), y.to(device)
        model.posterior(x)
        assert_same(model.condition_on_observations(x[0], y).posterior(x, observation_noise=True).mean.cpu(), expected)


def test_the_variances_of_many_points_do_not_cost_their_matrix():
    (ours, theirs), x = sampled(), torch.rand(100_000, D)
    with torch.no_grad():
        assert_same(ours.posterior(x).mixture_variance[:5], theirs.posterior(x[:5]).mixture_variance)


@pytest.mark.parametrize(("outputs", "known"), [(1, False), (2, False), (2, True)])
def test_the_standard_fit_finds_botorch_s_optimum(outputs, known):
    x, y = data(outputs, 25)
    given = x, y + 0.2 * torch.randn_like(y), torch.full_like(y, 0.04) if known else None
    ours, theirs = StandardSurrogate(*given), SingleTaskGP(*given)
    report = ours.fit()
    fit_gpytorch_mll(gpytorch.ExactMarginalLogLikelihood(theirs.likelihood, theirs))
    assert report.converged and report.iterations < 8  # the closed form had got there
    torch.testing.assert_close(ours.covar_module.lengthscale, theirs.covar_module.lengthscale, rtol=0.02, atol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_optimising_finds_the_peak(dtype, float32):
    x = 10 * torch.rand(25, 2, dtype=dtype)
    model = StandardSurrogate(x, -(x - 4).square().sum(-1, keepdim=True), input_transform=Normalize(2))
    model.fit()
    bounds = torch.tensor([[0, 0], [10, 10]], dtype=dtype)
    best, _ = optimize_acqf(acquisition.PosteriorMean(model), bounds, q=1, num_restarts=2, raw_samples=32)
    assert best.dtype == dtype and (best - 4).abs().max() < 0.2


def test_a_state_dict_brings_its_transforms_to_other_data():
    (x, y), test = data(), torch.rand(3, D)
    found = []
    for kind in (StandardSurrogate, SingleTaskGP):
        model = kind(x[:6], y[:6], torch.full((6, 1), 0.1))
        model.load_state_dict(kind(x, y, torch.full_like(y, 0.1)).state_dict())
        found.append(moments(model.posterior(test)))
    assert_same(*found)


@pytest.mark.parametrize("kind", [StandardSurrogate, SaasSurrogate])
@pytest.mark.parametrize("trouble", ["repeats", "noiseless repeats", "constant", "one point"])
@pytest.mark.filterwarnings("ignore::covary.errors.NumericalWarning")
def test_awkward_data_gives_a_working_model(kind, trouble):
    x, y = data(n=6)
    x, y = (x[:1], y[:1]) if trouble == "one point" else (x.repeat(2, 1), y.repeat(2, 1))
    y = torch.full_like(y, 7) if trouble == "constant" else y
    model = kind(x, y, torch.zeros_like(y) if trouble == "noiseless repeats" else None)
    model.fit(**({"warmup": 20, "samples": 8, "thinning": 4} if kind is SaasSurrogate else {}))
    assert (model.posterior(x).mean - y).abs().mean() < 0.5
    function = acquisition.qLogNoisyExpectedImprovement(model, x, sampler(), prune_baseline=False)
    assert all(part.isfinite().all() for part in value_and_gradient(function, torch.cat([x[:1], 1 - x])[:, None]))


def test_bad_input_is_named():
    (x, y), model = data(), standard()[0]
    failed = y.index_fill(0, torch.tensor(5), math.nan)
    for kind in (StandardSurrogate, SaasSurrogate):
        with pytest.raises(NanError, match=r"(?s)train_Y holds 1 NaN.*\(5, 0\).*failed trials"):
            kind(x, failed)
    with pytest.raises(NanError, match="failed trials"):
        model.condition_on_observations(x, failed)
    with pytest.raises(NanError, match="outcome transform"):
        StandardSurrogate(x, -y, outcome_transform=Log())
    with pytest.raises(ShapeError, match=r"train_Y is \[12\]"):
        StandardSurrogate(x, y[:, 0])
    with pytest.raises(ShapeError, match="ModelListGP"):
        SaasSurrogate(*data(2))
    with pytest.raises(ValueError, match="would not fit"):
        StandardSurrogate(x, y, input_transform=Warp(D, [0]))
    with pytest.raises(ValueError, match="seen no outcomes"):
        as_model(model.model, outcome_transform=Standardize(1))
    with pytest.raises(TypeError, match="from_gpytorch"):
        as_model(SingleTaskGP(x, y))
    with pytest.raises(TypeError, match="likelihood="):
        as_model(variational()[0].model).posterior(x, observation_noise=True)
    with pytest.raises(IndexError, match="2 output"):
        standard(2)[0].posterior(x, output_indices=[2])


@pytest.mark.parametrize("kind", ["normalised", "two outputs", "list", "sampled"])
def test_a_converted_botorch_model_goes_back_into_botorch(kind):
    theirs, x = PAIRS[kind]()[1], torch.rand(2, 3, D)
    ours = as_model(covary.from_gpytorch(theirs))
    assert_same(moments(ours.posterior(x))[:2], moments(theirs.posterior(x))[:2])


@pytest.mark.slow
def test_ax_is_not_imported():
    script = "import sys, covary; covary.botorch.as_model; assert 'ax' not in sys.modules"
    subprocess.run([sys.executable, "-c", script], check=True)


def test_a_path_passes_over_masked_targets_and_outlives_a_change_of_its_model():
    x, y = data()
    targets = (y[:, 0] - 3).index_fill(0, torch.tensor([2]), math.nan)
    gp = covary.models.SaasGP(x, targets, 1e-6)
    with covary.settings.observation_nan_policy("mask"):
        path = get_matheron_path_model(as_model(gp))
    gp.covar_module.outputscale = 9.0
    found = path(x)[:, 0]
    assert found.isfinite().all() and (found - targets).nan_to_num().abs().max() < 0.05


def test_a_converted_saas_model_has_paths_and_the_posterior_of_its_source():
    theirs, x = PAIRS["sampled"]()[1], torch.rand(3, 2, D)
    ours = as_model(covary.from_gpytorch(theirs))
    with torch.no_grad():
        torch.testing.assert_close(ours.posterior(x).variance, theirs.posterior(x).variance)
        assert PathwiseThompsonSampling(ours)(x[:, :1]).isfinite().all()


def test_an_adapter_follows_a_model_that_loses_its_draws():
    gp = PAIRS["sampled"]()[0].model
    adapter = as_model(gp)
    covary.fit(gp, max_iterations=1)
    assert adapter.batch_shape == () and adapter.posterior(torch.rand(2, D)).mean.shape == (2, 1)


def test_draws_before_a_batch_of_the_model_s_own_are_refused():
    gp = StandardSurrogate(*data(2)).model
    gp._covary_load_draws({"mean_module.raw_constant": torch.randn(2, 2)})
    with pytest.raises(ShapeError, match="outputs_in_batch"):
        as_model(gp).posterior(torch.rand(2, 1, D))
    assert as_model(gp, outputs_in_batch=True).posterior(torch.rand(3, 1, D)).mean.shape == (3, 2, 1, 2)


def test_a_hook_on_the_mean_is_not_passed_over():
    gp, x = StandardSurrogate(*data()).model, torch.rand(2, D)
    gp.mean_module.register_forward_hook(lambda module, inputs, mean: mean + inputs[0].sum(-1))
    with torch.no_grad():
        torch.testing.assert_close(as_model(gp).posterior(x).mean[:, 0], gp(x).mean)


def test_a_surrogate_takes_counts_and_has_gradients_if_it_was_built_under_inference_mode():
    (x, y), test = data(), torch.rand(2, D, requires_grad=True)
    with torch.inference_mode():
        model = StandardSurrogate(x, y.long())
    assert torch.autograd.grad(model.posterior(test).mean.sum(), test)[0].any()


def test_a_failed_refit_keeps_the_draws():
    model = SaasSurrogate(*data())
    model.model._covary_load_draws({"mean_module.raw_constant": torch.randn(3)})
    with pytest.raises(ValueError, match="at least 1"):
        model.fit(thinning=0)
    assert model.batch_shape == (3,)


@pytest.mark.parametrize("kind", [StandardSurrogate, SaasSurrogate])
def test_inputs_far_outside_the_unit_cube_are_warned_of(kind, recwarn):
    x, y = 100 * torch.rand(8, 2), torch.randn(8, 1)
    kind(x, y, input_transform=Normalize(2))
    assert not recwarn
    with pytest.warns(GPInputWarning, match="unit cube"):
        kind(x, y)


def training_data(model):
    found = [model.train_inputs, model.train_targets]
    return [*found, get_train_inputs(model), get_train_inputs(model, True), get_train_targets(model)]


@pytest.mark.parametrize("kind", [kind for kind in PAIRS if kind not in ("variational", "sampled", "multitask")])
def test_the_training_data_is_botorch_s_in_either_mode_and_after_conditioning(kind):
    found, x = [], torch.rand(2, 3, D)
    for model in PAIRS[kind]():
        y, listed = torch.ones(4, 3, model.num_outputs).cumsum(1), kind == "list"
        noise = {"noise": torch.full_like(y[0], 0.1)} if "known" in kind else {}
        model.posterior(x)
        models = [model, model.fantasize(x, sampler(2))]
        if not listed:
            models += [model.condition_on_observations(x[0], y[0], **noise)]
            models += [models[-1].condition_on_observations(x[1], y[1], **noise)]
        if "two" in kind:
            models += [model.subset_output([1]), model.subset_output([1, 0])]
        read = training_data if model.num_outputs == 1 or listed else attrgetter("train_inputs", "train_targets")
        found.append([read(each) for each in models] + [read(copy.deepcopy(model).train())[0]])
    assert_same(*found)


@pytest.mark.parametrize("kind", ["multitask", "independent"])
def test_a_multitask_model_lists_its_further_observations_by_point(kind):
    (x, y), new, seen = data(2), torch.rand(2, D), torch.rand(5, 2, 2)
    more = written(kind)[0].condition_on_observations(new, seen)
    assert_same(more.train_inputs, (torch.cat([x, new]).expand(5, -1, -1),))
    assert_same(more.train_targets, torch.cat([y.expand(5, -1, -1) - 3, seen], 1))


def test_a_new_surrogate_lists_its_inputs_as_they_were_given_until_it_is_fitted():
    x, y = data()
    ours, theirs = (kind(5 * x, y, input_transform=Normalize(D)) for kind in (StandardSurrogate, SingleTaskGP))
    assert_same(training_data(ours), training_data(theirs))
    ours.fit(max_iterations=1)
    assert_same(training_data(ours), training_data(theirs.eval()))


def test_a_sampled_surrogate_lists_its_data_and_a_variational_model_has_none():
    (ours, theirs), x = sampled(), torch.rand(2, D)
    assert_same(training_data(ours), training_data(theirs))
    more = ours.condition_on_observations(x, x[:, :1])
    assert_same([get_train_inputs(more)[0][12:], get_train_targets(more)[12:]], [x, x[:, 0]])
    assert not any(hasattr(variational()[0], name) for name in ("train_inputs", "train_targets"))


@pytest.mark.parametrize("kind", ["normalised", "two outputs"])
def test_an_acquisition_function_that_reads_the_last_point_is_botorch_s(kind):
    found, x = [], torch.rand(4, 1, D)
    for model in PAIRS[kind]():
        model.posterior(x)
        model = model.condition_on_observations(x[0], torch.ones(1, model.num_outputs))
        scalar = ScalarizedPosteriorTransform(torch.ones(model.num_outputs))
        improvement = acquisition.ExpectedImprovement(model, 0.0, scalar)
        found.append(acquisition.ProximalAcquisitionFunction(improvement, torch.ones(D))(x))
    assert_same(*found)


def test_botorch_builds_the_inputs_of_acquisition_functions_that_ask_for_the_targets():
    for kind, options in ((qNegIntegratedPosteriorVariance, {}), (qJointEntropySearch, {"num_optima": 2})):
        inputs = get_acqf_input_constructor(kind)(model=standard()[0], bounds=[(0.0, 1.0)] * D, **options)
        assert kind(**inputs)(torch.rand(3, 1, D)).isfinite().all()


@pytest.mark.parametrize("way", ["plain", "with gradients", "in a list"])
@pytest.mark.parametrize(("outputs", "known"), [(1, False), (1, True), (2, False), (2, True)])
def test_a_conditioned_surrogate_refits_on_all_its_data_and_leaves_its_parent_alone(outputs, known, way):
    (x, y), test = data(outputs, 20), torch.rand(3, D)
    x, y, noise = 5 * x, y + 0.2 * torch.randn_like(y), 0.05 + 0.1 * torch.rand_like(y) if known else None
    inputs = Normalize(D, bounds=torch.tensor([[0.0] * D, [5.0] * D]))
    parent = StandardSurrogate(x[:12], y[:12], noise[:12] if known else None, input_transform=inputs)
    before, (scaled, scaled_noise) = moments(parent.posterior(test)), parent.outcome_transform(y, noise)
    if way == "in a list" and outputs == 1:
        given = {"noise": noise[12:]} if known else {}
        (more,) = ModelListGP(parent).condition_on_observations([x[12:]], y[12:], **given).models
    else:
        new = x[12:].clone().requires_grad_(way != "plain")
        more = parent.condition_on_observations(new, y[12:], scaled_noise[12:] if known else None)
    whole = StandardSurrogate(x, scaled, scaled_noise, None, inputs)
    more.fit(), whole.fit()
    assert type(more) is StandardSurrogate
    assert_same(more.posterior(test).mean, parent.outcome_transform.untransform(whole.posterior(test).mean)[0])
    assert_same((more.train_X, more.train_Y, getattr(more, "train_Yvar", None)), (x, y, noise))
    assert_same(moments(parent.posterior(test)), before)


def test_a_conditioned_surrogate_outlives_a_refit_of_its_parent_and_samples_on_all_its_data():
    (x, y), test = data(), torch.rand(3, D)
    parent = StandardSurrogate(x[:8], y[:8])
    more = parent.condition_on_observations(x[8:], y[8:])
    before = moments(more.posterior(test))
    parent.fit()
    assert_same(moments(more.posterior(test)), before)
    more = sampled()[0].condition_on_observations(test, y[:3])
    more.fit(warmup=5, samples=2, thinning=1)
    assert more.batch_shape == (2,) and more.model.train_targets.shape == (15,)


def test_no_further_observation_changes_nothing_but_the_batch():
    model, x = standard()[0], torch.rand(3, D)
    expected = moments(model.posterior(x))
    assert_same(moments(model.condition_on_observations(x[:0], x[:0, :1]).posterior(x)), expected)
    fantasies = model.fantasize(x[:0], sampler(2))
    assert_same(moments(fantasies.posterior(x)), [moment.expand(2, -1, -1) for moment in expected])


def test_observations_that_cannot_be_training_data_are_not_passed_over_in_a_fit():
    model, x = standard()[0], torch.rand(2, D)
    with pytest.raises(NotImplementedError, match="batch of fantasies"):
        model.fantasize(x, sampler(2)).fit()
    with pytest.raises(NotImplementedError, match="known noise"):
        model.condition_on_observations(x, x[:, :1], noise=x[:, 1:2]).fit()


def conditioned(kind):
    model, x = PAIRS[kind]()[0], torch.rand(2, D)
    return model.condition_on_observations(x, x[:, : model.num_outputs])


def with_own_call():
    model, call = exact(covary, "sum"), covary.models.ExactGP.__call__
    model.__class__ = type("Shifted", (type(model),), {"__call__": lambda self, x: call(self, x) + 300})
    return as_model(model)


SERVED = {
    "own call": with_own_call,
    **{kind: lambda kind=kind: PAIRS[kind]()[0] for kind in PAIRS},
    **{f"{kind}, conditioned": partial(conditioned, kind) for kind in ("known noise", "two outputs", "multitask")},
    "independent tasks": lambda: written("independent")[0],
    "second output": lambda: standard(2)[0].subset_output([1]),
    "outputs reversed": lambda: standard(2)[0].subset_output([1, 0]),
    "list of surrogates": lambda: ModelListGP(standard()[0], standard(stretch=9, input_transform=Normalize(D))[0]),
}


def summary(model, x, noisy=False):
    posterior = model.posterior(x, observation_noise=noisy)
    names = ("mixture_mean", "mixture_variance") if hasattr(posterior, "mixture_mean") else ("mean", "variance")
    return tuple(getattr(posterior, name).detach().squeeze(-1) for name in names)


@pytest.mark.parametrize("noisy", [pytest.param(False, marks=pytest.mark.slow), True])
@pytest.mark.parametrize("kind", SERVED)
def test_a_frozen_model_gives_its_posterior_and_needs_no_botorch(kind, noisy):
    model = SERVED[kind]()
    predictor = covary.freeze(model, likelihood=model.likelihood if noisy else None)
    for x in (torch.rand(1, D), torch.rand(70, D), torch.rand(2, 4, D)):
        assert_same(predictor(x), summary(model, x, noisy))
    assert not [part for part in predictor.modules() if type(part).__module__.startswith(("botorch", "gpytorch"))]


def test_a_pickled_surrogate_predictor_holds_no_outcome():
    model, x = PAIRS["normalised"]()[0], torch.rand(2, D)
    stored = pickle.dumps(covary.freeze(model))
    assert_same(pickle.loads(stored)(x), summary(model, x))
    assert not [y for y in (*model.train_Y, *model.train_targets) if y.numpy().tobytes() in stored]


@pytest.mark.parametrize("suffix", [".pt", *(pytest.param(s, marks=pytest.mark.slow) for s in (".pt2", ".onnx"))])
@pytest.mark.parametrize("kind", ["normalised", "two outputs, known noise", "sampled", "list of surrogates"])
def test_an_exported_surrogate_gives_its_posterior(kind, suffix, tmp_path):
    model, x, path = SERVED[kind](), torch.rand(7, D), tmp_path / f"model{suffix}"
    covary.export(model, path, likelihood=model.likelihood)
    if suffix == ".onnx":
        found = map(torch.from_numpy, onnxruntime.InferenceSession(path).run(None, {"x": x.numpy()}))
    else:
        found = (torch.jit.load(path) if suffix == ".pt" else torch.export.load(path).module())(x)
    assert_same(tuple(found), summary(model, x, noisy=True))


@pytest.mark.parametrize("kind", ["normalised", "two outputs"])
def test_a_surrogate_freezes_with_every_option_as_botorch_s_model_does(kind):
    x = torch.rand(4, D)
    for options in ({"covariance": True, "gradients": True}, {"variance": False}):
        assert_same(*[covary.freeze(model, **options)(x) for model in PAIRS[kind]()])
    assert covary.freeze(PAIRS[kind]()[0], rank=2).rank_error > 0


def test_a_posterior_that_cannot_be_frozen_is_refused():
    model, x = standard()[0], torch.rand(2, D)
    with pytest.raises(ConversionError, match="Standardize"):
        covary.freeze(standard(outcome_transform=Log())[0])
    for other in (model.fantasize(x, sampler(2)), conditioned("variational")):
        with pytest.raises(NotImplementedError, match="further observations"):
            covary.freeze(other)
    shifted = type("Shifted", (StandardSurrogate,), {"posterior": lambda self, X: model.posterior(X + 1)})
    with pytest.raises(ExportError, match="of its own"):
        covary.freeze(shifted(*data()))
    with pytest.raises(TypeError, match="own noise"):
        covary.freeze(model, likelihood=covary.likelihoods.GaussianLikelihood())


@pytest.mark.parametrize("outputs", [1, 2])
def test_a_surrogate_s_variance_follows_the_units_of_small_targets(outputs):
    x, y, query = torch.rand(9, 2), torch.randn(9, outputs), torch.rand(3, 2)
    plain, small = (StandardSurrogate(x, scale * y).posterior(query).variance for scale in (1, 1e-6))
    torch.testing.assert_close(small * 1e12, plain)
