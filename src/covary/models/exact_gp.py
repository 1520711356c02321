"""The exact Gaussian process."""

from __future__ import annotations

import copy
import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor

from covary import settings
from covary._runtime.capture import capturing, is_fake, needs_plain_autograd, static_shape, uncaptured, unwrapped
from covary._runtime.checks import Check, defer_check, deferring_checks, require_finite, require_one_device
from covary._runtime.entry import entry_point
from covary._runtime.overrides import runs_no_user_code
from covary._runtime.tensors import as_points
from covary.covariance import Covariance, Diagonal
from covary.distributions.mixture import NormalMixture
from covary.distributions.multivariate_normal import MultivariateNormal, Origin
from covary.errors import ExportError, GPInputWarning, ShapeError
from covary.kernels.trace_term import bind_trace_terms
from covary.likelihoods import _GaussianLikelihoodBase, _MultitaskGaussianLikelihoodBase
from covary.likelihoods.base import extra_arguments
from covary.likelihoods.missing import nan_policy
from covary.models import draws
from covary.module import Module
from covary.module.base import require_finite_parameters
from covary.posterior import Conditioning, Posterior, PosteriorCache, condition
from covary.posterior.pairing import join
from covary.posterior.state import same_options
from covary.solvers import Solver

Inputs = Tensor | Sequence[Tensor]


class GP(Module):
    """The base of models. ``forward`` returns the prior at its inputs."""

    _covary_draws: draws.Draws | None = None

    def _prior(self, *inputs: Tensor, **kwargs: Any) -> MultivariateNormal:
        if self._covary_draws is not None and self._covary_draws.apart:
            return self._covary_draws.stacked(self, partial(GP._one_prior, **kwargs), inputs)
        return self._one_prior(*inputs, **kwargs)

    def _one_prior(self, *inputs: Tensor, **kwargs: Any) -> MultivariateNormal:
        prior = torch.nn.Module.__call__(self, *inputs, **kwargs)
        if not isinstance(prior, MultivariateNormal):
            kind = f"{type(prior).__module__}.{type(prior).__name__}"
            raise TypeError(f"{type(self).__name__}.forward must return covary's MultivariateNormal, not {kind}.")
        return prior if self.training else prior.as_interleaved()

    # What `freeze` and `export` ask of a model. They call all but the first on a copy.

    def _known_points(self) -> tuple[Sequence[Tensor] | None, Tensor | None]:
        """Inputs like those that it will be asked about, and their targets, as far as it holds either."""
        return None, None

    def _known_points_like(self, x: Tensor) -> tuple[Sequence[Tensor] | None, Tensor | None]:
        """`_known_points` in the layout of ``x``, for a model that takes more than one."""
        return self._known_points()

    def _settle(self) -> None:
        """Fix whatever casting would otherwise change."""

    def _spread(self, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        """Test points in the shapes that the model and the likelihood take."""
        return inputs if self._covary_draws is None else [self._covary_draws.spread(x) for x in inputs]

    @property
    def _is_mixture(self) -> bool:
        """Whether a call gives the components of a mixture."""
        return self._covary_draws is not None

    @property
    def _mixture_size(self) -> int:
        return 1 if self._covary_draws is None else self._covary_draws.count

    def _mixture_axis(self, latent: MultivariateNormal) -> int:
        """The dimension of those components in its mean."""
        assert self._covary_draws is not None
        return -1 - self._covary_draws.rank - len(latent.event_shape)

    def _mixed(self, moments: tuple[Tensor, ...], latent: MultivariateNormal) -> tuple[Tensor, ...]:
        """The mean, and perhaps the variance, of the whole, from the moments of what a call gave."""
        if not self._is_mixture:
            return moments
        axis = self._mixture_axis(latent)
        means, *variances = (moment.movedim(axis % moment.dim(), 0) for moment in moments)
        mean = self._average(means)
        return mean, *(self._average(variance + (means - mean).square()) for variance in variances)

    def _average(self, components: Tensor) -> Tensor:
        """The mixture's expectation of something given ``[S, ...]`` for each component."""
        return components.sum(0) / static_shape(components)[0]


def checked_inputs(inputs: Sequence[Tensor], name: str) -> list[Tensor]:
    """A model's inputs as ``[..., n, d]``: finite, equally long and on one device."""
    points = [as_points(x) for x in inputs]
    if not points:
        raise TypeError("A model must be called with its inputs, as positional arguments.")
    if not capturing():
        named = {name if len(points) == 1 else f"{name}[{i}]": x for i, x in enumerate(points)}
        require_one_device(named)
        require_finite(named, "Drop those rows, or fill in the missing features.", can_wait=True)
        if len({x.shape[-2] for x in points}) > 1:
            raise ShapeError(f"The tensors in {name} differ in length: {[x.shape[-2] for x in points]} rows.")
    return points


class ExactGP(GP):
    """A GP conditioned exactly on observations with Gaussian noise.

    Define ``forward(*inputs)`` to return the prior. Calling the model gives that prior in training mode, and the
    posterior of the latent function in eval mode. With C the prior covariance plus noise at the training inputs x,
    that has the mean ``m(z) + k(z, x) C^-1 (y - m(x))`` and the covariance ``k(z, z) - k(z, x) C^-1 k(x, z)``.
    Test points ``z [..., m, d]`` give a normal over ``[..., m]``.

    Args:
        train_inputs: ``[..., n, d]`` or ``[n]``, a tuple of such tensors, or None for a model without data.
        train_targets: ``[..., n]``.
        likelihood: A Gaussian likelihood.
        solver: How to compute. By default, exactly.
    """

    train_inputs: tuple[Tensor, ...] | None
    train_targets: Tensor | None
    likelihood: _GaussianLikelihoodBase
    solver: Solver | None
    """It may be replaced at any time."""

    _heeds_prior_mode = False  # once frozen: only if the user's own call switches it on

    def __init__(
        self,
        train_inputs: Inputs | None,
        train_targets: Tensor | None,
        likelihood: _GaussianLikelihoodBase,
        solver: Solver | None = None,
    ) -> None:
        if not isinstance(likelihood, _GaussianLikelihoodBase):
            raise RuntimeError(
                f"ExactGP needs a Gaussian likelihood from covary, not {type(likelihood).__name__}.\n"
                "Pass GaussianLikelihood(), or use an ApproximateGP for labels, counts and other kinds of noise."
            )
        if not isinstance(solver, Solver | None):
            raise TypeError(f"solver must be an instance, such as covary.solvers.Vecchia(), not {solver!r}.")
        super().__init__()
        self.likelihood = likelihood
        self.train_inputs = self.train_targets = None
        self.solver = solver
        self._covary_cache = PosteriorCache()
        self._covary_posterior: Posterior | None = None
        self._covary_frozen_options: dict[str, Any] | None = None
        self._has_loaded_weights = False
        ExactGP.set_train_data(self, train_inputs, train_targets, strict=False)

    @property
    def _solver(self) -> Solver | None:
        # A model written for GPyTorch may keep something else under that name.
        return self.solver if isinstance(self.solver, Solver) else None

    @_solver.setter
    def _solver(self, solver: Solver | None) -> None:
        if solver is not self._solver:
            self.solver = solver

    def set_train_data(self, inputs: Inputs | None = None, targets: Tensor | None = None, strict: bool = True) -> None:
        """Replace the inputs, the targets or both. If ``strict``, shapes, dtypes and devices must stay the same."""
        points = self.train_inputs if inputs is None else _as_tuple(inputs)
        targets = self.train_targets if targets is None else _as_targets(targets)
        if strict:
            old = [("inputs", x) for x in self.train_inputs or ()]
            for (name, before), after in zip(
                [("targets", self.train_targets), *old], [targets, *(points or ())], strict=False
            ):
                _require_alike(name, before, after)
        self.train_inputs, self.train_targets = points, targets
        self._covary_cache.clear()

    def get_fantasy_model(self, inputs: Inputs, targets: Tensor, **kwargs: Any) -> Self:
        """A copy of the model that has also seen ``inputs [..., k, d]`` and ``targets [..., k]``.

        Leading dimensions that the model lacks make it a batch. Under known noise, pass the new points' ``noise=``.
        """
        new, targets = checked_inputs(_as_tuple(inputs), "inputs"), _as_targets(targets)
        event = (new[0].shape[-2], *self._task_shape())
        if targets.shape[-len(event) :] != event:
            raise ShapeError(f"The new targets have shape {tuple(targets.shape)}, which must end in {tuple(event)}.")
        kwargs = self.likelihood._covary_fantasy_keywords(targets, kwargs)
        if self.train_inputs is not None and self.train_targets is not None:
            if [x.shape[-1] for x in new] != [x.shape[-1] for x in self.train_inputs]:
                shapes = [[tuple(x.shape) for x in side] for side in (new, self.train_inputs)]
                raise ShapeError(f"The new inputs, {shapes[0]}, do not have the features of the old, {shapes[1]}.")
            require_one_device(
                {"the training inputs": self.train_inputs[0], "the new inputs": new[0], "their targets": targets}
            )
            new = [join(old, x) for old, x in zip(self.train_inputs, new, strict=True)]
            sides = self.train_targets, targets
            targets = join(*sides) if len(event) == 2 else join(*(side.unsqueeze(-1) for side in sides)).squeeze(-1)
        fantasy = copy.deepcopy(self, {id(self.likelihood): self.likelihood.get_fantasy_likelihood(**kwargs)})
        fantasy.train_inputs, fantasy.train_targets = tuple(new), targets
        with entry_point():
            # A user's likelihood may give the old rows other noise too.
            if (
                not needs_plain_autograd()
                and runs_no_user_code(self.likelihood)
                and (earlier := self._covary_cache.current(ExactConditioning(self, {})))
            ):
                fantasy._covary_cache.get(
                    ExactConditioning(fantasy, {}), partial(fantasy._condition, {}, earlier.posterior)
                )
        return fantasy

    @property
    def num_draws(self) -> int:
        """How many draws of its hyperparameters the model holds, as its first batch dimension. 0 if unsampled."""
        return 0 if self._covary_draws is None else self._covary_draws.count

    def mixture(
        self, *inputs: Tensor, likelihood: _GaussianLikelihoodBase | None = None, noise: Tensor | None = None
    ) -> NormalMixture:
        """Each test point's distribution over all draws, ``[..., m]`` for any batch of points ``[..., m, d]``.

        It is that of the latent function, or with a ``likelihood`` that of an observation. Under known noise,
        ``noise [..., m]`` gives the variances at these points, and implies the model's own likelihood.
        """
        if self.training:
            raise RuntimeError("The model is in training mode. Call model.eval() to predict.")
        points = self._spread([as_points(x) for x in inputs])
        each = self(*points)
        if noise is not None:
            likelihood = self.likelihood if likelihood is None else likelihood
            if isinstance(noise, Tensor) and noise.dim() > 1:  # its batch is that of the points
                noise = self._spread([noise.unsqueeze(-1)])[0].squeeze(-1)
            each = likelihood(each, *extra_arguments(likelihood, points), noise=noise)
        elif likelihood is not None:
            each = likelihood(each, *extra_arguments(likelihood, points))
        axis, moments = self._mixture_axis(each) if self._covary_draws else None, (each.mean, each.variance)
        return NormalMixture(*(m.unsqueeze(-1) if axis is None else m.movedim(axis, -1) for m in moments))

    def _covary_load_draws(self, values: Mapping[str, Tensor]) -> None:
        """Become a batch, given the raw values ``[S, *shape]`` of some parameters by name."""
        draws.load(self, values)

    def _covary_unload_draws(self) -> None:
        draws.unload(self)

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if self._covary_draws is not None and not capturing():
            destination[f"{prefix}draws"] = draws.described(self._covary_draws)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        saved = {name: state_dict[prefix + name] for name, _ in self.named_parameters() if prefix + name in state_dict}
        draws.restore(self, state_dict.pop(f"{prefix}draws", None), saved)
        super()._load_from_state_dict(state_dict, prefix, *args)
        self._has_loaded_weights = self._has_loaded_weights or bool(saved)

    def _task_shape(self) -> tuple[int, ...]:
        """``(t,)`` if the targets have a column for each task."""
        if isinstance(self.likelihood, _MultitaskGaussianLikelihoodBase):
            return (self.likelihood.num_tasks,)
        if self.train_inputs is None or self.train_targets is None:
            return ()
        last = self.train_targets.shape[-1]
        return () if last == self.train_inputs[0].shape[-2] else (last,)

    def _clear_cache(self) -> None:
        self._covary_cache.clear()

    @property
    def prediction_strategy(self) -> Posterior | None:
        """The stored posterior, if any. Scripts set it to None to clear it, which is never needed here."""
        return self._covary_cache.posterior

    @prediction_strategy.setter
    def prediction_strategy(self, value: None) -> None:
        self._covary_cache.clear()

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        if self.train_inputs is not None:
            self.train_inputs = tuple(fn(x) for x in self.train_inputs)
        if self.train_targets is not None:
            self.train_targets = fn(self.train_targets)
        return super()._apply(fn, recurse)

    def __call__(self, *args: Tensor, **kwargs: Any) -> MultivariateNormal:
        with entry_point(), nan_policy(getattr(self, "likelihood", None)):
            if self._covary_frozen_options is not None:
                return self._frozen_prediction(args, kwargs)
            return self._training_prior(args, kwargs) if self.training else self._prediction(args, kwargs)

    def _prediction(self, args: Sequence[Tensor], kwargs: dict[str, Any]) -> MultivariateNormal:
        require_finite_parameters(self)
        inputs = checked_inputs(args, "test_inputs")
        if self._covary_draws is not None and not capturing():
            self._covary_draws.require_room([*inputs, *(self.train_inputs or ())])
        if settings.prior_mode.on() or not self._has_data():
            if settings.prior_mode.off():
                self._warn_if_data_is_missing()
            result = self._prior(*inputs, **kwargs)
        else:
            result = self._covary_cache.get(ExactConditioning(self, kwargs)).predict(inputs)
        covariance = result.lazy_covariance
        if settings.skip_posterior_variances.on() and self._has_data() and settings.prior_mode.off():
            covariance = Diagonal(torch.zeros_like(result.loc))
        at_training_inputs = not needs_plain_autograd() and self._are_training_inputs(inputs)
        if at_training_inputs and settings.debug.on() and settings.prior_mode.off():
            message = (
                "The input matches the training data, and the model is in eval mode. To train, call model.train()."
            )
            warnings.warn(message, GPInputWarning, stacklevel=3)
        return result.with_moments(result.loc, covariance, Origin(at_training_inputs))

    def _warn_if_data_is_missing(self) -> None:
        if self._has_loaded_weights and (self.train_inputs is None or self.train_targets is None):
            message = (
                "A state dict was loaded into this model, but it has no training data, so it predicts its prior: a "
                "state dict does not hold the data.\n"
                "Call set_train_data(x, y, strict=False), or predict under settings.prior_mode() if you want the prior."
            )
            warnings.warn(message, GPInputWarning, stacklevel=4)

    def _has_data(self) -> bool:
        return (
            self.train_inputs is not None
            and self.train_targets is not None
            and static_shape(self.train_inputs[0])[-2] > 0
        )

    def _known_points(self) -> tuple[Sequence[Tensor] | None, Tensor | None]:
        return self.train_inputs, self.train_targets if self._has_data() else None

    def _freeze(self, **options: Any) -> None:
        """Condition for the last time. ``options`` are the keywords that every later call passes on to ``forward``."""
        self._warn_if_data_is_missing()
        self._covary_posterior = self._condition(options) if self._has_data() else None
        self._covary_frozen_options = options

    def _frozen_prediction(self, args: Sequence[Tensor], kwargs: dict[str, Any]) -> MultivariateNormal:
        if not same_options(kwargs, self._covary_frozen_options or {}):
            raise ExportError(
                f"This frozen model was conditioned with the keywords {self._covary_frozen_options}, not {kwargs}.\n"
                "A keyword that changes from call to call changes the posterior, so it cannot be frozen."
            )
        inputs, forward = [as_points(x) for x in args], partial(GP._prior, **kwargs)
        posterior = None if self._heeds_prior_mode and settings.prior_mode.on() else self._covary_posterior
        result = self._prior(*inputs, **kwargs) if posterior is None else posterior.predict(self, forward, inputs)
        return result.with_moments(result.loc, result.lazy_covariance, Origin(at_training_inputs=False))

    def _are_training_inputs(self, inputs: Sequence[Tensor]) -> bool:
        if self.train_inputs is None or len(inputs) != len(self.train_inputs):
            return False
        return all(x is own or _equal(x, own) for x, own in zip(inputs, self.train_inputs, strict=True))

    def _training_prior(self, args: Sequence[Tensor], kwargs: dict[str, Any]) -> MultivariateNormal:
        if self.train_inputs is None:
            raise RuntimeError("The model has no training data. Call set_train_data, or model.eval() for its prior.")
        checks: list[Check] = []
        with deferring_checks(checks, self.train_inputs[0]):
            if not defer_check(partial(require_finite_parameters, self), self.train_inputs[0]):
                require_finite_parameters(self)
            inputs = checked_inputs(args, "train_inputs")
            at_training_inputs = self._require_training_inputs(inputs)
            prior = self._prior(*inputs, **kwargs)
        prior = prior.with_moments(
            prior.loc, prior.lazy_covariance, Origin(at_training_inputs or None, self._solver, (*checks,))
        )
        bind_trace_terms(self, prior, self.likelihood)
        return prior

    def _require_training_inputs(self, inputs: Sequence[Tensor]) -> bool:
        assert self.train_inputs is not None
        with uncaptured():
            at_training_inputs = self._are_training_inputs(inputs)
        if settings.debug.on() and not at_training_inputs:
            require_one_device({"the training inputs": self.train_inputs[0], "these inputs": inputs[0]})
            raise RuntimeError(
                "You must train on the training inputs: the model is in training mode, and these are other points.\n"
                "Call model.eval() to predict, or set_train_data to change the data."
            )
        return at_training_inputs

    def _condition(
        self, kwargs: dict[str, Any], earlier: Posterior | None = None, known: Posterior | None = None
    ) -> Posterior:
        assert self.train_inputs is not None and self.train_targets is not None
        inputs = checked_inputs(self.train_inputs, "train_inputs")
        with nan_policy(self.likelihood):
            return condition(partial(self._prior, **kwargs), self._observed, inputs, self.train_targets, earlier, known)

    def _observed(self, prior: MultivariateNormal) -> MultivariateNormal:
        at_training_inputs = prior.with_moments(prior.loc, prior.lazy_covariance, Origin(True, self._solver))
        return self.likelihood(at_training_inputs, list(self.train_inputs or ()))

    def _training_covariance(self, **options: Any) -> Covariance:
        assert self.train_inputs is not None and self.train_targets is not None
        with nan_policy(self.likelihood):
            observed = self._observed(self._prior(*self.train_inputs, **options))
            return observed.problem_for(self.train_targets, "train_targets").covariance


class ExactConditioning(Conditioning):
    """How an `ExactGP` gets its posterior."""

    def condition(self, known: Posterior | None = None) -> Posterior:
        return self.model._condition(self.options, known=known)

    def points(self) -> Sequence[Tensor]:
        return self.model.train_inputs

    def data(self) -> Sequence[Tensor]:
        return *self.model.train_inputs, self.model.train_targets

    def probe(self, points: Sequence[Tensor]) -> list[MultivariateNormal]:
        prior, likelihood = self.forward(self.model, *points), self.model.likelihood
        if runs_no_user_code(likelihood):
            return [prior]
        return [likelihood(prior.with_moments(prior.loc, prior.lazy_covariance, Origin(True)), list(points))]


def _equal(x: Tensor, own: Tensor) -> bool:
    if str(x.shape) != str(own.shape) or x.device != own.device:  # comparing a free size would fix it
        return False
    return is_fake(x) or is_fake(own) or bool(unwrapped(x.to(own.dtype) == own).all())


def _as_tuple(inputs: Inputs) -> tuple[Tensor, ...]:
    return tuple(as_points(x) for x in (inputs if isinstance(inputs, tuple | list) else (inputs,)))


def _as_targets(targets: Any) -> Tensor:
    if not isinstance(targets, Tensor):
        raise TypeError(f"Targets must be a tensor, not {type(targets).__name__}. Convert them with torch.as_tensor.")
    return targets


def _require_alike(name: str, before: Tensor | None, after: Tensor | None) -> None:
    for quality in ("shape", "dtype", "device") if before is not None else ():
        if getattr(before, quality) != getattr(after, quality):
            raise RuntimeError(
                f"Cannot modify the {quality} of the {name}, from {getattr(before, quality)} to "
                f"{getattr(after, quality)}, without strict=False."
            )
