"""A stand-in for a GPU, on torch's slot for third-party backends.

Its tensors are plain ``torch.Tensor``s whose memory is the host's, and each operation runs the CPU's kernel on that
memory. Torch treats it as any other device: it can be the default one, and its backward passes run on a thread of
their own. Like CUDA it refuses CPU operands, and it can also be told to lack float64 or to be full. It shows nothing
of a real GPU's rounding or speed.

Autograd counts its devices at the first backward pass, so this module must be imported before any.
"""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from torch import Tensor
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

from covary._runtime import tensors

# Torch has one accelerator at a time, so the stand-in would displace a real one.
_REGISTERED = not torch.cuda.is_available()
if _REGISTERED:
    torch.utils.rename_privateuse1_backend("standin")
CPU, DEVICE = torch.device("cpu"), torch.device("standin" if _REGISTERED else "privateuseone", 0)
aten = torch.ops.aten


@dataclass
class _State:
    available: bool = False  # so that torch finds no accelerator in the other tests
    has_float64: bool = True
    largest_bytes: float = float("inf")
    generator: torch.Generator | None = None  # None shares the CPU's, so that both devices draw the same numbers
    work: "Work | None" = None


state = _State()


@dataclass
class Work:
    """What would cost a GPU time besides arithmetic: kernels launched, and waits of the host for the device."""

    launches: int = 0
    waits: int = 0
    largest: int = 0
    """The entries of the largest result."""


@contextmanager
def counting() -> Iterator[Work]:
    with _changed(work=Work()):
        yield state.work


@contextmanager
def second_device() -> Iterator[torch.device]:
    if not _REGISTERED:
        pytest.skip("the stand-in runs where there is no GPU: set CUDA_VISIBLE_DEVICES to nothing")
    with _changed(available=True):
        yield DEVICE


def like_apple():
    """Lack float64, also in a cast on the way to or from the CPU, and have covary know it as it does of "mps"."""
    return _changed(has_float64=False, without_float64={DEVICE.type})


def with_own_generator():
    return _changed(generator=torch.Generator().manual_seed(1234))


def nearly_full(largest_bytes):
    """Fail to allocate more than this at once, with the error that CUDA raises."""
    return _changed(largest_bytes=largest_bytes)


@contextmanager
def _changed(without_float64=(), **fields) -> Iterator[None]:
    kinds = tensors._WITHOUT_FLOAT64 | set(without_float64)
    with mock.patch.multiple(state, **fields), mock.patch.object(tensors, "_WITHOUT_FLOAT64", kinds):
        yield


@contextmanager
def default_device(device) -> Iterator[None]:
    torch.set_default_device(device)
    try:
        yield
    finally:
        torch.set_default_device(None)


# The same memory, seen from either side.

_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)
_CPU_KERNELS = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
_DLPACK_CPU, _DLPACK_EXTENSION = 1, 12


@contextmanager
def _unobserved() -> Iterator[None]:
    with (
        torch._C.DisableTorchFunction(),
        torch._C._DisableTorchDispatch(),
        torch._C._AutoDispatchBelowADInplaceOrView(),
    ):
        yield


def _relabeled(tensor: Tensor, device_type: int) -> Tensor:
    capsule = torch._C._to_dlpack(tensor)
    # A DLTensor starts with its data pointer, and then the type and the index of its device.
    (ctypes.c_int32 * 2).from_address(_capsule_pointer(capsule, b"dltensor") + 8)[:] = device_type, 0
    return torch._C._from_dlpack(capsule)


def _on_host(tensor: Tensor) -> Tensor:
    storage = tensor.untyped_storage()
    alias = torch._C._construct_storage_from_data_pointer(storage.data_ptr(), CPU, storage.nbytes())
    host = torch.empty(0, dtype=tensor.dtype, device=CPU)
    host.set_(alias, tensor.storage_offset(), tensor.shape, tensor.stride())
    torch._C._set_conj(host, tensor.is_conj())
    torch._C._set_neg(host, tensor.is_neg())
    return host


def _on_device(host: Tensor) -> Tensor:
    if host.dtype in (torch.float64, torch.complex128) and not state.has_float64:
        raise TypeError("This device has no float64.")
    host = torch.zeros_like(host) if host._is_zerotensor() else host  # autograd's zeros have no memory
    if (size := host.untyped_storage().nbytes()) > state.largest_bytes:
        raise torch.OutOfMemoryError(
            f"CUDA out of memory. Tried to allocate {size / 2**20:.2f} MiB. GPU 0 has a total capacity of 1.00 GiB of "
            "which 0 bytes is free.\nIf reserved but unallocated memory is large, see the documentation."
        )
    whole = torch.empty(0, dtype=host.dtype, device=CPU).set_(host.untyped_storage())
    return _as_strided(_relabeled(whole, _DLPACK_EXTENSION), host.shape, host.stride(), host.storage_offset())


# The kernels.

_as_strided = partial(aten.as_strided.default.redispatch, _CPU_KERNELS)
_TAKES_CPU_INDICES = {"index", "index_put", "index_put_", "_index_put_impl_"}
_TAKES_CPU_SCALARS = {"fill_", "masked_fill_", "index_fill_", "where", *_TAKES_CPU_INDICES}
_FLOATS_ONLY = {"mm", "bmm", "addmm", "baddbmm", "mv", "addmv", "dot"}
_READS = {"_local_scalar_dense", "equal", "nonzero", "masked_select", "_unique2", "unique_dim", "_linalg_eigh"}
_FREE = {"empty", "empty_strided", "_local_scalar_dense"}


def _count(name, args, strays, result):
    by_mask = name in _TAKES_CPU_INDICES and any(index is not None and index.dtype == torch.bool for index in args[1])
    state.work.waits += name in _READS or by_mask or any(stray.dim() for stray in strays)
    state.work.launches += name not in _FREE
    state.work.largest = max(state.work.largest, result.numel() if isinstance(result, Tensor) else 0)


def _check(op, name, args, kwargs, strays):
    """Refuse what CUDA refuses."""
    takes_scalars = torch.Tag.pointwise in op.tags or name in _TAKES_CPU_SCALARS or name.endswith("_backward")
    written = kwargs.get("out", args[0]) if op._schema.is_mutable or name in _TAKES_CPU_INDICES else None
    for stray in strays:
        is_index = name in _TAKES_CPU_INDICES and any(stray is index for index in args[1])
        if stray is written or not (is_index or (takes_scalars and stray.dim() == 0)):
            raise RuntimeError(f"{op} expected all tensors on {DEVICE}, but one of {stray.shape} is on the CPU.")
    if kwargs.get("generator") is not None:
        raise RuntimeError(f"{op} was given a CPU generator for a tensor on {DEVICE}.")
    if name in _FLOATS_ONLY and not (args[0].is_floating_point() or args[0].is_complex()):
        raise RuntimeError(f"{op} is not implemented for {args[0].dtype} on a GPU.")


def _mapped(function, value):
    if isinstance(value, list | tuple):
        return [_mapped(function, each) for each in value]
    return function(value) if isinstance(value, Tensor) else value


def _run(op, *args, **kwargs):
    name, strays, originals = op._opname, [], {}

    def inward(tensor):
        if tensor.device != DEVICE:
            strays.append(tensor)
            return tensor
        host = _on_host(tensor) if tensor.numel() else torch.empty(tensor.shape, dtype=tensor.dtype, device=CPU)
        originals[id(host)] = tensor
        return host

    def outward(host):
        if (tensor := originals.get(id(host))) is None:
            return _on_device(host)
        if tensor.shape != host.shape:  # an empty ``out`` was resized
            _point_at(tensor, _on_device(host))
        return tensor

    with _unobserved():
        host_args, host_kwargs = _mapped(inward, args), {key: _mapped(inward, each) for key, each in kwargs.items()}
        _check(op, name, args, kwargs, strays)
        if any(argument.name == "device" for argument in op._schema.arguments):
            host_kwargs["device"] = CPU
        # A number that torch wrapped as a tensor arrives as a number again, which may need another overload.
        unwrapped = torch.Tag.pointwise in op.tags and any(isinstance(arg, int | float) for arg in args)
        with _drawing(op):
            result = (op.overloadpacket if unwrapped else op)(*host_args, **host_kwargs)
        if state.work is not None:
            _count(name, args, strays, result)
        return tuple(_mapped(outward, result)) if isinstance(result, tuple) else _mapped(outward, result)


@contextmanager
def _drawing(op) -> Iterator[None]:
    if state.generator is None or torch.Tag.nondeterministic_seeded not in op.tags:
        yield
        return
    with torch.random.fork_rng([]):
        torch.set_rng_state(state.generator.get_state())
        yield
        state.generator.set_state(torch.get_rng_state())


def _copy(source, target, non_blocking=False):
    if not state.has_float64 and target.dtype == torch.float64:
        raise TypeError("This device would have to widen on its way to the CPU, and has no float64.")
    if state.work is not None:
        crosses = source.device != target.device
        state.work.waits, state.work.launches = state.work.waits + crosses, state.work.launches + (not crosses)
    with _unobserved():
        into, values = (tensor if tensor.is_cpu else _on_host(tensor) for tensor in (target, source))
        into.copy_(values)
    return target


def _point_at(tensor, other):
    layout = other.storage_offset(), other.shape, other.stride()
    return aten.set_.source_Storage_storage_offset.redispatch(_CPU_KERNELS, tensor, other.untyped_storage(), *layout)


def _resize(tensor, size, memory_format=None):
    if tuple(size) == tensor.shape:
        return tensor
    resized = tensor.new_empty(size)
    shared = min(tensor.numel(), resized.numel())
    resized.view(-1)[:shared] = tensor.reshape(-1)[:shared]
    return _point_at(tensor, resized)


def _teach_storages():
    """Python cannot give a device an allocator, which ``deepcopy`` and ``torch.load`` would ask for."""
    clone, to = torch.UntypedStorage.clone, torch.UntypedStorage.to

    def copy_on_device(storage):
        alias = torch._C._construct_storage_from_data_pointer(storage.data_ptr(), CPU, storage.nbytes())
        with _unobserved():
            return _on_device(torch.empty(0, dtype=torch.uint8, device=CPU).set_(clone(alias))).untyped_storage()

    torch.UntypedStorage.clone = lambda self: copy_on_device(self) if self.device == DEVICE else clone(self)
    torch.UntypedStorage.to = lambda self, *, device, **options: (
        copy_on_device(self) if torch.device(device).type == DEVICE.type else to(self, device=device, **options)
    )


def _register():
    def own_generator():
        return state.generator or torch.default_generator

    def manual_seed(seed):
        own_generator().manual_seed(seed)

    module = SimpleNamespace(
        is_available=lambda: state.available,
        is_initialized=lambda: True,
        _is_in_bad_fork=lambda: False,
        device_count=lambda: 1,
        current_device=lambda: 0,
        get_amp_supported_dtype=lambda: [torch.float16, torch.bfloat16],
        manual_seed=manual_seed,
        manual_seed_all=manual_seed,
        get_rng_state=lambda device=None: own_generator().get_state(),
        set_rng_state=lambda new, device=None: own_generator().set_state(new),
    )
    _setup_privateuseone_for_python_backend(DEVICE.type, backend_module=module)

    library, has_kernel = torch.library.Library("aten", "IMPL"), torch._C._dispatch_has_kernel_for_dispatch_key
    special = {"resize_": _resize, "_copy_from": _copy}
    for full_name in torch._C._dispatch_get_all_op_names():
        namespace, _, name = full_name.partition("::")
        if namespace != "aten" or name in special or not has_kernel(full_name, "CPU"):
            continue
        if has_kernel(full_name, "CompositeImplicitAutograd"):
            continue
        packet, _, overload = name.partition(".")
        op = getattr(getattr(aten, packet), overload or "default")
        # The CPU's kernels for views never touch the data, and so serve any device.
        kernel = partial(op.redispatch, _CPU_KERNELS) if op.is_view or packet == "set_" else partial(_run, op)
        library.impl(name, kernel, "PrivateUse1")
    for name, kernel in special.items():
        library.impl(name, kernel, "PrivateUse1")
    for lazy_flag in ("Conjugate", "Negative"):  # resolving one is itself a copy
        library.impl("_copy_from", torch.library.fallthrough_kernel, lazy_flag)
    for key in ("PrivateUse1", "AutogradPrivateUse1"):  # so that ``tensor.data =`` crosses devices, as it does for CUDA
        library.impl("_has_compatible_shallow_copy_type", lambda a, b: a.layout == b.layout, key)
    _teach_storages()
    return library


_library = _register() if _REGISTERED else None
