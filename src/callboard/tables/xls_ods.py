"""What python-calamine does not pass on from xls and ods: errors, leading zeros and, in ods, merged cells."""

import io
from collections.abc import Iterator
from typing import Any
from xml.etree import ElementTree
from zipfile import ZipFile

from callboard.tables.calamine import Place
from callboard.tables.table import MOST_COLUMNS, Typed, check_size, formatted, put, typed

_TABLE = "{urn:oasis:names:tc:opendocument:xmlns:table:1.0}"
_OFFICE = "{urn:oasis:names:tc:opendocument:xmlns:office:1.0}"
_CALC = "{urn:org:documentfoundation:names:experimental:calc:xmlns:calcext:1.0}"


def restore_xls(data: bytes, name: str, rows: dict[int, list[str]]) -> None:
    """Mend the rows of this sheet in place."""
    import xlrd

    options = {"formatting_info": True, "on_demand": True, "ragged_rows": True, "logfile": io.StringIO()}
    book = xlrd.open_workbook(file_contents=data, ignore_workbook_corruption=True, **options)
    formats = [getattr(book.format_map.get(style.format_key), "format_str", "") for style in book.xf_list]
    for row, saved in enumerate(book.sheet_by_name(name).get_rows()):
        cells = rows.get(row, [])
        for column, cell in enumerate(saved):
            if cell.ctype == xlrd.XL_CELL_ERROR:
                put(rows, row, column, xlrd.error_text_from_code.get(cell.value, "#N/A"))
            elif column < len(cells) and isinstance(read := cells[column], Typed):
                cells[column] = formatted(read, (formats[cell.xf_index] or "").replace("General", ""))


def restore_ods(archive: ZipFile, name: str, rows: dict[int, list[str]]) -> list[tuple[Place, Place]]:
    """Mend the rows of this sheet in place, and give its merged ranges."""
    merged = []
    for row, column, cell in _cells(archive, name):
        shown = "".join(text for line in cell.iterfind("{*}p") for text in line.itertext())
        read = rows[row][column] if column < len(rows.get(row, ())) else ""
        kind = cell.get(f"{_OFFICE}value-type")
        if cell.get(f"{_CALC}value-type") == "error":
            put(rows, row, column, shown)
        elif kind is None and not shown and (formula := cell.get(f"{_TABLE}formula")):
            put(rows, row, column, typed(formula.removeprefix("of:"), None))
        elif isinstance(read, Typed) and kind == "percentage":
            put(rows, row, column, formatted(read, "0.00%"))
        elif isinstance(read, Typed) and shown.startswith("0") and shown.lstrip("0") == read:
            put(rows, row, column, formatted(read, "0" * len(shown)))
        height, width = _number(cell, "rows-spanned"), _number(cell, "columns-spanned")
        if height * width > 1:
            merged.append(((row, column), (row + height - 1, column + width - 1)))
    return merged


def _cells(archive: ZipFile, name: str) -> Iterator[tuple[int, int, Any]]:
    """The row and column from 0 of each cell that holds something. Equal neighbours are saved as one."""
    is_chosen, row, seen = False, 0, 0
    with archive.open("content.xml") as file:
        for event, element in ElementTree.iterparse(file, ("start", "end")):
            if element.tag == f"{_TABLE}table":
                is_chosen = event == "start" and element.get(f"{_TABLE}name") == name
            if event == "start" or element.tag != f"{_TABLE}table-row":
                continue
            column, height = 0, _number(element, "rows-repeated") * is_chosen
            for cell in element if is_chosen else ():
                width = _number(cell, "columns-repeated")
                if len(cell) or cell.get(f"{_TABLE}formula"):
                    check_size(cells=(seen := seen + height * width))
                    columns = range(column, min(column + width, MOST_COLUMNS))
                    yield from ((at, place, cell) for at in range(row, row + height) for place in columns)
                column += width
            row += height
            element.clear()


def _number(element: Any, of: str) -> int:
    return int(element.get(f"{_TABLE}number-{of}", 1))
