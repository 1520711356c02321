"""`fit` gives a model the precision and the units of its data."""

import pytest
import torch
from support import families, stored_fits
from support.stored_fits import Exact, Variational, data, default_dtype

import covary
from covary import likelihoods, variational

pytestmark = pytest.mark.filterwarnings("ignore::covary.errors.GPInputWarning")


def dtypes(*modules):
    return {parameter.dtype for module in modules if module is not None for parameter in module.parameters()}


def test_a_mean_of_a_billion_keeps_its_digits():
    (x, y), level = data(), 1e9 + 31
    with default_dtype(torch.float32):
        covary.fit(model := Exact(x, level + y - y.mean()))
    assert model(torch.full((1, 2), 1e4)).mean.item() == pytest.approx(level, abs=2)


@pytest.mark.parametrize(
    ("kind", "inputs"), [(Exact, torch.float64), (Exact, torch.float32), (Variational, torch.float64)]
)
def test_a_new_model_of_float64_data_loads_every_digit_of_a_fit(kind, inputs):
    x, y = data()[0].to(inputs), 1e9 + 31 + data()[1].double()
    with default_dtype(torch.float32):
        fitted, new = (Exact(x, y) if kind is Exact else Variational(x[:6].clone()) for _ in range(2))
        covary.fit(fitted, *[x, y] * (kind is Variational), max_iterations=2)
        new.load_state_dict(fitted.state_dict())
    torch.testing.assert_close(new.eval()(x + 3).mean, fitted(x + 3).mean, rtol=0, atol=1e-5)


def test_a_model_of_float32_data_stays_in_float32_when_it_loads_float64():
    x, y = data()
    with default_dtype(torch.float32):
        narrow = Exact(x.float(), y.float())
        narrow.load_state_dict(Exact(x.double(), y.double()).double().state_dict())
    assert dtypes(narrow) == {torch.float32}


QUICK = ["rbf", "sgpr", "ski", "heteroskedastic", "plain", "Natural", "lmc", "deep_gp"]
FITTED = [name for name in families.EVERY if name != "gplvm"]


@pytest.mark.parametrize("name", [pytest.param(n, marks=[pytest.mark.slow] * (n not in QUICK)) for n in FITTED])
def test_float64_data_leaves_no_parameter_in_float32(name):
    with default_dtype(torch.float32):
        model, x, y, likelihood = families.EVERY[name]()
        if x is None:
            model.set_train_data(targets=model.train_targets.double(), strict=False)
            covary.fit(model, max_iterations=1)
        else:
            covary.fit(model, x.double(), y.double(), likelihood=likelihood, max_iterations=1)
    networks = [part for part in model.modules() if isinstance(part, torch.nn.Linear)]
    kept = {id(parameter) for network in networks for parameter in network.parameters()}  # their inputs are float32
    assert {p.dtype for p in model.parameters() if id(p) not in kept} | dtypes(likelihood) == {torch.float64}


def test_float32_data_leaves_them_in_float32():
    with default_dtype(torch.float32):
        covary.fit(model := Exact(*data()), max_iterations=2)
    assert dtypes(model) == {torch.float32}


@pytest.mark.parametrize("kind", [Exact, Variational])
@pytest.mark.parametrize("inputs", [torch.float32, torch.float64])
def test_a_network_has_the_dtype_of_its_inputs(kind, inputs):
    class Deep(kind):
        def forward(self, x):
            return super().forward(self.network(x))

    with default_dtype(torch.float32):
        x, y = data()[0].to(inputs), data()[1].double()
        model = Deep(x, y) if kind is Exact else Deep(x[:6])
        model.network = torch.nn.Linear(2, 2)
        covary.fit(model, *[x, y] * (kind is Variational), max_iterations=2)
    assert dtypes(model.network) == {inputs}
    assert dtypes(model.mean, model.kernel, model.likelihood) == {torch.float64}
    assert model(x).variance.isfinite().all()


@pytest.mark.parametrize("name", ["variational_float64_data", "small_targets"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_state_dict_carries_the_jitter_that_fit_chose(name, dtype):
    arguments, (fresh, *_) = stored_fits.built(name), stored_fits.built(name)
    stored_fits.fit(name, arguments)
    unfitted = fresh.to(dtype).state_dict()
    default = fresh.variational_strategy.jitter_val
    fresh.load_state_dict(arguments[0].state_dict())
    found, expected = (stored_fits.prediction(name, model) for model in (fresh, arguments[0]))
    torch.testing.assert_close(found, expected, rtol=2e-3, atol=0)
    fresh.load_state_dict(unfitted)
    assert fresh.variational_strategy.jitter_val == default


def test_a_state_dict_of_ordinary_targets_has_no_further_key():
    (model, *given) = stored_fits.built("variational")
    keys = [*model.state_dict()]
    covary.fit(model, *given, max_iterations=2)
    assert [*model.state_dict()] == keys


class Mixed(covary.models.ApproximateGP):
    def __init__(self, z, likelihood):
        q = variational.CholeskyVariationalDistribution(len(z), torch.Size([2]))
        super().__init__(variational.LMCVariationalStrategy(variational.VariationalStrategy(self, z, q), 2, 2))
        self.kernel, self.likelihood = covary.kernels.RBFKernel(), likelihood

    def forward(self, x):
        return covary.distributions.MultivariateNormal(torch.zeros_like(x[..., 0]), self.kernel(x))


@pytest.mark.parametrize("tasks", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_variational_fit_to_small_targets_is_as_sure_as_one_to_large(tasks):
    found = []
    with default_dtype(torch.float32):
        for unit in 1.0, 1e-3:
            torch.manual_seed(0)
            (x, y), bound = data(), {"noise_constraint": covary.constraints.GreaterThan(1e-6 * unit**2)}
            if tasks:
                model = Mixed(x[:12], likelihoods.MultitaskGaussianLikelihood(2, **bound))
            else:
                model = Variational(x[:12], likelihoods.GaussianLikelihood(**bound))
            covary.fit(model, x, unit * (torch.stack([y, 1 - y], -1) if tasks else y), max_iterations=60)
            found.append(model(x).stddev.mean().item() / unit)
            assert covary.freeze(model)(x)[1].sqrt().mean().item() / unit < 0.5
    assert found[1] == pytest.approx(found[0], rel=0.3)
