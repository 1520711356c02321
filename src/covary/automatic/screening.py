"""Finding a table's outliers ("wild" rows) and choosing the warp of its target, which depend on each other."""

from contextlib import suppress
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from covary._runtime import sizes
from covary.automatic.building import NOISE_FLOOR
from covary.automatic.candidates import Candidate, left_out
from covary.automatic.models import Data, mean_and_std
from covary.automatic.noise import MIN_ROWS, Residuals, chosen_noise
from covary.automatic.outliers import robust_deviation, wild_rows
from covary.automatic.recipes import Task
from covary.automatic.targets import COMMON_SHARE, Target, best_target, support_of, targets_for
from covary.errors import NotPSDError
from covary.linalg import NeighborIndex

_ROUNDS = 4
_MIN_ERROR = 0.5  # in deviations of the target. Where there is no noise, far smaller errors have huge scores.
_MIN_WHOLE_ERROR = 6
_WITNESSES = 3


class Screening:
    """A task's rows as the search sees them. Rows are named by their positions, as long tensors on the CPU.

    Attributes:
        kept: ``[n]``, false for the rows with wild targets.
        target: The scale of the kept rows' targets.
    """

    def __init__(self, task: Task) -> None:
        self.task, self.target = task, Target.of(task.y)
        self.kept = torch.ones(len(task.y), dtype=torch.bool, device="cpu")

    def among(self, rows: Tensor) -> Tensor:
        """Those of the rows that are kept."""
        return rows[self.kept[rows]]

    def data(self, rows: Tensor) -> Data:
        """The data of those of the rows that are kept, on the target's scale."""
        return self._scaled(self.among(rows))

    def _scaled(self, rows: Tensor) -> Data:
        data, ratio = self.task.data.rows(rows), self.task.spread / self.target.spread
        noise = None if data.noise is None else (data.noise * ratio * ratio).clamp_min(NOISE_FLOOR)
        return replace(data, y=self.target(self.task.y[rows]), noise=noise)

    def first_fit(self, start: Candidate, rows: Tensor) -> Candidate:
        """Fit a candidate to a few rows, in turns with choosing the target's scale and testing all the table's rows."""
        tested = self._tested_rows()
        if len(tested) >= MIN_ROWS:  # the farthest would squeeze all others together, so they start out as wild
            self.kept[tested[torch.from_numpy(_is_far(self.task.y[tested].cpu().numpy(), 20))]] = False
        for left in reversed(range(_ROUNDS)):
            self.choose_target(start, rows)
            found, kept = start.fitted(self.data(rows)), torch.ones_like(self.kept)
            if left and len(tested) >= MIN_ROWS:
                with suppress(NotPSDError):  # then there is no noise, and no row is wild
                    kept[self._wild(found, self.among(rows), tested)] = False
            if not left or torch.equal(kept, self.kept):
                break
            self.kept = kept
        return found

    @torch.no_grad()
    def choose_target(self, candidate: Candidate, rows: Tensor) -> bool:
        """Take the scale that suits the candidate's kernel on these rows. True if it differs from the last."""
        task, before, rows = self.task, self.target, self.among(rows)
        self.target = Target.of(y := task.y[self.kept])
        if task.data.noise is None:  # known variances are in the target's own units
            covariance = candidate.kernel(candidate.scaling(task.data.x[rows])).to_dense()
            self.target = best_target(targets_for(y, len(rows)), task.y[rows], covariance)
        return (self.target.level, self.target.spread) != (before.level, before.spread)

    def error(self, candidate: Candidate, rows: Tensor) -> float:
        """The mean squared leave-one-out error among these rows in the target's units, over their variance."""
        y = self.task.y[rows := self.among(rows)]
        errors = (y - self.target.inverse(self._predicted(candidate, rows, rows)[0])) / mean_and_std(y[:, None])[1]
        return errors.square().mean().item()

    def _tested_rows(self) -> Tensor:
        """All rows; or of a large table those whose targets are far out, among many others that set the standard."""
        y = self.task.y.cpu().numpy()
        values, counts = np.unique(y, return_counts=True)
        rows = np.flatnonzero(y != values[counts.argmax()] if counts.max() > COMMON_SHARE * len(y) else y == y)
        if len(rows) > sizes.AUTO_DENSE_ROWS:
            far = rows[_is_far(y[rows], 1)]
            rows = np.union1d(far, self.task.random.permutation(rows)[: max(sizes.AUTO_DENSE_ROWS, 20 * len(far))])
        return torch.from_numpy(rows)

    @torch.no_grad()
    def _predicted(self, candidate: Candidate, fitted: Tensor, tested: Tensor) -> tuple[Tensor, Tensor]:
        """The latent mean and variance at each of the ``tested`` rows, from the ``fitted`` ones other than itself."""
        data, x = self._scaled(fitted), self.task.data.x
        noise = torch.full_like(data.y, candidate.noise) if data.noise is None else data.noise
        covariance = candidate.kernel(candidate.scaling(data.x)).to_dense()
        found = x.new_zeros(2, len(x))
        error, variance, _ = left_out(covariance, noise, data.y - candidate.level)
        found[:, fitted] = torch.stack([data.y - error, variance])
        if len(others := tested[~torch.isin(tested, fitted)]):
            found[:, others] = torch.stack(candidate.conditioned(data).moments(x[others]))
        return found[0, tested], found[1, tested]

    def _wild(self, candidate: Candidate, fitted: Tensor, tested: Tensor) -> Tensor:
        """Those of the ``tested`` rows that are wild, by a candidate's GP on the ``fitted`` ones."""
        data = self._scaled(tested)
        mean, variance = self._predicted(candidate, fitted, tested)
        error = (data.y - mean).nan_to_num(-1e9, 1e9, -1e9)  # a wild target may be outside the warp's domain
        scores = error / (variance + (candidate.noise if data.noise is None else data.noise)).sqrt()
        wild = wild_rows(scores) & (error.abs() > _MIN_ERROR)
        if support_of(self.task.y).whole:  # a rare count of 3 is many deviations from the usual 0 or 1
            wild &= (self.task.y[tested] - self.target.inverse(mean)).abs() > _MIN_WHOLE_ERROR
        if wild.any() and data.noise is None:  # they may only be where the noise is large
            clipped = (scores / robust_deviation(scores)).clamp(-5, 5)
            residuals = Residuals.of(candidate.scaling(data.x), mean, torch.zeros_like(mean), clipped)
            noise = chosen_noise(residuals, 1.0, *candidate.metric(self.task.columns), np.inf)
            wild &= wild_rows(scores / scores.new_tensor(noise.at_rows).sqrt())
        suspects = tested[wild.cpu()]
        return suspects[~self._has_witness(candidate, suspects, error[wild].abs())] if len(suspects) else suspects

    def _has_witness(self, candidate: Candidate, suspects: Tensor, errors: Tensor) -> Tensor:
        """Whether a row near each suspect has a like target, which makes it a step or a peak that the GP missed."""
        features, z = candidate.scaling(self.task.data.x).cpu(), self.target(self.task.y).cpu()
        near = NeighborIndex(features).query(features[suspects], 1 + _WITNESSES)
        is_other, gaps = near != suspects[:, None], (z[near] - z[suspects, None]).abs()
        # A code for a missing value repeats by chance, so one suspect with the very same target is not enough.
        is_twin = (gaps == 0) & torch.isin(near, suspects)
        return (is_other & ~is_twin & (gaps < errors.cpu()[:, None] / 2)).any(-1) | (gaps == 0).all(-1)


def _is_far(y: np.ndarray, widths: float) -> np.ndarray:
    """Which values lie beyond the range of the middle nine tenths, by more than this many of its widths."""
    low, high = np.quantile(y, [0.05, 0.95], method="nearest")
    return (np.maximum(low - y, y - high) > widths * (high - low)) & (high > low)
