"""The values in a workbook's sheets, read by python-calamine in an `isolated` process.

It lays each sheet out as a full grid, with a copy of a shared text in each cell, so a small file can ask for
gigabytes. Where an allocation fails it aborts, which must not take the application along.
"""

import io
from typing import Any, TypedDict

Place = tuple[int, int]  # a row and a column, from 0


class Sheet(TypedDict):
    is_visible: bool
    rows: dict[int, list[Any]]  # those that have a value
    merged: list[tuple[Place, Place]]


def sheets_of(data: bytes, chosen: str | None) -> dict[str, Sheet | None]:
    """Each sheet by its name. If one is chosen, the others are not read."""
    from python_calamine import SheetTypeEnum, SheetVisibleEnum, load_workbook

    book = load_workbook(io.BytesIO(data))
    sheets: dict[str, Sheet | None] = {}
    for about in (each for each in book.sheets_metadata if each.typ == SheetTypeEnum.WorkSheet):
        sheets[about.name] = None
        if about.name.casefold() == (chosen or about.name).casefold():
            sheet = book.get_sheet_by_name(about.name)
            sheets[about.name] = {
                "is_visible": about.visible == SheetVisibleEnum.Visible,
                "rows": _rows(sheet),
                "merged": sheet.merged_cell_ranges or [],
            }
            del sheet  # its grid, before the next is laid out
    return sheets


def _rows(sheet: Any) -> dict[int, list[Any]]:
    if sheet.start is None:
        return {}
    margin = [""] * sheet.start[1]  # calamine keeps the empty rows above, but not the columns to the left
    return {at: margin + row for at, row in enumerate(sheet.iter_rows()) if row.count("") < len(row)}
