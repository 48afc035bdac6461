"""CSV, TSV and JSONL files and workbooks, read as people save them. Only `read_table` is public."""

from callboard.tables.reading import read_table

__all__ = ["read_table"]
