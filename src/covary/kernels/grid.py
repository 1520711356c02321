"""Kernels that are products over the features, on a grid or interpolated from one."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from covary._runtime.capture import capturing, in_fake_mode, uncaptured, unwrapped
from covary._runtime.checks import require_finite, require_one_device
from covary._runtime.speculation import without_guessing
from covary._runtime.tensors import arange_like, cast, feature_count, has_float64, widest_dtype
from covary.covariance import Covariance, as_covariance
from covary.covariance.grids import FullGrid, Interpolated, moved_grids
from covary.errors import OutOfBoundsError, ShapeError
from covary.kernels.base import Kernel, features_as_batch

Bounds = Sequence[tuple[float, float]]

_MAX_MARGIN = 2**20
_SPARE_NODES = 2048  # a frozen grid may always grow to this many nodes in all


def create_grid(
    grid_sizes: Sequence[int],
    grid_bounds: Bounds,
    extend: bool = True,
    device: Any = "cpu",
    dtype: torch.dtype = torch.float32,
) -> list[Tensor]:
    """Evenly spaced nodes for each axis, as a list of ``[m_d]``.

    Args:
        grid_sizes: The number of nodes on each axis.
        grid_bounds: ``(lower, upper)`` for each axis.
        extend: Whether the nodes reach about one cell beyond the bounds.
        device: That of the nodes.
        dtype: That of the nodes.
    """
    grid = []
    for size, (low, high) in zip(grid_sizes, grid_bounds, strict=True):
        margin = float(high - low) / (size - 2) if extend else 0.0
        grid.append(torch.linspace(float(low) - margin, float(high) + margin, size, device=device, dtype=dtype))
    return grid


def convert_legacy_grid(grid: Tensor) -> list[Tensor]:
    """The columns of ``grid [m, d]``, one for each axis."""
    return list(grid.unbind(-1))


def create_data_from_grid(grid: Sequence[Tensor] | Tensor) -> Tensor:
    """Every point of a grid, as ``[m_1 ... m_d, d]``. The first axis varies fastest."""
    axes = convert_legacy_grid(grid) if isinstance(grid, Tensor) else grid
    return torch.stack(torch.meshgrid(*axes[::-1], indexing="ij")[::-1], -1).reshape(-1, len(axes))


def checked_grid(sizes: Sequence[int], bounds: Bounds, least: int = 4) -> list[Tensor]:
    """A grid to interpolate from, in the default dtype."""
    if len(sizes) != len(bounds) or any(size != int(size) or size < least for size in sizes):
        raise ValueError(f"Expected a whole grid size of {least} or more for {len(bounds)} axes, but got {sizes}.")
    if not all(
        hasattr(pair, "__len__") and len(pair) == 2 and -math.inf < pair[0] < pair[1] < math.inf for pair in bounds
    ):
        raise ValueError(f"grid_bounds must hold a finite (lower, upper) for each axis, but is {bounds}.")
    return create_grid([int(size) for size in sizes], bounds, device=None, dtype=torch.get_default_dtype())


def spacing(grid: Sequence[Tensor], dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """The first node and the step of each axis, as ``[d]``."""
    first, last = (torch.stack([cast(axis, dtype)[end] for axis in grid]) for end in (0, -1))
    return first, torch.stack(
        [span / (feature_count(axis) - 1) for span, axis in zip((last - first).unbind(), grid, strict=True)]
    )


def _require_finite_inputs(x: Tensor) -> None:
    with without_guessing():  # they become indices
        require_finite({"The grid's input": x}, "Check the inputs, and whatever transforms them.")


def positions(x: Tensor, grid: Sequence[Tensor]) -> Tensor:
    """``x [..., n, d]`` in cells from the first node."""
    if not capturing():
        require_one_device({"the inputs": x, "the grid": grid[0]})
        if x.shape[-1] != len(grid):
            raise ShapeError(f"The grid has {len(grid)} dimension(s), but the inputs have shape {tuple(x.shape)}.")
        _require_finite_inputs(x)
    # Whole numbers may be timestamps, whose digits float32 does not have.
    dtype = widest_dtype(x.dtype, grid[0].dtype) if x.is_floating_point() else _exact_dtype(x)
    first, step = spacing(grid, dtype)
    return (cast(x, dtype).reshape(*x.shape[:-1], len(grid)) - first) / step


def within(position: Tensor, grid: Sequence[Tensor]) -> Tensor:
    """The positions, which must lie on the grid. A graph cannot raise, so there it gives NaN."""
    outside = _outside(position, [feature_count(axis) for axis in grid], [2**-10] * len(grid))
    if capturing():
        return position.masked_fill(outside, torch.nan)
    if unwrapped(outside).any():
        axis = int(unwrapped(outside).nonzero()[0, -1])
        first, step = (float(part[axis]) for part in spacing(grid, position.dtype))
        found = first + step * float(unwrapped(position).detach()[unwrapped(outside)][0])
        raise OutOfBoundsError(
            f"Received data that was out of bounds for the grid: feature {axis} is {found:.6g}, and the grid covers "
            f"{first:.6g} to {first + step * (len(grid[axis]) - 1):.6g}.\n"
            "Give grid_bounds that cover every point, or use utils.grid.ScaleToBounds."
        )
    return position


def _outside(position: Tensor, sizes: Sequence[int], leeway: Sequence[float]) -> Tensor:
    """Whether each coordinate is more than its axis's ``leeway``, in cells, beyond the grid."""
    axes = zip(position.unbind(-1), sizes, leeway, strict=True)
    return torch.stack([(side < -cells) | (side > size - 1 + cells) for side, size, cells in axes], -1)


def _exact_dtype(like: Tensor) -> torch.dtype:
    return torch.float64 if has_float64(like.device) else torch.float32


class GridKernel(Kernel):
    """``k = prod_d base_kernel(x_d, x'_d)``, which is a Kronecker product at the points ``full_grid``.

    Args:
        base_kernel: A stationary kernel. Put ``ScaleKernel`` outside, or its scale counts once for each feature.
        grid: The nodes of each axis, at any spacing: a list of ``[m_d]``, or ``[m, d]``.
        interpolation_mode: Whether to do without the buffer ``full_grid``.
        active_dims: The columns of the input that the kernel sees.
    """

    is_stationary = True
    _covary_lazy_forward = True
    full_grid: Tensor

    def __init__(
        self,
        base_kernel: Kernel,
        grid: Sequence[Tensor] | Tensor,
        interpolation_mode: bool | None = False,
        active_dims: Sequence[int] | None = None,
    ) -> None:
        if not base_kernel.is_stationary:
            raise RuntimeError(f"A grid needs a stationary base_kernel, which {type(base_kernel).__name__} is not.")
        super().__init__(active_dims=active_dims)
        self.base_kernel, self.interpolation_mode = base_kernel, interpolation_mode
        self.num_dims = grid.shape[-1] if isinstance(grid, Tensor) else len(grid)
        self.update_grid(grid)

    @property
    def grid(self) -> list[Tensor]:
        """The nodes ``[m_d]`` of each axis."""
        return [getattr(self, f"grid_{axis}") for axis in range(self.num_dims)]

    @property
    def is_ragged(self) -> bool:
        """Whether the axes differ in their numbers of nodes."""
        return len({len(axis) for axis in self.grid}) > 1

    def register_buffer_list(self, base_name: str, tensors: Sequence[Tensor]) -> None:
        """Register ``tensors`` as the buffers ``<base_name>_0``, ``<base_name>_1`` and so on."""
        for i, tensor in enumerate(tensors):
            self.register_buffer(f"{base_name}_{i}", tensor)

    def update_grid(self, grid: Sequence[Tensor] | Tensor) -> GridKernel:
        """Replace the nodes with a copy of ``grid``, which has as many axes, and return the kernel."""
        axes = convert_legacy_grid(grid) if isinstance(grid, Tensor) else grid
        if len(axes) != self.num_dims or any(axis.dim() != 1 for axis in axes):
            raise ShapeError(f"Expected {self.num_dims} flat axes, but got {[tuple(axis.shape) for axis in axes]}.")
        self.register_buffer_list("grid", [axis.detach().clone() for axis in axes])
        if not self.interpolation_mode:
            self.register_buffer("full_grid", create_data_from_grid(self.grid))
        return self

    def num_outputs_per_input(self, x1: Tensor, x2: Tensor) -> Any:
        return self.base_kernel.num_outputs_per_input(x1, x2)

    def build_covariance(self, left: Tensor, right: Tensor | None, params: dict[str, Any]) -> Covariance:
        if params.get("last_dim_is_batch") or self.num_dims == 1:
            return as_covariance(self.base_kernel(left, right, **params))
        each = as_covariance(self.base_kernel(left, right, **params, last_dim_is_batch=True))
        if right is None and not capturing() and _is_full_grid(self, left):
            return FullGrid(each, [len(axis) for axis in self.grid])
        return each.prod(-3)


class GridInterpolationKernel(GridKernel):
    """``K = W Kuu W^T``: structured kernel interpolation (Wilson and Nickisch 2015), with cubic weights W.

    Kuu is the `GridKernel` of evenly spaced nodes.

    Args:
        base_kernel: A stationary kernel. Put ``ScaleKernel`` outside, or its scale counts once for each feature.
        grid_size: The number of nodes on every axis, or on each.
        num_dims: The number of features, needed if there are no bounds.
        grid_bounds: ``(lower, upper)`` for each feature. Without them, the grid is fitted to the training points.
        active_dims: The columns of the input that the kernel sees.

    Examples:
        >>> import torch
        >>> from covary.kernels import GridInterpolationKernel, RBFKernel
        >>> kernel, x = GridInterpolationKernel(RBFKernel(), 50, grid_bounds=[(0, 1)]), torch.rand(8, 1)
        >>> torch.allclose(kernel(x).to_dense(), kernel.base_kernel(x).to_dense(), atol=1e-3)
        True
    """

    has_initialized_grid: Tensor

    def __init__(
        self,
        base_kernel: Kernel,
        grid_size: int | Sequence[int],
        num_dims: int | None = None,
        grid_bounds: Bounds | None = None,
        active_dims: Sequence[int] | None = None,
    ) -> None:
        dynamic = grid_bounds is None
        if grid_bounds is None:
            if num_dims is None:
                raise RuntimeError("GridInterpolationKernel needs num_dims or grid_bounds, to know how many axes.")
            grid_bounds = ((-1.0, 1.0),) * num_dims
        if num_dims not in (None, len(grid_bounds)):
            raise RuntimeError(f"num_dims is {num_dims}, but grid_bounds has {len(grid_bounds)} entries.")
        sizes = list(grid_size) if isinstance(grid_size, Sequence) else [grid_size] * len(grid_bounds)
        super().__init__(base_kernel, checked_grid(sizes, grid_bounds, 4 + dynamic), True, active_dims)
        self.grid_is_dynamic, self.grid_bounds = dynamic, grid_bounds
        self.register_buffer("has_initialized_grid", torch.tensor(not dynamic))
        # Of the points that a dynamic grid was last laid over.
        self._covary_data_range: list[tuple[float, float]] | None = None
        self._covary_frozen = False

    @property
    def grid_sizes(self) -> list[int]:
        """The number of nodes on each axis."""
        return [len(axis) for axis in self.grid]

    def _covary_freeze(self) -> None:
        super()._covary_freeze()
        self._covary_frozen = True

    def build_covariance(self, left: Tensor, right: Tensor | None, params: dict[str, Any]) -> Covariance:
        params = dict(params)
        split, sides = params.pop("last_dim_is_batch", False), [left] if right is None else [left, right]
        if split and self.num_dims != 1:
            raise ShapeError(f"To be applied to each feature alone, the grid needs num_dims=1, not {self.num_dims}.")
        sides = [features_as_batch(side) for side in sides] if split else sides
        # The base kernel only ever sees lags, which would hide the data's scale from `fit`.
        if self._covary_watcher is not None:
            self.base_kernel(sides[0].flatten(0, -2), diag=True, **params)
        if self.grid_is_dynamic and not in_fake_mode():
            self._covary_fit_grid(sides)
        grid, result = self.grid, widest_dtype(self.base_kernel.dtype, *[side.dtype for side in sides])
        sides, sizes = [positions(side, grid) for side in sides], [feature_count(axis) for axis in grid]
        margins = spare = _frozen_margins(sizes) if self.grid_is_dynamic and self._covary_frozen else [0] * len(sizes)
        if not self.grid_is_dynamic:
            sides = [within(side, grid) for side in sides]
        elif capturing():  # cubic weights need a node beyond the point
            sides = [x.masked_fill(_outside(x, sizes, [cells - 1 for cells in margins]), torch.nan) for x in sides]
        else:
            margins = _margins_covering(sides, sizes, spare)
        sizes = [size + 2 * cells for size, cells in zip(sizes, margins, strict=True)]
        rows = [row.unsqueeze(-3) if split else row for row in self._covary_first_rows(sizes, params)]
        other = None if right is None else sides[1]
        return Interpolated(sides[0], other, *rows, result=result, margins=margins, continued=margins != spare)

    def _covary_fit_grid(self, sides: Sequence[Tensor]) -> None:
        """Fit a dynamic grid's bounds to the points, if they are training points or the first that the kernel sees."""
        moved = moved_grids.get()
        if self._covary_data_range is not None and (capturing() or (moved is None and not self.training)):
            return
        with uncaptured(), torch.inference_mode(False):
            x = torch.cat([side.detach().flatten(0, -2) for side in sides])
            if not x.numel() or x.shape[-1] != self.num_dims:
                return
            _require_finite_inputs(x)
            ends = list(zip(*(unwrapped(end).cpu().tolist() for end in x.aminmax(dim=0)), strict=True))
            if moved is not None and id(self) in moved and self._covary_data_range is not None:
                ends = [(min(*a, *b), max(*a, *b)) for a, b in zip(ends, self._covary_data_range, strict=True)]
            # GPyTorch's margin, which keeps the points two cells from the bounds.
            pads = [2.01 * (high - low or 1) / (m - 4.02) for (low, high), m in zip(ends, self.grid_sizes, strict=True)]
            self._covary_data_range, old = ends, self.grid
            self.grid_bounds = tuple((low - pad, high + pad) for (low, high), pad in zip(ends, pads, strict=True))
            dtype = widest_dtype(x.dtype, old[0].dtype) if x.is_floating_point() else _exact_dtype(x)
            self.update_grid(create_grid(self.grid_sizes, self.grid_bounds, device=old[0].device, dtype=dtype))
            if moved is not None:
                same = all(bool((before == now).all()) for before, now in zip(old, self.grid, strict=True))
                moved[id(self)] = moved.get(id(self), False) or not same

    def _covary_first_rows(self, sizes: Sequence[int], params: dict[str, Any]) -> list[Tensor]:
        """The covariance ``[..., 1, m]`` of each axis's first node with all its nodes."""
        step = spacing(self.grid, _exact_dtype(self.grid[0]))[1]
        lags = arange_like(step.new_ones(max(sizes))).to(step.dtype).unsqueeze(-1) * step
        if self.num_dims == 1:
            return [self.base_kernel(lags[:1], lags, **params).to_dense()]
        each = self.base_kernel(lags[:1], lags, **params, last_dim_is_batch=True).to_dense()
        return [each[..., axis, :, :size] for axis, size in enumerate(sizes)]


def _frozen_margins(sizes: Sequence[int]) -> list[int]:
    """The extra nodes at each end of a frozen grid, since a graph cannot add any: up to the grid's own length."""
    growth = max(_SPARE_NODES / math.prod(sizes), 1.5) ** (1 / len(sizes))
    return [int(size * (min(growth, 3) - 1) / 2) for size in sizes]


def _margins_covering(sides: Sequence[Tensor], sizes: list[int], least: list[int]) -> list[int]:
    """How many extra nodes each axis needs at each end to cover these positions, and at least ``least``."""
    found = torch.cat([side.detach().flatten(0, -2) for side in sides])
    if not found.numel():
        return least
    low, high = (unwrapped(end).reshape(-1, len(sizes)).cpu() for end in found.aminmax(dim=0))
    axes = zip(low.amin(0).tolist(), high.amax(0).tolist(), sizes, least, strict=True)
    margins = [max(math.ceil(1 - first), math.ceil(last + 2 - size), cells) for first, last, size, cells in axes]
    if max(margins) > _MAX_MARGIN:
        raise OutOfBoundsError(
            f"A point lies {max(margins)} cells beyond the grid that was laid over the training points.\n"
            "Check its units, or give grid_bounds that cover every point."
        )
    return margins


def _is_full_grid(kernel: GridKernel, x: Tensor) -> bool:
    """Whether ``x`` is every point of the grid, in order, so that the Kronecker form applies."""
    # Points share each factor's entries, so the factors cannot give each point its own gradient.
    if x.requires_grad or x.shape[-2:] != (math.prod(map(len, kernel.grid)), kernel.num_dims):
        return False
    return bool(unwrapped(x == create_data_from_grid(kernel.grid).to(x)).all())
