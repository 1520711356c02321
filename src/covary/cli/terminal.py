"""Output to the terminal. The user's own text is never read as markup, and its control characters are escaped."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from rich.console import Console
from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

from covary.inspection.records import printable


class Terminal(Console):
    """A Rich console for plain text."""

    def __init__(self, stderr: bool = False) -> None:
        super().__init__(stderr=stderr, markup=False, emoji=False, highlight=False)

    def say(self, text: str = "", style: str | None = None) -> None:
        self.print(printable(text), style=style, soft_wrap=True)

    def say_lines(self, text: str) -> None:
        for line in text.splitlines():
            self.say(line)

    def on_broken_pipe(self) -> None:
        raise BrokenPipeError


class Messages(logging.Handler):
    """Progress and warnings, on standard error. A terminal shows one line of progress, and a log shows every stage."""

    def __init__(self) -> None:
        super().__init__()
        self.terminal, self._output = Terminal(stderr=True), Terminal()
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

    @contextmanager
    def relaying(self) -> Iterator[None]:
        """Show the log of a fit as stages."""
        logger = logging.getLogger("covary.sklearn")
        level = logger.level
        logger.addHandler(self)
        logger.setLevel(logging.INFO)
        try:
            yield
        finally:
            logger.removeHandler(self)
            logger.setLevel(level)

    def stage(self, text: str, logged: bool = True) -> None:
        """Show what is being done now. Off a terminal, it is printed only if ``logged``."""
        if self.terminal.is_interactive:
            self.progress.update(self.task, description=printable(text))
            self.progress.start()
        elif logged:
            self.terminal.say(text)

    def pause(self) -> None:
        if self.progress.live.is_started:
            self.progress.stop()

    def output(self) -> Terminal:
        """Standard output, after clearing the progress line."""
        self.pause()
        return self._output

    def warn(self, message: Any, *_where: Any) -> None:
        text = " ".join(str(message).splitlines())
        if text not in self.warnings:
            self.warnings.append(text)
            self.terminal.say(f"Warning: {text}", "yellow")


@contextmanager
def messages() -> Iterator[Messages]:
    """Route Python's warnings to a `Messages`, for the length of the block."""
    handler = Messages()
    try:
        with warnings.catch_warnings():
            for category in (DeprecationWarning, FutureWarning):  # for programmers
                warnings.simplefilter("ignore", category)
            warnings.showwarning = handler.warn  # type: ignore[assignment]
            yield handler
    finally:
        handler.pause()
