"""Checking a posterior by its result: what ``forward`` gives on a few training rows must be what it gave before.

That notices a change to anything that ``forward`` reads, whether or not the model holds it.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from functools import partial

import numpy as np
import torch
from torch import Tensor

from covary import settings
from covary._runtime import sizes
from covary._runtime.capture import needs_plain_autograd, uncaptured, unwrapped
from covary._runtime.overrides import runs_no_user_code
from covary._runtime.randomness import seeded
from covary._runtime.speculation import all_equal
from covary.covariance import Covariance
from covary.covariance.calls import KernelCall
from covary.distributions import MultivariateNormal
from covary.posterior.conditioning import Conditioning
from covary.posterior.guarded import Guarded
from covary.posterior.operands import RecordOperands
from covary.posterior.pairing import FORWARD_ERRORS

_ROUNDING = 16  # in units of the last place: the same arithmetic can round otherwise on another number of threads


class ForwardProbe:
    """A few of a model's training rows, and what its ``forward`` gave there when the posterior was computed."""

    is_random: bool
    """Whether ``forward`` gives another result at each call, as it does under dropout."""

    def __init__(self, conditioning: Conditioning) -> None:
        self._calls: list[tuple[Covariance, Tensor]] = []
        points = conditioning.points()
        rows = _representative_rows(points)
        if _has_noise_for_each_row(conditioning.model, points[0].shape[-2]):
            rows = torch.arange(points[0].shape[-2], device=rows.device)
        self._points, self.is_random = [x.index_select(-2, rows) for x in points], False
        try:
            first = self._read(conditioning)
        except FORWARD_ERRORS:  # the model needs all the rows, as one with known noise does
            self._points = [x.clone() for x in points]
            first = self._read(conditioning)
        self._expected = [tensor.clone() for tensor in first]
        if not self.holds_for(conditioning):
            self.is_random = True
            self._expected = [tensor.clone() for tensor in self._read(conditioning)]

    def guarded(self, prediction: MultivariateNormal) -> MultivariateNormal:
        """The prediction, which refuses a later read if a kernel would by then give other values."""
        if not self._calls or self.is_random or needs_plain_autograd():
            return prediction
        return prediction.with_moments(
            prediction.loc, Guarded(prediction.lazy_covariance, partial(_require_same, self._calls))
        )

    def holds_for(self, conditioning: Conditioning) -> bool:
        """Whether ``forward`` still gives the same on these rows."""
        try:
            found = self._read(conditioning)
        except FORWARD_ERRORS:  # conditioning again will raise it, if it is a real fault
            return False
        found = [*map(unwrapped, found)]
        if [*map(_kind, found)] != [*map(_kind, self._expected)]:
            return False
        return all_equal(found, self._expected) or all(map(_agree, found, self._expected))

    def operands(self, conditioning: Conditioning) -> tuple[bool, list[Tensor]]:
        """`holds_for`, and the tensors that the model read on the way."""
        with RecordOperands() as record:
            holds = self.holds_for(conditioning)
        return holds, list(record.operands.values())

    def _read(self, conditioning: Conditioning) -> list[Tensor]:
        found, calls = [], []
        chance = seeded(0, self._points[0].device) if self.is_random else nullcontext()
        with torch.no_grad(), settings.debug(False), chance:
            for normal in conditioning.probe([x.clone() for x in self._points]):
                covariance = normal.lazy_covariance
                # Both features and entries: between distant points, the entries are zero whatever the features.
                leaves = [leaf for leaf in covariance.leaves() if not isinstance(leaf, KernelCall)]
                found += [normal.loc, *(tensor for leaf in leaves for tensor in leaf.tensors())]
                has_calls = len(leaves) < len(list(covariance.leaves()))
                corner = slice((sizes.PROBE_ROWS + sizes.PROBE_CATEGORIES * has_calls) * normal.outputs_per_point)
                block = covariance if covariance.shape[-1] <= corner.stop else covariance.submatrix(corner, corner)
                found.append(block.compute_dense())
                calls += [(block, found[-1])] if has_calls else []
        self._calls = self._calls or calls
        return found


def _require_same(calls: Sequence[tuple[Covariance, Tensor]]) -> None:
    with torch.no_grad(), uncaptured():
        # The dtypes differ only while `inspect` runs the model in another one, which a node does not follow.
        if all(_agree(node.compute_dense().to(expected.dtype), expected) for node, expected in calls):
            return
    raise RuntimeError(
        "Something that a kernel's forward reads from outside the model, such as a global or a closure's variable, has "
        "been modified since this prediction was made.\n"
        "Read the variance before changing it, or make it an attribute of the kernel."
    )


def _has_noise_for_each_row(model: torch.nn.Module, count: int) -> bool:
    """Whether a user's likelihood holds something for each training point. Given fewer, it may warn or do otherwise."""
    likelihood = model._modules.get("likelihood")
    if likelihood is None or runs_no_user_code(likelihood):
        return False
    held = (item for part in likelihood.modules() for item in vars(part).values() if isinstance(item, Tensor))
    return any(count in tensor.shape for tensor in (*held, *likelihood.parameters(), *likelihood.buffers()))


def _representative_rows(points: Sequence[Tensor]) -> Tensor:
    """All rows of a small table. Otherwise some evenly spaced ones, each column's ends, and one of each category."""
    count = points[0].shape[-2]
    rows = list(range(count))
    if count > sizes.PROBE_ROWS:
        tables = [
            x.detach()[(0,) * (x.dim() - 2)][:, : sizes.PROBE_COLUMNS].cpu().double() for x in points if x.numel()
        ]
        rows = [(count - 1) * i // (sizes.PROBE_SPACED_ROWS - 1) for i in range(sizes.PROBE_SPACED_ROWS)]
        for table in tables:
            rows += torch.stack([table.argmin(0), table.argmax(0)], -1).flatten().tolist()
        categories = [row for table in tables for row in _first_of_each_category(table)]
        rows = [
            *list(dict.fromkeys(rows))[: sizes.PROBE_ROWS],
            *list(dict.fromkeys(categories))[: sizes.PROBE_CATEGORIES],
        ]
    return torch.tensor(list(dict.fromkeys(rows)), dtype=torch.long, device=points[0].device)


def _first_of_each_category(table: Tensor) -> Iterator[int]:
    """A row for each value of each column that holds labels: whole numbers, most of them repeated."""
    for column in table[:, (table == table.round()).all(0)].T.numpy():
        labels, first = np.unique(column, return_index=True)
        if len(labels) <= min(len(column) // 2, sizes.PROBE_CATEGORIES):
            yield from first.tolist()


def _kind(tensor: Tensor) -> tuple[object, ...]:
    return tensor.shape, tensor.dtype, tensor.device


def _agree(found: Tensor, expected: Tensor) -> bool:
    found = unwrapped(found)
    if _kind(found) != _kind(expected):
        return False
    if torch.equal(found, expected):
        return True
    rounding = _ROUNDING * torch.finfo(found.dtype).eps if found.is_floating_point() else 0
    slack = rounding * float(expected.nan_to_num(0, 0, 0).abs().max()) if rounding else 0
    return torch.allclose(found, expected, rtol=0, atol=slack, equal_nan=True)
