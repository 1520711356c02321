"""Code that reads its inputs' values is exported if it only checks or takes a shortcut, and refused otherwise."""

import numpy as np
import pytest
import torch
from support.exporters import load

import covary
from covary.errors import ExportError

slow = pytest.mark.slow
FORMATS = [".pt", pytest.param(".pt2", marks=slow), pytest.param(".onnx", marks=slow)]
X = torch.rand(12, 2, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
SPECIAL = torch.tensor([0.25, 0.5], dtype=torch.float64)


class Model(covary.models.ExactGP):
    def __init__(self, kernel=None, prepare=lambda x: x):
        super().__init__(X, X.sum(-1).sin(), covary.likelihoods.GaussianLikelihood())
        self.kernel, self.prepare = kernel or covary.kernels.RBFKernel(), prepare
        self.double().eval()

    def forward(self, x):
        return covary.distributions.MultivariateNormal(self.prepare(x).sum(-1), self.kernel(x))


class Shortcuts(covary.kernels.Kernel):
    nugget = 0.0

    def forward(self, a, b, diag=False, **options):
        a, b = a / 0.7, b / 0.7
        if diag:
            assert torch.equal(a, b)
            return torch.ones_like(a[..., 0]) + self.nugget
        squared = (a.unsqueeze(-2) - b.unsqueeze(-3)).square().sum(-1)
        if torch.equal(a, b):
            eye = torch.eye(a.shape[-2], dtype=a.dtype)
            return (-squared * (1 - eye)).exp() + self.nugget * eye
        return (-squared).exp()


class Nugget(Shortcuts):
    nugget = 0.3


def assert_agrees(run, model, x):
    want = model(x)
    torch.testing.assert_close(list(run(x)), [want.mean.detach(), want.variance.detach()])


@pytest.mark.filterwarnings("ignore::covary.errors.GPInputWarning")
@pytest.mark.parametrize("ending", FORMATS)
def test_a_kernel_may_test_its_arguments_for_equality_to_take_a_shortcut(ending, tmp_path):
    model = Model(Shortcuts())
    run = load(covary.export(model, tmp_path / f"gp{ending}").path)
    for x in (X, X[:3] + 0.1):
        assert_agrees(run, model, x)


def test_a_kernel_that_differs_at_the_training_inputs_is_refused(tmp_path):
    with pytest.raises(ExportError, match="out of torch, in forward"):
        covary.export(Model(Nugget()), tmp_path / "gp.pt")


def by_numpy(x):
    return x * np.mean(np.atleast_2d(x.detach()))


def after_a_check(x):
    largest = x.max().item()
    if abs(largest) > 1000:
        raise ValueError("Out of range.")
    return x / 2 if largest > 50 else x


def after_many_reads(x):
    for _ in range(40):
        assert x.isfinite().all()
    return x / 2 if x.max() > 50 else x


BRANCHES = {
    "equal": lambda x: 2 * x if torch.equal(x[0], SPECIAL) else x,
    "equal to a clamp": lambda x: x if torch.equal(x, x.clamp(-50, 50)) else 2 * x,
    "allclose": lambda x: 2 * x if torch.allclose(x[0], SPECIAL) else x,
    "contains": lambda x: 2 * x if 0.25 in x else x,
    "is_nonzero": lambda x: 2 * x if (x > 50).any().is_nonzero() else x,
    "index": lambda x: x * [1, 2, 3][int(x.max() / 50)],
    "size of a selection": lambda x: 2 * x if x[x > 50].numel() else x,
    "numpy": by_numpy,
    "after a check": after_a_check,
    "after many reads": after_many_reads,
}


@pytest.mark.parametrize("prepare", BRANCHES.values(), ids=BRANCHES)
def test_no_branch_is_baked_into_a_file_or_a_predictor(prepare, tmp_path):
    model = Model(prepare=prepare)
    with pytest.raises(ExportError, match="out of torch"):
        covary.export(model, tmp_path / "gp.pt")
    predictor = covary.freeze(model)
    for x in (SPECIAL[None], 240 * SPECIAL[None]):
        assert_agrees(predictor, model, x)


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")  # the validation compares sizes too
@pytest.mark.parametrize("ending", FORMATS)
def test_checks_are_left_out_and_reported_and_constants_may_be_read(ending, tmp_path):
    def checked(x):
        if (x < -100).any():
            raise ValueError(f"Too low: {x[x < -100].min()}")
        validated = torch.distributions.Normal(x, torch.ones_like(x))
        return validated.cdf(x.flip(-1)) * SPECIAL.max().item() if SPECIAL.all() else x

    model = Model(prepare=checked)
    report = covary.export(model, tmp_path / f"gp{ending}")
    assert "leaves out the check in checked" in str(report)
    assert_agrees(load(report.path), model, X[:3] + 0.1)


def test_a_predictor_goes_through_make_fx():
    from torch.fx.experimental.proxy_tensor import make_fx

    model = Model()
    graph = make_fx(torch.func.jacrev(covary.freeze(model, variance=False)))(X[:1] + 0.1)
    x = X[1:2] + 0.2
    torch.testing.assert_close(graph(x), torch.autograd.functional.jacobian(lambda x: model(x).mean, x))
