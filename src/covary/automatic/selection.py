"""Fitting one GP to a table: a greedy search over kernels by penalized evidence, and then the hyperparameters."""

import copy
import logging
import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from covary._runtime import sizes
from covary._runtime.modes import jitter_log
from covary.automatic.building import KernelBuilder, noise_model
from covary.automatic.columns import Column
from covary.automatic.kernel_text import as_text
from covary.automatic.methods import method_for
from covary.automatic.models import SOLVERS, Data, Method, TableGP
from covary.automatic.subsets import sample, without_duplicates
from covary.errors import NotPSDError
from covary.kernels import Kernel
from covary.training import fit

log = logging.getLogger("covary.sklearn")

_DENSE = Method("dense", {})
_TOLERANCE_NATS = 0.05  # a step that gains less evidence than this has converged
_MARGIN_NATS = 3.0  # a difference in score that counts as decisive


@dataclass(frozen=True)
class _Candidate:
    """A model in the search. ``terms`` are the main kernel, then any trend, then any seasons. ``level`` is the mean."""

    terms: list[Kernel]
    categories: Kernel | None
    likelihood: Any
    level: float | None = None
    evidence: float = -math.inf
    """The log evidence per row."""
    score: float = -math.inf
    """The log evidence, less the BIC penalty of ``log(n) / 2`` for each parameter."""
    rows: int = 0
    """How many rows it was fitted to."""


class ModelSelection:
    """Chooses and fits the GP of one target.

    Args:
        data: The training data.
        columns: What each input column holds.
        kernel: The estimator's argument: text, a kernel, or None to search for one.
        method: The estimator's argument: a key of `SOLVERS`, or ``"auto"``.
        random: Draws the subsets on which a large table's hyperparameters are learned.
    """

    def __init__(
        self, data: Data, columns: Sequence[Column], kernel: Any, method: Any, random: np.random.RandomState
    ) -> None:
        if not isinstance(method, str) or method not in ("auto", *SOLVERS):
            raise ValueError(f"method must be one of auto, {', '.join(SOLVERS)}, not {method!r}.")
        if not isinstance(kernel, str | Kernel | None):
            raise TypeError(f"kernel must be text or one of covary.kernels, not {type(kernel).__name__}.")
        self.data, self.distinct, self.random = data, without_duplicates(data), random
        self.build, self.searches_kernel = KernelBuilder(columns, self.distinct), kernel is None
        self.start = _Candidate(self.build.first_terms(kernel), self.build.over_categories(), noise_model())
        self.method = method_for(
            method, data, self._kernel(self.start).to(data.x.device), not self.searches_kernel, random
        )

    def _kernel(self, candidate: _Candidate) -> Kernel:
        return self.build.joined(candidate.terms, candidate.categories)

    def run(self) -> tuple[TableGP, float, int]:
        """Search and fit.

        Returns:
            The model, conditioned on all rows; its log evidence per row; and how many rows it was fitted to.
        """
        method = self.method if self.method.name in sizes.AUTO_COMPARED_ROWS else _DENSE
        compared = sample(self.distinct, sizes.AUTO_COMPARED_ROWS[method.name], self.random)
        best = self.start
        if len(compared) > 2 * sizes.AUTO_FIRST_FIT_ROWS and self.build.time is None:
            best = self._fitted(best, sample(compared, sizes.AUTO_FIRST_FIT_ROWS, self.random), method)
            self.build.reset_lengthscales(best.terms if self.searches_kernel else [], best.likelihood)
        best = self._fitted(best, compared, method)
        ranked = [best]
        if self.searches_kernel and best.terms:
            ranked = self._by_smoothness(self._with_seasons(best, compared, method), compared, method)
        refit = method is not self.method or compared is not self.distinct
        for candidate in ranked[:-1]:
            with suppress(NotPSDError):  # without noise, a smooth kernel may factorise on a sample but not on all rows
                return self._finished(candidate, refit)
        return self._finished(ranked[-1], refit)

    def _finished(self, best: _Candidate, refit: bool) -> tuple[TableGP, float, int]:
        """What `run` returns for a candidate. With ``refit``, it is first fitted again under the final method."""
        if refit:
            last = sample(self.distinct, sizes.AUTO_LAST_FIT_ROWS[self.method.name], self.random)
            best = self._fitted(best, last, self.method)
        assert best.level is not None
        log.info("Conditioning on all %s rows (%s)", f"{len(self.data):,}", self.method.name)
        model = TableGP.at(self.data, self._kernel(best), self.method, best.level, best.likelihood.noise.item())
        model.moments(self.data.x[:1], variance=False)
        return model, best.evidence, best.rows

    def _fitted(self, candidate: _Candidate, data: Data, method: Method) -> _Candidate:
        """A copy of the candidate, fitted to ``data`` and scored."""
        candidate = copy.deepcopy(candidate)
        model = TableGP(data, self._kernel(candidate), method, candidate.likelihood)
        if candidate.level is not None:
            model.mean_module.constant = candidate.level
        rows = f"{len(data):,} rows" if data is self.distinct else f"a sample of {len(data):,} rows"
        copies = " (identical ones count once)" if len(self.distinct) < len(self.data) else ""
        log.info("Learning the hyperparameters of %s from %s%s", as_text(model.kernel), rows, copies)
        with jitter_log(set()):  # only the chosen model's matters, and conditioning reports that
            report = fit(
                model,
                tolerance=_TOLERANCE_NATS / len(data),
                max_iterations=200,
                progress=False,
                distributed=False,
                standard_errors=False,
            )
        with torch.no_grad():
            priors = sum(
                prior.log_prob(read(module)).sum().item() for _, module, prior, read, _ in model.named_priors()
            )
        # The objective is a mean over the rows, and holds the priors once for each row of class indicators.
        evidence = report.objective * len(data) - priors * data.y[..., 0].numel()
        count = sum(parameter.numel() for parameter in model.parameters() if parameter.requires_grad)
        log.debug("%s Log evidence %.1f", report, evidence)
        score = evidence - 0.5 * count * math.log(len(data))
        return replace(candidate, level=model.level, evidence=evidence / len(data), score=score, rows=len(data))

    def _tried(self, candidate: _Candidate, data: Data, method: Method) -> _Candidate:
        """`_fitted` for an alternative to a kernel that works. It scores ``-inf`` if it cannot be factorized."""
        try:
            return self._fitted(candidate, data, method)
        except NotPSDError:
            return replace(candidate, score=-math.inf)

    def _with_seasons(self, plain: _Candidate, data: Data, method: Method) -> _Candidate:
        """Add a trend and then each candidate season, keeping each addition that raises the score."""
        if not self.build.seasons and (self.build.time is None or len(self.build.numbers) > 1):
            return plain
        best, kept = plain, [*plain.terms, self.build.trend()]
        for added in [[self.build.season(season)] for season in self.build.seasons] or [[]]:
            trial = self._tried(replace(best, terms=kept + added), data, method)
            if trial.score > best.score:
                best, kept = trial, trial.terms
        return self._with_smooth_drift(best, data, method)

    def _with_smooth_drift(self, drifting: _Candidate, data: Data, method: Method) -> _Candidate:
        """Let the seasons' shapes drift smoothly and not as a random walk, if that raises the score by the margin."""
        others, seasons = drifting.terms[:2], drifting.terms[2:]
        if not seasons or method.name == "state-space":  # twice the states would double the time of the whole fit
            return drifting
        trial = self._tried(
            replace(drifting, terms=[*others, *map(self.build.with_smooth_drift, seasons)]), data, method
        )
        return trial if trial.score > drifting.score + _MARGIN_NATS else drifting

    def _by_smoothness(self, first: _Candidate, data: Data, method: Method) -> list[_Candidate]:
        """Candidates that differ in the main kernel's smoothness, the best first.

        From Matérn-5/2 it tries rougher and then smoother kernels, each way until the score falls by the margin.
        """
        ranked = [first]
        for names in (["matern32", "matern12"], ["rbf"]):
            trial = first
            for name in names:
                if trial.score < ranked[0].score - _MARGIN_NATS:
                    break
                main = self.build.term(name)
                main.load_state_dict(trial.terms[0].state_dict())
                trial = self._tried(replace(trial, terms=[main, *trial.terms[1:]]), data, method)
                ranked = sorted([*ranked, trial], key=lambda each: -each.score)
        return ranked
