"""An exported file or a pickled predictor holds only what its predictions need."""

import io
import pickle
import re
import types
import zipfile

import cloudpickle
import numpy as np
import pytest
import torch
from support import builders
from support.builders import Exact, Moments
from support.oracles import close
from support.served import FAMILIES, built, load, served

import covary
from covary import kernels, likelihoods
from covary.distributions import MultivariateNormal
from covary.sklearn import GPClassifier, GPRegressor

slow = pytest.mark.slow
ROUTES = ["pickle", ".pt", pytest.param(".pt2", marks=slow), pytest.param(".onnx", marks=slow)]
SPARSE = {"sgpr", "rff", "own_base", "sgpr_tasks", "large_ski", "ski"}
SOURCE = re.compile(rb"\w\.py\b|site-packages|, line \d+")


def written(route, model, folder, **options):
    """All the bytes, with an archive's unpacked, and for a file its report."""
    if route == "pickle":
        predictor = covary.freeze(model, **options)
        try:
            return pickle.dumps(predictor), None
        except (AttributeError, pickle.PicklingError):  # a class that was defined in a function
            return cloudpickle.dumps(predictor), None
    report = covary.export(model, folder / f"gp{route}", **options)
    return unpacked(report.path.read_bytes()), report


def unpacked(blob):
    if not blob.startswith(b"PK"):
        return blob
    with zipfile.ZipFile(io.BytesIO(blob)) as archive:
        return b"".join([blob, *(unpacked(archive.read(name)) for name in archive.namelist())])


def found_in(blob, values):
    """How many of the values occur, in binary or as text. Whole numbers and the like occur anywhere."""
    values = [value for value in torch.as_tensor(values).flatten().tolist() if len(repr(value)) > 12]
    assert values
    return sum(np.float64(value).tobytes() in blob or repr(value).encode() in blob for value in values)


def cases(*quick):
    routes = "pickle", ".pt", ".pt2", ".onnx"
    return [pytest.param(n, r, marks=() if (n, r) in quick else slow) for n in FAMILIES for r in routes]


@pytest.mark.parametrize(
    ("name", "route"),
    cases(
        *((name, route) for name in ("sgpr", "plain", "state_space") for route in ("pickle", ".pt")), ("rbf", ".pt2")
    ),
)
@pytest.mark.sweep
def test_every_family_ships_no_secret_and_says_what_data_it_holds(name, route, tmp_path):
    model, likelihood, inputs = built(name)
    gps = [gp for gp in model.modules() if isinstance(gp, covary.models.ExactGP)]
    secrets = torch.rand(5, 7)
    for owner in (model, *gps):
        owner.held_out, owner.history, owner.table = secrets[0], secrets[1].tolist(), secrets[2].numpy()
        owner.register_buffer("validation_targets", secrets[3].clone())
    parents = []
    for gp in gps:  # its data as slices of larger tensors
        x, y = gp.train_inputs[0], gp.train_targets
        parents += [torch.cat([t.flatten(), torch.rand(9)]) for t in (x, y)]
        gp.set_train_data((parents[-2][:-9].view_as(x), *gp.train_inputs[1:]), parents[-1][:-9].view_as(y))
    blob, report = written(route, model, tmp_path, likelihood=likelihood, example=inputs)

    assert found_in(blob, secrets) == found_in(blob, inputs[0][..., 0]) == 0
    assert all(found_in(blob, parent[-9:]) == 0 for parent in parents)
    rows = sum(found_in(blob, gp.train_inputs[0]) for gp in gps if name != "full_grid")
    targets = sum(found_in(blob, gp.train_targets) for gp in gps)
    assert targets == 0 or name in ("vecchia", "iterative")
    if name in SPARSE:
        assert rows == 0
    if report is not None:
        assert not SOURCE.search(blob) and str(tmp_path).encode() not in blob
        assert "training data" in str(report) or not (rows or targets)
        assert not (name in {*SPARSE, "plain", "deep_gp"} and report.training_data)
        mean, variance = load(report.path)(*[x[..., :0, :] for x in inputs])
        assert mean.numel() == variance.numel() == 0


class Slicing(kernels.Kernel):
    def forward(self, x1, x2, **params):
        return torch.exp(-self.covar_dist(x1[..., :2], x2[..., :2], square_dist=True, **params))


class Sliced(Exact):
    def forward(self, x):
        return super().forward(x[..., :2])


class Masked(Exact):
    def forward(self, x):
        return super().forward(x * x.new_tensor([1.0, 1.0, 0.0]))


class Configured(Exact):
    def forward(self, x):
        return super().forward(x * self.config.scale) + self.config.extra["level"]


class Opaque(Exact):
    def forward(self, x):
        return MultivariateNormal(x[..., 2], self.covar_module(x[..., :2]).to_dense())


def by_neighbors(x, y):
    model = Exact(x, y, kernels.MaternKernel(active_dims=[0, 1]))
    model.solver = covary.solvers.Vecchia(3, 4)
    return model


IGNORING = {
    "active_dims": lambda x, y: Exact(x, y, kernels.RBFKernel(active_dims=[0, 1])),
    "own_kernel": lambda x, y: Exact(x, y, Slicing()),
    "slice": Sliced,
    "mask": Masked,
    "only_in_the_mean": Opaque,
    "vecchia": by_neighbors,
}


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("name", IGNORING)
@pytest.mark.sweep
def test_a_column_that_no_covariance_reads_stays_behind(name, route, tmp_path):
    x, query = torch.rand(20, 3), torch.rand(100, 3)
    model = IGNORING[name](x, torch.randn(20)).eval()
    blob, report = written(route, model, tmp_path)
    assert found_in(blob, x[:, 2]) == 0
    assert found_in(blob, x[:, :2]) == 40 or route == ".onnx"  # which may store them scaled
    predict = pickle.loads(blob) if report is None else load(report.path)
    close(predict(query), Moments(model)(query))
    if report is None:
        close(predict.float()(query.float()), Moments(model)(query), 1e-4)


def test_a_column_that_matters_for_one_row_is_kept():
    class Gated(Exact):
        def forward(self, x):
            return super().forward(torch.stack([x[..., 0], torch.where(x[..., 0] > 0.9, x[..., 1], 0)], -1))

    x, query = 0.8 * torch.rand(50, 2), torch.rand(100, 2)
    x[17, 0] = 0.95
    model = Gated(x, torch.randn(50)).eval()
    close(covary.freeze(model)(query), Moments(model)(query))


def test_an_attribute_that_only_a_rare_branch_reads_is_kept():
    class Branching(Exact):
        def far(self):
            return self.offsets["far"]

        def forward(self, x):
            return super().forward(x) + (self.far() if x.max() > 100 else 0.0)

    model, query = Branching(*builders.data(9)).eval(), 200 * builders.points(3)
    model.offsets = {"far": torch.tensor(3.0)}
    close(covary.freeze(model)(query), Moments(model)(query))


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.filterwarnings("ignore::covary.errors.GPInputWarning")
def test_a_sparse_model_keeps_no_known_noise_and_admits_to_rows_among_its_inducing_points(route, tmp_path):
    x, y, noise = torch.rand(30, 2), torch.randn(30), 0.1 + torch.rand(30)
    likelihood = likelihoods.FixedNoiseGaussianLikelihood(noise, learn_additional_noise=True)
    model = Exact(x, y, kernels.InducingPointKernel(kernels.RBFKernel(), x[:4], likelihood), likelihood)
    builders.loss(model)  # which leaves a loss term behind
    blob, report = written(route, model, tmp_path, likelihood=likelihood)
    assert found_in(blob, x[4:]) == found_in(blob, y) == found_in(blob, noise) == 0
    assert report is None or "inducing points that are training rows" in str(report)


@pytest.mark.parametrize("route", ROUTES[:2])
def test_training_data_that_the_user_has_put_anywhere_stays_behind(route, tmp_path):
    x, y, query = torch.rand(30, 2), torch.randn(30), torch.rand(100, 2)
    model = Configured(x, y, kernels.RFFKernel(4, 2)).eval()
    model.config = types.SimpleNamespace(scale=2.0, train_x=x, extra={"level": torch.ones(()), "y": y.numpy()})
    model.data, model.covar_module.stash, model.likelihood.stash = (x, y), x, y
    blob, report = written(route, model, tmp_path, likelihood=model.likelihood)
    assert found_in(blob, x) == found_in(blob, y) == 0 and not (report and report.training_data)
    close((pickle.loads(blob) if report is None else load(report.path))(query)[0], model(query).mean)
    assert model.config.train_x is x


def test_the_report_admits_to_data_that_the_call_reads(tmp_path):
    class Centered(Exact):
        def __call__(self, x):
            return super().__call__(x) + self.train_targets.mean()

    x, y = torch.rand(30, 2), torch.randn(30)
    blob, report = written(".pt", Centered(x, y, kernels.RFFKernel(4, 2)), tmp_path)
    assert found_in(blob, x) == 0 and "30 rows" in report.training_data


ANCHORS = {
    "row": (lambda x, y: x[17].clone(), True),
    "row of whole numbers": (lambda x, y: x[3].clone(), True),
    "row as a list": (lambda x, y: x[17].tolist(), True),
    "target as a number": (lambda x, y: y[-1].item(), True),
    "summary": (lambda x, y: x.mean(0), False),
}


@pytest.mark.parametrize("name", ANCHORS)
def test_the_report_admits_to_a_single_row_that_the_call_reads(name, tmp_path):
    class Anchored(Exact):
        def forward(self, x):
            return super().forward(x - (x.new_tensor(self.anchor) if isinstance(self.anchor, list) else self.anchor))

    x, y, (anchor, is_data) = torch.rand(30, 2), torch.randn(30), ANCHORS[name]
    x[3] = torch.tensor([2.0, 1.0])
    model = Anchored(x, y, kernels.RFFKernel(4, 2))
    model.anchor = anchor(x, y)
    report = written(".pt", model, tmp_path)[1]
    assert report.training_data == ("data of 1 row that the model's own code reads" if is_data else "")


@pytest.mark.parametrize("route", [pytest.param(route, marks=slow) for route in (".pt", ".pt2", ".onnx")])
def test_a_file_with_gradients_ships_no_more(route, tmp_path):
    model, _, (x,) = built("sgpr")
    blob, _ = written(route, model, tmp_path, gradients=True, example=x)
    assert found_in(blob, model.train_inputs[0]) == found_in(blob, x[:, 0]) == 0 and not SOURCE.search(blob)


class Noting(torch.nn.Linear):
    def forward(self, x):
        self.last_inputs = x
        return super().forward(self.last_inputs)


def test_a_subclass_keeps_the_tensors_that_its_library_base_reads():
    class Grid(kernels.GridInterpolationKernel):
        pass

    class Layer(torch.nn.Linear):
        pass

    model, query = builders.family("deep", 9).eval(), builders.points(3)
    model.net[0] = torch.nn.utils.spectral_norm(Layer(builders.D, 8)).eval()
    model.covar_module = Grid(kernels.RBFKernel(), 6, grid_bounds=[(-9, 9)] * 3).eval()
    close(covary.freeze(model)(query), Moments(model)(query))


@pytest.mark.parametrize("route", ROUTES[:3])
def test_a_network_keeps_no_row_of_its_example(route, tmp_path):
    network, example = torch.nn.Sequential(Noting(5, 2), built("plain")[0]), torch.rand(20, 5)
    network(example)
    assert found_in(written(route, network, tmp_path, example=example)[0], example) == 0


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize(
    ("kind", "method"),
    [
        (GPRegressor, "variational"),
        *(pytest.param(GPRegressor, method, marks=slow) for method in ("dense", "vecchia", "state-space")),
        pytest.param(GPClassifier, "dense", marks=slow),
    ],
)
def test_an_estimator_ships_no_table(kind, method, route, tmp_path):
    x = torch.rand(12, 1 if method == "state-space" else 2)
    y = torch.sin(4 * x[:, 0]) + 0.1 * torch.randn(12)
    estimator = kind("matern32", method=method).fit(x.numpy(), (y > y.median() if kind is GPClassifier else y).numpy())
    blob, report = written(route, estimator, tmp_path)
    assert found_in(blob, y) == 0 and (method != "variational" or found_in(blob, x) == 0)
    assert report is None or ("training" in report.training_data + str(report) and not SOURCE.search(blob))


@pytest.mark.parametrize("route", [".pt", pytest.param(".pt2", marks=slow), pytest.param(".onnx", marks=slow)])
@pytest.mark.usefixtures("float32")
def test_a_float32_file_computes_in_float64_only_where_it_must(route, tmp_path):
    x, query = torch.rand(100, 1), torch.rand(9, 1)
    easy = Exact(x, x[:, 0].sin())
    assert covary.export(easy, tmp_path / f"easy{route}").arithmetic == torch.float32
    hard = easy.initialize(**{"covar_module.outputscale": 1e3, "likelihood.noise": 2e-4})
    report = covary.export(hard, tmp_path / f"gp{route}")
    assert (report.dtype, report.arithmetic) == (torch.float32, torch.float64) and "in float64" in str(report)
    found = load(report.path)(query)
    expected = [moment.float() for moment in Moments(hard.double().eval())(query.double())]
    torch.testing.assert_close(list(found), expected, rtol=1e-6, atol=0)
    with pytest.raises(covary.errors.ExportError, match=r"dtype=torch\.float64"):
        served(route, hard, tmp_path, dtype=torch.float32)
