"""Step sizes for periods and frequencies. The objective's peaks in them are narrow, so a long step lands on another."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from covary import kernels
from covary._runtime.registries import own_parameters
from covary.kernels.spectrum import resolution
from covary.module.base import constrained_value


class Peak(NamedTuple):
    """A kernel's period or frequency. ``width`` is the relative change that shifts the last cycle by a quarter."""

    kernel: kernels.Kernel
    raw: str
    width: Tensor

    @property
    def parameter(self) -> Tensor:
        return self.kernel.get_parameter(self.raw)

    def raw_width(self) -> Tensor:
        """The ``width`` as a change in the raw parameter."""
        with torch.enable_grad():
            value = constrained_value(self.kernel, self.raw)
            (slope,) = torch.autograd.grad(value.sum(), self.parameter)
        most = self.parameter.detach().abs().clamp_min(1)  # beside a bound, the slope vanishes
        return (self.width.to(value) * value.detach() / slope).abs().fmin(most)


def peaks(features: Mapping[Any, Tensor]) -> Iterator[Peak]:
    """A `Peak` for each trainable period or frequency at its current value, given the inputs that reach each kernel."""
    for kernel, x in features.items():
        if isinstance(kernel, kernels.PeriodicKernel):
            raw, rate = "raw_period_length", 1 / kernel.period_length
        elif isinstance(kernel, kernels.CosineKernel):
            raw, rate = "raw_period_length", 0.5 / kernel.period_length
        elif isinstance(kernel, kernels.SpectralMixtureKernel):
            raw, rate = "raw_mixture_means", kernel.mixture_means
        else:
            continue
        if raw in own_parameters(kernel) and kernel.get_parameter(raw).requires_grad and x.numel():
            span = resolution(x)[1]
            cycles = rate.detach().cpu().double().abs() * (span.max() if rate.shape[-1] == 1 else span)
            yield Peak(kernel, raw, 1 / (4 * cycles).clamp_min(1))
