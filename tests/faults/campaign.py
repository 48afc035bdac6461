"""Take runs to their ends through kills, full disks and model errors: python -m tests.faults.campaign KILLS.

Each life is a forked process with one seeded fault. In the end a run must have the output and the effects of
one that was left in peace, each effect once, and no answer that was acknowledged may be asked for again.
"""

import asyncio
import json
import logging
import os
import random
import resource
import signal
import sys
import tempfile
import traceback
from collections import Counter
from pathlib import Path

from callboard import Runner
from callboard.base.errors import StoreError
from callboard.models import UnavailableError
from callboard.stores import open_store
from callboard.testing import FakeClock
from tests.faults.apps import APPS, World
from tests.helpers import append, lines

DISK_FULL = 3


class Hostile(World):
    def __init__(self, folder, seed):
        self.folder, self.random = folder, random.Random(seed)
        self.fault = seed and self.random.choices(["kill", "kill soon", "full disk"], [5, 3, 1])[0]
        self.countdown = self.random.randint(1, 14) if seed else -1

    def pass_point(self):
        self.countdown -= 1
        if self.countdown == 0 and self.fault == "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        elif self.countdown == 0 and self.fault == "kill soon":  # so that some land inside a transaction
            signal.setitimer(signal.ITIMER_REAL, self.random.uniform(0.00005, 0.003))
        elif self.countdown == 0:
            resource.setrlimit(resource.RLIMIT_FSIZE, (8192, 8192))  # the ledgers stay smaller

    def before_model(self):
        self.pass_point()
        if self.fault and self.random.random() < 0.15:
            append(self.folder / "model errors", "")
            raise UnavailableError("The model is down.")

    async def act(self, name, key):
        self.pass_point()
        append(self.folder / "effects", f"{key} {name}")
        await asyncio.sleep(self.random.random() / 500)
        self.pass_point()


def reply_to(request, folder):
    if request.kind != "unknown_outcome":
        return True
    # What a person would do: look the key up with the other party.
    happened = any(line.startswith(request.payload["idempotency_key"]) for line in lines(folder / "effects"))
    return {"result": request.payload["tool"]} if happened else "retry"


async def live(app, folder, seed):
    world, clock, store = Hostile(folder, seed), FakeClock(), open_store(folder / "runs.db")
    commit = store.commit

    async def exposed(*arguments):
        world.pass_point()
        written = await commit(*arguments)
        world.pass_point()
        return written

    store.commit = exposed
    runner = Runner(APPS[app](world), store=store, clock=clock)
    result = await runner.run({} if app == "procedure" else "Go", key="once")
    for _ in range(100):
        if result.status == "done":
            return (folder / "output").write_text(json.dumps(result.output), encoding="utf-8")
        assert result.status != "stopped" and "down" in (result.reason or "down"), result
        if result.requests:
            request = result.requests[0]
            assert request.id not in lines(folder / "answered"), f"asked again: {request}"
            result = await runner.answer(request.id, reply_to(request, folder))
            append(folder / "answered", request.id)
        elif (result.status, result.state) == ("waiting", "OPEN"):
            result = await runner.send(result.run_id, "resolved", id="webhook")
        else:
            clock.advance(hours=100 * (result.state == "RESOLVED"))
            result = await runner.resume(result.run_id)
    raise AssertionError(f"It is stuck: {result}")


def one_life(app, folder, seed):
    if child := os.fork():
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    try:
        asyncio.run(live(app, folder, seed))
    except Exception as error:
        if isinstance(error, StoreError) and "disk" in str(error):
            os._exit(DISK_FULL)
        traceback.print_exc()
        os._exit(1)
    os._exit(0)


def whole_run(app, seeds, tally):
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        while code := one_life(app, folder, seed := next(seeds)):
            assert code in (-signal.SIGKILL, -signal.SIGALRM, DISK_FULL), f"{app} broke with seed {seed}"
            tally["full disks" if code == DISK_FULL else "kills"] += 1
        tally.update({"model errors": len(lines(folder / "model errors"))})
        return lines(folder / "output"), sorted(line.partition(" ")[2] for line in lines(folder / "effects"))


def campaign(kills, seed=1):
    import jsonschema  # noqa: F401  (once, and not in every life)

    logging.disable(logging.CRITICAL)
    tally, seeds = Counter(), iter(range(seed, sys.maxsize))
    peaceful = {app: whole_run(app, iter([0]), Counter()) for app in APPS}
    while tally["kills"] < kills:
        for app, (output, effects) in peaceful.items():
            assert effects and len(set(effects)) == len(effects)
            assert (found := whole_run(app, seeds, tally)) == (output, effects), (app, found, next(seeds))
            tally["runs"] += 1
    return tally


if __name__ == "__main__":
    print(json.dumps(campaign(*map(int, sys.argv[1:]))))
