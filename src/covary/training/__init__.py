"""Fitting a model's hyperparameters."""

from covary.training.fitting import FitReport, fit

__all__ = ["FitReport", "fit"]
