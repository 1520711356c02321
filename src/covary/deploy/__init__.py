"""From a trained model to something that runs elsewhere."""

from covary.deploy.exporting import ExportReport, export
from covary.deploy.freezing import Predictor, freeze

__all__ = ["ExportReport", "Predictor", "export", "freeze"]
