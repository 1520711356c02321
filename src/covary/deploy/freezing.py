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
from covary.deploy.recording import Recording
from covary.distributions.multivariate_normal import Origin
from covary.errors import GPInputWarning, NumericalWarning
from covary.likelihoods import FixedNoiseGaussianLikelihood, Likelihood
from covary.models import GP, ExactGP
from covary.models.exact_gp import checked_inputs
from covary.module import Module


class Predictor(torch.nn.Module):
    """``mean, variance = predictor(x)``, or the mean alone. It owns all its tensors and is always in eval mode."""

    def __init__(
        self, model: ExactGP, posterior: Posterior | None, likelihood: Likelihood | None, variance: bool
    ) -> None:
        super().__init__()
        self.model, self.posterior, self.likelihood, self.variance = model, posterior, likelihood, variance
        self._recording = Recording()
        self.train(False)
        self.register_load_state_dict_post_hook(_record_again)

    def forward(self, *inputs: Tensor) -> Any:
        points = [as_points(x) for x in inputs]
        moments = self._recording.replay(points) or self._moments(*points)
        return moments if self.variance else moments[0]

    def _moments(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        points, model = checked_inputs(inputs, "test_inputs"), self.model
        result = model._prior(*points) if self.posterior is None else self.posterior.predict(model, GP._prior, points)
        if self.likelihood is not None:
            latent = result._with(result.loc, result._covariance, Origin(at_training_inputs=False))
            result = self.likelihood(latent, *([points] if getattr(self.likelihood, "_needs_inputs", False) else []))
        return (result.mean, result.variance) if self.variance else (result.mean,)

    def _record(self) -> None:
        self._recording = (
            Recording() if self.posterior is None else Recording(self._moments, self.posterior.train_inputs)
        )

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._record()

    def train(self, mode: bool = True) -> Self:
        return super().train(False)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        dtypes = [buffer.dtype for buffer in self.buffers()]
        super()._apply(fn, recurse)
        _apply_to_attributes(self, fn)
        if self.posterior is not None and dtypes != [buffer.dtype for buffer in self.buffers()]:
            # How distances are best computed depends on the dtype.
            with torch.no_grad():
                self.posterior.anchor(self.model._prior(*self.posterior.train_inputs))
        self._record()
        return self


def _record_again(predictor: Predictor, keys: object) -> None:
    predictor._record()


def freeze(
    model: ExactGP, *, likelihood: Likelihood | None = None, variance: bool = True, dtype: torch.dtype | None = None
) -> Predictor:
    """A self-contained copy of a model, conditioned on its data, that any exporter can capture at once.

    Args:
        model: The model, in either mode. It is left as it is.
        likelihood: Predict observations under this likelihood, instead of the latent function.
        variance: False returns the mean alone, and drops the n x n matrix that the variance needs.
        dtype: By default, the model's. The data is conditioned on in float64 either way.
    """
    if not isinstance(model, ExactGP):
        raise TypeError(f"Expected a covary ExactGP, not {type(model).__module__}.{type(model).__name__}.")
    if likelihood is not None and not isinstance(likelihood, Likelihood):
        raise TypeError(
            f"likelihood must be a covary likelihood, such as model.likelihood, not {type(likelihood).__name__}."
        )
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
        if dtype == torch.float64:
            predictor.double()
        for part in filter(None, (model, likelihood)):
            part._require_finite_parameters()
        for module in list(predictor.modules()):
            if isinstance(module, Module):
                module._fold_constraints()
        if model._has_data():
            predictor.posterior = model._condition({})
            if not variance:
                predictor.posterior.conditional = predictor.posterior.conditional.for_mean()
            if dtype == torch.float32 and predictor.posterior.conditional.needs_float64:
                message = (
                    "This model is too ill-conditioned for float32 to be accurate. Leave dtype out, or use float64."
                )
                warnings.warn(message, NumericalWarning, stacklevel=2)
        return predictor.eval().to(dtype=dtype)


def dtype_of(model: ExactGP) -> torch.dtype:
    """The dtype that a model predicts in."""
    tensors = [*model.parameters(), *(model.train_inputs or ()), model.train_targets]
    floating = [tensor for tensor in tensors if tensor is not None and tensor.is_floating_point()]
    return common_dtype(*floating) if floating else torch.get_default_dtype()


def _apply_to_attributes(root: torch.nn.Module, fn: Callable[[Tensor], Tensor]) -> None:
    """Cast or move the tensors that a user's modules keep as plain attributes, which torch leaves behind."""
    internal = vars(Module()).keys()
    for module in root.modules():
        for name in vars(module).keys() - internal:
            if isinstance(getattr(module, name), Tensor | list | tuple | dict):
                vars(module)[name] = tree_map_only(Tensor, fn, getattr(module, name))
