"""A model file of version 1, in the terms of version 2. Each of its targets has one member."""

from typing import Any

import numpy as np

from covary.automatic.inputs import MISSING_CATEGORY


def upgraded(description: dict[str, Any], old: dict[str, np.ndarray]) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    """The description and the tensors of version 2 that predict the same."""
    is_category = [column["kind"] == "category" for column in description["columns"]]
    new = {"inputs": old["inputs"], "fill": np.where(is_category, MISSING_CATEGORY, old["centre"])}
    head = {name.removeprefix("head."): array for name, array in old.items() if name.startswith("head.")}
    kind, mixtures = "calibrated" if description["estimator"] == "GPClassifier" else "normal", []
    for i, gp in enumerate(description["gps"]):
        observation = head if len(description["gps"]) == 1 else {name: array[i] for name, array in head.items()}
        own = {name: old[f"gp{i}.{name}"] for name in ("targets", "noise", "inducing") if f"gp{i}.{name}" in old}
        own |= {"scaling.center": old["centre"], "scaling.scale": old["scale"]}
        own |= {f"observation.{name}": array for name, array in observation.items()}
        new |= {f"{i}.0.{name}": array for name, array in own.items()}
        if "noise" in own:
            new[f"{i}.noise"] = own["noise"] * observation["spread"] ** 2
        member = gp | {"weight": 1.0, "terms": [], "observation": kind, "warp": None}
        mixtures.append({"members": [member], "support": {}, "summary": gp["summary"]})
    return description | {"globe": [], "mixtures": mixtures}, new
