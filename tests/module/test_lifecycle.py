"""A model can be copied, changed, cast or shared at any moment, and nothing in it goes stale."""

import copy
import io
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support import builders, oracles
from support.builders import FAMILIES, Exact, Moments, data, family, loss, points, queries
from support.oracles import close
from support.second_device import second_device

import covary
from covary.testing.models import _LargestTensor


class Remembering(Exact):
    passes = 0

    def forward(self, x):
        self.passes += 1
        self.last = x * self.covar_module.outputscale
        return super().forward(x)


def saved_and_loaded(model):
    blob = io.BytesIO()
    torch.save(model, blob)
    return torch.load(io.BytesIO(blob.getvalue()), weights_only=False)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model)), saved_and_loaded])
def test_a_used_model_is_copied_whole_and_apart(clone):
    (x, y), query = data(12), points(4)
    model = Remembering(
        x, y, covary.kernels.ScaleKernel(builders.kernel("composite"), covary.priors.LogNormalPrior(0, 1))
    )
    loss(model).backward()
    close(loss(clone(model)), loss(model))
    expected = Moments(model.eval())(query)
    twin, frozen = clone(model), clone(covary.freeze(model))
    builders.scrambled(model)
    close(Moments(twin)(query), expected)
    close(frozen(query), expected)


CHANGES = {
    "setter": lambda m: setattr(m.likelihood, "noise", 0.01),
    "data write": lambda m: m.covar_module.raw_outputscale.data.add_(1),
    "new parameter": lambda m: setattr(m.mean_module, "raw_constant", torch.nn.Parameter(torch.tensor(2.0))),
    "state dict": lambda m: m.load_state_dict(builders.scrambled(copy.deepcopy(m)).state_dict()),
    "numpy view": lambda m: m.train_targets.numpy().fill(1),
    "inputs in place": lambda m: m.train_inputs[0].mul_(2),
    "new data": lambda m: m.set_train_data(*data(7), strict=False),
    "assigned targets": lambda m: setattr(m, "train_targets", torch.randn(12)),
    "other kernel": lambda m: setattr(m.covar_module, "base_kernel", covary.kernels.RBFKernel()),
    "plain attribute": lambda m: setattr(m.covar_module.base_kernel, "nu", 0.5),
    "bound": lambda m: m.likelihood.noise_covar.raw_noise_constraint.lower_bound.fill_(0.5),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_in_eval_mode_reaches_the_next_prediction_and_not_the_last(change, small_blocks):
    model, query = Exact(*data(12), covary.kernels.ScaleKernel(covary.kernels.MaternKernel())).eval(), points(9)
    before, expected = model(query), oracles.posterior(model, *model.train_inputs, model.train_targets, query)
    CHANGES[change](model)
    close(Moments(model)(query), oracles.moments(model, *model.train_inputs, model.train_targets, query))
    close((before.mean, before.covariance_matrix), expected)


@pytest.mark.parametrize("name", FAMILIES)
def test_a_prediction_is_a_value(name, small_blocks):
    model, query = family(name).eval(), queries(name, 9)
    expected = model(*query).covariance_matrix
    with torch.no_grad():
        unread = model(*query)
    builders.scrambled(model)
    query[0].zero_()
    assert not unread.variance.requires_grad and not unread.covariance_matrix.requires_grad
    close(unread.covariance_matrix, expected)


def test_an_unchanged_model_is_conditioned_once():
    model = Remembering(*data(12)).eval()
    model(points(2))
    posterior = model.prediction_strategy
    model.eval()(points(3))
    assert model.prediction_strategy is posterior


@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.sweep
def test_casting_after_a_prediction_takes_effect(name):
    model, query = family(name).eval(), queries(name, 4)
    expected, frozen = Moments(model)(*query), covary.freeze(model)
    for function in (Moments(model), frozen):
        found = function.float()(*(x.float() if x.is_floating_point() else x for x in query))
        assert found[0].dtype == found[1].dtype == torch.float32
        close(found, expected, 1e-3)


@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.sweep
def test_inference_mode_mixes_with_gradients(name, small_blocks):
    model, (x, *rest) = family(name).eval(), queries(name, 9)
    with torch.inference_mode():
        expected, inside = Moments(model)(x, *rest), x.clone()
        close(Moments(family(name).eval())(x, *rest), expected)
        model.set_train_data([t.clone() for t in model.train_inputs], model.train_targets.clone())
        model(x, *rest)
    close(Moments(model)(inside, *rest), expected)
    assert torch.autograd.grad(sum(Moments(model)(x.requires_grad_(), *rest)).sum(), x)[0].any()
    loss(model.train()).sum().backward()


@pytest.mark.parametrize("name", ["rbf", "own_kernels", "opaque"])
@pytest.mark.sweep
def test_threads_agree_with_one(name):
    batches = [queries(name, size) for size in range(1, 25)]
    expected = [Moments(family(name, 200).eval())(*query) for query in batches]
    for function in (Moments(family(name, 200).eval()), covary.freeze(family(name, 200))):
        with ThreadPoolExecutor(8) as pool:
            close(list(pool.map(lambda query, function=function: function(*query), batches)), expected)


@pytest.mark.parametrize("name", ["rbf", "hadamard", "own_kernels", "opaque", "jittered"])
@pytest.mark.sweep
def test_many_test_points_make_no_large_tensor_and_keep_none_for_the_gradient(name):
    model, query, kept = family(name, 200).eval(), queries(name, 30_000), []
    with (
        _LargestTensor() as largest,
        torch.autograd.graph.saved_tensors_hooks(lambda t: kept.append(t.numel()) or t, lambda t: t),
    ):
        prediction = model.likelihood(model(*query))
        close(prediction.stddev[-3:], model.likelihood(model(*(x[-3:] for x in query))).stddev)
    assert largest.entries < 30_000 * 200 / 2
    assert sum(kept) < 30_000 * 200 / 2


@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.sweep
def test_a_second_device_gives_the_same_numbers(name, small_blocks):
    query = queries(name, 9)

    def results(device):
        model = family(name, 80) if device == "cpu" else built.to(device)
        value = builders.gradients(loss(model), model.parameters())
        there = [x.to(device) for x in query]
        return [t.detach().cpu() for t in (*value, *Moments(model.eval())(*there), model(*there).covariance_matrix)]

    expected, built = results("cpu"), family(name, 80)
    with second_device() as device:
        found = results(device)
    close(found, expected)


@pytest.mark.parametrize(
    "change", [lambda m: m.stretch.fill(3), lambda m: setattr(m, "warp", torch.sin), lambda m: setattr(m, "shift", 2.0)]
)
def test_whatever_forward_reads_is_watched_and_whatever_it_keeps_is_copied(change):
    class Busy(Exact):
        shift = None

        def forward(self, x):
            self.shift = self.shift or 1.0
            self.last = super().forward(self.warp(x) * torch.from_numpy(self.stretch) + x * self.shift)
            return self.last

    model, query = Busy(*data(9)).eval(), points(3)
    model.stretch, model.warp = torch.ones(4).numpy(), torch.cos
    model(query)
    change(model)
    close(Moments(model)(query), Moments(copy.deepcopy(model))(query))


def test_a_solver_can_be_replaced_after_a_prediction():
    (x, y), query = builders.data(30), builders.points(4)
    model, named = builders.Exact(x, y).eval(), builders.Exact(x, y).eval()
    named.solver = covary.solvers.Vecchia(2)
    dense, approximate = model(query).mean, named(query).mean
    assert not torch.allclose(dense, approximate)
    model.solver, named.solver = named.solver, None
    close([model(query).mean, named(query).mean], [approximate, dense])


def test_a_model_may_keep_something_else_under_the_name_solver():
    class Integrated(builders.Exact):
        def forward(self, x):
            return super().forward(self.solver(x))

    x, y = builders.data(30)
    model = Integrated(x, y)
    model.solver = torch.nn.Tanh()
    close(covary.fit(model).objective, covary.fit(builders.Exact(x.tanh(), y)).objective, 1e-6)
