"""Training objectives. Each is to be maximised."""

from covary._runtime.aliases import alias_modules
from covary.kernels.trace_term import InducingPointKernelAddedLossTerm
from covary.mlls.base import MarginalLogLikelihood
from covary.mlls.deep import DeepApproximateMLL, DeepPredictiveLogLikelihood
from covary.mlls.exact import ExactMarginalLogLikelihood, LeaveOneOutPseudoLikelihood, NoiseModelAddedLossTerm
from covary.mlls.summed import SumMarginalLogLikelihood
from covary.mlls.variational import (
    GammaRobustVariationalELBO,
    PredictiveLogLikelihood,
    VariationalELBO,
    _ApproximateMarginalLogLikelihood,
)
from covary.models.gplvm import KLGaussianAddedLossTerm
from covary.module import AddedLossTerm

__all__ = [
    "AddedLossTerm",
    "DeepApproximateMLL",
    "DeepPredictiveLogLikelihood",
    "ExactMarginalLogLikelihood",
    "GammaRobustVariationalELBO",
    "InducingPointKernelAddedLossTerm",
    "KLGaussianAddedLossTerm",
    "LeaveOneOutPseudoLikelihood",
    "MarginalLogLikelihood",
    "NoiseModelAddedLossTerm",
    "PredictiveLogLikelihood",
    "SumMarginalLogLikelihood",
    "VariationalELBO",
    "_ApproximateMarginalLogLikelihood",
]

alias_modules(
    __name__,
    """_approximate_mll added_loss_term exact_marginal_log_likelihood inducing_point_kernel_added_loss_term
    gamma_robust_variational_elbo leave_one_out_pseudo_likelihood marginal_log_likelihood predictive_log_likelihood
    sum_marginal_log_likelihood variational_elbo""",
)
alias_modules(
    __name__,
    "deep_approximate_mll deep_predictive_log_likelihood kl_gaussian_added_loss_term noise_model_added_loss_term",
)

# Earlier names.
VariationalELBOEmpirical = VariationalMarginalLogLikelihood = VariationalELBO
__all__ += ["VariationalELBOEmpirical", "VariationalMarginalLogLikelihood"]
