"""The campaign on SQLite. A customer has a store of their own, and each life is a forked process."""

import asyncio
import functools
import gc
import importlib
import json
import os
import random
import shutil
import signal
import tempfile
import traceback
from collections import Counter
from pathlib import Path

from callboard import Runner
from callboard.stores import open_store
from tests.faults.hostile.apps import APPS, RELEASES, app_of
from tests.faults.hostile.audit import broken_promises
from tests.faults.hostile.people import People
from tests.faults.hostile.world import Ledger, World
from tests.helpers import append, lines

LIVES = 6
PATIENCE_SECONDS = 20


@functools.lru_cache(maxsize=1)
def deployed(app, release):
    """Built before the fork, since that takes longer than a life. A process has only one release's tools."""
    world = World()
    return world, APPS[app](world, release)


async def live(folder, customer, release, seed):
    world, root = deployed(app := app_of(customer), release)
    store = world.begin(folder, seed, kill_within=seed and 70).expose(open_store(folder / "runs.db"))
    async with Runner(root, store=store) as runner, asyncio.timeout(PATIENCE_SECONDS):
        people = People(runner, world, customer)
        if seed:
            return await people.meddle(rounds=3)
        await people.finish()
        for problem in broken_promises(people.ledger, await people.results(), by_model=app == "desk"):
            append(folder / "broken", json.dumps(problem))


def one_life(folder, customer, release, seed):
    deployed(app_of(customer), release)
    gc.collect()
    if child := os.fork():
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    try:
        asyncio.run(live(folder, customer, release, seed))
    except BaseException:
        append(folder / "broken", json.dumps(traceback.format_exc()))
    os._exit(0)


def one_customer(customer, folder):
    """Lives with faults, and then one without, which ends the runs and checks the promises."""
    dice, release, faults = random.Random(customer), RELEASES[0], Counter()
    for life in range(1, LIVES + 1):
        if code := one_life(folder, customer, release, customer * LIVES + life):
            assert code == -signal.SIGKILL, code
            faults["kills"] += 1
        if dice.random() < 0.25:
            release = dice.choice([other for other in RELEASES if other != release])
            faults["renames and reorders"] += 1
            Ledger(folder, customer).add("released", release=release)
    assert one_life(folder, customer, release, 0) == 0
    return faults


def campaign(report, is_enough, seed):
    for name in ("jsonschema", "docstring_parser", "callboard.forking.family", "callboard.forking.fork"):
        importlib.import_module(name)  # once, and not in every life
    gc.freeze()
    customer = seed
    while not is_enough():
        folder = Path(tempfile.mkdtemp(prefix="callboard-hostile-"))
        report.faults += one_customer(customer, folder) + Counter(lines(folder / "faults"))
        problems = [json.loads(line) for line in lines(folder / "broken")]
        report.add(customer, Ledger(folder, customer), problems)
        if not problems:
            shutil.rmtree(folder)
        customer += 1
