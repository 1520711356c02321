"""covary's models in BoTorch. `covary.botorch.ax` takes them on to Ax, which this package does not import."""

from covary._runtime.extras import require

require("botorch", "botorch", "covary.botorch")

from covary.botorch import paths  # noqa: F401  (registers with BoTorch)
from covary.botorch.adapter import Adapter, as_model
from covary.botorch.surrogates import SaasSurrogate, StandardSurrogate

__all__ = ["Adapter", "SaasSurrogate", "StandardSurrogate", "as_model"]
