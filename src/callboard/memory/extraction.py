"""The text of PDF, Word and PowerPoint files, to be extracted in an `isolated` process."""

import contextlib
import io
import logging
import re
import sys
import unicodedata
from collections.abc import Iterator
from html import escape
from typing import Any
from xml.etree import ElementTree
from zipfile import ZipFile

MEMORY = 2 << 30
_TITLES = "p[style-name='Title'] => h1:fresh"
# Mammoth drops what these tags hold: a field's value, as in a mail merge, and text that has a phonetic guide.
_SKIPPED = re.compile(rb"<w:(rt|rubyPr)>.*?</w:\1>|</?w:(fldSimple|ruby|rubyBase)\b[^>]*>", re.DOTALL)
_EQUATION = re.compile(rb"<m:(oMathPara|oMath)\b(?: [^>]*[^/>])?>.*?</m:\1>", re.DOTALL)
_NAMED = b"<w:r><w:t>[equation]</w:t></w:r>"


def extract(kind: str, data: bytes) -> list[str | None]:
    """The pages of a "PDF" as text, with None for a picture; or a "Word" or "PowerPoint" file's as HTML."""
    logging.disable()
    read = {"PDF": _pdf, "Word": _word, "PowerPoint": _slides}[kind]
    try:
        return list(read(io.BytesIO(data)))
    except MemoryError:
        sys.exit(f"extracting its text took more than {MEMORY >> 30} GB")
    except Exception as error:
        sys.exit(f"it is a damaged {kind} file ({ascii(error)[:200]})")


def _pdf(file: io.BytesIO) -> Iterator[str | None]:
    import pypdf

    try:
        for page in pypdf.PdfReader(file).pages:
            text = _plain("\n".join([page.extract_text(), *dict.fromkeys(_filled_in(page))]))
            yield text or (None if page.images else "")
    except pypdf.errors.FileNotDecryptedError:
        sys.exit("it is a PDF that needs a password")


def _filled_in(page: Any) -> Iterator[str]:
    """What was typed into a form is no part of the page's own text."""
    with contextlib.suppress(AttributeError, TypeError):  # annotations are often malformed
        for annotation in page.annotations or ():
            field = annotation.get_object()
            name, value = field.get_inherited("/TU") or field.get_inherited("/T"), field.get_inherited("/V")
            if field.get("/Subtype") == "/Widget" and isinstance(value, str) and value:
                yield f"{name or ''}: {value.removeprefix('/')}"


def _plain(text: str) -> str:
    """Typesetters write "fi" as one ligature, and some Chinese characters as radicals that look the same."""
    return "".join(
        unicodedata.normalize("NFKC", c) if "\ufb00" <= c <= "\ufb06" or "\u2e80" <= c <= "\u2fdf" else c
        for c in text.replace("\0", "").encode(errors="replace").decode().strip()
    )


def _word(file: io.BytesIO) -> Iterator[str]:
    import mammoth

    margins: list[str] = []  # mammoth reads no headers or footers
    with ZipFile(file) as given, ZipFile(plainer := io.BytesIO(), "w") as made:
        for name in (name for name in given.namelist() if name.endswith((".xml", ".rels"))):
            made.writestr(name, xml := _SKIPPED.sub(b"", _EQUATION.sub(_NAMED, given.read(name))))
            if re.fullmatch(r"word/(header|footer)\d*\.xml", name):
                paragraphs = ElementTree.fromstring(xml).iterfind(".//{*}p")
                margins += ("".join(t.text or "" for t in p.iterfind(".//{*}t")) for p in paragraphs)
    lines = dict.fromkeys(line for line in margins if any(map(str.isalpha, line)))  # and no page number
    body = mammoth.convert_to_html(plainer, style_map=_TITLES, convert_image=lambda _: []).value
    yield _paragraphs("\n".join(lines)) + body


def _slides(file: io.BytesIO) -> Iterator[str]:
    import pptx

    for slide in pptx.Presentation(file).slides:
        title = slide.shapes.title
        parts = [] if title is None else [f"<h1>{escape(title.text)}</h1>"]
        parts += _shapes(shape for shape in slide.shapes if shape != title)
        if slide.has_notes_slide and (notes := slide.notes_slide.notes_text_frame):
            parts.append(_paragraphs(notes.text))
        yield "".join(parts).replace("\v", " ")


def _shapes(shapes: Any) -> Iterator[str]:
    for shape in shapes:
        if hasattr(shape, "shapes"):  # a group
            yield from _shapes(shape.shapes)
        elif shape.has_text_frame:
            yield _paragraphs(shape.text_frame.text)
        elif getattr(shape, "has_table", False):
            yield _table(
                [(cell.text, cell.span_height, cell.span_width) for cell in row.cells if not cell.is_spanned]
                for row in shape.table.rows
            )
        elif getattr(shape, "has_chart", False):
            with contextlib.suppress(NotImplementedError, ValueError):  # python-pptx lacks some kinds
                yield from _chart(shape.chart)


def _chart(chart: Any) -> Iterator[str]:
    if chart.has_title:
        yield _paragraphs(chart.chart_title.text_frame.text)
    for plot in chart.plots:
        columns = [["", *plot.categories], *([series.name, *series.values] for series in plot.series)]
        yield _table([(value, 1, 1) for value in row] for row in zip(*columns, strict=False))


def _paragraphs(text: str) -> str:
    return "".join(f"<p>{escape(line)}</p>" for line in text.split("\n"))


def _table(rows: Any) -> str:
    def cell(value: Any, height: int, width: int) -> str:
        text = f"{value:.15g}" if isinstance(value, float) else value or ""
        return f"<td rowspan={height} colspan={width}>{escape(text)}</td>"

    return f"<table>{''.join('<tr>' + ''.join(cell(*each) for each in row) for row in rows)}</table>"
