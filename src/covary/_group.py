"""The processes that share the work of one objective. Outside `sharing` there is only this one."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar

import torch
from torch import Tensor

_CURRENT: ContextVar[tuple[int, int]] = ContextVar("group", default=(0, 1))


def current() -> tuple[int, int]:
    """This process's rank, and how many there are."""
    return _CURRENT.get()


@contextmanager
def sharing() -> Iterator[None]:
    """Share work among the processes of ``torch.distributed``. All of them must run the same block."""
    token = _CURRENT.set((torch.distributed.get_rank(), torch.distributed.get_world_size()))
    try:
        yield
    finally:
        _CURRENT.reset(token)


@contextmanager
def summing(tensors: Sequence[Tensor]) -> Iterator[None]:
    """After the block, each tensor holds its sum over the processes."""
    yield
    if current()[1] > 1:
        for tensor in tensors:
            torch.distributed.all_reduce(tensor)
