"""GPyTorch's settings are accepted, and each holds in its own thread."""

import threading

import gpytorch
import pytest
import torch

from covary import settings


@pytest.mark.parametrize("name", gpytorch.settings.__all__)
def test_every_setting_of_gpytorch_is_accepted_with_its_default(name):
    ours, theirs = getattr(settings, name), getattr(gpytorch.settings, name)
    if hasattr(theirs, "on"):
        assert ours.on() == theirs.on()
        with ours(ours.off()):
            assert ours.on() != theirs.on()
    elif hasattr(theirs, "_global_double_value"):
        with ours(float_value=0.5):
            assert (ours.value(torch.float32), ours.value(torch.float64)) == (0.5, theirs.value(torch.float64))
    elif hasattr(theirs, "value"):
        assert ours.value() == theirs.value()
    else:
        with ours() as entered:
            assert isinstance(entered, ours)


def test_a_setting_stays_in_its_thread():
    seen, block = [], settings.prior_mode()

    def other_thread():
        seen.append(settings.prior_mode.on())
        with block:
            seen.append(settings.prior_mode.on())

    with block:
        thread = threading.Thread(target=other_thread)
        thread.start()
        thread.join()
        seen.append(settings.prior_mode.on())
    assert (seen, settings.prior_mode.on()) == ([False, True, True], False)
