"""Pyro's variational inference on covary's models, against GPyTorch's traces and dense formulas."""

import math
import runpy
import subprocess
import sys

import gpytorch
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.infer import SVI, JitTrace_ELBO, JitTraceMeanField_ELBO, Trace_ELBO, TraceMeanField_ELBO
from support.pyro_models import data, exact
from support.second_device import second_device
from support.shared import ROOT
from torch.testing import assert_close

import covary
from covary import priors
from covary.distributions import Delta, MultitaskMultivariateNormal, MultivariateNormal
from covary.errors import NanError, ShapeError
from covary.priors.jacobians import ValueDistribution

pytestmark = pytest.mark.filterwarnings(
    "ignore::torch.jit.TracerWarning", "ignore::UserWarning", "ignore:trying to observe"
)


@pytest.fixture(autouse=True)
def empty_store():
    with pyro.get_param_store().scope():
        yield


def sites(function, *args):
    trace = pyro.poutine.trace(function).get_trace(*args)
    trace.compute_log_prob()
    return {name: site for name, site in trace.nodes.items() if site["type"] == "sample"}


# Distributions.

DISTRIBUTIONS = {
    "normal": lambda: MultivariateNormal(torch.ones(3), torch.eye(3) + 1),
    "multitask": lambda: MultitaskMultivariateNormal(torch.ones(3, 2), torch.eye(6) + 1, interleaved=False),
    "delta": lambda: Delta(torch.ones(3), event_dim=1),
    "gaussian": lambda: covary.likelihoods.GaussianLikelihood()(torch.ones(1)),
    "tasks": lambda: covary.likelihoods.MultitaskGaussianLikelihood(2)(torch.ones(1, 2)),
    "softmax": lambda: covary.likelihoods.SoftmaxLikelihood(2, 3)(torch.ones(1, 2)),
    **{
        name: lambda name=name: getattr(covary.likelihoods, f"{name}Likelihood")()(torch.ones(1))
        for name in ("Bernoulli", "Beta", "Laplace", "StudentT", "Poisson", "NegativeBinomial")
    },
    **{
        name: lambda name=name, args=args: getattr(priors, f"{name}Prior")(*args)
        for name, args in {
            **dict.fromkeys(["Normal", "LogNormal", "Gamma", "Uniform", "SmoothedBox"], (1.0, 2.0)),
            **dict.fromkeys(["HalfNormal", "HalfCauchy", "Horseshoe"], (2.0,)),
            **dict.fromkeys(["LKJ", "LKJCholeskyFactor"], (3, 2.0)),
        }.items()
    },
    "MultivariateNormal": lambda: priors.MultivariateNormalPrior(torch.ones(3), torch.eye(3) + 1),
    "LKJCovariance": lambda: priors.LKJCovariancePrior(3, 2.0, priors.GammaPrior(2.0, 1.0)),
}


@pytest.mark.parametrize("name", DISTRIBUTIONS)
def test_a_distribution_is_broadcast_by_plates_and_can_be_masked_and_observed(name):
    one, keep = DISTRIBUTIONS[name](), torch.tensor([True, False, True, True])

    def program():
        with pyro.plate("outer", 5, dim=-2), pyro.plate("inner", 4, dim=-1):
            value = pyro.sample("drawn", one)
            pyro.sample("masked", one.mask(keep), obs=value)
        pyro.sample("whole", one.expand([5, 4]).to_event(2), obs=value)

    found = sites(program)
    value = found["drawn"]["value"]
    assert value.shape == (5, 4, *one.event_shape)
    assert one.expand([5, 4]).sample([2]).shape == (2, *value.shape)
    assert name == "delta" or len(value.unique()) > max(1, one.event_shape.numel())
    each = torch.stack([one.log_prob(member).sum() for member in value.flatten(0, 1)]).view(5, 4)
    # An LKJ prior's log_prob is of the Cholesky factor. A site that draws has the density of the matrix.
    drawn = ValueDistribution(one).log_prob(value) if isinstance(one, priors.LKJPrior) else each
    assert_close(found["drawn"]["log_prob"], drawn)
    assert_close(found["masked"]["log_prob"], each * keep)
    assert_close(found["whole"]["log_prob"], each.sum())


@pytest.mark.slow
@pytest.mark.parametrize("first", ["", "import pyro"], ids=["covary", "pyro"])
def test_either_library_may_be_imported_first(first):
    script = f"""
import sys, torch
{first}
import covary
prior, hooks = covary.priors.GammaPrior(2.0, 3.0), len(sys.meta_path)
covary.likelihoods.BernoulliLikelihood()(covary.distributions.MultivariateNormal(prior([2]), torch.eye(2)))
covary.models.PyroGP
assert ("pyro" in sys.modules) == {bool(first)}
import pyro
with pyro.plate("plate", 4):
    assert pyro.sample("site", prior).shape == (4,)
ours = [type(hook).__module__ for hook in (*sys.meta_path, pyro.__loader__) if "covary" in type(hook).__module__]
assert ours == ["covary.compat.finder"], ours  # the hook that waited for Pyro is gone
"""
    subprocess.run([sys.executable, "-B", "-c", script], check=True)


# Variational inference.


def variational(library, kind):
    v, likelihoods = library.variational, library.likelihoods
    batch = torch.Size([3] if kind in ("batch", "tasks", "lmc", "softmax", "clusters") else [])

    class Term(library.mlls.AddedLossTerm):
        def __init__(self, kernel):
            self.kernel = kernel

        def loss(self):
            return -self.kernel.outputscale.sum()

    class Clusters(likelihoods.Likelihood):
        """Each of two tasks observes one of the latent functions."""

        def __init__(self):
            super().__init__()
            self.logits = torch.nn.Parameter(torch.zeros(2, 3))

        def choice(self, logits):
            return pyro.sample("choice", dist.OneHotCategorical(logits=logits).to_event(1))

        def pyro_guide(self, function_dist, target):
            self.choice(self.logits)
            super().pyro_guide(function_dist, target)

        def pyro_model(self, function_dist, target):
            return super().pyro_model(function_dist, target, choice=self.choice(torch.zeros_like(self.logits)))

        def forward(self, f, choice=None):
            choice = self.choice(self.logits) if choice is None else choice
            return library.distributions.base_distributions.Normal((f.unsqueeze(-2) * choice).sum(-1), 0.5).to_event(1)

    class Model(library.models.PyroGP):
        def __init__(self, likelihood):
            family = {"delta": v.DeltaVariationalDistribution, "mean field": v.MeanFieldVariationalDistribution}
            q = family.get(kind, v.CholeskyVariationalDistribution)(4, batch_shape=batch)
            strategy = v.VariationalStrategy(self, torch.linspace(0, 1, 4)[:, None], q)
            if kind in ("tasks", "softmax", "clusters"):
                strategy = v.IndependentMultitaskVariationalStrategy(strategy, 3)
            if kind == "lmc":
                strategy = v.LMCVariationalStrategy(strategy, 2, 3)
            super().__init__(strategy, likelihood, num_data=20, name_prefix="gp", beta=0.5)
            self.mean = library.means.ConstantMean(batch_shape=batch)
            base = library.kernels.RBFKernel(batch_shape=batch, lengthscale_prior=library.priors.GammaPrior(2.0, 3.0))
            self.kernel = library.kernels.ScaleKernel(base, batch_shape=batch)
            self.register_added_loss_term("term")
            self.update_added_loss_term("term", Term(self.kernel))

        def forward(self, x):
            return library.distributions.MultivariateNormal(self.mean(x), self.kernel(x))

    torch.manual_seed(0)
    x, y = data()
    likelihood, y = {
        "tasks": (likelihoods.MultitaskGaussianLikelihood(3), y[:, None].expand(-1, 3)),
        "lmc": (likelihoods.MultitaskGaussianLikelihood(2), y[:, None].expand(-1, 2)),
        "clusters": (Clusters(), y[:, None].expand(-1, 2)),
        "softmax": (likelihoods.SoftmaxLikelihood(3, 2), (y > 0).long()),
        "bernoulli": (likelihoods.BernoulliLikelihood(), (y > 0).to(y)),
    }.get(kind, (likelihoods.GaussianLikelihood(), y))
    return Model(likelihood), x, y


def losses(model, x, y, elbo, sizes=(6, 6, 6), warm=False):
    pyro.clear_param_store()
    svi, found = SVI(model.model, model.guide, pyro.optim.SGD({"lr": 1e-3}), elbo), []
    if warm:  # compiling uses up random numbers
        torch.manual_seed(0)
        elbo.differentiable_loss(svi.model, svi.guide, x, y)
    for step, size in enumerate(sizes):
        torch.manual_seed(step)
        model.train()  # or GPyTorch draws from the q(u) that it cached in the step before, and fails
        found.append(svi.step(x[:size], y[:size]))
    return torch.tensor(found)


KINDS = ["plain", "batch", "tasks", "lmc", "softmax", "bernoulli", "delta", "mean field", "clusters"]
PARTICLES = {"num_particles": 3, "vectorize_particles": True, "max_plate_nesting": 2}
SLOW_KINDS = ["batch", "lmc", "bernoulli", "mean field"]


@pytest.mark.parametrize("kind", [pytest.param(k, marks=[pytest.mark.slow] * (k in SLOW_KINDS)) for k in KINDS])
def test_sites_and_losses_are_gpytorch_s(kind):
    def described(library):
        model, x, y = variational(library, kind)
        found = [*sites(model.guide, x, y).items(), *sites(model.model, x, y).items()]
        return [(name, s["fn"].batch_shape, s["fn"].event_shape, s["scale"], s["is_observed"]) for name, s in found]

    assert described(covary) == described(gpytorch)
    for elbo in (Trace_ELBO(), (Trace_ELBO if kind == "clusters" else TraceMeanField_ELBO)(**PARTICLES)):
        with pyro.validation_enabled(kind != "batch"):  # Pyro wants a plate for a batch of models
            ours, theirs = (losses(*variational(library, kind), elbo) for library in (covary, gpytorch))
        assert_close(ours, theirs, rtol=1e-5, atol=0)


@pytest.mark.parametrize("kind", ["plain", *(pytest.param(kind, marks=pytest.mark.slow) for kind in KINDS[1:])])
def test_a_compiled_loss_follows_the_parameters_and_the_minibatch(kind, default_dtype):
    elbos = Trace_ELBO(**PARTICLES), JitTrace_ELBO(**PARTICLES)
    found = [losses(*variational(covary, kind), elbo, (6, 6, 4, 5), warm=True) for elbo in elbos]
    assert_close(*found, rtol=1e-3 if default_dtype == torch.float32 else 1e-8, atol=0)


@pytest.mark.slow
def test_a_compiled_analytic_divergence_is_the_eager_one():
    def mean_of(f):
        with pyro.plate("gp.data_plate", dim=-1):
            pyro.sample("gp.f", Delta(f.mean, event_dim=1).mask(False))

    def found(elbo):
        model, x, y = variational(covary, "tasks")
        # A graph drops the draws of u, which nothing reads, so the same seed would give other draws of f.
        model.likelihood.pyro_guide = lambda f, _: mean_of(f)
        return losses(model, x, y, elbo, warm=True)

    assert_close(found(JitTraceMeanField_ELBO()), found(TraceMeanField_ELBO()))


def test_a_site_inside_a_likelihood_is_drawn_afresh_for_each_sample_of_the_function():
    model, x, _ = variational(covary, "clusters")
    choice = sites(lambda: model.eval().likelihood(model(x)))["choice"]["value"]
    assert choice.shape == (10, 1, 2, 3) and len(choice.unique(dim=0)) > 1


def test_bad_targets_are_refused_and_missing_ones_can_be_masked():
    model, x, y = variational(covary, "plain")
    with pytest.raises(ShapeError, match="squeeze"):
        model.model(x, y[:, None])
    gaps = y.index_fill(0, torch.tensor([2]), math.nan)
    with pytest.raises(NanError, match="targets"):
        model.model(x, gaps)
    with covary.settings.observation_nan_policy("mask"):
        assert (sites(model.model, x, gaps)["gp.y"]["log_prob"] == 0).tolist() == gaps.isnan().tolist()
    assert model.model(x, None).shape == y.shape


def test_a_pyro_gp_is_exported_like_any_other(tmp_path):
    model, x, y = variational(covary, "plain")
    losses(model, x, y, Trace_ELBO())
    covary.export(model.eval(), tmp_path / "gp.pt")
    assert_close(torch.jit.load(tmp_path / "gp.pt")(x)[0], model(x).mean)


# A VAE with a GP prior.


class VAE(torch.nn.Module):
    def __init__(self, planted=None):
        super().__init__()
        self.planted, self.kernel, self.likelihood = planted, covary.kernels.RBFKernel(), exact().likelihood
        self.encoder, self.decoder = torch.nn.Linear(3, 2), torch.nn.Linear(2, 3)

    def model(self, x, images):
        pyro.module("vae", self)
        mean = torch.zeros(6) if self.planted == "model" else torch.zeros_like(x[:, 0])
        z = pyro.sample("z", self.likelihood(MultivariateNormal(mean, self.kernel(x))).expand([2]).to_event(1))
        with pyro.plate("images", 6):
            pixels = self.decoder(z.T)
            pyro.sample("pixels", dist.Normal(pixels, torch.ones_like(pixels)).to_event(1), obs=images)

    def guide(self, x, images):
        mean = self.encoder(images).T
        spread = torch.ones(2, 6) if self.planted == "guide" else torch.ones_like(mean)
        pyro.sample("z", dist.Normal(mean, spread).to_event(2))


def training(elbo, planted=None, device="cpu"):
    pyro.clear_param_store()
    torch.manual_seed(0)
    vae, inputs = VAE(planted).to(device), [tensor.to(device) for tensor in (data()[0], torch.rand(6, 3))]
    return SVI(vae.model, vae.guide, pyro.optim.ClippedAdam({"lr": 0.1, "lrd": 0.9}), elbo()), inputs


@pytest.mark.parametrize(
    "elbo, steps, planted", [(Trace_ELBO, 0, "model"), (JitTrace_ELBO, 0, "guide"), (JitTrace_ELBO, 1, "model")]
)
def test_inspect_points_at_a_constant_planted_in_a_step(elbo, steps, planted):
    svi, inputs = training(elbo, planted)
    for _ in range(steps):
        svi.step(*inputs)
    leaks = covary.inspect(svi.step, *inputs).leaks
    assert {leak.kind for leak in leaks} == {"device"}
    assert all(f'self.planted == "{planted}"' in leak.source.code for leak in leaks)


@pytest.mark.parametrize("elbo", [Trace_ELBO, JitTrace_ELBO])
def test_inspecting_a_clean_step_takes_it_once_and_lists_pyro_s_constants_apart(elbo):
    def after(take):
        svi, inputs = training(elbo)
        for step, action in enumerate((SVI.step, take, SVI.step)):
            torch.manual_seed(step)
            results.append(action(svi, *inputs))
        return dict(pyro.get_param_store().items())

    results = []
    assert_close(after(covary.inspect), after(SVI.step))
    report = results[1]
    assert report.leaks == [] and "Constants of pyro" in str(report)
    assert any("pyro.plate" in value.source.code for value in report.constants_by_library["pyro"])


def test_the_vae_takes_the_same_steps_on_a_second_device():
    def steps(device):
        svi, inputs = training(Trace_ELBO, device=device)
        return [svi.step(*inputs) for _ in range(2)]

    with second_device() as device:
        there = steps(device)
    assert there == pytest.approx(steps("cpu"))


def test_the_vae_s_trace_holds_no_tensor_that_would_stay_on_the_cpu():
    svi, inputs = training(JitTrace_ELBO)
    svi.step(*inputs)
    (graph,) = svi.loss.__self__._loss_and_surrogate_loss.compiled.values()
    assert [leak for leak in covary.inspect(graph).leaks if leak.kind == "device"] == []


@pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")
def test_the_vae_trains_under_the_jit_with_cuda_and_float64_as_the_defaults():
    torch.set_default_device("cuda")
    try:
        found = runpy.run_path(ROOT / "tests/programs/vae_gp_prior.py")
    finally:
        torch.set_default_device(None)
    assert found["error"].is_cuda and found["error"].dtype == torch.float64
