"""From a document's bytes to pieces of text that each make sense alone."""

import re
from collections.abc import Iterator

from callboard.base.text import NotText, decode
from callboard.base.values import clip

_CONTROLS = re.compile("[\x00-\x08\x0e-\x1a]")
_HEADING = re.compile(r"(#{1,6})\s+(\S.*)")
# Where to cut, best first: paragraphs, lines, sentences, clauses, words.
_BREAKS = [re.compile(f"(?<={end})") for end in ("\n\n", "\n", "[。！？]|(?<=[.!?]) ", "[，；、,;]", " ")]


def text_of(data: bytes, *, is_html: bool = False, charset: str | None = None, seconds: float = 60) -> str:
    """Raises ValueError, saying why, for a file that gives no text. `charset` is what its sender declares."""
    try:
        text, _ = decode(data, charset, "replace")
    except NotText as error:
        raise ValueError(f"it {error}") from None
    if len(_CONTROLS.findall(text)) > len(text) / 100 + 1:
        raise ValueError("it is not text")
    text = _CONTROLS.sub("", text.replace("\r\n", "\n").replace("\r", "\n"))
    if not is_html:
        return text
    from callboard.memory.html import to_markdown  # markdownify is slow to import

    return to_markdown(text, seconds)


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


def cut(text: str, size: int, level: int = 0) -> list[str]:
    """Pieces of at most `size` characters, which together are the text."""
    if len(text) <= size:
        return [text]
    if level == len(_BREAKS):
        return [text[start : start + size] for start in range(0, len(text), size)]
    pieces = [""]
    for part in _BREAKS[level].split(text):
        for piece in cut(part, size, level + 1):
            if len(pieces[-1]) + len(piece) > size:
                pieces.append("")
            pieces[-1] += piece
    return pieces
