"""Waiting for a GPU once, where the code has many questions for it.

To branch on a tensor, the host must wait until the device has run everything before. Under a `Speculation`,
`read_flag` guesses instead, as a processor predicts a branch. All the guesses are checked in one read at the end, and
if any was wrong, the work is done again without guessing. So the result is always that of the plain code.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, suppress
from typing import TypeVar

import torch
from torch import Tensor

from covary import settings
from covary._runtime import sizes
from covary._runtime.capture import needs_plain_autograd, unwrapped
from covary._runtime.randomness import generators

T = TypeVar("T")


class _Questions:
    """The flags that one run has asked about, in order. ``expected`` has an earlier run's answers, or None."""

    def __init__(self, device: torch.device, expected: Sequence[bool] | None) -> None:
        self.device, self.expected = device, expected
        self.answers: list[bool] = []
        self.flags: list[Tensor] = []
        self.guesses: list[bool] = []

    def answer(self, flag: Tensor, usually: bool | None) -> bool:
        guess = None if self.expected is None else next(iter(self.expected[len(self.answers) :]), usually)
        # What handles an unusual answer, such as a warning or an error, must not happen on a guess.
        if guess is None or usually not in (None, guess):
            guess = bool(flag)
        else:
            self.flags.append(flag.reshape(1))
            self.guesses.append(guess)
        self.answers.append(guess)
        return guess


class _open_questions(settings.ValueSetting):
    """As a setting, they reach the thread that runs a GPU's backward pass."""


def read_flag(flag: Tensor, usually: bool | None = None) -> bool:
    """``bool(flag)``, or under a `Speculation` a guess at it. Neither branch may leave anything behind.

    Args:
        flag: One boolean, which may be wrapped by a transform.
        usually: For a check, its answer when all is well. Without it, the guess is the last run's answer.
    """
    flag = unwrapped(flag)
    questions = None if flag.is_cpu else _open_questions.value()
    return bool(flag) if questions is None or flag.device != questions.device else questions.answer(flag, usually)


def all_equal(firsts: Sequence[Tensor], seconds: Sequence[Tensor]) -> bool:
    """``torch.equal`` for all the pairs, each of one shape, dtype and device. It reads each device once."""
    if not firsts or firsts[0].is_cpu:
        return all(map(torch.equal, firsts, seconds))
    groups: dict[object, list[tuple[Tensor, Tensor]]] = {}
    for i, (first, second) in enumerate(zip(firsts, seconds, strict=True)):
        key = (first.device, first.dtype) if first.numel() < sizes.FINITE_CHECK_ENTRIES else i
        groups.setdefault(key, []).append((first.detach().flatten(), second.detach().flatten()))
    flags: dict[torch.device, list[Tensor]] = {}
    for pairs in groups.values():  # small tensors are compared together, to save launches
        first, second = pairs[0] if len(pairs) == 1 else (torch.cat(side) for side in zip(*pairs, strict=True))
        flags.setdefault(first.device, []).append((first == second).all())
    return all(torch.stack(each).all() for each in flags.values())


def with_one_read(action: Callable[[], T], like: Tensor) -> T:
    """``action()``, whose checks share one read of ``like``'s device. It may run twice, so must change nothing."""
    if like.is_cpu or needs_plain_autograd() or torch.compiler.is_compiling() or is_speculating():
        return action()
    questions = _Questions(like.device, ())
    with suppress(Exception):  # it may come from a wrong guess. If not, it will be raised again.
        result = _asking(questions, action)
        if not questions.flags or torch.cat(questions.flags).tolist() == questions.guesses:
            return result
    return action()


def _asking(questions: _Questions, action: Callable[[], T]) -> T:
    try:
        with _open_questions(questions):
            return action()
    finally:
        questions.expected = None  # a backward pass may restore the setting, after the guesses have been checked


class Speculation:
    """Repeats an evaluation, such as an objective with its gradient, with one read of the device each time.

    Args:
        device: Where the work is. On the CPU nothing is guessed.
        buffers: What an evaluation changes besides the random state, such as running statistics.
        enabled: False never guesses.
    """

    def __init__(self, device: torch.device, buffers: Sequence[Tensor] = (), enabled: bool = True) -> None:
        self.device, self.buffers, self.enabled = device, buffers, enabled and device.type != "cpu"
        self.answers: list[bool] | None = None

    def fetch(self, evaluate: Callable[[], Tensor]) -> Tensor:
        """The floating-point vector that ``evaluate`` returns, on the CPU."""
        if not self.enabled:
            return evaluate().detach().cpu()
        if self.answers is not None and (found := self._guessing(evaluate)) is not None:
            return found
        questions = _Questions(self.device, None)
        found = _asking(questions, evaluate).detach().cpu()
        self.answers = questions.answers
        return found

    def _guessing(self, evaluate: Callable[[], Tensor]) -> Tensor | None:
        """The result; or None, with its effects undone, if a guess was wrong."""
        states = [(generator, generator.get_state()) for generator in generators(self.device)]
        copies, questions = [buffer.clone() for buffer in self.buffers], _Questions(self.device, self.answers)
        with suppress(Exception):
            result = _asking(questions, evaluate).detach()
            flags = [torch.cat(questions.flags).to(result)] if questions.flags else []
            found, answers = torch.cat([result, *flags]).cpu().tensor_split([len(result)])
            if answers.tolist() == questions.guesses:
                self.answers = questions.answers
                return found
        for generator, state in states:
            generator.set_state(state)
        for buffer, copy in zip(self.buffers, copies, strict=True):
            buffer.data.copy_(copy)
        return None


def is_speculating() -> bool:
    """Whether `read_flag` may guess."""
    return _open_questions.value() is not None


def without_guessing() -> AbstractContextManager[object]:
    """A block for checks that guard an index or stored state. A bad index would end the GPU's whole session."""
    return _open_questions(None)
