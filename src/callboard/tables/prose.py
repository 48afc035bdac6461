"""A table file as Markdown, for a reader who does not know its columns."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from callboard.tables.reading import DELIMITERS, delimited_lines, unwrapped
from callboard.tables.table import EXACT_DIGITS, SEARCHED_ROWS, Line, Typed, check_size, filled, top_of

_LITERAL = re.compile(r'"[^"]*"|\\.')  # text in a number format, where a % does not multiply
_FIGURE = re.compile(r"\W{0,2}\d[\d\W]*")


def delimited_as_text(text: str) -> str:
    text = unwrapped(text)

    def regularity(delimiter: str) -> tuple[int, int]:
        widths = Counter(len(cells) for _, cells in top_of(delimited_lines(text, delimiter)))
        return max(((rows, width) for width, rows in widths.items() if width > 1), default=(0, 0))

    delimiter = max(DELIMITERS, key=regularity)
    lines = list(filter(filled, delimited_lines(text, delimiter)))
    if 2 * regularity(delimiter)[0] <= min(len(lines), SEARCHED_ROWS) / 2:  # a list, whose commas are text
        return text
    return "\n".join(_markdown(lines)).strip()


def workbook_as_text(data: bytes) -> tuple[str, list[str]]:
    """Each sheet under its name, and the names of those that are hidden and so left out."""
    from callboard.tables.workbook import Workbook, explained  # few programs need its imports

    with explained():
        book = Workbook(data)
        used = {name: sheet["is_visible"] for name, sheet in book.sheets.items() if sheet["rows"]}
        shown = (name for name in used if used[name])
        text = "\n\n".join("\n".join([f"# {name}", *_markdown(book.lines(name))]) for name in shown)
    return text.strip(), [name for name in used if not used[name]]


def _markdown(lines: Iterable[Line]) -> Iterator[str]:
    for block in _blocks(lines):
        width = max(len(set(filter(None, cells))) for cells in block[:SEARCHED_ROWS])
        start = next(i for i, cells in enumerate(block) if 2 * len(set(filter(None, cells))) > width)
        if start and any(_is_figure(cell) for cell in block[start]):  # a header with gaps, or merged names
            start -= len(set(filter(None, block[start - 1]))) > 1
        while start and _groups_columns(block[start - 1]):
            start -= 1
        for cells in block[: start if width > 1 else None]:  # titles
            title = " ".join(filter(None, dict.fromkeys(cells)))
            yield f"\\{title}" if title.startswith("#") else title  # it is no heading
        if width > 1:
            used = sorted({place for cells in block[start:] for place, cell in enumerate(cells) if cell})
            check_size(columns=len(used), cells=len(used) * len(block))
            rows = [[cells[at] if at < len(cells) else "" for at in used] for cells in block[start:]]
            rows.insert(1, ["---"] * len(used))
            yield from ("", *(f"| {' | '.join(row)} |" for row in rows), "")


def _blocks(lines: Iterable[Line]) -> Iterator[list[list[str]]]:
    """Another table begins where, after an empty row, figures give way to words."""
    block: list[list[str]] = []
    last = 0
    for number, cells in filter(filled, lines):
        row = [_shown(cell) for cell in cells]
        if block and number > last + 1 and any(map(_is_figure, block[-1])) and not any(map(_is_figure, row)):
            yield block
            block = []
        block.append(row)
        last = number
    if block:
        yield block


def _groups_columns(cells: Sequence[str]) -> bool:
    """The upper row of a header in two: several names, of which some are merged."""
    names = list(filter(None, cells))
    return 1 < len(set(names)) < len(names)


def _is_figure(cell: str) -> bool:
    return _FIGURE.fullmatch(cell) is not None


def _shown(cell: str) -> str:
    if isinstance(cell, Typed) and type(cell.value) in (int, float):
        shown = re.sub(r"_.", "", cell.number_format)  # room for a sign is not the sign
        if "%" in shown:
            scale = 100 if "%" in _LITERAL.sub("", shown) else 1
            return f"{cell.value * scale:.{EXACT_DIGITS - 2}g}%"
    return " ".join(cell.split()).replace("|", "\\|")
