"""Writing a table that is safe to open in a spreadsheet. The file appears whole or not at all."""

import contextlib
import csv
import io
import os
import re
import secrets
import shutil
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from pathlib import Path
from typing import IO, Any

from callboard.base.errors import CallboardError
from callboard.base.values import as_text, clip, dumps
from callboard.tables.table import ABSENT, EXACT_DIGITS, Typed, folded

_FORMATS = (".csv", ".tsv", ".jsonl", ".xlsx")
_FORMULA = re.compile(r"[\t\r]|\s*[=+\-@＝＋－＠]")
_NUMBER = re.compile(r"\s*[+-]?[\d.,]*([eE][+-]?\d+)?%?\s*")
_LONGEST_CELL = 32_767
_NOT_IN_XML = re.compile("[\x00-\x08\x0b-\x1f\ud800-\udfff\ufffe\uffff]")


def check_writable(path: Path) -> None:
    """Find out before the work what would go wrong after it."""
    if path.suffix.lower() not in _FORMATS:
        raise CallboardError(f"Cannot tell the format of {path}. End its name with {', '.join(_FORMATS)}.")
    with _explained(path), _draft(path.resolve()):
        if path.exists():
            path.open("r+b").close()


def write_table(path: Path, columns: Sequence[str], rows: Iterable[Sequence[Any]]) -> list[str]:
    """Write in the format that the name ends with, and return notes for the user."""
    suffix = path.suffix.lower()
    with _explained(path), replacing(path.resolve()) as file:
        if suffix == ".xlsx":
            return _write_xlsx(file, columns, rows)
        if suffix == ".jsonl":
            _write_jsonl(file, columns, rows)
        else:
            _write_delimited(file, "\t" if suffix == ".tsv" else ",", chain([columns], rows))
    return []


def unused_name(name: str, columns: Iterable[str]) -> str:
    taken = set(map(folded, columns))
    names = chain([name], (f"{name}_{number}" for number in range(2, len(taken) + 2)))
    return next(each for each in names if folded(each) not in taken)


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    """A crash leaves the old file or the new one, never half of one."""
    with _draft(path) as draft:
        with draft.open("wb") as file:
            if path.exists():
                shutil.copymode(path, draft)
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)


@contextlib.contextmanager
def _draft(path: Path) -> Iterator[Path]:
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".callboard-{secrets.token_hex(8)}.tmp")
    draft.touch(exist_ok=False)
    try:
        yield draft
    finally:
        draft.unlink(missing_ok=True)


@contextlib.contextmanager
def _explained(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        advice = " If another program has it open, close it there." * isinstance(error, PermissionError)
        raise CallboardError(f"Cannot write {path}: {error.strerror or error}.{advice}") from None


def _write_delimited(file: IO[bytes], delimiter: str, rows: Iterable[Sequence[Any]]) -> None:
    # Without the byte-order mark, Excel reads the file in the system's code page.
    text = io.TextIOWrapper(file, "utf-8-sig", "backslashreplace", newline="")
    csv.writer(text, delimiter=delimiter).writerows(map(_inert, row) for row in rows)
    text.detach()


def _inert(value: Any) -> str:
    """Text that a spreadsheet would run as a formula gets an apostrophe in front."""
    text = "" if value is None else as_text(value)
    return f"'{text}" if _FORMULA.match(text) and not _NUMBER.fullmatch(text) else text


def _write_jsonl(file: IO[bytes], columns: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    keys: list[str] = []
    for place, name in enumerate(columns, 1):
        is_free = name and name not in keys
        keys.append(name if is_free else unused_name(name or f"column_{place}", [*columns, *keys]))
    for row in rows:
        fields = {key: cell for key, cell in zip(keys, row, strict=True) if cell is not ABSENT}
        file.write(f"{dumps(fields)}\n".encode())


def _write_xlsx(file: IO[bytes], columns: Sequence[str], rows: Iterable[Sequence[Any]]) -> list[str]:
    import openpyxl  # which is slow
    from openpyxl.cell import WriteOnlyCell

    book = openpyxl.Workbook(write_only=True)
    sheet = book.create_sheet("Results")
    sheet.freeze_panes = "A2"
    cut = 0

    def cell_for(value: Any) -> Any:
        nonlocal cut
        if isinstance(value, Typed) and value.value is not None:
            cell = WriteOnlyCell(sheet, value.value)
            if value.number_format:
                cell.number_format = value.number_format
            return cell
        if isinstance(value, float) or (isinstance(value, int) and abs(value) < 10**EXACT_DIGITS):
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
