"""Using torch's own generators, which likelihoods and dropout draw from, without a trace."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

import torch


def generators(device: torch.device) -> list[torch.Generator]:
    return [torch.default_generator, *([torch.cuda.default_generators[device.index]] if device.type == "cuda" else [])]


def forked(*devices: torch.device) -> AbstractContextManager[None]:
    """Put the CPU's generator back afterwards, and those of these devices."""
    return torch.random.fork_rng({device.index for device in devices if device.type == "cuda"})


@contextmanager
def seeded(seed: int, device: torch.device) -> Iterator[None]:
    with forked(device):
        for generator in generators(device):
            generator.manual_seed(seed)
        yield
