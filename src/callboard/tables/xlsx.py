"""What an xlsx sheet says of its cells and python-calamine does not pass on.

It gives an error, and a formula that was never calculated, as an empty cell. It rounds a long whole number,
and has no number formats, which hold the leading zeros of a postcode.
"""

import posixpath
import re
from collections.abc import Iterator
from typing import Any
from xml.etree import ElementTree
from zipfile import ZipFile

from openpyxl.styles.numbers import BUILTIN_FORMATS
from openpyxl.utils.cell import coordinate_to_tuple

from callboard.tables.table import Typed, formatted, put, typed

_LONG_NUMBER = re.compile(r"-?\d{16,400}")


def restore(archive: ZipFile, sheet: str, rows: dict[int, list[str]]) -> None:
    """Mend the rows of this sheet in place."""
    named = (path for kind, path in _links(archive, "").values() if kind == "officeDocument")
    book = next(named, "xl/workbook.xml")
    if not book.endswith(".xml") or book not in archive.namelist():  # another format in a zip archive
        return
    links = _links(archive, book)
    formats = next((_formats(archive, path) for kind, path in links.values() if kind == "styles"), {})
    entry = next(each for each in _xml(archive, book).iterfind(".//{*}sheet") if each.get("name") == sheet)
    link = next(value for key, value in entry.items() if key.endswith("}id"))
    for row, column, kind, style, value, formula in _cells(archive, links[link][1]):
        cell = rows[row][column] if column < len(rows.get(row, ())) else ""
        if isinstance(cell, Typed):
            whole = typed(value, int(value)) if _LONG_NUMBER.fullmatch(value) else cell
            rows[row][column] = formatted(whole, formats.get(style, ""))
        elif kind == "e":
            put(rows, row, column, value)
        elif kind == "n" and formula is not None and not value:
            put(rows, row, column, typed(f"={formula}", None))


def _cells(archive: ZipFile, path: str) -> Iterator[tuple[int, int, str, str, str, str | None]]:
    """The row and column from 0, type, style, value and formula of each cell that holds something."""
    row = 0
    with archive.open(path) as file:
        for _, element in ElementTree.iterparse(file):
            if not element.tag.endswith("}row"):
                continue
            space = element.tag.removesuffix("row")
            row, column = int(float(element.get("r", row + 1))), 0
            for cell in element:
                row, column = coordinate_to_tuple(at) if (at := cell.get("r")) else (row, column + 1)
                value, formula = cell.findtext(f"{space}v", ""), cell.findtext(f"{space}f")
                if value or formula is not None:
                    yield row - 1, column - 1, cell.get("t", "n"), cell.get("s", "0"), value, formula
            element.clear()


def _formats(archive: ZipFile, path: str) -> dict[str, str]:
    """The number format of each style."""
    if path not in archive.namelist():
        return {}
    styles = _xml(archive, path)
    codes = {str(number): code for number, code in BUILTIN_FORMATS.items() if code != "General"}
    codes |= {each.get("numFmtId"): each.get("formatCode", "") for each in styles.iterfind("*/{*}numFmt")}
    cell_styles = styles.iterfind("{*}cellXfs/{*}xf")
    return {str(number): codes.get(style.get("numFmtId"), "") for number, style in enumerate(cell_styles)}


def _links(archive: ZipFile, part: str) -> dict[str, tuple[str, str]]:
    """The kind and the path of each part that this one refers to, by the reference's id."""
    folder, name = posixpath.split(part)
    if (path := posixpath.join(folder, "_rels", f"{name}.rels")) not in archive.namelist():
        return {}
    return {
        link.get("Id"): (
            posixpath.basename(link.get("Type")),
            posixpath.normpath(posixpath.join(folder, link.get("Target"))).lstrip("/"),
        )
        for link in _xml(archive, path)
    }


def _xml(archive: ZipFile, path: str) -> Any:
    return ElementTree.fromstring(archive.read(path))
