"""From a document's Markdown to pieces that each make sense alone."""

import re
from collections.abc import Iterator
from itertools import pairwise, zip_longest

from callboard.base.values import clip

_HEADING = re.compile(r"(#{1,6})\s+(\S.*)")
# Where to cut, best first: paragraphs, lines, sentences, clauses, words.
_BREAKS = [re.compile(f"(?<={end})") for end in ("\n\n", "\n", "[。！？]|(?<=[.!?]) ", "[，；、,;]", " ")]
_TABLE = re.compile(r"^((?=.*\|).+\n(?=.*\|)(?=.*-)[-|: \t]+\n)((?:(?=.*\|).+(?:\n|\Z))+)", re.MULTILINE)
_BAR = re.compile(r"(?<!\\)\|")


def chunks(text: str, size: int) -> Iterator[str]:
    """Pieces of at most `size` characters. Each begins with the headings that it stands under."""
    for headings, body in _sections(text):
        title = clip(" > ".join(headings), size // 4) + "\n" if headings else ""
        pieces = [piece.strip() for piece in cut(body, size - len(title)) if piece.strip()]
        yield from (title + piece for piece in pieces)


def _sections(text: str) -> Iterator[tuple[list[str], str]]:
    trail: dict[int, str] = {}
    lines: list[str] = []
    in_code = False
    for line in [*text.split("\n"), None]:
        in_code ^= line is not None and line.lstrip().startswith(("```", "~~~"))
        heading = None if in_code or line is None else _HEADING.match(line)
        if line is not None and heading is None:
            lines.append(line)
            continue
        level, body = len(heading[1]) if heading else 0, "\n".join(lines)
        titles = list(trail.values())
        if not body.strip() and trail and level <= max(trail):  # a heading with nothing under it is text too
            body = titles.pop()
        yield titles, body
        trail, lines = {depth: title for depth, title in trail.items() if depth < level}, []
        if heading:
            trail[level] = heading[2].strip()


def cut(text: str, size: int) -> list[str]:
    """Pieces of at most `size` characters. Together they are the text, but each names a table's columns."""
    if len(text) <= size:
        return [text]
    parts, end = [], 0
    for table in _TABLE.finditer(text):
        parts += _cut_prose(text[end : table.start()], size)
        parts += [table[0]] if len(table[0]) <= size else _cut_table(table[1], table[2], size)
        end = table.end()
    return _packed([*parts, *_cut_prose(text[end:], size)], size)


def _cut_table(head: str, body: str, size: int) -> Iterator[str]:
    names, rows = _cells(head.partition("\n")[0]), [f"{row}\n" for row in body.split("\n") if row]
    # Under merged names, or none, the first row says which column is which.
    if len(rows) > 1 and any(left == right for left, right in pairwise(names)):
        pairs = zip_longest(names, _cells(rows[0]), fillvalue="")
        names, head = [" ".join(dict.fromkeys(pair)).strip() for pair in pairs], head + rows.pop(0)
    if len(head) + max(map(len, rows)) <= size:
        yield from (head + piece for piece in _packed(rows, size - len(head)))
        return
    for row in rows:  # too wide to stay a table
        pairs = zip_longest(names, _cells(row), fillvalue="")
        fields = [f"{clip(name, size // 4)}: {cell}\n".removeprefix(": ") for name, cell in pairs if cell]
        first, *rest = _cut_prose("".join(fields) + "\n", size - size // 4)
        yield from (first, *(f"{clip(fields[0].strip(), size // 4 - 1)}\n{piece}" for piece in rest))


def _cells(row: str) -> list[str]:
    return [cell.strip() for cell in _BAR.split(row.strip().removeprefix("|").removesuffix("|"))]


def _cut_prose(text: str, size: int, level: int = 0) -> list[str]:
    if len(text) <= size:
        return [text]
    if level == len(_BREAKS):
        return [text[start : start + size] for start in range(0, len(text), size)]
    parts = _BREAKS[level].split(text)
    return _packed([piece for part in parts for piece in _cut_prose(part, size, level + 1)], size)


def _packed(parts: list[str], size: int) -> list[str]:
    pieces = [""]
    for part in parts:
        if len(pieces[-1]) + len(part) > size:
            pieces.append("")
        pieces[-1] += part
    return pieces
