"""Using torch's own generators, which likelihoods and dropout draw from, and leaving them as they were."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import torch
from torch import Tensor


class DeviceGenerator:
    """An accelerator's default generator, which only some backends expose as a ``torch.Generator``."""

    def __init__(self, device: torch.device) -> None:
        self.device, self.backend = device, getattr(torch, device.type)

    def get_state(self) -> Tensor:
        return self.backend.get_rng_state(self.device)

    def set_state(self, state: Tensor) -> None:
        self.backend.set_rng_state(state, self.device)

    def manual_seed(self, seed: int) -> None:
        # A backend seeds its current device. Apple's has only one, and no way to choose.
        with getattr(self.backend, "device", nullcontext)(self.device):
            self.backend.manual_seed(seed)


def generators(*devices: torch.device) -> list[torch.Generator | DeviceGenerator]:
    """The CPU's generator, and then those of these devices."""
    drawing = [each for each in dict.fromkeys(devices) if hasattr(getattr(torch, each.type, None), "get_rng_state")]
    return [torch.default_generator, *map(DeviceGenerator, drawing)]


def accelerators_in_use() -> list[torch.device]:
    """The devices besides the CPU that may hold tensors. Asking starts none of them."""
    if (accelerator := torch.accelerator.current_accelerator()) is None:
        return []
    backend = torch.get_device_module(accelerator)
    started = getattr(backend, "is_initialized", backend.is_available)()
    return [torch.device(accelerator.type, index) for index in range(backend.device_count() if started else 0)]


@contextmanager
def forked_rng(*devices: torch.device) -> Iterator[None]:
    """Put the CPU's generator back afterwards, and those of these devices."""
    saved = [(generator, generator.get_state()) for generator in generators(*devices)]
    try:
        yield
    finally:
        for generator, state in saved:
            generator.set_state(state)


@contextmanager
def seeded(seed: int, *devices: torch.device) -> Iterator[None]:
    """Seed the CPU's generator and those of these devices, for the length of the block."""
    with forked_rng(*devices):
        for generator in generators(*devices):
            generator.manual_seed(seed)
        yield
