"""The gradient of a radial kernel on many features, by matrix products.

The compiled loops visit each feature of each pair. With a hundred features, as under SAAS, BLAS does that in a third
of the time.
"""

from typing import Any

import numpy as np
import torch
from scipy.linalg import lapack

from covary._runtime.threads import one_blas_thread
from covary.covariance.distance import Slope
from covary.solvers.compiled.evidence import Evidence, Gradient

_MAX_SQUARED_NORM = 1e5  # beyond it, expanding a squared distance loses too many digits


class WideEvidence(Evidence):
    """The `Evidence` of ``outputscale * profile(r^2)``, whose parameters are d lengthscales and perhaps that scale."""

    def __init__(self, expression: Any, points: np.ndarray, slope: Slope) -> None:
        super().__init__(expression, points)
        self.centered, self.slope = points - points.mean(-1, keepdims=True), slope

    def gradient(
        self, parameters: np.ndarray, noise: np.ndarray | float, residual: np.ndarray, directions: bool = False
    ) -> Gradient | None:
        (features, size), scale = self.centered.shape, parameters[len(self.centered) :].prod()
        with np.errstate(all="ignore"), one_blas_thread():
            z = self.centered / parameters[:features, None]
            norms = (squares := z * z).sum(0)
            if directions or not norms.max() < _MAX_SQUARED_NORM:
                return super().gradient(parameters, noise, residual, directions)
            distances = z.T @ z
            distances *= -2
            distances += norms
            distances += norms[:, None]
            distances.flat[:: size + 1] = 0
            values, slopes, factor = self.slope(torch.from_numpy(distances))
            matrix = scale * values.numpy()
            matrix.flat[:: size + 1] += noise
            root, failed = lapack.dpotrf(matrix.T, lower=True, overwrite_a=True)
            if failed:
                return None
            alpha = lapack.dpotrs(root, residual, lower=True)[0]
            value = -alpha @ residual / 2 - np.log(root.diagonal()).sum() - size * np.log(2 * np.pi) / 2
            half = lapack.dpotri(root, lower=True, overwrite_c=True)[0]
            half.flat[:: size + 1] /= 2
            twice_w = alpha[:, None] * alpha - half - half.T
            by_scale, by_noise = np.vdot(twice_w, values.numpy()) / 2, twice_w.diagonal() / 2
            twice_w *= slopes.numpy()
            gaps = squares @ twice_w.sum(0) - np.einsum("fi,fi->f", z @ twice_w, z)
            by_parameter = np.append(-2 * factor * scale * gaps / parameters[:features], by_scale)
        return Gradient(value, by_parameter[: len(parameters)], by_noise, -alpha, None)
