"""A posterior is a value: computed once from the training data, then evaluated at any test points.

- `posterior.py` conditions and predicts. `pairing.py` gets the covariance between test and training points.
- `cache.py` keeps a posterior while its model is unchanged. It compares the model's attributes (`state.py`) and what
  ``forward`` returns (`probe.py`), unless `containment.py` proves that the attributes are enough.
- `prediction.py` and `gradients.py` differentiate a prediction that was made from a cached posterior.
"""

from covary.posterior.cache import PosteriorCache
from covary.posterior.conditioning import Conditioning
from covary.posterior.posterior import Forward, Posterior, condition
from covary.posterior.prediction import CachedPosterior

__all__ = ["CachedPosterior", "Conditioning", "Forward", "Posterior", "PosteriorCache", "condition"]
