"""scikit-learn estimators that need no tuning, and the file that stores them."""

from covary._runtime.extras import require

for _module in ("sklearn", "pandas", "narwhals", "safetensors"):
    require(_module, "sklearn", "covary.sklearn")

from covary.automatic.columns import Column
from covary.automatic.summary import Summary
from covary.sklearn.estimators import GPClassifier, GPRegressor
from covary.sklearn.storage import load, save

__all__ = ["Column", "GPClassifier", "GPRegressor", "Summary", "load", "save"]
