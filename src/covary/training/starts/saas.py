"""Initial guesses for a `SaasGP`, by a beam search over which inputs are active.

Its posterior has a mode for every small set of inputs that could explain y, so a local search needs a good start.
"""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from covary._runtime import sizes
from covary._runtime.registries import own_parameters
from covary.kernels.stationary import _matern_slope
from covary.likelihoods.gaussian import in_warped_units
from covary.models import SaasGP
from covary.training.starts.initializer import Initializer

_ROWS, _BEAM, _MAX_INPUTS = 100, 3, 10
_TRIALS = ((0.5, 0.01), (4.0, 0.01), (2.0, 0.5))  # an input's inverse squared lengthscale, and noise over signal
_TAU2 = 1e-4


class _Choice(NamedTuple):
    """The active inputs, each with its inverse squared lengthscale, and the best outputscale and noise for them."""

    evidence: float
    weights: dict[int, float]
    scale: float
    noise: float


def sparse_starts(start: Initializer) -> Iterator[Callable[[], None]]:
    """For a `SaasGP` that is at its defaults, functions that each set a guess with one more active input."""
    model, assign = start.model, start.set_if_free
    if not isinstance(model, SaasGP) or (id(model.covar_module.base_kernel), "log_rho") not in start.free:
        return
    assert model.train_inputs is not None and model.train_targets is not None
    x, y = (
        t.detach().cpu().double()
        for t in (model.train_inputs[0], in_warped_units(model.likelihood, model.train_targets))
    )
    if y.dim() != 1 or not y.nan_to_num().any():
        return
    x, y = (t[y.isfinite()][:: math.ceil(len(y) / _ROWS)] for t in (x, y))
    beam = [_Choice(-math.inf, {}, 1.0, 1.0)]
    for count in range(min(_MAX_INPUTS, x.shape[-1])):
        longer = sorted((new for old in beam for new in _extended(old, x, y)), key=lambda choice: -choice.evidence)
        # The best of d useless inputs gains about log d. Two may matter only together, so the second is always tried.
        if not longer or (count > 1 and longer[0].evidence < beam[0].evidence + math.log(x.shape[-1])):
            return
        beam = list({frozenset(choice.weights): choice for choice in longer[: 2 * _BEAM][::-1]}.values())
        beam = sorted(beam, key=lambda choice: -choice.evidence)[:_BEAM]
        yield partial(_guess, model, assign, beam[0], x.new_zeros(1, x.shape[-1]))


def _extended(choice: _Choice, x: Tensor, y: Tensor) -> Iterator[_Choice]:
    """The choice with each other input added, at the outputscale that suits it best."""
    known = x[:, list(choice.weights)] * x.new_tensor(list(choice.weights.values())).sqrt()
    base = (known.unsqueeze(1) - known).square().sum(-1)
    for inputs in torch.arange(x.shape[-1], device="cpu").split(sizes.SCREENING_BLOCK_INPUTS):
        gaps = (x.T[inputs, :, None] - x.T[inputs, None, :]).square()
        for weight, noise in _TRIALS:
            matrix = _matern_slope(2.5, torch.add(base, gaps, alpha=weight))[0]
            matrix.diagonal(dim1=-2, dim2=-1).add_(noise)
            lower = torch.linalg.cholesky(matrix)
            scales = torch.linalg.solve_triangular(lower, y.unsqueeze(-1), upper=False).square().mean((-2, -1))
            evidences = -len(y) / 2 * scales.log() - lower.diagonal(dim1=-2, dim2=-1).log().sum(-1)
            for i, evidence, scale in zip(inputs.tolist(), evidences.tolist(), scales.tolist(), strict=True):
                if i not in choice.weights and math.isfinite(evidence):
                    yield _Choice(evidence, choice.weights | {i: weight}, scale, scale * noise)


def _guess(model: Any, assign: Callable[[Any, str, Tensor], None], choice: _Choice, zeros: Tensor) -> None:
    log_rho = zeros.clone()
    log_rho[0, list(choice.weights)] = (zeros.new_tensor(list(choice.weights.values())) / _TAU2).log()
    assign(model.covar_module.base_kernel, "log_rho", log_rho)
    assign(model.covar_module.base_kernel, "log_tau2", zeros.new_tensor(math.log(_TAU2)))
    assign(model.covar_module, "outputscale", zeros.new_tensor(choice.scale))
    if "raw_noise" in own_parameters(model.likelihood.noise_covar):
        assign(model.likelihood.noise_covar, "noise", zeros.new_tensor(choice.noise))
