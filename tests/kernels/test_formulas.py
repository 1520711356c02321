"""Every kernel against its formula and against GPyTorch: values, objectives, gradients and posteriors."""

import gpytorch
import pytest
import torch
from support import builders, oracles
from support.builders import KERNELS, Exact, data, gradients, loss, points
from support.oracles import close

import covary
from covary import kernels
from covary.errors import OutOfBoundsError, ShapeError

every_kernel = pytest.mark.parametrize("name", KERNELS)


@every_kernel
@pytest.mark.parametrize(("own", "left", "right"), [((), (), ()), ((2,), (), ()), ((), (3,), ()), ((2,), (3, 1), (2,))])
def test_entries_follow_the_formula(name, own, left, right):
    kernel, a, b = builders.kernel(name, own), points(*left, 6), points(*right, 6)
    expected = oracles.kernel_matrix(kernel, a, b)
    assert kernel(a, b).shape == expected.shape
    close(kernel(a, b).to_dense(), expected, 1e-12)
    close(kernel(a, b, diag=True), expected.diagonal(dim1=-2, dim2=-1), 1e-12)
    close(kernel(a).to_dense(), oracles.kernel_matrix(kernel, a, a), 1e-12)
    close(kernel(a, diag=True), oracles.kernel_matrix(kernel, a, a).diagonal(dim1=-2, dim2=-1), 1e-12)


@every_kernel
@pytest.mark.parametrize(("n", "batch"), [(20, ()), (20, (2,)), (140, ()), (70, (2,))])
def test_objective_posterior_and_gradients_follow_the_formulas(name, n, batch, small_blocks):
    (x, y), query = data(n), points(9).requires_grad_()
    x[1] = x[0]
    model = builders.scrambled(Exact(x.requires_grad_(), y.requires_grad_(), builders.kernel(name, batch), batch=batch))
    inputs, weights = [x, y, *model.parameters()], 1 + torch.rand(batch)
    close(gradients(weights * loss(model), inputs), gradients(weights * oracles.objective(model, x, y), inputs))
    found, (mean, covariance) = model.eval()(query), oracles.posterior(model, x, y, query)
    close(found.covariance_matrix, covariance)
    expected = mean + covariance.diagonal(dim1=-2, dim2=-1)
    close(gradients(found.mean + found.variance, [query]), gradients(expected, [query]))


@pytest.mark.parametrize("name", [name for name in KERNELS if name != "wendland_2"])
@pytest.mark.parametrize("batch", [(), (2,)])
def test_gpytorch_gives_the_same_numbers_from_the_same_state_dict(name, batch):
    (x, y), query = data(*batch, 25), points(*batch, 6)
    theirs = builders.scrambled(builders.PeerExact(x, y, builders.kernel(name, batch, gpytorch), batch=batch))
    ours = Exact(x, y, builders.kernel(name, batch), batch=batch)
    ours.load_state_dict(theirs.state_dict(), strict=True)
    theirs.load_state_dict(ours.state_dict(), strict=True)
    assert list(dict(ours.named_parameters())) == list(dict(theirs.named_parameters()))
    # GPyTorch takes distances from a matrix product, which a kink at zero turns into an error of 1e-8.
    tol = 1e-6 if name in ("matern_12", "wendland_0") else 1e-8
    with builders.exactly():
        close(gradients(loss(ours), ours.parameters()), gradients(loss(theirs, gpytorch), theirs.parameters()), tol)
        found, expected = ours.eval()(query), theirs.eval()(query)
        close([found.mean, found.covariance_matrix], [expected.mean, expected.covariance_matrix], tol)


@pytest.mark.parametrize(
    ("name", "n"),
    [
        ("matern_52", 600),
        ("matern_52", 1100),
        ("composite", 600),
        pytest.param("composite", 1100, marks=pytest.mark.slow),
    ],
)
def test_the_tiled_path_is_exact_at_its_real_sizes(name, n):
    (x, y), query = data(n), points(5)
    model = Exact(x, y, builders.kernel(name))
    close(gradients(loss(model), model.parameters()), gradients(oracles.objective(model, x, y), model.parameters()))
    close(builders.Moments(model.eval())(query), oracles.moments(model, x, y, query))


@pytest.mark.parametrize("name", ["rbf_ard", "matern_32", "matern_52", "wendland_1", "wendland_3", "cosine"])
def test_curvature_at_zero_distance_matches_finite_differences(name):
    kernel, a = builders.kernel(name), points(1)
    hessian = torch.autograd.functional.hessian(lambda p: kernel(p[None], a).to_dense().sum(), a[0])
    steps = 1e-5 * torch.eye(builders.D)
    expected = 2 * (oracles.kernel_matrix(kernel, a + steps, a) - oracles.kernel_matrix(kernel, a, a))[:, 0] / 1e-10
    close(hessian.diagonal(), expected, 1e-3)


@pytest.mark.parametrize("name", ["rbf_ard", "matern_12", "matern_52", "rq", "periodic", "spectral", "wendland_2"])
@pytest.mark.parametrize(("dtype", "offset", "tol"), [(torch.float32, 1e5, 2e-5), (torch.float64, 1e12, 1e-12)])
@pytest.mark.parametrize("clusters", [1, 2])
def test_an_offset_costs_no_accuracy(name, dtype, offset, tol, clusters):
    kernel, x = builders.kernel(name).to(dtype), (points(12) + offset).to(dtype)
    found = kernel(torch.cat([x, -x][:clusters])).to_dense()[:12, :12]
    close(found, oracles.kernel_matrix(kernel.double(), x.double(), x.double()), tol)


@pytest.mark.parametrize("name", ["rbf_ard", "matern_12", "matern_52"])
def test_points_very_many_lengthscales_apart_give_no_gradient(name, float32):
    kernel = builders.kernel(name)
    _, *found = gradients(
        kernel(1e9 * torch.rand(5, builders.D)).to_dense(), [p for n, p in kernel.named_parameters() if "length" in n]
    )
    assert not found[0].any()


@pytest.mark.parametrize("name", ["rbf_ard", "matern_52", "periodic", "linear"])
def test_last_dim_is_batch_matches_gpytorch(name):
    ours, theirs, x = builders.kernel(name, (2,)), builders.kernel(name, (2,), gpytorch), points(5)
    theirs.load_state_dict(ours.state_dict())
    close(ours(x, last_dim_is_batch=True).to_dense(), theirs(x, last_dim_is_batch=True).to_dense())


@every_kernel
def test_indexing_and_expanding_a_kernel_follow_its_matrices(name):
    kernel, x = builders.kernel(name, (3,)), points(4)
    dense = kernel(x).to_dense()
    close(kernel[1](x).to_dense(), dense[1])
    close(kernel[1:](x).to_dense(), dense[1:])
    close(kernel.expand_batch(2, 3)(x).to_dense(), dense.expand(2, 3, 4, 4))


def test_calling_a_kernel_evaluates_nothing():
    class Loud(kernels.Kernel):
        def forward(self, x1, x2, **params):
            raise AssertionError

    lazy = (kernels.ScaleKernel(Loud()) + kernels.RBFKernel())(torch.rand(2, 10**6, 1))
    assert lazy.add_jitter().mT.unsqueeze(0)[:, 1, :5].shape == (1, 5, 10**6)


def test_a_kernel_with_several_outputs_is_sliced_by_output():
    class Twice(kernels.Kernel):
        def num_outputs_per_input(self, x1, x2):
            return 2

        def forward(self, x1, x2, **params):
            return torch.kron(x1 @ x2.T, torch.tensor([[2.0, 1.0], [1.0, 3.0]]))

    x = torch.rand(4, 2)
    close(Twice()(x)[1:4, 3:].to_dense(), Twice().forward(x, x)[1:4, 3:])
    close(Twice()(x, diag=True), Twice().forward(x, x).diagonal())


def test_spectral_initialisers_find_the_scale_of_the_data():
    x = torch.linspace(0, 20, 200)
    y = torch.sin(2 * torch.pi * 0.7 * x) + 0.5 * torch.sin(2 * torch.pi * 2.1 * x)
    kernel = kernels.SpectralMixtureKernel(2)
    kernel.initialize_from_data_empspect(x, y)
    close(kernel.mixture_means.flatten(), torch.tensor([0.7, 2.1]), 0.02)
    theirs = gpytorch.kernels.SpectralMixtureKernel(2)
    for each in (kernel, theirs):
        torch.manual_seed(0)
        each.initialize_from_data(x, y)
    close(kernel.state_dict(), theirs.state_dict())


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda: kernels.RBFKernel(ard_num_dims=2)(torch.rand(4, 3)), ShapeError, "ard_num_dims=2, but got 3"),
        (lambda: kernels.RBFKernel(active_dims=[3])(torch.rand(4, 3)), ShapeError, "active_dims"),
        (lambda: kernels.RBFKernel()(torch.rand(4, 3), torch.rand(4, 1)), ShapeError, "features"),
        (lambda: kernels.IndexKernel(2)(torch.tensor([0, 2])), OutOfBoundsError, "tasks 0 to 1, but got 2"),
        (lambda: kernels.IndexKernel(2)(torch.tensor([0.5])), OutOfBoundsError, "0.5"),
        (lambda: kernels.RBFKernel()([1.0]), TypeError, "tensors"),
        (lambda: covary.means.LinearMean(2)(torch.rand(4, 3)), ShapeError, "2 features, but got 3"),
    ],
)
def test_misuse_is_named(call, error, words):
    with pytest.raises(error, match=words):
        call()


@pytest.mark.parametrize("name", ["RBFKernel", "MaternKernel", "RQKernel"])
def test_a_built_in_kernel_uses_a_subclass_s_distance(name):
    def manhattan(self, x1, x2, square_dist=False, **params):
        return (x1.unsqueeze(-2) - x2.unsqueeze(-3)).abs().sum(-1) ** (2 if square_dist else 1)

    x = points(5).requires_grad_()
    ours, theirs = (type("Own", (getattr(gp.kernels, name),), {"covar_dist": manhattan})() for gp in (covary, gpytorch))
    close(ours(x).to_dense(), theirs(x).to_dense())


def test_size_changes_nothing_for_kernels_that_look_beyond_a_pair(small_blocks):
    class White(kernels.Kernel):
        def forward(self, x1, x2, scale=1, **params):
            return scale * torch.eye(len(x1), len(x2)) * torch.equal(x1, x2)

    x, scale = points(9), torch.tensor(2.0, requires_grad=True)
    close(White()(x) @ torch.ones(9), torch.ones(9))
    close(White()(x, diag=True, scale=x[:, 0]), x[:, 0])
    close(torch.autograd.grad(White()(x, diag=True, scale=scale).sum(), scale)[0].item(), 9.0)


def test_a_kernel_may_store_things_on_itself_in_eval_mode():
    class Random(kernels.LinearKernel):
        def forward(self, x1, x2, **params):
            if not hasattr(self, "projection"):
                self.register_buffer("projection", torch.randn(4, 2))
            return super().forward(x1 @ self.projection, x2 @ self.projection).add_jitter(0.0)

    kernel, x = Random().eval(), points(3)
    close(kernel(x).to_dense(), kernel(x).to_dense())


def test_squared_distances_keep_their_curvature_at_zero():
    x, kernel = points(30), kernels.RBFKernel()
    for i in range(30):
        hessian = torch.autograd.functional.hessian(
            lambda p, i=i: kernel.covar_dist(p[None], x, square_dist=True)[0, i], x[i]
        )
        close(hessian, 2 * torch.eye(4))
