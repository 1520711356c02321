"""Looking up each point's task in a table of parameters."""

import torch
from torch import Tensor

from covary._runtime.capture import capturing, static_shape, unwrapped
from covary._runtime.checks import require_one_device
from covary._runtime.tensors import arange_like
from covary.errors import OutOfBoundsError, ShapeError


def lookup_tasks(table: Tensor, tasks: Tensor, owner: str) -> Tensor:
    """The rows ``[..., n, k]`` of ``table [..., t, k]`` for ``tasks [..., n, 1]``."""
    require_one_device({"the task numbers": tasks, f"the parameters of {owner}": table})
    if not capturing():
        if tasks.shape[-1] != 1:
            raise ShapeError(f"{owner} takes one column of task numbers, but got {tasks.shape[-1]} features.")
        # On CUDA a bad index is a fatal assertion, not an exception.
        found, count = unwrapped(tasks), table.shape[-2]
        bad = (found < 0) | (found >= count) | (found != found.long())
        if bad.any():
            raise OutOfBoundsError(f"{owner} has the tasks 0 to {count - 1}, but got {found[bad][0].item()}.")
    # A graph cannot raise, so there a bad task number gives NaN.
    index = tasks.squeeze(-1).long().clamp(0, static_shape(table)[-2] - 1)
    valid = index.unsqueeze(-1).to(tasks.dtype) == tasks
    if table.dim() > 2:
        first_rows = arange_like(table[..., 0].flatten())
        index = index + first_rows.reshape(table.shape[:-1])[..., :1]
    return table.flatten(0, -2)[index].masked_fill(~valid, torch.nan)
