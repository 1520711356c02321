"""The errors and warnings that covary raises."""

from typing import Any, Self

__all__ = [
    "CachingError",
    "CheckpointError",
    "ConversionError",
    "CovaryError",
    "DeviceError",
    "ExportError",
    "GPInputWarning",
    "KernelTextError",
    "ModelFileError",
    "NanError",
    "NotPSDError",
    "NumericalWarning",
    "OldVersionWarning",
    "OutOfBoundsError",
    "OutOfMemoryError",
    "ShapeError",
    "TableError",
]


class CovaryError(RuntimeError):
    """The base of every error defined here."""

    _depends_on_parameters = False  # if so, a sampler may reject this position and try another

    def _caused_by(self, tensor: Any) -> Self:
        """Record whether the faulty tensor was computed from parameters, and return the error."""
        self._depends_on_parameters = tensor.requires_grad
        return self


class NanError(CovaryError, ValueError):
    """A tensor holds NaN or infinite values."""


class NotPSDError(CovaryError):
    """A matrix that should be a covariance is not positive definite."""

    _depends_on_parameters = True


class ShapeError(CovaryError, ValueError):
    """Tensors that belong together have shapes that do not fit."""


class DeviceError(CovaryError):
    """Tensors that belong together are on different devices."""


class OutOfBoundsError(CovaryError, ValueError):
    """A value lies outside its constraint or the support of its prior."""


class OutOfMemoryError(CovaryError, MemoryError):
    """A computation would not fit in the memory that is left, and was not started."""


class ExportError(CovaryError):
    """A model could not be captured, or the captured file does not agree with it."""


class ConversionError(CovaryError):
    """A GPyTorch model has no covary counterpart that gives the same predictions."""


class CheckpointError(CovaryError):
    """A checkpoint is damaged, or belongs to another fit."""


class ModelFileError(CovaryError, ValueError):
    """A model file is damaged, foreign or too new, or a model cannot be put in one."""


class KernelTextError(CovaryError, ValueError):
    """Text such as ``"matern52 + periodic"`` does not describe a kernel."""


class TableError(CovaryError, ValueError):
    """A table cannot be read, or its columns cannot be used as asked."""


class CachingError(CovaryError):
    """`covary.utils.memoize` was asked for something that it does not hold."""


class NumericalWarning(RuntimeWarning):
    """A computation was altered to keep it stable, for instance by adding jitter."""


class GPInputWarning(UserWarning):
    """A call is valid but probably not what was meant."""


class OldVersionWarning(UserWarning):
    """A state dict is in an old format, and is converted."""
