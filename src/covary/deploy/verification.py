"""Comparing a file or a predictor with the model, at points that it was not captured on."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from covary._runtime.tensors import as_points
from covary.deploy.probing import probe_points
from covary.errors import ExportError
from covary.posterior.pairing import FORWARD_ERRORS

SIZES = (1, 7, 300)
_LEADING = {1: 3, 7: 2, 300: 1}  # the size of any free batch dimension beside each
DEFAULT_TOLERANCE = {torch.float32: 1e-3, torch.float64: 1e-6}
# A forward may rightly fail beyond its data, as a logarithm does, or between whole numbers.
_PLACES = ({"on", "between", "beyond"}, {"on", "between"}, {"on"})


class Inexact(ExportError):
    """An output misses its tolerance."""

    name: str
    size: float


class Probes:
    """Test points like the data and laid out like the examples, with a predictor's outputs there.

    The first ``free`` dimensions of the examples may have any size. If ``free`` is None, the points are on the first
    dimension, and all the others belong to one point, as an image's do.
    """

    def __init__(
        self,
        predictor: Callable[..., Any],
        examples: Sequence[Tensor],
        data: Sequence[Tensor] | None,
        free: int | None,
        dtype: torch.dtype,
    ) -> None:
        self.examples, self.free, self.dtype = examples, free, dtype
        if free is None:
            pairs = zip(examples, data or examples, strict=True)
            self.rows = [x.detach().flatten(1).to(own.dtype) for x, own in pairs]
        else:
            pairs = zip(data or examples, examples, strict=True)
            self.rows = [_with_batch(x, as_points(like).shape[free:-2]) for x, like in pairs]
        for places in _PLACES:
            self.places = places
            try:
                self.expected = [_outputs(predictor, self.points(size, self.dtype)) for size in SIZES]
                return
            except FORWARD_ERRORS:
                if places is _PLACES[-1]:
                    raise

    def points(self, count: int, dtype: torch.dtype) -> tuple[Tensor, ...]:
        """Inputs with ``count`` points in each batch. They are the same for the same count."""
        leading = [_LEADING.get(count, 11 + 2 * i) for i in range(self.free or 0)]
        places = self.places if count == SIZES[-1] else self.places - {"beyond"}
        # Drawn in the data's own precision: a narrower file answers for what it rounds off its inputs.
        drawn = probe_points(self.rows, count * math.prod(leading), places, spare_whole=False, seed=count)
        points = []
        for here, like in zip(drawn, self.examples, strict=True):
            here = here.to(dtype if like.is_floating_point() else like.dtype)
            here = here.unflatten(-2, (-1, count)).movedim(-3, 0)
            tail = like.shape[1:] if self.free is None or like.dim() == 1 else here.shape[-1:]
            points.append(here.reshape(*leading, *here.shape[1:-1], *tail).contiguous())
        return tuple(points)


class Reference(Probes):
    """`Probes` whose outputs are the expected ones, against which a file or a pipeline is measured."""

    def __init__(
        self,
        predictor: Callable[..., Any],
        examples: Sequence[Tensor],
        data: Sequence[Tensor] | None,
        free: int | None,
        gradients: bool,
        dtype: torch.dtype,
    ) -> None:
        super().__init__(predictor, examples, data, free, dtype)
        # At a kink, rounding decides which side's slope a file gives, and either is right.
        kinked = gradients and "between" in self.places
        self.jumps = [self._jumps(predictor, size) if kinked else None for size in SIZES]

    def _jumps(self, predictor: Callable[..., Any], size: int) -> list[Tensor]:
        """How much each output changes across a tiny step in the first input."""
        x, *others = self.points(size, self.dtype)
        nudge = 1e-6 * x.abs() * (x != x.round())
        above, below = (_outputs(predictor, [x + step, *others]) for step in (nudge, -nudge))
        return [(a - b).abs() for a, b in zip(above, below, strict=True)]

    def errors(
        self,
        run: Callable[..., Any],
        names: Sequence[str],
        targets: Tensor | None,
        dtype: torch.dtype,
        tolerance: float,
    ) -> dict[str, float]:
        """The largest absolute error in each output. Raises `Inexact` if one misses the tolerance.

        Args:
            run: The file or pipeline to measure.
            names: Its outputs, in order.
            targets: The training targets, which give the scale. If None, the predicted means give it.
            dtype: That of the inputs for ``run``.
            tolerance: As for `export`.
        """
        found, std = [_outputs(run, self.points(size, dtype)) for size in SIZES], self._target_std(targets)
        errors = {}
        for position, name in enumerate(names):
            largest, share = 0.0, 0.0
            for outputs, expected, jumps in zip(found, self.expected, self.jumps, strict=True):
                got, want = outputs[position].double(), expected[position]
                error = (got - want).abs() if got.shape == want.shape else torch.full_like(want, torch.inf)
                error = error.nan_to_num(torch.inf, torch.inf)
                scale = self._scale(name, want, self.expected[-1][position], std)
                allowed = tolerance * scale + 4 * torch.finfo(dtype).eps * want.abs()
                if jumps is not None and name.endswith("gradient"):
                    error = error.masked_fill((jumps[position] > allowed) & (error <= jumps[position] + allowed), 0)
                largest, share = max(largest, error.max().item()), max(share, (error / allowed).max().item())
            if share > 1:
                refusal = Inexact(
                    f"The exported {name} is off by {largest:.1e}, {share:.1f} times what tolerance={tolerance:g} "
                    f"allows. Nothing was written.\n{_REMEDIES[dtype]}"
                )
                refusal.name, refusal.size = name, largest
                raise refusal
            errors[name] = largest
        return errors

    def _target_std(self, targets: Tensor | None) -> Tensor:
        """The standard deviation of the targets, or else of the predicted means. Constant ones give their size."""
        values = self.expected[-1][0] if targets is None else targets.detach().cpu().double()
        # The points are on the dimension that grew with their number. After it come the tasks, if there are any.
        dim = -1 if self.expected[0][0].shape[-1] != self.expected[1][0].shape[-1] else -2
        level = values.nanmean(dim, keepdim=True)
        std = (values - level).square().nanmean(dim, keepdim=True).sqrt()
        return std.where(std > 1e-6 * level.abs(), level.abs().clamp_min(1).nan_to_num(1))

    def _scale(self, name: str, want: Tensor, at_most_points: Tensor, std: Tensor) -> Tensor:
        """The scale of an error: the targets' standard deviation for the mean, and mostly the output for the rest."""
        name = name.replace("paths", "mean")
        if name in ("mean", "variance"):
            return std if name == "mean" else 10 * want + 0.02 * std.square()
        if name == "quantiles":
            return 10 * (std.max() + want - want.amin(-1, keepdim=True))
        if name == "probabilities":
            return torch.ones_like(want)
        if name == "covariance":
            deviations = want.diagonal(dim1=-2, dim2=-1).abs().sqrt()
            return 10 * deviations.unsqueeze(-1) * deviations.unsqueeze(-2) + 0.02 * std.max().square()
        extent = (self.rows[0].amax(-2) - self.rows[0].amin(-2)).max().item() or 1
        return 10 * at_most_points.abs().max() + std.max() ** (1 if name == "mean_gradient" else 2) / extent


_REMEDIES = {
    torch.float32: "float32 is too inexact for this model: export with dtype=torch.float64.",
    torch.float64: "The model's forward may branch on its inputs' values or sizes, or its noise may be too small. "
    "len(x) fixes the number of rows: write x.shape[0], or pass rows=.",
}


def _with_batch(x: Tensor, batch: torch.Size) -> Tensor:
    x = as_points(x).detach()
    return x if x.shape[:-2] == batch else x.reshape(-1, *x.shape[-2:])[0].expand(*batch, -1, -1)


def _outputs(function: Callable[..., Any], inputs: Sequence[Tensor]) -> list[Tensor]:
    with torch.no_grad():
        result = function(*inputs)
    return [output.cpu() for output in ([result] if isinstance(result, Tensor) else result)]
