"""What priors written for GPyTorch import from here."""

from collections.abc import Iterable

import torch

BUFFERED_PREFIX = "_buffered_"  # of the buffers that hold the parameters of a transformed distribution


def _bufferize_attributes(module: torch.nn.Module, attributes: Iterable[str]) -> None:
    """Turn a distribution's tensor attributes into buffers, so that they are cast, moved and saved."""
    for name in attributes:
        if name in vars(module):
            module.register_buffer(name, vars(module).pop(name).clone())
