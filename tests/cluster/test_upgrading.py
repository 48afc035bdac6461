"""A PostgreSQL store of format 1, and the tests of effects on PostgreSQL."""

import shutil
import sqlite3
from contextlib import closing

import psycopg
import pytest

from callboard import CallboardError
from callboard.stores import unmigrated
from callboard.stores.copying import copy_store
from tests.effects.conftest import bank  # noqa: F401
from tests.effects.test_business_keys import *  # noqa: F403
from tests.effects.test_forks import *  # noqa: F403
from tests.promises.paying import roots
from tests.promises.test_promises import ENDINGS, finish_waiting_run, search_old_runs
from tests.promises.test_upgrading import *  # noqa: F403
from tests.promises.waiting import STORES


@pytest.fixture
def released(store):
    with psycopg.connect(store) as db:
        db.execute((STORES / "format-1.sql").read_text(encoding="utf-8"))


@pytest.fixture
def held(store, released):
    """The same rows as on SQLite, in place of the dump's."""
    source = sqlite3.connect(f"{(STORES / 'format-1-holding.db').as_uri()}?immutable=1", uri=True)
    with closing(source), psycopg.connect(store) as db:
        for table in ("runs", "entries", "requests"):
            db.execute(f"DELETE FROM callboard.{table}")
            for row in source.execute(f"SELECT * FROM {table}"):
                values = [None if value is None else str(value) for value in row]
                db.execute(f"INSERT INTO callboard.{table} VALUES ({', '.join(['%s'] * len(row))})", values)


async def test_the_waiting_runs_of_format_1_finish(runner_for, released, store):
    await search_old_runs(store)
    for app in ENDINGS:
        await finish_waiting_run(runner_for, app)


async def test_a_copy_takes_effects_and_keys_along(runner_for, store, tmp_path):
    source = str(shutil.copy(STORES / "format-1-paying.db", tmp_path / "old.db"))
    till, _ = roots(paid := [], once="order")
    async with runner_for(till, store=source) as runner:
        await runner.run("new", session="new")
    copy_store(source, store)
    runner = runner_for(till)
    assert "receipt for small" in (await runner.run("small", session="small")).output
    assert "not made" in (await runner.run("new")).output and paid == ["new"]


def test_the_check_does_not_migrate_the_store(released, store):
    with pytest.raises(CallboardError, match="Restore a backup"), unmigrated(store):
        pass
    with psycopg.connect(store) as db:
        assert db.execute("SELECT version FROM callboard.format").fetchall() == [(1,)]
