"""How the examples in the docstrings of src/ are run. The fixtures of tests/ are in its own conftest.py."""

import pytest
import torch


@pytest.fixture(autouse=True)
def doctest_surroundings(request):
    """An example draws the same numbers at every run, and leaves no file in the checkout."""
    if isinstance(request.node, pytest.DoctestItem):
        request.getfixturevalue("monkeypatch").chdir(request.getfixturevalue("tmp_path"))
        torch.manual_seed(0)
