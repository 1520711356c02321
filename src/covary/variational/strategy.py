"""What every variational strategy shares."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from types import MappingProxyType
from typing import Any, Self

import torch
from torch import Tensor

from covary import settings
from covary._runtime.capture import capturing, in_fake_mode, static_shape, uncaptured
from covary._runtime.checks import require_finite, require_one_device
from covary._runtime.overrides import call_with_hooks, has_hooks, is_overridden, refuse_overrides, refuse_uncalled
from covary._runtime.registries import own_modules
from covary._runtime.speculation import read_flag
from covary._runtime.tensors import as_points, broadcast_shapes
from covary.covariance import Covariance
from covary.distributions import Delta, MultivariateNormal
from covary.errors import ShapeError
from covary.module import Module
from covary.module.base import drop_caches
from covary.variational.distributions import _VariationalDistribution


class _VariationalStrategy(Module, ABC):
    """How q(u) at the inducing points gives q(f) anywhere. Define `prior_distribution` and `forward`.

    Args:
        model: The GP whose ``forward`` is the prior. It need not be initialized yet.
        inducing_points: ``[..., M, d]`` or ``[M]``. They are copied.
        variational_distribution: The parameters of q(u).
        learn_inducing_locations: Whether the inducing points are a parameter, or else a buffer.
        jitter_val: Added to the prior's diagonal. By default `settings.variational_cholesky_jitter`.
    """

    has_fantasy_strategy = False
    _covary_fitted_jitter: float | None = None  # chosen by `fit`, and kept in state dicts
    _covary_keywords: Mapping[str, Any] = MappingProxyType(
        {}
    )  # the last training call's keywords, on which p(u) may depend

    model: Any
    inducing_points: Tensor
    variational_params_initialized: Tensor

    def __init__(
        self,
        model: Any,
        inducing_points: Tensor,
        variational_distribution: _VariationalDistribution,
        learn_inducing_locations: bool = True,
        jitter_val: float | None = None,
    ) -> None:
        super().__init__()
        object.__setattr__(self, "model", model)  # as a sub-module, it would contain itself
        points = as_points(inducing_points).detach().clone()
        require_finite({"inducing_points": points}, "Take them from rows without missing features.")
        if learn_inducing_locations:
            self.inducing_points = torch.nn.Parameter(points if points.is_floating_point() else points * 1.0)
        else:
            self.register_buffer("inducing_points", points)
        self._variational_distribution = variational_distribution
        self.register_buffer("variational_params_initialized", torch.tensor(0))
        self._jitter_val = jitter_val

    @property
    def jitter_val(self) -> float:
        if self._jitter_val is not None:
            return self._jitter_val
        return self._covary_default_jitter() if self._covary_fitted_jitter is None else self._covary_fitted_jitter

    @jitter_val.setter
    def jitter_val(self, value: float | None) -> None:
        self._jitter_val = value

    def _covary_default_jitter(self) -> float:
        points = self.inducing_points
        dtype = points.dtype if points.is_floating_point() else self._variational_distribution.dtype
        return settings.variational_cholesky_jitter.value(dtype)

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if self._covary_fitted_jitter is not None:
            destination[f"{prefix}fitted_jitter"] = torch.tensor(
                self._covary_fitted_jitter, dtype=torch.float64, device="cpu"
            )

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        jitter = state_dict.pop(f"{prefix}fitted_jitter", None)
        if jitter is not None or any(key.startswith(prefix) for key in state_dict):
            self._covary_fitted_jitter = None if jitter is None else float(jitter)
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)

    @property
    @abstractmethod
    def prior_distribution(self) -> MultivariateNormal:
        """p(u), in the coordinates that q(u) is held in."""

    @property
    def variational_distribution(self) -> Any:
        """q(u)."""
        return self._variational_distribution()

    @abstractmethod
    def forward(
        self,
        x: Tensor,
        inducing_points: Tensor,
        inducing_values: Tensor,
        variational_inducing_covar: Covariance | None = None,
        **kwargs: Any,
    ) -> MultivariateNormal:
        """Compute q(f) from q(u).

        Args:
            x: ``[..., n, d]``.
            inducing_points: ``[..., M, d]``, with the same batch dimensions.
            inducing_values: The mean of q(u), ``[..., M]``.
            variational_inducing_covar: Its covariance ``[..., M, M]``, or None for a point mass.
            **kwargs: For the model's ``forward``.

        Returns:
            A normal over ``[..., n]``.
        """

    def kl_divergence(self) -> Tensor:
        """``KL(q(u) || p(u))``, for each member of the batch."""
        q = self.variational_distribution
        return torch.distributions.kl_divergence(q, self.prior_distribution)

    def _covary_kl_reusing(self, output: MultivariateNormal) -> Tensor:
        """`kl_divergence`, which may reuse the factor of ``Kzz`` that was computed for this output."""
        return self.kl_divergence()

    def __call__(self, x: Tensor, prior: bool = False, diag: bool = True, **kwargs: Any) -> MultivariateNormal:
        """q(f) at ``x``, or the prior there. ``diag`` has no effect: a joint covariance is formed only if read."""
        if prior:
            return self.model.forward(x, **kwargs)
        refuse_uncalled(self, "Override forward or kl_divergence instead.")
        if self.training:
            drop_caches(self)  # a user's strategy may have cached what the last step has changed
            self._covary_note_call(x, kwargs)
        initialize_q(self, kwargs)
        return self._covary_marginal(x, kwargs)

    def _covary_note_call(self, x: Tensor, kwargs: dict[str, Any]) -> None:
        """Keep what the divergence of this step depends on."""
        if kwargs or self._covary_keywords:
            self._covary_keywords = kwargs

    def train(self, mode: bool = True) -> Self:
        if not mode:
            vars(self).pop("_covary_keywords", None)  # they may be training data
        return super().train(mode)

    def amortized_exact_gp(self, mean_module: Module | None = None, covar_module: Module | None = None) -> Any:
        """An `ExactGP` without data, whose prior is a copy of q(f).

        Args:
            mean_module: The model's own, or None. Its ``forward`` defines the prior in either case.
            covar_module: Likewise.
        """
        model = model_of(self)
        for strategy in strategies_of(model):
            refuse_overrides(strategy, ["pseudo_points"], "A fantasy conditions q(f) itself, so override forward.")
        if not {mean_module, covar_module} <= {None, *model.modules()}:
            raise ValueError("mean_module and covar_module must be the model's own, or be left out.")
        return model._covary_as_exact()

    def get_fantasy_model(
        self,
        inputs: Tensor,
        targets: Tensor,
        mean_module: Module | None = None,
        covar_module: Module | None = None,
        **kwargs: Any,
    ) -> Any:
        """q(f), conditioned on further observations, as an `ExactGP` in eval mode.

        Args:
            inputs: ``[..., k, d]``.
            targets: ``[..., k]``.
            mean_module: As for `amortized_exact_gp`.
            covar_module: Likewise.
            **kwargs: For the likelihood, such as ``noise=``.
        """
        return self.amortized_exact_gp(mean_module, covar_module).get_fantasy_model(inputs, targets, **kwargs)

    def _covary_marginal(self, x: Tensor, kwargs: dict[str, Any]) -> MultivariateNormal:
        """q(f) at ``x``, once q(u) is initialized."""
        x, points = as_points(x), self.inducing_points
        # As in GPyTorch, a subclass's own expansion is only for batches that differ.
        if not is_overridden(self, "_expand_inputs") or static_shape(x)[:-2] != static_shape(points)[:-2]:
            x, points = self._expand_inputs(x, points)
        return call_forward(self, x, points, *inducing_moments(self), **kwargs)

    def _expand_inputs(self, x: Tensor, inducing_points: Tensor) -> tuple[Tensor, Tensor]:
        """Both sets of points, with the same batch dimensions."""
        x = as_points(x)
        if not capturing():
            require_one_device({"the inducing points": inducing_points, "the inputs": x})
            if x.shape[-1] != inducing_points.shape[-1]:
                raise ShapeError(
                    f"The inducing points have {inducing_points.shape[-1]} feature(s), but the inputs have shape "
                    f"{tuple(x.shape)}.\nPass them as [..., points, {inducing_points.shape[-1]}]."
                )
        batch = broadcast_shapes(x.shape[:-2], inducing_points.shape[:-2])
        return x.expand(*batch, -1, -1), inducing_points.expand(*batch, -1, -1)

    def _covary_upgrade(self, kwargs: dict[str, Any]) -> None:
        """Bring parameters that were loaded from an old file up to date."""

    def _covary_initial_q(self, kwargs: dict[str, Any]) -> MultivariateNormal:
        """The distribution that q(u) starts from."""
        return self.prior_distribution


def distribution_of(strategy: _VariationalStrategy) -> Any:
    """The module that holds the parameters of q(u)."""
    return strategy._variational_distribution


def require_matching_size(strategy: _VariationalStrategy) -> None:
    """Raise unless q(u) has one value for each inducing point."""
    count, size = strategy.inducing_points.shape[-2], distribution_of(strategy).num_inducing_points
    if count != size:
        raise ShapeError(
            f"There are {count} inducing points, of shape {tuple(strategy.inducing_points.shape)}, but the "
            f"variational distribution is over {size}.\nBuild it with num_inducing_points={count}."
        )


def has_custom_forward(strategy: _VariationalStrategy) -> bool:
    """Whether the user has overridden ``forward`` or hooked it, so that it cannot be bypassed."""
    return has_hooks(strategy) or is_overridden(strategy, "forward")


def model_of(strategy: _VariationalStrategy) -> Any:
    """The GP, behind any strategies that this one builds on."""
    inner = strategy.base_variational_strategy if hasattr(strategy, "base_variational_strategy") else strategy.model
    return model_of(inner) if isinstance(inner, _VariationalStrategy) else inner


def call_forward(strategy: _VariationalStrategy, /, *args: Any, **kwargs: Any) -> MultivariateNormal:
    """``strategy.forward(*args, **kwargs)``, between the strategy's hooks."""
    # TorchScript cannot load a sub-module's method that calls its parent, so a trace must not see one.
    if torch.jit.is_tracing():
        return call_with_hooks(strategy, strategy.forward, *args, **kwargs)
    return Module.__call__(strategy, *args, **kwargs)


def inducing_moments(strategy: _VariationalStrategy) -> tuple[Tensor, Covariance | None]:
    """The mean ``[..., M]`` of q(u), and its covariance, which is None for a point mass."""
    q = strategy.variational_distribution
    if not isinstance(q, Delta | MultivariateNormal):
        raise TypeError(f"q(u) must be covary's MultivariateNormal or Delta, not {type(q).__name__}.")
    return q.mean, None if isinstance(q, Delta) else q.lazy_covariance


def initialize_q(strategy: _VariationalStrategy, kwargs: dict[str, Any]) -> None:
    """Start q(u) at the prior, on the first call: the model had no kernel yet when this was built."""
    if in_fake_mode():
        return
    with uncaptured(), torch.no_grad():
        strategy._covary_upgrade(kwargs)
        if not read_flag(strategy.variational_params_initialized.bool(), usually=True):
            distribution_of(strategy).initialize_variational_distribution(strategy._covary_initial_q(kwargs))
            strategy.variational_params_initialized.data.fill_(1)


def strategies_of(model: torch.nn.Module) -> list[_VariationalStrategy]:
    """The strategies in a model, at any depth, that hold a q(u). Those that only wrap another are left out."""
    strategies = [module for module in model.modules() if isinstance(module, _VariationalStrategy)]
    return [strategy for strategy in strategies if "_variational_distribution" in own_modules(strategy)]
