"""`sample_hyperparameters`: the no-U-turn sampler of nutpie, run on a model's `Density`."""

import contextvars
import math
import time
import warnings
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, field
from inspect import signature
from numbers import Integral
from typing import Any

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from covary import linalg
from covary._runtime.entry import entry_point
from covary._runtime.extras import require
from covary._runtime.modes import jitter_log
from covary.errors import NumericalWarning
from covary.likelihoods.missing import nan_policy
from covary.models import ExactGP, IndependentModelList, LaplaceGP
from covary.models.exact_conditioning import has_data
from covary.models.model_list import shares_parameters
from covary.sampling.density import Density
from covary.sampling.direct import agrees_at, fastest_equivalent
from covary.training.objectives.flat import FlatObjective

_MAX_R_HAT, _MAX_DIVERGENT_SHARE = 1.2, 0.1  # beyond these, a warning


@dataclass(frozen=True)
class SamplingReport:
    """The result of `sample_hyperparameters`. Each dictionary's keys are like ``likelihood.noise_covar.noise``."""

    draws: dict[str, Tensor] = field(repr=False)
    """``[chains, samples, *shape]``, before thinning."""
    r_hat: dict[str, Tensor]
    """Rank-normalized split R-hat. Near 1 if the chains, and the halves of each, agree."""
    ess: dict[str, Tensor]
    """The bulk effective sample size, over all chains, before thinning."""
    divergences: int
    """How many trajectories diverged after the warm-up."""
    held: tuple[str, ...]
    """The trainable parameters that have no prior, and so kept their values."""
    evaluations: int
    """How often the log posterior and its gradient were computed."""
    seconds: float
    """The wall time."""

    @property
    def max_r_hat(self) -> float:
        """The largest R-hat of any hyperparameter."""
        return max(values.max().item() for values in self.r_hat.values())

    @property
    def min_ess(self) -> float:
        """The smallest effective sample size of any hyperparameter."""
        return min(values.min().item() for values in self.ess.values())

    def __str__(self) -> str:
        chains, samples = next(iter(self.draws.values())).shape[:2]
        rows = [
            f"  {name}: R-hat up to {self.r_hat[name].max():.3f}, effective samples from {ess.min():.0f}"
            for name, ess in self.ess.items()
        ]
        head = f"{chains} x {samples} samples in {self.seconds:.1f} s, with {self.divergences} divergences."
        return "\n".join(
            [head, *rows, *([f"  Held, for want of a prior: {', '.join(self.held)}"] if self.held else [])]
        )


def sample_hyperparameters(
    model: ExactGP | IndependentModelList,
    *,
    warmup: int = 512,
    samples: int = 256,
    thinning: int = 16,
    chains: int = 1,
    max_tree_depth: int = 6,
    target_acceptance: float = 0.8,
    seed: int = 0,
    progress: bool | None = None,
) -> SamplingReport:
    r"""Draw an exact GP's hyperparameters from their posterior by NUTS, and leave it in eval mode as a batch of draws.

    $$\theta_s \sim p(\theta \mid y) \propto N(y \mid m_\theta, K_\theta + \sigma^2 I) \, p(\theta)$$

    Parameters without a prior keep their values. If sampling fails or is interrupted, the model is as it was.

    Args:
        model: An exact GP with its data and at least one prior, or a list of them.
        warmup: The steps of each chain that only tune the sampler.
        samples: The steps of each chain after that.
        thinning: The model keeps one in so many of them, from every chain.
        chains: How many. They start from different points, and run one after another.
        max_tree_depth: A step takes up to ``2 ** max_tree_depth`` gradients.
        target_acceptance: Raise it towards 1 for shorter steps and fewer divergences.
        seed: For the chains. Torch's own generator is left as it was.
        progress: Whether to show a progress bar. By default, only on a terminal.

    Returns:
        A `SamplingReport`. The model's predictions gain a first batch dimension, with one entry for each kept draw.

    Examples:
        >>> from covary.models import SaasGP
        >>> x = torch.linspace(0, 1, 12, dtype=torch.float64).unsqueeze(-1)
        >>> model = SaasGP(x, (6 * x).sin())
        >>> report = sample_hyperparameters(model, warmup=200, samples=200, thinning=50, progress=False)
        >>> model(x[:3] + 0.01).mean.shape  # 4 draws at 3 points
        torch.Size([4, 3])
    """
    members: dict[str, Any] = {"": model}
    if isinstance(model, IndependentModelList):
        members = {f"models.{i}.": member for i, member in enumerate(model.models)}
    for member in members.values():
        if not isinstance(member, ExactGP):
            kind = f"{type(member).__module__}.{type(member).__name__}"
            raise TypeError(f"sample_hyperparameters takes a covary ExactGP, or a list of them, not {kind}.")
        if isinstance(member, LaplaceGP):
            raise TypeError("sample_hyperparameters needs Gaussian noise. Fit a LaplaceGP with covary.fit.")
        if not has_data(member):
            raise ValueError("The model has no training data. Call set_train_data first.")
    if isinstance(model, IndependentModelList) and shares_parameters(model):
        raise ValueError("These models share parameters, so they cannot be sampled one by one.")
    counts = warmup, samples, thinning, chains, max_tree_depth
    if not all(isinstance(count, Integral) for count in (*counts, seed)):
        raise TypeError("warmup, samples, thinning, chains, max_tree_depth and seed must be integers.")
    if min(counts) < 1 or seed < 0 or not 0 < target_acceptance < 1:
        raise ValueError(
            "warmup, samples, thinning, chains and max_tree_depth must be at least 1, seed at least 0, "
            "and target_acceptance between 0 and 1."
        )
    options = {"tune": warmup, "draws": samples, "chains": chains, "maxdepth": max_tree_depth}
    began, hidden = time.perf_counter(), None if progress is None else not progress
    with (
        tqdm(desc="Sampling", total=len(members) * chains * (warmup + samples), disable=hidden, leave=False) as bar,
        jitter_log(set()),
        torch.inference_mode(False),
        entry_point(),
        torch.enable_grad(),
    ):
        runs = {}
        for prefix, member in members.items():
            with nan_policy(member.likelihood):
                runs[prefix] = _Run(member)
        for offset, (prefix, run) in enumerate(runs.items()):
            with nan_policy(members[prefix].likelihood):
                run.sample(bar.update, thinning, seed=seed + offset, target_accept=target_acceptance, **options)
    draws = {prefix + name: value for prefix, run in runs.items() for name, value in run.draws.items()}
    report = SamplingReport(
        draws,
        {name: _diagnosed(value, "rhat") for name, value in draws.items()},
        {name: _diagnosed(value, "ess") for name, value in draws.items()},
        sum(run.divergences for run in runs.values()),
        tuple(prefix + name for prefix, run in runs.items() for name in run.density.fixed),
        sum(run.evaluations for run in runs.values()),
        time.perf_counter() - began,
    )
    with torch.inference_mode(False):  # last, since the diagnostics take long enough to be interrupted
        for run in runs.values():
            run.load(thinning)
    model.eval()
    linalg.report_jitter(max(run.jitter for run in runs.values()))
    if report.divergences > _MAX_DIVERGENT_SHARE * len(runs) * chains * samples or report.max_r_hat > _MAX_R_HAT:
        message = (
            f"The draws may not represent the posterior: {report.divergences} diverged, and R-hat is up to "
            f"{report.max_r_hat:.2f}. Raise warmup and samples, or target_acceptance."
        )
        warnings.warn(message, NumericalWarning, stacklevel=2)
    return report


class _Run:
    """The chains of one model."""

    def __init__(self, model: Any) -> None:
        self.model, self.density = model, Density(model)
        self.density.evaluate(self.density.start)  # bad data is an error, not a rejected step
        self.draws: dict[str, Tensor] = {}
        self.divergences = self.evaluations = 0
        self.jitter = 0.0
        """The largest jitter that a kept draw needs."""
        self.failure: BaseException | None = None

    def _guarded(self, objective: FlatObjective) -> Callable[[np.ndarray], tuple[float, np.ndarray]]:
        """The objective as nutpie calls it. An error is kept in ``failure``, to be raised once the sampler stops."""
        context = contextvars.copy_context()  # the sampler calls from a thread of its own, which lacks our settings
        device = torch.get_default_device()

        def evaluate(position: np.ndarray) -> tuple[float, np.ndarray]:
            if self.failure is None:
                self.evaluations += 1
                try:
                    with nullcontext() if device.type == "cpu" else device:
                        return context.run(objective, position)[:2]
                except BaseException as error:
                    self.failure = error
            # An exception would make the sampler panic. On a standard normal it soon finishes.
            return -0.5 * float(position @ position), -position

        return evaluate

    def sample(self, step: Callable[[], Any], thinning: int, **options: Any) -> None:
        """Run nutpie with these options, calling ``step`` after each draw. The model does not change."""
        with jitter_log(tried := set[float]()):
            objective = fastest_equivalent(self.density)
            positions = self._chains(objective, step, options)
            if objective is not self.density and not agrees_at(self.density, objective, positions[:, -1]):
                positions = self._chains(self.density, step, options)
        with jitter_log(added := {0.0}):
            for position in positions[:, ::thinning].reshape(-1, positions.shape[-1]) if tried else ():
                self.density(position)
        found, self.jitter = self.density.values(torch.from_numpy(positions)), max(added)
        self.draws = {axis.label: value for axis, (value, _) in zip(self.density.axes, found, strict=True)}

    def _chains(self, objective: FlatObjective, step: Callable[[], Any], options: dict[str, Any]) -> np.ndarray:
        """The positions ``[chains, samples, k]``."""
        nutpie, start, evaluate = _imported("nutpie"), self.density.start, self._guarded(objective)

        def record(position: np.ndarray) -> dict[str, np.ndarray]:
            step()
            return {"position": position.copy()}

        compiled = _imported("nutpie.compiled_pyfunc").from_pyfunc(
            len(start),
            lambda: evaluate,
            lambda *seeds: record,
            [np.dtype(np.float64)],
            [start.shape],
            ["position"],
            make_initial_point_fn=lambda seed: start + np.random.default_rng(seed).uniform(-1, 1, start.shape),
        )
        # One at a time, since they share the model and Python's lock. Blocking would swallow Ctrl-C.
        # A global scale is strongly correlated with the local ones, which a diagonal mass matrix cannot follow.
        is_renamed = "adaptation" in signature(nutpie.sample).parameters  # in releases that need Python 3.12
        options |= {"adaptation": "low_rank"} if is_renamed else {"low_rank_modified_mass_matrix": True}
        sampler = nutpie.sample(compiled, cores=1, blocking=False, progress_bar=False, save_warmup=False, **options)
        try:
            trace = sampler.wait()
        except KeyboardInterrupt as interrupt:
            self.failure = interrupt
            sampler.cancel()
        if self.failure is not None:
            raise self.failure
        self.divergences = int(trace.sample_stats["diverging"].sum())
        return trace.posterior["position"].to_numpy().copy()

    def load(self, thinning: int) -> None:
        """Make the model a batch of every ``thinning``-th draw."""
        kept = {axis: self.draws[axis.label][:, ::thinning].flatten(0, 1) for axis in self.density.axes}
        self.model._covary_load_draws({axis.name: axis.raw(value) for axis, value in kept.items()})


def _diagnosed(draws: Tensor, statistic: str) -> Tensor:
    """ArviZ's statistic for each element of ``draws [chains, samples, ...]``, or NaN if there are too few."""
    chains, samples = draws.shape[:2]
    if samples < 8:
        return torch.full_like(draws[0, 0], math.nan)
    moved = (draws != draws[:, :1]).any(1).all(0)  # ArviZ takes a constant for perfectly independent draws
    worst = math.inf if statistic == "rhat" else 0.0
    if statistic == "rhat" and chains == 1:  # ArviZ wants two
        draws = draws[0, samples % 2 :].unflatten(0, (2, -1))
    compute, columns = getattr(_imported("arviz"), statistic), draws.reshape(*draws.shape[:2], -1).unbind(-1)
    with np.errstate(invalid="ignore", divide="ignore"):
        found = draws.new_tensor([compute(column.numpy()) for column in columns])
    return found.nan_to_num(worst, math.inf).reshape(moved.shape).where(moved, worst)


def _imported(name: str) -> Any:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", category=FutureWarning, module="arviz")  # an announcement, on import
        return require(name, "sampling", "sample_hyperparameters")
