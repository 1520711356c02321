"""Fitting a model's hyperparameters.

`fitting.fit` is the entry, and `starts` chooses initial values from the data. An exact GP then goes to `search`, which
runs one of the `optimizers` on one of the `objectives`, and a variational one to `stochastic`. `checkpoints` saves
either's progress, and `distributed` divides the work among processes.
"""

from covary.training.fitting import FitReport, fit

__all__ = ["FitReport", "fit"]
