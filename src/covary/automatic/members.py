"""From a table's candidate to a member of its mixture: the noise, and the doubt about the hyperparameters."""

import math
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from covary._runtime import sizes
from covary.automatic.building import NOISE_FLOOR
from covary.automatic.candidates import Candidate, left_out
from covary.automatic.models import Method, TableGP
from covary.automatic.noise import MIN_ROWS, Form, Noise, Residuals, chosen_noise, fitted_noise
from covary.automatic.observations import Normal, knee_at
from covary.automatic.recipes import Member
from covary.automatic.screening import Screening
from covary.automatic.targets import COMMON_SHARE
from covary.errors import NotPSDError

SLIGHT = 0.005
"""Residuals with less than this share of the target's variance are more likely model error than noise."""

_ROUNDS = 4
_KNEE = 2.0  # times the largest target
_CONVERGED_NATS, _REFIT_NATS = 2.0, 10.0


class _Noisy(NamedTuple):
    """A candidate, the noise of new rows, and the ``variances [n]`` of the training rows."""

    candidate: Candidate
    noise: Noise
    variances: Tensor


class MemberBuilder:
    """Conditions candidates on all the kept rows. The first one's residuals choose the form of the noise for all.

    Args:
        screening: The rows, and the target's scale.
        distinct: The positions of the rows without their duplicates, which would leak into leave-one-out residuals.
        method: The solver.
    """

    def __init__(self, screening: Screening, distinct: Tensor, method: Method) -> None:
        self.task, self.target, self.method = screening.task, screening.target, method
        self.rows = screening.kept.nonzero()[:, 0]
        self.data, self.distinct = screening.data(self.rows), torch.isin(self.rows, distinct).nonzero()[:, 0]
        self.form: Form | None = None if self.data.noise is None and len(self.distinct) >= MIN_ROWS else Form()

    def member(self, candidate: Candidate) -> tuple[Member, float]:
        """The member, and the log evidence that the form of its noise adds to the candidate's score."""
        doubt = 1.0  # dividing the GP's targets by it widens the predictions
        if self.data.noise is None and self.task.kernel is None:
            # Fitting p hyperparameters shrinks the residuals' variance by about p / n, and adds as much to a new row's.
            doubt = math.sqrt(1 + min(2 * candidate.freedom / candidate.rows, 1))
        data = replace(self.data, y=self.data.y / doubt, scaling=candidate.scaling)
        may_vary, is_small = self.form is None or not self.form.is_plain, len(data) <= sizes.AUTO_AVERAGED_ROWS
        noise, gain = None, 0.0
        if may_vary and is_small:
            with suppress(NotPSDError):  # there is no noise to model, and conditioning adds jitter
                (candidate, noise, variances), gain = self._with_noise(candidate, doubt)
                data = data if noise.form.is_plain else replace(data, noise=variances)
        gp = TableGP.at(data, candidate.kernel, self.method, candidate.level / doubt, candidate.noise)
        # The other solvers' residuals are lost to rounding where there is next to no noise.
        if may_vary and not is_small and (self.method.name == "dense" or candidate.noise > 100 * NOISE_FLOOR):
            noise = self._from_a_sample(candidate, gp, doubt)
        rows = None if len(self.rows) == len(self.task.y) else self.rows.to(data.x.device)
        return Member(gp, self._observation(noise, gp.noise, doubt), rows=rows), gain

    def _observation(self, noise: Noise | None, constant: float, doubt: float) -> Normal:
        arguments: dict[str, Any] = {"noise": constant}
        if noise is not None and not noise.form.is_plain:
            arguments = {"noise": noise.variance} | noise.arguments
        arguments["knee"] = knee_at(_KNEE * self.task.y[self.rows].max(), self.target.warp)
        found = Normal(self.target.level, self.target.spread * doubt, warp=self.target.warp, **arguments)
        return found.to(self.data.x.device)

    def _noise(self, candidate: Candidate, own: Tensor, residuals: Residuals, start: float) -> Noise:
        """The noise that these residuals show, which are those of the kept rows at the positions ``own``."""
        if self.form is None:  # ties among rounded targets would otherwise pass for noise with a sharp peak
            rounding = self.target.rounding(self.task.y[self.rows])[own].numpy(force=True)
            padded, metric = (
                residuals._replace(variance=residuals.variance + rounding),
                candidate.metric(self.task.columns),
            )
            # If many targets share one value, a heavy tail would absorb all the others, and bias the mean.
            has_common = self.data.y.unique(return_counts=True)[1].max() > COMMON_SHARE * len(self.data)
            self.form = chosen_noise(padded, start, *metric, 0.0 if has_common else self.target.max_variance).form
        return fitted_noise(self.form, residuals, start)

    def _with_noise(self, candidate: Candidate, doubt: float) -> tuple[_Noisy, float]:
        """A small table's candidate with its noise, and what that gains over constant noise."""
        is_first = self.form is None
        found, first = self._in_turns(candidate, torch.full_like(self.data.y, candidate.noise), doubt)
        form, plain = found.noise.form, fitted_noise(Form(), first, candidate.noise).evidence
        if (
            is_first
            and form.level_std
            and np.mean(first.error**2) > SLIGHT
            and found.noise.evidence > plain + _REFIT_NATS
        ):
            # The kernel may have taken the noisiest rows for fine structure. So refit with all errors as noise.
            errors = fitted_noise(form, first._replace(variance=0 * first.variance), float(np.mean(first.error**2)))
            variances = torch.full_like(self.data.y, errors.at_rows.mean())
            variances[self.distinct] = variances.new_tensor(errors.at_rows * errors.inflation)
            refitted = candidate.fitted(replace(self.data, noise=variances).rows(self.distinct), with_score=False)
            other, _ = self._in_turns(refitted, variances, doubt)
            found = max(found, other, key=lambda each: each.noise.evidence)
        return found, found.noise.evidence - plain

    @torch.no_grad()
    def _in_turns(self, candidate: Candidate, variances: Tensor, doubt: float) -> tuple[_Noisy, Residuals]:
        """The noise and the GP depend on each other. Also returns the residuals under the first ``variances [n]``."""
        own, features, residual = self.distinct, candidate.scaling(self.data.x), self.data.y - candidate.level
        covariance, start = candidate.kernel(features).to_dense()[:, own], variances.log().mean().exp().item()
        rounds, evidence = [], -math.inf
        for _ in range(_ROUNDS):
            error, variance, alpha = left_out(covariance[own], variances[own], residual[own])
            rounds.append(Residuals.of(features[own], (self.data.y[own] - error) / doubt, variance, error))
            noise = self._noise(candidate, own, rounds[-1], start)
            mean = (candidate.level + covariance @ alpha) / doubt
            variances = self._observation(noise, start, doubt).noise_at(features, mean).clamp_min(NOISE_FLOOR)
            variances[own] *= variances.new_tensor(noise.inflation)
            if noise.form.is_plain or noise.evidence < evidence + _CONVERGED_NATS:
                break
            evidence = noise.evidence
        return _Noisy(candidate, noise, variances), rounds[0]

    def _from_a_sample(self, candidate: Candidate, gp: TableGP, doubt: float) -> Noise:
        """The noise of a large table's new rows. Its GP keeps one variance, since many rows outweigh that of any."""
        own = self.distinct[self.task.random.permutation(len(self.distinct))[: sizes.AUTO_NOISE_ROWS]]
        (mean, total), data = gp.leave_one_out(own), gp.data.rows(own)
        residuals = Residuals.of(data.features, mean, (total - gp.noise).clamp_min(0), (data.y - mean) * doubt)
        return self._noise(candidate, own, residuals, candidate.noise)
