"""Whether the running code is being traced, exported or transformed, and how to suspend that for a moment.

Input checks, cache validation and chunking branch on values and sizes, which a graph cannot do. They are all skipped
while `capturing`. Most of torch's private switches that the library needs are here.
"""

import sys
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad


def capturing() -> bool:
    """Whether ``torch.jit.trace``, ``torch.export``, ``make_fx`` or an ONNX exporter is recording this thread."""
    if torch.compiler.is_dynamo_compiling():
        return torch.compiler.is_exporting()
    return torch._C._is_tracing() or (torch._C._len_torch_dispatch_stack() > 0 and _has_graph_mode())


def _has_graph_mode() -> bool:
    return in_fake_mode() or torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.PROXY) is not None


def in_fake_mode() -> bool:
    """Whether tensors are fake, with shapes but no values, as they are under ``torch.export``."""
    # torch.compiler.is_exporting is process-wide, and would switch off the checks of every other thread.
    any_mode = torch._C._len_torch_dispatch_stack() > 0
    return any_mode and torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None


def transforming() -> bool:
    """Whether a ``torch.func`` transform or forward-mode differentiation is active."""
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0


def needs_plain_autograd() -> bool:
    """Whether a graph or transform is active, so that custom backward passes and in-place updates must not be used."""
    return capturing() or transforming()


def is_plain_eager() -> bool:
    """Whether no compiler, tracer, dispatch mode or transform is active, so that NumPy may stand in for torch."""
    modes = torch._C._len_torch_dispatch_stack
    return not (torch.compiler.is_compiling() or torch._C._is_tracing() or modes() or transforming())


def suits_numpy(tensor: Tensor) -> bool:
    """Whether it is an ordinary dense CPU tensor of float32 or float64, whose memory NumPy can share."""
    plain = type(tensor) is Tensor or type(tensor) is torch.nn.Parameter
    return plain and tensor.is_cpu and tensor.dtype in (torch.float32, torch.float64) and tensor.layout is torch.strided


def is_transformed(tensor: Tensor) -> bool:
    """Whether a transform is differentiating or mapping over this very tensor."""
    functorch = torch._C._functorch
    return (
        functorch.is_functorch_wrapped_tensor(tensor)
        or functorch.is_legacy_batchedtensor(tensor)
        or forward_ad.unpack_dual(tensor).tangent is not None
    )


def backward_needs(tensors: Sequence[Tensor]) -> bool:
    """Whether the running backward pass needs the gradient of any of these tensors."""
    nodes = {tensor.grad_fn for tensor in tensors if tensor.requires_grad}
    return any(node is None or torch._C._will_engine_execute_node(node) for node in nodes)


def unwrapped(tensor: Tensor) -> Tensor:
    """The tensor without its ``torch.func`` wrappers, so that Python can read its values even under ``vmap``."""
    return torch.func.debug_unwrap(tensor) if torch._C._are_functorch_transforms_active() else tensor


_values_only = ContextVar("values_only", default=False)


@contextmanager
def for_values_only() -> Iterator[None]:
    """Promise that a graph traced in this block will not be differentiated. See `may_be_differentiated`."""
    token = _values_only.set(True)
    try:
        yield
    finally:
        _values_only.reset(token)


def may_be_differentiated() -> bool:
    """Whether derivatives may be taken of tensors that do not require gradients now."""
    return needs_plain_autograd() and not (exporting_onnx() or (torch.jit.is_tracing() and _values_only.get()))


def exporting_onnx() -> bool:
    """Whether this very thread is inside ``torch.onnx.export``, asked without paying for its import."""
    # Torch's own flag is one for the whole process, and is missing while another thread is still importing it.
    flag = getattr(sys.modules.get("torch.onnx"), "is_in_onnx_export", None)
    if flag is None or not flag():
        return False
    if torch.compiler.is_dynamo_compiling():  # which cannot follow a walk up the stack
        return torch.compiler.is_exporting()
    callers = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(None))
    return any(name.startswith("torch.onnx") for name in callers)


def is_fake_of(fake: Tensor, real: Tensor) -> bool:
    """Whether ``torch.export`` made the fake tensor from the real one."""
    return fake.fake_mode.fake_tensor_converter._get_memo(real) is fake  # type: ignore[attr-defined]


def is_trace_input(tensor: Tensor, is_weight: bool) -> bool:
    """Whether the tensor was computed from an argument of the function that ``torch.jit.trace`` is recording.

    The older ONNX exporter lists a module's weights among those arguments, so a weight that is one does not count.
    """
    state = torch._C._get_tracing_state()
    try:
        node = torch._C._get_value_trace(tensor).node()  # type: ignore[attr-defined]
    except RuntimeError:  # the trace has not seen it, and cannot make it a constant
        torch._C._set_tracing_state(state)  # type: ignore[attr-defined]  # torch ends the trace before it raises
        return False
    if is_weight and node.kind() == "prim::Param" and exporting_onnx():
        return False
    pending = [node]
    seen: set[int] = set()
    for node in pending:
        if node.kind() == "prim::Param":
            return True
        if node.kind() not in ("prim::TracedAttr", "prim::GetAttr"):
            pending += [value.node() for value in node.inputs() if value.unique() not in seen]
            seen.update(value.unique() for value in node.inputs())
    return False


def own_type(module: torch.nn.Module) -> type:
    """The module's class, behind the proxy that ``torch.export`` uses for models that share a sub-module."""
    kind = type(module)
    return kind.__bases__[-1] if kind.__bases__[0].__name__ == "AttrProxy" else kind


def is_fake(value: Any) -> bool:
    """Whether it is one of ``torch.export``'s tensors without values."""
    return isinstance(value, torch._subclasses.FakeTensor)


@contextmanager
def uncaptured() -> Iterator[None]:
    """Run a block on real values, without recording it in the graph being captured."""
    if _has_graph_mode():
        with torch.utils._python_dispatch._disable_current_modes(), torch._C.DisableTorchFunction():
            yield
        return
    state = torch._C._get_tracing_state()
    torch._C._set_tracing_state(None)  # type: ignore[attr-defined]
    try:
        yield
    finally:
        torch._C._set_tracing_state(state)  # type: ignore[attr-defined]


@contextmanager
def untransformed() -> Iterator[None]:
    """Suspend ``torch.func`` transforms, so that operations on `unwrapped` tensors give plain tensors."""
    with torch._functorch.pyfunctorch.temporarily_clear_interpreter_stack():
        yield


def static_shape(tensor: Tensor) -> torch.Size:
    """The shape as plain numbers, for decisions that are meant to be baked into a trace."""
    if torch.jit.is_tracing():
        with uncaptured():
            return tensor.shape
    return tensor.shape
