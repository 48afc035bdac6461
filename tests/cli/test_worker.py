"""`callboard worker` on one machine."""

import signal

import pytest

from tests.helpers import lines, wait_until

APP = """
import os, time
from callboard import Context, node
from tests.helpers import append

def slow(name: str):
    append("log", f"{name} began")
    while not os.path.exists("go"):
        time.sleep(0.02)
    append("log", f"{name} ended")

def last(name: str):
    append("log", f"{name} last")

@node
async def root_agent(name: str, ctx: Context):
    await ctx.sleep(0.5)
    await ctx.call(slow, name)
    await ctx.call(last, name)
"""


@pytest.fixture
def worker(cli):
    (cli.folder / "timed.py").write_text(APP, encoding="utf-8")
    started = []

    def start(*options):
        started.append(cli.start("worker", "timed.py", *options))
        assert "Serving root_agent" in started[-1].stdout.readline()
        return started[-1]

    yield start
    for process in started:
        process.kill()
        process.communicate()


def test_a_worker_fires_timers_keeps_to_its_limit_and_drains_for_the_next(cli, worker):
    log = cli.folder / "log"
    runs = [cli("run", "timed.py", "-m", name, "--json").json["run_id"] for name in ("甲", "乙")]
    first = worker("--concurrency", "1")
    wait_until(lambda: lines(log))
    first.send_signal(signal.SIGTERM)
    assert "Finishing" in first.stderr.readline()
    (cli.folder / "go").touch()
    assert first.wait() == 0
    assert lines(log) == ["甲 began", "甲 ended"]

    second = worker()
    assert {tuple(second.stdout.readline().split()[2:]) for _ in runs} == {(run, "done") for run in runs}
    assert sorted(lines(log)) == sorted(f"{n} {step}" for n in "甲乙" for step in ("began", "ended", "last"))


def test_a_step_that_outlasts_the_grace_is_left_for_a_person(cli, worker):
    run = cli("run", "timed.py", "-m", "甲", "--json").json["run_id"]
    first = worker("--grace", "0")
    wait_until(lambda: lines(cli.folder / "log"))
    first.send_signal(signal.SIGINT)
    assert first.wait() == 0
    assert worker().stdout.readline().split()[2:] == [run, "waiting"]
    assert [request["kind"] for request in cli("inbox", "--json").json] == ["unknown_outcome"]


def test_a_store_that_cannot_be_used_is_an_error_at_once(cli):
    refused = cli("worker", "app.py", "--store", "app.py")
    assert (refused.code, refused.out) == (2, "")
    assert "app.py" in refused.err
