"""The values in a workbook's sheets, read by python-calamine in a process of its own.

It lays each sheet out as a full grid, with a copy of a shared text in each cell, so a small file can ask for
gigabytes. Where an allocation fails it aborts, which must not take the application along.
"""

import contextlib
import io
import pickle
import subprocess
import sys
from typing import Any, TypedDict

Place = tuple[int, int]  # a row and a column, from 0


class Sheet(TypedDict):
    is_visible: bool
    rows: dict[int, list[Any]]  # those that have a value
    merged: list[tuple[Place, Place]]


class Failed(Exception):
    """With the last words of the process."""


def sheets_of(data: bytes, chosen: str | None, memory: int) -> dict[str, Sheet | None]:
    """Each sheet by its name. If one is chosen, the others are not read."""
    done = subprocess.run(
        [sys.executable, "-P", __file__], input=pickle.dumps((data, chosen, memory)), capture_output=True
    )
    if done.returncode:
        raise Failed(done.stderr.decode(errors="replace").strip())
    sheets: dict[str, Sheet | None] = pickle.loads(done.stdout)
    return sheets


def _read(data: bytes, chosen: str | None) -> dict[str, Sheet | None]:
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


def _main() -> None:
    data, chosen, memory = pickle.load(sys.stdin.buffer)
    with contextlib.suppress(ImportError, ValueError, OSError):  # not every system has these limits
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        resource.setrlimit(resource.RLIMIT_AS, (memory, memory))
    try:
        pickle.dump(_read(data, chosen), sys.stdout.buffer)
    except BaseException as error:  # a panic in Rust is no Exception
        sys.exit(f"{type(error).__name__}: {error}")


if __name__ == "__main__":
    _main()
