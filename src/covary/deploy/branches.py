"""Code of the user's that takes tensors' values into Python, as no graph can: to check them, log them, or branch.

`settled_reads` refuses a model whose result depends on such a read. `answering` then gives the exporters, whose tensors
have no values, the answers that the reads had.
"""

import copy
import dis
import sys
import traceback
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from itertools import count
from types import CodeType, FrameType
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from covary.deploy.user_code import is_library_module
from covary.errors import ExportError

_TESTS = {"__bool__", "__contains__", "is_nonzero", "equal", "allclose"}
_VALUES = {"__float__", "__int__", "__index__", "__complex__", "__array__", "__dlpack__", "item", "tolist", "numpy"}
_SELECTIONS = {"nonzero", "argwhere", "masked_select", "__getitem__", "where"}
_SHIFTS = [sign * 4.0**power for power in (15, *range(-5, 15)) for sign in (1, -1)]


class Read(NamedTuple):
    """One place at which values leave torch, or at which a mask sets a size. A model's copies share it."""

    operation: str
    stack: tuple[tuple[CodeType, int], ...]
    """The user's frames, innermost first, each with the offset of its instruction."""
    caller: tuple[CodeType, int]
    """The frame that made the call, which is torch's own if the user's code has called one that validates."""
    follows: tuple[bool, ...]
    """Whether each operand derives from the inputs."""

    @property
    def place(self) -> str:
        code, offset = self.stack[0]
        return f"{code.co_name}, line {next(line for _, end, line in code.co_lines() if offset < end)}"


Answers = dict[Read, list[Any]]
Predict = Callable[..., Any]


class _Tracker(TorchFunctionMode):
    """Tracks which tensors derive from the inputs, and hands each `Read` of the user's to `answer`."""

    def __init__(self, inputs: Sequence[Tensor]) -> None:
        super().__init__()
        self.following = {id(x): x for x in inputs}

    def answer(self, read: Read, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        raise NotImplementedError

    def note(self, func: Any, operands: list[Any], changed: list[Tensor], follows: bool) -> None:
        """Called after each operation."""

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", "").partition(".")[0], kwargs or {}
        operands = tree_leaves((args, kwargs))
        follows = tuple(id(each) in self.following for each in operands if isinstance(each, Tensor))
        is_read = name in _TESTS or name in _VALUES or (name in _SELECTIONS and self._selects(name, operands))
        if is_read and (stack := tuple(_users_frames(sys._getframe(1)))):
            caller = next(_frames(sys._getframe(1)))
            result = self.answer(Read(name, stack, (caller.f_code, caller.f_lasti), follows), func, args, kwargs)
        else:
            result = func(*args, **kwargs)
        changed = [
            each for each in (operands[:1] if name == "__setitem__" else tree_leaves(result)) if torch.is_tensor(each)
        ]
        if any(follows):
            # Writing to a view, as in x[:, 0].copy_(y), writes to its base too.
            in_place = name == "__setitem__" or (name.endswith("_") and not name.endswith("__"))
            bases = [each._base for each in changed if in_place and each._base is not None]
            self.following |= {id(each): each for each in (*changed, *bases)}
        self.note(func, operands, changed, any(follows))
        return result

    def _selects(self, name: str, operands: list[Any]) -> bool:
        """Whether the inputs' values set the size of the result."""
        if name in ("nonzero", "argwhere", "where"):
            return id(operands[0]) in self.following and (name != "where" or len(operands) == 1)
        return any(id(each) in self.following and each.dtype == torch.bool for each in operands[1:])


def _frames(start: FrameType) -> Iterator[FrameType]:
    """The stack, without the frames of torch function modes."""
    return (frame for frame, _ in traceback.walk_stack(start) if "torch_function" not in frame.f_code.co_name)


def _users_frames(start: FrameType) -> Iterator[tuple[CodeType, int]]:
    """The user's part of the stack, below the pipeline. It is empty if the library itself made the call."""
    found = False
    for frame in _frames(start):
        module = frame.f_globals.get("__name__", "")
        if module == "covary.deploy.pipeline" or (module.startswith("covary.") and not found):
            return
        if not is_library_module(module):
            found = True
            yield frame.f_code, frame.f_lasti


class _Trial(_Tracker):
    """One watched prediction. The read ``altered`` is given the answer ``change``, or that shift of its values."""

    def __init__(self, predict: Predict, inputs: Sequence[Tensor], altered: Read | None = None, change: float = 0):
        points = [x.clone() for x in inputs]
        super().__init__(points)
        self.altered, self.change = altered, change
        self.answers: Answers = defaultdict(list)
        self.open: dict[Read, list[Any]] = {}
        """The operands of each read whose answer other inputs could change."""
        self.expressions: dict[Any, int] = {}
        self.numbers: dict[tuple[int, int], tuple[int, Tensor]] = {}
        self.fresh, self.calls, self.steps = count(), 0, 0
        with self:
            outputs = predict(*points)
        self.outputs = tree_leaves(outputs)

    def _number(self, operand: Any) -> Any:
        """Equal for two tensors that the same operations made from the same tensors, and so equal at any input."""
        if not isinstance(operand, Tensor):
            plain = isinstance(operand, int | float | str | slice | torch.dtype | torch.device | None)
            return repr(operand) if plain or operand is ... else next(self.fresh)
        return self.numbers.setdefault(_state_of(operand), (next(self.fresh), operand))[0]

    def note(self, func: Any, operands: list[Any], changed: list[Tensor], follows: bool) -> None:
        self.calls += follows
        self.steps += follows and any(each.numel() > 1 for each in changed)
        expression = (func, *map(self._number, operands)) if changed else ()
        for position, each in enumerate(changed):
            number = self.expressions.setdefault((position, *expression), next(self.fresh))
            self.numbers.setdefault(_state_of(each), (number, each))

    def answer(self, read: Read, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        compares = read.operation in ("equal", "allclose") and len(args) >= 2
        is_open = any(read.follows) and not (compares and self._number(args[0]) == self._number(args[1]))
        if is_open:
            self.open.setdefault(read, list(args))
        if is_open and read == self.altered:
            if read.operation in _TESTS:
                return bool(self.change)
            args = self._changed(read, args)
        result = func(*args, **kwargs)
        self.answers[read].append(result)
        return result

    def _changed(self, read: Read, args: Sequence[Any]) -> Sequence[Any]:
        first, *others = args
        if read.operation in _VALUES:
            return [~first if first.dtype == torch.bool else (first.double() + self.change).to(first.dtype), *others]

        def filled(each: Any) -> Any:
            if isinstance(each, tuple):
                return tuple(map(filled, each))
            return torch.full_like(each, self.change) if torch.is_tensor(each) and each.dtype == torch.bool else each

        return [first, *map(filled, others)] if others else [torch.full_like(first, self.change)]


def _state_of(tensor: Tensor) -> tuple[int, int]:
    return id(tensor), 0 if tensor.is_inference() else tensor._version


def depends_on_reads(predict: Predict, inputs: Sequence[Tensor]) -> bool:
    """Whether the user's code takes into Python anything that other inputs could change."""
    return bool(_Trial(predict, inputs).open)


def settled_reads(
    predict: Predict, inputs: Sequence[Tensor], stored: Sequence[Sequence[Tensor]]
) -> tuple[Answers, list[str]]:
    """Refuse code that takes a value of its inputs into Python, and then computes something that depends on it.

    Each such read is tried with other answers. One that changes nothing only logs, and one that leads to a ``raise``
    only checks.

    Args:
        predict: The model's call.
        inputs: A few points.
        stored: Whole inputs that the model holds, such as its training inputs, which a ``torch.equal`` may look for.

    Returns:
        The answer of each read, for `answering`, and notes on what a file leaves out.
    """
    if not _Trial(predict, inputs).answers:
        return {}, []
    usual, notes = _Trial(predict, inputs), []  # after anything that only a first call does
    for read, operands in usual.open.items():
        if read.operation in ("equal", "allclose") and not all(usual.answers[read]):
            if _agrees_where_equal(predict, read, stored):
                continue
            if operands[0].shape != operands[1].shape:  # so that the other branch cannot be tried
                notes.append(f"The file takes the tensors that are compared in {read.place}, to be different.")
                continue
        if _is_check(predict, inputs, read, usual):
            notes.append(f"A file cannot raise, so it leaves out the check in {read.place}.")
    return dict(usual.answers), list(dict.fromkeys(notes))


def _agrees_where_equal(predict: Predict, read: Read, stored: Sequence[Sequence[Tensor]]) -> bool:
    """Whether some stored inputs make the tensors equal. Raises unless that branch is only a shortcut."""
    for inputs in stored:
        try:
            if not any((taken := _Trial(predict, inputs)).answers.get(read, ())):
                continue
        except Exception:  # the model takes other inputs than it holds
            continue
        for found, want in zip(_Trial(predict, inputs, read, False).outputs, taken.outputs, strict=True):
            if not torch.allclose(found, want, 0, 1e-7 * want.abs().max().item(), equal_nan=True):
                raise _refusal(read)
        return True
    return False


def _is_check(predict: Predict, inputs: Sequence[Tensor], read: Read, usual: _Trial) -> bool:
    """Whether another answer makes the code raise on purpose. Raises if another answer does anything else."""
    raises = False
    for change in _SHIFTS if read.operation in _VALUES else (False, True):
        try:
            trial = _Trial(predict, inputs, read, change)
        except Exception as error:
            if _is_deliberate(error):
                raises = True
            elif read.operation not in _SELECTIONS:  # a mask that was changed in one place need not fit the next
                raise _refusal(read) from None
            continue
        if read.operation in _SELECTIONS:  # a graph can select, if it then does the same with any number of entries
            same = trial.calls == usual.calls
        else:
            pairs = zip(trial.outputs, usual.outputs, strict=True)
            same = trial.steps == usual.steps and all(torch.equal(a.nan_to_num(), b.nan_to_num()) for a, b in pairs)
        if not same:
            raise _refusal(read)
    return raises


def _is_deliberate(error: Exception) -> bool:
    """Whether it comes from a ``raise`` or ``assert`` outside the library, or from building the message of one."""
    last = error.__traceback__
    while last and last.tb_next and last.tb_next.tb_frame.f_code.co_name != "__torch_function__":
        last = last.tb_next
    if last is None or last.tb_frame.f_globals.get("__name__", "").startswith("covary."):
        return False
    ahead = (step.opname for step in dis.get_instructions(last.tb_frame.f_code) if step.offset >= last.tb_lasti)
    endings = (name for name in ahead if name.startswith(("RAISE", "STORE", "RETURN", "POP_", "JUMP")))
    return next(endings, None) == "RAISE_VARARGS"


def _refusal(read: Read) -> ExportError:
    return ExportError(
        f"The model takes values of its inputs out of torch, in {read.place}: to branch on them, or into NumPy or a "
        "Python number. A file would keep the values of one example.\n"
        "Use torch.where for a branch, and torch's own operations for a scaler. covary.freeze serves it as it is."
    )


class _Replay(_Tracker):
    def __init__(self, answers: Answers, inputs: Sequence[Tensor]) -> None:
        super().__init__(inputs)
        self.pending = {read: list(each) for read, each in answers.items() if read.operation not in _SELECTIONS}

    def answer(self, read: Read, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if not (pending := self.pending.get(read)):
            return func(*args, **kwargs)
        return copy.copy(pending.pop(0) if len(pending) > 1 else pending[0])


def answering(answers: Answers, inputs: Sequence[Tensor]) -> AbstractContextManager[Any]:
    """A block in which a prediction at these inputs reads no values, and gets the ``answers`` instead."""
    return _Replay(answers, inputs) if answers else nullcontext()
