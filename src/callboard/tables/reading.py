"""From a file to a table: its kind is told by what it holds, since names are often wrong."""

import csv
import json
import math
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from callboard.base.errors import CallboardError
from callboard.base.text import NotText, decode
from callboard.base.values import TOO_DEEP, too_deep
from callboard.tables.table import (
    ABSENT,
    MOST_ROWS,
    Line,
    Row,
    Table,
    Typed,
    Unreadable,
    check_size,
    filled,
    find_header,
    folded,
    is_blank,
    no_column,
    no_header,
    places_of,
    table_under,
    top_of,
    trim,
)

MOST_BYTES = 256_000_000
ZIP, OLD_OFFICE = b"PK\x03\x04", b"\xd0\xcf\x11\xe0"  # how the two containers of Office files begin
_FENCE = re.compile(r"```\w*(?=[\r\n])")
_SEPARATOR_LINE = re.compile(r'\A"?sep=."?[,;]*(?=[\r\n])')  # for Excel
_RULE = re.compile(r"\|?\s*:?---[-|:\s]*")  # under the header of a Markdown table
_KEPT_AS_TEXT = re.compile(r'\A="([^"]*)"\Z')  # how exports keep Excel from dropping leading zeros
MARKUP = re.compile(r"\s*<(!doctype|html|head|meta|table|\?xml)", re.IGNORECASE)
_NOT_ASCII = re.compile(r"[^\x00-\x7f][^\r\n]{0,19}")
_ROUNDED_NUMBER = re.compile(r"\d(\.\d+)?[eE]\+(1[1-9]|2\d)")

DELIMITERS = ",;\t|，"
_NO_DELIMITER = "\x1f"
_LINES = re.compile(r"[^\r\n]*(?:\r\n|\r|\n)|[^\r\n]+")  # str.splitlines knows too many line ends
_SEARCHED = 1_000_000  # characters
_LONGEST_CELL = 2**31 - 1

_BETWEEN = re.compile(r"[\s,\[\]\ufeff]*")
_DECODER = json.JSONDecoder(
    strict=False,
    parse_constant=lambda _: None,  # pandas writes NaN for an empty cell
    parse_float=lambda text: float(text) if math.isfinite(float(text)) else text,
)


def read_table(
    path: str | os.PathLike[str],
    column: str,
    *more: str,
    sheet: str | None = None,
    encoding: str | None = None,
) -> Table:
    """Read a CSV, TSV, JSONL, xlsx, xls or ods file that has these columns, among any others.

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
    if data.startswith((ZIP, OLD_OFFICE)):
        from callboard.tables.workbook import read_workbook

        return read_workbook(data, wanted, sheet)
    if sheet is not None:
        raise Unreadable("is not a workbook, so it has no sheets to choose from.")
    text = _text_of(data, encoding, notes)
    del data
    if MARKUP.match(text):
        raise Unreadable("holds HTML or XML. Open it in a spreadsheet, and save it as xlsx.")
    is_json = suffix in (".jsonl", ".ndjson", ".json") or re.match(r'\s*(\[\s*)?\{\s*"', text)
    return (_read_jsonl if is_json else _read_delimited)(text, wanted, notes)


def _text_of(data: bytes, given: str | None, notes: list[str]) -> str:
    try:
        text, encoding = decode(data, given)
    except NotText as error:
        raise Unreadable(
            f"{error}. Save it as CSV UTF-8 or as xlsx, or give its encoding, such as gbk, big5 or cp1251."
        ) from None
    if not given and not encoding.lower().startswith("utf") and (sample := _NOT_ASCII.search(text)):
        # A guess can be wrong, and only a person who sees the result can tell.
        line = text.count("\n", 0, sample.start()) + 1
        notes.append(
            f"It is not UTF-8, and was read as {encoding}, which gives {sample[0]!r} in line {line}. "
            "If that is garbled, give its encoding."
        )
    return unwrapped(text)


def unwrapped(text: str) -> str:
    """Without what programs put round a table. The rows keep their numbers."""
    text = text.rstrip("\0\x1a")  # what old programs pad or end a file with
    if fence := _FENCE.match(text):  # copied from a chat
        text = text[fence.end() :].rstrip().removesuffix("```")
    return _SEPARATOR_LINE.sub("", text)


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


# CSV and TSV


def _read_delimited(text: str, wanted: Sequence[str], notes: list[str], most_rows: int = MOST_ROWS) -> Table:
    tops = {delimiter: top_of(delimited_lines(text[:_SEARCHED], delimiter)) for delimiter in DELIMITERS}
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
        table = table_under(header, _lines(text, header[0], options), notes, most_rows)
    except Unreadable:
        if delimiter not in ("\t", _NO_DELIMITER):
            raise
        # Programs often write such files with no quoting at all.
        table = table_under(
            header, _lines(text, header[0], options | {"quoting": csv.QUOTE_NONE}), notes, most_rows
        )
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


def delimited_lines(text: str, delimiter: str) -> Iterator[Line]:
    """Read leniently: a quote that is out of place is no error."""
    csv.field_size_limit(_LONGEST_CELL)
    return _lines(text, 1, {"delimiter": delimiter, "skipinitialspace": True})


def _widest_early(top: list[Line]) -> int:
    return sum(map(filled, top[:5]))


def _lines(text: str, header_at: int, options: dict[str, Any]) -> Iterator[Line]:
    source = _split(text)
    for number in range(1, header_at):
        yield number, [next(source).strip(DELIMITERS + '"\r\n')]
    reader = csv.reader(source, **options)
    start, has_formulas = header_at, '="' in text
    try:
        for cells in reader:
            if not (options["delimiter"] == "|" and _RULE.fullmatch("|".join(cells))):
                yield start, [_KEPT_AS_TEXT.sub(r"\1", cell) for cell in cells] if has_formulas else cells
            start = header_at + reader.line_num
    except csv.Error:
        raise Unreadable(
            f"has a double quote that is not closed properly, in the row that starts at line {start}. "
            'Put quotes around the whole cell, and write a quote inside it as "".'
        ) from None


# JSONL


def _read_jsonl(text: str, wanted: Sequence[str], notes: list[str], most_rows: int = MOST_ROWS) -> Table:
    table = Table([], notes=notes)
    keys: dict[str, None] = {}
    spellings: dict[str, str] = {}
    for number, fields in _objects(text):
        if not keys.keys() >= fields.keys():
            fields = _respelt(fields, spellings)
            keys.update(dict.fromkeys(fields))
        check_size(
            rows=len(table) + 1, columns=len(keys), cells=len(keys) * (len(table) + 1), most_rows=most_rows
        )
        table.rows.append(Row(table.columns, number, tuple(fields.get(key, ABSENT) for key in keys)))
    table.columns += keys
    if not table.rows:
        raise Unreadable("is empty.")
    if len(table) == 1 and all(map(_is_whole_column, table.rows[0].cells)):
        raise Unreadable('holds its table column by column. From pandas, save it with orient="records".')
    if not all(places_of(name, table.columns) for name in wanted):
        raise no_column(table.columns, wanted)
    return table


def _respelt(fields: dict[str, Any], spellings: dict[str, str]) -> dict[str, Any]:
    """A key takes the spelling that it first had, unless one object has it in two."""
    respelt = {spellings.setdefault(folded(key), key): value for key, value in fields.items()}
    return respelt if len(respelt) == len(fields) else fields


def _is_whole_column(cell: Any) -> bool:
    return isinstance(cell, dict) and len(cell) > 1 and all(map(str.isdigit, cell))


def _objects(text: str) -> Iterator[tuple[int, dict[str, Any]]]:
    number, start, end = 1, 0, 0
    while (gap := _BETWEEN.match(text, end)) and gap.end() < len(text):
        number += text.count("\n", start, gap.end())
        start = gap.end()
        try:
            value, end = _DECODER.raw_decode(text, start)
            if too_deep(value):
                raise RecursionError
        except RecursionError:
            raise Unreadable(f"{TOO_DEEP} in line {number}. Flatten or remove it.") from None
        except ValueError as error:
            cause = getattr(error, "msg", "a number is too long").removesuffix(" at")
            fix = "Mend or remove it. JSON has double quotes, no comments and no trailing commas."
            raise Unreadable(f"is not valid JSON in line {number} ({cause}). {fix}") from None
        if not isinstance(value, dict):
            raise Unreadable(f'has no object in line {number}. Write each row like {{"text": "…"}}.')
        if value:
            yield number, value
    if re.match(r"\s*\[", text) and "]" not in text[end:]:
        raise Unreadable(f"breaks off after line {number}, before its list is closed. Save it again.")
