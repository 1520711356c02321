"""Whether a matrix fits in memory, with all that evaluating it and working on it take."""

import math
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from covary._runtime.capture import capturing, transforming
from covary._runtime.memory import UNCHECKED_BYTES, available_bytes, require_memory
from covary.covariance.base import Covariance
from covary.covariance.calls import KernelCall
from covary.covariance.stored import Constant, Dense, LazyJoint

_POINTS = 61  # a prime, so that the tensors with an entry for each pair of points can be told by their size
_AMPLE_COPIES = 100  # with room for this many matrices, built-in kernels are not measured
_UNMEASURED = 3, 1
_ADVICE = (
    "To train on this many points, give ExactGP a solver that stores no such matrix: solver=covary.solvers.Vecchia(), "
    "StateSpace() in one dimension, or ConjugateGradients(). Or use inducing points: InducingPointKernel or a "
    "variational GP.\nAt this many test points, read mean and variance, which need no joint covariance."
)


def require_dense_memory(
    matrix: Covariance, copies: float, with_gradient: float | None = None, whole: bool = True
) -> None:
    """Raise before dense work on a matrix that would not fit in memory.

    Args:
        matrix: The covariance.
        copies: How many matrices of its size the work holds at once.
        with_gradient: That number if autograd records the work.
        whole: Whether the matrix is evaluated in one piece. What that takes is then measured, and the copies come on
            top of the result.
    """
    if capturing() or matrix.shape.numel() < UNCHECKED_BYTES // 8:
        return
    size = matrix.shape.numel() * matrix.dtype.itemsize
    if _AMPLE_COPIES * size < available_bytes(matrix.device) and not any(
        isinstance(x, KernelCall) for x in matrix.leaves()
    ):
        return
    needs_gradient = torch.is_grad_enabled() and matrix.requires_grad
    if needs_gradient and with_gradient is not None:
        copies = with_gradient
    if whole:
        peak, retained = _measure_evaluation(matrix, needs_gradient)
        copies = max(peak + (needs_gradient and copies > 0), retained + copies)
    shape = " x ".join(f"{size:,}" for size in matrix.shape)
    what = f"Dense work on a {shape} covariance in {str(matrix.dtype).removeprefix('torch.')}"
    require_memory(copies * size, matrix.device, what, _ADVICE)


def _measure_evaluation(matrix: Covariance, needs_gradient: bool) -> tuple[float, float]:
    """How many matrices of its own size evaluating it takes at the peak, and how many are retained afterwards.

    For an arbitrary kernel that can only be measured, which is done on a small corner of the matrix.
    """
    if isinstance(matrix, Dense):
        return 0, 0
    leaves = list(matrix.leaves())
    tasks = [leaf.shape[-1] for leaf in leaves if isinstance(leaf, Constant)]
    side = _POINTS * math.lcm(*tasks, *(leaf.outputs[0] for leaf in leaves if isinstance(leaf, KernelCall)))
    recorded = transforming() or torch.compiler.is_compiling()
    if recorded or 8 * side > min(matrix.matrix_shape) or any(isinstance(leaf, LazyJoint) for leaf in leaves):
        return _UNMEASURED
    with suppress(
        RuntimeError, ValueError, IndexError, AssertionError
    ):  # a kernel with an argument for each point cannot be sliced
        corner = matrix.prepared().submatrix(slice(side), slice(side))
        corner = corner.map_tensors(lambda t: t.detach().requires_grad_(needs_gradient and t.requires_grad))
        with _Meter() as meter:
            found = corner.to_dense()
            retained = meter.retained()
            if needs_gradient and found.requires_grad:
                learned = [tensor for tensor in corner.tensors() if tensor.requires_grad]
                torch.autograd.grad(found, learned, torch.ones_like(found), allow_unused=True)
        return meter.peak / found.nbytes, retained / found.nbytes
    return _UNMEASURED


class _Meter(TorchDispatchMode):
    """Measures the peak bytes of the new tensors that have an entry for each pair of points."""

    def __init__(self) -> None:
        super().__init__()
        self.live: dict[StorageWeakRef, int] = {}
        self.peak = 0

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or the first use imports the compiler, which takes seconds

    def retained(self) -> int:
        self.live = {storage: size for storage, size in self.live.items() if not storage.expired()}
        return sum(self.live.values())

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if not any(output.alias_info for output in func._schema.returns):
            for tensor in tree_leaves(result):
                if isinstance(tensor, Tensor) and tensor.layout == torch.strided and not tensor.numel() % _POINTS**2:
                    self.live[StorageWeakRef(tensor.untyped_storage())] = tensor.nbytes
        self.peak = max(self.peak, self.retained())
        return result
