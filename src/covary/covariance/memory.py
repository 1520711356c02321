"""Whether a matrix fits in memory, with all that evaluating it and working on it take."""

import math
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from covary._runtime import sizes
from covary._runtime.capture import capturing, transforming
from covary._runtime.memory import available_bytes, require_memory
from covary.covariance.base import Covariance
from covary.covariance.calls import KernelCall
from covary.covariance.stored import Constant, Dense, LazyJoint

_POINTS = 61  # a prime, so that the tensors with an entry for each pair of points can be told by their size
_PLENTY = 100  # with room for this many matrices, built-in kernels are spared the trial
_UNMEASURED = 3, 1
_ADVICE = (
    "To train on this many points, give ExactGP a solver that stores no such matrix: solver=covary.solvers.Vecchia(), "
    "StateSpace() in one dimension, or ConjugateGradients(). Or use inducing points: InducingPointKernel or a "
    "variational GP.\nAt this many test points, read mean and variance, which need no joint covariance."
)


def require_dense_memory(
    matrix: Covariance, copies: float, with_gradient: float | None = None, whole: bool = True
) -> None:
    """Refuse work that holds this many ``copies`` of the matrix at once, unless they fit.

    If it is evaluated ``whole``, what that takes is measured, and the copies come on top of the result. There are
    ``with_gradient`` of them if autograd records the work.
    """
    if capturing() or matrix.shape.numel() < sizes.UNCHECKED_BYTES // 8:
        return
    size = matrix.shape.numel() * matrix.dtype.itemsize
    if _PLENTY * size < available_bytes(matrix.device) and not any(isinstance(x, KernelCall) for x in matrix.leaves()):
        return
    learns = torch.is_grad_enabled() and matrix.requires_grad
    if learns and with_gradient is not None:
        copies = with_gradient
    if whole:
        peak, held = _evaluation(matrix, learns)
        copies = max(peak + (learns and copies > 0), held + copies)
    shape = " x ".join(f"{size:,}" for size in matrix.shape)
    what = f"Dense work on a {shape} covariance in {str(matrix.dtype).removeprefix('torch.')}"
    require_memory(copies * size, matrix.device, what, _ADVICE)


def _evaluation(matrix: Covariance, learns: bool) -> tuple[float, float]:
    """How many matrices of its own size it takes to evaluate at the peak, and how many are held afterwards.

    Only a trial on a corner of it can say that for any kernel.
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
    ):  # a kernel with an argument for each point has no corner
        corner = matrix.prepared().submatrix(slice(side), slice(side))
        corner = corner.map_tensors(lambda t: t.detach().requires_grad_(learns and t.requires_grad))
        with _Meter() as meter:
            found = corner.to_dense()
            held = meter.held()
            if learns and found.requires_grad:
                learned = [tensor for tensor in corner.tensors() if tensor.requires_grad]
                torch.autograd.grad(found, learned, torch.ones_like(found), allow_unused=True)
        return meter.peak / found.nbytes, held / found.nbytes
    return _UNMEASURED


class _Meter(TorchDispatchMode):
    """The most bytes that new tensors over pairs of points have held at once."""

    def __init__(self) -> None:
        super().__init__()
        self.live: dict[StorageWeakRef, int] = {}
        self.peak = 0

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or the first use imports the compiler, which takes seconds

    def held(self) -> int:
        self.live = {storage: size for storage, size in self.live.items() if not storage.expired()}
        return sum(self.live.values())

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if not any(output.alias_info for output in func._schema.returns):
            for tensor in tree_leaves(result):
                if isinstance(tensor, Tensor) and tensor.layout == torch.strided and not tensor.numel() % _POINTS**2:
                    self.live[StorageWeakRef(tensor.untyped_storage())] = tensor.nbytes
        self.peak = max(self.peak, self.held())
        return result
