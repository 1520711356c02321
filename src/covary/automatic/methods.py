"""The solver that suits a table's size, its number of columns and a kernel."""

from typing import Any

import numpy as np
import torch

from covary._runtime import sizes
from covary.automatic.kernel_text import as_text
from covary.automatic.models import CategoriesKernel, Data, Method
from covary.kernels import Kernel
from covary.solvers.state_space.terms import obstacle

_OPTIONS: dict[str, dict[str, Any]] = {
    "state-space": {"tolerance": 1e-7},
    "vecchia": {"neighbors": 30, "prediction_neighbors": 100},
}
_INDUCING = 1000


def method_for(name: str, data: Data, kernel: Kernel, given: bool, random: np.random.RandomState) -> Method:
    """The method of this ``name``, or for ``"auto"`` the one that suits the data.

    ``given`` is whether the kernel is the user's, and not the start of a search.
    """
    name = _suitable(data, kernel) if name == "auto" else name
    if needed := _unmet_requirement(name, data, kernel):
        raise ValueError(f"The {name} method takes {needed}. Choose another method.")
    if name == "state-space" and given:  # there is no rougher kernel to fall back on
        return Method(name, {"tolerance": 1e-10})
    if name != "variational":
        return Method(name, _OPTIONS.get(name, {}))
    unique_inputs = data.features.unique(dim=0)
    count = min(_INDUCING, len(unique_inputs), max(len(data) // 2, 1))
    return Method(name, {}, unique_inputs[torch.from_numpy(random.permutation(len(unique_inputs))[:count])])


def _suitable(data: Data, kernel: Kernel) -> str:
    rows, width = data.x.shape
    if rows > sizes.AUTO_STATE_SPACE_ROWS and _unmet_requirement("state-space", data, kernel) is None:
        return "state-space"
    if rows <= sizes.AUTO_DENSE_ROWS:
        return "dense"
    return (
        "vecchia"
        if width <= sizes.AUTO_VECCHIA_COLUMNS and _unmet_requirement("vecchia", data, kernel) is None
        else "variational"
    )


def _unmet_requirement(name: str, data: Data, kernel: Kernel) -> str | None:
    """What the method needs, if the table or the kernel lacks it."""
    parts = list(kernel.modules())
    if name == "state-space":
        if data.x.shape[1] > 1 or any(isinstance(part, CategoriesKernel) for part in parts):
            return "one input, a number or a date"
        if obstacle(kernel(data.features[:2])) is not None:
            return f"Matérn, RBF, periodic and constant kernels, not {as_text(kernel)}"
    if name == "vecchia" and not any(getattr(part, "has_lengthscale", False) for part in parts):
        return f"a kernel that depends on distance, not {as_text(kernel)}"
    return None
