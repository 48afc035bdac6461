"""From SQLite to PostgreSQL."""

import asyncio
import contextlib
import sqlite3

import psycopg
import pytest

from callboard import CallboardError, Runner, node
from callboard.journal.records import Answer
from callboard.memory.index import Index, new_passage
from callboard.people import Assign, Default
from callboard.stores import open_store
from callboard.stores.copying import Copied, copy_store
from callboard.stores.postgres_schema import TABLES
from callboard.stores.shelves import Shelf
from tests.cli.conftest import cli  # noqa: F401
from tests.helpers import lines
from tests.stores.test_conformance_removal import left, put

ALICE, FOLDER = Shelf("app", "user", "alice"), Shelf("app", "folder", "docs")


@pytest.fixture
def source(tmp_path):
    return str(tmp_path / "旧.db")


async def filled(location, *run_ids, **options):
    opened = open_store(location)
    for run_id in run_ids:
        await put(opened, run_id, run_id, **options)
    await opened.close()
    return opened


async def everything(opened, *sessions):
    found = [await Index(opened, shelf, None).search("退款", 5) for shelf in (ALICE, FOLDER)]
    nearest = await opened.passages(ALICE, await opened.nearest(ALICE, "e", [1.0], 5))
    found += [list(nearest.values()), await opened.sources(FOLDER), await opened.case_counts("app")]
    for session in sessions:
        found += [await opened.conversation("app", session), await opened.state("app", session)]
        found += [await opened.inbox(session=session), await opened.artifact("app", session, "f")]
        for run in await opened.runs(session=session, limit=9):
            found += [run, await opened.entries(run.id), await opened.mail(run.id)]
            found += [await opened.answers(run.id), await opened.keyed("app", f"key {run.id}")]
    return found


async def test_everything_arrives_beside_what_the_target_has(source, store):
    old, new = open_store(source), await filled(store, "theirs", user="bob", position=1)
    await put(old, "z", "s\0\t会话\\", user="alice", position=1, at=0.1 + 0.2)
    await put(old, "a", "s\0\t会话\\", status="waiting", position=2, state="新", state_since=2.0)
    await put(old, "m", "t", status="waiting", state="新", state_since=2.0)
    await old.answer("req m", Answer("好", 3.0, "李"))
    await old.cancel("a")
    await old.add_passages(ALICE, [new_passage("zh", "想要退款", 1.5)])
    await old.add_vectors(ALICE, "e", {max(await old.unembedded(ALICE, "e")): [1.0]})
    await old.replace_source(FOLDER, "a.md", "1", [new_passage("p", "退款政策", 1.5, "a.md")])
    before, theirs = await everything(old, "s\0\t会话\\", "t"), (await everything(new, "theirs"))[5:]
    assert all(before[:7])
    await old.close()
    assert copy_store(source, store) == Copied(runs=3, unfinished=2, memories=4, artifacts=3)
    assert await everything(new, "s\0\t会话\\", "t") == await everything(old, "s\0\t会话\\", "t") == before
    assert (await everything(new, "theirs"))[5:] == theirs
    await put(new, "later", "t", user="alice")
    assert [run.id for run in await new.runs(limit=9)] == ["later", "m", "a", "z", "theirs"]


async def test_no_table_is_unknown_to_the_copy(source):
    await filled(source, "r")
    with contextlib.closing(sqlite3.connect(source)) as db:
        names = {name for (name,) in db.execute("SELECT name FROM sqlite_master WHERE type = 'table'")}
    assert {name for name in names if not name.startswith(("terms_", "sqlite_"))} == set(TABLES)


async def test_a_timer_that_was_set_before_the_copy_fires_after_it(source, store):
    @node
    async def patient(ctx):
        file = await ctx.save_artifact("note.txt", "你好")
        said = await ctx.ask("Name?", assign=Assign(deadline="4h", then=Default("nobody")))
        return f"{(await ctx.read_artifact(file)).decode()} {said}"

    async with Runner(patient, store=source, clock=lambda: 1000.0) as runner:
        waiting = await runner.run(key="k")
    copy_store(source, store)
    assert await Runner(patient, store=store, clock=lambda: 2000.0).run_due() == []
    later = Runner(patient, store=store, clock=lambda: 1000.0 + 4 * 3600)
    assert [(r.run_id, r.output) for r in await later.run_due()] == [(waiting.run_id, "你好 nobody")]
    assert (await later.run(key="k")).run_id == waiting.run_id


def test_a_run_that_waits_for_approval_finishes_after_the_command(cli, source, store, postgres):  # noqa: F811
    waiting = cli("run", "app.py", "-m", "refund", "--store", source, "--json").json
    copied = cli("copy", source, store)
    assert "1 run (1 unfinished)" in copied.out and postgres.note("password") not in copied.out
    assert "已退款 9" in cli("answer", "app.py", waiting["requests"][0]["id"], "true", "--store", store).out
    twice = cli("answer", "app.py", waiting["requests"][0]["id"], "true", "--store", source)
    assert twice.code != 0 and "was copied to PostgreSQL" in twice.err
    assert lines(cli.folder / "paid") == ["9"]
    again = cli("copy", source, store)
    assert again.code == 2 and "copied before" in again.err


async def test_a_source_that_is_open_elsewhere_is_refused(source, store):
    old = await filled(source, "r")
    await old.run("r")
    with pytest.raises(CallboardError, match="in use"):
        await asyncio.to_thread(copy_store, source, store)
    await old.close()
    assert copy_store(source, store).runs == 1


@pytest.mark.parametrize(
    ("run_id", "session", "user", "says"),
    [("r", "x", None, "run 'r'"), ("x", "r", None, "session 'r'"), ("x", "x", "alice", "user 'alice'")],
)
async def test_a_clash_is_named_and_nothing_is_copied(source, store, run_id, session, user, says):
    await filled(source, "fine", "r", user="alice")
    new = open_store(store)
    await put(new, run_id, session, user=user)
    with pytest.raises(CallboardError, match=says):
        copy_store(source, store)
    assert await left(new) == [run_id]


async def test_the_targets_own_index_of_a_folder_is_kept(source, store):
    old, new = open_store(source), open_store(store)
    for opened, text in [(old, "old"), (new, "new")]:
        await opened.replace_source(FOLDER, "a.md", text, [new_passage(text, text, 1.5, "a.md")])
        await opened.add_vectors(FOLDER, "e", {1: [1.0]})
        await opened.close()
    copy_store(source, store)
    assert [passage.text for passage in await Index(new, FOLDER, None).newest(9)] == ["new"]


async def test_a_copy_that_fails_near_its_end_leaves_nothing(source, store):
    await filled(source, "r")
    new = await filled(store, "theirs")
    with psycopg.connect(store) as db:
        db.execute("ALTER TABLE callboard.terms ADD CHECK (FALSE) NOT VALID")
    with pytest.raises(CallboardError, match="Nothing was copied"):
        copy_store(source, store)
    assert await left(new) == ["theirs"]


def test_a_wrong_source_is_explained(tmp_path, store):
    (tmp_path / "text").write_text("not a database" * 99, encoding="utf-8")
    with contextlib.closing(sqlite3.connect(tmp_path / "other")) as db:
        db.execute("CREATE TABLE t (a)")
    for name, says in {"none": "no store", "text": "cannot be read", "other": "not a Callboard"}.items():
        with pytest.raises(CallboardError, match=says):
            copy_store(str(tmp_path / name), store)
    with pytest.raises(CallboardError, match="source must be"):
        copy_store(store, str(tmp_path / "new.db"))
