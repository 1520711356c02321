"""Training objectives. Each is to be maximized."""

from covary.kernels.trace_term import InducingPointKernelAddedLossTerm
from covary.mlls.base import MarginalLogLikelihood
from covary.mlls.deep import DeepApproximateMLL, DeepPredictiveLogLikelihood
from covary.mlls.exact import ExactMarginalLogLikelihood, LeaveOneOutPseudoLikelihood, NoiseModelAddedLossTerm
from covary.mlls.laplace import LaplaceMarginalLogLikelihood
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
    "LaplaceMarginalLogLikelihood",
    "LeaveOneOutPseudoLikelihood",
    "MarginalLogLikelihood",
    "NoiseModelAddedLossTerm",
    "PredictiveLogLikelihood",
    "SumMarginalLogLikelihood",
    "VariationalELBO",
    "_ApproximateMarginalLogLikelihood",
]


# Earlier names.
VariationalELBOEmpirical = VariationalMarginalLogLikelihood = VariationalELBO
__all__ += ["VariationalELBOEmpirical", "VariationalMarginalLogLikelihood"]
