"""Searching the web through SearXNG, and papers through arXiv."""

import asyncio
import json
import re
import threading
import time
from typing import Any
from urllib.parse import urlsplit
from xml.etree import ElementTree

from callboard.base.errors import CallboardError
from callboard.base.options import check_count, check_seconds, check_url
from callboard.base.values import one_line
from callboard.models.connections import transport_for
from callboard.toolbox import download
from callboard.tools.tool import Tool

_MAX_BYTES = 5 << 20
_ATOM = {"": "http://www.w3.org/2005/Atom"}
_ARXIV_SYNTAX = re.compile(r"\b(ti|au|abs|co|jr|cat|rn|all|submittedDate):\S")
_FILLER = frozenset({"a", "an", "and", "for", "in", "not", "of", "on", "or", "the", "to", "with"})
_PAUSE = 3.0  # between requests, which arXiv asks of its clients
_next_request: dict[str, float] = {}
_booking = threading.Lock()


def web_search(
    searxng: str,
    *,
    name: str = "search_web",
    limit: int = 5,
    language: str | None = None,
    timeout: float = 30,
) -> Tool:
    """A tool that searches the web through the SearXNG instance at this address."""
    parts = urlsplit(check_url(searxng, "The SearXNG of web_search"))
    url = parts._replace(path=parts.path.rstrip("/").removesuffix("/search") + "/search").geturl()
    check_count(limit, "the limit of web_search")
    check_seconds(timeout, "The timeout of web_search")

    async def search_web(query: str) -> list[dict[str, str]]:
        """Search the web. Gives the title, address and an excerpt of each result."""
        parameters = {"q": _asked(query), "format": "json", **({"language": language} if language else {})}
        hint = {403: " Add json to search.formats in its settings.yml."}
        body = await _get("SearXNG", url, parameters, timeout, hint)
        try:
            reply = json.loads(body)
            found = [
                {"title": _line(one.get("title")), "url": one["url"], "text": _line(one.get("content"), 500)}
                for one in reply["results"]
                if one.get("url")
            ]
        except (ValueError, KeyError, TypeError, AttributeError):
            raise CallboardError(
                "The reply was not SearXNG's. Check the address given to web_search."
            ) from None
        if not found and (down := reply.get("unresponsive_engines")):
            raise CallboardError(f"SearXNG found nothing, but some of its engines failed: {_line(down, 300)}")
        return found[:limit]

    return Tool(search_web, name=name, repeatable=True)


def paper_search(
    *,
    name: str = "search_papers",
    limit: int = 5,
    timeout: float = 30,
    url: str = "https://export.arxiv.org/api/query",
) -> Tool:
    """A tool that searches arXiv. Its requests keep three seconds apart, within this process."""
    return _paper_search(name, limit, timeout, url, _PAUSE)


def _paper_search(name: str, limit: int, timeout: float, url: str, pause: float) -> Tool:
    check_url(url, "The url of paper_search")
    check_count(limit, "the limit of paper_search")
    check_seconds(timeout, "The timeout of paper_search")

    async def search_papers(query: str) -> list[dict[str, Any]]:
        """Search scientific papers on arXiv, by a few English keywords."""
        parameters = {"search_query": _arxiv_query(_asked(query)), "max_results": str(limit)}
        with _booking:
            turn = max(time.monotonic(), _next_request.get(url, 0))
            _next_request[url] = turn + pause
        await asyncio.sleep(turn - time.monotonic())
        body = await _get("arXiv", url, parameters, timeout, {400: " Try plain keywords."})
        try:
            feed = ElementTree.fromstring(body)
        except ElementTree.ParseError:
            feed = None
        if feed is None or not feed.tag.endswith("}feed"):
            raise CallboardError("The reply was not arXiv's list of papers. Try again later.")
        return [_paper(entry) for entry in feed.findall("entry", _ATOM)[:limit]]

    return Tool(search_papers, name=name, repeatable=True)


def _asked(query: str) -> str:
    if not query.strip():
        raise CallboardError("The query is empty. Give some words to search for.")
    return query.strip()


def _arxiv_query(query: str) -> str:
    """Left as they are, arXiv would match any one of the words."""
    if _ARXIV_SYNTAX.search(query):
        return query
    terms = [term for term in re.findall(r'"[^"]+"|\w[\w.-]*', query) if term.lower() not in _FILLER]
    return " AND ".join(f"all:{term}" for term in terms or [query])


def _paper(entry: ElementTree.Element) -> dict[str, Any]:
    def text(tag: str, length: int = 300) -> str:
        return _line(entry.findtext(tag, "", _ATOM), length)

    if "/api/errors" in text("id"):
        raise CallboardError(f"arXiv refused the query: {text('summary')}")
    authors = [_line(name.text) for name in entry.findall("author/name", _ATOM)]
    pdf = entry.find("link[@title='pdf']", _ATOM)
    return {
        "title": text("title"),
        "authors": authors if len(authors) <= 6 else [*authors[:5], "et al."],
        "published": text("published")[:10],
        "url": text("id"),
        "pdf": None if pdf is None else pdf.get("href"),
        "abstract": text("summary", 1000),
    }


def _line(value: Any, length: int = 300) -> str:
    return one_line(str(value or ""), length)


async def _get(
    who: str, url: str, parameters: dict[str, str], timeout: float, hints: dict[int, str]
) -> bytes:
    """The application chose this address, so it may be private, and may be reached through a proxy."""
    import httpx2

    async with (
        download.attempt(f"Asking {who}", timeout),
        httpx2.AsyncClient(transport=transport_for(url), headers=download.HEADERS, timeout=None) as client,
        client.stream("GET", httpx2.URL(url).copy_merge_params(parameters)) as response,
    ):
        if not response.is_success:
            hint = " Configure the address that it redirects to." if response.is_redirect else ""
            raise CallboardError(
                f"{who} answered with HTTP {response.status_code}.{hints.get(response.status_code, hint)}"
            )
        return await download.body_of(response, _MAX_BYTES, f"The reply of {who}")
