"""The one way in which tests change covary's block sizes and thresholds."""

from unittest import mock

from covary._runtime import sizes
from covary.solvers.cholesky import solver


def changed_sizes(**values):
    """A context in which the named sizes have these values. An unknown name raises.

    Most tests ask for the `set_sizes` fixture, which stays in this context until they end.
    """
    return mock.patch.multiple(sizes, **values)


def without_compiled_loops():
    """A context in which a dense step on the CPU takes the torch path, as on a GPU or with a user's kernel."""
    return mock.patch.object(solver, "compiled_log_density", return_value=None)
