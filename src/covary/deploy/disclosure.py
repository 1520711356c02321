"""Saying which training data an exported file still holds."""

from collections.abc import Sequence

import torch
from torch import Tensor

from covary._runtime.binding import module_tensors
from covary.deploy.pipeline import Pipeline
from covary.deploy.reads import operands_of
from covary.deploy.trimming import TrainingData
from covary.kernels import InducingPointKernel
from covary.models.serving import serving
from covary.variational import GridInterpolationVariationalStrategy, _VariationalStrategy

_FEW_ENTRIES = 8


def training_data_in(
    pipeline: Pipeline, data: Sequence[TrainingData], original: torch.nn.Module, points: Sequence[Tensor]
) -> str:
    """What a file holds of the training data, in words. Empty if nothing.

    Args:
        pipeline: The trimmed pipeline that is written to the file.
        data: What `trim` returned.
        original: The user's model.
        points: Test inputs, at which one prediction is watched.
    """

    def operands(ignored: Sequence[Tensor]) -> list[Tensor]:
        found = operands_of(lambda *inputs: pipeline.moments(inputs), points, ignored)
        return [tensor for tensor in found if not tensor.is_sparse and not tensor.requires_grad]

    # Rows among the inducing points are reported below, in words of their own.
    stored = [tensor for _, posterior in pipeline.posteriors() for tensor in module_tensors(posterior)]
    stored += [module.inducing_points for module in _with_inducing_points(pipeline)]
    found, modules = [], set(pipeline.modules())
    for gp, inputs, targets in data:
        count, posterior = inputs[0].shape[-2], serving(gp).posterior
        if gp not in modules or posterior is None:  # a noise model whose likelihood is not served
            continue
        if posterior.conditional.traits.needs_points:
            found.append(f"the inputs or features of {count:,} rows, and weights that give their targets away")
            continue
        large = [t for t in operands([]) if t.numel() >= count and not isinstance(t, torch.nn.Parameter)]
        if any(_rows_among(x.flatten()[:_FEW_ENTRIES], t).any() for t in large for x in (*inputs, targets)):
            read = count
        else:
            tables, own = [*(x.flatten(0, -2) for x in inputs), targets.reshape(-1, 1)], operands(stored)
            read = min(count, max(_count_copied_rows(table, own) for table in tables))
        if read:
            found.append(f"data of {read:,} row{'s' * (read > 1)} that the model's own code reads")
    rows = [x for _, inputs, _ in data for x in inputs]
    for module in _with_inducing_points(original):
        inducing = module.inducing_points
        if any(_rows_among(inducing.detach().cpu(), x).any() for x in rows):
            found.append("inducing points that are training rows")
        elif not (inducing.requires_grad or isinstance(module, GridInterpolationVariationalStrategy)):
            found.append("inducing points that were not learned, which are training rows if they began as such")
    return "; ".join(dict.fromkeys(found))


def _with_inducing_points(root: torch.nn.Module) -> list[InducingPointKernel | _VariationalStrategy]:
    kinds = InducingPointKernel, _VariationalStrategy
    return [module for module in root.modules() if isinstance(module, kinds) and hasattr(module, "inducing_points")]


def _rows_among(rows: Tensor, tensor: Tensor) -> Tensor:
    """For each row of ``[..., d]``, whether all its entries occur in the tensor."""
    return torch.isin(rows.double().contiguous(), tensor.double().flatten()).all(-1)


def _count_copied_rows(table: Tensor, operands: Sequence[Tensor]) -> int:
    """How many distinct rows of ``table [n, d]`` occur among the operands, where chance cannot explain that."""
    rows, width = table.double().unique(dim=0), table.shape[-1]
    # Any code may hold numbers such as 0, 1, 0.5 or 0.1, so a row of those counts only if it is stored as a row.
    is_round = ((rows.abs() <= 16) & ((10 * rows - (10 * rows).round()).abs() < 1e-5)).all(-1)
    is_constant = (rows == rows[:, :1]).all(-1)
    copied = torch.zeros_like(is_round)
    for tensor in operands:
        matches = _rows_among(rows, tensor)
        if width == 1 and _FEW_ENTRIES * matches.sum() < tensor.numel():  # float32 numbers do coincide among many
            continue
        copied |= matches & ~is_round
        if tensor.shape[-1:] == (width,):
            for i in (matches & is_round & ~is_constant).nonzero().flatten().tolist():
                copied[i] |= (tensor == rows[i]).all(-1).any()
    return int(copied.sum())
