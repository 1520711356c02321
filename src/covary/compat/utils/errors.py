"""GPyTorch's path to some of `covary.errors`."""

from covary.errors import CachingError, NanError, NotPSDError

__all__ = ["CachingError", "NanError", "NotPSDError"]
