"""Inspecting a function or module by calling it."""

import inspect
import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from covary.inspection.graphs import read_graph
from covary.inspection.owners import Owners
from covary.inspection.report import Leak, Report, unique
from covary.inspection.watcher import Watcher, tensors_in


def run(subject: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Report:
    if not callable(subject):
        raise TypeError(f"inspect takes a function, a module, a graph or a file's path, not {type(subject).__name__}.")
    function, named, owners = partial(subject, *args, **kwargs), _named(subject, args, kwargs), Owners(subject)
    held = subject.parameters() if isinstance(subject, torch.nn.Module) else ()
    home = next((tensor.device for tensor in (*named.values(), *held)), torch.device("cpu"))

    def watch(dtype: torch.dtype | None = None, **options: Any) -> Watcher:
        watcher = Watcher(owners, home, dtype, **options)
        with (
            torch.random.fork_rng(devices=[home.index] if home.type == "cuda" else []),
            owners.shielded(lambda tensor: dtype is not None and tensor in watcher.trails),
        ):
            watcher.call(function, named)
        return watcher

    try:
        first = watch()
    except (RuntimeError, AssertionError, ValueError):  # it may have refused the stray that is to be found
        first = watch(lenient=True)
    again = partial(watch, earlier=first.trails, lenient=first.lenient)
    leaks, notes = _still_read_in_a_trace(unique(first.leaks), partial(again, torch.float64)), []
    for dtype in (torch.float32, torch.float64):
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                found = again(dtype).leaks
        except Exception as error:  # the call worked as it was given, so this is no error of the caller's
            reason = " ".join(f"{type(error).__name__}: {error}".split())[:200]
            notes.append(f"Dtypes were not checked in {dtype}, where the call fails with {reason}")
            continue
        explained = {leak.source for leak in leaks if leak.kind == "device"}
        leaks += [_placed(leak, first) for leak in found if leak.kind == "dtype" and leak.source not in explained]
    leaks += [leak for graph in map(read_graph, _scripted_parts(subject)) if graph for leak in graph.leaks]
    return Report(first.inputs, first.outputs, first.operations, first.constants, unique(leaks), notes)


def _named(subject: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Tensor]:
    try:
        given = dict(inspect.signature(getattr(subject, "forward", subject)).bind(*args, **kwargs).arguments)
    except (TypeError, ValueError):
        given = {"x": args, **kwargs}
    return {
        name if len(found) == 1 else f"{name}[{i}]": tensor
        for name, found in zip(given, map(tensors_in, given.values()), strict=True)
        for i, tensor in enumerate(found)
    }


def _still_read_in_a_trace(leaks: list[Leak], watch: Callable[[], Watcher]) -> list[Leak]:
    """Without the branches that the code itself skips while it is being traced."""
    if all(leak.kind != "branch" for leak in leaks):
        return leaks
    reached: set[object] = set()

    def traced(nothing: Tensor) -> Tensor:
        reached.update(leak.source for leak in watch().leaks)
        return nothing

    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            torch.jit.trace(traced, torch.zeros(()), check_trace=False)
    except Exception:  # what cannot be traced cannot be cleared
        return leaks
    return [leak for leak in leaks if leak.kind != "branch" or leak.source in reached]


def _placed(leak: Leak, first: Watcher) -> Leak:
    """A leak of a later call, marked on the first call's operation from the same line."""
    same = [value.name for value in (*first.constants, *first.operations) if value.source == leak.source]
    return leak if leak.value in same or not same else replace(leak, value=same[0])


def _scripted_parts(subject: Any) -> list[torch.nn.Module]:
    if not isinstance(subject, torch.nn.Module) or isinstance(subject, torch.jit.ScriptModule):
        return [subject] if isinstance(subject, torch.jit.ScriptModule) else []
    return [part for child in subject.children() for part in _scripted_parts(child)]
