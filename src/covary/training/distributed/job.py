"""Joining a job's process group, checking that all ranks fit the same model, and combining their data and gradients."""

import atexit
import os
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, distributed

from covary._runtime import processes
from covary._runtime.overrides import is_built_in
from covary._runtime.speculation import Speculation
from covary.models.gplvm import BayesianGPLVM
from covary.training.state import digest, named_tensors

OPT_OUT = "If the processes fit unrelated models, pass distributed=False."


def joined(model: object) -> AbstractContextManager[None]:
    """A context for working with the job's other processes, if any. A group that it starts lasts until exit."""
    launched = all(name in os.environ for name in ("RANK", "MASTER_ADDR")) and int(os.environ.get("WORLD_SIZE", 1)) > 1
    if not distributed.is_available() or not (launched or distributed.is_initialized()):
        return nullcontext()
    device = next((p.device for p in model.parameters()), None) if isinstance(model, torch.nn.Module) else None
    if not distributed.is_initialized():
        on_gpu = device is not None and device.type == "cuda" and distributed.is_nccl_available()
        distributed.init_process_group("cpu:gloo,cuda:nccl" if on_gpu else "gloo")
        atexit.register(lambda: distributed.destroy_process_group() if distributed.is_initialized() else None)
    return processes.across_processes(device)


def speculation_for(trained: torch.nn.Module, device: torch.device) -> Speculation:
    """For a fit's evaluations. Across processes it never guesses, since one that was wrong would fall out of step."""
    theirs = [module for module in trained.modules() if not is_built_in(type(module))]
    buffers = [buffer for module in theirs for buffer in module.buffers(recurse=False)]
    return Speculation(device, buffers, enabled=processes.rank_and_size()[1] == 1)


def first_difference(one: dict[str, Any], other: dict[str, Any]) -> str | None:
    """The first key at which two dictionaries differ, if any."""
    return next((name for name in (*one, *other) if one.get(name) != other.get(name)), None)


def require_same_on_all_ranks(what: str, description: dict[str, Any]) -> None:
    """Raise on every rank if any rank's description differs from rank 0's."""
    first, *others = processes.all_gather_objects(description)
    for rank, other in enumerate(others, 1):
        if (name := first_difference(first, other)) is not None:
            raise ValueError(
                f"The processes differ in {what}: {name} is {first.get(name)} on process 0 and {other.get(name)} on "
                f"process {rank}.\n{OPT_OUT}"
            )


def broadcast_module(root: torch.nn.Module) -> None:
    """Overwrite the module's parameters and buffers with those of rank 0."""
    if processes.rank_and_size()[1] > 1:
        processes.broadcast_from_rank0([*named_tensors(root).values()])


def total_rows(model: torch.nn.Module, objective: object, data: Sequence[Tensor], count: int) -> int:
    """The rows of a variational fit over all processes, given this one's ``count``. Identical copies count once."""
    if is_same_on_all_ranks(data):
        return count
    if isinstance(model, BayesianGPLVM):
        raise ValueError(f"A GPLVM has parameters for each row, so give each process all the data.\n{OPT_OUT}")
    total = sum(processes.all_gather_objects(count))
    if getattr(getattr(objective, "base_mll", objective), "num_data", None) == count != total:
        raise ValueError(f"The objective's num_data must count all {total} rows, not this shard's {count}.")
    return total


def is_same_on_all_ranks(data: Sequence[Tensor]) -> bool:
    """Whether every rank has these same tensors."""
    return processes.rank_and_size()[1] == 1 or len({*processes.all_gather_objects(digest(data))}) == 1


def all_gather_rows(tensor: Tensor, dim: int) -> Tensor:
    """Every rank's tensor, concatenated along ``dim``, in which their sizes may differ."""
    if processes.rank_and_size()[1] == 1:
        return tensor
    rows = tensor.movedim(dim, 0)
    require_same_on_all_ranks("their shards", {"a row": f"{rows.dtype} {list(rows.shape[1:])}"})
    return torch.cat(processes.all_gather(rows.flatten())).view(-1, *rows.shape[1:]).movedim(0, dim)


def average_gradients(parameters: Sequence[Tensor], value: Tensor, weight: int) -> Tensor:
    """Replace each ``.grad`` by its weighted mean over the ranks, and return the weighted mean of the value."""
    if processes.rank_and_size()[1] == 1:
        return value
    present = [p.grad is not None for p in parameters]
    totals = torch.tensor([weight, weight * value.item(), *present], dtype=torch.float64, device="cpu")
    gradients = [torch.zeros_like(p) if p.grad is None else weight * p.grad for p in parameters]
    processes.all_reduce_sum([totals, *gradients])
    count, _, *used = totals.tolist()
    for parameter, gradient, anywhere in zip(parameters, gradients, used, strict=True):
        parameter.grad = gradient / count if anywhere else None
    return totals[1] / count
