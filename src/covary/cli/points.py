"""What a model's training inputs tell: the rows of `--horizon` and `--grid`, and which inputs are plausible."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd

from covary.automatic.fitted import Fitted
from covary.cli.calendars import following
from covary.cli.places import globe, unwrapped, wrapped
from covary.cli.series import as_dates, as_texts, is_even, series_codes, series_keys
from covary.cli.wording import listed

_MOST_ROWS, _FAR_RANGES = 5_000_000, 10
_CALENDAR_FIELDS = ("day_of_week", "hour", "quarter", "month", "day")


def horizon_rows(model: Fitted, count: int, time: Any) -> pd.DataFrame:
    """The next ``count`` times of each series, encoded. ``time`` is the fit's time axis, if it recorded one."""
    x, categories, numbers = _training(model)
    kinds = {column.name: column.kind for column in model.columns}
    if time not in numbers:
        lone = [name for name in numbers if len(numbers) == 1 and kinds[name] == "number" and is_even(x[name])]
        time = next(iter([name for name in numbers if kinds[name] == "date"] + lone), None)
    if time is None:
        raise ValueError("--horizon continues a time axis, and this model has none. Give a TABLE, or use --grid.")
    x, dated = x.dropna(subset=time), kinds[time] == "date"
    keys = series_keys(x, time, categories)
    derived = {name: _calendar_rule(x[time], x[name]) if dated else None for name in x if name not in (time, *keys)}
    if unknown := [name for name, rule in derived.items() if rule is None]:
        raise ValueError(
            f"--horizon cannot know the future of {listed(unknown)}. Give a TABLE that holds it, "
            f"or fit with --ignore {','.join(unknown)}."
        )
    x, every = x.dropna(subset=keys or time, how="all"), np.unique(x[time])
    if len(every) < 2:
        raise ValueError(f"--horizon needs two values of {time!r} to find the step, and the model has one.")
    series, parts = x.groupby(series_codes(x, keys)), []
    _check_size(f"--horizon {count}", count * len(series))
    for _, own in series:
        times = np.unique(own[time])
        later = following(times if len(times) > 2 else every, times[-1], count, dated)
        parts.append(own.iloc[[0] * count].assign(**{time: later}))
    rows = pd.concat(parts, ignore_index=True)
    return rows.assign(**{name: rule(rows[time]) for name, rule in derived.items() if rule})


def _calendar_rule(times: pd.Series, values: pd.Series) -> Callable[[pd.Series], np.ndarray] | None:
    """The values at other times, if they only restate the calendar, as a weekday's name or a weekend's flag does."""

    def part(seconds: pd.Series, field: str) -> pd.Index:
        return getattr(pd.DatetimeIndex(as_dates(seconds.to_numpy())), field)

    if (part(times, "year") == values).all():
        return lambda later: part(later, "year").to_numpy(float)

    def follows(field: str) -> bool:
        # Each part must have come round again: within one year, a monthly price follows the month too.
        ordered = pd.Series(part(times.sort_values(), field))
        rounds = ordered[ordered.diff() != 0].value_counts()
        return rounds.min() > 1 and values.groupby(part(times, field)).nunique(dropna=False).max() == 1

    if (field := next(filter(follows, _CALENDAR_FIELDS), None)) is None:
        return None
    return lambda later: values.groupby(part(times, field)).first().reindex(part(later, field)).to_numpy()


def grid_rows(model: Fitted, count: int) -> pd.DataFrame:
    """``count`` even steps over the range of each continuous input, for each combination of categories, encoded."""
    x, categories, numbers = _training(model)
    if not 1 <= len(numbers) <= 2:
        found = f"{len(numbers)}: {listed(numbers)}" if numbers else "none"
        raise ValueError(f"--grid covers one or two numbers or dates, and this model has {found}. Give a TABLE.")
    rows = x[categories].dropna().drop_duplicates().sort_values(categories) if categories else pd.DataFrame(index=[0])
    _check_size(f"--grid {count}", count ** len(numbers) * len(rows))
    for position, column in enumerate(model.columns):
        if column.name in numbers:
            seen, is_longitude = x[column.name].dropna().to_numpy(), position in globe(model.mixtures[0])[1:]
            span = unwrapped(seen) if is_longitude else seen
            steps = np.linspace(span.min(), span.max(), count)
            if (seconds := {"date": 1, "time": 3600}.get(column.kind)) and np.ptp(span) * seconds > count:
                steps = (steps * seconds).round() / seconds
            rows = rows.merge(pd.DataFrame({column.name: wrapped(steps, seen) if is_longitude else steps}), "cross")
    return rows[x.columns]


def plausible_range(model: Fitted) -> tuple[pd.Series, pd.Series]:
    """The bounds of each continuous input, by name, beyond which a value is likely to be an error."""
    x, _, numbers = _training(model)
    low, high = x[numbers].min(), x[numbers].max()
    margin = (_FAR_RANGES * (high - low)).where(high > low)  # a column that the kernel ignores is stored as zeros
    return low - margin, high + margin


def decoded(model: Fitted, rows: pd.DataFrame) -> pd.DataFrame:
    """Encoded rows as text."""
    return pd.DataFrame(
        {
            column.name: np.array([*column.categories, None], object)[np.nan_to_num(cells, nan=-1).astype(int)]
            if column.kind == "category"
            else as_texts(cells, column.kind)
            for column, cells in zip(model.columns, rows.to_numpy().T, strict=True)
        }
    )


def _training(model: Fitted) -> tuple[pd.DataFrame, list[str], list[str]]:
    """The encoded inputs, the names of the categories, and the other names."""
    x = pd.DataFrame(model.mixtures[0].x.cpu().numpy(), columns=[column.name for column in model.columns])
    categories = [column.name for column in model.columns if column.kind == "category"]
    return x, categories, [name for name in x if name not in categories]


def _check_size(flag: str, rows: int) -> None:
    if rows > _MOST_ROWS:
        raise ValueError(f"{flag} would make {rows:,} rows, over the limit of {_MOST_ROWS:,}.")
