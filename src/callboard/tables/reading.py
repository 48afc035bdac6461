"""From a file to a table: its kind is told by what it holds, since names are often wrong."""

import os
import re
from pathlib import Path

from callboard.core.errors import CallboardError
from callboard.tables.delimited import read_delimited
from callboard.tables.encodings import decode
from callboard.tables.jsonl import read_jsonl
from callboard.tables.table import Table, Typed, Unreadable, places_of

MOST_BYTES = 256_000_000
_ROUNDED_NUMBER = re.compile(r"\d(\.\d+)?[eE]\+(1[1-9]|2\d)")


def read_table(
    path: str | os.PathLike[str],
    column: str,
    *more: str,
    sheet: str | None = None,
    encoding: str | None = None,
) -> Table:
    """Read a CSV, TSV, JSONL or xlsx file that has these columns, among any others.

    Iterating over the table gives its rows, which map column names to cells and have a `number`. Cells are
    text, or JSON values from JSONL. The table's `notes` say what had to be assumed.
    """
    wanted = (column, *more)
    if not all(isinstance(name, str) and name.strip() for name in wanted):
        raise CallboardError("A column's name must be text that is not empty.")
    try:
        with open(path, "rb") as file:
            table = _parse(file.read(MOST_BYTES + 1), Path(path).suffix.lower(), wanted, sheet, encoding)
        for name in wanted:
            _check_column(table, name)
    except OSError as error:
        raise CallboardError(f"Cannot read {path}: {error.strerror}.") from None
    except Unreadable as error:
        raise CallboardError(f"{path} {error}") from error.__cause__
    return table


def _parse(
    data: bytes, suffix: str, wanted: tuple[str, ...], sheet: str | None, encoding: str | None
) -> Table:
    notes: list[str] = []
    if len(data) > MOST_BYTES:
        raise Unreadable(f"is larger than {MOST_BYTES // 10**6} MB. Split it.")
    if data.startswith(b"PK\x03\x04"):
        from callboard.tables.xlsx import read_xlsx  # openpyxl is slow to import

        return read_xlsx(data, wanted, sheet, notes)
    if data.startswith(b"\xd0\xcf\x11\xe0"):
        raise Unreadable("is an old xls workbook, or has a password. Save it as xlsx, without one.")
    if sheet is not None:
        raise Unreadable("is not an xlsx workbook, so it has no sheets to choose from.")
    text = decode(data, encoding, notes)
    del data
    is_json = suffix in (".jsonl", ".ndjson", ".json") or re.match(r'\s*(\[\s*)?\{\s*"', text)
    return (read_jsonl if is_json else read_delimited)(text, wanted, notes)


def _check_column(table: Table, name: str) -> None:
    place, *others = places_of(name, table.columns)
    if others:
        raise Unreadable(f"has {len(others) + 1} columns named {name!r}. Rename all but one.")
    rounded = []
    for row in table:
        cell = row.cells[place] if place < len(row.cells) else ""
        if isinstance(cell, Typed) and cell.value is None:
            raise Unreadable(
                f"has a formula without its value in row {row.number} ({cell}). "
                "Open the file in a spreadsheet and save it, so that it is calculated."
            )
        if isinstance(cell, str) and _ROUNDED_NUMBER.fullmatch(cell):
            rounded.append(f"Row {row.number} has {cell} as its {name}")
    if rounded:
        table.notes.append(f"{rounded[0]}. If that is an id, a spreadsheet has dropped its last digits.")
