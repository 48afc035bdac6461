"""A table in memory, whatever file it came from, and finding its header among the file's first rows."""

import re
import unicodedata
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import islice
from typing import Any

from callboard.base.options import closest
from callboard.base.values import clip

Line = tuple[int, Sequence[Any]]  # a row's number in its file, and its cells

MOST_ROWS = 1_000_000
MOST_COLUMNS = 2_000
MOST_CELLS = 50_000_000  # empty ones too, since a small file can stand for any number of them
SEARCHED_ROWS = 50  # for the header
EXACT_DIGITS = 15  # of a spreadsheet's numbers
_ZEROS = re.compile(r'0[0\\" -]*')


class Unreadable(Exception):
    """What is wrong with a file, to be put after its name."""


def check_size(*, rows: int = 0, columns: int = 0, cells: int = 0, most_rows: int = MOST_ROWS) -> None:
    if rows > most_rows:
        raise Unreadable(f"has more than {most_rows:,} rows. Split it.")
    if columns > MOST_COLUMNS:
        raise Unreadable(f"has more than {MOST_COLUMNS:,} columns. Delete those that are not needed.")
    if cells > MOST_CELLS:
        raise Unreadable(f"spans more than {MOST_CELLS:,} cells. Split it, or delete its empty columns.")


class Typed(str):
    """The text of a spreadsheet's number, date or formula. It keeps the value for another spreadsheet."""

    __slots__ = ("number_format", "value")
    value: Any  # None for a formula that was never calculated
    number_format: str  # empty where the workbook gives none


def typed(text: str, value: Any, number_format: str = "") -> Typed:
    cell = Typed(text)
    cell.value, cell.number_format = value, number_format
    return cell


def formatted(cell: Typed, number_format: str) -> Typed:
    """With the leading zeros that its format shows, as in a postcode."""
    zeros = number_format.count("0") if cell.isdigit() and _ZEROS.fullmatch(number_format) else 0
    return typed(cell.zfill(min(zeros, 255)), cell.value, number_format)  # no format may be longer


def put(rows: dict[int, list[str]], row: int, column: int, cell: str) -> None:
    check_size(columns=column + 1)
    cells = rows.setdefault(row, [])
    cells += [""] * (column + 1 - len(cells))
    cells[column] = cell


class _Absent(str):
    pass


ABSENT = _Absent()  # an empty cell that stands for a key that a JSON object does not have


@lru_cache(maxsize=4096)
def folded(name: str) -> str:
    """ "Order ID", "order_id" and "orderId" name the same column."""
    return re.sub(r"[\s_\-\u200b\ufeff]+", "", unicodedata.normalize("NFKC", name).casefold())


def is_blank(cell: Any) -> bool:
    return cell is None or (isinstance(cell, str) and not cell.strip())


def places_of(name: str, columns: Sequence[str]) -> list[int]:
    exact = [place for place, column in enumerate(columns) if column == name]
    return exact or [place for place, column in enumerate(columns) if folded(column) == folded(name)]


class Row(Mapping[str, Any]):
    """Cells by column name, in any case. Text comes without the white space around it."""

    __slots__ = ("_columns", "cells", "number")

    def __init__(self, columns: Sequence[str], number: int, cells: Sequence[Any]) -> None:
        self._columns = columns
        self.number = number  # as an editor or a spreadsheet shows it
        self.cells = cells  # exactly as the file has them

    def __getitem__(self, name: str) -> Any:
        for place in places_of(name, self._columns):
            cell = self.cells[place] if place < len(self.cells) else ABSENT
            return str(cell).strip() if isinstance(cell, str) else cell
        raise KeyError(name)

    def __iter__(self) -> Iterator[str]:
        return iter(dict.fromkeys(filter(None, self._columns)))

    def __len__(self) -> int:
        return len(list(iter(self)))

    def __repr__(self) -> str:
        return repr(dict(self))


@dataclass
class Table:
    columns: list[str]
    rows: list[Row] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)  # what was assumed or left out, for the user to see

    def __iter__(self) -> Iterator[Row]:
        return iter(self.rows)

    def __len__(self) -> int:
        return len(self.rows)


# Finding the header, and the rows under it


def filled(line: Line) -> int:
    return sum(not is_blank(cell) for cell in line[1])


def top_of(lines: Iterable[Line]) -> list[Line]:
    return list(islice(filter(filled, lines), SEARCHED_ROWS))


def find_header(top: list[Line], wanted: Sequence[str]) -> Line | None:
    found = [i for i, (_, cells) in enumerate(top) if all(places_of(name, cells) for name in wanted)]
    if found and filled(top[found[0]]) == 1:
        # A title may be the same word as a column.
        found = [i for i in found if min(map(filled, top[i : i + 2])) > 1 and top[i + 1 :]] or found
    return top[found[0]] if found else None


def no_header(top: list[Line], wanted: Sequence[str]) -> Unreadable:
    if not top:
        return Unreadable("is empty.")
    return no_column([cell.strip() for cell in max(top, key=filled)[1] if cell.strip()], wanted)


def no_column(columns: Sequence[str], wanted: Sequence[str]) -> Unreadable:
    name = next((name for name in wanted if not places_of(name, columns)), wanted[0])
    near = closest(name, columns, fold=folded)
    hint = f"Did you mean {near!r}?" if near else "Name one of those, or add a header row."
    return Unreadable(
        f"has no column {name!r}. Its header seems to be: {clip(', '.join(columns), 300)}. {hint}"
    )


def table_under(header: Line, lines: Iterator[Line], notes: list[str], most_rows: int = MOST_ROWS) -> Table:
    """The rows below the header, without empty ones and without repeats of the header."""
    first, names = header
    check_size(columns=filled(header))
    table = Table([name.strip() for name in names], notes=notes)
    is_wide, above = filled(header) > 1, 0
    for number, cells in filter(filled, lines):
        if number < first:
            above += 1
        elif number > first and not (is_wide and list(cells) == list(names)):
            table.rows.append(Row(table.columns, number, tuple(cells)))
            check_size(rows=len(table), most_rows=most_rows)
    if above:
        notes.append(f"Its header is in row {first}, and what is above that is left out.")
    return table


def trim(table: Table) -> None:
    """Spreadsheets save empty columns that were once touched. Data without a name gets an unnamed column."""
    width = len(table.columns)
    while not table.columns[width - 1]:
        width -= 1
    for row in table:
        used = (place for place in range(width, len(row.cells)) if not is_blank(row.cells[place]))
        width = max(used, default=width - 1) + 1
    check_size(columns=width, cells=width * len(table))
    table.columns[:] = [*table.columns, *[""] * width][:width]
