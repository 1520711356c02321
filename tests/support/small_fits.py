"""A small model, and its data, for tests that use it many times."""

import numpy as np
import pytest
import torch

import covary
from support.dense_models import Model, built
from support.sizes import changed_sizes

resource = pytest.importorskip("resource")
X = np.random.default_rng(0).random((40, 3))
Y = np.sin(3 * X.sum(1)) + np.random.default_rng(1).normal(0, 0.1, 40)


def model():
    return Model(torch.tensor(X), torch.tensor(Y), built(("scale", ("2.5", True, ()), ()), 3))


def export(path, inputs=None):
    """A name with "split" in it keeps its tensors in a second file."""
    with changed_sizes(ONNX_INLINE_BYTES=0 if "split" in path.name else 2**30):
        covary.export(model(), path)


def eager(inputs):
    gp = model().eval()
    return lambda x: [(prediction := gp.likelihood(gp(x))).mean.detach(), prediction.variance.detach()]


def frozen(inputs):
    return covary.freeze(model())


def loaded(inputs):
    estimator = covary.load(inputs / "m.covary")
    return lambda x: estimator.predict(x.numpy(), return_std=True)


PREDICTORS = pytest.mark.parametrize("make", [eager, frozen, loaded], ids=["eager", "frozen", "loaded"])
