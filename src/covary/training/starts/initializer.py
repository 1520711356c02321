"""Starting values from the scale of the data, for the parameters that the user left at their defaults."""

from contextlib import ExitStack
from functools import cache, cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from covary import kernels, settings
from covary._runtime.overrides import is_built_in, is_overridden
from covary._runtime.registries import own_parameters
from covary._runtime.tensors import broadcast_shapes
from covary.errors import ShapeError
from covary.kernels import Kernel
from covary.kernels.base import kernel_covariance
from covary.kernels.spectrum import spectral_peaks
from covary.likelihoods import LaplaceLikelihood, MultitaskGaussianLikelihood, StudentTLikelihood
from covary.likelihoods.heteroskedastic import SmoothNoise
from covary.likelihoods.noise_models import HeteroskedasticNoise, HomoskedasticNoise, MultitaskHomoskedasticNoise
from covary.means import ConstantMean, LinearMean, MultitaskMean
from covary.module import Module
from covary.module.base import constraint_of
from covary.training.objectives.coordinates import Coordinates, allowed_range, bounds_of, lacks_inverse
from covary.training.starts import periods
from covary.training.starts.defaults import default_values, is_at_default
from covary.training.starts.inducing import spread_if_cornered
from covary.training.starts.noise_floor import limit_outputscales, scale_noise_floors
from covary.training.starts.warping import started_targets
from covary.variational import LMCVariationalStrategy
from covary.variational.strategy import model_of, strategies_of

FIRST_NOISE_SHARE = 0.05
_MAX_OFFSET_FACTOR = 4  # an offset may multiply the variance that all parts share by this much. One carries the rest.
_MAX_MEAN_STEP = 10  # in standard deviations of what the mean leaves
SHAPES = "lengthscale", "period_length", "mixture_means", "mixture_scales"
"""The hyperparameters that have the units of the inputs."""
_AMPLITUDES = (
    kernels.ScaleKernel,
    kernels.ConstantKernel,
    kernels.LinearKernel,
    kernels.SpectralMixtureKernel,
    kernels.IndexKernel,
)


class Initializer:
    """Chooses initial hyperparameters from the data. It changes only those that are trainable and at their defaults.

    Args:
        model: A module whose call gives the GP prior: an exact GP in training mode, or a `PriorView`.
        inputs: The arguments of that call, each ``[..., n, d]``.
        targets: ``[..., n]``, or ``[..., n, t]`` for a multitask model.
    """

    def __init__(self, model: torch.nn.Module, inputs: tuple[Tensor, ...], targets: Tensor) -> None:
        self.model, self.inputs = model, inputs
        self.features, prior = _record_features(model, inputs)
        # A heteroskedastic noise model has targets of its own, so it is left alone.
        noise_models = [module for module in model.modules() if isinstance(module, HeteroskedasticNoise)]
        foreign = {part for module in noise_models for part in module.modules()}
        self.modules = [module for module in model.modules() if module not in foreign]
        self.free = {
            (id(module), raw) for module in self.modules for raw in default_values(module) if is_at_default(module, raw)
        }
        self.scales: dict[int, Tensor] = {}
        """The typical step in each parameter with a sign, by its ``id``. In a mean, it is one standard deviation."""
        for noise in (module for module in self.modules if isinstance(module, SmoothNoise)):
            self.scales[id(noise.values)] = noise.counts.cpu().double().sum().sqrt() / 3  # they grow with the rows
        self.centers: dict[int, Tensor] = {}
        """For the weights of each linear mean whose bias can follow them freely, the average of its features."""
        self.stretches: dict[int, Tensor] = {}
        """How many times longer those weights' steps are when it does."""
        self.chosen: dict[tuple[Any, str], Tensor] = {}
        """The parameters that have been given a value, by their module and the name of that value."""
        self.multitask = len(prior.event_shape) == 2
        mixers = (module for module in self.modules if isinstance(module, LMCVariationalStrategy))
        self.mixer = next((mixer for mixer in mixers if self.multitask and mixer.lmc_coefficients.dim() == 2), None)
        self.given_targets, self.likelihood = targets, getattr(model, "likelihood", None)
        self.warped_targets = started_targets(self.likelihood, targets, self.multitask)
        self.peaks = cache(lambda kernel, count: spectral_peaks(self.features[kernel], self.targets, count))

    @cached_property
    def targets(self) -> Tensor:
        """``[..., n]``, after any warp, with any tasks as a batch. Lazy, because class labels have no tasks."""
        return self._tasks_as_batch(self.warped_targets)

    def _tasks_as_batch(self, tensor: Tensor) -> Tensor:
        return (tensor.mT if self.multitask else tensor).detach().cpu().double()

    def first_guess(self) -> None:
        """Set the noise floor, the means and the inducing points, and start the rest smooth and with little noise."""
        self._spread_inducing_points()
        self._start_from_targets()

    def without_inputs(self) -> None:
        """Initialize only what has the targets' units, for a GP whose inputs a network has yet to learn."""
        self.free = {(owner, raw) for owner, raw in self.free if raw.removeprefix("raw_") not in SHAPES}
        # The model's mean is q's, whose first values are small only beside the prior's scale. So that is set first.
        variance = _positive_or_one(_centered_variance(self.targets))
        self._guess(variance, variance, 0 * variance)
        self._start_from_targets()

    def _start_from_targets(self) -> None:
        self._start_means()
        with torch.no_grad():
            residual = self.targets - self._tasks_as_batch(self.model(*self.inputs).mean)
        total = _centered_variance(self.targets)
        least = 1e-8 * _positive_or_one(total)  # a linear mean may fit exactly
        self.mean_square = _positive_or_one(residual.square().nanmean(-1).maximum(least))
        self.variance = _centered_variance(residual).maximum(least).minimum(total)
        scale_noise_floors(self.modules, self.variance)
        # Steps of the size of a steep trend would swamp what it leaves.
        shrink = (_MAX_MEAN_STEP * (self.variance / total).nan_to_num(1).sqrt()).max().clamp(max=1)
        means = {
            id(p) for mean in self.modules if isinstance(mean, ConstantMean | LinearMean) for p in mean.parameters()
        }
        self.scales |= {key: shrink * self.scales[key] for key in means & self.scales.keys()}
        if self.free:
            # An offset that the mean leaves is no noise. A search that starts with it as noise keeps all else there.
            shared = self.mean_square.minimum(_MAX_OFFSET_FACTOR * self.variance.where(total > 0, self.mean_square))
            self._guess(FIRST_NOISE_SHARE * shared, (1 - FIRST_NOISE_SHARE) * shared, self.mean_square - shared)

    def limit(self, space: Coordinates) -> None:
        """Keep a search from outputscales that only rounding would stop. The model must be at the space's start."""
        with torch.no_grad(), settings.debug(False):
            prior = self.model(*self.inputs).lazy_covariance.diagonal()
        # A learned level drifts with a huge outputscale, so what it leaves says nothing of the targets' size.
        levels = [mean.raw_constant for mean in self.modules if isinstance(mean, ConstantMean)]
        levels += [mean.bias for mean in self.modules if isinstance(mean, LinearMean) and mean.bias is not None]
        variance = self.variance if any(level.requires_grad for level in levels) else self.mean_square
        limit_outputscales(self.modules, space, _positive_or_one(variance), prior)

    def without_targets(self, length: float = 0.25) -> None:
        """Initialize only the lengthscales, for targets such as labels that give the latent function no scale."""
        self._spread_inducing_points()
        for kernel in self.features:
            if isinstance(kernel, Kernel) and kernel.has_lengthscale and not isinstance(kernel, kernels.PeriodicKernel):
                self._start_shape(kernel, length)

    def coordinates(self, module: torch.nn.Module, with_periods: bool = True) -> Coordinates:
        """The module's coordinates. Any period or frequency takes steps of the width of its present peak."""
        scales = self.scales | {key: stretch * self.scales[key] for key, stretch in self.stretches.items()}
        peaks = periods.peaks(self.features) if with_periods else []
        return Coordinates(module, scales, {id(peak.parameter): peak.width for peak in peaks}, self.centers)

    def raw_scales(self) -> dict[int, Tensor]:
        """The `scales` and the steps of periods and frequencies, for an optimizer that moves the raw parameters."""
        return self.scales | {id(peak.parameter): peak.raw_width() for peak in periods.peaks(self.features)}

    def _is_free(self, module: Module, name: str) -> bool:
        return (id(module), name) in self.free or (id(module), f"raw_{name}") in self.free

    def set_if_free(self, module: Module, name: str, value: Tensor) -> None:
        """Set a free hyperparameter, averaging over dimensions that it does not have and keeping within bounds."""
        raw = name if name in own_parameters(module) else f"raw_{name}"
        constraint = constraint_of(module, raw)
        if not self._is_free(module, name) or lacks_inverse(constraint):
            return
        if getattr(getattr(type(module), name, None), "fset", True) is None:  # a subclass derives it in its own way
            return
        parameter = getattr(module, raw)
        value = _mean_to_shape(value, parameter.shape).clamp(*allowed_range(module, raw))
        if not np.isfinite(value.numpy()).all():
            return
        if raw == name or is_built_in(type(module)):  # the setter's checks would cost as much as a step of a small fit
            value = value.to(parameter)
            if constraint is not None and raw != name:
                value = constraint.inverse_transform(value).nan_to_num(-80, 80, -80)
            parameter.data.copy_(value)
        else:
            default = default_values(module)[raw]
            setattr(module, name, value)
            default_values(module)[raw] = default  # should the fit be abandoned, the parameter is still at its default
        self.chosen[module, name] = parameter

    def _spread_inducing_points(self) -> None:
        """Those of a model that has been trained stay, since all else has adapted to them."""
        for module in self.modules:
            if isinstance(module, kernels.InducingPointKernel) and module in self.features and self.free:
                spread_if_cornered(module.inducing_points, self.features[module])
        for strategy in strategies_of(self.model):
            # A user's own call may transform the inputs before they meet the inducing points.
            if not is_overridden(model_of(strategy), "__call__") and (
                self.free or not strategy.variational_params_initialized
            ):
                spread_if_cornered(strategy.inducing_points, self.inputs[0].detach().cpu().double())

    def _start_means(self) -> None:
        level, std = self.targets.nanmean(-1).nan_to_num(), _positive_or_one(_centered_variance(self.targets).sqrt())
        groups = [module for module in self.model.modules() if isinstance(module, MultitaskMean) and self.multitask]
        tasks = {mean: task for group in groups for task, mean in enumerate(group.base_means)}
        mixed = self._start_mixing(level, std)
        for mean in self.modules:
            own = (..., tasks[mean]) if mean in tasks else (...,)
            if isinstance(mean, ConstantMean) and mixed is not None:
                self.set_if_free(mean, "constant", mixed)
            elif isinstance(mean, ConstantMean):
                self.set_if_free(mean, "constant", level[own])
                self.scales[id(mean.raw_constant)] = _mean_to_shape(std[own], mean.batch_shape)
            elif isinstance(mean, LinearMean) and mean in self.features:
                self._start_line(mean, self.targets[(*own, slice(None))], level[own], std[own])

    def _start_mixing(self, level: Tensor, std: Tensor) -> Tensor | None:
        """Scale any LMC coefficients to the tasks. Returns the latents' constant means that give the tasks' levels."""
        if self.mixer is None:
            return None
        mixing = self.mixer.lmc_coefficients
        size = self.scales[id(mixing)] = _mean_to_shape(std.unsqueeze(-2) / self.mixer.num_latents**0.5, mixing.shape)
        self.set_if_free(self.mixer, "lmc_coefficients", size * default_values(self.mixer)["lmc_coefficients"].cpu())
        relative = (mixing.detach().cpu().double() / std.unsqueeze(-2)).mT
        return (torch.linalg.pinv(relative) @ (level / std).unsqueeze(-1)).squeeze(-1)

    def _start_line(self, mean: LinearMean, targets: Tensor, level: Tensor, std: Tensor) -> None:
        """Initialize a linear mean by least squares."""
        x = self.features[mean]
        center = x.mean(-2, keepdim=True) * (mean.bias is not None)
        width = _positive_or_one((x - center).square().mean(-2, keepdim=True).sqrt())
        y = (targets - level.unsqueeze(-1) * (mean.bias is not None)).nan_to_num().unsqueeze(-1)
        self.set_if_free(mean, "weights", torch.linalg.pinv((x - center) / width, rtol=1e-6) @ y / width.mT)
        size = _positive_or_one(x.square().mean(-2, keepdim=True).sqrt())
        self.scales[id(mean.weights)] = _mean_to_shape(std[..., None, None] / size.mT, mean.weights.shape)
        if mean.bias is not None:
            self.set_if_free(
                mean, "bias", level.unsqueeze(-1) - (center @ mean.weights.detach().cpu().double()).squeeze(-1)
            )
            self.scales[id(mean.bias)] = _mean_to_shape(std.unsqueeze(-1), mean.bias.shape)
            if _is_unbounded(mean, "weights") and _is_unbounded(mean, "bias"):
                self.centers[id(mean.weights)] = _mean_to_shape(center.mT, mean.weights.shape)
                self.stretches[id(mean.weights)] = _mean_to_shape((size / width).mT, mean.weights.shape)

    def _guess(self, noise: Tensor, signal: Tensor, offset: Tensor) -> None:
        """Start the likelihood and the kernels, for these variances and this squared offset, each ``[...]``."""
        for module in self.model.modules():
            if isinstance(module, MultitaskHomoskedasticNoise) and self.multitask:
                self.set_if_free(module, "noise", noise)
            elif isinstance(module, HomoskedasticNoise | LaplaceLikelihood | StudentTLikelihood):
                self.set_if_free(module, "noise", noise.unsqueeze(-1))
            elif isinstance(module, MultitaskGaussianLikelihood):
                self.set_if_free(module, "task_noises", noise / 2)
                self.set_if_free(module, "noise", noise.amin(-1, keepdim=True) / 2)
                self._start_factor(module, "task_noise_covar_factor", noise / 2)
        seen = [module for module in self.features if isinstance(module, Kernel)]
        for position, kernel in enumerate(seen):
            # Identical terms that start equal would get equal gradients, and never separate.
            twins = sum(self._are_twins(other, kernel) for other in seen[:position])
            self._start_shape(kernel, 1 / 3**twins)
        inner = {part for kernel in seen for part in kernel.sub_kernels()}
        outermost = [kernel for kernel in seen if kernel not in inner and self._has_amplitude(kernel)]
        for kernel in outermost:
            self._start_amplitude(kernel, signal if self.mixer is None else signal.new_ones(()))
        if len(outermost) > 1 and self.mixer is None:
            # The model's forward may add these or multiply them: measure the result, and correct for either.
            with torch.no_grad():
                excess = self._tasks_as_batch(self.model(*self.inputs).variance).mean(-1) / signal
            signal = signal / excess ** (1 / len(outermost))
            for kernel in outermost:
                self._start_amplitude(kernel, signal)
        if outermost and self.mixer is None and offset.any():
            self._start_offset(outermost, signal, offset)

    def _start_offset(self, terms: list[Kernel], share: Tensor, offset: Tensor) -> None:
        """Add a squared offset to one of the terms that have started at this variance: a constant one, or the first."""
        terms = [term for term in terms if self._has_amplitude(term)]
        kernel: Any = next(filter(_is_constant, terms), terms[0])
        base = getattr(kernel, "base_kernel", None)
        if isinstance(kernel, kernels.AdditiveKernel):
            self._start_offset([*kernel.kernels], share / len(kernel.kernels), offset)
        elif isinstance(kernel, kernels.InducingPointKernel):
            self._start_offset([kernel.base_kernel], share, offset)
        elif type(kernel) is kernels.ScaleKernel and type(base) is kernels.AdditiveKernel and self._has_amplitude(base):
            self._start_offset([base], torch.ones_like(share), offset / share)
        else:
            self._start_amplitude(kernel, share + offset)

    def _are_twins(self, first: Kernel, second: Kernel) -> bool:
        """Whether two kernels have lengthscales over the same features."""
        alike = all(k.has_lengthscale and not isinstance(k, kernels.PeriodicKernel) for k in (first, second))
        return alike and torch.equal(self.features[first], self.features[second])

    def _start_shape(self, kernel: Kernel, length: float) -> None:
        """Initialize a kernel's lengthscales, periods or frequencies."""
        x = self.features[kernel]
        if isinstance(kernel, kernels.PeriodicKernel | kernels.CosineKernel):
            if kernel.has_lengthscale:  # it has no units
                self.set_if_free(kernel, "lengthscale", x.new_ones(()))
            if self._is_free(kernel, "period_length"):
                cycle = 1 / self.peaks(kernel, 1)[0]
                self.set_if_free(
                    kernel, "period_length", cycle / 2 if isinstance(kernel, kernels.CosineKernel) else cycle
                )
        elif isinstance(kernel, kernels.SpectralMixtureKernel):
            frequencies, widths, _ = self.peaks(kernel, kernel.num_mixtures)
            self.set_if_free(kernel, "mixture_means", frequencies.unsqueeze(-2))
            self.set_if_free(kernel, "mixture_scales", widths.unsqueeze(-2))
        elif isinstance(kernel, kernels.PolynomialKernel):  # so that no degree swamps the others
            self.set_if_free(kernel, "offset", _positive_or_one(x.square().sum(-1).mean(-1, keepdim=True)))
        elif kernel.has_lengthscale:
            # Either way, two typical points start about one and a half lengthscales apart.
            variance = x.var(-2, correction=0, keepdim=True)
            shared = kernel.lengthscale.shape[-1] == 1
            typical = _positive_or_one(variance.sum(-1, keepdim=True) if shared else variance * x.shape[-1]).sqrt()
            self.set_if_free(kernel, "lengthscale", length * typical)

    def _has_amplitude(self, kernel: Kernel) -> bool:
        return any(isinstance(part, _AMPLITUDES) for part in (kernel, *kernel.sub_kernels()))

    def _start_amplitude(self, kernel: Any, variance: Tensor) -> None:
        """Give the kernel about this ``[...]`` prior variance."""
        one = torch.ones_like(variance)
        if isinstance(kernel, kernels.ScaleKernel):
            self.set_if_free(kernel, "outputscale", variance / self._variance(kernel.base_kernel, one))
        elif isinstance(kernel, kernels.SphereKernel):
            self._start_amplitude(kernel.base_kernel, variance)
        elif isinstance(kernel, kernels.InducingPointKernel):
            self._start_amplitude(kernel.base_kernel, variance)
            if kernel in self.features:
                width = _positive_or_one(self.features[kernel].std(-2, correction=0, keepdim=True))
                self.scales[id(kernel.inducing_points)] = _mean_to_shape(width, kernel.inducing_points.shape)
        elif isinstance(kernel, kernels.GridKernel):  # each axis brings a factor
            self._start_amplitude(kernel.base_kernel, variance ** (1 / kernel.num_dims))
        elif isinstance(kernel, kernels.AdditiveKernel):
            for part in kernel.kernels:
                self._start_amplitude(part, variance / len(kernel.kernels))
        elif isinstance(kernel, kernels.ProductKernel):
            for position, part in enumerate(part for part in kernel.kernels if self._has_amplitude(part)):
                self._start_amplitude(part, one if position else variance)
        elif isinstance(kernel, kernels.ConstantKernel):
            self.set_if_free(kernel, "constant", variance.unsqueeze(-1))
        elif isinstance(kernel, kernels.LinearKernel) and kernel in self.features:
            self.set_if_free(
                kernel,
                "variance",
                (variance / _positive_or_one(self.features[kernel].square().sum(-1).mean(-1)))[..., None, None],
            )
        elif isinstance(kernel, kernels.SpectralMixtureKernel) and kernel in self.features:
            shares = self.peaks(kernel, kernel.num_mixtures)[2]
            self.set_if_free(
                kernel, "mixture_weights", shares * variance.unsqueeze(-1) ** (1 / self.features[kernel].shape[-1])
            )
        elif isinstance(kernel, kernels.IndexKernel):
            self._start_tasks(kernel, variance.unsqueeze(-1))
        elif isinstance(kernel, kernels.MultitaskKernel):
            self._start_tasks(kernel.task_covar_module, variance)
            self._start_amplitude(kernel.data_covar_module, one[..., 0])
        elif isinstance(kernel, kernels.LCMKernel):
            for part in kernel.covar_module_list:
                self._start_amplitude(part, variance / len(kernel.covar_module_list))

    def _start_tasks(self, kernel: kernels.IndexKernel, variances: Tensor) -> None:
        self.set_if_free(kernel, "var", variances / 2)
        self._start_factor(kernel, "covar_factor", variances / 2)

    def _start_factor(self, module: Module, name: str, variances: Tensor) -> None:
        """Scale the random ``[..., t, r]`` factor of a task covariance to about these ``[..., t]`` variances."""
        if name in own_parameters(module):
            factor = module.get_parameter(name)
            size = self.scales[id(factor)] = _mean_to_shape(
                (variances / factor.shape[-1]).sqrt().unsqueeze(-1), factor.shape
            )
            if self._is_free(module, name):
                self.set_if_free(module, name, size * default_values(module)[name].cpu())

    def _variance(self, base: Kernel, one: Tensor) -> Tensor:
        """The mean prior variance of a ScaleKernel's base, once that has been started at about one."""
        self._start_amplitude(base, one)
        if base.is_stationary or base not in self.features:
            return one
        with torch.no_grad():
            x = self.features[base].to(base.dtype).to(self.inputs[0].device)
            return _positive_or_one(kernel_covariance(base, x, None, {}).diagonal().mean(-1).cpu().double())


def _record_features(model: torch.nn.Module, inputs: tuple[Tensor, ...]) -> tuple[dict[Any, Tensor], Any]:
    """The inputs that reach each kernel and each linear mean, after any network and any ``active_dims``.

    Also returns the model's output.
    """
    seen: dict[Any, Tensor] = {}

    def watch(module: torch.nn.Module, x: Tensor) -> None:
        seen.setdefault(module, x.detach().cpu().double())

    with ExitStack() as undo, torch.no_grad():
        for module in model.modules():
            if isinstance(module, Kernel):
                module._covary_watcher = watch
                undo.callback(delattr, module, "_covary_watcher")
            elif isinstance(module, LinearMean):
                undo.enter_context(module.register_forward_pre_hook(lambda part, args: watch(part, args[0])))
        prior = model(*inputs)
        prior.lazy_covariance_matrix.diagonal()  # a user's kernel calls its parts only when it is evaluated
    return seen, prior


def _is_unbounded(module: Module, name: str) -> bool:
    """Whether the module has a trainable parameter of this name, which may take any value."""
    parameter = own_parameters(module).get(name)
    return parameter is not None and parameter.requires_grad and all(b.isinf().all() for b in bounds_of(module, name))


def _is_constant(kernel: Kernel) -> bool:
    return isinstance(kernel.base_kernel if isinstance(kernel, kernels.ScaleKernel) else kernel, kernels.ConstantKernel)


def _centered_variance(values: Tensor) -> Tensor:
    """``[...]`` for ``[..., n]``, without any NaN. It is zero if it is only rounding."""
    level = values.nanmean(-1)
    variance = (values - level.unsqueeze(-1)).square().nanmean(-1)
    return variance.where(variance > (1e-14 * level).square(), 0)


def _positive_or_one(scale: Tensor) -> Tensor:
    """The scale, with 1 wherever it is zero or not finite."""
    return scale.nan_to_num(1, 1, 1).masked_fill_(scale <= 0, 1)


def _mean_to_shape(value: Tensor, shape: torch.Size) -> Tensor:
    """The value in that shape, averaged over the dimensions that the shape lacks."""
    if value.shape == shape or value.numel() == 1:
        return value if value.shape == shape else value.reshape(()).expand(shape)
    try:
        full = value.expand(broadcast_shapes(value.shape, shape))
    except ShapeError:  # the model arranges its batches in some way of its own
        return value.mean().expand(shape)
    return full.sum_to_size(shape) * (shape.numel() / full.numel())
