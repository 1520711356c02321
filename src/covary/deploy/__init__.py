"""From a trained model to something that runs elsewhere.

`freeze` and `export` share these steps:

1. Copy the model with all that its code reads (isolating.py), and pin its defaults (pinning.py).
2. Condition every GP in the copy (members.py). The result is a `Pipeline` (pipeline.py).
3. Compare it with an unfrozen copy (original.py, verification.py). `freeze` does so only for a call of the user's.
4. Drop the training data and whatever else no prediction reads (trimming.py).

`freeze` then wraps the pipeline in a `Predictor`. `export` flattens it (flat.py), writes it (formats/), checks the
file in its runtime, and reports what data is left in it (disclosure.py).
"""

from covary.deploy.exporting import ExportReport, export
from covary.deploy.freezing import freeze
from covary.deploy.predictor import Predictor

__all__ = ["ExportReport", "Predictor", "export", "freeze"]
