"""Sparse and variational objectives are the textbook's in every composition, and never exceed the evidence."""

import math
import random
from typing import NamedTuple

import numpy as np
import pytest
import torch
from support import oracles
from support.builders import gradients, scrambled
from support.oracles import close

import covary
from covary import kernels as K
from covary import likelihoods as L
from covary import settings
from covary import variational as V
from covary.distributions import MultitaskMultivariateNormal, MultivariateNormal
from covary.variational.strategy import strategies_of

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

N, D, T = 11, 3, 2


def seeds(quick, total):
    return pytest.mark.parametrize(
        "seed", [pytest.param(seed, marks=[pytest.mark.slow] * (seed >= quick)) for seed in range(total)]
    )


class Model(covary.models.ExactGP):
    def __init__(self, x, y, likelihood, kernel, prior=None):
        super().__init__(x, y, likelihood)
        self.kernel, self.prior = kernel, prior or plainly

    def forward(self, x):
        return self.prior(self.kernel, x)


def normal(covariance):
    return MultivariateNormal(torch.zeros(covariance.shape[:-1], dtype=covariance.dtype), covariance)


def plainly(kernel, x):
    return normal(kernel(x))


def total(model, objective=covary.mlls.ExactMarginalLogLikelihood, **options):
    value = objective(model.likelihood, model)(model(*model.train_inputs), model.train_targets, **options)
    return value * (~model.train_targets.isnan()).sum()


def matrix(kernel, x, sparse, select=True):
    """The dense covariance, with or without its approximations."""
    if select and kernel.active_dims is not None:
        x = x[..., kernel.active_dims]
    if isinstance(kernel, K.InducingPointKernel):
        base, z = kernel.base_kernel, kernel.inducing_points
        cross = oracles.kernel_matrix(base, x, z)
        nystrom = cross @ torch.linalg.solve(oracles.kernel_matrix(base, z, z), cross.mT)
        return nystrom if sparse else oracles.kernel_matrix(base, x, x)
    if isinstance(kernel, K.ScaleKernel):
        return kernel.outputscale[..., None, None] * matrix(kernel.base_kernel, x, sparse, select=False)
    if isinstance(kernel, K.AdditiveKernel | K.ProductKernel):
        return (sum if isinstance(kernel, K.AdditiveKernel) else math.prod)(
            matrix(k, x, sparse) for k in kernel.kernels
        )
    if isinstance(kernel, K.LCMKernel):
        return sum(matrix(k, x, sparse) for k in kernel.covar_module_list)
    if isinstance(kernel, K.MultitaskKernel):
        index = kernel.task_covar_module
        tasks = index.covar_factor @ index.covar_factor.mT + index.var.diag_embed()
        return kron(matrix(kernel.data_covar_module, x, sparse), tasks)
    if isinstance(kernel, Doubled):
        return 2 * matrix(kernel.inner, x, sparse)
    return oracles.kernel_matrix(kernel, x, x, select=False)


def kron(points, tasks):
    return (points[..., :, None, :, None] * tasks[..., None, :, None, :]).flatten(-2).flatten(-3, -2)


def titsias(exact, sparse, noise, y):
    """The collapsed bound and the evidence, over the targets ``[rows]`` that are not NaN."""
    seen = ~y.isnan()
    exact, sparse, noise = (m[..., seen, :][..., seen] for m in torch.broadcast_tensors(exact, sparse, noise))
    y = y[seen].expand(exact.shape[:-1])
    trace = torch.linalg.solve(noise, exact - sparse).diagonal(0, -2, -1).sum(-1)
    return oracles.log_density(sparse + noise, y) - trace / 2, oracles.log_density(exact + noise, y)


class Doubled(K.Kernel):
    """A user's kernel, which hides what is inside it."""

    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, x1, x2, **params):
        return 2 * self.inner(x1, x2).to_dense()


def random_kernel(rng, likelihood, batch, depth, sparse=True):
    shape = {"batch_shape": torch.Size(batch if rng.random() < 0.6 else ())}
    kind = rng.choice(["scale", "sum", "product", "scale", "sum", "product", "own"]) if depth else "leaf"
    if kind == "leaf" and sparse:
        columns = rng.choice([None, (0, 2), (1, 2)])
        base = rng.choice([K.MaternKernel(1.5, **shape), K.ScaleKernel(K.MaternKernel(0.5, **shape), **shape)])
        return K.InducingPointKernel(base, torch.rand(3, 2 if columns else D), likelihood, columns)
    if kind == "leaf":
        return rng.choice([K.LinearKernel(**shape), K.RBFKernel(active_dims=[1], **shape), K.ConstantKernel(**shape)])
    first = random_kernel(rng, likelihood, batch, depth - 1, sparse)
    if kind in ("scale", "own"):
        return K.ScaleKernel(first, **shape) if kind == "scale" else Doubled(first)
    second = random_kernel(rng, likelihood, batch, rng.randrange(depth), rng.random() < 0.5)
    return first + second if kind == "sum" else second * first


def scrambled_but_for_points(model):
    points = {name: p.detach().clone() for name, p in model.named_parameters() if name.endswith("inducing_points")}
    scrambled(model).load_state_dict(points, strict=False)
    return model


def assert_is_titsias(model, covariance, noise, /, **options):
    """``covariance(sparse)`` is the dense prior covariance, with each point's tasks together."""
    with settings.observation_nan_policy("mask" if model.train_targets.isnan().any() else "ignore"):
        found = total(model, **options)
    bound, evidence = titsias(covariance(False), covariance(True), noise, model.train_targets.flatten())
    close(gradients(found, model.parameters()), gradients(bound, model.parameters()), 1e-7)
    assert (found < evidence).all()


def targets(rng, *shape):
    y = torch.randn(shape)
    return y.masked_fill(torch.rand(shape) < 0.3, math.nan) if rng.random() < 0.4 else y


@seeds(14, 150)
def test_the_collapsed_bound_of_a_random_kernel_is_titsias_s(seed):
    rng, x, known = random.Random(torch.manual_seed(seed).initial_seed()), torch.rand(N, D), 0.1 + torch.rand(N)
    batch, noise = rng.choice([(), (), (2,)]), rng.choice(["learned", "known", "both", "given"])
    likelihood = (
        L.GaussianLikelihood() if noise == "learned" else L.FixedNoiseGaussianLikelihood(known, noise == "both")
    )
    kernel = random_kernel(rng, likelihood, batch, rng.randint(1, 3))
    model = scrambled_but_for_points(Model(x, targets(rng, N), likelihood, kernel))
    options = {"noise": 3 * known} if noise == "given" else {}
    variances = options.get("noise", likelihood.noise.expand(N))
    assert_is_titsias(model, lambda sparse: matrix(kernel, x, sparse), variances.diag(), **options)


@seeds(10, 100)
def test_the_collapsed_bound_over_tasks_is_titsias_s(seed):
    rng, x = random.Random(torch.manual_seed(seed).initial_seed()), torch.rand(N, D)
    likelihood, layout = L.MultitaskGaussianLikelihood(T, rank=rng.choice([0, 1])), seed % 5
    first, second = (random_kernel(rng, likelihood, (), rng.randint(0, 2)) for _ in range(2))
    if layout < 3:
        shared = K.MultitaskKernel(first, T)
        kernel = [shared, K.ScaleKernel(shared), K.LCMKernel([first, second], T)][layout]
        covariance = lambda sparse: matrix(kernel, x, sparse)  # noqa: E731
        prior = lambda k, x: MultitaskMultivariateNormal(torch.zeros(N, T), k(x))  # noqa: E731
    else:
        kernel = (
            K.ScaleKernel(first, batch_shape=torch.Size([T])) if layout == 3 else torch.nn.ModuleList([first, second])
        )

        def covariance(sparse):
            each = matrix(kernel, x, sparse) if layout == 3 else [matrix(k, x, sparse) for k in kernel]
            return sum(kron(points, task.diag()) for points, task in zip(each, torch.eye(T), strict=True))

        def prior(k, x):
            if layout == 3:
                return MultitaskMultivariateNormal.from_batch_mvn(plainly(k, x))
            return MultitaskMultivariateNormal.from_independent_mvns([plainly(part, x) for part in k])

    model = scrambled_but_for_points(Model(x, targets(rng, N, T), likelihood, kernel, prior))
    own = likelihood.task_noise_covar if likelihood.rank else likelihood.task_noises.diag()
    assert_is_titsias(model, covariance, kron(torch.eye(N), own + likelihood.noise * torch.eye(T)))


MIXING = torch.linspace(-1, 1, N * N, dtype=torch.float64).view(N, N).sin()
BACKWARDS = torch.arange(N).flip(0)

# Each works on a kernel, and on a function that gives its dense matrix.
FORWARDS = {
    "called twice": lambda k, x: k(x) + 3 * k(x.flip(-1)),
    "squared": lambda k, x: k(x) * k(2 * x),
    "called and dropped": lambda k, x: (k(x), k(x[:4] + 5))[0],
    "scaled by hand": lambda k, x: 7 * k(x),
    "modulated": lambda k, x: k(x) * (x[:, :1] @ x[:, :1].T),
    "evaluated": lambda k, x: 7 * k(x).to_dense(),
    "aggregated": lambda k, x: MIXING @ k(x).to_dense() @ MIXING.T,
    "reordered": lambda k, x: k(x)[BACKWARDS][:, BACKWARDS],
    "against a copy": lambda k, x: k(x, x.clone()),
}


def sparse_model(forward, kind=K.InducingPointKernel):
    x, likelihood = torch.rand(N, D), L.GaussianLikelihood()
    kernel = kind(K.MaternKernel(), torch.rand(3, D), likelihood)
    return Model(x, torch.randn(N), likelihood, kernel, lambda k, x: normal(forward(k, x)))


@pytest.mark.parametrize("name", FORWARDS)
def test_the_collapsed_bound_follows_what_forward_does(name):
    model, forward = sparse_model(FORWARDS[name]), FORWARDS[name]

    def covariance(sparse):
        return forward(lambda x, _=None: matrix(model.kernel, x, sparse), model.train_inputs[0])

    assert_is_titsias(model, covariance, model.likelihood.noise * torch.eye(N))


@pytest.mark.parametrize("name", ["called twice", "scaled by hand", "evaluated"])
def test_a_loss_written_by_hand_gets_the_same_trace_term(name):
    model = sparse_model(FORWARDS[name])
    density = model.likelihood(model(*model.train_inputs)).log_prob(model.train_targets)
    close(density + sum(term.loss() for term in model.added_loss_terms()), total(model))


def test_a_trace_term_that_cannot_be_found_is_refused():
    with pytest.raises(RuntimeError, match="Keep the covariance lazy"):
        total(sparse_model(lambda k, x: (1 + torch.rand(())) * k(x).to_dense()))


def test_a_model_may_drop_its_trace_term():
    def without_term(kernel, x):
        covariance = kernel(x)
        kernel.update_added_loss_term("inducing_point_loss_term", None)
        return covariance

    model = sparse_model(without_term)
    covariance = matrix(model.kernel, model.train_inputs[0], True) + model.likelihood.noise * torch.eye(N)
    close(total(model), oracles.log_density(covariance, model.train_targets))


# Variational bounds.


class Latents(covary.models.ApproximateGP):
    def __init__(self, z, mixing, strategy=V.VariationalStrategy, shared=False):
        q = V.CholeskyVariationalDistribution(len(z), torch.Size([1 if shared else T]))
        inner = strategy(self, z, q, jitter_val=1e-10)
        wrappers = {
            "independent": lambda: V.IndependentMultitaskVariationalStrategy(inner, T),
            "mixed": lambda: V.LMCVariationalStrategy(inner, T, T, jitter_val=0.0),
        }
        super().__init__(wrappers.get(mixing, lambda: inner)())
        self.mixing, self.kernel = mixing, K.ScaleKernel(K.MaternKernel(1.5), batch_shape=torch.Size([T]))

    def forward(self, x):
        return plainly(self.kernel, x)

    def __call__(self, x, **options):
        output = super().__call__(x, **options)
        return MultitaskMultivariateNormal.from_batch_mvn(output) if self.mixing == "by hand" else output


class Dense(NamedTuple):
    mean: torch.Tensor
    variance: torch.Tensor
    divergence: torch.Tensor
    prior: torch.Tensor


def densely(model, x):
    (strategy,) = strategies_of(model)
    z, q = strategy.inducing_points, strategy._variational_distribution
    kzz, kxz, kxx = (oracles.kernel_matrix(model.kernel, a, b) for a, b in ((z, z), (x, z), (x, x)))
    mean, root = q.variational_mean.unsqueeze(-1), q.chol_variational_covar.tril()
    if type(strategy) is V.VariationalStrategy:
        mean, root = torch.linalg.cholesky(kzz) @ mean, torch.linalg.cholesky(kzz) @ root
    spread, weights = root @ root.mT, torch.linalg.solve(kzz, kxz.mT).mT
    variance = (kxx + weights @ (spread - kzz) @ weights.mT).diagonal(0, -2, -1)
    trace = torch.linalg.solve(kzz, spread + mean @ mean.mT).diagonal(0, -2, -1).sum(-1)
    divergence = (trace - len(z) + kzz.logdet() - spread.logdet()).sum() / 2
    mixing = getattr(model.variational_strategy, "lmc_coefficients", torch.eye(T))
    prior = sum(kron(points, row.outer(row)) for points, row in zip(kxx, mixing, strict=True))
    return Dense((weights @ mean)[..., 0].T @ mixing, variance.T @ mixing.square(), divergence, prior)


class SummedOverTasks(L.StudentTLikelihood):
    def expected_log_prob(self, *args):
        return super().expected_log_prob(*args).sum(-1)


def student(likelihood, f):
    return torch.distributions.StudentT(likelihood.deg_free, f, likelihood.noise.sqrt())


# Each with its targets and its textbook distribution.
LIKELIHOODS = {
    "bernoulli": (
        L.BernoulliLikelihood,
        torch.round,
        lambda _, f: torch.distributions.Bernoulli(torch.special.ndtr(f)),
    ),
    "student": (L.StudentTLikelihood, torch.sin, student),
    "summed": (SummedOverTasks, torch.sin, student),
    "poisson": (
        L.PoissonLikelihood,
        lambda u: (4 * u).round(),
        lambda _, f: torch.distributions.Poisson(torch.nn.functional.softplus(f)),
    ),
    "gaussian": (L.GaussianLikelihood, torch.sin, lambda part, f: torch.distributions.Normal(f, part.noise.sqrt())),
}


def stirred(x, *args, **options):
    model = Latents(torch.rand(4, D), *args, **options)
    model(x)
    return scrambled_but_for_points(model)


@pytest.mark.parametrize("mixing", ["independent", "mixed", "by hand"])
@pytest.mark.parametrize("name", LIKELIHOODS)
@pytest.mark.parametrize("rows", [T, N])
def test_a_bound_over_tasks_pays_the_divergence_once(name, mixing, rows):
    (kind, observe, conditional), x = LIKELIHOODS[name], torch.rand(rows, D)
    model, likelihood, y = stirred(x, mixing), kind(), observe(torch.rand(rows, T))
    dense, (nodes, weights) = densely(model, x), map(torch.tensor, np.polynomial.hermite_e.hermegauss(20))
    scores = conditional(likelihood, dense.mean + dense.variance.sqrt() * nodes[:, None, None]).log_prob(y)
    weights = (weights / weights.sum())[:, None, None]
    expected = {"VariationalELBO": weights * scores, "PredictiveLogLikelihood": (weights * scores.exp()).sum(0).log()}
    for objective, data in expected.items():
        found = getattr(covary.mlls, objective)(likelihood, model, num_data=50)(model(x), y)
        close(found, data.sum() / rows - dense.divergence / 50, 1e-4)


@seeds(8, 60)
def test_a_random_variational_bound_is_the_textbook_s_and_below_the_evidence(seed):
    rng, x, y = random.Random(torch.manual_seed(seed).initial_seed()), torch.rand(N, D), torch.randn(N, T)
    mixing = rng.choice(["independent", "mixed", "by hand"])
    strategy = rng.choice([V.VariationalStrategy, V.UnwhitenedVariationalStrategy])
    may_share = mixing != "by hand" and strategy is V.VariationalStrategy
    model = stirred(x, mixing, strategy, shared=may_share and rng.random() < 0.7)
    likelihood, dense = scrambled(L.MultitaskGaussianLikelihood(T)), densely(model, x)
    noise = likelihood.task_noises + likelihood.noise
    data = torch.distributions.Normal(dense.mean, noise.sqrt()).log_prob(y) - dense.variance / noise / 2
    found = N * covary.mlls.VariationalELBO(likelihood, model, N)(model(x), y)
    close(gradients(found, model.parameters()), gradients(data.sum() - dense.divergence, model.parameters()), 1e-6)
    assert found < oracles.log_density(dense.prior + noise.repeat(N).diag(), y.flatten())


@pytest.mark.parametrize("name", ["bernoulli", pytest.param("student", marks=pytest.mark.slow)])
def test_fit_learns_each_task_under_an_elementwise_likelihood(name):
    x = torch.linspace(0, 1, 80)[:, None]
    f = torch.cat([torch.sin(7 * x), torch.cos(7 * x)], -1)
    model, likelihood = Latents(x[::8], "independent"), LIKELIHOODS[name][0]()
    covary.fit(model, x, (f > 0).double() if name == "bernoulli" else f, likelihood=likelihood, max_iterations=40)
    assert (model(x).mean.sign() == f.sign()).double().mean() > 0.9


def on_points(kind):
    return lambda model, z: kind(model, z, V.CholeskyVariationalDistribution(len(z)), False)


def orthogonal(kind):
    return lambda model, z: V.OrthogonallyDecoupledVariationalStrategy(
        on_points(kind)(model, z), z + 0.1, V.DeltaVariationalDistribution(len(z))
    )


PLAIN = V.VariationalStrategy, V.UnwhitenedVariationalStrategy, V.CiqVariationalStrategy
TIGHT = {kind.__name__: on_points(kind) for kind in PLAIN} | {f"over {k.__name__}": orthogonal(k) for k in PLAIN}


@pytest.mark.parametrize("name", TIGHT)
@pytest.mark.sweep
def test_the_best_bound_with_every_point_inducing_is_the_evidence(name):
    class Full(covary.models.ApproximateGP):
        def __init__(self):
            super().__init__(TIGHT[name](self, x))
            self.kernel = K.MaternKernel(1.5)

        def forward(self, x):
            return plainly(self.kernel, x)

    def closure():
        search.zero_grad()
        loss = -5 * bound(model(x.flip(0)), y.flip(0))
        loss.backward()
        return loss

    x = torch.linspace(0, 3, 5)[:, None]
    model, likelihood, y = Full(), L.GaussianLikelihood(), 3 * torch.sin(2 * x[:, 0])
    bound = covary.mlls.VariationalELBO(likelihood, model, 5)
    search = torch.optim.LBFGS(model.variational_parameters(), max_iter=40, line_search_fn="strong_wolfe")
    model(x.flip(0))
    search.step(closure)
    evidence = oracles.log_density(matrix(model.kernel, x, False) + likelihood.noise * torch.eye(5), y)
    assert evidence - 0.02 < -closure() < evidence + 1e-4


def test_a_gplvm_over_tasks_pays_as_much_as_one_over_a_batch():
    class Embedded(Latents):
        def __init__(self, mixing):
            super().__init__(torch.eye(D), mixing)
            prior = covary.priors.NormalPrior(torch.zeros(N, D), torch.ones(N, D))
            self.X = covary.models.gplvm.VariationalLatentVariable(N, T, D, torch.ones(N, D), prior)

    found, y = [], torch.randn(N, T)
    for mixing in ("independent", "batch"):
        torch.manual_seed(0)
        model = Embedded(mixing)
        bound = covary.mlls.VariationalELBO(L.GaussianLikelihood(), model, N)
        found.append(bound(model(model.X()), y.T if mixing == "batch" else y).sum())
    close(*found)


# The unwhitened prior.


class Unwhitened(covary.models.ApproximateGP):
    def __init__(
        self, z, family=V.CholeskyVariationalDistribution, strategy=V.UnwhitenedVariationalStrategy, **options
    ):
        super().__init__(strategy(self, z, family(len(z), mean_init_std=0), False, **options))
        self.kernel = K.ScaleKernel(K.RBFKernel())

    def forward(self, x, gain=1.0):
        return normal(gain * self.kernel(x))


@pytest.mark.parametrize("options", [{}, {"gain": 3.0}])
@pytest.mark.parametrize("jitter", [None, 1e-5, 0.1])
@pytest.mark.parametrize("at_own_points", [False, True])
def test_an_unwhitened_q_starts_at_the_prior_of_its_divergence(at_own_points, jitter, options):
    z = torch.linspace(0, 1, 12)
    model, x = Unwhitened(z, jitter_val=jitter), z if at_own_points else torch.rand(12)
    strategy, bound = (
        model.variational_strategy,
        covary.mlls.VariationalELBO(L.GaussianLikelihood(), model, 1, 1, False),
    )
    close(bound(model(x, **options), x)[1], torch.tensor(0.0), 1e-6)
    strategy._variational_distribution.variational_mean.data.normal_()
    paid = bound(model(x, **options), x)[1]
    sides = strategy.variational_distribution, strategy.prior_distribution
    plain = [torch.distributions.MultivariateNormal(side.mean, side.covariance_matrix) for side in sides]
    close([paid, strategy.kl_divergence()], [torch.distributions.kl_divergence(*plain)] * 2, 1e-6)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_adam_trains_an_unwhitened_classifier_on_its_inducing_points(dtype):
    x = torch.linspace(0, 1, 10, dtype=dtype)
    model, labels = Unwhitened(x).to(dtype), (x > 0.5).to(dtype)
    bound, adam = (
        covary.mlls.VariationalELBO(L.BernoulliLikelihood(), model, 10),
        torch.optim.Adam(model.parameters(), 0.1),
    )
    for _ in range(50):
        adam.zero_grad()
        (-bound(model(x), labels)).backward()
        adam.step()
    assert bound(model(x), labels) > -0.9
    assert torch.equal(model.eval()(x).mean > 0, labels > 0)


@pytest.mark.parametrize("family", [V.NaturalVariationalDistribution, V.TrilNaturalVariationalDistribution])
def test_second_derivatives_of_a_natural_gradient_are_right_or_refused(family):
    model, x = Unwhitened(torch.linspace(0, 3, 4), family, V.VariationalStrategy), 3 * torch.rand(9)
    bound, q = (
        covary.mlls.VariationalELBO(L.GaussianLikelihood(), model, 9),
        strategies_of(model)[0]._variational_distribution,
    )
    scale = model.kernel.base_kernel.raw_lengthscale

    def size_of_gradient():
        return sum(
            g.square().sum() for g in torch.autograd.grad(bound(model(x), x), [*q.parameters()], create_graph=True)
        )

    before = size_of_gradient()
    (slope,) = torch.autograd.grad(before, scale, retain_graph=True)
    for parameter in q.parameters():
        with pytest.raises(NotImplementedError, match="natural gradients"):
            torch.autograd.grad(before, parameter, retain_graph=True)
    scale.data += 1e-7
    close(slope.sum(), (size_of_gradient() - before) / 1e-7, 1e-5)
