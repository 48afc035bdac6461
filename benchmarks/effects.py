"""Whether a guarded call costs more in a store that already holds many effects and business keys.

    python benchmarks/effects.py [--effects 1000000] [--calls 60] [--postgres URL]

A scripted model calls a `once=` tool, in turn on a store with 1,000 earlier effects and on one with
`--effects`. They are copies of a real one, and lie either in many sessions, or all in the session that makes
the call. That one has 100 runs at both sizes, so that only its effects differ. With `--postgres`, it also
makes databases on that server, and drops them. It exits with 1 if the cost more than doubles.
"""

import argparse
import asyncio
import contextlib
import secrets
import sqlite3
import statistics
import sys
import tempfile
import time
from urllib.parse import urlsplit

from callboard import Agent, Runner, tool
from callboard.testing import ScriptedModel, call

FEW = 1000
TARGET = 2
LONG_SESSION = "long"
RUNS_IN_LONG_SESSION = 100
EFFECTS_IN_SHORT_SESSION = 10
RUN_COLUMNS = "app, root, status, inbox, cancelling, created_at, updated_at, summary"
EFFECT_COLUMNS = "app, status, guarded, attempt, certainty, record"


@tool(once="order_id")
async def refund(order_id: str) -> str:
    return "refunded"


def reply(prompt):
    last = prompt.messages[-1]
    return last.text if last.role == "tool" else call("refund", order_id=last.text)


class SQLite:
    name = "SQLite"
    hex = "printf('%08x', {})"

    @contextlib.contextmanager
    def empty_store(self):
        with tempfile.TemporaryDirectory() as folder:
            yield f"{folder}/runs.db"

    def execute(self, store, statements):
        with contextlib.closing(sqlite3.connect(store, isolation_level=None)) as db:
            db.executescript(f"PRAGMA cache_size = -200000; BEGIN; {'; '.join(statements)}; COMMIT")
            db.execute("PRAGMA wal_checkpoint(TRUNCATE)")


class PostgreSQL:
    name = "PostgreSQL"
    hex = "lpad(to_hex({}), 8, '0')"

    def __init__(self, url):
        self.url = url

    @contextlib.contextmanager
    def empty_store(self):
        name = f"callboard_benchmark_{secrets.token_hex(4)}"
        self._run(self.url, [f"CREATE DATABASE {name}"])
        try:
            yield urlsplit(self.url)._replace(path=name).geturl()
        finally:
            self._run(self.url, [f"DROP DATABASE {name} WITH (FORCE)"])

    def execute(self, store, statements):
        self._run(store, ["SET search_path = callboard", *statements, "ANALYZE runs, effects, claims"])

    def _run(self, url, statements):
        import psycopg

        with psycopg.connect(url, autocommit=True) as db:
            for statement in statements:
                db.execute(statement)


def copying(database, effects, is_one_session):
    """SQL that copies the store's only run, effect and key."""
    runs = RUNS_IN_LONG_SESSION if is_one_session else effects // EFFECTS_IN_SHORT_SESSION

    def digest(number, count):
        """Spread as real ones are, but in rising order, which is far quicker to index."""
        return f"{database.hex.format(f'({number}) * {2**32 // count}')} || '{'0' * 8}'"

    def of_run(number):
        session = f"'{LONG_SESSION}'" if is_one_session else f"'ses_' || {digest(number, runs)}"
        return f"'run_' || {digest(number, runs)}", session

    def insert(table, count, columns, values, copied):
        return (
            f"WITH RECURSIVE numbers(n) AS (SELECT CAST(0 AS bigint) UNION ALL SELECT n + 1 FROM numbers "
            f"WHERE n < {count - 1}), original AS MATERIALIZED (SELECT {copied} FROM {table} LIMIT 1) "
            f"INSERT INTO {table} ({columns}, {copied}) "
            f"SELECT {', '.join(values)}, {copied} FROM numbers, original"
        )

    (run, session), own = of_run(f"n * {runs} / {effects}"), digest("n", effects)
    return [
        insert("runs", runs, "id, session", of_run("n"), RUN_COLUMNS),
        insert(
            "effects", effects, "run_id, session, place, identity", [run, session, own, own], EFFECT_COLUMNS
        ),
        insert("claims", effects, "run_id, place, digest, holder", [run, own, own, own], "app, tool, made"),
    ]


async def seconds_of_call(runner, session):
    began = time.perf_counter()
    result = await runner.run(secrets.token_hex(8), session=session)
    took = time.perf_counter() - began
    assert [(effect.status, effect.result) for effect in result.effects] == [("done", "refunded")], result
    return took


async def measure(database, effects, calls, is_one_session):
    """Print the median times of a run that makes one call, and return their ratio."""
    session, times = LONG_SESSION if is_one_session else None, {}
    async with contextlib.AsyncExitStack() as stack:
        for size in (FEW, effects):
            store = stack.enter_context(database.empty_store())
            desk = Agent("desk", model=ScriptedModel(reply), tools=[refund])
            runner = await stack.enter_async_context(Runner(desk, store=store))
            await seconds_of_call(runner, session)
            database.execute(store, copying(database, size, is_one_session))
            times[runner] = []
        for _ in range(calls):
            for runner, taken in times.items():
                taken.append(await seconds_of_call(runner, session))
    few, many = (1000 * statistics.median(taken) for taken in times.values())
    title = f"{database.name}, {'one long session' if is_one_session else 'many sessions'}"
    print(f"{title:<29} {FEW:,}: {few:5.1f} ms   {effects:,}: {many:5.1f} ms   {many / few:.2f} times")
    return many / few


async def main(effects, calls, postgres):
    ratios = [
        await measure(database, effects, calls, is_one_session)
        for database in (SQLite(), *([PostgreSQL(postgres)] if postgres else []))
        for is_one_session in (False, True)
    ]
    print(f"At worst a call costs {max(ratios):.2f} times as much (target: {TARGET})")
    return int(max(ratios) > TARGET)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--effects", type=int, default=1_000_000)
    parser.add_argument("--calls", type=int, default=60)
    parser.add_argument("--postgres", metavar="URL")
    sys.exit(asyncio.run(main(**vars(parser.parse_args()))))
