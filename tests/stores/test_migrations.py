import contextlib
import sqlite3

import pytest

from callboard import CallboardError, node
from callboard.stores import sqlite_schema
from callboard.stores.sqlite import SQLiteStore
from tests.helpers import python


@node
async def waits(ctx):
    return await ctx.ask("Name?")


def version_of(store):
    with contextlib.closing(sqlite3.connect(store)) as db:
        return db.execute("PRAGMA user_version").fetchone()[0]


async def test_a_migration_keeps_a_waiting_run_and_one_that_fails_changes_nothing(runner_for, store):
    async with runner_for(waits) as runner:
        waiting = await runner.run()
    released, addition = sqlite_schema.MIGRATIONS, "ALTER TABLE runs ADD COLUMN extra TEXT"
    later = SQLiteStore(store, migrations=[*released, f"{addition}; NONSENSE"])
    with pytest.raises(CallboardError):
        await runner_for(waits, store=later).get(waiting.run_id)
    assert version_of(store) == len(released)
    later = SQLiteStore(store, migrations=[*released, addition])
    assert (await runner_for(waits, store=later).answer(waiting.requests[0].id, "新")).output == "新"
    assert version_of(store) == len(released) + 1


def test_processes_that_create_one_store_at_once_all_succeed(store):
    script = f"from callboard import Runner; print(Runner(abs, store={store!r}).run_sync(-1).output)"
    processes = [python("-c", script) for _ in range(5)]
    assert [process.communicate() for process in processes] == [("1\n", "")] * 5
    with contextlib.closing(sqlite3.connect(store)) as db:
        assert db.execute("PRAGMA journal_mode").fetchone() == ("wal",)
