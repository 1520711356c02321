"""Every hand-written gradient against autograd through its reference, and what their base class promises."""

import re
from functools import partial
from importlib import import_module
from pathlib import Path

import pytest
import torch
from support import builders, families
from torch.testing import assert_close

import covary
from covary.linalg import ClosedForm
from covary.solvers.products import tiled
from covary.variational.basis import times_lower


def training_step(name):
    objective, targets = families.objective(*families.EVERY[name]())
    return objective(targets), list(objective.parameters())


def vecchia(learns_points):
    kernel, x, y = covary.kernels.MaternKernel(), torch.rand(20, 2), torch.randn(20).requires_grad_()
    leaves = [y, *kernel.parameters(), *([x.requires_grad_()] if learns_points else [])]
    return covary.solvers.Vecchia(4).log_density(kernel(x).add_jitter(0.1), y), leaves


def local_kriging():
    kernel, x, new = covary.kernels.MaternKernel(), torch.rand(100, 2), torch.rand(80, 2).requires_grad_()
    conditional = covary.solvers.Vecchia(4, 64).condition(kernel(x).add_jitter(0.1), torch.randn(100))
    shift, covariance = conditional.predict(kernel(new), kernel(new, x))
    return shift + covariance.diagonal(), [new, *kernel.parameters()]


def tiled_product():
    kernel, x, other = covary.kernels.RBFKernel(), torch.rand(150, 2), torch.randn(150, 2).requires_grad_()
    return tiled(kernel(x)).matmul(other), [other, *kernel.parameters()]


def triangular_product():
    rows, square = torch.randn(3, 100).requires_grad_(), torch.randn(100, 100).requires_grad_()
    return times_lower(rows, square.tril()), [rows, square]


def few_point_prediction():
    model, x = builders.family("rbf", 12).eval(), torch.rand(2, 3, 4).requires_grad_()
    normal = model.requires_grad_(False)(x)
    return normal.mean.unsqueeze(-1) + normal.covariance_matrix, [x]


USES = {
    "covariance.distance._Distance": partial(training_step, "hadamard"),
    "covariance.interpolation._Gather": partial(training_step, "grid_strategy"),
    "posterior.fused._Moments": few_point_prediction,
    "covariance.tiling._DenseWithAdjoint": partial(training_step, "plain"),
    "solvers.cholesky.density._LogDensity": partial(training_step, "every_builtin"),
    "solvers.cholesky.solver.DenseHigherOrder": partial(training_step, "full_grid"),
    "solvers.compiled.density._LogDensity": partial(training_step, "rbf"),
    "solvers.low_rank.collapsed._Collapsed": partial(training_step, "sgpr"),
    "solvers.low_rank.solver._Evidence": partial(training_step, "rff"),
    "solvers.multitask.kronecker._LogDensity": partial(training_step, "kronecker"),
    "solvers.products._Product": tiled_product,
    "solvers.vecchia.density._FusedSum": partial(vecchia, learns_points=False),
    "solvers.vecchia.density._Sum": partial(vecchia, learns_points=True),
    "solvers.vecchia.posterior._Kriging": local_kriging,
    "variational.basis._TimesLower": triangular_product,
    "variational.basis._Whiten": partial(training_step, "lmc"),
    "variational.marginals._Marginals": partial(training_step, "plain"),
    "variational.nearest._Solve": partial(training_step, "neighbours"),
    "variational.projection._RootTerm": partial(training_step, "plain"),
}


def test_every_closed_form_in_the_source_has_a_use_here():
    root = Path(covary.__file__).parent
    found = {
        ".".join([*path.relative_to(root).with_suffix("").parts, name])
        for path in root.rglob("*.py")
        for name in re.findall(r"^class (\w+)\([\w.]*ClosedForm\)", path.read_text(), re.MULTILINE)
    }
    assert found == set(USES)


@pytest.mark.parametrize("name", USES)
def test_a_closed_form_has_the_value_and_gradient_of_its_reference(name, monkeypatch, set_sizes):
    set_sizes(CPU_TILE_ENTRIES=256)
    module, _, attribute = name.rpartition(".")
    form, calls = getattr(import_module(f"covary.{module}"), attribute), []

    def value_and_gradient():
        torch.manual_seed(0)
        value, leaves = USES[name]()
        return value, torch.autograd.grad(value, leaves, torch.randn_like(value), materialize_grads=True)

    def reference(*args):
        calls.append(args)
        return form.reference(*args)

    by_hand = value_and_gradient()
    monkeypatch.setattr(form, "apply", reference)
    assert_close(by_hand, value_and_gradient())
    assert calls


class Product(ClosedForm):
    """``a * b``. It logs the jitter setting that its backward pass sees, and declines if told to."""

    @staticmethod
    def reference(fixed, a, b):
        return a * b

    @staticmethod
    def forward(ctx, fixed, a, b):
        return a * b

    @staticmethod
    def backward(ctx, upstream, inputs, saved):
        ctx.fixed["tries"] = covary.settings.cholesky_max_tries.value()
        return NotImplemented if "decline" in ctx.fixed else (upstream * inputs[1], upstream * inputs[0])


@pytest.mark.parametrize("log", [{}, {"decline": True}])
def test_second_vectorized_and_declined_derivatives_are_right(log):
    inputs = torch.randn(2, 3, requires_grad=True).unbind()
    assert torch.autograd.gradcheck(partial(Product.apply, log), inputs, check_batched_grad=True)
    assert torch.autograd.gradgradcheck(partial(Product.apply, log), inputs)


def test_the_backward_pass_has_the_settings_of_the_forward_pass():
    log, a = {}, torch.ones((), requires_grad=True)
    with covary.settings.cholesky_max_tries(11):
        result = Product.apply(log, a, a)
    result.backward()
    assert log == {"tries": 11}


@pytest.mark.parametrize("inference", [False, True])
def test_an_input_that_was_changed_in_place_is_refused(inference):
    with torch.inference_mode(inference):
        b = torch.tensor(3.0)
    a = torch.ones((), requires_grad=True)
    assert torch.autograd.grad(Product.apply({}, a, b), a) == (3,)
    result = Product.apply({}, a, b)
    a.detach().add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        result.backward()
