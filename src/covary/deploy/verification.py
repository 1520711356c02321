"""Comparing an exported file with the float64 model, at points that it was not captured on."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

SIZES = (1, 7, 300)
DEFAULT_TOLERANCE = {torch.float32: 1e-3, torch.float64: 1e-6}


def sample_points(rows: Sequence[Tensor], count: int, seed: int) -> list[Tensor]:
    """Test points like the given ``[..., n, d]`` ones: some of those, some near them, some between and beyond."""
    generator = torch.Generator().manual_seed(seed)
    first, second = torch.randint(rows[0].shape[-2], (2, count), generator=generator, device="cpu")
    reach = torch.tensor([0.37, 0.01, 0, -0.1], device="cpu").repeat(count)[:count, None]
    points = []
    for x in rows:
        here, there = x.detach().cpu()[..., first, :], x.detach().cpu()[..., second, :]
        if x.is_floating_point():
            # Whole-numbered columns may be used as indices.
            whole = (x == x.round()).all(-2, keepdim=True).cpu()
            here = torch.where(whole, here, here + reach * (there - here))
        points.append(here.to(x.device))
    return points


class Discrepancy(NamedTuple):
    """The largest absolute error in one output, and the largest share of its allowance that an error took."""

    error: float = 0.0
    share: float = 0.0


def compare(found: Sequence[Tensor], expected: Sequence[Tensor], spread: Tensor, tolerance: float) -> list[Discrepancy]:
    """Measure the mean against the spread of the targets, and the variance mostly against itself."""
    result = []
    for is_variance, (got, want) in enumerate(zip(found, expected, strict=True)):
        rounding = 4 * torch.finfo(got.dtype).eps * want.abs()
        allowed = rounding + tolerance * (10 * want + 0.02 * spread.square() if is_variance else spread)
        if got.shape != want.shape:
            result.append(Discrepancy(torch.inf, torch.inf))
            continue
        error = (got.double() - want).abs().nan_to_num(torch.inf, torch.inf)
        result.append(Discrepancy(error.max().item(), (error / allowed).max().item()))
    return result


def outputs_of(function: Callable[..., Any], inputs: Sequence[Tensor]) -> list[Tensor]:
    with torch.no_grad():
        result = function(*inputs)
    return [output.cpu() for output in ([result] if isinstance(result, Tensor) else result)]
