"""Replacing the posterior of one GP, in a copy that never changes again, by paths that are drawn from it."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple, NoReturn

import numpy as np
import torch
from torch import Tensor

from covary import kernels, linalg, solvers, variational
from covary._runtime import sizes
from covary._runtime.overrides import has_custom_call, is_overridden
from covary._runtime.tensors import broadcast_shapes, to_float64
from covary.covariance import Covariance, Diagonal, KernelCall
from covary.distributions import MultivariateNormal
from covary.distributions.warped import unwarped
from covary.likelihoods.missing import nan_policy
from covary.models import ExactGP
from covary.models.base import checked_inputs
from covary.models.exact_conditioning import ExactServing, has_data, solver_of
from covary.models.strategy import customization
from covary.posterior import Posterior
from covary.posterior.pairing import Route, choose_route
from covary.posterior.paths import NoFeatures, PathConditional, products_in
from covary.posterior.prior import prior_at
from covary.solvers.algebra import is_diagonal
from covary.solvers.choice import choose
from covary.solvers.conditionals.dense import DenseConditional
from covary.solvers.conditionals.host import place_conditional

_KERNELS = (
    *(kernels.RBFKernel, kernels.MaternKernel, kernels.RQKernel, kernels.PeriodicKernel, kernels.CosineKernel),
    *(kernels.SpectralMixtureKernel, kernels.LinearKernel, kernels.ConstantKernel),
    *(kernels.ScaleKernel, kernels.AdditiveKernel, kernels.ProductKernel),
)
_STRATEGIES = (
    variational.VariationalStrategy,
    variational.UnwhitenedVariationalStrategy,
    variational.CiqVariationalStrategy,
)
# These derive from the above, and predict in other ways.
_OTHER_STRATEGIES = variational.BatchDecoupledVariationalStrategy, variational.NNVariationalStrategy
_TASK_STRATEGIES = variational.IndependentMultitaskVariationalStrategy, variational.LMCVariationalStrategy
_COVERED = (
    "They need RBF, Matérn, RQ, periodic, cosine (of one feature), spectral mixture, linear or constant kernels, "
    "in any scales, sums and products."
)


class Drawing(NamedTuple):
    """How many paths to draw, with how many frequencies each, and from what."""

    paths: int
    frequencies: int
    random: np.random.Generator

    def normal(self, like: Tensor) -> Tensor:
        return torch.from_numpy(self.random.standard_normal(like.shape)).to(like.device)


def refuse(cause: str, advice: str = "") -> NoReturn:
    """Raise the error for a model whose paths cannot be drawn."""
    raise NotImplementedError(
        f"Sample paths cannot be drawn for {cause}.\n{advice}{' ' * bool(advice)}"
        "For joint draws at fixed points, use model(x).sample()."
    )


def draw_paths(gp: Any, drawing: Drawing) -> None:
    """From now on the GP's prediction has the paths as its mean, ``[count, ..., n]``, and no covariance."""
    if isinstance(gp, ExactGP):
        _of_exact(gp, drawing)
    else:
        _of_variational(gp, drawing)


def _of_exact(gp: Any, drawing: Drawing) -> None:
    if name := customization(gp):
        refuse(f"a {type(gp).__name__} that predicts through its own {name}")
    if not has_data(gp):
        raise ValueError(f"This {type(gp).__name__} holds no training data. Give it some with set_train_data.")
    options = ExactServing(gp).options or {}
    inputs = [x.clone() for x in checked_inputs(gp.train_inputs, "train_inputs")]
    prior = _checked_prior(gp, inputs, options)
    with nan_policy(gp.likelihood):
        add_noise, targets = gp._covary_observations(prior)
        noisy = add_noise(prior)
        problem = noisy.problem_for(targets, "train_targets")
        noise = add_noise(prior.with_moments(prior.loc, Diagonal(torch.zeros_like(prior.loc))))
    noisy, noise = unwarped(noisy), unwarped(noise).lazy_covariance
    total = prior.lazy_covariance.diagonal() + noise.diagonal()
    if not noisy.lazy_covariance.diagonal().allclose(total, 1e-4, 0, equal_nan=True):
        refuse(f"a {type(gp.likelihood).__name__} that does more than add noise")
    residual = to_float64(problem.residual).unsqueeze(-1)
    noise = noise.to(residual)

    def solve(values: Tensor) -> Tensor:
        normal = drawing.normal(values)
        if is_diagonal(noise):
            errors = noise.diagonal().sqrt().unsqueeze(-1) * normal
        else:
            errors = linalg.square_root(noise.to_dense()) @ normal
        gap = residual - values - errors
        if problem.observed is not None:  # a missing target is independent of the others, and gets no weight
            gap = gap.where(problem.observed.unsqueeze(-1).to(gap.device), 0)
        return _solved(problem.covariance.to(residual), gap, solver_of(gp))

    batch = broadcast_shapes(problem.covariance.batch_shape, residual.shape[:-2])
    ExactServing(gp).store(_posterior(prior, inputs, residual, batch, drawing, solve), options)


def _solved(covariance: Covariance, columns: Tensor, named: solvers.Solver | None) -> Tensor:
    """``K^-1 columns``. An approximate inverse such as Vecchia's will not do: the kernel would magnify its error."""
    is_large = covariance.shape[-1] ** 2 > sizes.MAX_DENSE_ENTRIES and not isinstance(named, solvers.Cholesky | None)
    if not isinstance(named, solvers.ConjugateGradients):
        if not (is_large and type(choose(covariance)) is solvers.Cholesky):
            return covariance.solve(columns)
        named = solvers.ConjugateGradients()
    conditional: Any = named.condition(covariance, columns.movedim(-1, 0))
    return conditional.alpha.squeeze(-1).movedim(0, -1)


def _of_variational(gp: Any, drawing: Drawing) -> None:
    strategy = gp.variational_strategy
    while isinstance(strategy, _TASK_STRATEGIES):
        strategy = strategy.base_variational_strategy
    if not isinstance(strategy, _STRATEGIES) or isinstance(strategy, _OTHER_STRATEGIES):
        refuse(f"a {type(strategy).__name__}", "They need a whitened, unwhitened or CIQ strategy.")
    if not strategy._covary_stores_posterior():
        refuse(f"a {type(strategy).__name__} with a forward, a prior or hooks of its own")
    inputs = [strategy.inducing_points.detach().clone()]
    prior = _checked_prior(strategy.model, inputs, {})
    mean = to_float64(prior.loc)
    projection: Any = strategy._covary_projection(prior.with_moments(mean, prior.lazy_covariance.to(mean)))
    inverse, root = DenseConditional(projection.alpha, projection.factors, True), projection.root_weights

    def solve(values: Tensor) -> Tensor:
        # The jitter in Kzz has the part of the noise, and a draw from q(u) that of the targets.
        weights = projection.alpha - inverse.solve(values + math.sqrt(strategy.jitter_val) * drawing.normal(values))
        return weights if root is None else weights + root.mT @ drawing.normal(values)

    batch = broadcast_shapes(prior.batch_shape, projection.alpha.shape[:-2])
    strategy._covary_posterior = _posterior(prior, inputs, mean, batch, drawing, solve)


def _posterior(
    prior: MultivariateNormal,
    inputs: Sequence[Tensor],
    like: Tensor,
    batch: Sequence[int],
    drawing: Drawing,
    solve: Callable[[Tensor], Tensor],
) -> Posterior:
    shape = drawing.paths, *batch
    conditional = PathConditional(prior.lazy_covariance.to(like), shape, drawing.frequencies, drawing.random, solve)
    posterior = Posterior(place_conditional(conditional, prior.loc.device), inputs, Route.PAIRED, None)
    posterior.anchor(prior)
    return posterior


def _checked_prior(gp: Any, inputs: Sequence[Tensor], options: dict[str, Any]) -> MultivariateNormal:
    """The prior at the inputs. Its expression, and not the kernels' classes, says whether there are paths."""
    forward = partial(prior_at, gp, **options)
    prior = forward(*inputs)
    if len(prior.event_shape) > 1:
        names = "".join(f" from a {name}" for name in _other_kernels(gp))
        refuse(
            f"a {type(gp).__name__} whose forward gives several tasks{names}", "They cover a batch or a list of GPs."
        )
    try:
        products_in(prior.lazy_covariance)
    except NoFeatures as error:
        refuse(_name_of(error.node, gp), _COVERED)
    if choose_route(forward, prior, inputs) is not Route.PAIRED:
        refuse(f"a {type(gp).__name__} in whose forward the rows influence each other")
    return prior


def _name_of(node: Covariance, gp: torch.nn.Module) -> str:
    """What the user would call a node that has no random features."""
    if isinstance(node, KernelCall):
        return f"{node.name}, which has a formula of its own"
    if isinstance(node, Diagonal):
        return "white noise or jitter in forward, which belongs in the likelihood"
    cosines = ["CosineKernel"] * any(isinstance(part, kernels.CosineKernel) for part in gp.modules())
    names = " or ".join(_other_kernels(gp) or cosines)
    return names or f"the {type(node).__name__} matrix that {type(gp).__name__}.forward returns"


def _other_kernels(gp: torch.nn.Module) -> list[str]:
    """The names of its kernels that are not among those covered, or that the user has changed."""

    def is_covered(kernel: kernels.Kernel) -> bool:
        return isinstance(kernel, _KERNELS) and not (
            has_custom_call(kernel) or is_overridden(kernel, "build_covariance")
        )

    others = (part for part in gp.modules() if isinstance(part, kernels.Kernel) and not is_covered(part))
    return list(dict.fromkeys(type(part).__name__ for part in others))
