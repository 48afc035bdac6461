"""The text of PDF, Word and PowerPoint files.

It is extracted in a process of its own, since a small file can take hours or gigabytes to parse.
"""

import contextlib
import io
import json
import logging
import subprocess
import sys
import unicodedata
from collections.abc import Iterator
from html import escape
from typing import Any

_MEMORY = 2 << 30
_TITLES = "p[style-name='Title'] => h1:fresh"


def extract(kind: str, data: bytes, seconds: float) -> list[str | None]:
    """The pages of a "PDF" as text, with None for a picture; or a "Word" or "PowerPoint" file's as HTML.

    Raises ValueError, saying why, for a file that cannot be read.
    """
    command = [sys.executable, "-P", __file__, kind, str(seconds)]
    try:
        done = subprocess.run(command, input=data, capture_output=True, timeout=seconds)
    except subprocess.TimeoutExpired:
        raise ValueError(f"extracting its text took more than {seconds:.3g} s") from None
    if done.returncode:
        why = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise ValueError(why or "extracting its text failed")
    pages: list[str | None] = json.loads(done.stdout)
    return pages


def _pdf(file: io.BytesIO) -> Iterator[str | None]:
    import pypdf

    try:
        for page in pypdf.PdfReader(file).pages:
            yield _plain(page.extract_text()) or (None if page.images else "")
    except pypdf.errors.FileNotDecryptedError:
        sys.exit("it is a PDF that needs a password")


def _plain(text: str) -> str:
    """Typesetters write "fi" as one ligature, and some Chinese characters as radicals that look the same."""
    return "".join(
        unicodedata.normalize("NFKC", c) if "\ufb00" <= c <= "\ufb06" or "\u2e80" <= c <= "\u2fdf" else c
        for c in text.replace("\0", "").encode(errors="replace").decode().strip()
    )


def _word(file: io.BytesIO) -> Iterator[str]:
    import mammoth

    yield mammoth.convert_to_html(file, style_map=_TITLES, convert_image=lambda _: []).value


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


def _main(kind: str, seconds: str) -> None:
    with contextlib.suppress(ImportError, ValueError, OSError):  # not every system has these limits
        import resource

        resource.setrlimit(resource.RLIMIT_CPU, (int(float(seconds)) + 2,) * 2)  # should the parent die
        resource.setrlimit(resource.RLIMIT_AS, (_MEMORY, _MEMORY))
    logging.disable()
    read = {"PDF": _pdf, "Word": _word, "PowerPoint": _slides}[kind]
    try:
        json.dump(list(read(io.BytesIO(sys.stdin.buffer.read()))), sys.stdout)
    except MemoryError:
        sys.exit(f"extracting its text took more than {_MEMORY >> 30} GB")
    except Exception as error:
        sys.exit(f"it is a damaged {kind} file ({ascii(error)[:200]})")


if __name__ == "__main__":
    _main(*sys.argv[1:])
