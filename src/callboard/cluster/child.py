"""A child run: it replays its parent up to the map, without acting, and then runs its share of the items."""

import asyncio
import contextlib
import dataclasses
import weakref
from collections.abc import Callable, Mapping
from contextvars import Context, copy_context
from dataclasses import dataclass
from typing import Any

from callboard.base.errors import Parked, Stopped, Unwind
from callboard.core.advance import advance
from callboard.core.execution import Execution, Services
from callboard.core.node import Node
from callboard.core.parallel import Branches, Map
from callboard.core.step import Inherited, Scope, Step
from callboard.drivers.base import Driver
from callboard.journal.entries import Data, Entry, EntryKind
from callboard.journal.records import Answer, Lease, Run
from callboard.journal.views import find_run
from callboard.journal.writer import Unwritten


@dataclass(frozen=True, slots=True)
class Found:
    """A map, with all that its branches would have had in the parent."""

    node: Map
    branches: Branches
    inherited: Inherited
    context: Context
    conversation: list[Entry]
    instructions: list[str]


@dataclass
class Search:
    """Children in one process share a replay, since it costs time and memory for every item of the map."""

    lock: asyncio.Lock = dataclasses.field(default_factory=asyncio.Lock)
    found: Found | None = None


_searches: weakref.WeakValueDictionary[Any, Search] = weakref.WeakValueDictionary()


async def find_map(services: Services, root: Node, parent: Run, path: str, fingerprint: str) -> Found | None:
    scout = _Scout(services, parent, (path, fingerprint))
    await scout.load(root.horizon)

    async def replay() -> None:
        with contextlib.suppress(Unwind):
            await advance(scout, root)

    replaying = asyncio.create_task(replay())
    either: list[asyncio.Future[Any]] = [replaying, scout.found]
    try:
        await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
    finally:
        replaying.cancel()
    if scout.found.done():
        return scout.found.result()
    replaying.result()
    return None


class _Scout(Execution):
    def __init__(self, services: Services, run: Run, wanted: tuple[str, str]) -> None:
        lease = Lease(run.app, run.session, -1)  # no store accepts it
        super().__init__(dataclasses.replace(services, observers=[]), lease, run)
        self.journal = Unwritten(self.store, lease, run, self.summary, self._announce)
        self.found: asyncio.Future[Found] = asyncio.get_running_loop().create_future()
        self._wanted = wanted
        self.spreader = self

    def write(self, scope: str, name: str, kind: EntryKind, data: Data, shared: bool = False) -> Entry:
        # Every effect writes its intent first, so this ends each branch where its recorded past ends.
        raise Parked

    def set_aside(self, path: str, kind: str) -> float:
        return 0

    async def run_map(self, node: Map, step: Step, scope: Scope, input: Branches) -> Any:
        if (step.path, step.fingerprint) != self._wanted:
            return await node.run_branches(step, scope, input)
        found = Found(node, input, step.inherited, copy_context(), self.conversation, self.instructions)
        self.found.set_result(found)
        raise Parked


HALTED = "It was halted, because another part of the fan-out could not go on."
WAKE = {"children": True}  # the payload of the request on which a parent waits for its children
_TRIES = 3


class Child(Execution):
    def __init__(self, services: Services, lease: Lease, run: Run, driver: Driver) -> None:
        super().__init__(services, lease, run)
        self.changed: dict[str, list[str | None]] = {}  # state, by key: as it was found, and as it is now
        self._driver = driver
        self._halted = False

    async def load(self, horizon: Callable[[Mapping[str, str]], int]) -> None:
        await super().load(horizon)
        for entry in await self.store.entries(self.run.id, ""):
            self._keep(entry.data.get("changed", {}))
        parent = await self.parent()
        if parent.status in ("done", "cancelled") or parent.cancelling:
            self.run.cancelling = True
        # Before anything is done, so that however this stretch ends, the parent is there to see it.
        for request in await self.store.open_requests(parent.id):
            if request.kind == "event" and request.payload == WAKE:
                await self.store.answer(request.id, Answer(self.run.id, self.now()))
                self._driver.start(parent)

    async def parent(self) -> Run:
        return await find_run(self.store, self.run.parent or "")

    def check_halted(self) -> None:
        if self._halted:
            raise Stopped(HALTED, path="")

    def write(self, scope: str, name: str, kind: EntryKind, data: Data, shared: bool = False) -> Entry:
        return super().write(scope, name, kind, data)

    def write_state(self, changes: dict[str, str | None], path: str = "") -> None:
        """The parent, which holds the session's lease, merges these in the end."""
        changed = {key: [self.state.get(key), text] for key, text in changes.items()}
        self.write("", "", "note", {"changed": changed})
        self._keep(changed)

    def _keep(self, changed: dict[str, list[str | None]]) -> None:
        for key, (found, text) in changed.items():
            self.changed[key] = [self.changed.get(key, [found])[0], text]
            if text is None:
                self.state.pop(key, None)
            else:
                self.state[key] = text

    async def _read_mail(self) -> None:
        orders = [body["halt"] for body in await self.store.mail(self.run.id) if "halt" in body]
        self._halted = bool(orders and orders[-1])


class Share(Node):
    """A child run's root. Its input says which items of which map are this child's."""

    name = "share"
    kind = "parallel"
    is_scope = True

    def __init__(self, child: Child, root: Node) -> None:
        self._child, self._root = child, root
        self._search: Search | None = None

    def bind(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Any:
        return args[0]

    def store(self, step: Step, output: Any) -> Any:
        return output

    async def execute(self, step: Step, input: dict[str, Any]) -> Any:
        child = self._child
        found = await self._find(input["path"], input["fingerprint"])
        for variable, value in found.context.items():
            variable.set(value)
        child.conversation, child.instructions = list(found.conversation), found.instructions
        step.inherited = dataclasses.replace(found.inherited, meters=(child.meter,), verdicts=())
        part = found.node.part(input["concurrency"], child.check_halted)
        branches = found.branches[input["start"] : input["stop"]]
        return {"result": await part.run_branches(step, await step.enter(), branches), "state": child.changed}

    async def _find(self, path: str, fingerprint: str) -> Found:
        child = self._child
        key = asyncio.get_running_loop(), id(child.services), child.run.parent, path, fingerprint
        search = self._search = _searches.setdefault(key, Search())  # it lasts while some child keeps it
        for attempt in range(_TRIES):
            await asyncio.sleep(attempt)  # after a change of code, the parent may have new steps to take
            child.check_halted()
            async with search.lock:
                if search.found is None:
                    parent = await child.parent()
                    search.found = await find_map(child.services, self._root, parent, path, fingerprint)
            if search.found is not None:
                return search.found
        raise Stopped(
            f"A worker replayed the run and did not come to {path} with the same items. Run the same code on "
            "every worker, get whatever can vary (files, random numbers) through ctx.call, and resume.",
            path="",
        )
