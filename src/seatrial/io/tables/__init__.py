"""The table reader of every command, and of plug-ins: `read_table`, or `read_chunks` for a file larger than memory."""

from seatrial.io.tables.read import read_chunks, read_table
from seatrial.io.tables.source import TableFormat
from seatrial.io.tables.table import DataTable

__all__ = ["DataTable", "TableFormat", "read_chunks", "read_table"]
