"""GPyTorch's ``models.exact_prediction_strategies``. One strategy serves every kernel, and is exact."""

from typing import Any

from torch import Tensor

from covary.models.strategy import DefaultPredictionStrategy

__all__ = ["DefaultPredictionStrategy", "prediction_strategy"]


def prediction_strategy(
    train_inputs: Any, train_prior_dist: Any, train_labels: Tensor, likelihood: Any
) -> DefaultPredictionStrategy:
    """A `DefaultPredictionStrategy`, whose arguments it takes."""
    return DefaultPredictionStrategy(train_inputs, train_prior_dist, train_labels, likelihood)
