"""Against mocks on loopback, written from the two services' documented formats."""

import json
import time
from urllib.parse import parse_qs, urlsplit

import pytest

from callboard import CallboardError
from callboard.toolbox import paper_search, search, web_search

FEED = '<feed xmlns="http://www.w3.org/2005/Atom"><title>Query</title>{}</feed>'
PAPER = """<entry><id>http://papers.test/abs/1v1</id><published>2024-05-06T17:00:00Z</published>
<title>Agents that
  wait</title><summary> We study &lt;waiting&gt;. </summary><author><name>作者甲</name></author>
<link href="http://papers.test/abs/1v1" rel="alternate"/><link title="pdf" href="http://papers.test/pdf/1v1"/></entry>"""


def asked(site):
    return {name: value for name, (value,) in parse_qs(urlsplit(site.requests[-1][1]).query).items()}


def hasty(site, limit=5):
    return search._paper_search("search_papers", limit, 30, f"{site.url}/query", pause=0.1)


async def test_searching_the_web(site, use):
    results = [{"title": f"咖啡 {n}", "url": f"http://shop.test/{n}", "content": "好\n喝"} for n in range(9)]
    site.put("/searx/search", json.dumps({"results": [{"title": "no address"}, *results]}))
    found = await use(
        web_search(f"{site.url}/searx/", limit=2, language="zh"), "search_web", query="咖啡 & 茶"
    )
    assert found == [
        {"title": f"咖啡 {n}", "url": f"http://shop.test/{n}", "text": "好 喝"} for n in range(2)
    ]
    assert asked(site) == {"q": "咖啡 & 茶", "format": "json", "language": "zh"}


@pytest.mark.parametrize(
    ("status", "body", "message"),
    [
        (403, "", "search.formats"),
        (429, "", "HTTP 429"),
        (200, "<html>", "not SearXNG's"),
        (200, '{"results": [], "unresponsive_engines": [["bing", "timeout"]]}', "engines failed"),
    ],
)
async def test_a_failed_search_is_not_an_empty_one(site, status, body, message):
    site.put("/search", body, status)
    with pytest.raises(CallboardError, match=message) as raised:
        await web_search(site.url.replace("//", "//me:hunter2@"))("coffee")
    assert "hunter2" not in str(raised.value)


async def test_searching_papers(site, use):
    site.put("/query", FEED.format(PAPER))
    papers = hasty(site, limit=3)
    began = time.monotonic()
    assert await use(papers, "search_papers", query='memory in "language agents"?') == [
        {
            "title": "Agents that wait",
            "authors": ["作者甲"],
            "published": "2024-05-06",
            "url": "http://papers.test/abs/1v1",
            "pdf": "http://papers.test/pdf/1v1",
            "abstract": "We study <waiting>.",
        }
    ]
    assert asked(site) == {"search_query": 'all:memory AND all:"language agents"', "max_results": "3"}
    await papers("ti:agents ANDNOT cat:cs.RO")
    assert asked(site)["search_query"] == "ti:agents ANDNOT cat:cs.RO"
    assert time.monotonic() - began >= 0.099  # the pause; load can only lengthen it


async def test_the_public_paper_search_takes_its_options(site, use):
    site.put("/once", FEED.format(PAPER * 2))
    assert (
        len(await use(paper_search(name="papers", url=f"{site.url}/once", limit=1), "papers", query="a")) == 1
    )


async def test_a_failed_paper_search_says_why(site):
    papers = hasty(site)
    error = "<entry><id>http://papers.test/api/errors#x</id><summary>bad syntax</summary></entry>"
    for body, message in ((FEED.format(error), "bad syntax"), ("Rate exceeded.", "not arXiv's")):
        site.put("/query", body)
        with pytest.raises(CallboardError, match=message):
            await papers("agents")
    with pytest.raises(CallboardError, match="empty"):
        await papers(" ")
    with pytest.raises(CallboardError, match="begins with http"):
        web_search("localhost:8080")
