"""Seeing into a step of Pyro's SVI. Nothing here imports Pyro: whoever has a step has done that."""

import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from covary.inspection.records import Leak
from covary.inspection.sources import library_of


def step_of(subject: Any) -> Any:
    """The step of an ``SVI``, and any other subject as it is."""
    svi = sys.modules.get("pyro.infer.svi")
    return subject.step if svi is not None and isinstance(subject, svi.SVI) else subject


def author_of(subject: Any) -> Any:
    """What the user wrote: for a step, that is its model."""
    owner = getattr(subject, "__self__", None)
    return subject if step_of(owner) is owner else getattr(owner, "model", subject)


def is_pyro_internal(leak: Leak) -> bool:
    """Whether Pyro chose a dtype with none of the user's lines on the stack, so that they could not mend it."""
    return leak.kind == "dtype" and leak.value.startswith("%") and library_of(leak.file or "") == "pyro"


@contextmanager
def uncompiled() -> Iterator[None]:
    """Have Pyro's compiled losses run their Python in this thread. Their graphs are neither made nor used."""
    jit = sys.modules.get("pyro.ops.jit")
    if jit is None:
        yield
        return
    compiled, thread = jit.CompiledFunction.__call__, threading.get_ident()

    def call(function: Any, *args: Any, **kwargs: Any) -> Any:
        return function.fn(*args, **kwargs) if threading.get_ident() == thread else compiled(function, *args, **kwargs)

    jit.CompiledFunction.__call__ = call
    try:
        yield
    finally:
        jit.CompiledFunction.__call__ = compiled
