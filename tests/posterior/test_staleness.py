"""A stored posterior is never used for a model that has changed, and a trace never keeps data that it was given."""

import io
import types
import warnings

import numpy as np
import pytest
import torch
from support import builders, families, oracles
from support.oracles import close

import covary
from covary.errors import ExportError, GPInputWarning

pytestmark = pytest.mark.filterwarnings("ignore::covary.errors.GPInputWarning", "ignore::torch.jit.TracerWarning")


def moments(model, *query):
    torch.manual_seed(3)
    return builders.Moments(model)(*query)


def afresh(model, *query):
    return moments(model.train().eval(), *query)


@pytest.mark.parametrize("name", [name for name in families.EVERY if name != "full_grid"])
def test_every_family_follows_a_closure(name):
    model, x, _, _ = families.EVERY[name]()
    query, shrink = [t[..., :3, :] for t in (model.train_inputs if x is None else [x])], [1.0]
    for part in model.modules():
        if isinstance(part, covary.models.GP) and not isinstance(part, covary.models.deep_gps.DeepGP):
            part.forward = lambda x, *rest, own=part.forward: own(x.where(x == x.round(), shrink[0] * x), *rest)
    with torch.no_grad():
        before = moments(model.eval(), *query)
        shrink[0] = 0.8
        found = moments(model, *query)
        close(found, afresh(model, *query))
    assert name in ("coupled", "grid_strategy") or not all(map(torch.equal, found, before))


class Settings:
    pass


def sources():
    """For each place where a number can live: how to read it, and how to change it."""
    table, array, config, plain = torch.ones(1), np.ones(1), types.SimpleNamespace(scale=1.0), Settings()
    layer, owner, plain.scale = torch.nn.Linear(1, 1, bias=False), type("Owner", (), {"scale": 1.0}), 1.0
    return {
        "tensor": (lambda: table, lambda: table.data.mul_(2)),
        "array": (lambda: float(array[0]), lambda: array.fill(2)),
        "namespace": (lambda: config.scale, lambda: setattr(config, "scale", 2.0)),
        "object": (lambda: plain.scale, lambda: setattr(plain, "scale", 1 + 1e-7)),
        "class": (lambda: owner.scale, lambda: setattr(owner, "scale", 2.0)),
        "network": (lambda: layer(torch.ones(1)).exp(), lambda: layer.weight.data.add_(1)),
    }


@pytest.mark.parametrize("source", sources())
@pytest.mark.parametrize("reader", ["mean", "kernel", "noise", "known noise"])
def test_any_part_may_read_state_from_anywhere(source, reader):
    read, change = sources()[source]

    class Mean(covary.means.Mean):
        def forward(self, x):
            return x[..., 0] * read()

    class Kernel(covary.kernels.RBFKernel):
        def forward(self, x1, x2, **params):
            return super().forward(x1 * read(), x2 * read(), **params)

    base = (
        covary.likelihoods.FixedNoiseGaussianLikelihood if "known" in reader else covary.likelihoods.GaussianLikelihood
    )

    class Noise(base):
        def _shaped_noise_covar(self, *args, **kwargs):
            return super()._shaped_noise_covar(*args, **kwargs) * read()

    noise = Noise(*[0.1 + torch.rand(40)] * ("known" in reader)) if "noise" in reader else None
    model, query = (
        builders.Exact(*builders.data(40), Kernel() if reader == "kernel" else None, noise).eval(),
        builders.points(3),
    )
    model.mean_module = Mean() if reader == "mean" else model.mean_module
    with warnings.catch_warnings(action="error"):
        before, stored = moments(model, query), model.prediction_strategy
        moments(model, query)
        assert model.prediction_strategy is stored
        change()
        found = moments(model, query)
    close(found, afresh(model, query), 1e-13)
    assert not torch.equal(found[0], before[0])


def test_one_entry_of_a_lookup_table_counts():
    table = torch.rand(200, 2)

    class Embedded(builders.Exact):
        def forward(self, x):
            return super().forward(table[x[..., 0].long()])

    model, query = Embedded(torch.arange(200.0), torch.randn(200)).eval(), torch.tensor([[3.0], [8.0]])
    model(query)
    table[117] += 0.3
    close(moments(model, query), oracles.moments(model, table, model.train_targets, table[[3, 8]]))


@pytest.mark.parametrize("part", ["", "mean_module", "covar_module.base_kernel"])
def test_a_hook_counts_while_it_is_registered(part):
    model, query = builders.Exact(*builders.data(30)).eval(), builders.points(3)
    plain = moments(model, query)
    handle = model.get_submodule(part).register_forward_hook(lambda module, inputs, output: output + 0.5)
    hooked = moments(model, query)
    close(hooked, afresh(model, query))
    handle.remove()
    close(moments(model, query), plain)
    assert not torch.allclose(hooked[0], plain[0])


def test_checking_a_posterior_runs_forward_on_few_rows_and_draws_no_random_number():
    sizes = []

    class Counted(builders.Exact):
        def forward(self, x):
            sizes.append(len(x))
            return super().forward(torch.nn.functional.dropout(x, 0.1))

    model, query = Counted(*builders.data(300)).eval(), builders.points(3)
    with torch.no_grad():
        first = moments(model, query)
        stored, _ = model.prediction_strategy, sizes.clear()
        second, third = moments(model, query), moments(model, query)
    assert model.prediction_strategy is stored and sizes[0] <= 16 and first[0].isfinite().all()
    close(second, third)


def test_a_fantasy_does_not_build_on_a_stale_posterior():
    scale = [1.0]

    class Scaled(builders.Exact):
        def forward(self, x):
            return super().forward(scale[0] * x)

    (x, y), query = builders.data(24), builders.points(3)
    model = Scaled(x[:20], y[:20]).eval()
    model(query)
    scale[0] = 2.0
    close(moments(model.get_fantasy_model(x[20:], y[20:]), query), oracles.moments(model, 2 * x, y, 2 * query))


def test_torch_export_does_not_capture_a_posterior_that_a_closure_has_outdated():
    scale = [1.0]

    class Scaled(builders.Exact):
        def forward(self, x):
            return super().forward(scale[0] * x)

    wrapper, query = builders.Moments(Scaled(*builders.data(20)).eval()), builders.points(3)
    close(wrapper(query), torch.export.export(wrapper, (query,)).module()(query))
    scale[0] = 2.0
    with pytest.raises(ExportError, match="after its last change"):
        torch.export.export(wrapper, (query,))
    close(torch.jit.trace(wrapper, (query,))(query), afresh(wrapper.model, query))


class Adaptive(torch.nn.Module):
    """It conditions its GP on what it is called with."""

    def __init__(self, how):
        super().__init__()
        self.how, self.shift = how, types.SimpleNamespace(value=torch.zeros(6))
        shift = self.shift

        class Shifted(builders.Exact):
            def forward(self, x, scale=1.0):
                return super().forward(scale * x * (1 + shift.value.sum()))

        noise = covary.likelihoods.FixedNoiseGaussianLikelihood(torch.ones(6)) if how == "known noise" else None
        self.gp = Shifted(*builders.data(6), None, noise).eval()

    def forward(self, points, given):
        gp, options = self.gp, {}
        match self.how:
            case "set_train_data":
                gp.set_train_data(targets=given)
            case "assigned":
                gp.train_targets = 2 * given
            case "fantasy":
                gp = gp.get_fantasy_model(gp.train_inputs[0] + 0.1, given)
            case "keyword":
                options["scale"] = given.sum()
            case "setter":
                gp.likelihood.noise = given.sum()
            case "known noise":
                gp.likelihood.noise = given
            case "closure":
                self.shift.value = given
        return gp(points, **options).mean


CAPTURES = {
    "trace": torch.jit.trace,
    "onnx": lambda module, example: torch.onnx.export(module, example, io.BytesIO(), dynamo=False),
    "export": torch.export.export,
}


@pytest.mark.parametrize("capture", CAPTURES)
@pytest.mark.parametrize(
    "how", ["set_train_data", "assigned", "fantasy", "keyword", "setter", "known noise", "closure"]
)
def test_a_graph_refuses_to_condition_on_its_inputs(how, capture):
    module, example = Adaptive(how), (builders.points(3), torch.rand(6))
    module(*example)
    with pytest.raises(ExportError if capture == "trace" else (ExportError, RuntimeError)):
        CAPTURES[capture](module, example)


def test_weights_without_data_do_not_pass_for_a_posterior():
    (x, y), query = builders.data(9), builders.points(3)
    trained, empty = builders.scrambled(builders.Exact(x, y)).eval(), builders.Exact(None, None).eval()
    with warnings.catch_warnings(action="error"):
        empty(query)
        empty.load_state_dict(trained.state_dict())
        with covary.settings.prior_mode():
            empty(query)
    for use in (lambda: empty(query), lambda: covary.freeze(empty)):
        with pytest.warns(GPInputWarning, match="no training data"):
            use()
    empty.set_train_data(x, y, strict=False)
    with warnings.catch_warnings(action="error"):
        close(moments(empty, query), moments(trained, query))


class Plain(builders.Exact):
    """It reads nothing from outside itself."""

    factor = 1.0

    def forward(self, x):
        return super().forward(self.factor * x * (2 if covary.settings.fast_pred_var.on() else 1))


def test_a_self_contained_model_follows_its_class_and_the_settings(monkeypatch):
    (x, y), query = builders.data(20), builders.points(3)
    model = Plain(x, y).eval()
    model(query)
    with covary.settings.fast_pred_var():
        close(moments(model, query), oracles.moments(model, 2 * x, y, 2 * query))
    close(moments(model, query), oracles.moments(model, x, y, query))
    monkeypatch.setattr(Plain, "factor", 3.0)
    close(moments(model, query), oracles.moments(model, 3 * x, y, 3 * query))
    monkeypatch.setattr(builders.Exact, "forward", lambda self, x, own=builders.Exact.forward: own(self, x / 6))
    close(moments(model, query), oracles.moments(model, x / 2, y, query / 2))


@pytest.mark.parametrize("with_grad", [False, True])
def test_a_variance_that_is_read_late_is_that_of_the_call_or_refused(with_grad):
    outside = [1.0]

    class Scaled(covary.kernels.RBFKernel):
        def forward(self, x1, x2, **params):
            return self.config.scale * outside[0] * super().forward(x1, x2, **params)

    model, query = builders.Exact(*builders.data(20), Scaled()).eval(), builders.points(3)
    model.covar_module.config = types.SimpleNamespace(scale=1.0)
    with torch.set_grad_enabled(with_grad):
        expected, first, second = model(query).variance, model(query), model(query)
        model.covar_module.config.scale = 2.0
        close(first.variance, expected)
        outside[0] = 2.0
        with pytest.raises(RuntimeError, match="outside the model"):
            second.confidence_region()


def test_a_traced_function_may_close_over_a_model_whose_used_parameters_are_fixed():
    model, query = builders.Exact(*builders.data(9)).eval(), builders.points(3)
    with pytest.raises(RuntimeError, match="requires grad as a constant"):
        torch.jit.trace(lambda x: model(x).mean, query)
    model.requires_grad_(False).likelihood.requires_grad_()
    close(torch.jit.trace(lambda x: model(x).mean, query)(query[:2]), model(query[:2]).mean)


@pytest.mark.parametrize("lookup", ["by category", "by row"])
def test_one_entry_of_a_python_list_counts(lookup):
    offsets = [0.0] * 300

    class Offset(covary.means.Mean):
        def forward(self, x):
            if lookup == "by row":
                return torch.tensor(offsets)[x[..., 0].long()]
            return sum((x[..., 0] == label) * offsets[label] for label in range(50))

    x = torch.arange(300.0) % (300 if lookup == "by row" else 50)
    model, query = builders.Exact(x, torch.randn(300)).eval(), torch.tensor([[30.0]])
    model.mean_module = Offset()
    before = moments(model, query)
    offsets[31] = 5.0
    found = moments(model, query)
    close(found, afresh(model, query))
    assert not torch.allclose(found[0], before[0])


def test_a_constraint_of_the_noise_may_read_a_closure():
    scale = [1.0]
    constraint = covary.constraints.Positive(lambda raw: raw.exp() * scale[0], lambda noise: (noise / scale[0]).log())
    (x, y), query = builders.data(20), builders.points(3)
    model = builders.Exact(x, y, None, covary.likelihoods.GaussianLikelihood(noise_constraint=constraint)).eval()
    model(query)
    scale[0] = 0.01
    close(moments(model, query), oracles.moments(model, x, y, query))


def test_an_option_of_a_user_s_solver_counts():
    class Damped(covary.solvers.Solver):
        extra = 0.0

        def log_density(self, covariance, residual):
            return covary.solvers.Cholesky().log_density(covariance.add_jitter(self.extra), residual)

        def condition(self, covariance, residual):
            return covary.solvers.Cholesky().condition(covariance.add_jitter(self.extra), residual)

    (x, y), query = builders.data(12), builders.points(3)
    model, noisier = builders.Exact(x, y).eval(), builders.Exact(x, y)
    model.solver, noisier.likelihood.noise = Damped(), noisier.likelihood.noise + 2
    model(query)
    model.solver.extra = 2.0
    close(moments(model, query), oracles.moments(noisier, x, y, query))
