"""What a fit used and what it learned: one set of facts, for people and as JSON."""

import math
from collections.abc import Sequence
from typing import Any

from rich.table import Table as Grid

from covary.cli.scoring import Classes, Numbers
from covary.cli.selection import Selection
from covary.cli.tables import Table
from covary.cli.terminal import Terminal, at_lines, counted
from covary.inspection.report import printable

Facts = dict[str, Any]

_UNITS = {"year": 365.2425 * 86400, "week": 7 * 86400, "day": 86400, "hour": 3600, "minute": 60, "second": 1}
_SCORES = {
    "rmse": ("RMSE", ".4g"),
    "log_predictive_density": ("log predictive density", ".3f"),
    "coverage_95": ("95% coverage", ".1%"),
    "accuracy": ("accuracy", ".1%"),
    "log_loss": ("log loss", ".3f"),
}


def gather(source: str, table: Table, data: Selection, estimator: Any, results: Sequence[Numbers | Classes]) -> Facts:
    held = int(data.held.sum())
    holdout = {"kind": "latest" if data.is_series else "random"} if held else None
    if holdout and data.is_series:
        holdout["from"] = str(data.x[data.held].iloc[:, 0].min()).removesuffix(" 00:00:00")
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
    rows = {"read": len(table.lines), "kept": len(data.x), "fitted": len(data.x) - held, "held_out": held}
    return {
        "table": source,
        "task": "classification" if data.classifies else "regression",
        "notes": table.notes,
        "rows": rows | {"dropped": data.dropped},
        "columns": [_column(name, data) for name in table.names],
        "evaluation": "held-out" if held else "leave-one-out",
        "holdout": holdout,
        **(targets[0] if len(targets) == 1 else {}),
        "targets": targets,
    }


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


def plain(value: Any) -> Any:
    """For JSON, which has no NaN or infinity."""
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def scored(scores: Facts, *keys: str) -> str:
    """Such as "RMSE 0.41, 95% coverage 94.8%"."""
    shown = [key for key in keys or _SCORES if key in scores]
    return ", ".join(f"{_SCORES[key][0]} {scores[key]:{_SCORES[key][1]}}" for key in shown)


def show(facts: Facts, terminal: Terminal) -> None:
    rows, holdout = facts["rows"], facts["holdout"]
    name = "Standard input" if facts["table"] == "-" else facts["table"]
    terminal.say(f"{name}: kept {rows['kept']:,} of {counted(rows['read'], 'row')}", "bold")
    for note in facts["notes"]:
        terminal.say(f"  {note}")
    for group in rows["dropped"]:
        terminal.say(
            f"  Dropped {counted(group['count'], 'row')} where {group['reason']} ({at_lines(group['lines'])})."
        )
    if holdout:
        some = counted(rows["held_out"], "row")
        which = f"the latest {some}, from {holdout['from']}" if "from" in holdout else f"{some} at random"
        terminal.say(f"  Held out {which}.")
    terminal.say()
    terminal.print(_columns(facts, "#" if terminal.options.ascii_only else "█"))
    left_out: dict[str, list[str]] = {}
    for column in facts["columns"]:
        if "reason" in column:
            left_out.setdefault(column["reason"], []).append(column["name"])
    for reason, names in left_out.items():
        terminal.say(f"  Left out {', '.join(names)} ({reason}).")
    coded = any(column["role"] == "input" and "categories" in column for column in facts["columns"])
    for target in facts["targets"]:
        terminal.say()
        terminal.say(f"{target['target']}: {facts['task']}", "bold")
        learned, kernel = target["hyperparameter_rows"], target["kernel"]
        subset = f" (hyperparameters from {learned:,} of the {rows['fitted']:,} rows)" * (learned < rows["fitted"])
        lines = {
            "Method": target["method"] + subset,
            "Kernel": kernel + " (times a factor for the categories)" * (coded and kernel != "categories"),
            "Seasons": ", ".join(f"{season['text']} in {season['column']}" for season in target["seasons"]),
            "Classes": ", ".join(map(str, target.get("classes", ()))),
            "Noise": f"{target['noise_std']:.4g} (standard deviation)" if "noise_std" in target else "",
            facts["evaluation"].capitalize(): scored(target),
        }
        for label, text in lines.items():
            if text:
                terminal.say(f"  {label:<{len(facts['evaluation'])}}  {text}")
    terminal.say()
    fitted = f"the {rows['fitted']:,} rows that were not held out" if holdout else f"all {rows['fitted']:,} kept rows"
    terminal.say(f"Saved {facts['model']}, fitted on {fitted}.")


def _columns(facts: Facts, block: str) -> Grid:
    targets = facts["targets"]
    grid = Grid(box=None, padding=(0, 0, 0, 2))
    relevances = ["Relevance"] if len(targets) == 1 else [f"Relevance to {target['target']}" for target in targets]
    for heading in ["Column", "Type", "Use", *relevances]:
        grid.add_column(printable(heading), overflow="fold")
    for column in (column for column in facts["columns"] if "reason" not in column):
        name, kind = column["name"], column["type"] + (f" ({column['categories']})" if "categories" in column else "")
        shares = [target["relevance"][name] for target in targets if name in target["relevance"]]
        bars = [f"{share:4.0%} {block * round(share * 20 / len(targets))}" for share in shares]
        grid.add_row(printable(name), kind, column["role"], *bars)
    return grid
