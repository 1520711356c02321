"""Fits to stop and resume."""

from contextlib import contextmanager
from unittest import mock

import pytest
import torch

from covary.training.checkpoints import Checkpoint


@contextmanager
def interrupted_at_write(count, member=0):
    """Ctrl-C, once a checkpoint has been written this many times from that member of a list on, at the next write."""
    write, written = Checkpoint._write, []

    def counted(self, path):
        if len(written) == count:
            raise KeyboardInterrupt
        write(self, path)
        written.extend([path] * (self.position >= member))

    with mock.patch.object(Checkpoint, "_write", counted), pytest.raises(KeyboardInterrupt):
        yield


def assert_identical(found, expected):
    assert found["report"] == expected["report"]
    assert torch.equal(found["parameters"], expected["parameters"])
    assert torch.equal(found["prediction"], expected["prediction"])
