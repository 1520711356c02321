"""The settings that linear_operator does not share with GPyTorch. Neither has an effect."""

from covary.settings import FlagSetting, ValueSetting


class debug(FlagSetting, default=True): ...


class stable_qr_cpu_threshold(ValueSetting, default=128): ...
