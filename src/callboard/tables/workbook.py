"""From an xlsx, xls or ods workbook to a table: which sheet holds it, and the text of each cell."""

import contextlib
import datetime
import io
from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from typing import Any
from zipfile import ZipFile

from callboard.base.values import one_line
from callboard.tables.calamine import Place, Sheet, sheets_of
from callboard.tables.isolated import Failed, isolated
from callboard.tables.table import (
    EXACT_DIGITS,
    MOST_CELLS,
    MOST_COLUMNS,
    Line,
    Table,
    Unreadable,
    check_size,
    find_header,
    no_header,
    table_under,
    top_of,
    trim,
    typed,
)
from callboard.tables.xls_ods import restore_ods, restore_xls

_MOST_UNPACKED = 1_000_000_000
_ALWAYS_UNPACKED = 10_000_000
_MOST_GROWTH = 200  # times its size, which leaves room for a sheet that repeats one row throughout
_MEMORY, _MEMORY_PER_BYTE = 512 << 20, 30  # for calamine: at least, and more for each byte unpacked
_LAST_ROW = 2**20  # of any spreadsheet
_TOO_LOW = f"has a row below {_LAST_ROW:,}, where sheets end. Save it as xlsx again."
_TOO_LARGE = (
    f"has a sheet that spans more than {MOST_COLUMNS:,} columns or {MOST_CELLS:,} cells, or far more "
    "than its size accounts for. Delete stray cells far from the table, name the sheet, or save it as CSV."
)
_CAUSES = {  # by what calamine says
    "row number overflow": _TOO_LOW,
    "Cell limit exceeded": _TOO_LARGE,
    "memory allocation": _TOO_LARGE,
    "MemoryError": _TOO_LARGE,
    "PasswordError": "has a password. Save it without one.",
}


@contextlib.contextmanager
def explained() -> Iterator[None]:
    try:
        yield
    except Unreadable:
        raise
    except Exception as error:  # a damaged file fails in zipfile, in XML or anywhere in calamine
        last_words = str(error) if isinstance(error, Failed) else ""
        known = (cause for words, cause in _CAUSES.items() if words in last_words)
        said = one_line(str(error).rpartition("\n")[2], 200)
        damaged = f"is damaged, or is not a workbook ({said}). Save it as xlsx again, without a password."
        raise Unreadable(next(known, damaged)) from error


class Workbook:
    def __init__(self, data: bytes, chosen: str | None = None) -> None:
        self._data = data
        self._archive = ZipFile(io.BytesIO(data)) if data.startswith(b"PK") else None
        if self._archive and {"word/document.xml", "ppt/presentation.xml"} & set(self._archive.namelist()):
            raise Unreadable("is a Word or PowerPoint file. Copy its table into a spreadsheet.")
        size = _unpacked_size(self._archive, len(data)) if self._archive else len(data)
        found = isolated(sheets_of, data, chosen, memory=_MEMORY + _MEMORY_PER_BYTE * size)
        self.sheets = {name: sheet for name, sheet in found.items() if sheet}
        self.notes: list[str] = []
        self._characters = 0
        if not self.sheets:
            raise Unreadable(
                f"has no sheet {chosen!r}. Its sheets are: {', '.join(found)}." if found else "is empty."
            )

    def lines(self, name: str, header: int = 0) -> list[Line]:
        """The rows of a sheet that has some. Below the row `header`, merged cells all get their value."""
        rows = {at: _texts(row) for at, row in self.sheets[name]["rows"].items()}
        merged = self.sheets[name]["merged"]
        if self._archive is None:
            try:
                restore_xls(self._data, name, rows)
            except Exception:  # xlrd is stricter than calamine
                self.notes.append("Its error cells and leading zeros could not be read. Save it as xlsx.")
        elif "content.xml" in self._archive.namelist():
            merged = restore_ods(self._archive, name, rows)
        else:
            from callboard.tables.xlsx import restore  # openpyxl is slow to import

            restore(self._archive, name, rows)
        if max(rows) >= _LAST_ROW:
            raise Unreadable(_TOO_LOW)
        _fill(rows, [(first, last) for first, last in merged if first[0] >= header])
        self._characters += sum(len(cell) for cells in rows.values() for cell in cells)
        if self._characters > _MOST_UNPACKED:
            raise Unreadable("holds more than 1 GB of text. Split it.")
        return [(at + 1, rows[at]) for at in sorted(rows)]


def read_workbook(data: bytes, wanted: Sequence[str], chosen: str | None) -> Table:
    with explained():
        book = Workbook(data, chosen)
        name, (number, _) = _choose(book.sheets, wanted, book.notes)
        # A merged title or column name stays in its first cell, or several columns would have that name.
        lines = book.lines(name, number)
        table = table_under(next(line for line in lines if line[0] == number), iter(lines), book.notes)
        trim(table)
        return table


def _unpacked_size(archive: ZipFile, packed: int) -> int:
    size = sum(member.file_size for member in archive.infolist())
    if size > _MOST_UNPACKED:
        raise Unreadable("unpacks to more than 1 GB. Split it, or save it as CSV.")
    if size > max(_ALWAYS_UNPACKED, _MOST_GROWTH * packed):
        raise Unreadable(f"unpacks to more than {_MOST_GROWTH} times its size. Save it as CSV.")
    return size


def _choose(sheets: dict[str, Sheet], wanted: Sequence[str], notes: list[str]) -> tuple[str, Line]:
    """The first sheet that has the columns, hidden ones last, and its header."""
    names = sorted(sheets, key=lambda name: not sheets[name]["is_visible"])
    tops = {name: top_of(_lines(sheets[name])) for name in names}
    headers = {name: line for name, top in tops.items() if (line := find_header(top, wanted))}
    if not headers:
        raise no_header(max(tops.values(), key=len), wanted)
    name, *others = headers
    if others:
        notes.append(f"Only its sheet {name!r} was read, and not {', '.join(map(repr, others))}.")
    return name, headers[name]


def _lines(sheet: Sheet) -> Iterator[Line]:
    return ((at + 1, _texts(row)) for at, row in sheet["rows"].items())


def _texts(values: list[Any]) -> list[str]:
    while values[-1] == "":
        values.pop()
    check_size(columns=len(values))
    return [value if isinstance(value, str) else _text(value) for value in values]


def _text(value: Any) -> str:
    if isinstance(value, bool):
        return typed(str(value).upper(), value)
    if isinstance(value, float):
        return typed(f"{value:.{EXACT_DIGITS}g}", value)
    if isinstance(value, datetime.datetime) and value.time() == datetime.time():
        return typed(str(value.date()), value)
    return typed(str(value), value)


def _fill(rows: dict[int, list[str]], merged: list[tuple[Place, Place]]) -> None:
    """Each cell of a merged range gets its value. A range adds no row and no column to the table."""
    numbers, width, filled = sorted(rows), max(map(len, rows.values())), 0
    for (top, left), (bottom, right) in merged:
        if left >= len(rows.get(top, ())):
            continue
        value, end = rows[top][left], min(max(left, right) + 1, width)
        for at in numbers[bisect_left(numbers, top) : bisect_right(numbers, bottom)]:
            filled += max(end - left, end - len(rows[at]))
            check_size(cells=filled)
            rows[at] += [""] * (end - len(rows[at]))
            rows[at][left:end] = [value] * (end - left)
