"""Settings that only the library sets. As settings, they are per thread and are restored in a backward pass."""

from covary.settings import FlagSetting, ValueSetting


class show_progress(FlagSetting, default=True):
    """Let a solver show its own progress on a terminal."""


class projects_in_float64(FlagSetting, default=False):
    """Make a float32 strategy with inducing points compute q(f) in float64, and round the result."""


class jitter_log(ValueSetting):
    """A set that records each amount of jitter in place of a warning. Unlike a warning filter, it is per thread."""
