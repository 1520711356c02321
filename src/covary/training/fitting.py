"""`fit`: from a model with data to a model with hyperparameters."""

import math
import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from tqdm import tqdm

from covary import settings
from covary._tensors import float64_device
from covary.errors import GPInputWarning, NanError
from covary.likelihoods import Likelihood
from covary.likelihoods.noise_models import HomoskedasticNoise
from covary.mlls import (
    DeepApproximateMLL,
    ExactMarginalLogLikelihood,
    MarginalLogLikelihood,
    PredictiveLogLikelihood,
    VariationalELBO,
)
from covary.models import ApproximateGP, ExactGP, IndependentModelList, draws
from covary.models.deep_gps import DeepGP
from covary.models.gplvm import BayesianGPLVM
from covary.training.coordinates import Coordinates, allowed_range
from covary.training.families import count_rows, default_objective, descent_for, variational_part
from covary.training.lbfgs import Outcome, minimise
from covary.training.start import Start
from covary.training.stochastic import BAD_STEP, NO_DATA, Descent, seeded


@dataclass(frozen=True)
class FitReport:
    """How a fit went."""

    objective: float
    """The objective at the result: by default the log evidence or ELBO for each point, summed over any batch."""
    evaluations: int
    """How often it was computed, in all."""
    iterations: int
    """The steps of the run that won."""
    converged: bool
    message: str
    """Why that run stopped."""
    seconds: float

    def __str__(self) -> str:
        return (
            f"{'Converged' if self.converged else 'Did not converge'}: {self.message}. "
            f"Objective {self.objective:.6g} after {self.evaluations} evaluations in {self.seconds:.2f} s."
        )


def fit(
    model: torch.nn.Module,
    x: Tensor | None = None,
    y: Tensor | None = None,
    *,
    likelihood: Likelihood | None = None,
    objective: MarginalLogLikelihood | None = None,
    restarts: int = 0,
    max_iterations: int | None = None,
    tolerance: float | None = None,
    batch_size: int = 1024,
    learning_rate: float = 0.05,
    seed: int = 0,
    progress: bool | None = None,
) -> FitReport:
    """Maximise a GP's objective, and leave the model in eval mode.

    An exact GP is fitted to its own data by L-BFGS. A variational GP is fitted to minibatches of ``x`` and ``y``, by
    natural gradients and Adam, whose steps shrink when the objective stalls.

    Parameters still at their defaults start from the scale of the data; the others start where they are; those with
    ``requires_grad=False`` stay. However the fit ends, Ctrl-C included, the model holds the best parameters seen.

    Args:
        model: An exact GP with its training data, a list of them, a variational GP, a deep GP, a GPLVM, or a module
            that ends in a variational GP.
        x, y: A variational GP's training data, ``[..., n, d]`` and ``[..., n]``. A GPLVM takes ``y [n, D]`` alone.
        likelihood: A variational GP's likelihood, which is trained too. By default the objective's, or the model's.
        objective: By default, `ExactMarginalLogLikelihood`, `VariationalELBO`, or a DSPP's
            `DeepPredictiveLogLikelihood`.
        restarts: For an exact GP, how many further runs to make from random points around the start.
        max_iterations: The most steps for each run: by default 1,000, or 10,000 minibatches.
        tolerance: Stop when the objective improves by less: by default 1e-8 of itself in a step, or for a variational
            GP 1e-3 in a round of whole epochs.
        batch_size: The most rows in a minibatch.
        learning_rate: Adam's first rate, relative to each parameter's scale.
        seed: For restarts, minibatches and sampling. Torch's own generator is left as it was.
        progress: Whether to show a progress bar. By default, only on a terminal.
    """
    if isinstance(model, IndependentModelList):
        if any(given is not None for given in (x, y, likelihood, objective)):
            raise TypeError("The members of a list hold their own data and likelihoods: call fit(model).")
        options: Any = {"restarts": restarts, "max_iterations": max_iterations, "tolerance": tolerance, "seed": seed}
        return _fit_list(model, partial(fit, progress=progress, **options))
    gp = variational_part(model) if isinstance(model, torch.nn.Module) and not isinstance(model, ExactGP) else None
    if gp is None and not isinstance(model, ExactGP):
        kind = f"{type(model).__module__}.{type(model).__name__}"
        parts = model.modules() if isinstance(model, torch.nn.Module) else ()
        foreign = any(base.__module__.startswith("gpytorch.") for part in parts for base in type(part).__mro__)
        raise TypeError(
            f"fit takes a covary ExactGP, ApproximateGP or DeepGP, or a module around a variational GP, not {kind}."
            + "\nIt is a GPyTorch model, so convert it first: model = covary.from_gpytorch(model)." * foreign
        )
    steps, enough = (1000, 1e-8) if isinstance(model, ExactGP) else (10_000, 1e-3)
    steps, enough = steps if max_iterations is None else max_iterations, enough if tolerance is None else tolerance
    if restarts < 0 or steps < 1:
        raise ValueError(f"restarts must be at least 0 and max_iterations at least 1, not {restarts} and {steps}.")
    began = time.perf_counter()
    hidden = None if progress is None else not progress
    search: _Search | Descent
    with (
        tqdm(desc="Fitting", unit=" evaluations", disable=hidden, leave=False) as bar,
        settings._report_jitter(False),  # it would be about trial points, not about the result
        torch.inference_mode(False),
        torch.enable_grad(),
    ):
        if isinstance(model, ExactGP):
            draws.unload(model)
            objective = _exact_objective(model, objective, any(given is not None for given in (x, y, likelihood)))
            leave_inference_mode(objective)
            search = _Search(model.train(), objective, bar)
            try:
                outcome = search.run(restarts, steps, enough, torch.Generator().manual_seed(seed))
            finally:
                search.restore_best()
                model.eval()
            _warn_if_the_noise_floor_matters(model)
        else:
            assert gp is not None
            if isinstance(model, BayesianGPLVM) and y is None:
                x, y = None, x  # the one tensor that it is given can only be the observations
            if not isinstance(y, Tensor):
                raise TypeError(NO_DATA)
            if restarts or batch_size < 1 or learning_rate <= 0:
                raise ValueError("A variational GP takes no restarts, and a positive batch_size and learning_rate.")
            objective = _variational_objective(model, gp, objective, likelihood, count_rows(model, x))
            trained = torch.nn.ModuleList([objective, model]).train()
            leave_inference_mode(trained)
            try:
                with seeded(seed, y.device):
                    search = descent_for(model)(model, objective, x, y, batch_size, bar)
                    outcome = search.run(steps, enough, learning_rate)
            finally:
                trained.eval()
    seconds = time.perf_counter() - began
    return FitReport(search.best, search.evaluations, outcome.iterations, outcome.converged, outcome.message, seconds)


def _fit_list(model: IndependentModelList, fit_one: Callable[[torch.nn.Module], FitReport]) -> FitReport:
    if len({*model.parameters()}) < sum(len({*member.parameters()}) for member in model.models):
        raise ValueError("These models share parameters. Train them with SumMarginalLogLikelihood and an optimiser.")
    reports = [fit_one(member) for member in model.models]
    model.eval()
    totals: Any = {name: sum(getattr(r, name) for r in reports) for name in ("evaluations", "iterations", "seconds")}
    worst = min(reports, key=lambda report: report.converged)
    return replace(worst, objective=sum(report.objective for report in reports) / len(reports), **totals)


def _exact_objective(model: ExactGP, given: MarginalLogLikelihood | None, with_data: bool) -> MarginalLogLikelihood:
    if with_data:
        raise TypeError("An exact GP holds its data and likelihood: call fit(model). To change data, set_train_data.")
    if not model._has_data():
        raise ValueError("The model has no training data to fit. Call set_train_data first.")
    return ExactMarginalLogLikelihood(model.likelihood, model) if given is None else given


def _variational_objective(
    model: torch.nn.Module,
    gp: ApproximateGP | DeepGP,
    given: MarginalLogLikelihood | None,
    likelihood: Likelihood | None,
    count: int,
) -> MarginalLogLikelihood:
    if given is not None:
        if given.model is not gp or likelihood not in (None, given.likelihood):
            raise ValueError("The objective was built for another model or likelihood than fit was given.")
        if isinstance(gp, DeepGP) and isinstance(given, VariationalELBO | PredictiveLogLikelihood):
            return DeepApproximateMLL(given)  # or the samples would be summed, as a batch is
        return given
    chosen = getattr(model, "likelihood", None) if likelihood is None else likelihood
    if not isinstance(chosen, Likelihood):
        raise TypeError(f"A variational GP needs a covary likelihood, not {type(chosen).__name__}. Pass likelihood=.")
    return default_objective(gp, chosen, max(count, 1))


def leave_inference_mode(root: torch.nn.Module) -> None:
    """Replace parameters and buffers that were made under ``inference_mode``, which would silently get no gradient."""
    for module in root.modules():
        for name, tensor in (*module._parameters.items(), *module._buffers.items()):
            if tensor is not None and tensor.is_inference():
                fresh = tensor.detach().clone()
                setattr(
                    module,
                    name,
                    torch.nn.Parameter(fresh, tensor.requires_grad) if name in module._parameters else fresh,
                )


def _warn_if_the_noise_floor_matters(model: ExactGP) -> None:
    assert model.train_targets is not None
    targets = model.train_targets.detach().cpu().double()
    variance = (targets - targets.nanmean()).square().nanmean().item()
    for module in model.modules():
        if isinstance(module, HomoskedasticNoise) and module.raw_noise.requires_grad:
            floor = allowed_range(module, "raw_noise")[0].max().item()
            if module.noise.min().item() < 1.01 * floor and 1e-20 < variance < 100 * floor:
                message = (
                    f"The noise stopped at its lower bound, {floor:.1e}, which is large beside the targets' variance, "
                    f"{variance:.1e}. Scale the targets up, or pass a lower noise_constraint."
                )
                warnings.warn(message, GPInputWarning, stacklevel=3)


class _Search:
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
        with torch.no_grad():
            start = Start(self.model, self.inputs, self.targets)
            for guess in start.candidates():
                self._try(guess)
            self.restore_best()
            space = Coordinates(self.objective, start.scales)
            if self.best == -math.inf:
                space.move_to(space.start)
                self._evaluate()  # if the user's own values fail too, this says why
        if not space.parameters:
            return Outcome(-self.best, 0, True, "there is nothing to train")

        def loss(point: Tensor) -> tuple[float, Tensor] | None:
            value = self._try(lambda: space.move_to(point))
            gradient = None if value is None else space.gradient(value, point)
            if value is None or gradient is None or not gradient.isfinite().all():
                return None
            return -value.item(), -gradient

        points = [space.start, *(space.scattered(generator) for _ in range(restarts))]
        return min(minimise(loss, point, space.lower, space.upper, max_iterations, tolerance) for point in points)
