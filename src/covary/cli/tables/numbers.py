"""Columns of numbers."""

import re

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from covary.cli.tables.cells import UNIT, all_match, count, filled, matching, number, only

_WITH_UNITS = (
    rf"(?i)^(?P<sign>[-+(]?)(?P<before>[$€£¥₹]?) ?(?P<digits>[-+(]?[\d.,][\d.,' e+-]*?\)?) ?(?P<after>{UNIT})?$"
)


def plain(cells: pa.Array) -> pa.Array | None:
    """The cells as floats if all are written as a program writes them, which is many times faster than a pattern."""
    try:
        pc.cast(cells[:20], pa.float64())  # a cast that fails is slow, so let it fail early
        return pc.cast(cells, pa.float64())
    except pa.ArrowInvalid:
        return None


def strip_units(cells: pa.Array) -> tuple[pa.Array, pa.Array | None]:
    """The bare numbers and, apart, their units. An accountant's brackets or trailing minus become a leading minus."""
    if plain(cells) is not None or all_match(cells, r"[+-]?[\d.,]*\d(?:e[+-]?\d+)?"):
        return cells, None
    cells = pc.replace_substring_regex(cells, r"(?i)^([+-]?\d*\.\d+)d([+-]\d+)$", r"\1e\2")  # Fortran
    cells = pc.replace_substring_regex(cells, r"^\((.*)\)$|^([^-]*\d)-$", r"-\1\2")
    parts = pc.extract_regex(cells, _WITH_UNITS)
    sign, before, digits, after = parts.flatten()
    nothing = pa.scalar("", cells.type)
    bare = pc.coalesce(pc.binary_join_element_wise(sign, digits, nothing), cells)
    return bare, pc.binary_join_element_wise(before, after, nothing)


def decimal_votes(cells: pa.Array) -> tuple[int, int]:
    """How many cells can be read only with a decimal point, and how many only with a decimal comma."""
    point, comma = matching(cells, number(".")), matching(cells, number(","))
    if 2 * count(pc.or_(point, comma)) < filled(cells):
        return 0, 0
    return count(pc.and_not(point, comma)), count(pc.and_not(comma, point))


def to_floats(cells: pa.Array, decimal: str) -> np.ndarray:
    """The nearest float64 to each cell, or NaN."""
    if decimal == "," or plain(cells) is None:
        cells = only(cells, matching(cells, number(decimal)))
        cells = pc.replace_substring_regex(cells, "[, ']" if decimal == "." else "[. ']", "")
        cells = pc.replace_substring(cells, ",", ".")
    return pc.cast(cells, pa.float64()).to_numpy(zero_copy_only=False, writable=True)


def sentinels(values: np.ndarray) -> list[float]:
    """Extreme values that probably stand for "not measured"."""
    distinct, counts = np.unique(values[np.isfinite(values)], return_counts=True)
    found = []
    for end in (0, 0, -1):  # a column may have two negative codes
        if len(distinct) < 3:
            break
        value, rest = float(distinct[end]), np.delete(distinct, end)
        if _is_code(value, counts[end] > 1, rest):
            found.append(value)
            distinct, counts = rest, np.delete(counts, end)
    return found


def _is_code(value: float, repeated: bool, rest: np.ndarray) -> bool:
    """Whether it looks like a missing-value code: all nines, huge, a repeated outlier, or the only negative value.

    The ``rest`` of the values are sorted.
    """
    lowest, highest = float(rest[0]), float(rest[-1])
    gap, spread = max(lowest - value, value - highest), highest - lowest
    if re.fullmatch(r"-?99+(\.\d+)?|-9(\.9+)?", f"{value:.10g}") and gap > (spread / 2 if repeated else spread):
        return True
    if abs(value) >= 1e20 and gap > 1e6 * spread:
        return True
    far = repeated and gap > 3 * spread
    negative = value < 0 <= lowest and value.is_integer() and (repeated or gap > spread)
    return len(rest) >= 5 and (far or negative)
