"""The posterior given that the function is a known draw from it, by Matheron's rule (Wilson et al. 2020).

    path(x) = m(x) + f(x) + k(x, X) K^-1 (r - f(X) - e)

Here f is a draw from the centered prior in random features, and e a draw of the noise. Every path has frequencies of
its own, so that over the paths the covariance of f is exactly the kernel, and their moments are the posterior's.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from functools import reduce
from itertools import product
from typing import Any

import numpy as np
import torch
from torch import Tensor

from covary._runtime import sizes
from covary._runtime.capture import capturing
from covary._runtime.tensors import cast
from covary.covariance import Constant, Covariance, Diagonal, Formula, Product, Sum, map_blocks
from covary.covariance.structure import without_expansion
from covary.kernels.frequencies import Request, is_linear, spectrum_of
from covary.kernels.linear import _constant
from covary.solvers import Conditional
from covary.solvers.conditionals.buffers import buffer_list, register_buffer_list
from covary.solvers.protocol import Traits


class NoFeatures(Exception):
    """The ``node`` of a covariance has no known random features."""

    def __init__(self, node: Covariance) -> None:
        self.node = node


def products_in(node: Covariance, first: int = 0) -> list[list[int]]:
    """The covariance as a sum of products of its leaves, numbered from ``first``. It may raise `NoFeatures`."""
    node = without_expansion(node)
    if not isinstance(node, Sum | Product):
        if _level(node) is None and not is_linear(node) and spectrum_of(node) is None:
            raise NoFeatures(node)
        return [[first]]
    parts = []
    for part in node.parts:
        parts.append(products_in(part, first))
        first += len(list(part.leaves()))
    if isinstance(node, Sum):
        return [term for part in parts for term in part]
    return [[leaf for term in terms for leaf in term] for terms in product(*parts)]


def _level(leaf: Covariance) -> Tensor | None:
    """``[..., 1, 1]``: the value of a leaf whose entries are all the same."""
    if type(leaf) is Constant:
        return leaf.tensor
    return leaf.parameters[0] if type(leaf) is Formula and leaf.function is _constant else None


class _Term(torch.nn.Module):
    """Draws of one product of kernels, as ``sum_j a_j sin(phase_j + w_j . x) prod (z_j . x)``.

    Each stationary factor adds to the frequencies w, and each linear one brings a normal z. A normal weight for a sine
    and one for a cosine are the same as a Rayleigh amplitude a with a uniform phase, which needs half as many sines.

    Args:
        leaves: The factors at the training inputs, by their positions in the whole covariance.
        shape: ``[count, *batch]``.
        size: The number of features j.
        random: The source of all draws.
    """

    amplitudes: Tensor
    phases: Tensor | None

    def __init__(self, leaves: dict[int, Any], shape: Sequence[int], size: int, random: np.random.Generator) -> None:
        super().__init__()
        spectra = {i: spectrum for i, leaf in leaves.items() if (spectrum := spectrum_of(leaf)) is not None}
        self.stationary, self.linear = list(spectra), [i for i, leaf in leaves.items() if is_linear(leaf)]
        if not spectra and len(self.linear) < 2:  # one feature is exactly normal
            size = 1
        wide, each = np.arange(size) % 4 == 3, (*shape, 1, size)
        drawn = [draw(Request(random, (*shape, leaves[i].left.shape[-1], size), wide)) for i, draw in spectra.items()]
        levels = [_numpy(level) for leaf in leaves.values() if (level := _level(leaf)) is not None]
        variance = math.prod([*levels, *(part.variance for part in drawn)], start=np.full(each, 1 / size))
        if drawn:
            ratio = np.exp(np.minimum(sum(part.log_ratio for part in drawn), 700))
            variance = variance * random.rayleigh(size=each) ** 2 / (1 + wide.mean() * (ratio - 1))
        amplitudes = np.sqrt(variance) * (1 if drawn or self.linear else random.standard_normal(each))
        slopes = [
            random.standard_normal((*shape, leaf.left.shape[-1], size))
            * np.sqrt(_numpy(leaf.parameters[0].mT) if leaf.parameters else 1)
            for leaf in (leaves[i] for i in self.linear)
        ]
        self.register_buffer("amplitudes", _tensor(amplitudes.swapaxes(-1, -2)))
        self.register_buffer("phases", _tensor(random.uniform(-math.pi, math.pi, each)) if drawn else None)
        register_buffer_list(self, "frequencies", [_tensor(part.values) for part in drawn])
        register_buffer_list(self, "slopes", [_tensor(slope) for slope in slopes])
        # Angles are measured from the data's center, so that they keep their digits.
        register_buffer_list(self, "origin", [leaves[i].left.mean(-2, keepdim=True) for i in spectra])

    def forward(self, features: dict[int, Tensor], aligned: Callable[[Tensor], Tensor]) -> Tensor:
        """``[count, ..., n or 1, 1]``, from each leaf's ``features [..., n, d]``."""
        slopes = zip(self.linear, buffer_list(self, "slopes"), strict=True)
        factors = [features[i] @ aligned(slope) for i, slope in slopes]
        if self.phases is not None:
            angles = aligned(self.phases)
            parts = self.stationary, buffer_list(self, "origin"), buffer_list(self, "frequencies")
            for i, origin, frequencies in zip(*parts, strict=True):
                angles = angles + (features[i] - origin) @ aligned(frequencies)
            factors.append(angles.sin())
        return reduce(operator.mul, factors) @ aligned(self.amplitudes) if factors else aligned(self.amplitudes)


def _numpy(tensor: Tensor) -> np.ndarray:
    return tensor.detach().cpu().numpy()


def _tensor(array: np.ndarray) -> Tensor:
    return torch.from_numpy(np.ascontiguousarray(array))


class PathConditional(Conditional):
    """Shifts the prior mean onto each of ``count`` paths, in a new first dimension, and leaves no covariance.

    Args:
        prior: The float64 covariance ``[..., n, n]`` of the training inputs or inducing points, without noise.
        shape: ``[count, *batch]``.
        size: The number of frequencies in each term of each path.
        random: The source of all draws.
        solve: From the prior's draws f(X) to the weights of ``k(x, X)``, both ``[*batch, n, count]``.
    """

    traits = Traits(quick_in_a_graph=False, sketchable=False)
    weights: Tensor

    def __init__(
        self,
        prior: Covariance,
        shape: Sequence[int],
        size: int,
        random: np.random.Generator,
        solve: Callable[[Tensor], Tensor],
    ) -> None:
        super().__init__()
        leaves = list(prior.leaves())
        terms = [_Term({i: leaves[i] for i in term}, shape, size, random) for term in products_in(prior)]
        self.terms: Any = torch.nn.ModuleList(terms).to(prior.device)
        self.shape, self.size = tuple(shape), size
        self.sample_shape: tuple[int, ...] | None = None
        values = self._prior_draws(prior).expand(*shape, prior.shape[-1])
        self.register_buffer("weights", solve(values.movedim(0, -1)).contiguous())

    def broadcast_as(self, sample_shape: Sequence[int]) -> None:
        """From now on the paths are batch dimensions of this shape, against which those of the points broadcast."""
        self.sample_shape = tuple(sample_shape)

    def predict(self, prior: Covariance, cross: Covariance) -> tuple[Tensor, Covariance]:
        dtype = cross.dtype
        if dtype != self.weights.dtype:
            cross = cross.to(self.weights)
        if self.sample_shape is None:
            update = cross.matmul(self.weights).movedim(-1, 0)
        else:
            update = cross.matmul(self._aligned(self.weights.movedim(-1, 0).unsqueeze(-1), 0)).squeeze(-1)
        shift = cast(self._prior_draws(cross) + update, dtype)
        return shift, Diagonal(torch.zeros_like(shift))

    def _aligned(self, tensor: Tensor, rank: int) -> Tensor:
        """``[count, *batch, a, b]``, with room after the paths for points that have ``rank`` batch dimensions."""
        if self.sample_shape is not None:
            return tensor.reshape(*self.sample_shape, *tensor.shape[1:])
        for _ in range(rank + 1 - len(self.shape)):
            tensor = tensor.unsqueeze(1)
        return tensor

    def _prior_draws(self, covariance: Covariance) -> Tensor:
        """f at the covariance's rows, ``[count, ..., n or 1]``."""
        leaves: list[Any] = list(covariance.leaves())
        used = sorted({i for term in self.terms for i in (*term.stationary, *term.linear)})
        features, rank = [cast(leaves[i].left, self.terms[0].amplitudes.dtype) for i in used], len(covariance.shape) - 2

        def of_all(*points: Tensor) -> Tensor:
            named = dict(zip(used, points, strict=True))
            each = (term(named, lambda tensor: self._aligned(tensor, rank)) for term in self.terms)
            return reduce(operator.add, each).squeeze(-1)

        if capturing() or not features:
            return of_all(*features)
        members = max(torch.Size(self.shape[1:]).numel(), covariance.batch_shape.numel())
        width, rows = self.shape[0] * members * self.size, covariance.shape[-2]
        step = max(sizes.block_entries(sizes.CPU_TILE_ENTRIES, covariance.device, width * rows) // width, 4)
        if rows <= step:
            return of_all(*features)
        return map_blocks(lambda span, *points: of_all(*(x[..., span, :] for x in points)), features, rows, step, -1)


def holds_paths(posterior: torch.nn.Module | None) -> bool:
    """Whether a stored posterior is that of sample paths."""
    return posterior is not None and any(isinstance(part, PathConditional) for part in posterior.modules())
