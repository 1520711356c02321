"""The command line. Each command is a module with ``configure(parser)`` and ``run(arguments)``.

A command's docstring is its help. It imports torch inside ``run`` if at all, so that ``--help`` answers at once.
"""

import argparse
import io
import os
import sys
from collections.abc import Sequence
from typing import NoReturn

import covary
from covary.cli import inspect
from covary.errors import CovaryError
from covary.inspection.report import printable

_COMMANDS = {"inspect": inspect}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"covary: {printable(message)}. See `{self.prog} --help`.\n")


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command, and give its exit code."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    parser = _Parser(prog="covary", description="Gaussian processes on PyTorch that you can ship.")
    parser.add_argument("--version", action="version", version=f"covary {covary.__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name, module in _COMMANDS.items():
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        module.configure(command)
        command.set_defaults(run=module.run)
    arguments = parser.parse_args(argv)
    try:
        arguments.run(arguments)
        print(end="", flush=True)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or Python's last flush would complain
        return 141  # as a shell reports a program that the closed pipe ended
    except KeyboardInterrupt:
        return 130
    except (CovaryError, ImportError, MemoryError, OSError, ValueError) as error:
        print(f"covary: {printable(' '.join(str(error).splitlines()) or type(error).__name__)}", file=sys.stderr)
        return 1
    return 0
