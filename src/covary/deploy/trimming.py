"""Dropping from a conditioned copy the training data, and whatever else no prediction reads."""

import copy
import math
from argparse import Namespace
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from covary._runtime import sizes
from covary._runtime.copying.reach import is_plain_library
from covary._runtime.randomness import seeded
from covary._runtime.registries import own_buffers
from covary.covariance import KernelCall, anchors_of
from covary.covariance.nodal import Nodal
from covary.covariance.pairing import NotPairable
from covary.deploy.user_code import computes_names, is_library, names_read, unread_attributes
from covary.likelihoods import DirichletClassificationLikelihood
from covary.likelihoods.noise_models import FixedGaussianNoise
from covary.models import ExactGP
from covary.models.exact_conditioning import ExactServing, has_data, training_covariance
from covary.models.serving import serving
from covary.module import Module
from covary.posterior import Posterior
from covary.posterior.pairing import FORWARD_ERRORS, Forward, Route, joined
from covary.posterior.prior import prior_at
from covary.solvers.conditionals.buffers import with_only_buffers
from covary.solvers.implicit.continued import Continued
from covary.solvers.implicit.solver import Implicit

# What the library's modules need only until they are conditioned. Others declare it as `_covary_training_only`.
_TRAINING_ONLY: dict[type, tuple[str, ...]] = {
    ExactGP: ("train_inputs", "train_targets", "likelihood"),
    FixedGaussianNoise: ("noise",),
    DirichletClassificationLikelihood: ("targets", "transformed_targets"),
}
_FEW_ROWS = 8

TrainingData = tuple[ExactGP, Any, Any]
"""An exact GP, with the inputs and the targets that it was conditioned on."""


_ABSENT = object()


class _Change(NamedTuple):
    """An entry of one of a module's dicts, before and after trimming."""

    store: dict[str, Any]
    name: str
    old: Any
    new: Any

    def set(self, value: Any) -> None:
        if value is _ABSENT:
            self.store.pop(self.name, None)
        else:
            self.store[self.name] = value


def trim(root: torch.nn.Module, points: Sequence[Tensor], for_graph: bool) -> list[TrainingData]:
    """Drop the training data, and any attribute of the user's that no code of a prediction names. Returns the data.

    Code can compute a name, so nothing is dropped that changes ``root(*points)``. ``points`` may be empty.
    """
    data = []
    for gp in [module for module in root.modules() if isinstance(module, ExactGP)]:
        if (posterior := serving(gp).posterior) is not None:
            inputs = gp.train_inputs or posterior.train_inputs  # it may be part of another predictor
            data.append((gp, inputs, inputs[0] if gp.train_targets is None else gp.train_targets))
            _keep_only_tables(gp, posterior, for_graph)
            _trim_inputs(posterior, partial(prior_at, gp, **ExactServing(gp).options or {}))
    for module in root.modules():
        if isinstance(module, Module):
            module._added_loss_terms = dict.fromkeys(module._added_loss_terms)  # they hold the last training step
    expected = _outputs(root, points)
    # Without a check, a dict keeps all its entries: its keys are too often computed.
    tensors = [] if expected is None else [tensor for _, inputs, targets in data for tensor in (*inputs, targets)]
    changes = list(_changes(root, tensors))
    if not _apply(changes, root, points, expected):
        for change in changes:
            _apply([change], root, points, expected)
    for module in root.modules():
        for name, buffer in own_buffers(module).items():
            # A view is saved with the whole of its parent.
            if buffer is not None and not buffer.is_sparse and buffer.untyped_storage().nbytes() > buffer.nbytes:
                own_buffers(module)[name] = buffer.clone()
    return data


def _changes(root: torch.nn.Module, data: Sequence[Tensor]) -> Iterator[_Change]:
    """What can go, judging by the names in the user's code."""
    read = names_read(root)
    for module in root.modules():
        if isinstance(module, torch.jit.ScriptModule):
            continue
        buffers, attributes = own_buffers(module), vars(module)
        declared = (name for kind, names in _TRAINING_ONLY.items() if isinstance(module, kind) for name in names)
        drawn = {"likelihood"} if getattr(module, "_covary_draws", None) else set()  # its tensors are looked up by path
        for name in {*declared, *getattr(module, "_covary_training_only", ())} - read - drawn:
            for store in (buffers, module._modules, module._parameters, attributes):
                value: Any = store.get(name)
                is_buffer = store is buffers
                if value is not None:
                    yield _Change(store, name, value, value.new_empty(0) if is_buffer else None)
        for name in unread_attributes(module, read):
            store = buffers if name in buffers else attributes
            if _may_hold_data(store[name]):
                yield _Change(store, name, store[name], _ABSENT)
        for name in () if computes_names(read) else attributes.keys() & read - vars(Module()).keys():
            if (trimmed := _trimmed(attributes[name], read, data)) is not attributes[name]:
                yield _Change(attributes, name, attributes[name], trimmed)


def _outputs(root: torch.nn.Module, points: Sequence[Tensor]) -> list[Tensor] | None:
    """None if there are no points, or if the call fails."""
    with suppress(Exception), seeded(0, *(x.device for x in points[:1])):
        return tree_leaves(root(*[x.clone() for x in points])) if points else None
    return None


def _apply(
    changes: Sequence[_Change], root: torch.nn.Module, points: Sequence[Tensor], expected: list[Tensor] | None
) -> bool:
    """Make the changes, unless the outputs would differ from those ``expected``. Tells whether they were made."""
    for change in changes:
        change.set(change.new)
    if expected is None:
        return True
    found = _outputs(root, points)
    if found is not None and all(map(_agree, found, expected)):
        return True
    for change in changes:
        change.set(change.old)
    return False


def _agree(found: Tensor, expected: Tensor) -> bool:
    rounding = 64 * torch.finfo(expected.dtype).eps if expected.is_floating_point() else 0
    return found.shape == expected.shape and torch.allclose(found, expected, rtol=rounding, atol=0, equal_nan=True)


def _trimmed(value: Any, read: set[str], data: Sequence[Tensor], depth: int = 3) -> Any:
    """A configuration object without its unread arrays, or a dict without the training data under unread keys."""
    is_record = isinstance(value, SimpleNamespace | Namespace) or not (is_library(value) or is_plain_library(value))
    entries = value if type(value) is dict else getattr(value, "__dict__", None) if is_record else None
    if not depth or not entries or callable(value) or (entries is value and read & {"items", "keys", "values"}):
        return value

    def is_unread(key: Any, item: Any) -> bool:
        if not isinstance(key, str) or key in read or not isinstance(item, Tensor | np.ndarray):
            return False
        # A dict's keys are often computed.
        return entries is not value or any(_is_same(item, tensor) for tensor in data)

    kept = {key: _trimmed(item, read, data, depth - 1) for key, item in entries.items() if not is_unread(key, item)}
    if len(kept) == len(entries) and all(kept[key] is entries[key] for key in kept):
        return value
    if entries is value:
        return kept
    result = copy.copy(value)
    vars(result).clear()
    vars(result).update(kept)
    return result


def _is_same(array: Tensor | np.ndarray, tensor: Tensor) -> bool:
    if math.prod(array.shape) != tensor.numel():
        return False
    array = array.cpu() if isinstance(array, Tensor) else array
    return array.reshape(-1).tolist() == tensor.cpu().reshape(-1).tolist()


def _may_hold_data(value: Any) -> bool:
    return not (callable(value) or isinstance(value, int | float | str | torch.Size | torch.dtype | None))


def _keep_only_tables(gp: ExactGP, posterior: Posterior, for_graph: bool) -> None:
    """For a model on a grid, keep only the posterior at the grid's nodes if predictions need nothing else."""
    whole = posterior.conditional
    if posterior.route is not Route.PAIRED or not isinstance(whole, Implicit) or whole.means is None:
        return
    if whole.layout is None or not whole.traits.needs_points or (whole.node_root is None and whole.inverse is not None):
        return
    tables = with_only_buffers(whole, ["means", "node_root"])
    tables.template, tables.inverse, tables.traits = None, None, replace(whole.traits, needs_points=False)
    dynamic: list[Any] = [part for part in gp.modules() if getattr(part, "grid_is_dynamic", False)]
    if for_graph or not dynamic:  # a graph's grid cannot grow
        posterior.conditional = tables
    elif has_data(gp):
        nodal = Nodal.of(training_covariance(gp, **ExactServing(gp).options or {}).to(whole.alpha))
        if nodal is not None and nodal.layout == whole.layout:
            posterior.conditional = Continued(tables, nodal, whole.alpha)
    for kernel in dynamic:
        kernel._covary_data_range = list(kernel.grid_bounds)  # it held the least and the greatest input


def _trim_inputs(posterior: Posterior, forward: Forward) -> None:
    """Blank the stored training inputs, or those of their columns that do not reach the covariance."""
    inputs = posterior.train_inputs
    if not posterior.conditional.traits.needs_points:
        options = placeholder_rows(
            inputs if posterior.observed is not None else [x[..., :_FEW_ROWS, :] for x in inputs]
        )
    else:
        blanked = _without_unused_columns(inputs, forward, posterior.route)
        options = iter([blanked] if any(new is not old for new, old in zip(blanked, inputs, strict=True)) else [])
    for rows in options:
        with suppress(NotPairable, *FORWARD_ERRORS):  # a placeholder may lie beyond a dynamic grid
            prior = forward(*rows)
            if posterior.conditional.traits.needs_points or prior.variance.isfinite().all():
                posterior.anchor(prior)
                for i, x in enumerate(rows):
                    posterior.register_buffer(f"input_{i}", x)
                return


def placeholder_rows(inputs: Sequence[Tensor]) -> Iterator[list[Tensor]]:
    """Candidates for rows of the same shape that are not the data, as a ``forward`` may accept only some inputs."""
    for value in (0, 1, 0.5):
        yield [torch.full_like(x, value) for x in inputs]
    # Whole numbers may be indices, so those must be values that the data has.
    for bits in (4, 12, 20):
        rows = []
        for x in inputs:
            mantissa, exponent = np.frexp(x.cpu().double().mean(-2, keepdim=True).numpy())
            rounded = torch.from_numpy(np.ldexp(np.round(mantissa * 2**bits), exponent - bits)).to(x)
            rows.append(torch.where((x == x.long()).all(-2, keepdim=True), x.amin(-2, True), rounded).expand_as(x))
        yield [x.clone() for x in rows]


def _without_unused_columns(inputs: list[Tensor], forward: Forward, route: Route) -> list[Tensor]:
    """The training inputs, with each column blanked that is seen not to reach the covariance."""
    if sum(x.shape[-1] for x in inputs) < 2:
        return inputs
    count = inputs[0].shape[-2]
    few = _spaced(inputs, _FEW_ROWS)
    opaque = route is not Route.PAIRED or any(isinstance(k, KernelCall) for k in forward(*few).lazy_covariance.leaves())

    def features(rows: Sequence[Tensor], against: Sequence[Tensor]) -> list[Tensor]:
        """All that a prediction takes from these training rows."""
        if opaque:
            prior, cross = joined(forward, rows, against)
            return [prior.loc, prior.variance, cross.to_dense()]
        anchors = anchors_of(forward(*rows).lazy_covariance)
        return [anchor.inputs for anchor in anchors if anchor.inputs is not None]

    def comparison(rows: list[Tensor], against: list[Tensor]) -> Callable[[list[Tensor]], bool]:
        expected = features(rows, against)

        def is_same(changed: list[Tensor]) -> bool:
            with suppress(*FORWARD_ERRORS):
                return all(torch.equal(a, b) for a, b in zip(features(changed, against), expected, strict=True))
            return False

        return is_same

    # NaN shows up if the column is read after all. A column that is multiplied by a mask needs zero instead, which is
    # safe where equal features prove it unread.
    blanks, unused, is_same = (math.nan,) if opaque else (math.nan, 0.0), {}, comparison(few, few)
    for column in _without_gradient(few, partial(features, against=few)):
        fitting = (blank for blank in blanks if is_same(_blanked(few, {column: blank})))
        if (blank := next(fitting, None)) is not None:
            unused[column] = blank
    if not unused:
        return inputs
    blanked = _blanked(inputs, unused)
    return (
        blanked
        if comparison(inputs, _spaced(inputs, min(max(sizes.TRIM_CHECK_ENTRIES // count, 2), 256)))(blanked)
        else inputs
    )


def _spaced(inputs: Sequence[Tensor], count: int) -> list[Tensor]:
    return [x[..., :: -(-x.shape[-2] // count), :].clone() for x in inputs]


def _blanked(inputs: Sequence[Tensor], blanks: dict[tuple[int, int], float]) -> list[Tensor]:
    """``blanks`` has the new value for some columns, by their input's position and their own."""
    result = [x.clone() for x in inputs]
    for (position, column), blank in blanks.items():
        result[position][..., column] = blank if result[position].is_floating_point() else 0
    return result


def _without_gradient(inputs: list[Tensor], function: Callable[[list[Tensor]], list[Tensor]]) -> list[tuple[int, int]]:
    """The columns that may be unused. One backward pass spares a wide model a trial for each."""
    leaves = [x.clone().requires_grad_(x.is_floating_point()) for x in inputs]
    with suppress(*FORWARD_ERRORS), torch.enable_grad():
        torch.stack([(output + 1).square().sum() for output in function(leaves)]).sum().backward()
    slopes = [torch.zeros_like(x) if x.grad is None else x.grad for x in leaves]
    flags = [(slope == 0).flatten(0, -2).all(0).cpu().tolist() for slope in slopes]
    return [(position, column) for position, each in enumerate(flags) for column, flat in enumerate(each) if flat]
