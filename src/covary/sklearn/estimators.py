"""`GPRegressor` and `GPClassifier`."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Self

import numpy as np
import pandas as pd
import torch
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.utils import check_array, check_consistent_length, check_random_state, column_or_1d
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data
from torch import Tensor

from covary._runtime.entry import entry_point
from covary._runtime.memory import is_device_full
from covary._runtime.overrides import is_overridden
from covary.automatic.building import NOISE_FLOOR, unused_columns
from covary.automatic.columns import ENCODINGS, Column, columns_of, encoded, instructions
from covary.automatic.heads import Probabilities, Units
from covary.automatic.model_file import Contents
from covary.automatic.models import Data, TableGP
from covary.automatic.selection import ModelSelection
from covary.automatic.summary import Summary, summarize
from covary.deploy.members import Outputs, Packed
from covary.errors import ExportError, ModelFileError, TableError
from covary.kernels import Kernel
from covary.models import IndependentModelList
from covary.sklearn.frames import as_table, as_targets

log = logging.getLogger("covary.sklearn")
MAX_CLASSES = 100


class _Estimator(BaseEstimator):
    """What the regressor and the classifier share: reading tables, and fitting one `TableGP` for each target."""

    columns_: tuple[Column, ...]
    target_names_: tuple[str, ...]
    summaries_: tuple[Summary, ...]
    metadata_: dict[str, Any]
    _models: list[TableGP]
    _head: Any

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
        return hasattr(self, "_head")

    @contextmanager
    def _fitting(self, X: Any, y: Any) -> Iterator[Tensor]:
        """Yield the encoded inputs ``[n, d]``. If the block fails, the estimator is restored to its earlier state."""
        before = vars(self).copy()
        try:
            table = as_table(X)
            validate_data(self, table, y, skip_check_array=True)
            self.columns_, self.metadata_ = columns_of(table), {}
            with torch.inference_mode(False), entry_point():
                yield torch.tensor(encoded(table, self.columns_), device=checked_device(self.device))
        except BaseException:
            self.__dict__ = dict(before)
            raise

    def _learn(self, x: Tensor, targets: list[tuple[Tensor, Tensor | None, float]]) -> None:
        """Fit one GP for each triple of a standardized target, its known noise, and its standard deviation."""
        random, coded = check_random_state(self.random_state), [c.kind == "category" for c in self.columns_]
        x[:, unused_columns(self.kernel, self.columns_)] = 0  # so that no saved or exported file holds them
        center, scale = _mean_and_std(x)
        center[coded], scale[coded] = 0, 1
        self._models, self.summaries_ = [], ()
        for y, noise, spread in targets:
            data = Data(x, y, noise, center, scale)
            model, evidence, rows = ModelSelection(data, self.columns_, self.kernel, self.method, random).run()
            self._models.append(model)
            self.summaries_ += (summarize(model, evidence, rows, self.columns_, spread, random),)

    def _points(self, X: Any) -> Tensor:
        check_is_fitted(self)
        table = as_table(X)
        validate_data(self, table, reset=False, skip_check_array=True)
        return torch.tensor(encoded(table, self.columns_), device=self._models[0].center.device)

    def _covary_pack(self, dtype: torch.dtype | None, likelihood: Any = None) -> Packed:
        """What `covary.freeze` and `covary.export` take an estimator for."""
        if likelihood is not None:
            raise TypeError("An estimator predicts observations already. Leave likelihood out.")
        check_is_fitted(self)
        require_plain_predictions(self, ExportError)
        model = self._models[0] if len(self._models) == 1 else IndependentModelList(*self._models)
        dates = [column.name for column in self.columns_ if column.kind == "date"]
        if dates and dtype == torch.float32:
            raise ExportError(f"{dates[0]!r} is a date, which float32 would round by minutes. Keep float64.")
        metadata = {
            "model": type(self).__name__,
            "feature_names": [column.name for column in self.columns_],
            "features": [vars(column) | {"encoding": ENCODINGS[column.kind]} for column in self.columns_],
            "target_names": self.target_names_,
        }
        return Packed(model, self._head, metadata, instructions(self.columns_))

    def _covary_contents(self) -> Contents:
        """The fitted state, as a model file holds it."""
        check_is_fitted(self)
        require_plain_predictions(self, ModelFileError)
        seed = int(self.random_state) if isinstance(self.random_state, int | np.integer) else None
        parameters = {"kernel": self.kernel, "method": self.method, "random_state": seed}
        if isinstance(self, GPRegressor):
            parameters["noise"] = np.asarray(self.noise).tolist()
        return Contents(
            parameters=parameters,
            columns=self.columns_,
            named=hasattr(self, "feature_names_in_"),
            targets=self.target_names_,
            classes=self.classes_ if isinstance(self, GPClassifier) else None,
            models=self._models,
            summaries=self.summaries_,
            head=self._head,
            metadata=self.metadata_,
        )

    def _covary_restore(self, contents: Contents) -> Self:
        """Take the fitted state that `_covary_contents` gave."""
        self.columns_, self.n_features_in_ = contents.columns, len(contents.columns)
        if contents.named:
            self.feature_names_in_ = np.array([column.name for column in contents.columns], dtype=object)
        if contents.classes is not None:
            self.classes_ = contents.classes
        self.target_names_, self.metadata_ = contents.targets, dict(contents.metadata)
        self._models, self.summaries_, self._head = contents.models, contents.summaries, contents.head
        return self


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
        with self._fitting(X, y) as x:
            values = check_array(y, dtype=np.float64, ensure_2d=False, input_name="y", estimator=self)
            check_consistent_length(x, values)
            targets = torch.tensor(values.reshape(len(x), -1).copy(), device=x.device)
            level, spread = _mean_and_std(targets)
            known = _known_noise(self.noise if noise is None else noise, targets, spread)
            self.target_names_ = _names(y, targets.shape[1])
            standard = ((targets - level) / spread).T.contiguous()
            self._learn(x, list(zip(standard, known, spread.tolist(), strict=True)))
            self._head = Units(level, spread, level.new_tensor([model.noise for model in self._models]))
        return self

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
        x, outputs = self._points(X), Outputs(return_std, return_cov, gradients=False)
        each = [
            self._head.of_target(i)(model.moments(x, return_std, return_cov), outputs)
            for i, model in enumerate(self._models)
        ]
        mean, *spread = _by_target(each)
        if return_std:
            return mean, np.sqrt(spread[0])
        return (mean, spread[0]) if return_cov else mean

    def sample_y(self, X: Any, n_samples: int = 1, random_state: Any = 0) -> np.ndarray:
        """Draw observations jointly from the posterior, with noise.

        Args:
            X: Inputs ``[m, d]``, with the columns that ``fit`` was given.
            n_samples: The number of draws.
            random_state: A seed or a ``RandomState``.

        Returns:
            ``[m, n_samples]``, or ``[m, t, n_samples]`` for several targets.
        """
        mean, covariance = self.predict(X, return_cov=True)
        random, count = check_random_state(random_state), len(mean)
        spectrum, basis = np.linalg.eigh(np.moveaxis(covariance.reshape(count, count, -1), -1, 0))
        draws = basis @ (np.sqrt(spectrum.clip(0))[..., None] * random.standard_normal((*spectrum.shape, n_samples)))
        return mean[..., None] + draws.swapaxes(0, 1).reshape(*mean.shape, n_samples)

    def leave_one_out(self) -> tuple[np.ndarray, np.ndarray]:
        """Predict each training row's target from all the other rows, with the hyperparameters fixed.

        Returns:
            The mean and the standard deviation, each ``[n]`` or ``[n, t]``.
        """
        check_is_fitted(self)
        level, spread = (each.reshape(-1) for each in (self._head.level, self._head.spread))
        found = [model.leave_one_out() for model in self._models]
        mean, std = _by_target([[level[i] + spread[i] * m, spread[i] * v.sqrt()] for i, (m, v) in enumerate(found)])
        return mean, std


class GPClassifier(ClassifierMixin, _Estimator):
    """Gaussian-process classification with defaults that need no tuning.

    One GP regresses on the indicators of all classes. With m and v its predictive mean and variance for each class, the
    probabilities are ``softmax(a m / sqrt(v) + b)``, mixed with a little of the uniform distribution. Leave-one-out
    predictions calibrate a and b.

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
        """Fit the GP, and calibrate its probabilities.

        Args:
            X: Inputs ``[n, d]``: a matrix, or a data frame, which may also hold dates, times and categories.
            y: Labels ``[n]``, of 2 to 100 classes.

        Returns:
            The estimator itself.
        """
        y = as_targets(y)
        with self._fitting(X, y) as x:
            # scikit-learn would turn pandas's nullable integers and booleans into floats.
            given = y.to_numpy() if isinstance(y, pd.Series) else y
            labels = check_array(column_or_1d(given, warn=True), dtype=None, ensure_2d=False, input_name="y")
            check_consistent_length(x, labels)
            check_classification_targets(labels)
            self.classes_, positions = np.unique(labels, return_inverse=True)
            count, self.target_names_ = len(self.classes_), _names(y, 1)
            if not 2 <= count <= MAX_CLASSES:
                raise TableError(f"y has {count:,} class{'es' * (count > 1)}, and must have from 2 to {MAX_CLASSES}.")
            codes = torch.tensor(positions, device=x.device)
            indicators = torch.nn.functional.one_hot(codes).T.double()
            indicators = indicators[1] if count == 2 else indicators  # the other would only mirror it
            centered = indicators - indicators.mean(-1, keepdim=True)
            spread = centered.square().mean().sqrt().item()
            self._learn(x, [((centered / spread).contiguous(), None, spread)])
            log.info("Calibrating the probabilities")
            model = self._models[0]
            self._head = Probabilities.calibrated(*model.leave_one_out(), codes, x.new_tensor(model.noise))
        return self

    def predict_proba(self, X: Any) -> np.ndarray:
        """The probability of each class.

        Args:
            X: Inputs ``[m, d]``, with the columns that ``fit`` was given.

        Returns:
            ``[m, classes]``, in the order of ``classes_``.
        """
        x = self._points(X)
        return self._head(self._models[0].moments(x), Outputs(True, False, False))[0].cpu().numpy()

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
        check_is_fitted(self)
        return self._head.of_observations(*self._models[0].leave_one_out()).cpu().numpy()

    def _covary_pack(self, dtype: torch.dtype | None, likelihood: Any = None) -> Packed:
        packed, classes = super()._covary_pack(dtype, likelihood), self.classes_.tolist()
        note = f"The probabilities are those of {', '.join(map(repr, classes))}."
        return packed._replace(metadata=packed.metadata | {"classes": classes}, notes=[*packed.notes, note])


def require_plain_predictions(estimator: _Estimator, error: type[Exception]) -> None:
    """Raise ``error`` if a subclass overrides the predicting method, since a file holds only the GPs."""
    name = "predict_proba" if isinstance(estimator, GPClassifier) else "predict"
    if is_overridden(estimator, name):
        raise error(
            f"{type(estimator).__name__} overrides {name}, which a saved or exported model would pass over.\n"
            "Fit a plain estimator, and apply your own step to its predictions."
        )


def checked_device(name: Any) -> torch.device:
    """The device of that name, if it exists and computes in float64."""
    try:
        return torch.zeros((), dtype=torch.float64, device=name).add(1).cpu().to(name).device
    except (AssertionError, ImportError, RuntimeError, TypeError) as error:
        if is_device_full(error):
            raise
        reason = str(error).splitlines()[0][:200]
        raise ValueError(f"The device {name!r} cannot compute in float64 here: {reason}") from None


def _mean_and_std(values: Tensor) -> tuple[Tensor, Tensor]:
    """Each column's mean and standard deviation. A constant column gets its magnitude as a deviation, or else 1."""
    size = values.abs().amax(0)
    size = size.where(size > 0, 1)  # squares of the values themselves could overflow
    spread, level = torch.std_mean(values / size, 0, correction=0)
    return level * size, (spread * size).where((values != values[0]).any(0) & (spread > 0), size)


def _known_noise(noise: Any, targets: Tensor, spread: Tensor) -> list[Any]:
    """For each target, its standardised known variances ``[n]``, or None."""
    if noise is None:
        return [None] * len(spread)
    given = targets.new_tensor(np.array(noise, dtype=np.float64))
    given = given.unsqueeze(-1) if given.dim() == 1 else given
    if given.shape not in ((), (len(targets), 1), targets.shape) or not (given.isfinite() & (given >= 0)).all():
        raise ValueError(f"noise must be a finite variance of at least 0, or one for each of the {len(targets)} rows.")
    return list((given / spread.square()).clamp_min(NOISE_FLOOR).expand_as(targets).T.contiguous())


def _names(y: Any, count: int) -> tuple[str, ...]:
    given: list[Any] = list(y.columns) if hasattr(y, "columns") else [getattr(y, "name", None)]
    if all(isinstance(name, str) for name in given):
        return tuple(given)
    return ("y",) if count == 1 else tuple(f"y{i}" for i in range(count))


def _by_target(each: list[list[Tensor]]) -> list[np.ndarray]:
    """Each target's moments as arrays with a last dimension for targets, if there are several."""
    return [(torch.stack(parts, -1) if len(parts) > 1 else parts[0]).cpu().numpy() for parts in zip(*each, strict=True)]
