"""Parquet as pieces of text, so that its columns are typed by the same rules as any other table's."""

import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from covary._runtime import sizes
from covary.cli.tables.pieces import Piece


def describe(path: Path) -> tuple[list[str], int]:
    """The header, and the number of rows."""
    with pq.ParquetFile(path) as stored:
        return [
            re.sub(r"^__index_level_\d+__$", "", name) for name in stored.schema_arrow.names
        ], stored.metadata.num_rows


def pieces(path: Path) -> Iterator[Piece]:
    with pq.ParquetFile(path, buffer_size=2**16, pre_buffer=False) as stored:
        done, rows = 0, min(sizes.TABLE_PIECE_ROWS, sizes.TABLE_PIECE_BYTES // (16 * len(stored.schema_arrow) + 1))
        described = (stored.schema_arrow.pandas_metadata or {}).get("columns", [])
        periods = {each["field_name"]: each["numpy_type"] for each in described if "period[" in each["numpy_type"]}
        for batch in stored.iter_batches(rows, use_threads=False):
            if len(batch) and batch.num_columns:
                texts = list(map(_as_text, batch.columns, map(periods.get, batch.schema.names)))
                yield Piece(texts, done + 1 + np.arange(len(batch)), [])
            done += len(batch)


def _as_text(column: pa.Array, period: str | None) -> pa.Array:
    """``period`` is the pandas dtype of a column of periods."""
    column.validate(full=True)
    # A cast would give these as counts of their own unit. The estimators take a period's start, and seconds.
    if period:
        column = pa.array(pd.api.types.pandas_dtype(period).__from_arrow__(column).to_timestamp())
    elif pa.types.is_duration(column.type):
        column = pa.array(column.to_pandas().dt.total_seconds())
    try:
        return pc.cast(column, pa.large_string()).fill_null("")
    except pa.ArrowException:  # lists and raw bytes, which can still be passed through or ignored
        return pa.array(["" if cell is None else str(cell) for cell in column.to_pylist()], pa.large_string())
