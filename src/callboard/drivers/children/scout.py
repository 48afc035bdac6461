"""Replaying a run, without writing or acting, as far as one of its maps."""

import asyncio
import contextlib
import contextvars
import dataclasses
import weakref
from dataclasses import dataclass
from typing import Any

from callboard.core.advance import advance
from callboard.core.execution import Services
from callboard.core.inherited import Inherited
from callboard.core.journal import Journal
from callboard.core.node import Node
from callboard.core.parallel import Branches, Map, Spreading
from callboard.core.records import Changes, Entry, Lease, Run
from callboard.core.signals import Parked, Unwind
from callboard.core.step import Scope, Step


@dataclass(frozen=True, slots=True)
class Found:
    """A map, with all that its branches would have had in the parent."""

    node: Map
    branches: Branches
    inherited: Inherited
    context: contextvars.Context
    conversation: list[Entry]
    instructions: list[str]


@dataclass
class Search:
    """Children in one process share a replay, since it costs time and memory for every item of the map."""

    lock: asyncio.Lock = dataclasses.field(default_factory=asyncio.Lock)
    found: Found | None = None


_searches: weakref.WeakValueDictionary[Any, Search] = weakref.WeakValueDictionary()


def search_for(services: Services, parent_id: str | None, path: str, fingerprint: str) -> Search:
    """It lasts as long as some child keeps it."""
    key = (asyncio.get_running_loop(), id(services), parent_id, path, fingerprint)
    return _searches.setdefault(key, Search())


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


class _Unwritten(Journal):
    @property
    def changes(self) -> Changes:
        return Changes()

    async def rest(self, run: Run, waits_for: frozenset[str]) -> bool:
        return True


class _Scout(Spreading):
    def __init__(self, services: Services, run: Run, wanted: tuple[str, str]) -> None:
        lease = Lease(run.app, run.session, -1)  # no store accepts it
        super().__init__(dataclasses.replace(services, notify=None, observers=[]), lease, run, None)
        self.journal = _Unwritten(self.store, lease, run, self.summary, self._announce)
        self.found: asyncio.Future[Found] = asyncio.get_running_loop().create_future()
        self._wanted = wanted

    def write(self, scope: str, name: str, kind: str, data: dict[str, Any], shared: bool = False) -> Entry:
        # Every effect writes its intent first, so this ends each branch where its recorded past ends.
        raise Parked

    async def run_map(self, node: Map, step: Step, scope: Scope, input: Branches) -> Any:
        if (step.path, step.fingerprint) != self._wanted:
            return await node.run_branches(step, scope, input)
        context = contextvars.copy_context()
        self.found.set_result(
            Found(node, input, step.inherited, context, self.conversation, self.instructions)
        )
        raise Parked
