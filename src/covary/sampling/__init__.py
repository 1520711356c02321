"""Fully Bayesian hyperparameters, and functions drawn from a posterior."""

from covary.sampling.nuts import SamplingReport, sample_hyperparameters
from covary.sampling.paths import Paths, sample_paths

__all__ = ["Paths", "SamplingReport", "sample_hyperparameters", "sample_paths"]
