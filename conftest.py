"""What holds for the examples in the docstrings of src/ too. The fixtures of tests/ are in its own conftest.py."""

import os
import sys

import pytest
import torch

# ONNX Runtime and OpenVINO report to their makers when they are imported. OpenVINO has a stub for a missing module.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
sys.modules["openvino_telemetry"] = None


@pytest.fixture(autouse=True)
def doctest_surroundings(request):
    """An example draws the same numbers at every run, and leaves no file in the checkout."""
    if isinstance(request.node, pytest.DoctestItem):
        request.getfixturevalue("monkeypatch").chdir(request.getfixturevalue("tmp_path"))
        torch.manual_seed(0)
