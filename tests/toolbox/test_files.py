import os

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from callboard import Agent, CallboardError, Context, node
from callboard.core.artifacts import describe
from callboard.memory.formats import read_document
from callboard.testing import ScriptedModel, call
from callboard.toolbox import artifact_reader, file_tools, folder_search
from tests.helpers import calls_then_reports
from tests.toolbox.pdfs import pdf


@pytest.fixture
def folder(tmp_path):
    folder = tmp_path / "docs"
    (folder / "市场").mkdir(parents=True)
    (folder / "市场" / "价格.md").write_text("# 价格\n咖啡机售价 1999 元。", encoding="utf-8")
    (folder / ".env").write_text("private", encoding="utf-8")
    (tmp_path / "docs-other").mkdir()
    (tmp_path / "docs-other" / "secret.txt").write_text("private", encoding="utf-8")
    (folder / "link.txt").symlink_to(tmp_path / "docs-other" / "secret.txt")
    (folder / "linked").symlink_to(tmp_path / "docs-other")
    (folder / "dangling.txt").symlink_to(tmp_path / "docs-other" / "new.txt")
    (folder / "loop").symlink_to("loop")
    (folder / "env.txt").symlink_to(".env")
    os.mkfifo(folder / "pipe.txt")
    return folder


async def test_listing_and_reading(folder, use):
    tools = file_tools(folder)
    assert [tool.name for tool in tools] == ["list_files", "read_file"]
    assert await use(tools, "list_files") == {"files": [{"path": "市场/价格.md", "size": 36}]}
    page = await use(tools, "read_file", path="市场\\价格.md")
    assert page == {"source": "市场/价格.md", "page": 1, "pages": 1, "text": "# 价格\n咖啡机售价 1999 元。"}
    assert "咖啡机" in use.result.output
    assert "has no page 2" in await use(tools, "read_file", path="市场/价格.md", page=2)
    assert "There is no file" in await use(tools, "read_file", path="pipe.txt")


async def test_no_path_gets_out(folder, use):
    outside, tools = folder.parent / "docs-other", file_tools(folder, write=True)
    paths = ["../docs-other/secret.txt", str(outside / "secret.txt"), "link.txt", "linked/secret.txt"]
    paths += ["dangling.txt", "loop/../link.txt", "市场/../../docs-other/secret.txt", "a\0b", "C:\\a.txt"]
    for path in paths:
        assert "not inside the folder" in await use(tools, "read_file", path=path), path
        assert "not inside the folder" in await use(tools, "write_file", path=path, text="changed"), path
    assert "not inside the folder" in await use(tools, "list_files", folder="linked")
    for path in (".env", "env.txt", ".git/hooks/pre-commit"):
        assert "hidden" in await use(tools, "write_file", path=path, text="changed")
    assert [file.read_text(encoding="utf-8") for file in outside.iterdir()] == ["private"]


def test_no_mixture_of_parts_reads_what_is_private(folder):
    read = file_tools(folder)[1]
    parts = ["..", ".", "", "市场", "linked", "loop", "link.txt", "docs", "docs-other", "secret.txt", ".env"]

    @settings(max_examples=300)
    @given(st.lists(st.sampled_from(parts), min_size=1, max_size=5), st.sampled_from("/\\"))
    def check(chosen, separator):
        with pytest.raises(CallboardError):
            read(separator.join(chosen), None)

    check()


async def test_writing_waits_for_approval_and_makes_folders(folder, runner_for):
    model = ScriptedModel(calls_then_reports(call("out_write_file", path="报告/a.md", text="结论")))
    tools = file_tools(folder, write=True, approval=lambda path: path.endswith(".md"), prefix="out_")
    runner = runner_for(Agent("writer", model=model, tools=tools))
    waiting = await runner.run("go")
    assert not (folder / "报告").exists()
    await runner.answer(waiting.requests[0].id, True)
    assert [(f.name, f.read_text(encoding="utf-8")) for f in (folder / "报告").iterdir()] == [
        ("a.md", "结论")
    ]


def test_pages_add_up_to_the_file(folder):
    text = "".join(f"第{number}行，一些文字。\n" for number in range(300))
    (folder / os.fsdecode("旧文件.txt".encode("gbk"))).write_bytes(text.replace("\n", "\r\n").encode("gbk"))
    listing, read = file_tools(folder, page_size=500)
    assert listing(None)["files"][0]["path"] == "旧文件.txt"
    pages = [read("旧文件.txt", None, n + 1)["text"] for n in range(read("旧文件.txt", None)["pages"])]
    assert "".join(pages) == text and max(map(len, pages)) <= 500


async def test_a_pdf_is_searched_and_read_by_its_own_pages(folder, use, caplog):
    (folder / "report.pdf").write_bytes(pdf("Overview", "", "杭州⼀⽉的销量 in the ﬁrst quarter"))
    (folder / "broken.pdf").write_bytes(b"%PDF-1.4 and nothing else")
    text = "杭州一月的销量 in the first quarter"
    (found,) = await use(folder_search(folder), "search_documents", query="杭州销量")
    assert found == {"source": "report.pdf", "page": 3, "text": text}
    assert "broken.pdf is left out" in caplog.text
    page = await use(file_tools(folder), "read_file", path="report.pdf", page=3)
    assert (page["pages"], page["text"]) == (3, text)


def test_a_pdf_that_gives_no_text_says_why():
    with pytest.raises(ValueError, match="needs a password"):
        read_document(pdf("text", password="x"))
    with pytest.raises(ValueError, match="OCR"):
        read_document(pdf(""))
    with pytest.raises(ValueError, match=r"more than 0\.5 s"):
        read_document(pdf("slow", repeat=500_000), seconds=0.5)


async def test_the_folder_can_depend_on_the_run(folder, runner_for):
    search = folder_search(lambda ctx: folder.parent / ctx.user)

    @node
    async def find(query: str, ctx: Context) -> list[str]:
        return [passage["source"] for passage in await ctx.call(search, query)]

    runner = runner_for(find)
    assert (await runner.run("private 咖啡", user="docs")).output == ["市场/价格.md"]
    assert (await runner.run("private 咖啡", user="docs-other")).output == ["secret.txt"]
    assert "There is no folder" in (await runner.run("a", user="nobody")).reason


async def test_an_artifact_is_read_in_pages(use):
    page = ("页.html", f"<script>x</script><p>{'甲' * 100}</p><p>乙</p>".encode())
    read = artifact_reader(page_size=102)
    found = await use(read, "read_artifact", attach=[page], id=describe(*page)[0].id, page=2)
    assert found == {"source": "页.html", "page": 2, "pages": 2, "text": "乙"}
    assert "no artifact" in await use(read, "read_artifact", id=describe(*page)[0].id)  # another session's
    image = ("a.png", bytes(range(32)) * 9)
    assert "not text" in await use(read, "read_artifact", attach=[image], id=describe(*image)[0].id)


@pytest.mark.parametrize("factory", [file_tools, folder_search])
@pytest.mark.parametrize("place", ["", "no/such/folder", None])
def test_a_missing_folder_is_refused_at_once(factory, place):
    with pytest.raises(CallboardError, match="folder"):
        factory(place)
