"""The solver that suits a table's size, its number of columns and a kernel."""

import math
from typing import Any, NamedTuple

import numpy as np
import torch

from covary._runtime import sizes
from covary._runtime.memory import available_bytes
from covary.automatic.kernel_text import as_text
from covary.automatic.models import CategoriesKernel, Data, Method
from covary.kernels import Kernel, PeriodicKernel, ScaleKernel
from covary.solvers.state_space.system import System
from covary.solvers.state_space.terms import Series, obstacle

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


class Plan(NamedTuple):
    """A method, how many of a table's rows it has the memory for, and the bytes that it takes for those."""

    method: Method
    rows: int
    bytes: float


def series_method(name: str, data: Data, kernel: Kernel, noise: float, random: np.random.RandomState) -> Plan:
    """`method_for` a fitted sum of trends and seasons, whose state may be too large to store for every row.

    Its other choice, Vecchia's neighbors, would not reach back a season.
    """
    method, count = method_for(name, data, kernel, False, random), len(data)
    if method.name != "state-space":
        return Plan(method, count, 8 * count**2 if method.name == "dense" else math.inf)
    # Harmonics that are left out add to the predicted variance, so they must be small beside the noise.
    scaled = [part for part in kernel.modules() if isinstance(part, ScaleKernel)]
    seasonal = sum(s.outputscale.item() for s in scaled if any(isinstance(p, PeriodicKernel) for p in s.modules()))
    noise = noise if data.noise is None else data.noise.min().item()
    tolerance = max(1e-3 * noise / (noise + seasonal), 1e-10)
    state = System.of(Series.of(kernel(data.rows(torch.arange(2)).features), tolerance).terms).layout.size
    if name == "auto" and count <= min(state**2, sizes.AUTO_SERIES_DENSE_ROWS):
        return Plan(Method("dense", {}), count, 8 * count**2)
    each = 8 * (2 * state**2 + 3 * state + 1)
    rows = int(min(count, min(sizes.AUTO_SERIES_BYTES, available_bytes(data.x.device) / 2) // each))
    return Plan(Method("state-space", {"tolerance": tolerance}), rows, rows * each)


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
