"""Any document as numbered pages of text, so that a model reads only as much as it needs."""

import hashlib
import re
from functools import partial
from typing import Any

from callboard.base.errors import CallboardError
from callboard.base.options import check_count, require
from callboard.base.threads import in_thread
from callboard.core import artifacts
from callboard.core.context import Context
from callboard.memory.chunks import cut, text_of
from callboard.memory.pdf import pdf_pages
from callboard.tools.tool import Tool

PAGE_SIZE = 4000
_PDFS_KEPT = 8
_pdfs: dict[bytes, list[str]] = {}  # by content, so that turning a page does not parse the file again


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
) -> list[str]:
    """A PDF keeps its own pages, so that a citation can be looked up. Other text is cut to `size`."""
    try:
        if re.match(rb"(\xef\xbb\xbf)?\s*%PDF-", data[:1024]):
            return _pdf(data, seconds)
        return cut(text_of(data, is_html=is_html, charset=charset, seconds=seconds), size)
    except ValueError as error:
        raise CallboardError(f"{source} cannot be read: {error}.") from None


def _pdf(data: bytes, seconds: float) -> list[str]:
    require("toolbox", "pypdf")
    key = hashlib.sha256(data).digest()
    pages = _pdfs[key] = _pdfs.pop(key, []) or pdf_pages(data, seconds)
    for old in list(_pdfs)[:-_PDFS_KEPT]:
        _pdfs.pop(old, [])
    return pages


def page_of(source: str, pages: list[str], number: int) -> dict[str, Any]:
    if not 1 <= number <= len(pages):
        raise CallboardError(f"{source} has no page {number}. Its pages go from 1 to {len(pages)}.")
    return {"source": source, "page": number, "pages": len(pages), "text": pages[number - 1]}


def artifact_reader(*, name: str = "read_artifact", page_size: int = PAGE_SIZE) -> Tool:
    """A tool that reads a text, HTML or PDF artifact of the session, one page a call."""
    check_page_size(page_size)

    async def read_artifact(id: str, ctx: Context, page: int = 1) -> dict[str, Any]:
        """Read one page of a stored file (an artifact), given its id."""
        artifact, data = await artifacts.find(ctx._execution.store, ctx._execution.run, id)
        is_html = artifact.media_type.startswith("text/html")
        pages = await in_thread(partial(pages_of, artifact.name, data, page_size, is_html=is_html))
        return page_of(artifact.name, pages, page)

    return Tool(read_artifact, name=name, repeatable=True)
