"""`GPRegressor` and `GPClassifier`."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any, Self

import numpy as np
import pandas as pd
import torch
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.utils import check_array, check_consistent_length, check_random_state, column_or_1d
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data
from torch import Tensor

from covary._runtime.overrides import is_overridden
from covary.automatic import model_file
from covary.automatic.columns import Column
from covary.automatic.fitted import Fitted
from covary.automatic.fitting import fit_classification, fit_regression
from covary.automatic.models import checked_device
from covary.automatic.summary import Summary
from covary.deploy.members import Packed
from covary.errors import ExportError, GPInputWarning, ModelFileError
from covary.kernels import Kernel
from covary.sklearn.frames import as_table, as_targets


class _Estimator(BaseEstimator):
    """What the regressor and the classifier share: scikit-learn's conventions, around a `Fitted`."""

    columns_: tuple[Column, ...]
    target_names_: tuple[str, ...]
    metadata_: dict[str, Any]
    _covary_model: Any

    def __init__(
        self,
        kernel: str | Kernel | None = None,
        *,
        method: str = "auto",
        device: str = "cpu",
        random_state: Any = 0,
    ) -> None:
        self.kernel, self.method, self.device, self.random_state = kernel, method, device, random_state

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "_covary_model")

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        return tags

    @property
    def summaries_(self) -> tuple[Summary, ...]:
        """What was chosen and learned for each target."""
        return self._covary_fitted().summaries

    @contextmanager
    def _covary_fitting(self, X: Any, y: Any) -> Iterator[tuple[Any, dict[str, Any]]]:
        """Yield the table and the options. If the block fails, the estimator is restored to its earlier state."""
        before = vars(self).copy()
        try:
            table = as_table(X)
            validate_data(self, table, y, skip_check_array=True)
            options = {"kernel": self.kernel, "method": self.method, "device": self.device}
            yield table, options | {"random_state": check_random_state(self.random_state)}
        except BaseException:
            self.__dict__ = dict(before)
            raise

    def _covary_restore(self, fitted: Fitted) -> Self:
        """Become the estimator of this fitted model."""
        self._covary_model, self.columns_, self.n_features_in_ = fitted, fitted.columns, len(fitted.columns)
        if fitted.named:
            self.feature_names_in_ = np.array([column.name for column in fitted.columns], dtype=object)
        if fitted.classes is not None:
            self.classes_ = fitted.classes
        self.target_names_, self.metadata_ = fitted.targets, dict(fitted.metadata)
        return self

    def _covary_fitted(self, refusal: type[Exception] | None = None) -> Any:
        """The fitted model, with any attributes that were set since.

        ``refusal`` is raised if a subclass overrides the predicting method, since a file holds only the GPs.
        """
        check_is_fitted(self)
        name = "predict_proba" if isinstance(self, GPClassifier) else "predict"
        if refusal is not None and is_overridden(self, name):
            raise refusal(
                f"{type(self).__name__} overrides {name}, which a saved or exported model would pass over.\n"
                "Fit a plain estimator, and apply your own step to its predictions."
            )
        fitted = replace(self._covary_model, columns=self.columns_, targets=self.target_names_, metadata=self.metadata_)
        if refusal is None:
            return fitted
        seed = int(self.random_state) if isinstance(self.random_state, int | np.integer) else None
        parameters = {"kernel": self.kernel, "method": self.method, "random_state": seed}
        if isinstance(self, GPRegressor):
            parameters["noise"] = np.asarray(self.noise).tolist()
        return replace(fitted, parameters=parameters)

    def _covary_points(self, X: Any) -> Tensor:
        fitted, table = self._covary_fitted(), as_table(X)
        validate_data(self, table, reset=False, skip_check_array=True)
        return fitted.encode(table)

    def _covary_pack(self, dtype: torch.dtype | None, likelihood: Any = None) -> Packed:
        """What `covary.freeze` and `covary.export` take an estimator for."""
        packed = self._covary_fitted(ExportError)._covary_pack(dtype, likelihood)
        return packed._replace(metadata=packed.metadata | {"model": type(self).__name__})

    def __getstate__(self) -> dict[str, Any]:
        """The model goes as a model file's contents, which later releases read, unless it holds the user's code."""
        state = dict(super().__getstate__())
        if self.__sklearn_is_fitted__():
            state["columns_"] = [vars(column) for column in self.columns_]
            with suppress(ModelFileError, TypeError):  # labels may be of a type that JSON lacks
                state["_covary_model"] = tuple(model_file.contents_of(self._covary_model))
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if not self.__sklearn_is_fitted__():
            return
        self.columns_ = tuple(Column(**column) for column in state["columns_"])
        if isinstance(self._covary_model, tuple):
            try:
                device = checked_device(self.device)
            except ValueError as error:
                warnings.warn(f"{error}\nThe estimator predicts on the CPU.", GPInputWarning, stacklevel=2)
                device = torch.device("cpu")
            self._covary_model = model_file.restored(model_file.Contents(*self._covary_model), device)


class GPRegressor(RegressorMixin, _Estimator):
    """Gaussian-process regression with defaults that need no tuning.

    Inputs and targets are standardised, each input gets its own lengthscale, and the evidence chooses the smoothness
    and any trend and seasons. Each target gets a GP of its own.

    Args:
        kernel: Text such as ``"matern52 + periodic * rbf"``, or one of `covary.kernels`, which is copied. It acts on
            the standardised number and date columns.
        noise: The known variance of the noise, in the targets' squared units. By default it is learned.
        method: ``"dense"``, ``"state-space"``, ``"vecchia"`` or ``"variational"``, or ``"auto"`` to choose by size.
        device: Where to compute, such as ``"cuda"``.
        random_state: For the subsets on which a large table's hyperparameters are learned.

    Attributes:
        columns_: A `Column` for each input.
        target_names_: The names that ``y`` came with.
        summaries_: A `Summary` for each target: the method, the kernel, each column's relevance and the noise.
        metadata_: What `covary.save` was given.

    Examples:
        >>> import numpy as np
        >>> from covary.sklearn import GPRegressor
        >>> X = np.linspace(0, 3, 20)[:, None]
        >>> mean, std = GPRegressor("rbf").fit(X, np.sin(X[:, 0])).predict([[1.0]], return_std=True)
        >>> mean.round(2).tolist()
        [0.84]
    """

    def __init__(
        self,
        kernel: str | Kernel | None = None,
        *,
        noise: Any = None,
        method: str = "auto",
        device: str = "cpu",
        random_state: Any = 0,
    ) -> None:
        super().__init__(kernel, method=method, device=device, random_state=random_state)
        self.noise = noise

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags

    def fit(self, X: Any, y: Any, noise: Any = None) -> Self:
        """Choose a kernel, learn its hyperparameters, and condition on all the rows.

        Args:
            X: Inputs ``[n, d]``: a matrix, or a data frame, which may also hold dates, times and categories.
            y: Targets ``[n]`` or ``[n, t]``.
            noise: Known variances, a number, ``[n]`` or ``[n, t]``, in place of the constructor's. Cross-validation
                splits them along with the rows. New observations are taken to have their mean.

        Returns:
            The estimator itself.
        """
        y = as_targets(y)
        with self._covary_fitting(X, y) as (table, options):
            try:
                values = check_array(y, dtype=np.float64, ensure_2d=False, input_name="y", estimator=self)
            except ValueError as error:
                if any(isinstance(cell, str) for cell in np.asarray(y, dtype=object).flat):
                    raise ValueError(f"y must hold numbers ({error}). For class labels, use GPClassifier.") from None
                raise
            check_consistent_length(table, values)
            targets = y if isinstance(y, pd.Series | pd.DataFrame) else values
            return self._covary_restore(
                fit_regression(table, targets, self.noise if noise is None else noise, **options)
            )

    def predict(self, X: Any, return_std: bool = False, return_cov: bool = False) -> Any:
        """Predict new observations. Deviations and covariances include the noise.

        Args:
            X: Inputs ``[m, d]``, with the columns that ``fit`` was given.
            return_std: Whether to return the standard deviation too.
            return_cov: Whether to return the covariance too. Ask for at most one of the two.

        Returns:
            The mean ``[m]``, or a pair of it and the deviation ``[m]`` or the covariance ``[m, m]``. Several targets
            add a last dimension to each.
        """
        if return_std and return_cov:
            raise RuntimeError("Ask for at most one of return_std and return_cov.")
        x = self._covary_points(X)
        if return_cov:
            return tuple(map(_by_target, zip(*self._covary_model.covariance(x), strict=True)))
        return _mean_and_std(self._covary_model.predict(x)) if return_std else _by_target(self._covary_model.mean(x))

    def predict_quantiles(self, X: Any, levels: Sequence[float]) -> np.ndarray:
        """The quantiles of new observations. They keep to the values that the target can take.

        Args:
            X: Inputs ``[m, d]``, with the columns that ``fit`` was given.
            levels: q numbers between 0 and 1. ``[0.025, 0.975]`` gives a 95% interval.

        Returns:
            ``[m, q]``, or ``[m, t, q]`` for several targets.
        """
        x = self._covary_points(X)
        return _by_target([each.quantiles(levels) for each in self._covary_model.predict(x)], 1)

    def sample_y(self, X: Any, n_samples: int = 1, random_state: Any = 0) -> np.ndarray:
        """Draw observations jointly from the posterior, with noise.

        Args:
            X: Inputs ``[m, d]``, with the columns that ``fit`` was given.
            n_samples: The number of draws.
            random_state: A seed or a ``RandomState``.

        Returns:
            ``[m, n_samples]``, or ``[m, t, n_samples]`` for several targets.
        """
        x = self._covary_points(X)
        return _by_target(self._covary_model.sample(x, n_samples, check_random_state(random_state)), 1)

    def leave_one_out(self) -> tuple[np.ndarray, np.ndarray]:
        """Predict each training row's target from all the other rows, with the hyperparameters fixed.

        Returns:
            The mean and the standard deviation, each ``[n]`` or ``[n, t]``.
        """
        return _mean_and_std(self._covary_fitted().leave_one_out())


class GPClassifier(ClassifierMixin, _Estimator):
    """Gaussian-process classification with defaults that need no tuning.

    Each class has a latent function, and the probabilities are their softmax, averaged over the posterior. Expectation
    propagation gives that posterior and the evidence, from which the shared kernel is learned.

    Args:
        kernel: Text or a kernel, as for `GPRegressor`.
        method: The solver, as for `GPRegressor`.
        device: Where to compute, such as ``"cuda"``.
        random_state: For the subsets on which a large table's hyperparameters are learned.

    Attributes:
        classes_: The sorted labels. The other attributes are those of `GPRegressor`.

    Examples:
        >>> import numpy as np
        >>> from covary.sklearn import GPClassifier
        >>> X = np.linspace(-1, 1, 20)[:, None]
        >>> GPClassifier("rbf").fit(X, np.where(X[:, 0] > 0, "up", "down")).predict([[-0.7], [0.7]]).tolist()
        ['down', 'up']
    """

    classes_: np.ndarray

    def fit(self, X: Any, y: Any) -> Self:
        """Learn the kernel, and condition on the labels.

        Args:
            X: Inputs ``[n, d]``: a matrix, or a data frame, which may also hold dates, times and categories.
            y: Labels ``[n]``, of 2 to 100 classes.

        Returns:
            The estimator itself.
        """
        y = as_targets(y)
        with self._covary_fitting(X, y) as (table, options):
            # scikit-learn would turn pandas's nullable integers and booleans into floats.
            given = y.to_numpy() if isinstance(y, pd.Series) else y
            labels = check_array(column_or_1d(given, warn=True), dtype=None, ensure_2d=False, input_name="y")
            check_consistent_length(table, labels)
            check_classification_targets(labels)
            named = y if isinstance(y, pd.Series | pd.DataFrame) else labels
            return self._covary_restore(fit_classification(table, named, **options))

    def predict_proba(self, X: Any) -> np.ndarray:
        """The probability of each class.

        Args:
            X: Inputs ``[m, d]``, with the columns that ``fit`` was given.

        Returns:
            ``[m, classes]``, in the order of ``classes_``.
        """
        x = self._covary_points(X)
        return self._covary_model.probabilities(x).cpu().numpy()

    def predict(self, X: Any) -> np.ndarray:
        """The most probable class of each row.

        Args:
            X: Inputs ``[m, d]``, with the columns that ``fit`` was given.

        Returns:
            Labels ``[m]``.
        """
        best = self.predict_proba(X).argmax(-1)  # first, for its error if there was no fit
        return self.classes_[best]

    def leave_one_out(self) -> np.ndarray:
        """The probabilities ``[n, classes]`` of each training row's label, predicted from all the other rows."""
        return self._covary_fitted().leave_one_out().cpu().numpy()


def _by_target(each: Sequence[Tensor], dim: int = -1) -> np.ndarray:
    """The targets' tensors as one array, which has a dimension for them if there are several."""
    return (torch.stack(list(each), dim) if len(each) > 1 else each[0]).cpu().numpy()


def _mean_and_std(predictions: Sequence[Any]) -> tuple[np.ndarray, np.ndarray]:
    return _by_target([each.mean for each in predictions]), np.sqrt(_by_target([each.variance for each in predictions]))
