"""Fitting an exact GP: L-BFGS from the best of a few starts, with each of its solver's stages in turn."""

import math
from collections.abc import Callable

import torch
from torch import Tensor
from tqdm import tqdm

from covary._tensors import float64_device
from covary.errors import NanError
from covary.mlls import MarginalLogLikelihood
from covary.models import ExactGP
from covary.solvers import Solver
from covary.training.coordinates import Coordinates
from covary.training.lbfgs import History, Outcome, minimise, no_history
from covary.training.start import Start
from covary.training.stochastic import BAD_STEP

_ROUGH = 1e-5  # the tolerance of any stage but the last


class Search:
    """Evaluates the objective, and remembers the model as it was at the best value so far."""

    def __init__(self, model: ExactGP, objective: MarginalLogLikelihood, bar: tqdm) -> None:
        assert model.train_inputs is not None and model.train_targets is not None
        self.model, self.objective, self.bar = model, objective, bar
        self.inputs, targets = model.train_inputs, model.train_targets
        # Float64 targets promote the whole computation. A line search drowns in the rounding of float32.
        self.targets = targets.double() if float64_device(targets.device) == targets.device else targets
        with torch.no_grad():
            model(*self.inputs)._problem(self.targets, "train_targets")  # bad data is an error, not a bad step
        self.params = [self.inputs] if model.likelihood._needs_inputs else []
        self.evaluations, self.best, self.best_state = 0, -math.inf, self._state()

    def _state(self) -> dict[str, Tensor]:
        return {
            name: t.detach().clone()
            for name, t in (*self.objective.named_parameters(), *self.objective.named_buffers())
        }

    def restore_best(self) -> None:
        for name, tensor in (*self.objective.named_parameters(), *self.objective.named_buffers()):
            if name in self.best_state and not torch.equal(tensor, self.best_state[name]):
                tensor.data.copy_(self.best_state[name])

    def _evaluate(self) -> Tensor:
        self.evaluations += 1
        self.bar.update()
        value = self.objective(self.model(*self.inputs), self.targets, *self.params).sum()
        if not value.isfinite():
            raise NanError(f"The objective is {value.item()}. Check the priors and the scale of the data.")
        if value.item() > self.best:
            self.best_state, self.best = self._state(), value.item()
            self.bar.set_postfix_str(f"objective {self.best:.5g}", refresh=False)
        return value

    def _try(self, prepare: Callable[[], None]) -> Tensor | None:
        try:
            prepare()
            return self._evaluate()
        except BAD_STEP:
            return None

    def run(self, restarts: int, max_iterations: int, tolerance: float, generator: torch.Generator) -> Outcome:
        own = self.model._solver
        stages: list[Solver | None] = [own] if own is None else [*own.stages(self.inputs[0].shape[-2])]
        try:
            self.model._solver = stages[0]
            space, history = self._start(), no_history()
            if not space.parameters:
                outcome = Outcome(-self.best, 0, True, "there is nothing to train")
            points = [space.start, *(space.scattered(generator) for _ in range(restarts))]
            for stage in stages if space.parameters else ():
                if stage is not stages[0]:  # its objective is another, but much the same shape
                    self.model._solver, self.best, points = stage, -math.inf, [self.best_point]
                enough = tolerance if stage is stages[-1] else max(tolerance, _ROUGH)
                runs = [
                    self._descend(space, p, max_iterations, enough, history if len(points) == 1 else no_history())
                    for p in points
                ]
                outcome = min(runs)
        finally:
            self.model._solver = own
        if stages[-1] is not own:
            self.restore_best()
            self.best = -math.inf
            with torch.no_grad():
                self._evaluate()
        return outcome

    def _start(self) -> Coordinates:
        with torch.no_grad():
            start = Start(self.model, self.inputs, self.targets)
            for guess in start.candidates():
                self._try(guess)
            self.restore_best()
            space = Coordinates(self.objective, start.scales)
            if self.best == -math.inf:
                space.move_to(space.start)
                self._evaluate()  # if the user's own values fail too, this says why
        self.best_point = space.start
        return space

    def _descend(
        self, space: Coordinates, start: Tensor, max_iterations: int, tolerance: float, history: History
    ) -> Outcome:
        def loss(point: Tensor) -> tuple[float, Tensor] | None:
            value = self._try(lambda: space.move_to(point))
            gradient = None if value is None else space.gradient(value, point)
            if value is None or gradient is None or not gradient.isfinite().all():
                return None
            if value.item() >= self.best:
                self.best_point = point
            return -value.item(), -gradient

        resolution = (self.model._solver or Solver).resolution
        return minimise(loss, start, space.lower, space.upper, max_iterations, tolerance, history, resolution)
