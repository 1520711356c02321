"""The strategies that condition the prior on inducing values. They differ only in the coordinates of q(u)."""

import warnings
from abc import abstractmethod
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from covary import linalg
from covary._runtime.capture import capturing, in_fake_mode, needs_plain_autograd, static_shape, uncaptured, unwrapped
from covary._runtime.checks import require_finite
from covary._runtime.modes import projects_in_float64
from covary._runtime.overrides import is_overridden
from covary._runtime.speculation import read_flag
from covary._runtime.tensors import as_points, cast_like, identity_like, to_float64
from covary.covariance import Covariance, Dense, Diagonal, Triangular, as_covariance
from covary.covariance.downcast import Downcast
from covary.distributions.multivariate_normal import MultivariateNormal
from covary.errors import NotPSDError, OldVersionWarning
from covary.posterior.pairing import FORWARD_ERRORS, join
from covary.posterior.prior import prior_at
from covary.solvers import Conditional
from covary.solvers.conditionals.host import place_conditional
from covary.solvers.rounding import in_float64
from covary.variational.basis import whiten
from covary.variational.distributions import _VariationalDistribution, lower_root
from covary.variational.prediction import PredictingStrategy
from covary.variational.projection import Factored, Projection, Whitened, factorize, project, working_precision
from covary.variational.strategy import (
    _VariationalStrategy,
    has_custom_forward,
    inducing_moments,
    initialize_q,
    require_matching_size,
)

# On a dense set of points Kzz is nearly singular, and with less jitter Adam's steps on q(u) swamp the divergence.
_OWN_POINTS_JITTER = 1e-3


class _InducingStrategy(PredictingStrategy):
    """Training projects q(u) afresh at each call. Eval mode stores a posterior, as an exact GP does."""

    has_fantasy_strategy = True

    def __init__(
        self,
        model: Any,
        inducing_points: Tensor,
        variational_distribution: _VariationalDistribution,
        learn_inducing_locations: bool = True,
        jitter_val: float | None = None,
    ) -> None:
        super().__init__(model, inducing_points, variational_distribution, learn_inducing_locations, jitter_val)
        require_matching_size(self)

    @abstractmethod
    def _covary_whiten_q(self, q: Whitened, prior_mean: Tensor, inducing: Factored) -> Whitened:
        """q(u) in the coordinates in which its prior, ``N(prior_mean, Kzz)``, is a standard normal."""

    def _cholesky_factor(self, induc_induc_covar: Covariance) -> Covariance:
        """The lower Cholesky factor, in float64, of ``Kzz`` with its jitter."""
        return Triangular(factorize(as_covariance(induc_induc_covar), 0.0).factor)

    @property
    def _covary_prior_jitter(self) -> float:
        """The one jitter of p(u): in `prior_distribution`, in the divergence, and at initialization."""
        return self.jitter_val

    @property
    def _covary_test_jitter(self) -> float:
        """What is added to the prior variance of f."""
        return self.jitter_val

    def forward(
        self,
        x: Tensor,
        inducing_points: Tensor,
        inducing_values: Tensor,
        variational_inducing_covar: Covariance | None = None,
        diag: bool = True,
        **kwargs: Any,
    ) -> MultivariateNormal:
        alone = _unbatched_prior(self, inducing_points, kwargs)
        joint, count = prior_at(self.model, join(inducing_points, x), **kwargs), static_shape(inducing_points)[-2]
        inducing, points, take = slice(0, count), slice(count, None), joint.lazy_covariance.submatrix
        prior = joint.loc[..., inducing], take(inducing, inducing)
        if alone is not None and _same_prior(alone, *prior):
            prior = alone.loc, alone.lazy_covariance
        given = _with_root(inducing_values, variational_inducing_covar)
        blocks = prior[1], take(points, points), take(points, inducing)
        if wide := projects_in_float64.on() and joint.lazy_covariance.dtype == torch.float32:
            given = Whitened(to_float64(given.mean), None if given.root is None else to_float64(given.root))
            blocks = tuple(in_float64(block, given.mean) for block in blocks)  # type: ignore[assignment]
        factored = _factorize_inducing(self, blocks[0])
        q = self._covary_whiten_q(given, to_float64(prior[0]) if wide else prior[0], factored)
        shift, covariance = project(blocks[1].add_jitter(self._covary_test_jitter), blocks[2], factored, q)
        if (own := custom_whitened_prior(self)) is not None:
            # As in GPyTorch, the inducing values then explain A P A^T of the prior's covariance, and not A A^T.
            root = cast_like(lower_root(own.lazy_covariance), given.mean)
            explained = self._covary_whiten_q(Whitened(torch.zeros_like(given.mean), root), prior[0], factored)
            covariance = covariance - project(Diagonal(torch.zeros_like(shift)), blocks[2], factored, explained)[1]
        if wide:
            like = joint.lazy_covariance.zero_scalar()
            shift, covariance = cast_like(shift, like), Downcast(covariance, like)
        mean = joint.loc[..., points] + shift
        require_finite({"The predicted mean": mean}, "The model's forward is not finite at those inputs.")
        result = joint.with_moments(mean, covariance)
        if self.training and static_shape(inducing_points) == static_shape(self.inducing_points):
            vars(result)["_projected"] = id(self), q, factored  # the objective's divergence may reuse these
        return result

    def __dir__(self) -> list[str]:
        # torch.jit.trace reads every attribute that is listed, and this one can raise.
        return [name for name in super().__dir__() if name != "pseudo_points"]

    @property
    def pseudo_points(self) -> tuple[Tensor, Tensor]:
        """The noise ``[..., M, M]`` and the observations ``[..., M, 1]`` of ``u - m_z`` that turn p(u) into q(u)."""
        initialize_q(self, {})
        prior, given = prior_at(self.model, self.inducing_points), _with_root(*inducing_moments(self))
        factored = _factorize_inducing(
            self, prior.lazy_covariance.add_jitter(self._covary_prior_jitter - self.jitter_val)
        )
        q, factor = self._covary_whiten_q(given, prior.loc, factored), factored.factor
        covariance = (
            torch.zeros_like(factor) if q.root is None else cast_like(q.root, factor) @ cast_like(q.root, factor).mT
        )
        explained = identity_like(covariance) - covariance
        gain, failed = torch.linalg.solve_ex(explained, factor, left=False)
        if failed.any():
            raise NotPSDError("q(u) is as wide as its prior, which no finite noise explains. Train the model first.")
        return cast_like(gain @ covariance @ factor.mT, given.mean), cast_like(
            gain @ cast_like(q.mean, factor), given.mean
        )

    def _covary_stores_posterior(self) -> bool:
        if projects_in_float64.on() and self._covary_posterior is None:
            return False
        custom = has_custom_forward(self) or is_overridden(self, "_expand_inputs")  # the user's own must run
        return not custom and custom_whitened_prior(self) is None

    def _covary_projection(self, prior: MultivariateNormal) -> Conditional:
        factored = _factorize_inducing(self, prior.lazy_covariance)
        q = self._covary_whiten_q(_with_root(*inducing_moments(self)), prior.loc, factored)
        like = prior.lazy_covariance.zero_scalar()
        return place_conditional(Projection(factored.factor, q, self._covary_test_jitter, like), like.device)


def _same_prior(alone: MultivariateNormal, mean: Tensor, covariance: Covariance) -> bool:
    """Whether joining the inputs left p(u) as it was, going by its mean and one row. Batch norm, for one, does not."""
    with torch.no_grad():
        rows = [matrix.submatrix(slice(1), slice(None)).to_dense() for matrix in (alone.lazy_covariance, covariance)]
        pairs = (alone.loc, mean), rows
        return all(((a - b).abs() <= torch.finfo(a.dtype).eps ** 0.6 * b.abs().max()).all() for a, b in pairs)


def _with_root(mean: Tensor, covariance: Covariance | None) -> Whitened:
    return Whitened(mean.unsqueeze(-1), None if covariance is None else lower_root(covariance))


def _against_prior(q: Whitened, prior_mean: Tensor, inducing: Factored) -> Whitened:
    """``L^-1 (m - m_z)`` and ``L^-1 R``, from one product."""
    rows = (q.mean - prior_mean.unsqueeze(-1)).mT
    rows = rows if q.root is None else join(rows, q.root.mT)
    # Without gradients this is about to be cached, so it is computed in float64.
    like = working_precision(inducing.factor, rows) if rows.requires_grad else inducing.factor
    rows = whiten(cast_like(rows, like), *inducing)
    return Whitened(rows[..., :1, :].mT, None if q.root is None else rows[..., 1:, :].mT)


class _WhitenedStrategy(_InducingStrategy):
    """q is over values whose prior is a standard normal."""

    @property
    def prior_distribution(self) -> MultivariateNormal:
        q = self._variational_distribution
        zeros = next(q.parameters()).new_zeros(q.shape())
        return MultivariateNormal(zeros, Diagonal(zeros + 1))

    def kl_divergence(self) -> Tensor:
        if is_overridden(self, "prior_distribution"):
            return super().kl_divergence()
        return _with_root(*inducing_moments(self)).divergence()


class VariationalStrategy(_WhitenedStrategy):
    r"""The usual strategy (Hensman et al. 2015), in which q is over whitened inducing values.

    With $L L^T = k(Z, Z)$, $q = N(w, S)$ is over $L^{-1} (u - m(Z))$, whose prior is a standard normal. With
    $A = k(X, Z) L^{-T}$:

    $$q(f) = N\left(m(X) + A w,\; k(X, X) + A (S - I) A^T\right)$$

    A step on n points costs $O(n M^2 + M^3)$. `ApproximateGP` has an example.

    Args:
        model: The GP whose ``forward`` is the prior. It need not be initialized yet.
        inducing_points: Z, ``[..., M, d]`` or ``[M]``. They are copied.
        variational_distribution: The parameters of q, over M values.
        learn_inducing_locations: Whether the inducing points are a parameter, or else a buffer.
        jitter_val: Added to the prior's diagonal. By default `settings.variational_cholesky_jitter`.
    """

    updated_strategy: Tensor

    def __init__(
        self,
        model: Any,
        inducing_points: Tensor,
        variational_distribution: _VariationalDistribution,
        learn_inducing_locations: bool = True,
        jitter_val: float | None = None,
    ) -> None:
        super().__init__(model, inducing_points, variational_distribution, learn_inducing_locations, jitter_val)
        self.register_buffer("updated_strategy", torch.tensor(True))  # False while q is still an old file's

    def _covary_whiten_q(self, q: Whitened, prior_mean: Tensor, inducing: Factored) -> Whitened:
        return q

    def _covary_kl_reusing(self, output: MultivariateNormal) -> Tensor:
        projected = _reusable_projection(self, output, VariationalStrategy)
        return self.kl_divergence() if projected is None else cast_like(projected[0].divergence(), output.loc)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        flag = f"{prefix}updated_strategy"
        if flag not in state_dict and any(key.startswith(f"{prefix}_variational_distribution.") for key in state_dict):
            message = (
                "This state dict is from before GPyTorch whitened its variational parameters. They will be converted "
                "at the model's next call. Save it again after that."
            )
            warnings.warn(message, OldVersionWarning, stacklevel=2)
            state_dict[flag] = torch.zeros_like(self.updated_strategy)
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)

    def _covary_upgrade(self, kwargs: dict[str, Any]) -> None:
        # Not while loading, when the kernel may not have its parameters yet.
        if not read_flag(self.updated_strategy.bool(), usually=True):
            prior = prior_at(self.model, self.inducing_points, **kwargs)
            factored = _factorize_inducing(self, prior.lazy_covariance)
            q = _against_prior(_with_root(*inducing_moments(self)), prior.loc, factored)
            self._variational_distribution._covary_assign(
                q.mean.squeeze(-1), factored.factor if q.root is None else q.root
            )
            self.updated_strategy.data.fill_(True)


class LargeBatchVariationalStrategy(VariationalStrategy):
    """`VariationalStrategy`, with the same arguments. It already keeps the work that grows with n out of float64."""


class UnwhitenedVariationalStrategy(_InducingStrategy):
    r"""q is over the inducing values themselves. That suits inducing points that are fixed at the training inputs.

    With $q(u) = N(\mu, S)$ and $B = k(X, Z) k(Z, Z)^{-1}$:

    $$q(f) = N\left(m(X) + B (\mu - m(Z)),\; k(X, X) + B (S - k(Z, Z)) B^T\right)$$

    Trained on those very points, q(f) is q(u), and p(u) has a jitter of 1e-3 unless ``jitter_val`` is given.

    Args:
        model: The GP whose ``forward`` is the prior. It need not be initialized yet.
        inducing_points: Z, ``[..., M, d]`` or ``[M]``. They are copied.
        variational_distribution: The parameters of q, over M values.
        learn_inducing_locations: Whether the inducing points are a parameter, or else a buffer.
        jitter_val: Added to the prior's diagonal. By default `settings.variational_cholesky_jitter`.
    """

    _covary_test_jitter = 0.0
    _covary_at_inducing_points = False  # whether the last training call was at the inducing points

    @property
    def _covary_prior_jitter(self) -> float:
        is_unset = self._covary_at_inducing_points and self._jitter_val is None and self._covary_fitted_jitter is None
        if is_unset and not is_overridden(self, "jitter_val"):
            return max(self.jitter_val, _OWN_POINTS_JITTER)
        return self.jitter_val

    @property
    def prior_distribution(self) -> MultivariateNormal:
        return prior_at(self.model, self.inducing_points, **self._covary_keywords).add_jitter(self._covary_prior_jitter)

    def _covary_note_call(self, x: Tensor, kwargs: dict[str, Any]) -> None:
        super()._covary_note_call(x, kwargs)
        if x is not None and not in_fake_mode():
            with uncaptured():
                self._covary_at_inducing_points = _same_points(as_points(x), self.inducing_points)

    def _covary_initial_q(self, kwargs: dict[str, Any]) -> MultivariateNormal:
        if is_overridden(self, "prior_distribution"):
            return self.prior_distribution
        prior, excess = (
            prior_at(self.model, self.inducing_points, **kwargs),
            _OWN_POINTS_JITTER - self._covary_prior_jitter,
        )
        # GPyTorch always starts from 1e-3. Where that is as good as the prior, the same seed gives the same run.
        inverse = linalg.invert_lower(factorize(prior.lazy_covariance, self._covary_prior_jitter).factor)
        most_divergence = (excess * (inverse.mT @ inverse)).square().sum((-2, -1)).max() / 4
        return prior.add_jitter(_OWN_POINTS_JITTER if most_divergence < 0.01 else self._covary_prior_jitter)

    def _covary_whiten_q(self, q: Whitened, prior_mean: Tensor, inducing: Factored) -> Whitened:
        return _against_prior(q, prior_mean, inducing)

    def forward(
        self,
        x: Tensor,
        inducing_points: Tensor,
        inducing_values: Tensor,
        variational_inducing_covar: Covariance | None = None,
        diag: bool = True,
        **kwargs: Any,
    ) -> MultivariateNormal:
        may_be_q = self.training and self._covary_at_inducing_points and variational_inducing_covar is not None
        if may_be_q and not capturing() and _same_points(x, inducing_points):
            return MultivariateNormal(inducing_values + torch.zeros_like(x[..., 0]), variational_inducing_covar)
        return super().forward(x, inducing_points, inducing_values, variational_inducing_covar, diag, **kwargs)

    def kl_divergence(self) -> Tensor:
        return divergence_of_values(self, self._covary_prior_jitter)

    def _covary_kl_reusing(self, output: MultivariateNormal) -> Tensor:
        if self._covary_at_inducing_points and capturing():  # a graph projects even there, but the prior stays the same
            return self.kl_divergence()
        projected = _reusable_projection(self, output, UnwhitenedVariationalStrategy)
        return self.kl_divergence() if projected is None else cast_like(_unwhitened_divergence(*projected), output.loc)


def _same_points(x: Tensor, points: Tensor) -> bool:
    if x.shape[-2:] != points.shape[-2:] or x.device != points.device:
        return False
    fits = all(1 in (a, b) or a == b for a, b in zip(x.shape[::-1], points.shape[::-1], strict=False))
    return fits and bool(unwrapped(x == points).all())


def divergence_of_values(strategy: _VariationalStrategy, jitter: float) -> Tensor:
    """``KL(q || p)`` for a strategy whose q is over the inducing values themselves."""
    if is_overridden(strategy, "prior_distribution"):
        prior, jitter = strategy.prior_distribution, 0.0
    else:
        prior = prior_at(strategy.model, strategy.inducing_points, **strategy._covary_keywords)
    given, factored = _with_root(*inducing_moments(strategy)), factorize(prior.lazy_covariance, jitter)
    return cast_like(_unwhitened_divergence(_against_prior(given, prior.loc, factored), factored), given.mean)


def _unwhitened_divergence(q: Whitened, inducing: Factored) -> Tensor:
    if q.root is not None:
        return q.divergence()
    # A density, unlike a divergence, changes with the coordinates.
    return q.divergence() + inducing.factor.diagonal(dim1=-2, dim2=-1).log().sum(-1)


def _factorize_inducing(strategy: _InducingStrategy, inducing: Covariance) -> Factored:
    """``Kzz`` with its jitter, and its factor, which a subclass may supply."""
    plain = factorize(inducing, strategy.jitter_val)
    if not is_overridden(strategy, "_cholesky_factor"):
        return plain
    factor = cast_like(as_covariance(strategy._cholesky_factor(Dense(plain.matrix))).to_dense(), plain.factor)
    if not capturing() and unwrapped((factor.triu(1) != 0) | (factor.diagonal(0, -2, -1) <= 0).unsqueeze(-1)).any():
        raise NotImplementedError(
            f"{type(strategy).__name__}._cholesky_factor must be lower triangular, with a positive diagonal.\n"
            "For another root of Kzz, override forward."
        )
    return Factored(factor @ factor.mT, factor)


def whitened_basis(strategy: _InducingStrategy, x: Tensor, kwargs: Mapping[str, Any]) -> tuple[Whitened, Tensor]:
    """q(u) in whitened coordinates, and ``k(x, z) L^-T`` in float64."""
    joint = prior_at(strategy.model, join(strategy.inducing_points, x), **kwargs)
    count, take = static_shape(strategy.inducing_points)[-2], joint.lazy_covariance.submatrix
    inducing, factored = slice(0, count), _factorize_inducing(strategy, take(slice(0, count), slice(0, count)))
    q = strategy._covary_whiten_q(_with_root(*inducing_moments(strategy)), joint.loc[..., inducing], factored)
    return q, whiten(take(slice(count, None), inducing).to(factored.factor).to_dense(), *factored)


def _reusable_projection(
    strategy: _InducingStrategy, output: MultivariateNormal, kind: type
) -> tuple[Whitened, Factored] | None:
    """What `forward` worked out for this output, unless some of the arithmetic of ``kind`` is overridden."""
    owner, *projected = vars(output).get("_projected", (None,))
    names = "forward", "kl_divergence", "prior_distribution", "_cholesky_factor"
    plain = all(getattr(type(strategy), name) is getattr(kind, name) and name not in vars(strategy) for name in names)
    plain = plain and not strategy._forward_pre_hooks and not is_overridden(strategy, "_expand_inputs")
    return tuple(projected) if owner == id(strategy) and plain else None


def _unbatched_prior(strategy: _InducingStrategy, points: Tensor, kwargs: dict[str, Any]) -> MultivariateNormal | None:
    """p(u) without the batch dimensions that only the inputs have, whose members can share one factor."""
    if needs_plain_autograd() or points.numel() <= strategy.inducing_points.numel():
        return None
    try:
        return prior_at(strategy.model, strategy.inducing_points, **kwargs)
    except FORWARD_ERRORS:  # a forward may count on those dimensions
        return None


def custom_whitened_prior(strategy: _InducingStrategy) -> MultivariateNormal | None:
    """``N(., P)``, if a subclass of a whitened strategy has put that in place of the standard normal."""
    is_custom = isinstance(strategy, _WhitenedStrategy) and is_overridden(strategy, "prior_distribution")
    return strategy.prior_distribution if is_custom else None
