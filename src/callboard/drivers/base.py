"""What every driver offers, and the part that they share: take the lease, and advance one run here."""

import asyncio
import contextlib
import logging
import os
import secrets
import socket
import threading
import weakref
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Iterable, Iterator
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

from callboard.base.errors import CallboardError, Interrupted, StoreError
from callboard.base.threads import Forkable
from callboard.core.advance import advance
from callboard.core.execution import Execution, Services
from callboard.core.node import Node
from callboard.drivers.watching import Watcher
from callboard.journal.budget import Budget
from callboard.journal.records import Changes, Lease, Run

T = TypeVar("T")
log = logging.getLogger("callboard")
POLL_SECONDS = 0.25
GRACE_SECONDS = 5.0


Execute = Callable[["Driver", Lease, Run], Awaitable[None]]


async def execute_plainly(driver: "Driver", lease: Lease, run: Run) -> None:
    await driver.execute(Execution(driver.services, lease, run), driver.root, lease)


class Driver(Forkable, ABC):
    inbox_seconds = POLL_SECONDS  # how often a live run looks for what other processes sent it

    def __init__(self, services: Services, root: Node | None, execute: Execute, lease_seconds: float) -> None:
        """Without a root it can only cancel.

        Args:
            execute: What to do with a run that is due, once this process has its lease.
            lease_seconds: How long a process that has gone silent keeps its runs.
        """
        self.on_advance: Callable[[str], None] | None = None  # is told each run that came to rest here
        self.services = services
        self.store = services.store
        self.root = root
        self.live: dict[str, Execution] = {}
        self._execute = execute
        self._lease_seconds = lease_seconds
        self._changing_live = threading.Lock()
        self._tasks: dict[asyncio.Task[Any], str] = {}
        self._queues: weakref.WeakValueDictionary[Any, asyncio.Lock] = weakref.WeakValueDictionary()
        self._watchers: dict[asyncio.AbstractEventLoop, Watcher] = {}
        self.mind_forks()

    def after_fork_in_child(self) -> None:
        """The runs under way are the parent's."""
        self.live, self._tasks, self._watchers, self._changing_live = {}, {}, {}, threading.Lock()

    @abstractmethod
    def advance(
        self, run: Run, *, streamed: bool = False, resume: bool = False, budget: Budget | None = None
    ) -> asyncio.Task[Any]:
        """Have a run advanced if it is due; with `resume`, unless it is over. The task ends when it rests.

        With `streamed`, this process wants its text as it is written, wherever it is advanced.
        """

    @abstractmethod
    def start(self, run: Run) -> None:
        """Like `advance`, where nobody waits for the outcome."""

    @abstractmethod
    async def wait_for_turn(self, run: Run) -> None:
        """Return once nothing that was ahead in the run's session is still being worked on."""

    @abstractmethod
    async def run_due(self, app: str) -> list[str]:
        """Have each due run advanced once, and give their ids."""

    @abstractmethod
    async def serve(self, app: str, concurrency: int) -> None:
        """Advance due runs here until cancelled. Those under way then go on until `close`."""

    async def check(self, app: str) -> None:
        """Raise if something that serving needs cannot be reached."""
        await self.store.runs(app=app, session="", limit=1)

    async def cancel(self, run: Run, also: Iterable[str] = (), order: dict[str, Any] | None = None) -> None:
        await self.store.cancel(run.id, order)
        await self.cancel_soon(also)
        task = self.advance(run)
        # Only a run with work to do has to be waited for; another's session may be busy for a long time.
        has_work = run.status == "running" or (order and order.get("undo"))
        await asyncio.wait([task], timeout=None if has_work else 2 * POLL_SECONDS)
        if task.done():
            task.result()

    async def cancel_soon(self, ids: Iterable[str]) -> None:
        """Without waiting for them to end."""
        for run_id in list(ids):
            await self.store.cancel(run_id)
            if (run := await self.store.run(run_id)) and self.is_due(run):
                self.start(run)

    async def make_due(self, known: Run, budget: Budget | None = None) -> None:
        """Write down that a run is to be resumed, so that it is, by whichever process comes to it."""
        async with self.lease(known) as lease:
            while (
                lease and (run := await self.store.run(known.id)) and run.status not in ("done", "cancelled")
            ):
                run.budget, run.due_at = budget or run.budget, 0.0
                if await self.store.commit(lease, run, Changes()):
                    return

    async def close(self, grace: float = GRACE_SECONDS) -> None:
        """Start nothing new, and give steps in flight a moment, so that their outcomes are known."""
        loop = asyncio.get_running_loop()
        tasks = [task for task in list(self._tasks) if task.get_loop() is loop]
        for task in tasks:
            if execution := self.live.get(self._tasks[task]):
                execution.closing = True
            else:
                task.cancel()
        if tasks:
            _, slow = await asyncio.wait(tasks, timeout=grace)
            for task in slow:
                task.cancel()
            await asyncio.wait(tasks)

    def is_due(self, run: Run) -> bool:
        return run.due_at is not None and run.due_at <= self.services.clock()

    @contextlib.asynccontextmanager
    async def lease(self, run: Run, queue: bool = True) -> AsyncIterator[Lease | None]:
        """The right to write to a run. If its session is busy, wait; without `queue`, give None."""
        name = run.lease_name
        # The lock keeps this process's messages to one session in order; the lease keeps other processes out.
        turn = self._queues.setdefault((asyncio.get_running_loop(), run.app, name), asyncio.Lock())
        if turn.locked() and not queue:
            yield None
            return
        async with turn:
            with new_owner() as owner:
                pause = 0.01
                while not (
                    lease := await self.store.acquire(run.app, name, owner, self._lease_seconds, is_dead)
                ):
                    if not queue:
                        break
                    await asyncio.sleep(pause := min(2 * pause, POLL_SECONDS))
                try:
                    yield lease
                finally:
                    with contextlib.suppress(StoreError):  # then it lapses with its owner
                        if lease is not None and not lease.is_given_up:
                            await self.store.release(lease)

    def track(self, run_id: str, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        task = asyncio.create_task(work)
        self._tasks[task] = run_id
        task.add_done_callback(self._tasks.pop)
        return task

    async def advance_here(
        self,
        known: Run,
        *,
        queue: bool,
        resume: bool = False,
        budget: Budget | None = None,
    ) -> bool:
        """Tells whether there was anything to do."""
        self.poke(known.id)
        async with self.lease(known, queue) as lease:
            run = await self.store.run(known.id) if lease else None
            if lease is None or run is None or run.status in ("done", "cancelled"):
                return False
            if not (resume or self.is_due(run)) or (self.root is None and not run.cancelling):
                return False
            run.budget = budget or run.budget
            await self._execute(self, lease, run)
        if self.on_advance is not None:
            self.on_advance(run.id)
        return True

    async def execute(self, execution: Execution, root: Node | None, lease: Lease) -> None:
        with self._changing_live:
            self.live[execution.run.id] = execution
        if (watcher := self._watchers.get(loop := asyncio.get_running_loop())) is None:
            watcher = self._watchers[loop] = Watcher(self.store, self.inbox_seconds, self._lease_seconds)
        try:
            with watcher.watching(execution, lease):
                await execution.load(self.root.horizon if self.root else lambda state: 0)
                await advance(execution, root)
        except Interrupted:
            message = f"The runner closed before run {execution.run.id} ended. Resume it to go on."
            raise execution.journal.error or Closed(message) from None
        finally:
            if not watcher.runs:
                del self._watchers[loop]
            with self._changing_live:
                # Its last commit freed the lease, so another thread may have taken the run up already.
                if self.live.get(execution.run.id) is execution:
                    del self.live[execution.run.id]
            with contextlib.suppress(Interrupted):
                await execution.journal.committed()
            for close in execution.on_close:
                close()

    def poke(self, run_id: str) -> None:
        """Something was sent to a run. If it is under way here, it should look now."""
        for watcher in list(self._watchers.values()) if run_id in self.live else ():
            watcher.poke()


class Closed(CallboardError):
    """The driver closed between two steps of a run. Any other can go on with it."""


def report_failure(task: asyncio.Task[Any]) -> None:
    """For work that nobody awaits."""
    if not task.cancelled() and task.exception() is not None:
        log.warning("A run was left unfinished: %s", task.exception())


# Who holds a lease, and whether they are known to be dead. In doubt, the lease has to expire.
_in_use: set[str] = set()


@contextlib.contextmanager
def new_owner() -> Iterator[str]:
    """A name for one stretch of work in this process. It counts as dead once the block is left."""
    pid = os.getpid()
    owner = f"{_machine()} {pid} {_own_start(pid)} {secrets.token_hex(4)}"
    _in_use.add(owner)
    try:
        yield owner
    finally:
        _in_use.discard(owner)


def is_dead(owner: str) -> bool:
    machine, pid_text, start, _ = owner.rsplit(" ", 3)
    pid = int(pid_text)
    if machine != _machine():
        return False
    if pid == os.getpid():
        return owner not in _in_use
    if os.name != "posix":
        return False
    try:
        os.kill(pid, 0)
    except ProcessLookupError:
        return True
    except PermissionError:
        pass
    return _start(pid) not in (start, "unknown")


@cache
def _machine() -> str:
    """Equal only where a process id means the same process: one boot, one pid namespace."""
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text(encoding="ascii").strip()
        return f"{boot}:{os.readlink('/proc/self/ns/pid')}"
    except OSError:
        return socket.gethostname()


def _start(pid: int) -> str:
    """When a process began, which tells it from a later one with the same id."""
    try:
        fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
    except OSError:
        return "unknown"
    return "zombie" if fields[0] in (b"Z", b"X") else fields[19].decode()


_own_start = cache(_start)
