"""Fully Bayesian hyperparameters."""

from covary.sampling.nuts import SamplingReport, sample_hyperparameters

__all__ = ["SamplingReport", "sample_hyperparameters"]
