"""Kernels over a function and its derivatives.

Each point has ``1 + d`` outputs: the value, then each partial derivative. A ``GradGrad`` kernel adds the d second
derivatives along the axes.
"""

from typing import Any, ClassVar

import torch
from torch import Tensor

from covary._runtime.tensors import eye, feature_count, promoted
from covary.kernels.base import Kernel
from covary.kernels.elementary import decay, decay_limit, of_distance
from covary.kernels.linear import PolynomialKernel
from covary.kernels.stationary import MaternKernel, RBFKernel


class _WithDerivatives(Kernel):
    _covary_order: ClassVar[int] = 1  # of the highest derivative

    def num_outputs_per_input(self, x1: Tensor, x2: Tensor) -> int:
        return 1 + self._covary_order * feature_count(x1)

    def _covary_blocks(self, a: Tensor, b: Tensor) -> Tensor:
        """``[..., n, m, outputs, outputs]``, from points that broadcast to ``[..., n, m, d]``."""
        raise NotImplementedError

    def forward(self, x1: Tensor, x2: Tensor, diag: bool = False, **params: Any) -> Tensor:  # type: ignore[override]
        if params.get("last_dim_is_batch"):
            raise NotImplementedError(
                f"{type(self).__name__} cannot be split by feature with last_dim_is_batch.\n"
                "Use one kernel over all the features, with ard_num_dims."
            )
        blocks = self._covary_blocks(x1.unsqueeze(-2), x2.unsqueeze(-2 if diag else -3))
        if diag:
            return (blocks * _eye(blocks[..., 0])).sum(-1).flatten(-3)
        return blocks.transpose(-3, -2).flatten(-2).flatten(-3, -2)


def _eye(like: Tensor) -> Tensor:
    return eye(feature_count(like), like)


def _outer(rows: Tensor, columns: Tensor) -> Tensor:
    return rows.unsqueeze(-1) * columns.unsqueeze(-2)


def _bordered(value: Tensor, by_a: Tensor, by_b: Tensor, by_both: Tensor) -> Tensor:
    """``[[k, dk/db], [dk/da, d2k/da db]]``, from ``[..., 1]``, two ``[..., d]`` and ``[..., d, d]``."""
    top = torch.cat([value, by_b], -1).unsqueeze(-2)
    return torch.cat([top, torch.cat([by_a.unsqueeze(-1), by_both], -1)], -2)


class RBFKernelGrad(_WithDerivatives, RBFKernel):
    """`RBFKernel` for a function and its gradient. It takes the arguments of `Kernel`.

    The result is ``[..., n (1 + d), m (1 + d)]``, with the block ``[[k, dk/dx'], [dk/dx, d2k/dx dx']]`` for each pair.

    Examples:
        >>> import torch
        >>> from covary.kernels import RBFKernelGrad
        >>> RBFKernelGrad()(torch.rand(5, 2)).shape
        torch.Size([15, 15])
    """

    def _covary_blocks(self, a: Tensor, b: Tensor) -> Tensor:
        # Along one feature, p derivatives in a and q in b give k (-1)^p He_{p+q}(u) / lengthscale^{p+q}.
        scale = self.lengthscale.unsqueeze(-2)
        u = (a - b) / scale
        hermite = [torch.ones_like(u), u]
        for degree in range(1, 2 * self._covary_order):
            hermite.append(u * hermite[-1] - degree * hermite[-2])
        along = [polynomial / scale**degree for degree, polynomial in enumerate(hermite)]
        orders, identity = range(1, self._covary_order + 1), _eye(u)

        def block(p: int, q: int) -> Tensor:
            return _outer(along[p], along[q]) * (1 - identity) + along[p + q].unsqueeze(-1) * identity

        rows = [torch.cat([block(p, q) for q in orders], -1) * (-1) ** p for p in orders]
        by_a = torch.cat([along[p] * (-1) ** p for p in orders], -1)
        by_b = torch.cat(along[1 : self._covary_order + 1], -1)
        k = decay(-0.5 * (u * u).sum(-1, keepdim=True))
        return k.unsqueeze(-1) * _bordered(torch.ones_like(k), by_a, by_b, torch.cat(rows, -2))


class RBFKernelGradGrad(RBFKernelGrad):
    """`RBFKernel` for a function, its gradient and the diagonal of its Hessian. It takes the arguments of `Kernel`.

    The result is ``[..., n (1 + 2 d), m (1 + 2 d)]``, with each point's rows in that order.
    """

    _covary_order = 2


class Matern52KernelGrad(_WithDerivatives, MaternKernel):
    """`MaternKernel` with ``nu=2.5`` for a function and its gradient, laid out as in `RBFKernelGrad`.

    Args:
        **kwargs: The arguments of `Kernel`.
    """

    def __init__(self, **kwargs: Any) -> None:
        if kwargs.get("nu", 2.5) != 2.5:
            raise ValueError(f"Matern52KernelGrad has nu=2.5, not {kwargs['nu']}. Leave nu out.")
        super().__init__(**kwargs | {"nu": 2.5})

    def _covary_blocks(self, a: Tensor, b: Tensor) -> Tensor:
        scale = self.lengthscale.unsqueeze(-2)
        u = (a - b) / scale
        s = of_distance(lambda s: s, 5 * (u * u).sum(-1, keepdim=True), None, limit=decay_limit(u))
        e, g = torch.exp(-s), u / scale
        slope = 5 * (1 + s) * e / 3
        by_both = (slope / scale**2).unsqueeze(-1) * _eye(u) - (25 * e / 3).unsqueeze(-1) * _outer(g, g)
        return _bordered((1 + s + s * s / 3) * e, -slope * g, slope * g, by_both)


class PolynomialKernelGrad(_WithDerivatives, PolynomialKernel):
    """`PolynomialKernel` for a function and its gradient, laid out as in `RBFKernelGrad`.

    Args:
        power: The degree.
        offset_prior: A prior on ``offset [*batch, 1]``.
        offset_constraint: Its constraint, by default positive.
        **kwargs: The arguments of `Kernel`.
    """

    def _covary_blocks(self, a: Tensor, b: Tensor) -> Tensor:
        a, b, offset = promoted(*torch.broadcast_tensors(a, b), self.offset[..., None, None])
        base, power = (a * b).sum(-1, keepdim=True) + offset, self.power
        first, second = power * base ** (power - 1), power * (power - 1) * base ** max(power - 2, 0)
        by_both = first.unsqueeze(-1) * _eye(a) + second.unsqueeze(-1) * _outer(b, a)
        return _bordered(base**power, first * b, first * a, by_both)
