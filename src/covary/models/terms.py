"""The posterior of each term of a sum of kernels.

With ``f = m + sum_j f_j`` for independent ``f_j``, a term's covariance with the observations is its own kernel. So the
model's solves serve every term, and only the prior and the cross-covariance change.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from itertools import count, product
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor

from covary import settings, solvers, variational
from covary._runtime import sizes
from covary._runtime.entry import entry_point
from covary._runtime.overrides import is_overridden
from covary._runtime.tensors import broadcast_shapes, cast
from covary.covariance import (
    Anchor,
    Constant,
    Covariance,
    Diagonal,
    Formula,
    Pairs,
    Product,
    Sum,
    anchors_of,
    as_covariance,
    pair,
)
from covary.covariance.features import Nystrom
from covary.covariance.structure import without_expansion
from covary.covariance.tasks import Kronecker
from covary.distributions import MultivariateNormal
from covary.errors import ShapeError
from covary.kernels import Kernel
from covary.models.approximate_gp import ApproximateGP
from covary.models.base import GP, checked_inputs
from covary.models.exact_conditioning import has_data, training_problem
from covary.models.exact_gp import ExactGP
from covary.models.strategy import customization
from covary.module.base import require_finite_parameters
from covary.posterior.pairing import Route, choose_route
from covary.posterior.prior import prior_at
from covary.solvers.choice import choose
from covary.solvers.conditionals.host import condition_on_host
from covary.solvers.implicit.solver import Implicit, condition_by_density
from covary.solvers.low_rank.summarized import Summarized
from covary.solvers.problem import Problem
from covary.solvers.state_space.posterior import Smoothed
from covary.solvers.state_space.system import System
from covary.solvers.state_space.terms import Series
from covary.variational.strategy import initialize_q

_STRATEGIES = variational.VariationalStrategy, variational.UnwhitenedVariationalStrategy
_OTHER_STRATEGIES = variational.BatchDecoupledVariationalStrategy, variational.NNVariationalStrategy


class _Term(NamedTuple):
    """A product that holds no sum, and the positions of its leaves among those of the whole expression."""

    covariance: Covariance
    positions: tuple[int, ...]


class _Call(NamedTuple):
    """One call of a kernel: its path in the model, and its result's leaves by their ``id``."""

    path: str
    leaves: dict[int, Covariance]
    is_innermost: bool


def components(model: GP, *inputs: Tensor, **kwargs: Any) -> dict[str, MultivariateNormal]:
    r"""The posterior of each term of a model's sum of kernels, such as its trend and its season.

    With $k = \sum_j k_j$ and $C = k(X, X) + \Sigma$:

    $$f_j(z) \mid y \sim N\left(k_j(z, X) C^{-1} (y - m(X)),\; k_j(z, z) - k_j(z, X) C^{-1} k_j(X, z)\right)$$

    Scales and products are multiplied out. The means add up to the model's. The variances do not, because the terms
    are correlated given the data. A Vecchia model is solved exactly. The results have no gradient.

    Args:
        model: An exact GP with its data, or a variational GP with inducing points, in eval mode.
        *inputs: Test points ``[..., m, d]``.
        **kwargs: For the model's ``forward``.

    Returns:
        ``"mean"``, the mean function, which has no variance; then each term, under the path of its kernel in the
        model. They are latent functions, in the units of ``model(x)``.

    Examples:
        >>> from covary import kernels, likelihoods
        >>> class Sales(ExactGP):
        ...     def __init__(self, x, y):
        ...         super().__init__(x, y, likelihoods.GaussianLikelihood())
        ...         self.trend, self.season = kernels.RBFKernel(), kernels.PeriodicKernel()
        ...
        ...     def forward(self, x):
        ...         return MultivariateNormal(x.new_zeros(x.shape[:-1]), self.trend(x) + self.season(x))
        >>> x = torch.linspace(0, 3, 30)
        >>> list(components(Sales(x, x + torch.sin(9 * x)).eval(), torch.tensor([0.5, 4.0])))
        ['mean', 'trend', 'season']
    """
    return grouped_components(model, inputs, kwargs, str)


def grouped_components(
    model: GP, inputs: Sequence[Tensor], kwargs: dict[str, Any], group_of: Callable[[str], str]
) -> dict[str, MultivariateNormal]:
    """`components`, with those terms added up whose names have the same ``group_of``."""
    _require_supported(model)
    with torch.no_grad(), entry_point():
        forward = partial(prior_at, model, **kwargs)
        known = _known_points(model)
        training = forward(*known)
        if choose_route(forward, training, known) is not Route.PAIRED:
            _refuse("a forward that evaluates its covariance, or in which rows influence each other")
        anchors, given = anchors_of(training.lazy_covariance), _Given(model, training, kwargs)
        with settings.sgpr_diagonal_correction(True):  # which keeps the exact kernel beside its approximation
            prior, calls = _watched(model, partial(forward, *_conformed(inputs, known)))
        terms = _split(prior.lazy_covariance, count())
        groups: dict[str, list[_Term]] = {}
        for name, term in zip(_names(terms, calls), terms, strict=True):
            groups.setdefault(group_of(name), []).append(term)
        found = {"mean": prior.with_moments(prior.loc, Diagonal(torch.zeros_like(prior.loc)))}
        for name, group in groups.items():
            shift, covariance = given.predict(group, anchors, prior.lazy_covariance)
            found[name] = prior.with_moments(torch.zeros_like(prior.loc) + shift, covariance)
        return found


def _refuse(what: str) -> NoReturn:
    raise NotImplementedError(
        f"covary.components cannot split {what}.\nIt takes an exact GP, or a variational one with a whitened or "
        "unwhitened strategy, whose forward returns its kernels' lazy result."
    )


def _require_supported(model: Any) -> None:
    if not isinstance(model, ExactGP | ApproximateGP):
        _refuse(f"a {type(model).__name__}")
    if is_overridden(model, "__call__"):
        _refuse(f"a {type(model).__name__} with a __call__ of its own")
    if model.training:
        raise RuntimeError("The model is in training mode. Call model.eval() to predict.")
    require_finite_parameters(model)


def _known_points(model: Any) -> list[Tensor]:
    """The training inputs, or the inducing points."""
    if isinstance(model, ExactGP):
        if name := customization(model):
            _refuse(f"a model that predicts through its own {name}")
        if isinstance(model.solver, Summarized):
            _refuse("a model that holds only one shard of its data")
        if not has_data(model):
            raise ValueError(f"This {type(model).__name__} holds no training data. Give it some with set_train_data.")
        return [x.clone() for x in checked_inputs(model.train_inputs or (), "train_inputs")]
    strategy = model.variational_strategy
    if not isinstance(strategy, _STRATEGIES) or isinstance(strategy, _OTHER_STRATEGIES):
        _refuse(f"a model with a {type(strategy).__name__}")
    if not strategy._covary_stores_posterior():
        _refuse(f"a {type(strategy).__name__} with a forward, a prior or hooks of its own")
    return [strategy.inducing_points.detach().clone()]


def _conformed(inputs: Sequence[Tensor], known: Sequence[Tensor]) -> list[Tensor]:
    """The test points, with the batch of the training points and no narrower a dtype."""
    points = checked_inputs(inputs, "test_inputs")
    found, wanted = ([x.shape[-1] for x in each] for each in (points, known))
    if found != wanted:
        raise ShapeError(f"The model takes inputs with {wanted} features, but these have {found}.")
    return [
        cast(x.detach(), torch.promote_types(x.dtype, own.dtype))
        .expand(*broadcast_shapes(x.shape[:-2], own.shape[:-2]), -1, -1)
        .clone()
        for x, own in zip(points, known, strict=True)
    ]


# The terms and their names.


def _split(node: Covariance, positions: Iterator[int]) -> list[_Term]:
    """The expression multiplied out. ``positions`` numbers its leaves."""
    node = without_expansion(node)
    if isinstance(node, Sum):
        return [term for part in node.parts for term in _split(part, positions)]
    if isinstance(node, Product | Kronecker):
        factors = node.parts if isinstance(node, Product) else (node.points, node.block)
        join: Any = Product.of if isinstance(node, Product) else partial(Kronecker, per_task=node.per_task)
        return [
            _Term(join(*[term.covariance for term in chosen]), sum((term.positions for term in chosen), ()))
            for chosen in product(*[_split(factor, positions) for factor in factors])
        ]
    own = tuple(next(positions) for _ in node.leaves())
    if isinstance(node, Nystrom) and node.own is not None:
        crosses, priors = _split(node.cross, count()), _split(node.own, count())
        if len(crosses) == len(priors):
            pairs = zip(crosses, priors, strict=True)
            return [_Term(Nystrom(a.covariance, node.inducing, b.covariance, node.result), own) for a, b in pairs]
    return [_Term(node, own)]


def _exact_kernel(covariance: Covariance) -> Covariance:
    """Inducing points pin down the sum alone, so a term keeps most of its exact prior."""
    return covariance.map_leaves(lambda leaf: leaf.own if isinstance(leaf, Nystrom) and leaf.own is not None else leaf)


def _leaves(covariance: Covariance) -> dict[int, Covariance]:
    return {id(leaf): leaf for leaf in _exact_kernel(covariance).leaves()}


def _watched(model: GP, call: Callable[[], MultivariateNormal]) -> tuple[MultivariateNormal, list[_Call]]:
    """The result of a call, and the calls of kernels that it made."""
    calls: list[_Call] = []

    def note(path: str, kernel: Any, arguments: Any, result: Any) -> None:
        calls.append(_Call(path, _leaves(as_covariance(result)), next(kernel.sub_kernels(), None) is None))

    with ExitStack() as hooks:
        for path, module in model.named_modules():
            if isinstance(module, Kernel):
                hooks.enter_context(module.register_forward_hook(partial(note, path)))
        return call(), calls


def _names(terms: list[_Term], calls: list[_Call]) -> list[str]:
    """For each term, the outermost kernels that it holds whole, but for factors that all terms share."""
    each = []
    for term in terms:
        held = set(_leaves(term.covariance))
        # A kernel that is a sum within itself, such as an IndexKernel, is one term.
        held.update(*[call.leaves for call in calls if call.is_innermost and held & call.leaves.keys()])
        paths = dict.fromkeys(call.path for call in calls if held >= call.leaves.keys())
        each.append([path for path in paths if not any(path.startswith(f"{other}.") for other in paths)])
    shared = set(each[0]).intersection(*each)
    return [
        " * ".join([path for path in paths if path not in shared] or paths) or f"term {i}"
        for i, paths in enumerate(each)
    ]


# Their posteriors.


class _Given:
    """A model's observations, in a form that conditions any function with a known covariance with them."""

    def __init__(self, model: Any, training: MultivariateNormal, options: dict[str, Any]) -> None:
        self.training, self.observed = training.lazy_covariance, None
        if isinstance(model, ExactGP):
            problem = training_problem(model, options)
            self.observed, self.solver = problem.observed, _exact_solver(problem)
            self.conditional = _conditional(self.solver, problem)
        else:
            initialize_q(model.variational_strategy, options)
            self.conditional = model.variational_strategy._covary_projection(training)

    def predict(self, group: list[_Term], anchors: list[Anchor], whole: Covariance) -> tuple[Tensor, Covariance]:
        """The posterior mean and covariance of the sum of these terms of the ``whole`` prior covariance."""
        pairs = [pair(term.covariance, [anchors[position] for position in term.positions]) for term in group]
        prior, cross = Sum.of(*[_exact_kernel(own) for own, _ in pairs]), Sum.of(*[cross for _, cross in pairs])
        if isinstance(self.conditional, Smoothed):  # it reads only the times from the cross-covariance
            kept = {position for term in group for position in term.positions}
            return self.conditional.of_part(self._state_covariance(kept)).predict(prior, pair(whole, anchors)[1])
        if self.observed is not None:
            ones = torch.ones_like(prior.diagonal()).unsqueeze(-1)
            return self.conditional.predict(prior, cross * Formula(Pairs.inner, ones, self.observed.unsqueeze(-1)))
        return self.conditional.predict(prior, cross)

    def _state_covariance(self, kept: set[int]) -> Tensor:
        """The state's covariance with some terms. The other leaves get a zero factor, which keeps the layout."""
        wide, positions = self.training.to(self.conditional.p), count()
        zero = Constant(wide.zero_scalar().reshape(1, 1))
        part = wide.map_leaves(
            lambda leaf: leaf if next(positions) in kept or isinstance(leaf, Diagonal) else Product(leaf, zero)
        )
        return System.of(Series.of(part, self.solver.tolerance).terms).p


def _exact_solver(problem: Problem) -> Any:
    """The model's solver, unless that is Vecchia's: a term's kernel would magnify the error of its inverse."""
    if not isinstance(problem.solver, solvers.Vecchia):
        return problem.solver
    solver = choose(problem.covariance)
    is_too_large = type(solver) is solvers.Cholesky and problem.covariance.shape[-1] ** 2 > sizes.MAX_DENSE_ENTRIES
    return solvers.ConjugateGradients() if is_too_large else solver


def _conditional(solver: solvers.Solver, problem: Problem) -> Any:
    """One that takes any cross-covariance. A low-rank, grid or multitask solver's own takes only that of the sum."""
    covariance = problem.covariance
    if isinstance(solver, solvers.Cholesky | solvers.StateSpace | solvers.ConjugateGradients):
        conditional = condition_on_host(solver, covariance, problem.residual)
    else:
        conditional = condition_by_density(solver, covariance, problem.residual)
    if isinstance(conditional, Implicit):
        conditional.layout = None  # its tables over a grid are those of the sum
    return conditional
