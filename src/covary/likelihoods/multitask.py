"""Gaussian noise for several tasks."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from covary._capture import capturing
from covary._checks import require_one_device
from covary._lookup import looked_up
from covary._tensors import as_points, identity_mask
from covary.constraints import GreaterThan, Interval
from covary.covariance import Covariance, Diagonal
from covary.covariance.tasks import DiagonalTaskBlock, Identity, Kronecker, TaskBlock
from covary.distributions import MultitaskMultivariateNormal, MultivariateNormal
from covary.distributions.base_distributions import Independent, Normal
from covary.errors import ShapeError
from covary.likelihoods.gaussian import GaussianLikelihood, _GaussianLikelihoodBase
from covary.likelihoods.noise_models import HomoskedasticNoise
from covary.module import Constrained
from covary.priors import Prior


class _MultitaskGaussianLikelihoodBase(_GaussianLikelihoodBase):
    """Noise that is independent between points, with the same t x t covariance at each.

    Its variances are ``noise_covar.noise [*batch, t]``. If ``rank > 0``, it learns correlations too.
    """

    task_noise_corr: Tensor

    def __init__(
        self,
        num_tasks: int,
        noise_covar: Any,
        rank: int = 0,
        task_correlation_prior: Prior | None = None,
        batch_shape: Sequence[int] = (),
    ) -> None:
        if not 0 <= rank <= num_tasks or (task_correlation_prior is not None and rank == 0):
            raise ValueError(f"rank must be at most num_tasks={num_tasks}, and above 0 for a prior, not {rank}.")
        super().__init__(noise_covar)
        self.num_tasks, self.rank = num_tasks, rank
        if rank:
            rows, columns = torch.tril_indices(num_tasks, rank)[:, 1:]
            self.register_buffer("_places", rows * num_tasks + columns, persistent=False)
            self._declare("task_noise_corr", torch.randn(*batch_shape, len(rows)))
        if task_correlation_prior is not None:
            self.register_prior("MultitaskErrorCorrelationPrior", task_correlation_prior, type(self)._eval_corr_matrix)

    def _eval_corr_matrix(self) -> Tensor:
        entries, size = self.task_noise_corr, self.num_tasks
        identity = identity_mask(entries.new_ones(size)).to(entries.dtype).flatten().expand(*entries.shape[:-1], -1)
        factor = identity.scatter(-1, self.get_buffer("_places").expand_as(entries), entries).unflatten(
            -1, (size, size)
        )
        factor = factor / factor.square().sum(-1, keepdim=True).sqrt()
        return factor @ factor.transpose(-1, -2)

    def _task_block(self) -> TaskBlock:
        variances = self.noise_covar.noise
        variances = variances.expand(*variances.shape[:-1], self.num_tasks)
        if not self.rank:
            return DiagonalTaskBlock.of(variances)
        return TaskBlock(self._eval_corr_matrix() * (variances.unsqueeze(-1) * variances.unsqueeze(-2)).sqrt())

    def _noise_for(self, function_dist: MultivariateNormal, *params: Any, **kwargs: Any) -> Covariance:
        if not isinstance(function_dist, MultitaskMultivariateNormal) or function_dist.num_tasks != self.num_tasks:
            raise ShapeError(
                f"This likelihood needs a MultitaskMultivariateNormal over {self.num_tasks} tasks, but got a "
                f"{type(function_dist).__name__} with a mean of shape {tuple(function_dist.mean.shape)}."
            )
        if not function_dist._origin.at_training_inputs:
            self._require_finite_parameters()
        block, first_task = self._task_block(), function_dist.mean[..., 0]
        require_one_device({"the model's output": first_task, "the likelihood's noise": block.tensor})
        return Kronecker(Identity(block.tensor.new_ones(first_task.shape[-1])), block)

    def forward(self, function_samples: Tensor, *params: Any, **kwargs: Any) -> Any:
        scale = self._task_block()._diagonal().sqrt().unsqueeze(-2)
        return Independent(Normal(function_samples, scale, validate_args=False), 1)


class MultitaskGaussianLikelihood(_MultitaskGaussianLikelihoodBase):
    """Noise that is independent between points, with the t x t covariance ``task noise + noise * I`` at each.

    Args:
        num_tasks: t.
        rank: 0 gives each task a variance, ``task_noises [*batch, t]``. More gives ``task_noise_covar``, of that rank.
        task_prior: A prior over the t x t covariance, if ``rank > 0``.
        noise_prior, noise_constraint: For ``noise`` and ``task_noises`` alike. By default they are above 1e-4.
        has_global_noise, has_task_noise: Which of the two terms there are.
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
    ) -> None:
        if not (has_global_noise or has_task_noise):
            raise ValueError("At least one of has_global_noise and has_task_noise must be True.")
        if not 0 <= rank <= num_tasks or (task_prior is not None and rank == 0):
            raise ValueError(f"rank must be at most num_tasks={num_tasks}, and above 0 for a task_prior, not {rank}.")
        super().__init__(num_tasks, None)
        self.rank, self.batch_shape = rank, torch.Size(batch_shape)
        self.has_global_noise, self.has_task_noise = has_global_noise, has_task_noise
        if has_task_noise and rank:
            self._declare("task_noise_covar_factor", torch.randn(*batch_shape, num_tasks, rank))
            if task_prior is not None:
                self.register_prior(
                    "MultitaskErrorCovariancePrior", task_prior, MultitaskGaussianLikelihood._eval_covar_matrix
                )
        variances = {"task_noises": num_tasks} if has_task_noise and not rank else {}
        for name, size in (variances | ({"noise": 1} if has_global_noise else {})).items():
            constraint = GreaterThan(1e-4) if noise_constraint is None else noise_constraint
            self._declare_positive(name, (*batch_shape, size), constraint=constraint)
            if noise_prior is not None:
                self.register_prior(f"raw_{name}_prior", noise_prior, name)

    @property
    def task_noise_covar(self) -> Tensor:
        return self.task_noise_covar_factor @ self.task_noise_covar_factor.transpose(-1, -2)

    @task_noise_covar.setter
    def task_noise_covar(self, value: Tensor) -> None:
        """Set the factor to that of the nearest matrix of this rank."""
        spectrum, basis = torch.linalg.eigh(value)
        self.initialize(task_noise_covar_factor=(basis * spectrum.clamp_min(0).sqrt().unsqueeze(-2))[..., -self.rank :])

    def _task_block(self) -> TaskBlock:
        terms = [term for term in (self.task_noises, self.noise) if term is not None]
        if not terms:
            return TaskBlock(self.task_noise_covar)
        diagonal = sum(terms[1:], terms[0])
        block = DiagonalTaskBlock.of(diagonal.expand(*diagonal.shape[:-1], self.num_tasks))
        return TaskBlock(block.tensor + self.task_noise_covar) if self.has_task_noise and self.rank else block

    def _eval_covar_matrix(self) -> Tensor:
        return self._task_block().tensor


class HadamardGaussianLikelihood(GaussianLikelihood):
    """One noise variance for each task, ``noise [*batch, t]``, where each observation belongs to one task.

    Pass the inputs after the targets or the prediction: ``objective(output, y, [x, task])``.

    Args:
        task_feature_index: The column of the first input that holds the task. By default it is the last input tensor.
    """

    _needs_inputs = True

    def __init__(
        self,
        num_tasks: int,
        noise_prior: Prior | None = None,
        noise_constraint: Interval | None = None,
        batch_shape: Sequence[int] = (),
        task_feature_index: int | None = None,
        **kwargs: Any,
    ) -> None:
        _GaussianLikelihoodBase.__init__(
            self, HomoskedasticNoise(noise_prior, noise_constraint, batch_shape, num_tasks)
        )
        self.num_tasks, self.task_feature_index = num_tasks, task_feature_index

    def _shaped_noise_covar(self, base_shape: torch.Size, *params: Any, **kwargs: Any) -> Covariance:
        inputs = list(params[0]) if params and isinstance(params[0], tuple | list) else list(params)
        if not inputs:
            raise ValueError(
                "HadamardGaussianLikelihood needs each point's task: pass the inputs as a further argument."
            )
        column = self.task_feature_index
        tasks = as_points(inputs[-1]) if column is None else as_points(inputs[0])[..., column, None]
        if not capturing() and tasks.shape[-2] != base_shape[-1]:
            raise ShapeError(f"There are {base_shape[-1]} points, but {tasks.shape[-2]} task numbers.")
        return Diagonal(looked_up(self.noise.unsqueeze(-1), tasks, type(self).__name__).squeeze(-1))
