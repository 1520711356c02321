"""Training a variational GP on minibatches: natural gradients for q(u), and Adam for all else."""

import math
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor
from tqdm import tqdm

from covary._runtime import processes
from covary._runtime.checks import nan_is_missing, require_finite, require_one_device
from covary._runtime.modes import jitter_log
from covary._runtime.overrides import runs_no_user_code
from covary._runtime.randomness import generators, seeded
from covary._runtime.speculation import read_flag
from covary.distributions import MultivariateNormal
from covary.errors import NanError, ShapeError
from covary.likelihoods import (
    LaplaceLikelihood,
    StudentTLikelihood,
    _GaussianLikelihoodBase,
)
from covary.likelihoods.base import extra_arguments
from covary.likelihoods.gaussian import in_warped_units
from covary.likelihoods.noise_models import FixedGaussianNoise
from covary.mlls import MarginalLogLikelihood
from covary.models import ApproximateGP
from covary.models.base import checked_inputs
from covary.training.checkpoints import Checkpoint, tolerance_for
from covary.training.distributed.job import all_gather_rows, average_gradients, broadcast_module, speculation_for
from covary.training.earlier_objectives import variational_differs
from covary.training.jitter import scale_jitter
from covary.training.objectives.flat import BAD_STEP
from covary.training.optimizers.lbfgs import Outcome
from covary.training.starts.initializer import Initializer
from covary.training.starts.screening import start_variational
from covary.training.state import State, restore, snapshot
from covary.training.stochastic.natural_steps import natural_as_cholesky
from covary.training.stochastic.stepper import Stepper
from covary.variational import _VariationalStrategy
from covary.variational.fitting import fitted_jitter, set_fitted_jitter, set_minibatch
from covary.variational.strategy import strategies_of

NO_DATA = (
    "A variational GP holds no data, and takes it as tensors only: fit(model, x, y, likelihood=...).\n"
    "Convert arrays with torch.as_tensor."
)

_PATIENCE, _MAX_SLOWDOWNS, _MAX_SETBACKS = 2, 2, 6
START_ROWS, _SCREENED_ROWS, _PROBE_ROWS = 512, 2048, 64


class PriorView(torch.nn.Module):
    """Wraps a variational GP so that a call gives its prior, which is what `Initializer` needs."""

    def __init__(self, model: ApproximateGP, likelihood: torch.nn.Module | None) -> None:
        super().__init__()
        self.model, self.likelihood = model, likelihood

    def forward(self, x: Tensor) -> MultivariateNormal:
        return self.model(x, prior=True)


def has_additive_noise(likelihood: torch.nn.Module | None) -> bool:
    """Whether the targets are the function plus noise, and so reveal its scale."""
    return isinstance(likelihood, _GaussianLikelihoodBase | LaplaceLikelihood | StudentTLikelihood)


@dataclass
class _Schedule:
    """The position in training, and the counts that control the learning rate. Checkpoints store these names."""

    steps: int = 0
    """The steps of the finished rounds."""
    stalls: int = 0
    slowdowns: int = 0
    setbacks: int = 0
    record: float = -math.inf
    """The best round's objective."""
    found: list[float] = field(default_factory=list)
    """The objective at each step of this round so far."""
    ending: tuple[bool, str] | None = None
    """Once training has ended, whether it converged, and why it ended."""
    jitter: float = 0.0
    """The largest jitter that a step of the best round needed."""


class Trainer:
    """Trains a variational GP on minibatches, and leaves it as it was after its best round.

    A round is a whole number of epochs. After two rounds without improvement the learning rates shrink, and the third
    time training ends. If the objective becomes undefined, training returns to the best round with smaller rates.
    `families` has the subclasses for deep GPs, GPLVMs and networks.

    Args:
        model: The module that is called, which is or ends in the objective's GP.
        objective: What to maximize.
        x, y: This process's data, ``[..., n, d]`` and ``[..., n]`` or ``[..., n, t]``.
        batch_size: The most rows in a minibatch, over all processes.
        bar: Counts the steps.
        checkpoint: Where progress is saved, and resumed from.
        total: The rows of all processes. If this one has them all, it works on every world-size-th row.
    """

    round_steps = 20
    """The fewest steps in a round. It has whole epochs, over which the minibatches' noise cancels."""
    is_monte_carlo = False
    """Whether the objective is noisy even over an epoch."""

    def __init__(
        self,
        model: torch.nn.Module,
        objective: MarginalLogLikelihood,
        x: Tensor | None,
        y: Tensor,
        batch_size: int,
        bar: tqdm,
        checkpoint: Checkpoint,
        total: int,
    ) -> None:
        self.model, self.objective, self.bar, self.checkpoint, self.total = model, objective, bar, checkpoint, total
        self.gp: Any = objective.model
        self.trained = torch.nn.ModuleList([objective, model])
        with torch.no_grad():
            self.x, self.y = x, y = self._checked(x, y)
            self.count = x.shape[-2]
            if not self.count or self.count not in y.shape[-2:]:
                raise ShapeError(
                    f"x has {self.count} rows and y has shape {tuple(y.shape)}. Give a target for each row."
                )
            is_multitask = self._event_rank(x[..., :2, :]) > 1
        if not is_multitask and y.shape[-1] == 1 < self.count:
            raise ShapeError(f"y has shape {tuple(y.shape)}. Flatten that column with .squeeze(-1).")
        self.row_axis = -2 if y.shape[-1] != self.count or (is_multitask and y.shape[-2:-1] == (self.count,)) else -1
        self.noise_axis = getattr(objective.likelihood, "_covary_point_axis", -1)
        self.batches = math.ceil(total / batch_size)
        rank, size = processes.rank_and_size()
        self.own_rows = range(rank, total, size) if size <= total == self.count else range(self.count)
        self.evaluations, self.best = 0, -math.inf

    @property
    def jitter(self) -> float:
        return self.schedule.jitter

    def _checked(self, x: Tensor | None, y: Tensor) -> tuple[Tensor, Tensor]:
        if not isinstance(x, Tensor):
            raise TypeError(NO_DATA)
        require_one_device({"x": x, "y": y})
        if not nan_is_missing():
            require_finite({"The targets y": y}, "Drop those rows.")
        return checked_inputs([x], "x")[0].detach(), y.detach()

    def _event_rank(self, x: Tensor) -> int:
        return len(self.model(x, prior=True).event_shape)

    def natural_strategies(self) -> list[_VariationalStrategy]:
        """The strategies whose q(u) may take natural-gradient steps."""
        return strategies_of(self.gp)

    def _output(self, rows: Tensor) -> MultivariateNormal:
        return self.model(self.x[..., rows, :])

    def _shuffled_rows(self, epochs: int = 1) -> Tensor:
        """This process's rows, in a new order for each epoch. They go to the device in one copy."""
        order = torch.stack([torch.randperm(len(self.own_rows), device="cpu") for _ in range(epochs)])
        # A user's likelihood may hold something for each row. Smaller batches would fail on its shape.
        if self.batches == 1 and not runs_no_user_code(self.objective.likelihood):
            order = order.sort().values
        return (self.own_rows.start + self.own_rows.step * order.flatten()).to(self.x.device)

    def _batch(self, rows: Tensor) -> tuple[Tensor, Tensor, dict[str, Tensor]]:
        """The inputs and the targets at these rows, and the objective's keywords: any known noise."""
        known, options = getattr(self.objective.likelihood, "noise_covar", None), {}
        if isinstance(known, FixedGaussianNoise):
            if known.noise.shape[self.noise_axis] != self.count:
                raise ShapeError(f"The likelihood must hold one known noise for each of the {self.count} rows of x.")
            options["noise"] = known.noise.index_select(self.noise_axis, rows)
        return self.x[..., rows, :], self.y.index_select(self.row_axis, rows), options

    def _sample(self, count: int) -> tuple[Tensor, Tensor, dict[str, Tensor]]:
        """A batch of about that many rows from all the processes, since one shard may be unlike the rest."""
        x, y, options = self._batch(self._shuffled_rows()[: math.ceil(count * len(self.own_rows) / self.total)])
        options = {name: all_gather_rows(tensor, self.noise_axis) for name, tensor in options.items()}
        return all_gather_rows(x, -2), all_gather_rows(y, self.row_axis), options

    def _evaluate(self, rows: Tensor) -> Tensor:
        x, y, options = self._batch(rows)
        for strategy in strategies_of(self.gp):
            set_minibatch(strategy, rows)
        value = self.objective(self._output(rows), y, *extra_arguments(self.objective.likelihood, [x]), **options).sum()
        if not read_flag(value.isfinite(), usually=True):
            raise NanError(f"The objective is {value.item()}. Check the priors, and that y suits the likelihood.")
        return value

    def _prepare_step(self, rows: Tensor) -> Tensor:
        """``[1]``: the objective on all the processes' minibatches. Its negative gradient is left in ``.grad``."""
        self.trained.zero_grad()
        value = self._evaluate(rows) if len(rows) else torch.zeros((), device="cpu")  # a small shard may have none
        if value.requires_grad:
            (-value).backward()
        value = average_gradients(self.learned, value, len(rows))
        self.stepper.prepare()
        return value.reshape(1)

    def _start(self) -> dict[int, Tensor]:
        """Move parameters that are still at their defaults to the data's scale. Returns any step sizes of their own."""
        points = [strategy.inducing_points for strategy in strategies_of(self.gp)]  # they may be spread over the sample
        x, y, options = self._sample(max([_SCREENED_ROWS, *(2 * z.shape[-2] for z in points if z.requires_grad)]))
        likelihood, prior = self.objective.likelihood, PriorView(self.gp, self.objective.likelihood)
        start, latent = Initializer(prior, (x,), y), prior(x)
        if not has_additive_noise(likelihood):
            start.without_targets()
            return start.raw_scales()
        if len(latent.event_shape) > 1 and y.shape[-2:] != latent.event_shape:
            tasks = latent.event_shape[-1]
            raise ShapeError(f"y has shape {tuple(self.y.shape)}. Give a column for each of the {tasks} tasks.")
        start_variational(start, options.get("noise"))
        return start.raw_scales()

    def run(self, max_steps: int, tolerance: float, learning_rate: float) -> Outcome:
        """Initialize the model, train it, and return how that ended. The arguments are those of `fit`."""
        with torch.no_grad():
            broadcast_module(self.trained)
            scales = self._start()
            if has_additive_noise(self.objective.likelihood):
                scale_jitter(self.gp, in_warped_units(self.objective.likelihood, self.y).movedim(self.row_axis, -1))
            # An error before any step is in the model or the data, so it is raised. This also initializes q(u).
            self.evaluations, first = 1, self._evaluate(self._shuffled_rows().tensor_split(self.batches)[0])
            self.best = average_gradients([], first, len(self.own_rows)).item()
            broadcast_module(self.trained)
            scales = {key: scale.clone() for key, scale in scales.items()}
            processes.broadcast_from_rank0([*scales.values()])
        with natural_as_cholesky(strategies_of(self.gp)):
            self.best_state, self.schedule = snapshot(self.trained), _Schedule()
            self.learned = [p for p in self.trained.parameters() if p.requires_grad]
            self.stepper = Stepper(self, scales, learning_rate)
            self.speculation = speculation_for(self.trained, self.y.device)
            try:
                return self._descend(max_steps, tolerance)
            finally:
                restore(self.trained, self.best_state)
                self.trained.zero_grad()

    def _descend(self, max_steps: int, tolerance: float) -> Outcome:
        saved = self.checkpoint.saved
        self.shuffled_from = self._random_state()
        if saved is not None and not self._resume(saved):
            saved = None
        schedule = self.schedule
        while schedule.ending is None and schedule.steps < max_steps:
            self.shuffled_from = self._random_state()
            epochs = math.ceil(self.round_steps / self.batches)
            orders = self._shuffled_rows(epochs).tensor_split(epochs)
            batches = [rows for order in orders for rows in order.tensor_split(self.batches)]
            batches = batches[: max_steps - schedule.steps]
            if saved is not None:
                self._set_random_state(saved["random"])
            if not schedule.found:  # or else it is resumed within a round, with that round's steps
                self.stepper.rescale_inducing_steps()
            with jitter_log(added := {0.0}):
                saved, result = None, processes.attempt_on_all(partial(self._round, batches), BAD_STEP)
            schedule.steps, schedule.found = schedule.steps + len(batches), []
            self._back_off() if result is None else self._update_schedule(*result, max(added), tolerance)
        self.checkpoint.offer(self._state, last=True, notes=self._notes)
        return Outcome(-self.best, schedule.steps, *(schedule.ending or (False, "it reached max_iterations")))

    def _round(self, batches: list[Tensor]) -> tuple[float, State]:
        """The mean objective over the round or its last epoch, and the last state known to give a finite one."""
        found, state = self.schedule.found, self.best_state
        for rows in batches[len(found) :]:
            self.checkpoint.offer(self._state, notes=self._notes)
            self.evaluations += 1
            found.append(self.speculation.fetch(partial(self._prepare_step, rows)).item())
            if rows is batches[-1]:
                state = snapshot(self.trained)
            if any(p.grad is not None for p in self.learned):
                self.stepper.step()
            self.bar.update()
        last = found if self.is_monte_carlo else found[-self.batches :]
        return sum(last) / len(last), state

    def _back_off(self) -> None:
        """Recover from an undefined objective."""
        restore(self.trained, self.best_state)
        self.schedule.setbacks += 1
        if self.schedule.setbacks > _MAX_SETBACKS:
            self.schedule.ending = False, "even small steps made the objective undefined"
        self.stepper.slow_down(reset_moments=True)

    def _update_schedule(self, value: float, state: State, jitter: float, tolerance: float) -> None:
        """Record a round's result, and shrink the learning rates or stop if progress has stalled."""
        schedule = self.schedule
        schedule.stalls = 0 if value > schedule.record + tolerance else schedule.stalls + 1
        if value > schedule.record:
            schedule.record, schedule.jitter, self.best, self.best_state = value, jitter, value, state
            self.bar.set_postfix_str(f"objective {value:.5g}", refresh=False)
        if schedule.stalls == _PATIENCE:
            if schedule.slowdowns == _MAX_SLOWDOWNS:
                schedule.ending = True, "the objective stopped improving"
            schedule.stalls, schedule.slowdowns = 0, schedule.slowdowns + 1
            self.stepper.slow_down(reset_moments=False)

    # Checkpoints. These names are stored in files.

    def _random_state(self) -> list[Tensor]:
        return [generator.get_state() for generator in generators(self.y.device)]

    def _set_random_state(self, saved: list[list[Tensor]]) -> None:
        for generator, by_rank in zip(generators(self.y.device), saved, strict=False):
            generator.set_state(by_rank[processes.rank_and_size()[0]])

    def _state(self) -> dict[str, Any]:
        return {
            "course": vars(self.schedule),
            "evaluations": self.evaluations,
            "best": self.best,
            "best_state": self.best_state,
            "model": snapshot(self.trained),
            "stepper": self.stepper.state(),
            "shuffled_from": [processes.all_gather(state) for state in self.shuffled_from],
            "random": [processes.all_gather(state) for state in self._random_state()],
        }

    def _notes(self) -> dict[str, Any]:
        jitters = [fitted_jitter(strategy) for strategy in self._all_strategies()]
        return {"jitters": jitters, "probe": self._probe(0), "device": self.y.device.type}

    def _all_strategies(self) -> list[_VariationalStrategy]:
        return [module for module in self.gp.modules() if isinstance(module, _VariationalStrategy)]

    @torch.no_grad()
    def _probe(self, seed: int) -> list[Tensor] | None:
        """The objective and q(f) at a few fixed rows, on rank 0. They reveal a change in the model's code."""
        if processes.rank_and_size()[0]:
            return None
        rows = torch.arange(0, self.count, math.ceil(self.count / _PROBE_ROWS), device=self.x.device)
        state = snapshot(self.trained)
        try:
            with seeded(seed, self.y.device), jitter_log(set()):
                value = self._evaluate(rows)
                for strategy in strategies_of(self.gp):
                    set_minibatch(strategy, rows)
                output = self._output(rows)
                return [found.cpu().double() for found in (value.reshape(1), output.mean, output.variance)]
        except BAD_STEP:
            return None
        finally:
            restore(self.trained, state)

    def _probe_matches(self, stored: list[Tensor], device: str) -> bool:
        """Whether the probe gives what it gave when the checkpoint was written on a device of that type."""
        found, tolerance = self._probe(0), 10 * tolerance_for(self.trained)

        def alike(other: list[Tensor] | None) -> bool:
            if found is None or other is None or [t.shape for t in found] != [t.shape for t in other]:
                return False
            scales = other[0].abs().max().clamp_min(1), other[1].abs().max(), other[2].max()
            return all((a - b).abs().max() <= tolerance * s for a, b, s in zip(found, other, scales, strict=True))

        # Another device draws other samples from the same seed.
        return alike(stored) or (device != self.y.device.type and found is not None and not alike(self._probe(1)))

    def _resume(self, saved: dict[str, Any]) -> bool:
        """Load a checkpoint's state. False if only its parameters can be used, as the start of a new run."""
        self.checkpoint.require_same_buffers(saved["model"], saved["best_state"])
        restore(self.trained, saved["model"])
        notes, strategies = self.checkpoint.notes, self._all_strategies()
        for strategy, jitter in zip(strategies, notes.get("jitters", [None] * len(strategies)), strict=True):
            set_fitted_jitter(strategy, jitter)
        if (
            notes.get("probe")
            and not processes.all_gather_objects(self._probe_matches(notes["probe"], notes["device"]))[0]
        ):
            raise self.checkpoint.mismatch("another model", "the objective at the same parameters")
        corrected = variational_differs(self.trained, self.objective.likelihood, self.row_axis == -2)
        if self.checkpoint.is_from_first_release and any(processes.all_gather_objects(corrected)):
            self.best_state = snapshot(self.trained)
            return False
        self.schedule, self.evaluations = _Schedule(**saved["course"]), saved["evaluations"]
        self.best, self.best_state = saved["best"], saved["best_state"]
        self.stepper.resume(saved["stepper"])
        self._set_random_state(saved["shuffled_from"])
        return True
