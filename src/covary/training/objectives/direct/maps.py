r"""Recovering, in closed form, how some tensors depend on the hyperparameters.

Let $u_j$ be $\log \theta_j$ for a positive hyperparameter, and $\theta_j$ for any other. In a model of built-in parts,
each entry of each tensor has one of three forms:

| Form | Examples |
| --- | --- |
| $\exp(b + \sum_j a_j u_j)$ | a lengthscale; $(\tau^2 \rho_i)^{-1/2}$ |
| $b + \sum_j a_j \theta_j$ | a linear mean; known plus learned noise |
| $b + \sum_j a_j u_j$ | the argument of a prior on a logarithm |

The derivative at one point gives each form's coefficients, and the value at a second point shows which form is right.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from covary._runtime import sizes
from covary.training.objectives.coordinates import Coordinates


class Unsupported(Exception):
    """The model is not one that can be evaluated without its modules."""


class ElementaryMap(NamedTuple):
    """From a vector ``[k]`` to m entries, each an offset plus a sum of terms, or the exponential of that.

    Attributes:
        first: ``[m + 1]``, where each entry's terms begin.
        column: For each term, the j that it reads.
        coefficient: For each term, its factor, and the one that takes the vector's entry to ``u_j``.
        reads_exp: For each term, whether it reads ``exp(u_j)`` and not ``u_j``.
        offset, is_exp: ``[m]``.
    """

    first: np.ndarray
    column: np.ndarray
    coefficient: np.ndarray
    reads_exp: np.ndarray
    offset: np.ndarray
    is_exp: np.ndarray

    @property
    def row(self) -> np.ndarray:
        """For each term, the entry that it is in."""
        return np.repeat(np.arange(len(self.offset)), self.first[1:] - self.first[:-1])

    def reads(self, rows: np.ndarray, inputs: int) -> np.ndarray:
        """``[k]``, whether any of these entries depends on each of the k ``inputs``."""
        chosen = np.zeros(len(self.offset), bool)
        chosen[rows] = True
        return np.bincount(self.column, chosen[self.row], inputs) > 0


def as_array(tensor: Tensor) -> np.ndarray:
    return tensor.detach().cpu().double().numpy()


def flattened(tensors: Sequence[Tensor]) -> np.ndarray:
    return np.concatenate([as_array(tensor).ravel() for tensor in tensors])


def without_repeats(tensor: Tensor) -> Tensor:
    """The tensor with size 1 in each dimension along which it was expanded."""
    strides = tensor.stride()
    return tensor[tuple(slice(None if stride else 1) for stride in strides)] if 0 in strides else tensor


class Sample(NamedTuple):
    """The hyperparameters' constrained values, and the tensors that were computed from them."""

    values: list[Tensor]
    tensors: list[Tensor]


def identify(space: Coordinates, traced: Sample, other: Sample) -> ElementaryMap:
    """The map to the entries of all the tensors, one after another.

    Args:
        space: The coordinates.
        traced: At a point where no two values are equal, with a graph back to the parameters.
        other: At a point that differs in every coordinate.

    Raises:
        Unsupported: If an entry has none of the forms.
    """
    parameters, is_positive = space.parameters, space.is_positive
    theta, entries = flattened(traced.values), flattened(traced.tensors)
    other_theta, other_entries = flattened(other.values), flattened(other.tensors)
    row, column, slope = _copies(traced, theta, entries, other_theta, other_entries) or _jacobian(parameters, traced)
    tolerance = 200 * max(torch.finfo(tensor.dtype).eps for tensor in (*parameters, *traced.tensors)) + 1e-11

    def total(terms: np.ndarray) -> np.ndarray:
        return np.bincount(row, terms, len(entries))

    with np.errstate(all="ignore"):  # a form that does not apply gives NaN, and is not chosen
        u, other_u = (np.where(is_positive, np.log(each), each)[column] for each in (theta, other_theta))
        by_u = slope * np.where(is_positive, theta, 1)[column]
        coefficients = np.stack([by_u / entries[row], slope, by_u])
        # Most are small fractions, whose rounding error a long step would magnify.
        nearest = np.round(12 * coefficients) / 12
        coefficients = np.where(np.abs(coefficients - nearest) <= tolerance * np.abs(nearest), nearest, coefficients)
        terms = coefficients * [u, theta[column], u]
        other_terms = coefficients * [other_u, other_theta[column], other_u]
        offsets = np.stack([np.log(entries), entries, entries]) - [*map(total, terms)]
        predicted = offsets + np.stack([*map(total, other_terms)])
        predicted[0] = np.exp(predicted[0])
        size = np.abs(entries) + np.abs(other_entries) + total(np.abs(by_u) + np.abs(terms[1])) + 1e-300
        errors = np.nan_to_num(np.abs(predicted - other_entries) / size, nan=np.inf)
    if not (errors.min(0) <= tolerance).all():
        raise Unsupported
    counts = np.bincount(row, minlength=len(entries))
    # Among many entries a few fit a wrong form by chance. So each takes, of its forms, the commonest in its tensor.
    fits = (errors <= errors.min(0) + tolerance / 50) & (counts > 0)
    owner = np.repeat(np.arange(len(traced.tensors)), [tensor.numel() for tensor in traced.tensors])
    votes = np.stack([np.bincount(owner, each)[owner] for each in fits])
    form = np.where(counts, (fits * votes).argmax(0), 1)
    coefficient = coefficients[form[row], np.arange(len(row))]
    if space.shear is not None:
        matrix = type(space.shear)((coefficient, (row, column)), shape=(len(entries), len(theta)))
        sheared = (matrix @ space.shear).tocoo()
        row, column, coefficient = sheared.row.astype(int), sheared.col.astype(int), sheared.data
    return ElementaryMap(
        np.concatenate([[0], np.bincount(row, minlength=len(entries)).cumsum()]),
        column,
        np.stack([coefficient, space.scale[column]], -1),
        (form[row] == 1) & is_positive[column],
        offsets[form, np.arange(len(form))],
        form == 0,
    )


_Derivatives = tuple[np.ndarray, np.ndarray, np.ndarray]


def _copies(
    traced: Sample, theta: np.ndarray, entries: np.ndarray, other_theta: np.ndarray, other_entries: np.ndarray
) -> _Derivatives | None:
    """`_jacobian` without autograd, if every entry that has a graph is just a hyperparameter at both points."""
    tensors, order = traced.tensors, theta.argsort()
    row = np.flatnonzero(np.repeat([t.requires_grad for t in tensors], [t.numel() for t in tensors]))
    column = order[np.minimum(np.searchsorted(theta[order], entries[row]), len(theta) - 1)]
    are_copies = (theta[column] == entries[row]) & (other_theta[column] == other_entries[row])
    return (row, column, np.ones(len(row))) if are_copies.all() and np.diff(theta[order]).all() else None


def _jacobian(parameters: Sequence[Tensor], traced: Sample) -> _Derivatives:
    """The rows, columns and values of the nonzero derivatives of the entries in the constrained values, by row.

    A gradient is linear in the weights that it starts from, so its own gradient in them is a column of the Jacobian.
    """
    weights = [torch.zeros_like(tensor, requires_grad=True) for tensor in traced.tensors]
    weighted = torch.stack([(weight * t).sum().double() for weight, t in zip(weights, traced.tensors, strict=True)])
    gradients = torch.autograd.grad(weighted.sum(), parameters, create_graph=True, allow_unused=True)
    by_raw = torch.autograd.grad(torch.cat([value.double().flatten() for value in traced.values]).sum(), parameters)
    starts = np.cumsum([0, *(weight.numel() for weight in weights)])
    rows, columns, slopes = [np.zeros(0, int)], [np.zeros(0, int)], [np.zeros(0)]
    first = stored = 0
    for parameter, gradient in zip(parameters, gradients, strict=True):
        for j, entry in enumerate(gradient.flatten() if gradient is not None and gradient.requires_grad else (), first):
            found = torch.autograd.grad(entry, weights, retain_graph=True, allow_unused=True)
            for start, part in zip(starts, found, strict=False):
                if part is not None:
                    (nonzero,) = (flat := as_array(part).ravel()).nonzero()
                    rows.append(start + nonzero)
                    columns.append(np.full(len(nonzero), j))
                    slopes.append(flat[nonzero])
                    stored += len(nonzero)
            if stored > sizes.DIRECT_MAX_TERMS:
                raise Unsupported
        first += parameter.numel()
    row, column, slope = map(np.concatenate, (rows, columns, slopes))
    order = row.argsort(kind="stable")
    with np.errstate(all="ignore"):
        return row[order], column[order], (slope / flattened(by_raw)[column])[order]
