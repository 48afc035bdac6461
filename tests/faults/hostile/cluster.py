"""The campaign on PostgreSQL and Temporal. A takeover takes seconds, so many customers share the workers.

Run as a module, it is a worker: FOLDER URL ADDRESS RELEASE SEED KILL_WITHIN.
"""

import asyncio
import contextlib
import logging
import random
import shutil
import signal
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

from benchmarks.cluster import servers
from callboard import CallboardError, Runner
from callboard.stores import open_store
from tests.faults.hostile.apps import APPS, RELEASES, app_of
from tests.faults.hostile.audit import broken_promises
from tests.faults.hostile.people import People
from tests.faults.hostile.world import World
from tests.helpers import lines, python

PATIENCE_SECONDS = 75
ROUNDS = 6


@contextlib.asynccontextmanager
async def runners_on(store, address, world, release):
    async with contextlib.AsyncExitStack() as stack:
        yield {
            name: await stack.enter_async_context(Runner(app(world, release), store=store, temporal=address))
            for name, app in APPS.items()
        }


async def serve(folder, url, address, release, seed, kill_within):
    world = World().begin(folder, int(seed), int(kill_within))
    store = world.expose(open_store(url), odds=0.003)
    async with runners_on(store, address, world, RELEASES[int(release)]) as runners:
        await asyncio.gather(*map(serve_once_reachable, runners.values()))


async def serve_once_reachable(runner):
    while True:
        try:
            await runner.serve()
        except CallboardError as error:
            assert "reach" in str(error), error
            await asyncio.sleep(0.2)


class Worker:
    """When it is killed another takes its place, at times with other code."""

    def __init__(self, world, url, address, kills):
        self.world, self.place, self.kills_left = world, (world.folder, url, address), kills
        self.release, self.process = 0, None

    async def keep_going(self, kill_within):
        dice = self.world.random
        try:
            while True:
                fate = dice.getrandbits(32), kill_within if self.kills_left else 0
                quiet = {"stdout": subprocess.DEVNULL, "stderr": None}
                self.process = python("-m", __name__, *self.place, self.release, *fate, **quiet)
                while self.process.poll() is None:
                    await asyncio.sleep(0.02)
                assert self.process.returncode == -signal.SIGKILL, "a worker broke"
                self.world.count("kills")
                self.kills_left -= 1
                if self.world.strikes("renames and reorders", 0.6):
                    self.release = dice.choice([n for n in range(len(RELEASES)) if n != self.release])
        finally:
            self.process.kill()
            self.process.wait()


async def in_time(work):
    """The audit reports the runs that this leaves unfinished."""
    with contextlib.suppress(TimeoutError):
        await asyncio.wait_for(work, PATIENCE_SECONDS)


async def one_wave(report, url, address, customers, *, workers, kills, kill_within, rounds, outage=None):
    """Faults for a few rounds, and then none, until the runs have ended."""
    folder = Path(tempfile.mkdtemp(prefix="callboard-hostile-"))
    world, broken_before = World().begin(folder, customers[0]), len(report.broken)
    async with (
        runners_on(open_store(url), address, world, RELEASES[0]) as runners,
        asyncio.TaskGroup() as group,
    ):
        crew = [Worker(world, url, address, kills).keep_going(kill_within) for _ in range(workers)]
        serving = list(map(group.create_task, crew))
        crowd = [People(runners[app_of(n)], World().begin(folder, n), n) for n in customers]
        meddling = [in_time(people.meddle(rounds)) for people in crowd]
        await asyncio.gather(*meddling, *([outage(world)] if outage else []))
        (folder / "calm").touch()
        await asyncio.gather(*(in_time(people.finish()) for people in crowd))
        for people in crowd:
            results = await people.results()
            problems = broken_promises(people.ledger, results, by_model=app_of(people.customer) == "desk")
            report.add(people.customer, people.ledger, problems)
        for task in serving:
            task.cancel()
    report.faults += Counter(lines(folder / "faults"))
    if len(report.broken) == broken_before:
        shutil.rmtree(folder)


async def on_own_servers(report, is_enough, seed, wave=24):
    with servers() as (postgres, temporal):

        async def crash_a_server(world):
            await asyncio.sleep(world.random.uniform(4, 10))
            server = random.Random(world.seed).choice([postgres, temporal])
            await asyncio.to_thread(server.restart, crash=True)
            world.count(f"crashes of {server.name}")

        while not is_enough():
            place, customers = (postgres.url(), temporal.address), range(seed, seed := seed + wave)
            options = {"workers": 2, "kills": 3, "kill_within": 500, "rounds": ROUNDS}
            await one_wave(report, *place, customers, **options, outage=crash_a_server)


if __name__ == "__main__":
    logging.disable(logging.CRITICAL)
    asyncio.run(serve(*sys.argv[1:]))
