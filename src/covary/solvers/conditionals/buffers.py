"""Storing lists of tensors and whole covariances as buffers, so that they move, cast and export with a module."""

from collections.abc import Iterable
from typing import TypeVar

import torch
from torch import Tensor

from covary._runtime.registries import own_buffers, own_modules
from covary.covariance import Covariance

M = TypeVar("M", bound=torch.nn.Module)


def register_buffer_list(module: torch.nn.Module, name: str, tensors: Iterable[Tensor]) -> None:
    """Keep a list of tensors as the buffers ``name_0``, ``name_1`` and so on."""
    for i, tensor in enumerate(tensors):
        module.register_buffer(f"{name}_{i}", tensor)


def buffer_list(module: torch.nn.Module, name: str) -> list[Tensor]:
    """The tensors that `register_buffer_list` stored under ``name``, less any that have been dropped."""
    return [tensor for key, tensor in own_buffers(module).items() if key.startswith(f"{name}_") and tensor is not None]


def register_covariance(module: torch.nn.Module, covariance: Covariance) -> Covariance:
    """Keep copies of its tensors. The result is the template for `stored_covariance`."""
    register_buffer_list(
        module, "covariance", (tensor.clone(memory_format=torch.contiguous_format) for tensor in covariance.tensors())
    )
    return stored_covariance(module, covariance)


def stored_covariance(module: torch.nn.Module, template: Covariance) -> Covariance:
    """The expression ``template``, over the module's current buffers."""
    return template.with_tensors(buffer_list(module, "covariance"))


def with_only_buffers(module: M, names: Iterable[str]) -> M:
    """A shallow copy that shares the named buffers. Its other buffers and its submodules are None."""
    twin = torch.nn.Module.__new__(type(module))
    buffers = dict.fromkeys(own_buffers(module)) | {name: own_buffers(module)[name] for name in names}
    vars(twin).update(vars(module), _buffers=buffers, _modules=dict.fromkeys(own_modules(module)))
    return twin


def widen_to_match(stored: Tensor, prior: Covariance, cross: Covariance) -> tuple[Covariance, Covariance]:
    """The test points' covariances, cast to float64 if the ``stored`` tensor is."""
    return (prior.double(), cross.double()) if stored.dtype == torch.float64 != cross.dtype else (prior, cross)
