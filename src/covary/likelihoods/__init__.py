"""Likelihoods: how observations arise from the latent function."""

from covary._aliases import alias_modules
from covary.likelihoods.base import Likelihood
from covary.likelihoods.gaussian import FixedNoiseGaussianLikelihood, GaussianLikelihood, _GaussianLikelihoodBase
from covary.likelihoods.lists import LikelihoodList
from covary.likelihoods.multitask import HadamardGaussianLikelihood, MultitaskGaussianLikelihood

__all__ = [
    "FixedNoiseGaussianLikelihood",
    "GaussianLikelihood",
    "HadamardGaussianLikelihood",
    "Likelihood",
    "LikelihoodList",
    "MultitaskGaussianLikelihood",
    "_GaussianLikelihoodBase",
    "_Likelihood",
]

_Likelihood = Likelihood

alias_modules(__name__, "gaussian_likelihood likelihood")
alias_modules(__name__, "hadamard_gaussian_likelihood likelihood_list multitask_gaussian_likelihood")
