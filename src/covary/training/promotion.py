"""Casting a model's float32 parameters to float64, for a fit to float64 data."""

import re
from collections.abc import Callable, Sequence
from functools import cache

import torch
from torch import Tensor

from covary._runtime.randomness import forked_rng
from covary._runtime.registries import own_buffers
from covary.likelihoods.noise_models import FixedGaussianNoise
from covary.training.jitter import has_default_jitter, trains_q
from covary.training.state import named_tensors
from covary.training.undo import Undo
from covary.variational import _VariationalStrategy
from covary.variational.fitting import set_fitted_jitter


def promote(trained: torch.nn.Module, data: Sequence[Tensor], call: Callable[[], object]) -> None:
    """If the data is float64, cast the whole model, or else covary's own parts: the first with which ``call`` runs.

    A float32 network that gets float32 inputs must stay as it is, and so must the inducing points that pass through it.
    """
    if all(t.dtype != torch.float64 for t in data) or all(
        t.dtype != torch.float32 for t in named_tensors(trained).values()
    ):
        return
    everything = [module for module in trained.modules() if not isinstance(module, FixedGaussianNoise)]
    own = [
        m for m in everything if type(m).__module__.startswith("covary.") and not isinstance(m, _VariationalStrategy)
    ]
    for modules in everything, own:
        if _runs(trained, modules, call, data[0].device):
            strategies = {module: module.jitter_val for module in modules if has_default_jitter(module)}
            _cast(modules)
            for strategy, jitter in strategies.items():
                if strategy.jitter_val != jitter:  # a model that loads the state dict may be in float32 again
                    set_fitted_jitter(strategy, strategy.jitter_val if trains_q(strategy) else jitter)
            return


def _runs(
    trained: torch.nn.Module, modules: list[torch.nn.Module], call: Callable[[], object], device: torch.device
) -> bool:
    """Whether ``call`` runs without a dtype error once these modules are cast. The model is restored afterwards."""
    undo = Undo(trained)
    try:
        _cast(modules)
        with torch.no_grad(), forked_rng(device):
            call()
    except Exception as error:  # any other fault is for the fit to report, in its own words
        return not re.search(r"dtype|double|float(32|64)", str(error), re.IGNORECASE)
    finally:
        undo()
    return True


def _cast(modules: list[torch.nn.Module]) -> None:
    wide = cache(Tensor.double)  # so that tied buffers stay tied
    for module in modules:
        for parameter in module.parameters(recurse=False):
            if parameter.dtype == torch.float32:
                gradient, parameter.grad = parameter.grad, None
                parameter.data = parameter.data.double()
                parameter.grad = None if gradient is None else gradient.double()
        for name, buffer in module.named_buffers(recurse=False, remove_duplicate=False):
            if buffer.dtype == torch.float32:
                own_buffers(module)[name] = wide(buffer)
