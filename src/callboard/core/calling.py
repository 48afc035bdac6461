"""Calling the user's functions, sync or async, without blocking the loop."""

import asyncio
import contextlib
import contextvars
import functools
import inspect
import os
import queue
import threading
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from callboard.core.errors import CallboardError

_IDLE_SECONDS = 2.0


async def call(function: Callable[[], Any]) -> Any:
    try:
        result = function() if inspect.iscoroutinefunction(function) else await in_thread(function)
        return await result if inspect.isawaitable(result) else result
    except (SystemExit, asyncio.CancelledError) as error:
        task = asyncio.current_task()
        if task is not None and task.cancelling():
            raise
        # Nobody cancelled the run, so this is the function's own failure.
        raise RuntimeError(f"the function ended with {error!r}") from error


async def in_thread(function: Callable[[], Any]) -> Any:
    """The standard pool would cap concurrency, and a call that hung in it would block the exit."""
    loop = asyncio.get_running_loop()
    done: asyncio.Future[tuple[Any, BaseException | None]] = loop.create_future()

    def work() -> None:
        outcome: tuple[Any, BaseException | None]
        try:
            outcome = function(), None
        except BaseException as error:
            outcome = None, error
        with contextlib.suppress(RuntimeError):  # the loop has closed
            loop.call_soon_threadsafe(lambda: None if done.done() else done.set_result(outcome))

    _threads.start(functools.partial(contextvars.copy_context().run, work))
    result, error = await done
    if error is not None:
        raise error
    return result


class _Threads:
    """As many daemon threads as there are calls. One that has finished waits a little for the next call."""

    def __init__(self) -> None:
        self._idle: list[queue.SimpleQueue[Callable[[], None]]] = []

    def start(self, work: Callable[[], None]) -> None:
        try:
            inbox = self._idle.pop()
        except IndexError:
            inbox = queue.SimpleQueue()
            threading.Thread(target=self._serve, args=(inbox,), name="callboard-call", daemon=True).start()
        inbox.put(work)

    def forget(self) -> None:
        self._idle.clear()

    def _serve(self, inbox: "queue.SimpleQueue[Callable[[], None]]") -> None:
        inbox.get()()
        while True:
            self._idle.append(inbox)
            try:
                inbox.get(timeout=_IDLE_SECONDS)()
            except queue.Empty:
                try:
                    return self._idle.remove(inbox)
                except ValueError:  # it has just been chosen
                    inbox.get()()


_threads = _Threads()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_threads.forget)


class Callback:
    """A predicate or template that takes, by name, whichever it wants of a call's arguments and `ctx`."""

    def __init__(self, function: Callable[..., Any], names: Iterable[str], whole: str, what: str) -> None:
        """A lone parameter whose name is not on offer receives the value called `whole`."""
        self._function = function
        parameters = inspect.signature(function).parameters.values()
        named = [p for p in parameters if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)]
        self._takes_all = any(p.kind is p.VAR_KEYWORD for p in parameters)
        self._sources = {p.name: p.name for p in named}
        offered = {*names, "ctx", whole}
        unknown = [p.name for p in named if p.name not in offered and p.default is p.empty]
        if unknown and len(self._sources.keys() - {"ctx"}) > 1:
            raise CallboardError(
                f"{what} takes {unknown[0]!r}, but can only take {', '.join(sorted(offered))}."
            )
        self._sources |= dict.fromkeys(unknown, whole)

    async def __call__(self, arguments: Mapping[str, Any], /, **special: Any) -> Any:
        values = {**arguments, **special}
        chosen = dict(arguments) if self._takes_all else {}
        chosen |= {name: values[source] for name, source in self._sources.items() if source in values}
        return await call(functools.partial(self._function, **chosen))
