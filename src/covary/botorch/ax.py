"""The surrogates in Ax. Importing this module teaches Ax to fit, save and load them."""

from collections.abc import Mapping
from typing import Any

from covary._runtime.extras import require

require("ax", "ax", "covary.botorch.ax")

from ax.api.utils.generation_strategy_dispatch import choose_generation_strategy
from ax.api.utils.structs import GenerationStrategyDispatchStruct
from ax.generation_strategy.generation_strategy import GenerationStrategy
from ax.generators.torch.botorch_modular.utils import ModelConfig, fit_botorch_model
from ax.storage.botorch_modular_registry import register_model

from covary.botorch.surrogates import SaasSurrogate, StandardSurrogate, Surrogate

__all__ = ["generation_strategy"]

register_model(StandardSurrogate)
register_model(SaasSurrogate)


@fit_botorch_model.register(Surrogate)
def _fit(model: Surrogate, mll_class: type | None = None, mll_options: Mapping[str, Any] | None = None) -> None:
    model.fit(**(mll_options or {}))


def generation_strategy(
    surrogate: type[Surrogate] = StandardSurrogate, fit_options: Mapping[str, Any] | None = None, **options: Any
) -> GenerationStrategy:
    """Ax's default strategy with one of our surrogates, for ``Client.set_generation_strategy``.

    Args:
        surrogate: `StandardSurrogate`, `SaasSurrogate` or a subclass.
        fit_options: For the surrogate's ``fit``.
        options: Those of ``Client.configure_generation_strategy`` but ``method``, such as ``initialization_budget``.

    Returns:
        A strategy that starts as Ax's own does, and then fits the surrogate for each batch of trials.
    """
    if not (isinstance(surrogate, type) and issubclass(surrogate, Surrogate)):
        raise TypeError(f"The surrogate must be the class StandardSurrogate or SaasSurrogate, not {surrogate!r}.")
    register_model(surrogate)
    config = ModelConfig(botorch_model_class=surrogate, mll_options=dict(fit_options or {}), name=surrogate.__name__)
    return choose_generation_strategy(GenerationStrategyDispatchStruct(method="custom", **options), config)
