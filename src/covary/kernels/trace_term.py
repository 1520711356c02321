"""The trace term of sparse GP regression (Titsias 2009).

For any K whose excess over Q is positive semi-definite, and noise of covariance S,
``log N(y | m, K + S) >= log N(y | m, Q + S) - tr(S^-1 (K - Q)) / 2``. Sums, products and Kronecker products keep that
order. So Q is the model's whole covariance, and K is the same expression with each base kernel for its approximation.
"""

from __future__ import annotations

import itertools
import operator
import weakref
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

import torch
from torch import Tensor

from covary import linalg
from covary._runtime.binding import descendants, module_tensors, with_module_tensors
from covary._runtime.capture import capturing
from covary._runtime.tensors import cast_like, identity_like, promoted, to_float64
from covary.covariance import Constant, Covariance, Dense, Diagonal, KernelCall, Product, Root, Sum, Zero
from covary.covariance.features import Nystrom
from covary.covariance.leaf import Leaf
from covary.covariance.tasks import DiagonalTaskBlock, Identity, Kronecker, TaskBlock
from covary.distributions import MultitaskMultivariateNormal, MultivariateNormal
from covary.distributions.warped import unwarped
from covary.module import AddedLossTerm
from covary.solvers.rounding import bound_suits_float32

Pair = tuple[Covariance, Covariance]
"""A summand of K, and the one of Q that approximates it."""

TERM_NAME = "inducing_point_loss_term"

_CLOCK = itertools.count(1)  # orders the calls of kernels and the bindings of terms


class InducingPointKernelAddedLossTerm(AddedLossTerm):
    """``-tr(noise^-1 (K - Q)) / 2`` over the observed points, which makes the objective a lower bound (Titsias 2009).

    Args:
        prior_dist: A distribution with the exact covariance, K.
        variational_dist: One with its approximation, Q.
        likelihood: The model's Gaussian likelihood.
    """

    observed: Tensor | None = None

    def __init__(self, prior_dist: MultivariateNormal, variational_dist: MultivariateNormal, likelihood: Any) -> None:
        self.prior_dist, self.variational_dist, self.likelihood = prior_dist, variational_dist, likelihood

    def loss(self, *params: Any) -> Tensor:
        """The term, one value for each member of the batch. ``params`` go to the likelihood."""
        sides = [dist.as_interleaved() for dist in (self.prior_dist, self.variational_dist)]
        if hasattr(self.likelihood, "_covary_task_block") and len(sides[0].event_shape) == 1:  # one term per task
            ones = sides[0].loc.new_ones(self.likelihood.num_tasks)
            block = DiagonalTaskBlock.of(ones)
            sides = [
                MultitaskMultivariateNormal(s.loc[..., None] * ones, Kronecker(s.lazy_covariance, block)) for s in sides
            ]
        exact, approximate = sides
        noise = _noise(self.likelihood, approximate, params, {})
        pair = exact.lazy_covariance, approximate.lazy_covariance
        return self._accurate(
            [pair], lambda wide: [(pair[0].to(wide), pair[1].to(wide))], noise, approximate.outputs_per_point
        )

    def _accurate(
        self, pairs: list[Pair], widen: Callable[[Tensor], list[Pair]], noise: Covariance, tasks: int
    ) -> Tensor:
        """The term from ``pairs``, or from their float64 versions if float32 would round it too much."""
        like = pairs[0][1].zero_scalar()
        if like.dtype != torch.float32 or bound_suits_float32([k for k, _ in pairs], noise):
            return _trace(pairs, noise, tasks, self.observed)
        wide = to_float64(like)
        observed = None if self.observed is None else self.observed.to(wide.device)
        return cast_like(_trace(widen(wide), noise.to(wide), tasks, observed), like)


class TraceTerm(InducingPointKernelAddedLossTerm):
    """The term that an `InducingPointKernel` registers. `bind_trace_terms` extends it from one call to the model."""

    model: weakref.ref[Any] | None = None
    output: MultivariateNormal | None = None
    bound_at = 0
    options: dict[str, Any]
    dtype: torch.dtype

    def loss(self, *params: Any) -> Tensor:
        if self.model is None:
            return super().loss(*params)
        latent = None if self.output is None else self.output.as_interleaved()
        pairs = [] if latent is None else _exact_and_approximate(self.model(), latent.lazy_covariance, self.dtype)
        if latent is None or not pairs:
            return self.prior_dist.loc.new_zeros(())
        model, noise = self.model(), _noise(self.likelihood, latent, params, self.options)

        def widen(wide: Tensor) -> list[Pair]:
            # K and Q then share each cast tensor, so that their gradients cancel before they are rounded.
            return _exact_and_approximate(model, latent.lazy_covariance.to(wide), wide.dtype)

        return self._accurate(pairs, widen, noise, latent.outputs_per_point)


def bind_trace_terms(
    model: Any,
    output: MultivariateNormal,
    likelihood: Any,
    observed: Tensor | None = None,
    dtype: torch.dtype | None = None,
    options: dict[str, Any] | None = None,
) -> None:
    """Make the model's trace terms add up to that of ``output``, which a kernel cannot see from inside its own call.

    ``observed`` marks the rows that count, ``dtype`` is the solver's, and ``options`` go to the likelihood.
    """
    terms: list[Any] = []
    parts: Any = descendants(model)
    for part in parts:
        if hasattr(type(part), "_covary_approximates") and part.training:  # a miss on a module is slow
            term = _term_of(part)
            # Inside a user's kernel it has not run yet, so a term with no sides of its own stands in.
            is_pending = term is None or (isinstance(term, TraceTerm) and term.prior_dist is term.variational_dist)
            if is_pending and any(map(_may_defer_approximation, output.lazy_covariance.leaves())):
                part.update_added_loss_term(TERM_NAME, TraceTerm(output, output, part.likelihood))
        terms += vars(part).get("_added_loss_terms", {}).values()
    first = next((term for term in terms if isinstance(term, TraceTerm)), None)  # it computes the whole sum
    for term in terms:
        if isinstance(term, InducingPointKernelAddedLossTerm):
            term.observed = observed
        if isinstance(term, TraceTerm):
            term.model, term.output = weakref.ref(model), output if term is first else None
            term.likelihood = term.likelihood if likelihood is None else likelihood
            term.options, term.dtype = options or {}, dtype or output.lazy_covariance.dtype
            term.bound_at = next(_CLOCK)


def keeping_trace_terms(kernel: torch.nn.Module, forward: Callable[..., Any]) -> Callable[..., Any]:
    """A kernel's deferred ``forward``, which leaves in place any term that is bound between now and when it runs."""
    parts = [part for part in descendants(kernel) if hasattr(part, "_covary_approximates") and part.training]
    return partial(_run_keeping_terms, kernel, parts, next(_CLOCK), forward) if parts else forward


def _run_keeping_terms(
    _kernel: Any, parts: list[Any], called_at: int, forward: Callable[..., Any], *args: Any, **kwargs: Any
) -> Any:
    """The kernel comes first, where `_may_defer_approximation` looks for it."""
    bound = [(part, term) for part in parts if getattr(term := _term_of(part), "bound_at", 0) > called_at]
    try:
        return forward(*args, **kwargs)
    finally:
        for part, term in bound:
            part.update_added_loss_term(TERM_NAME, term)


def _term_of(kernel: Any) -> Any:
    return dict(kernel.named_added_loss_terms()).get(TERM_NAME)


def _noise(likelihood: Any, latent: MultivariateNormal, params: Sequence[Any], options: dict[str, Any]) -> Covariance:
    """What the likelihood adds to a function that has no variance."""
    points = latent.loc.unsqueeze(-1)
    marginal = unwarped(likelihood(latent.with_moments(latent.loc, Zero(points)), *params, **options)).as_interleaved()
    # The floor under known noise follows the function's variance.
    return likelihood._covary_floored(
        Sum(*Sum.of(marginal.lazy_covariance).evaluated_parts()), latent.lazy_covariance.diagonal
    )


# K and Q.


def _exact_and_approximate(model: Any, covariance: Covariance, dtype: torch.dtype) -> list[Pair]:
    covariance = covariance if all(leaf.dtype == dtype for leaf in covariance.leaves()) else covariance.to(dtype)
    if any(map(_may_hide_approximation, covariance.leaves())):
        return [(_exact_by_second_call(model, covariance).to(covariance.zero_scalar()), covariance)]
    return [(_exact(part), part) for part in Sum.of(covariance).parts if any(map(_is_approximate, part.leaves()))]


def _is_approximate(leaf: Leaf) -> bool:
    return isinstance(leaf, Nystrom) and leaf.exact is not None


def _exact(node: Covariance) -> Covariance:
    def replaced(leaf: Any) -> Covariance:
        return _exact(leaf.exact).to(leaf.result) if _is_approximate(leaf) else leaf

    return node.map_leaves(replaced)


def _may_hide_approximation(leaf: Leaf) -> bool:
    """Whether a user's code may have evaluated an `InducingPointKernel` to make this leaf."""
    return isinstance(leaf, Dense | Root) or _may_defer_approximation(leaf)


def _may_defer_approximation(leaf: Leaf) -> bool:
    """Whether this leaf is a user's ``forward`` that may call an `InducingPointKernel` when it runs."""
    if not isinstance(leaf, KernelCall):
        return False
    callers = [arg for arg in getattr(leaf.forward, "args", ()) if isinstance(arg, torch.nn.Module)]
    return not callers or any(hasattr(part, "_covary_approximates") for part in descendants(callers[0]))


def _exact_by_second_call(model: Any, covariance: Covariance) -> Covariance:
    """K from a copy of the model whose kernels do not approximate. Gradients reach the model's own parameters."""
    if not capturing():
        with torch.no_grad():
            found, given = _training_covariance(model, approximates=True).diagonal(), covariance.diagonal()
        if found.shape != given.shape or not torch.allclose(cast_like(found, given), given, rtol=1e-3, atol=0):
            raise RuntimeError(
                f"The trace term of {type(model).__name__}'s InducingPointKernel cannot be found: the covariance has "
                "been evaluated, and calling the model on its training inputs again gives another one.\n"
                "Keep the covariance lazy (no to_dense()), or take what is random out of forward."
            )
    return _training_covariance(model, approximates=False)


def _training_covariance(model: Any, approximates: bool) -> Covariance:
    """The training covariance of a copy of the model, with its inducing-point approximations on or off."""
    # With its own buffers and loss terms, the copy leaves the model's running statistics and terms alone.
    clone = with_module_tensors(model, [tensor.clone() for tensor in module_tensors(model)])
    for attributes in map(vars, descendants(clone)):
        if "_added_loss_terms" in attributes:
            attributes["_added_loss_terms"] = dict.fromkeys(attributes["_added_loss_terms"])
    for part in descendants(clone):
        if hasattr(part, "_covary_approximates"):
            vars(part)["_covary_approximates"] = approximates
    return clone(*clone.train_inputs).as_interleaved().lazy_covariance


# The trace.


def _trace(pairs: list[Pair], noise: Covariance, tasks: int, observed: Tensor | None) -> Tensor:
    """``-tr(noise^-1 (K - Q)) / 2`` over the ``observed [..., n t]`` rows."""
    if _is_block_diagonal(noise, DiagonalTaskBlock):
        gap, variance = reduce(operator.add, (k.diagonal() - q.diagonal() for k, q in pairs)), noise.diagonal()
        if observed is not None:
            gap, variance = torch.where(observed, gap, 0), torch.where(observed, variance, 1)
        return -0.5 * (gap / variance).sum(-1)
    size = tasks if _is_block_diagonal(noise, TaskBlock) else None
    gap = reduce(operator.add, (_blocks(k, size) - _blocks(q, size) for k, q in pairs))
    gap, blocks = promoted(gap, _blocks(noise, size))
    if observed is not None:
        observed = observed.unflatten(-1, (-1, gap.shape[-1]))
        both = observed.unsqueeze(-1) & observed.unsqueeze(-2)
        gap, blocks = torch.where(both, gap, 0), torch.where(both, blocks, identity_like(gap))
    return -0.5 * (linalg.inverse(blocks) * gap).sum((-3, -2, -1))


def _is_block_diagonal(node: Covariance, block: type[TaskBlock]) -> bool:
    """Whether the node is diagonal but for task blocks of this kind."""
    if isinstance(node, Sum | Product):
        return (all if isinstance(node, Sum) else any)(_is_block_diagonal(part, block) for part in node.parts)
    if isinstance(node, Kronecker):
        return isinstance(node.points, Diagonal) and isinstance(node.block, block)
    return isinstance(node, Diagonal)


def _blocks(node: Covariance, tasks: int | None) -> Tensor:
    """``[..., n or 1, t, t]``: the covariance of the tasks at each point, or for None the whole matrix as one block."""
    if tasks is None or isinstance(node, Constant):
        return (node.compute_dense() if isinstance(node, Constant) else node.to_dense()).unsqueeze(-3)
    if isinstance(node, Sum | Product):
        return reduce(type(node).combine, (_blocks(part, tasks) for part in node.parts))
    if isinstance(node, Kronecker) and node.tasks == tasks and not node.per_task:
        block = node.block.compute_dense().unsqueeze(-3)
        return block if isinstance(node.points, Identity) else node.points.diagonal()[..., None, None] * block
    spans = [slice(task, None, tasks) for task in range(tasks)]
    return torch.stack([torch.stack([node.submatrix(a, b).diagonal() for b in spans], -1) for a in spans], -2)
