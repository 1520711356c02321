"""Likelihoods: how observations arise from the latent function."""

from covary._aliases import alias_modules
from covary.likelihoods.base import Likelihood
from covary.likelihoods.gaussian import FixedNoiseGaussianLikelihood, GaussianLikelihood, _GaussianLikelihoodBase

__all__ = ["FixedNoiseGaussianLikelihood", "GaussianLikelihood", "Likelihood", "_GaussianLikelihoodBase", "_Likelihood"]

_Likelihood = Likelihood

alias_modules(__name__, "gaussian_likelihood likelihood")
