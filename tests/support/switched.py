"""Checks many claims in one process under the switch, which cannot be undone in this one.

A file of claims defines functions named ``claim_*``. Run as a script, this module calls each and prints the failures.
"""

import ast
import json
import os
import runpy
import subprocess
import sys
import traceback
from functools import cache
from pathlib import Path


def claims_in(path):
    names = (getattr(node, "name", "") for node in ast.parse(Path(path).read_text()).body)
    return [name.removeprefix("claim_") for name in names if name.startswith("claim_")]


def python(*arguments, **options):
    """A finished Python process that can import the tests' helpers."""
    paths = [str(Path(__file__).parent.parent), *filter(None, [os.environ.get("PYTHONPATH")])]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(paths)}
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, env=environment, **options)


@cache
def _failures(path):
    done = python("-m", "covary.run", "-m", __name__, path)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1])


def check(path, claim):
    failure = _failures(path)[claim]
    assert failure is None, failure


if __name__ == "__main__":
    scope, failures = runpy.run_path(sys.argv[1]), {}
    for claim in sys.argv[2:] or claims_in(sys.argv[1]):
        try:
            failures[claim] = scope[f"claim_{claim}"]()
        except BaseException:  # pytest's own failures are no Exception
            failures[claim] = traceback.format_exc()
            print(claim, failures[claim], file=sys.stderr)
    print(json.dumps(failures))
