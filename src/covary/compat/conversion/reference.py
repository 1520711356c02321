"""The reference that a conversion is checked against: a copy of the source, computed as exactly as GPyTorch can."""

import math
import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from itertools import chain
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from covary import settings
from covary._runtime.copying.copier import Copier
from covary._runtime.copying.origins import parts_of
from covary._runtime.exclusion import exclusively
from covary._runtime.randomness import forked_rng
from covary.compat.conversion.names import gpytorch_module
from covary.covariance.features import floor_eigenvalues
from covary.kernels.grid import create_grid

_MAX_POINTS = 2000


@contextmanager
def exact_settings(roots: Sequence[torch.nn.Module]) -> Iterator[None]:
    """Put both libraries on their exact paths, silence warnings, and restore the random state afterwards."""
    theirs = gpytorch_module("settings")
    tensors = (tensor for root in roots for tensor in chain(root.parameters(), root.buffers()))
    with exclusively(), ExitStack() as stack:
        warnings.simplefilter("ignore")
        contexts: list[Any] = [
            forked_rng(*[tensor.device for tensor in tensors]),
            torch.inference_mode(False),
            torch.no_grad(),
            theirs.max_cholesky_size(2**62),
            theirs.fast_computations(False, False, False),
            theirs.fast_pred_var(False),
            theirs.fast_pred_samples(False),
            # GPyTorch's floor is absolute, and would hide the variances of small targets.
            *(library.min_variance(1e-30, 1e-200) for library in (theirs, settings)),
            *(library.prior_mode(False) for library in (theirs, settings)),
            *(library.skip_posterior_variances(False) for library in (theirs, settings)),
            settings.num_likelihood_samples(theirs.num_likelihood_samples.value()),
        ]
        if parts_of(roots, "gpytorch", "CiqVariationalStrategy"):
            contexts += [theirs.num_contour_quadrature(60), theirs.minres_tolerance(1e-14), theirs.cg_tolerance(1e-12)]
        for context in contexts:
            stack.enter_context(context)
        yield


class _Float64Sums(TorchFunctionMode):
    """Makes ``torch.empty``, ``zeros`` and ``ones`` default to float64, on this thread only."""

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        wide = {"dtype": torch.float64} if func in (torch.empty, torch.zeros, torch.ones) else {}
        return func(*args, **wide | (kwargs or {}))


def float64_sums(model: torch.nn.Module) -> Any:
    """A context in which GPyTorch's ``NewtonGirardAdditiveKernel`` keeps float64 precision.

    It accumulates in the default dtype, and changing that default would affect other threads.
    """
    kernels = parts_of([model], "gpytorch", "NewtonGirardAdditiveKernel")
    return _Float64Sums() if any(kernel.raw_outputscale.dtype == torch.float64 for kernel in kernels) else nullcontext()


def reference_for(roots: dict[str, Any], dtype: torch.dtype | None) -> dict[str, Any]:
    """A copy in eval mode, cast to ``dtype``, without the rounding errors that are GPyTorch's and not the model's."""
    reference = Copier(dtype)(roots)
    copies = list(reference.values())
    for model in parts_of(copies, "botorch", "Model"):
        parts = {module: dict(module._modules) for module in model.modules()}
        model.train()  # its transformed inputs may have been rounded to float32
        for module, children in parts.items():  # a sampled model drops its draws in training mode
            module._modules.update(children)
    for model in parts_of(copies, "gpytorch", "ExactGP"):
        _subsample(model)
    for transform in parts_of(copies, "botorch", "Standardize"):
        transform._stdvs_sq = transform.stdvs.square()
    for root in copies:
        root.eval()
    # GPyTorch adds jitter only after a factorization fails, so it keeps eigenvalues that are pure rounding error.
    for kernel in parts_of(copies, "gpytorch", "InducingPointKernel"):
        kernel._cached_kernel_mat = floor_eigenvalues(kernel.base_kernel(kernel.inducing_points).to_dense())
    _fix_grids(copies)
    return reference


def kept_rows(inputs: Sequence[Tensor], targets: Tensor | None) -> Tensor:
    """The training points that the check keeps.

    GPyTorch's exact path is dense even for a sparse model, and its variances count missing targets as observed.
    """
    rows = torch.arange(inputs[0].shape[-2], device=inputs[0].device)
    rows = rows[~targets.isnan()] if targets is not None and targets.shape == rows.shape else rows
    return rows[:: max(math.ceil(len(rows) / _MAX_POINTS), 1)]


def _subsample(model: Any) -> None:
    """Keep only the `kept_rows` of an exact GP's training data and known noise."""
    if not model.train_inputs or model.train_targets is None:
        return
    count, targets = model.train_inputs[0].shape[-2], model.train_targets
    kept = kept_rows(model.train_inputs, targets)
    if len(kept) < count:
        model.train_inputs = tuple(x[..., kept, :] for x in model.train_inputs)
        model.train_targets = targets[..., kept] if targets.shape[-1] == count else targets[..., kept, :]
        for known in parts_of([model.likelihood], "gpytorch", "FixedGaussianNoise"):
            known.noise = known.noise[..., kept] if known.noise.shape[-1] == count else known.noise


def _fix_grids(copies: list[Any]) -> None:
    """Recompute each grid in the model's dtype, and stop it from moving.

    GPyTorch rounds a grid's nodes to float32, and moves a dynamic grid to the test points.
    """
    kernels = parts_of(copies, "gpytorch", "GridInterpolationKernel")
    for model in parts_of(copies, "gpytorch", "ExactGP") if any(k.grid_is_dynamic for k in kernels) else ():
        if model.train_inputs:
            model.forward(*model.train_inputs).lazy_covariance_matrix.evaluate_kernel()  # which fits the grid
    for kernel in kernels:
        like, dynamic = next(kernel.parameters(), kernel.grid[0]), kernel.grid_is_dynamic
        bounds = kernel.grid_bounds if dynamic else [(axis[0], axis[-1]) for axis in kernel.grid]
        kernel.update_grid(create_grid(kernel.grid_sizes, bounds, dynamic, like.device, like.dtype))
        kernel.grid_is_dynamic, kernel._was_dynamic = False, dynamic
    for strategy in parts_of(copies, "gpytorch", "GridInterpolationVariationalStrategy"):
        grid = strategy.grid
        steps = torch.linspace(0, 1, len(grid), dtype=grid.dtype, device=grid.device)
        strategy.grid = grid[0].lerp(grid[-1], steps.unsqueeze(-1))


def with_dynamic_grids(reference: dict[str, Any]) -> dict[str, Any]:
    """Undo the part of `_fix_grids` that stopped dynamic grids, so that the twin's move as the source's do."""
    for kernel in parts_of(reference.values(), "gpytorch", "GridInterpolationKernel"):
        kernel.grid_is_dynamic = vars(kernel).pop("_was_dynamic")
    return reference
