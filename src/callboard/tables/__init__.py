"""CSV, TSV, JSONL and xlsx files, read as people save them. Only `read_table` is public."""

from callboard.tables.reading import read_table

__all__ = ["read_table"]
