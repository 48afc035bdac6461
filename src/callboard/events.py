"""A run's one stream of events: its journal, and the text that models are still writing.

Entries are read from the store, so any process may be advancing the run. Text comes straight from an
execution in this process, or in notes that a cluster's worker relays.
"""

import asyncio
import contextlib
import weakref
from collections import deque
from collections.abc import AsyncIterator, Iterator
from dataclasses import dataclass

from callboard.core.execution import Execution
from callboard.journal.entries import Entry
from callboard.journal.records import Run
from callboard.journal.store import Journals
from callboard.journal.views import RunEvent

_SOONEST, _LATEST = 0.02, 0.5  # seconds between two looks at the store
_PAGE = 2000


@dataclass(frozen=True, slots=True)
class Batch:
    """What has happened since the last one, in order. It may be nothing."""

    events: list[Entry | RunEvent]  # a RunEvent is a piece of text
    run: Run | None  # as it stands after these, if the stream has caught up with the store


class Events:
    """One reader's stream. It lasts until `end` is called, or the run is deleted."""

    def __init__(self, store: Journals, run_id: str, after: int) -> None:
        self._store, self._run_id, self._read_to = store, run_id, after
        self._texts: deque[RunEvent] = deque()
        self._loop = asyncio.get_running_loop()
        self._rung = asyncio.Event()
        self._has_entries = True
        self._is_ending = False

    def end(self) -> None:
        """After all that has been stored by now."""
        self._is_ending = True
        self.ring()

    def ring(self, text: RunEvent | None = None) -> None:
        """From any thread: here is some text, or else there are new entries."""
        if text is None:
            self._has_entries = True
        else:
            self._texts.append(text)
        if not self._rung.is_set():
            with contextlib.suppress(RuntimeError):  # the reader's loop has closed
                self._loop.call_soon_threadsafe(self._rung.set)

    async def __aiter__(self) -> AsyncIterator[Batch]:
        pause = _SOONEST
        while True:
            self._rung.clear()
            is_last, must_read, self._has_entries = self._is_ending, self._has_entries, False
            run = None
            if must_read:
                if (run := await self._store.run(self._run_id)) is None:
                    return
                pause = _SOONEST if self._read_to < run.seq else min(2 * pause, _LATEST)
                while self._read_to < run.seq and (
                    entries := await self._store.entries(run.id, after=self._read_to, limit=_PAGE)
                ):
                    yield Batch(list(self._among_texts(entries)), None)
            yield Batch(list(self._texts_so_far()), run if run and self._read_to <= run.seq else None)
            if is_last:
                return
            try:
                async with asyncio.timeout(pause):
                    await self._rung.wait()
            except TimeoutError:
                self._has_entries = True

    def _among_texts(self, entries: list[Entry]) -> Iterator[Entry | RunEvent]:
        for entry in entries:
            yield from self._texts_so_far()
            self._read_to = entry.seq
            yield entry
            for kind, path, data in entry.data.get("said", ()):
                yield RunEvent(kind, path, entry.seq, data, entry.run_id)

    def _texts_so_far(self) -> Iterator[RunEvent]:
        while self._texts and self._texts[0].seq <= self._read_to:
            yield self._texts.popleft()


class Feed:
    """Joins the executions of this process to the readers of their runs."""

    def __init__(self, store: Journals) -> None:
        self.keeps_drafts = False  # of every run, for a reader who comes in the middle of a reply
        self._store = store
        self._readers: dict[str, list[Events]] = {}
        self._drafts: weakref.WeakValueDictionary[str, _Drafts] = weakref.WeakValueDictionary()

    @contextlib.contextmanager
    def events(self, run_id: str, after: int) -> Iterator[Events]:
        reader, readers = Events(self._store, run_id, after), self._readers.setdefault(run_id, [])
        for text in drafts.texts() if (drafts := self._drafts.get(run_id)) else ():
            reader.ring(text)
        readers.append(reader)
        try:
            yield reader
        finally:
            readers.remove(reader)
            if not readers:
                del self._readers[run_id]

    def observe(self, execution: Execution) -> None:
        if self.keeps_drafts or execution.run.id in self._readers:
            execution.sink = drafts = self._drafts[execution.run.id] = _Drafts(self)
            execution.on_commit.append(drafts.committed)
            execution.on_close.append(drafts.clear)

    def ring(self, run_id: str, text: RunEvent | None = None) -> None:
        for reader in tuple(self._readers.get(run_id, ())):
            reader.ring(text)


class _Drafts:
    """An execution's sink. It keeps a step's text until the step's next entry takes its place."""

    def __init__(self, feed: Feed) -> None:
        self._feed = feed
        self._by_path: dict[str, list[RunEvent]] = {}

    def texts(self) -> list[RunEvent]:
        return sorted(
            (text for texts in list(self._by_path.values()) for text in texts), key=lambda text: text.seq
        )

    def say(self, event: RunEvent) -> None:
        self._by_path.setdefault(event.path, []).append(event)
        self._feed.ring(event.run_id, event)

    def flush(self) -> None:
        pass

    def clear(self) -> None:
        self._by_path.clear()

    def committed(self, entry: Entry) -> None:
        self._by_path.pop(entry.path, None)
        self._feed.ring(entry.run_id)
