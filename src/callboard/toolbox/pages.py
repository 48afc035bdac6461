"""Any document as numbered pages of text, so that a model reads only as much as it needs."""

import contextlib
import hashlib
import json
import re
from functools import partial
from typing import Any
from urllib.parse import urlsplit

from callboard.base.errors import CallboardError
from callboard.base.options import check_count, is_url
from callboard.base.threads import in_thread
from callboard.base.values import dumps
from callboard.core import artifacts
from callboard.core.context import Context
from callboard.memory.chunks import cut
from callboard.memory.formats import Document, read_document
from callboard.tools.tool import Tool

PAGE_SIZE = 4000
_KEPT = 8
_kept: dict[object, Document] = {}  # by content, so that turning a page does not parse the file again


def check_page_size(size: int) -> int:
    return check_count(size, "the page_size", least=100)


def pages_of(
    source: str,
    data: bytes,
    size: int,
    *,
    is_html: bool = False,
    charset: str | None = None,
    seconds: float = 60,
) -> Document:
    """A PDF or a presentation keeps its own pages, so that a citation can be looked up. Other text is cut."""
    key = hashlib.sha256(data).digest(), source, size, is_html, charset
    if (document := _kept.get(key)) is None:
        name = urlsplit(source).path if is_url(source) else source
        try:
            document = read_document(data, name, is_html=is_html, charset=charset, seconds=seconds)
        except ValueError as error:
            raise CallboardError(f"{source} cannot be read: {error}.") from None
        if not document.has_pages:  # a CSV file that fits one page stays as it is, and so can be written back
            text = document.saved if 0 < len(document.saved) <= size else document.parts[0]
            document = Document(cut(unescaped(text), size), True, document.left_out)
    keep_latest(_kept, key, document)
    return document


def page_of(source: str, document: Document, number: int) -> dict[str, Any]:
    pages = document.parts
    if not 1 <= number <= len(pages):
        raise CallboardError(f"{source} has no page {number}. Its pages go from 1 to {len(pages)}.")
    left_out = {"left_out": document.left_out} if document.left_out else {}
    return {"source": source, "page": number, "pages": len(pages), "text": pages[number - 1], **left_out}


def keep_latest(kept: dict[Any, Any], key: Any, value: Any) -> None:
    kept.pop(key, None)
    kept[key] = value
    for old in list(kept)[:-_KEPT]:
        kept.pop(old, None)


def unescaped(text: str) -> str:
    """Many programs write Chinese in JSON as escape codes, which models read badly and pay more for."""
    if "\\u" in text:
        with contextlib.suppress(ValueError, RecursionError):
            json.loads(text)
            return re.sub(r'"(?:[^"\\]|\\.)*"', lambda found: dumps(json.loads(found[0])), text)
    return text


def artifact_reader(*, name: str = "read_artifact", page_size: int = PAGE_SIZE) -> Tool:
    """A tool that reads a document that is an artifact of the session, one page a call."""
    check_page_size(page_size)

    async def read_artifact(id: str, ctx: Context, page: int = 1) -> dict[str, Any]:
        """Read one page of a stored file (an artifact), given its id."""
        artifact, data = await artifacts.find(ctx._execution.store, ctx._execution.run, id)
        is_html = artifact.media_type.startswith("text/html")
        pages = await in_thread(partial(pages_of, artifact.name, data, page_size, is_html=is_html))
        return page_of(artifact.name, pages, page)

    return Tool(read_artifact, name=name, repeatable=True)
