"""The parent's side of a spread map: lend the budget, send the children off, and join their results."""

import asyncio
import contextlib
import dataclasses
from typing import Any, NoReturn

from callboard.base.errors import CallboardError, Interrupted, Parked, Stopped
from callboard.base.values import digest
from callboard.cluster.child import HALTED, WAKE, Child, Share
from callboard.cluster.relay import LISTEN, Relay
from callboard.core import recovery
from callboard.core.execution import Execution
from callboard.core.parallel import Branches, Map, unpack
from callboard.core.requests import Asking
from callboard.core.state import StateConflict, merged
from callboard.core.step import Scope, Step
from callboard.drivers.base import Driver
from callboard.journal import failures
from callboard.journal.budget import Budget, Meter, Usage, used
from callboard.journal.effects import is_under
from callboard.journal.entries import Entry
from callboard.journal.records import LOANS, Lease, Run

_LARGE = 100  # items
_LEAST_SHARE = 25
_MOST_CHILDREN = 16
_PLAN = "~children:"
_POLL_SECONDS = 0.2
_CANCEL_SECONDS = 10.0
_KINDS = ("model_calls", "tool_calls", "tokens", "cost")


async def execute_in_family(driver: Driver, lease: Lease, run: Run, *, spreads: bool) -> None:
    """Execute a child, or a run that has children. With `spreads`, its large maps may get new ones."""
    if run.parent:
        child = Child(driver.services, lease, run, driver)
        return await driver.execute(child, driver.root and Share(child, driver.root), lease)
    execution = Execution(driver.services, lease, run)
    execution.spreader = Parent(execution, driver, spreads)
    if run.inbox and LISTEN in await driver.store.mail(run.id):
        execution.sink = Relay(execution)
    await driver.execute(execution, driver.root, lease)
    ended = await driver.store.run(run.id) if run.child_ids else None
    if ended and ended.status in ("done", "cancelled"):  # nothing will ever read their results
        await driver.cancel_soon(run.child_ids)


class Parent:
    """An execution's spreader: it decides which maps to spread, and keeps what their children were lent."""

    def __init__(self, execution: Execution, driver: Driver, spreads: bool) -> None:
        self.execution, self.driver = execution, driver
        self.is_idle = False  # it has begun to wait for children, which may need its worker's slot
        self._spreads = spreads

    @property
    def loans(self) -> dict[str, Any]:
        """They are in the run's summary, and so commit together with the usage that they add."""
        return self.execution.run.meters.get(LOANS, {})  # type: ignore[no-any-return]

    def set_loans(self, changes: dict[str, Any]) -> None:
        """None ends a loan. The dict is made anew, since a commit reads the old one on another thread."""
        self.execution.run.meters[LOANS] = {key: loan for key, loan in (self.loans | changes).items() if loan}

    def set_aside(self, path: str, kind: str) -> float:
        return sum(
            max(0, loan["limits"].get(kind, 0) - (used(Usage(**loan["usage"]), kind) or 0))
            for loan in self.loans.values()
            if not path or is_under(loan["path"], path)
        )

    async def run_map(self, node: Map, step: Step, scope: Scope, input: Branches) -> Any:
        name = f"{_PLAN}{step.fingerprint}"
        plans = [other for other in scope.unvisited if other.startswith(_PLAN)]
        if not plans:
            is_large = len(input) >= _LARGE and node.concurrency > 1
            if scope.unvisited or not (is_large and self._spreads):
                return await node.run_branches(step, scope, input)
            may_spread = await self._try_first(node, step, scope, input)
            scope = await step.enter()
            if not may_spread:
                return await node.run_branches(step, scope, input)
        elif name not in plans:
            problem = f"{step.path} now has other items than were given to its child runs."
            choices = {"retry": "run every item again"}
            recovery.diverged(step.aside("items"), problem, choices, None, step.fingerprint)
            await self._abandon(step.path)
        first = await node.run_branches(step, scope, input[:1])
        await step.inherited.cleared()
        self.set_loans({})
        shares = scope.note(name, lambda: _shares(len(input), node.concurrency))
        return await Family(self, step, shares).run(first)

    async def _try_first(self, node: Map, step: Step, scope: Scope, input: Branches) -> bool:
        """Items that write the session's state need one process. The first one shows whether these do."""
        writes = self.execution.state_writes
        try:
            await node.run_branches(step, scope, input[:1])
        except Parked:
            return False
        return writes == self.execution.state_writes

    async def _abandon(self, path: str) -> None:
        ids = [child_id for child_id, loan in self.loans.items() if loan["path"] == path]
        await self.driver.cancel_soon(ids)
        self.set_loans(dict.fromkeys(ids))


def _shares(items: int, concurrency: int) -> list[dict[str, int]]:
    """All items but the first. The children's concurrencies add up to the map's."""
    count = max(1, min(_MOST_CHILDREN, concurrency, items // _LEAST_SHARE))
    slots = [concurrency * index // count for index in range(count + 1)]
    cuts = [1 + (items - 1) * slot // concurrency for slot in slots]
    return [
        {"start": cuts[index], "stop": cuts[index + 1], "concurrency": slots[index + 1] - slots[index]}
        for index in range(count)
    ]


class Family:
    """One spread map: sends the children off, watches them, and joins their results."""

    def __init__(self, parent: Parent, step: Step, shares: list[dict[str, int]]) -> None:
        self._parent, self._step, self._execution = parent, step, step.execution
        self._driver, self._store = parent.driver, parent.driver.store
        self._lender = Lender(step, parent)
        self._shares = {
            "run_" + digest(step.execution.run.id, step.path, step.fingerprint, share, length=14): share
            for share in shares
        }
        self._children: dict[str, Run] = {}
        # It changes when the run is resumed or the step is tried again. Each child then gets another try too.
        self._attempt = [step.execution.resumed_at, step.count("retry")]

    async def run(self, first: Any) -> Any:
        """`first` is the result for the items that come before the children's."""
        try:
            await self._look()
            while any(self._status(child_id) != "done" for child_id in self._shares):
                if trouble := self._trouble() or self._lender.out_of_time():
                    await self._give_up(trouble)
                await self._send_off()
                if self._having("running"):
                    await self._pause()
                elif self._having("waiting"):
                    await self._park()
                else:
                    await self._give_up(self._having("stopped")[0])
        except asyncio.CancelledError:
            if self._execution.run.cancelling:
                await self._cancel()
            raise
        return self._join(first)

    def _status(self, child_id: str) -> str | None:
        child = self._children.get(child_id)
        return None if child is None else "running" if self._driver.is_due(child) else child.status

    def _having(self, *statuses: str) -> list[Run]:
        return [child for child in self._children.values() if self._status(child.id) in statuses]

    def _is_tried(self, child_id: str) -> bool:
        return bool(self._parent.loans[child_id].get("attempt") == self._attempt)

    async def _look(self) -> None:
        ids = [child_id for child_id in self._shares if self._status(child_id) != "done"]
        for child_id, child in zip(ids, await asyncio.gather(*map(self._store.run, ids)), strict=True):
            if child is not None:
                self._children[child_id] = child
                self._lender.count(child, self._status(child_id) not in ("running", "waiting"))
                if self._status(child_id) in ("running", "waiting"):
                    self._lender.note(child_id, attempt=self._attempt)
            elif "attempt" in self._parent.loans.get(child_id, ()):
                raise self._lost(child_id, "deleted")

    def _lost(self, child_id: str, how: str) -> CallboardError:
        return CallboardError(f"Run {child_id}, which had some items of {self._step.path}, was {how}.")

    async def _pause(self) -> None:
        self._parent.is_idle = True
        await asyncio.sleep(_POLL_SECONDS)
        await self._execution.journal.committed()  # which raises if another worker has the parent by now
        if self._execution.closing and not self._execution.run.cancelling:
            raise Interrupted
        await self._look()

    def _trouble(self) -> Run | None:
        """A child that ended in a way that more budget cannot mend."""
        ended = [*self._having("failed"), *self._having("cancelled"), *self._having("stopped")]
        for child in ended:
            can_go_on = child.status == "stopped" and (child.reason == HALTED or exhausted(child))
            if child.status == "cancelled" or (self._is_tried(child.id) and not can_go_on):
                return child
        return None

    async def _send_off(self) -> None:
        among = len(self._shares) - len(self._having("done"))
        budgets = {}
        for child_id in self._shares:
            child = self._children.get(child_id)
            if child is None or (
                self._status(child_id) in ("stopped", "failed")
                and (not self._is_tried(child_id) or child.reason == HALTED or self._lender.can_top_up(child))
            ):
                budgets[child_id] = self._lender.lend(child_id, child, among)
        if not budgets:
            return
        await self._execution.journal.committed()  # the loans, and all that a child replays on its way here
        for child_id, budget in budgets.items():
            if child := self._children.get(child_id):
                await self._store.post(child_id, {"halt": False})
                await self._driver.make_due(child, budget)
            else:
                child = await self._create(child_id, budget)
            self._lender.note(child_id, attempt=self._attempt)
            self._driver.start(child)
        await self._look()
        await self._send_off()  # one of them may have used its loan up already

    async def _create(self, child_id: str, budget: Budget) -> Run:
        parent, step, now = self._execution.run, self._step, self._execution.now()
        share = self._shares[child_id]
        # Its paths go on from the map's, so that a failure's origin reads the same in the parent.
        root = f"{step.path}/items:{share['start'] + 1}-{share['stop']}"
        input = {"path": step.path, "fingerprint": step.fingerprint, **share}
        child = Run(child_id, parent.app, parent.session, root, now, now, parent.user, budget=budget)
        child.parent = parent.id
        await self._store.create(child, Entry(child_id, 1, "", "", "input", now, {"input": input}))
        return child

    async def _park(self) -> None:
        """A child answers this request whenever it is next advanced."""
        waiting = self._step.aside("children")
        title = f"{self._step.path} waits for its child runs."
        try:
            Asking(waiting, "event", title, {}, WAKE, key=waiting.count("answer")).answer()
        except Parked:
            before = [child.seq for child in self._children.values()]
            await self._execution.journal.committed()
            await self._look()  # for one that woke before the request was there
            if not self._having("running") and before == [child.seq for child in self._children.values()]:
                raise
        else:
            await self._look()

    async def _give_up(self, trouble: Run | Stopped) -> NoReturn:
        """As in one process: nothing new starts, and what is under way finishes before anything is raised."""
        await self._execution.check_inbox()  # a cancelled child may mean a cancelled parent
        await self._execution.journal.committed()
        for child in self._having("running", "waiting"):
            await self._store.post(child.id, {"halt": True})
        while self._having("running", "waiting"):
            for child in self._having("waiting"):
                await self._driver.make_due(child)
                self._driver.start(child)
            await self._pause()
        if failed := self._having("failed"):
            entries = await self._store.entries(failed[0].id, "")
            errors = [entry.data["error"] for entry in entries if entry.kind == "failed"]
            raise failures.rebuild(errors[-1]) if errors else CallboardError(failed[0].reason)
        if isinstance(trouble, Stopped):
            raise trouble
        if trouble.status == "cancelled":
            raise self._lost(trouble.id, "cancelled")
        try:
            if late := self._lender.out_of_time():
                raise late
            if exhausted(trouble):
                self._lender.raise_if_spent(trouble)
        except Stopped as stop:
            stop.output = trouble.output
            raise
        raise Stopped(trouble.reason or HALTED, trouble.output, path="")

    async def _cancel(self) -> None:
        """Wait a little for the children, so that the parent's usage has all of theirs."""
        await self._driver.cancel_soon(self._shares)
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_CANCEL_SECONDS):
                await self._look()
                while self._having("running"):
                    await self._pause()

    def _join(self, first: Any) -> Any:
        outputs, errors = unpack(first)
        state: dict[str, str | None] = {}
        for child_id, share in self._shares.items():
            output = self._children[child_id].output
            more, failed = unpack(output["result"])
            outputs += more
            errors |= {str(share["start"] + int(index)): error for index, error in failed.items()}
            for key, (found, text) in output["state"].items():
                state[key] = self._merge(key, found, text, state.get(key, self._execution.state.get(key)))
            self._parent.set_loans({child_id: None})
        if state:
            self._execution.write_state(state, self._step.path)
        return {"outputs": outputs, "errors": errors} if errors else outputs

    def _merge(self, key: str, found: str | None, ours: str | None, theirs: str | None) -> str | None:
        try:
            return merged(key, found, ours, theirs)
        except StateConflict:
            raise StateConflict(
                f"Items of {self._step.path} changed state[{key!r}] on different workers, and the changes do "
                "not combine. Return the value from each item, and set the state after the fan-out."
            ) from None


class Lender:
    """For one map. What a child may spend is set aside first, so that no limit is overshot."""

    def __init__(self, step: Step, parent: Parent) -> None:
        self._step = step
        self._meters = step.inherited.meters
        self._parent = parent

    def count(self, child: Run, is_over: bool) -> None:
        """Add what a child has spent since the last look; if it has ended, take the rest back."""
        if child.id not in self._parent.loans:  # the map had finished, and is entered again
            self.note(child.id, usage=dataclasses.asdict(child.usage))
        loan, usage = self._parent.loans[child.id], dataclasses.asdict(child.usage)
        more = {name: None if n is None else n - (loan["usage"][name] or 0) for name, n in usage.items()}
        for meter in self._meters:
            meter.usage += Usage(**more)  # type: ignore[arg-type]
        self.note(child.id, usage=usage, limits={} if is_over else loan["limits"])

    def lend(self, child_id: str, child: Run | None, among: int) -> Budget:
        """Half of what is free is kept, for the parent's other branches and children that need more."""
        limits: dict[str, Any] = {}
        self.note(child_id, limits={})
        for kind in _KINDS:
            if (free := self._free(kind)) is not None:
                share = free / (2 * among) if kind == "cost" else min(free, max(1, free // (2 * among)))
                limits[kind] = ((used(child.usage, kind) or 0) if child else 0) + share
        self.note(child_id, limits=limits)
        timed = [left for left, _ in self._seconds_left()]
        seconds = (child.seconds if child else 0) + max(0, min(timed)) if timed else None
        return Budget(**limits, seconds=seconds)

    def note(self, child_id: str, **facts: Any) -> None:
        fresh = {"path": self._step.path, "limits": {}, "usage": dataclasses.asdict(Usage())}
        loan = self._parent.loans.get(child_id, fresh) | facts
        if loan != self._parent.loans.get(child_id):
            self._parent.set_loans({child_id: loan})
            self._step.execution.journal.changes  # noqa: B018  (asks for a commit of the summary)

    def can_top_up(self, child: Run) -> bool:
        return any(self._free(kind) != 0 for kind in exhausted(child))

    def out_of_time(self) -> Stopped | None:
        return next((meter.out_of_time() for left, meter in self._seconds_left() if left <= 0), None)

    def raise_if_spent(self, child: Run) -> None:
        """In the parent's own words, naming the budget that the user set."""
        for meter in self._meters:
            if exhausted(child) != ["tool_calls"]:
                meter.check_model_call()
            if "tool_calls" in exhausted(child):
                meter.check_tool_call()

    def _free(self, kind: str) -> float | None:
        return min((free for meter in self._meters if (free := meter.free(kind)) is not None), default=None)

    def _seconds_left(self) -> list[tuple[float, Meter]]:
        now = self._step.execution.now()
        return [(left, meter) for meter in self._meters if (left := meter.seconds_left(now)) is not None]


def exhausted(child: Run) -> list[str]:
    limits = {kind: getattr(child.budget, kind) for kind in _KINDS}
    return [k for k, limit in limits.items() if limit is not None and (used(child.usage, k) or 0) >= limit]
