"""One update of a variational GP: a natural-gradient step for q(u), and Adam's for all else."""

import math
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from covary._runtime import processes
from covary._runtime.checks import all_finite
from covary._runtime.randomness import forked_rng
from covary.errors import NanError
from covary.likelihoods import _GaussianLikelihoodBase
from covary.mlls import VariationalELBO
from covary.module import Module
from covary.posterior.prior import prior_at
from covary.training.state import restore, snapshot
from covary.training.stochastic.inducing_steps import inducing_step
from covary.training.stochastic.natural_steps import natural_step
from covary.variational import CholeskyVariationalDistribution
from covary.variational.fitting import distribution_of, step_scale, takes_natural_steps
from covary.variational.strategy import model_of, strategies_of

if TYPE_CHECKING:
    from covary.training.stochastic.trainer import Trainer

_SLOWDOWN = 0.3


class Stepper:
    """Updates a model's parameters from their ``.grad``.

    Args:
        trainer: Has the model, the objective and the number of minibatches.
        scales: A factor on Adam's step for some parameters, by their ``id``.
        learning_rate: Adam's initial rate.
    """

    def __init__(self, trainer: "Trainer", scales: dict[int, Tensor], learning_rate: float) -> None:
        objective = getattr(trainer.objective, "base_mll", trainer.objective)
        # For any other objective, the natural gradient of q is no guide to the length of a step.
        self.natural = [
            q
            for q in (distribution_of(s) for s in trainer.natural_strategies() if takes_natural_steps(s))
            if type(q) is CholeskyVariationalDistribution
            and isinstance(objective, VariationalELBO)
            and all(p.requires_grad for p in q.parameters())
        ]
        self.natural_rate = (0.5 if trainer.batches == 1 else 0.2) * getattr(objective, "num_data", trainer.total)
        self.natural_rate /= max(getattr(objective, "beta", 1), 1)
        # Far from the data, a likelihood's curvature is a poor guide, and a full step overshoots. A normal's is exact.
        self.max_mean_step = math.inf if isinstance(objective.likelihood, _GaussianLikelihoodBase) else 1.0
        natural_ids = {id(p) for q in self.natural for p in q.parameters()}
        self.parameters = [p for p in trainer.trained.parameters() if p.requires_grad and id(p) not in natural_ids]
        # A low beta2, or the huge gradients from before q converges would keep the steps small for long.
        self.adam = torch.optim.Adam([{"params": self.parameters}], lr=learning_rate, betas=(0.9, 0.9), eps=1e-15)
        self.constrained = {
            id(p) for _, p, constraint in objective.named_parameters_and_constraints() if constraint is not None
        }
        self.scales: dict[int, Any] = {id(p): scales[id(p)].to(p) for p in self.parameters if id(p) in scales}
        for module in trainer.trained.modules():
            if not isinstance(module, Module):  # a network's weights need far smaller steps than a kernel's
                self.scales |= {id(p): 0.1 for p in module.parameters(recurse=False)}
        self.prepared: list[tuple[CholeskyVariationalDistribution, tuple[Tensor, Tensor]]] = []
        self.strategies = strategies_of(trainer.gp)
        with torch.no_grad():
            for strategy in self.strategies:
                own = distribution_of(strategy).parameters()
                self.scales |= dict.fromkeys(map(id, own), step_scale(strategy))

    def rescale_inducing_steps(self) -> None:
        """Set the inducing points' step sizes from the kernels' current lengthscales."""
        for strategy in self.strategies:
            points, gp = strategy.inducing_points, model_of(strategy)
            if points.requires_grad:
                state = snapshot(gp)  # running statistics and grids must not adapt to the trial points
                with torch.no_grad(), forked_rng(points.device):
                    step = self.scales[id(points)] = inducing_step(partial(prior_at, gp), points.detach())
                restore(gp, state)
                processes.broadcast_from_rank0([step])

    def slow_down(self, reset_moments: bool) -> None:
        """Shrink both learning rates, and perhaps clear Adam's moment estimates."""
        self.natural_rate *= _SLOWDOWN
        self.adam.param_groups[0]["lr"] *= _SLOWDOWN
        if reset_moments:
            self.adam.state.clear()

    def state(self) -> dict[str, Any]:
        """What a checkpoint stores, for `resume`."""
        return {
            "natural_rate": self.natural_rate,
            "learning_rate": self.adam.param_groups[0]["lr"],
            "moments": [self.adam.state.get(p) for p in self.parameters],
            "scales": [self.scales.get(id(p)) for p in self.parameters],
        }

    def resume(self, saved: dict[str, Any]) -> None:
        moments = {i: each for i, each in enumerate(saved["moments"]) if each}
        self.adam.load_state_dict(self.adam.state_dict() | {"state": moments})
        self.natural_rate, self.adam.param_groups[0]["lr"] = saved["natural_rate"], saved["learning_rate"]
        self.scales = {
            id(p): scale.to(p.device) if isinstance(scale, Tensor) else scale
            for p, scale in zip(self.parameters, saved["scales"], strict=True)
            if scale is not None
        }

    def prepare(self) -> None:
        """Do the part of a step that can fail, and change no parameter. It raises `NanError` on a bad gradient."""
        parameters = [*self.parameters, *(p for q in self.natural for p in q.parameters())]
        if not all_finite(*[p.grad for p in parameters if p.grad is not None]):
            raise NanError("A gradient is not finite.")
        with torch.no_grad():
            moving = [q for q in self.natural if q.variational_mean.grad is not None]
            self.prepared = [(q, natural_step(q, self.natural_rate, self.max_mean_step)) for q in moving]

    def step(self) -> None:
        """Take the step that was prepared."""
        with torch.no_grad():
            for q, (mean, root) in self.prepared:
                q._covary_assign(mean, root)
            before = [p.clone() for p in self.parameters]
            for p in self.parameters:  # Adam steps from zero, since a large float32 value would round its step away
                p.zero_()
            self.adam.step()
            for p, old in zip(self.parameters, before, strict=True):
                # Softplus is linear for large values, which should move in proportion to their size.
                scale = self.scales.get(id(p), old.clamp_min(1) if id(p) in self.constrained else 1)
                p.copy_(torch.where(old.isfinite(), old + p * scale, old))
