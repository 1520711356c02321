"""Constraints, against GPyTorch and in a trace."""

import gpytorch
import pytest
import torch
from support import builders
from support.oracles import close

from covary import constraints, kernels

CONSTRAINTS = [("Positive", ()), ("GreaterThan", (0.3,)), ("LessThan", (2.0,)), ("Interval", (-1.0, 4.0))]


@pytest.mark.parametrize(("name", "bounds"), CONSTRAINTS)
def test_constraints_match_gpytorch_and_invert(name, bounds):
    ours, theirs, raw = (
        getattr(constraints, name)(*bounds),
        getattr(gpytorch.constraints, name)(*bounds),
        torch.linspace(-9, 9, 19),
    )
    close(ours.transform(raw), theirs.transform(raw), 1e-14)
    close(ours.inverse_transform(ours.transform(raw)), raw)
    assert repr(ours) == repr(theirs)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_traced_constraint_keeps_its_digits_and_gradient(dtype):
    raw = torch.tensor([-60, -18, -9, 0, 3, 19, 25, 1e4], dtype=dtype, requires_grad=True)
    constraint = constraints.Positive()
    found, expected = torch.jit.trace(lambda raw: constraint.transform(raw), raw)(raw), constraint.transform(raw)
    torch.testing.assert_close(
        builders.gradients(found, [raw]), builders.gradients(expected, [raw]), atol=0, rtol=8 * torch.finfo(dtype).eps
    )


def test_a_constraint_can_be_printed_while_it_is_exported():
    class Printing(constraints.Interval):
        def forward(self, raw):
            assert repr(self) == "Printing(...)"
            return self.transform(raw)

    raw = torch.linspace(-2, 2, 5)
    close(torch.export.export(Printing(1, 3), (raw,)).module()(raw), 1 + 2 * raw.sigmoid())


def test_constraints_start_narrow_and_load():
    kernel = kernels.RBFKernel(lengthscale_constraint=constraints.Interval(1, 3, initial_value=2.5))
    close(kernel.lengthscale.item(), 2.5)
    kernel.register_constraint("raw_lengthscale", constraints.GreaterThan(2), replace=False)
    assert [bound.item() for bound in kernel.constraint_for_parameter_name("raw_lengthscale")] == [2, 3]
    kernel.load_state_dict({"raw_lengthscale": torch.zeros(1, 1)})
    close(kernel.lengthscale.item(), 2.5)
    kernel.load_state_dict(kernel.state_dict() | {"raw_lengthscale_constraint.upper_bound": torch.tensor(8.0)})
    close(kernel.lengthscale.item(), 5.0)
