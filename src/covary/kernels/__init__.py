"""Covariance functions. Calling one returns a lazy matrix and evaluates nothing."""

from covary._aliases import alias_modules
from covary.kernels.base import Kernel
from covary.kernels.combinations import AdditiveKernel, ProductKernel, ScaleKernel
from covary.kernels.derivatives import Matern52KernelGrad, PolynomialKernelGrad, RBFKernelGrad, RBFKernelGradGrad
from covary.kernels.linear import ConstantKernel, IndexKernel, LinearKernel, PolynomialKernel
from covary.kernels.low_rank import InducingPointKernel, RFFKernel
from covary.kernels.multitask import LCMKernel, MultitaskKernel
from covary.kernels.periodic import CosineKernel, PeriodicKernel, SpectralMixtureKernel
from covary.kernels.stationary import MaternKernel, PiecewisePolynomialKernel, RBFKernel, RQKernel

__all__ = [
    "AdditiveKernel",
    "ConstantKernel",
    "CosineKernel",
    "IndexKernel",
    "InducingPointKernel",
    "Kernel",
    "LCMKernel",
    "LinearKernel",
    "Matern52KernelGrad",
    "MaternKernel",
    "MultitaskKernel",
    "PeriodicKernel",
    "PiecewisePolynomialKernel",
    "PolynomialKernel",
    "PolynomialKernelGrad",
    "ProductKernel",
    "RBFKernel",
    "RBFKernelGrad",
    "RBFKernelGradGrad",
    "RFFKernel",
    "RQKernel",
    "ScaleKernel",
    "SpectralMixtureKernel",
]

alias_modules(
    __name__,
    """kernel constant_kernel cosine_kernel index_kernel linear_kernel matern_kernel periodic_kernel
    piecewise_polynomial_kernel polynomial_kernel rbf_kernel rq_kernel scale_kernel spectral_mixture_kernel""",
)
alias_modules(__name__, "lcm_kernel multitask_kernel")
alias_modules(__name__, "matern52_kernel_grad polynomial_kernel_grad rbf_kernel_grad rbf_kernel_gradgrad")
alias_modules(__name__, "inducing_point_kernel rff_kernel")
