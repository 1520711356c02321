"""`freeze`: a trained model as a plain function of its test inputs."""

import copy
import warnings
from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from covary._posterior import Posterior
from covary._tensors import as_points, common_dtype
from covary.deploy.observations import observed_moments, quadrature_for
from covary.deploy.recording import Recording
from covary.errors import GPInputWarning, NumericalWarning
from covary.likelihoods import FixedNoiseGaussianLikelihood, Likelihood, _GaussianLikelihoodBase
from covary.models import GP
from covary.models.exact_gp import checked_inputs
from covary.module import Module


class Predictor(torch.nn.Module):
    """``mean, variance = predictor(x)``, or the mean alone. It owns all its tensors and is always in eval mode."""

    quadrature: Tensor | None

    def __init__(self, model: GP, posterior: Posterior | None, likelihood: Likelihood | None, variance: bool) -> None:
        super().__init__()
        self.model, self.posterior, self.likelihood, self.variance = model, posterior, likelihood, variance
        self.register_buffer("quadrature", None)
        self._recording = Recording()
        self.train(False)
        self.register_load_state_dict_post_hook(_record_again)

    def forward(self, x: Tensor, second: Tensor | None = None, third: Tensor | None = None, *others: Tensor) -> Any:
        # With *inputs alone, torch.export would want its dynamic_shapes in a nested tuple.
        points = [as_points(tensor) for tensor in (x, second, third, *others) if tensor is not None]
        moments = self._recording.replay(points) or self._moments(*points)
        return moments if self.variance else moments[0]

    def _moments(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        points = checked_inputs(inputs, "test_inputs")
        result = self.model._predict(self.posterior, points)
        if self.likelihood is not None:
            return self.model._mixed(observed_moments(self.likelihood, result, points, self.quadrature, self.variance))
        return self.model._mixed((result.mean, result.variance) if self.variance else (result.mean,))

    def _posteriors(self) -> list[tuple[Any, Posterior]]:
        """Each stored posterior, after the GP whose ``forward`` is its prior."""
        owners = self.modules()
        return [(owner.model, part) for owner in owners for part in owner.children() if isinstance(part, Posterior)]

    def _record(self) -> None:
        rows = self.model._known_points()[0] if self.posterior is None else self.posterior.train_inputs
        self._recording = Recording(self._moments, rows) if rows and self._posteriors() else Recording()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._record()

    def train(self, mode: bool = True) -> Self:
        return super().train(False)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        dtypes = [buffer.dtype for buffer in self.buffers()]
        super()._apply(fn, recurse)
        _apply_to_attributes(self, fn)
        if dtypes != [buffer.dtype for buffer in self.buffers()]:
            # How distances are best computed depends on the dtype.
            with torch.no_grad():
                for model, posterior in self._posteriors():
                    posterior.anchor(model._prior(*posterior.train_inputs))
        self._record()
        return self


def _record_again(predictor: Predictor, keys: object) -> None:
    predictor._record()


def freeze(
    model: GP, *, likelihood: Likelihood | None = None, variance: bool = True, dtype: torch.dtype | None = None
) -> Predictor:
    """A self-contained copy of a model, conditioned on its data, that any exporter can capture at once.

    Args:
        model: The model, in either mode. It is left as it is.
        likelihood: Predict observations under this likelihood, instead of the latent function. Where it has no
            closed form, their moments come from quadrature.
        variance: False returns the mean alone, and drops the n x n matrix that the variance needs.
        dtype: By default, the model's. The data is conditioned on in float64 either way.
    """
    if not isinstance(model, GP):
        raise TypeError(
            f"Expected a covary ExactGP or ApproximateGP, not {type(model).__module__}.{type(model).__name__}."
        )
    if likelihood is not None and not isinstance(likelihood, Likelihood):
        raise TypeError(
            f"likelihood must be a covary likelihood, such as model.likelihood, not {type(likelihood).__name__}."
        )
    likelihood = getattr(likelihood, "base_likelihood", likelihood)  # a DeepLikelihood predicts as its base does
    if dtype not in (None, torch.float32, torch.float64):
        raise ValueError(f"dtype must be torch.float32 or torch.float64, not {dtype}.")
    if isinstance(likelihood, FixedNoiseGaussianLikelihood) and likelihood.second_noise_covar is None:
        message = (
            "This likelihood knows the noise at the training points only, so the variance is the latent function's."
        )
        warnings.warn(message, GPInputWarning, stacklevel=2)
        likelihood = None
    with torch.inference_mode(False), torch.no_grad():
        model, likelihood = copy.deepcopy((model, likelihood))
        predictor = Predictor(model, None, likelihood, variance).requires_grad_(False)
        predictor.zero_grad()
        for inner in predictor.modules():
            if isinstance(inner, GP):
                inner._settle()
        if dtype == torch.float64:
            predictor.double()
        for part in filter(None, (model, likelihood)):
            part._require_finite_parameters()
        for module in list(predictor.modules()):
            if isinstance(module, Module):
                module._fold_constraints()
        predictor.posterior = model._freeze()
        predictor.quadrature = quadrature_for(likelihood, _like(model))
        # Under any other likelihood, the mean of an observation depends on the latent variance.
        if predictor.posterior is not None and not variance and isinstance(likelihood, _GaussianLikelihoodBase | None):
            predictor.posterior.conditional = predictor.posterior.conditional.for_mean()
        if dtype == torch.float32 and any(part.conditional.needs_float64 for _, part in predictor._posteriors()):
            message = "This model is too ill-conditioned for float32 to be accurate. Leave dtype out, or use float64."
            warnings.warn(message, NumericalWarning, stacklevel=2)
        return predictor.eval().to(dtype=dtype)


def dtype_of(model: GP) -> torch.dtype:
    """The dtype that a model predicts in."""
    inputs, targets = model._known_points()
    tensors = [*model.parameters(), *(inputs or ()), targets]
    floating = [tensor for tensor in tensors if tensor is not None and tensor.is_floating_point()]
    return common_dtype(*floating) if floating else torch.get_default_dtype()


def _like(model: GP) -> Tensor:
    device = next((tensor.device for tensor in (*model.parameters(), *model.buffers())), None)
    return torch.zeros((), dtype=dtype_of(model), device=device)


def _apply_to_attributes(root: torch.nn.Module, fn: Callable[[Tensor], Tensor]) -> None:
    """Cast or move the tensors that a user's modules keep as plain attributes, which torch leaves behind."""
    internal = vars(Module()).keys()
    for module in root.modules():
        for name in vars(module).keys() - internal:
            if isinstance(getattr(module, name), Tensor | list | tuple | dict):
                vars(module)[name] = tree_map_only(Tensor, fn, getattr(module, name))
