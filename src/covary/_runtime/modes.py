"""Settings that only the library sets. As settings, they are per thread and are restored in a backward pass."""

from covary.settings import _jitter_log as jitter_log
from covary.settings import _projects_in_float64 as projects_in_float64
from covary.settings import _show_progress as show_progress

__all__ = ["jitter_log", "projects_in_float64", "show_progress"]
