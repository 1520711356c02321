"""`fit`: from a model with data to a model with hyperparameters."""

import os
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import asdict, dataclass, field, is_dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from tqdm import tqdm

from covary import linalg
from covary._runtime import processes
from covary._runtime.binding import leave_inference_mode
from covary._runtime.entry import entry_point
from covary._runtime.modes import jitter_log, show_progress
from covary._runtime.randomness import seeded
from covary.errors import CheckpointError, GPInputWarning
from covary.likelihoods import Likelihood
from covary.likelihoods.gaussian import in_warped_units
from covary.likelihoods.missing import nan_policy
from covary.likelihoods.noise_models import HomoskedasticNoise
from covary.mlls import (
    DeepApproximateMLL,
    MarginalLogLikelihood,
    PredictiveLogLikelihood,
    VariationalELBO,
)
from covary.mlls.laplace import evidence_of
from covary.models import ApproximateGP, ExactGP, IndependentModelList, draws
from covary.models.deep_gps import DeepGP
from covary.models.exact_conditioning import has_data, solver_of
from covary.models.gplvm import BayesianGPLVM
from covary.models.model_list import shares_parameters
from covary.training.checkpoints import Checkpoint
from covary.training.distributed.job import broadcast_module, joined, require_same_on_all_ranks, total_rows
from covary.training.distributed.shards import Rows, divided
from covary.training.objectives.coordinates import allowed_range
from covary.training.optimizers.lbfgs import Outcome
from covary.training.promotion import promote
from covary.training.search import Search
from covary.training.standard_errors import Estimate, as_table, estimates
from covary.training.starts.defaults import recording_fitted
from covary.training.state import structure
from covary.training.stochastic.families import (
    call_on_two_rows,
    count_rows,
    default_objective,
    trainer_for,
    variational_part,
)
from covary.training.stochastic.trainer import NO_DATA, Trainer
from covary.training.undo import Undo

_FOREIGN_OBJECTIVE = "The objective was built for another model or likelihood than fit was given."


@dataclass(frozen=True)
class FitReport:
    """The result of `fit`. Printing it gives a summary, and the hyperparameters with their standard errors."""

    objective: float
    """The objective at the result: by default the log evidence or ELBO for each point, summed over any batch."""
    evaluations: int
    """How often it was computed, in all."""
    iterations: int
    """The steps of the run that won."""
    converged: bool
    """Whether that run met its stopping rule, as opposed to reaching a limit or failing."""
    message: str
    """Why that run stopped."""
    seconds: float
    """The wall time."""
    estimates: dict[str, Estimate] = field(default_factory=dict, repr=False, compare=False)
    """For an exact GP that converged: each hyperparameter's ``value`` and ``standard_error``, by its name."""

    def __str__(self) -> str:
        summary = (
            f"{'Converged' if self.converged else 'Did not converge'}: {self.message}. "
            f"Objective {self.objective:.6g} after {self.evaluations} evaluations in {self.seconds:.2f} s."
        )
        return "\n".join([summary, *as_table(self.estimates)])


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
    checkpoint: str | os.PathLike[str] | None = None,
    checkpoint_every: float = 60.0,
    distributed: bool = True,
    standard_errors: bool = True,
) -> FitReport:
    r"""Maximize a GP's objective over its hyperparameters, and leave the model in eval mode.

    By default the objective is per observation: for an exact GP the log evidence, and for a variational one the ELBO,

    $$\frac1n \left(\log p(y \mid \theta) + \log p(\theta)\right), \qquad
    \frac1n \left(\sum_i E_q \log p(y_i \mid f_i) - KL(q(u) \,\|\, p(u)) + \log p(\theta)\right).$$

    An exact GP is fitted to its own data, by Newton steps where its parameters are few and its solver gives their
    information, and otherwise by L-BFGS. A variational GP is fitted to minibatches of ``x`` and ``y``, by natural
    gradients and Adam, whose steps shrink when the objective stalls.

    Parameters still at their defaults start from the scale of the data; the others start where they are; those with
    ``requires_grad=False`` stay. However the fit ends, Ctrl-C included, the model holds the best parameters seen.
    With float64 data, float32 parameters become float64.

    Args:
        model: An exact or Laplace GP with its training data, a list of them, a variational GP, a deep GP, a GPLVM, or
            a module that ends in a variational GP.
        x, y: A variational GP's training data, ``[..., n, d]`` and ``[..., n]``. A GPLVM takes ``y [n, D]`` alone.
        likelihood: A variational GP's likelihood, which is trained too. By default the objective's, or the model's.
        objective: By default, `ExactMarginalLogLikelihood`, `VariationalELBO`, or a DSPP's
            `DeepPredictiveLogLikelihood`.
        restarts: For an exact GP, how many further runs to make from random points around the start.
        max_iterations: The most steps for each run: by default 1,000, or 10,000 minibatches.
        tolerance: Stop when the objective improves by less: by default 1e-8 in a step, or for a variational
            GP 1e-3 in a round of whole epochs.
        batch_size: The most rows in a minibatch.
        learning_rate: Adam's first rate, relative to each parameter's scale.
        seed: For restarts, minibatches and sampling. Torch's own generator is left as it was.
        progress: Whether to show a progress bar. By default, only on a terminal.
        checkpoint: A file that keeps the fit's progress. If it exists, the fit goes on from there.
        checkpoint_every: The seconds between writes. The first step and the end are written too.
        distributed: Whether, under ``torchrun``, all processes fit this one model together. Variational and SGPR
            models take a shard of the data each, and Vecchia models all of it.
        standard_errors: Whether to report them for an exact GP. After L-BFGS they cost an evaluation for each
            hyperparameter, and are left out if there are more than 32, or if inducing points are learned.

    Returns:
        A `FitReport`. For a list, it has the mean objective, the total counts, and the message of any member that did
        not converge.

    Examples:
        >>> from covary import distributions, kernels, likelihoods, models
        >>> class Model(models.ExactGP):
        ...     def __init__(self, x, y):
        ...         super().__init__(x, y, likelihoods.GaussianLikelihood())
        ...         self.kernel = kernels.ScaleKernel(kernels.RBFKernel())
        ...
        ...     def forward(self, x):
        ...         return distributions.MultivariateNormal(x.new_zeros(x.shape[:-1]), self.kernel(x))
        >>> x = torch.linspace(0, 6, 40, dtype=torch.float64)
        >>> model = Model(x, x.sin() + 0.1 * (50 * x).sin())
        >>> fit(model, progress=False).converged
        True
        >>> round(model(x.new_tensor([1.57])).mean.item(), 1)  # the peak of the sine
        1.0
    """
    if not isinstance(objective, torch.nn.Module | None):
        raise TypeError(
            f"objective must be an instance, such as ExactMarginalLogLikelihood(likelihood, model), not {objective!r}."
        )
    with joined(model) if distributed else nullcontext(), _undone_if_refused(checkpoint, model, likelihood, objective):
        if processes.rank_and_size()[1] > 1:
            require_same_on_all_ranks("their options", {"whether to checkpoint": checkpoint is not None})
        members, with_data = _members(model), any(given is not None for given in (x, y, likelihood))
        if isinstance(model, IndependentModelList) and (with_data or objective is not None):
            raise TypeError("The members of a list hold their own data and likelihoods: call fit(model).")
        options = _Options(restarts, max_iterations, tolerance, batch_size, learning_rate, seed, len(members))
        checkpointer, reports = Checkpoint(checkpoint, checkpoint_every), []
        found: dict[str, Estimate] = {}
        hide_progress = True if processes.rank_and_size()[0] else None if progress is None else not progress
        for member in members:
            began, gp = time.perf_counter(), _variational_gp(member)
            search: Search | Trainer
            with (
                tqdm(desc="Fitting", unit=" evaluations", disable=hide_progress, leave=False) as bar,
                jitter_log(set()),  # no warnings of jitter at trial points: only the result's counts
                show_progress(not hide_progress),
                torch.inference_mode(False),
                torch.enable_grad(),
                entry_point(),
                nan_policy(likelihood or getattr(objective, "likelihood", None) or getattr(member, "likelihood", None)),
            ):
                if isinstance(member, ExactGP):
                    exact = _exact_objective(member, objective, with_data)
                    filled = options.with_defaults(1000, 1e-8)
                    search, outcome = _fit_exact(member, exact, filled, bar, checkpointer, standard_errors)
                    if standard_errors and search.errors is not None:
                        found |= estimates(model, search.space, search.errors)
                    _warn_if_the_noise_floor_matters(member)
                else:
                    assert gp is not None
                    filled = options.with_defaults(10_000, 1e-3)
                    search, outcome = _fit_variational(
                        member, gp, x, y, likelihood, objective, filled, bar, checkpointer
                    )
            linalg.report_jitter(search.jitter)
            reports.append(FitReport(search.best, search.evaluations, *outcome[1:], time.perf_counter() - began))
    model.eval()
    totals: Any = {name: sum(getattr(r, name) for r in reports) for name in ("evaluations", "iterations", "seconds")}
    worst = min(reports, key=lambda report: report.converged)
    return replace(
        worst, objective=sum(report.objective for report in reports) / len(reports), estimates=found, **totals
    )


@dataclass(frozen=True)
class _Options:
    """The options that affect the result. Checkpoints store these names."""

    restarts: int
    max_iterations: Any
    tolerance: Any
    batch_size: int
    learning_rate: float
    seed: int
    members: int

    def with_defaults(self, max_iterations: int, tolerance: float) -> "_Options":
        steps = max_iterations if self.max_iterations is None else self.max_iterations
        if self.restarts < 0 or steps < 1:
            raise ValueError(
                f"restarts must be at least 0 and max_iterations at least 1, not {self.restarts} and {steps}."
            )
        return replace(self, max_iterations=steps, tolerance=tolerance if self.tolerance is None else self.tolerance)


@contextmanager
def _undone_if_refused(checkpoint: str | os.PathLike[str] | None, *modules: Any) -> Iterator[None]:
    """Restore the modules if the checkpoint is refused, since some of its checks load its parameters into them."""
    undo = Undo(*modules) if checkpoint is not None else None
    try:
        yield
    except CheckpointError:
        if undo is not None:
            undo()
        raise


def _members(model: torch.nn.Module) -> list[torch.nn.Module]:
    """The models to fit one after another: a list's members, or else the model itself."""
    if not isinstance(model, IndependentModelList):
        return [model]
    if shares_parameters(model):
        raise ValueError("These models share parameters. Train them with SumMarginalLogLikelihood and an optimiser.")
    return [inner for member in model.models for inner in _members(member)]


def _variational_gp(model: torch.nn.Module) -> ApproximateGP | DeepGP | None:
    """The variational GP in the model, or None for an exact GP. Anything else is an error."""
    gp = variational_part(model) if isinstance(model, torch.nn.Module) and not isinstance(model, ExactGP) else None
    if gp is None and not isinstance(model, ExactGP):
        kind = f"{type(model).__module__}.{type(model).__name__}"
        if isinstance(model, type):
            kind = f"the class {model.__name__} itself"
        parts = model.modules() if isinstance(model, torch.nn.Module) else ()
        foreign = any(base.__module__.startswith("gpytorch.") for part in parts for base in type(part).__mro__)
        raise TypeError(
            f"fit takes a covary ExactGP, ApproximateGP or DeepGP, or a module around a variational GP, not {kind}."
            + "\nIt is a GPyTorch model, so convert it first: model = covary.from_gpytorch(model)." * foreign
        )
    return gp


def _begin(
    trained: torch.nn.Module,
    data: Sequence[Tensor],
    options: dict[str, Any],
    checkpoint: Checkpoint,
    call: Callable[[], object],
) -> None:
    """Cast the model to the data's precision. Check that the other ranks and any checkpoint describe this fit."""
    leave_inference_mode(trained)
    if not checkpoint.began_with(trained):  # a fit goes on in the dtype that it began in
        promote(trained, data, call)
    options = {name: repr(value) for name, value in options.items()}
    if processes.rank_and_size()[1] > 1:
        require_same_on_all_ranks("their options", options)
        require_same_on_all_ranks("their models", structure(trained))
    checkpoint.begin(trained, data, options)


def _fit_exact(
    model: ExactGP,
    objective: MarginalLogLikelihood,
    options: _Options,
    bar: tqdm,
    checkpoint: Checkpoint,
    with_errors: bool,
) -> tuple[Search, Outcome]:
    draws.unload(model)
    # A repr that is not a dataclass's may hold an address.
    solver = solver_of(model) if is_dataclass(solver_of(model)) else type(solver_of(model)).__name__

    def call() -> Tensor:
        return model.train()(*model.train_inputs or ()).variance

    _begin(objective, Rows.of(model).tensors, asdict(options) | {"solver": solver}, checkpoint, call)
    with recording_fitted(model), divided(model.train(), objective) as (own, sample):
        search = Search(model, own, bar, checkpoint)
        try:
            outcome = search.run(
                options.restarts, options.max_iterations, options.tolerance, options.seed, sample, with_errors
            )
        finally:
            search.restore_best()
            model.eval()
    broadcast_module(objective)
    return search, outcome


def _fit_variational(
    model: torch.nn.Module,
    gp: ApproximateGP | DeepGP,
    x: Tensor | None,
    y: Tensor | None,
    likelihood: Likelihood | None,
    objective: MarginalLogLikelihood | None,
    options: _Options,
    bar: tqdm,
    checkpoint: Checkpoint,
) -> tuple[Trainer, Outcome]:
    if isinstance(model, BayesianGPLVM) and y is None:
        x, y = None, x  # the one tensor that it is given can only be the observations
    if not isinstance(y, Tensor):
        raise TypeError(NO_DATA)
    if options.restarts or options.batch_size < 1 or options.learning_rate <= 0:
        raise ValueError("A variational GP takes no restarts, and a positive batch_size and learning_rate.")
    data = [tensor for tensor in (x, y) if isinstance(tensor, Tensor)]
    total = total_rows(model, objective, data, count_rows(model, x))
    objective = _variational_objective(model, gp, objective, likelihood, max(total, 1))
    trained = torch.nn.ModuleList([objective, model]).train()
    try:
        _begin(trained, data, asdict(options), checkpoint, partial(call_on_two_rows, model, x))
        with seeded(options.seed + processes.rank_and_size()[0], y.device):
            trainer = trainer_for(model)(model, objective, x, y, options.batch_size, bar, checkpoint, total)
            outcome = trainer.run(options.max_iterations, options.tolerance, options.learning_rate)
    finally:
        trained.eval()
    broadcast_module(trained)
    return trainer, outcome


def _exact_objective(model: ExactGP, given: MarginalLogLikelihood | None, with_data: bool) -> MarginalLogLikelihood:
    if with_data:
        raise TypeError("An exact GP holds its data and likelihood: call fit(model). To change data, set_train_data.")
    if not has_data(model):
        raise ValueError("The model has no training data to fit. Call set_train_data first.")
    if given is None:
        return evidence_of(model)
    # The search moves the objective's parameters, and would leave the model's as they are.
    if model not in given.modules() or getattr(given, "likelihood", model.likelihood) is not model.likelihood:
        raise ValueError(_FOREIGN_OBJECTIVE)
    return given


def _variational_objective(
    model: torch.nn.Module,
    gp: ApproximateGP | DeepGP,
    given: MarginalLogLikelihood | None,
    likelihood: Likelihood | None,
    count: int,
) -> MarginalLogLikelihood:
    if given is not None:
        if given.model is not gp or likelihood not in (None, given.likelihood):
            raise ValueError(_FOREIGN_OBJECTIVE)
        if isinstance(gp, DeepGP) and isinstance(given, VariationalELBO | PredictiveLogLikelihood):
            return DeepApproximateMLL(given)  # or the samples would be summed, as a batch is
        return given
    chosen = getattr(model, "likelihood", None) if likelihood is None else likelihood
    if not isinstance(chosen, Likelihood):
        raise TypeError(f"A variational GP needs a covary likelihood, not {type(chosen).__name__}. Pass likelihood=.")
    return default_objective(gp, chosen, max(count, 1))


def _warn_if_the_noise_floor_matters(model: ExactGP) -> None:
    assert model.train_targets is not None
    targets = in_warped_units(model.likelihood, model.train_targets).detach().cpu().double()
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
