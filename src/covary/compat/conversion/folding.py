"""From a BoTorch model to one of `folded`. Its transforms become constants."""

import copy
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from covary._runtime.copying.copier import Copier
from covary._runtime.copying.origins import derives_from, package_of
from covary.compat.conversion.folded import (
    Affine,
    ScaledGP,
    ScaledLikelihood,
    ScaledList,
    ScaledMultitaskGP,
    Table,
    _Tasks,
    by_point,
)
from covary.compat.conversion.rebinding import is_botorch_mixin
from covary.compat.conversion.twins import Translator
from covary.models import draws

_ENSEMBLES = ("FullyBayesianSingleTaskGP", "SaasFullyBayesianMultiTaskGP", "EnsembleMapSaasSingleTaskGP")
_KINDS = ("SingleTaskGP", "MultiTaskGP", "ModelListGP", *_ENSEMBLES)
_AFFINE = ("AffineInputTransform", "Normalize", "InputStandardize")


def is_foldable(model: Any) -> bool:
    """Whether it is one of the known models, or a subclass that only builds it differently."""
    known = next((k for k in type(model).__mro__ if package_of(k) == "botorch" and k.__name__ in _KINDS), None)
    methods = ("forward", "posterior", "__call__")
    return known is not None and all(getattr(type(model), name) is getattr(known, name) for name in methods)


def _name(part: Any) -> str | None:
    """The class's name, unless it is a user's own, which may do anything."""
    return type(part).__name__ if package_of(part) in ("botorch", "gpytorch") else None


class _Numbering(NamedTuple):
    """The column that holds the tasks, and ``0, 1, ...`` up to the largest of their numbers."""

    column: int
    numbers: Tensor

    @classmethod
    def of(cls, source: Any, like: Tensor) -> Self:
        count = source.num_tasks if source._task_mapper is None else len(source._task_mapper)
        return cls(source._task_feature, torch.arange(count).to(like))

    def averages(self, values: Tensor, x: Tensor) -> Table:
        """Each task's average of ``values [..., n, m]`` at the points ``x``, or everyone's for a task without data."""
        own = (x[..., self.column].unsqueeze(-2) == self.numbers.unsqueeze(-1)).to(values)
        counts = own.sum(-1, keepdim=True)
        averages = torch.where(counts > 0, own @ values / counts.clamp_min(1), values.mean(-2, keepdim=True))
        return Table(averages, self.column)


class Folder(Translator):
    """A `Translator` that knows BoTorch's models too."""

    def module(self, value: Any) -> torch.nn.Module:
        if is_foldable(value):
            result = self.listed(value) if derives_from(value, "botorch", "ModelListGP") else self.folded(value)
            self.memo[id(value.likelihood)] = value.likelihood, result.likelihood
            result.training, result.likelihood.training = value.training, value.likelihood.training
            return result
        if derives_from(value, "botorch", "Model"):
            own = [k for k in type(value).__mro__ if package_of(k) == "botorch" and not is_botorch_mixin(k)]
            if own or hasattr(value, "input_transform") or hasattr(value, "outcome_transform"):
                raise self.refusal(
                    value,
                    f"of BoTorch's models, only {', '.join(_KINDS)} convert, with their own forward and posterior.\n"
                    "Write it as a GPyTorch or covary ExactGP, with any transforms inside its forward.",
                )
        return super().module(value)

    def listed(self, source: Any) -> Any:
        models = [self(model) for model in source.models]
        if not all(isinstance(model, ScaledGP) for model in models):
            raise self.refusal(source, "its members must be SingleTaskGP or MultiTaskGP models. Convert them apart.")
        return ScaledList(*models)

    def folded(self, source: Any) -> Any:
        if source.covar_module is None:
            raise self.refusal(source, "it has not been fitted, or train() has since dropped its draws. Fit it first.")
        settled = Copier()(source).eval()  # where it keeps its inputs, and what it has learned, depends on the mode
        multitask = derives_from(source, "botorch", "MultiTaskGP")
        outputs = 1 if multitask else source.num_outputs
        x = getattr(settled, "_original_train_inputs", None)
        x = (settled.train_inputs[0] if x is None else x).detach()
        x = (x.select(-3, 0) if outputs > 1 else x).clone()

        offset, scale = self.outcome(source, settled, x, outputs)
        y = offset(x) + scale(x) * by_point(source.train_targets.detach(), outputs)
        ensemble = derives_from(source, "botorch", *_ENSEMBLES)
        if ensemble and x.dim() > 2:  # one kind repeats its data for each member
            x, y = x[0], y[0]
        tasks = _Numbering.of(source, x) if multitask else None
        likelihood = self.noise(source.likelihood, x, scale, tasks)
        transforms = self.inputs(getattr(source, "input_transform", None), getattr(settled, "input_transform", None), x)
        parts = self(source.mean_module), self(source.covar_module), torch.nn.Sequential(*transforms)
        kind = ScaledMultitaskGP if multitask else ScaledGP
        model: Any = kind(x, y.contiguous() if outputs > 1 else y.squeeze(-1), likelihood, parts, offset, scale)
        if tasks is not None:
            positions = tasks.numbers if source._task_mapper is None else source._task_mapper.to(x)
            model.index = Table(positions[:, None], tasks.column)
            model.tasks = _Tasks(x.new_tensor(source._output_tasks), tasks.column, x.shape[-1] - 1)
            likelihood.tasks = copy.deepcopy(model.tasks)
        if ensemble:
            draws.adopt(model)
        return model

    def noise(self, source: Any, x: Tensor, scale: Table, tasks: _Numbering | None) -> ScaledLikelihood:
        scale = copy.deepcopy(scale)  # torch.export fails on a module that is registered twice
        if _name(source) == "GaussianLikelihood":
            return ScaledLikelihood(self(source.noise_covar), scale, None, None)
        if _name(source) == "HadamardGaussianLikelihood" and tasks is not None:
            # BoTorch looks the noise up by a task's number, not its position, and a number past the last has none.
            weights = tasks.numbers.unsqueeze(-1) == torch.arange(source.num_tasks, device=x.device)
            return ScaledLikelihood(self(source.noise_covar), scale, Table(weights.to(x), tasks.column), None)
        if _name(source) == "FixedNoiseGaussianLikelihood" and source.second_noise_covar is None:
            known = by_point(source.noise_covar.noise.detach(), scale.entries.shape[-1])
            usual = Table(known.mean(-2, keepdim=True)) if tasks is None else tasks.averages(known, x)
            return ScaledLikelihood(None, scale, usual, scale(x).square() * known)
        raise self.refusal(source, "a BoTorch model converts with noise that is either learned or known, and no other.")

    def inputs(self, source: Any, settled: Any, x: Tensor) -> list[torch.nn.Module]:
        if source is None:
            return []
        if _name(source) == "ChainedInputTransform":
            return [part for key in source for part in self.inputs(source[key], settled[key], x)]
        if _name(source) not in _AFFINE or not (source.transform_on_train and source.transform_on_eval):
            raise self.refusal(
                source,
                f"only {', '.join(_AFFINE)} and chains of them fold in, if they apply in both modes.\n"
                "Transform the inputs yourself, and build the model without this transform.",
            )
        given = (settled.offset.detach().to(x), settled.coefficient.detach().to(x))
        shift, factor = (-given[0] / given[1], 1 / given[1]) if settled.reverse else given
        offset = x.new_zeros(*torch.broadcast_shapes(shift.shape[:-2], factor.shape[:-2]), 1, x.shape[-1])
        scale, columns = torch.ones_like(offset), getattr(settled, "indices", slice(None))
        offset[..., columns], scale[..., columns] = shift, factor
        return [Affine(offset, scale)]

    def outcome(self, source: Any, settled: Any, x: Tensor, outputs: int) -> tuple[Table, Table]:
        """The offset and the scale, read off what the transform makes of a mean of 0 and a variance of 1."""
        transform = getattr(settled, "outcome_transform", None)
        zeros = x.new_zeros(*x.shape[:-2], 1, outputs)
        if transform is None:
            return Table(zeros), Table(zeros + 1)
        if _name(transform) == "StratifiedStandardize":
            column, strata = transform._stratification_idx, transform.strata_mapping
            rows = torch.arange(len(transform.means) if strata is None else len(strata), device=x.device)
            rows = rows if strata is None else strata.nan_to_num(0).long()
            valid = torch.ones_like(rows, dtype=torch.bool) if strata is None else strata.isfinite()
            offset, scale = (
                table[..., rows, :].to(x).masked_fill(~valid[:, None], torch.nan)
                for table in (transform.means, transform.stdvs)
            )
            return Table(offset, column), Table(scale, column)
        whole = source.outcome_transform
        for part in whole.values() if _name(whole) == "ChainedOutcomeTransform" else [whole]:
            if _name(part) != "Standardize":
                raise self.refusal(
                    part,
                    "only Standardize and StratifiedStandardize fold in, since a GP's prediction is normal.\n"
                    "Transform the targets yourself, and build the model without this transform.",
                )
        offset, variance = transform.untransform(zeros, zeros + 1)
        return Table(offset), Table(variance.sqrt())
