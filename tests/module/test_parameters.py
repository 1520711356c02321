"""Setting a constrained hyperparameter."""

import pytest
import torch
from support import builders
from support.oracles import close

from covary import kernels
from covary.errors import NanError, OutOfBoundsError, ShapeError


def test_setters_take_numbers_lists_tensors_and_paths():
    model = builders.Exact(*builders.data(5), builders.kernel("rbf_ard", (2,)))
    base, raw = model.covar_module.base_kernel, model.covar_module.base_kernel.raw_lengthscale
    base.lengthscale = [1, 2, 3, 4]
    model.initialize(**{"likelihood.noise": 0.3, "covar_module.outputscale": torch.tensor([5.0, 600.0])})
    model.mean_module.constant = torch.nn.Parameter(torch.tensor(7.0))
    close(base.lengthscale, torch.arange(1.0, 5).expand(2, 1, 4), 1e-14)
    close([model.likelihood.noise.item(), model.mean_module.constant.item()], [0.3, 7.0], 1e-14)
    close(model.covar_module.outputscale, torch.tensor([5.0, 600.0]), 1e-14)
    assert base.raw_lengthscale is raw


def test_a_value_on_its_bound_trains(float32):
    model = builders.Exact(*builders.data(5))
    model.likelihood.noise = 1e-4
    assert model.likelihood.noise.item() == pytest.approx(1e-4) and model.likelihood.raw_noise.isfinite().all()
    model.likelihood.raw_noise.data.fill_(-torch.inf)  # as GPyTorch stores it
    assert all(t.isfinite().all() for t in builders.gradients(builders.loss(model), model.parameters()))


@pytest.mark.parametrize(
    ("value", "error"), [(-1.0, OutOfBoundsError), (torch.nan, NanError), ([1.0, 2.0], ShapeError)]
)
def test_a_bad_value_is_refused_and_changes_nothing(value, error):
    kernel = kernels.RBFKernel()
    with pytest.raises(error, match=r"RBFKernel\.lengthscale"):
        kernel.lengthscale = value
    assert kernel.raw_lengthscale.item() == 0
