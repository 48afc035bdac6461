"""How many requests one model may have in flight and start in a minute, across all threads and loops."""

import asyncio
import threading
import time
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from weakref import WeakValueDictionary

_DEFAULT_CONCURRENCY = 128  # keeps a large fan-out inside the usual limit on open files
_MINUTE = 60.0

Sleep = Callable[[float], Awaitable[None]]


class Slot:
    """One request's place in the queue, and then among those in flight."""

    def __init__(self) -> None:
        self.granted: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self.generation = 0

    def wake(self) -> None:
        if not self.granted.done():
            self.granted.set_result(None)


class Limiter:
    """Halves the concurrency when the provider says that it is too high, and regains it step by step."""

    def __init__(self, now: Callable[[], float] = time.monotonic, sleep: Sleep = asyncio.sleep) -> None:
        self._now, self._sleep = now, sleep
        self._lock = threading.RLock()  # reentrant: the garbage collector may end an abandoned request
        self._concurrency: int | None = None
        self._per_minute: int | None = None
        self._window = float("inf")
        self._generation = 0
        self._active: set[Slot] = set()
        self._waiting: deque[Slot] = deque()
        self._starts: deque[float] = deque()

    @property
    def allowed(self) -> int:
        return int(min(self._window, self._concurrency or _DEFAULT_CONCURRENCY))

    def tighten(self, concurrency: int | None, per_minute: int | None) -> None:
        with self._lock:
            self._concurrency = min(filter(None, (self._concurrency, concurrency)), default=None)
            self._per_minute = min(filter(None, (self._per_minute, per_minute)), default=None)

    @asynccontextmanager
    async def slot(self) -> AsyncIterator[Slot]:
        slot = Slot()
        try:
            with self._lock:
                self._waiting.append(slot)
                self._admit()
            await slot.granted
            while delay := self._take_start():
                await self._sleep(delay)
            slot.generation = self._generation
            yield slot
        finally:
            with self._lock:
                if slot in self._active:
                    self._active.remove(slot)
                else:
                    with suppress(ValueError):
                        self._waiting.remove(slot)
                self._admit()

    def succeeded(self) -> None:
        with self._lock:
            self._window += 1 / self._window  # one more for each full round of successes

    def throttled(self, slot: Slot) -> bool:
        """Note a 429, and say whether our own other requests may be its cause."""
        with self._lock:
            # Requests that set out before the last cut say nothing about the new window.
            if slot.generation != self._generation:
                return True
            self._generation += 1
            self._window = max(1.0, min(self.allowed, len(self._active)) / 2)
            return len(self._active) > 1

    def _admit(self) -> None:
        if self._waiting and len(self._active) >= self.allowed:
            self._active = {slot for slot in self._active if not slot.granted.get_loop().is_closed()}
        while self._waiting and len(self._active) < self.allowed:
            slot = self._waiting.popleft()
            loop = slot.granted.get_loop()
            with suppress(RuntimeError):  # its loop has closed
                if loop is asyncio._get_running_loop():
                    slot.wake()
                else:
                    loop.call_soon_threadsafe(slot.wake)
                self._active.add(slot)

    def _take_start(self) -> float:
        """Count one start and give 0, or give the seconds until one is free."""
        if self._per_minute is None:
            return 0
        with self._lock:
            now = self._now()
            while self._starts and self._starts[0] + _MINUTE <= now:
                self._starts.popleft()
            if len(self._starts) >= self._per_minute:
                return self._starts[0] + _MINUTE - now
            self._starts.append(now)
            return 0


_limiters: WeakValueDictionary[tuple[str, str], Limiter] = WeakValueDictionary()
_limiters_lock = threading.Lock()


def limiter_for(host: str, model: str, new: Callable[[], Limiter] = Limiter) -> Limiter:
    """Agents that name the same model share one limiter, however many times it was loaded."""
    with _limiters_lock:
        return _limiters.setdefault((host, model), new())
