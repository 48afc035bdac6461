"""The commands, with `callboard worker` processes doing the work."""

import contextlib
import csv
import json
import signal
import time

from callboard import SOP, Runner
from callboard.examples import tickets
from callboard.examples.tickets import actions
from callboard.testing import ScriptedModel
from tests.helpers import eventually, lines, python, wait_until

APP = """
import asyncio, os
from callboard import Context, node
from tests.helpers import append

async def shout(word: str) -> str:
    append("log", word)
    while word == "slow" and not os.path.exists("go"):
        await asyncio.sleep(0.02)
    return f"{word.upper()} {os.getpid()}"

async def keep(text: str) -> str:
    return f"{text} {os.getpid()}"

@node
async def root_agent(word: str, ctx: Context) -> str:
    return await ctx.call(keep, await ctx.call(shout, word))
"""


def callboard(*words, **options):
    process = python("-m", "callboard", *words, **options)
    out, err = process.communicate()
    assert process.returncode == 0, err
    return out


@contextlib.contextmanager
def worker(*words, **options):
    process = python("-m", "callboard", "worker", *words, **options)
    try:
        assert "Serving" in process.stdout.readline(), process.communicate()
        yield process
    finally:
        process.kill()
        process.communicate()


async def test_a_ticket_begun_on_sqlite_and_copied_closes_on_the_cluster_by_its_timer(
    postgres_url, temporal, tmp_path, monkeypatch
):
    monkeypatch.setenv("TICKETS_OUTBOX", str(tmp_path / "outbox"))
    sqlite = str(tmp_path / "runs.db")
    sop = SOP.from_file(f"{tickets.__path__[0]}/flow.yaml", actions=actions)
    model = ScriptedModel([{"choice": "billing", "reason": "a charge"}])
    # So long ago that the 72 hours end a few seconds from now.
    then = time.time() - 72 * 3600 + 4
    async with Runner(sop, store=sqlite, model=model, clock=lambda: then) as runner:
        ticket = await runner.run({"user_id": "王芳", "description": "I was charged twice for one month."})
        assert (await runner.send(ticket.run_id, "resolved")).state == "RESOLVED"

    callboard("copy", sqlite, postgres_url)
    with worker("tickets", "--store", postgres_url, "--temporal", temporal.address) as serving:
        async with Runner(sop, store=postgres_url) as reader:

            async def is_closed():
                return (await reader.get(ticket.run_id)).state == "CLOSED"

            await eventually(is_closed, 90)
        assert f"{ticket.run_id} done in CLOSED" in serving.stdout.readline()
    async with Runner(sop, store=sqlite) as old:
        assert (await old.get(ticket.run_id)).state == "RESOLVED"


def test_batch_and_run_leave_the_work_to_workers_and_a_draining_one_hands_over(
    postgres_url, temporal, tmp_path
):
    (tmp_path / "app.py").write_text(APP, encoding="utf-8")
    (tmp_path / "in.csv").write_text("word\nup\n你好\n", encoding="utf-8")
    here = {"cwd": tmp_path, "env": {"CALLBOARD_STORE": postgres_url, "CALLBOARD_TEMPORAL": temporal.address}}
    with worker("app.py", **here) as old:
        callboard("batch", "app.py", "in.csv", "--column", "word", "--out", "out.csv", **here)
        with open(tmp_path / "out.csv", encoding="utf-8-sig") as file:
            results = [row["result"] for row in csv.DictReader(file)]
        assert results == [f"{word} {old.pid} {old.pid}" for word in ("UP", "你好")]

        asking = python("-m", "callboard", "run", "app.py", "-m", "slow", "--json", **here)
        wait_until(lambda: "slow" in lines(tmp_path / "log"))
        old.send_signal(signal.SIGTERM)
        assert "Finishing" in old.stderr.readline()
        (tmp_path / "go").touch()
        assert old.wait() == 0
        with worker("app.py", **here) as new:
            assert json.loads(asking.communicate()[0])["output"] == f"SLOW {old.pid} {new.pid}"
    assert lines(tmp_path / "log").count("slow") == 1
