"""What a reader sees of an HTML page, as Markdown, in bounded time."""

import re
import time
from typing import Any

from bs4 import BeautifulSoup, ParserRejectedMarkup
from bs4.element import PreformattedString
from markdownify import ATX, MarkdownConverter

from callboard.base.values import clip

_DEEPEST = 100  # markdownify recurses
_HIDDEN = frozenset({"script", "style", "template", "svg", "nav"})
# Addresses and emphasis would only crowd a passage, and split the words that search looks for.
_PLAIN = ["a", "img", "video", "b", "strong", "i", "em"]
# markdownify would join these to their neighbours, and so make 1020 of 10 and 20.
_BLOCKS = frozenset(
    {"address", "aside", "button", "center", "details", "fieldset", "figure", "footer", "form", "header"}
    | {"legend", "main", "option", "summary", "textarea", "title"}
)
_EXPONENT = frozenset("0123456789+-−")
_LIKE_HEADING = re.compile(r"^(\s*)(?=#+\s)")
# HTML lets these go unclosed, and Python's parser would then put each inside the one before.
_ENDS = {
    "p": {"p"},
    "option": {"option"},
    "li": {"p", "li"},
    **{name: {"p", "dt", "dd"} for name in ("dt", "dd")},
    **{name: {"p", "td", "th"} for name in ("td", "th")},
    "tr": {"p", "td", "th", "tr"},
    **{name: {"p", "td", "th", "tr", "thead", "tbody"} for name in ("tbody", "tfoot")},
}
_NUMBERS = {name: re.compile(f"[0-9]{{1,{n}}}") for name, n in (("start", 9), ("colspan", 2), ("rowspan", 4))}
_MOST_COPIES = 200_000  # of merged cells
_LONGEST_COPY = 200  # a table that only lays a page out may hold all of it in one cell


def to_markdown(html: str, seconds: float) -> str:
    """Raises ValueError, saying why, for a page that gives no text."""
    deadline = _Deadline(seconds)
    try:
        page = _Page(html, deadline)
    except ParserRejectedMarkup:
        raise ValueError("its HTML is damaged") from None
    _unmerge(page)
    return str(_Converter(deadline).convert_soup(page)).strip()


def _unmerge(page: BeautifulSoup) -> None:
    """Markdown has no merged cells, so each place that one covers gets its text."""
    copies = 0
    for table in page.find_all("table"):
        parts = [table, *table.find_all(("thead", "tbody", "tfoot"), recursive=False)]
        covered: dict[int, tuple[int, str]] = {}  # by column: for how many more rows, and with what
        for row in (row for part in parts for row in part.find_all("tr", recursive=False)):
            column = 0
            for cell in [*row.find_all(("td", "th"), recursive=False), None]:
                while covered.get(column, (0, ""))[0]:
                    left, text = covered[column]
                    covered[column], copy = (left - 1, text), page.new_tag("td", string=text)
                    row.append(copy) if cell is None else cell.insert_before(copy)
                    column, copies = column + 1, copies + 1
                if copies > _MOST_COPIES:
                    raise ValueError(f"its merged cells cover more than {_MOST_COPIES:,} others")
                if cell is not None:
                    height, width = (int(str(cell.attrs.pop(key, 1))) or 1 for key in ("rowspan", "colspan"))
                    if height * width > 1:
                        text = clip(cell.get_text(" ", strip=True), _LONGEST_COPY)
                        covered |= {column + n: (height - (n == 0), text) for n in range(width)}
                    column += 1


class _Deadline:
    """Both libraries take quadratic time on some pages, so each of their steps looks at the clock."""

    def __init__(self, seconds: float) -> None:
        self._seconds, self._end = seconds, time.monotonic() + seconds

    def check(self) -> None:
        if time.monotonic() > self._end:
            raise ValueError(f"extracting its text took more than {self._seconds:.3g} s")


class _Page(BeautifulSoup):
    def __init__(self, html: str, deadline: _Deadline) -> None:
        self._deadline = deadline
        # The tag stops warnings that the text looks like XML, or like a file's name.
        super().__init__(f"<html>{html}", "html.parser")

    def handle_starttag(
        self, name: str, namespace: Any, nsprefix: Any, attrs: Any, *more: Any, **named: Any
    ) -> Any:
        self.endData()
        while len(self.tagStack) > _DEEPEST or self.tagStack[-1].name in _ENDS.get(name, ()):
            self.popTag()
        kept = {key: attrs[key] for key, number in _NUMBERS.items() if number.fullmatch(attrs.get(key, ""))}
        return super().handle_starttag(name, namespace, nsprefix, kept, *more, **named)

    def endData(self, containerClass: Any = None) -> None:
        self._deadline.check()
        super().endData(containerClass)

    def handle_data(self, data: str) -> None:
        self._deadline.check()
        super().handle_data(data)


class _Converter(MarkdownConverter):
    def __init__(self, deadline: _Deadline) -> None:
        super().__init__(
            heading_style=ATX,
            bullets="-",
            strip=_PLAIN,
            escape_asterisks=False,
            escape_underscores=False,
            table_infer_header=True,
            wrap=True,  # with no width, this only joins the lines of the source
            wrap_width=None,
        )
        self._deadline = deadline

    def process_element(self, node: Any, parent_tags: Any = None) -> str:
        if node.name in _HIDDEN or isinstance(node, PreformattedString):  # such as <?xml ...?>
            return ""
        text: str = super().process_element(node, parent_tags)  # type: ignore[misc]
        self._deadline.check()
        inside = set(parent_tags or ())
        if node.name is None and inside & {"td", "th"}:
            return text.replace("|", "\\|")
        if node.name is None and "_noformat" not in inside:
            return _LIKE_HEADING.sub(r"\1\\", text)
        if node.name == "sup" and text[:1] in _EXPONENT:
            return f"^{text}"  # or else ten cubed would be 103
        if node.name in _BLOCKS:
            return f" {text} " if "_inline" in inside else f"\n\n{text}\n\n"
        return text
