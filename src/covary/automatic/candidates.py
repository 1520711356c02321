"""One GP in the search for a table's model: fitting its hyperparameters, and scoring it against the others."""

import copy
import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from covary._runtime.modes import jitter_log
from covary.automatic.building import noise_model
from covary.automatic.columns import Column
from covary.automatic.kernel_text import as_text
from covary.automatic.models import Data, Method, Scaling, TableGP
from covary.errors import NotPSDError
from covary.kernels import Kernel
from covary.kernels.stationary import Stationary
from covary.likelihoods import GaussianLikelihood
from covary.priors import LogNormalPrior
from covary.training import FitReport, fit

log = logging.getLogger("covary.sklearn")

DENSE = Method("dense", {})
_TOLERANCE_NATS = 0.05  # a step that gains less evidence than this has converged


@dataclass(frozen=True)
class Candidate:
    """A kernel on the features that a scaling gives, and what its last fit found.

    Attributes:
        likelihood, level: The noise and the constant mean.
        evidence: The log evidence per row, at the fitted hyperparameters.
        score: The log evidence with the hyperparameters integrated out, by Laplace's approximation.
        freedom: How many of the hyperparameters the data determined, and not their priors.
        rows: How many rows it was fitted to.
    """

    kernel: Kernel
    scaling: Scaling
    likelihood: GaussianLikelihood | None = None
    level: float = 0.0
    evidence: float = -math.inf
    score: float = -math.inf
    freedom: float = 0.0
    rows: int = 0

    @property
    def noise(self) -> float:
        """The noise's variance, unless that is known."""
        assert self.likelihood is not None
        return self.likelihood.noise.item()

    def metric(self, columns: Sequence[Column]) -> tuple[np.ndarray, np.ndarray]:
        """For each column: one over the main term's lengthscale, or 1 if it has none; and whether it holds codes."""
        coded, rates = np.array([column.kind == "category" for column in columns]), np.ones(len(columns))
        main = next((part for part in self.kernel.modules() if isinstance(part, Stationary)), None)
        if main is not None and main.has_lengthscale and main.lengthscale.numel() == (~coded).sum():
            rates[~coded] = 1 / main.lengthscale.numpy(force=True).ravel()
        return rates, coded

    def fitted(self, data: Data, method: Method = DENSE, with_score: bool = True) -> "Candidate":
        """A copy with its hyperparameters learned from the data, starting from the present ones."""
        kernel, likelihood = copy.deepcopy((self.kernel, self.likelihood or noise_model()))
        model = TableGP(replace(data, scaling=self.scaling), kernel, method, likelihood)
        if self.rows:
            model.mean_module.constant = self.level
        log.info("Learning the hyperparameters of %s from %s rows", as_text(kernel), f"{len(data):,}")
        with jitter_log(set()):  # only the chosen model's matters, and conditioning reports that
            report = fit(
                model,
                tolerance=_TOLERANCE_NATS / len(data),
                max_iterations=200,
                progress=False,
                distributed=False,
                standard_errors=with_score,
            )
        with torch.no_grad():
            priors = sum(prior.log_prob(read(owner)).sum().item() for _, owner, prior, read, _ in model.named_priors())
            occam, freedom = _occam_factor(model, report)
        evidence = report.objective * len(data) - priors
        log.debug("%s Log evidence %.1f", report, evidence)
        numbers = evidence / len(data), evidence + occam, freedom, len(data)
        return Candidate(kernel, self.scaling, likelihood, model.level, *numbers)

    def conditioned(self, data: Data) -> TableGP:
        """The fixed GP on this data."""
        kernel = copy.deepcopy(self.kernel)  # a fixed GP freezes it, and this candidate may be fitted again
        return TableGP.at(replace(data, scaling=self.scaling), kernel, DENSE, self.level, self.noise)


def left_out(covariance: Tensor, noise: Tensor, residual: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Leave-one-out residuals and latent variances, and ``alpha``. These and the last arguments are all ``[n]``.

    For few rows and many trials this is far quicker than conditioning a model (Rasmussen and Williams 2006, 5.12).
    """
    factor, failed = torch.linalg.cholesky_ex(covariance + noise.diag())
    if failed:
        raise NotPSDError("The covariance of the training rows cannot be factorized.")
    inverse = torch.cholesky_inverse(factor)
    alpha, precision = inverse @ residual, inverse.diagonal()
    return alpha / precision, (1 / precision - noise).clamp_min(0), alpha


def _occam_factor(model: TableGP, report: FitReport) -> tuple[float, float]:
    r"""The log Occam factor and the effective number of the hyperparameters (MacKay 1992).

    A logarithm that lies z prior deviations from the prior's mode, with a posterior deviation that is the share s of
    the prior's, adds $\log s - z^2 / 2$ to the first and $1 - s^2$ to the second.
    """
    names = {module: name for name, module in model.named_modules()}
    occam = freedom = 0.0
    for _, module, prior, read, _ in model.named_priors():
        if isinstance(prior, LogNormalPrior) and isinstance(name := getattr(read, "name", None), str):
            value = read(module)
            estimate = report.estimates.get(f"{names[module]}.{name}")
            errors = torch.full_like(value, math.nan) if estimate is None else estimate.standard_error.to(value)
            shares = (errors.view_as(value) / value / prior.scale).nan_to_num(0.5).clamp(1e-3, 1)
            scores = (value.log() - prior.loc) / prior.scale + prior.scale
            occam += (shares.log() - scores.square() / 2).sum().item()
            freedom += (1 - shares.square()).sum().item()
    return occam, freedom
