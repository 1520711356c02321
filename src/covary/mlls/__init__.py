"""Training objectives. Each is to be maximised."""

from covary._aliases import alias_modules
from covary.kernels.low_rank import InducingPointKernelAddedLossTerm
from covary.mlls.base import MarginalLogLikelihood
from covary.mlls.exact import ExactMarginalLogLikelihood, LeaveOneOutPseudoLikelihood
from covary.mlls.summed import SumMarginalLogLikelihood
from covary.mlls.variational import PredictiveLogLikelihood, VariationalELBO, _ApproximateMarginalLogLikelihood
from covary.module import AddedLossTerm

__all__ = [
    "AddedLossTerm",
    "ExactMarginalLogLikelihood",
    "InducingPointKernelAddedLossTerm",
    "LeaveOneOutPseudoLikelihood",
    "MarginalLogLikelihood",
    "PredictiveLogLikelihood",
    "SumMarginalLogLikelihood",
    "VariationalELBO",
    "_ApproximateMarginalLogLikelihood",
]

alias_modules(
    __name__,
    """_approximate_mll added_loss_term exact_marginal_log_likelihood inducing_point_kernel_added_loss_term
    leave_one_out_pseudo_likelihood marginal_log_likelihood predictive_log_likelihood
    sum_marginal_log_likelihood variational_elbo""",
)
