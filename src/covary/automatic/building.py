"""Kernels for a table's columns, with weak priors on the scale of standardised data."""

import copy
import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from covary import kernels
from covary._runtime.overrides import has_custom_call, is_overridden
from covary.automatic.columns import Column
from covary.automatic.kernel_text import KERNELS, Terms, parse
from covary.automatic.models import CategoriesKernel, Data
from covary.automatic.seasons import Season, seasons
from covary.constraints import GreaterThan, Interval
from covary.kernels import Kernel
from covary.kernels.stationary import Stationary
from covary.likelihoods import GaussianLikelihood
from covary.priors import LogNormalPrior

NOISE_FLOOR = 1e-6
_MIN_PERIODIC_LENGTHSCALE = 0.05  # a shorter one needs too many harmonics in the state-space solver


def _weak_prior(mode: float, log_std: float) -> LogNormalPrior:
    """The log-normal prior with this mode, whose logarithm has this standard deviation."""
    return LogNormalPrior(math.log(mode) + log_std**2, log_std)


def noise_model() -> GaussianLikelihood:
    """A Gaussian likelihood with a weak prior, for standardized targets."""
    return GaussianLikelihood(_weak_prior(0.05, 2.0), GreaterThan(NOISE_FLOOR)).double()


def _scaled(kernel: Kernel, variance: float = 1.0, log_std: float = 3.0) -> kernels.ScaleKernel:
    """The kernel times an outputscale whose prior has its mode at ``variance``."""
    return kernels.ScaleKernel(kernel, outputscale_prior=_weak_prior(variance, log_std)).double()


def _from_object(kernel: Kernel) -> Kernel:
    """A float64 copy of the user's kernel, with an outputscale if it has none."""
    if kernel.batch_shape:
        raise ValueError(f"The kernel must have no batch_shape, but has {tuple(kernel.batch_shape)}.")
    own = copy.deepcopy(kernel).double()
    return own if any(isinstance(part, kernels.ScaleKernel) for part in own.modules()) else _scaled(own)


def unused_columns(kernel: Any, columns: Sequence[Column]) -> list[int]:
    """The number and date columns that the ``active_dims`` of a kernel object leave out."""
    numbers = [i for i, column in enumerate(columns) if column.kind != "category"]
    return sorted(set(numbers) - _columns_read(kernel, numbers)) if isinstance(kernel, Kernel) else []


def _columns_read(kernel: Any, given: list[int]) -> set[int]:
    if is_overridden(kernel, "__call__"):  # it may ignore active_dims
        return set(given)
    if kernel.active_dims is not None:  # one that is out of range gets its error from the kernel
        given = [given[i] for i in kernel.active_dims.reshape(-1).tolist() if -len(given) <= i < len(given)]
    # A ScaleKernel has taken over its base's active_dims.
    while type(kernel) is kernels.ScaleKernel and not has_custom_call(kernel):
        kernel = kernel.base_kernel
    if type(kernel) in (kernels.AdditiveKernel, kernels.ProductKernel) and not has_custom_call(kernel):
        return {column for part in kernel.kernels for column in _columns_read(part, given)}
    return set(given)


class KernelBuilder:
    """Makes kernels over the number and date columns, and then joins them with one over the categories."""

    def __init__(self, columns: Sequence[Column], data: Data) -> None:
        self.numbers = [i for i, column in enumerate(columns) if column.kind != "category"]
        self.categories = [i for i, column in enumerate(columns) if column.kind == "category"]
        dates = [i for i in self.numbers if columns[i].kind == "date"]
        self.time = dates[0] if dates else self.numbers[0] if len(self.numbers) == 1 else None
        """The column along which there may be a trend and seasons."""
        self.seasons: list[Season] = []
        if self.time is not None:
            times, series = data.x[:, self.time].cpu().numpy(), data.y.reshape(-1, len(data))[0].cpu().numpy()
            self.seasons, self.unit = seasons(times, series, bool(dates)), data.scale[self.time].item()

    def first_terms(self, kernel: str | Kernel | None) -> list[Kernel]:
        """The user's kernel, or the one that a search starts from. There is none if all columns are categories."""
        if kernel is None:
            return [self.term("matern52")] if self.numbers else []
        if not self.numbers:
            raise ValueError("A kernel acts on the number and date columns, and there are none. Leave it out.")
        return [self._from_text(parse(kernel), iter(self.seasons)) if isinstance(kernel, str) else _from_object(kernel)]

    def _named(self, name: str, along_time: bool = False) -> Kernel:
        if name == "constant":
            return kernels.ConstantKernel().double()
        own = None
        if along_time and self.time is not None and len(self.numbers) > 1:
            own = [self.numbers.index(self.time)]
        count = len(own or self.numbers)
        prior = (
            {} if name == "linear" else {"lengthscale_prior": _weak_prior(math.sqrt(count), 1.0 if count > 1 else 2.0)}
        )
        return KERNELS[name](ard_num_dims=count, active_dims=own, **prior).double()

    def term(self, name: str) -> Kernel:
        """The main term, from a key of `KERNELS`.

        Alone, it should explain a variance of about one. Beside a trend and seasons, its outputscale's prior is wide.
        """
        return _scaled(self._named(name), log_std=0.5 if self.time is None else 3.0)

    def trend(self) -> Kernel:
        """A Matérn-5/2 term whose lengthscale exceeds the data's time span, so that a forecast continues the slope."""
        return _scaled(self._slow("matern52", 10.0, log_std=0.7), 10.0).initialize(outputscale=10.0)

    def season(self, season: Season) -> Kernel:
        """A periodic kernel times a slow Matérn-1/2: a cycle whose shape drifts like a random walk."""
        return _scaled(self._periodic(season) * self._slow("matern12", 30.0, log_std=2.0)).initialize(outputscale=0.1)

    def with_smooth_drift(self, season: Any) -> Kernel:
        """A fitted `season` with a Matérn-3/2 drift instead, so that a forecast continues the cycle's growth."""
        periodic, _ = season.base_kernel.kernels
        term = _scaled(periodic * self._slow("matern32", 10.0, log_std=2.0))
        return term.initialize(outputscale=season.outputscale.detach())

    def _slow(self, name: str, length: float, log_std: float) -> Kernel:
        """A kernel along time, whose lengthscale starts at ``length`` and has a prior there."""
        kernel = self._named(name, along_time=True).initialize(lengthscale=length)
        kernel.register_prior("lengthscale_prior", _weak_prior(length, log_std), "lengthscale")
        return kernel

    def _periodic(self, season: Season | None) -> Kernel:
        kernel = self._named("periodic", along_time=True)
        kernel.register_constraint("raw_lengthscale", GreaterThan(_MIN_PERIODIC_LENGTHSCALE).double())
        if season is not None:
            period, ratio = season.period / self.unit, 1 + season.tolerance
            if season.tolerance:  # the evidence has an optimum near every frequency
                kernel.register_constraint("raw_period_length", Interval(period / ratio, period * ratio).double())
            kernel.initialize(period_length=period, lengthscale=2.0)
            kernel.get_parameter("raw_period_length").requires_grad_(bool(season.tolerance))
        return kernel

    def _from_text(self, terms: Terms, unused: Iterator[Season]) -> Kernel:
        """Each product gets an amplitude, and each ``periodic`` starts at the next of the seasons."""

        def factor(part: "str | Terms") -> Kernel:
            if isinstance(part, list):
                return self._from_text(part, unused)
            return self._periodic(next(unused, None)) if part == "periodic" else self._named(part)

        products = [[factor(part) for part in term] for term in terms]
        return kernels.AdditiveKernel(*[_scaled(kernels.ProductKernel(*factors)) for factors in products])

    def reset_lengthscales(self, terms: Sequence[Kernel], likelihood: GaussianLikelihood) -> None:
        """Cap the lengthscales and halve the noise after a fit to few rows, which may take weak effects for noise.

        Once a lengthscale is long its gradient is flat, and more rows would not bring it back.
        """
        for kernel in (part for term in terms for part in term.modules() if isinstance(part, Stationary)):
            kernel.lengthscale = kernel.lengthscale.clamp(max=2 * math.sqrt(len(self.numbers)))
        likelihood.noise = (likelihood.noise / 2).clamp(min=2 * NOISE_FLOOR)

    def joined(self, terms: Sequence[Kernel], categories: Kernel | None) -> Kernel:
        """The sum of the terms, times the kernel from `over_categories`."""
        total = terms[0] if len(terms) == 1 and categories is None else kernels.AdditiveKernel(*terms)
        if categories is None or not terms:
            return categories or total
        total.active_dims = torch.tensor(self.numbers)
        return kernels.ProductKernel(total, categories)

    def over_categories(self) -> Kernel | None:
        """The kernel over the category columns, or None if there are none."""
        if not self.categories:
            return None
        count = len(self.categories)
        kernel = CategoriesKernel(
            count, active_dims=self.categories, lengthscale_prior=_weak_prior(2.0 * count, 2.0)
        ).double()
        kernel.initialize(lengthscale=2.0 * count)
        return kernel if self.numbers else _scaled(kernel)
