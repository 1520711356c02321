"""A predictor or a file gives what the user's own call gives, with its overrides and hooks."""

import copy
import types

import gpytorch
import pytest
import torch
from support import builders, oracles
from support.builders import D, Exact, Moments, data, points
from support.oracles import close
from support.served import FAMILIES, built, served

import covary
from covary import likelihoods
from covary.distributions import MultivariateNormal
from covary.errors import ExportError
from covary.models import IndependentModelList
from covary.models.exact_conditioning import ExactServing

slow = pytest.mark.slow
ROUTES = ["freeze", *(pytest.param(route, marks=slow) for route in (".pt", ".pt2", ".onnx"))]
UNITS = {"scale": 50.0}
LEVEL = 300.0


def squeezed(x):
    return torch.cat([0.5 * x[..., :1] + 0.1, x[..., 1:]], -1)


def in_units(output):
    return [in_units(each) for each in output] if isinstance(output, list) else output * 50 + 300


def by_subclass(model):
    class Raw(type(model)):
        def __call__(self, *inputs):
            rest = map(squeezed, inputs[1:]) if isinstance(self, IndependentModelList) else inputs[1:]
            return in_units(super().__call__(squeezed(inputs[0]), *rest))

    model.__class__ = Raw
    return model


class Wrapper(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, x, *rest):
        count = len(self.model.models) if isinstance(self.model, IndependentModelList) else 1
        return self.model(*[x] * count, *rest)


def by_hooks(model):
    wrapper = Wrapper(model)
    wrapper.register_forward_pre_hook(lambda _, inputs: (squeezed(inputs[0]), *inputs[1:]))
    wrapper.register_forward_hook(lambda _, inputs, output: in_units(output))
    return wrapper


QUICK = {("rbf", ".pt"), *((name, "freeze") for name in ("plain", "list", "sampled"))}


@pytest.mark.parametrize("change", [by_subclass, by_hooks])
@pytest.mark.parametrize(
    ("name", "route"),
    [
        pytest.param(name, route, marks=() if (name, route) in QUICK else slow)
        for name in FAMILIES
        for route in ("freeze", ".pt", *((".pt2", ".onnx") if name in ("rbf", "plain", "deep_gp", "list") else ()))
    ],
)
@pytest.mark.sweep
def test_every_family_keeps_a_call_that_changes_units(name, route, change, tmp_path):
    model, _, (x, *rest) = built(name)
    mean, variance = covary.freeze(model)(squeezed(x), *rest)
    found = served(route, change(model), tmp_path, example=(x, *rest) if x.dim() == 2 else (x[0], *rest))
    query = (x, *rest)
    if x.dim() > 2:  # a batch of models, at shared points
        query = (x[0], *rest)
        mean, variance = covary.freeze(built(name)[0])(squeezed(x[0]), *rest)
    close(found(*query), (50 * mean + 300, 2500 * variance), 1e-7)


class LogNormal(Exact):
    """Its mean needs the latent variance, and its level the targets."""

    def __call__(self, x):
        latent = super().__call__(x)
        mean = (latent.mean + latent.variance / 2).exp() + self.train_targets.mean()
        return MultivariateNormal(mean, latent.lazy_covariance_matrix * 4.0)


def log_normal(model, query):
    mean, covariance = oracles.posterior(model, *model.train_inputs, model.train_targets, query)
    return (mean + covariance.diagonal() / 2).exp() + model.train_targets.mean(), 4 * covariance


@pytest.mark.parametrize("route", ["pickle", *(pytest.param(route, marks=slow) for route in (".pt", ".pt2", ".onnx"))])
def test_every_option_follows_the_call(route, tmp_path):
    model, query = LogNormal(*data(12)), points(4).requires_grad_()
    mean, covariance = log_normal(model, query)
    slopes = [torch.autograd.grad(m.sum(), query, retain_graph=True)[0] for m in (mean, covariance.diagonal())]
    noisy, query = covariance + model.likelihood.noise * torch.eye(4), query.detach()
    close(served(route, model, tmp_path, variance=False)(query), mean)
    found = served(route, model, tmp_path, likelihood=model.likelihood, covariance=True, gradients=True)(query)
    close(found, (mean, noisy.diagonal(), noisy, *slopes), 1e-7)


@pytest.mark.parametrize("route", ROUTES)
def test_a_low_rank_reports_its_error_in_the_units_of_the_call(route, tmp_path):
    plain, query = Exact(*data(40)).eval(), points(50)
    model = by_subclass(copy.deepcopy(plain))
    mean, variance = Moments(plain)(squeezed(query))
    found, error = served(route, model, tmp_path, rank=3)(query), covary.freeze(model, rank=3).rank_error
    close(found[0], 50 * mean + 300)
    assert (found[1] - 2500 * variance).min() > 0 and error / 3 < (found[1] - 2500 * variance).max() < 3 * error


@slow
@pytest.mark.parametrize("gradients", [False, True])
def test_an_onnx_file_keeps_every_digit_of_the_call_s_numbers(gradients, tmp_path):
    class Kelvin(Exact):
        def __call__(self, x):
            return super().__call__((1990.1 - x).clamp(-0.3, 0.7) / 0.3) * 0.123 + 273.15

    model, query = Kelvin(*data(9)).eval(), 1990 - points(5)
    close(served(".onnx", model, tmp_path, example=query, gradients=gradients)(query)[:2], Moments(model)(query), 1e-12)


def doubled(module, inputs, output):
    return output * 2.0


@pytest.mark.parametrize("route", ROUTES)
def test_hooks_on_the_model_and_each_of_its_parts_count(route, tmp_path):
    model, query = builders.family("deep", 12).eval(), points(4)
    before = Moments(model)(query)[0]
    for part in (model, model.likelihood, model.mean_module, model.covar_module, model.net[0]):
        part.register_forward_hook(doubled)
    observed = model.likelihood(model(query))
    assert (observed.mean - before).abs().max() > 0.1
    close(served(route, model, tmp_path, likelihood=model.likelihood)(query), (observed.mean, observed.variance))


class Shifted(likelihoods.Likelihood):
    def forward(self, f):
        return torch.distributions.Poisson(f.exp())

    def __call__(self, f):
        return super().__call__(f + 1.0 if isinstance(f, MultivariateNormal) else f)


class ShiftedMarginal(Shifted):
    __call__ = likelihoods.Likelihood.__call__

    def marginal(self, f):
        return super().marginal(f + 1.0)


class Averaged(ShiftedMarginal):
    def marginal(self, f):
        return torch.distributions.Poisson(super().marginal(f).rate.mean(0))


@pytest.mark.parametrize("route", ROUTES[:3])
@pytest.mark.parametrize(("kind", "tolerance"), [(Shifted, 1e-8), (ShiftedMarginal, 0.02), (Averaged, 0.02)])
def test_a_sampled_likelihood_is_integrated_through_its_own_call(kind, tolerance, route, tmp_path):
    model, _, (x,) = built("plain")
    x = x.repeat(52, 1)[:256]  # as many points as there are samples
    mean, variance = Moments(model)(x)
    found = served(route, model, tmp_path, likelihood=kind(), variance=False)(x)
    torch.testing.assert_close(found, (mean + 1 + variance / 2).exp(), rtol=tolerance, atol=0)


def test_known_noise_with_a_call_of_its_own_is_not_skipped():
    class Floor(likelihoods.FixedNoiseGaussianLikelihood):
        def __call__(self, f, *args):
            return super().__call__(f, *args, noise=torch.full_like(f.mean, 0.3))

    model, query = Exact(*data(9)).eval(), points(3)
    close(covary.freeze(model, likelihood=Floor(torch.ones(9)))(query)[1], model(query).variance + 0.3)


@pytest.mark.parametrize("route", ROUTES[:2])
def test_a_list_keeps_its_own_call_its_hooks_and_its_members(route, tmp_path):
    class Total(IndependentModelList):
        def __call__(self, x):
            first, second = super().__call__(x, x)
            return first + second

    first, second, query = by_subclass(Exact(*data(9))).eval(), Exact(*data(7)).eval(), points(4)
    means, variances = (torch.stack(m, -1) for m in zip(Moments(first)(query), Moments(second)(query), strict=True))
    listed = IndependentModelList(first, second)
    close(served(route, listed, tmp_path)(query), (means, variances))
    close(served(route, Total(first, second), tmp_path)(query), (means.sum(-1), variances.sum(-1)))
    listed.register_forward_hook(lambda _, inputs, outputs: outputs[::-1])
    listed.likelihood.register_forward_hook(lambda _, inputs, outputs: [each + 1.0 for each in outputs])
    found = served(route, listed, tmp_path, likelihood=listed.likelihood)(query)
    close(found, (means.flip(-1) + 1, variances.flip(-1) + first.likelihood.noise))


@pytest.mark.parametrize("route", ROUTES[:2])
@pytest.mark.parametrize("name", ["rbf", "plain"])
def test_keywords_that_the_call_passes_on_reach_the_posterior(name, route, tmp_path):
    model, _, (x,) = built(name)

    class Stretched(type(model)):
        def forward(self, x, stretch=1.0):
            return super().forward(x * stretch)

        def __call__(self, x):
            return super().__call__(x, stretch=3.0)

    model.__class__ = Stretched
    close(served(route, model, tmp_path, example=x)(x), Moments(model)(x))


@pytest.mark.parametrize("route", ROUTES[:2])
def test_a_call_may_take_other_inputs_than_the_model_holds(route, tmp_path):
    class Circle(Exact):
        def __call__(self, angle):
            return super().__call__(torch.stack([angle.cos(), angle.sin()], -1)) + angle

    model, angles = Circle(torch.randn(9, 2), torch.randn(9)).eval(), torch.rand(6)
    found = served(route, model, tmp_path, **({"example": angles} if route == ".pt" else {}))
    close(found(angles), Moments(model)(angles))


@pytest.mark.parametrize("route", ROUTES[:2])
def test_a_converted_model_keeps_what_ran_in_gpytorch(route, tmp_path):
    class Raw(builders.PeerExact):
        def __init__(self):
            super().__init__(*data(9))
            self.net = torch.nn.Linear(D, 2)

        def forward(self, x):
            return super().forward(self.net(x))

        def __call__(self, x):
            return super().__call__(squeezed(x)) * 50 + 300

    model, query = Raw().eval(), points(4)
    for part in (model, model.net, model.covar_module, model.likelihood):  # GPyTorch runs only the second
        part.register_forward_hook(doubled)
    with builders.exactly(), gpytorch.settings.debug(False):
        observed = model.likelihood(model(query))
        expected = observed.mean, observed.variance
    close(served(route, model, tmp_path, likelihood=model.likelihood)(query), expected)


@pytest.mark.parametrize("route", ROUTES[:2])
def test_a_predictor_inside_a_model_keeps_its_posterior(route, tmp_path):
    model, query = Exact(*data(9)).eval(), points(3)
    model.mean_module = covary.freeze(Exact(*data(7)), variance=False)
    close(served(route, model, tmp_path)(query), Moments(model)(query))


def scaled_by_global(module, inputs, output):
    return output * UNITS["scale"] + LEVEL


@pytest.mark.parametrize("size", [3, 100])  # with and without the recording
def test_a_predictor_follows_nothing_that_its_code_reads(size, monkeypatch):
    config, outside = types.SimpleNamespace(shift=1.0), torch.nn.Linear(D, D)

    class Reader(Exact):
        gain = 2.0

        def forward(self, x):
            return super().forward(outside(x))

        def __call__(self, x):
            return super().__call__(x) * self.gain + config.shift + LEVEL

    model, query = Reader(*data(9)).eval(), points(size)
    model.register_buffer("offset", torch.tensor(0.5))
    model.mean_module.register_forward_hook(lambda _, inputs, mean: mean + model.offset)
    model.mean_module.register_forward_hook(scaled_by_global)
    expected, predictor = Moments(model)(query), covary.freeze(model)
    Reader.gain, config.shift = 7.0, -3.0
    monkeypatch.setitem(UNITS, "scale", 1.0)
    monkeypatch.setitem(globals(), "LEVEL", 0.0)
    builders.scrambled(torch.nn.ModuleList([model, outside]))
    model.offset.add_(1)
    close(predictor(query), expected)
    close(predictor.float()(query.float()), expected, 1e-3)
    assert outside.weight.dtype == model.offset.dtype == torch.float64


def test_a_predictor_with_a_named_hook_pickles(tmp_path):
    model, query = Exact(*data(9)).eval(), points(3)
    model.mean_module.register_forward_hook(scaled_by_global)
    close(served("pickle", model, tmp_path)(query), Moments(model)(query))


@pytest.mark.parametrize("route", ROUTES[:2])
@pytest.mark.parametrize("name", ["deep", "plain"])
def test_the_original_is_left_as_it_was(name, route, tmp_path):
    model, x, *_ = FAMILIES[name]()
    x = model.train_inputs[0] if x is None else x
    model.seen = []
    model.register_buffer("calls", torch.zeros(()))

    def note(module, inputs, output):
        model.seen.append(1)
        model.calls.add_(1)

    model.mean_module.register_forward_hook(note)
    state, generator = copy.deepcopy(model.train().state_dict()), torch.get_rng_state()
    served(route, model, tmp_path, example=x)(x[:3])
    assert all(part.training for part in model.modules()) and model.seen == []
    assert torch.equal(generator, torch.get_rng_state())
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)


class Counting(Exact):
    calls = 0

    def __call__(self, x):
        self.calls += 1
        return super().__call__(x) + float(self.calls)


class ByIdentity(Exact):
    def __call__(self, x):
        return super().__call__(x) + UNITS.get(id(self), 0.0)


class Unpacked(Exact):
    def __call__(self, x):
        return super().__call__(x).mean


@pytest.mark.parametrize("route", ROUTES[:2])
@pytest.mark.parametrize(
    ("kind", "words"), [(Counting, "count calls"), (ByIdentity, "A copy"), (Unpacked, "gives a Tensor")]
)
def test_a_call_that_cannot_be_kept_is_refused(kind, words, route, tmp_path, monkeypatch):
    model = kind(*data(9))
    monkeypatch.setitem(UNITS, id(model), 5.0)
    with pytest.raises(ExportError, match=words):
        served(route, model, tmp_path)
    assert not list(tmp_path.iterdir())


def test_a_fault_in_the_freezing_cannot_vouch_for_itself(tmp_path, monkeypatch):
    freeze = ExactServing.freeze

    def faulty(self, options):
        freeze(self, options)
        self.posterior.conditional.alpha.mul_(1.01)

    monkeypatch.setattr(ExactServing, "freeze", faulty)
    with pytest.raises(ExportError, match="another mean"):
        covary.export(Exact(*data(9)), tmp_path / "gp.pt")


class Frugal(Exact):
    @torch.no_grad()
    def __call__(self, x):
        return super().__call__(x)


class FixedFeatures(Exact):
    def forward(self, x):
        with torch.no_grad():
            features = x.sin()
        return super().forward(features)


class Detached(Exact):
    def forward(self, x):
        return super().forward(torch.cat([x[..., :1].detach(), x[..., 1:]], -1))


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("kind", [Frugal, FixedFeatures])
def test_gradients_are_the_slopes_of_a_model_that_uses_no_grad(kind, route, tmp_path):
    model, query, steps = kind(*data(9)).eval(), points(3), 1e-6 * torch.eye(D)
    slopes = torch.stack([(model(query + step).mean - model(query - step).mean) / 2e-6 for step in steps], -1)
    close(served(route, model, tmp_path, gradients=True)(query)[2], slopes, 1e-7)


@pytest.mark.parametrize("route", ROUTES[:2])
def test_gradients_that_are_not_slopes_are_refused(route, tmp_path):
    with pytest.raises(ExportError, match="not the slopes"):
        served(route, Detached(*data(9)), tmp_path, gradients=True)


def checked_only(x):
    assert x.isfinite().all()
    UNITS.get(x.max().item())
    return x


@pytest.mark.parametrize(
    "prepare",
    [
        lambda x: x / 100 if x.max() > 50 else x,
        lambda x: x.clamp(max=50) if x.max().item() > 50 else x,
        lambda x: torch.from_numpy(2 * x.detach().numpy()),
        checked_only,
    ],
)
def test_a_file_never_bakes_in_a_value_of_its_example(prepare, tmp_path):
    class Prepared(Exact):
        def __call__(self, x):
            return super().__call__(prepare(x))

    model, query = Prepared(*data(9)).eval(), 100 * points(3)
    if prepare is checked_only:
        close(served(".pt", model, tmp_path)(query), Moments(model)(query))
    else:
        with pytest.raises(ExportError, match="out of torch, in <lambda>"):
            covary.export(model, tmp_path / "gp.pt")


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
def test_a_fixed_number_of_rows_is_named(tmp_path):
    class Counted(Exact):
        def forward(self, x):
            return MultivariateNormal(x.new_zeros(len(x)), self.covar_module(x))

    with pytest.raises(ExportError, match=r"len\(x\)") as refusal:
        covary.export(Counted(*data(9)), tmp_path / "gp.pt")
    assert "Traceback" not in str(refusal.value)


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("name", ["rbf", "kronecker"])
def test_a_call_that_returns_its_moments_is_served(name, route, tmp_path):
    model, _, (x,) = built(name)

    class Pair(type(model)):
        def __call__(self, x):
            return Moments(super().__call__)(x)[0] + 300, 4 * super().__call__(x).variance

    model.__class__ = Pair
    close(served(route, model, tmp_path)(x), model(x))
    with pytest.raises(ExportError, match="gives a tuple"):
        served(route, model, tmp_path, likelihood=model.likelihood)


@pytest.mark.parametrize("route", ROUTES[:2])
def test_settings_that_the_call_enters_are_honored(route, tmp_path):
    class Update(Exact):
        def __call__(self, x):
            with covary.settings.observation_nan_policy("mask"), covary.settings.sgpr_diagonal_correction(False):
                with covary.settings.prior_mode(True):
                    prior = super().__call__(x)
                return super().__call__(x) + -prior.mean

    (x, y), likelihood, query = data(12), likelihoods.GaussianLikelihood(), points(100)
    y[2] = torch.nan
    model = Update(
        x, y, covary.kernels.InducingPointKernel(covary.kernels.RBFKernel(), points(2), likelihood), likelihood
    )
    predict, expected = served(route, builders.scrambled(model).eval(), tmp_path), Moments(model)(query)
    with covary.settings.prior_mode(True):  # the caller's own do not reach it
        close(predict(query), expected)


def test_a_botorch_model_of_tiny_targets_converts():
    from botorch.models import SingleTaskGP

    (x, y), query = data(12), points(3) / 2
    source = SingleTaskGP(x / 2, 1e-6 * y[:, None]).eval()
    variance = source.posterior(query).distribution.covariance_matrix.diagonal()
    torch.testing.assert_close(covary.freeze(source)(query)[1], variance, rtol=1e-8, atol=0)
