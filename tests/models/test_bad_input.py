"""Bad input gets an error that names the cause. Awkward input just works."""

import math

import pytest
import torch
from support import builders, oracles
from support.builders import Exact, Moments, data, gradients, loss, points
from support.oracles import close

import covary
from covary import kernels, settings
from covary.errors import DeviceError, GPInputWarning, NanError, NotPSDError, ShapeError
from covary.likelihoods import FixedNoiseGaussianLikelihood, GaussianLikelihood


def predict(model):
    return model.eval()(points(3).to(model.train_targets.device)).mean


every_use = pytest.mark.parametrize("use", [loss, predict, covary.fit, covary.freeze])


@every_use
@pytest.mark.parametrize(("value", "word"), [(math.nan, "NaN"), (-math.inf, "infinite")])
@pytest.mark.parametrize(
    ("tensor", "name", "where"),
    [
        (lambda m: m.train_targets, "train_targets", "of 10, the first at index 2"),
        (lambda m: m.train_inputs[0][:, 1], "train_inputs", r"of 40, the first at index \(2, 1\)"),
        (lambda m: m.likelihood.noise_covar.noise, "noise", "of 10, the first at index 2"),
        (lambda m: m.mean_module.weights[:, 0], "mean_module.weights", r"of 4, the first at index \(2, 0\)"),
    ],
    ids=["targets", "inputs", "noise", "parameter"],
)
def test_a_value_that_is_not_finite_is_named_counted_and_located(use, value, word, tensor, name, where, device):
    model = Exact(*data(10), None, FixedNoiseGaussianLikelihood(torch.ones(10)))
    model.mean_module = covary.means.LinearMean(4)
    tensor(model.to(device)).data[2:4] = value
    with pytest.raises(NanError, match=rf"^[^\n]*{name} holds 2 {word} values {where}"):
        use(model)


def test_nan_is_caught_after_an_earlier_prediction_and_in_test_inputs():
    model, query = Exact(*data(10)).eval(), points(3)
    frozen = covary.freeze(model)
    model(query)
    for value in (math.nan, math.inf):
        for function in (model, frozen):
            with pytest.raises(NanError, match="test_inputs holds 1"):
                function(query.index_put((torch.tensor(1), torch.tensor(0)), torch.tensor(value)))
    model.covar_module.raw_outputscale.data.fill_(math.inf)
    with pytest.raises(NanError, match=r"covar_module\.raw_outputscale holds 1 infinite"):
        model(query)


@every_use
@pytest.mark.parametrize(
    ("build", "error", "words"),
    [
        (lambda x, y: Exact(x, y[:-1]), ShapeError, r"train_targets has shape \(9,\), but there are 10 points"),
        (lambda x, y: Exact(x, y[:, None]), ShapeError, r"train_targets has shape \(10, 1\)(.|\n)*squeeze"),
        (lambda x, y: Exact(x, y.expand(3, 10), batch=(2,)), ShapeError, "train_targets.*batch"),
        (lambda x, y: Exact(x, y, None, FixedNoiseGaussianLikelihood(torch.ones(8))), ShapeError, "noise.*10 points"),
        (lambda x, y: Exact(x, y, covary.kernels.RBFKernel(3)), ShapeError, "ard_num_dims=3, but got 4"),
        (lambda x, y: Exact(x, y, covary.kernels.RBFKernel().to("meta")), DeviceError, "cpu.*meta"),
        (lambda x, y: Exact(x, y.to("meta")), DeviceError, "cpu.*train_targets on meta"),
    ],
)
def test_a_mismatch_is_named(use, build, error, words):
    with pytest.raises(error, match=words):
        use(build(*data(10)))


@every_use
def test_an_indefinite_kernel_is_named(use, float32):
    class Negative(covary.kernels.Kernel):
        def forward(self, x1, x2, **params):
            return -1e6 * x1 @ x2.mT

    with pytest.raises(NotPSDError, match="not positive definite"):
        use(Exact(*data(10), Negative()))


def test_wrong_calls_are_named():
    model = Exact(*data(10))
    with pytest.raises(RuntimeError, match=r"model\.eval\(\)"):
        model(points(3))
    with pytest.raises(RuntimeError, match="strict=False"):
        model.set_train_data(*data(4))
    for function in (model.eval(), covary.freeze(model)):
        for wrong in (torch.rand(3, 1), torch.rand(4)):
            with pytest.raises(ShapeError, match="trained on 4 feature"):
                function(wrong)


@pytest.mark.parametrize(
    "make",
    [
        lambda: (points(4).repeat(5, 1), torch.randn(20), points(3)),
        lambda: (*data(1), points(3)),
        lambda: (*data(6), points(0)),
        lambda: (points(6), torch.full((6,), 3.0), points(3)),
        lambda: (torch.arange(6)[:, None], torch.arange(6), torch.tensor([[2.5]])),
    ],
    ids=["duplicates", "one point", "no test points", "constant targets", "integers"],
)
def test_awkward_data_just_works(make):
    x, y, query = make()
    model = Exact(x, y)
    close(loss(model), oracles.objective(model, x, y))
    close(Moments(model.eval())(query), oracles.moments(model, x, y, query))
    assert covary.fit(model).converged
    close(covary.freeze(model)(query), oracles.moments(model, x, y, query), 1e-6)


@pytest.mark.parametrize("name", [name for name in builders.FAMILIES if name != "deep"])
def test_float64_data_promotes_float32_parameters(name):
    wide, model, query = builders.family(name), builders.family(name), builders.queries(name, 4)
    for parameter in model.parameters():
        parameter.data = parameter.data.float()
    found = loss(model), *Moments(model.eval())(*query)
    assert {tensor.dtype for tensor in found} == {torch.float64}
    close(found, (loss(wide), *Moments(wide.eval())(*query)), 1e-5)


@pytest.mark.parametrize(("dtype", "offset", "tol"), [(torch.float32, 1e5, 1e-4), (torch.float64, 1.7e12, 1e-9)])
def test_an_offset_changes_neither_training_nor_prediction(dtype, offset, tol):
    (x, y), query = data(40), points(5)
    x, query = (x + offset).to(dtype), (query + offset).to(dtype)
    far, near = (
        Exact(inputs, y, builders.KERNELS["matern_52"](covary.kernels)).to(dtype) for inputs in (x, x - offset)
    )
    close(gradients(loss(far), far.parameters()), gradients(loss(near), near.parameters()), tol)
    close(Moments(far.eval())(query), Moments(near.eval())(query - offset), tol)


def test_what_float32_cannot_factorise_is_factorised_in_float64(float32):
    x, y = data(200)
    model = Exact(x, y).initialize(
        **{"covar_module.outputscale": 1e6, "covar_module.base_kernel.lengthscale": 30, "likelihood.noise": 1e-3}
    )
    found = loss(model)
    assert found.dtype == torch.float32
    close(found, oracles.objective(model.double(), x.double(), y.double()), 1e-4)


@pytest.mark.parametrize("policy", ["mask", "fill"])
@pytest.mark.parametrize("objective", [covary.mlls.ExactMarginalLogLikelihood, covary.mlls.LeaveOneOutPseudoLikelihood])
def test_masking_equals_leaving_rows_out_for_each_member_of_a_batch(policy, objective, small_blocks):
    (x, y), noise, seen, query = data(2, 80), 0.1 + torch.rand(2, 80), torch.rand(2, 80) < 0.7, points(9)

    def results(x, y, noise, member=...):
        model = Exact(x, y, None, FixedNoiseGaussianLikelihood(noise))
        value = objective(model.likelihood, model)(model(x), y)[member]
        prediction = model.eval()(query)
        return [*gradients(value, model.parameters()), prediction.mean[member], prediction.covariance_matrix[member]]

    for i in range(2):
        with settings.observation_nan_policy(policy):
            found = results(x, y.where(seen, math.nan), noise.where(seen, math.nan), i)
        close(found, results(x[i, seen[i]], y[i, seen[i]], noise[i, seen[i]]))


def test_a_masked_posterior_does_not_outlive_the_policy():
    x, y = data(6)
    y[2] = math.nan
    model = Exact(x, y)
    with settings.observation_nan_policy("mask"):
        predict(model)
    with pytest.raises(NanError, match="train_targets"):
        predict(model)


def test_whole_number_timestamps_keep_their_digits_in_float32(float32):
    seconds, y = torch.arange(0, 600, 10), torch.randn(60)
    far, near = (
        Exact(x, y).initialize(**{"covar_module.base_kernel.lengthscale": 30})
        for x in (seconds + 1_700_000_000, seconds.float())
    )
    close(loss(far), loss(near), 1e-5)
    close(Moments(far.eval())(seconds[:5] + 1_700_000_003), Moments(near.eval())(seconds[:5] + 3.0), 1e-5)


def test_a_bad_task_number_is_refused_when_frozen_and_gives_nan_in_a_graph():
    frozen, (x, task) = covary.freeze(builders.family("hadamard")), builders.queries("hadamard", 3)
    with pytest.raises(covary.errors.OutOfBoundsError):
        frozen(x, task - 3)
    assert torch.jit.trace(frozen, (x, task))(x, task - 3)[0].isnan().all()


def test_nan_in_another_likelihood_is_named():
    likelihood = covary.likelihoods.GaussianLikelihood()
    likelihood.raw_noise.data.fill_(math.nan)
    with pytest.raises(NanError, match="raw_noise"):
        likelihood(Exact(*data(4)).eval()(points(2)))


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: kernels.RBFKernel(lengthscale=2.0), "RBFKernel ignores lengthscale="),
        (lambda: kernels.MaternKernel(1.5, ard_dims=2), "MaternKernel ignores ard_dims="),
        (lambda: kernels.ScaleKernel(kernels.RQKernel(), outputscale=3.0), "ScaleKernel ignores outputscale="),
        (lambda: GaussianLikelihood(noise=0.1), "GaussianLikelihood ignores noise="),
        (lambda: covary.likelihoods.GaussianLikelihoodWithMissingObs(noise=0.1), "MissingObs ignores noise="),
    ],
)
def test_an_ignored_keyword_warns_at_the_caller_s_line(build, message):
    with pytest.warns(GPInputWarning, match=message) as caught:
        build()
    assert [warning.filename for warning in caught] == [__file__]


@pytest.mark.filterwarnings("error")
def test_a_keyword_that_may_be_read_does_not_warn():
    class Own(kernels.RBFKernel):
        pass

    Own(flavour=1)
    assert hasattr(kernels.RQKernel(alpha_prior=covary.priors.GammaPrior(2.0, 1.0)), "alpha_prior")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m: kernels.RBFKernel(2.0), "set kernel.lengthscale"),
        (lambda m: kernels.ScaleKernel(kernels.RBFKernel), r"such as RBFKernel\(\)"),
        (lambda m: 2 * kernels.RBFKernel(), "ScaleKernel multiplies"),
        (lambda m: covary.models.ExactGP(None, None, m.likelihood, "vecchia"), "must be an instance"),
        (lambda m: covary.models.ExactGP(None, None, m.likelihood, covary.solvers.Vecchia), "must be an instance"),
        (lambda m: m.likelihood(m(points(3)), noise=0.1), "noise must be a tensor"),
        (lambda m: m.get_fantasy_model(points(3), torch.ones(3).numpy()), "Targets must be a tensor"),
        (lambda m: m.get_fantasy_model(points(3), torch.ones(3), noise=0.1), "noise must be a tensor"),
    ],
)
def test_an_argument_of_the_wrong_kind_is_told_the_way_out(call, message):
    with pytest.raises(TypeError, match=message):
        call(Exact(*data(10), None, FixedNoiseGaussianLikelihood(torch.ones(10))).eval())


def test_a_multitask_mean_with_a_single_task_kernel_is_reported_in_its_own_shape():
    with pytest.raises(ShapeError, match=r"\(5, 2\) needs .* 10, 10\], not \(5, 5\).\n.*num_tasks=2"):
        covary.distributions.MultitaskMultivariateNormal(torch.zeros(5, 2), kernels.RBFKernel()(points(5)))
