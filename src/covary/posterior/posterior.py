"""Conditioning, and predicting from the result."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from covary import settings, solvers
from covary._runtime import sizes
from covary._runtime.binding import Snapshot, module_tensors, with_module_tensors
from covary._runtime.capture import capturing, is_plain_eager, static_shape
from covary._runtime.checks import require_finite, require_one_device
from covary._runtime.tensors import broadcast_shapes, cast, float64_device
from covary.covariance import Anchor, Covariance, Formula, LazyJoint, NotPairable, Pairs, anchors_of, map_blocks
from covary.covariance.grids import fitting_grids
from covary.distributions import MultivariateNormal
from covary.distributions.warped import unwarped
from covary.errors import ShapeError
from covary.posterior.fused import FusedMoments
from covary.posterior.pairing import Forward, Route, choose_route, joined, paired
from covary.solvers.conditionals.dense import Extensible
from covary.solvers.conditionals.host import condition_on_host
from covary.solvers.implicit.inverse import StoredInverse
from covary.solvers.implicit.solver import condition_by_solves
from covary.solvers.low_rank.compressed import compressed

_KEPT_POINTS = 3

_NOT_FINITE = (
    "The model's forward is not finite at those test inputs, or its solver's result is not. "
    "A solver of your own may need float64."
)


class Observations(NamedTuple):
    """The Gaussian regression that a posterior comes from."""

    add_noise: Callable[[MultivariateNormal], Any]
    """Gives the distribution of the targets from the prior at the training inputs."""
    targets: Tensor
    """``[..., n]``, or ``[..., n, t]``."""


def condition(
    forward: Forward,
    observe: Callable[[MultivariateNormal], Observations],
    inputs: Sequence[Tensor],
    earlier: Posterior | None = None,
    known: Posterior | None = None,
    is_plain: bool = False,
) -> Posterior:
    """Compute a posterior.

    Args:
        forward: Gives the prior at any inputs.
        observe: Gives the targets and their noise, from the prior at the training inputs.
        inputs: The training inputs, each ``[..., n, d]``.
        earlier: The same model's posterior given the first of these observations, whose factor may be extended.
        known: This very posterior without a graph, whose factor can give the gradients in O(n^2).
        is_plain: Whether ``forward`` is proven to be a built-in mean and radial kernel, so that no probe need run.
    """
    inputs = [x.clone() for x in inputs]  # the posterior must outlive any change to the user's tensors
    with fitting_grids() as moved:
        prior = forward(*inputs)
    if any(moved.values()):  # a dynamic grid moved during the call, so this prior and `earlier` are stale
        prior, earlier = forward(*inputs), None
    add_noise, targets = observe(prior)
    noisy = add_noise(prior)
    problem = noisy.problem_for(targets, "train_targets")
    if earlier is not None and not earlier.conditional.traits.needs_points:
        route = earlier.route  # probing again would cost as much as starting over
    elif known is not None and (known.route is not Route.PAIRED or _has_anchors(prior)):
        route = known.route
    elif is_plain and _has_anchors(prior):
        route = Route.PAIRED
    else:
        with torch.no_grad():
            route = choose_route(forward, prior, inputs)
    conditional, observed = None, problem.observed
    if earlier is not None and Route.COUPLED not in (route, earlier.route):
        conditional = earlier.conditional.with_observations(problem.covariance, problem.residual)
    has_float64 = float64_device(targets.device) == targets.device
    if known is not None and isinstance(known.conditional, Extensible) and has_float64:
        conditional = condition_by_solves(StoredInverse(known.conditional.solve), problem.covariance, problem.residual)
    if conditional is None:
        conditional = problem.condition()
    if route is Route.COUPLED and not all(
        part.traits.reads_columns for part in conditional.modules() if isinstance(part, solvers.Conditional)
    ):
        conditional = condition_on_host(solvers.Cholesky(), problem.covariance, problem.residual)
    if route is Route.PAIRED:
        conditional = conditional.for_paired(prior.lazy_covariance)
        if has_float64 and unwarped(noisy).origin.solver is None:
            conditional = compressed(conditional, prior.lazy_covariance, observed)
    if not conditional.traits.needs_points:  # keep a few rows, only for their shape and dtype
        inputs = [x[..., :_KEPT_POINTS, :].clone() for x in inputs]
        prior = forward(*inputs)
        observed = None if observed is None else observed[..., : prior.loc.shape[-1]].clone()
    posterior = Posterior(conditional, inputs, route, observed)
    posterior.anchor(prior)
    return posterior


def _shifted(prior: MultivariateNormal, shift: Tensor, covariance: Covariance) -> MultivariateNormal:
    mean = prior.loc + shift
    require_finite({"The predicted mean": mean}, _NOT_FINITE)
    return prior.with_moments(mean, covariance)


def _has_anchors(prior: MultivariateNormal) -> bool:
    """Whether its leaves can be paired. A prior that is another GP's prediction may lose that under autograd."""
    try:
        return bool(anchors_of(prior.lazy_covariance))
    except NotPairable:
        return False


class Posterior(torch.nn.Module):
    """All that a prediction needs besides the model's ``forward``, as buffers.

    Args:
        conditional: The solver's result, such as ``alpha = K^-1 (y - m)`` and the factor of K.
        inputs: The training inputs, each ``[..., n, d]``.
        route: How the covariance between test and training points is computed.
        observed: The mask ``[..., n]`` of the targets that are not missing, or None if none is.
    """

    observed: Tensor | None

    def __init__(
        self,
        conditional: solvers.Conditional,
        inputs: Sequence[Tensor],
        route: Route,
        observed: Tensor | None,
    ) -> None:
        super().__init__()
        self.conditional, self.route, self.arity = conditional, route, len(inputs)
        self.kinds: list[str] = []
        self.register_buffer("observed", observed)
        for i, x in enumerate(inputs):
            self.register_buffer(f"input_{i}", x)

    def anchor(self, prior: MultivariateNormal) -> None:
        """Store each leaf's features at the training inputs, which `paired` sets against those of the test points."""
        anchors = anchors_of(prior.lazy_covariance) if self.route is Route.PAIRED else []
        self.kinds = [anchor.kind for anchor in anchors]
        for i, anchor in enumerate(anchors):
            # Copies, because torch.export refuses buffers that share memory.
            self.register_buffer(f"features_{i}", None if anchor.inputs is None else anchor.inputs.clone())
            self.register_buffer(f"center_{i}", anchor.center)

    @property
    def train_inputs(self) -> list[Tensor]:
        return [getattr(self, f"input_{i}") for i in range(self.arity)]

    def fused(self) -> FusedMoments | None:
        """What `predict` needs for its quick path, if this posterior can have one."""
        if self.route is not Route.PAIRED or self.observed is not None:
            return None
        return FusedMoments.of(self.conditional, self._anchors())

    def _anchors(self) -> list[Anchor]:
        buffers = self._buffers
        return [Anchor(kind, buffers[f"features_{i}"], buffers[f"center_{i}"]) for i, kind in enumerate(self.kinds)]

    def predict(
        self, model: torch.nn.Module, forward: Forward, inputs: Sequence[Tensor], fused: FusedMoments | None = None
    ) -> MultivariateNormal:
        """The posterior at test points, whose prior is ``forward(model, *inputs)``.

        With this posterior's `fused`, the result may be differentiable only in the test points.
        """
        inputs = self._conformed(inputs)
        if self.route is Route.JOINED and not capturing() and inputs[0].shape[-2] > sizes.JOINED_BLOCK_POINTS:
            return self._in_blocks(model, forward, inputs)
        if fused is None or not is_plain_eager():
            return self._at_once(partial(forward, model), inputs)
        prior = forward(model, *inputs)
        found = fused.kernel_of(prior.lazy_covariance)
        moments = None if found is None else fused.moments(*found)
        if moments is None:
            return self._at_once(partial(forward, model), inputs, prior)
        return _shifted(prior, *moments)

    def rehearse(self, model: torch.nn.Module, forward: Forward) -> None:
        """Predict at two training rows, so that any attribute that ``forward`` writes on the model has been written."""
        self.predict(model, forward, [torch.cat([x[..., :1, :], x[..., -1:, :]], -2) for x in self.train_inputs])

    def _conformed(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        """Checked test inputs, with the training inputs' batch dimensions and no narrower a dtype."""
        if len(inputs) != self.arity:
            raise ShapeError(
                f"The model was trained on {self.arity} input tensor(s), but was called with {len(inputs)}."
            )
        result = []
        for x, train in zip(inputs, self.train_inputs, strict=True):
            if capturing():
                # In a graph this is the only thing to stop a single feature from being broadcast.
                x = x.reshape(*x.shape[:-1], static_shape(train)[-1])
            else:
                require_one_device({"the training inputs": train, "the test inputs": x})
                if x.shape[-1] != train.shape[-1]:
                    raise ShapeError(
                        f"The model was trained on {train.shape[-1]} feature(s), but the test inputs have shape "
                        f"{tuple(x.shape)}.\nPass them as [..., points, {train.shape[-1]}]."
                    )
                x = x.clone()  # a variance is computed when it is read, by when the caller may have reused its tensor
            if train.dim() > 2:
                x = x.expand(*broadcast_shapes(x.shape[:-2], train.shape[:-2]), -1, -1)
            result.append(cast(x, torch.promote_types(x.dtype, train.dtype)))
        return result

    def _at_once(
        self, forward: Forward, inputs: Sequence[Tensor], own: MultivariateNormal | None = None
    ) -> MultivariateNormal:
        """``own`` is ``forward(*inputs)``, if that has been run already."""
        try:
            if self.route is not Route.PAIRED:
                raise NotPairable
            prior, cross = paired(forward if own is None else lambda *_: own, self._anchors(), inputs)
        except NotPairable:
            prior, cross = joined(forward, self.train_inputs, inputs)
        if self.observed is not None:
            cross = cross * Formula(Pairs.inner, torch.ones_like(prior.loc).unsqueeze(-1), self.observed.unsqueeze(-1))
        return _shifted(prior, *self.conditional.predict(prior.lazy_covariance, cross))

    def _in_blocks(self, model: torch.nn.Module, forward: Forward, inputs: Sequence[Tensor]) -> MultivariateNormal:
        """Predict a block of test points at a time, since joining all of them would cost their number squared."""
        own, of_model = module_tensors(self), module_tensors(model)
        everything = [*inputs, *own, *(tensor.clone() for tensor in of_model)]
        first, second = len(inputs), len(inputs) + len(own)
        snapshot, options = Snapshot((model, forward)), settings.snapshot()  # the joint covariance is computed later

        def at(rows: slice, *tensors: Tensor) -> MultivariateNormal:
            twin, prior = snapshot.rebuild({id(old): new for old, new in zip(of_model, tensors[second:], strict=True)})
            with settings.restored(options):
                posterior = with_module_tensors(self, tensors[first:second])
                return posterior._at_once(partial(prior, twin), [x[..., rows, :] for x in tensors[:first]])

        def moments(rows: slice, *tensors: Tensor) -> Tensor:
            block = at(rows, *tensors)
            return torch.stack([block.loc, block.lazy_covariance_matrix.diagonal()])

        mean, variance = map_blocks(moments, everything, inputs[0].shape[-2], sizes.JOINED_BLOCK_POINTS, dim=-1)
        return at(slice(1), *everything).with_moments(
            mean, LazyJoint(variance, lambda: at(slice(None), *everything).covariance_matrix)
        )
