"""Collectives among the processes that share one objective. Outside `across_processes` they involve only this one.

Every collective opens with `_sync_errors`, an all-reduce of fixed size. A process that has failed joins the next one
with its error, whichever collective the others have reached, and all of them raise it. So none is left waiting.
"""

import builtins
import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, distributed

from covary import errors

T = TypeVar("T")


class _Group(NamedTuple):
    rank: int = 0
    size: int = 1
    device: torch.device | str = "cpu"
    """Where the backend takes its tensors."""


_ALONE = _Group()
_CURRENT = ContextVar("group", default=_ALONE)
_SYNCED = "_known_to_every_process"  # marks an error that every process has raised already
_GATHERING = 0.5  # the tag of a gather: those of other collectives are whole numbers, so none can collide


def rank_and_size() -> tuple[int, int]:
    """This process's rank, and how many there are."""
    return _CURRENT.get()[:2]


@contextmanager
def across_processes(device: torch.device | None = None) -> Iterator[None]:
    """Share work, which is on ``device``, among the processes of ``torch.distributed``. All must run the same block."""
    backends = distributed.get_backend_config()
    if device is None or device.type != "cuda" or "nccl" not in backends:
        device = torch.device("cpu") if "cpu:" in backends else torch.device("cuda", torch.cuda.current_device())
    token = _CURRENT.set(_Group(distributed.get_rank(), distributed.get_world_size(), device))
    try:
        with failing_together():
            yield
    finally:
        _CURRENT.reset(token)


@contextmanager
def failing_together() -> Iterator[None]:
    """If the block fails on any process, it fails on all, with the same kind of error."""
    try:
        yield
    except Exception as error:
        if not hasattr(error, _SYNCED):
            _sync_errors(error=error)
        raise
    _sync_errors()


def attempt_on_all(action: Callable[[], T], tolerated: tuple[type[Exception], ...]) -> T | None:
    """The action's result, or None on every process if any met a tolerated error."""
    _sync_errors()  # a failure from before the action is not to be tolerated
    try:
        with failing_together():
            return action()
    except tolerated:
        return None


@contextmanager
def all_reducing(tensors: Sequence[Tensor]) -> Iterator[None]:
    """After the block, each tensor holds its sum over the processes."""
    with failing_together():
        yield
    all_reduce_sum(tensors)


def all_reduce_sum(tensors: Sequence[Tensor]) -> None:
    """Replace each tensor by its sum over the processes, which is taken in float64."""
    group = _CURRENT.get()
    if group.size > 1 and tensors:
        flat = torch.cat([tensor.detach().to(group.device).double().flatten() for tensor in tensors])
        _sync_errors(len(flat))
        _run_collective(distributed.all_reduce, flat)
        for tensor, part in zip(tensors, flat.split([tensor.numel() for tensor in tensors]), strict=True):
            tensor.data.copy_(part.view(tensor.shape))


def broadcast_from_rank0(tensors: Sequence[Tensor]) -> None:
    """Give each tensor the value that it has on rank 0."""
    group = _CURRENT.get()
    if group.size > 1 and tensors:
        parts = [as_bytes(tensor).to(group.device) for tensor in tensors]
        flat = torch.cat(parts)
        _sync_errors(-len(flat))
        _run_collective(distributed.broadcast, flat, 0)
        for tensor, part in zip(tensors, flat.split([len(part) for part in parts]), strict=True):
            tensor.data.copy_(part.clone().view(tensor.dtype).view(tensor.shape))


def all_gather(vector: Tensor) -> list[Tensor]:
    """Each process's vector, in order of rank. They have one dtype, and any lengths."""
    if rank_and_size()[1] == 1:
        return [vector]
    own = vector.detach().to("cpu", copy=True)  # a view would be sent with the whole of its parent
    _sync_errors(_GATHERING)
    return [part.to(vector.device) for part in _gather(own)]


def all_gather_objects(value: Any) -> list[Any]:
    """Each process's value, in order of rank, as JSON gives it back: so it compares equal to a checkpoint's."""
    text = json.dumps(value)
    _sync_errors(_GATHERING)
    return [json.loads(each) for each in _gather(text)]


def as_bytes(tensor: Tensor) -> Tensor:
    """The entries in row-major order, as a vector of ``uint8``."""
    return tensor.detach().flatten().clone(memory_format=torch.contiguous_format).view(torch.uint8)


def _gather(own: T) -> list[T]:
    group = _CURRENT.get()
    slots = [[own] for _ in range(group.size)]
    # Not all_gather_object, which pads every part to the longest, and picks a GPU by itself.
    for rank, slot in enumerate(slots if group.size > 1 else ()):
        _run_collective(partial(distributed.broadcast_object_list, device=torch.device(group.device)), slot, rank)
    return [slot[0] for slot in slots]


def _mark_synced(error: Exception) -> Exception:
    setattr(error, _SYNCED, True)
    return error


def _run_collective(collective: Callable[..., Any], *args: Any) -> None:
    try:
        collective(*args)
    except RuntimeError as error:
        message = f"Process {rank_and_size()[0]} has lost touch with the others, of which one may have died: {error}"
        raise _mark_synced(RuntimeError(message)) from error


def _sync_errors(tag: float = 0, error: Exception | None = None) -> None:
    """Raise on every process if any has an error.

    ``tag`` identifies the collective that follows. Different tags mean that the processes are out of step.
    """
    group = _CURRENT.get()
    if group.size == 1:
        return
    answers = torch.tensor([error is not None, tag, -tag], dtype=torch.float64, device=group.device)
    _run_collective(distributed.all_reduce, answers, distributed.ReduceOp.MAX)
    failed, most, least = answers.tolist()
    if failed:
        raise _mark_synced(_common_error(error))
    if most != -least:
        message = "The processes are out of step. Each must fit the same model, or else pass distributed=False."
        raise _mark_synced(RuntimeError(message))


def _common_error(own: Exception | None) -> Exception:
    """The one error that all processes raise. A `CovaryError` is chosen last, since a caller may recover from it."""
    # These can be built from a message alone.
    kinds = {name: getattr(errors, name) for name in errors.__all__} | {
        name: getattr(builtins, name) for name in ("ValueError", "TypeError", "OSError", "MemoryError")
    }
    name = next((kind.__name__ for kind in type(own).__mro__ if kind in kinds.values()), "")
    text = str(own) if name == type(own).__name__ else f"{type(own).__name__}: {own}"
    rank = rank_and_size()[0]
    reports = _gather(None if own is None else (isinstance(own, errors.CovaryError), rank, name, text))
    _, source, name, text = min(filter(None, reports))
    return own if own is not None and source == rank else kinds.get(name, RuntimeError)(f"On process {source}: {text}")
