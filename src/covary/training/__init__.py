"""Fitting a model's hyperparameters.

`fitting.fit` is the entry, and `start` chooses initial values from the data. An exact GP then goes to `search`
(`newton` or `lbfgs` over a `FlatObjective`), and a variational one to `stochastic` (minibatches). `checkpoints` saves
either's progress, and `distributed` divides the work among processes.
"""

from covary.training.fitting import FitReport, fit

__all__ = ["FitReport", "fit"]
