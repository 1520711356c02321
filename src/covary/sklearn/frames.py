"""Any library's data frame or series as a pandas one with NumPy's types, so that one set of rules reads them all."""

import re
from typing import Any

import narwhals as nw
import numpy as np
import pandas as pd
from sklearn.utils import check_array

from covary.errors import NanError, TableError

_STORED_INDEX = re.compile(r"__index_level_\d+__")  # Arrow keeps a pandas frame's row labels under such a name
_MATRIX: dict[str, Any] = {"dtype": np.float64, "ensure_all_finite": "allow-nan", "input_name": "X"}


def as_table(x: Any) -> pd.DataFrame | np.ndarray:
    """Inputs as a pandas frame if their columns have types, and otherwise as a checked float64 matrix."""
    table = _as_pandas(x)
    return table if isinstance(table, pd.DataFrame) else check_array(table, **_MATRIX)


def as_targets(y: Any) -> Any:
    """Targets as a pandas frame or series if they are any library's, and otherwise as they are."""
    targets = _as_pandas(y)
    if isinstance(targets, pd.DataFrame | pd.Series):
        for _, cells in pd.DataFrame(targets).items():
            if (missing := cells.isna()).any():
                raise NanError(
                    f"y holds {missing.sum()} missing values (NaN) of {len(cells)}, the first at index "
                    f"{missing.idxmax()}.\nDrop those rows."
                )
            if cells.infer_objects().dtype.kind in "mM":  # as numbers they would count whichever unit stores them
                raise TableError("y holds dates or durations. Convert them to numbers, such as days.")
    return targets


def _as_pandas(data: Any) -> Any:
    if isinstance(data, pd.DataFrame):
        plain = data.copy(deep=False)
        for position, dtype in enumerate(data.dtypes):
            if isinstance(dtype, pd.ArrowDtype):
                plain.isetitem(position, _as_pandas(data.iloc[:, position]))
        return plain
    if isinstance(data, pd.Series):
        if not isinstance(data.dtype, pd.ArrowDtype):
            return data
        return _as_pandas(data.array.__arrow_array__()).set_axis(data.index).rename(data.name)
    if hasattr(data, "__arrow_c_array__") and hasattr(data, "type"):  # narwhals takes only chunked arrays
        return _as_pandas(pd.Series(pd.arrays.ArrowExtensionArray(data)))
    found = nw.from_native(data, pass_through=True, allow_series=True)
    if found is data and hasattr(data, "__arrow_c_stream__") and hasattr(data, "schema"):  # such as a record batch
        found = nw.from_arrow(data, backend="pyarrow")
    if isinstance(found, nw.LazyFrame):
        found = found.collect()
    if isinstance(found, nw.DataFrame):
        names = [name for name in found.columns if not _STORED_INDEX.fullmatch(name)]
        return pd.DataFrame({name: _series(found.get_column(name)) for name in names})
    return _series(found) if isinstance(found, nw.Series) else _array(data)


def _series(cells: nw.Series[Any]) -> pd.Series:
    dtype, name = cells.dtype, cells.name or None
    if dtype == nw.Datetime and getattr(dtype, "time_zone", None):
        cells = cells.dt.convert_time_zone("UTC").dt.replace_time_zone(None)
    if dtype.is_float() or dtype in (nw.Datetime, nw.Duration) or (dtype.is_integer() and not cells.null_count()):
        return pd.Series(cells.to_numpy(), name=name)
    values = pd.Series(cells.to_list(), name=name, dtype=object)
    return values.astype("category") if dtype in (nw.Categorical, nw.Enum) else values.infer_objects()


def _array(data: Any) -> Any:
    """Wrap an array of dates, or a masked one, in pandas. NumPy's cast to float would lose the unit or the mask."""
    if not (isinstance(data, list | tuple) or hasattr(data, "__array__")):
        return data
    array, masked = np.asarray(data), np.ma.is_masked(data)
    dated = array.dtype.kind in "mM" or (
        array.dtype == object and any(isinstance(cell, np.datetime64 | np.timedelta64) for cell in array.flat)
    )
    if not (dated or masked) or array.ndim not in (1, 2):
        return data
    return pd.Series(data) if array.ndim == 1 else pd.DataFrame(data if masked else array).infer_objects()
