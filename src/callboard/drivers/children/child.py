"""A child run. It reads its parent's session, and writes only its own journal."""

import asyncio
import dataclasses
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from callboard.core.execution import Execution, Services
from callboard.core.node import Node
from callboard.core.records import Answer, Entry, Lease, Run
from callboard.core.results import find_run
from callboard.core.signals import Stopped
from callboard.core.step import Step
from callboard.drivers.children.scout import Found, Search, find_map, search_for

if TYPE_CHECKING:
    from callboard.drivers.base import Driver

HALTED = "It was halted, because another part of the fan-out could not go on."
WAKE = {"children": True}  # the payload of the request on which a parent waits for its children
_TRIES = 3


class Child(Execution):
    def __init__(self, services: Services, lease: Lease, run: Run, driver: "Driver") -> None:
        super().__init__(services, lease, run, None)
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

    def write(self, scope: str, name: str, kind: str, data: dict[str, Any], shared: bool = False) -> Entry:
        return super().write(scope, name, kind, data)

    def write_state(self, changes: dict[str, str | None]) -> None:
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
        search = self._search = search_for(child.services, child.run.parent, path, fingerprint)
        for attempt in range(_TRIES):
            await asyncio.sleep(
                attempt
            )  # after a change of code, the parent may have new steps to take first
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
