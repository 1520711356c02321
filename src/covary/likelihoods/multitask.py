"""Gaussian noise for several tasks."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from covary._runtime.capture import capturing
from covary._runtime.overrides import has_custom_call, is_overridden, warn_of_unused
from covary._runtime.tensors import as_points, eye
from covary.constraints import Interval, default_noise_floor
from covary.covariance import Covariance, Diagonal, Root, as_covariance
from covary.covariance.task_lookup import lookup_tasks
from covary.covariance.tasks import DiagonalTaskBlock, Identity, Kronecker, TaskBlock
from covary.distributions import MultitaskMultivariateNormal, MultivariateNormal
from covary.distributions.base_distributions import Independent, Normal
from covary.errors import ShapeError
from covary.likelihoods.gaussian import (
    GaussianLikelihood,
    SecondNoise,
    _GaussianLikelihoodBase,
    check_noise_keywords,
    noise_variances,
    with_warp,
)
from covary.likelihoods.noise_models import (
    FixedGaussianNoise,
    HomoskedasticNoise,
    MultitaskHomoskedasticNoise,
    known_noise,
    reads_inputs,
)
from covary.module import Constrained
from covary.priors import Prior
from covary.warps import Warp


class _MultitaskGaussianLikelihoodBase(_GaussianLikelihoodBase):
    """The base of multitask noise: independent between points, with a t x t covariance at each.

    In a call, ``noise=`` gives variances ``[..., n, t]`` in its place.

    Args:
        num_tasks: t.
        noise_covar: The noise model, which gives ``[*batch, t]`` learned variances, or ``[..., n, t]`` known or
            predicted ones.
        rank: The rank of the learned correlations between tasks, or 0 for none.
        task_correlation_prior: A prior over the t x t correlation matrix, if ``rank > 0``.
        batch_shape: The shape of a batch of independent correlations.
        warp: One of `covary.warps`. The targets are then normal after it, and the noise is in its units.
    """

    _covary_point_axis = -2
    has_global_noise = True
    task_noise_corr: Tensor

    def __init__(
        self,
        num_tasks: int,
        noise_covar: Any,
        rank: int = 0,
        task_correlation_prior: Prior | None = None,
        batch_shape: Sequence[int] = (),
        *,
        warp: Warp | None = None,
    ) -> None:
        if not 0 <= rank <= num_tasks or (task_correlation_prior is not None and rank == 0):
            raise ValueError(f"rank must be at most num_tasks={num_tasks}, and above 0 for a prior, not {rank}.")
        super().__init__(noise_covar, warp)
        self.num_tasks, self.rank = num_tasks, rank
        if rank:
            rows, columns = torch.tril_indices(num_tasks, rank)[:, 1:]
            self.register_buffer("_covary_corr_indices", rows * num_tasks + columns, persistent=False)
            self.register_default_parameter("task_noise_corr", torch.randn(*batch_shape, len(rows)))
        if task_correlation_prior is not None:
            self.register_prior("MultitaskErrorCorrelationPrior", task_correlation_prior, _task_correlations)

    def _eval_corr_matrix(self) -> Tensor:
        entries, size = self.task_noise_corr, self.num_tasks
        identity = eye(size, entries).flatten().expand(*entries.shape[:-1], -1)
        factor = identity.scatter(-1, self.get_buffer("_covary_corr_indices").expand_as(entries), entries).unflatten(
            -1, (size, size)
        )
        factor = factor / factor.square().sum(-1, keepdim=True).sqrt()
        return factor @ factor.transpose(-1, -2)

    def _covary_task_block(self, add_noise: bool = True) -> TaskBlock:
        """The t x t covariance of noise that is the same at every point."""
        variances = self.noise_covar.noise
        variances = variances.expand(*variances.shape[:-1], self.num_tasks)
        if not self.rank:
            return DiagonalTaskBlock.of(variances)
        return TaskBlock(self._eval_corr_matrix() * (variances.unsqueeze(-1) * variances.unsqueeze(-2)).sqrt())

    def _shaped_noise_covar(  # type: ignore[override]
        self, shape: torch.Size, add_noise: Any = True, interleaved: Any = True, *params: Any, **kwargs: Any
    ) -> Any:
        """``[..., n t, n t]`` for a mean of shape ``[..., n, t]``. ``add_noise`` includes any global noise."""
        # GPyTorch passes the inputs by position, where they take the flags' places. `marginal` passes them by name.
        inputs = kwargs.pop(
            "inputs", [given for given in (add_noise, interleaved, *params) if not isinstance(given, bool)]
        )
        check_noise_keywords(self, kwargs)
        if kwargs.get("noise") is not None:
            noise: Covariance = Diagonal(_interleave(known_noise(kwargs["noise"], shape[-1]).diagonal(), shape))
        elif _is_same_at_all_points(self):
            block = self._covary_task_block(add_noise is not False)
            noise = Kronecker(Identity(block.tensor.new_ones(shape[:-1])), block)
        else:
            noise = _pointwise_noise(self, shape, inputs, kwargs)
        if interleaved is not False:
            return noise
        order = torch.arange(shape[-2] * shape[-1], device=noise.device).view(shape[-2:]).T.flatten()
        return noise.submatrix(order, order)

    def _covary_noise_shape(self, function_dist: MultivariateNormal) -> torch.Size:
        if not isinstance(function_dist, MultitaskMultivariateNormal) or function_dist.num_tasks != self.num_tasks:
            raise ShapeError(
                f"This likelihood needs a MultitaskMultivariateNormal over {self.num_tasks} tasks, but got a "
                f"{type(function_dist).__name__} with a mean of shape {tuple(function_dist.mean.shape)}."
            )
        # Without the mean's batch, members that differ only in their means share one factorization.
        is_shared = _is_same_at_all_points(self) and not is_overridden(self, "_shaped_noise_covar")
        return function_dist.mean.shape[-2:] if is_shared else function_dist.mean.shape

    def marginal(self, function_dist: MultivariateNormal, *params: Any, **kwargs: Any) -> Any:
        if params and self.noise_covar is not None and reads_inputs(self.noise_covar):
            kwargs["inputs"] = params
        kwargs.setdefault("add_noise", self.has_global_noise)
        if not getattr(function_dist, "_interleaved", True) and is_overridden(self, "_shaped_noise_covar"):
            _require_both_layouts(self, function_dist, kwargs)
        return super().marginal(function_dist, interleaved=True, **kwargs)

    def forward(self, function_samples: Tensor, *params: Any, **kwargs: Any) -> Any:
        noise = as_covariance(self._shaped_noise_covar(function_samples.shape, *params, **kwargs))
        variances = noise_variances(self, noise, function_samples.flatten(-2))
        scale = variances.sqrt().reshape(*variances.shape[:-1], -1, self.num_tasks)
        return with_warp(self, Independent(Normal(function_samples, scale, validate_args=False), 1))


class MultitaskGaussianLikelihood(_MultitaskGaussianLikelihoodBase):
    """``y_i = f_i + e_i`` for t tasks, with independent ``e_i ~ N(0, task noise + noise I)`` at each point.

    Args:
        num_tasks: t.
        rank: With 0, the task noise is diagonal, ``task_noises [*batch, t]``. Otherwise it is ``task_noise_covar``,
            of this rank.
        batch_shape: The shape of a batch of independent parameters.
        task_prior: A prior over the t x t covariance, if ``rank > 0``.
        noise_prior: A prior on ``noise`` and on ``task_noises``.
        noise_constraint: The constraint on both, by default above 1e-4, a bound that `fit` moves to the targets' units.
        has_global_noise: Whether there is a shared variance ``noise [*batch, 1]``.
        has_task_noise: Whether there is task noise.
        warp: One of `covary.warps`. The targets are then normal after it, and the noise is in its units.

    Examples:
        >>> import torch
        >>> from covary.distributions import MultitaskMultivariateNormal
        >>> from covary.likelihoods import MultitaskGaussianLikelihood
        >>> likelihood = MultitaskGaussianLikelihood(2).initialize(noise=1.0, task_noises=[1.0, 2.0])
        >>> likelihood(MultitaskMultivariateNormal(torch.zeros(1, 2), torch.eye(2))).variance.round().tolist()
        [[3.0, 4.0]]
    """

    noise = Constrained()
    task_noises = Constrained()
    task_noise_covar_factor: Tensor

    def __init__(
        self,
        num_tasks: int,
        rank: int = 0,
        batch_shape: Sequence[int] = (),
        task_prior: Prior | None = None,
        noise_prior: Prior | None = None,
        noise_constraint: Interval | None = None,
        has_global_noise: bool = True,
        has_task_noise: bool = True,
        *,
        warp: Warp | None = None,
    ) -> None:
        if not (has_global_noise or has_task_noise):
            raise ValueError("At least one of has_global_noise and has_task_noise must be True.")
        if not 0 <= rank <= num_tasks or (task_prior is not None and rank == 0):
            raise ValueError(f"rank must be at most num_tasks={num_tasks}, and above 0 for a task_prior, not {rank}.")
        super().__init__(num_tasks, None, warp=warp)
        self.rank, self.batch_shape = rank, torch.Size(batch_shape)
        self.has_global_noise, self.has_task_noise = has_global_noise, has_task_noise
        if has_task_noise and rank:
            self.register_default_parameter("task_noise_covar_factor", torch.randn(*batch_shape, num_tasks, rank))
            if task_prior is not None:
                self.register_prior("MultitaskErrorCovariancePrior", task_prior, _task_covariance)
        elif not has_task_noise:
            unused = [name for name, value in {"rank": rank, "task_prior": task_prior}.items() if value]
            warn_of_unused(self, unused, "That applies to the term that has_task_noise=True adds.")
        variances = {"task_noises": num_tasks} if has_task_noise and not rank else {}
        for name, size in (variances | ({"noise": 1} if has_global_noise else {})).items():
            constraint = default_noise_floor() if noise_constraint is None else noise_constraint
            self.register_constrained_parameter(name, (*batch_shape, size), constraint=constraint)
            if noise_prior is not None:
                self.register_prior(f"raw_{name}_prior", noise_prior, name)

    @property
    def task_noise_covar(self) -> Tensor:
        """``F F^T``, ``[*batch, t, t]``, where F is ``task_noise_covar_factor [*batch, t, rank]``."""
        return self.task_noise_covar_factor @ self.task_noise_covar_factor.transpose(-1, -2)

    @task_noise_covar.setter
    def task_noise_covar(self, value: Tensor) -> None:
        """Set the factor to that of the nearest matrix of this rank."""
        spectrum, basis = torch.linalg.eigh(value)
        self.initialize(task_noise_covar_factor=(basis * spectrum.clamp_min(0).sqrt().unsqueeze(-2))[..., -self.rank :])

    def _covary_task_block(self, add_noise: bool = True) -> TaskBlock:
        terms = [term for term in (self.task_noises, self.noise if add_noise else None) if term is not None]
        if not terms:
            return TaskBlock(
                self.task_noise_covar if self.has_task_noise else self.noise.new_zeros(2 * [self.num_tasks])
            )
        diagonal = sum(terms[1:], terms[0])
        block = DiagonalTaskBlock.of(diagonal.expand(*diagonal.shape[:-1], self.num_tasks))
        return TaskBlock(block.tensor + self.task_noise_covar) if self.has_task_noise and self.rank else block

    def _eval_covar_matrix(self) -> Tensor:
        return self._covary_task_block().tensor


class FixedNoiseMultitaskGaussianLikelihood(SecondNoise, _MultitaskGaussianLikelihoodBase):
    """``y_ia = f_ia + e_ia`` for t tasks, with independent ``e_ia ~ N(0, noise_ia)`` of known variances.

    At test points, pass theirs as ``likelihood(prediction, noise=...)``.

    Args:
        noise: ``[..., n, t]``, one variance for each training point and task.
        learn_additional_noise: Whether to add a learned variance for each task, ``second_noise [*batch, t]``, at
            training and test points alike.
        batch_shape: That of ``second_noise``.
        noise_prior: A prior on ``second_noise``.
        noise_constraint: Its constraint, by default above 1e-4, a bound that `fit` moves to the targets' units.
        warp: One of `covary.warps`. The targets are then normal after it, and the noise is in its units.

    Examples:
        >>> import torch
        >>> from covary.distributions import MultitaskMultivariateNormal
        >>> likelihood = FixedNoiseMultitaskGaussianLikelihood(torch.tensor([[0.25, 0.5]]))
        >>> likelihood(MultitaskMultivariateNormal(torch.zeros(1, 2), torch.eye(2))).variance.tolist()
        [[1.25, 1.5]]
    """

    second_noise_covar: MultitaskHomoskedasticNoise | None

    def __init__(
        self,
        noise: Tensor,
        learn_additional_noise: bool = False,
        batch_shape: Sequence[int] = (),
        noise_prior: Prior | None = None,
        noise_constraint: Interval | None = None,
        *,
        warp: Warp | None = None,
    ) -> None:
        known = FixedGaussianNoise(noise)
        if known.noise.dim() < 2:
            raise ShapeError(f"noise must be [..., points, tasks], but has shape {tuple(known.noise.shape)}.")
        super().__init__(known.noise.shape[-1], known, warp=warp)
        self.second_noise_covar = None
        if learn_additional_noise:
            learned = self.num_tasks, noise_prior, noise_constraint, batch_shape
            self.second_noise_covar = MultitaskHomoskedasticNoise(*learned)
        elif noise_prior is not None or noise_constraint is not None:
            raise ValueError("noise_prior and noise_constraint apply to what learn_additional_noise=True adds.")

    @property
    def noise(self) -> Tensor:
        """The known plus the learned variances, ``[..., n, t]``. Setting it replaces the known ones."""
        learned = self.second_noise_covar
        return self.noise_covar.noise if learned is None else self.noise_covar.noise + learned.noise.unsqueeze(-2)

    @noise.setter
    def noise(self, value: Tensor) -> None:
        if value.dim() < 2 or value.shape[-1] != self.num_tasks:
            raise ShapeError(f"noise must be [..., points, {self.num_tasks}], but has shape {tuple(value.shape)}.")
        self.noise_covar.set_noise(value)

    def _shaped_noise_covar(  # type: ignore[override]
        self, shape: torch.Size, add_noise: Any = True, interleaved: Any = True, *params: Any, **kwargs: Any
    ) -> Any:
        known = partial(super()._shaped_noise_covar, shape, add_noise, interleaved, *params, **kwargs)
        if self.second_noise_covar is None:
            return known()
        each = self.second_noise_covar(shape=shape[:-1]).diagonal()  # [..., t, n]
        learned = Diagonal((each if interleaved is False else each.transpose(-1, -2)).flatten(-2))
        if kwargs.get("noise") is None and kwargs.get("at_training_inputs") is False:
            return learned
        return Diagonal(known().diagonal() + learned.tensor)


def _task_correlations(likelihood: _MultitaskGaussianLikelihoodBase) -> Tensor:
    return likelihood._eval_corr_matrix()


def _task_covariance(likelihood: MultitaskGaussianLikelihood) -> Tensor:
    return likelihood._eval_covar_matrix()


class HadamardGaussianLikelihood(GaussianLikelihood):
    """``y_i = f_i + e_i``, with ``e_i ~ N(0, noise[task_i])``, where each observation belongs to one task.

    Pass the inputs after the targets or the prediction: ``objective(output, y, [x, task])``.

    Args:
        num_tasks: t. ``noise`` is ``[*batch, t]``.
        noise_prior: A prior on ``noise``.
        noise_constraint: Its constraint, by default above 1e-4, a bound that `fit` moves to the targets' units.
        batch_shape: The shape of a batch of independent parameters.
        task_feature_index: The column of the first input that holds the task. By default it is the last input tensor.
    """

    noise_needs_inputs = True

    def __init__(
        self,
        num_tasks: int,
        noise_prior: Prior | None = None,
        noise_constraint: Interval | None = None,
        batch_shape: Sequence[int] = (),
        task_feature_index: int | None = None,
        **kwargs: Any,
    ) -> None:
        noise_covar = HomoskedasticNoise(noise_prior, noise_constraint, batch_shape, num_tasks)
        _GaussianLikelihoodBase.__init__(self, noise_covar, **kwargs)
        self.num_tasks, self.task_feature_index = num_tasks, task_feature_index

    def _shaped_noise_covar(self, base_shape: torch.Size, *params: Any, **kwargs: Any) -> Covariance:
        check_noise_keywords(self, kwargs)
        if kwargs.get("noise") is not None:
            return known_noise(kwargs["noise"], base_shape[-1])
        inputs = list(params[0]) if params and isinstance(params[0], tuple | list) else list(params)
        if not inputs:
            raise ValueError(
                "HadamardGaussianLikelihood needs each point's task: pass the inputs as a further argument."
            )
        column = self.task_feature_index
        tasks = as_points(inputs[-1]) if column is None else as_points(inputs[0])[..., column, None]
        if not capturing() and tasks.shape[-2] != base_shape[-1]:
            raise ShapeError(f"There are {base_shape[-1]} points, but {tasks.shape[-2]} task numbers.")
        if not has_custom_call(self.noise_covar):
            return Diagonal(lookup_tasks(self.noise.unsqueeze(-1), tasks, type(self).__name__).squeeze(-1))
        every_task = as_covariance(self.noise_covar(*inputs, shape=base_shape, **kwargs)).diagonal()
        every_task = every_task if getattr(self.noise_covar, "_covary_per_task", True) else every_task.unsqueeze(-2)
        identity = eye(self.num_tasks, every_task)
        return Diagonal((every_task.transpose(-1, -2) * lookup_tasks(identity, tasks, type(self).__name__)).sum(-1))


def _is_same_at_all_points(likelihood: _MultitaskGaussianLikelihoodBase) -> bool:
    model = likelihood.noise_covar
    return model is None or (isinstance(model, HomoskedasticNoise) and not reads_inputs(model))


def _pointwise_noise(
    likelihood: _MultitaskGaussianLikelihoodBase, shape: torch.Size, inputs: Sequence[Any], kwargs: dict[str, Any]
) -> Covariance:
    """The noise model's variance for each point and task, under the tasks' correlations."""
    model = likelihood.noise_covar
    if isinstance(model, HomoskedasticNoise):  # it has the points last
        variances = as_covariance(model(*inputs, shape=shape[:-1], **kwargs)).diagonal()
        variances = variances.transpose(-1, -2) if model._covary_per_task else variances.unsqueeze(-1)
        variances = variances.expand(*variances.shape[:-1], likelihood.num_tasks)
    else:
        variances = as_covariance(model(*inputs, shape=shape, **kwargs)).diagonal()
        if isinstance(model, FixedGaussianNoise) and variances.dim() == 1:  # the same for each point, or none
            variances = variances.expand(shape[-2:])
    variances = _interleave(variances, shape)
    if not likelihood.rank:
        return Diagonal(variances)
    correlations = TaskBlock(_task_correlations(likelihood))
    each_point = Kronecker(Identity(correlations.tensor.new_ones(shape[-2])), correlations)
    return each_point * Root(variances.sqrt().unsqueeze(-1))


def _interleave(variances: Tensor, shape: torch.Size) -> Tensor:
    """``[..., n, t]`` variances as the interleaved ``[..., n t]``."""
    if not capturing() and variances.shape[-2:] != shape[-2:]:
        raise ShapeError(
            f"The noise has shape {tuple(variances.shape)}, but there are {shape[-2]} points and {shape[-1]} "
            "tasks.\nGive a variance for each point and task: one row for each point."
        )
    return variances.flatten(-2)


def _require_both_layouts(
    likelihood: _MultitaskGaussianLikelihoodBase, function_dist: MultivariateNormal, kwargs: dict[str, Any]
) -> None:
    """Solvers need interleaved noise, so an override that is written for the other layout alone would be wrong."""
    if capturing():
        return
    latent = function_dist.as_interleaved()
    with torch.no_grad():
        first, second = (
            likelihood.noise_covariance_for(latent, interleaved=flag, **kwargs).diagonal() for flag in (True, False)
        )
    if not torch.allclose(
        latent.shaped_like_mean(first), function_dist.shaped_like_mean(second), atol=0, equal_nan=True
    ):
        raise NotImplementedError(
            f"{type(likelihood).__name__}._shaped_noise_covar ignores interleaved=, and this distribution is not "
            "interleaved.\nFollow that flag, or build the distribution with from_batch_mvn."
        )
