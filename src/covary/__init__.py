"""Gaussian processes on PyTorch, built so that what you trained is what you ship."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

if TYPE_CHECKING:
    from covary import (
        constraints,
        distributions,
        errors,
        kernels,
        likelihoods,
        means,
        metrics,
        mlls,
        models,
        operators,
        optim,
        priors,
        settings,
        solvers,
        testing,
        utils,
        variational,
    )
    from covary.deploy import export, freeze
    from covary.mlls import ExactMarginalLogLikelihood
    from covary.module import Module
    from covary.training import fit

__all__ = [
    "ExactMarginalLogLikelihood",
    "Module",
    "constraints",
    "distributions",
    "errors",
    "export",
    "fit",
    "freeze",
    "kernels",
    "likelihoods",
    "means",
    "metrics",
    "mlls",
    "models",
    "operators",
    "optim",
    "priors",
    "settings",
    "solvers",
    "testing",
    "utils",
    "variational",
]

_HOMES = {
    "ExactMarginalLogLikelihood": "mlls",
    "Module": "module",
    "export": "deploy",
    "fit": "training",
    "freeze": "deploy",
}


def __getattr__(name: str) -> Any:
    # Names resolve on first use, so importing the package loads neither torch nor any extra.
    if name in _HOMES:
        globals()[name] = getattr(import_module(f"covary.{_HOMES[name]}"), name)
        return globals()[name]
    if name in __all__ or name in _HOMES.values():
        return import_module(f"covary.{name}")
    raise AttributeError(f"module 'covary' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
