"""A pool of CPU memory for large temporaries, kept from one step to the next.

The system's allocator returns such blocks as soon as they are freed, and the page faults on new ones take several times
as long as the arithmetic. A GPU's allocator has its own cache. A block is reused once the last view of it is gone.

A pooled tensor is an ordinary one, except that ``resize_`` cannot enlarge it.
"""

import math
import threading
import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from covary._runtime import sizes
from covary._runtime.capture import is_plain_eager, suits_numpy
from covary._runtime.tensors import broadcast_shapes, cast_to, exact_product, rounds_products

_ALIGNMENT = 64
_DTYPES = {torch.float32: np.float32, torch.float64: np.float64}


@dataclass(eq=False)
class _Block:
    memory: np.ndarray
    loan: "weakref.ref[np.ndarray]"
    """The array behind the last tensor made of it. That lives exactly as long as any view of the tensor does."""


class _Blocks(threading.local):
    def __init__(self) -> None:
        self.kept: list[_Block] = []
        """From the least recently lent to the most."""

    def lend(self, shape: Sequence[int], dtype: Any, size: int) -> np.ndarray:
        fitting = (b for b in reversed(self.kept) if size <= len(b.memory) <= 8 * size and b.loan() is None)
        if (block := next(fitting, None)) is not None:
            self.kept.remove(block)
        rounded = 1 << (size - 1).bit_length()  # so that few blocks serve many sizes; pages left untouched are free
        wanted = block is not None or self._make_room(rounded)
        memory = _aligned(rounded if wanted else size) if block is None else block.memory
        array = np.ndarray(shape, dtype, memory)
        if wanted:
            self.kept.append(_Block(memory, weakref.ref(array)))
        return array

    def _make_room(self, size: int) -> bool:
        if size > sizes.POOL_MAX_BYTES // 4:  # the work on it dwarfs its first touch, and it would crowd out the others
            return False
        excess = size + sum(len(block.memory) for block in self.kept) - sizes.POOL_MAX_BYTES
        for block in [block for block in self.kept if block.loan() is None]:
            if excess > 0:
                self.kept.remove(block)
                excess -= len(block.memory)
        return excess <= 0


_blocks = _Blocks()


def _aligned(size: int) -> np.ndarray:
    memory = np.empty(size + _ALIGNMENT, np.uint8)  # NumPy asks for huge pages, whose first touch is far quicker
    return memory[-memory.ctypes.data % _ALIGNMENT :][:size]


def pooled_array(shape: Sequence[int], dtype: Any) -> np.ndarray:
    """``np.empty``, from the pool if it is large. The memory is lent for as long as this very array lives."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    return np.empty(shape, dtype) if size < sizes.POOL_MIN_BYTES else _blocks.lend(shape, dtype, size)


def pooled_out(like: Tensor, shape: Sequence[int] | None = None, dtype: torch.dtype | None = None) -> Tensor | None:
    """A contiguous tensor for the ``out=`` of an operation on ``like``, or None if torch should allocate its own."""
    shape, dtype = like.shape if shape is None else shape, dtype or like.dtype
    if not is_plain_eager() or (size := math.prod(shape) * dtype.itemsize) < sizes.POOL_MIN_BYTES:
        return None
    if dtype not in _DTYPES or not suits_numpy(like) or (like.requires_grad and torch.is_grad_enabled()):
        return None
    return torch.from_numpy(_blocks.lend(shape, _DTYPES[dtype], size))


def pooled_empty(like: Tensor, shape: Sequence[int] | None = None, dtype: torch.dtype | None = None) -> Tensor:
    """``like.new_empty`` from the pool, by default in ``like``'s shape."""
    found = pooled_out(like, shape, dtype)
    return like.new_empty(like.shape if shape is None else shape, dtype=dtype) if found is None else found


def pooled_copy(tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """A contiguous copy, in pooled memory."""
    return pooled_empty(tensor, dtype=dtype).copy_(tensor)


def pooled_to(tensor: Tensor, like: Tensor) -> Tensor:
    """``tensor.to(like)``, in pooled memory if it is a cast on the CPU."""
    only_casts = tensor.dtype != like.dtype and like.is_cpu and tensor.is_cpu
    return pooled_copy(tensor, like.dtype) if only_casts else cast_to(tensor, like.device, like.dtype)


def pooled_mul(left: Tensor, right: Tensor) -> Tensor:
    """``left * right``, in pooled memory unless autograd records it."""
    if not _are_plain(left, right):
        return left * right
    return torch.mul(left, right, out=pooled_out(left, broadcast_shapes(left.shape, right.shape)))


def pooled_matmul(left: Tensor, right: Tensor) -> Tensor:
    """`exact_product` for matrices, in pooled memory unless autograd records it."""
    if not _are_plain(left, right) or left.shape[:-2] != right.shape[:-2] or rounds_products(left):
        return exact_product(left, right)
    return torch.matmul(left, right, out=pooled_out(left, (*left.shape[:-1], right.shape[-1])))


def _are_plain(left: Tensor, right: Tensor) -> bool:
    recorded = right.requires_grad and torch.is_grad_enabled()
    return left.dtype == right.dtype and not recorded and is_plain_eager() and suits_numpy(right)
