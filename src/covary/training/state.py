"""Snapshots of a model's tensors, and the fingerprints by which checkpoints and processes recognize a fit."""

import hashlib
import json
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from covary._runtime import processes
from covary._runtime.registries import own_buffers, own_parameters
from covary.constraints import Interval, buffers_as_built
from covary.likelihoods.noise_models import FixedGaussianNoise
from covary.priors import Prior

State = dict[str, Tensor]


def named_tensors(root: torch.nn.Module) -> State:
    """Parameters and buffers by name, except known noise, which counts as data."""
    return {
        f"{path}.{name}": tensor
        for path, module in root.named_modules()
        if not isinstance(module, FixedGaussianNoise)
        for name, tensor in (*own_parameters(module).items(), *own_buffers(module).items())
        if tensor is not None
    }


def untrained_digests(root: torch.nn.Module, state: State | None = None) -> dict[str, str]:
    """A digest of each buffer and fixed parameter, or of its entry in ``state``."""
    tensors = named_tensors(root)
    trainable = {name for name, t in tensors.items() if isinstance(t, torch.nn.Parameter) and t.requires_grad}
    return {name: digest([t]) for name, t in (tensors if state is None else state).items() if name not in trainable}


def known_noise(root: torch.nn.Module) -> list[Tensor]:
    return [module.noise for module in root.modules() if isinstance(module, FixedGaussianNoise)]


def snapshot(root: torch.nn.Module) -> State:
    """Copies of the `named_tensors`."""
    return {name: tensor.detach().clone() for name, tensor in named_tensors(root).items()}


def restore(root: torch.nn.Module, state: State) -> None:
    """Copy a `snapshot` back in place. Entries that are missing or have another shape are skipped."""
    for name, tensor in named_tensors(root).items():
        saved = state.get(name)
        if saved is not None and saved.shape == tensor.shape and not torch.equal(tensor, saved.to(tensor.device)):
            tensor.data.copy_(saved)


def digest(tensors: Iterable[Tensor], description: Any = None) -> str:
    """A SHA-256 hash of the tensors' dtypes, shapes and bytes, and of any JSON description."""
    found = hashlib.sha256(json.dumps(description).encode())
    for tensor in tensors:
        found.update(f"{tensor.dtype}{tuple(tensor.shape)}".encode())
        found.update(processes.as_bytes(tensor).cpu().numpy().data)
    return found.hexdigest()


def structure(root: torch.nn.Module) -> dict[str, str]:
    """Each module's class and each parameter's dtype and shape, by name. Not values, which may start at random."""
    parts = {name: type(module).__name__ for name, module in root.named_modules()}
    return parts | {
        name: f"{p.dtype} {list(p.shape)}" + " fixed" * (not p.requires_grad) for name, p in root.named_parameters()
    }


def fixed_values(root: torch.nn.Module) -> dict[str, Any]:
    """A fingerprint of what affects the objective but is not trained: fixed parameters, bounds, priors and options."""
    found: dict[str, Any] = {name: digest([p]) for name, p in root.named_parameters() if not p.requires_grad}
    for name, module in root.named_modules():
        if isinstance(module, Interval | Prior):
            found[name] = digest(buffers_as_built(module) if isinstance(module, Interval) else module.buffers())
        found |= {
            f"{name}.{key}": value
            for key in ("nu", "q", "power", "shift", "beta", "gamma", "num_data", "jitter_val")
            if isinstance(value := vars(module).get(key), int | float)
        }
    return found
