"""What a fit used and what it learned. docs/command-line.md lists the keys, which `--json` prints."""

import json
import math
from typing import Any

import numpy as np

from covary.automatic.fitted import Fitted
from covary.cli.places import ranges_km
from covary.cli.results import only
from covary.cli.scoring import Assessment, Evaluation
from covary.cli.selection import Selection
from covary.cli.series import as_texts, series_codes
from covary.cli.splits import FORECASTS
from covary.cli.tables import Table

Facts = dict[str, Any]

_UNITS = {"year": 365.2425 * 86400, "week": 7 * 86400, "day": 86400, "hour": 3600, "minute": 60, "second": 1}


def gather(source: str, table: Table, data: Selection, model: Fitted, evaluation: Evaluation) -> Facts:
    """The facts of one fit, from which both the printed report and the JSON are made."""
    held_out = int(data.held_out.sum())
    targets = [
        {
            "target": name,
            "method": summary.method,
            "kernel": summary.kernel,
            "terms": list(dict.fromkeys(mixture.fit.members[0].terms)),
            "seasons": [_season(column, period, data.kinds.get(column)) for column, period in summary.periods],
            "relevance": dict(zip(data.x, summary.relevance, strict=True)),
            **({"classes": model.classes.tolist()} if data.classifies else {"noise_std": summary.noise_std}),
            "log_evidence": summary.log_evidence,
            "hyperparameter_rows": summary.n_learned,
            "warp": summary.warp,
            "range_km": ranges_km(mixture),
            "suspect_lines": data.lines[result.suspect].tolist(),
            **_scores(result, data.classifies),
        }
        for name, mixture, summary, result in zip(
            data.y, model.mixtures, model.summaries, evaluation.targets, strict=True
        )
    ]
    rows = {"read": len(table.lines), "kept": len(data.x), "fitted": len(data.x) - held_out, "held_out": held_out}
    return {
        "table": source,
        "task": "classification" if data.classifies else "regression",
        "notes": table.notes,
        "rows": rows | {"incomplete": int(data.x.isna().any(axis=1).sum()), "dropped": data.dropped},
        "columns": [_column(name, data) for name in dict.fromkeys([*table.names, *data.kinds])],
        "evaluation": evaluation.kind,
        "scoring": _scoring(data, evaluation),
        "time": data.time,
        "series": {"count": int(series_codes(data.x, data.keys).max()) + 1, "keys": data.keys} if data.keys else None,
        "holdout": _holdout(data),
        **(targets[0] if len(targets) == 1 else {}),
        "targets": targets,
    }


def _scores(result: Assessment, classifies: bool) -> Facts:
    def at(rows: np.ndarray) -> Facts:
        baseline = {"name": result.baseline_name, **only(result.baseline, rows).scores()}
        return {**only(result.model, rows).scores(), "baseline": baseline}

    return {
        **at(np.ones_like(result.trusted)),
        "without_suspects": None if result.trusted.all() else {"rows": int(result.trusted.sum()), **at(result.trusted)},
        "better_than_baseline": result.is_better,
        **({} if classifies else {"intervals_miss": result.intervals_miss}),
    }


def _scoring(data: Selection, evaluation: Evaluation) -> Facts:
    tests = [test for _, test in evaluation.splits]
    facts: Facts = {"splits": len(tests), "rows": sum(map(len, tests))}
    if evaluation.kind == FORECASTS:
        facts["cuts"] = [_first_time(data, test) for test in tests]
        facts["steps_ahead"] = max(len(np.unique(data.times[test])) for test in tests)
    return facts


def _first_time(data: Selection, rows: np.ndarray) -> str:
    return as_texts(data.times[rows].min(keepdims=True), data.kinds[str(data.time)])[0]


def _holdout(data: Selection) -> Facts | None:
    if not data.held_out.any():
        return None
    return {"kind": "latest", "from": _first_time(data, data.held_out)} if data.time else {"kind": "random"}


def _column(name: str, data: Selection) -> Facts:
    role = "target" if name in data.y else "input" if name in data.x else "left out"
    facts: Facts = {"name": name, "type": data.kinds.get(name), "role": role}
    if role == "left out":
        facts["reason"] = data.left_out[name]
    elif facts["type"] == "category":
        facts["categories"] = (data.y if role == "target" else data.x)[name].nunique()
    return facts


def _season(column: str, period: float, kind: str | None) -> Facts:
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
