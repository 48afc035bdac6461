"""Excel workbooks, through openpyxl."""

import datetime
import io
import re
import warnings
import zipfile
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from typing import IO, Any

import openpyxl
from openpyxl.cell import WriteOnlyCell
from openpyxl.cell.read_only import EMPTY_CELL
from openpyxl.utils.escape import unescape

from callboard.core.values import as_text, clip
from callboard.tables.header import find_header, no_header, table_under, top_of, trim
from callboard.tables.table import Line, Table, Typed, Unreadable, check_size

_MOST_UNPACKED = 1_000_000_000
_ALWAYS_UNPACKED = 10_000_000
_MOST_GROWTH = 200  # times its size, which leaves room for a sheet that repeats one row throughout
_LAST_ROW = 2**20  # of any spreadsheet
_CELLS_IN_AN_EMPTY_ROW = 10  # about what it costs to pass one
_LONGEST_CELL = 32_767
_EXACT_DIGITS = 15
_NOT_IN_XML = re.compile("[\x00-\x08\x0b-\x1f\ud800-\udfff\ufffe\uffff]")


def read_xlsx(data: bytes, wanted: Sequence[str], sheet: str | None, notes: list[str]) -> Table:
    try:
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            unpacked = sum(member.file_size for member in archive.infolist())
        if unpacked > _MOST_UNPACKED:
            raise Unreadable("unpacks to more than 1 GB. Split it, or save it as CSV.")
        if unpacked > max(_ALWAYS_UNPACKED, _MOST_GROWTH * len(data)):
            raise Unreadable(f"unpacks to more than {_MOST_GROWTH} times its size. Save it as CSV.")
        with warnings.catch_warnings(action="ignore"):  # about styles and extensions, which are not read
            return _read(data, wanted, sheet, notes)
    except Unreadable:
        raise
    except Exception as error:  # a damaged file fails in zipfile, in XML or anywhere in openpyxl
        raise Unreadable(
            f"is damaged, or is not an xlsx workbook ({error}). Save it as xlsx again."
        ) from error


class _Tally:
    """What sheets amount to as they are read: neither gaps nor repeated texts take room in the file."""

    cells = characters = 0

    def add(self, cells: int, characters: int = 0) -> None:
        self.cells += cells
        self.characters += characters
        check_size(cells=self.cells)
        if self.characters > _MOST_UNPACKED:
            raise Unreadable("holds more than 1 GB of text. Split it.")


def _read(data: bytes, wanted: Sequence[str], chosen: str | None, notes: list[str]) -> Table:
    sheets = _sheets(data, values=True)
    names = [name for name in sheets if name.casefold() == (chosen or name).casefold()]
    if not names:
        raise Unreadable(f"has no sheet {chosen!r}. Its sheets are: {', '.join(sheets)}.")
    names.sort(key=lambda name: sheets[name].sheet_state != "visible")
    searched = _Tally()
    tops = {name: top_of(_lines(sheets[name], data, searched)) for name in names}
    headers = {name: line for name, top in tops.items() if (line := find_header(top, wanted))}
    if not headers:
        raise no_header(max(tops.values(), key=len), wanted)
    name, *others = headers
    if others:
        notes.append(f"Only its sheet {name!r} was read, and not {', '.join(map(repr, others))}.")
    table = table_under(headers[name], _lines(sheets[name], data, _Tally()), notes)
    trim(table)
    return table


def _sheets(data: bytes, values: bool) -> dict[str, Any]:
    book = openpyxl.load_workbook(io.BytesIO(data), read_only=True, data_only=values, keep_links=False)
    for sheet in book.worksheets:
        sheet.reset_dimensions()  # some programs record a wrong size, which would cut rows off
    return {sheet.title: sheet for sheet in book.worksheets}


def _lines(sheet: Any, data: bytes, tally: _Tally) -> Iterator[Line]:
    def formula_rows() -> Iterator[tuple[int, Any]]:
        yield from enumerate(_sheets(data, values=False)[sheet.title].iter_rows(values_only=True), 1)

    # Only a second reading tells an empty cell from a formula that was never calculated.
    second_reading = formula_rows()
    for number, cells in enumerate(sheet.iter_rows(), 1):
        if number > _LAST_ROW:
            raise Unreadable(f"has a row below {_LAST_ROW:,}, where sheets end. Save it as xlsx again.")
        tally.add(len(cells) or _CELLS_IN_AN_EMPTY_ROW)
        if not cells:
            continue
        texts = [""] * len(cells)
        present = [place for place, cell in enumerate(cells) if cell is not EMPTY_CELL]
        for place in present:
            texts[place] = _text(cells[place])
            tally.add(0, len(texts[place]))
        if unsure := [i for i in present if cells[i].value is None and cells[i].data_type == "n"]:
            formulas = next(row for at, row in second_reading if at == number)
            for place in unsure:
                if formula := formulas[place]:
                    texts[place] = _typed(getattr(formula, "text", formula), None, "General")
        width = max((place + 1 for place in present if texts[place]), default=0)
        check_size(columns=width)
        yield number, texts[:width]


def _text(cell: Any) -> str:
    value = cell.value
    if value is None or isinstance(value, str):
        return str(unescape(value or ""))
    if isinstance(value, bool):
        text = str(value).upper()
    elif isinstance(value, int | float):
        text = str(value) if isinstance(value, int) else f"{value:.{_EXACT_DIGITS}g}"
        if re.fullmatch(r"0+", cell.number_format) and text.isdigit():  # a postcode, or an id
            text = text.zfill(len(cell.number_format))
    elif isinstance(value, datetime.datetime) and value.time() == datetime.time():
        text = str(value.date())
    else:
        text = str(value)
    return _typed(text, value, cell.number_format)


def _typed(text: str, value: Any, number_format: str) -> Typed:
    cell = Typed(text)
    cell.value, cell.number_format = value, number_format
    return cell


def write_xlsx(file: IO[bytes], columns: Sequence[str], rows: Iterable[Sequence[Any]]) -> list[str]:
    book = openpyxl.Workbook(write_only=True)
    sheet = book.create_sheet("Results")
    sheet.freeze_panes = "A2"
    cut = 0

    def cell_for(value: Any) -> Any:
        nonlocal cut
        if isinstance(value, Typed) and value.value is not None:
            cell = WriteOnlyCell(sheet, value.value)
            cell.number_format = value.number_format
            return cell
        if isinstance(value, float) or (isinstance(value, int) and abs(value) < 10**_EXACT_DIGITS):
            return value
        if value is None or value == "":
            return None
        text = _NOT_IN_XML.sub(lambda found: f"_x{ord(found[0]):04X}_", as_text(value))
        cut += len(text) > _LONGEST_CELL
        cell = WriteOnlyCell(sheet, clip(text, _LONGEST_CELL))
        cell.data_type = "s"  # never a formula
        return cell

    for row in chain([columns], rows):
        sheet.append([cell_for(value) for value in row])
    book.save(file)
    limit = f"xlsx holds {_LONGEST_CELL:,} characters in a cell, so {cut:,} longer ones were cut."
    return [limit] if cut else []
