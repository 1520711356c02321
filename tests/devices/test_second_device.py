"""The stand-in device is as strict as the device tests need it to be."""

import threading

import pytest
import torch
from support.second_device import like_apple, second_device, with_own_generator


def test_it_takes_cpu_scalars_and_indices_but_no_other_cpu_operand():
    with second_device() as device:
        x = torch.arange(3.0, device=device)
        assert (x * torch.tensor(2.0))[torch.tensor([2, 0])].tolist() == [4, 0]
        for mixed in (lambda: x + torch.ones(3), lambda: torch.ones(3)[x.long()], lambda: torch.zeros(()).add_(x[0])):
            with pytest.raises(RuntimeError, match="on the CPU"):
                mixed()
        with pytest.raises(TypeError, match="numpy"):
            x.numpy()


def test_a_module_that_moves_there_keeps_its_parameter_objects():
    layer = torch.nn.Linear(2, 2)
    weight = layer.weight
    with second_device() as device:
        assert layer.to(device).weight is weight and weight.device == device


def test_its_backward_pass_runs_on_another_thread():
    with second_device() as device:
        x, threads = torch.ones(2, device=device, requires_grad=True), []
        x.register_hook(lambda _: threads.append(threading.get_ident()))
        x.square().sum().backward()
    assert x.grad.tolist() == [2, 2] and threads != [threading.get_ident()]


def test_like_apple_s_it_cannot_widen_even_in_a_backward_pass():
    with second_device() as device, like_apple():
        wide = torch.ones(2, dtype=torch.float64, requires_grad=True)
        x = wide.to(device, torch.float32)
        for widening in (x.double, lambda: x.to("cpu", torch.float64), x.sum().backward):
            with pytest.raises(TypeError, match="no float64"):
                widening()


def test_its_own_generator_is_apart_from_the_cpu_s():
    before = torch.get_rng_state()
    with second_device() as device, with_own_generator():
        assert torch.rand((), device=device) != torch.rand((), device=device)
    assert torch.equal(torch.get_rng_state(), before)
