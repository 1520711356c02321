"""Guessing at a device's answers changes how often it is read, and nothing else."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support.second_device import DEVICE, counting, second_device

from covary._runtime.checks import require_finite
from covary._runtime.speculation import Speculation, all_equal, read_flag, with_one_read, without_guessing
from covary.errors import NanError


def branching(x, counter, ask):
    """Its path, and so the number of its questions, depends on x. It draws numbers and changes the counter."""
    counter += 1
    total = torch.rand(1, device=x.device) + counter
    for entry in x:
        if not ask(entry != 0, True):
            raise ZeroDivisionError
        if ask(entry > 1, None):
            break
        total = total + 1 / entry if ask(entry > 0, None) else total * entry
    return total


@settings(max_examples=25)
@given(st.lists(st.lists(st.sampled_from([-2.0, -1.0, 0.0, 0.5, 1.0, 3.0]), min_size=1, max_size=3), max_size=6))
def test_a_run_of_evaluations_gives_the_plain_results_errors_and_side_effects(inputs):
    def outcomes(device, fetch, counter, ask):
        torch.manual_seed(0)
        for x in (torch.tensor(each, device=device) for each in inputs):
            try:
                yield fetch(lambda x=x: branching(x, counter, ask)).item()
            except ZeroDivisionError:
                yield "refused"

    expected = [*outcomes("cpu", lambda evaluate: evaluate(), torch.zeros(1), lambda flag, _: bool(flag))]
    with second_device():
        counter = torch.zeros(1, device=DEVICE)
        assert [*outcomes(DEVICE, Speculation(DEVICE, [counter]).fetch, counter, read_flag)] == expected


def test_an_evaluation_that_goes_the_last_one_s_way_is_read_once():
    with second_device():
        x, speculation = torch.tensor([0.5, -1.0, 3.0], device=DEVICE), Speculation(DEVICE)
        speculation.fetch(lambda: branching(x, 0, read_flag))
        with counting() as work:
            speculation.fetch(lambda: branching(0.9 * x, 0, read_flag))
    assert work.waits == 1


def test_checks_that_share_a_read_still_name_the_first_cause():
    def checks():
        for name, tensor in tensors.items():
            require_finite({name: tensor}, "")

    with second_device():
        tensors = {name: torch.ones(3, device=DEVICE) for name in "abc"}
        with counting() as work:
            with_one_read(checks, tensors["a"])
        assert work.waits == 1
        tensors["b"][1] = tensors["c"][0] = torch.nan
        with pytest.raises(NanError, match="b holds 1 NaN"):
            with_one_read(checks, tensors["a"])


@pytest.mark.parametrize("changed", [None, 0, 1, 2, 3])
def test_tensors_of_any_sizes_and_dtypes_are_compared_in_one_read(changed):
    with second_device():
        firsts = [t.to(DEVICE) for t in (torch.rand(()), torch.rand(70, 70).T, torch.tensor([2**60]), torch.rand(2, 3))]
        seconds = [tensor + (i == changed) for i, tensor in enumerate(firsts)]
        with counting() as work:
            assert all_equal(firsts, seconds) == (changed is None)
    assert work.waits == 1


def test_a_check_that_guards_an_index_is_never_passed_on_a_guess():
    def guarded():
        with without_guessing():
            require_finite({"x": x}, "")
        reached.append(True)

    with second_device(), pytest.raises(NanError):
        x, reached = torch.full((2,), torch.nan, device=DEVICE), []
        with_one_read(guarded, x)
    assert not reached
