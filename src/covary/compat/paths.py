"""The table of GPyTorch's import paths that covary serves without a file of that name.

`covary.compat.finder` reads it. After a change, run ``tests/stubs.py`` to rewrite the stubs for type checkers.
"""

_UTILS = """cholesky errors grid interpolation memoize nearest_neighbors quadrature sum_interaction_terms transforms
warnings"""

# From a public path to the module in compat/ that it names.
MOVED = {
    "covary.beta_features": "covary.compat.beta_features",
    "covary.functions": "covary.compat.functions",
    "covary.kernels.keops": "covary.compat.kernels.keops",
    "covary.kernels.kernel": "covary.compat.kernels.kernel",
    "covary.lazy": "covary.compat.lazy",
    "covary.models.exact_prediction_strategies": "covary.compat.strategies",
    "covary.operators": "covary.compat.operators",
    "covary.priors.utils": "covary.compat.prior_utils",
    "covary.utils": "covary.compat.utils",
    **{f"covary.utils.{name}": f"covary.compat.utils.{name}" for name in _UTILS.split()},
}

# GPyTorch has a file for each class. From each package to the names of those files.
_FILES = {
    "covary.constraints": "constraints",
    "covary.distributions": "distribution multitask_multivariate_normal",
    "covary.kernels": """
        additive_structure_kernel arc_kernel constant_kernel cosine_kernel cylindrical_kernel
        distributional_input_kernel gaussian_symmetrized_kl_kernel grid_interpolation_kernel grid_kernel hamming_kernel
        index_kernel inducing_point_kernel lcm_kernel linear_kernel matern52_kernel_grad matern_kernel
        multi_device_kernel multitask_kernel newton_girard_additive_kernel periodic_kernel piecewise_polynomial_kernel
        polynomial_kernel polynomial_kernel_grad product_structure_kernel rbf_kernel rbf_kernel_grad rbf_kernel_gradgrad
        rff_kernel rq_kernel scale_kernel spectral_delta_kernel spectral_mixture_kernel
    """,
    "covary.kernels.keops": "keops_kernel matern_kernel periodic_kernel rbf_kernel",
    "covary.lazy": "lazy_evaluated_kernel_tensor",
    "covary.likelihoods": """
        bernoulli_likelihood beta_likelihood gaussian_likelihood hadamard_gaussian_likelihood laplace_likelihood
        likelihood likelihood_list multitask_gaussian_likelihood negative_binomial_likelihood poisson_likelihood
        softmax_likelihood student_t_likelihood
    """,
    "covary.means": """
        constant_mean constant_mean_grad constant_mean_gradgrad linear_mean linear_mean_grad linear_mean_gradgrad mean
        multitask_mean zero_mean
    """,
    "covary.metrics": "metrics",
    "covary.mlls": """
        _approximate_mll added_loss_term deep_approximate_mll deep_predictive_log_likelihood
        exact_marginal_log_likelihood gamma_robust_variational_elbo inducing_point_kernel_added_loss_term
        kl_gaussian_added_loss_term leave_one_out_pseudo_likelihood marginal_log_likelihood noise_model_added_loss_term
        predictive_log_likelihood sum_marginal_log_likelihood variational_elbo
    """,
    "covary.models": "gp",
    "covary.models.gplvm": "bayesian_gplvm latent_variable",
    "covary.models.pyro": "_pyro_mixin pyro_gp",
    "covary.optim": "ngd",
    "covary.priors": "horseshoe_prior lkj_prior smoothed_box_prior",
    "covary.variational": """
        _variational_distribution _variational_strategy additive_grid_interpolation_variational_strategy
        batch_decoupled_variational_strategy cholesky_variational_distribution ciq_variational_strategy
        delta_variational_distribution grid_interpolation_variational_strategy
        independent_multitask_variational_strategy large_batch_variational_strategy lmc_variational_strategy
        mean_field_variational_distribution natural_variational_distribution nearest_neighbor_variational_strategy
        orthogonally_decoupled_variational_strategy tril_natural_variational_distribution
        unwhitened_variational_strategy variational_strategy
    """,
}

# From the path of such a file to its package, all of whose public names it offers.
VIEWS = {f"{package}.{name}": package for package, names in _FILES.items() for name in names.split()}

_INERT_SETTINGS = """
_dtype_value_context _fast_covar_root_decomposition _fast_log_prob _fast_solves _feature_flag _value_context
_linalg_dtype_cholesky _linalg_dtype_symeig cg_tolerance ciq_samples detach_test_caches deterministic_probes
eval_cg_tolerance fast_computations fast_pred_samples fast_pred_var lazily_evaluate_kernels linalg_dtypes
max_cg_iterations max_cholesky_size max_eager_kernel_size max_lanczos_quadrature_iterations max_preconditioner_size
max_root_decomposition_size memory_efficient min_preconditioning_size minres_tolerance num_contour_quadrature
num_trace_samples preconditioner_tolerance skip_logdet_forward terminate_cg_by_size trace_mode tridiagonal_jitter
use_keops use_toeplitz verbose_linalg
"""

# From a module of the core to the names that it gains, each with the module in compat/ that defines it.
ADDED_NAMES = {
    "covary.kernels": {"MultiDeviceKernel": "covary.compat.kernels.multi_device"},
    "covary.settings": dict.fromkeys(_INERT_SETTINGS.split(), "covary.compat.settings"),
}

# The releases whose interface the switch offers.
VERSIONS = {"gpytorch": "1.15.2", "linear_operator": "0.6.1"}

_OPERATOR_FILES = """added_diag batch_repeat block block_diag block_interleaved cat chol constant_mul dense diag
identity interpolated kronecker_product kronecker_product_added_diag low_rank_root low_rank_root_added_diag masked
matmul mul psd_sum root sum sum_batch sum_kronecker toeplitz triangular zero"""

# Under the switch, from a path that covary does not have to the modules that hold its names.
SWITCHED = {
    "gpytorch": "covary",
    "gpytorch.test": "",
    **{
        f"gpytorch.test.{name}": "covary.compat.unittest_cases"
        for name in ("base_kernel_test_case", "base_test_case", "utils")
    },
    "linear_operator": "covary.compat.functions covary.compat.operators",
    "linear_operator.beta_features": "covary.compat.beta_features",
    "linear_operator.functions": "covary.compat.functions",
    "linear_operator.operators": "covary.compat.operators",
    **{
        f"linear_operator.operators.{name}_linear_operator": "covary.compat.operators"
        for name in ("", *_OPERATOR_FILES.split())
    },
    "linear_operator.settings": "covary.compat.operators.settings covary.settings",
    "linear_operator.utils": "covary.compat.operators.utils",
    **{
        f"linear_operator.utils.{name}": f"covary.compat.utils.{name} covary.compat.operators.utils"
        for name in ("cholesky", "errors", "interpolation", "memoize", "warnings")
    },
    **{f"linear_operator.utils.{name}": "covary.compat.operators.utils" for name in ("linear_cg", "toeplitz")},
}
