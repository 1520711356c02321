"""Speaking to the user. Their own text is never markup, and cannot steer the terminal."""

import logging
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from rich.console import Console
from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

from covary.inspection.report import printable

_RUNS_SHOWN = 5


class Terminal(Console):
    def __init__(self, stderr: bool = False) -> None:
        super().__init__(stderr=stderr, markup=False, emoji=False, highlight=False)

    def say(self, text: str = "", style: str | None = None) -> None:
        self.print(printable(text), style=style, soft_wrap=True)

    def on_broken_pipe(self) -> None:
        raise BrokenPipeError


class Messages(logging.Handler):
    """Progress and warnings, on standard error. A terminal shows one line of progress, and a log shows every stage."""

    def __init__(self) -> None:
        super().__init__()
        self.terminal = Terminal(stderr=True)
        self.warnings: list[str] = []
        self.progress = Progress(
            SpinnerColumn("line"),
            TextColumn("{task.description}", markup=False),
            TimeElapsedColumn(),
            console=self.terminal,
            transient=True,
            redirect_stdout=False,
        )
        self.task = self.progress.add_task("", total=None)

    def emit(self, record: logging.LogRecord) -> None:
        self.stage(record.getMessage())

    def stage(self, text: str, logged: bool = True) -> None:
        if self.terminal.is_interactive:
            self.progress.update(self.task, description=printable(text))
            self.progress.start()
        elif logged:
            self.terminal.say(text)

    def pause(self) -> None:
        """Clear the line of progress, before writing to standard output."""
        if self.progress.live.is_started:
            self.progress.stop()

    def warn(self, message: Any, *_where: Any) -> None:
        text = " ".join(str(message).splitlines())
        if text not in self.warnings:
            self.warnings.append(text)
            self.terminal.say(f"Warning: {text}", "yellow")


@contextmanager
def messages() -> Iterator[Messages]:
    """Takes over Python's warnings, and the estimators' log."""
    handler, logger = Messages(), logging.getLogger("covary.sklearn")
    level = logger.level
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    try:
        with warnings.catch_warnings():
            for category in (DeprecationWarning, FutureWarning):  # for programmers
                warnings.simplefilter("ignore", category)
            warnings.showwarning = handler.warn  # type: ignore[assignment]
            yield handler
    finally:
        handler.pause()
        logger.removeHandler(handler)
        logger.setLevel(level)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def at_lines(lines: Sequence[int], total: int | None = None) -> str:
    """Such as "lines 3, 8-12 and 40 more". ``total`` is their number, if only the first are given."""
    total, runs = total or len(lines), list[list[int]]()
    for line in lines:
        if runs and line == runs[-1][1] + 1:
            runs[-1][1] = line
        elif len(runs) < _RUNS_SHOWN:
            runs.append([line, line])
        else:
            break
    more = total - sum(last - first + 1 for first, last in runs)
    listed = ", ".join(str(first) if first == last else f"{first}-{last}" for first, last in runs)
    return f"line{'s' * (total != 1)} {listed}" + f" and {more:,} more" * bool(more)
