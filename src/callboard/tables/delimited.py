"""CSV and its relatives."""

import csv
import re
from collections.abc import Iterator, Sequence
from typing import Any

from callboard.tables.header import filled, find_header, no_header, table_under, top_of, trim
from callboard.tables.table import Line, Table, Unreadable, check_size, is_blank

_DELIMITERS = ",;\t|，"
_NO_DELIMITER = "\x1f"
_LINES = re.compile(r"[^\r\n]*(?:\r\n|\r|\n)|[^\r\n]+")  # str.splitlines knows too many line ends
_SEARCHED = 1_000_000  # characters
_LONGEST_CELL = 2**31 - 1


def read_delimited(text: str, wanted: Sequence[str], notes: list[str]) -> Table:
    csv.field_size_limit(_LONGEST_CELL)
    tops = {delimiter: _top(text, delimiter) for delimiter in _DELIMITERS}
    headers = {delimiter: line for delimiter, top in tops.items() if (line := find_header(top, wanted))}
    if not headers:
        raise no_header(max(tops.values(), key=_widest_early), wanted)
    delimiter = max(headers, key=lambda each: (filled(headers[each]), len(headers[each][1])))
    header = headers[delimiter]
    if len(header[1]) == 1:  # a list, whose commas are just text
        delimiter = _NO_DELIMITER
    check_size(cells=text.count(delimiter))
    options: dict[str, Any] = {"delimiter": delimiter, "strict": True}
    raw_header = next(line for number, line in enumerate(_split(text), 1) if number == header[0])
    options["skipinitialspace"] = f"{delimiter} " in raw_header
    try:
        table = table_under(header, _lines(text, header[0], options), notes)
    except Unreadable:
        if delimiter not in ("\t", _NO_DELIMITER):
            raise
        # Programs often write such files with no quoting at all.
        table = table_under(header, _lines(text, header[0], options | {"quoting": csv.QUOTE_NONE}), notes)
        if any(len(row.cells) != len(table.columns) for row in table):
            raise
        notes.append("Its quotes do not pair up, so each line was read as one row, quotes and all.")
    for row in table:
        if not all(map(is_blank, row.cells[len(table.columns) :])):
            raise Unreadable(
                f"has {len(row.cells)} cells in line {row.number}, but {len(table.columns)} columns. "
                f"Put double quotes around a cell that holds {delimiter!r}, or name the extra column."
            )
    trim(table)
    return table


def _split(text: str) -> Iterator[str]:
    return (line[0] for line in _LINES.finditer(text))


def _top(text: str, delimiter: str) -> list[Line]:
    return top_of(_lines(text[:_SEARCHED], 1, {"delimiter": delimiter, "skipinitialspace": True}))


def _widest_early(top: list[Line]) -> int:
    return sum(map(filled, top[:5]))


def _lines(text: str, header_at: int, options: dict[str, Any]) -> Iterator[Line]:
    source = _split(text)
    for number in range(1, header_at):
        yield number, [next(source).strip(_DELIMITERS + '"\r\n')]
    reader = csv.reader(source, **options)
    start = header_at
    try:
        for cells in reader:
            yield start, cells
            start = header_at + reader.line_num
    except csv.Error:
        raise Unreadable(
            f"has a double quote that is not closed properly, in the row that starts at line {start}. "
            'Put quotes around the whole cell, and write a quote inside it as "".'
        ) from None
