"""Tracking devices through a graph of any format, without torch.

A value "follows" if it moves to another device along with the inputs. One that does not is a "stray".
"""

from collections.abc import Iterable
from typing import NamedTuple

from covary.inspection.records import Leak, Operation, Value, unique
from covary.inspection.report import Report

DEFAULT = "the default device"
RNN_WEIGHTS = "_flat_weights"
"""A plain list, but of parameters."""

_FACTORIES = {"arange", "empty", "eye", "full", "linspace", "logspace", "ones", "rand", "randint", "randn", "randperm"}
_FACTORIES |= {"as_tensor", "hann_window", "hamming_window", "tensor", "tril_indices", "triu_indices", "zeros"}
_NUMBERS = {"size", "sym_size", "sym_numel", "numel", "dim", "len", "item", "dtype", "layout", "shape", "Bool", "Float"}
_FIRST_DECIDES = {"copy_", "copy", "expand_as", "view_as", "reshape_as", "_pack_padded_sequence"}
_INDEXING = {"index", "index_put", "index_put_"}
_GROWING = {"cat", "expand", "expand_as", "repeat", "reshape", "stack", "unsqueeze", "view"}


class _Stray(NamedTuple):
    """A value that does not follow the inputs, with the leaks that caused that. A Python number is one, without any."""

    leaks: tuple[Leak, ...] = ()
    scalar: bool = True


_NUMBER = _Stray()


class Flow:
    """Collects a graph's values in order. A stray is reported if it meets a value that follows the inputs."""

    def __init__(self) -> None:
        self.inputs: list[Value] = []
        self.operations: list[Operation] = []
        self.constants: dict[str, Value] = {}
        self.notes: list[str] = []
        self._strays: dict[str, _Stray] = {}
        self._leaks: list[Leak] = []

    def add_input(self, value: Value, number: bool = False) -> None:
        """Add an input."""
        self.inputs.append(value)
        if number:
            self._strays[value.name] = _NUMBER

    def add_constant(self, constant: Value, moves: bool) -> None:
        """Add a constant. Only parameters and buffers move with their module."""
        if self.constants.setdefault(constant.name, constant) is constant and not moves:
            self._strays[constant.name] = _Stray((_baked_constant(constant),), False) if constant.shape else _NUMBER

    def add(self, operation: Operation, device: str | None = None) -> None:
        """Add an operation, with the device that it names explicitly, if any."""
        self.operations.append(operation)
        operator = operation.operator
        if operator in _NUMBERS:
            self._strays[operation.name] = _NUMBER
            return
        deciding = self._deciding(operation)
        strays = [self._strays[name] for name in deciding if name in self._strays]
        inherited = tuple(unique(leak for stray in strays for leak in stray.leaks))
        if operator in ("cpu", "cuda"):
            device = operator
        elif operator in _FACTORIES and not (self._follows(deciding) or inherited):
            device = device or DEFAULT
        if device:
            leak = _baked_device(operation, device)
            self._strays[operation.name] = _Stray((leak,), self._is_scalar(operation))
            if device not in ("cpu", DEFAULT):  # not every machine has it
                self._leaks.append(leak)
        elif self._follows(deciding) or (operator == "device" and not deciding):  # of an unknown tensor
            bound = (stray for stray in strays if not stray.scalar or operator in ("cat", "stack"))
            self._leaks += [leak for stray in bound for leak in stray.leaks]
        else:
            self._strays[operation.name] = _Stray(inherited, self._is_scalar(operation))

    def _deciding(self, operation: Operation) -> list[str]:
        """The arguments whose device the result takes."""
        operator = operation.operator
        tensors = [name for name in operation.arguments if self._strays.get(name) != _NUMBER]
        if operator in ("to", "type_as"):
            return tensors[-1:]
        first_decides = operator in _FIRST_DECIDES or (operator in _INDEXING and self._follows(tensors[:1]))
        return tensors[:1] if first_decides else tensors

    def _is_scalar(self, operation: Operation) -> bool:
        """Where the graph records no shape, most operations on scalars give one."""
        if operation.shape is not None or operation.operator in _FACTORIES | _GROWING:
            return operation.shape == ()
        return all(name in self._strays and self._strays[name].scalar for name in operation.arguments)

    def _follows(self, names: Iterable[str]) -> bool:
        return any(name not in self._strays for name in names)

    def report(self, outputs: list[Value]) -> Report:
        """The report on all that was added. A stray among the outputs is a leak too."""
        returned = [leak for value in outputs for leak in self._strays.get(value.name, _NUMBER).leaks]
        leaks = unique([*self._leaks, *returned])
        return Report(self.inputs, outputs, self.operations, list(self.constants.values()), leaks, self.notes)


def _baked_device(operation: Operation, device: str) -> Leak:
    return Leak(
        "baked device",
        f"The graph puts the result of `{operation.operator}` on {device}, wherever its inputs are.",
        "A graph records even device=x.device as a constant. Use x.new_zeros, x.new_ones, torch.zeros_like or "
        ".type_as(x), or keep the tensor in a buffer, and capture again.",
        operation.source,
        operation.name,
    )


def _baked_constant(constant: Value) -> Leak:
    return Leak(
        "device",
        f"The graph holds the constant {constant}, which .to(device) does not move.",
        "Keep it in a buffer with register_buffer, and capture again.",
        constant.source,
        constant.name,
    )
