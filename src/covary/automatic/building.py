"""Kernels for a table's columns, with weak priors on the scale of standardised data."""

import copy
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch

from covary import kernels
from covary._runtime import sizes
from covary._runtime.overrides import has_custom_call, is_overridden
from covary.automatic.columns import Column
from covary.automatic.effects import CategoryEffectsKernel, EffectsKernel
from covary.automatic.kernel_text import KERNELS, Terms, as_text, parse
from covary.automatic.models import CategoriesKernel, Data, Scaling
from covary.automatic.seasons import Season, seasons
from covary.constraints import GreaterThan, Interval
from covary.kernels import Kernel
from covary.kernels.stationary import Stationary
from covary.likelihoods import GaussianLikelihood
from covary.priors import LogNormalPrior

NOISE_FLOOR = 1e-6
_SKEWED, _SYMMETRIC = 0.75, 0.3
# The hyperparameter that each column gets for itself, and how far its logarithm is expected to be from the shared one.
_UNPOOLED: dict[type, tuple[str, float]] = {
    kernels.MaternKernel: ("lengthscale", 1.0),
    CategoriesKernel: ("lengthscale", 1.5),
    EffectsKernel: ("variance", 1.5),
    CategoryEffectsKernel: ("variance", 1.5),
}
_MIN_PERIODIC_LENGTHSCALE = 0.05  # a shorter one needs too many harmonics in the state-space solver


def _weak_prior(mode: float, log_std: float) -> LogNormalPrior:
    """The log-normal prior with this mode, whose logarithm has this standard deviation."""
    return LogNormalPrior(math.log(mode) + log_std**2, log_std)


def _width_prior() -> LogNormalPrior:
    return _weak_prior(2.0, 0.7)


def noise_model() -> GaussianLikelihood:
    """A Gaussian likelihood with a weak prior, for standardized targets."""
    return GaussianLikelihood(_weak_prior(0.5, 3.0), GreaterThan(NOISE_FLOOR)).double()


def _scaled(kernel: Kernel, variance: float = 1.0, log_std: float = 3.0) -> kernels.ScaleKernel:
    """The kernel times an outputscale whose prior has its mode at ``variance``."""
    return kernels.ScaleKernel(kernel, outputscale_prior=_weak_prior(variance, log_std)).double()


def _part(kind: Any, columns: list[int], name: str, mode: float, log_std: float, is_shared: bool = False) -> Kernel:
    """A kernel on these columns, with a prior on the hyperparameter of this ``name``."""
    kernel = kind(ard_num_dims=None if is_shared else len(columns), active_dims=columns)
    kernel.register_prior(f"{name}_prior", _weak_prior(mode, log_std), name)
    return kernel.double()


def _shared(kind: Any, columns: list[int], name: str, mode: float) -> Kernel:
    """A `_part` whose columns share that hyperparameter."""
    log_std = 1.0 if name == "lengthscale" and len(columns) > 1 else 2.0
    kernel = _part(kind, columns, name, mode, log_std, is_shared=True)
    # With few columns the evidence has optima at several scales, which `fit` searches if it has no start.
    return kernel if name == "lengthscale" and len(columns) <= 3 else kernel.initialize(**{name: mode})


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


def bent_scaling(data: Data, columns: Sequence[Column]) -> Scaling:
    """The data's scaling, with each skewed number column bent toward a logarithm until it is nearly symmetric.

    Otherwise a few large values would set the scale, and all the rest would lie within one lengthscale.
    """
    x = data.x[:: 1 + len(data) // sizes.AUTO_NOISE_ROWS].cpu().numpy()
    origin, width = np.zeros((2, len(columns)))
    for i, (column, values) in enumerate(zip(columns, x.T, strict=True)):
        if column.kind == "number" and len(np.unique(values)) > 2 and abs(skew := _skewness(values)) > _SKEWED:
            starts_at_zero = 0 <= values.min() < np.median(values) / 4
            origin[i] = values.max() if skew < 0 else 0 if starts_at_zero else values.min()
            gaps = values - origin[i]
            widths = np.quantile(np.abs(gaps[gaps != 0]), [0.9, 0.75, 0.5, 0.25, 0.1])
            width[i] = min(widths, key=lambda each: max(abs(_skewness(np.arcsinh(gaps / each))), _SYMMETRIC))
    return data.scaling.bent(data.x, *map(data.x.new_tensor, (origin, width))) if width.any() else data.scaling


def _skewness(values: np.ndarray) -> float:
    gaps = values / np.abs(values).max()  # cubes of the values themselves could overflow
    gaps -= gaps.mean()
    return float(np.mean(gaps**3) / np.mean(gaps**2) ** 1.5)


def smoothness_of(kernel: Kernel) -> str:
    """The name in `KERNELS` of a default kernel's main term, or the usual one if it has none."""
    return next((as_text(part) for part in kernel.modules() if isinstance(part, Stationary)), "matern52")


def with_smoothness(kernel: Kernel, name: str) -> Kernel:
    """A copy of a default kernel, whose main term is of another kind in `KERNELS`."""
    kernel = copy.deepcopy(kernel)
    path, old = next((path, part) for path, part in kernel.named_modules() if isinstance(part, Stationary))
    ((_, _, prior, _, _),) = old.named_priors()
    new = KERNELS[name](ard_num_dims=old.ard_num_dims, active_dims=old.active_dims, lengthscale_prior=prior)
    kernel.set_submodule(path, new.to(old.lengthscale).initialize(lengthscale=old.lengthscale.detach()))
    return kernel


class KernelBuilder:
    """Makes the kernels of a table with these columns."""

    def __init__(self, columns: Sequence[Column], data: Data) -> None:
        self.numbers = [i for i, column in enumerate(columns) if column.kind != "category"]
        self.categories = [i for i, column in enumerate(columns) if column.kind == "category"]
        self.data, self.device = data, data.x.device
        dates = [i for i in self.numbers if columns[i].kind == "date"]
        self.time = dates[0] if dates else self.numbers[0] if len(self.numbers) == 1 else None
        """The column along which a periodic kernel acts."""
        self.has_date = bool(dates)

    def plain(self, given: str | Kernel | None) -> Kernel:
        """The user's kernel, or a Matérn-5/2 with a lengthscale for each column, times that of the categories."""
        if given is not None:
            return self._given(given).to(self.device)
        spread = 1.25 if len(self.numbers) > 1 else 2.0
        return self._main(lambda kind, columns, name, mode: _part(kind, columns, name, mode, spread)).to(self.device)

    def constant(self, variance: float) -> Kernel:
        """The kernel of a target that the inputs say nothing about. It has no parameter to learn."""
        return (
            kernels.ConstantKernel().to(self.device, torch.float64).initialize(constant=variance).requires_grad_(False)
        )

    def pooled(self) -> Kernel:
        """`plain`, plus a linear term and each column's own effect. In each term, all columns share the parameters."""

        count = len(self.numbers) + len(self.categories)
        terms: list[Kernel] = [self._main(_shared)]
        if self.numbers:
            terms.append(_shared(kernels.LinearKernel, self.numbers, "variance", 0.2 / count))
        if self.numbers and count > 1:
            terms.append(_shared(EffectsKernel, self.numbers, "variance", 0.3 / count).initialize(width=2.0))
            terms[-1].register_prior("width_prior", _width_prior(), "width")
        if self.categories and count > 1:
            terms.append(_shared(CategoryEffectsKernel, self.categories, "variance", 0.2 / count))
        return kernels.AdditiveKernel(*terms).to(self.device, torch.float64)

    def linear(self) -> Kernel:
        """Ridge regression on the numbers, of which there must be some, and on the categories' indicators."""
        variance = 0.5 / (len(self.numbers) + len(self.categories))
        terms = [_shared(kernels.LinearKernel, self.numbers, "variance", variance)]
        if self.categories:
            terms.append(_shared(CategoryEffectsKernel, self.categories, "variance", variance))
        return kernels.AdditiveKernel(*terms).to(self.device, torch.float64)

    def unpooled(self, pooled: Kernel) -> Kernel:
        """A fitted `pooled` kernel with parameters for each column, whose priors draw them to the shared values.

        The slopes of the linear term still share their variance.
        """
        kernel = copy.deepcopy(pooled)
        for path, old in list(kernel.named_modules()):
            name, log_std = _UNPOOLED.get(type(old), ("", 0.0))
            if name and len(columns := old.active_dims.tolist()) > 1:
                value, kind = (
                    getattr(old, name).item(),
                    KERNELS["matern52"] if isinstance(old, Stationary) else type(old),
                )
                new = _part(kind, columns, name, value, log_std).initialize(**{name: value})
                if isinstance(old, EffectsKernel):
                    new.initialize(width=old.width.item()).register_prior("width_prior", _width_prior(), "width")
                kernel.set_submodule(path, new)
        return kernel.to(self.device)

    def _main(self, part: Callable[[Any, list[int], str, float], Kernel]) -> Kernel:
        """The term in which all columns interact. The prior puts two typical rows about a lengthscale apart."""
        count, factors = len(self.numbers) + len(self.categories), []
        if self.numbers:
            factors.append(part(KERNELS["matern52"], self.numbers, "lengthscale", 1.5 * math.sqrt(count)))
        if self.categories:
            factor = part(CategoriesKernel, self.categories, "lengthscale", 2.0 * count)
            factors.append(factor.initialize(lengthscale=2.0 * count))
        return _scaled(kernels.ProductKernel(*factors) if len(factors) > 1 else factors[0], 0.5, 2.0)

    def _given(self, given: str | Kernel) -> Kernel:
        """The user's kernel on the number and date columns, times one on any categories."""
        if not self.numbers:
            raise ValueError("A kernel acts on the number and date columns, and there are none. Leave it out.")
        kernel = self._from_text(parse(given), self._seasons()) if isinstance(given, str) else _from_object(given)
        if not self.categories:
            return kernel
        numbers, length = kernels.AdditiveKernel(kernel), 2.0 * len(self.categories)
        numbers.active_dims = torch.tensor(self.numbers)
        codes = _part(CategoriesKernel, self.categories, "lengthscale", length, 2.0)
        return kernels.ProductKernel(numbers, codes.initialize(lengthscale=length))

    def _seasons(self) -> Iterator[Season]:
        """The seasons along the time column, which are only looked for if a kernel is periodic."""
        if self.time is not None:
            times, series = self.data.x[:, self.time], self.data.y.reshape(-1, len(self.data))[0]
            yield from seasons(times.cpu().numpy(), series.cpu().numpy(), self.has_date)

    def _named(self, name: str, along_time: bool = False) -> Kernel:
        if name == "constant":
            return kernels.ConstantKernel().double()
        own = None
        if along_time and self.time is not None and len(self.numbers) > 1:
            own = [self.numbers.index(self.time)]
        count = len(own or self.numbers)
        kernel = KERNELS[name](ard_num_dims=count, active_dims=own)
        if kernel.has_lengthscale:
            prior = _weak_prior(math.sqrt(count), 1.0 if count > 1 else 2.0)
            kernel.register_prior("lengthscale_prior", prior, "lengthscale")
        return kernel.double()

    def _periodic(self, season: Season | None) -> Kernel:
        kernel = self._named("periodic", along_time=True)
        kernel.register_constraint("raw_lengthscale", GreaterThan(_MIN_PERIODIC_LENGTHSCALE).double())
        if season is not None:
            period, ratio = season.period / self.data.scale[self.time].item(), 1 + season.tolerance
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
