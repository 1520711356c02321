"""Small models around every built-in part, written once for covary and GPyTorch, and ways to change such a part.

An entry of `PARTS` takes the library and ``adapt``, builds its subject from ``adapt(SomeClass)``, and returns a model.
"""

import inspect
import types
from functools import partial

import gpytorch
import torch

import covary
from support import builders

N, D, TASKS, FACTOR = 6, 2, 2, 1.3


# Models.


def _model_classes(gp):
    class Exact(gp.models.ExactGP):
        def __init__(self, x, y, likelihood, mean, kernel):
            super().__init__(x, y, likelihood)
            self.mean, self.kernel = mean, kernel

        def forward(self, x):
            mean, normals = self.mean(x), gp.distributions
            several = isinstance(self.likelihood, gp.likelihoods._MultitaskGaussianLikelihoodBase)
            return (normals.MultitaskMultivariateNormal if several else normals.MultivariateNormal)(
                mean, self.kernel(x)
            )

    class Variational(gp.models.ApproximateGP):
        def __init__(self, x, y, likelihood, latents=()):
            v, batch = gp.variational, torch.Size(latents)
            strategy = v.VariationalStrategy(self, x[:3], v.CholeskyVariationalDistribution(3, batch_shape=batch))
            strategy.variational_params_initialized.fill_(1)
            super().__init__(v.IndependentMultitaskVariationalStrategy(strategy, *latents) if latents else strategy)
            self.x, self.y, self.likelihood = x, y, likelihood
            self.mean, self.kernel = gp.means.ConstantMean(batch_shape=batch), gp.kernels.RBFKernel(batch_shape=batch)

        def forward(self, x):
            return gp.distributions.MultivariateNormal(self.mean(x), self.kernel(x))

    return types.SimpleNamespace(Exact=Exact, Variational=Variational)


_MODELS = {gp: _model_classes(gp) for gp in (covary, gpytorch)}


def _uniform(seed, *shape):
    return torch.rand(shape, generator=torch.Generator().manual_seed(seed))


def _real(count):
    return 0.6 * _uniform(count, count, D)


def _task_numbers(count):
    return (torch.arange(count) % TASKS).double().unsqueeze(-1)


def _with_task(count):
    return torch.cat([_real(count), _task_numbers(count)], -1)


def _one_hot(count):
    return torch.eye(2)[_uniform(count, count, 3).round().long()].flatten(1)


def exact(gp, kernel=None, mean=None, likelihood=None, tasks=None, points=_real, y=None):
    if tasks:
        likelihood = likelihood or gp.likelihoods.MultitaskGaussianLikelihood(tasks)
        mean = mean or gp.means.MultitaskMean(gp.means.ConstantMean(), tasks)
        kernel = kernel or gp.kernels.MultitaskKernel(gp.kernels.RBFKernel(), tasks)
    y = _uniform(1, N, *[tasks] if tasks else []) if y is None else y
    parts = likelihood or gp.likelihoods.GaussianLikelihood(), mean or gp.means.ConstantMean()
    model = _MODELS[gp].Exact(points(N), y, *parts, kernel or gp.kernels.RBFKernel())
    model.points = points
    return model


def variational(gp, likelihood, y, latents=()):
    model = _MODELS[gp].Variational(_real(N), y, likelihood, latents)
    model.points = _real
    return model


def _prior(gp):
    return gp.priors.GammaPrior(2.0, 1.5)


def _matrix_prior(gp):
    return gp.priors.NormalPrior(0.0, 1.0)


def _kernel(name, *args, tasks=None, points=_real, priors=(), scaled=False, **options):
    def build(gp, adapt):
        given = [arg(gp.kernels) if callable(arg) else arg for arg in args]
        kernel = adapt(getattr(gp.kernels, name))(*given, **options, **{f"{p}_prior": _prior(gp) for p in priors})
        return exact(gp, gp.kernels.ScaleKernel(kernel) if scaled else kernel, tasks=tasks, points=points)

    return build


def _rbf(k):
    return k.RBFKernel()


def _manhattan(a, b):
    return (a.unsqueeze(-2) - b.unsqueeze(-3)).abs().sum(-1)


def _inducing(gp, adapt):
    likelihood = gp.likelihoods.GaussianLikelihood()
    kernel = adapt(gp.kernels.InducingPointKernel)(gp.kernels.RBFKernel(), _real(3), likelihood)
    return exact(gp, kernel, likelihood=likelihood)


def _index(gp, adapt):
    return exact(gp, adapt(gp.kernels.IndexKernel)(TASKS, prior=_matrix_prior(gp)), points=_task_numbers)


def _task_kernel(gp, adapt):
    kernel = gp.kernels.MultitaskKernel(gp.kernels.RBFKernel(), TASKS)
    kernel.task_covar_module = adapt(gp.kernels.IndexKernel)(TASKS)
    return exact(gp, kernel, tasks=TASKS)


def _mean(name, *args, tasks=None, priors=()):
    def build(gp, adapt):
        given = [arg(gp.means) if callable(arg) else arg for arg in args]
        options = {f"{p}_prior": _matrix_prior(gp) for p in priors}
        return exact(gp, mean=adapt(getattr(gp.means, name))(*given, **options), tasks=tasks)

    return build


def _gaussian(name, *args, tasks=None, points=_real, priors=(), is_exact=True, **options):
    def build(gp, adapt):
        beliefs = {f"{p}_prior": _matrix_prior(gp) for p in priors}
        likelihood = adapt(getattr(gp.likelihoods, name))(*args, **options, **beliefs)
        if is_exact:
            return exact(gp, likelihood=likelihood, tasks=tasks, points=points)
        return variational(gp, likelihood, _uniform(1, N, *[tasks] if tasks else []), [tasks] if tasks else ())

    return build


def _known():
    return 0.1 + torch.arange(N, dtype=torch.float64) / 20


def _dirichlet(gp, adapt):
    likelihood = adapt(gp.likelihoods.DirichletClassificationLikelihood)(torch.arange(N) % 3, dtype=torch.float64)
    kernel = gp.kernels.RBFKernel(batch_shape=torch.Size([3]))
    return exact(gp, kernel, likelihood=likelihood, y=likelihood.transformed_targets)


def _other(name, targets, *args, priors=(), latents=()):
    def build(gp, adapt):
        likelihood = adapt(getattr(gp.likelihoods, name))(*args, **{f"{p}_prior": _prior(gp) for p in priors})
        return variational(gp, likelihood, targets(_uniform(1, N)), latents)

    return build


def _quadrature(gp, adapt):
    likelihood = gp.likelihoods.StudentTLikelihood()
    likelihood.quadrature = adapt(gp.utils.quadrature.GaussHermiteQuadrature1D)()
    return variational(gp, likelihood, _uniform(1, N))


def _noise(name, place="noise_covar"):
    def build(gp, adapt):
        kind, likelihoods, points = adapt(getattr(gp.likelihoods.noise_models, name)), gp.likelihoods, _real
        if name == "MultitaskHomoskedasticNoise":
            likelihood, points = likelihoods.HadamardGaussianLikelihood(TASKS, task_feature_index=D), _with_task
            noise = kind(TASKS)
        elif name == "HeteroskedasticNoise":
            likelihood, noise = likelihoods._GaussianLikelihoodBase(None), kind(exact(gp))
        elif name == "FixedGaussianNoise":
            likelihood, noise = likelihoods.FixedNoiseGaussianLikelihood(_known()), kind(_known())
        elif place == "second_noise_covar":
            likelihood, noise = likelihoods.FixedNoiseGaussianLikelihood(_known(), True), kind()
        else:
            likelihood, noise = likelihoods.GaussianLikelihood(), kind(_prior(gp))
        setattr(likelihood, place, noise)
        return exact(gp, likelihood=likelihood, points=points)

    return build


def _counts(u):
    return (4 * u).round()


def _one_feature(count):
    return _real(count)[:, :1]


_AXIS = torch.linspace(0, 1, N, dtype=torch.float64)

KERNELS = {
    "rbf": _kernel("RBFKernel", priors=["lengthscale"]),
    "scaled_rbf": _kernel("RBFKernel", scaled=True, active_dims=[1]),
    "matern": _kernel("MaternKernel", ard_num_dims=D),
    "rq": _kernel("RQKernel"),
    "piecewise": _kernel("PiecewisePolynomialKernel", 1),
    "periodic": _kernel("PeriodicKernel", priors=["period_length"]),
    "cosine": _kernel("CosineKernel", points=_one_feature, priors=["period_length"]),
    "spectral_mixture": _kernel("SpectralMixtureKernel", 2, D),
    "spectral_delta": _kernel("SpectralDeltaKernel", D, 4),
    "linear": _kernel("LinearKernel", priors=["variance"]),
    "polynomial": _kernel("PolynomialKernel", 2, priors=["offset"]),
    "constant": _kernel("ConstantKernel", priors=["constant"]),
    "scale": _kernel("ScaleKernel", _rbf, priors=["outputscale"]),
    "sum": _kernel("AdditiveKernel", _rbf, _rbf),
    "product": _kernel("ProductKernel", _rbf, _rbf),
    "additive_structure": _kernel("AdditiveStructureKernel", _rbf, D),
    "product_structure": _kernel("ProductStructureKernel", _rbf, D),
    "newton_girard": _kernel("NewtonGirardAdditiveKernel", _rbf, D),
    "arc": _kernel("ArcKernel", _rbf, priors=["radius"]),
    "cylindrical": _kernel("CylindricalKernel", 2, _rbf, priors=["alpha"]),
    "hamming": _kernel("HammingIMQKernel", 2, points=_one_hot, priors=["alpha", "beta"]),
    "distributional": _kernel("DistributionalInputKernel", lambda k: _manhattan),
    "symmetrized_kl": _kernel("GaussianSymmetrizedKLKernel"),
    "index": _index,
    "task_index": _task_kernel,
    "multitask": _kernel("MultitaskKernel", _rbf, TASKS, tasks=TASKS),
    "lcm": _kernel("LCMKernel", lambda k: [_rbf(k), _rbf(k)], TASKS, tasks=TASKS),
    "rbf_grad": _kernel("RBFKernelGrad", tasks=1 + D),
    "rbf_grad_grad": _kernel("RBFKernelGradGrad", tasks=1 + 2 * D),
    "matern_grad": _kernel("Matern52KernelGrad", tasks=1 + D),
    "polynomial_grad": _kernel("PolynomialKernelGrad", 2, tasks=1 + D),
    "rff": _kernel("RFFKernel", 2, D),
    "inducing": _inducing,
    "grid": _kernel("GridKernel", _rbf, [_AXIS], points=lambda n: _AXIS[:, None] if n == N else _one_feature(n)),
    "ski": _kernel("GridInterpolationKernel", _rbf, 8, grid_bounds=[(-0.2, 0.8)], points=_one_feature),
}
MEANS = {
    "zero_mean": _mean("ZeroMean"),
    "constant_mean": _mean("ConstantMean", priors=["constant"]),
    "linear_mean": _mean("LinearMean", D),
    "multitask_mean": _mean("MultitaskMean", lambda m: m.ConstantMean(), TASKS, tasks=TASKS),
    "constant_mean_grad": _mean("ConstantMeanGrad", tasks=1 + D),
    "constant_mean_grad_grad": _mean("ConstantMeanGradGrad", tasks=1 + 2 * D),
    "linear_mean_grad": _mean("LinearMeanGrad", D, tasks=1 + D),
    "linear_mean_grad_grad": _mean("LinearMeanGradGrad", D, tasks=1 + 2 * D),
}
LIKELIHOODS = {
    "gaussian": _gaussian("GaussianLikelihood"),
    "gaussian_elbo": _gaussian("GaussianLikelihood", is_exact=False),
    "missing": _gaussian("GaussianLikelihoodWithMissingObs", is_exact=False),
    "fixed": _gaussian("FixedNoiseGaussianLikelihood", _known()),
    "fixed_and_learned": _gaussian("FixedNoiseGaussianLikelihood", _known(), True),
    "dirichlet": _dirichlet,
    "tasks": _gaussian("MultitaskGaussianLikelihood", TASKS, tasks=TASKS),
    "correlated_tasks": _gaussian("MultitaskGaussianLikelihood", TASKS, 1, tasks=TASKS),
    "tasks_elbo": _gaussian("MultitaskGaussianLikelihood", TASKS, tasks=TASKS, is_exact=False),
    "hadamard": _gaussian("HadamardGaussianLikelihood", TASKS, points=_with_task, task_feature_index=D),
    "bernoulli": _other("BernoulliLikelihood", torch.round),
    "laplace": _other("LaplaceLikelihood", torch.sin, priors=["noise"]),
    "student": _other("StudentTLikelihood", torch.sin, priors=["noise", "deg_free"]),
    "beta": _other("BetaLikelihood", torch.sigmoid, priors=["scale"]),
    "poisson": _other("PoissonLikelihood", _counts),
    "negative_binomial": _other("NegativeBinomialLikelihood", _counts, priors=["probs"]),
    "softmax": _other("SoftmaxLikelihood", lambda u: u.round().long(), TASKS, 3, latents=[TASKS]),
    "quadrature": _quadrature,
}
NOISE_MODELS = {
    "learned_noise": _noise("HomoskedasticNoise"),
    "second_noise": _noise("HomoskedasticNoise", "second_noise_covar"),
    "task_noise": _noise("MultitaskHomoskedasticNoise"),
    "known_noise": _noise("FixedGaussianNoise"),
    "predicted_noise": _noise("HeteroskedasticNoise"),
}
PARTS = KERNELS | MEANS | LIKELIHOODS | NOISE_MODELS


def built(part, gp, adapt=lambda kind: kind):
    """The model, whose parameters are the same in both libraries."""
    torch.manual_seed(0)
    model = PARTS[part](gp, adapt)
    for name, tensor in [*model.named_parameters(), *[b for b in model.named_buffers() if "randn" in b[0]]]:
        values = _uniform(len(name), *tensor.shape) - 0.3
        tensor.data = values.tril() + torch.eye(3) if "chol_" in name else values
    return model


# What a user does with a model.


def _inputs(model):
    return model.train_inputs[0] if hasattr(model, "train_inputs") else model.x


def objective(gp, model, kind="VariationalELBO"):
    model.train()
    torch.manual_seed(0)
    x = _inputs(model)
    if hasattr(model, "train_inputs"):
        return gp.mlls.ExactMarginalLogLikelihood(model.likelihood, model)(model(x), model.train_targets, [x]).sum()
    terms = getattr(gp.mlls, kind)(model.likelihood, model, N, combine_terms=False)(model(x), model.y)
    # GPyTorch counts the priors of a likelihood twice if the model holds it too.
    return terms[0] - terms[1] + terms[2] / (2 if gp is gpytorch else 1)


def _training(gp, model, kind="VariationalELBO"):
    value = objective(gp, model, kind)
    # GPyTorch gives a noise model only part of its gradient.
    learned = [p for name, p in sorted(model.named_parameters()) if p.requires_grad and "noise_model" not in name]
    return [value, *torch.autograd.grad(value, learned, materialize_grads=True)]


def _prediction(gp, model):
    latent = model.eval()(model.points(3))
    return [latent.mean, latent.variance]


def _observation(gp, model):
    x = model.points(3)
    latent = model.eval()(x)
    torch.manual_seed(0)
    found = model.likelihood(latent, [x], **_noise_at(gp, model, 3))
    return [found.probs] if isinstance(found, torch.distributions.Categorical) else [found.mean, found.variance]


def _conditional(gp, model):
    x = model.points(3)
    values = model.eval()(x).mean
    found = model.likelihood(values, [x], **_noise_at(gp, model, 3))
    return [found.probs] if isinstance(found, torch.distributions.Categorical) else [found.mean, found.variance]


def _noise_at(gp, model, count):
    known = isinstance(model.likelihood, gp.likelihoods.FixedNoiseGaussianLikelihood)
    return {"noise": torch.full((*model.likelihood.noise.shape[:-1], count), 0.2)} if known else {}


def _fantasy(gp, model):
    _prediction(gp, model)
    targets = model.train_targets
    targets = targets[:2] if len(targets) == N else targets[..., :2]
    return _prediction(gp, model.get_fantasy_model(model.points(2), targets, **_noise_at(gp, model, 2)))


def _setting(gp, model):
    """Set each hyperparameter as a user does, and then each that has a prior as a sampler does."""
    for name, _, constraint in list(model.named_parameters_and_constraints()):
        owner, _, raw = name.rpartition(".")
        if constraint is not None:
            module = model.get_submodule(owner)
            setattr(module, raw.removeprefix("raw_"), constraint.transform(torch.zeros_like(getattr(module, raw))))
    found = [p.detach().clone() for _, p in sorted(model.named_parameters())]
    for _, module, _, read, write in model.named_priors():
        if write is not None:
            write(module, 0.8 * read(module).detach())
    return found + [p.detach().clone() for _, p in sorted(model.named_parameters())]


def stages(model):
    shared = {"training": _training, "prediction": _prediction, "observation": _observation}
    if hasattr(model, "train_inputs"):
        own = {"fantasy": _fantasy}
    else:
        own = {"predictive_training": partial(_training, kind="PredictiveLogLikelihood")}
    return shared | {"conditional": _conditional} | own | {"setting": _setting}


def outcomes(part, gp, adapt=lambda kind: kind):
    """The tensors that each stage gives. A stage that GPyTorch cannot run is left out."""
    found = {}
    with builders.exactly():
        model = built(part, gp, adapt)
        for name, stage in stages(model).items():
            try:
                found[name] = [tensor.detach() for tensor in stage(gp, model)]
            except Exception:
                if gp is covary:
                    raise
    return found


# Recording and changing members.


def members_used(part):
    """GPyTorch's own methods and properties that it uses on the part, from construction to fantasies."""
    used = set()

    def recording(kind):
        own = {name for base in kind.__mro__ if base.__module__.startswith("gpytorch") for name in vars(base)}
        own = {n for n in own if isinstance(inspect.getattr_static(kind, n), types.FunctionType | property)}

        class Recording(kind):
            def __getattribute__(self, name):
                if name in own:
                    used.add(name)
                return super().__getattribute__(name)

            def __call__(self, *args, **kwargs):
                used.add("__call__")
                return super().__call__(*args, **kwargs)

        return Recording

    outcomes(part, gpytorch, recording)
    return used


def changed(value):
    """Something of the same kind with other numbers, or the value itself if it holds none."""
    if isinstance(value, gpytorch.distributions.MultivariateNormal | covary.distributions.MultivariateNormal):
        return type(value)(value.mean + 0.1, value.lazy_covariance_matrix * FACTOR)
    if isinstance(value, gpytorch.distributions.Delta | covary.distributions.Delta):
        return type(value)(value.mean * FACTOR)
    if isinstance(value, torch.distributions.Bernoulli):
        return torch.distributions.Bernoulli(value.probs**FACTOR)
    if isinstance(value, torch.distributions.Categorical):
        return torch.distributions.Categorical(logits=value.logits * FACTOR)
    if isinstance(value, torch.distributions.Independent):
        return torch.distributions.Independent(changed(value.base_dist), value.reinterpreted_batch_ndims)
    if isinstance(value, torch.distributions.Distribution):
        return torch.distributions.Normal(value.mean * FACTOR, value.stddev)
    if isinstance(value, torch.Tensor):
        return value * FACTOR if value.is_floating_point() else value
    if hasattr(value, "to_dense"):
        return value * FACTOR
    if type(value) in (tuple, list):
        return type(value)(changed(item) for item in value)
    return value


def _changed_call(name, method, *args, **kwargs):
    if args and (name.startswith("_set_") or name.endswith("_closure")):
        return method(*args[:-1], 1.1 * torch.as_tensor(args[-1]), **kwargs)
    result = method(*args, **kwargs)
    if name == "get_fantasy_likelihood":
        for tensor in result.parameters():
            tensor.data = tensor.data + 0.5
    return changed(result)


def by_subclass(name, is_property, calls=None):
    """An ``adapt`` that overrides a member, and notes in ``calls`` when that runs."""

    def adapt(kind):
        def member(self, *args, **kwargs):
            if calls is not None:
                calls.append(name)
            inherited = getattr(super(subclass, self), name)
            return changed(inherited) if is_property else _changed_call(name, inherited, *args, **kwargs)

        setter = getattr(getattr(kind, name, None), "fset", None)
        subclass = type("Changed", (kind,), {name: property(member, setter) if is_property else member})
        return subclass

    return adapt


def by_patch(name):
    """An ``adapt`` that replaces a method on one instance."""

    def member(self, *args, **kwargs):
        return _changed_call(name, partial(getattr(type(self), name), self), *args, **kwargs)

    return _after_construction(lambda subject: setattr(subject, name, types.MethodType(member, subject)))


def by_hook():
    """An ``adapt`` that changes what a call returns."""
    return _after_construction(lambda subject: subject.register_forward_hook(lambda _, args, result: changed(result)))


def _after_construction(change):
    def build(kind, *args, **kwargs):
        subject = kind(*args, **kwargs)
        change(subject)
        return subject

    return lambda kind: partial(build, kind)


def subject_class(part, gp):
    kinds = []
    PARTS[part](gp, lambda kind: kinds.append(kind) or kind)
    return kinds[0]
