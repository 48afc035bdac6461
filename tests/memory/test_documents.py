import asyncio
import os
import sys
import time

import pytest
from hypothesis import given
from hypothesis import strategies as st

from callboard import Agent, CallboardError
from callboard.memory import Documents
from callboard.memory.chunks import chunks
from callboard.memory.formats import read_document
from callboard.memory.index import locate, new_passage
from callboard.stores.shelves import Shelf
from callboard.testing import ScriptedModel, call
from tests.helpers import calls_then_reports
from tests.memory.test_long_term import Topics

POLICY = "七天之内可以申请退款。\nRefunds take five days.\n"


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "docs" / "子目录").mkdir(parents=True)
    return tmp_path / "docs"


@pytest.fixture
def find(folder, runner_for):
    runner = runner_for(abs)

    async def search(query, **options):
        return [
            (found.source, found.text) for found in await Documents(folder, **options).search(runner, query)
        ]

    return search


def write(path, text, settled=False):
    path.write_text(text, encoding="utf-8")
    if settled:
        os.utime(path, (1e9, 1e9))


async def test_an_agent_searches_the_folder_and_is_told_the_source(folder, runner_for):
    write(folder / "子目录" / "policy.md", f"# 售后\n## 退款\n{POLICY}## 换货\n三十天内可换。")
    model = ScriptedModel(calls_then_reports(call("search_documents", query="怎么申请退款？")))
    agent = Agent("desk", model=model, memory=Documents(folder, limit=1))
    output = (await runner_for(agent).run("hi")).output
    assert output.startswith('[{"source":"子目录/policy.md","text":"售后 > 退款\\n七天之内')
    assert "换" not in output


async def test_two_folders_recall_by_themselves_and_stay_apart(folder, runner_for, find):
    write(folder / "a.txt", "refund by card")
    other = folder.parent / "other"
    other.mkdir()
    write(other / "b.txt", "refund in cash")
    model = ScriptedModel(["ok"])
    both = [Documents(folder, auto_recall=True), Documents(other, name="search_more", auto_recall=True)]
    await runner_for(Agent("desk", model=model, memory=both), app="abs").run("Can I get a refund?")
    assert all(words in model.prompts[0].messages[0].text for words in ("by card", "in cash"))
    assert await find("refund") == [("a.txt", "refund by card")]


@pytest.mark.parametrize("settled", [True, False])
async def test_added_changed_renamed_and_deleted_files_are_followed(folder, find, settled):
    assert await find("apples") == []
    write(folder / "a.txt", "red apples", settled)
    assert await find("apples") == [("a.txt", "red apples")]
    await asyncio.sleep(0.02 * settled)
    write(folder / "a.txt", "tan apples", settled)  # of the same size, and perhaps the same time
    assert await find("apples") == [("a.txt", "tan apples")]
    (folder / "a.txt").rename(folder / "b.txt")
    assert await find("apples") == [("b.txt", "tan apples")]
    (folder / "b.txt").unlink()
    assert await find("apples") == []


@pytest.mark.parametrize(
    "encoding", ["utf-8", "utf-8-sig", "gbk", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]
)
async def test_encodings_are_recognised(folder, find, encoding):
    (folder / "a.txt").write_bytes(POLICY.replace("\n", "\r\n").encode(encoding))
    assert await find("退款") == [("a.txt", POLICY.strip())]


async def test_western_and_declared_text_is_read(folder, find):
    (folder / "a.txt").write_bytes("Un café très chaud à côté.".encode("cp1252"))
    (folder / "b.html").write_bytes('<meta charset="big5"><p>發票說明'.encode("big5"))
    assert await find("cafe") == [("a.txt", "Un café très chaud à côté.")]
    assert await find("發票") == [("b.html", "發票說明")]


@pytest.mark.parametrize("damage", [b"\xe5\xa5", b"\xff"])
async def test_damaged_text_is_read(folder, find, damage):
    (folder / "c.txt").write_bytes((POLICY * 3).encode() + damage)
    assert (await find("退款"))[0][1].startswith(POLICY)


async def test_html_gives_what_a_reader_sees(folder, find):
    page = "<style>p{}</style><script>secret()</script><h1>\n Fees</h1><p>Tom &amp; <b>Co</b></p><p>pay</p>"
    write(folder / "A.HTML", page)
    assert await find("fees") == [("A.HTML", "Fees\nTom & Co\n\npay")]
    assert await find("secret") == []


@pytest.mark.parametrize(
    ("page", "text"),
    [
        ("<?xml version='1.0'?><title>T</title>a\nb_c <a href=x>d*</a><img src=y>", "T\n\na b_c d*"),
        ("<nav>menu</nav><svg><text>x</text></svg><!-- y -->a", "a"),
        ("<table><tr><td>a<td>b<tr><td>1<td colspan=²>2</table>", "| a | b |\n| --- | --- |\n| 1 | 2 |"),
        (
            "<table><tr><td>a<td>b<td>c<tr><td rowspan=2>x|y<td colspan=2>1<tr><td>2<td>3</table>",
            "| a | b | c |\n| --- | --- | --- |\n| x\\|y | 1 | 1 |\n| x\\|y | 2 | 3 |",
        ),
        ("<pre># a\n  b</pre>", "```\n# a\n  b\n```"),
        ("<ul>" + "<li>a" * 2000, "\n".join(["- a"] * 2000)),
        ("<div>" * 5000 + "deep", "deep"),
    ],
    ids=range(7),
)
def test_html_becomes_markdown(page, text):
    assert read_document(page.encode(), is_html=True).parts == [text]


@pytest.mark.parametrize("page", ["<ol>" + "<li>a" * 50_000, "<br>" * 10**5 + "</b>" * 10**5], ids=range(2))
def test_html_that_takes_too_long_is_given_up(page):
    began = time.process_time()
    with pytest.raises(ValueError, match=r"more than 0\.5 s"):
        read_document(page.encode(), is_html=True, seconds=0.5)
    assert time.process_time() - began < 5


async def test_what_an_earlier_release_indexed_is_indexed_again(folder, runner_for):
    write(folder / "a.html", "<ul><li>apples</ul>", settled=True)
    runner, file = runner_for(abs), (folder / "a.html").stat()
    shelf = Shelf(runner.app, "folder", f"800:{folder}")
    version = f"{file.st_size} {file.st_mtime_ns} {file.st_ctime_ns}"
    shelves = locate(runner)[0].store
    await shelves.replace_source(shelf, "a.html", version, [new_passage("old", "apples", 0, "a.html")])
    assert [found.text for found in await Documents(folder).search(runner, "apples")] == ["- apples"]
    assert await shelves.sources(shelf) != {"a.html": version}


@pytest.mark.skipif(sys.platform != "linux", reason="needs links, pipes and names that are not UTF-8")
async def test_nothing_outside_hidden_or_unreadable_is_taken_in(folder, find, caplog):
    outside = folder.parent / "docs-private"
    outside.mkdir()
    (folder / ".git").mkdir()
    for path in (outside / "s.txt", folder / ".git" / "s.txt", folder / ".s.txt", folder / "s.py"):
        write(path, "secret")
    links = {"file.txt": outside / "s.txt", "dir": outside, "via.txt": "dir/s.txt", "loop.txt": "loop.txt"}
    for name, target in {**links, "self": folder, "inside.txt": "real.data"}.items():
        (folder / name).symlink_to(target)
    os.mkfifo(folder / "pipe.txt")
    (folder / "binary.txt").write_bytes(b"secret " + bytes(range(256)) * 9)
    write(folder / "real.data", "public")
    write(folder / "子目录" / os.fsdecode("说明.txt".encode("gbk")), "public")
    assert await find("secret") == []
    assert sorted(await find("public")) == [("inside.txt", "public"), ("子目录/说明.txt", "public")]
    assert "binary.txt is left out" in caplog.text


async def test_a_missing_folder_is_an_error_and_not_an_empty_one(tmp_path, runner_for):
    (tmp_path / "gone").mkdir()
    documents = Documents(tmp_path / "gone")
    (tmp_path / "gone").rmdir()
    with pytest.raises(CallboardError, match="no folder"):
        await documents.search(runner_for(abs), "a")
    with pytest.raises(CallboardError, match="no folder"):
        Documents(tmp_path / "gone")


@pytest.mark.parametrize("unset", ["", None])
def test_an_unset_folder_does_not_mean_the_working_directory(unset):
    with pytest.raises(CallboardError, match="given as a path"):
        Documents(unset)


async def test_only_changed_passages_are_embedded_and_only_once(folder, find):
    embedder = Topics()
    write(folder / "a.md", "# One\nkitten\n# Two\nbicycle")
    found = await asyncio.gather(*(find("pet", embedder=embedder) for _ in range(5)))
    assert found == [[("a.md", "One\nkitten")]] * 5
    write(folder / "a.md", "# One\nkitten\n# Two\ntrain")
    await find("pet", embedder=embedder)
    assert sorted(text for text in embedder.seen if text != "pet") == [
        "One\nkitten",
        "Two\nbicycle",
        "Two\ntrain",
    ]


def test_chunks_end_at_sentences_and_code_has_no_headings():
    assert list(chunks("甲" * 30 + "。" + "乙" * 30 + "。", 50)) == ["甲" * 30 + "。", "乙" * 30 + "。"]
    assert list(chunks("# A\n```\n# b\n```\n# Empty", 50)) == ["A\n```\n# b\n```", "Empty"]


@given(st.text("ab 退。.\n", max_size=400), st.integers(50, 120))
def test_chunks_keep_to_their_size_and_lose_nothing(text, size):
    pieces = list(chunks(f"# Title\n{text}x", size))
    assert all(len(piece) <= size for piece in pieces)
    assert "".join("".join(piece.removeprefix("Title\n") for piece in pieces).split()) == "".join(
        f"{text}x".split()
    )
