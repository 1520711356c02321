"""The command line. `commands` declares it, and imports nothing heavy until a command runs."""

import io
import os
import sys
from collections.abc import Sequence

from covary._runtime.extras import require
from covary.errors import CovaryError
from covary.inspection.records import printable


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command, and give its exit code."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        code = _run(list(sys.argv[1:] if argv is None else argv))
        print(end="", flush=True)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or Python's last flush would complain
        return 141  # as a shell reports a program that the closed pipe ended
    except KeyboardInterrupt:
        return 130
    except (ImportError, MemoryError, OSError, RuntimeError, ValueError) as error:
        if _is_device_full(error):
            _complain("The GPU is out of memory. Free some, or use --device cpu.")
        elif isinstance(error, RuntimeError) and not isinstance(error, CovaryError):
            raise
        elif isinstance(error, OSError) and error.filename:
            _complain(f"{error.filename}: {error.strerror}.")
        else:
            _complain(str(error) or type(error).__name__)
        return 1
    return code


def _run(arguments: list[str]) -> int:
    typer = require("typer", "cli", "The command line")
    command = typer.main.get_command(require("covary.cli.commands", "cli", "The command line").app)
    try:
        # Typer's own main() would draw errors in a box, unescaped, and hide a closed pipe.
        with command.make_context("covary", arguments) as context:
            command.invoke(context)
    except typer.Exit as stop:
        return int(stop.exit_code)
    except typer.BadParameter.__base__ as error:  # UsageError, whose module depends on Typer's version
        where = error.ctx.command_path if error.ctx else "covary"
        _complain(f"{error.format_message().rstrip('.')}. See `{where} --help`.")
        return 2
    return 0


def _is_device_full(error: Exception) -> bool:
    if "torch" not in sys.modules:  # slow to import, and then no GPU was used
        return False
    from covary._runtime.memory import is_device_full

    return is_device_full(error)


def _complain(message: str) -> None:
    print(f"covary: {printable(' '.join(message.splitlines()))}", file=sys.stderr)
