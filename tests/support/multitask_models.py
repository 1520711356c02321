"""Exact GPs with several tasks."""

import pytest
import torch

from covary.distributions import MultitaskMultivariateNormal

structured = pytest.mark.parametrize("name", ["kronecker", "separate_tasks"])


def normal(interleaved, batch=(2,), n=4, t=3):
    """A distribution, and its mean [..., n, t] and covariance [..., n, t, n, t]."""
    mean, root = torch.randn(*batch, n, t), torch.randn(*batch, n * t, n * t)
    joint = (root @ root.mT + torch.eye(n * t)).view(*batch, n, t, n, t)
    laid_out = joint if interleaved else joint.transpose(-1, -2).transpose(-3, -4)
    return (
        MultitaskMultivariateNormal(mean, laid_out.reshape(*batch, n * t, n * t), interleaved=interleaved),
        mean,
        joint,
    )
