"""A prediction skips `forward` only where that provably gives a constant mean and a radial kernel of the points."""

from unittest import mock

import pytest
import torch
from support import builders
from support.oracles import close

import covary
from covary.posterior.conditioning import Conditioning

PLAIN = "return Normal(self.mean_module(x), self.covar_module(x))"
BODIES = {
    PLAIN: True,
    "m = self.mean_module(x); k = self.covar_module(x); return covary.distributions.MultivariateNormal(m, k)": True,
    "return Normal(self.mean_module(x), self.covar_module(x if x.max() < 2 else 2 * x))": False,
    "return Normal(self.mean_module(x), self.covar_module(x.clamp(max=1.0)))": False,
    "return Normal(self.mean_module(x) + x[..., 0].relu(), self.covar_module(x))": False,
    "return Normal(self.linear(x), self.covar_module(x))": False,
    "return shifted(self.mean_module(x), self.covar_module(x))": False,
    "return Normal(self.mean_module(x), self.first_column(x))": False,
    f"if self.training: x = x.relu()\n        {PLAIN}": True,
    f"if not self.training: x = x.relu()\n        {PLAIN}": False,
    f"if self.linear: x = x.relu()\n        {PLAIN}": False,
    f"if self.training: x = x.relu()\n        else: x = x.relu()\n        {PLAIN}": False,
}


def written(body, batch=()):
    normal = covary.distributions.MultivariateNormal
    scope = {"__name__": "script", "covary": covary, "Normal": normal, "Exact": builders.Exact}
    scope["shifted"] = lambda mean, covariance: normal(mean + 1, covariance)
    exec(f"class Model(Exact):\n    def forward(self, x):\n        {body}", scope)
    model = scope["Model"](torch.rand(*batch, 12, 3), torch.randn(*batch, 12))
    model.linear, model.first_column = covary.means.LinearMean(3), covary.kernels.RBFKernel(active_dims=[0])
    model.mean_module.constant = 0.4
    return model.eval()


def textbook(model, z):
    (x,), y = model.train_inputs, model.train_targets
    train, test = model.forward(x), model.forward(z)
    leaves = [next(prior.lazy_covariance.leaves()) for prior in (test, train)]
    cross = test.lazy_covariance.map_leaves(
        lambda a: a.replace(right=leaves[1].left) if a is leaves[0] else a
    ).to_dense()
    gain = cross @ torch.linalg.inv(train.covariance_matrix + model.likelihood.noise * torch.eye(12))
    return test.mean + (gain @ (y - train.mean).unsqueeze(-1)).squeeze(-1), test.variance - (gain * cross).sum(-1)


@pytest.mark.parametrize("batch", [(), (2,)])
@pytest.mark.parametrize("body", BODIES)
def test_forward_is_skipped_only_where_it_is_plain(body, batch):
    model, z = written(body, batch), (torch.rand(4, 1, 2, 3) + 0.3).requires_grad_()
    model(z)
    with mock.patch.object(Conditioning, "forward", autospec=True, side_effect=Conditioning.forward) as forward:
        found = builders.Moments(model)(z)
    assert forward.called != BODIES[body]
    tensors = [z, *model.mean_module.parameters(), *model.likelihood.parameters()]
    close(*[builders.gradients(sum(moments), tensors) for moments in (found, textbook(model, z))])


def test_a_backward_hook_that_is_added_later_runs():
    model, z, seen = written(next(iter(BODIES))), torch.rand(2, 3).requires_grad_(), []
    model(z)
    model.mean_module.register_full_backward_hook(lambda *_: seen.append(1))
    model(z).mean.sum().backward()
    assert seen


def test_a_name_that_is_bound_anew_is_followed():
    model, z = written(next(iter(BODIES))), torch.rand(2, 3) + 50
    scope, before = type(model).forward.__globals__, model(z).mean
    normal = scope["Normal"]
    scope["Normal"] = lambda mean, k: normal(mean + (next(k.leaves()).left.min() > 40), k)
    close(model(z).mean, before + 1)


def test_the_points_may_be_overwritten_before_the_backward_pass():
    model, leaf = written(next(iter(BODIES))).requires_grad_(False), torch.rand(2, 3).requires_grad_()
    expected, z = builders.gradients(model(leaf).mean, [leaf]), leaf + 0
    mean = model(z).mean
    z.detach().zero_()
    close(builders.gradients(mean, [leaf]), expected)


def test_methods_and_modules_that_a_plain_forward_never_reaches_cost_no_second_look():
    model, z = written(PLAIN), torch.rand(2, 3)
    model.covar_module = covary.kernels.RBFKernel(lengthscale_constraint=covary.constraints.Positive(transform=None))
    model.covar_module.lengthscale = 0.5
    model.eval()
    type(model).describe = lambda self: print(self)
    model.unused = type("Transform", (torch.nn.Module,), {"forward": lambda self, x: print(x)})()
    model(z)
    with mock.patch.object(Conditioning, "forward", autospec=True, side_effect=Conditioning.forward) as forward:
        found = builders.Moments(model.to(z))(z)
    assert not forward.called
    close(found, textbook(model, z))


def test_a_plain_prior_follows_noise_that_a_method_of_the_model_reads_from_outside():
    model, z, outside = written(PLAIN), torch.rand(2, 3), mock.Mock(noise=0.1)
    type(model).noise_level = lambda self: outside.noise

    class Borrowed(covary.likelihoods.GaussianLikelihood):
        def _shaped_noise_covar(self, shape, *args, **kwargs):
            return model.noise_level() * torch.eye(shape[-1])

    model.likelihood = Borrowed()
    model(z)
    outside.noise = model.likelihood.noise.item()
    close(builders.Moments(model)(z), textbook(model, z))
