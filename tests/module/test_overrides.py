"""An override, a patch or a hook changes covary's results as it changes GPyTorch's, or is refused."""

import copy
import inspect
import operator
from functools import cache

import gpytorch
import pytest
import torch
from support import builders, overriding
from support.oracles import close
from support.overriding import PARTS, built, by_hook, by_patch, by_subclass, outcomes

import covary

pytestmark = pytest.mark.filterwarnings(
    "ignore::UserWarning", "ignore::RuntimeWarning", "ignore::torch.jit.TracerWarning"
)

# They describe a part or keep its books, and carry no number into a result.
BOOKKEEPING = {
    *("batch_shape", "device", "dtype", "is_ragged", "is_stationary", "name_prefix", "num_data"),
    *("named_sub_kernels", "sub_kernels", "num_outputs_per_input", "__deepcopy__", "__getstate__", "__setstate__"),
    *(set(vars(gpytorch.Module)) - {"forward", "__call__"}),
}
MUST_BE_HONORED = {"forward", "__call__", "marginal", "_shaped_noise_covar", "_eval_covar_matrix", "covar_matrix"}
QUICK = {"scaled_rbf", "index", "constant_mean", "gaussian", "tasks", "student", "known_noise", "task_noise"}


def each_part(quick=QUICK):
    parts = [part if part in quick else pytest.param(part, marks=pytest.mark.slow) for part in PARTS]
    return pytest.mark.parametrize("part", parts)


def agree(part, found, expected):
    tol = 2e-2 if part == "bernoulli" else 1e-6  # GPyTorch approximates log Phi
    return len(found) == len(expected) and all(
        a.numel() == b.numel() and torch.allclose(a.flatten(), b.flatten(), rtol=tol, atol=tol)
        for a, b in zip(found, expected, strict=True)
    )


@cache
def comparable_stages(part):
    """Those at which the libraries agree to begin with. The rest sample, fail in GPyTorch, or differ on purpose."""
    ours, theirs = outcomes(part, covary), outcomes(part, gpytorch)
    stages = {stage for stage in theirs if agree(part, ours[stage], theirs[stage])}
    assert "training" in stages
    return stages


def stages_that_differ(part, member, ours, theirs):
    # Lazy evaluation would apply a kernel's __call__ twice.
    with gpytorch.settings.lazily_evaluate_kernels(member != "__call__"):
        expected = outcomes(part, gpytorch, theirs)
    found = outcomes(part, covary, ours)
    stages = comparable_stages(part) & expected.keys()
    # Tests below cover where GPyTorch is wrong: it applies a fantasy's likelihood to the new points alone, drops a
    # subclass of the known noise there, and leaves the trace term unscaled.
    if member == "get_fantasy_likelihood" or part == "known_noise":
        stages = stages - {"fantasy"}
    if part == "inducing" and member in ("forward", "__call__"):
        stages = stages - {"training"}
    return [stage for stage in stages if not agree(part, found[stage], expected[stage])]


@each_part()
@pytest.mark.sweep
def test_each_member_that_gpytorch_uses_is_followed_or_refused(part):
    kind, failures = overriding.subject_class(part, gpytorch), {}
    members = sorted(overriding.members_used(part) - BOOKKEEPING)
    assert members
    for member in members:
        is_property, calls = isinstance(inspect.getattr_static(kind, member), property), []
        try:
            failures[member] = stages_that_differ(
                part, member, by_subclass(member, is_property, calls), by_subclass(member, is_property)
            )
        except NotImplementedError as error:
            assert member in str(error) and member not in MUST_BE_HONORED
        else:
            failures[member] += [] if calls else ["never called"]
    assert not {member: stages for member, stages in failures.items() if stages}


@each_part({"rbf", "tasks", "learned_noise"})
@pytest.mark.sweep
def test_a_method_patched_onto_an_instance_is_followed_or_refused(part):
    kind = overriding.subject_class(part, gpytorch)
    for member in sorted(overriding.members_used(part) - BOOKKEEPING):
        # Python looks special methods up on the class, and the others here have run or been bound by now.
        early = member.startswith(("__", "_init", "_prepare", "_locs", "default_")) or member.endswith(
            ("_param", "_closure")
        )
        if early or isinstance(inspect.getattr_static(kind, member), property):
            continue
        try:
            assert not stages_that_differ(part, member, by_patch(member), by_patch(member)), member
        except NotImplementedError as error:
            assert member in str(error) and member not in MUST_BE_HONORED


@each_part()
def test_a_forward_hook_changes_the_call_as_an_override_would(part):
    # GPyTorch runs no hooks. A ScaleKernel calls its base's forward, and not the base itself.
    member = "forward" if part == "scaled_rbf" else "__call__"
    assert not stages_that_differ(part, member, by_hook(), by_subclass(member, False))


def ways_to_change(part):
    gaussian = issubclass(overriding.subject_class(part, covary), covary.likelihoods._GaussianLikelihoodBase)
    member = "_shaped_noise_covar" if gaussian else "forward"
    return {"subclass": by_subclass(member, False), "patch": by_patch(member), "hook": by_hook()}


def oracle_of(part, way, model):
    """GPyTorch's model with the same change and parameters."""
    hooked = by_subclass("forward" if part == "scaled_rbf" else "__call__", False)
    theirs = built(part, gpytorch, hooked if way == "hook" else ways_to_change(part)[way])
    for name, parameter in model.named_parameters():
        theirs.get_parameter(name).data = parameter.detach().clone()
    for name, bound in theirs.named_buffers():
        if name.endswith(("noise_constraint.lower_bound", "noises_constraint.lower_bound")):  # which a fit moves
            bound.copy_(model.get_buffer(name))
    return theirs


@pytest.mark.parametrize("way", ["subclass", "patch", "hook"])
@each_part({"scaled_rbf", "learned_noise"})
def test_fitting_and_freezing_keep_the_change(part, way):
    model = built(part, covary, ways_to_change(part)[way])
    is_exact = isinstance(model, covary.models.ExactGP)
    report = covary.fit(model, *(() if is_exact else (model.x, model.y)), max_iterations=3)
    x, theirs = model.points(3), oracle_of(part, way, model)
    latent = model(x)
    close(covary.freeze(model)(x), (latent.mean, latent.variance), 1e-6)
    if isinstance(model.likelihood, covary.likelihoods._GaussianLikelihoodBase):
        observed = model.likelihood(latent, [x])
        close(covary.freeze(model, likelihood=model.likelihood)(x), (observed.mean, observed.variance), 1e-6)
    if is_exact and part != "inducing":
        with builders.exactly(), gpytorch.settings.lazily_evaluate_kernels(way != "hook"):
            close(report.objective, overriding.objective(gpytorch, theirs).item(), 1e-5)


WAYS = {"subclass": by_subclass("forward", False), "patch": by_patch("forward"), "hook": by_hook()}
each_way = pytest.mark.parametrize("adapt", WAYS.values(), ids=WAYS)


def scaled(kernel):
    result = covary.kernels.ScaleKernel(kernel)
    result.outputscale = overriding.FACTOR
    return result


def sparse(wrap, adapt):
    likelihood = covary.likelihoods.GaussianLikelihood()
    base, points = wrap(covary.kernels.RBFKernel()), torch.tensor([[0.1], [0.5], [0.9]])
    return adapt(covary.kernels.InducingPointKernel)(base, points, likelihood), likelihood


@each_way
def test_an_override_that_scales_a_sparse_kernel_scales_its_trace_term(adapt):
    x, y = torch.rand(20, 1), torch.randn(20)
    changed, reference = (
        builders.Exact(x, y, *sparse(lambda k: k, adapt)),
        builders.Exact(x, y, *sparse(scaled, lambda k: k)),
    )
    close(builders.loss(changed), builders.loss(reference), 1e-6)


def on_a_grid(base):
    return covary.kernels.GridKernel(base, [torch.linspace(0, 1, 12)])


STRUCTURES = {
    "tiles": (None, lambda base: base),
    "state_space": (covary.solvers.StateSpace(), lambda base: base),
    "vecchia": (covary.solvers.Vecchia(), lambda base: base),
    "conjugate_gradients": (covary.solvers.ConjugateGradients(), lambda base: base),
    "grid": (None, on_a_grid),
    "ski": (None, lambda base: covary.kernels.GridInterpolationKernel(base, 8, grid_bounds=[(0, 1)])),
    "additive": (None, lambda base: covary.kernels.AdditiveStructureKernel(base, 1)),
}


@each_way
@pytest.mark.parametrize("structure", STRUCTURES)
@pytest.mark.sweep
def test_a_solver_that_recognizes_a_kernel_does_not_skip_a_change(structure, adapt, small_blocks):
    (solver, wrap), x, y, z = (
        STRUCTURES[structure],
        torch.linspace(0, 1, 12)[:, None],
        torch.randn(12),
        torch.rand(3, 1),
    )

    def results(base):
        model = builders.Exact(x, y, wrap(base))
        model.solver = solver
        torch.manual_seed(0)
        return builders.loss(model), *builders.Moments(model.eval())(z)

    expected = results(scaled(covary.kernels.MaternKernel()))
    if structure == "state_space" and adapt is not WAYS["hook"]:
        with pytest.raises(TypeError, match="StateSpace"):
            results(adapt(covary.kernels.MaternKernel)())
    else:
        close(results(adapt(covary.kernels.MaternKernel)()), expected, 1e-5)


def test_pre_hooks_change_the_arguments_and_a_removed_hook_changes_nothing():
    kernel, likelihood, x = covary.kernels.RBFKernel(), covary.likelihoods.GaussianLikelihood(), torch.rand(4, 2)
    plain, doubled = kernel(x).to_dense(), kernel(2 * x).to_dense()
    with kernel.register_forward_pre_hook(lambda _, args: tuple(2 * side for side in args)):
        close([kernel(x).to_dense(), kernel(x, x.clone()).to_dense()], [doubled, doubled])
    close(kernel(x).to_dense(), plain)
    likelihood.register_forward_pre_hook(lambda _, args, __: (args, {"noise": torch.ones(4)}), with_kwargs=True)
    close(likelihood(covary.distributions.MultivariateNormal(torch.zeros(4), plain)).variance, torch.full((4,), 2.0))


@pytest.mark.parametrize("part", ["gaussian", "fixed_and_learned", "tasks"])
def test_a_fantasy_is_conditioned_wholly_under_its_own_likelihood(part):
    model = built(part, covary, by_subclass("get_fantasy_likelihood", False)).eval()
    z, noise = model.points(3), {"noise": torch.ones(2)} if "fixed" in part else {}
    model(z)
    fantasy = model.get_fantasy_model(model.points(2), model.train_targets[:2], **noise)
    assert all(
        (new != old).all() for new, old in zip(*(m.likelihood.parameters() for m in (fantasy, model)), strict=True)
    )
    close(fantasy(z).mean, fantasy.train().eval()(z).mean)


@pytest.mark.parametrize("tasks", [1, 2])
def test_a_hook_on_the_noise_model_of_task_numbers_applies(tasks):
    likelihood, numbers = (
        builders.scrambled(covary.likelihoods.HadamardGaussianLikelihood(tasks)),
        torch.arange(4) % tasks,
    )
    likelihood.noise_covar.register_forward_hook(lambda _, args, noise: noise * 2)
    found = likelihood(covary.distributions.MultivariateNormal(torch.zeros(4), torch.eye(4)), [numbers])
    close(found.variance, 1 + 2 * likelihood.noise[numbers])


def test_a_noise_model_keeps_its_class_when_its_noise_is_replaced():
    likelihood = built("known_noise", covary, by_subclass("forward", False)).likelihood
    likelihood.noise = torch.ones(2)
    fantasy = likelihood.get_fantasy_likelihood(noise=torch.ones(1))
    close(fantasy.noise_covar(shape=(3,)).diagonal(), torch.full((3,), overriding.FACTOR))


def test_noise_that_an_override_reads_from_the_inputs_gets_them_in_fit_and_freeze():
    class Growing(covary.likelihoods.noise_models.HomoskedasticNoise):
        def forward(self, *params, **kwargs):
            return covary.operators.DiagLinearOperator(self.noise * (1 + params[0][0][..., 0]))

    model, z = built("gaussian", covary), torch.rand(3, 2)
    model.likelihood.noise_covar = Growing()
    covary.fit(model, max_iterations=2)
    variance = covary.freeze(model, likelihood=model.likelihood)(z)[1]
    close(variance, model(z).variance + model.likelihood.noise * (1 + z[:, 0]))


def test_a_marginal_that_builds_its_own_distribution_keeps_the_model_s_solver():
    class Rebuilt(covary.likelihoods.GaussianLikelihood):
        def marginal(self, function_dist, *params, **kwargs):
            found = super().marginal(function_dist, *params, **kwargs)
            return covary.distributions.MultivariateNormal(found.mean, found.lazy_covariance_matrix)

    x, y = builders.data(30)
    models = [builders.Exact(x, y, None, kind()) for kind in (Rebuilt, covary.likelihoods.GaussianLikelihood)]
    exact = builders.loss(models[1])
    for model in models:
        model.solver = covary.solvers.Vecchia(2)
    close(builders.loss(models[0]), builders.loss(models[1]))
    assert not torch.isclose(builders.loss(models[0]), exact)


@pytest.mark.parametrize("part", ["index", "task_index"])
@pytest.mark.parametrize("members", [["_eval_covar_matrix"], ["covar_matrix"], ["_eval_covar_matrix", "covar_matrix"]])
def test_either_name_of_the_task_matrix_changes_it_once(part, members):
    def adapt(kind):
        for member in members:
            kind = by_subclass(member, member == "covar_matrix")(kind)
        return kind

    changed, plain = built(part, covary, adapt), built(part, covary)
    x = plain.points(4)
    close(changed.kernel(x).to_dense(), overriding.FACTOR * plain.kernel(x).to_dense())


def test_a_prior_on_the_task_noise_sees_an_overridden_matrix():
    prior = covary.priors.NormalPrior(0.0, 1.0)
    likelihood = by_subclass("_eval_covar_matrix", False)(covary.likelihoods.MultitaskGaussianLikelihood)(
        2, rank=1, task_prior=prior
    )
    ((_, module, _, read, _),) = likelihood.named_priors()
    close(read(module), overriding.FACTOR * (likelihood.task_noise_covar + likelihood.noise * torch.eye(2)))


def test_a_forward_of_one_s_own_may_use_a_name_that_is_otherwise_refused():
    class Features(covary.kernels.RFFKernel):
        def _featurize(self, x):
            return 2 * x

        def forward(self, x1, x2, **params):
            return self._featurize(x1) @ self._featurize(x2).mT

    x = torch.rand(3, 2)
    close(Features(2)(x).to_dense(), 4 * x @ x.T)


def wrap_in_a_closure(kernel):
    original = kernel.forward
    kernel.forward = lambda *args, **kwargs: 2 * original(*args, **kwargs)


def wrap_through_a_default(kernel):
    kernel.forward = lambda x1, x2, original=kernel.forward: 2 * original(x1, x2)


def wrap_through_a_global(kernel):
    script = {"kernel": kernel}
    exec("original = kernel.forward\nkernel.forward = lambda *args, **kwargs: 2 * original(*args, **kwargs)", script)


@pytest.mark.parametrize("patch", [wrap_in_a_closure, wrap_through_a_default, wrap_through_a_global])
def test_a_patch_that_calls_the_replaced_method_acts_on_each_copy_s_own_parameters(patch):
    model = built("rbf", covary).eval()
    patch(model.kernel)
    z = model.points(3)
    expected = model(z).mean
    frozen, twin = covary.freeze(model), copy.deepcopy(model)
    model.kernel.lengthscale = 0.05
    close([frozen(z)[0], twin(z).mean], [expected, expected])
    twin.kernel.lengthscale = 0.05
    close(twin(z).mean, model(z).mean)


@pytest.mark.parametrize("kind", ["base", "tasks", "override"])
def test_noise_stays_with_its_row_when_fit_shuffles_them(kind):
    likelihoods, tasks = covary.likelihoods, [2] if kind == "tasks" else []
    known, y = torch.logspace(-2, 1, 6 * 2 ** len(tasks)).view(6, *tasks), torch.randn(6, *tasks)

    class Stored(likelihoods.GaussianLikelihood):
        def _shaped_noise_covar(self, base_shape, *params, **kwargs):
            return covary.operators.DiagLinearOperator(known * self.noise)

    noise_model = likelihoods.noise_models.FixedGaussianNoise(known)
    likelihood = {
        "base": likelihoods._GaussianLikelihoodBase(noise_model),
        "tasks": likelihoods._MultitaskGaussianLikelihoodBase(2, noise_model),
        "override": Stored(),
    }[kind]
    model = overriding.variational(covary, likelihood, y, tasks)
    model.requires_grad_(False).mean.raw_constant.requires_grad_()
    report = covary.fit(model, model.x, y, max_iterations=1, learning_rate=1e-9)
    close(report.objective, overriding.objective(covary, model).item(), 1e-6)


def test_fit_trains_a_hyperparameter_whose_property_has_no_setter():
    class Stretched(covary.kernels.RBFKernel):
        @property
        def lengthscale(self):
            return 2 * super().lengthscale

    x = torch.linspace(0, 1, 15)[:, None]
    y = torch.sin(6 * x[:, 0]) + 0.1 * torch.randn(15)
    models = [builders.Exact(x, y, kind()) for kind in (Stretched, covary.kernels.RBFKernel)]
    close(*[covary.fit(model).objective for model in models], 1e-4)


@pytest.mark.parametrize("part", ["student", "poisson"])
def test_a_frozen_model_averages_over_the_samples_of_an_overridden_marginal(part):
    changed, plain = built(part, covary, by_subclass("marginal", False)), built(part, covary)
    found, expected = (covary.freeze(m.eval(), likelihood=m.likelihood)(m.points(3))[0] for m in (changed, plain))
    close(found, overriding.FACTOR * expected, 2e-3)  # fixed samples against quadrature


@each_way
@pytest.mark.parametrize(("kind", "combine"), [("AdditiveKernel", operator.add), ("ProductKernel", operator.mul)])
def test_a_changed_sum_or_product_stays_whole_in_a_longer_one(kind, combine, adapt):
    rbf, x = covary.kernels.RBFKernel(), torch.rand(3, 2)
    each = rbf(x).to_dense()
    longer = combine(adapt(getattr(covary.kernels, kind))(rbf, rbf), rbf)
    close(longer(x).to_dense(), combine(overriding.FACTOR * combine(each, each), each))
