"""Covariance functions. Calling one returns a lazy matrix and evaluates nothing."""

from typing import TYPE_CHECKING

from covary.kernels.base import AdditiveKernel, Kernel, ProductKernel
from covary.kernels.derivatives import Matern52KernelGrad, PolynomialKernelGrad, RBFKernelGrad, RBFKernelGradGrad
from covary.kernels.embedded import ArcKernel, CylindricalKernel, SpectralDeltaKernel
from covary.kernels.encoded import DistributionalInputKernel, GaussianSymmetrizedKLKernel, HammingIMQKernel
from covary.kernels.grid import GridInterpolationKernel, GridKernel
from covary.kernels.linear import ConstantKernel, IndexKernel, LinearKernel, PolynomialKernel
from covary.kernels.low_rank import InducingPointKernel, RFFKernel
from covary.kernels.multitask import LCMKernel, MultitaskKernel
from covary.kernels.periodic import CosineKernel, PeriodicKernel, SpectralMixtureKernel
from covary.kernels.scale import ScaleKernel
from covary.kernels.sphere import SphereKernel
from covary.kernels.stationary import MaternKernel, PiecewisePolynomialKernel, RBFKernel, RQKernel, StationaryKernel
from covary.kernels.structure import AdditiveStructureKernel, NewtonGirardAdditiveKernel, ProductStructureKernel

if TYPE_CHECKING:  # at run time, covary.compat.finder adds these
    from covary.compat.kernels import keops
    from covary.compat.kernels.multi_device import MultiDeviceKernel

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
    "SphereKernel",
    "StationaryKernel",
    "keops",
]
