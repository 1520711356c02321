"""Training a variational GP on minibatches: natural gradients for q(u), and Adam for all else."""

import math
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import Tensor
from tqdm import tqdm

from covary._checks import all_finite, masking, require_finite, require_one_device
from covary.covariance import Diagonal
from covary.distributions import MultivariateNormal
from covary.errors import NanError, NotPSDError, OutOfBoundsError, ShapeError
from covary.likelihoods import (
    FixedNoiseGaussianLikelihood,
    LaplaceLikelihood,
    StudentTLikelihood,
    _GaussianLikelihoodBase,
)
from covary.mlls import MarginalLogLikelihood, VariationalELBO
from covary.models import ApproximateGP
from covary.models.exact_gp import checked_inputs
from covary.module import Module
from covary.training.lbfgs import Outcome
from covary.training.natural_steps import held_by_roots, natural_step
from covary.training.start import Start
from covary.variational import CholeskyVariationalDistribution, _VariationalStrategy

BAD_STEP = (NotPSDError, NanError, OutOfBoundsError)
NO_DATA = "A variational GP holds no data. Pass it as tensors: fit(model, x, y, likelihood=...)."

_PATIENCE, _SLOWDOWN, _SLOWDOWNS, _SETBACKS = 2, 0.3, 2, 6
START_ROWS = 512


@contextmanager
def seeded(seed: int, device: torch.device) -> Iterator[None]:
    """Seed torch's own generators, which likelihoods and dropout draw from, and put them back afterwards."""
    gpus = [device.index] if device.type == "cuda" else []
    with torch.random.fork_rng(devices=gpus):
        for generator in (torch.default_generator, *(torch.cuda.default_generators[i] for i in gpus)):
            generator.manual_seed(seed)
        yield


class AsPrior(torch.nn.Module):
    """A variational GP and its likelihood, looking to `Start` like an exact GP in training mode."""

    def __init__(self, model: ApproximateGP, likelihood: torch.nn.Module | None) -> None:
        super().__init__()
        self.model, self.likelihood = model, likelihood

    def forward(self, x: Tensor) -> MultivariateNormal:
        return self.model(x, prior=True)


def is_additive(likelihood: torch.nn.Module | None) -> bool:
    """Whether the targets are the function plus noise, and so tell its scale."""
    return isinstance(likelihood, _GaussianLikelihoodBase | LaplaceLikelihood | StudentTLikelihood)


def _as_normal(likelihood: Any, latent: MultivariateNormal, x: Tensor, options: dict[str, Tensor]) -> Any:
    """The distribution of the targets, with normal noise in place of any with heavier tails."""
    if isinstance(likelihood, _GaussianLikelihoodBase):
        return likelihood(latent, *likelihood._beside([x]), **options)
    return latent._with(latent.loc, latent._covariance + Diagonal(likelihood.noise + torch.zeros_like(latent.loc)))


class Descent:
    """Runs the steps, and remembers the model as it was after its best round."""

    round_steps = 20
    """Progress is judged over whole epochs, in which the minibatches' noise cancels, and no fewer steps than this."""
    sampled = False
    """Whether the objective is noisy even over an epoch."""

    def __init__(
        self,
        model: torch.nn.Module,
        objective: MarginalLogLikelihood,
        x: Tensor | None,
        y: Tensor,
        batch_size: int,
        bar: tqdm,
    ) -> None:
        self.model, self.objective, self.bar = model, objective, bar
        self.gp: Any = objective.model
        self.trained = torch.nn.ModuleList([objective, model])
        with torch.no_grad():
            self.x, self.y = x, y = self._checked(x, y)
            self.count = x.shape[-2]
            if not self.count or self.count not in y.shape[-2:]:
                raise ShapeError(
                    f"x has {self.count} rows and y has shape {tuple(y.shape)}. Give a target for each row."
                )
            several = self._event_rank(x[..., :2, :]) > 1
        if not several and y.shape[-1] == 1 < self.count:
            raise ShapeError(f"y has shape {tuple(y.shape)}. Flatten that column with .squeeze(-1).")
        self.axis = -2 if y.shape[-1] != self.count or (several and y.shape[-2:-1] == (self.count,)) else -1
        self.batches = math.ceil(self.count / batch_size)
        self.evaluations, self.best = 0, -math.inf

    def _checked(self, x: Tensor | None, y: Tensor) -> tuple[Tensor, Tensor]:
        if not isinstance(x, Tensor):
            raise TypeError(NO_DATA)
        require_one_device({"x": x, "y": y})
        if not masking():
            require_finite({"The targets y": y}, "Drop those rows.")
        return checked_inputs([x], "x")[0].detach(), y.detach()

    def _event_rank(self, x: Tensor) -> int:
        return len(self.model(x, prior=True).event_shape)

    def _natural_strategies(self) -> list[_VariationalStrategy]:
        """Those whose q(u) may take natural steps."""
        return self.gp._strategies()

    def _output(self, rows: Tensor) -> MultivariateNormal:
        return self.model(self.x[..., rows, :])

    def _order(self) -> Tensor:
        return torch.randperm(self.count, device="cpu").to(self.x.device)

    def _batch(self, rows: Tensor) -> tuple[Tensor, Tensor, dict[str, Tensor]]:
        likelihood: Any = self.objective.likelihood
        known = isinstance(likelihood, FixedNoiseGaussianLikelihood)
        if known and likelihood.noise_covar.noise.shape[-1] != self.count:
            raise ShapeError(f"The likelihood must hold one known noise for each of the {self.count} rows of x.")
        options = {"noise": likelihood.noise_covar.noise[..., rows]} if known else {}
        return self.x[..., rows, :], self.y.index_select(self.axis, rows), options

    def _evaluate(self, rows: Tensor) -> Tensor:
        x, y, options = self._batch(rows)
        self.evaluations += 1
        for strategy in self.gp._strategies():
            strategy._announce(rows)
        value = self.objective(self._output(rows), y, *self.objective.likelihood._beside([x]), **options).sum()
        if not value.isfinite():
            raise NanError(f"The objective is {value.item()}. Check the priors, and that y suits the likelihood.")
        return value

    def _state(self) -> list[tuple[Tensor, Tensor]]:
        return [(t, t.detach().clone()) for t in (*self.trained.parameters(), *self.trained.buffers())]

    def _restore(self, state: list[tuple[Tensor, Tensor]]) -> None:
        for tensor, saved in state:
            if not torch.equal(tensor, saved):
                tensor.data.copy_(saved)

    def _start(self) -> dict[int, Tensor]:
        """Move parameters that are still at their defaults to the data's scale. Returns the means' step sizes."""
        x, y, options = self._batch(self._order()[:START_ROWS])
        likelihood, prior = self.objective.likelihood, AsPrior(self.gp, self.objective.likelihood)
        start, latent = Start(prior, (x,), y), prior(x)
        if not is_additive(likelihood):
            start.without_targets()
            return {}
        if len(latent.event_shape) > 1:
            tasks = latent.event_shape[-1]
            if y.shape[-2:] != latent.event_shape:
                raise ShapeError(f"y has shape {tuple(self.y.shape)}. Give a column for each of the {tasks} tasks.")
            x, y, options = self._batch(self._order()[: max(START_ROWS // tasks, 2)])  # the evidence is over them all
        best, state = -math.inf, self._state()
        for guess in start.candidates():
            with suppress(*BAD_STEP):
                guess()
                evidence = _as_normal(likelihood, prior(x), x, options).log_prob(y).sum().item()
                if evidence > best:
                    best, state = evidence, self._state()
        self._restore(state)
        return start.scales

    def run(self, max_steps: int, tolerance: float, learning_rate: float) -> Outcome:
        with torch.no_grad():
            scales = self._start()
            # What fails before any step is the user's to mend. This also starts q(u).
            self.best = self._evaluate(self._order().tensor_split(self.batches)[0]).item()
        with held_by_roots(self.gp._strategies()):
            self.best_state = self._state()
            try:
                return self._descend(_Stepper(self, scales, learning_rate), max_steps, tolerance)
            finally:
                self._restore(self.best_state)
                self.trained.zero_grad()

    def _descend(self, stepper: "_Stepper", max_steps: int, tolerance: float) -> Outcome:
        steps = stalls = slowdowns = setbacks = 0
        record = -math.inf
        while steps < max_steps:
            epochs = range(math.ceil(self.round_steps / self.batches))
            batches = [rows for _ in epochs for rows in self._order().tensor_split(self.batches)][: max_steps - steps]
            steps += len(batches)
            try:
                value, state = self._round(stepper, batches)
            except BAD_STEP:
                self._restore(self.best_state)
                setbacks += 1
                if setbacks > _SETBACKS:
                    return Outcome(-self.best, steps, False, "even small steps made the objective undefined")
                stepper.slow_down(afresh=True)
                continue
            stalls = 0 if value > record + tolerance else stalls + 1
            if value > record:
                record, self.best, self.best_state = value, value, state
                self.bar.set_postfix_str(f"objective {value:.5g}", refresh=False)
            if stalls == _PATIENCE:
                if slowdowns == _SLOWDOWNS:
                    return Outcome(-self.best, steps, True, "the objective stopped improving")
                stalls, slowdowns = 0, slowdowns + 1
                stepper.slow_down(afresh=False)
        return Outcome(-self.best, steps, False, "it reached max_iterations")

    def _round(self, stepper: "_Stepper", batches: list[Tensor]) -> tuple[float, list[tuple[Tensor, Tensor]]]:
        """The mean objective over the round or its last epoch, and the last state known to give a finite one."""
        found, state = [], self.best_state
        for rows in batches:
            self.trained.zero_grad()
            value = self._evaluate(rows)
            found.append(value.item())
            if rows is batches[-1]:
                state = self._state()
            if value.requires_grad:
                (-value).backward()
                stepper.step()
            self.bar.update()
        last = found if self.sampled else found[-self.batches :]
        return sum(last) / len(last), state


class _Stepper:
    """One update from the gradients in place."""

    def __init__(self, descent: Descent, scales: dict[int, Tensor], learning_rate: float) -> None:
        objective = getattr(descent.objective, "base_mll", descent.objective)
        # For any other objective, the natural gradient of q is no guide to the length of a step.
        self.natural = [
            q
            for q in (s._variational_distribution for s in descent._natural_strategies() if s._takes_natural_steps)
            if type(q) is CholeskyVariationalDistribution
            and isinstance(objective, VariationalELBO)
            and all(p.requires_grad for p in q.parameters())
        ]
        self.natural_rate = (0.5 if descent.batches == 1 else 0.2) * getattr(objective, "num_data", descent.count)
        self.natural_rate /= max(getattr(objective, "beta", 1), 1)
        # Far from the data, a likelihood's curvature is a poor guide, and a full step overshoots. A normal's is exact.
        self.reach = math.inf if isinstance(objective.likelihood, _GaussianLikelihoodBase) else 1.0
        taken = {id(p) for q in self.natural for p in q.parameters()}
        self.parameters = [p for p in descent.trained.parameters() if p.requires_grad and id(p) not in taken]
        # A short memory, or the huge gradients from before q has settled would hold the steps back for long.
        self.adam = torch.optim.Adam([{"params": self.parameters}], lr=learning_rate, betas=(0.9, 0.9), eps=1e-15)
        self.constrained = {
            id(p) for _, p, constraint in objective.named_parameters_and_constraints() if constraint is not None
        }
        self.scales: dict[int, Any] = {id(p): scales[id(p)].to(p) for p in self.parameters if id(p) in scales}
        for module in descent.trained.modules():
            if not isinstance(module, Module):  # a network's weights need far smaller steps than a kernel's
                self.scales |= {id(p): 0.1 for p in module.parameters(recurse=False)}
        for points in (strategy.inducing_points for strategy in descent.gp._strategies()):
            if points.requires_grad:
                self.scales[id(points)] = 0.3 * points.detach().std(-2, correction=0, keepdim=True).clamp_min(1e-3)
        with torch.no_grad():
            for strategy in descent.gp._strategies():
                own = strategy._variational_distribution.parameters()
                self.scales |= dict.fromkeys(map(id, own), strategy._step_scale())

    def slow_down(self, afresh: bool) -> None:
        self.natural_rate *= _SLOWDOWN
        self.adam.param_groups[0]["lr"] *= _SLOWDOWN
        if afresh:
            self.adam.state.clear()

    def step(self) -> None:
        held = [*self.parameters, *(p for q in self.natural for p in q.parameters())]
        if not all_finite(*[p.grad for p in held if p.grad is not None]):
            raise NanError("A gradient is not finite.")
        with torch.no_grad():
            for q in self.natural:
                if q.variational_mean.grad is not None:
                    natural_step(q, self.natural_rate, self.reach)
            before = [p.clone() for p in self.parameters]
            self.adam.step()
            for p, old in zip(self.parameters, before, strict=True):
                # Softplus is linear for large values, which should move in proportion to their size.
                scale = self.scales.get(id(p), old.clamp_min(1) if id(p) in self.constrained else 1)
                p.copy_(torch.where(old.isfinite(), old + (p - old) * scale, old))
