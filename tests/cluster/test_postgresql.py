"""What the PostgreSQL store does about its server: starts, outages, rights and passwords."""

import asyncio
import contextlib
import threading
import traceback
from concurrent.futures import ThreadPoolExecutor

import psycopg
import pytest

from callboard import CallboardError, Runner, node
from callboard.base.errors import LeaseLost
from callboard.journal.records import Answer, Changes
from callboard.stores import open_store, postgres_schema
from callboard.stores.postgres import PostgresStore
from callboard.stores.sql.leases import check_lease
from tests.cli.conftest import cli  # noqa: F401
from tests.helpers import lines
from tests.runner.test_forked_processes import forked_with
from tests.stores.test_conformance import alive, entry, leased_run, park


@node
async def waits(ctx):
    return await ctx.ask("Name?")


def sql(url, statement):
    with psycopg.connect(url, autocommit=True) as db:
        cursor = db.execute(statement)
        return cursor.fetchall() if cursor.description else None


async def test_stores_that_start_at_once_make_one_schema_and_leave_other_tables_alone(store):
    sql(store, "CREATE TABLE runs (mine text); INSERT INTO runs VALUES ('kept')")
    runners = [Runner(abs, store=store) for _ in range(8)]
    assert [result.output for result in await asyncio.gather(*(r.run(-1) for r in runners))] == [1] * 8
    assert sql(store, "SELECT * FROM public.runs") == [("kept",)]
    assert sql(store, "SELECT * FROM callboard.format") == [(len(postgres_schema.MIGRATIONS),)]


def test_one_store_serves_many_threads_and_loops_within_its_pool(store):
    runner = Runner(abs, store=f"{store}?pool_size=2&application_name=pooled")
    with ThreadPoolExecutor(6) as threads:
        assert list(threads.map(lambda n: asyncio.run(runner.run(-n)).output, range(12))) == list(range(12))
    assert 1 <= len(sql(store, "SELECT 1 FROM pg_stat_activity WHERE application_name = 'pooled'")) <= 2


async def test_a_migration_is_all_or_nothing_and_a_newer_format_is_refused(runner_for, store):
    waiting = await runner_for(waits).run()
    released, addition = postgres_schema.MIGRATIONS, "ALTER TABLE runs ADD COLUMN extra text"
    later = PostgresStore(store, migrations=[*released, addition, "NONSENSE"])
    with pytest.raises(CallboardError):
        await runner_for(waits, store=later).get(waiting.run_id)
    later = PostgresStore(store, migrations=[*released, addition])
    assert (await runner_for(waits, store=later).answer(waiting.requests[0].id, "新\0")).output == "新\0"
    with pytest.raises(CallboardError, match="newer Callboard"):
        await runner_for(waits).run()
    assert sql(store, "SELECT count(*) FROM callboard.runs") == [(1,)]


async def test_a_schema_that_is_not_ours_is_refused(runner_for, store):
    sql(store, "CREATE SCHEMA callboard; CREATE TABLE callboard.actors (name text)")
    with pytest.raises(CallboardError, match="not a Callboard store"):
        await runner_for(abs).run(1)


async def test_a_user_needs_no_right_but_to_own_the_schema(runner_for, store):
    sql(store, "CREATE ROLE modest LOGIN PASSWORD 'p@ss/w%rd'")
    url = f"postgres://modest:p%40ss%2Fw%25rd@{store.partition('@')[2]}"
    with pytest.raises(CallboardError, match="Grant CREATE"):
        await runner_for(abs, store=url).run(-1)
    sql(store, "CREATE SCHEMA callboard AUTHORIZATION modest")
    assert (await runner_for(abs, store=url).run(-1)).output == 1


@pytest.mark.parametrize(
    ("url", "says"),
    [
        ("postgresql://callboard:hunter2@{host}/postgres", "password authentication failed"),
        ("postgresql://callboard@{host}/postgres?password=hunter2", "password authentication failed"),
        ("postgresql://callboard:hunter2@{host}/postgres?nonsense=1", "cannot be read"),
        ("postgresql://callboard:hunter2%zz@{host}/postgres", "%25"),
        ("postgresql://callboard:a@hunter2@{host}/postgres", "%40"),
        ("postgresql://callboard:hunter2/a@{host}/postgres", "%2F"),
        ("postgresql://callboard:hunter2@{host}/postgres?pool_size=0", "pool_size"),
        ("postgresql+psycopg://callboard:hunter2@{host}/postgres", "postgresql://"),
        ("postgresql:/callboard:hunter2@{host}/postgres", "postgresql://"),
        ("user=callboard password=hunter2", "postgresql://"),
    ],
)
async def test_a_wrong_url_is_explained_without_its_password(postgres, url, says, caplog):
    with pytest.raises(CallboardError, match=says) as raised:
        await open_store(url.format(host=f"127.0.0.1:{postgres.port}")).runs(limit=1)
    assert "hunter2" not in "".join(traceback.format_exception(raised.value)) + caplog.text


async def test_a_run_outlasts_a_crash_of_the_server_and_its_effect_happens_once(runner_for, postgres):
    restarts = []

    async def pay():
        await asyncio.to_thread(postgres.stop, crash=True)
        restarts.append(threading.Timer(0.3, postgres.start))
        restarts[0].start()
        return "paid"

    try:
        assert ((await runner_for(pay).run()).output, len(restarts)) == ("paid", 1)
    finally:
        restarts[0].join()


async def test_a_server_that_stays_down_is_reported_and_used_again_later(store, postgres):
    opened = PostgresStore(store, outage_seconds=0.1)
    run, lease = await leased_run(opened)
    postgres.stop()
    for one in (opened, PostgresStore(store, outage_seconds=0.1)):
        with pytest.raises(CallboardError, match="cannot be reached"):
            await one.run("r1")
    postgres.start()
    assert await opened.commit(lease, run, Changes([entry(run, 2)]))


@contextlib.asynccontextmanager
async def losing_every_other_commit(port, delivered):
    """A proxy that hangs up on the client at a COMMIT, which the server gets or does not."""
    commits = []

    async def serve(from_client, to_client):
        from_server, to_server = await asyncio.open_connection("127.0.0.1", port)

        async def back():
            while data := await from_server.read(65536):
                to_client.write(data)

        answering = asyncio.create_task(back())
        while data := await from_client.read(65536):
            if b"COMMIT\0" in data and (commits.append(1) or len(commits) % 2):
                answering.cancel()
                to_client.close()
                await asyncio.sleep(0.1)  # the retry arrives first, and has to wait for the outcome
                to_server.write(data if delivered else b"")
                break
            to_server.write(data)
        answering.cancel()
        to_server.close()

    server = await asyncio.start_server(serve, "127.0.0.1", 0)
    yield server.sockets[0].getsockname()[1], commits
    server.close()


@pytest.mark.parametrize("delivered", [True, False])
async def test_a_write_happens_once_when_the_answer_to_commit_is_lost(store, postgres, delivered):
    await open_store(store).runs(limit=1)
    async with losing_every_other_commit(postgres.port, delivered) as (port, commits):
        opened = open_store(store.replace(f":{postgres.port}/", f":{port}/"))
        run, lease = await leased_run(opened)
        assert await park(opened, lease, run, "q")
        assert await opened.answer("q", Answer(True, 3.0), key="k")
        assert await opened.post("r1", {"n": 1})
        assert (await opened.mail("r1"), (await opened.run("r1")).inbox, len(commits)) == ([{"n": 1}], 2, 10)
        await opened.close()


async def test_a_writer_that_stalls_inside_a_transaction_is_replaced_and_writes_nothing(store):
    stalled, rival = open_store(store), open_store(store)
    await leased_run(stalled, session="other")
    lease = await stalled.acquire("app", "s", "me", -1, alive)
    holding, go_on = threading.Event(), threading.Event()

    def work(db):
        check_lease(db, lease)
        db.execute("UPDATE runs SET status = 'done'")
        holding.set()
        go_on.wait()

    writing = asyncio.create_task(stalled._write(work))
    try:
        await asyncio.to_thread(holding.wait)
        assert await rival.acquire("app", "s", "you", 30, alive)
    finally:
        go_on.set()
    with pytest.raises(LeaseLost):
        await writing
    assert (await rival.run("r1")).status == "running"


def test_the_commands_work_on_a_url_and_never_print_its_password(cli, store, postgres):  # noqa: F811
    def command(*words, code=0):
        finished = cli(*words, "--store", store)
        assert finished.code == code, finished
        assert postgres.note("password") not in finished.out + finished.err
        return finished

    assert "no store" in command("runs", code=2).err
    assert "--store postgresql://callboard@" in command("run", "app.py", "--session", "s", "-m", "refund").out
    request_id = command("inbox").out.split()[0]
    assert "已退款 9" in command("answer", "app.py", request_id, "true").out
    assert (lines(cli.folder / "paid"), command("show", "--json").json["status"]) == (["9"], "done")
    assert command("prune", "--older-than", "0s", "--json").json["runs"] == 1


def test_a_runner_that_was_used_before_a_fork_works_in_the_children(store, tmp_path):
    assert forked_with(store, tmp_path) == ["done", "420", "420"]
