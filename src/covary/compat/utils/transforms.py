"""The inverses of the constraints' default transforms."""

from covary.constraints import inv_sigmoid, inv_softplus

__all__ = ["inv_sigmoid", "inv_softplus"]
