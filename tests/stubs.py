"""Stubs that show type checkers the paths in `covary.compat.paths`. Run this file to rewrite them.

They form a partial stub package (PEP 561), which the wheel installs beside covary.
"""

import shutil
from pathlib import Path

from covary.compat.paths import MOVED, VIEWS

FOLDER = Path(__file__).parent.parent / "stubs" / "covary-stubs"


def files():
    """From each file's path within the folder to its text."""
    homes = MOVED | VIEWS
    found = {"py.typed": "partial\n"}
    for path, home in homes.items():
        is_package = any(other.startswith(f"{path}.") for other in homes)
        found["/".join(path.split(".")[1:]) + "/__init__" * is_package + ".pyi"] = f"from {home} import *\n"
    return found


if __name__ == "__main__":
    shutil.rmtree(FOLDER, ignore_errors=True)
    for name, text in files().items():
        (FOLDER / name).parent.mkdir(parents=True, exist_ok=True)
        (FOLDER / name).write_text(text)
