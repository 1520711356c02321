"""Shapes, dtypes and constants, in forms that stay correct inside a captured graph."""

import math
from collections.abc import Sequence
from functools import reduce
from itertools import zip_longest
from typing import Any

import torch
from torch import Tensor

from covary._runtime.capture import capturing, static_shape, uncaptured
from covary.errors import ShapeError

_WITHOUT_FLOAT64 = frozenset({"mps"})


def broadcast_shapes(*shapes: Sequence[int]) -> torch.Size:
    """``torch.broadcast_shapes``, ten times as quick in the common cases."""
    present = [shape for shape in shapes if len(shape)]
    if len(present) < 2:
        return torch.Size(present[0] if present else ())
    if torch.jit.is_tracing():
        # Sizes are tensors here. Torch's own version would leave a CPU device in the graph.
        columns = zip_longest(*[shape[::-1] for shape in present])
        return torch.Size([reduce(_broadcast, [size for size in sizes if size is not None]) for sizes in columns][::-1])
    if capturing():
        return torch.broadcast_shapes(*present)
    result = [1] * max(map(len, present))
    for shape in present:
        for axis in range(-len(shape), 0):
            if result[axis] == 1:
                result[axis] = shape[axis]
            elif shape[axis] not in (1, result[axis]):
                return _broadcast_by_torch(present)
    return torch.Size(result)


def _broadcast_by_torch(shapes: Sequence[Sequence[int]]) -> torch.Size:
    """Its error says which dimension is at fault, in the words that callers of torch look for."""
    try:
        return torch.broadcast_shapes(*shapes)
    except RuntimeError as error:
        listed = ", ".join(str(tuple(shape)) for shape in shapes)
        raise ShapeError(f"The shapes {listed} do not broadcast. {error}") from None


def _broadcast(a: Any, b: Any) -> Any:
    """The larger of two sizes, or zero if either is."""
    a, b = (a, b) if isinstance(a, Tensor) else (b, a)
    if not isinstance(a, Tensor):
        return a * b and max(a, b)
    return a.clamp_min(b) * (a * b).clamp_max(1)


def as_tensor(value: Any) -> Tensor:
    """``torch.as_tensor``, which would move a tensor to the default device."""
    return value if isinstance(value, Tensor) else torch.as_tensor(value)


def as_points(inputs: Tensor) -> Tensor:
    """Inputs as ``[..., n, d]``: a flat tensor is n points with one feature."""
    if not isinstance(inputs, Tensor):
        raise TypeError(f"Inputs must be tensors, not {type(inputs).__name__}. Convert them with torch.as_tensor.")
    if inputs.dim() == 0:
        raise ShapeError("Inputs must have the shape (n,) or (..., n, d), but this is a scalar.")
    return differentiable(inputs.unsqueeze(-1) if inputs.dim() == 1 else inputs)


def differentiable(tensor: Tensor) -> Tensor:
    """The tensor, cloned if it was made under ``inference_mode``, since autograd cannot save such a one."""
    return tensor.clone() if not capturing() and torch.is_grad_enabled() and tensor.is_inference() else tensor


def widest_dtype(*dtypes: torch.dtype) -> torch.dtype:
    """The dtype that these promote to."""
    return dtypes[0] if dtypes.count(dtypes[0]) == len(dtypes) else reduce(torch.promote_types, dtypes)


def common_dtype(*tensors: Tensor) -> torch.dtype:
    """The dtype that these tensors promote to."""
    return widest_dtype(*[tensor.dtype for tensor in tensors])


def cast(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """``tensor.to(dtype)``, without the cost of a call if it has that dtype."""
    return tensor if tensor.dtype == dtype else tensor.to(dtype)


def cast_to(tensor: Tensor, device: torch.device, dtype: torch.dtype) -> Tensor:
    """``tensor.to(device, dtype)``, for every cast that may also change the device.

    Apple's GPU casts before it copies, and has no float64. So a tensor travels in the narrower dtype, and so does its
    gradient on the way back.
    """
    if tensor.device == device:
        return cast(tensor, dtype)
    return tensor.to(device).to(dtype) if dtype == torch.float64 else tensor.to(dtype).to(device)


def cast_like(tensor: Tensor, like: Tensor) -> Tensor:
    """The tensor on ``like``'s device. It takes its dtype too unless it holds integers, which float32 would round."""
    return cast_to(tensor, like.device, like.dtype if tensor.is_floating_point() else tensor.dtype)


def promoted(*tensors: Tensor) -> list[Tensor]:
    """The tensors in their widest dtype."""
    dtype = common_dtype(*tensors)
    return [cast(tensor, dtype) for tensor in tensors]


def float64_device(device: torch.device) -> torch.device:
    """The nearest device that computes in float64, which Apple's does not."""
    return torch.device("cpu") if device.type in _WITHOUT_FLOAT64 else device


def has_float64(device: torch.device) -> bool:
    """Whether the device itself computes in float64."""
    return float64_device(device) == device


def to_float64(tensor: Tensor) -> Tensor:
    """In float64, on the nearest device that has it."""
    return cast_to(tensor, float64_device(tensor.device), torch.float64)


def to_float64_if_supported(tensor: Tensor) -> Tensor:
    """In float64 if its own device has that, and otherwise as it is."""
    return tensor.double() if has_float64(tensor.device) else tensor


def rounds_products(like: Tensor) -> bool:
    """Whether the user lets matrix products of such tensors lose precision, by TF32, bfloat16 or autocast."""
    if like.dtype != torch.float32 or capturing() or torch.compiler.is_compiling():
        return False
    kind = like.device.type
    backend = torch.backends.mkldnn if kind == "cpu" else torch.backends.cuda
    casts = torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind)
    return kind != "mps" and (casts or backend.matmul.fp32_precision not in ("none", "ieee"))


def exact_product(left: Tensor, right: Tensor) -> Tensor:
    """``left @ right`` at the full precision of their dtype. Using float64 avoids changing a process-wide setting."""
    return (left.double() @ right.double()).float() if rounds_products(left) else left @ right


def constant_like(numbers: Sequence[float], like: Tensor) -> Tensor:
    """The numbers as a tensor with the dtype and device of ``like``, also when a trace is cast or moved."""
    if not capturing():
        return torch.tensor(numbers, dtype=like.dtype, device="cpu").to(like.device)
    with uncaptured():
        stored = torch.tensor(numbers, dtype=like.dtype, device="cpu").to(like.device)
    return stored.clone().type_as(like)  # torch 2.11 cannot convert a no-op cast of a constant to ONNX


def exact_constant(value: float, like: Tensor) -> Tensor | float:
    """A Python float that keeps its precision in a graph, where the ONNX exporter would round it to float32."""
    if like.dtype != torch.float64 or not capturing():
        return value
    # Whole numbers below 2^24 are exact, and too far from 0 and 1 for a graph optimizer to drop.
    mantissa, exponent = math.frexp(value)
    result = like.new_zeros(())
    for _ in range(3):
        mantissa, digits = math.modf(mantissa * 2**18)
        result = result * 2**18 + digits
    return result * 2.0 ** (exponent - 54)


def feature_count(inputs: Tensor) -> int:
    """The d of inputs ``[..., d]``, as a plain integer even in a trace."""
    return static_shape(inputs)[-1]


def identity_like(matrix: Tensor) -> Tensor:
    """An identity with the shape, dtype and device of ``matrix [..., n, n]``."""
    return torch.diag_embed(torch.ones_like(matrix[..., 0]))


def eye(size: int, like: Tensor) -> Tensor:
    """A ``[size, size]`` identity whose dtype and device follow ``like`` through a graph."""
    return identity_mask(like.new_ones(size)).to(like.dtype)


def arange_like(like: Tensor) -> Tensor:
    """0, 1, 2, ... along the last dimension, on a device that follows the tensor through a graph."""
    return torch.ones_like(like, dtype=torch.long).cumsum(-1) - 1


def identity_mask(vector: Tensor) -> Tensor:
    """A boolean ``[..., n, n]`` identity whose size and device follow a ``[..., n]`` tensor through a graph."""
    position = torch.ones_like(vector, dtype=torch.long).cumsum(-1)
    return position.unsqueeze(-1) == position.unsqueeze(-2)


def diagonal_of(matrix: Tensor) -> Tensor:
    """The diagonal of ``[..., n, n]``; in a graph, by operations that reach ONNX at any size and dtype."""
    if capturing():
        return matrix.masked_fill(~identity_mask(matrix.sum(-1)), 0).sum(-1)
    return matrix.diagonal(dim1=-2, dim2=-1)


def nonnegative(tensor: Tensor) -> Tensor:
    """``tensor.clamp_min(0)`` with a slope of 1 at zero, where torch 2.15's clamp has none."""
    return tensor.masked_fill(tensor < 0, 0)


def log1p(tensor: Tensor) -> Tensor:
    """``log(1 + x)``. ONNX computes it naively, so in a graph a correction restores what rounding drops from 1 + x."""
    if not capturing():
        return torch.log1p(tensor)
    total = 1 + tensor
    return torch.log(total) - ((total - 1) - tensor) / total
