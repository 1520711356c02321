"""The recipe for a numeric target in a table.

A first GP, on few rows, settles the target's warp and which rows are wild. Several kernels are then fitted on that
scale, and averaged with weights from their evidence. Last, their leave-one-out residuals give the form of the noise.
"""

import copy
import math
from contextlib import suppress
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from covary._runtime import sizes
from covary.automatic.building import KernelBuilder, bent_scaling, smoothness_of, with_smoothness
from covary.automatic.candidates import DENSE, Candidate, log
from covary.automatic.members import SLIGHT, MemberBuilder
from covary.automatic.methods import method_for
from covary.automatic.noise import MIN_ROWS
from covary.automatic.recipes import Fit, Member, Task
from covary.automatic.screening import Screening
from covary.automatic.subsets import distinct_rows, sampled_rows
from covary.automatic.targets import Target, support_of
from covary.errors import NotPSDError

_MARGIN_NATS = 3.0  # a difference in score that counts as decisive
_MIN_WEIGHT = 0.1  # beside the best member's
_MAX_MEMBERS = 4
_MEAN_NATS = 1.0


def regress(task: Task) -> Fit:
    """Choose and fit the model of a numeric target."""
    return _Search(task).run()


def _by_score(candidates: list[Candidate]) -> list[Candidate]:
    return sorted(candidates, key=lambda each: -each.score)


class _Search:
    """One task's search. Its nested subsets of the rows are ``few``, ``compared``, ``distinct`` and ``all``."""

    def __init__(self, task: Task) -> None:
        self.task, self.screening, self.is_given = task, Screening(task), task.kernel is not None
        self.all, self.distinct = torch.arange(len(task.y), device="cpu"), distinct_rows(task.data)
        self.build = KernelBuilder(task.columns, task.data.rows(self.distinct))
        self.plain = Candidate(self.build.plain(task.kernel), task.data.scaling)
        self.method = method_for(task.method, task.data, self.plain.kernel, self.is_given, task.random)
        self.compared_by = self.method if self.method.name in sizes.AUTO_COMPARED_ROWS else DENSE
        self.compared = self.few = self._sample(self.distinct, sizes.AUTO_COMPARED_ROWS[self.compared_by.name])
        if len(self.compared) > 2 * sizes.AUTO_FIRST_FIT_ROWS:
            self.few = self._sample(self.compared, sizes.AUTO_FIRST_FIT_ROWS)
        self.refits = self.compared_by is not self.method or self.compared is not self.distinct
        self.is_small = not self.refits and len(self.all) <= sizes.AUTO_AVERAGED_ROWS

    def _sample(self, rows: Tensor, size: int) -> Tensor:
        return rows if len(rows) <= size else rows[sampled_rows(self.task.data.rows(rows), size, self.task.random)]

    def run(self) -> Fit:
        found, spare = _by_score(self._candidates()), list[Candidate]()
        if not self.is_given and self.build.numbers:
            # These predict much alike, and together they would outvote the other kernels.
            found[0], *spare = _by_score([found[0], *self._smoother_and_rougher(found[0])])
            if self.is_small and self.method.name == "dense":
                with suppress(NotPSDError):
                    found.append(self._fitted(Candidate(self.build.linear(), self.task.data.scaling)))
        ranked = _by_score(found)
        if self._may_be_noise(best := ranked[0]):
            mean = self._fitted(Candidate(self.build.constant(1 / best.rows), self.task.data.scaling))
            # The best of several flexible models always finds a little, so it must be better than nothing by a margin.
            ranked = [mean] if mean.score > best.score - _MEAN_NATS else ranked
        while len(ranked) + len(spare) > 1:
            with suppress(NotPSDError):  # without noise, a smooth kernel may factorize on a sample but not on all rows
                return self._averaged(ranked)
            ranked, spare = _by_score([*ranked[1:], *spare]), []
        return self._averaged(ranked)

    def _may_be_noise(self, best: Candidate) -> bool:
        """Whether to try the mean alone: the best score is near that of standard normal noise."""
        is_open = not self.is_given and self.method.name == "dense" and self.task.data.noise is None
        return is_open and best.rows >= MIN_ROWS and best.score < -best.rows * math.log(2 * math.pi * math.e) / 2

    def _fitted(self, candidate: Candidate) -> Candidate:
        return candidate.fitted(self.screening.data(self.compared), self.compared_by)

    def _candidates(self) -> list[Candidate]:
        """The plain kernel; and with further terms on bent inputs, one whose columns share their parameters or not."""
        task, screening = self.task, self.screening
        if self.is_given or self.method.name != "dense":  # the others are made for kernels that decay with distance
            first = screening.first_fit(self.plain, self.few)
            starts = [first if self.few is self.compared else self.plain]
        else:
            scaling = bent_scaling(task.data, task.columns)
            first = screening.first_fit(Candidate(self.build.pooled(), scaling), self.few)
            is_done = len(task.columns) == 1 and self.few is self.compared  # one column has nothing to unpool
            starts = [first if is_done else replace(first, kernel=self.build.unpooled(first.kernel)), self.plain]
            if not self.is_small:
                starts = [max(starts, key=lambda each: each.fitted(screening.data(self.few)).score)]
            elif self.few is self.compared and not is_done:
                starts.append(first)
        best = first if starts[0] is first and self.compared_by.name == "dense" else self._fitted(starts[0])
        if has_changed := screening.choose_target(best, self._sample(self.compared, sizes.AUTO_WARP_ROWS)):
            best = self._fitted(best)
        return [best, *(each if each is first and not has_changed else self._fitted(each) for each in starts[1:])]

    def _smoother_and_rougher(self, first: Candidate) -> list[Candidate]:
        """Candidates whose main term has another smoothness than this one's Matérn-5/2."""

        def tried(start: Candidate, name: str) -> Candidate:
            try:
                return self._fitted(replace(start, kernel=with_smoothness(start.kernel, name)))
            except NotPSDError:
                return replace(start, score=-math.inf)

        rough = tried(first, "matern32")
        found = [tried(rough, "matern12")] if rough.score > first.score - _MARGIN_NATS else []
        middle = rough if rough.score > first.score else tried(first, "rbf")
        return [each for each in (*found, middle) if each.score > -math.inf]

    def _averaged(self, ranked: list[Candidate]) -> Fit:
        """The best candidates as members, conditioned on all the kept rows."""
        task, screening, best = self.task, self.screening, ranked[0]
        if self.refits:
            last = self._sample(self.distinct, sizes.AUTO_LAST_FIT_ROWS[self.method.name])
            best = best.fitted(screening.data(last), self.method, with_score=False)
        log.info("Conditioning on all %s rows (%s)", f"{len(self.all):,}", self.method.name)
        # No candidate is true, and then the evidence is far too sure: a difference in it errs by about sqrt(n).
        temperature, build = max(math.sqrt(best.rows) / 2, 1), MemberBuilder(screening, self.distinct, self.method)
        least = best.score + temperature * math.log(_MIN_WEIGHT)
        kept = [best, *(each for each in ranked[1 : _MAX_MEMBERS if self.is_small else 1] if each.score > least)]
        built, gains = zip(*map(build.member, kept), strict=True)
        scores = np.add([each.score for each in kept], gains)
        weights = np.exp((scores - scores.max()) / temperature).tolist()
        members = [replace(each, weight=w) for each, w in zip(built, weights, strict=True) if w >= _MIN_WEIGHT]
        with suppress(NotPSDError):
            members += self._unwarped(best, sum(member.weight for member in members))
        members[0].gp.moments(task.data.x[:1], variance=False)  # which raises if it cannot be factorized
        y = task.y[screening.kept]
        evidence = best.evidence + screening.target.log_slope(y) + math.log(task.spread)
        return Fit(members, evidence, best.rows, self.all[~screening.kept].tolist(), support_of(y))

    def _unwarped(self, warped: Candidate, weight: float) -> list[Member]:
        """A member without the warp, if there is next to no noise and it predicts about as well in the target's units.

        The evidence then favors the warp that is most precise where the target is small, whatever that costs elsewhere.
        """
        screening, rows = self.screening, self.compared
        is_searched = not self.is_given and self.method.name == "dense" and self.build.numbers
        if screening.target.warp is None or not is_searched or not self.is_small or warped.noise > SLIGHT:
            return []
        if (error := screening.error(warped, rows)) > SLIGHT:
            return []
        plain = copy.copy(screening)
        plain.target = Target.of(self.task.y[screening.kept])
        # An average gains most from members that err differently, so the kernel is the plain one. It starts from the
        # slight noise, since the evidence has another optimum at which all fine structure counts as noise.
        kernel = with_smoothness(self.plain.kernel, smoothness_of(warped.kernel))
        rival = replace(self.plain, kernel=kernel, likelihood=warped.likelihood).fitted(plain.data(rows))
        if plain.error(rival, rows) > 2 * error:
            return []
        return [replace(MemberBuilder(plain, self.distinct, self.method).member(rival)[0], weight=weight)]
