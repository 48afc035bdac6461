"""Running a coroutine from sync code, even where a loop is already running, as in a notebook."""

import asyncio
import os
import threading
from collections.abc import Coroutine
from typing import Any, TypeVar

from callboard.core.errors import CallboardError

T = TypeVar("T")
_loops: dict[int, tuple[asyncio.AbstractEventLoop, threading.Thread]] = {}
_starting = threading.Lock()


def wait_for(coroutine: Coroutine[Any, Any, T]) -> T:
    # One lasting loop, so that pooled connections outlive a call. It is kept by process id, for forks.
    with _starting:
        if os.getpid() not in _loops:
            loop = asyncio.new_event_loop()
            thread = threading.Thread(target=loop.run_forever, name="callboard-sync", daemon=True)
            thread.start()
            _loops[os.getpid()] = loop, thread
    loop, thread = _loops[os.getpid()]
    if threading.current_thread() is thread:
        coroutine.close()
        raise CallboardError(
            "run_sync was called by async code inside run_sync. Use `await runner.run(...)`."
        )
    future = asyncio.run_coroutine_threadsafe(coroutine, loop)
    try:
        return future.result()
    finally:
        future.cancel()  # on Ctrl-C
