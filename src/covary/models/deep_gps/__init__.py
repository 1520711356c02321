"""Compositions of variational GPs."""

from covary.models.deep_gps.deep_gp import DeepGP, DeepGPLayer, DeepLikelihood
from covary.models.deep_gps.dspp import DSPP, DSPPLayer

AbstractDeepGP, AbstractDeepGPLayer = DeepGP, DeepGPLayer  # their older names

__all__ = ["DSPP", "AbstractDeepGP", "AbstractDeepGPLayer", "DSPPLayer", "DeepGP", "DeepGPLayer", "DeepLikelihood"]
