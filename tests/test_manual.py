"""The manual's code runs and its links resolve. STRESS=50 runs each page's code with 50 seeds.

The ``python`` blocks of a page run in order, as one script in an empty folder. A ``py`` block is shown and not run.
"""

import os
import re

import numpy as np
import pytest
import torch
from support.shared import ROOT

SEEDS = range(int(os.environ.get("STRESS", "1")))
PAGES = sorted([*ROOT.glob("*.md"), *(ROOT / "docs").glob("*.md")])
FENCE = re.compile(r"^```(\w*)\n(.*?)^```", re.MULTILINE | re.DOTALL)


def script(page):
    """The page's Python with all other lines blank, so that a traceback names the page's own line."""
    text = page.read_text()
    lines = [""] * text.count("\n")
    for block in FENCE.finditer(text):
        if block[1] == "python":
            first, code = text.count("\n", 0, block.start(2)), block[2].splitlines()
            lines[first : first + len(code)] = code
    return "\n".join(lines)


def prose(page):
    return FENCE.sub("", page.read_text())


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[-\s]+", "-", re.sub(r"[^\w\s-]", "", heading).strip().lower()) for heading in headings}


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("page", [page for page in PAGES if script(page).strip()], ids=lambda page: page.name)
def test_a_page_s_code_runs(page, seed, tmp_path, monkeypatch, float32):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(seed)
    np.random.seed(seed)
    exec(compile(script(page), page, "exec"), {})


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_page_s_links_resolve(page):
    broken = []
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose(page)):
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(f"{path}#{anchor}")
    assert not broken


def test_the_files_that_the_architecture_names_exist():
    present = [path for top in ("src", "tests") for path in (ROOT / top).glob("**")]
    present += [path for folder in present for path in folder.glob("*.py")]
    named = re.findall(r"`([\w/]+(?:\.py|/))`", prose(ROOT / "docs" / "architecture.md"))
    assert named and not [name for name in named if not any(path.match(name) for path in present)]
