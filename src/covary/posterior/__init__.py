"""A posterior is a value: computed once from the training data, then set against any test points."""

from covary.posterior.cache import PosteriorCache
from covary.posterior.conditioning import Conditioning
from covary.posterior.posterior import Forward, Posterior, condition
from covary.posterior.prediction import CachedPosterior

__all__ = ["CachedPosterior", "Conditioning", "Forward", "Posterior", "PosteriorCache", "condition"]
