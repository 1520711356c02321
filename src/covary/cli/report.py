"""Printing the facts of a fit as text."""

import math

from rich.table import Table as Grid

from covary.cli.facts import Facts
from covary.cli.splits import FOLDS, FORECASTS
from covary.cli.terminal import Terminal
from covary.cli.wording import at_lines, counted
from covary.inspection.records import printable

_SCORES = {
    "rmse": ("RMSE", ".4g"),
    "log_predictive_density": ("log predictive density", ".3f"),
    "coverage_95": ("95% coverage", ".1%"),
    "accuracy": ("accuracy", ".1%"),
    "log_loss": ("log loss", ".3f"),
}


def scored(scores: Facts, *keys: str) -> str:
    """Such as "RMSE 0.41, 95% coverage 94.8%"."""
    shown = [key for key in keys or _SCORES if not math.isnan(scores.get(key, math.nan))]
    return ", ".join(f"{_SCORES[key][0]} {scores[key]:{_SCORES[key][1]}}" for key in shown)


def show(facts: Facts, terminal: Terminal) -> None:
    rows = facts["rows"]
    name = "Standard input" if facts["table"] == "-" else facts["table"]
    terminal.say(f"{name}: kept {rows['kept']:,} of {counted(rows['read'], 'row')}", "bold")
    _indented(terminal, _rows(facts))
    terminal.print(_columns(facts, "#" if terminal.options.ascii_only else "█"))
    _indented(terminal, _left_out(facts))
    for target in facts["targets"]:
        terminal.say(f"{target['target']}: {facts['task']}", "bold")
        _indented(terminal, _learned(facts, target))
        for verdict in _verdicts(facts, target):
            terminal.say(f"  {verdict}", "bold yellow")
            terminal.say()
    fitted = (
        f"the {rows['fitted']:,} rows that were not held out"
        if facts["holdout"]
        else f"all {rows['fitted']:,} kept rows"
    )
    terminal.say(f"Saved {facts['model']}, fitted on {fitted}.")


def _indented(terminal: Terminal, lines: list[str]) -> None:
    for line in lines:
        terminal.say(f"  {line}")
    terminal.say()


def _rows(facts: Facts) -> list[str]:
    lines = list(facts["notes"])
    for group in facts["rows"]["dropped"]:
        lines.append(f"Dropped {counted(group['count'], 'row')} where {group['reason']} ({at_lines(group['lines'])}).")
    if incomplete := facts["rows"]["incomplete"]:
        lines.append(f"Kept {counted(incomplete, 'row')} with a missing input.")
    if holdout := facts["holdout"]:
        some = counted(facts["rows"]["held_out"], "row")
        which = f"the latest {some}, from {holdout['from']}" if "from" in holdout else f"{some} at random"
        lines.append(f"Held out {which}.")
    return lines


def _left_out(facts: Facts) -> list[str]:
    by_reason: dict[str, list[str]] = {}
    for column in facts["columns"]:
        if "reason" in column:
            by_reason.setdefault(column["reason"], []).append(column["name"])
    return [f"Left out {', '.join(names)} ({reason})." for reason, names in by_reason.items()]


def _learned(facts: Facts, target: Facts) -> list[str]:
    method, kernel, suspects = target["method"], target["kernel"], target["suspect_lines"]
    if (learned := target["hyperparameter_rows"]) < (fitted := facts["rows"]["fitted"]):
        method += f" (hyperparameters from {learned:,} of the {fitted:,} rows)"
    if "categories" not in kernel and any(
        each["role"] == "input" and "categories" in each for each in facts["columns"]
    ):
        kernel += " (times a factor for the categories)"
    lines = {
        "Method": method,
        "Kernel": kernel,
        "Warp": target["warp"] and f"{target['warp']} (the scale on which the target is modeled)",
        "Terms": ", ".join(target["terms"]),
        "Series": _series(facts, target) if facts["series"] else "",
        "Seasons": ", ".join(f"{season['text']} in {season['column']}" for season in target["seasons"]),
        "Range": reach(target["range_km"]) if target["range_km"] else "",
        "Classes": ", ".join(map(str, target.get("classes", ()))),
        "Noise": f"{target['noise_std']:.4g} (standard deviation)" if "noise_std" in target else "",
        "Suspect": f"{at_lines(suspects)}: far from the rest, and given little or no weight" if suspects else "",
    }
    scores = _scores(_scored_on(facts), target)
    if rest := target["without_suspects"]:
        scores += _scores(f"the {rest['rows']:,} of those that are not suspect", rest)
    return [f"{label:<9}  {text}" for label, text in [*lines.items(), *scores] if text]


def _series(facts: Facts, target: Facts) -> str:
    keys = facts["series"]["keys"]
    text = f"{facts['series']['count']:,}, by {', '.join(keys)}"
    if target["range_km"] or any(each["name"] in keys and each["type"] != "number" for each in facts["columns"]):
        return text
    return f"{text} (if these numbers are only labels, pass --category {','.join(keys)})"


def _scores(rows: str, scores: Facts) -> list[tuple[str, str]]:
    baseline = scores["baseline"]
    return [("Scored on", rows), ("Model", scored(scores)), ("Baseline", f"{scored(baseline)} ({baseline['name']})")]


def reach(ranges: dict[str, float]) -> str:
    """Such as "420 km north-south, 180 km east-west"."""
    return ", ".join(f"{float(f'{km:.2g}'):,g} km {name.replace('_', '-')}" for name, km in ranges.items())


def _scored_on(facts: Facts) -> str:
    scoring = facts["scoring"]
    rows, refits = counted(scoring["rows"], "row"), scoring["splits"]
    if facts["evaluation"] == FORECASTS:
        ahead = f"up to {counted(scoring['steps_ahead'], 'step')} ahead"
        return f"{rows}, forecast {ahead} from {counted(refits, 'cut')} (the first at {scoring['cuts'][0]})"
    if facts["evaluation"] == FOLDS:
        return f"{rows}, by cross-validation with {counted(refits, 'refit')}"
    return counted(scoring["rows"], "held-out row")


def _verdicts(facts: Facts, target: Facts) -> list[str]:
    found, rows = [], counted(facts["scoring"]["rows"], "scored row")
    if not target["better_than_baseline"]:
        scores, loss = target["without_suspects"] or target, "rmse" if "rmse" in target else "log_loss"
        luck = ": the gain could be chance" if scores[loss] < scores["baseline"][loss] else ""
        found.append(f"No better than {scores['baseline']['name']}, as far as the {rows} can tell{luck}.")
    if target.get("intervals_miss"):
        found.append(f"The 95% intervals miss: they held only {target['coverage_95']:.0%} of the {rows}.")
    return found


def _columns(facts: Facts, block: str) -> Grid:
    targets = [target for target in facts["targets"] if target["better_than_baseline"] and len(target["relevance"]) > 1]
    grid = Grid(box=None, padding=(0, 0, 0, 2))
    relevances = ["Relevance" if len(facts["targets"]) == 1 else f"Relevance to {each['target']}" for each in targets]
    for heading in ["Column", "Type", "Use", *relevances]:
        grid.add_column(printable(heading), overflow="fold")
    for column in (column for column in facts["columns"] if "reason" not in column):
        name, kind = column["name"], column["type"] + (f" ({column['categories']})" if "categories" in column else "")
        shares = [target["relevance"][name] for target in targets if name in target["relevance"]]
        bars = [f"{share:4.0%} {block * round(share * 20 / len(targets))}" for share in shares]
        grid.add_row(printable(name), kind, column["role"], *bars)
    return grid
