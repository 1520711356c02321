"""Gaussian processes on PyTorch, built so that what you trained is what you ship."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from covary.compat.finder import install_finder as _install_finder

__version__ = "0.2.0"

_install_finder()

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
        optim,
        priors,
        settings,
        solvers,
        testing,
        variational,
        warps,
    )
    from covary.compat import beta_features, functions, lazy, operators, utils
    from covary.compat.conversion import from_gpytorch
    from covary.compat.functions import (
        add_diagonal,
        add_jitter,
        diagonalization,
        dsmm,
        inv_matmul,
        inv_quad,
        inv_quad_logdet,
        log_normal_cdf,
        logdet,
        matmul,
        pivoted_cholesky,
        root_decomposition,
        root_inv_decomposition,
        solve,
        sqrt_inv_matmul,
    )
    from covary.compat.switch import install
    from covary.deploy import export, freeze
    from covary.inspection import inspect
    from covary.mlls import ExactMarginalLogLikelihood
    from covary.models.terms import components
    from covary.module import Constrained, Module
    from covary.sampling import sample_hyperparameters, sample_paths
    from covary.sklearn import load as load
    from covary.sklearn import save as save
    from covary.training import fit

__all__ = [
    "Constrained",
    "ExactMarginalLogLikelihood",
    "Module",
    "add_diagonal",
    "add_jitter",
    "beta_features",
    "components",
    "constraints",
    "diagonalization",
    "distributions",
    "dsmm",
    "errors",
    "export",
    "fit",
    "freeze",
    "from_gpytorch",
    "functions",
    "inspect",
    "install",
    "inv_matmul",
    "inv_quad",
    "inv_quad_logdet",
    "kernels",
    "lazy",
    "likelihoods",
    "log_normal_cdf",
    "logdet",
    "matmul",
    "means",
    "metrics",
    "mlls",
    "models",
    "operators",
    "optim",
    "pivoted_cholesky",
    "priors",
    "root_decomposition",
    "root_inv_decomposition",
    "sample_hyperparameters",
    "sample_paths",
    "settings",
    "solve",
    "solvers",
    "sqrt_inv_matmul",
    "testing",
    "utils",
    "variational",
    "warps",
]

_FUNCTIONS = """add_diagonal add_jitter diagonalization dsmm inv_matmul inv_quad inv_quad_logdet
log_normal_cdf logdet matmul pivoted_cholesky root_decomposition root_inv_decomposition solve sqrt_inv_matmul"""

_HOMES = {
    **dict.fromkeys(_FUNCTIONS.split(), "functions"),
    "ExactMarginalLogLikelihood": "mlls",
    "Constrained": "module",
    "Module": "module",
    "components": "models.terms",
    "export": "deploy",
    "fit": "training",
    "freeze": "deploy",
    "from_gpytorch": "compat.conversion",
    "inspect": "inspection",
    "install": "compat.switch",
    "load": "sklearn",
    "save": "sklearn",
    "sample_hyperparameters": "sampling",
    "sample_paths": "sampling",
}

_INTEGRATIONS = ("botorch", "sklearn")  # each needs its extra, so neither __all__ nor dir() lists it or its names


def __getattr__(name: str) -> Any:
    # Names resolve on first use, so importing the package loads neither torch nor any extra.
    if name in _HOMES:
        globals()[name] = getattr(import_module(f"covary.{_HOMES[name]}"), name)
        return globals()[name]
    if name in __all__ or name in _HOMES.values() or name in _INTEGRATIONS:
        return import_module(f"covary.{name}")
    raise AttributeError(f"module 'covary' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
