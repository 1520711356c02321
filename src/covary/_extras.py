"""Optional dependencies, imported when they are first needed."""

from importlib import import_module
from typing import Any


def require(module: str, extra: str, purpose: str) -> Any:
    """The module, or an error that says which extra brings it."""
    try:
        return import_module(module)
    except ModuleNotFoundError as error:
        message = f'{purpose} needs {error.name}. In a clone of covary, run: pip install ".[{extra}]"'
        raise ModuleNotFoundError(message, name=error.name) from None
