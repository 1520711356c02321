"""Training objectives. Each is to be maximised."""

from covary._aliases import alias_modules
from covary.kernels.low_rank import InducingPointKernelAddedLossTerm
from covary.mlls.base import AddedLossTerm, MarginalLogLikelihood
from covary.mlls.exact import ExactMarginalLogLikelihood, LeaveOneOutPseudoLikelihood

__all__ = [
    "AddedLossTerm",
    "ExactMarginalLogLikelihood",
    "InducingPointKernelAddedLossTerm",
    "LeaveOneOutPseudoLikelihood",
    "MarginalLogLikelihood",
]

alias_modules(
    __name__, "added_loss_term exact_marginal_log_likelihood leave_one_out_pseudo_likelihood marginal_log_likelihood"
)
alias_modules(__name__, "inducing_point_kernel_added_loss_term")
