"""The start of a `LaplaceGP`'s fit. Its evaluations are too dear for a race, so one of the plain starts is taken."""

import numpy as np

from covary.likelihoods import NegativeBinomialLikelihood, PoissonLikelihood, StudentTLikelihood
from covary.training.optimizers.landscape import Landscape
from covary.training.starts.initializer import Initializer
from covary.training.starts.proposals import Proposals


def first_guess(start: Initializer) -> None:
    """Labels give the latent function no scale. Counts do, since their link is nearly the identity."""
    if isinstance(start.model.likelihood, StudentTLikelihood | PoissonLikelihood | NegativeBinomialLikelihood):
        start.first_guess()
    else:
        start.without_targets(1.0)


def best_start(start: Initializer, landscape: Landscape, earlier: np.ndarray | None) -> np.ndarray:
    """The best of the starts that give all parts one scale, or one part a period, and an ``earlier`` fit's result."""
    proposals = Proposals(start, landscape.space)
    candidates = [vector for group in proposals.openings() for vector in group] if proposals.periods else None
    known = [] if earlier is None else [np.clip(landscape.space.vector_at(earlier), *landscape.space.bounds)]
    return max([*(candidates or proposals.plain()), *known], key=landscape.value)
