"""The manual's build runs each tutorial in a process of its own, and fails with it."""

import os
import subprocess
import sys

import pytest
from support.shared import ROOT

pytest.importorskip("mkdocs_gallery")
pytestmark = pytest.mark.slow

CONFIG = f"""
site_name: test
theme: material
use_directory_urls: false
hooks: [{ROOT / "docs" / "gallery.py"}]
nav: [tutorials]
plugins:
  - gallery: {{examples_dirs: examples, gallery_dirs: docs/tutorials, filename_pattern: "^$", reset_modules: []}}
"""


def build(folder, **tutorials):
    for name in "docs", "examples":
        (folder / name).mkdir(exist_ok=True)
    (folder / "mkdocs.yml").write_text(CONFIG)
    (folder / "examples" / "README.md").write_text("# Tutorials\n")
    for name, code in tutorials.items():
        (folder / "examples" / f"{name}.py").write_text(f'"""# {name}"""\n\n{code}\n')
    command = [sys.executable, "-m", "mkdocs", "build"]
    return subprocess.run(command, cwd=folder, env=os.environ | {"TUTORIALS": ""}, capture_output=True, text=True)


def test_the_switch_does_not_reach_the_next_tutorial(tmp_path):
    first = "import covary\ncovary.install()"
    second = "import os, sys\nprint('switched:', 'covary' in sys.modules, os.environ.get('PYTHONPATH'))"
    done = build(tmp_path, a=first, b=second)
    assert done.returncode == 0, done.stderr
    assert f"switched: False {os.environ.get('PYTHONPATH')}\n" in (tmp_path / "site/tutorials/b.html").read_text()


def test_a_tutorial_that_passed_before_and_has_not_changed_still_fails_the_build(tmp_path):
    needed = tmp_path / "needed"
    needed.touch()
    code = f"open({str(needed)!r}).close()"
    assert build(tmp_path, a=code).returncode == 0
    needed.unlink()
    done = build(tmp_path, a=code)
    assert done.returncode and "FileNotFoundError" in done.stderr and "a.py failed" in done.stderr
