"""Tracking tensors through a running function, as if its inputs were on another device.

Nothing really moves. A tensor that would follow the inputs answers ``.device`` with a marker device, ``cpu:1``, so a
tensor made on that device follows too. Any other is a "stray": it remembers the line that made it, and is reported if
one operation takes both it and a tensor that follows.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from inspect import currentframe
from types import FunctionType
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.utils.checkpoint
from torch import Tensor
from torch.overrides import TorchFunctionMode, _get_current_function_mode_stack
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only
from torch.utils.weak import WeakTensorKeyDictionary

from covary.inspection import rules
from covary.inspection.contents import described, returned, tensors_in
from covary.inspection.flow import DEFAULT
from covary.inspection.owners import Owners
from covary.inspection.records import Leak, Operation, Source, Value
from covary.inspection.sources import live_stack, user_source

_BACKWARD = (Tensor.backward, torch.autograd.backward, torch.autograd.grad)


@dataclass(frozen=True)
class Provenance:
    """What is known of a tensor: its name, whether it depends on the inputs, and the leaks that it carries."""

    name: str
    varies: bool = False
    off_device: tuple[Leak, ...] = ()
    off_dtype: tuple[Leak, ...] = ()
    widened: bool = False
    """Whether it is an input cast up to float64, which is harmless if it is cast back."""


def _precision(tensor: Tensor) -> torch.dtype | None:
    return tensor.dtype.to_real() if tensor.is_floating_point() or tensor.is_complex() else None


class Watcher:
    """Watches one call.

    Args:
        owners: Who holds the tensors that exist already.
        home: The inputs' device.
        dtype: If given, the call runs in it, on copies of every tensor that exists already.
        earlier: The provenances of an earlier call, which may have left tensors behind.
        lenient: Whether strays answer ``.device`` with the marker too, for code that refuses mixed devices.
    """

    def __init__(
        self,
        owners: Owners,
        home: torch.device,
        dtype: torch.dtype | None = None,
        earlier: WeakTensorKeyDictionary | None = None,
        lenient: bool = False,
    ) -> None:
        self.owners, self.home, self.dtype, self.lenient = owners, home, dtype, lenient
        self.earlier = earlier or WeakTensorKeyDictionary()
        self.marker = torch.device("cpu", 1) if home.type == "cpu" else home
        self.provenances = WeakTensorKeyDictionary()
        self.stand_ins = WeakTensorKeyDictionary()
        self.stray_devices: dict[int, tuple[torch.device, Provenance]] = {}  # device objects that strays handed out
        self.inputs: list[Value] = []
        self.outputs: list[Value] = []
        self.constants: list[Value] = []
        self.operations: list[Operation] = []
        self.leaks: list[Leak] = []
        self.by_storage: WeakKeyDictionary[Any, Provenance] = WeakKeyDictionary()  # by storage, for nn.Parameter(...)
        self.undo = ExitStack()
        self.busy = self.in_backward = False

    def call(self, function: Callable[..., Any], args: Any, kwargs: Any, named: dict[str, Tensor]) -> None:
        """Run the function, whose arguments hold the ``named`` tensors."""
        self.outermost = currentframe()
        with self.undo:
            for name, tensor in named.items():
                self.inputs.append(described(name, tensor))
                if tensor not in self.stand_ins:
                    self._adopt(tensor, Provenance(name, varies=True), follows=True)
            if self.dtype is not None:  # torch.func and autograd functions take their tensors unseen
                args, kwargs = tree_map_only(Tensor, self._tracked, (args, kwargs))
            with _Functions(self), _Operators(self):
                results = list(returned(function(*args, **kwargs)))
            results = list(map(self._tracked, results))
        for tensor in results:
            provenance = self.provenances[tensor]
            self.outputs.append(described(provenance.name, tensor))
            self.leaks += provenance.off_device + provenance.off_dtype

    def _source(self) -> Source | None:
        return user_source(live_stack(currentframe(), self.outermost))

    # Tensors from before the call.

    def _adopt(self, tensor: Tensor, provenance: Provenance, follows: bool) -> Tensor:
        if self.dtype is not None:
            dtype = self.dtype.to_complex() if tensor.is_complex() else self.dtype
            with torch._C._DisableFuncTorch():
                copy = tensor.detach().to(dtype if follows and _precision(tensor) else tensor.dtype, copy=True)
                self.stand_ins[tensor] = copy.requires_grad_(tensor.requires_grad)
            if tensor.requires_grad and tensor.is_leaf:  # an autograd function sends gradients to the original
                self.undo.callback(setattr, tensor, "grad", tensor.grad)
                tensor.grad = None
            tensor = copy
        self.provenances[tensor] = provenance
        return tensor

    def _tracked(self, tensor: Tensor, in_python: bool = True) -> Tensor:
        """The tensor to compute with, which has a provenance."""
        if tensor in self.provenances:
            return tensor
        if tensor in self.stand_ins:
            return self.stand_ins[tensor]
        if in_python and id(tensor) not in self.owners.existing and tensor not in self.earlier:
            self.provenances[tensor] = self._infer_provenance(tensor)
            return tensor
        name = self.owners.names.get(id(tensor)) or _variable_name(tensor, self.outermost)
        value = described(name or f"constant {len(self.constants) + 1}", tensor, self._source())
        self.constants.append(value)
        left_behind = tensor in self.earlier and not self.earlier[tensor].off_device
        # A function without arguments can only have its inputs in its closure.
        if left_behind or self.owners.moves(tensor) or not (self.inputs or id(tensor) in self.owners.names):
            return self._adopt(tensor, Provenance(value.name, tensor.requires_grad or not self.inputs), follows=True)
        off_dtype = (rules.captured_tensor_leak(value, "dtype"),) if self._has_other_dtype(tensor) else ()
        return self._adopt(
            tensor,
            Provenance(value.name, False, (rules.captured_tensor_leak(value, "device"),), off_dtype),
            follows=False,
        )

    def _infer_provenance(self, tensor: Tensor) -> Provenance:
        """The provenance of a tensor that no watched call made: a ``torch.func`` wrapper, parameter or gradient."""
        if torch._C._functorch.is_functorch_wrapped_tensor(tensor):
            return self.provenances[self._tracked(torch._C._functorch.get_unwrapped(tensor))]
        if _has_storage(tensor) and tensor.untyped_storage() in self.by_storage:
            return self.by_storage[tensor.untyped_storage()]
        return Provenance("gradient" if self.in_backward else "tensor", varies=True)

    def _has_other_dtype(self, tensor: Tensor) -> bool:
        return self.dtype is not None and _precision(tensor) not in (None, self.dtype)

    # One call of a torch function.

    @contextmanager
    def _paused(self) -> Iterator[None]:
        self.busy = True
        try:
            yield
        finally:
            self.busy = False

    def observe(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any], in_python: bool) -> Any:
        if self.busy:
            return func(*args, **kwargs)
        if func in _BACKWARD:
            return self._backward(func, args, kwargs)
        with self._paused():
            name = rules.name_of(func)
            if (self.in_backward and not in_python) or any(map(torch.nn.parameter.is_lazy, tensors_in(args))):
                return func(*args, **kwargs)
            if self.dtype is not None and (generator := kwargs.get("generator")) is not None:
                self.undo.callback(generator.set_state, generator.get_state())
            if name == "lift_fresh":  # from_numpy and the constructors like FloatTensor show in no other way
                return self._recorded("tensor", args[0], [], DEFAULT, self._source())
            args, kwargs = tree_map_only(Tensor, lambda tensor: self._tracked(tensor, in_python), (args, kwargs))
            if name == "device" and args and isinstance(args[0], Tensor):
                return func(*args) if self._asked_by_a_checkpoint() else self._device_of(args[0])
            if name == "_parse_to" and args and isinstance(args[0], Tensor):  # module.to(x)
                return self._device_of(args[0]), *func(*args, **kwargs)[1:]
            if name == "type" and len(args) == 1 and not kwargs:
                type_name = rules.TypeName(func(*args))
                type_name.of = args[0]
                return type_name
            return self._operation(name, func, args, kwargs, in_python)

    def _operation(self, name: str, func: Any, args: Sequence[Any], kwargs: dict[str, Any], in_python: bool) -> Any:
        """Run the call on the inputs' real device, and note where its result would have been."""
        operands = tensors_in((args, kwargs))
        func, args, kwargs, target = rules.redirected(name, func, args, kwargs, self.home)
        if rules.gathers_values(name, args):
            operands, read = (operands[:1], operands[1:]) if name == "new_tensor" else ([], operands)
            if read:
                self._check_reading(name, read)
        if not in_python:  # here every device is explicit, the inputs' included
            target = None if operands else DEFAULT if name == "empty" else self.marker
        elif target is None and not operands:
            target = _default_device()
        self._check_meeting(name, args, operands)
        result = self._computed(func, args, kwargs, operands)
        if target is not None and any(result is operand for operand in operands):
            result = result.clone()  # as a real move would be
        if name == "data=":
            self.provenances[args[0]] = self.provenances[args[1]]
        elif name in rules.READS or name == "numpy":
            self._check_reading(name, operands)
        elif name == "__setitem__":
            self._recorded(name, args[0], operands, None, self._source())
        elif tensors_in(result):
            self._recorded(name, result, operands, target, self._source())
        return result

    def _backward(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Watch the Python in a backward pass: autograd functions, hooks and checkpoints. The rest cannot leak."""
        with self._paused():
            args, kwargs = tree_map_only(Tensor, self._tracked, (args, kwargs))
        outer, self.in_backward = self.in_backward, True
        try:
            with _Functions(self):
                return _past_the_modes(func, args, kwargs)
        finally:
            self.in_backward = outer

    def _asked_by_a_checkpoint(self) -> bool:
        """Whether torch's checkpointing asks. It compares with devices noted earlier, so must not see the marker."""
        file, _ = next(live_stack(currentframe(), self.outermost), ("", 0))
        return file == torch.utils.checkpoint.__file__

    def _device_of(self, tensor: Tensor) -> torch.device:
        provenance = self.provenances[tensor]
        if not provenance.off_device:
            return self.marker
        device = torch.device(self.marker if self.lenient else tensor.device)
        self.stray_devices[id(device)] = device, provenance
        return device

    def _check_meeting(self, name: str, args: Sequence[Any], operands: list[Tensor]) -> None:
        together = rules.same_device_operands(name, args, operands, lambda tensor: self.provenances[tensor].off_device)
        meeting = [(tensor, self.provenances[tensor]) for tensor in together]
        # How many of the first operands may not stay behind even as scalars.
        strict = len(meeting) if name in rules.NO_SCALARS else 1 if rules.writes_in_place(name) else 0
        if any(not provenance.off_device for _, provenance in meeting):
            bound = [provenance for i, (tensor, provenance) in enumerate(meeting) if tensor.dim() or i < strict]
            self.leaks += [leak for provenance in bound for leak in provenance.off_device]
        if any(_precision(tensor) == self.dtype and not provenance.off_dtype for tensor, provenance in meeting):
            self.leaks += [
                leak for t, provenance in meeting if t.dim() and not provenance.widened for leak in provenance.off_dtype
            ]

    def _computed(self, func: Any, args: Any, kwargs: Any, operands: list[Tensor]) -> Any:
        """The result. If mixed dtypes make the call fail, they are cast alike, so that later leaks are found too."""
        try:
            return func(*args, **kwargs)
        except RuntimeError:
            floating = [tensor for tensor in operands if tensor.is_floating_point()]
            if len({tensor.dtype for tensor in floating}) < 2:
                raise
        self.leaks += [leak for tensor in floating for leak in self.provenances[tensor].off_dtype]
        dtype = self.dtype or max(floating, key=lambda tensor: self.provenances[tensor].varies).dtype
        args, kwargs = tree_map_only(Tensor, lambda t: t.to(dtype) if t.is_floating_point() else t, (args, kwargs))
        return func(*args, **kwargs)

    def _check_reading(self, name: str, operands: list[Tensor]) -> None:
        provenances = [self.provenances[tensor] for tensor in operands]
        source, label = self._source(), f"%{len(self.operations) + 1}"
        self.operations.append(Operation(label, None, None, None, source, name, tuple(t.name for t in provenances)))
        traced = any(provenance.varies for provenance in provenances) and not self.in_backward
        if name == "numpy" and not provenances[0].off_device:
            self.leaks.append(rules.numpy_leak(source, label))
        elif traced and not rules.is_own_check(live_stack(currentframe(), self.outermost)):
            self.leaks.append(rules.branch_leak(name, source, label))

    def _recorded(self, name: str, result: Any, operands: list[Tensor], target: Any, source: Source | None) -> Any:
        label, provenances = f"%{len(self.operations) + 1}", [self.provenances[tensor] for tensor in operands]
        tensors = tensors_in(result)
        value = described(label, tensors[0], source)
        if isinstance(target, torch.device) and target != self.marker:
            value = replace(value, device=str(target))
        self.operations.append(Operation(**vars(value), operator=name, arguments=tuple(t.name for t in provenances)))
        if not operands:
            self.constants.append(value)
        varies = any(
            provenance.varies for provenance in (provenances[1:] if rules.takes_only_the_shape(name) else provenances)
        )
        off_device = self._off_device(name, value, target, operands)
        for tensor in tensors:
            provenance = Provenance(label, varies, off_device)
            self.provenances[tensor] = (
                self._with_dtype(provenance, name, tensor, operands, source)
                if self._has_other_dtype(tensor)
                else provenance
            )
        if not operands and _has_storage(tensors[0]):
            self.by_storage[tensors[0].untyped_storage()] = self.provenances[tensors[0]]
        return result

    def _off_device(self, name: str, value: Value, target: Any, operands: list[Tensor]) -> tuple[Leak, ...]:
        if isinstance(target, Tensor):
            return self.provenances[target].off_device
        if id(target) in self.stray_devices:
            return self.stray_devices[id(target)][1].off_device
        if target is not None:
            return () if target == self.marker else (rules.fixed_device_leak(name, value, target),)
        strays = [
            self.provenances[tensor].off_device for tensor in operands[: 1 if name in rules.FIRST_DECIDES else None]
        ]
        return tuple(dict.fromkeys(sum(strays, ()))) if all(strays) else ()

    def _with_dtype(
        self, provenance: Provenance, name: str, tensor: Tensor, operands: list[Tensor], source: Source | None
    ) -> Provenance:
        operands = operands[:1] if name in ("__setitem__", "copy_") else operands
        alike = [self.provenances[operand] for operand in operands if _precision(operand) == _precision(tensor)]
        if alike:
            inherited = tuple(dict.fromkeys(sum((other.off_dtype for other in alike), ())))
            return replace(provenance, off_dtype=inherited, widened=any(other.widened for other in alike))
        widened = tensor.dtype == torch.float64 and any(_precision(operand) for operand in operands)
        return replace(
            provenance,
            off_dtype=(rules.fixed_dtype_leak(name, described(provenance.name, tensor, source)),),
            widened=widened,
        )


def _past_the_modes(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Run one of torch's Python functions itself, while the modes still see the calls that it leads to."""
    if hasattr(torch.overrides, "redispatch_function"):
        return torch.overrides.redispatch_function(func, (), tuple(args), kwargs)
    # Torch has that from 2.13 on. Before, a copy of the function is told that nothing overrides it.
    names = func.__globals__ | dict.fromkeys(["has_torch_function", "has_torch_function_unary"], lambda _: False)
    return FunctionType(func.__code__, names, argdefs=func.__defaults__)(*args, **kwargs)


def _has_storage(tensor: Tensor) -> bool:
    return tensor.layout == torch.strided and not torch._C._functorch.is_functorch_wrapped_tensor(tensor)


def _default_device() -> Any:
    """The device of an enclosing ``with torch.device(...)``."""
    devices = [mode.device for mode in _get_current_function_mode_stack() if hasattr(mode, "device")]
    return devices[-1] if devices else DEFAULT


def _variable_name(tensor: Tensor, outermost: Any) -> str | None:
    frame: Any = currentframe()
    name = None
    while frame is not None and frame is not outermost and name is None:
        if next(live_stack(frame, frame.f_back), None) and "torch" not in frame.f_globals.get("__name__", ""):
            name = next((key for key, value in (frame.f_globals | frame.f_locals).items() if value is tensor), None)
        frame = frame.f_back
    return name


class _Functions(TorchFunctionMode):
    """Sees calls as the user wrote them, with the device that was asked for."""

    def __init__(self, watcher: Watcher) -> None:
        self.watcher = watcher

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        return self.watcher.observe(func, args, kwargs or {}, in_python=True)


class _Operators(TorchDispatchMode):
    """Sees what reaches no Python function: constructors in C++, and the inside of TorchScript."""

    def __init__(self, watcher: Watcher) -> None:
        super().__init__()
        self.watcher = watcher

    def __torch_dispatch__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        return self.watcher.observe(func, args, kwargs or {}, in_python=False)
