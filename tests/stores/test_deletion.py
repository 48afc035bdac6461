import asyncio
import contextlib
import sqlite3
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest

from callboard import Agent, CallboardError, Context, tool
from callboard.memory import LongTerm
from callboard.runner import host_of
from callboard.stores.sqlite import SQLiteStore
from callboard.testing import FakeClock, ScriptedModel, call
from tests.cli.conftest import Terminal
from tests.helpers import eventually, results_in

memory = LongTerm()


@tool(approval=True)
def pay(what: str) -> str:
    return f"paid {what}"


async def keep(text: str, ctx: Context) -> str:
    ctx.state["last"] = text
    await memory.of(ctx).remember(text)
    return text


def desk():
    def script(prompt):
        said = prompt.messages[-1].text
        if results_in(prompt):
            return " / ".join(message.text for message in prompt.messages if message.role == "user")
        return call("pay", what=said) if said.startswith("pay") else call("keep", text=said)

    return Agent("desk", model=ScriptedModel(script), tools=[pay, keep])


def on_disk(store):
    return b"".join(path.read_bytes() for path in Path(store).parent.glob(f"{Path(store).name}*"))


async def test_a_deleted_user_leaves_no_trace_in_the_database_or_its_log(runner_for, store):
    runner, bystander = runner_for(desk()), runner_for(desk())
    for turn in range(25):
        padding = "长" * (turn * 60)
        await runner.run(
            f"zyzzyva 饕餮 {turn} {padding}", session=f"zs{turn % 3}zs", user="qlice", key=f"zk{turn}zk"
        )
        await bystander.run(f"aardvark {turn}", session="b", user="bob")
    waiting = await runner.run("pay zyzzyva", session="zs0zs", user="qlice")
    secrets = [text.encode() for text in ("zyzzyva", "饕", "qlice", "zs0zs", "zk3zk", waiting.run_id)]
    assert all(secret in on_disk(store) for secret in secrets)
    removed = await runner.delete_user("qlice")
    assert (removed.sessions, removed.runs, removed.memories) == (3, 26, 25)
    assert [secret for secret in secrets if secret in on_disk(store)] == []
    assert await runner.inbox() == []
    with pytest.raises(CallboardError):
        await runner.answer(waiting.requests[0].id, True)
    assert len(await memory.of(bystander, "bob").recall("aardvark", limit=99)) == 25
    assert (await bystander.run("more", session="b", user="bob")).output.startswith("aardvark 0 / ")


async def test_deleting_the_only_user_empties_every_table(runner_for, store):
    runner = runner_for(desk())
    await runner.run("hello", session="s", user="alice", key="k")
    await runner.run("again", session="s", user="alice")
    await runner.run("pay", session="s", user="alice")
    await runner.delete_user("alice")
    with contextlib.closing(sqlite3.connect(store)) as db:
        names = db.execute("SELECT name FROM sqlite_master WHERE type = 'table'")
        tables = [name for (name,) in names if not name.startswith(("terms", "sqlite_"))]
        assert "runs" in tables
        assert [table for table in tables if db.execute(f"SELECT 1 FROM {table}").fetchone()] == []


async def test_a_deleted_session_starts_afresh_and_its_user_is_still_remembered(runner_for):
    runner = runner_for(desk())
    await runner.run("first", session="s", user="alice", key="k")
    assert (await runner_for(desk()).delete_session("s", compact=False)).runs == 1
    assert (await runner.run("second", session="s", user="alice", key="k")).output == "second"
    assert [kept.text for kept in await memory.of(runner, "alice").all()] == ["second", "first"]


async def test_a_live_run_writes_and_does_nothing_more_once_its_user_is_deleted(runner_for, store):
    reached, go_on, acted = asyncio.Event(), asyncio.Event(), []

    async def slow(ctx: Context) -> str:
        reached.set()
        await go_on.wait()
        return await keep("zyzzyva", ctx)

    def agent():
        return Agent("desk", model=ScriptedModel([call("slow"), call("act"), "ok"]), tools=[slow, act])

    def act() -> None:
        acted.append(1)

    live = asyncio.create_task(runner_for(agent()).run("zyzzyva", session="s", user="alice"))
    queued = runner_for(agent())
    await reached.wait()
    queued_id = await queued.start("zyzzyva again", session="s", user="alice")
    other = runner_for(desk())
    assert (await other.delete_user("alice")).runs == 2
    go_on.set()
    with pytest.raises(CallboardError, match="deleted"):
        await live
    await eventually(lambda: not host_of(queued).driver._tasks)
    with pytest.raises(CallboardError, match="no run"):
        await queued.get(queued_id)
    assert acted == []
    assert b"zyzzyva" not in on_disk(store)
    assert (await other.run("new", session="s", user="alice")).output == "new"


async def test_a_reader_that_keeps_the_text_on_disk_is_reported(runner_for, store):
    runner = runner_for(desk(), store=SQLiteStore(store, busy_seconds=0.05))
    await runner.run("zyzzyva", session="s")
    with contextlib.closing(sqlite3.connect(store, isolation_level=None)) as db:
        db.execute("BEGIN")
        db.execute("SELECT * FROM runs").fetchall()
        with pytest.raises(CallboardError, match="still on disk"):
            await runner.delete_session("s")
    assert (await runner.delete_session("s")).runs == 0
    assert b"zyzzyva" not in on_disk(store)


@pytest.mark.parametrize("name", [None, "", 7])
async def test_deleting_needs_a_name(runner_for, name):
    with pytest.raises(CallboardError, match="not empty"):
        await runner_for(desk()).delete_user(name)


async def test_pruning_gives_space_back_and_leaves_waiting_runs_resumable(runner_for, store, tmp_path):
    cli = Terminal(tmp_path)
    past = runner_for(desk(), clock=FakeClock(datetime.now(UTC) - timedelta(days=40)))
    for number in range(20):
        await past.run(f"pay {'x' * 20_000}", session=f"old{number}")
        await past.answer((await past.inbox())[0].id, True)
    await past.run("long ago", session="continuing", user="alice")
    await past.run("before", session="waiting")
    waiting = await past.run("pay 9", session="waiting")
    await past.close()
    runner = runner_for(desk())
    await runner.run("today", session="continuing", user="alice")
    size = len(on_disk(store))
    assert "Nothing to prune" in cli("prune", "--store", store, "--older-than", "41d").out
    assert (
        cli("prune", "--store", store, "--dry-run").out
        == "Would delete 20 sessions, 20 runs and 0 memories.\n"
    )
    assert cli("prune", "--store", store, "--json").json == {"sessions": 20, "runs": 20, "memories": 0}
    assert len(on_disk(store)) < size / 5
    assert (await runner.answer(waiting.requests[0].id, True)).output == "before / pay 9"
    assert (
        await runner.run("again", session="continuing", user="alice")
    ).output == "long ago / today / again"


async def test_the_delete_command_and_wrong_calls(runner_for, store, tmp_path):
    cli, runner = Terminal(tmp_path), runner_for(desk())
    await runner.run("你好", session="s", user="小李")
    await runner.run("hello", session="t")
    for wrong in (
        ["delete", "--app", "desk"],
        ["delete", "--app", "desk", "--user", ""],
        ["prune", "--older-than", "30"],
    ):
        assert cli(*wrong, "--store", store).code == 2
    delete = ["delete", "--store", store, "--app"]
    assert "nothing for" in cli(*delete, "other", "--user", "小李").out
    assert cli(*delete, "desk", "--user", "小李").out == "Deleted 1 session, 1 run and 1 memory.\n"
    assert cli(*delete, "desk", "--session", "t", "--json").json["runs"] == 1
