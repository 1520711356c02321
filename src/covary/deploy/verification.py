"""Comparing an exported file with the float64 model, at points that it was not captured on."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from covary._posterior.pairing import FORWARD_ERRORS, outside
from covary._tensors import as_points
from covary.errors import ExportError

SIZES = (1, 7, 300)
DEFAULT_TOLERANCE = {torch.float32: 1e-3, torch.float64: 1e-6}


class Reference:
    """Test points like the data and laid out like the examples, with the float64 model's outputs there."""

    def __init__(
        self,
        predictor: Callable[..., Any],
        examples: Sequence[Tensor],
        data: Sequence[Tensor] | None,
        targets: Tensor | None,
    ) -> None:
        self.examples = examples
        self.rows = [_with_batch_of(x, as_points(like)) for x, like in zip(data or examples, examples, strict=True)]
        # A forward may rightly fail beyond its data, as a logarithm does, or between whole numbers.
        for self.daring in (2, 1, 0):
            with suppress(*(FORWARD_ERRORS if self.daring else ())):
                self.expected = [_outputs(predictor, self.points(size, torch.float64)) for size in SIZES]
                break
        values = self.expected[-1][0] if targets is None else targets.detach().cpu().double()
        # The points are on the dimension that grew with their number. After it come the tasks, if there are any.
        dim = -1 if self.expected[0][0].shape[-1] != self.expected[1][0].shape[-1] else -2
        level = values.nanmean(dim, keepdim=True)
        spread = (values - level).square().nanmean(dim, keepdim=True).sqrt()
        self.spread = spread.where(spread > 1e-6 * level.abs(), level.abs().clamp_min(1).nan_to_num(1))

    def points(self, count: int, dtype: torch.dtype) -> tuple[Tensor, ...]:
        """Some of the rows, some near and between them, and two beyond. They are the same for the same count."""
        generator = torch.Generator().manual_seed(count)
        first, second = torch.randint(self.rows[0].shape[-2], (2, count), generator=generator, device="cpu")
        reach = torch.tensor([0.37, 0.01, 0], dtype=torch.float64, device="cpu").repeat(count)[:count, None]
        points = []
        for x, like in zip(self.rows, self.examples, strict=True):
            here, there = x.cpu()[..., first, :], x.cpu()[..., second, :]
            if self.daring and x.dtype != torch.bool:
                step = reach * (there - here)
                # Drawn in the data's own precision: a narrower file answers for what it rounds off its inputs.
                here = here + torch.where((x == x.round()).all(-2, keepdim=True).cpu(), step.round(), step).to(x.dtype)
            if self.daring == 2 and count == SIZES[-1]:
                here[..., -2:, :] = outside(x, ranges=1, spare_whole=False).cpu()
            here = here.to(x.device, dtype if like.is_floating_point() else like.dtype)
            points.append(here.squeeze(-1) if like.dim() == 1 else here)
        return tuple(points)

    def errors(self, run: Callable[..., Any], dtype: torch.dtype, tolerance: float) -> list[float]:
        """The largest error in the mean, and in the variance if there is one. Raises if either is too large.

        The mean is measured against the spread of the targets, and the variance mostly against itself.
        """
        found = [_outputs(run, self.points(size, dtype)) for size in SIZES]
        errors = []
        for position, name in enumerate(("mean", "variance")[: len(found[0])]):
            largest, share = 0.0, 0.0
            for outputs, expected in zip(found, self.expected, strict=True):
                got, want = outputs[position].double(), expected[position]
                error = (got - want).abs() if got.shape == want.shape else torch.full_like(want, torch.inf)
                error = error.nan_to_num(torch.inf, torch.inf)
                scale = self.spread if name == "mean" else 10 * want + 0.02 * self.spread.square()
                allowed = tolerance * scale + 4 * torch.finfo(dtype).eps * want.abs()
                largest, share = max(largest, error.max().item()), max(share, (error / allowed).max().item())
            if share > 1:
                raise ExportError(
                    f"The exported {name} is off by {largest:.1e}, {share:.1f} times what tolerance={tolerance:g} "
                    f"allows. Nothing was written.\n{_REMEDIES[dtype]}"
                )
            errors.append(largest)
        return errors


_REMEDIES = {
    torch.float32: "float32 is too inexact for this model: export with dtype=torch.float64.",
    torch.float64: "The model's forward may branch on its inputs' values or sizes, or its noise may be too small.",
}


def _with_batch_of(x: Tensor, like: Tensor) -> Tensor:
    x = as_points(x).detach()
    if x.shape[:-2] != like.shape[:-2]:
        x = x.reshape(-1, *x.shape[-2:])[0].expand(*like.shape[:-2], -1, -1)
    return x


def _outputs(function: Callable[..., Any], inputs: Sequence[Tensor]) -> list[Tensor]:
    with torch.no_grad():
        result = function(*inputs)
    return [output.cpu() for output in ([result] if isinstance(result, Tensor) else result)]
