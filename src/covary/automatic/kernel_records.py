"""Built-in kernels as plain JSON, with each hyperparameter on its natural scale. Model files store these names."""

from typing import Any, NamedTuple

import torch

from covary import kernels
from covary._runtime.overrides import has_custom_call, is_overridden
from covary._runtime.registries import own_modules
from covary.automatic.effects import CategoryEffectsKernel, EffectsKernel
from covary.automatic.models import CategoriesKernel
from covary.constraints import GreaterThan
from covary.errors import ModelFileError
from covary.kernels import Kernel


class _Kind(NamedTuple):
    """A kernel's class, the names of its hyperparameters, and the names of its constructor's arguments."""

    type: Any
    values: tuple[str, ...] = ()
    options: tuple[str, ...] = ()


_KINDS = {
    "sum": _Kind(kernels.AdditiveKernel),
    "product": _Kind(kernels.ProductKernel),
    "scale": _Kind(kernels.ScaleKernel, ("outputscale",)),
    "matern": _Kind(kernels.MaternKernel, ("lengthscale",), ("ard_num_dims", "nu")),
    "rbf": _Kind(kernels.RBFKernel, ("lengthscale",), ("ard_num_dims",)),
    "rq": _Kind(kernels.RQKernel, ("lengthscale", "alpha"), ("ard_num_dims",)),
    "piecewise_polynomial": _Kind(kernels.PiecewisePolynomialKernel, ("lengthscale",), ("ard_num_dims", "q")),
    "periodic": _Kind(kernels.PeriodicKernel, ("lengthscale", "period_length"), ("ard_num_dims",)),
    "cosine": _Kind(kernels.CosineKernel, ("period_length",)),
    "spectral_mixture": _Kind(
        kernels.SpectralMixtureKernel,
        ("mixture_weights", "mixture_means", "mixture_scales"),
        ("ard_num_dims", "num_mixtures"),
    ),
    "linear": _Kind(kernels.LinearKernel, ("variance",), ("ard_num_dims",)),
    "polynomial": _Kind(kernels.PolynomialKernel, ("offset",), ("power",)),
    "constant": _Kind(kernels.ConstantKernel, ("constant",)),
    "effects": _Kind(EffectsKernel, ("variance", "width"), ("ard_num_dims",)),
    "category_effects": _Kind(CategoryEffectsKernel, ("variance",), ("ard_num_dims",)),
    "categories": _Kind(CategoriesKernel, ("lengthscale",), ("ard_num_dims",)),
}
_NAMES = {kind.type: name for name, kind in _KINDS.items()}
_LARGEST_OPTION = 2000


def kernel_to_record(kernel: Kernel) -> dict[str, Any]:
    """A kernel as a JSON object. Raises `ModelFileError` if that would lose any of the user's code."""
    if type(kernel) not in _NAMES:
        raise ModelFileError(
            f"A model file holds no code, so it cannot hold a {type(kernel).__name__}. It takes "
            f"{', '.join(kind.__name__ for kind in _NAMES if kind.__name__ in kernels.__all__)}.\n"
            "covary.export writes a model with any kernel."
        )
    if has_custom_call(kernel) or is_overridden(kernel, "covar_dist"):
        raise ModelFileError(
            f"A model file holds no code, so it cannot hold the hooks or patches of a {type(kernel).__name__}.\n"
            "covary.export writes a model with any kernel."
        )
    name, children = _NAMES[type(kernel)], own_modules(kernel)
    parts: Any = (
        children["kernels"] if "kernels" in children else [children["base_kernel"]] if "base_kernel" in children else []
    )
    return {
        "type": name,
        "columns": None if kernel.active_dims is None else kernel.active_dims.reshape(-1).tolist(),
        "options": {option: getattr(kernel, option) for option in _KINDS[name].options},
        "values": {value: getattr(kernel, value).reshape(-1).tolist() for value in _KINDS[name].values},
        "parts": [kernel_to_record(part) for part in parts],
    }


def kernel_from_record(record: dict[str, Any], exactly: bool = True) -> Kernel:
    """The kernel that `kernel_to_record` described.

    With ``exactly``, its constraints have no transform, so no value is rounded. Otherwise it has the usual constraints.
    """
    kind, parts = _KINDS[record["type"]], [kernel_from_record(part, exactly) for part in record["parts"]]
    options = {option: record["options"][option] for option in kind.options}
    if any(value is not None and not 0 <= value <= _LARGEST_OPTION for value in options.values()):
        raise ValueError(f"a kernel has the options {options}")
    kernel = kind.type(*parts, **options).double()
    kernel.active_dims = None if record["columns"] is None else torch.tensor(record["columns"], dtype=torch.long)
    for value in kind.values:
        if exactly:
            kernel.register_constraint(f"raw_{value}", GreaterThan(0, transform=None))
        setattr(kernel, value, torch.tensor(record["values"][value], dtype=torch.float64))
    return kernel
