"""Forward declarations: what the methods of `Covariance` need from the modules that subclass it.

``a + b`` returns a `Sum`, which is itself a `Covariance`. So the base class cannot import it, and reads it from here
at call time. The package's ``__init__`` calls `define` once these exist. Only `base.py` and `algebra.py` use them.
"""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from covary.covariance.branches import Product, Rearranged, Sum
    from covary.covariance.memory import require_dense_memory
    from covary.covariance.pairwise import Root
    from covary.covariance.stored import Constant, Dense, Diagonal, Triangular

__all__ = [
    "Constant",
    "Dense",
    "Diagonal",
    "Product",
    "Rearranged",
    "Root",
    "Sum",
    "Triangular",
    "require_dense_memory",
]


def define(namespace: dict[str, Any]) -> None:
    """Bind each declared name to its value in ``namespace``."""
    globals().update({name: namespace[name] for name in __all__})
