"""Reading a covariance expression as a sum of damped oscillations in one feature, plus noise."""

from __future__ import annotations

import math
import operator
from functools import cache, reduce
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from covary._runtime.capture import capturing, unwrapped
from covary.covariance import Constant, Covariance, Formula, Product, Radial, Sum
from covary.covariance.pairwise import ObservedMask
from covary.covariance.provenance import is_same_feature
from covary.covariance.structure import Structure, kernels_in, signal_and_noise, without_expansion
from covary.errors import NotPSDError

_POLYNOMIALS = {0.5: (1,), 1.5: (1, 1), 2.5: (1, 1, 1 / 3)}
_EXACT, _APPROXIMATED = {"_matern", "_cosine"}, {"_periodic", "_rbf", "_spectral_mixture"}
# After so many parameters, a float32 kernel has one more: what rounding took from its period, at this position.
_RESIDUES = {"_cosine": (1, 0), "_periodic": (2, 0), "_spectral_mixture": (3, 1)}
_MAX_HARMONICS = 100


class Term(NamedTuple):
    """``Re(exp(-s + i frequency gap) sum_j coefficients[j] s^j)`` with ``s = rate gap``. Each tensor is ``[...]``."""

    coefficients: list[Tensor]
    rate: Tensor
    frequency: Tensor | None = None
    times: Tensor | None = None
    """The ``[..., n]`` feature that its gradient in time goes to."""


class Series(NamedTuple):
    """A covariance that is the sum of the ``terms`` at the ``times``, plus ``noise``, where a point is ``present``."""

    terms: list[Term]
    times: Tensor
    noise: Tensor
    present: Tensor | None

    @classmethod
    def of(cls, covariance: Covariance, tolerance: float) -> Series:
        """Rewrite a covariance to within ``tolerance``. It raises ``TypeError`` if there is no state-space form."""
        reason = obstacle(covariance)
        if reason is not None:
            raise TypeError(
                "StateSpace needs sums and products of Matérn, RBF, periodic, cosine, spectral mixture and constant "
                f"kernels on one feature, plus independent noise, but {reason}.\n"
                "Choose the feature with active_dims, or use another solver, such as covary.solvers.Vecchia()."
            )
        signal, noise = signal_and_noise(covariance)
        leaves: list[Any] = list(covariance.leaves())
        # In a product, the factors' errors add up.
        share = tolerance / max(sum(_name(leaf) in _APPROXIMATED for leaf in leaves), 1)
        present = next((leaf.left[..., 0] for leaf in leaves if isinstance(leaf, ObservedMask)), None)
        diagonal = reduce(operator.add, [part.compute_diagonal() for part in noise] or [covariance.zero_scalar()])
        return cls([term for part in signal for term in _terms(part, share)], times_of(covariance), diagonal, present)


def _name(leaf: Covariance) -> str:
    """The function behind a built-in kernel. Kernels are in a layer above this one."""
    function = leaf.profile.value if isinstance(leaf, Radial) else leaf.function if isinstance(leaf, Formula) else None
    return getattr(getattr(function, "func", function), "__name__", "")


def _leaves_over_time(covariance: Covariance) -> list[Any]:
    return [leaf for leaf in covariance.leaves() if _name(leaf) in _EXACT | _APPROXIMATED]


def times_of(covariance: Covariance) -> Tensor:
    """The feature ``[..., n]`` of the rows, which every kernel must see. A graph cannot raise, so it gives NaN."""
    times, *others = (leaf.left for leaf in _leaves_over_time(covariance))
    for other in [other for other in others if other is not times]:
        if capturing():
            times = torch.where(other == times, times if times.is_floating_point() else times.double(), torch.nan)
        elif not unwrapped(other == times).all():
            raise ValueError(
                "StateSpace needs every kernel to see the same feature. Here they agree at the training points, but "
                "not at these.\nUse another solver, such as covary.solvers.Vecchia(), or leave solver= out."
            )
    return times.squeeze(-1)


def is_matern_sum(structure: Structure) -> bool:
    """Whether it has an exact state-space form, at these points and at any others."""
    if {_name(kernel) for kernel in structure.kernels} - {"_constant"} != {"_matern"}:
        return False
    first, *others = (leaf.left for leaf in _leaves_over_time(structure.covariance))
    # A product cannot share its gradient out among several tensors.
    is_shared = all(
        x is first or (x.shape[-1] == 1 and is_same_feature(x, first) and not x.requires_grad) for x in others
    )
    return is_shared and obstacle(structure.covariance) is None


def obstacle(covariance: Covariance) -> str | None:
    """Why the covariance has no state-space form, if it has none."""
    kernels = [kernel for term in signal_and_noise(covariance)[0] for kernel in kernels_in(term)]
    unknown = next((kernel for kernel in kernels if _name(kernel) not in {"_constant", *_EXACT, *_APPROXIMATED}), None)
    if unknown is not None:
        name = getattr(unknown, "name", None) or _name(unknown).strip("_").replace("_", " ")
        name = "dot product" if name == "inner" else name
        return f"this covariance holds {f'a kernel of the kind {name!r}' if name else repr(unknown)}"
    timed = _leaves_over_time(covariance)
    if all(_name(kernel) == "_constant" for kernel in kernels):
        return "no kernel here depends on a feature"
    first = timed[0].left
    for leaf in timed:
        if leaf.left.shape[-1] != 1:
            return f"a kernel here sees {leaf.left.shape[-1]} features"
        if not all(x is first or bool((x == first).all()) for x in (leaf.left, leaf.column_points)):
            return "the kernels here see different features"
    return None


def _terms(node: Any, tolerance: float) -> list[Term]:
    """A kernel expression as a sum of terms, to within ``tolerance`` for each approximated leaf."""
    node = without_expansion(node)
    if isinstance(node, Sum):
        return [term for part in node.parts for term in _terms(part, tolerance)]
    if isinstance(node, Product):
        return reduce(_products, [_terms(part, tolerance) for part in node.parts if not isinstance(part, ObservedMask)])
    name = _name(node)
    if isinstance(node, Constant) or name == "_constant":
        level = node.tensors()[-1][..., 0, 0]
        return [Term([level], level.new_zeros(()))]
    parameters = list(node.parameters)
    if name in _RESIDUES and len(parameters) > _RESIDUES[name][0]:
        parameters[_RESIDUES[name][1]] = parameters[_RESIDUES[name][1]] + parameters.pop()
    scale, *others = (parameter[..., 0, 0] for parameter in parameters)
    one, zero = scale.new_ones(()), scale.new_zeros(())
    if name == "_matern":
        (nu,) = node.profile.value.args
        found = [Term([one * c for c in _POLYNOMIALS[nu]], math.sqrt(2 * nu) / scale)]
    elif name == "_cosine":
        found = [Term([one], zero, math.pi / scale)]
    elif name == "_rbf":
        found = _rbf_terms(1 / scale, tolerance)
    elif name == "_periodic":
        weights = enumerate(_harmonics(others[0], tolerance).unbind(-1))
        found = [Term([weight], zero, 2 * math.pi * j / scale if j else None) for j, weight in weights]
    else:
        found = [
            term
            for weight, mean, width in zip(*(p[..., 0].unbind(-1) for p in parameters), strict=True)
            for term in _products(
                [Term([weight], zero, 2 * math.pi * mean)], _rbf_terms(2 * math.pi * width, tolerance)
            )
        ]
    times = node.left.squeeze(-1)
    return [term._replace(times=times) for term in found]


def _products(firsts: list[Term], seconds: list[Term]) -> list[Term]:
    """The terms of the product of two sums of terms."""
    found = []
    for a, b in ((a, b) for a in firsts for b in seconds):
        rate, times = a.rate + b.rate, b.times if a.times is None else a.times
        left, right = ([c * (t.rate / rate) ** j if j else c for j, c in enumerate(t.coefficients)] for t in (a, b))
        if a.frequency is None or b.frequency is None:
            found.append(
                Term(_convolved(left, right), rate, b.frequency if a.frequency is None else a.frequency, times)
            )
        else:  # Re x Re y = Re(x y + x conj(y)) / 2
            left = [c / 2 for c in left]
            found.append(Term(_convolved(left, right), rate, a.frequency + b.frequency, times))
            found.append(Term(_convolved(left, [c.conj() for c in right]), rate, a.frequency - b.frequency, times))
    return found


def _convolved(left: list[Tensor], right: list[Tensor]) -> list[Tensor]:
    """The coefficients of the product of two polynomials."""
    return [
        reduce(operator.add, (c * right[power - j] for j, c in enumerate(left) if 0 <= power - j < len(right)))
        for power in range(len(left) + len(right) - 1)
    ]


def _harmonics(lengthscale: Tensor, tolerance: float) -> Tensor:
    """The periodic kernel's cosine series ``[..., j]``. Its weights are Bessel functions of ``1 / lengthscale``.

    They are positive and sum to one, so the weight left out is the largest error. The midpoint rule gives them to
    rounding, and has a gradient.
    """
    nodes = 4 * _MAX_HARMONICS
    steps = torch.arange(nodes, dtype=lengthscale.dtype, device=lengthscale.device)
    angles, orders = (steps + 0.5) * (math.pi / nodes), steps[: _MAX_HARMONICS + 1]
    heights = torch.exp(-2 * torch.sin(angles / 2).square() / lengthscale.unsqueeze(-1))
    weights = heights @ torch.cos(angles.unsqueeze(-1) * orders) * (1 + orders.sign()) / nodes
    count = int(((1 - weights.cumsum(-1)) > tolerance).sum(-1).max()) + 1
    if count > len(orders):
        raise NotPSDError(  # which `fit` takes as a step too far
            f"A periodic kernel with the lengthscale {lengthscale.min().item():.2g} needs more than {_MAX_HARMONICS} "
            "harmonics.\nRaise StateSpace's tolerance, or give the lengthscale a lower bound."
        )
    return weights[..., :count]


def _rbf_terms(rate: Tensor, tolerance: float) -> list[Term]:
    """``exp(-(rate gap)^2 / 2)``."""
    weights, poles = (torch.from_numpy(each).to(rate.device) for each in _exponentials(tolerance))
    return [Term([w], -z.real * rate, z.imag * rate) for w, z in zip(weights, poles, strict=True)]


@cache
def _exponentials(tolerance: float) -> tuple[np.ndarray, np.ndarray]:
    """The fewest complex w and z with ``Re sum w exp(z x)`` near ``exp(-x^2 / 2)`` for all x >= 0.

    The z come from the shift invariance of a Hankel matrix of samples. Each further one gains nearly two digits.
    """
    step, x = 0.1, np.linspace(0, 5, 2000) ** 2
    samples = np.exp(-0.5 * (step * np.add.outer(np.arange(120), np.arange(120))) ** 2)
    basis, bell = np.linalg.svd(samples)[0], np.exp(-0.5 * x**2)
    for count in range(2, 18, 2):
        shift = np.linalg.lstsq(basis[:-1, :count], basis[1:, :count], rcond=None)[0]
        poles = np.log(np.linalg.eigvals(shift).astype(complex)) / step
        poles = poles[(poles.imag > 0) & (poles.real < 0)]
        waves = np.exp(np.outer(x, poles))
        design = np.hstack([waves.real, -waves.imag])
        weights = np.linalg.lstsq(design, bell, rcond=None)[0]
        if np.abs(design @ weights - bell).max() < 0.9 * tolerance:
            return weights[: len(poles)] + 1j * weights[len(poles) :], poles
    raise ValueError(f"StateSpace cannot bring an RBF kernel within {tolerance:.1e}. Raise its tolerance.")
