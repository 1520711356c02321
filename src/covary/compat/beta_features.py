"""GPyTorch's experimental settings. Neither has an effect: large matrices are always taken in blocks."""

from covary.settings import FlagSetting, ValueSetting

__all__ = ["checkpoint_kernel", "default_preconditioner"]


class checkpoint_kernel(ValueSetting, default=0): ...


class default_preconditioner(FlagSetting, default=False): ...
