"""Tables as people really save them: reading whole or in pieces, typing columns, and writing predictions."""

from covary.cli.tables.axis import Axis, find_axis, read_axis
from covary.cli.tables.options import Kind, Reading
from covary.cli.tables.table import Table, read_table, stream_table
from covary.cli.tables.writing import TableWriter, output_format

__all__ = [
    "Axis",
    "Kind",
    "Reading",
    "Table",
    "TableWriter",
    "find_axis",
    "output_format",
    "read_axis",
    "read_table",
    "stream_table",
]
