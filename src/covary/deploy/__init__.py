"""From a trained model to something that runs elsewhere."""

from covary.deploy.exporting import ExportReport, export
from covary.deploy.freezing import freeze
from covary.deploy.predictor import Predictor

__all__ = ["ExportReport", "Predictor", "export", "freeze"]
