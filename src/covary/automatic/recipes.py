"""What a recipe is given, and what it returns. A recipe is a function from a `Task` to a `Fit`."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor

from covary.automatic.columns import Column
from covary.automatic.models import Data, TableGP
from covary.automatic.observations import UNBOUNDED, Support


@dataclass(frozen=True)
class Task:
    """One target to fit. Its inputs are complete, and all its rows count.

    Attributes:
        data: With the standardized target, or the centered indicators of the classes, and any known noise.
        y: The target ``[n]`` in its own units, or the codes of the classes.
        level, spread: The target is ``level + spread * data.y``.
        classes: How many there are, or 0 for regression.
        columns: What each column of ``data.x`` holds.
        kernel: The user's text or kernel, or None to choose one.
        method: A key of `SOLVERS`, or ``"auto"``.
        random: For subsets of a large table.
        quick: Whether this is one of several refits for scoring, on which a recipe may spend less.
    """

    data: Data
    y: Tensor
    level: float
    spread: float
    classes: int
    columns: tuple[Column, ...]
    kernel: Any
    method: str
    random: np.random.RandomState
    quick: bool = False


@dataclass(frozen=True)
class Member:
    """One component of a target's predictive distribution.

    Attributes:
        gp: Gaussian regression on a warped and standardized target, or on the sites that stand for labels.
        observation: A `Normal` or a `Link`, which says how the GP's latent function becomes a new observation.
        weight: Its probability, up to a factor that all members share.
        terms: A name for each summand of the kernel, if they have meanings such as ``"trend"``.
        rows: The positions of the rows that the GP holds. None means all.
    """

    gp: TableGP
    observation: Any
    weight: float = 1.0
    terms: tuple[str, ...] = ()
    rows: Tensor | None = None


@dataclass(frozen=True)
class Fit:
    """A recipe's result.

    Attributes:
        members: At least one.
        log_evidence: Per row that the hyperparameters were learned on.
        n_learned: The number of those rows.
        suspects: The positions of the rows that look like errors.
        support: The values that an observation can take.
    """

    members: Sequence[Member]
    log_evidence: float
    n_learned: int
    suspects: Sequence[int] = ()
    support: Support = UNBOUNDED
