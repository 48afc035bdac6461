"""The writing end of one run's journal: it numbers entries, and commits them in groups."""

import asyncio
import time
from collections.abc import Callable, Iterable

from callboard.base.errors import Interrupted, LeaseLost, StoreBusy, StoreError
from callboard.journal.entries import Data, Entry, EntryKind
from callboard.journal.records import Changes, Lease, Run
from callboard.journal.store import Journals

_RETRY_SECONDS = 0.2
_PATIENCE_SECONDS = 120.0


class Writer:
    """Writing never waits. Whoever is about to act on the outside world first awaits `committed`."""

    def __init__(
        self,
        store: Journals,
        lease: Lease,
        run: Run,
        summary: Callable[[], Run],
        on_commit: Callable[[Entry], None],
    ) -> None:
        self._summary = summary
        self.run = run
        self.error: StoreError | None = None
        self.has_acted = False  # so what is still to be written may be the only record of an effect
        self._lost: list[Entry] = []  # those of the commit that failed
        self._store = store
        self._lease = lease
        self._on_commit = on_commit
        self._changes: Changes | None = None
        self._waiters: list[asyncio.Future[None]] = []
        self._writer: asyncio.Task[None] | None = None

    @property
    def changes(self) -> Changes:
        """The next transaction. Whatever is added before the next `await` commits together."""
        if self._changes is None:
            self._changes = Changes()
        if self._writer is None and self.error is None:
            self._writer = asyncio.create_task(self._write_all())
        return self._changes

    @property
    def unwritten(self) -> list[Entry]:
        return [*self._lost, *(self._changes.entries if self._changes else ())]

    def append(
        self, scope: str, name: str, kind: EntryKind, at: float, data: Data, position: int | None
    ) -> Entry:
        self.run.seq += 1
        self.run.updated_at = at
        entry = Entry(self.run.id, self.run.seq, scope, name, kind, at, data, position)
        self.changes.entries.append(entry)
        return entry

    async def committed(self) -> None:
        """Return once all that was written so far is on disk."""
        if self._writer is not None:
            waiter = asyncio.get_running_loop().create_future()
            self._waiters.append(waiter)
            await waiter
        if self.error is not None:
            raise Interrupted

    async def rest(self, run: Run, withdrawn: Iterable[str] = ()) -> bool:
        """Commit the run as waiting or ended, and let go of it. False if something has arrived meanwhile."""
        if self._changes is None or run.status == "waiting":
            await self.committed()
        # An ending rides with the last entries when the writer has not picked them up yet.
        changes, self._changes = self._changes or Changes(), None
        await self.committed()
        changes.withdrawn, changes.is_last = [*changes.withdrawn, *withdrawn], True
        self._lease.is_given_up = await self._commit(run, changes)
        return self._lease.is_given_up

    async def _write_all(self) -> None:
        try:
            while self._changes is not None or self._waiters:
                # Let branches that are ready to run add their intents to this transaction.
                await asyncio.sleep(0)
                changes, self._changes = self._changes, None
                included = len(self._waiters)
                if changes is not None:
                    await self._commit(self._summary(), changes)
                self._wake(included)
        except Exception as error:
            self.error = error if isinstance(error, StoreError) else StoreError(f"Cannot store: {error!r}")
        finally:
            self._writer = None
        self._wake(len(self._waiters))

    def _wake(self, count: int) -> None:
        for waiter in self._waiters[:count]:
            if not waiter.done():
                waiter.set_result(None)
        del self._waiters[:count]

    async def _commit(self, run: Run, changes: Changes) -> bool:
        self._lost, give_up = changes.entries, None
        while True:
            try:
                written = await self._store.commit(self._lease, run, changes)
                break
            except LeaseLost:
                if not (written := give_up is not None and await self._went_through(run, changes)):
                    raise
                break
            except StoreError as error:
                # Giving up would turn a known result into an unknown outcome, so it is worth another try.
                is_patient = self.has_acted and isinstance(error, StoreBusy)
                if give_up is not None and not (is_patient and time.monotonic() < give_up):
                    raise
                give_up = give_up or time.monotonic() + _PATIENCE_SECONDS
            await asyncio.sleep(_RETRY_SECONDS)
        self._lost = []
        for entry in changes.entries:
            self._on_commit(entry)
        return written

    async def _went_through(self, run: Run, changes: Changes) -> bool:
        """An earlier try may have, unheard, and so have given up the lease itself."""
        found = await self._store.run(run.id) if changes.is_last else None
        wanted = run.status, run.seq, run.updated_at
        return found is not None and (found.status, found.seq, found.updated_at) == wanted


class Unwritten(Writer):
    """For a replay that only looks."""

    @property
    def changes(self) -> Changes:
        return Changes()

    async def rest(self, run: Run, withdrawn: Iterable[str] = ()) -> bool:
        return True
