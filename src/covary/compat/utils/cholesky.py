"""GPyTorch's name for the factorisation that adds jitter if it must."""

import torch
from torch import Tensor

from covary import linalg, settings

__all__ = ["psd_safe_cholesky"]


def psd_safe_cholesky(
    A: Tensor, upper: bool = False, out: Tensor | None = None, jitter: float | None = None, max_tries: int | None = None
) -> Tensor:
    """The Cholesky factor of ``A + jitter * I``, where jitter is added only if the factorization fails without it.

    Args:
        A: Symmetric matrices ``[..., n, n]``.
        upper: Whether to return ``L^T`` in place of L.
        out: A tensor to write the result into.
        jitter: The first amount to try. By default, as `settings.cholesky_jitter` says.
        max_tries: How many amounts to try, each ten times the last. By default, `settings.cholesky_max_tries`.

    Returns:
        The triangular factor ``[..., n, n]``.

    Raises:
        NotPSDError: If the largest amount fails too.
    """
    tries = settings.cholesky_max_tries.value() if max_tries is None else max_tries
    with settings.cholesky_jitter(jitter, jitter, jitter), settings.cholesky_max_tries(tries):
        factor = linalg.cholesky(A.to_dense())
    factor = factor.mT if upper else factor
    return factor if out is None else torch.mul(factor, 1, out=out)
