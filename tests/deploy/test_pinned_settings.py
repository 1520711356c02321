"""A setting whose value freezing pins still counts if the user's own call enters it."""

import pytest
import torch
from support import builders
from support.deep_models import deep
from support.oracles import close
from support.served import served

import covary
from covary import settings, variational
from covary.errors import ExportError


class Plain(covary.models.ApproximateGP):
    def __init__(self):
        q = variational.CholeskyVariationalDistribution(4)
        super().__init__(variational.VariationalStrategy(self, torch.rand(4, 3), q))
        self.kernel = covary.kernels.RBFKernel()

    def forward(self, x):
        return covary.distributions.MultivariateNormal(torch.zeros_like(x[..., 0]), self.kernel(x))


class Jittered(Plain):
    def __call__(self, x):
        with settings.variational_cholesky_jitter(0.1, 0.1):
            return super().__call__(x)


class Wrapper(torch.nn.Module):
    def __init__(self, gp, width):
        super().__init__()
        self.gp, self.net = gp, torch.nn.Linear(width, 3)

    def forward(self, x):
        with settings.variational_cholesky_jitter(0.1, 0.1):
            return self.gp(self.net(x))


def started(model):
    model(torch.rand(2, 3))
    return builders.scrambled(model).eval()


@pytest.mark.parametrize("route", ["freeze", ".pt"])
def test_jitter_that_the_call_sets_is_honored(route, tmp_path):
    model, x = started(Jittered()), torch.rand(100, 3)
    assert (Plain.__call__(model, x).variance - model(x).variance).abs().max() > 0.01
    close(
        served(route, model, tmp_path, example=None if route == "freeze" else x)(x), (model(x).mean, model(x).variance)
    )


def test_a_wrapper_that_sets_jitter_is_honored_if_it_can_be_called_and_otherwise_refused():
    model, x = Wrapper(started(Plain()), 5).eval(), torch.rand(100, 5)
    close(covary.freeze(model, example=x)(x), (model(x).mean, model(x).variance))
    with pytest.raises(ExportError, match=r"variational_cholesky_jitter(.|\n)*example=x"):
        covary.freeze(model)


def test_one_gp_under_two_jitters_is_refused():
    class Twice(Jittered):
        def __call__(self, x):
            return super().__call__(x) + Plain.__call__(self, x).mean

    with pytest.raises(ExportError, match="different values"):
        covary.freeze(started(Twice()))


def test_a_deep_gp_takes_as_many_samples_as_its_call_asks_for():
    model, x = started(deep()), torch.rand(100, 3)
    with settings.num_likelihood_samples(3):
        expected = covary.freeze(model)(x)
    assert not torch.allclose(covary.freeze(model)(x)[0], expected[0])

    class Few(type(model)):
        def __call__(self, x):
            with settings.num_likelihood_samples(3):
                return super().__call__(x)

    model.__class__ = Few
    close(covary.freeze(model)(x), expected)


def test_a_sampled_likelihood_takes_as_many_samples_as_its_call_asks_for():
    class Many(covary.likelihoods.Likelihood):
        def forward(self, samples):
            return torch.distributions.Normal(samples * 0 + samples.shape[0], 1.0)  # its mean is their number

        def marginal(self, latent):
            with settings.num_likelihood_samples(700):
                return super().marginal(latent)

    model, x = started(Plain()), torch.rand(100, 3)
    close(covary.freeze(model, likelihood=Many())(x)[0], torch.full((100,), 700.0))
