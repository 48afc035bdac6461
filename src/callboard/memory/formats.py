"""From a document's bytes to Markdown. Its kind is told by what it holds, since names are often wrong."""

import io
import re
from dataclasses import dataclass
from zipfile import BadZipFile, ZipFile

from callboard.base.options import require
from callboard.base.text import NotText, decode
from callboard.base.values import clip
from callboard.memory.extraction import MEMORY, extract
from callboard.tables.isolated import Failed, isolated
from callboard.tables.prose import delimited_as_text, workbook_as_text
from callboard.tables.reading import MARKUP, OLD_OFFICE, ZIP
from callboard.tables.table import Unreadable

_HTML = (".html", ".htm")
_DELIMITED = (".csv", ".tsv")
_WORKBOOKS = (".xlsx", ".xlsm", ".xls", ".ods")
_OFFICE = (".docx", ".docm", ".doc", ".pptx", ".pptm", ".ppt")
SUFFIXES = (".txt", ".text", ".md", ".markdown", ".rst", ".pdf", *_HTML, *_DELIMITED, *_WORKBOOKS, *_OFFICE)
_CONTROLS = re.compile("[\x00-\x08\x0e-\x1a]")
_COLOURS = re.compile(r"\x1b\[[\d;]*m")  # of a terminal
_OFFICE_XML = re.compile(r"<\?mso-application|<(\w+:)?(Workbook|wordDocument)\b")
_PDF = re.compile(rb"(\xef\xbb\xbf)?\s*%PDF-")
_MOST_CHARACTERS = 50_000_000


@dataclass(frozen=True)
class Document:
    parts: list[str]  # its pages or slides, or else one text
    has_pages: bool = False
    left_out: str = ""  # what it has besides, and why that was not read
    saved: str = ""  # of a CSV file: its text as it stands


def read_document(
    data: bytes, name: str = "", *, is_html: bool = False, charset: str | None = None, seconds: float = 60
) -> Document:
    """Raises ValueError, saying why, for a file that gives no text. `charset` is what its sender declares."""
    name = name.lower()
    try:
        if _PDF.match(data[:1024]) or (name.endswith(".pdf") and b"%PDF-" in data[:1024]):
            document = _pdf(data, seconds)
        elif data.startswith((ZIP, OLD_OFFICE)):
            document = _office(data, name, seconds)
        else:
            document = _text(data, name, is_html or name.endswith(_HTML), charset, seconds)
    except (Unreadable, NotText) as error:
        raise ValueError(f"it {error}".removesuffix(".")) from None
    except Failed as error:
        raise ValueError(str(error).rpartition("\n")[2] or "extracting its text failed") from None
    if sum(map(len, document.parts)) > _MOST_CHARACTERS:
        raise ValueError(f"it holds more than {_MOST_CHARACTERS:,} characters. Split it")
    return document


def _pdf(data: bytes, seconds: float) -> Document:
    require("toolbox", "pypdf", "cryptography")
    pages = isolated(extract, "PDF", data, memory=MEMORY, seconds=seconds)
    if not any(pages):
        raise ValueError("it is a PDF without text, perhaps a scan. Put it through OCR first")
    pictures = clip(", ".join(str(number) for number, page in enumerate(pages, 1) if page is None), 200)
    left_out = pictures and f"these pages are pictures without text, and need OCR: {pictures}"
    return Document([page or "" for page in pages], True, left_out)


def _office(data: bytes, name: str, seconds: float) -> Document:
    if data.startswith(OLD_OFFICE) and name.endswith(_OFFICE):
        modern = "docx" if ".doc" in name[-5:] else "pptx"
        raise ValueError(f"it is in Office's old format, or has a password. Save it as {modern}, without one")
    try:
        members = ZipFile(io.BytesIO(data)).namelist() if data.startswith(ZIP) else ["xl/"]
    except (BadZipFile, NotImplementedError):
        raise ValueError("it is damaged, perhaps cut short. Save it again") from None
    folders = {member.replace("\\", "/").partition("/")[0].lower() for member in members}
    if "word" in folders or "ppt" in folders:
        kind, library = ("Word", "mammoth") if "word" in folders else ("PowerPoint", "pptx")
        require("toolbox", library)
        pages = isolated(extract, kind, data, memory=MEMORY, seconds=seconds)
        document = Document([_markdown(page or "", seconds) for page in pages], kind == "PowerPoint")
    elif "xl" in folders or b"opendocument.spreadsheet" in data[:200] or name.endswith(_WORKBOOKS):
        text, hidden = workbook_as_text(data)
        document = Document([text], left_out=f"these sheets are hidden: {', '.join(hidden)}" * bool(hidden))
    else:
        raise ValueError("it is an archive, and not a docx, pptx, xlsx or ods file. Unpack or convert it")
    if not any(document.parts):
        raise ValueError("it has no text, perhaps only pictures")
    return document


def _text(data: bytes, name: str, is_html: bool, charset: str | None, seconds: float) -> Document:
    text = _COLOURS.sub("", decode(data, charset, "replace")[0])
    if len(_CONTROLS.findall(text.rstrip("\0"))) > len(text) / 100 + 1:
        raise ValueError("it is not text")
    text = _CONTROLS.sub("", text.replace("\r\n", "\n").replace("\r", "\n"))
    if name.endswith((*_WORKBOOKS, *_OFFICE)) and _OFFICE_XML.search(text[:1000]):
        raise ValueError("it is in Office 2003's XML format. Open it, and save it as xlsx or docx")
    # Many systems export a web page or a TSV file, and name it .xls or .doc.
    if is_html or (name.endswith((*_WORKBOOKS, *_OFFICE)) and MARKUP.match(text)):
        return Document([_markdown(text, seconds)])
    if name.endswith((*_DELIMITED, *_WORKBOOKS)):
        return Document([delimited_as_text(text)], saved=text)
    if name.endswith((*_OFFICE, ".pdf")):
        raise ValueError("it is not the kind of file that its name says. Save it again, or rename it")
    return Document([text])


def _markdown(html: str, seconds: float) -> str:
    from callboard.memory.html import to_markdown  # markdownify is slow to import

    return to_markdown(html, seconds)
