"""Keeping a long run in memory while it waits, so that each wake does not replay all that came before.

This is only a cache. A kept run has committed, parked and let go of its lease like any other. It goes on from
memory only if the store shows that nothing but answers and mail has reached it or its session since, which is
what a run finds that never let go. Otherwise it is dropped, and the journal is replayed.
"""

import asyncio
import contextlib
import contextvars
import copy
import dataclasses
import functools
import threading
import weakref
from collections.abc import Awaitable, Callable, Coroutine, Mapping
from typing import Any, cast

from callboard.base.errors import Parked, StoreError
from callboard.base.threads import Forkable
from callboard.core.execution import Execution, Services
from callboard.core.node import Layer, Next, Node
from callboard.core.step import Step
from callboard.journal.budget import Budget
from callboard.journal.effects import Effect, effect_of, fold
from callboard.journal.entries import Entry
from callboard.journal.records import Lease, Request, Run
from callboard.journal.views import Result, result_of
from callboard.policies.guardrails import Checks, Speaker
from callboard.policies.remedies import Remedies

LONG = 50  # entries. A shorter run replays in about the time that one commit takes
_MOST_RUNS = 200
_MOST_ENTRIES = 100_000  # of all the kept runs together
_LONGEST_SECONDS = 2 * 86400
# These only pass a wait on. Any other scope or policy has something to do when its run parks or wakes.
_PASSIVE_KINDS = ("node", "agent", "pattern", "parallel")
_PASSIVE_POLICIES = {Budget, Checks, Remedies, Speaker}


class Keeper(Forkable):
    """A host's kept runs. The one that has waited longest makes room."""

    def __init__(self) -> None:
        self.after_fork_in_child()
        self.mind_forks()

    def after_fork_in_child(self) -> None:
        self._inherited = getattr(self, "_kept", None)  # whose `finally` blocks are the parent's to run
        self._kept: dict[str, _Kept] = {}
        self._lock = threading.Lock()

    def __del__(self) -> None:
        """Its runner was never closed. A kept run would hold the store's thread and files open."""
        for kept in self._kept.values():
            kept.drop_soon()

    async def execute(
        self, services: Services, lease: Lease, run: Run, execute: Callable[[Execution], Awaitable[None]]
    ) -> None:
        with self._lock:
            kept = self._kept.pop(run.id, None)
        try:
            if kept is not None and not await kept.take_up(lease, run):
                await kept.drop()
                kept = None
            kept = kept or _Kept(services, lease, run)
            await execute(kept)
            if kept.waits_for is not None and lease.is_given_up and not kept.run.cancelling:
                self._keep(kept)
                kept = None
        finally:
            if kept is not None and not (kept.root_task and kept.root_task.done()):
                await kept.drop()

    def _keep(self, kept: "_Kept") -> None:
        kept.expiry = kept.loop.call_later(_LONGEST_SECONDS, _expire, weakref.ref(self), kept)
        with self._lock:
            self._kept[kept.run.id] = kept
            oldest_first = list(self._kept.values())
        entries = sum(each.run.seq for each in oldest_first)
        for number, old in enumerate(oldest_first[:-1]):
            if entries <= _MOST_ENTRIES and len(oldest_first) - number <= _MOST_RUNS:
                break
            entries -= old.run.seq
            self._forget(old)

    def _forget(self, kept: "_Kept") -> None:
        with self._lock:
            if self._kept.get(kept.run.id) is not kept:
                return
            del self._kept[kept.run.id]
        kept.drop_soon()

    async def close(self) -> None:
        with self._lock:
            kept, self._kept = self._kept, {}
        for each in kept.values():
            await each.drop()

    async def result(self, services: Services, run: Run) -> Result:
        """As `result_of`. That of a kept run is brought up to date, and not read afresh."""
        kept = self._kept.get(run.id)
        if kept is None or kept.loop is not asyncio.get_running_loop() or run.forked_from:
            return await result_of(services.store, run)
        async with kept.reading:
            is_current = (run.status, run.seq, run.inbox) == ("waiting", kept.run.seq, kept.run.inbox)
            known = await kept.view.read(kept) if is_current and self._kept.get(run.id) is kept else None
        return await result_of(services.store, run, *known or ())


def _expire(keeper: "weakref.ref[Keeper]", kept: "_Kept") -> None:
    if found := keeper():
        found._forget(kept)


class _Stretch(asyncio.Future[Any]):
    """What the root comes to next: its outcome, or a wait. It is cancelled by way of the root."""

    task: asyncio.Task[None]

    def cancel(self, msg: Any = None) -> bool:
        return not self.done() and self.task.cancel(msg)


class _Kept(Execution):
    """An execution that lasts for several stretches. Its root runs in a task that waits where it stands."""

    def __init__(self, services: Services, lease: Lease, run: Run) -> None:
        super().__init__(dataclasses.replace(services, layers=(_Holding(), *services.layers)), lease, run)
        self.loop = asyncio.get_running_loop()
        self.waits_for: Parked | None = None
        self.expiry: asyncio.TimerHandle | None = None
        self.view, self.reading = _View(), asyncio.Lock()
        self.root_task: asyncio.Task[Any] | None = None
        self._variables = dict(contextvars.copy_context())
        self._stretch, self._woken = _Stretch(), asyncio.Event()

    async def take_up(self, lease: Lease, stored: Run) -> bool:
        """Begin another stretch, unless a replay could come to anything else."""
        run, variables = self.run, contextvars.copy_context()
        same = ("seq", "budget", "facts", "notices", "cancelling")
        if (
            self.loop is not asyncio.get_running_loop()
            or self.root_task is None
            or self.root_task.done()
            or stored.status != "waiting"
            # If it is not due, someone has asked for a replay with `resume`, or the clock has been put back.
            or stored.due_at is None
            or max(stored.due_at, stored.updated_at) > self.now()
            or any(getattr(stored, name) != getattr(run, name) for name in same)
            # One caller's context variables, such as a tenant, must not serve another's work.
            or len(variables) != len(self._variables)
            or any(variables.get(name, name) is not value for name, value in self._variables.items())
            or await self.store.state(run.app, run.session) != self.state
            or await self.store.conversation(run.app, run.session, self._last_position)
        ):
            return False
        assert self.expiry is not None
        self.expiry.cancel()
        async with self.reading:
            self.meter.seconds, self.meter.since = stored.seconds, self.now()  # waiting is not work
            for path, meter in self._meters.items():
                meter.seconds, meter.since = stored.meters[path]["seconds"], self.now()
            self.memo = {key: value for key, value in self.memo.items() if key == "spans"}
            self.begin(lease)
            self.on_commit.append(self.view.note)
        return True

    async def load(self, horizon: Callable[[Mapping[str, str]], int]) -> None:
        await (super().load(horizon) if self.root_task is None else self.check_inbox())

    async def hold(self, parked: Parked) -> None:
        """In the root's task: have the run parked, and return when it is woken."""
        self.waits_for = Parked(parked.requests, parked.wake_at)
        self._woken.clear()
        self._stretch.set_exception(parked)
        await self._woken.wait()

    def call_root(self, call: Callable[[], Coroutine[Any, Any, Any]]) -> asyncio.Future[Any]:
        if self.root_task is None or self.root_task.done():
            self.root_task = asyncio.create_task(self._call(call))
            self.root_task.add_done_callback(self._cancelled)
        self._stretch, self.waits_for = _Stretch(), None
        self._stretch.task = self.root_task
        self._woken.set()
        return self._stretch

    async def _call(self, call: Callable[[], Coroutine[Any, Any, Any]]) -> None:
        """The outcome is passed on at once, in time for the ending to share a commit with the last step."""
        try:
            result = await call()
        except (asyncio.CancelledError, GeneratorExit):
            raise
        except BaseException as error:
            if not self._stretch.done():  # or else it is being dropped
                self._stretch.set_exception(error)
        else:
            if not self._stretch.done():
                self._stretch.set_result(result)

    def _cancelled(self, task: asyncio.Task[None]) -> None:
        if task is self.root_task and task.cancelled():
            asyncio.Future.cancel(self._stretch)

    async def drop(self) -> None:
        self.drop_soon()
        if self.root_task is not None and self.loop is asyncio.get_running_loop():
            await asyncio.wait([self.root_task])

    def drop_soon(self) -> None:
        """It unwinds, and can neither write nor start anything on the way."""
        self.closing = True
        self.journal.error = self.journal.error or StoreError("The run is no longer kept in memory.")
        with contextlib.suppress(RuntimeError):  # its loop has closed
            self.loop.call_soon_threadsafe(self._unwind)

    def _unwind(self) -> None:
        if self.expiry is not None:
            self.expiry.cancel()
        if self.root_task is not None:
            self.root_task.cancel()


class _Holding(Layer):
    """Catches a wait before it unwinds anything, and takes the step again when the run is woken.

    A parallel group does the same for a branch that waits while others work.
    """

    def covers(self, node: Node, step: Step) -> bool:
        kept, owner = step.execution, step.scope.owner
        is_on_the_way = isinstance(kept, _Kept) and (owner is None or "hold" in owner.memo)
        return is_on_the_way and asyncio.current_task() is cast(_Kept, kept).root_task

    async def run(self, node: Node, step: Step, input: Any, next: Next) -> Any:
        kept = cast(_Kept, step.execution)
        if node.is_scope:
            if node.kind in _PASSIVE_KINDS and node.policies.keys() <= _PASSIVE_POLICIES:
                step.memo["hold"] = functools.partial(_hold, kept, step)
            return await next(node, step, input)
        while True:
            try:
                return await next(node, step, input)
            except Parked as parked:
                wait = parked
            if "~" in step.path or not await _hold(kept, step, wait):
                raise wait


async def _hold(kept: _Kept, step: Step, parked: Parked) -> bool:
    # A check that still runs beside the work would write after the run had parked.
    if kept.run.seq < LONG or not step.inherited.is_cleared:
        return False
    await kept.hold(parked)
    return True


class _View:
    """A kept run's open requests and effects, followed entry by entry. It gives up on all that is unusual."""

    def __init__(self) -> None:
        self._new: list[Entry] | None = None  # since it was last read
        self._entries: dict[str, list[Entry]] = {}  # of functions, by path
        self._effects: dict[str, Effect | None] = {}
        self._unusual: set[str] = set()
        self._requests: dict[str, Request] = {}

    def note(self, entry: Entry) -> None:
        if self._new is not None:
            self._new.append(entry)

    async def read(self, kept: _Kept) -> tuple[list[Request], list[Effect] | None]:
        store, run, waits_for = kept.store, kept.run, kept.waits_for
        assert waits_for is not None
        new, self._new = self._new, None  # so that it starts afresh if this is cut off
        if new is None:
            self._entries, self._effects, self._requests = {}, {}, {}
        self._absorb(await store.function_entries(run) if new is None else new)
        if self._requests:
            closed = [self._requests.pop(key) for key in self._requests.keys() - waits_for.requests]
            named = [entry.data.get("id") for entry in new or ()]
            named += [other for request in closed if request.votes for other in request.votes["requests"]]
            # If the user may have said anything since, the oldest request to staff shows it.
            is_alone = len(await store.runs(app=run.app, session=run.session, limit=2)) == 1
            answered = {entry.data["id"] for entry in new or () if entry.kind == "answer"}
            is_quiet = is_alone and answered <= {request.id for request in closed if not request.for_user}
            oldest = () if is_quiet else [key for key, one in self._requests.items() if not one.for_user][:1]
            for request_id in dict.fromkeys([*oldest, *(key for key in named if key in waits_for.requests)]):
                request, status = await store.request(request_id) or (None, "")
                if request is None or status != "open" or request.kind == "event" or request.said_since:
                    self._requests = {}
                    break
                self._requests[request_id] = request
        if waits_for.requests and not self._requests:
            self._requests = {request.id: request for request in await store.inbox(run_id=run.id)}
        self._new = []
        return list(self._requests.values()), None if self._unusual else [
            *filter(None, self._effects.values())
        ]

    def _absorb(self, entries: list[Entry]) -> None:
        own = [entry for entry in entries if entry.data.get("type") == "tool"]
        for entry in own:
            self._entries.setdefault(entry.path, []).append(entry)
            if "moved_from" in entry.data or "undoes" in entry.data:  # it changes another call's record
                self._unusual.add("")
        for path in dict.fromkeys(entry.path for entry in own):
            record, *again = fold(self._entries[path])
            self._effects[path] = copy.deepcopy(effect_of(record)) if record.is_effect else None
            # What has been tried and has not succeeded may be settled outside the journal.
            is_open = record.is_effect and record.tries and record.status not in ("done", "declined")
            (self._unusual.add if again or is_open else self._unusual.discard)(path)
