"""Likelihoods: how observations arise from the latent function."""

from covary.likelihoods.base import Likelihood
from covary.likelihoods.classification import BernoulliLikelihood, DirichletClassificationLikelihood, SoftmaxLikelihood
from covary.likelihoods.gaussian import FixedNoiseGaussianLikelihood, GaussianLikelihood, _GaussianLikelihoodBase
from covary.likelihoods.heteroskedastic import HeteroskedasticGaussianLikelihood
from covary.likelihoods.lists import LikelihoodList
from covary.likelihoods.missing import GaussianLikelihoodWithMissingObs
from covary.likelihoods.multitask import (
    FixedNoiseMultitaskGaussianLikelihood,
    HadamardGaussianLikelihood,
    MultitaskGaussianLikelihood,
    _MultitaskGaussianLikelihoodBase,
)
from covary.likelihoods.noise_models import HeteroskedasticNoise
from covary.likelihoods.quadrature import _OneDimensionalLikelihood
from covary.likelihoods.univariate import (
    BetaLikelihood,
    LaplaceLikelihood,
    NegativeBinomialLikelihood,
    PoissonLikelihood,
    StudentTLikelihood,
)

__all__ = [
    "BernoulliLikelihood",
    "BetaLikelihood",
    "DirichletClassificationLikelihood",
    "FixedNoiseGaussianLikelihood",
    "FixedNoiseMultitaskGaussianLikelihood",
    "GaussianLikelihood",
    "GaussianLikelihoodWithMissingObs",
    "HadamardGaussianLikelihood",
    "HeteroskedasticGaussianLikelihood",
    "HeteroskedasticNoise",
    "LaplaceLikelihood",
    "Likelihood",
    "LikelihoodList",
    "MultitaskGaussianLikelihood",
    "NegativeBinomialLikelihood",
    "PoissonLikelihood",
    "SoftmaxLikelihood",
    "StudentTLikelihood",
    "_GaussianLikelihoodBase",
    "_Likelihood",
    "_MultitaskGaussianLikelihoodBase",
    "_OneDimensionalLikelihood",
]

_Likelihood = Likelihood
