"""A customer who sends twice, and staff who race, stop and fork. They are hasty, but they tell the truth."""

import asyncio
import re

from callboard import CallboardError
from tests.faults.hostile.apps import app_of, message_of
from tests.faults.hostile.world import ONCE, Ledger, plain
from tests.helpers import stored

MOST_RUNS = 6
REFUSALS = re.compile(
    "The store is down|cannot be reached|already answered|no longer open|is done, so it cannot be cancelled"
    "|has no step|but it has been undone|is only a part of"
)
FINAL_FAILURES = re.compile("A person rejected|was not made")


def is_over(result):
    if result.status == "failed":
        return bool(FINAL_FAILURES.search(result.reason))
    return result.status in ("done", "cancelled") and not result.requests


class People:
    """All who deal with one customer's orders."""

    def __init__(self, runner, world, customer):
        self.runner, self.world, self.customer = runner, world, customer
        self.random, self.ledger = world.random, Ledger(world.folder, customer)
        self.user, self.forking = f"customer-{customer}", asyncio.Lock()

    async def results(self):
        """Oldest first. A kill can lose a run's id, so they are looked up."""
        runs = await stored(self.runner).runs(app=self.runner.app, user=self.user, limit=1000)
        return [await self.runner.get(run.id) for run in reversed(runs)]

    async def meddle(self, rounds):
        for _ in range(rounds):
            results = await self.results()
            moves = [self.attend(result) for result in results if not is_over(result)]
            if len(results) < MOST_RUNS and (not moves or self.world.chance(0.2)):
                moves.append(self.send())
            if results and len(results) < MOST_RUNS and self.world.chance(0.15):
                moves.append(self.fork(self.random.choice(results)))
            if self.world.chance(0.15):
                moves.append(self.stop())
            await together(*moves)

    async def finish(self, rounds=60):
        """With no more faults, take each run to its end."""
        made = {fork["key"] for fork in self.ledger.read("forked")}
        for key, fork in {fork["key"]: fork for fork in self.ledger.read("listed")}.items():
            if key not in made:
                await together(self._fork(fork["run"], fork["path"], key))
        for _ in range(rounds):
            results = await self.results()
            if all(map(is_over, results)):
                return
            await together(*(self.attend(result) for result in results if not is_over(result)))

    async def send(self):
        item, channel = (
            "b" if self.world.chance(0.15) else "a",
            "phone" if self.world.chance(0.15) else "chat",
        )
        message, session = message_of(app_of(self.customer), self.customer, item), f"{self.user}-{channel}"
        key = f"{session}-{item}-{self.random.randrange(2)}" if self.world.chance(0.5) else None
        times = 1 + self.world.strikes(f"sent twice {'with' if key else 'without'} a key", 0.3)
        await together(
            *(self.runner.run(message, session=session, user=self.user, key=key) for _ in range(times))
        )

    async def attend(self, result):
        if result.requests:
            await together(*map(self.answer, result.requests))
        elif (result.status, result.state) == ("waiting", "OPEN"):
            id = "webhook" if self.world.chance(0.5) else None
            times = 1 + self.world.strikes(f"sent twice {'with' if id else 'without'} a key", 0.3)
            await together(*(self.resolve(result.run_id, id) for _ in range(times)))
        elif result.forked_from and result.status == "stopped" and "has since been undone" in result.reason:
            assert self.ledger.read("undone"), result
            await self.runner.cancel(result.run_id)  # it can never go on
        else:
            is_harmless = result.status == "failed" and not self.ledger.read("raised", has_acted=True)
            await self.runner.resume(result.run_id, retry=is_harmless and self.world.chance(0.5))

    async def resolve(self, run_id, id):
        try:
            await self.runner.send(run_id, "resolved", id=id)
        except CallboardError:
            now = await self.runner.get(run_id)
            if (now.status, now.state) == ("waiting", "OPEN") and not now.requests and self.world.is_calm:
                raise

    async def answer(self, request):
        if request.kind == "approval":
            racers = 1 + self.world.strikes("racing approvers", 0.3)
            values = [self.decision(request) for _ in range(racers)]
        elif request.kind == "diverged":
            values = [self.what_changed(request)]
        else:
            assert request.kind == "unknown_outcome", request
            values = [await self.what_happened(request)]
        self.ledger.add("asked", run=request.run_id, path=request.path, title=request.title, values=values)
        await together(*(self.runner.answer(request.id, value) for value in values))

    def decision(self, request):
        if "repeat" not in request.payload:
            return not self.world.chance(0.1)
        assert request.title.startswith("This is a repeat"), request
        tool, order = plain(request.payload["tool"]), request.payload["arguments"]["order"]
        # To retry a call that raised is to say that it had no effect, and that keeps its business key.
        is_retry = tool in ONCE and request.payload["repeat"]["status"] == "failed"
        if self.random.random() < 0.6 or (is_retry and self.ledger.standing(tool=tool, order=order)):
            return False
        self.ledger.add("agreed", tool=tool, order=order, run=request.run_id, request=request.id)
        return True

    async def what_happened(self, request):
        key = request.payload["idempotency_key"]
        while self.ledger.is_under_way(key):
            await asyncio.sleep(0.005)
        if self.ledger.read("undone", key=key):
            return {"result": None}
        if made := self.ledger.read("made", key=key):
            return {"result": made[-1]["receipt"]}
        return "fail" if self.world.chance(0.25) else "retry"

    def what_changed(self, request):
        choices = request.schema.get("enum") or request.schema["anyOf"][0]["enum"]
        pairs = re.findall(r"(?:say that|and) (\S+) is (\S+) (?:renamed|under another name)", request.title)
        is_rename = pairs and all(plain(new) == plain(old) for new, old in pairs)
        if "same" in choices and is_rename and not self.world.chance(0.3):
            return "same"
        return next(choice for choice in ("new", "skip", "keep", "retry", "fail") if choice in choices)

    async def stop(self):
        await asyncio.sleep(self.random.random() / 50)
        if going := [result for result in await self.results() if result.status not in ("done", "cancelled")]:
            undo = self.world.chance(0.5)
            self.world.count("stops with undo" if undo else "stops")
            await self.runner.cancel(self.random.choice(going).run_id, undo=undo, by="ops", reason="Stop")

    async def fork(self, result):
        paths = {entry.path for entry in await stored(self.runner).entries(result.run_id) if entry.name}
        path = self.random.choice([self.runner.app, *sorted(path for path in paths if "~" not in path)])
        await self._fork(result.run_id, path, f"fork-{self.random.getrandbits(48)}")

    async def _fork(self, run_id, path, key):
        async with self.forking:  # a list cannot foresee another fork that is being made
            known = [made["receipt"] for made in self.ledger.read("made")]
            listed = await self.runner.repeats(run_id, path)
            calls = [[plain(one["name"]), one["input"] and one["input"]["order"]] for one in listed]
            self.ledger.add("listed", key=key, run=run_id, path=path, calls=calls, known=known)
            fork = await self.runner.fork(run_id, path, key=key)
            self.ledger.add("forked", key=key, run=fork.run_id)
            self.world.count("forks")


async def together(*moves):
    for outcome in await asyncio.gather(*moves, return_exceptions=True):
        is_refusal = isinstance(outcome, CallboardError) and REFUSALS.search(str(outcome))
        if isinstance(outcome, BaseException) and not is_refusal:
            raise outcome
