"""Tables as people really save them: reading whole or in pieces, typing columns, and writing predictions."""

from covary.cli.tables.options import Reading
from covary.cli.tables.table import Table, read_table, stream_table
from covary.cli.tables.writing import TableWriter

__all__ = ["Reading", "Table", "TableWriter", "read_table", "stream_table"]
