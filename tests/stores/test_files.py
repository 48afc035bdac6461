import asyncio
import contextlib
import os
import shutil
import sqlite3
import threading

import pytest

from callboard import Agent, CallboardError, Context, Runner, node
from callboard.stores import open_store, prune_for_good, sqlite
from callboard.testing import FakeClock, ScriptedModel


def desk():
    return Agent("desk", model=ScriptedModel(lambda _: "OK"))


def modes(*paths):
    return [path.stat().st_mode & 0o777 for path in paths]


async def test_a_new_store_is_private_and_so_are_only_the_folders_made_for_it(tmp_path):
    tmp_path.chmod(0o755)
    async with Runner(desk(), store=(path := tmp_path / "a/b/runs.db")) as runner:
        await runner.run("private")
        assert modes(*path.parent.iterdir()) == [0o600] * 3
    assert modes(path.parent, path.parent.parent, tmp_path) == [0o700, 0o700, 0o755]


@pytest.mark.parametrize(
    ("folder", "before", "after"),
    [(".callboard", 0o644, [0o600, 0o700]), ("mine", 0o664, [0o600, 0o755]), ("team", 0o660, [0o660, 0o755])],
)
async def test_a_store_that_all_can_read_is_closed(tmp_path, folder, before, after):
    async with Runner(desk(), store=(path := tmp_path / folder / "runs.db")) as runner:
        await runner.run("private")
    path.chmod(before)
    path.parent.chmod(0o755)
    async with Runner(desk(), store=path) as runner:
        await runner.inbox()
        assert modes(path, path.parent) == after
        assert set(modes(*path.parent.iterdir())) == {after[0]}


@pytest.mark.parametrize(
    "harm",
    [
        os.remove,
        lambda path: shutil.rmtree(path.parent),
        lambda path: path.rename(path.with_name("moved.db")),
        lambda path: os.replace(shutil.copy(path, path.with_name("copy.db")), path),
    ],
)
async def test_nothing_is_acknowledged_once_the_store_is_gone(tmp_path, harm):
    async with Runner(desk(), store=(path := tmp_path / "data/runs.db")) as runner:
        await runner.run("first", key="k")
        harm(path)
        for work in (lambda: runner.start("second"), lambda: runner.run("first", key="k")):
            with pytest.raises(CallboardError, match="deleted, moved or replaced"):
                await work()


async def test_what_a_deleted_log_held_is_saved(tmp_path):
    async with Runner(desk(), store=(path := tmp_path / "runs.db")) as runner:
        first = await runner.run("first")
        os.remove(f"{path}-wal")
        second = await runner.run("second")
        async with Runner(desk(), store=path) as other:
            assert [(await other.get(run.run_id)).output for run in (first, second)] == ["OK"] * 2


async def test_an_old_sqlite_is_refused_before_a_file_is_made(tmp_path, monkeypatch):
    monkeypatch.setattr(sqlite3, "sqlite_version_info", (3, 31, 1))
    with pytest.raises(CallboardError, match=r"needs SQLite 3\.35 or later, and this Python has 3\.31\.1"):
        await Runner(desk(), store=tmp_path / "runs.db").run("Hello")
    assert not (tmp_path / "runs.db").exists()


async def test_a_sync_reaches_the_disk_on_macos(tmp_path):
    store = open_store(tmp_path / "runs.db")
    assert await store._select("PRAGMA fullfsync", make=int) == [1]
    await store.close()


async def family(runner):
    """A run, a fork that someone else goes on with, and a fork of that later run."""
    first = await runner.run("X-SECRET", session="s", user="ann")
    fork = await runner.fork(first.run_id, "desk")
    later = await runner.run("more", session=fork.session, user="ann")
    return first, fork, await runner.fork(later.run_id, "desk")


@pytest.mark.parametrize("delete", [lambda r: r.delete_session("s"), lambda r: r.delete_user("ann")])
async def test_forks_go_with_their_original(tmp_path, delete):
    async with Runner(desk(), store=tmp_path / "runs.db") as runner:
        await family(runner)
        other = await runner.fork((await runner.run("kept")).run_id, "desk")
        assert (await delete(runner)).sessions == 3
        assert (await runner.get(other.run_id)).status == "done"
    assert not any(b"X-SECRET" in file.read_bytes() for file in tmp_path.glob("runs.db*"))


async def test_deleting_a_fork_leaves_its_original_and_its_sibling(runner_for):
    first, fork, _ = await family(runner := runner_for(desk()))
    sibling = await runner.fork(first.run_id, "desk")
    assert (await runner.delete_session(fork.session)).sessions == 2
    assert [(await runner.get(run.run_id)).status for run in (first, sibling)] == ["done"] * 2


async def test_pruning_leaves_no_fork_without_its_original(runner_for):
    store, clock = open_store("memory"), FakeClock()
    *_, last = await family(runner := runner_for(desk(), store=store, clock=clock))
    clock.advance(days=40)
    await runner.run("recent", session=last.session, user="ann")
    assert (await prune_for_good(store, clock() - 86400, None, False)).runs == 0
    assert (await prune_for_good(store, clock() + 1, None, False)).sessions == 3


async def test_the_event_loop_goes_on_while_another_program_locks_the_store(tmp_path):
    async with Runner(desk(), store=(path := tmp_path / "runs.db")) as runner:
        for _ in range(10):  # so that short writes are done on the loop, if this disk allows
            await runner.run("Hello")
        with contextlib.closing(sqlite3.connect(path, isolation_level=None)) as other:
            other.execute("BEGIN IMMEDIATE")
            running = asyncio.create_task(runner.run("Hello"))
            await asyncio.sleep(0.1)
            assert not running.done()
        assert (await running).output == "OK"


async def test_a_write_that_is_refused_takes_no_other_with_it(tmp_path):
    async with Runner(desk(), store=tmp_path / "runs.db") as runner:
        for _ in range(10):
            await runner.run("Hello")
        sending = (runner.run("Hello", user=user) for user in ("a", "\ud800", "b"))
        first, refused, last = await asyncio.gather(*sending, return_exceptions=True)
        assert (first.output, last.output) == ("OK", "OK")
        assert "not valid Unicode" in str(refused)


def test_ctrl_c_during_a_write_on_the_callers_loop_leaves_nobody_waiting(monkeypatch):
    transaction, paid = sqlite.Worker._transaction, []

    def interrupted(worker, *args):
        transaction(worker, *args)
        worker._slowness = 0
        if paid == [1] and threading.current_thread() is threading.main_thread():
            monkeypatch.undo()
            raise KeyboardInterrupt

    async def pay(number: int) -> None:
        paid.append(number)

    @node
    async def flow(ctx: Context) -> None:
        await ctx.map(pay, [1, 2], concurrency=1)

    monkeypatch.setattr(sqlite.Worker, "_transaction", interrupted)
    runner = Runner(flow, store="memory")
    with contextlib.closing(asyncio.new_event_loop()) as loop:
        running = loop.create_task(runner.run())
        with pytest.raises(KeyboardInterrupt):
            loop.run_until_complete(running)
        assert (loop.run_until_complete(asyncio.wait_for(running, 20)).status, paid) == ("done", [1, 2])
        loop.run_until_complete(runner.close())
