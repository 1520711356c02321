"""Taking apart a multitask covariance ``K ⊗ B + I ⊗ D`` and its residual."""

from __future__ import annotations

import torch
from torch import Tensor

from covary import linalg
from covary._runtime.tensors import to_float64
from covary.covariance import Covariance
from covary.covariance.structure import analyze, as_kronecker
from covary.covariance.tasks import Kronecker


def as_products(*nodes: Covariance) -> list[Kronecker]:
    """Test covariances as Kronecker products, for a conditional that can take nothing else. It raises otherwise."""
    found = [product for product in map(as_kronecker, nodes) if product is not None]
    if len(found) != len(nodes):
        raise RuntimeError("forward must build its covariance in the same way at training and at test points.")
    return found


def by_task(flat: Tensor, tasks: int) -> Tensor:
    """Interleaved ``[..., n t]`` as ``[..., n, t]``."""
    return flat.reshape(*flat.shape[:-1], -1, tasks)


def diagonalized(B: Tensor, noise_factor: Tensor) -> tuple[Tensor, Tensor]:
    """``u [..., t]`` and ``T [..., t, t]`` with ``T^T B T = diag(u)`` and ``T^T D T = I``, given ``chol(D)``."""
    whitener = linalg.invert_lower(noise_factor)
    u, U = torch.linalg.eigh(whitener @ B @ whitener.mT)
    return u, whitener.mT @ U


def task_factors(covariance: Covariance, residual: Tensor) -> tuple[Covariance, Tensor, Tensor, Tensor]:
    """The lazy ``K [..., n, n]``; then in float64 B and ``D [..., t, t]``, and the residual as ``[..., n, t]``."""
    found = analyze(covariance).tasks
    assert found is not None
    signal, noise = found
    R = by_task(to_float64(residual), signal.tasks)
    return signal.points, signal.block.to(R).to_dense(), noise.to(R).to_dense(), R
