"""Counts and lists of lines, as messages give them."""

from collections.abc import Sequence

_RUNS_SHOWN, _NAMES_SHOWN = 5, 5


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def listed(names: Sequence[str]) -> str:
    """Such as "'a', 'b' and 3 more"."""
    more = len(names) - _NAMES_SHOWN
    return ", ".join(map(repr, names[:_NAMES_SHOWN])) + (f" and {more:,} more" if more > 0 else "")


def at_lines(lines: Sequence[int], total: int | None = None) -> str:
    """Such as "lines 3, 8-12 and 40 more". ``total`` is their number, if only the first are given."""
    total, runs = total or len(lines), list[list[int]]()
    for line in lines:
        if runs and line == runs[-1][1] + 1:
            runs[-1][1] = line
        elif len(runs) < _RUNS_SHOWN:
            runs.append([line, line])
        else:
            break
    more = total - sum(last - first + 1 for first, last in runs)
    listed = ", ".join(str(first) if first == last else f"{first}-{last}" for first, last in runs)
    listed += f" and {more:,} more" if more else ""
    return f"line {listed}" if total == 1 else f"lines {listed}"
