"""Reading off the structure of a covariance expression, which decides the algorithms that apply to it."""

import math
from typing import NamedTuple

from torch import Tensor

from covary.covariance.base import Covariance
from covary.covariance.batch_ops import Expansion
from covary.covariance.branches import Product, Rearranged, Sum
from covary.covariance.grids import has_grid
from covary.covariance.low_rank import rank
from covary.covariance.pairwise import ObservedMask
from covary.covariance.radial import Radial
from covary.covariance.stored import Constant, Diagonal
from covary.covariance.tasks import Identity, Kronecker


class Tasks(NamedTuple):
    """A multitask covariance ``signal + I ⊗ noise``, with ``signal = K ⊗ B`` and a ``[..., t, t]`` noise."""

    signal: Kronecker
    noise: Covariance


class Structure(NamedTuple):
    """The forms that a covariance has. It may have several at once.

    Attributes:
        covariance: The whole expression.
        kernel: K, if the covariance is ``K * prod(scales) + sum(noise)`` with at least one noise term; else None.
        scales: The `Constant` factors of that form.
        noise: The `Diagonal` terms of that form.
        tasks: Its parts, if it is a Kronecker product over points and tasks, plus noise that all points share.
        rank: m, if it is ``F F^T + diag(d)`` with ``F [..., n, m]``.
        has_grid: Whether any part of it is on a grid, or interpolated from one.
    """

    covariance: Covariance
    kernel: Covariance | None
    scales: tuple[Covariance, ...]
    noise: tuple[Covariance, ...]
    tasks: Tasks | None
    rank: int | None
    has_grid: bool

    @property
    def kernels(self) -> list[Covariance]:
        """The `kernels_in` all but its noise. Few solvers ask, so they are found on request."""
        return [kernel for term in signal_and_noise(self.covariance)[0] for kernel in kernels_in(term)]


def analyze(covariance: Covariance) -> Structure:
    """The structure of an ``[..., n, n]`` covariance, noise included. It evaluates no kernel and reads no value."""
    terms = covariance.parts if isinstance(covariance, Sum) else (covariance,)
    (kernel, scales), noise = without_scales(terms[0]), terms[1:]
    for term in noise:
        if not isinstance(term, Diagonal):
            kernel = None
    if kernel is None or not noise:
        kernel, scales, noise = None, (), ()
    elif type(kernel) is Radial:  # the commonest model has no other form, so it is spared the walks below
        return Structure(covariance, kernel, scales, noise, None, None, False)
    return Structure(covariance, kernel, scales, noise, _tasks(terms), rank(covariance), has_grid(covariance))


def as_kronecker(node: Covariance) -> Kronecker | None:
    """The node as one Kronecker product, with any constant factors moved inside, or None if it is not one."""
    product, scales = without_scales(node)
    if not isinstance(product, Kronecker):
        return None
    points = product.points
    for scale in scales:
        points = Product.of(points, Constant(scale.compute_dense().unsqueeze(-3)) if product.per_task else scale)
    return Kronecker(points, product.block, product.per_task)


def scaled_radial(node: Covariance) -> tuple[Radial | None, Tensor | float]:
    """The leaf and the outputscale of a node that is a scaled radial kernel. Otherwise the leaf is None."""
    kernel, scales = without_scales(node)
    if type(kernel) is not Radial:
        return None, 1.0
    return kernel, math.prod((scale.compute_dense() for scale in scales), start=1.0)


def without_scales(node: Covariance) -> tuple[Covariance | None, tuple[Covariance, ...]]:
    """``(K, scales)`` for a node that is ``K * prod(scales)``. K is None unless all other factors are constants."""
    if not isinstance(node, Product):
        return node, ()
    scales = node.parts[1:]
    for scale in scales:
        if type(scale) is not Constant:
            return None, ()
    return node.parts[0], scales


def without_expansion(node: Covariance) -> Covariance:
    """The node inside any expansions of its batch."""
    while isinstance(node, Rearranged) and isinstance(node.operation, Expansion):
        node = node.inner
    return node


def signal_and_noise(node: Covariance) -> tuple[list[Covariance], list[Covariance]]:
    """The terms of a sum, however it is nested: those without a `Diagonal` factor, and those with one."""
    node = without_expansion(node)
    if isinstance(node, Sum):
        parts = [signal_and_noise(part) for part in node.parts]
        return [term for signal, _ in parts for term in signal], [term for _, noise in parts for term in noise]
    return ([], [node]) if any(isinstance(factor, Diagonal) for factor in Product.of(node).parts) else ([node], [])


def kernels_in(node: Covariance) -> list[Covariance]:
    """What the node is made of by sums and products, apart from constants and the mask of missing targets."""
    node = without_expansion(node)
    if isinstance(node, Sum | Product):
        return [kernel for part in node.parts for kernel in kernels_in(part)]
    return [] if isinstance(node, Constant | ObservedMask) else [node]


def _tasks(terms: tuple[Covariance, ...]) -> Tasks | None:
    if len(terms) != 2 or (noise := as_kronecker(terms[1])) is None or not isinstance(noise.points, Identity):
        return None
    signal = as_kronecker(terms[0])
    return None if signal is None else Tasks(signal, noise.block)
