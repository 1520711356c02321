"""Numbers as people write them, with units, bounds and flags, and the codes that stand for a missing one."""

import re

import numpy as np

UNIT = r"[%‰$€£¥₹]|usd|eur|gbp|chf|pp[mb]|°[cf]?|[kcmµμn]?[mgl][²³]?(?:/[a-z]{1,2}[23²³]?)?|[khm]?(?:pa|hz|wh)|kw|m?s"
# Not k, M or B, which multiply, nor the exponent of 10².
_FLAG = r"[*#†‡§+]+|[(\[](?:[a-z][^()\[\]]*|\d\d?)[)\]]|[epr]|(?-i:(?<= )[b-fpruz]{1,3})|(?<!^10)[⁰¹²³⁴-⁹ᵃ-ᶿ]+\)?"
_FLAG += r"|(?:prov(?:isional)?|prelim(?:inary)?|est(?:imated?)?|rev(?:ised)?)\.?"


def number(decimal: str) -> str:
    """The pattern of a number with this decimal mark, and perhaps marks between its thousands."""
    point, group = (r"\." if decimal == "." else ","), f"[{',' if decimal == '.' else '.'} '\xa0\u202f\u2019]"
    grouped = rf"[1-9]\d{{0,2}}(?:{group}\d{{3}})+|[1-9]\d?(?:{group}\d\d)+{group}\d{{3}}"  # the second is Indian
    return rf"[+-]?(?:(?:\d+|{grouped})(?:{point}\d*)?|{point}\d+)(?:e[+-]?\d+|d[+-]\d\d)?"


ANY_NUMBER = f"{number('.')}|{number(',')}"
_DIGITS = {decimal: re.compile(number(decimal), re.I) for decimal in ".,"}
_BARE = {".": str.maketrans("dD", "ee", ", '"), ",": str.maketrans("dD,", "ee.", ". '")}
_NUMBER = re.compile(
    rf"(?P<bound>[<>]=?|[≤≥~])? ?(?P<sign>[-+]?)(?P<before>[$€£¥₹]?) ?(?P<digits>{ANY_NUMBER}|inf(?:inity)?)"
    rf" ?(?P<after>(?:{UNIT})?) ?(?P<flag>(?:{_FLAG})(?: ?[*#†‡])?)?",
    re.I,
)


def match_number(cell: str) -> re.Match[str] | None:
    """The parts of a number. An accountant's brackets or trailing minus count as a leading minus."""
    return _NUMBER.fullmatch(re.sub(r"^\((.*)\)$|^([^-]*\d)-$", r"-\1\2", cell) if cell[-1:] in ")-" else cell)


def to_float(parts: re.Match[str] | None, decimal: str) -> float:
    """The value, or NaN. "Below x" is x / 2, the middle of what it allows and the custom for a limit of detection."""
    if not parts or not _DIGITS[decimal].fullmatch(digits := parts["sign"] + parts["digits"]):
        return np.nan
    value = float(digits.translate(_BARE[decimal]))
    return value / 2 if value > 0 and parts["bound"] in ("<", "<=", "≤") else value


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
