"""What a fit used and what it learned. docs/command-line.md lists the keys, which `--json` prints."""

import json
import math
from collections.abc import Sequence
from typing import Any

from covary.cli.scoring import Classes, Numbers
from covary.cli.selection import Selection, is_series
from covary.cli.tables import Table

Facts = dict[str, Any]

_UNITS = {"year": 365.2425 * 86400, "week": 7 * 86400, "day": 86400, "hour": 3600, "minute": 60, "second": 1}


def gather(source: str, table: Table, data: Selection, estimator: Any, results: Sequence[Numbers | Classes]) -> Facts:
    """The facts of one fit, from which both the printed report and the JSON are made."""
    held_out = int(data.held_out.sum())
    targets = [
        {
            "target": name,
            "method": summary.method,
            "kernel": summary.kernel,
            "seasons": [_season(column, period, data.kinds[column]) for column, period in summary.periods],
            "relevance": dict(zip(data.x, summary.relevance, strict=True)),
            **({"classes": estimator.classes_.tolist()} if data.classifies else {"noise_std": summary.noise_std}),
            "log_evidence": summary.log_evidence,
            "hyperparameter_rows": summary.n_learned,
            **result.scores(),
        }
        for name, summary, result in zip(data.y, estimator.summaries_, results, strict=True)
    ]
    rows = {"read": len(table.lines), "kept": len(data.x), "fitted": len(data.x) - held_out, "held_out": held_out}
    return {
        "table": source,
        "task": "classification" if data.classifies else "regression",
        "notes": table.notes,
        "rows": rows | {"dropped": data.dropped},
        "columns": [_column(name, data) for name in table.names],
        "evaluation": "held-out" if held_out else "leave-one-out",
        "holdout": _holdout(data),
        **(targets[0] if len(targets) == 1 else {}),
        "targets": targets,
    }


def _holdout(data: Selection) -> Facts | None:
    if not data.held_out.any():
        return None
    if not is_series(data.x):
        return {"kind": "random"}
    return {"kind": "latest", "from": str(data.x[data.held_out].iloc[:, 0].min()).removesuffix(" 00:00:00")}


def _column(name: str, data: Selection) -> Facts:
    role = "target" if name in data.y else "input" if name in data.x else "left out"
    facts: Facts = {"name": name, "type": data.kinds.get(name), "role": role}
    if role == "left out":
        facts["reason"] = data.left_out[name]
    elif facts["type"] == "category":
        facts["categories"] = (data.y if role == "target" else data.x)[name].nunique()
    return facts


def _season(column: str, period: float, kind: str) -> Facts:
    text = f"{period:.4g}"
    if kind in ("date", "time"):
        seconds = period * (3600 if kind == "time" else 1)
        unit = next((unit for unit, length in _UNITS.items() if seconds > 0.99 * length), "second")
        number = f"{seconds / _UNITS[unit]:.3g}"
        text = f"{number} {unit}{'s' * (number != '1')}"
    return {"column": column, "period": period, "text": text}


def as_json(facts: Facts) -> str:
    return json.dumps(_finite(facts), indent=2)


def _finite(value: Any) -> Any:
    """JSON has no NaN or infinity."""
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
