"""The kernels that GPyTorch runs on KeOps. Here they are the ordinary ones, which are evaluated in tiles already."""

from covary.kernels import periodic, stationary
from covary.kernels.base import Kernel

__all__ = ["KeOpsKernel", "MaternKernel", "PeriodicKernel", "RBFKernel"]


class KeOpsKernel(Kernel):
    """The base of the kernels in this module."""


class RBFKernel(stationary.RBFKernel, KeOpsKernel):
    """`covary.kernels.RBFKernel`, with the same formula and arguments. KeOps is not used."""


class MaternKernel(stationary.MaternKernel, KeOpsKernel):
    """`covary.kernels.MaternKernel`, with the same formula and arguments. KeOps is not used."""


class PeriodicKernel(periodic.PeriodicKernel, KeOpsKernel):
    """`covary.kernels.PeriodicKernel`, with the same formula and arguments. KeOps is not used."""
