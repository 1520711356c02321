"""Ready models that take BoTorch's arguments and fit themselves."""

from __future__ import annotations

import copy
import sys
from collections.abc import Mapping
from importlib import import_module
from typing import Any, Literal, Self

import torch
from botorch.models.gpytorch import BatchedMultiOutputGPyTorchModel
from botorch.models.transforms.input import InputTransform
from botorch.models.transforms.outcome import OutcomeTransform, Standardize
from botorch.utils.datasets import SupervisedDataset
from torch import Tensor

from covary._runtime.checks import require_finite
from covary._runtime.tensors import common_dtype
from covary.botorch.adapter import DROP_FAILED, Adapter
from covary.botorch.layout import Layout
from covary.botorch.standard import StandardGP
from covary.errors import ShapeError
from covary.models import ExactGP, SaasGP
from covary.sampling import sample_hyperparameters
from covary.training import FitReport, fit


@BatchedMultiOutputGPyTorchModel.register  # which tells BoTorch that `train_inputs` has a dimension for outputs
class Surrogate(Adapter):
    """An adapter that builds its own model. `StandardSurrogate` describes the arguments."""

    _covary_training_only = ("train_X", "train_Y", "train_Yvar")

    def __init__(
        self,
        train_X: Tensor,
        train_Y: Tensor,
        train_Yvar: Tensor | None = None,
        outcome_transform: OutcomeTransform | Literal["standardize"] | None = "standardize",
        input_transform: InputTransform | None = None,
    ) -> None:
        data = {"train_X": train_X, "train_Y": train_Y} | ({} if train_Yvar is None else {"train_Yvar": train_Yvar})
        _check(data, input_transform)
        data = {name: t if t.is_floating_point() else t.to(common_dtype(*data.values())) for name, t in data.items()}
        train_X = data["train_X"]
        outputs = train_Y.shape[-1]
        outcomes: Any = Standardize(outputs) if outcome_transform == "standardize" else outcome_transform
        for transform in (input_transform, outcomes):
            if transform is not None:
                transform.to(train_X).train()
        layout = Layout((), outputs, in_batch=outputs > 1, output_dims=int(outputs > 1))
        with torch.inference_mode(False):  # gradients will pass through the parameters and the transforms' scales
            model = self._build(*_transformed(input_transform, outcomes, *data.values())).to(train_X)
        super().__init__(model, layout, None, input_transform, outcomes)
        for name, tensor in data.items():
            self.register_buffer(name, tensor.detach().clone(), persistent=False)
        self.training = True  # like BoTorch's models, until it is fitted or predicts

    def _build(self, x: Tensor, y: Tensor, noise: Tensor | None) -> ExactGP:
        """The model of ``y [n]``, or of ``y [outputs, n]``."""
        raise NotImplementedError

    def fit(self, **options: Any) -> Any:
        """Fit the hyperparameters in place, and return a report."""
        raise NotImplementedError

    def _data(self) -> tuple[Tensor, Tensor, Tensor | None]:
        inputs, outcomes = [self._modules.get(name) for name in ("input_transform", "outcome_transform")]
        return _transformed(inputs, outcomes, self.train_X, self.train_Y, self._buffers.get("train_Yvar"))

    def _untransformed_inputs(self) -> Tensor:
        return self.train_X

    def _with_fantasies(self, X: Tensor, Y: Tensor, noise: Tensor | None) -> Self:
        """Plain observations give a standalone surrogate. A batch of fantasies, or their gradients, need a view."""
        view = super()._with_fantasies(X, Y, noise)
        new: Any = view.fantasies
        plain = new.targets.dim() == 2 + self._layout.in_batch >= new.inputs.dim()
        if plain and not any(t.requires_grad for t in (X, Y, noise, new.inputs, new.targets) if t is not None):
            return view if view._why_not_absorbable() else view._make_standalone()
        return view

    def subset_output(self, idcs: list[int]) -> Self:
        view = super().subset_output(idcs)
        return view._make_standalone() if view.fantasies is None else view

    def _make_standalone(self) -> Self:
        """Stop sharing the model and the transforms, and make any further observations training data."""
        new, model = self.fantasies, self._conditioned_model()
        if new is not None:
            count = len(self.train_X)
            rows = {"train_X": new.points.detach().flatten(0, -2)}
            y = self._layout.by_point(model.train_targets)[count:]
            noise = self._layout.by_point(model.likelihood.noise)[count:] if "train_Yvar" in self._buffers else None
            if hasattr(self, "outcome_transform"):
                y, noise = self.outcome_transform.untransform(y, noise, X=rows["train_X"])
            for name, tensor in (rows | {"train_Y": y} | ({} if noise is None else {"train_Yvar": noise})).items():
                setattr(self, name, torch.cat([getattr(self, name), tensor]))
        for name in {"input_transform", "outcome_transform"} & self._modules.keys():
            setattr(self, name, copy.deepcopy(self._modules[name]))
        self.model, self.fantasies = copy.deepcopy(model) if new is None else model, None
        return self

    def _prepare_fit(self) -> None:
        if self.eval().fantasies is not None:
            self._make_standalone()

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False) -> Any:
        """Load the hyperparameters, and put the data through the transforms that they were fitted under."""
        result = super().load_state_dict(state_dict, strict, assign)
        x, y, noise = self.eval()._data()
        self.model.set_train_data(x, y, strict=False)
        if noise is not None:
            self.model.likelihood.noise = noise
        return result

    @classmethod
    def construct_inputs(cls, training_data: SupervisedDataset, **search_space: Any) -> dict[str, Any]:
        """The constructor's keywords for a data set, as Ax asks for them."""
        if "ax" in sys.modules:  # it is about to fit this model, and must know how
            import_module("covary.botorch.ax")
        # Categories reach the model as numbers. The other things that Ax may describe need another kernel.
        if unknown := sorted(search_space.keys() - {"categorical_features"}):
            raise TypeError(f"{cls.__name__} does not support {', '.join(unknown)}.")
        return super().construct_inputs(training_data)


def _check(data: dict[str, Tensor], input_transform: InputTransform | None) -> None:
    x, y, *noise = data.values()
    if x.dim() != 2 or y.dim() != 2 or not 0 < len(x) == len(y) or any(v.shape != y.shape for v in noise):
        shapes = ", ".join(f"{name} is {list(tensor.shape)}" for name, tensor in data.items())
        raise ShapeError(f"Expected inputs [n, d] and outcomes [n, outputs], with n at least 1, but {shapes}.")
    require_finite(data, DROP_FAILED)
    if input_transform is not None and any(p.requires_grad for p in input_transform.parameters()):
        raise ValueError(
            f"{type(input_transform).__name__} has parameters, which a surrogate would not fit.\n"
            "Apply it in the forward of a model of your own, and pass that to as_model."
        )


def _transformed(
    inputs: Any, outcomes: Any, x: Tensor, y: Tensor, noise: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor | None]:
    """The data as a model takes it. Transforms in training mode learn their scales from it."""
    with torch.no_grad():
        if inputs is not None:
            x = inputs(x) if inputs.training else inputs.preprocess_transform(x)
        if outcomes is not None:
            y, noise = outcomes(y, noise, X=x)
    require_finite({"The transformed train_Y": y}, "The outcome transform is not defined at those outcomes.")
    return x.detach().clone(), y.detach().mT.squeeze(0).clone(), None if noise is None else noise.mT.squeeze(0).clone()


class StandardSurrogate(Surrogate):
    r"""The model of BoTorch's ``SingleTaskGP``: an RBF kernel whose lengthscales' prior grows with the dimension.

    $$\log \ell_j \sim N(\sqrt2 + \tfrac12 \log d, 3), \qquad \log \sigma^2 \sim N(-4, 1)$$

    The mean is constant and the outputscale is 1. Several outputs are independent.

    Args:
        train_X: ``[n, d]``, in the unit cube once transformed.
        train_Y: ``[n, outputs]``.
        train_Yvar: The outcomes' noise variances, in the same shape. By default the noise is learned.
        outcome_transform: By default, the outcomes are standardized.
        input_transform: One without parameters to learn, such as ``Normalize``.

    Examples:
        >>> x = torch.linspace(0, 1, 10, dtype=torch.float64).unsqueeze(-1)
        >>> surrogate = StandardSurrogate(x, 5 + (6 * x).sin())
        >>> surrogate.fit().converged
        True
        >>> round(surrogate.posterior(x.new_tensor([[0.26]])).mean.item(), 1)
        6.0
    """

    def _build(self, x: Tensor, y: Tensor, noise: Tensor | None) -> ExactGP:
        return StandardGP(x, y, noise)

    def fit(self, **options: Any) -> FitReport:
        """Maximize the posterior of the hyperparameters, with the options and the report of `covary.fit`."""
        self._prepare_fit()
        return fit(self.model, **{"progress": False, "distributed": False, **options})


class SaasSurrogate(Surrogate):
    """A `covary.models.SaasGP`, for many dimensions of which few matter. It is fitted by NUTS.

    Args:
        train_X: ``[n, d]``, in the unit cube once transformed.
        train_Y: ``[n, 1]``.
        train_Yvar: The outcomes' noise variances ``[n, 1]``. By default the noise is learned.
        outcome_transform: By default, the outcomes are standardized.
        input_transform: One without parameters to learn, such as ``Normalize``.
    """

    def _build(self, x: Tensor, y: Tensor, noise: Tensor | None) -> ExactGP:
        if y.dim() > 1:
            raise ShapeError(f"A SaasSurrogate has one output, not {len(y)}. Put one for each in a ModelListGP.")
        return SaasGP(x, y, noise)

    def fit(self, **options: Any) -> Any:
        """Sample the hyperparameters, with the options and the report of `covary.sample_hyperparameters`."""
        self._prepare_fit()
        model = self._build(*self._data()).to(self.train_X) if self._sampled else self.model
        report = sample_hyperparameters(model, **{"progress": False, **options})
        self.model = model  # only now, so that an error or Ctrl-C leaves the earlier draws
        return report

    @property
    def median_lengthscale(self) -> Tensor:
        """``[d]``, over the draws. The inputs with the shortest matter most."""
        return self.model.median_lengthscale
