"""What a fit chose and learned."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from covary._runtime.registries import own_modules
from covary.automatic.columns import Column
from covary.automatic.kernel_text import as_text
from covary.automatic.mixtures import Mixture
from covary.automatic.models import TableGP
from covary.automatic.observations import Normal
from covary.kernels import PeriodicKernel


@dataclass(frozen=True)
class Summary:
    """What was chosen and learned for one target, or for all classes. A mixture is described by its heaviest member."""

    method: str
    """``"dense"``, ``"state-space"``, ``"vecchia"`` or ``"variational"``."""
    kernel: str
    """Over the numbers and dates, as ``kernel=`` takes it. Any categories multiply it by a kernel of their own."""
    relevance: tuple[float, ...]
    """For each column, its share of the squared change in the predictions when it alone is shuffled."""
    noise_std: float
    """The noise's standard deviation, in the target's units: its root mean square if it varies. A classifier has 0."""
    periods: tuple[tuple[str, float], ...]
    """Each season's column and period, in that column's units: seconds for dates."""
    log_evidence: float
    """The log marginal likelihood of the standardized target, per row that the hyperparameters were learned on."""
    n_train: int
    """The number of rows that predictions are conditioned on."""
    n_learned: int | None = None
    """The rows that the hyperparameters were learned on: fewer if some are copies, or if the table is large."""
    suspects: tuple[int, ...] = ()
    """The positions of the rows whose target or inputs look like errors, and were given little or no weight."""
    warp: str | None = None
    """The class in `covary.warps` of the target's warp, if it has one."""
    n_members: int = 1
    """The number of GPs that predictions average over."""


def summarize(mixture: Mixture) -> Summary:
    """The summary of one target's fitted model."""
    fit = mixture.fit
    gp, warp = fit.members[0].gp, getattr(fit.members[0].observation, "warp", None)
    return Summary(
        method=gp.method.name,
        kernel=as_text(gp.kernel),
        relevance=_relevance(mixture),
        noise_std=_noise_std(mixture),
        periods=_periods(gp, mixture.inputs.columns(mixture.columns)),
        log_evidence=float(fit.log_evidence),
        n_train=len(gp.data),
        n_learned=int(fit.n_learned),
        suspects=tuple(fit.suspects),
        warp=warp and type(warp).__name__,
        n_members=len(fit.members),
    )


def _relevance(mixture: Mixture) -> tuple[float, ...]:
    """Permutation importance: each column's share of the squared change in the mean when it alone is shuffled."""
    rows, shuffled = mixture.probed_rows()
    changes = torch.stack([each.weight * mixture.changes(each.gp, rows, shuffled) for each in mixture.fit.members])
    totals = changes.sum(0).movedim(-2, 0).flatten(1).square().sum(-1).tolist()
    return tuple(total / sum(totals) if sum(totals) else 1 / len(totals) for total in totals)


def _noise_std(mixture: Mixture) -> float:
    """The deviation of observations about the fitted function, over some of the training rows."""
    if not isinstance(mixture.fit.members[0].observation, Normal):
        return 0.0
    rows, _ = mixture.probed_rows()
    prediction = mixture.combiner.prediction(mixture.inputs(rows), mixture.latent(rows, variance=False))
    variances = (c.weight * c.observation.moments(*c.normal, prediction.support)[1] for c in prediction.components)
    return min(sum(variance.mean().item() for variance in variances), torch.finfo(rows.dtype).max) ** 0.5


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
    return tuple(dict.fromkeys((columns[i].name, period * model.data.scale[i].item()) for i, period in found))
