"""A traced objective follows its targets, in the model's dtype, whatever the process's default dtype is."""

import pytest
import torch
from support import families
from support.oracles import close

import covary

pytestmark = pytest.mark.filterwarnings("ignore::covary.errors.GPInputWarning")

# A deep GP draws afresh at each call, and a model of the noise refuses to be traced in training.
UNTRACEABLE = ("deep_gp", "heteroskedastic")
# SGPR warns that the trace fixes its choice of precision, which does not depend on the targets.
SGPR, may_warn = ("sgpr", "own_base", "sgpr_tasks"), pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
CASES = [pytest.param(name, marks=[may_warn] * (name in SGPR)) for name in families.EVERY if name not in UNTRACEABLE]


@pytest.mark.parametrize("default", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("name", CASES)
@pytest.mark.sweep
def test_a_trace_gives_the_eager_objective_for_other_targets(name, default):
    objective, targets = families.objective(*families.EVERY[name]())
    others = targets.flip(-1)
    for part in objective.modules():
        if hasattr(part, "compute_full_kl"):  # as in a trace. Otherwise each call estimates it from another minibatch.
            part.compute_full_kl = True
    objective(targets)  # which starts q(u)
    expected = objective(others)
    torch.set_default_dtype(default)
    with covary.settings.trace_mode():
        found = torch.jit.trace(objective, targets, check_trace=False)(others)
    assert found.dtype == torch.float64
    # A trace holds n as a tensor of integers, so n log(2 pi) is rounded to the default dtype.
    close(found, expected, 1e-8 if default == torch.float64 else 1e-6)
