"""Spreading out a burst of new runs.

Runs that begin together share each commit, and so stay together: they all want the CPU at once, and then
all wait for the model at once. Let in a few at a time, some work while the others wait.
"""

import asyncio
import contextlib
import weakref
from collections.abc import AsyncIterator

_AT_ONCE = 4
_LONGEST_HOLD = 0.01  # seconds; so a slow or locked store cannot make the queue crawl


class Turnstile:
    """First come, first served."""

    def __init__(self) -> None:
        self._places: weakref.WeakValueDictionary[asyncio.AbstractEventLoop, asyncio.Semaphore]
        self._places = weakref.WeakValueDictionary()

    @contextlib.asynccontextmanager
    async def passing(self) -> AsyncIterator[None]:
        loop = asyncio.get_running_loop()
        places = self._places.setdefault(loop, asyncio.Semaphore(_AT_ONCE))
        await places.acquire()
        with contextlib.ExitStack() as place:  # closing it twice releases once
            place.callback(places.release)
            place.callback(loop.call_later(_LONGEST_HOLD, place.close).cancel)
            yield
