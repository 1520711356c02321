r"""A structural time-series model (Harvey 1989) as a sum of stationary kernels, and the fit of its hyperparameters.

| Term | Kernel | Over the data it acts as |
| --- | --- | --- |
| level | Matérn-1/2, far longer than the data | A random walk |
| drift | Matérn-3/2, far longer than the data | A slope that lasts |
| swings | Matérn-3/2, a few cycles long | A slope that dies away |
| short term | Matérn-1/2, within a cycle | Autocorrelated noise |
| season | Periodic times Matérn | A pattern whose shape wanders |
| inputs | Matérn-5/2 plus linear | The effect of any other numbers |

A lone series has a state-space form. The priors are on rates, such as the deviation of the level's step in one cycle,
as multiples of the series' typical change in a cycle. So they mean the same at any length and in any units.
"""

import copy
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from scipy import linalg

from covary import kernels
from covary._runtime.modes import jitter_log
from covary.automatic.building import NOISE_FLOOR
from covary.automatic.columns import Column
from covary.automatic.models import CategoriesKernel, Data, Method, TableGP
from covary.automatic.seasons import Season, season_name
from covary.automatic.time_axes import Timeline
from covary.constraints import GreaterThan, Interval
from covary.errors import NotPSDError
from covary.kernels import Kernel
from covary.likelihoods import GaussianLikelihood
from covary.mlls import ExactMarginalLogLikelihood
from covary.training.objectives.coordinates import Coordinates
from covary.training.objectives.flat import Evaluation
from covary.training.optimizers import lbfgs
from covary.training.optimizers.landscape import Landscape, landscape_of
from covary.training.standard_errors import observed_information

_TOLERANCE_NATS, _MAX_STEPS = 0.03, 60
_LEVEL_SPANS, _DRIFT_SPANS, _PANEL_SPANS = 10.0, 30.0, 3.0  # the long lengthscales, in spans of the data
_TREND_UNREST = 0.35  # added to the log rates of the trend in `Estimate.restless`


class Form(NamedTuple):
    """The choices that make a model: its seasons, and how their shapes behave."""

    seasons: tuple[Season, ...] = ()
    seasons_grow: bool = False
    """Whether a shape changes smoothly, so that a forecast continues the change, and not as a random walk."""
    finest: float = 0.005
    """The least lengthscale of a periodic kernel. The size of its state grows as the inverse root of this."""


class _Prior(NamedTuple):
    """A log-normal prior on each entry of a product of hyperparameters, which are given as ``(raw, exponent)``."""

    factors: Sequence[tuple[torch.Tensor, float]]
    median: float
    log_std: float
    unrest: float | None = None
    """For a rate of change, what is added to its logarithm in a restless future."""


class Structure:
    """The kernel of a `Form` with its priors, for standardized ``data`` whose typical change in a cycle is ``change``.

    Attributes:
        terms: The name of each of the kernel's summands.
    """

    def __init__(self, data: Data, columns: Sequence[Column], timeline: Timeline, form: Form, change: float) -> None:
        self.data, self.form, self.change, self.priors = data, form, change, dict[str, _Prior]()
        self.categories = [i for i, column in enumerate(columns) if column.kind == "category"]
        self.time = None if len(columns) == 1 else [timeline.column]
        self.unit = data.scale[timeline.column].item()
        span, cycle = timeline.span / self.unit, timeline.cycle / self.unit
        named = [("trend", term) for term in self._by_series("trend", self._trend(span, cycle))]
        named += [("short term", term) for term in self._by_series("short term", [self._short_term(cycle)])]
        for season in form.seasons:
            name = season_name(season, columns[timeline.column].kind == "date")
            named += [(name, term) for term in self._by_series(name, [self._season(name, season)])]
        numbers = [i for i, column in enumerate(columns) if column.kind != "category"]
        if others := [i for i in numbers if i != timeline.column]:
            named += [("inputs", term) for term in self._by_series("inputs", self._inputs(numbers, others))]
        self.terms = tuple(name for name, _ in named)
        self.kernel = kernels.AdditiveKernel(*(term for _, term in named))
        self.likelihood = GaussianLikelihood(noise_constraint=GreaterThan(NOISE_FLOOR)).double()
        if data.noise is None:
            self.priors["noise"] = _Prior([(self.likelihood.raw_noise, 0.5)], 0.25 * change, 1.2, 0.0)

    def _matern(self, nu: float, length: float | None = None) -> Any:
        """A scaled kernel along time. Its lengthscale is learned unless it is given."""
        kernel = kernels.MaternKernel(nu, active_dims=self.time).double()
        if length is not None:
            kernel.initialize(lengthscale=length).requires_grad_(False)
        return kernels.ScaleKernel(kernel).double()

    def _trend(self, span: float, cycle: float) -> list[Kernel]:
        """Over a short time t, Matérn-1/2 moves by ``sqrt(2 s t / l)``, and Matérn-3/2 by ``sqrt(3 s) t / l``."""
        walk = span * (_PANEL_SPANS if self.categories else _LEVEL_SPANS)
        level, swings = self._matern(0.5, walk), self._matern(1.5)
        step = 0.4 * self.change * math.sqrt(walk / cycle / 2)
        length, bend = swings.base_kernel.raw_lengthscale, 0.15 * self.change / cycle / math.sqrt(3)
        self.priors |= {
            "level": _Prior([(level.raw_outputscale, 0.5)], step, 1.0, _TREND_UNREST),
            "swings": _Prior([(swings.raw_outputscale, 0.5), (length, -1)], bend, 1.0, _TREND_UNREST),
            "swings length": _Prior([(length, 1)], 7 * cycle, 0.7),
        }
        slope = min(0.4 * self.change / cycle, 3 / span)  # a steeper one would have left the data's range
        return [level, swings, *(self._lines(slope) if self.categories else self._drift(slope, _DRIFT_SPANS * span))]

    def _drift(self, slope: float, length: float) -> list[Kernel]:
        drift = self._matern(1.5, length)
        self.priors["drift"] = _Prior([(drift.raw_outputscale, 0.5)], slope * length / math.sqrt(3), 1.0, 0.0)
        return [drift]

    def _lines(self, slope: float) -> list[Kernel]:
        """A panel's drift. The variance of a long kernel would be absurd for a series that was never seen."""
        line: Any = kernels.LinearKernel(active_dims=self.time).double()
        offset: Any = kernels.ConstantKernel().double()
        self.priors["drift"] = _Prior([(line.raw_variance, 0.5)], slope, 1.0, 0.0)
        self.priors["offset"] = _Prior([(offset.raw_constant, 0.5)], 1.0, 1.0)
        return [line, offset]

    def _short_term(self, cycle: float) -> Kernel:
        term = self._matern(0.5)
        self.priors["short term"] = _Prior([(term.raw_outputscale, 0.5)], 0.2 * self.change, 1.2, 0.0)
        self.priors["short term length"] = _Prior([(term.base_kernel.raw_lengthscale, 1)], 0.5 * cycle, 1.2)
        return term

    def _season(self, name: str, season: Season) -> Kernel:
        period, ratio = season.period / self.unit, 1 + season.tolerance
        periodic: Any = kernels.PeriodicKernel(active_dims=self.time).double()
        periodic.register_constraint("raw_lengthscale", GreaterThan(self.form.finest).double())
        if season.tolerance:  # the evidence has an optimum near every frequency
            bounds = torch.tensor([period / ratio, period * ratio], dtype=torch.float64)
            periodic.register_constraint("raw_period_length", Interval(*bounds).double())
            self.priors[f"{name} period"] = _Prior([(periodic.raw_period_length, 1)], period, season.tolerance)
        periodic.initialize(period_length=period).raw_period_length.requires_grad_(bool(season.tolerance))
        envelope = self._matern(1.5 if self.form.seasons_grow else 0.5).base_kernel
        term: Any = kernels.ScaleKernel(periodic * envelope).double()
        size, rate = (term.raw_outputscale, 0.5), 0.15 * self.change
        power, median = (
            (-1, rate / period / math.sqrt(3)) if self.form.seasons_grow else (-0.5, rate / (2 * period) ** 0.5)
        )
        self.priors |= {
            name: _Prior([size], self.change, 1.5),
            f"{name} change": _Prior([size, (envelope.raw_lengthscale, power)], median, 1.0, 0.0),
            f"{name} detail": _Prior([(periodic.raw_lengthscale, 1)], 0.3, 1.2),
        }
        return term

    def _inputs(self, numbers: list[int], others: list[int]) -> list[Kernel]:
        """The curved part sees time too, so that an effect may change."""
        curved: Any = kernels.ScaleKernel(kernels.MaternKernel(2.5, ard_num_dims=len(numbers), active_dims=numbers))
        linear: Any = kernels.LinearKernel(len(others), active_dims=others)
        curved, linear = curved.double(), linear.double()
        self.priors |= {
            "inputs": _Prior([(curved.raw_outputscale, 0.5)], 0.3, 1.5),
            "inputs length": _Prior([(curved.base_kernel.raw_lengthscale, 1)], 2 * math.sqrt(len(numbers)), 1.2),
            "inputs slope": _Prior([(linear.raw_variance, 0.5)], 0.3 / math.sqrt(len(others)), 1.5),
        }
        return [curved, linear]

    def _by_series(self, name: str, terms: list[Kernel]) -> list[Kernel]:
        """The terms, with a learned correlation between the series that the categories name."""
        if not self.categories:
            return terms
        count = len(self.categories)
        between: Any = CategoriesKernel(count, active_dims=self.categories).double()
        self.priors[f"{name} sharing"] = _Prior([(between.raw_lengthscale, 1)], 2.0 * count, 3.0)
        return [kernels.ProductKernel(kernels.AdditiveKernel(*terms), between)]

    def fitted(self, start: Mapping[str, np.ndarray]) -> "Estimate":
        """Find the posterior's mode, from the ``deviations`` of an earlier `Estimate`, which may lack some."""
        model = TableGP(self.data, self.kernel, Method("dense", {}), self.likelihood).train()
        model.mean_module.requires_grad_(False)  # the long-lengthscale terms already absorb any constant
        space, count = Coordinates(model), len(self.data)
        places = np.split(np.eye(len(space.start)), np.cumsum([*space.sizes.values()])[:-1])
        rows = dict(zip(map(id, space.parameters), places, strict=True))
        blocks = {
            name: np.sum([power * rows[id(raw)] for raw, power in prior.factors], 0)
            for name, prior in self.priors.items()
        }
        priors = [prior for name, prior in self.priors.items() for _ in blocks[name]]
        center, width = np.log([prior.median for prior in priors]), np.array([prior.log_std for prior in priors])
        # The standard normal variables of the priors are `whiten @ vector - shift`.
        whiten, shift = np.concatenate([*blocks.values()]) / width[:, None], center / width
        with jitter_log(set()):  # only that of the final conditioning matters
            evidence = landscape_of(model, ExactMarginalLogLikelihood(model.likelihood, model), space)

            def posterior(vector: np.ndarray, order: int = 1) -> Evaluation:
                (value, gradient, information), normal = evidence(vector, order), whiten @ vector - shift
                information = None if information is None else information + whiten.T @ whiten / count
                return Evaluation(value - normal @ normal / 2 / count, gradient - normal @ whiten / count, information)

            first = np.concatenate([start.get(name, np.zeros(len(block))) for name, block in blocks.items()])
            first = np.linalg.solve(whiten, first + shift).clip(*space.bounds)
            run = Landscape(posterior, space, count).run
            _, end = run(first, _MAX_STEPS, _TOLERANCE_NATS / count, lbfgs.empty_history())
            if end is None:
                raise NotPSDError("The covariance of the series is not positive definite. Give a larger noise.")
            mode = np.asarray(end.at)
            value, _, information = evidence(mode, 2)
            if information is None:
                information = np.nan_to_num(observed_information(evidence, space, mode, 1e-4))
        unwhiten, normal = np.linalg.inv(whiten), whiten @ mode - shift
        spectrum, basis = linalg.eigh(count * unwhiten.T @ information @ unwhiten)
        precisions = 1 + spectrum.clip(0)
        errors = np.sqrt(basis**2 @ (1 / precisions))
        moves = [0 if p.unrest is None else e / 2 + p.unrest / p.log_std for p, e in zip(priors, errors, strict=True)]
        ends = np.cumsum([len(block) for block in blocks.values()])[:-1]
        return Estimate(
            structure=self,
            space=space,
            mode=mode,
            restless=(mode + unwhiten @ moves).clip(*space.bounds),
            deviations=dict(zip(blocks, np.split(normal, ends), strict=True)),
            log_likelihood=count * value,
            log_evidence=count * value - (normal @ normal + np.log(precisions).sum()) / 2,
        )


@dataclass(frozen=True)
class Estimate:
    """The Laplace approximation to the posterior of a `Structure`'s hyperparameters.

    Attributes:
        mode: The most probable hyperparameters, as coordinates of the ``space``.
        restless: Those with each rate of change half a standard error higher, and the trend's higher still. They stand
            for the doubt about the mode, and for a future that is less calm than the past.
        deviations: How far the mode is from each prior's median, in the prior's standard deviations.
        log_likelihood: The log density of the targets at the mode.
        log_evidence: The same with the hyperparameters integrated out.
    """

    structure: Structure
    space: Coordinates
    mode: np.ndarray
    restless: np.ndarray
    deviations: dict[str, np.ndarray]
    log_likelihood: float
    log_evidence: float

    def at(self, vector: np.ndarray) -> tuple[Kernel, float]:
        """A copy of the kernel, and the variance of any learned noise, at these coordinates."""
        self.space.assign(vector)
        return copy.deepcopy(self.structure.kernel).requires_grad_(False), self.structure.likelihood.noise.item()
