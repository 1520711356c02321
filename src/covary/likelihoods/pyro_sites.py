"""A likelihood's part of a Pyro model and guide."""

import inspect
import sys
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from torch import Tensor
from torch.distributions import Distribution, Independent

from covary._runtime.capture import capturing, uncaptured
from covary.distributions.base import load_pyro
from covary.errors import ShapeError
from covary.likelihoods.targets import filled, observed_entries


class PyroSites:
    """The sites ``<name_prefix>.f`` and ``.y``, in a plate over the points. Override these to add sites of your own."""

    num_data = 0
    """The number of training points in all, to which a minibatch is scaled up. Zero leaves it as it is."""
    name_prefix = ""

    def pyro_guide(self, function_dist: Distribution, target: Tensor, *args: Any, **kwargs: Any) -> None:
        """Sample f from ``function_dist``, the result of the model's ``pyro_guide``. ``target`` is unused."""
        pyro = load_pyro()
        with pyro.plate(f"{self.name_prefix}.data_plate", dim=-1):
            pyro.sample(f"{self.name_prefix}.f", function_dist)

    def pyro_model(self: Any, function_dist: Distribution, target: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        """Sample f from ``function_dist``, the result of the model's ``pyro_model``, and observe ``target [..., n]``.

        Further arguments go to ``forward``.
        """
        pyro = load_pyro()
        if target is not None:
            self._covary_check_targets(target, function_dist)
        with pyro.plate(f"{self.name_prefix}.data_plate", dim=-1):
            function_samples = pyro.sample(f"{self.name_prefix}.f", function_dist)
            output_dist = self(function_samples, *args, **kwargs)
            if function_dist.event_shape and _is_entrywise(output_dist, function_samples):
                output_dist = pyro.distributions.Independent(output_dist, 1)  # the plate is over the points alone
            return self.sample_target(output_dist, target)

    def sample_target(self: Any, output_dist: Distribution, target: Tensor) -> Tensor:
        """Observe ``target`` under ``output_dist``, whose last batch dimension is the points. None draws it."""
        pyro, event_rank = load_pyro(), len(output_dist.event_shape)
        count: Any = output_dist.batch_shape[-1]
        checkable = not capturing() and isinstance(target, Tensor) and not event_rank
        if checkable and count > 1 and target.shape[-2:] == (count, 1):
            raise ShapeError(f"targets has shape {tuple(target.shape)}. Flatten that column with .squeeze(-1).")
        observed, mask = observed_entries(target), nullcontext()
        if observed is not None:
            target = filled(target, observed, self._covary_typical_target)
            if isinstance(output_dist, Independent) and not output_dist.base_dist.event_shape:
                # A point's other outputs still count.
                each = pyro.distributions.MaskedDistribution(output_dist.base_dist, observed)
                output_dist = pyro.distributions.Independent(each, event_rank)
            else:
                mask = pyro.poutine.mask(mask=observed.flatten(-event_rank).all(-1) if event_rank else observed)
        # In a trace the count is a tensor, so the scale follows the size of each minibatch.
        scale = self.num_data / (count.double() if isinstance(count, Tensor) else count) if self.num_data else 1.0
        with pyro.poutine.scale(scale=scale), mask:
            return pyro.sample(f"{self.name_prefix}.y", output_dist, obs=target)


def _is_entrywise(output_dist: Distribution, function_samples: Tensor) -> bool:
    """Whether there is one scalar observation for each entry of ``function_samples [..., n, t]``."""
    with uncaptured():
        batch, shape = (tuple(map(int, sizes)) for sizes in (output_dist.batch_shape, function_samples.shape))
    return not output_dist.event_shape and len(batch) >= len(shape) and batch[-2:] == shape[-2:]


def particles(likelihood: Any, samples: Tensor, function_dist: Distribution) -> AbstractContextManager[Any]:
    """A plate over the samples of f, so that a ``pyro.sample`` in a user's ``forward`` is drawn afresh for each."""
    pyro: Any = sys.modules.get("pyro")
    if pyro is None or capturing() or not _uses_pyro(pyro, type(likelihood)):
        return nullcontext()
    dim = max(len(function_dist.event_shape) - 1, 0) - samples.dim()
    if samples.dim() <= len(function_dist.batch_shape + function_dist.event_shape):
        return nullcontext()
    with pyro.poutine.block():  # the plate is not one of the model's sites
        return pyro.plate(f"{likelihood.name_prefix}.num_particles_vectorized", len(samples), dim=dim)


def _uses_pyro(pyro: Any, kind: Any) -> bool:
    """Whether the file that defines ``forward`` imports Pyro. Plates are shared by all threads, so others get none."""
    names = getattr(inspect.unwrap(kind.forward), "__globals__", {})
    return any(value is pyro or value is pyro.sample for value in list(names.values()))
