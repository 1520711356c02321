"""Which input of a table is time, and which inputs tell its series apart."""

import re
from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd

FEWEST_TIMES = 4
_FULL_PANEL, _REPEATED_SHARE = 0.6, 0.05
_STEP_NAMES = r"t|(time[\W_]?)?(step|index)|time(stamp)?|date|period|year|quarter|month|week|day|hour"


def time_axis(x: pd.DataFrame, kinds: Mapping[str, str]) -> str | None:
    """The first column of dates, or else of even steps that are named as time and do not repeat."""
    varied = [name for name in x if kinds[name] in ("date", "number") and x[name].nunique() >= FEWEST_TIMES]
    categories = [name for name in x if kinds[name] == "category"]

    def is_time(name: str) -> bool:
        times = x[name].dropna()
        if not re.fullmatch(_STEP_NAMES, name, re.IGNORECASE) or name == "T":  # a temperature
            return False
        if not is_even(times):
            return False
        rows = x.loc[times.index]
        return not rows[list({name, *categories, *series_keys(rows, name, categories)})].duplicated().any()

    return next((name for name in varied if kinds[name] == "date"), None) or next(filter(is_time, varied), None)


def is_even(values: pd.Series) -> bool:
    """Whether most gaps between the distinct values are alike, which leaves room for rounding and missing rows."""
    gaps = np.diff(np.unique(values.dropna()))
    return len(gaps) > 1 and bool(np.isclose(gaps, np.median(gaps), rtol=0.05, atol=0).mean() >= 0.8)


def series_keys(x: pd.DataFrame, time: str, categories: Sequence[str]) -> list[str]:
    """The inputs that are fixed for each series of a panel. The others, such as a holiday, change along a series.

    Numbers, such as a store's or a station's latitude, name series only if each value comes back at most times, and
    they leave no series two rows at one time.
    """

    def distinct(*names: str) -> int:
        return int((~x[list(dict.fromkeys(names))].duplicated()).sum())

    def extended(keys: list[str], others: Sequence[str]) -> list[str]:
        """With those of the ``others`` that tell apart rows of the same time."""
        counts = {name: distinct(time, *keys, name) for name in others if name not in keys}
        best = max(counts, key=counts.__getitem__, default=None)
        is_key = best is not None and counts[best] >= distinct(time, *keys) + FEWEST_TIMES
        return extended([*keys, str(best)], others) if is_key else keys

    keys = extended([], categories)
    if distinct(time, *keys) < (enough := (1 - _REPEATED_SHARE) * len(x)):
        numbers, times = [name for name in x if name not in (time, *categories)], distinct(time)
        recurring = [name for name in numbers if distinct(time, name) >= _FULL_PANEL * times * distinct(name)]
        if distinct(time, *(more := extended([], [*categories, *recurring]))) >= enough:
            keys = more
    return [name for name in x if keys and name != time and distinct(*keys, name) == distinct(*keys)]


def series_codes(x: pd.DataFrame, keys: Sequence[str]) -> np.ndarray:
    """A number ``[n]`` for each row's series."""
    return x.groupby(list(keys), dropna=False).ngroup().to_numpy() if keys else np.zeros(len(x), int)


def as_numbers(times: pd.Series) -> np.ndarray:
    """Numbers as they are, and dates as Unix seconds. A missing one is NaN."""
    if times.dtype.kind == "M":
        return (times.to_numpy("datetime64[us]") - np.datetime64(0, "us")) / np.timedelta64(1, "s")
    return times.to_numpy(np.float64)


def as_dates(seconds: np.ndarray) -> np.ndarray:
    """The inverse of `as_numbers`, to the microsecond."""
    return np.round(np.asarray(seconds) * 1e6).astype("datetime64[us]")


def as_texts(numbers: np.ndarray, kind: str) -> list[str]:
    """Encoded numbers, dates or times of day, as the table reader would read them back."""
    if (missing := np.isnan(numbers)).any():
        texts = as_texts(np.where(missing, 0, numbers), kind)
        return ["" if is_missing else text for text, is_missing in zip(texts, missing, strict=True)]
    if kind == "number":
        return [f"{number:.15g}" for number in numbers]
    dates = as_dates(numbers * 3600 if kind == "time" else numbers)
    units = ["s", "us"] if kind == "time" else ["D", "s", "us"]
    unit = next(unit for unit in units if (dates.astype(f"datetime64[{unit}]") == dates).all())
    texts = dates.astype(f"datetime64[{unit}]").astype(str).tolist()
    return [text.partition("T")[2] if kind == "time" else text.replace("T", " ") for text in texts]
