"""Additive kernels with interactions, from one matrix for each feature."""

from typing import Any

from torch import Tensor

from covary.kernels.structure import _elementary_symmetric

__all__ = ["sum_interaction_terms"]


def sum_interaction_terms(covars: Any, max_degree: int | None = None, dim: int = -3) -> Tensor:
    r"""An additive kernel's matrix, with interactions between up to D features (Duvenaud et al. 2011).

    $$\sum_{r=1}^{D} \; \sum_{i_1 < \dots < i_r} K_{i_1} \odot \dots \odot K_{i_r}$$

    Args:
        covars: One matrix for each feature, ``[..., d, n, m]``, a tensor or lazy.
        max_degree: D. By default, d.
        dim: The batch dimension that holds the d matrices.

    Returns:
        A tensor ``[..., n, m]``.
    """
    each = covars.to_dense()
    if dim % each.dim() >= each.dim() - 2:
        raise ValueError(f"dim must be a batch dimension of the shape {tuple(each.shape)}, not {dim}.")
    if max_degree is not None and max_degree < 1:
        raise ValueError(f"max_degree must be at least 1, not {max_degree}.")
    return _elementary_symmetric(int(max_degree or each.shape[dim]), each.movedim(dim, -3)).sum(-3)
