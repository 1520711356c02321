"""The choice of arithmetic for a float32 model: float32 if that meets the tolerance, and float64 otherwise."""

from collections.abc import Callable
from typing import TypeVar

import torch

from covary.deploy.isolating import CopiedTensors, Isolator
from covary.deploy.pipeline import Pipeline
from covary.deploy.verification import Inexact

T = TypeVar("T")


def in_narrowest(pipeline: Pipeline, attempt: Callable[[Pipeline], T]) -> T:
    """``attempt`` of a float32 copy of the float64 pipeline or, if that raises `Inexact`, of the pipeline itself.

    That then takes and returns float32 too.
    """
    narrow = (isolator := Isolator())(pipeline)
    narrow.copied = CopiedTensors(isolator)
    try:
        return attempt(narrow.to(torch.float32))
    except Inexact:
        del narrow, isolator
    pipeline.has_float32_interface = True
    return attempt(pipeline)
