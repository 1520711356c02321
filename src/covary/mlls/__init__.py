"""Training objectives. Each is to be maximised."""

from covary._aliases import alias_modules
from covary.kernels.low_rank import InducingPointKernelAddedLossTerm
from covary.mlls.base import AddedLossTerm, MarginalLogLikelihood
from covary.mlls.exact import ExactMarginalLogLikelihood, LeaveOneOutPseudoLikelihood
from covary.mlls.summed import SumMarginalLogLikelihood

__all__ = [
    "AddedLossTerm",
    "ExactMarginalLogLikelihood",
    "InducingPointKernelAddedLossTerm",
    "LeaveOneOutPseudoLikelihood",
    "MarginalLogLikelihood",
    "SumMarginalLogLikelihood",
]

alias_modules(
    __name__, "added_loss_term exact_marginal_log_likelihood leave_one_out_pseudo_likelihood marginal_log_likelihood"
)
alias_modules(__name__, "sum_marginal_log_likelihood")
alias_modules(__name__, "inducing_point_kernel_added_loss_term")
