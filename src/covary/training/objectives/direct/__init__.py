"""The evidence and priors of a model of built-in parts, evaluated without calling its modules.

The model is called once, and autograd shows how each tensor in its lazy covariance, its mean and each prior's argument
depend on the hyperparameters (`maps`). From then on a few array operations give those tensors, and `evidence` and
`priors` do the rest. What a user's ``forward`` does elsewhere cannot be known, so callers check the result against the
model's own.
"""

from covary.training.objectives.direct.objective import DirectObjective, direct_objective

__all__ = ["DirectObjective", "direct_objective"]
