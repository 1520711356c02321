"""`freeze`: a trained model as a self-contained module."""

import copy
import warnings
from numbers import Integral
from typing import Any

import torch

from covary._capture import without_autocast
from covary._posterior.pairing import Route
from covary.conversion import converted
from covary.deploy.members import Head, Outputs, members_of, packed
from covary.deploy.predictor import Predictor
from covary.deploy.verification import SIZES, Probes
from covary.errors import NumericalWarning
from covary.models import IndependentModelList


def freeze(
    model: Any,
    *,
    likelihood: torch.nn.Module | None = None,
    variance: bool = True,
    covariance: bool = False,
    gradients: bool = False,
    rank: int | None = None,
    dtype: torch.dtype | None = None,
) -> Predictor:
    """A self-contained copy of a model, conditioned on its data, that any exporter can capture at once.

    It returns the mean, and then in this order whichever of the others are asked for.

    Args:
        model: The model, in either mode. It is left as it is. The members of a list become tasks. A GPyTorch
            or BoTorch model, or likelihood, goes through `from_gpytorch` first. An estimator from `covary.sklearn`
            takes raw features to observations in the target's units, or to probabilities.
        likelihood: Predict observations under this likelihood, instead of the latent function. Where it has no
            closed form, their moments come from quadrature.
        variance: False leaves it out, and with it the n x n matrix that it needs.
        covariance: The joint covariance ``[n t, n t]``, with each point's tasks next to each other.
        gradients: Those of each point's mean and variance in the first input, ``[n, d]`` or ``[n, t, d]``.
        rank: Store ``rank x n`` numbers for the variance instead. It is then never too small, and the predictor's
            ``rank_error`` says by how much it was too large. The mean stays exact. `ConjugateGradients` always
            needs one, by default up to 512.
        dtype: By default, the model's. The data is conditioned on in float64 either way.
    """
    model, head, _, _ = packed(model, likelihood, dtype)
    model, likelihood = converted(model, likelihood)
    predictor = assembled(model, likelihood, head, Outputs(variance, covariance, gradients), dtype)
    with torch.inference_mode(False), without_autocast():
        condition(predictor.double() if dtype == torch.float64 else predictor, rank)
        if dtype == torch.float32 and any(part.conditional.needs_float64 for _, part in predictor._posteriors()):
            message = "This model is too ill-conditioned for float32 to be accurate. Leave dtype out, or use float64."
            warnings.warn(message, NumericalWarning, stacklevel=2)
        predictor.to(dtype=dtype)
        predictor._records = not gradients
        predictor._record()
    return predictor


def assembled(model: Any, likelihood: Any, head: Head, outputs: Outputs, dtype: torch.dtype | None) -> Predictor:
    """A copy that is ready to be cast or moved, and then conditioned."""
    if dtype not in (None, torch.float32, torch.float64):
        raise ValueError(f"dtype must be torch.float32 or torch.float64, not {dtype!r}.")
    with torch.inference_mode(False), torch.no_grad():
        # Apart, because members may share modules, which torch.export does not allow.
        members = [copy.deepcopy(member) for member in members_of(model, likelihood)]
        predictor = Predictor(members, isinstance(model, IndependentModelList), outputs, copy.deepcopy(head))
        predictor.requires_grad_(False).zero_grad()
        for member in members:
            member.settle()
    return predictor


def condition(predictor: Predictor, rank: int | None) -> int | None:
    """Condition every member. Returns the largest rank that a variance was limited to, if any was."""
    outputs, has_variance = predictor._outputs, "variance" in predictor.output_names
    if rank is not None and not (isinstance(rank, Integral) and int(rank) > 0 and has_variance):
        raise ValueError(f"rank must be a positive whole number, for a GP with variance=True. It is {rank!r}.")
    with torch.inference_mode(False), torch.no_grad():
        for member in predictor._members:
            member.condition(outputs)
        predictor.eval()
        if outputs.gradients and any(part.route is Route.COUPLED for _, part in predictor._posteriors()):
            raise ValueError("gradients=True needs a forward in which rows do not influence each other.")
        ranks = [member.default_rank() if rank is None else int(rank) for member in predictor._members]
        return _sketch(predictor, ranks) if any(ranks) else None


def _sketch(predictor: Predictor, ranks: list[int | None]) -> int | None:
    """Lower each member's variance to its rank, and measure what that costs. Returns the largest that took effect."""
    known = predictor._known_points()[0]
    if not (known and known[0].numel()):
        return None
    exact = Probes(predictor, known, known, free=0)
    applied = [rank for member, rank in zip(predictor._members, ranks, strict=True) if rank and member.sketch(rank)]
    if {"variance", "covariance"} & set(predictor.output_names):
        found = predictor(*exact.points(SIZES[-1], torch.float64))[1]
        predictor.rank_error = max((found.cpu() - exact.expected[-1][1]).max().item(), 0.0)
    return max(applied, default=None)
