"""Covariance functions. Calling one returns a lazy matrix and evaluates nothing."""

from covary._runtime.aliases import alias_modules
from covary.kernels import keops
from covary.kernels import kernel as kernel
from covary.kernels.base import Kernel
from covary.kernels.combinations import AdditiveKernel, ProductKernel, ScaleKernel
from covary.kernels.derivatives import Matern52KernelGrad, PolynomialKernelGrad, RBFKernelGrad, RBFKernelGradGrad
from covary.kernels.embedded import ArcKernel, CylindricalKernel, SpectralDeltaKernel
from covary.kernels.encoded import DistributionalInputKernel, GaussianSymmetrizedKLKernel, HammingIMQKernel
from covary.kernels.grid import GridInterpolationKernel, GridKernel
from covary.kernels.linear import ConstantKernel, IndexKernel, LinearKernel, PolynomialKernel
from covary.kernels.low_rank import InducingPointKernel, RFFKernel
from covary.kernels.multi_device import MultiDeviceKernel
from covary.kernels.multitask import LCMKernel, MultitaskKernel
from covary.kernels.periodic import CosineKernel, PeriodicKernel, SpectralMixtureKernel
from covary.kernels.stationary import MaternKernel, PiecewisePolynomialKernel, RBFKernel, RQKernel, StationaryKernel
from covary.kernels.structure import AdditiveStructureKernel, NewtonGirardAdditiveKernel, ProductStructureKernel

__all__ = [
    "AdditiveKernel",
    "AdditiveStructureKernel",
    "ArcKernel",
    "ConstantKernel",
    "CosineKernel",
    "CylindricalKernel",
    "DistributionalInputKernel",
    "GaussianSymmetrizedKLKernel",
    "GridInterpolationKernel",
    "GridKernel",
    "HammingIMQKernel",
    "IndexKernel",
    "InducingPointKernel",
    "Kernel",
    "LCMKernel",
    "LinearKernel",
    "Matern52KernelGrad",
    "MaternKernel",
    "MultiDeviceKernel",
    "MultitaskKernel",
    "NewtonGirardAdditiveKernel",
    "PeriodicKernel",
    "PiecewisePolynomialKernel",
    "PolynomialKernel",
    "PolynomialKernelGrad",
    "ProductKernel",
    "ProductStructureKernel",
    "RBFKernel",
    "RBFKernelGrad",
    "RBFKernelGradGrad",
    "RFFKernel",
    "RQKernel",
    "ScaleKernel",
    "SpectralDeltaKernel",
    "SpectralMixtureKernel",
    "StationaryKernel",
    "keops",
]

alias_modules(
    __name__,
    """additive_structure_kernel arc_kernel constant_kernel cosine_kernel cylindrical_kernel
    distributional_input_kernel gaussian_symmetrized_kl_kernel hamming_kernel index_kernel inducing_point_kernel
    lcm_kernel linear_kernel matern52_kernel_grad matern_kernel multi_device_kernel multitask_kernel
    newton_girard_additive_kernel periodic_kernel piecewise_polynomial_kernel polynomial_kernel
    polynomial_kernel_grad product_structure_kernel rbf_kernel rbf_kernel_grad rbf_kernel_gradgrad rff_kernel
    rq_kernel scale_kernel spectral_delta_kernel spectral_mixture_kernel grid_kernel grid_interpolation_kernel""",
)
