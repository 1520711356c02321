"""The LKJ priors, against GPyTorch."""

import gpytorch
from support.oracles import close

from covary import priors


def test_lkj_priors_match_gpytorch_and_sample_their_support():
    deviations, ours = priors.SmoothedBoxPrior(0.5, 2.0, 0.3), priors.LKJPrior(3, 1.5)
    theirs = gpytorch.priors.LKJCovariancePrior(3, 1.5, gpytorch.priors.SmoothedBoxPrior(0.5, 2.0, 0.3))
    matrices, correlations = priors.LKJCovariancePrior(3, 1.5, deviations).sample((4,)), ours.sample((4000,))
    close(priors.LKJCovariancePrior(3, 1.5, deviations).log_prob(matrices), theirs.log_prob(matrices))
    close(ours.log_prob(correlations[:3]), gpytorch.priors.LKJPrior(3, 1.5).log_prob(correlations[:3]))
    close(correlations[:, 0, 1].var().item(), 1 / (2 * 1.5 + 3 - 1), 0.02)
