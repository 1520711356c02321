"""Matrix products by panels of columns, which skip the zeros of a triangle and the mirror image of a symmetric result.

None of them is differentiable. A triangular operand must hold its zeros.
"""

import itertools
from collections.abc import Callable

from torch import Tensor

from covary._runtime import sizes
from covary._runtime.tensors import broadcast_shapes, exact_product
from covary._runtime.workspace import pooled_empty

_ALL = slice(None)


def _panels(matrix: Tensor) -> list[slice]:
    width = sizes.block_side(sizes.PRODUCT_PANEL, matrix.device)
    return [slice(start, start + width) for start in range(0, matrix.shape[-1], width)]


def _product(
    left: Tensor, right: Tensor, spans: Callable[[slice], tuple[slice, slice]], out: Tensor | None = None, beta: int = 0
) -> Tensor:
    """``beta out + left @ right``. For some columns, ``spans`` gives the rows to fill and the terms that count."""
    size, panels = right.shape[-1], _panels(right)
    if len(panels) <= 1 and out is None:
        return exact_product(left, right)  # like the panels below, it keeps its dtype under autocast
    batch = broadcast_shapes(left.shape[:-2], right.shape[:-2])
    out = pooled_empty(left, (*batch, left.shape[-2], size)) if out is None else out
    if batch and not out.is_cpu:  # a launch for each member would cost a GPU more than the copy does
        for columns in panels:
            rows, terms = spans(columns)
            part, place = exact_product(left[..., rows, terms], right[..., terms, columns]), out[..., rows, columns]
            place.add_(part) if beta else place.copy_(part)
        return out
    # One member at a time, because only a plain product writes into a slice without a copy.
    sides = left.expand(*batch, -1, -1), right.expand(*batch, -1, -1), out
    for member in itertools.product(*map(range, batch)):
        first, second, result = (side[member] for side in sides)
        for columns in panels:
            rows, terms = spans(columns)
            result[rows, columns].addmm_(first[rows, terms], second[terms, columns], beta=beta)
    return out


def _onwards(columns: slice) -> slice:
    return slice(columns.start, None)


def with_lower(rows: Tensor, lower: Tensor) -> Tensor:
    """``rows @ lower``."""
    return _product(rows, lower, lambda columns: (_ALL, _onwards(columns)))


def with_upper(rows: Tensor, upper: Tensor, out: Tensor | None = None) -> Tensor:
    """``rows @ upper``."""
    return _product(rows, upper, lambda columns: (_ALL, slice(columns.stop)), out)


def lower_half(left: Tensor, right: Tensor, onto: Tensor | None = None) -> Tensor:
    """The lower triangle of ``left @ right``, added ``onto`` a matrix if given. The rest is arbitrary."""
    return _product(left, right, lambda columns: (_onwards(columns), _ALL), onto, int(onto is not None))


def lower_half_with_lower(left: Tensor, lower: Tensor) -> Tensor:
    """`lower_half` of ``left @ lower``."""
    return _product(left, lower, lambda columns: (_onwards(columns), _onwards(columns)))


def squared(lower: Tensor) -> Tensor:
    """``lower @ lower^T``, with both triangles filled."""
    return mirrored_(_product(lower, lower.mT, lambda columns: (_onwards(columns), slice(columns.stop))))


def mirrored_(matrix: Tensor) -> Tensor:
    """Fill in the upper triangle of a symmetric `lower_half`, whose diagonal blocks are complete already."""
    for span in _panels(matrix)[1:]:
        matrix[..., : span.start, span] = matrix[..., span, : span.start].mT
    return matrix


def through_whitening(moment: Tensor, inverse: Tensor) -> Tensor:
    """The gradient in ``L L^T`` of a function of ``A = C L^-T``, from ``L^-1`` and the `lower_half` of ``dA^T A``.

    That is ``-L^-T M L^-1 / 2`` for the mirrored moment M (Murray 2016), which is overwritten.
    """
    for span in _panels(moment):
        square = moment[..., span, span].tril_()
        square.add_(square.tril(-1).mT)
    inner = lower_half_with_lower(mirrored_(moment), inverse)
    # These panels read only what the last ones filled.
    upper = _product(inner.mT, inverse, lambda columns: (slice(columns.stop), _onwards(columns)))
    return mirrored_(upper.mT).mT.mul_(-0.5)
