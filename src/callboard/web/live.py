"""What the runs in this process are doing right now: the text that has no journal entry yet."""

import asyncio
import contextlib
import weakref
from collections.abc import Iterator
from dataclasses import dataclass, field

from callboard.core.execution import Execution
from callboard.core.results import RunEvent


@dataclass
class Draft:
    """The reply of a model call that is still going."""

    agent: str
    pieces: list[str] = field(default_factory=list)


class Drafts(dict[str, Draft]):
    """By path. It is a class so that it can be referred to weakly, and go with its execution."""


class Watch:
    """One reader's alarm. It holds no events, so a slow reader costs no memory."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._rung = asyncio.Event()
        self._has_entries = False

    def ring(self, has_entries: bool) -> None:
        self._has_entries |= has_entries
        if not self._rung.is_set():
            self._loop.call_soon_threadsafe(self._rung.set)

    async def wait(self, seconds: float) -> bool:
        """Whether it is time to read the store again; otherwise only a draft has grown."""
        try:
            async with asyncio.timeout(seconds):
                await self._rung.wait()
        except TimeoutError:
            return True
        self._rung.clear()
        has_entries, self._has_entries = self._has_entries, False
        return has_entries


class Live:
    def __init__(self) -> None:
        self._drafts: weakref.WeakValueDictionary[str, Drafts] = weakref.WeakValueDictionary()
        self._watches: dict[str, list[Watch]] = {}

    def drafts(self, run_id: str) -> dict[str, Draft]:
        return dict(self._drafts.get(run_id, {}))

    @contextlib.contextmanager
    def watch(self, run_id: str) -> Iterator[Watch]:
        watch, watches = Watch(), self._watches.setdefault(run_id, [])
        watches.append(watch)
        try:
            yield watch
        finally:
            watches.remove(watch)
            if not watches:
                del self._watches[run_id]

    def observe(self, execution: Execution) -> None:
        """Listen in on a run that this process is about to advance, whoever asked for that."""
        run_id, earlier = execution.run.id, execution.listener
        drafts = self._drafts[run_id] = Drafts()

        def listen(event: RunEvent) -> None:
            if earlier is not None:
                earlier(event)
            if event.kind == "text" and event.path in drafts:
                drafts[event.path].pieces.append(event.data["text"])
                self._ring(run_id, has_entries=False)
            elif event.data.get("type") == "model":
                drafts.pop(event.path, None)
                if event.kind == "started":
                    drafts[event.path] = Draft(event.data["agent"])

        execution.listener = listen
        execution.on_commit.append(lambda _: self._ring(run_id, has_entries=True))

    def _ring(self, run_id: str, has_entries: bool) -> None:
        for watch in tuple(self._watches.get(run_id, ())):
            watch.ring(has_entries)
