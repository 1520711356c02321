"""Fits to stop and resume."""

import torch


def assert_identical(found, expected):
    assert found["report"] == expected["report"]
    assert torch.equal(found["parameters"], expected["parameters"])
    assert torch.equal(found["prediction"], expected["prediction"])
