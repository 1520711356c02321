"""GPyTorch's experimental settings. Neither has an effect: large matrices are always taken in blocks."""

from covary.settings import _Flag, _Value

__all__ = ["checkpoint_kernel", "default_preconditioner"]


class checkpoint_kernel(_Value, default=0): ...


class default_preconditioner(_Flag, default=False): ...
