"""The source at its most exact, as a copy to check against."""

import threading
import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import chain
from typing import Any

import torch

from covary import settings
from covary.conversion.copying import Copier
from covary.conversion.names import derives_from, peer
from covary.covariance.features import _JITTER
from covary.kernels.grid import create_grid

_LOCK = threading.RLock()  # GPyTorch's settings are global, and two conversions must not restore each other's


@contextmanager
def exactly(roots: Sequence[torch.nn.Module]) -> Iterator[None]:
    """Both libraries on their exact paths, with no effect on random numbers and no warning about our own calls."""
    theirs = peer("settings")
    tensors = (tensor for root in roots for tensor in chain(root.parameters(), root.buffers()))
    with _LOCK, ExitStack() as stack:
        contexts = [
            torch.random.fork_rng({tensor.device.index for tensor in tensors if tensor.is_cuda}),
            torch.inference_mode(False),
            torch.no_grad(),
            warnings.catch_warnings(action="ignore"),
            theirs.max_cholesky_size(2**62),
            theirs.fast_computations(False, False, False),
            theirs.fast_pred_var(False),
            theirs.fast_pred_samples(False),
            *(library.prior_mode(False) for library in (theirs, settings)),
            *(library.skip_posterior_variances(False) for library in (theirs, settings)),
            settings.num_likelihood_samples(theirs.num_likelihood_samples.value()),
        ]
        if _parts(roots, "gpytorch", "CiqVariationalStrategy"):
            contexts += [theirs.num_contour_quadrature(60), theirs.minres_tolerance(1e-14), theirs.cg_tolerance(1e-12)]
        targets = [model.train_targets for model in _parts(roots, "gpytorch", "ExactGP")]
        if any(y is not None and y.isnan().any() for y in targets):
            contexts += [library.observation_nan_policy("mask") for library in (theirs, settings)]
        for context in contexts:
            stack.enter_context(context)
        yield


def _parts(roots: Any, package: str, name: str) -> list[Any]:
    return [module for root in roots for module in root.modules() if derives_from(module, package, name)]


def reference_for(roots: dict[str, Any], dtype: torch.dtype | None) -> dict[str, Any]:
    """A copy in eval mode, rid of the roundings that belong to GPyTorch's way of computing and not to the model."""
    reference = Copier(dtype)(roots)
    copies = list(reference.values())
    for model in _parts(copies, "botorch", "Model"):
        model.train()  # its transformed inputs may have been rounded to float32
    for transform in _parts(copies, "botorch", "Standardize"):
        transform._stdvs_sq = transform.stdvs.square()
    for root in copies:
        root.eval()
    # It adds jitter only once a factorisation has failed, and until then keeps directions that are all rounding.
    for kernel in _parts(copies, "gpytorch", "InducingPointKernel"):
        matrix = kernel.base_kernel(kernel.inducing_points).to_dense()
        diagonal = matrix.diagonal(dim1=-2, dim2=-1)
        kernel._cached_kernel_mat = matrix + torch.diag_embed(_JITTER * diagonal.mean(-1, True).expand_as(diagonal))
    _hold_grids(copies)
    return reference


def _hold_grids(copies: list[Any]) -> None:
    """GPyTorch rounds a grid's nodes to float32, and moves a dynamic one to the test points."""
    kernels = _parts(copies, "gpytorch", "GridInterpolationKernel")
    for model in _parts(copies, "gpytorch", "ExactGP") if any(k.grid_is_dynamic for k in kernels) else ():
        if model.train_inputs:
            model.forward(*model.train_inputs).lazy_covariance_matrix.evaluate_kernel()  # which lays the grid
    for kernel in kernels:
        like, dynamic = next(kernel.parameters(), kernel.grid[0]), kernel.grid_is_dynamic
        bounds = kernel.grid_bounds if dynamic else [(axis[0], axis[-1]) for axis in kernel.grid]
        kernel.update_grid(create_grid(kernel.grid_sizes, bounds, dynamic, like.device, like.dtype))
        kernel.grid_is_dynamic, kernel._was_dynamic = False, dynamic
    for strategy in _parts(copies, "gpytorch", "GridInterpolationVariationalStrategy"):
        grid = strategy.grid
        steps = torch.linspace(0, 1, len(grid), dtype=grid.dtype, device=grid.device)
        strategy.grid = grid[0].lerp(grid[-1], steps.unsqueeze(-1))


def released(reference: dict[str, Any]) -> dict[str, Any]:
    """The reference with its dynamic grids free again, as the source's are."""
    for kernel in _parts(reference.values(), "gpytorch", "GridInterpolationKernel"):
        kernel.grid_is_dynamic = vars(kernel).pop("_was_dynamic")
    return reference
