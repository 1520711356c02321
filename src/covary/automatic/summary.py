"""What a fit chose and learned."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from covary._runtime.registries import own_modules
from covary.automatic.columns import Column
from covary.automatic.kernel_text import as_text
from covary.automatic.models import TableGP
from covary.kernels import PeriodicKernel

_SHUFFLED_ROWS, _MAX_PREDICTIONS = 200, 10_000


@dataclass(frozen=True)
class Summary:
    """What the GP of one target, or of all classes, chose and learned."""

    method: str
    """``"dense"``, ``"state-space"``, ``"vecchia"`` or ``"variational"``."""
    kernel: str
    """Over the numbers and dates, as ``kernel=`` takes it. Any categories multiply it by a kernel of their own."""
    relevance: tuple[float, ...]
    """For each column, its share of the squared change in the predictions when it alone is shuffled."""
    noise_std: float
    """The noise's standard deviation, in the target's units."""
    periods: tuple[tuple[str, float], ...]
    """Each season's column and period, in that column's units: seconds for dates."""
    log_evidence: float
    """The log marginal likelihood of the standardized target, per row that the hyperparameters were learned on."""
    n_train: int
    """The number of rows that predictions are conditioned on."""
    n_learned: int | None = None
    """The rows that the hyperparameters were learned on: fewer if some are copies, or if the table is large."""


def summarize(
    model: TableGP,
    evidence: float,
    rows: int,
    columns: Sequence[Column],
    target_std: float,
    random: np.random.RandomState,
) -> Summary:
    """The summary of a fitted model. ``evidence`` and ``rows`` come from `ModelSelection.run`."""
    relevance, periods = _relevance(model, random), _periods(model, columns)
    noise = model.noise**0.5 * target_std
    return Summary(model.method.name, as_text(model.kernel), relevance, noise, periods, evidence, len(model.data), rows)


def _relevance(model: TableGP, random: np.random.RandomState) -> tuple[float, ...]:
    """Permutation importance: each column's share of the squared change in the mean when it alone is shuffled."""
    x = model.data.x
    width = x.shape[1]
    count = min(_SHUFFLED_ROWS, max(_MAX_PREDICTIONS // width, 20))
    rows, shuffled = x[torch.from_numpy(random.randint(len(x), size=(2, count)))]
    (before,), changes = model.moments(rows, variance=False), []
    for own in torch.eye(width, dtype=torch.bool, device=x.device):
        changes.append(
            (model.moments(torch.where(own, shuffled, rows), variance=False)[0] - before).square().sum().item()
        )
    return tuple(change / sum(changes) if sum(changes) else 1 / width for change in changes)


def _periods(model: TableGP, columns: Sequence[Column]) -> tuple[tuple[str, float], ...]:
    """Each periodic kernel's column name and period, in that column's units."""

    def within(kernel: torch.nn.Module, seen: list[int]) -> list[tuple[int, float]]:
        if isinstance(kernel, PeriodicKernel):
            return list(zip(seen, kernel.period_length.expand(1, len(seen))[0].tolist(), strict=True))
        # A ScaleKernel has taken over its base's choice of columns.
        inherits = "base_kernel" in own_modules(kernel)
        return [found for part in kernel.children() for found in within(part, seen if inherits else chosen(part, seen))]

    def chosen(kernel: torch.nn.Module, seen: list[int]) -> list[int]:
        active = getattr(kernel, "active_dims", None)
        return seen if active is None else [seen[i] for i in active.reshape(-1).tolist()]

    found = within(model.kernel, chosen(model.kernel, list(range(len(columns)))))
    return tuple((columns[i].name, period * model.scale[i].item()) for i, period in found)
