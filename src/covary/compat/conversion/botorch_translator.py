"""Converting a BoTorch model to one of `scaled_models`. Its input and outcome transforms become constants."""

import copy
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from covary._runtime.copying.copier import Copier
from covary._runtime.copying.origins import derives_from, package_of
from covary.compat.conversion.rebinding import is_botorch_mixin
from covary.compat.conversion.scaled_models import (
    Affine,
    OutputTasks,
    ScaledGP,
    ScaledLikelihood,
    ScaledList,
    ScaledMultitaskGP,
    TaskTable,
    outputs_last,
)
from covary.compat.conversion.translator import Translator
from covary.models import draws

_ENSEMBLES = ("FullyBayesianSingleTaskGP", "SaasFullyBayesianMultiTaskGP", "EnsembleMapSaasSingleTaskGP")
_KINDS = ("SingleTaskGP", "MultiTaskGP", "ModelListGP", *_ENSEMBLES)
_AFFINE = ("AffineInputTransform", "Normalize", "InputStandardize")


def is_supported_botorch_model(model: Any) -> bool:
    """Whether it is one of the known BoTorch models, or a subclass that overrides none of their predicting methods."""
    known = next((k for k in type(model).__mro__ if package_of(k) == "botorch" and k.__name__ in _KINDS), None)
    methods = ("forward", "posterior", "__call__")
    return known is not None and all(getattr(type(model), name) is getattr(known, name) for name in methods)


def _name(part: Any) -> str | None:
    """The class's name, unless it is a user's own, which may do anything."""
    return type(part).__name__ if package_of(part) in ("botorch", "gpytorch", "covary") else None


class _TaskColumn(NamedTuple):
    """The input column that holds the tasks, and the task numbers ``0, 1, ...`` up to the largest."""

    column: int
    numbers: Tensor

    @classmethod
    def of(cls, source: Any, like: Tensor) -> Self:
        count = source.num_tasks if source._task_mapper is None else len(source._task_mapper)
        return cls(source._task_feature, torch.arange(count).to(like))

    def averages(self, values: Tensor, x: Tensor) -> TaskTable:
        """Each task's average of ``values [..., n, m]`` at the points ``x``, or everyone's for a task without data."""
        own = (x[..., self.column].unsqueeze(-2) == self.numbers.unsqueeze(-1)).to(values)
        counts = own.sum(-1, keepdim=True)
        averages = torch.where(counts > 0, own @ values / counts.clamp_min(1), values.mean(-2, keepdim=True))
        return TaskTable(averages, self.column)


class BoTorchTranslator(Translator):
    """A `Translator` that knows BoTorch's models too."""

    def module(self, value: Any) -> torch.nn.Module:
        if is_supported_botorch_model(value):
            result = (
                self.model_list(value) if derives_from(value, "botorch", "ModelListGP") else self.single_model(value)
            )
            self.memo[id(value.likelihood)] = value.likelihood, result.likelihood
            result.training, result.likelihood.training = value.training, value.likelihood.training
            return result
        if derives_from(value, "botorch", "Model"):
            own = [k for k in type(value).__mro__ if package_of(k) == "botorch" and not is_botorch_mixin(k)]
            if own or hasattr(value, "input_transform") or hasattr(value, "outcome_transform"):
                raise self.conversion_error(
                    value,
                    f"of BoTorch's models, only {', '.join(_KINDS)} convert, with their own forward and posterior.\n"
                    "Write it as a GPyTorch or covary ExactGP, with any transforms inside its forward.",
                )
        return super().module(value)

    def model_list(self, source: Any) -> Any:
        """The twin of a ``ModelListGP``."""
        models = [self(model) for model in source.models]
        if not all(isinstance(model, ScaledGP) for model in models):
            raise self.conversion_error(
                source, "its members must be SingleTaskGP or MultiTaskGP models. Convert them apart."
            )
        return ScaledList(*models)

    def single_model(self, source: Any) -> Any:
        """The twin of any other supported model, with its training data back in the original units."""
        if source.covar_module is None:
            raise self.conversion_error(
                source, "it has not been fitted, or train() has since dropped its draws. Fit it first."
            )
        in_eval = Copier()(source).eval()  # where it keeps its inputs, and what it has learned, depends on the mode
        multitask = derives_from(source, "botorch", "MultiTaskGP")
        outputs = 1 if multitask else source.num_outputs
        x = getattr(in_eval, "_original_train_inputs", None)
        x = (in_eval.train_inputs[0] if x is None else x).detach()
        x = (x.select(-3, 0) if outputs > 1 else x).clone()

        offset, scale = self.outcome(source, in_eval, x, outputs)
        y = offset(x) + scale(x) * outputs_last(source.train_targets.detach(), outputs)
        ensemble = derives_from(source, "botorch", *_ENSEMBLES)
        if ensemble and x.dim() > 2:  # one kind repeats its data for each member
            x, y = x[0], y[0]
        tasks = _TaskColumn.of(source, x) if multitask else None
        likelihood = self.noise(source.likelihood, x, scale, tasks)
        transforms = self.inputs(getattr(source, "input_transform", None), getattr(in_eval, "input_transform", None), x)
        parts = self(source.mean_module), self(source.covar_module), torch.nn.Sequential(*transforms)
        kind = ScaledMultitaskGP if multitask else ScaledGP
        model: Any = kind(x, y.contiguous() if outputs > 1 else y.squeeze(-1), likelihood, parts, offset, scale)
        if tasks is not None:
            positions = tasks.numbers if source._task_mapper is None else source._task_mapper.to(x)
            model.index = TaskTable(positions[:, None], tasks.column)
            model.tasks = OutputTasks(x.new_tensor(source._output_tasks), tasks.column, x.shape[-1] - 1)
            likelihood.tasks = copy.deepcopy(model.tasks)
        if ensemble:
            draws.adopt(model)
        return model

    def noise(self, source: Any, x: Tensor, scale: TaskTable, tasks: _TaskColumn | None) -> ScaledLikelihood:
        """The twin of the likelihood ``source``, for training inputs ``x`` and the outcome transform's ``scale``."""
        scale = copy.deepcopy(scale)  # torch.export fails on a module that is registered twice
        if _name(source) == "GaussianLikelihood":
            return ScaledLikelihood(self(source.noise_covar), scale, None, None)
        if _name(source) == "HadamardGaussianLikelihood" and tasks is not None:
            # BoTorch looks the noise up by a task's number, not its position, and a number past the last has none.
            weights = tasks.numbers.unsqueeze(-1) == torch.arange(source.num_tasks, device=x.device)
            return ScaledLikelihood(self(source.noise_covar), scale, TaskTable(weights.to(x), tasks.column), None)
        if _name(source) == "FixedNoiseGaussianLikelihood" and source.second_noise_covar is None:
            known = outputs_last(source.noise_covar.noise.detach(), scale.entries.shape[-1])
            usual = TaskTable(known.mean(-2, keepdim=True)) if tasks is None else tasks.averages(known, x)
            return ScaledLikelihood(None, scale, usual, scale(x).square() * known)
        raise self.conversion_error(
            source, "a BoTorch model converts with noise that is either learned or known, and no other."
        )

    def inputs(self, source: Any, in_eval: Any, x: Tensor) -> list[torch.nn.Module]:
        """The affine maps that equal the input transform ``source``. ``in_eval`` is its copy in eval mode."""
        if source is None:
            return []
        if _name(source) == "ChainedInputTransform":
            return [part for key in source for part in self.inputs(source[key], in_eval[key], x)]
        if _name(source) not in _AFFINE or not (source.transform_on_train and source.transform_on_eval):
            raise self.conversion_error(
                source,
                f"only {', '.join(_AFFINE)} and chains of them fold in, if they apply in both modes.\n"
                "Transform the inputs yourself, and build the model without this transform.",
            )
        given = (in_eval.offset.detach().to(x), in_eval.coefficient.detach().to(x))
        shift, factor = (-given[0] / given[1], 1 / given[1]) if in_eval.reverse else given
        offset = x.new_zeros(*torch.broadcast_shapes(shift.shape[:-2], factor.shape[:-2]), 1, x.shape[-1])
        scale, columns = torch.ones_like(offset), getattr(in_eval, "indices", slice(None))
        offset[..., columns], scale[..., columns] = shift, factor
        return [Affine(offset, scale)]

    def outcome(self, source: Any, in_eval: Any, x: Tensor, outputs: int) -> tuple[TaskTable, TaskTable]:
        """The outcome transform's offset and scale, found by untransforming a mean of 0 and a variance of 1."""
        transform = getattr(in_eval, "outcome_transform", None)
        zeros = x.new_zeros(*x.shape[:-2], 1, outputs)
        if transform is None:
            return TaskTable(zeros), TaskTable(zeros + 1)
        if _name(transform) == "StratifiedStandardize":
            column, strata = transform._stratification_idx, transform.strata_mapping
            rows = torch.arange(len(transform.means) if strata is None else len(strata), device=x.device)
            rows = rows if strata is None else strata.nan_to_num(0).long()
            valid = torch.ones_like(rows, dtype=torch.bool) if strata is None else strata.isfinite()
            offset, scale = (
                table[..., rows, :].to(x).masked_fill(~valid[:, None], torch.nan)
                for table in (transform.means, transform.stdvs)
            )
            return TaskTable(offset, column), TaskTable(scale, column)
        whole = source.outcome_transform
        for part in whole.values() if _name(whole) == "ChainedOutcomeTransform" else [whole]:
            if _name(part) != "Standardize":
                raise self.conversion_error(
                    part,
                    "only Standardize and StratifiedStandardize fold in, since a GP's prediction is normal.\n"
                    "Transform the targets yourself, and build the model without this transform.",
                )
        offset, variance = transform.untransform(zeros, zeros + 1)
        return TaskTable(offset), TaskTable(variance.sqrt())
