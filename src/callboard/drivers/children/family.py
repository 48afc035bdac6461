"""The parent's side of one spread map: send the children off, watch them, and join their results."""

import asyncio
import contextlib
from typing import TYPE_CHECKING, Any, NoReturn

from callboard.core import failures
from callboard.core.asking import Asking
from callboard.core.errors import CallboardError
from callboard.core.parallel import unpack
from callboard.core.records import Entry, Run
from callboard.core.signals import Interrupted, Parked, Stopped
from callboard.core.state import StateConflict, _combine, _text, _value
from callboard.core.step import Step
from callboard.core.values import digest
from callboard.drivers.children.child import HALTED, WAKE
from callboard.drivers.children.loans import Lender, exhausted

if TYPE_CHECKING:
    from callboard.drivers.children.parent import Parent

_POLL_SECONDS = 0.2
_CANCEL_SECONDS = 10.0


class Family:
    def __init__(self, parent: "Parent", step: Step, shares: list[dict[str, int]]) -> None:
        self._parent, self._step = parent, step
        self._driver, self._store = parent.driver, parent.store
        self._lender = Lender(step, parent.loans)
        self._shares = {
            "run_" + digest(parent.run.id, step.path, step.fingerprint, share, length=14): share
            for share in shares
        }
        self._children: dict[str, Run] = {}
        # It changes when the run is resumed or the step is tried again. Each child then gets another try too.
        self._attempt = [parent.resumed_at, step.count("retry")]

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
            if self._parent.run.cancelling:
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
                raise CallboardError(
                    f"Run {child_id}, which had some items of {self._step.path}, was deleted."
                )

    async def _pause(self) -> None:
        self._parent.is_idle = True
        await asyncio.sleep(_POLL_SECONDS)
        await self._parent.journal.committed()  # which raises if another worker has the parent by now
        if self._parent.closing and not self._parent.run.cancelling:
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
        await self._parent.journal.committed()  # the loans, and all that a child replays on its way here
        for child_id, budget in budgets.items():
            if child := self._children.get(child_id):
                await self._store.post(child_id, {"halt": False})
                await self._driver.make_due(child, budget)
            else:
                child, first = self._new_child(child_id)
                child.budget = budget
                await self._store.create(child, first)
            self._lender.note(child_id, attempt=self._attempt)
            self._driver.start(child)
        await self._look()
        await self._send_off()  # one of them may have used its loan up already

    def _new_child(self, child_id: str) -> tuple[Run, Entry]:
        parent, step, share, now = self._parent.run, self._step, self._shares[child_id], self._parent.now()
        # Its paths go on from the map's, so that a failure's origin reads the same in the parent.
        root = f"{step.path}/items:{share['start'] + 1}-{share['stop']}"
        input = {"path": step.path, "fingerprint": step.fingerprint, **share}
        return (
            Run(child_id, parent.app, parent.session, root, now, now, parent.user, parent=parent.id),
            Entry(child_id, 1, "", "", "input", now, {"input": input}),
        )

    async def _park(self) -> None:
        """A child answers this request whenever it is next advanced."""
        waiting = self._step.aside("children")
        title = f"{self._step.path} waits for its child runs."
        try:
            Asking(waiting, "event", title, {}, WAKE, key=waiting.count("answer")).answer()
        except Parked:
            before = [child.seq for child in self._children.values()]
            await self._parent.journal.committed()
            await self._look()  # for one that woke before the request was there
            if not self._having("running") and before == [child.seq for child in self._children.values()]:
                raise
        else:
            await self._look()

    async def _give_up(self, trouble: Run | Stopped) -> NoReturn:
        """As in one process: nothing new starts, and what is under way finishes before anything is raised."""
        await self._parent.check_inbox()  # a cancelled child may mean a cancelled parent
        await self._parent.journal.committed()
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
            raise CallboardError(
                f"Run {trouble.id}, which had some items of {self._step.path}, was cancelled."
            )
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
        await self._driver.cancel_children(self._shares)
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
                state[key] = self._merge(key, found, text, state.get(key, self._parent.state.get(key)))
            del self._parent.loans[child_id]
        if state:
            self._parent.write_state(state)
        return {"outputs": outputs, "errors": errors} if errors else outputs

    def _merge(self, key: str, found: str | None, ours: str | None, theirs: str | None) -> str | None:
        try:
            return _text(key, _combine(key, _value(found), _value(ours), _value(theirs)))
        except StateConflict:
            raise StateConflict(
                f"Items of {self._step.path} changed state[{key!r}] on different workers, and the changes do "
                "not combine. Return the value from each item, and set the state after the fan-out."
            ) from None
