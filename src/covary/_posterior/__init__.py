"""A posterior is a value: computed once from the training data, then set against any test points."""

from covary._posterior.cache import PosteriorCache
from covary._posterior.gradients import with_gradients
from covary._posterior.posterior import Forward, Posterior, condition

__all__ = ["Forward", "Posterior", "PosteriorCache", "condition", "with_gradients"]
