"""A change to a strategy, a variational distribution or an objective acts as it does in GPyTorch, or is refused."""

import inspect
import types
from functools import cache

import gpytorch
import pytest
import torch
from support import builders, overriding
from support.oracles import close
from support.overriding import by_hook, by_patch, by_subclass

import covary
from covary.errors import GPInputWarning

pytestmark = pytest.mark.filterwarnings(
    "ignore::UserWarning", "ignore::RuntimeWarning", "ignore::torch.jit.TracerWarning"
)

M, N, T = 5, 7, 2
# They carry no number into a result.
BOOKKEEPING = {"device", "dtype", "_clear_cache", *(set(vars(gpytorch.Module)) - {"forward", "__call__"})}
# GPyTorch has a fixed jitter of 1e-3 in the first two, and adds a constant after the third.
DELIBERATE = {
    ("unwhitened", "prior_distribution", "start"),
    ("own_points", "jitter_val", "training"),
    ("LeaveOneOutPseudoLikelihood", "_add_other_terms", "training"),
}
MUST_BE_HONORED = {"forward", "__call__", "kl_divergence", "prior_distribution", "variational_distribution"}


def uniform(seed, *shape):
    return torch.rand(shape, generator=torch.Generator().manual_seed(seed))


def unchanged(kind):
    return kind


def inducing(name, family="Cholesky", batch=(), changes_q=False, **options):
    def build(v, model, adapt):
        q, kind = getattr(v, f"{family}VariationalDistribution"), getattr(v, f"{name}VariationalStrategy")
        q, kind = (adapt(q), kind) if changes_q else (q, adapt(kind))
        return kind(model, 3 * uniform(0, M, 1), q(M, torch.Size(batch)), **options)

    return build


def over_latents(name, *args):
    def build(v, model, adapt):
        return adapt(getattr(v, f"{name}VariationalStrategy"))(inducing("", batch=[T])(v, model, unchanged), T, *args)

    return build


def orthogonal(v, model, adapt):
    """Over a point mass, where the two libraries have the same divergence."""
    base, q = inducing("", "Delta")(v, model, unchanged), v.DeltaVariationalDistribution(3)
    return adapt(v.OrthogonallyDecoupledVariationalStrategy)(base, 3 * uniform(1, 3, 1), q)


def grid(v, model, adapt):
    return adapt(v.GridInterpolationVariationalStrategy)(model, 8, [(-1, 4)], v.CholeskyVariationalDistribution(8))


STRATEGIES = {
    "whitened": inducing(""),
    "unwhitened": inducing("Unwhitened"),
    "own_points": inducing("Unwhitened", learn_inducing_locations=False),
    "large_batch": inducing("LargeBatch"),
    "ciq": inducing("Ciq"),
    "decoupled": inducing("BatchDecoupled"),
    "neighbors": inducing("NN", "MeanField", k=2),
    "orthogonal": orthogonal,
    "grid": grid,
    "independent": over_latents("IndependentMultitask"),
    "lmc": over_latents("LMC", T),
    **{q: inducing("", q, changes_q=True) for q in ("Cholesky", "MeanField", "Delta", "Natural", "TrilNatural")},
}
OBJECTIVES = ["VariationalELBO", "PredictiveLogLikelihood", "ExactMarginalLogLikelihood", "LeaveOneOutPseudoLikelihood"]
QUICK = {"whitened", "own_points", "VariationalELBO", "ExactMarginalLogLikelihood"}


def each(parts):
    return pytest.mark.parametrize(
        "part", [pytest.param(p, marks=[pytest.mark.slow] * (p not in QUICK)) for p in parts]
    )


def built(part, gp, adapt=unchanged):
    class Model(gp.models.ApproximateGP):
        def __init__(self):
            super().__init__(STRATEGIES[part](gp.variational, self, adapt))
            self.mean_module, self.covar_module = gp.means.ConstantMean(), gp.kernels.MaternKernel(1.5)
            several = part in ("independent", "lmc")
            likelihoods = gp.likelihoods
            self.likelihood = (
                likelihoods.MultitaskGaussianLikelihood(T) if several else likelihoods.GaussianLikelihood()
            )

        def forward(self, x, gain=1.0):
            return gp.distributions.MultivariateNormal(self.mean_module(x), self.covar_module(x) * gain)

    return Model()


def stir(model):
    for name, p in model.named_parameters():
        step = 0.3 * uniform(len(name), *p.shape)
        if "natural_mat" in name:
            p.data = -0.5 * torch.eye(M) - step @ step.T
        elif "chol_" in name or "tril" in name:
            p.data = step.tril() + 0.6 * torch.eye(p.shape[-1])
        elif "inducing_points" not in name:
            p.data = step + 0.2


def stages(part, gp, adapt):
    """What a user reads from a model, one after another."""
    if part in OBJECTIVES:
        model = overriding.built("gaussian_elbo" if OBJECTIVES.index(part) < 2 else "gaussian", gp)
        is_exact = hasattr(model, "train_inputs")
        x, y = (model.train_inputs[0], model.train_targets) if is_exact else (model.x, model.y)
        value = adapt(getattr(gp.mlls, part))(model.likelihood, model, *[20] * (not is_exact))(model(x), y)
        yield "training", builders.gradients(value, [p for _, p in sorted(model.named_parameters())])
        return
    model = built(part, gp, adapt)
    x = 3 * uniform(0, M, 1) if part in ("own_points", "neighbors") else 3 * uniform(2, N, 1)
    y = uniform(3, len(x), *[T] * (part in ("independent", "lmc")))
    torch.manual_seed(0)
    model(x)
    yield "start", [p.detach().clone() for name, p in sorted(model.named_parameters()) if "_distribution." in name]
    stir(model)
    value = gp.mlls.VariationalELBO(model.train().likelihood, model, 20)(model(x), y)
    yield "training", builders.gradients(value, [p for _, p in sorted(model.named_parameters())])
    for name, shape in {"prediction": (3, 1), "batched prediction": (2, 1, 3, 1)}.items():
        found = model.train().eval()(3 * uniform(4, *shape))
        yield name, [found.mean, found.variance]


def outcomes(part, gp, adapt=unchanged):
    found, settings = {}, gpytorch.settings
    with builders.exactly(), settings.minres_tolerance(1e-10), settings.num_contour_quadrature(30):
        try:
            for name, tensors in stages(part, gp, adapt):
                found[name] = [tensor.detach() for tensor in tensors]
        except Exception:
            if gp is covary:
                raise
    return found


def agree(found, expected):
    pairs = zip(found, expected, strict=True)
    return all(a.shape == b.shape and torch.allclose(a, b, rtol=1e-4, atol=1e-4) for a, b in pairs)


@cache
def comparable_stages(part):
    ours, theirs = outcomes(part, covary), outcomes(part, gpytorch)
    same = {stage for stage in theirs if agree(ours[stage], theirs[stage])}
    assert "training" in same and (part in OBJECTIVES or "prediction" in same)
    return same


def stages_that_differ(part, ours, theirs):
    found, expected = outcomes(part, covary, ours), outcomes(part, gpytorch, theirs)
    return sorted(s for s in comparable_stages(part) & expected.keys() if not agree(found[s], expected[s]))


@cache
def members_used(part):
    """GPyTorch's own methods and properties that it uses on the part, each with whether it is a property."""
    used = {}

    def recording(kind):
        names = {name for base in kind.__mro__ if base.__module__.startswith("gpytorch") for name in vars(base)}
        own = {name: inspect.getattr_static(kind, name) for name in names - BOOKKEEPING}

        class Recording(kind):
            def __getattribute__(self, name):
                if isinstance(own.get(name), types.FunctionType | property):
                    used[name] = isinstance(own[name], property)
                return super().__getattribute__(name)

        return Recording

    outcomes(part, gpytorch, recording)
    return used | {"__call__": False}


def failures(part, members, change):
    found = {}
    for member in members:
        try:
            differing = stages_that_differ(part, change(member), change(member))
            found[member] = [stage for stage in differing if (part, member, stage) not in DELIBERATE]
        except NotImplementedError as error:
            assert member in str(error) and member not in MUST_BE_HONORED
    return {member: stages for member, stages in found.items() if stages}


@each([*STRATEGIES, *OBJECTIVES])
def test_each_member_that_gpytorch_uses_is_followed_or_refused(part):
    members = members_used(part)
    assert len(members) > 1
    assert not failures(part, sorted(members), lambda member: by_subclass(member, members[member]))


@each([*STRATEGIES, *OBJECTIVES])
def test_a_method_patched_onto_an_instance_is_followed_or_refused(part):
    members = [name for name, is_property in members_used(part).items() if not is_property and name != "__call__"]
    assert not failures(part, sorted(members), by_patch)


@each([*STRATEGIES, *OBJECTIVES])
def test_a_forward_hook_changes_the_call_as_an_override_would(part):
    assert not stages_that_differ(part, by_hook(), by_subclass("__call__", False))


@each(["whitened", "unwhitened", "neighbors", "grid", "lmc", "MeanField"])
def test_a_frozen_model_keeps_each_change(part):
    x, members = 3 * uniform(4, 3, 1), members_used(part)
    for change in [by_hook(), *(by_subclass(name, members[name]) for name in sorted(members))]:
        model = built(part, covary, change)
        try:
            model(x)
        except NotImplementedError:
            continue
        stir(model)
        expected = model.eval()(x)
        close(covary.freeze(model)(x), (expected.mean, expected.variance))


def test_fantasies_refuse_pseudo_points_of_the_user_s_own():
    model = built("whitened", covary, by_subclass("pseudo_points", True)).eval()
    with pytest.raises(NotImplementedError, match="pseudo_points"):
        model.get_fantasy_model(torch.rand(2, 1), torch.rand(2))


@pytest.mark.parametrize("part", STRATEGIES)
def test_a_keyword_reaches_the_prior_in_every_term_or_is_refused(part):
    x = 3 * uniform(0, M, 1) if part in ("own_points", "neighbors") else 3 * uniform(2, N, 1)
    y, found = uniform(3, len(x), *[T] * (part in ("independent", "lmc"))), []
    for by_keyword in (True, False):
        model, options = built(part, covary), {"gain": 3.0} if by_keyword else {}
        if not by_keyword:
            model.covar_module = covary.kernels.ScaleKernel(model.covar_module).initialize(outputscale=3.0)
        if part == "grid" and by_keyword:
            with pytest.raises(TypeError, match="gain="):
                model(x, **options)
            return
        model(x, **options)
        stir(model.variational_strategy)
        value = covary.mlls.VariationalELBO(model.likelihood, model, 20)(model(x, **options), y)
        found.append((value, model.eval()(x + 0.1, **options).variance))
    close(*found)
    with pytest.raises(TypeError, match="unknown"):
        model(x, unknown=1)


@pytest.mark.parametrize("family", ["Cholesky", "MeanField", "Delta", "Natural"])
def test_an_unknown_keyword_of_a_distribution_is_named(family):
    with pytest.warns(GPInputWarning, match="ignores batch_size="):
        getattr(covary.variational, f"{family}VariationalDistribution")(3, batch_size=2)
