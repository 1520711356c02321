"""How a model holds S draws of its hyperparameters: as a new first batch dimension.

Built-in modules broadcast over it. A user's module need not, so a probe compares the batch with the draws taken one at
a time, and where they differ ``forward`` runs once for each draw.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from covary._runtime.binding import module_tensors, with_module_tensors
from covary._runtime.registries import own_buffers, own_parameters
from covary._runtime.tensors import broadcast_shapes
from covary.covariance import Stack
from covary.distributions import MultivariateNormal
from covary.distributions.warped import unwarped
from covary.errors import ShapeError
from covary.kernels import Kernel
from covary.models.base import draws_of
from covary.models.exact_conditioning import with_noise
from covary.posterior.pairing import FORWARD_ERRORS, agree
from covary.posterior.prior import prior_at

_PROBED_POINTS = 5


@dataclass(frozen=True)
class Draws:
    """How a model's parameters are laid out while it holds ``count`` draws."""

    count: int
    rank: int
    """How many batch dimensions the model has of its own. They follow the draws."""
    shapes: dict[str, torch.Size]
    """The shape of one draw of each tensor that holds them."""
    batches: dict[str, torch.Size]
    """The batch shape that each module which broadcasts had before."""
    apart: bool
    """Whether ``forward`` must be run for each draw."""

    def make_room(self, x: Tensor) -> Tensor:
        """Test points with room for the draws after any batch dimensions of their own."""
        return x.unsqueeze(-3 - self.rank) if x.dim() > 2 + self.rank else x

    def require_broadcastable(self, inputs: Sequence[Tensor]) -> None:
        """Refuse points with a batch dimension of their own where the draws are."""
        for x in inputs:
            if x.dim() > 2 + self.rank and self.count > 1 and x.shape[-3 - self.rank] not in (1, self.count):
                raise ShapeError(
                    f"Points of shape {tuple(x.shape)} do not broadcast against the model's {self.count} draws.\n"
                    f"Make room for those with x.unsqueeze({-3 - self.rank}). model.mixture(x) does so by itself."
                )

    def stacked(
        self, model: torch.nn.Module, forward: Callable[..., MultivariateNormal], inputs: Sequence[Tensor]
    ) -> MultivariateNormal:
        """The batch of priors, from ``forward(model, *inputs)`` at each draw."""
        names = [name + suffix for name in self.shapes for suffix in ("", "_folded")]
        drawn = {id(_tensor(model, name)) for name in names}
        tensors, axis = module_tensors(model), -3 - self.rank
        inputs = [
            x.expand(*x.shape[:axis], self.count, *x.shape[axis + 1 :]) if x.dim() >= -axis else x for x in inputs
        ]
        priors = [
            forward(
                with_module_tensors(model, [tensor[i] if id(tensor) in drawn else tensor for tensor in tensors]),
                *[x.select(axis, i) if x.dim() >= -axis else x for x in inputs],
            )
            for i in range(self.count)
        ]
        locs, covariances = [p.loc for p in priors], [p.lazy_covariance for p in priors]
        while locs[0].dim() <= self.rank:  # only the targets or the noise have this batch dimension
            locs, covariances = [loc.unsqueeze(0) for loc in locs], [part.unsqueeze(0) for part in covariances]
        loc, covariance = torch.stack(locs, axis + 1), Stack(*covariances)
        for dim in range(-3, axis, -1):
            covariance = covariance.transpose(dim, dim - 1)  # type: ignore[assignment]
        return priors[0].with_moments(loc, covariance)


def load(model: Any, values: Mapping[str, Tensor]) -> None:
    """Make a model a batch, given raw ``values [S, *shape]`` for some parameters. If that fails, it is as it was."""
    if model.train_inputs is None or model.train_targets is None:
        raise ValueError("The model has no training data. Call set_train_data before loading draws.")
    trial = copy.deepcopy(model)
    unload(trial)
    count = len(next(iter(values.values())))
    with torch.no_grad():
        first, last = (_probe(_assign(trial, {name: value[i] for name, value in values.items()})) for i in (0, -1))
        draws = Draws(count, first[0].dim() - 1, {}, {}, False)
        for apart in (False, True):
            with suppress(*FORWARD_ERRORS):
                found = _probe(_batched(copy.deepcopy(trial), values, replace(draws, apart=apart)))
                ends = ([moment[i] for moment in found] for i in (0, -1))
                if len(found[0]) == count and all(map(agree, ends, (first, last))):
                    unload(model)
                    _batched(model, values, replace(draws, apart=apart))
                    return
    raise ShapeError(
        f"{type(model).__name__} cannot hold a batch of draws of {', '.join(values)}.\n"
        "Write its likelihood so that a first batch dimension on those parameters broadcasts."
    )


def described(draws: Draws) -> Tensor:
    """What a state dict needs besides the parameters, for `restore`."""
    return torch.tensor([draws.count, draws.rank, draws.apart], device="cpu")


def restore(model: Any, description: Tensor | None, saved: Mapping[str, Tensor]) -> None:
    """Give a model the draws, or the lack of them, of the one whose parameters were ``saved``."""
    if all(value.shape == _tensor(model, name).shape for name, value in saved.items()):
        return
    unload(model)
    drawn = {name: value for name, value in saved.items() if value.dim() > _tensor(model, name).dim()}
    if description is not None and drawn:
        count, rank, apart = map(int, description)
        shapes = {name: torch.Size((count, *_tensor(model, name).shape)) for name in drawn}
        if all(value.numel() == shapes[name].numel() for name, value in drawn.items()):  # or torch names the misfit
            values = {name: value.reshape(shapes[name]) for name, value in drawn.items()}
            _batched(model, values, Draws(count, rank, {}, {}, bool(apart)))


def adopt(model: Any) -> None:
    """Take the one batch dimension that all of a model's parameters have for its draws."""
    shapes = {name: parameter.shape[1:] for name, parameter in model.named_parameters()}
    batches = {path: batch[1:] for path, module in model.named_modules() if (batch := _own_batch(module))}
    model._covary_draws = Draws(len(next(model.parameters())), 0, shapes, batches, apart=False)


def unload(model: Any) -> None:
    """Keep only the last draw, in the shapes that the model had before."""
    draws: Draws | None = draws_of(model)
    if draws is not None:
        _assign(model, {name: _tensor(model, name)[-1].reshape(shape) for name, shape in draws.shapes.items()})
        for path, batch in draws.batches.items():
            model.get_submodule(path).batch_shape = batch
        model._covary_draws = None


def _batched(model: Any, values: Mapping[str, Tensor], draws: Draws) -> Any:
    """Give the parameters and their modules a first batch dimension for the draws, in place."""
    values, batches = dict(values), {}
    shapes = {name: _tensor(model, name).shape for name in values}
    owners = {name.rpartition(".")[0] for name in values}
    noise = set(model.likelihood.modules())
    families = {path: module for path in owners if (module := model.get_submodule(path)) in noise or not draws.apart}
    ranks = {path: len(batch) for path, module in families.items() if (batch := _own_batch(module)) is not None}
    for path, module in families.items():
        if path in ranks:  # all of its parameters share its batch shape
            batches[path] = _own_batch(module)
            together = (
                module._covary_batched_tensors() if isinstance(module, Kernel) else module.parameters(recurse=False)
            )
            for name in (name for tensor in together for name in _names_of(tensor, model) if name not in values):
                shapes[name] = _tensor(model, name).shape
                values[name] = _tensor(model, name).expand(draws.count, *shapes[name])
    # Under a task kernel, say, a module's batch is longer than the model's, and the draws go before the longest.
    depth = max([draws.rank, *(len(batch) for m in model.modules() if (batch := _own_batch(m)) and m not in noise)])
    for name, shape in shapes.items():
        path = name.rpartition(".")[0]
        wanted = draws.rank if families.get(path) in noise else depth
        room = [1] * (wanted - ranks.get(path, wanted))
        values[name] = values[name].reshape(draws.count, *room, *shape)
        if path in batches:
            families[path].batch_shape = torch.Size((draws.count, *room, *batches[path]))
    _assign(model, values)
    model._covary_draws = replace(draws, shapes=shapes, batches=batches)
    return model


def _own_batch(module: torch.nn.Module) -> Any:
    return vars(module).get("_batch_shape" if isinstance(module, Kernel) else "batch_shape")


def _names_of(tensor: Tensor, model: torch.nn.Module) -> list[str]:
    return [name for name, own in (*model.named_parameters(), *model.named_buffers()) if own is tensor]


def _tensor(model: torch.nn.Module, name: str) -> Any:
    path, _, own = name.rpartition(".")
    return getattr(model.get_submodule(path), own, None)


def _assign(model: Any, values: Mapping[str, Tensor]) -> Any:
    for name, value in values.items():
        path, _, own = name.rpartition(".")
        module, old = model.get_submodule(path), _tensor(model, name)
        new = value.detach().to(old).clone(memory_format=torch.contiguous_format)
        # A new tensor, since autograd remembers the shape of an old one. Every module that shares it gets it.
        new = torch.nn.Parameter(new, old.requires_grad) if own in own_parameters(module) else new
        stores: list[Any] = [registry(part) for part in model.modules() for registry in (own_parameters, own_buffers)]
        for store in stores:
            store.update({key: new for key, tensor in store.items() if tensor is old})
        getattr(module, "_covary_defaults", {}).pop(own, None)
    return model


def _probe(model: Any) -> list[Tensor]:
    """The mean of the training targets, and the corner of their covariance, with any batch that only they have."""
    observed = unwarped(with_noise(model.eval(), prior_at(model, *model.train_inputs)))
    corner = slice(0, _PROBED_POINTS * observed.outputs_per_point)
    loc, matrix = observed.loc, observed.lazy_covariance_matrix.submatrix(corner, corner).to_dense()
    batch = broadcast_shapes(loc.shape[:-1], model.train_targets.shape[: -len(observed.event_shape)])
    return [loc.expand(*batch, -1), matrix.expand(*batch, -1, -1)]
