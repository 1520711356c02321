"""A prediction's derivatives are those of the call, in everything that it depends on, against finite differences."""

import copy
import gc
import types
import weakref
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
from support import builders, families, oracles
from support.oracles import close
from torch.utils._python_dispatch import TorchDispatchMode

import covary
from covary import kernels, settings, solvers

pytestmark = pytest.mark.filterwarnings("ignore::covary.errors.GPInputWarning")


def solved_by(solver, count=14, features=2, kernel=None):
    x = torch.rand(count, features)
    model = builders.Exact(x, torch.sin(4 * x.sum(-1)), kernel or kernels.ScaleKernel(kernels.MaternKernel(2.5)))
    model.solver = solver
    return model, None, None, None


MODELS = families.EVERY | {
    "conjugate_gradients": lambda: solved_by(solvers.ConjugateGradients(prediction_tolerance=1e-12)),
    "vecchia": lambda: solved_by(solvers.Vecchia(2)),
    "state_space": lambda: solved_by(solvers.StateSpace(), features=1),
}


class Case:
    """A model in eval mode, test points, and every tensor that its prediction depends on smoothly."""

    def __init__(self, name):
        self.model, x, _, _ = MODELS[name]()
        self.model.eval()
        if name == "deep":  # its features are clamped, with a kink at the outermost training point
            self.model.bounds.min_val.sub_(1), self.model.bounds.max_val.add_(1)
        given = self.model.train_inputs if x is None else [x]
        self.query = [x[..., :3, :].clone() for x in given]
        self.query[0] += 0.03 * torch.rand_like(self.query[0]) * (self.query[0] != self.query[0].round())
        self.value()
        # The gradient of natural parameters is by design not their slope, and neither is that of a grid's bounds.
        self.learned = [p for key, p in self.model.named_parameters() if "natural" not in key]
        if x is None:
            self.learned += [self.model.train_targets.requires_grad_()]
            self.learned += [] if name in ("full_grid", "additive_ski") else [given[0].requires_grad_()]

    def predict(self):
        torch.manual_seed(3)
        return self.model(*self.query)

    def value(self, prediction=None):
        prediction = self.predict() if prediction is None else prediction
        return prediction.mean.sin().sum() + prediction.variance.sqrt().sum() + prediction.covariance_matrix.cos().sum()

    def slopes(self, tensors, prediction=None, **options):
        value = self.value(prediction)
        return torch.autograd.grad(value, tensors, allow_unused=True, materialize_grads=True, **options)


def directions(tensors):
    """Whole numbers stay where they are, because they may be labels."""
    generator = torch.Generator().manual_seed(5)
    is_free = [isinstance(t, torch.nn.Parameter) | (t != t.round()) for t in tensors]
    return [torch.randn(t.shape, generator=generator) * free for t, free in zip(tensors, is_free, strict=True)]


def dot(first, second):
    return sum((a * b).sum() for a, b in zip(first, second, strict=True))


def difference(function, tensors, along, step=1e-6):
    found, before = [], [tensor.detach().clone() for tensor in tensors]
    for sign in (1, -1, 0):
        for tensor, start, direction in zip(tensors, before, along, strict=True):
            tensor.data.copy_(start + sign * step * direction)
        found += [function().detach()] if sign else []
    return (found[0] - found[1]) / (2 * step)


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.sweep
def test_gradients_reach_everything_whether_or_not_the_test_points_need_one(name):
    case = Case(name)
    alone = case.slopes(case.learned)
    tensors = [*case.learned, case.query[0].requires_grad_()]
    together, along = case.slopes(tensors), directions(tensors)
    close(together[:-1], alone)
    close(case.slopes(tensors[-1:]), together[-1:], 1e-7)
    close(dot(together, along), difference(case.value, tensors, along), 1e-5)


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("first", ["points", pytest.param("learned", marks=pytest.mark.slow)])
@pytest.mark.sweep
def test_second_derivatives_are_right_or_refused(name, first):
    case = Case(name)
    tensors = [*case.learned, case.query[0].requires_grad_()]
    inner = tensors[-1:] if first == "points" else tensors[:-1]
    weights, along = directions(inner), directions(tensors)
    try:
        slope = dot(case.slopes(inner, create_graph=True), weights)
        found = torch.autograd.grad(slope, tensors, allow_unused=True, materialize_grads=True, retain_graph=True)
    except RuntimeError:
        assert name == "Natural"
        return
    close(dot(found, along), difference(lambda: dot(case.slopes(inner), weights), tensors, along), 1e-4)
    close(torch.autograd.grad(slope, tensors[-1], materialize_grads=True)[0], found[-1], 1e-6)


def test_third_derivatives_in_the_points_pass_a_gradient_to_the_hyperparameters():
    (x, y), query = builders.data(9), builders.points(2).requires_grad_()
    model = builders.Exact(x, y).eval()

    def through(moments):
        value = dot(moments, moments)
        for _ in range(3):
            value = torch.autograd.grad(value, query, create_graph=True)[0].sin().sum()
        return builders.gradients(value, model.parameters())

    close(through(builders.Moments(model)(query)), through(oracles.moments(model, x, y, query)))


def overwrite(case):
    """All that can change short of what torch sees as an in-place operation."""
    case.model.train()
    for module in case.model.modules():
        if getattr(module, "has_lengthscale", False):
            module.lengthscale = 3.0
            module.nu = 0.5
    if hasattr(case.model, "set_train_data"):
        inputs, targets = case.model.train_inputs, case.model.train_targets
        case.model.set_train_data([x.detach().flip(-2) for x in inputs], 3 * targets.detach())
    case.model.register_forward_hook(lambda *_: 1 / 0)


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("of_points", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.sweep
def test_later_changes_to_the_model_leave_the_gradient_as_it_was(name, of_points):
    case = Case(name)
    tensors = case.learned + ([case.query[0].requires_grad_()] if of_points else [])
    with settings.sgpr_diagonal_correction(False):
        expected, prediction = case.slopes(tensors), case.predict()
    overwrite(case)
    with ThreadPoolExecutor(1) as pool:  # as a device's backward pass has none of the caller's settings
        close(pool.submit(case.slopes, tensors, prediction).result(), expected)


@pytest.mark.parametrize("name", ["deep", "own_kernels", "opaque", "sgpr", "plain"])
def test_an_optimizer_step_leaves_the_gradient_as_it_was(name, small_blocks):
    case = Case(name)
    case.query = [torch.cat([x, 0.9 * x, 0.8 * x]) for x in case.query]
    expected, prediction = case.slopes(case.learned), case.predict()
    with torch.no_grad():
        for tensor in case.learned:
            tensor.mul_(1.5)
    close(case.slopes(case.learned, prediction), expected)


def warped(where):
    """A model whose forward reads a network and a number that are not among its parameters, and how to change them."""
    network = torch.nn.Linear(builders.D, 2)

    class Warped(builders.Exact):
        factor = 1.0

        def forward(self, x):
            features = {"list": lambda: self.networks[0], "closure": lambda: network}.get(
                where, lambda: self.config.net
            )
            return super().forward(features()(x) * self.factor * self.config.scale)

    model = Warped(*builders.data(20)).eval()
    model.networks, model.config = [network], types.SimpleNamespace(scale=1.0, net=network)
    return model, network


@pytest.mark.parametrize("where", ["list", "closure", "namespace"])
def test_gradients_reach_tensors_that_the_model_does_not_register(where):
    (model, network), query = warped(where), builders.points(3)
    tensors = [*network.parameters(), *model.parameters()]
    moments = oracles.moments(model, network(model.train_inputs[0]), model.train_targets, network(query))
    expected, prediction = builders.gradients(sum(moments), tensors), model(query)
    model.config.scale, type(model).factor, model.networks[0] = 2.0, 3.0, None
    network.weight.data.mul_(2)
    close(builders.gradients(prediction.mean + prediction.variance, tensors), expected)


def test_a_gradient_is_refused_once_a_closure_has_changed():
    scale = 1.0

    class Scaled(builders.Exact):
        def forward(self, x):
            return super().forward(scale * x)

    mean = Scaled(*builders.data(9)).eval()(builders.points(2)).mean
    scale = 2.0
    with pytest.raises(RuntimeError, match=r"Scaled\.forward reads from outside the model"):
        mean.sum().backward()


@pytest.mark.parametrize("inner", ["scripted", "keyword", "another GP", "own kernel"])
def test_gradients_reach_whatever_forward_calls(inner):
    network, other, weight = (
        torch.nn.Linear(builders.D, builders.D),
        builders.Exact(*builders.data(8)).eval(),
        torch.rand(()) + 1,
    )

    class Stretched(kernels.RBFKernel):
        def forward(self, x1, x2, **params):
            return super().forward(weight * x1, weight * x2, **params)

    class Model(builders.Exact):
        def forward(self, x, scale=1.0):
            shift = other(x).mean.unsqueeze(-1) if inner == "another GP" else 0
            return super().forward(self.network(x) * scale + shift)

    model, query = Model(*builders.data(9), Stretched() if inner == "own kernel" else None).eval(), builders.points(3)
    model.network = torch.jit.script(network) if inner == "scripted" else network
    options = {"scale": weight} if inner == "keyword" else {}
    tensors = [*model.parameters(), *other.parameters(), weight.requires_grad_()]

    def value():
        prediction = model(query, **options)
        return (prediction.mean + prediction.variance).sum()

    along = directions(tensors)
    close(dot(builders.gradients(value(), tensors)[1:], along), difference(value, tensors, along), 1e-6)


def test_a_random_forward_has_the_gradient_of_its_own_draw():
    class Dropped(builders.Exact):
        def forward(self, x):
            return super().forward(torch.nn.functional.dropout(x, 0.3))

    model, query = Dropped(*builders.data(9)).eval(), builders.points(3)

    def value():
        with torch.no_grad():
            model(query)
        torch.manual_seed(1)
        return model(query).mean.sum()

    tensors = list(model.parameters())
    along = directions(tensors)
    close(dot(builders.gradients(value(), tensors)[1:], along), difference(value, tensors, along), 1e-6)


@pytest.mark.parametrize("name", ["rbf", "deep", "sgpr", "plain", "kronecker"])
@pytest.mark.parametrize("transform", [torch.func.jacrev, torch.func.jacfwd])
def test_a_transformed_prediction_passes_on_the_whole_gradient_or_refuses(name, transform):
    case = Case(name)

    def total(x):
        return case.model(x).mean.sum()

    x = case.query[0].requires_grad_()
    expected = builders.gradients(torch.autograd.grad(total(x), x, create_graph=True)[0].square(), case.learned)
    found = partial(builders.gradients, transform(total)(x.detach()).square(), case.learned)
    if name == "kronecker":
        with pytest.raises(RuntimeError, match="create_graph=True"):
            found()
    else:
        close(found(), expected)


class Work(TorchDispatchMode):
    """The factorizations in a block, and the number of entries of its largest result."""

    factorizations = largest = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        self.factorizations += "cholesky" in func.__name__ or "eigh" in func.__name__
        self.largest = max(self.largest, result.numel() if isinstance(result, torch.Tensor) else 0)
        return result


@pytest.mark.parametrize("name", ["rbf", "deep", "own_kernels", "kronecker"])
def test_a_gradient_in_the_points_costs_no_conditioning_and_any_other_no_factorization(name):
    model, query = builders.family(name, 200).eval(), builders.points(2).requires_grad_()
    model(query)
    with Work() as work:
        slope = torch.autograd.grad(sum(builders.Moments(model)(query)).sum(), query, create_graph=True)[0]
        torch.autograd.grad(slope.sum(), query)
    with Work() as whole:
        sum(builders.Moments(model)(query)).sum().backward()
    assert work.factorizations == whole.factorizations == 0


@pytest.mark.parametrize("tasks", [False, True])
def test_a_long_series_has_gradients_without_a_dense_matrix(tasks):
    x, query = 30 * torch.rand(3000, 1), 30 * torch.rand(2, 1)
    model = builders.Exact(x, x[:, 0].sin(), kernels.ScaleKernel(kernels.MaternKernel(1.5))).eval()
    if tasks:
        model = builders.family("kronecker").eval()
        model.set_train_data(x, torch.cat([x.sin(), x.cos()], -1), strict=False)

    def value():
        return sum(builders.Moments(model)(query)).sum()

    tensors = [*model.parameters(), model.train_targets.requires_grad_()]
    along, total = directions(tensors), value()
    with Work() as work:
        found = builders.gradients(total, tensors)[1:]
    assert work.largest < 3000**2 / 10
    close(dot(found, along), difference(value, tensors, along), 1e-5)


def test_results_kept_on_the_model_neither_chain_up_nor_join_the_gradient():
    model, query, seen = builders.Exact(*builders.data(9)).eval(), builders.points(3), []
    expected = builders.gradients(copy.deepcopy(model)(query).mean, model.parameters())[0]
    for _ in range(4):
        model.last = model(query)
        model.loss = model.last.mean.square().sum()
        model.loss.backward()
        seen.append(weakref.ref(model.prediction_strategy))
    gc.collect()
    close(model.last.mean, expected)
    assert seen[0]() is None


@pytest.mark.parametrize("name", ["rbf", "own_kernels", "opaque"])
def test_a_discarded_model_frees_its_posterior_at_once(name):
    model = builders.family(name).eval()
    gc.disable()
    try:
        model(builders.points(3)).variance.sum().backward()
        posterior = weakref.ref(model.prediction_strategy)
        del model
        assert posterior() is None
    finally:
        gc.enable()


def test_the_inverse_root_has_second_derivatives_at_repeated_eigenvalues():
    def root(a):
        return covary.sqrt_inv_matmul(torch.eye(3) + a @ a.mT, torch.ones(3, 1))

    assert torch.autograd.gradgradcheck(root, torch.rand(3, 1, requires_grad=True))


def test_parameters_that_are_untied_at_equal_values_get_their_own_gradients():
    kernel = kernels.RBFKernel() + kernels.MaternKernel()
    first, second = kernel.kernels
    second.raw_lengthscale = first.raw_lengthscale
    (x, y), query = builders.data(9), builders.points(3)
    model = builders.Exact(x, y, kernel).eval()
    model(query)
    second.raw_lengthscale = torch.nn.Parameter(first.raw_lengthscale.detach().clone())
    found, expected = builders.Moments(model)(query), oracles.moments(model, x, y, query)
    close(builders.gradients(sum(found), model.parameters()), builders.gradients(sum(expected), model.parameters()))


def test_what_forward_stores_does_not_join_the_next_gradient():
    class Storing(builders.Exact):
        def forward(self, x):
            self.scale = self.covar_module.outputscale.square()
            return super().forward(self.scale * x)

    model, query = Storing(*builders.data(9)).eval(), builders.points(3).requires_grad_()
    first, second = (builders.gradients(model(query).mean, [query, *model.parameters()]) for _ in range(2))
    close(first, second)


@pytest.mark.parametrize("own", [False, True])
def test_an_acquisition_function_has_the_hyperparameters_gradient_too(own):
    from covary.botorch import StandardSurrogate, as_model

    (x, y), query = builders.data(12), builders.points(2).requires_grad_()
    surrogate = as_model(builders.Exact(x, y)) if own else StandardSurrogate(x, y.unsqueeze(-1))

    def value():
        surrogate.posterior(query)  # from the second call on, a shorter path is taken
        posterior = surrogate.posterior(query)
        return (posterior.mean + posterior.variance.sqrt()).sum()

    tensors = [query, *surrogate.parameters()]
    along = directions(tensors)
    close(dot(builders.gradients(value(), tensors)[1:], along), difference(value, tensors, along), 1e-6)


@pytest.mark.parametrize("name", ["kronecker", "sgpr", "rff", "ski", "full_grid", "vecchia", "state_space", "plain"])
def test_the_objective_has_second_derivatives_under_every_solver(name):
    model, x, y, likelihood = MODELS[name]()
    tensors = list(model.parameters())
    weights = directions(tensors)

    def slope(**options):
        value = builders.loss(model) if x is None else covary.mlls.VariationalELBO(likelihood, model, 50)(model(x), y)
        return dot(torch.autograd.grad(value.sum(), tensors, materialize_grads=True, **options), weights)

    found = builders.gradients(slope(create_graph=True), tensors)[1:]
    close(dot(found, weights), difference(slope, tensors, weights), 1e-4)


def test_blocks_that_are_computed_again_refuse_an_input_that_has_changed_in_place(small_blocks):
    x, kernel = builders.points(9), kernels.RBFKernel()
    total = (kernel(x, builders.points(3)) @ torch.ones(3)).sum()
    x.mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        total.backward()


@pytest.mark.parametrize("name", ["rbf", "own_kernels", "kronecker", "sgpr", "plain"])
def test_a_vectorized_backward_pass_gives_each_row_of_the_jacobian(name):
    case = Case(name)
    tensors, prediction = [*case.learned, case.query[0].requires_grad_()], case.predict()
    values = (prediction.mean + prediction.variance).flatten()[:2]
    grad = partial(torch.autograd.grad, values, retain_graph=True, allow_unused=True)
    for wanted in (tensors, tensors[-1:]):
        found = grad(wanted, torch.eye(2), is_grads_batched=True)
        close([None if rows is None else rows[1] for rows in found], grad(wanted, torch.eye(2)[1]))
