"""Saving and loading an estimator. The file itself is `covary.automatic.model_file`'s."""

import os
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch

from covary.automatic import model_file
from covary.automatic.models import checked_device
from covary.errors import ModelFileError
from covary.sklearn.estimators import GPClassifier, GPRegressor


def save(
    estimator: GPRegressor | GPClassifier, path: str | os.PathLike[str], metadata: Mapping[str, Any] | None = None
) -> None:
    """Write a fitted estimator, training data included, to one file that holds no code.

    Args:
        estimator: A fitted `GPRegressor` or `GPClassifier`.
        path: By convention it ends in ``.covary``. An earlier model there is replaced once the new one is whole.
        metadata: Any JSON of your own, which `load` gives back as ``metadata_``. By default, that attribute.

    Raises:
        FileExistsError: If ``path`` holds anything but a model. It is left as it is.
    """
    if not isinstance(estimator, GPRegressor | GPClassifier):
        raise TypeError(
            f"save takes a GPRegressor or GPClassifier, not a {type(estimator).__name__}. "
            "For any other model, use its state_dict or covary.export."
        )
    fitted = estimator._covary_fitted(ModelFileError)
    model_file.write(fitted if metadata is None else replace(fitted, metadata=metadata), path)


def load(path: str | os.PathLike[str], device: str | torch.device = "cpu") -> Any:
    """The estimator that `save` or ``covary fit`` wrote. Nothing in the file is run.

    Args:
        path: A ``.covary`` file.
        device: Where it predicts, such as ``"cuda"``, wherever it was fitted. It must have float64.

    Returns:
        A fitted `GPRegressor` or `GPClassifier`.

    Raises:
        ModelFileError: If the file is truncated, damaged, not covary's, or from a newer release.
    """
    fitted = model_file.read(path, checked_device(device))
    kind: Any = GPRegressor if fitted.classes is None else GPClassifier
    return kind(**fitted.parameters | {"device": device})._covary_restore(fitted)
