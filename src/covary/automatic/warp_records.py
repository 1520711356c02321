"""Warps as plain JSON, with each parameter on its natural scale. Model files store these names."""

import math
from typing import Any, NamedTuple

import torch

from covary import warps
from covary.constraints import GreaterThan


class _Kind(NamedTuple):
    """A warp's class, the names of its constructor's numbers, and the names of its learned parameters."""

    type: Any
    constants: tuple[str, ...]
    learned: tuple[str, ...] = ()


_KINDS = {
    "log": _Kind(warps.Log, ("shift",)),
    "logit": _Kind(warps.Logit, ("lower", "upper")),
    "arcsinh": _Kind(warps.Arcsinh, ("scale",)),
    "box_cox": _Kind(warps.BoxCox, ("shift", "scale"), ("power",)),
    "sinh_arcsinh": _Kind(warps.SinhArcsinh, ("center", "scale"), ("skew", "tail")),
}
_NAMES = {kind.type: name for name, kind in _KINDS.items()}


def warp_to_record(warp: warps.Warp) -> dict[str, Any]:
    """A warp as a JSON object."""
    kind = _KINDS[name := _NAMES[type(warp)]]
    return {"type": name} | {each: float(getattr(warp, each)) for each in (*kind.constants, *kind.learned)}


def warp_from_record(record: dict[str, Any]) -> warps.Warp:
    """The warp that `warp_to_record` described. Its constraints have no transform, so no value is rounded."""
    kind = _KINDS[record["type"]]
    warp = kind.type(**{name: torch.tensor(record[name], dtype=torch.float64) for name in kind.constants}).double()
    for name in kind.learned:
        warp.register_constraint(f"raw_{name}", GreaterThan(-math.inf, transform=None))
        setattr(warp, name, torch.tensor(record[name], dtype=torch.float64))
    return warp
