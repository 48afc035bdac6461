"""From a file's bytes to pieces of text that each make sense alone."""

import codecs
import re
from collections.abc import Iterator
from html.parser import HTMLParser

from callboard.core.values import clip

_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",  # it begins like UTF-16's
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}
_DECLARED = re.compile(rb"""<meta[^>]+charset=["']?([\w-]+)""", re.IGNORECASE)
_CONTROLS = re.compile("[\x00-\x08\x0e-\x1a]")
_HEADING = re.compile(r"(#{1,6})\s+(\S.*)")
# Where to cut, best first: paragraphs, lines, sentences, clauses, words.
_BREAKS = [re.compile(f"(?<={end})") for end in ("\n\n", "\n", "[。！？]|(?<=[.!?]) ", "[，；、,;]", " ")]


def decode(data: bytes, charset: str | None = None) -> str:
    """Raises ValueError for what is not text. `charset` is what its sender claims."""
    text = data.decode(_encoding(data, charset), "replace")
    if len(_CONTROLS.findall(text)) > len(text) / 100 + 1:
        raise ValueError("it is not text")
    return _CONTROLS.sub("", text.replace("\r\n", "\n").replace("\r", "\n"))


def _encoding(data: bytes, charset: str | None) -> str:
    for mark, encoding in _MARKS.items():
        if data.startswith(mark):
            return encoding
    if b"\0" in data:
        spaces = {e: len(re.findall("[ \n]", data.decode(e, "replace"))) for e in ("utf-16-le", "utf-16-be")}
        if max(spaces.values()) > len(re.findall(b"[ \n]", data)) / 8:
            return max(spaces, key=spaces.__getitem__)
    declared = _DECLARED.search(data[:2048])
    for encoding in filter(None, ("utf-8", declared and declared[1].decode(), charset, "gb18030")):
        encoding = "gb18030" if encoding.lower() in ("gb2312", "gbk") else encoding  # as browsers do
        try:
            text = data.decode(encoding, "replace")
        except (LookupError, UnicodeError):
            continue
        # A few damaged bytes do not make it another encoding.
        if text.count("\ufffd") <= (len(text) - len(text.encode("ascii", "ignore"))) / 20:
            return encoding
    return "cp1252"


class _Page(HTMLParser):
    _HIDDEN = frozenset({"script", "style", "template", "svg", "nav"})
    _BLOCKS = frozenset({"p", "div", "section", "article", "table", "ul", "ol", "pre", "blockquote", "title"})
    _LINES = frozenset({"br", "li", "tr", "dt", "dd", "hr"})

    def __init__(self) -> None:
        super().__init__()
        self.parts: list[str] = []
        self._hidden = self._verbatim = 0

    def handle_starttag(self, tag: str, attrs: object) -> None:
        self._hidden += tag in self._HIDDEN
        self._verbatim += tag == "pre"
        if re.fullmatch("h[1-6]", tag):
            self.parts.append(f"\n\n{'#' * int(tag[1])} ")
        elif tag in self._BLOCKS or tag in self._LINES:
            self.parts.append("\n" if tag in self._LINES else "\n\n")
        elif tag in ("td", "th"):
            self.parts.append(" | ")

    def handle_endtag(self, tag: str) -> None:
        self._hidden = max(0, self._hidden - (tag in self._HIDDEN))
        self._verbatim = max(0, self._verbatim - (tag == "pre"))
        if tag in self._BLOCKS or re.fullmatch("h[1-6]", tag):
            self.parts.append("\n\n")

    def handle_data(self, data: str) -> None:
        if not self._hidden:
            self.parts.append(data if self._verbatim else re.sub(r"\s+", " ", data))


def from_html(html: str) -> str:
    """The text that a reader sees, with its headings as in Markdown."""
    page = _Page()
    page.feed(html)
    page.close()
    return re.sub(r"\n\s*\n *", "\n\n", "".join(page.parts))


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
