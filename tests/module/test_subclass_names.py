"""A subclass of a module, kernel, mean, likelihood, prior or constraint can use any name that is not documented."""

import inspect
import re

import gpytorch
import pytest
from support import overriding
from support.oracles import close

import covary
from covary import constraints, distributions, kernels, likelihoods, means, priors

pytestmark = pytest.mark.filterwarnings("ignore")

PACKAGES = [(kernels, gpytorch.kernels), (means, gpytorch.means), (likelihoods, gpytorch.likelihoods)]
PACKAGES += [(priors, gpytorch.priors), (constraints, gpytorch.constraints)]
PACKAGES += [(likelihoods.noise_models, gpytorch.likelihoods.noise_models)]
PEERS = {
    getattr(ours, name): getattr(theirs, getattr(ours, name).__name__, None)
    for ours, theirs in PACKAGES
    for name in ours.__all__
    if inspect.isclass(getattr(ours, name))
}
PEERS |= {covary.Module: gpytorch.Module, kernels.StationaryKernel: gpytorch.kernels.Kernel}
PEERS |= {likelihoods.HeteroskedasticGaussianLikelihood: gpytorch.likelihoods.GaussianLikelihood}
PEERS |= {likelihoods.FixedNoiseMultitaskGaussianLikelihood: gpytorch.likelihoods._MultitaskGaussianLikelihoodBase}
PEERS |= {kernels.SphereKernel: gpytorch.kernels.Kernel}
PEERS |= {distributions.MultivariateNormal: gpytorch.distributions.MultivariateNormal}
PEERS |= {distributions.MultitaskMultivariateNormal: gpytorch.distributions.MultitaskMultivariateNormal}

PLAUSIBLE = """_blocks _by_task _cache _checked _combined _constrained _constraint _covariance _declare _defaults _draw
    _elementwise _expectation _expression _finished _floored _forget _frozen _log_prob _log_probs _node _nodes _observed
    _order _parts _profile _random _range _rank _rows _scales _scores _selected _support _variances _watcher"""


def words_in_the_source_of(kind):
    """GPyTorch sets many attributes only in a constructor, or only for some arguments."""
    bases = [base for base in kind.__mro__ if base.__module__.startswith(("gpytorch", "torch.distributions"))]
    return {word for base in bases for word in re.findall(r"self\.(\w+)", inspect.getsource(base))}


def is_documented(name, kind):
    """Whether a class's docstring names it, it has a docstring of its own, or it comes with a `Constrained`."""
    if generated := re.fullmatch(r"_set_(\w+)|_(\w+)_(?:param|closure)", name):
        return isinstance(getattr(kind, generated[1] or generated[2], None), covary.Constrained)
    bases = [base for base in kind.__mro__ if base.__module__.startswith("covary")]
    members = [vars(base)[name] for base in bases if inspect.isroutine(vars(base).get(name))]
    members += [vars(base)[name] for base in bases if type(vars(base).get(name)) is property]
    named = any(re.search(rf"(``|`|^ +){name}\b", base.__doc__ or "", re.MULTILINE) for base in bases)
    return not name.startswith("_") and (named or any(member.__doc__ for member in members))


def unexplained(names, kind, peer):
    """Those that are neither torch's, GPyTorch's, documented nor prefixed."""
    known = {*dir(gpytorch.Module()), "_abc_impl", *dir(peer)}
    known |= words_in_the_source_of(peer if inspect.isclass(peer) else type(peer))
    others = (name for name in set(names) - known if not name.startswith(("_covary_", "__")))
    return sorted(name for name in others if not is_documented(name, kind))


def test_the_check_finds_a_new_internal_name():
    class Careless(kernels.RBFKernel):
        _cache = helper = None

    assert unexplained(dir(Careless), Careless, gpytorch.kernels.RBFKernel) == ["_cache", "helper"]


@pytest.mark.parametrize("kind", PEERS, ids=lambda kind: kind.__name__)
def test_a_public_class_has_no_undocumented_name_without_the_prefix(kind):
    assert unexplained(dir(kind), kind, PEERS[kind]) == []


def subject(part, gp):
    """The part inside its model, and the model."""
    kind = overriding.subject_class(part, gp)
    marked = type(kind.__name__, (kind,), {})
    model = overriding.built(part, gp, lambda _: marked)
    return next(module for module in model.modules() if type(module) is marked), model


@pytest.mark.parametrize("part", overriding.PARTS)
def test_training_and_predicting_leave_no_undocumented_name_without_the_prefix(part):
    ours, model = subject(part, covary)
    for stage in overriding.stages(model).values():
        stage(covary, model)
    assert unexplained(dir(ours), type(ours), subject(part, gpytorch)[0]) == []


@pytest.mark.parametrize(
    "build",
    [
        lambda gp: gp.priors.NormalPrior(0.0, 1.0),
        lambda gp: gp.priors.LogNormalPrior(0.0, 1.0),
        lambda gp: gp.priors.SmoothedBoxPrior(0.0, 1.0),
        lambda gp: gp.priors.LKJPrior(2, 1.0),
        lambda gp: gp.constraints.Interval(0.0, 1.0),
    ],
)
def test_a_prior_or_constraint_holds_no_undocumented_name_without_the_prefix(build):
    ours = build(covary)
    assert unexplained(dir(ours), type(ours), build(gpytorch)) == []


@pytest.mark.parametrize("part", overriding.PARTS)
@pytest.mark.sweep
def test_a_subclass_s_own_private_attributes_change_no_result(part):
    def cluttered(kind):
        return type(kind.__name__, (kind,), dict.fromkeys(PLAUSIBLE.split(), "my own"))

    expected = overriding.outcomes(part, covary, lambda kind: type(kind.__name__, (kind,), {}))
    found = overriding.outcomes(part, covary, cluttered)
    for stage in expected:
        close(found[stage], expected[stage], 1e-12)
