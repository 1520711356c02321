"""The layers that ONNX Runtime lacks in float64, and the operators that the exporter lacks, from simpler ones.

Each takes the arguments of torch's operator of the same name. Only the batch dimension has a free size.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial, reduce
from itertools import product
from operator import add
from typing import Any

import numpy as np

from covary.deploy.formats.onnx_elementary import leaky_relu
from covary.deploy.formats.onnx_terms import Term, constant

Sizes = Sequence[int]


def _shape(x: Term) -> list[Any]:
    return list(x.value.shape)


def _per_axis(sizes: Sizes, count: int) -> np.ndarray:
    return np.broadcast_to(sizes, count)


def _by_channel(weight: Term, x: Term) -> Term:
    """``[channels]``, shaped to broadcast against ``x [batch, channels, ...]``."""
    return x.apply("Reshape", weight, [-1, *[1] * (len(_shape(x)) - 2)])


def _windows(x: Term, kernel: np.ndarray, stride: Any, before: Any, after: Any, dilation: Any) -> list[Term]:
    """For each position in the kernel, the entries of the zero-padded ``x`` that it meets."""
    lead = len(_shape(x)) - len(kernel)
    padded = x.apply("Pad", x, [*[0] * lead, *before.tolist(), *[0] * lead, *after.tolist()])
    span = np.array(_shape(x)[lead:]) + before + after - dilation * (kernel - 1)
    starts = (dilation * np.array(offset) for offset in product(*map(range, kernel)))
    axes = list(range(lead, lead + len(kernel)))
    return [x.apply("Slice", padded, at.tolist(), (at + span).tolist(), axes, stride.tolist()) for at in starts]


def convolution(
    x: Term,
    weight: Term,
    bias: Term | None = None,
    stride: Sizes = (1,),
    padding: Sizes | str = (0,),
    dilation: Sizes = (1,),
    groups: int = 1,
) -> Term:
    outputs, inputs, *kernel = _shape(weight)
    step, gap = (_per_axis(sizes, len(kernel)) for sizes in (stride, dilation))
    reach = gap * (np.array(kernel) - 1)
    pad = reach * (padding == "same") if isinstance(padding, str) else 2 * _per_axis(padding, len(kernel))
    sizes = ((_shape(x)[2:] + pad - reach - 1) // step + 1).tolist()
    parts = _windows(x, np.array(kernel), step, pad // 2, pad - pad // 2, gap)
    windows = (x.apply("Unsqueeze", each, [2]) for each in parts)
    depth = inputs * math.prod(kernel)
    columns = x.apply("Reshape", x.apply("Concat", *windows, axis=2), [-1, groups, depth, math.prod(sizes)])
    result = x.apply("MatMul", x.apply("Reshape", weight, [groups, -1, depth]), columns)
    result = x.apply("Reshape", result, [-1, outputs, *sizes])
    return result if bias is None else result + _by_channel(bias, x)


def average_pool(
    count: int,
    x: Term,
    kernel_size: Sizes,
    stride: Sizes = (),
    padding: Sizes = (0,),
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Term:
    kernel, step, pad = (_per_axis(sizes, count) for sizes in (kernel_size, stride or kernel_size, padding))
    sizes = np.array(_shape(x)[-count:])
    last = (sizes + 2 * pad - kernel + ceil_mode * (step - 1)) // step * step
    last = np.where(last >= sizes + pad, last - step, last)  # no window starts in the padding at the end
    total = reduce(add, _windows(x, kernel, step, pad, np.maximum(last + kernel - sizes - pad, 0), 1))
    starts = [np.arange(0, end + 1, each) - margin for end, each, margin in zip(last, step, pad, strict=True)]
    counted = (
        np.minimum(start + width, size + margin) - np.maximum(start, -margin)
        for start, width, size, margin in zip(starts, kernel, sizes, pad * count_include_pad, strict=True)
    )
    return total / (divisor_override or constant(reduce(np.multiply.outer, counted).astype(float), x.dtype))


def group_norm(
    x: Term, num_groups: int, weight: Term | None = None, bias: Term | None = None, eps: float = 1e-5, *_: bool
) -> Term:
    sizes = _shape(x)[1:]
    groups = x.apply("Reshape", x, [-1, num_groups, math.prod(sizes) // num_groups])
    centered = groups - x.apply("ReduceMean", groups, [2])
    result = centered / (x.apply("ReduceMean", centered * centered, [2]) + eps).sqrt()
    result = x.apply("Reshape", result, [-1, *sizes])
    result = result if weight is None else result * _by_channel(weight, x)
    return result if bias is None else result + _by_channel(bias, x)


def instance_norm(
    x: Term, weight: Any, bias: Any, mean: Any, variance: Any, use_input_stats: bool, _: float, eps: float, *__: bool
) -> Term:
    if use_input_stats:
        return group_norm(x, _shape(x)[1], weight, bias, eps)
    result = (x - _by_channel(mean, x)) / (_by_channel(variance, x) + eps).sqrt()
    return result if weight is None else result * _by_channel(weight, x) + _by_channel(bias, x)


def cdist(x: Term, y: Term, p: float = 2.0, compute_mode: int | None = None) -> Term:
    gaps = abs(x.apply("Unsqueeze", x, [-2]) - x.apply("Unsqueeze", y, [-3]))
    if p == math.inf:
        return x.apply("ReduceMax", gaps, [-1], keepdims=0)
    powers = {0: lambda: x.apply("Sign", gaps), 1: lambda: gaps, 2: lambda: gaps * gaps}
    total = x.apply("ReduceSum", powers[int(p)]() if p in powers else x.apply("Pow", gaps, p), [-1], keepdims=0)
    return total if p in (0, 1) else total.sqrt() if p == 2 else x.apply("Pow", total, 1 / p)


def squeeze(x: Term, dim: int) -> Term:
    """Torch leaves a dimension alone unless its size is 1. The exporter's own translation then fails to load."""
    return x.apply("Squeeze", x, [dim]) if _shape(x) and _shape(x)[dim] == 1 else x.apply("Identity", x)


LAYERS: dict[str, Callable[..., Term]] = {
    **{f"conv{count}d": convolution for count in (1, 2, 3)},
    **{f"avg_pool{count}d": partial(average_pool, count) for count in (1, 2, 3)},
    "group_norm": group_norm,
    "instance_norm": instance_norm,
    "prelu": lambda x, weight: leaky_relu(x, _by_channel(weight, x)),
}
"""By the names of torch's operators."""
