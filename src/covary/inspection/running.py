"""Inspecting a function or module by calling it."""

import inspect
import os
import warnings
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from covary._runtime.randomness import forked_rng
from covary.inspection.contents import given
from covary.inspection.graphs import read_graph
from covary.inspection.owners import Owners
from covary.inspection.pyro_steps import author_of, is_pyro_internal
from covary.inspection.records import Leak, unique
from covary.inspection.report import Report
from covary.inspection.sources import library_of
from covary.inspection.watcher import Watcher


def run(subject: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Report:
    """Call the subject once to find device leaks and branches, and then in each precision to find dtype leaks."""
    if not callable(subject):
        raise TypeError(f"inspect takes a function, a module, a graph or a file's path, not {type(subject).__name__}.")
    named, owners = _named(subject, args, kwargs), Owners(subject)
    held = subject.parameters() if isinstance(subject, torch.nn.Module) else ()
    home = next((tensor.device for tensor in (*named.values(), *held)), torch.device("cpu"))

    def watch(dtype: torch.dtype | None = None, **options: Any) -> Watcher:
        watcher = Watcher(owners, home, dtype, **options)
        with forked_rng(home), nullcontext() if dtype is None else owners.shielded():
            watcher.call(subject, args, kwargs, named)
        return watcher

    try:
        first = watch()
    except (RuntimeError, AssertionError, ValueError):  # it may have refused the stray that is to be found
        first = watch(lenient=True)
    again = partial(watch, earlier=first.provenances, lenient=first.lenient)
    leaks = _still_read_in_a_trace(unique(first.leaks), partial(again, torch.float64))
    leaks, notes = _without_libraries_branches(leaks, author_of(subject))
    for dtype in (torch.float32, torch.float64):
        try:
            with warnings.catch_warnings(action="ignore"):
                found = again(dtype).leaks
        except Exception as error:  # the call worked as it was given, so this is no error of the caller's
            reason = " ".join(f"{type(error).__name__}: {error}".split())[:200]
            notes.append(f"Dtypes were not checked in {dtype}, where the call fails with {reason}")
            continue
        explained = {leak.source for leak in leaks if leak.kind == "device"}
        leaks += [_placed(leak, first) for leak in found if leak.kind == "dtype" and leak.source not in explained]
    if pyros := [leak for leak in unique(leaks) if is_pyro_internal(leak)]:
        places = ", ".join(f"{os.path.basename(leak.file or '')}:{leak.line}" for leak in pyros)
        notes.append(f"Pyro makes tensors of its own in the default dtype, at {places}.")
        leaks = [leak for leak in leaks if not is_pyro_internal(leak)]
    leaks += [leak for graph in map(read_graph, _scripted_parts(subject)) if graph for leak in graph.leaks]
    return Report(first.inputs, first.outputs, first.operations, first.constants, unique(leaks), notes)


def _named(subject: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Tensor]:
    try:
        arguments = dict(inspect.signature(getattr(subject, "forward", subject)).bind(*args, **kwargs).arguments)
    except (TypeError, ValueError):
        arguments = {"x": args[0] if len(args) == 1 else args, **kwargs}
    return {path: tensor for name, value in arguments.items() for path, tensor in given(name, value)}


def _without_libraries_branches(leaks: list[Leak], subject: Any) -> tuple[list[Leak], list[str]]:
    """A branch inside another package is nothing that the subject's author could mend, so it is only noted."""
    code = getattr(getattr(subject, "forward", subject), "__code__", None)
    own, kept, foreign = (None, code and library_of(code.co_filename)), [], []
    for leak in leaks:
        if leak.kind == "branch" and leak.source and leak.source.library not in own:
            foreign.append(f"{leak.source.library} ({os.path.basename(leak.source.file)}:{leak.source.line})")
        else:
            kept.append(leak)
    note = f"A trace would freeze what Python reads from tensors inside {', '.join(foreign)}."
    return kept, [note] if foreign else []


def _still_read_in_a_trace(leaks: list[Leak], watch: Callable[[], Watcher]) -> list[Leak]:
    """Without the branches that the code itself skips while it is being traced."""
    if all(leak.kind != "branch" for leak in leaks):
        return leaks
    reached: set[object] = set()

    def traced(nothing: Tensor) -> Tensor:
        reached.update(leak.source for leak in watch().leaks)
        return nothing

    try:
        with warnings.catch_warnings(action="ignore"):
            torch.jit.trace(traced, torch.zeros(()), check_trace=False)
    except Exception:  # what cannot be traced cannot be cleared
        return leaks
    return [leak for leak in leaks if leak.kind != "branch" or leak.source in reached]


def _placed(leak: Leak, first: Watcher) -> Leak:
    """A leak from a later call, attached to the first call's operation on the same line."""
    same = [value.name for value in (*first.constants, *first.operations) if value.source == leak.source]
    return leak if leak.value in same or not same else replace(leak, value=same[0])


def _scripted_parts(subject: Any) -> list[torch.nn.Module]:
    if isinstance(subject, torch.jit.ScriptModule):
        return [subject]
    children = subject.children() if isinstance(subject, torch.nn.Module) else ()
    return [part for child in children for part in _scripted_parts(child)]
