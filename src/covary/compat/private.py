"""The private names and inner attributes that GPyTorch's dependants read. The switch attaches them to the core."""

from collections.abc import Callable
from functools import cache, wraps
from operator import attrgetter
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from covary import linalg
from covary.compat.fantasies import taking_noise
from covary.compat.operators.kinds import DiagLinearOperator, kronecker_factors
from covary.constraints import Interval
from covary.covariance import Constant, Covariance, Dense, Diagonal, Product, Sum, as_covariance
from covary.covariance.tasks import BlockDiagonal, Kronecker
from covary.distributions import MultitaskMultivariateNormal, MultivariateNormal
from covary.kernels import InducingPointKernel, Kernel
from covary.kernels.base import active_features
from covary.models import ExactGP
from covary.module import Module
from covary.priors import LKJCovariancePrior, LKJPrior

# From a kernel's result to the kernel and its two arguments.
_CALLS: WeakKeyDictionary[Covariance, tuple[Kernel, Tensor, Tensor]] = WeakKeyDictionary()


def _remembering(call: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(call)
    def __call__(self: Kernel, x1: Tensor, x2: Tensor | None = None, *flags: Any, **params: Any) -> Any:
        result = call(self, x1, x2, *flags, **params)
        if not torch.compiler.is_compiling() and isinstance(result, Covariance):
            _CALLS[result] = self, x1, x1 if x2 is None else x2
        return result

    return __call__


def _with_call(fallback: Callable[..., Any]) -> Callable[..., Any]:
    """Members that only some matrices have. They are no properties, since a node may use such a name itself."""

    def __getattr__(self: Covariance, name: str) -> Any:
        if name == "tensor":  # GPyTorch evaluates most kernels to a dense operator
            return self.to_dense()
        if name in ("exp", "log", "sqrt", "inverse") and isinstance(self, DiagLinearOperator):
            return getattr(DiagLinearOperator(self.diagonal()), name)
        if name not in ("kernel", "x1", "x2") or self not in _CALLS:
            return fallback(self, name)
        kernel, x1, x2 = _CALLS[self]
        return kernel if name == "kernel" else active_features(kernel, x1 if name == "x1" else x2)

    return __getattr__


class _Default:
    """A computed attribute that gives way to one of the instance's own, since a subclass may use the name."""

    def __init__(self, compute: Callable[[Any], Any]) -> None:
        self.compute = compute

    def __get__(self, instance: Any, owner: type) -> Any:
        return self if instance is None else self.compute(instance)


def _constraints(module: Module) -> dict[str, Interval]:
    return {name: child for name, child in module._modules.items() if isinstance(child, Interval)}


def _inducing_matrix(kernel: InducingPointKernel) -> Tensor:
    return as_covariance(kernel.base_kernel(kernel.inducing_points)).to_dense()


def _solve_triangular(matrix: Covariance, rhs: Tensor, upper: bool, **options: bool) -> Tensor:
    return torch.linalg.solve_triangular(matrix.to_dense(), rhs, upper=upper, **options)


def _operands(node: Sum) -> tuple[Covariance, ...]:
    return tuple(Dense(part.tensor.expand(node.shape)) if isinstance(part, Constant) else part for part in node.parts)


def _without_noise(node: Sum) -> Covariance:
    return node.parts[0] if len(node.parts) == 2 else Sum(*node.parts[:-1])


_MEMBERS: dict[type, dict[str, Any]] = {
    # A pickle of GPyTorch's looks that hook up before `Module.__setstate__` can explain that it does not load.
    Module: {"_constraints": _Default(_constraints), "_load_state_hook_ignore_shapes": staticmethod(lambda *_: None)},
    ExactGP: {
        "get_fantasy_model": taking_noise(ExactGP.get_fantasy_model),
        "_covary_expands_fantasies": True,
        "_train_targets": property(attrgetter("train_targets"), lambda model, y: setattr(model, "train_targets", y)),
    },
    Kernel: {"__call__": _remembering(Kernel.__call__)},
    InducingPointKernel: {
        "_inducing_mat": property(_inducing_matrix),
        "_inducing_inv_root": property(
            lambda kernel: linalg.invert_lower(linalg.cholesky(_inducing_matrix(kernel))).mT
        ),
    },
    LKJCovariancePrior: {"correlation_prior": property(lambda prior: LKJPrior(prior.n, prior.eta))},
    MultivariateNormal: {
        "_covar": property(attrgetter("lazy_covariance_matrix")),
        "_islazy": True,
        "_MultivariateNormal__unbroadcasted_scale_tril": None,  # no factor is ever stored
    },
    MultitaskMultivariateNormal: {"_output_shape": property(attrgetter("mean.shape"))},
    Covariance: {
        "__getattr__": _with_call(vars(Covariance)["__getattr__"]),
        "solve_triangular": _solve_triangular,
        "_cholesky_solve": lambda factor, rhs, upper=False: torch.cholesky_solve(rhs, factor.to_dense(), upper),
    },
    Diagonal: {"_diag": property(attrgetter("tensor"))},
    Sum: {"linear_ops": property(_operands), "linear_op": property(_without_noise)},
    Product: {"base_linear_op": property(lambda node: node.parts[0])},
    Kronecker: {"linear_ops": property(kronecker_factors), "base_linear_op": property(attrgetter("points"))},
    BlockDiagonal: {"base_linear_op": property(attrgetter("inner"))},
}


@cache
def attach() -> None:
    """Give the core's classes these members, once."""
    for kind, members in _MEMBERS.items():
        for name, member in members.items():
            setattr(kind, name, member)
