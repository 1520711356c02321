"""Seeing inside any PyTorch function, graph or exported file. Nothing here knows about Gaussian processes."""

import os
from typing import Any

from covary.inspection.records import Leak, Operation, Source, Value
from covary.inspection.report import Report

__all__ = ["Leak", "Operation", "Report", "Source", "Value", "inspect"]


def inspect(subject: Any, /, *inputs: Any, **options: Any) -> Report:
    """List the operations and constants, and find what would not follow the inputs to another device or dtype.

    No GPU is needed. A function or module is called once as usual, and again in float32 and float64 on copies of
    its tensors. A graph or a file is only read.

    Args:
        subject: A function, a module, a TorchScript module or function, an ``ExportedProgram`` or its module, a
            Pyro ``SVI`` or its ``step``, or the path of a ``.pt``, ``.pt2`` or ``.onnx`` file.
        inputs, options: What to call a function or module with.

    Returns:
        A `Report`. Its ``leaks`` each name a line of code and a fix, and it prints as tables.

    Examples:
        >>> import torch
        >>> [leak.kind for leak in inspect(lambda x: x + torch.ones(3), torch.rand(3)).leaks]
        ['device']
        >>> inspect(lambda x: x + x.new_ones(3), torch.rand(3)).leaks
        []
    """
    # Reading a file needs no torch, whose import would take most of the time.
    if isinstance(subject, str | os.PathLike):
        from covary.inspection.files import read_file

        return read_file(subject)

    from covary.inspection.graphs import read_graph
    from covary.inspection.pyro_steps import step_of, uncompiled
    from covary.inspection.running import run

    with uncompiled():
        return read_graph(subject) or run(step_of(subject), inputs, options)
