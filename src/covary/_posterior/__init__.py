"""A posterior is a value: computed once from the training data, then set against any test points."""

from covary._posterior.cache import PosteriorCache
from covary._posterior.conditioning import Conditioning
from covary._posterior.posterior import Forward, Posterior, condition
from covary._posterior.prediction import Current

__all__ = ["Conditioning", "Current", "Forward", "Posterior", "PosteriorCache", "condition"]
