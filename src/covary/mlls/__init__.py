"""Training objectives. Each is to be maximised."""

from covary._aliases import alias_modules
from covary.mlls.base import AddedLossTerm, MarginalLogLikelihood
from covary.mlls.exact import ExactMarginalLogLikelihood, LeaveOneOutPseudoLikelihood
from covary.mlls.variational import PredictiveLogLikelihood, VariationalELBO, _ApproximateMarginalLogLikelihood

__all__ = [
    "AddedLossTerm",
    "ExactMarginalLogLikelihood",
    "LeaveOneOutPseudoLikelihood",
    "MarginalLogLikelihood",
    "PredictiveLogLikelihood",
    "VariationalELBO",
    "_ApproximateMarginalLogLikelihood",
]

alias_modules(
    __name__, "added_loss_term exact_marginal_log_likelihood leave_one_out_pseudo_likelihood marginal_log_likelihood"
)
alias_modules(__name__, "_approximate_mll predictive_log_likelihood variational_elbo")
