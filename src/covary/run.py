"""``python -m covary.run script.py [arguments]``, or ``-m module``: run a program with covary in GPyTorch's place."""

import os
import runpy
import sys
from pathlib import Path
from types import ModuleType

from covary import install

_USAGE = """usage: python -m covary.run script.py [arguments]
       python -m covary.run -m module [arguments]

Runs a program with `gpytorch` and `linear_operator` resolving to covary."""


def _run(arguments: list[str]) -> None:
    is_module = arguments[:1] == ["-m"]
    program = arguments[1:] if is_module else arguments
    if not program or program[0].startswith("-"):
        asked = arguments[:1] in (["-h"], ["--help"])
        print(_USAGE, file=sys.stdout if asked else sys.stderr)
        raise SystemExit(0 if asked else 2)
    if not is_module and not os.path.exists(program[0]):
        print(f"covary.run: there is no file {program[0]!r}. For a module, write -m before its name.", file=sys.stderr)
        raise SystemExit(2)
    if not is_module and not sys.flags.safe_path:  # as under `python script.py`
        sys.path[0] = os.path.dirname(os.path.realpath(program[0]))
    sys.argv[:] = program
    install()
    if is_module:
        runpy.run_module(program[0], run_name="__main__", alter_sys=True)
    elif program[0].endswith(".py"):  # run_path would leave __file__ relative, and unload __main__ before atexit
        main = sys.modules["__main__"] = ModuleType("__main__")
        main.__file__ = os.path.abspath(program[0])
        exec(compile(Path(program[0]).read_bytes(), main.__file__, "exec"), vars(main))
    else:
        runpy.run_path(program[0], run_name="__main__")


if __name__ == "__main__":
    _run(sys.argv[1:])
