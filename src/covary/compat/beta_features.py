"""GPyTorch's experimental settings. Neither has an effect: large matrices are always taken in blocks."""

from covary.settings import FlagSetting, ValueSetting

__all__ = ["checkpoint_kernel", "default_preconditioner"]


class checkpoint_kernel(ValueSetting, default=0):
    """In GPyTorch, the rows of a kernel matrix to evaluate at a time. It has no effect."""


class default_preconditioner(FlagSetting, default=False):
    """In GPyTorch, whether to precondition every operator. It has no effect."""
