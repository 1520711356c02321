"""Many small blocks of one covariance as a batch, by indexing its points' features."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from covary._runtime import sizes
from covary._runtime.capture import uncaptured, untransformed, unwrapped
from covary.covariance import Constant, Covariance, Diagonal, KernelCall, Pairwise, Product, Sum
from covary.covariance.pairwise import ObservedMask
from covary.solvers.members import batch_member


def block_size(side: int, device: torch.device) -> int:
    """How many small matrices to work on at once."""
    return max(sizes.block_entries(sizes.VECCHIA_CPU_ENTRIES, device) // side**2, 4)


def require_pointwise(covariance: Covariance) -> None:
    """Raise ``TypeError`` unless any block of the covariance can be had by indexing its points' features."""
    if isinstance(covariance, Sum | Product):
        for part in covariance.parts:
            require_pointwise(part)
        return
    plain = not isinstance(covariance, KernelCall) or not (covariance.batch or covariance.outputs != (1, 1))
    if not (plain and isinstance(covariance, Pairwise | Diagonal | Constant)):
        raise TypeError(
            "Vecchia needs sums and products of kernels with one output for each point, but this covariance holds "
            f"{covariance!r}.\nReturn the kernel's result from forward without evaluating it, give tasks as a column "
            "for an IndexKernel, and leave out inducing points, grids, and batches of a kernel of your own."
        )


def member_of(covariance: Covariance, position: tuple[int, ...]) -> Covariance:
    """One matrix of a batch, still as an expression."""

    def of_leaf(leaf: Covariance) -> Covariance:
        if isinstance(leaf, KernelCall):  # its parameters have any shape, and no batch
            right = None if leaf.right is None else batch_member(leaf.right, position, 2)
            return leaf.replace(left=batch_member(leaf.left, position, 2), right=right)
        return leaf.map_tensors(lambda tensor: batch_member(tensor, position, 1 if isinstance(leaf, Diagonal) else 2))

    return covariance.map_leaves(of_leaf) if position else covariance


@contextmanager
def detached_for_search(covariance: Covariance) -> Iterator[Covariance]:
    """The covariance without gradients or transforms, so that what is computed from it can be cached across steps."""
    with uncaptured():
        tensors = [unwrapped(tensor) for tensor in covariance.tensors()]
        if any(plain.dim() != own.dim() for plain, own in zip(tensors, covariance.tensors(), strict=True)):
            raise TypeError("Vecchia cannot be vmapped over its parameters or training inputs. Use a batch_shape.")
        with untransformed(), torch.inference_mode(False), torch.no_grad():
            yield covariance.with_tensors([tensor.detach() for tensor in tensors])


def observed_rows(covariance: Covariance) -> Tensor:
    """The points, on the CPU, that can be neighbours: those with a target, or all if none has one."""
    present = next((leaf.left[:, 0] for leaf in covariance.leaves() if isinstance(leaf, ObservedMask)), None)
    if present is None or not present.any():
        return torch.arange(covariance.shape[-1], device="cpu")
    return present.cpu().nonzero().flatten()


def indexed_by_point(covariance: Covariance) -> list[bool]:
    """For each tensor of a matrix with no batch, whether its first dimension runs over the points."""
    found = []
    for leaf in covariance.leaves():
        sides = 1 + (leaf.right is not None) if isinstance(leaf, Pairwise) else isinstance(leaf, Diagonal)
        found += [i < sides for i in range(len(leaf.tensors()))]
    return found


def blocks_among(covariance: Covariance, index: Tensor) -> Covariance:
    """The ``[b, k, k]`` covariances among the points ``index [b, k]``."""
    pairs = zip(covariance.tensors(), indexed_by_point(covariance), strict=True)
    return covariance.with_tensors([tensor[index] if gathered else tensor for tensor, gathered in pairs])


def rows_between(cross: Covariance, rows: Tensor | slice, index: Tensor) -> Tensor:
    """The ``[b, k]`` entries of b rows, each in its own columns ``index [b, k]``."""

    def of_leaf(leaf: Covariance) -> Covariance:
        if not isinstance(leaf, Pairwise):
            return leaf
        return leaf.replace(left=leaf.left[rows].unsqueeze(-2), right=leaf.column_points[index])

    return cross.map_leaves(of_leaf).compute_dense().squeeze(-2)


def require_batch_support(covariance: Covariance) -> None:
    """Raise ``TypeError`` unless a user's kernel gives for a batch of blocks what it gives for each alone."""
    index = torch.arange(6, device=covariance.device).remainder(covariance.shape[-1]).view(2, 3)
    for leaf in (leaf for leaf in covariance.leaves() if isinstance(leaf, KernelCall)):
        each, cause = torch.stack([leaf.submatrix(rows, rows).to_dense() for rows in index]), None
        try:
            if torch.allclose(blocks_among(leaf, index).to_dense(), each, 1e-3, 1e-4 * each.abs().max().item(), True):
                continue
        except (RuntimeError, ValueError, IndexError) as error:
            cause = error
        raise TypeError(
            f"Vecchia calls {leaf.name}.forward on batches of points, [b, k, d], which it does not handle.\n"
            "Count dimensions from the end there, and use .mT in place of .T."
        ) from cause
