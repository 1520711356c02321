"""Cubic interpolation from a grid, as a sparse matrix W of indices and values, both ``[..., n, k]``."""

from collections.abc import Sequence

from torch import Tensor

from covary._runtime.tensors import as_points, feature_count
from covary.covariance.interpolation import grid_weights, sparse_matmul, sparse_transposed_matmul, stencil
from covary.kernels.grid import convert_legacy_grid, positions, within

__all__ = ["Interpolation", "left_interp", "left_t_interp"]


class Interpolation:
    """Cubic convolution (Keys 1981). In the outermost cells of an axis the nearest node takes all the weight."""

    def interpolate(
        self,
        x_grid: Sequence[Tensor] | Tensor,
        x_target: Tensor,
        interp_points: Sequence[int] = range(-2, 2),
        eps: float = 1e-10,
    ) -> tuple[Tensor, Tensor]:
        """The sparse matrix W that interpolates from a grid to points.

        Args:
            x_grid: d evenly spaced axes, or a tensor with one in each column.
            x_target: The points ``[..., n, d]``, inside the grid.
            interp_points: The offsets of the nodes that are used. Only the default is supported.
            eps: Unused.

        Returns:
            Indices into the flattened grid, whose last axis varies fastest, and weights. Both are ``[..., n, 4^d]``.
        """
        grid = convert_legacy_grid(x_grid) if isinstance(x_grid, Tensor) else x_grid
        sizes = [feature_count(axis) for axis in grid]
        if list(interp_points) != [-2, -1, 0, 1] or min(sizes) < 4:
            raise ValueError("Cubic weights need four nodes or more on each axis, and interp_points=range(-2, 2).")
        position = within(positions(as_points(x_target), grid), grid)
        return grid_weights(list(map(stencil, position.unbind(-1), sizes)), sizes)


def left_interp(interp_indices: Tensor, interp_values: Tensor, rhs: Tensor) -> Tensor:
    """``W R``: interpolate values from M grid nodes to n points.

    Args:
        interp_indices: The columns of W's nonzero entries, ``[..., n, k]``.
        interp_values: Those entries, ``[..., n, k]``.
        rhs: ``R [M]`` or ``[..., M, c]``.

    Returns:
        ``[..., n]`` or ``[..., n, c]``.
    """
    result = sparse_matmul(interp_indices, interp_values, as_points(rhs))
    return result.squeeze(-1) if rhs.dim() == 1 else result


def left_t_interp(interp_indices: Tensor, interp_values: Tensor, rhs: Tensor, output_dim: int) -> Tensor:
    """``W^T R``: spread values from n points over M grid nodes.

    Args:
        interp_indices: The columns of W's nonzero entries, ``[..., n, k]``.
        interp_values: Those entries, ``[..., n, k]``.
        rhs: ``R [n]`` or ``[..., n, c]``.
        output_dim: M.

    Returns:
        ``[..., M]`` or ``[..., M, c]``.
    """
    result = sparse_transposed_matmul(interp_indices, interp_values, as_points(rhs), output_dim)
    return result.squeeze(-1) if rhs.dim() == 1 else result
