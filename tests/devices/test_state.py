"""What a device has of its own: a generator, a thread for backward passes, a limit to its memory, or no float64."""

import copy

import gpytorch
import pytest
import torch
from support import builders, deep_models
from support import second_device as stand_in
from support.device_uses import fantasize, fit, freeze, moved, place, predict, prepared, sample, step
from support.oracles import close
from support.second_device import default_device, like_apple, nearly_full, second_device, with_own_generator
from torch.utils.checkpoint import checkpoint

import covary
import covary.testing
from covary import kernels, settings, solvers
from covary.errors import OutOfMemoryError

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::covary.errors.NumericalWarning")


# Its generator.


def fitted(parts, device, **options):
    model, (x,), y, likelihood = moved(parts, device)
    covary.fit(model, x, y, likelihood=likelihood, **{"max_iterations": 1, **options})
    return torch.nn.utils.parameters_to_vector(model.parameters()).detach().cpu()


def test_a_fit_s_seed_decides_the_device_s_draws_and_its_generator_is_put_back():
    parts = prepared("deep_gp")
    with second_device() as device, with_own_generator():
        first = fitted(parts, device, seed=1)
        torch.rand(5, device=device)
        before = stand_in.state.generator.get_state()
        assert torch.equal(fitted(parts, device, seed=1), first)
        assert not torch.equal(fitted(parts, device, seed=2), first)
        assert torch.equal(stand_in.state.generator.get_state(), before)


@pytest.mark.slow
def test_a_resumed_fit_goes_on_with_the_device_s_draws(tmp_path):
    parts, kept = prepared("deep_gp"), {"checkpoint": tmp_path / "fit.ckpt", "checkpoint_every": 0}
    calls = iter(range(4))

    def interrupt(*_):
        if next(calls, None) is None:
            raise KeyboardInterrupt

    with second_device() as device, with_own_generator():
        expected = fitted(parts, device, max_iterations=8)
        hook = parts[0].register_forward_pre_hook(interrupt)
        with pytest.raises(KeyboardInterrupt):
            fitted(parts, device, max_iterations=8, **kept)
        hook.remove()
        close(fitted(parts, device, max_iterations=8, **kept), expected, 1e-12)


@pytest.mark.parametrize(
    "call",
    [covary.freeze, lambda model: covary.inspect(model, torch.zeros(2, 3, device=stand_in.DEVICE))],
    ids=["freeze", "inspect"],
)
def test_looking_at_a_model_that_samples_leaves_the_device_s_generator(call):
    with second_device() as device, with_own_generator():
        model, before = deep_models.deep().to(device), stand_in.state.generator.get_state()
        if call is not covary.freeze:
            model(torch.zeros(2, 3, device=device))
            before = stand_in.state.generator.get_state()
        call(model)
        assert torch.equal(stand_in.state.generator.get_state(), before)


def test_a_model_that_samples_on_a_device_is_converted():
    with second_device() as device, with_own_generator():
        source, x = deep_models.deep(gpytorch).to(device), torch.randn(4, 3).to(device)
        source(x)
        before = stand_in.state.generator.get_state()
        assert isinstance(covary.from_gpytorch(source), covary.models.deep_gps.DeepGP)
        assert torch.equal(stand_in.state.generator.get_state(), before)


# Its thread for backward passes.


class Moody(kernels.Kernel):
    """A user's kernel that reads a setting."""

    has_lengthscale = True

    def forward(self, x1, x2, diag=False, **params):
        squared = self.covar_dist(x1 / self.lengthscale, x2 / self.lengthscale, square_dist=True, diag=diag)
        return torch.exp(-squared / settings.num_likelihood_samples.value())


def test_a_user_s_checkpoint_is_recomputed_under_the_caller_s_settings():
    kernel, x = Moody(), torch.rand(4, 2)

    def slope(device, run):
        there = copy.deepcopy(kernel).to(device)
        with settings.num_likelihood_samples(1):
            total = run(lambda x: there(x).to_dense().sum(), x.to(device))
            return torch.autograd.grad(total, there.raw_lengthscale)[0].cpu()

    with second_device() as device:
        close(slope(device, lambda *args: checkpoint(*args, use_reentrant=False)), slope("cpu", lambda f, x: f(x)))


@pytest.mark.parametrize("solver", [solvers.Cholesky(), solvers.Vecchia(4), solvers.ConjugateGradients()], ids=repr)
@pytest.mark.parametrize("again", [False, True])
def test_a_gradient_is_that_of_its_forward_pass_s_settings(solver, again, small_blocks):
    model = builders.Exact(torch.rand(20, 2), torch.randn(20), Moody())
    model.solver = solver

    def slopes(device, late):
        there = copy.deepcopy(model).to(device)
        with settings.num_likelihood_samples(1):
            value = builders.loss(there)
            found = None if late else torch.autograd.grad(value, list(there.parameters()), create_graph=again)
        found = found or torch.autograd.grad(value, list(there.parameters()), create_graph=again)
        return [each.detach().cpu() for each in found]

    expected = slopes("cpu", late=False)
    with second_device() as device:
        close([slopes(device, late=False), slopes(device, late=True), slopes("cpu", late=True)], [expected] * 3)


def test_a_backward_pass_that_factorizes_again_uses_the_same_jitter():
    def slope(device, late):
        x = torch.tensor([[0.0], [0.0], [1.0]], device=device)
        kernel = kernels.RBFKernel().to(device)
        with settings.cholesky_jitter(double_value=0.1):
            value = covary.distributions.MultivariateNormal(0 * x[:, 0], kernel(x)).log_prob(x[:, 0] + 1)
            found = None if late else torch.autograd.grad(value, kernel.raw_lengthscale, create_graph=True)
        return (found or torch.autograd.grad(value, kernel.raw_lengthscale, create_graph=True))[0].cpu()

    with second_device() as device:
        close([slope(device, False), slope(device, True), slope("cpu", True)], [slope("cpu", False)] * 3)


# Its memory.


@pytest.mark.parametrize("use", [step, predict, sample, fit, fantasize, freeze])
@pytest.mark.parametrize("name", ["rbf", "sgpr", "plain"])
def test_a_full_device_is_one_line_that_names_the_way_out(name, use, tmp_path):
    with second_device() as device:
        parts = moved(prepared(name), device)
        largest = parts[1][0].nbytes  # room for the inputs, and for no matrix over them
        with nearly_full(largest), pytest.raises(OutOfMemoryError) as caught:
            use(*parts, tmp_path)
    message = str(caught.value)
    assert isinstance(caught.value, torch.OutOfMemoryError) and message.startswith("CUDA out of memory.")
    assert "\n" not in message and "MiB" in message and "to the CPU" in message


@pytest.mark.parametrize(
    "words",
    [
        "MPS backend out of memory (MPS allocated: 8.00 GiB, max allowed: 9.07 GiB). Tried to allocate 2.00 GiB on it.",
        "Invalid buffer size: 37.25 GiB",
        "CUDA error: out of memory\nCUDA kernel errors might be asynchronously reported at some other API call.",
        "CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`",
    ],
)
def test_a_full_device_is_recognized_in_any_backend_s_words(words):
    class Failing(builders.Exact):
        def forward(self, x):
            raise RuntimeError(words)

    with pytest.raises(OutOfMemoryError, match=r"\A[^\n]*to the CPU\.\Z"):
        covary.fit(Failing(*builders.data(5)))


def test_a_model_predicts_as_before_once_there_is_room_again(tmp_path):
    parts = prepared("rbf")
    with second_device() as device:
        there = moved(parts, device)
        with nearly_full(500), pytest.raises(OutOfMemoryError):
            predict(*there, tmp_path)
        close(predict(*there, tmp_path), predict(*parts, tmp_path))


# No float64.


def nearly_noiseless(kernel, solver=None):
    x, likelihood = torch.rand(400, 1), covary.likelihoods.GaussianLikelihood()
    model = builders.Exact(x, (6 * x[:, 0]).sin(), kernel(likelihood), likelihood)
    model.solver, model.likelihood.noise = solver, 1.1e-4
    return model


def large():
    return kernels.ScaleKernel(kernels.RBFKernel()).initialize(outputscale=100.0)


DELICATE = {
    "dense": lambda: nearly_noiseless(lambda _: large()),
    "vecchia": lambda: nearly_noiseless(lambda _: large(), solvers.Vecchia(10)),
    "conjugate_gradients": lambda: nearly_noiseless(lambda _: large(), solvers.ConjugateGradients()),
    "sgpr": lambda: nearly_noiseless(lambda noise: kernels.InducingPointKernel(large(), torch.rand(20, 1), noise)),
}


@pytest.mark.parametrize("name", DELICATE)
@pytest.mark.parametrize("where", ["cpu", "apple"])
@pytest.mark.sweep
def test_a_model_too_ill_conditioned_for_float32_is_right_with_or_without_float64(name, where, float32):
    model, test = DELICATE[name]().eval(), torch.linspace(0, 1, 7)
    with torch.no_grad():
        expected = copy.deepcopy(model).double()(test.double())
        with place(where) as device:
            model, test = model.to(device), test.to(device)
            found = model(test)
            for mean, variance in ((found.mean, found.variance), covary.freeze(model)(test)):
                close(mean.cpu(), expected.mean, 1e-4)
                torch.testing.assert_close(variance.cpu().double(), expected.variance, rtol=0.02, atol=0)


# The default device.


@pytest.mark.slow
@pytest.mark.parametrize("where", ["device", "default_device", "cpu_under_a_default_device"])
def test_the_conformance_suites_run_where_their_subject_is(where):
    model, labels = builders.Exact(*builders.data(10)), torch.tensor([0.0, 1, 1, 0, 1, 0])
    with place(where) as device:
        covary.testing.check_model(model.to(device), skip=["memory", "exporting"])
        covary.testing.check_likelihood(covary.likelihoods.BernoulliLikelihood(), labels.to(device))


@pytest.mark.parametrize("name", builders.KERNELS)
def test_a_kernel_is_built_on_the_default_device(name):
    def entries():
        torch.manual_seed(0)
        return builders.kernel(name)(builders.points(4)).to_dense()

    expected = entries()
    with second_device() as device, default_device(device):
        found = entries()
    assert found.device == device
    close(found, expected)


def test_values_that_are_set_stay_on_their_model_s_device():
    kernel, noise = kernels.RBFKernel(), torch.full((3,), 0.5)
    likelihood = covary.likelihoods.FixedNoiseGaussianLikelihood(noise)
    with second_device() as device, default_device(device), like_apple():
        kernel.lengthscale, likelihood.noise = noise[0], 2 * noise
    close([kernel.lengthscale.item(), likelihood.noise.tolist()], [0.5, [1.0] * 3])


@pytest.mark.parametrize("where", ["device", "cpu_under_a_default_device", "apple"])
@pytest.mark.parametrize("kind", ["priors", "saas"])
@pytest.mark.slow
def test_sampled_hyperparameters_predict_anywhere(kind, where, float32):
    x, y = builders.data(8)
    kernel = kernels.RBFKernel(lengthscale_prior=covary.priors.GammaPrior(3.0, 6.0))
    model = covary.models.SaasGP(x, y) if kind == "saas" else builders.Exact(x, y, kernel)
    with place(where) as device:
        covary.sample_hyperparameters(model.to(device), warmup=5, samples=4, thinning=2, max_tree_depth=2)
        found = model(x[:3].to(device) / 2)
        found = found.mean, found.variance
    assert found[0].device == device
    expected = model.cpu()(x[:3] / 2)
    close(found, (expected.mean, expected.variance), 1e-3)
