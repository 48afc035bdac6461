"""A table in memory, whatever file it came from."""

import re
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

Line = tuple[int, Sequence[Any]]  # a row's number in its file, and its cells

MOST_ROWS = 1_000_000
MOST_COLUMNS = 2_000
MOST_CELLS = 50_000_000  # empty ones too, since a small file can stand for any number of them


class Unreadable(Exception):
    """What is wrong with a file, to be put after its name."""


def check_size(*, rows: int = 0, columns: int = 0, cells: int = 0) -> None:
    if rows > MOST_ROWS:
        raise Unreadable(f"has more than {MOST_ROWS:,} rows. Split it.")
    if columns > MOST_COLUMNS:
        raise Unreadable(f"has more than {MOST_COLUMNS:,} columns. Delete those that are not needed.")
    if cells > MOST_CELLS:
        raise Unreadable(f"spans more than {MOST_CELLS:,} cells. Split it, or delete its empty columns.")


class Typed(str):
    """The text of a spreadsheet's number, date or formula. It keeps the value for another spreadsheet."""

    __slots__ = ("number_format", "value")
    value: Any  # None for a formula that was never calculated
    number_format: str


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
