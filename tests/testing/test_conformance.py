"""One suite runs over every family, and it catches what it says it does."""

import pytest
import torch
from support import builders
from support.builders import points
from support.families import EVERY

import covary
from covary import kernels, likelihoods
from covary.testing import ConformanceError, check_kernel, check_likelihood, check_model, check_solver

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

# Its forward lets rows influence each other, and so builds its matrix whole.
EXEMPT = {"coupled": ["independent_rows", "memory"]}


# Looking for leaks takes longer than all else together, so for most families it is a slow test.
SEARCHED = ["rbf", "hadamard", "deep", "kronecker", "ski", "plain", "lmc"]


@pytest.mark.parametrize(
    ("name", "skip"),
    [(name, [] if name in SEARCHED else ["leaks"]) for name in EVERY]
    + [pytest.param(name, [], marks=pytest.mark.slow) for name in EVERY if name not in SEARCHED],
)
@pytest.mark.sweep
def test_a_family_conforms(name, skip):
    model, x, y, likelihood = EVERY[name]()
    check_model(model, x, y, likelihood=likelihood, formats=[], skip=[*skip, *EXEMPT.get(name, ())])


@pytest.mark.parametrize(
    "build",
    [
        lambda: builders.kernel("composite", (2,)),
        lambda: builders.kernel("matern_12"),
        lambda: kernels.RBFKernelGrad(),
        lambda: kernels.AdditiveStructureKernel(kernels.MaternKernel(), builders.D),
    ],
)
@pytest.mark.sweep
def test_a_kernel_conforms(build):
    check_kernel(build(), points(9), formats=[], skip=["leaks"])


@pytest.mark.parametrize(
    ("likelihood", "targets", "latents"),
    [
        (likelihoods.GaussianLikelihood, lambda: torch.randn(9), None),
        (likelihoods.BernoulliLikelihood, lambda: torch.rand(9).round(), None),
        (likelihoods.StudentTLikelihood, lambda: torch.randn(9), None),
        (likelihoods.PoissonLikelihood, lambda: torch.randint(4, (9,)).double(), None),
        (likelihoods.BetaLikelihood, lambda: 0.1 + 0.8 * torch.rand(9), None),
        (lambda: likelihoods.SoftmaxLikelihood(2, 3), lambda: torch.randint(3, (9,)), 2),
        (lambda: likelihoods.MultitaskGaussianLikelihood(2), lambda: torch.randn(9, 2), 2),
    ],
)
@pytest.mark.sweep
def test_a_likelihood_conforms(likelihood, targets, latents):
    check_likelihood(likelihood(), targets(), latents=latents, formats=[])


def test_the_low_rank_solver_conforms():
    check_solver(covary.solvers.LowRank(), kernels.RFFKernel(3, builders.D), points(12))


def own_kernel(formula):
    class Own(kernels.Kernel):
        has_lengthscale = True

        def forward(self, x1, x2, diag=False, **params):
            return formula(self, ((x1.unsqueeze(-2) - x2.unsqueeze(-3)) / self.lengthscale).square().sum(-1), diag)

    return Own()


@pytest.mark.parametrize(
    ("promise", "formula"),
    [
        ("covariance", lambda k, r2, diag: 1 + r2),
        ("diagonal", lambda k, r2, diag: 2 + r2[..., 0] * 0 if diag else (-r2).exp()),
        ("blocks", lambda k, r2, diag: (-r2 / (1 + r2.amax((-2, -1), keepdim=True))).exp()),
        ("batches", lambda k, r2, diag: (-r2).exp() * len(r2) ** (r2.dim() - 2)),
        ("repeated_points", lambda k, r2, diag: (-r2.sqrt()).exp()),
        ("objective_gradient", lambda k, r2, diag: (-r2).exp() * k.lengthscale.detach()),
        ("leaks", lambda k, r2, diag: (-r2).exp() * torch.ones(1)),
        ("exporting", lambda k, r2, diag: (-r2).exp() * (2 if r2.shape[-2] > 100 else 1)),
    ],
)
def test_a_faulty_kernel_is_caught(promise, formula):
    with pytest.raises(ConformanceError, match=f"- {promise}: ") as caught:
        check_kernel(own_kernel(formula), points(12), skip=() if promise == "leaks" else ["leaks"])
    assert promise in caught.value.failures


def test_a_wrong_closed_form_is_caught_and_the_subject_is_left_alone():
    class Hasty(likelihoods.LaplaceLikelihood):
        def expected_log_prob(self, observations, function_dist):
            return self(function_dist.mean).log_prob(observations)

    likelihood, y = Hasty().float(), torch.linspace(-1, 1, 9)
    state = torch.get_rng_state()
    with pytest.raises(ConformanceError, match="expected_log_prob: "):
        check_likelihood(likelihood, y, formats=[], skip=["leaks"])
    assert likelihood.noise.dtype == torch.float32 and torch.equal(state, torch.get_rng_state())
    with pytest.raises(ValueError, match="Cannot skip speed: the promises are"):
        check_likelihood(likelihood, y, skip=["speed"])


def test_a_likelihood_that_cuts_off_its_gradient_is_caught():
    class Detached(likelihoods._OneDimensionalLikelihood):
        def forward(self, function_samples):
            return torch.distributions.Normal(function_samples.detach(), 1.0)

    with pytest.raises(ConformanceError, match="latent_gradient: "):
        check_likelihood(Detached(), torch.randn(9), formats=[], skip="leaks")


def test_the_suites_take_few_points_any_mode_and_single_names():
    with torch.inference_mode():
        check_solver(covary.solvers.Cholesky(), kernels.RBFKernel(), points(4), formats=".pt", skip="leaks")
        check_kernel(kernels.RBFKernel(), points(6), formats=[], skip="leaks")
    with pytest.raises(TypeError, match="not the class RBFKernel"):
        check_kernel(kernels.RBFKernel, points(6))
