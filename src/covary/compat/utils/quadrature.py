"""GPyTorch's path to Gauss-Hermite quadrature."""

from covary.likelihoods.quadrature import GaussHermiteQuadrature1D

__all__ = ["GaussHermiteQuadrature1D"]
