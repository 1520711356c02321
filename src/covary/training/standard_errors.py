"""The hyperparameters' standard errors, from the curvature of the objective at its maximum."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from covary._runtime import sizes
from covary.training.objectives.coordinates import Coordinates
from covary.training.objectives.flat import FlatObjective

# Beyond this error in its logarithm, the data leaves even a hyperparameter's order of magnitude open.
_MAX_LOG_ERROR = 5.0
# The precision of a very wide prior on each logarithm. It sets aside a lengthscale that has run off to infinity.
_LOG_RIDGE = 1e-6
_MAX_SHOWN = 24


class Estimate(NamedTuple):
    """A fitted hyperparameter and its standard error, as float64 tensors of its shape, in its own units.

    The error is NaN for an entry that stopped at a bound, and infinite for one that the data does not determine.
    """

    value: Tensor
    standard_error: Tensor


def observed_information(objective: FlatObjective, space: Coordinates, vector: np.ndarray, step: float) -> np.ndarray:
    """Minus the Hessian ``[k, k]``, by differences of the gradient. It has NaN where those are undefined."""
    lower, upper = space.bounds
    here, information = objective(vector), np.full((len(vector), len(vector)), math.nan)
    for j, signed in enumerate(np.where(upper - vector >= vector - lower, step, -step)):
        moved = vector.copy()
        moved[j] = np.clip(vector[j] + signed, lower[j], upper[j])
        if moved[j] != vector[j] and min(here.value, (there := objective(moved)).value) > -math.inf:
            information[j] = (here.gradient - there.gradient) / (moved[j] - vector[j])
    return (information + information.T) / 2


def has_few_parameters(space: Coordinates) -> bool:
    """Whether `observed_information` is affordable, and covers hyperparameters alone."""
    learns_points = any(name.endswith("inducing_points") for name in space.sizes)
    return len(space.start) <= sizes.DIFFERENCED_MAX_PARAMETERS and not learns_points


def standard_errors(
    information: np.ndarray, space: Coordinates, vector: np.ndarray, counts: np.ndarray, accuracy: float
) -> np.ndarray:
    """The errors ``[k]`` of the constrained values, by the delta method, with those at a bound held there.

    Args:
        information: ``[k, k]``, of the objective for each observation.
        space: The coordinates.
        vector: The maximum.
        counts: The number of observations in each member of the batch.
        accuracy: The information's relative error. A direction with no more curvature than that has none.
    """
    roots = np.sqrt(np.concatenate([_count_for(p.shape, counts).ravel() for p in space.parameters]))
    scaled = roots / space.scale
    information = information * scaled * scaled[:, None] + np.diag(_LOG_RIDGE * space.is_positive)
    diagonal, at_bound = information.diagonal(), space.is_at_bound(vector)
    errors, free = np.full(len(vector), math.inf), ~at_bound & (diagonal > 0)
    if free.any() and np.isfinite(block := information[free][:, free]).all():
        size = np.sqrt(diagonal[free])
        spectrum, basis = np.linalg.eigh(block / size / size[:, None])
        if space.shear is not None:  # a bias is then a combination of coordinates
            basis = size[:, None] * space.shear[free][:, free].toarray() / size @ basis
        is_flat, shares = spectrum <= accuracy, basis * basis
        variance = shares[:, ~is_flat] @ (1 / spectrum[~is_flat])
        errors[free] = np.where(shares @ is_flat > 1e-3 * shares.sum(-1), math.inf, np.sqrt(variance) / size)
    errors[space.is_positive & (errors > _MAX_LOG_ERROR)] = math.inf
    errors[at_bound] = math.nan
    return errors * np.exp(vector * space.scale * space.is_positive)


def _count_for(shape: torch.Size, counts: np.ndarray) -> np.ndarray:
    """For each entry of a parameter, the observations of its member, or their mean if the members share it."""
    if shape[: counts.ndim] != counts.shape:
        return np.full(shape, counts.mean())
    return np.broadcast_to(counts.reshape(counts.shape + (1,) * (len(shape) - counts.ndim)), shape)


@torch.no_grad()
def estimates(model: torch.nn.Module, space: Coordinates, errors: np.ndarray) -> dict[str, Estimate]:
    """The present value and the error of each parameter, by the name under which the model gives its value."""
    names = {id(parameter): name for name, parameter in model.named_parameters()}
    found, parts = {}, torch.from_numpy(errors).split([*space.sizes.values()])
    for own_name, axis, value, error in zip(space.sizes, space.axes, space.values(), parts, strict=True):
        path, dot, last = names.get(id(axis.parameter), own_name).rpartition(".")
        value = value.detach().cpu().to(torch.float64, copy=True)
        found[path + dot + last.removeprefix("" if axis.is_raw else "raw_")] = Estimate(value, error.view(value.shape))
    return found


def as_table(found: dict[str, Estimate]) -> list[str]:
    """A line for each entry, up to a limit. The longest tensors are cut first, so that they hide no other."""
    rows = [row for name, estimate in found.items() for row in _rows(name, estimate)]
    ranks = [rank for estimate in found.values() for rank in range(estimate.value.numel())]
    shown = [rows[i] for i in sorted(np.argsort(ranks, kind="stable")[:_MAX_SHOWN])]
    width = max((len(name) for name, _ in shown), default=0)
    lines = [f"  {name:{width}}  {text}" for name, text in shown]
    return lines + [f"  and {len(rows) - _MAX_SHOWN} more, in the report's estimates"] * (len(rows) > _MAX_SHOWN)


def _rows(name: str, estimate: Estimate) -> Iterator[tuple[str, str]]:
    values, errors = (tensor.squeeze().numpy() for tensor in estimate)
    for index, value in np.ndenumerate(values):
        yield name + (str(list(index)) if index else ""), _with_error(value, float(errors[index]))


def _with_error(value: float, error: float) -> str:
    """The value to four digits, or to the last digit of its error if that takes more, as a year or a period may."""
    if not math.isfinite(error):
        return f"{value:10.4g} {'(at a bound)' if math.isnan(error) else '(not determined)'}"
    digits = 2 + math.floor(math.log10(abs(value))) - math.floor(math.log10(error)) if 0 < error < abs(value) else 0
    return f"{value:10.{max(digits, 4)}g} +- {error:.2g}"
