"""What packages written for GPyTorch may rely on under the switch."""

import importlib
import io
import pickle
import unittest
import warnings
from unittest import mock

import gpytorch
import linear_operator
import pytest
import torch
from linear_operator import operators

import covary
from covary.compat.paths import MOVED, SWITCHED, VIEWS
from covary.posterior.conditioning import Conditioning

torch.manual_seed(0)
X, Z = torch.rand(2, 8, 2, dtype=torch.float64)
Y = X.sum(-1).sin()
close = torch.testing.assert_close


class Model(gpytorch.models.ExactGP):
    def __init__(self):
        super().__init__(X, Y, gpytorch.likelihoods.GaussianLikelihood())
        self.kernel = gpytorch.kernels.ScaleKernel(gpytorch.kernels.RBFKernel())
        self.double()

    def forward(self, x):
        return gpytorch.distributions.MultivariateNormal(x.new_zeros(x.shape[:-1]), self.kernel(x))


def claim_a_repeated_prediction_does_not_run_forward():
    class Plain(Model):
        def forward(self, x):
            return gpytorch.distributions.MultivariateNormal(self.mean(x), self.kernel(x))

    model = Plain()
    model.mean = gpytorch.means.ZeroMean()
    model.eval()(Z)
    with mock.patch.object(Conditioning, "forward", side_effect=AssertionError):
        found = model(Z).mean
    close(found, Model().eval()(Z).mean)


def claim_every_path_imports_and_is_its_parents_attribute():
    for path in (*SWITCHED, *(path.replace("covary", "gpytorch") for path in (*MOVED, *VIEWS))):
        module, (parent, _, name) = importlib.import_module(path), path.rpartition(".")
        exec(f"from {path} import *", {})
        if parent and name != "sum_interaction_terms":
            assert getattr(importlib.import_module(parent), name) is module, path
    assert callable(gpytorch.utils.sum_interaction_terms)


def claim_both_names_give_the_same_objects():
    from gpytorch.kernels.rbf_kernel import RBFKernel
    from linear_operator.operators._linear_operator import LinearOperator

    assert gpytorch.kernels is covary.kernels and RBFKernel is covary.kernels.RBFKernel
    assert LinearOperator is linear_operator.LinearOperator is covary.operators.LinearOperator
    assert covary.kernels.__name__ == covary.kernels.__spec__.name == "covary.kernels"


def claim_the_versions_are_those_of_the_interfaces():
    assert (gpytorch.__version__, linear_operator.__version__) == ("1.15.2", "0.6.1")
    assert covary.__version__ != gpytorch.__version__ and gpytorch.__file__ == covary.__file__


def claim_a_missing_path_does_not_reach_the_real_package():
    for path in ("gpytorch.utils.lanczos", "linear_operator.utils.minres"):
        with pytest.raises(ModuleNotFoundError, match="covary stands in"):
            importlib.import_module(path)


def claim_installing_again_does_nothing():
    covary.install()
    assert importlib.import_module("gpytorch") is gpytorch


def claim_errors_and_warnings_are_the_ones_that_dependants_catch():
    from linear_operator.utils.cholesky import psd_safe_cholesky
    from linear_operator.utils.errors import NanError, NotPSDError
    from linear_operator.utils.warnings import NumericalWarning

    with warnings.catch_warnings(), pytest.raises(NumericalWarning):
        warnings.simplefilter("error", NumericalWarning)
        psd_safe_cholesky(torch.ones(3, 3))
    with pytest.raises(NotPSDError):
        psd_safe_cholesky(-torch.eye(3))
    with pytest.raises(NanError):
        psd_safe_cholesky(torch.eye(3) * torch.nan)


def claim_settings_are_shared_and_can_be_assigned():
    theirs = linear_operator.settings
    theirs.cholesky_max_tries._global_value, theirs._fast_solves._default = 6, False
    theirs.cholesky_jitter._global_double_value = 1e-5
    assert covary.settings.cholesky_max_tries.value() == 6 and gpytorch.settings.fast_computations.solves.off()
    assert [covary.settings.cholesky_jitter.value(dtype) for dtype in (torch.float32, torch.float64)] == [1e-6, 1e-5]
    with gpytorch.settings.skip_posterior_variances(), theirs.debug(False):
        assert gpytorch.settings.skip_posterior_variances._state and gpytorch.settings.debug.on()

    class own(gpytorch.settings._feature_flag):
        _default = True

    assert own.on()


def claim_modules_show_their_priors_constraints_and_targets():
    prior, bounds = gpytorch.priors.GammaPrior(2.0, 3.0), gpytorch.constraints.Interval(0.1, 5.0)
    kernel = gpytorch.kernels.RBFKernel(lengthscale_prior=prior, lengthscale_constraint=bounds)
    assert kernel._priors["lengthscale_prior"][0] is prior
    assert kernel._constraints == {"raw_lengthscale_constraint": bounds}
    kernel._constraints = "a subclass's own"
    assert kernel._constraints == "a subclass's own"
    model = Model().eval()
    before = model(Z).mean
    model._train_targets = 2 * model._train_targets
    close(model(Z).mean, 2 * before)


def claim_a_kernels_result_knows_its_call():
    kernel = gpytorch.kernels.ScaleKernel(gpytorch.kernels.RBFKernel(active_dims=[1]))
    matrix = kernel(X, Z)
    assert matrix.kernel is kernel and matrix.x1.equal(X[:, 1:]) and matrix.x2.equal(Z[:, 1:])
    assert not hasattr(matrix + 1, "x1")


def claim_an_inducing_point_kernel_shows_the_root_of_its_inverse():
    base = gpytorch.kernels.MaternKernel()
    kernel = gpytorch.kernels.InducingPointKernel(base, Z, gpytorch.likelihoods.GaussianLikelihood()).double()
    close(kernel._inducing_inv_root @ kernel._inducing_inv_root.T, base(Z).to_dense().inverse())


def claim_normals_show_their_covariance_and_blocks():
    first = Model().eval()(Z)
    assert first._islazy and first._MultivariateNormal__unbroadcasted_scale_tril is None
    close(first._covar.to_dense(), first.covariance_matrix)
    joint = gpytorch.distributions.MultitaskMultivariateNormal.from_independent_mvns([first, first * 2])
    scale = operators.DiagLinearOperator(torch.full((16,), 3.0))
    scaled = scale @ joint.lazy_covariance_matrix @ scale
    assert joint._output_shape == (8, 2) and isinstance(scaled, operators.BlockDiagLinearOperator)
    close(scaled.base_linear_op.to_dense(), torch.stack([9 * first.covariance_matrix, 36 * first.covariance_matrix]))


def claim_sums_and_kronecker_products_show_their_parts():
    kernel = gpytorch.kernels.MultitaskKernel(gpytorch.kernels.RBFKernel(), 3).double()
    noisy = kernel(X).add_jitter(0.5)
    points, tasks = noisy.linear_op.linear_ops
    close(torch.kron(points.to_dense(), tasks.to_dense()) + noisy.linear_ops[1]._diag.diag(), noisy.to_dense())


def claim_a_model_pickles_and_one_of_gpytorchs_shows_the_way():
    kernel = Model().kernel
    close(pickle.loads(pickle.dumps(kernel))(X).to_dense(), kernel(X).to_dense())
    state = pickle.dumps({"_strict_init": True}, 0)[:-1]
    with pytest.raises(covary.errors.ConversionError, match="from_gpytorch"):
        pickle.loads(b"\x80\x02cgpytorch.kernels.rbf_kernel\nRBFKernel\n)\x81" + state + b"b.")


def claim_conjugate_gradients_solve():
    from linear_operator.utils.linear_cg import linear_cg

    matrix = Model().kernel(X).add_jitter(0.1).to_dense().detach()
    for rhs in (Y, torch.cat([Z, 0 * Z], -1)):
        close(linear_cg(matrix.matmul, rhs), torch.linalg.solve(matrix, rhs))


def claim_the_kernel_test_case_passes_a_right_kernel_and_fails_a_wrong_one():
    from gpytorch.test.base_kernel_test_case import BaseKernelTestCase

    class MixesTheBatch(gpytorch.kernels.Kernel):
        def forward(self, x1, x2, **params):
            return x1 @ x2.mT + x1.mean()

    def passes(kind):
        class Case(unittest.TestCase, BaseKernelTestCase):
            def create_kernel_no_ard(self, **kwargs):
                return kind(**kwargs)

        suite = unittest.defaultTestLoader.loadTestsFromTestCase(Case)
        return not unittest.TextTestRunner(io.StringIO()).run(suite).failures

    assert passes(gpytorch.kernels.RBFKernel) and not passes(MixesTheBatch)


def claim_a_fantasy_takes_known_noise_beside_the_learned():
    model, known = Model().eval(), torch.tensor([1e-3, 2.0], dtype=torch.float64)
    model(Z)
    fantasy = model.get_fantasy_model(Z[:2], Y[:2], noise=known).get_fantasy_model(Z[2:3], Y[2:3])
    x, y, learned = torch.cat([X, Z[:3]]), torch.cat([Y, Y[:3]]), model.likelihood.noise
    noisy = model.kernel(x).to_dense() + torch.cat([learned.expand(8), known, learned]).diag()
    close(fantasy(Z).mean, model.kernel(Z, x) @ torch.linalg.solve(noisy, y))
    close(fantasy.likelihood(fantasy(Z)).variance, fantasy(Z).variance + learned)


def claim_fantasies_at_shared_points_have_the_batch_of_their_targets():
    model, targets = Model().eval(), torch.stack([Y[:2], -Y[:2], Y[2:4]])
    model(Z)
    fantasy = model.get_fantasy_model(Z[:2], targets)
    assert fantasy.train_inputs[0].shape == (3, 10, 2)
    close(fantasy(X / 2).mean, torch.stack([model.get_fantasy_model(Z[:2], y)(X / 2).mean for y in targets]))


def claim_a_fantasy_of_no_points_changes_nothing():
    model = Model().eval()
    close(model(Z).mean, model.get_fantasy_model(Z[:0], Y[:0])(Z).mean)


def claim_a_kernel_called_without_gradients_stays_without_them():
    kernel = gpytorch.kernels.RBFKernel(lengthscale_constraint=gpytorch.constraints.Positive(None, initial_value=1.0))
    with torch.no_grad():
        matrix = kernel(X.clone().requires_grad_())
    assert not matrix.requires_grad and not matrix.to_dense().requires_grad


def claim_samples_can_be_viewed():
    normal = Model().eval()(Z.expand(3, 8, 2))
    assert normal.rsample(torch.Size([4])).is_contiguous()
    assert normal.rsample(base_samples=normal.get_base_samples(torch.Size([4]))).is_contiguous()


def claim_multitask_noise_has_the_batch_that_is_asked_for():
    assert gpytorch.likelihoods.MultitaskGaussianLikelihood(3)._shaped_noise_covar((2, 5, 3)).shape == (2, 15, 15)


def claim_a_plain_normal_may_have_several_rows_for_each_point():
    block = torch.tensor([[1.0, 0.5], [0.5, 2.0]], dtype=torch.float64)

    class Outputs(Model):
        def forward(self, x):
            product = operators.KroneckerProductLinearOperator(self.kernel(x), block)
            return gpytorch.distributions.MultivariateNormal(x.new_zeros(product.shape[:-1]), product)

    model, y = Outputs().eval(), X.flatten()
    model.set_train_data(X[:6], y[:12], strict=False)
    model(Z)
    gram, cross = (torch.kron(model.kernel(x, X).to_dense(), block) for x in (X, Z))
    expected = cross @ torch.linalg.solve(gram + model.likelihood.noise * torch.eye(16), y)
    close(model.get_fantasy_model(X[6:], y[12:])(Z).mean, expected)


def claim_multitask_targets_may_be_one_interleaved_vector():
    normal = gpytorch.distributions.MultitaskMultivariateNormal(X, torch.eye(16) + 0.1)
    close(normal.log_prob(Z.flatten()), normal.log_prob(Z))


def claim_a_factor_solves_by_substitution():
    matrix = Model().kernel(X).add_jitter().evaluate_kernel()
    factor = matrix.cholesky()
    close(factor.solve_triangular(matrix.tensor, upper=False), factor.to_dense().T)


def claim_a_subclass_may_pass_the_arguments_of_loading_by_name():
    class Loading(Model):
        def _load_from_state_dict(self, *args):
            names = "state_dict prefix local_metadata strict missing_keys unexpected_keys error_msgs"
            super()._load_from_state_dict(**dict(zip(names.split(), args, strict=True)))

    source, model = Model().initialize(**{"likelihood.noise": 2.0}), Loading()
    model.load_state_dict(source.state_dict())
    close(model.likelihood.noise, source.likelihood.noise)


def claim_a_covariance_prior_shows_its_prior_on_correlations():
    prior = gpytorch.priors.LKJCovariancePrior(2, 1.5, gpytorch.priors.GammaPrior(1.0, 1.0))
    matrix = torch.tensor([[1.0, 0.3], [0.3, 1.0]])
    close(prior.correlation_prior.log_prob(matrix) - 2, prior.log_prob(matrix))


def claim_noise_with_a_parameter_for_each_point_sees_all_the_points():
    x, seen = torch.rand(40, 2, dtype=torch.float64), set()

    class Outliers(gpytorch.likelihoods.noise_models.Noise):
        def __init__(self):
            super().__init__()
            self.extra = torch.nn.Parameter(torch.ones(40, dtype=torch.float64))

        def forward(self, *inputs, shape):
            seen.add(shape[-1])
            return operators.DiagLinearOperator(self.extra[: shape[-1]])

    model = Model().eval()
    model.likelihood = gpytorch.likelihoods._GaussianLikelihoodBase(Outliers())
    model.set_train_data(x, x[:, 0], strict=False)
    assert model(Z).mean.isfinite().all() and seen == {40}


def claim_the_mean_of_independent_tasks_follows_an_assigned_loc():
    joint = gpytorch.distributions.MultitaskMultivariateNormal.from_independent_mvns([Model().eval()(Z)] * 2)
    joint.loc = X.T.flatten()
    close((joint.mean, joint.as_interleaved().mean), (X, X))


def claim_a_result_that_is_diagonal_has_the_functions_of_one():
    doubled = operators.DiagLinearOperator(Y) * 2
    close(doubled.exp().to_dense(), (2 * Y).exp().diag())
    close(torch.log(doubled).to_dense(), (2 * Y).log().diag())
    assert isinstance(doubled.sqrt().inverse(), operators.DiagLinearOperator)


def claim_a_factor_solves_with_the_matrix_that_it_came_from():
    matrix = Model().kernel(X).add_jitter(0.1)
    close(matrix.cholesky()._cholesky_solve(Z), torch.linalg.solve(matrix.to_dense(), Z))


def claim_a_kernel_gives_one_object_as_its_batch_shape():
    kernel = gpytorch.kernels.MaternKernel(batch_shape=[3])
    assert kernel.batch_shape is kernel.batch_shape and kernel.batch_shape == torch.Size([3])


def claim_known_noise_with_its_axes_swapped_is_refused():
    likelihood = gpytorch.likelihoods.FixedNoiseGaussianLikelihood(Z, batch_shape=torch.Size([2]))
    model = Model()
    model.likelihood = likelihood
    with pytest.raises(covary.errors.ShapeError, match="known noise"):
        gpytorch.mlls.ExactMarginalLogLikelihood(likelihood, model)(model(X), Y.expand(2, 8))
