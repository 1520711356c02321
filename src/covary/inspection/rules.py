"""Which torch functions accept tensors on different devices, and the message for each kind of leak."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from covary.inspection.records import Leak, Source, Value, shape_text
from covary.inspection.sources import library_of

READS = {
    *("__bool__", "__int__", "__float__", "__complex__", "__index__", "__contains__"),
    *("item", "tolist", "equal", "allclose", "is_nonzero"),
}
"""They turn values into Python objects."""

NO_SCALARS = {"cat", "stack", "hstack", "vstack", "dstack", "column_stack", "concat", "concatenate", "einsum"}
"""Most functions take a CPU scalar beside a GPU tensor, but not these."""

RECURRENT = {"lstm", "gru", "rnn_tanh", "rnn_relu"}
"""A packed sequence's lengths stay on the CPU."""

FIRST_DECIDES = {
    *("__getitem__", "__setitem__", "index", "index_put", "index_put_", "copy_", "data=", "grad=", "new_tensor"),
    *("to", "type_as", "expand_as", "view_as", "reshape_as", "tensor_split", "is_set_to", "backward", "grad"),
    *("_pack_padded_sequence", "_pad_packed_sequence", "ctc_loss"),
    *RECURRENT,
    "_has_compatible_shallow_copy_type",
}
"""Their other tensors may be anywhere."""


class TypeName(str):
    """What ``x.type()`` gives, which remembers ``x``."""

    of: Tensor


def name_of(func: Any) -> str:
    name = getattr(func, "__name__", str(func))
    if name in ("__get__", "__set__"):
        return getattr(func.__self__, "__name__", "property") + "=" * (name == "__set__")
    return "numpy" if name == "__array__" else name.partition(".")[0]


def takes_only_the_shape(name: str) -> bool:
    return name.startswith("new_") or name.endswith("_like")


def gathers_values(name: str, args: Sequence[Any]) -> bool:
    """Whether it is like ``torch.tensor([x[0], x[1]])``, which takes numbers from its tensors, and no device."""
    data = args[1:2] if name == "new_tensor" else args[:1] if name in ("tensor", "as_tensor", "asarray") else ()
    return any(isinstance(part, list | tuple) for part in data)


def writes_in_place(name: str) -> bool:
    """A CPU scalar may be read beside a GPU tensor, but not written to."""
    return name.endswith("_") and not name.endswith("__") and name != "fill_"


def same_device_operands(
    name: str, args: Sequence[Any], operands: list[Tensor], is_stray: Callable[[Tensor], Any]
) -> list[Tensor]:
    """The operands that must be on one device."""
    if name == "__getitem__":  # indices may stay on the CPU, but what they index may not
        return operands if is_stray(operands[0]) else []
    if name == "__setitem__" and any(isinstance(part, Tensor) and part.dim() for part in tree_leaves(args[1])):
        return [tensor for tensor in (args[0], args[2]) if isinstance(tensor, Tensor)]
    if name in RECURRENT:
        return [tensor for tensor in operands if tensor.is_floating_point()]
    return [] if name in FIRST_DECIDES else operands


def redirected(
    name: str, func: Any, args: Sequence[Any], kwargs: dict[str, Any], home: torch.device
) -> tuple[Any, Sequence[Any], dict[str, Any], Any]:
    """The call rewritten to stay on ``home``, the inputs' real device.

    Returns its function, arguments and keywords, and then the device, or the tensor, that the original asked to match.
    """
    if name in ("cpu", "cuda"):
        return Tensor.to, (args[0], home), {}, torch.device(name)
    if name in ("to", "type_as") and len(args) > 1:
        if isinstance(args[1], Tensor):
            return func, args, kwargs, args[1]
        if not isinstance(args[1], torch.dtype):
            return func, (args[0], home, *args[2:]), kwargs, _as_device(args[1])
    if name == "type" and len(args) > 1 and not isinstance(args[1], torch.dtype):
        if isinstance(args[1], TypeName):
            return func, args, kwargs, args[1].of
        legacy = args[1] if isinstance(args[1], str) else f"{args[1].__module__}.{args[1].__name__}"
        dtype = getattr(torch, legacy.rpartition(".")[2]).dtype
        return Tensor.to, (args[0], dtype), {}, None if legacy == args[0].type() else _legacy_device(legacy)
    if kwargs.get("device") is not None:
        return func, args, kwargs | {"device": home}, _as_device(kwargs["device"])
    return func, args, kwargs, None


def _legacy_device(name: str) -> torch.device:
    return torch.device("cuda" if "cuda" in name else "cpu")


def _as_device(device: Any) -> torch.device:
    if isinstance(device, torch.device):
        return device
    return torch.device("cuda", device) if isinstance(device, int) else torch.device(device)


def is_own_check(stack: Iterable[tuple[str, int]]) -> bool:
    """Whether torch or covary reads the value: to check arguments or pick among equivalent paths, as no trace needs."""
    return library_of(next(iter(stack), ("", 0))[0]) in ("torch", "covary")


def fixed_device_leak(name: str, value: Value, target: Any) -> Leak:
    return Leak(
        "device",
        f"{name} puts a tensor {shape_text(value)} on {target}, wherever the inputs are.",
        "Take device and dtype from an input: x.new_zeros(...), x.new_tensor(...), .to(x), or "
        "device=x.device, dtype=x.dtype.",
        value.source,
        value.name,
    )


def fixed_dtype_leak(name: str, value: Value) -> Leak:
    return Leak(
        "dtype",
        f"{name} makes a tensor {shape_text(value)} of {value.dtype}, whatever the inputs' dtype.",
        "Take the dtype from an input: dtype=x.dtype, or .to(x.dtype).",
        value.source,
        value.name,
    )


def captured_tensor_leak(value: Value, kind: Literal["device", "dtype"]) -> Leak:
    return Leak(
        kind,
        f"{value} was made before the call, and keeps its {kind}: it is no input, parameter or buffer.",
        "Keep it in a buffer with register_buffer, pass it as an input, or convert it here with .to(x).",
        value.source,
        value.name,
    )


def numpy_leak(source: Source | None, label: str) -> Leak:
    return Leak(
        "device",
        "NumPy reads a tensor that follows the inputs. That fails off the CPU, and a trace keeps the result for good.",
        "Use torch's own functions.",
        source,
        label,
    )


def branch_leak(name: str, source: Source | None, label: str) -> Leak:
    return Leak(
        "branch",
        f"Python reads a tensor's value through {name.strip('_')}, so a trace keeps this call's outcome for good.",
        "Stay in tensors, with torch.where or clamp. Put a mere check behind `if not torch.jit.is_tracing()`.",
        source,
        label,
    )
